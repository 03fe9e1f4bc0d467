"""A model gets a table's rows in its own form: its categories, its columns and its integers."""

import json
import warnings

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from torch import nn

import fuzzcore
from support import findings_of, seeds_from, write

SETTINGS = {"samples": 600, "rng": 0}
X = np.random.default_rng(0).normal(size=(80, 3)).astype(np.float32)
Y, NAMES = (X @ [3, 1, -2] > 0).astype(int), ["age", "pay", "debt"]


def save_table(path, columns):
    np.savetxt(path, np.c_[*columns.values()], "%.9g", ",", header=",".join(columns), comments="")
    return path


def table(order, path="t.csv"):
    return save_table(path, {name: X[:, NAMES.index(name)] for name in order} | {"label": Y})


def fitted(order=NAMES):
    """Return an estimator as it is after fitting on a data frame with these columns."""
    model = LogisticRegression(C=1e4).fit(X[:, list(map(NAMES.index, order))], Y)
    model.feature_names_in_ = np.array(order, object)
    return model


@pytest.mark.parametrize(("norm", "radius"), [("l0", 1), ("l2", 1.1), ("linf", 1)])
@pytest.mark.parametrize("kind", ["categorical", "integer"])
@pytest.mark.parametrize("values", [[3, 1, 2], [9, 1, 5], [0.1, -2.5, 0.75]])
def test_numeric_categories_reach_the_model_as_their_own_values(values, kind, norm, radius):
    seen, middle = set(), sorted(values)[1]

    def model(rows):
        seen.update(rows[:, 0].tolist())
        return np.c_[np.zeros(len(rows)), rows[:, 0] - middle + 0.01]

    features = {"size": {"type": kind, "values": values}, "b": {"min": -9, "max": 9}}
    path = save_table("t.csv", {"size": [middle] * 80, "b": X[:, 0], "label": [1] * 80})
    fuzzcore.run(model, path, corpus="c", features=features, norm=norm, radius=radius, **SETTINGS)
    assert seen == set(np.float32(values).tolist())
    findings = list(fuzzcore.open("c").findings())
    assert {f.steps.split("; ")[0] for f in findings} == {f"size: {middle} to {min(values)}"}
    fuzzcore.resume("c", model=model, samples=200)
    fuzzcore.export("c", "out")
    again = seeds_from("out/rows.csv", features="out/features.json")
    assert json.loads(json.dumps(again.space.to_json())) == fuzzcore.open("c").header.space
    assert set(again.compact[:, 0]) == {np.float32(min(values))}
    assert seen == set(np.float32(values).tolist())


def test_a_seed_between_numeric_categories_is_refused():
    with pytest.raises(fuzzcore.InputError, match=r"'a' is 3 in row 1 .* only 1, 5, 9"):
        seeds_from(np.array([[1], [3]]), features={"a": {"values": [1, 5, 9]}})


def test_numbers_with_a_min_of_their_own_are_still_numbered_from_it():
    path = save_table("t.csv", {"a": [10, 30], "label": [0, 1]})
    seeds = seeds_from(path, features={"a": {"values": [10, 20, 30], "min": 0, "max": 2}})
    assert seeds.compact.tolist() == [[0], [2]]


def test_exported_rows_keep_their_values_if_names_look_like_numbers_or_labels():
    features = {"a": {"values": ["1", "2", "3"]}, "label": {"min": 0, "max": 9}}
    x, settings = np.array([[2, 7]] * 5), {"norm": "l0", "radius": 1, **SETTINGS}
    fuzzcore.run(lambda r: r[:, 0] == 1, (x, [0] * 5), corpus="c", features=features, **settings)
    fuzzcore.export("c", "out")
    again = seeds_from("out", features="out/features.json")
    assert (again.compact.tolist(), again.labels.tolist()) == ([[1, 7]] * 5, [0] * 5)


@pytest.mark.parametrize(("edge", "status"), [(0.6, "refuted"), (0.8, "proved")])
def test_a_proof_covers_every_numeric_category(edge, status):
    model = nn.Linear(1, 2)
    model.load_state_dict({"weight": torch.tensor([[0], [1]]), "bias": torch.tensor([edge, 0])})
    features, seeds = {"a": {"values": [0.1, 0.25, 0.75]}}, (np.array([[0.1]]), [0])
    result = fuzzcore.verify(model, seeds, corpus="c", features=features, norm="linf", radius=1)
    assert getattr(result, status) == 1


@pytest.mark.parametrize("method", [None, "predict", "predict_proba"])
@pytest.mark.parametrize("features", [None, {"pay": {}, "debt": {}, "age": {}}])
def test_an_estimator_gets_its_columns_by_name_and_does_not_warn(method, features):
    model = getattr(fitted(), method) if method else fitted()
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        fuzzcore.run(model, (X, Y), corpus="plain", **SETTINGS)
        path = table(["debt", "age", "pay"])
        summary = fuzzcore.run(model, path, corpus="c", features=features, **SETTINGS)
    assert summary.seeds == 80
    assert findings_of("c") == findings_of("plain") != []


