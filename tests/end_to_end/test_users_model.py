"""fuzzcore judges the user's real rows and real model, and not a rounded or misread version."""

import json
import logging
import re
import warnings

import numpy as np
import pytest
import torch
from torch import nn

import fuzzcore
from support import LENET, SEEDS, Around, digits, findings_of, seeds_from, write

RNG = np.random.default_rng(0)
LOADS = RNG.uniform(-3, 3, 60).round(3)
TOO_PRECISE = {
    "unix times": 1_700_000_000 + RNG.integers(0, 10**7, 60),
    "one unix time": np.full(60, 1_700_000_001),
    "fractions of a second": 1_700_000_000.25 + RNG.integers(0, 300, 60),
    "beyond float64's whole numbers": np.full(60, 2**60 + 1),
    "a small spread": 1000 + RNG.uniform(0, 1e-3, 60),
    "merged beside an outlier": np.r_[0, 1 + 1e-9 * np.arange(59)],
    "underflow": np.r_[1e-50, RNG.uniform(0, 1, 59)],
}
ORDINARY = {
    "tenths": RNG.integers(0, 100, 60) / 10,
    "pi": np.full(60, 3.14159265358979),
    "noise of float64": np.tile([0.3, 0.1 + 0.2], 30),
    "random": RNG.normal(100, 1, 60),
    "prices": RNG.uniform(1e5, 1e6, 60).round(2),
    "large and exact": 1024.0 * RNG.integers(10**6, 2 * 10**6, 60),
    "small": RNG.uniform(1e-20, 1e-19, 60),
}
WIDE, NARROW = fuzzcore.Model(nn.Linear(2, 2).double()), fuzzcore.Model(nn.Linear(2, 2))


def table(column):
    """Write a CSV file with `column` under the title 'when', and return its path."""
    rows = (f"{load},{value!r},0" for load, value in zip(LOADS, column.tolist(), strict=True))
    return write("rows.csv", "\n".join(["load,when,label", *rows]))


@pytest.mark.parametrize("name", TOO_PRECISE)
def test_a_column_that_does_not_fit_float32_is_refused_by_name(name):
    x = np.stack([LOADS.astype(TOO_PRECISE[name].dtype), TOO_PRECISE[name]], 1)
    np.savez("rows.npz", x=x)
    sources = [("rows.npz", "x1"), (x, "x1"), (torch.from_numpy(x), "x1"), (x.tolist(), "x1")]
    if x.max() < 2**53:
        sources.append((table(TOO_PRECISE[name]), "when"))
    for source, column in sources:
        for model in (WIDE, fuzzcore.model_of(lambda rows: rows)):
            with pytest.raises(fuzzcore.InputError, match=f"column '{column}' does not fit"):
                seeds_from(source, model)
        kept = seeds_from(source, NARROW).compact[:, 1]
        np.testing.assert_array_equal(kept, x[:, 1].astype(np.float32))


@pytest.mark.parametrize("name", ORDINARY)
def test_a_column_of_ordinary_numbers_is_accepted(name):
    kept = seeds_from(table(ORDINARY[name]), WIDE).compact[:, 1]
    np.testing.assert_array_equal(kept, ORDINARY[name].astype(np.float32))


def test_precision_is_checked_in_wide_tables_and_for_huge_and_tiny_values():
    x = np.c_[RNG.normal(size=(60, 70)), TOO_PRECISE["unix times"]]
    np.savetxt("wide.csv", x, delimiter=",")
    with pytest.raises(fuzzcore.InputError, match="column 'x70'"):
        seeds_from("wide.csv", label="none")
    with pytest.raises(fuzzcore.InputError, match=r"column 'x1'.*1e\+39"):
        seeds_from(np.array([[1.5, 1e39]]), NARROW)
    tiny = RNG.uniform(1e-8, 1e-6, (10, 2)).astype(np.float32)
    np.testing.assert_array_equal(seeds_from(tiny, NARROW).compact, tiny)


def test_precision_is_checked_for_a_profile_a_second_model_and_a_mean():
    x, narrow = np.c_[LOADS, TOO_PRECISE["fractions of a second"]], NARROW.module
    for model, seeds, settings in [
        (WIDE.module, x.astype(np.float32), {"profile": x, "coverage": "kmnc"}),
        (narrow, x, {"against": WIDE.module}),
        (narrow, x, {"mean": [0, 1.7e9]}),
    ]:
        with pytest.raises(fuzzcore.InputError, match="column 'x1'"):
            fuzzcore.run(model, seeds, corpus="c", samples=10, **settings)


