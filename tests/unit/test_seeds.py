"""The same seeds, however they were saved, give the same campaign."""

import numpy as np
import pytest
import torch
from torch import nn

import fuzzcore
from fuzzcore import SeedData
from fuzzcore.inputs.features import describe_bounds
from fuzzcore.inputs.prepare import PrepareOptions, prepare
from support import LENET, digits, findings_of

SETTINGS = {"radius": 9, "rng": 1, "samples": 500}


@pytest.mark.parametrize(
    "saved",
    [
        lambda x, y: (x[..., None], y[:, None]),
        lambda x, y: (x[:, None] / 255, y.astype(float)),
        lambda x, y: (x.astype(">i4"), np.eye(10)[y]),
        lambda x, y: (np.asfortranarray(x), y.astype(np.uint8)),
        lambda x, y: (torch.from_numpy(x).div(255).requires_grad_(), torch.from_numpy(y)),
    ],
)
def test_every_array_form_of_the_same_images_gives_the_same_findings(saved):
    fuzzcore.run(LENET, digits(), corpus="plain", **SETTINGS)
    fuzzcore.run(LENET, saved(*digits()), corpus="c", **SETTINGS)
    assert findings_of("c") == findings_of("plain") != []


def test_colour_is_put_channels_first():
    x = np.random.default_rng(0).integers(0, 256, (2, 8, 6, 3), np.uint8)
    for saved in (x, x.transpose(0, 3, 1, 2)):
        np.testing.assert_array_equal(
            prepare(SeedData(saved), PrepareOptions(), None).compact[:, 1], x[..., 1]
        )


def test_floats_off_the_grid_are_not_rounded():
    x = digits()[0][:50, None] / np.float32(256)
    fuzzcore.run(LENET, x, corpus="c", **SETTINGS)
    findings = list(fuzzcore.open("c").findings())
    assert findings
    for finding in findings:
        np.testing.assert_array_equal(finding.seed, x[finding.seed_index])
        assert np.linalg.norm(finding.input.astype(float) - finding.seed) <= 9


def test_without_labels_the_models_answer_is_the_label():
    summary = fuzzcore.run(LENET, digits()[0], corpus="c", **SETTINGS)
    assert (summary.seeds, summary.seeds_skipped) == (1000, 0)


def test_max_seeds_is_even_across_classes_and_keeps_the_row_numbers():
    x, y = digits()
    assert np.bincount(y[prepare(SeedData(x), PrepareOptions(30), y).rows]).tolist() == [3] * 10
    fuzzcore.run(LENET, (x, y), corpus="c", max_seeds=30, **SETTINGS)
    findings = list(fuzzcore.open("c").findings())
    assert findings
    for finding in findings:
        np.testing.assert_array_equal(np.rint(finding.seed[0] * 255), x[finding.seed_index])


def test_features_stay_in_their_own_units():
    random = np.random.default_rng(0)
    x = np.stack([random.integers(18, 90, 200), random.uniform(0, 5e4, 200)], 1)
    model = nn.Linear(2, 2)
    model.load_state_dict({"weight": torch.tensor([[1e3, 0], [0, 1]]), "bias": torch.zeros(2)})
    fuzzcore.run(model, x, corpus="c", radius=0.1, oracle="label", samples=2000, rng=0)
    findings = list(fuzzcore.open("c").findings())
    assert findings
    for finding in findings:
        age, income = finding.input
        assert age == round(age)
        assert int(income > 1e3 * age) == finding.predicted != finding.label
        assert np.linalg.norm((finding.input - finding.seed) / np.ptp(x, axis=0)) <= 0.1


@pytest.mark.parametrize(
    ("kind", "shape", "sentences"),
    [
        ("image", [1, 4, 4], ""),
        ("table", [16], " Bounds: every value 0 to 1."),
        ("signal", [1, 4, 4], " Bounds: every value 0 to 1."),
    ],
)
def test_a_claim_states_the_unit_bounds_unless_the_input_is_an_image(kind, shape, sentences):
    space = {"kind": "unit", "input": kind, "shape": shape, "levels": None}
    assert describe_bounds(space, "l2", 1.0) == sentences
