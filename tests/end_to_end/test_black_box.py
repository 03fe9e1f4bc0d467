"""Functions as models: those that return scores, labels or names, and slow or rate-limited ones."""

import time

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression

import fuzzcore
from support import digits, findings_of, lenet, write

X, Y = (part[:40] for part in digits())
WORDS = np.array(["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"])
NET = lenet()


def scores(x):
    assert (type(x), x.dtype, x.shape[1:]) == (np.ndarray, np.float32, (1, 28, 28))
    return NET(torch.from_numpy(x)).detach().numpy()


def run(model, seeds=(X, Y), corpus="c", **settings):
    settings = {"preset": "mul2", "radius": 10, "samples": 300, "rng": 1} | settings
    return fuzzcore.run(model, seeds, corpus=corpus, **settings)


@pytest.mark.parametrize(
    ("model", "seeds", "settings"),
    [
        (scores, (X, Y), {}),
        (lambda x: scores(x).astype(float).tolist(), (X, Y), {}),
        (lambda x: list(scores(x)), (X, Y), {}),
        (lambda x: scores(x).argmax(1).tolist(), (X, Y), {}),
        (lambda x: scores(x).argmax(1).astype(float), (X, Y), {}),
        (lambda x: np.eye(10, dtype=int)[scores(x).argmax(1)], (X, Y), {}),
        (lambda x: scores(x).argmax(1).astype(str), (X, Y), {}),
        (lambda x: WORDS[scores(x).argmax(1)].tolist(), (X, Y), {"classes": list(WORDS)}),
        (
            lambda x: np.char.upper(WORDS)[scores(x).argmax(1)],
            (X, WORDS[Y]),
            {"classes": list(WORDS)},
        ),
        (lambda: scores, (X, Y), {}),
    ],
)
def test_every_form_of_answer_gives_the_same_findings(model, seeds, settings, monkeypatch):
    monkeypatch.setattr(
        "fuzzcore.campaign.preflight.model._LONGEST_STEP_SECONDS", 1e9
    )  # whatever the load
    run(NET, corpus="plain")
    run(model, seeds, **settings)
    assert findings_of("c") == findings_of("plain") != []


@pytest.mark.parametrize("seeds", [X[Y < 3], (X[Y < 3], WORDS[Y[Y < 3]])])
def test_unlisted_class_names_are_learnt_and_survive_a_resume(seeds):
    def named(x):
        return WORDS[scores(x).argmax(1)]

    run(named, seeds, samples=100)
    fuzzcore.resume("c", model=named, samples=500)
    corpus = fuzzcore.open("c")
    names = corpus.class_names()
    assert len(set(names)) == len(names) > 3
    for finding in corpus.findings():
        assert names[finding.predicted] == named(finding.input[None])[0] != names[finding.label]


def test_a_model_that_answers_in_names_needs_classes_if_labels_are_numbers():
    with pytest.raises(fuzzcore.InputError, match="--classes"):
        run(lambda x: WORDS[scores(x).argmax(1)])


@pytest.mark.parametrize("name", ["fitted", "fitted.predict", "fitted.predict_proba"])
def test_findings_of_a_scikit_learn_classifier_hold_under_its_predict(cli, name):
    random = np.random.default_rng(0)
    x = random.normal(size=(90, 3)).astype(np.float32) * [1, 2, 4]
    y = np.select([x[:, 0] > 0.5, x[:, 1] > 0], [7, -1], 3)
    np.savez("s.npz", x=x, y=y)
    write(
        "m.py",
        """
        import numpy
        from sklearn.linear_model import LogisticRegression
        fitted = LogisticRegression().fit(*numpy.load("s.npz").values())
        """,
    )
    result = cli("run", f"m.py:{name}", "s.npz", "-o", "c", "--samples", 2000, "--radius", 0.1)
    assert (result.code, "warning" in result.err) == (0, False)
    findings, fitted = list(fuzzcore.open("c").findings()), LogisticRegression().fit(x, y)
    answers = fitted.predict([finding.input for finding in findings])
    assert (answers == fitted.classes_[[finding.predicted for finding in findings]]).all()
    assert (answers != y[[finding.seed_index for finding in findings]]).all()


def test_no_second_has_more_queries_than_the_rate():
    calls = []
    summary = run(
        lambda x: calls.append((time.monotonic(), len(x))) or scores(x),
        rate="120/s",
        batch_size=25,
        samples=150,
    )
    assert sum(rows for _, rows in calls) == summary.queries > 200
    assert max(rows for _, rows in calls) == 25
    for start, _ in calls:
        assert sum(rows for moment, rows in calls if start <= moment < start + 1) <= 120


def test_a_call_that_raises_retry_is_repeated_and_counted_once():
    calls = []

    def busy(x):
        calls.append(x.copy())
        x[:] = x if len(calls) % 2 == 0 else 0
        if len(calls) % 2:
            raise fuzzcore.Retry(0.001)
        return scores(x)

    assert run(busy).queries == run(scores, corpus="plain").queries
    assert findings_of("c") == findings_of("plain")


def test_a_model_that_never_answers_again_still_stops_at_the_time_limit(monkeypatch):
    monkeypatch.setattr("fuzzcore.engine.fuzzer._PATIENCE_SECONDS", 0.1)

    def closed(x):
        if len(x) > 100:
            raise fuzzcore.Retry(1e6)
        return scores(x)

    assert run(closed, time=0.2).stopped == "time"


def test_a_slow_black_box_gets_small_batches():
    sizes = []
    summary = run(
        lambda x: time.sleep(0.02 * len(x)) or sizes.append(len(x)) or scores(x),
        (X[:32], Y[:32]),
        radius=2,
        samples=16,
    )
    assert max(sizes[-2:]) <= 8
    assert summary.samples == 16


def test_another_black_box_is_refused_on_resume():
    run(scores)
    with pytest.raises(fuzzcore.InputError, match="answers differently"):
        fuzzcore.resume("c", model=lambda x: scores(1 - x), samples=5)