def test_a_float64_model_gets_an_exact_mean():
    model, seen = nn.Linear(1, 2).double(), []
    model.register_forward_pre_hook(lambda module, inputs: seen.append(inputs[0]))
    fuzzcore.rank(model, np.full((4, 1), 1_700_000_000), mean=1_699_999_999, task="classification")
    assert seen[0].flatten().tolist() == [1.0] * 4


X = 3 * RNG.normal(size=(200, 2)).astype(np.float32)


class Thresholded:
    """An estimator that predicts 'yes' only if the probability of 'yes' is above `least`."""

    classes_ = np.array(["no", "yes"])

    def __init__(self, least):
        self.least = least

    def predict_proba(self, x):
        share = 1 / (1 + np.exp(-x[:, 0].astype(float)))
        return np.c_[1 - share, share]

    def predict(self, x):
        return self.classes_[(self.predict_proba(x)[:, 1] > self.least).astype(int)]


@pytest.mark.parametrize("least", [0.2, 0.5, 0.8])
def test_an_estimator_fails_where_its_predict_changes(least):
    """`predict` and the likeliest class agree on every seed, and differ only near the boundary."""
    model, x = Thresholded(least), X[np.abs(X[:, 0]) > 1.5]
    settings = {"oracle": "label", "norm": "linf", "radius": 0.2, "samples": 20_000, "rng": 0}
    fuzzcore.run(model, (x, model.predict(x)), corpus="c", **settings)
    findings = list(fuzzcore.open("c").findings())
    answers = model.predict(np.stack([finding.input for finding in findings]))
    assert answers.tolist() == [model.classes_[1 - finding.label] for finding in findings]
    gaps = np.abs(x[:, 0] - np.log(least / (1 - least))) / (0.2 * np.ptp(x[:, 0]))
    broken = {finding.seed_index for finding in findings}
    assert set(np.flatnonzero(gaps < 0.9)) <= broken <= set(np.flatnonzero(gaps <= 1))


def test_the_scores_of_a_scikit_learn_estimator_agree_with_its_predict():
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler
    from sklearn.svm import SVC
    from sklearn.tree import DecisionTreeClassifier

    y = np.digitize(X[:, 0] + np.random.default_rng(1).normal(0, 2, len(X)), [-2, 3])
    with warnings.catch_warnings(action="ignore"):  # that `probability` is deprecated
        model = make_pipeline(StandardScaler(), SVC(probability=True, random_state=0)).fit(X, y)
    inputs = np.random.default_rng(2).uniform(-8, 8, (2000, 2)).astype(np.float32)
    scores, shares = (
        fuzzcore.model_of(model).module(torch.tensor(inputs)),
        model.predict_proba(inputs),
    )
    agrees = shares.argmax(1) == model.predict(inputs)
    assert not agrees.all()
    np.testing.assert_array_equal(scores.argmax(1), model.predict(inputs))
    np.testing.assert_allclose(scores[agrees], shares[agrees], rtol=1e-6)
    np.testing.assert_allclose(scores.sum(1), 1, rtol=1e-5)
    times = np.c_[LOADS, TOO_PRECISE["unix times"]]  # a tree rounds them to float32 itself
    assert fuzzcore.rank(DecisionTreeClassifier().fit(times, LOADS > 0), times).inputs == len(times)


def test_an_estimator_given_with_against_is_judged_by_its_predict():
    settings = {"radius": 0.2, "samples": 3000, "rng": 0}
    fuzzcore.run(Thresholded(0.5), X, against=Thresholded(0.8), corpus="c", **settings)
    inputs = np.stack([finding.input for finding in fuzzcore.open("c").findings()])
    assert (Thresholded(0.5).predict(inputs) != Thresholded(0.8).predict(inputs)).all()


def test_a_tolerance_applies_to_the_unchanged_probabilities_of_an_estimator():
    model = Thresholded(0.8)
    settings = {"oracle": ["metamorphic:tolerance=0.1"], "samples": 500, "rng": 0}
    fuzzcore.run(model, X, corpus="a", **settings)
    fuzzcore.run(model.predict_proba, X, corpus="b", **settings)
    assert findings_of("a") == findings_of("b") != []
    with pytest.raises(fuzzcore.RunError, match="cannot be judged in one campaign"):
        fuzzcore.run(model, X, corpus="c", **settings | {"oracle": ["label", *settings["oracle"]]})


def test_an_estimator_that_predicts_an_unknown_class_is_refused():
    model = Thresholded(0.5)
    model.predict = lambda x: np.where(x[:, 0] > 1, "yes", "unsure")
    with pytest.raises(fuzzcore.RunError, match="'unsure', which has no probability"):
        fuzzcore.run(model, X, corpus="c", samples=10)


