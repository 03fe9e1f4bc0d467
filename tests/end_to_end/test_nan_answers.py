"""An answer of NaN or infinity is a failure under every oracle."""

import numpy as np
import pytest
import torch
from planted_faults import Planted, as_function, gate, robust_model
from torch import nn

import fuzzcore


@pytest.mark.parametrize("oracle", ["adjacency", "label", "metamorphic:tolerance=100"])
def test_nan_is_a_finding_whatever_the_oracle(cli, oracle):
    _, (seeds, labels) = robust_model()
    model = Planted(seeds, [3, 4], "nan", 1, "edge", "l2", np.random.default_rng(0))
    gate(model, (seeds, labels), queries=3000, oracle=oracle)
    findings = list(fuzzcore.open("c").findings())
    assert [(f.seed_index, f.predicted) for f in findings] == [(3, -1), (4, -1)]
    assert {f.symptom for f in findings} == {"the model returns NaN or infinity"}
    assert model(torch.tensor(np.stack([f.input for f in findings]))).isnan().all()
    assert fuzzcore.replay("c", model=model).still_failing == 2
    assert cli("report", "c", "-o", "r.html").code == cli("export", "c", "-o", "f").code == 0


def test_nan_is_a_finding_in_a_regression_and_from_a_model_of_against():
    good, (seeds, labels) = robust_model()
    bad = Planted(seeds, [3], "nan", 1, "edge", "l2", np.random.default_rng(0))
    values = {"task": "regression", "oracle": "metamorphic:tolerance=100"}
    assert "1 of 20 seeds" in gate(bad, seeds, "a", queries=3000, **values)["reason"]
    assert "1 of 20 seeds" in gate(good, (seeds, labels), "b", queries=3000, against=bad)["reason"]
    assert "--against returns NaN" in next(fuzzcore.open("b").findings()).symptom


@pytest.mark.parametrize("is_function", [False, True])
def test_minus_infinity_in_a_losing_class_is_no_finding(is_function):
    inner, seeds = robust_model()

    class Masked(nn.Module):
        def forward(self, x):
            return nn.functional.pad(inner(x), (0, 1), value=-torch.inf)

    assert gate(as_function(Masked()) if is_function else Masked(), seeds, queries=2000)["passed"]


def test_a_seed_with_an_infinite_score_is_skipped():
    model, (seeds, labels) = robust_model()

    def overflows(x):
        return np.where((x == seeds[0]).all(1)[:, None], [np.inf, 0], as_function(model)(x))

    assert fuzzcore.run(overflows, (seeds, labels), corpus="c", samples=10).seeds_skipped == 1
