"""Data frames as seeds, and pipelines that were fitted on them."""

import numpy as np
import pytest
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier, VotingClassifier
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import fuzzcore
from support import seeds_from

pd = pytest.importorskip("pandas")
pytestmark = pytest.mark.filterwarnings("error::UserWarning")

SETTINGS = {"samples": 600, "rng": 0, "norm": "l0", "radius": 1}
JOBS = ["Farmer", "Nurse", "Pilot"]


def test_a_frame_and_a_series_give_groups_by_position():
    frame = pd.DataFrame({"a": [1.5, 2, 3], "site": ["x", None, "z"]}, index=[2, 0, 1])
    assert seeds_from(frame, by=["site"]).groups == {"site": ["x", "", "z"]}
    cameras = pd.Series([7, pd.NA, 9], index=frame.index, dtype="Int64")
    assert seeds_from(frame[["a"]], by={"camera": cameras}).groups == {"camera": ["7", "", "9"]}


def people():
    random = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "age": random.integers(18, 80, 90),
            "job": random.choice(JOBS, 90),
            "dose": random.choice([0.1, 0.3, 7], 90),
            "owner": random.random(90) < 0.5,
        }
    )
    score = (frame.age > 50) * 1 + (frame.job == "Nurse") + (frame.dose == 0.3)
    return frame, (score > 1).astype(int).rename("approved")


def pipeline(frame, y):
    encoder = make_pipeline(SimpleImputer(strategy="most_frequent"), OneHotEncoder())
    steps = (StandardScaler(), ["age"]), (encoder, ["job"]), (OneHotEncoder(), ["dose", "owner"])
    return make_pipeline(make_column_transformer(*steps), LogisticRegression(C=99)).fit(frame, y)


@pytest.mark.parametrize("form", ["frame", "csv", "features", "search"])
def test_a_pipeline_gets_a_frame_with_its_own_columns_and_text(form):
    frame, y = people()
    model, features, jobs = pipeline(frame, y), None, JOBS
    seeds = frame.assign(id=range(90), label=model.predict(frame)).iloc[:, ::-1]
    if form == "csv":
        seeds.to_csv("t.csv")
        seeds = "t.csv"
    if form == "features":
        jobs = JOBS[::-1]
        features = {"job": {"values": jobs}, "owner": {}, "dose": {}, "age": {}}
    if form == "search":
        model = GridSearchCV(model, {"logisticregression__C": [99]}, cv=2).fit(frame, y)
    summary = fuzzcore.run(model, seeds, corpus="c", features=features, oracle="label", **SETTINGS)
    assert summary.seeds == 90
    findings = list(fuzzcore.open("c").findings())
    age, job, dose, owner = np.stack([finding.input for finding in findings]).astype(float).T
    columns = {"age": age, "job": np.array(jobs)[job.astype(int)], "dose": dose.round(1)}
    answers = model.predict(pd.DataFrame(columns | {"owner": owner > 0}))
    assert answers.tolist() == [finding.predicted for finding in findings]
    assert any("job: Nurse to " in finding.steps for finding in findings)


def test_gradient_boosting_gets_the_categories_that_it_encodes_itself():
    frame = people()[0].astype({"job": "category"})
    model = HistGradientBoostingClassifier(max_iter=20).fit(frame, frame.job == "Nurse")
    assert fuzzcore.run(model, (frame, frame.job == "Nurse"), corpus="c", **SETTINGS).seeds == 90


def test_a_second_pipeline_gets_its_own_order():
    frame, y = people()
    first, second = pipeline(frame, y), pipeline(frame.iloc[:, ::-1], y)
    seeds = frame, first.predict(frame)
    summary = fuzzcore.run(
        first, seeds, corpus="c", against=[second], oracle="differential", **SETTINGS
    )
    assert (summary.seeds, summary.findings) == (90, 0)


def test_the_column_that_the_labels_were_taken_from_is_no_feature():
    frame, y = people()
    table = frame.drop(columns="job").assign(approved=y).convert_dtypes()
    for seeds in (seeds_from((table, table.approved)), seeds_from(table, label="approved")):
        assert [feature.name for feature in seeds.space.features] == ["age", "dose", "owner"]
        assert seeds.labels.tolist() == y.tolist()


def test_text_without_categories_is_refused_with_its_column():
    with pytest.raises(fuzzcore.InputError, match=r"no number, in column job\.\n.*--features"):
        seeds_from(people())


@pytest.mark.parametrize("form", ["frame", "csv", "vote"])
@pytest.mark.parametrize(
    "values", [[20240101, 20240103, 20240105], ["a", None, "b"], ["a", np.nan, "b"], [" a", " A"]]
)
def test_a_pipeline_gets_the_very_categories_that_it_knows(values, form):
    kinds = pd.Series(values * 20, dtype=object if None in values else None)
    frame = pd.DataFrame({"name": [f"n{n}" for n in range(len(kinds))], "kind": kinds})
    y = np.arange(len(kinds)) % len(values)
    model = make_pipeline(
        make_column_transformer((OneHotEncoder(), ["kind"])), LogisticRegression()
    )
    model = VotingClassifier([("one", model)], voting="soft") if form == "vote" else model
    frame.assign(label=y).to_csv("t.csv", index=False)
    seeds = "t.csv" if form == "csv" else (frame, y)
    summary = fuzzcore.run(model.fit(frame, y), seeds, corpus="c", oracle="label", **SETTINGS)
    assert (summary.seeds, summary.seeds_skipped) == (len(y), 0)
    assert {finding.oracle for finding in fuzzcore.open("c").findings()} == {"label"}


def test_a_column_that_a_pipeline_drops_is_not_taken_for_the_labels():
    frame, y = people()
    steps = make_column_transformer((StandardScaler(), ["age", "dose"]), (OneHotEncoder(), ["job"]))
    model = fuzzcore.model_of(make_pipeline(steps, LogisticRegression()).fit(frame, y))
    frame.to_csv("bare.csv", index=False)
    frame.assign(approved=y).to_csv("t.csv", index=False)
    assert seeds_from("bare.csv", model).labels is None
    assert seeds_from("t.csv", model).labels.tolist() == y.tolist()


def test_a_frame_holds_tags_as_columns_lists_or_text():
    names, tags = ["cat", "dog", "bird"], np.array([[1, 1, 0], [0, 0, 0], [0, 1, 1], [1, 0, 0]])
    frame = pd.DataFrame({"size": [1.5, 2.5, 3.5, 4.5], "weight": [4.0, 2.0, 7.0, 1.0]})
    columns = pd.DataFrame(tags[:, ::-1], columns=names[::-1])
    lists = [np.array(names)[row == 1].tolist() for row in tags]
    for source, label in (
        ((frame, columns), None),
        (frame.join(columns), names[::-1]),
        (frame.assign(labels=lists), None),
        (frame.assign(labels=[";".join(each) or None for each in lists]), None),
    ):
        read = seeds_from(source, task="multilabel", classes=names, label=label)
        assert np.array_equal(read.labels, tags)