@pytest.mark.parametrize("flag", ["against", "surrogate"])
def test_a_second_model_that_lacks_the_normalisation_is_refused(flag):
    """The model gets nearly every seed right even so, and only its scores show the mistake."""
    model = Around(before=lambda x: 0.8 * x + 0.02)
    settings = {"mean": 0.02, "std": 0.8, "max_seeds": 20, "samples": 20}
    with pytest.raises(fuzzcore.InputError, match=f"--{flag} Around,mean=0.02,std=0.8"):
        fuzzcore.run(model, SEEDS, corpus="c", **{flag: model}, **settings)
    for name, other in [("a", {"model": model, "mean": 0}), ("b", LENET)]:
        assert fuzzcore.run(model, SEEDS, corpus=name, **{flag: other}, **settings).samples == 20


def test_a_second_regression_model_that_lacks_the_normalisation_is_refused():
    model = nn.Linear(2, 1)
    settings = {"task": "regression", "oracle": "differential:tolerance=9", "samples": 10}
    with pytest.raises(fuzzcore.InputError, match="mean=1:2,std=1"):
        fuzzcore.run(model, X, against=model, mean=[1, 2], corpus="c", **settings)


def test_a_threshold_keeps_nan_and_infinity_and_gives_finite_scores_for_0_and_1():
    outputs = torch.tensor([[torch.nan], [torch.inf], [-torch.inf], [0.0], [1.0]])
    scores = fuzzcore.Threshold(0.5, True).scores(outputs)[:, 1]
    torch.testing.assert_close(scores[:3], outputs[:3, 0], equal_nan=True)
    assert -20 < scores[3] < 0 < scores[4] < 20
    tiny = fuzzcore.Threshold(1e-9, True)
    assert tiny.scores(torch.tensor([[0.0], [2e-9]])).argmax(1).tolist() == [0, 1]


@pytest.mark.parametrize("is_labelled", [True, False])
def test_small_logits_within_0_and_1_are_still_logits(is_labelled):
    x = X[X.sum(1) > 0.1]
    seeds, broken = (x, np.ones(len(x), int)) if is_labelled else x, []
    settings = {"task": "classification", "oracle": "label", "preset": "mul2", "samples": 3000}
    for scale in (1, 1e-5):
        model = lambda rows, *, scale=scale: scale * rows.sum(1)  # noqa: E731
        fuzzcore.run(model, seeds, corpus=f"c{scale}", radius=0.1, rng=0, **settings)
        broken.append(fuzzcore.open(f"c{scale}").summary().failures)
    assert broken[0] == broken[1] > 0


def test_a_single_output_that_may_be_a_logit_or_a_probability_is_refused():
    seeds = X, np.ones(len(X), int)
    with pytest.raises(fuzzcore.InputError, match="--threshold"):
        fuzzcore.run(lambda rows: 0.1 + 0 * rows[:, 0], seeds, corpus="c", samples=10)


@pytest.mark.parametrize("key", ["logits", "scores"])
def test_a_model_that_returns_an_attention_mask_is_not_taken_for_a_detector(key):
    model = Around(after=lambda y: {key: y, "attention_mask": torch.ones(len(y), 7, dtype=int)})
    x, y = digits()
    assert fuzzcore.rank(model, (x, y)).ranking == fuzzcore.rank(Around(), (x, y)).ranking


def test_unlabelled_outputs_are_refused_or_taken_for_classes_with_a_note(caplog):
    def house(x):
        return np.c_[3e5 + 1e4 * x[:, 0], 3 + x[:, 1] / 9]

    def embedding(x):
        return x / np.linalg.norm(x, axis=1, keepdims=True)

    for model in (house, embedding):
        with pytest.raises(fuzzcore.InputError, match="--task regression"):
            fuzzcore.run(model, X, corpus="c", samples=10)
    with caplog.at_level(logging.INFO, "fuzzcore"):
        assert fuzzcore.run(lambda x: x, X, corpus="c", samples=10).task == "classification"
    assert re.search("taken for the scores of classes.*--task regression", caplog.text)


def test_resume_keeps_bfloat16_until_it_is_turned_off(cli):
    source = """
        import pathlib, torch
        class Net(torch.nn.Module):
            def forward(self, x):
                if torch.is_autocast_enabled("cpu"):
                    pathlib.Path("autocast").touch()
                return x * 1
    """
    np.savez("x.npz", x=X, y=X.argmax(1))
    marker = write("net.py", source).with_name("autocast")
    start = "run", "net.py:Net", "x.npz", "-o", "c", "--bfloat16"
    steps = [start, ("resume", "c"), ("resume", "c", "--no-bfloat16"), ("resume", "c")]
    used = []
    for step in steps:
        assert json.loads(cli(*step, "--samples", 100, "--json").out)["stopped"] == "samples"
        used.append(marker.exists())
        marker.unlink(missing_ok=True)
    assert used == [True, True, False, False]
