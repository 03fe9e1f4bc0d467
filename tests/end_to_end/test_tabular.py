"""Campaigns on rows of features."""

import json

import numpy as np
import pytest
import torch

import fuzzcore
from fuzzcore.inputs.ball import Ball
from fuzzcore.inputs.space import FeatureSpace
from support import ORDERS, onnx_scores, write

FEATURES = [
    fuzzcore.Feature("age", "integer", 17.0, 90.0),
    fuzzcore.Feature("pay", "real", -5.0, 1e5),
    fuzzcore.Feature("job", "categorical", 0.0, 9.0),
    fuzzcore.Feature("town", "categorical", 0.0, 40.0),
    fuzzcore.Feature("sex", "categorical", 0.0, 1.0, frozen=True),
    fuzzcore.Feature("height", "real", 1.0, 2.0, frozen=True),
]


def distances(inputs, seeds, features, norm):
    """Return the distances between rows, computed without the code under test."""
    change = np.abs(np.asarray(inputs, float) - np.asarray(seeds, float))
    for column, f in enumerate(features):
        is_category = f.kind == "categorical"
        change[:, column] = (
            change[:, column] > 0 if is_category else change[:, column] / (f.high - f.low)
        )
    return np.linalg.norm(change, ORDERS[norm], axis=1)


@pytest.mark.parametrize("norm", ORDERS)
@pytest.mark.parametrize("radius", [0.3, 1, 1.2, 2])
def test_confined_rows_are_valid_and_a_change_of_category_has_distance_one(norm, radius):
    space, rng = FeatureSpace(FEATURES), torch.Generator().manual_seed(0)
    ball = Ball(space, norm, max(radius, 1) if norm == "l0" else radius)
    low, high = space.bounds
    seeds, wild = (low + (high - low) * torch.rand(500, 6, generator=rng) * k for k in (1, 1.3))
    seeds = space.snap(seeds)
    inputs, reported = ball.confine(wild, seeds)
    measured = distances(inputs, seeds, FEATURES, norm)
    np.testing.assert_allclose(reported, measured, 1e-4, 1e-6)
    assert 0.8 * ball.radius < measured.max() * (2 if norm == "linf" else 1)
    assert measured.max() <= ball.radius * (1 + 1e-7)
    assert torch.equal(inputs, space.snap(inputs))
    assert torch.equal(inputs[:, 4:], seeds[:, 4:])
    assert (inputs[:, 2:4] != seeds[:, 2:4]).any() == (ball.radius >= 1)
    assert torch.equal(ball.confine(inputs, seeds)[0], inputs)


@pytest.mark.parametrize("radius", [None, 1.1])
def test_findings_on_the_adult_data_keep_to_their_features(cli, data, radius):
    model, written = (
        data / "tabular/models/fairify_AC-4.onnx",
        json.loads((data / "tabular/adult_features.json").read_text()),
    )
    written["sex"]["frozen"] = written["race"]["frozen"] = True
    flags = (
        [
            "--features",
            write("f.json", json.dumps(written)),
            "--oracle",
            "label",
            "--radius",
            radius,
        ]
        if radius
        else []
    )
    result = cli(
        "run",
        model,
        data / "tabular/adult_test.csv",
        "-o",
        "c",
        "--max-seeds",
        200,
        "--samples",
        3000,
        "--rng",
        1,
        *flags,
    )
    assert "single output is taken for a logit" in result.err
    assert ("age 17 to 90 (whole)" in result.err) == (radius is None)
    findings = list(fuzzcore.open("c").findings())
    inputs, seeds = (np.stack([getattr(f, name) for f in findings]) for name in ("input", "seed"))
    assert len(findings) > 30
    assert ((onnx_scores(model, inputs)[:, 0] > 0) != [f.label for f in findings]).all()
    assert (inputs == inputs.round()).all()
    assert all(
        f["min"] <= column.min() <= column.max() <= f["max"]
        for f, column in zip(written.values(), inputs.T, strict=True)
    )
    for finding in findings:
        changed = [
            name for name, a, b in zip(written, finding.input, finding.seed, strict=True) if a != b
        ]
        assert [step.partition(":")[0] for step in finding.steps.split("; ")] == changed
    if radius:
        assert (inputs[:, 7:9] == seeds[:, 7:9]).all()
        # The closest examples change no category, so these come from a search that only samples.
        flags += "--max-seeds", 200, "--samples", 3000, "--mutator", "sphere"
        cli("run", model, data / "tabular/adult_test.csv", "-o", "sampled", *flags)
        steps = " ".join(finding.steps for finding in fuzzcore.open("sampled").findings())
        assert any(value in steps for value in written["relationship"]["values"])
        assert cli("resume", "c", "--samples", 10).code == 0