def test_an_array_is_in_the_order_of_its_features_file():
    features = {"pay": {}, "debt": {"frozen": True}, "age": {}}
    seeds = seeds_from((X[:, [1, 2, 0]], Y), fuzzcore.model_of(fitted()), features=features)
    np.testing.assert_array_equal(seeds.compact, X)
    assert [feature.frozen for feature in seeds.space.features] == [False, False, True]


def test_a_column_that_an_estimator_misses_is_named():
    model = fuzzcore.model_of(fitted())
    with pytest.raises(fuzzcore.InputError, match=r"t\.csv has no column 'pay'"):
        seeds_from(table(["age", "debt"]), model)
    with pytest.raises(fuzzcore.InputError, match="--features has no column 'debt'"):
        seeds_from(table(NAMES), model, features={"age": {}, "pay": {}})
    with pytest.raises(fuzzcore.InputError, match="3 columns: age, pay, debt"):
        seeds_from(X[:, :2], model)


def test_a_second_estimator_and_a_new_one_get_their_own_order():
    other, against = fitted(["debt", "age", "pay"]), {"oracle": "differential", **SETTINGS}
    summary = fuzzcore.run(fitted(), (X, Y), corpus="d", against=[other], **against)
    assert (summary.seeds, summary.findings) == (80, 0)
    assert fuzzcore.run(fitted(), table(NAMES), corpus="c", **SETTINGS).findings > 0
    assert fuzzcore.replay("c", model=other).not_reproduced == 0
    other.feature_names_in_[0] = "loan"
    with pytest.raises(fuzzcore.InputError, match="column loan, which the seeds lack"):
        fuzzcore.replay("c", model=other)


def test_a_profile_is_put_in_the_order_of_the_seeds():
    model, settings = nn.Sequential(nn.Linear(3, 8), nn.ReLU(), nn.Linear(8, 2)), {"label": "none"}
    results = [
        fuzzcore.coverage(model, table(NAMES), profile=path, task="classification", **settings)
        for path in (table(NAMES, "same.csv"), table(NAMES[::-1], "reversed.csv"))
    ]
    assert results[0] == results[1]


@pytest.mark.parametrize("dtype", [np.int64, np.uint8])
def test_an_embedding_gets_integers(dtype):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(256, 4), nn.Flatten(), nn.ReLU(), nn.Linear(400, 2))
    x = np.random.default_rng(0).integers(0, 256, (40, 100))
    seeds = x.astype(dtype), model(torch.from_numpy(x)).argmax(1)
    assert fuzzcore.run(model, seeds, corpus="c", norm="l0", radius=9, **SETTINGS).seeds == 40
    findings = list(fuzzcore.open("c").findings())
    inputs = torch.tensor(np.stack([finding.input for finding in findings])).long()
    assert model(inputs).argmax(1).tolist() == [finding.predicted for finding in findings]
    assert not model[0]._forward_pre_hooks


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


@pytest.mark.parametrize(
    ("model", "advice"),
    [
        (nn.Embedding(9, 2), r"float32.*\.long\(\)"),
        (Calls(lambda x: nn.functional.one_hot(x)), r"float32.*\.long\(\)"),
        (lambda x: np.eye(9)[x], r"float32.*\.astype\(int\)"),
        (nn.Bilinear(3, 3, 2), "gets one input"),
        (Calls(lambda x, *, mask: x), "gets one input"),
        (lambda x, context: x, "gets one input"),
    ],
)
def test_a_model_that_needs_integers_or_a_second_argument_gets_that_advice(model, advice):
    with pytest.raises(fuzzcore.InputError, match=advice):
        fuzzcore.run(model, abs(X), corpus="c", samples=10)


def nnet_file(high):
    rows = [[1, 64, 2, 64], [64, 2], [0], [0] * 64, [high] * 64, [0] * 65, [high] * 64 + [1]]
    rows += [[0] * 64, [1 / 64] * 64, [0.5], [0]]
    return write("net.nnet", "".join(json.dumps(row)[1:-1] + ",\n" for row in rows))


@pytest.mark.parametrize(
    ("high", "shape", "std"), [(1, (8, 8), None), (1, (64,), None), (255, (8, 8), "1/255")]
)
def test_an_nnet_file_takes_images_in_its_own_units(high, shape, std):
    x = np.random.default_rng(0).integers(0, 256, (40, *shape), np.uint8)
    seeds = x, x.reshape(40, -1).mean(1) > 127.5
    assert fuzzcore.run(nnet_file(high), seeds, corpus="c", std=std, **SETTINGS).seeds == 40


def test_an_nnet_file_whose_bounds_are_not_those_of_images_asks_for_its_scaling():
    with pytest.raises(fuzzcore.InputError, match=r"from 0 to 255.*\n.*--std 1/255"):
        fuzzcore.run(nnet_file(255), np.zeros((4, 8, 8), np.uint8), corpus="c")
