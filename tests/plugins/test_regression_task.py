"""Models that predict values, and the metamorphic oracle. Findings are recomputed in NumPy."""

import numpy as np
import pytest
import torch
from torch import nn

import fuzzcore
from support import LENET, SEEDS, digits, onnx_scores, write

SOURCE = '''
import torch

class Balance(torch.nn.Module):
    """Returns how far right the ink lies, and how far down. A mirror negates the first output."""

    def __init__(self, outputs=1, unit=1.0):
        super().__init__()
        self.outputs, self.unit = outputs, unit

    def forward(self, x):
        places = torch.linspace(-1, 1, 28)
        both = torch.stack([(x * places).mean((1, 2, 3)), (x * places[:, None]).mean((1, 2, 3))], 1)
        return (20 * self.unit * both[:, : self.outputs]).squeeze()
'''
NAMES = {}
exec(SOURCE, NAMES)
Balance = NAMES["Balance"]


def values(inputs, outputs=1):
    """Return the outputs of `Balance`, computed in NumPy."""
    places = np.linspace(-1, 1, 28)
    inputs = np.asarray(inputs, np.float64).reshape(-1, 28, 28)
    both = [(inputs * places).mean((1, 2)), (inputs * places[:, None]).mean((1, 2))]
    return 20 * np.stack(both[:outputs], 1)


def labelled(outputs=1):
    """Return 200 digits, with labels that are the outputs of `Balance` plus a small error."""
    x = digits()[0][:200]
    errors = np.random.default_rng(0).standard_t(3, size=(200, outputs)) * [0.01, 0.02][:outputs]
    return x, (values(x / 255, outputs) + errors).squeeze()


def run(model, seeds, **settings):
    settings = {"samples": 2000, "rng": 1, "mutator": "translate", **settings}
    return fuzzcore.run(model, seeds, corpus="c", **settings)


@pytest.mark.parametrize("outputs", [1, 2])
def test_a_sample_fails_if_its_squared_error_exceeds_lambda_times_the_mean(cli, outputs):
    x, y = labelled(outputs)
    summary = run(Balance(outputs), (x, y), oracle="metamorphic:lambda=4")
    squares = (values(x / 255, outputs) - y.reshape(200, -1)) ** 2
    limits = 4 * squares.mean(0)
    assert summary.seeds_skipped == (squares > limits).any(1).sum() > 0
    assert (summary.task, summary.class_pairs, summary.confusion) == ("regression", None, [])

    assert cli("export", "c", "-o", "f.npz").code == 0
    found = np.load("f.npz")
    assert found["label"].shape == found["predicted"].shape == y[found["seed_index"]].shape
    np.testing.assert_allclose(found["label"], y[found["seed_index"]], atol=1e-6)
    predicted = values(found["inputs"], outputs)
    np.testing.assert_allclose(found["predicted"], predicted.squeeze(), atol=1e-5)
    output, is_above = divmod(found["outcome"], 2)
    assert set(found["outcome"]) == set(range(2 * outputs))
    errors = (predicted - found["label"].reshape(predicted.shape))[np.arange(len(output)), output]
    assert (errors**2 > limits[output]).all()
    np.testing.assert_array_equal(errors > 0, is_above)
    np.testing.assert_array_equal(np.char.endswith(found["symptom"], "too high"), is_above)


@pytest.mark.parametrize("unit", [1e-5, 1, 1e6])
def test_a_tolerance_needs_no_labels_and_takes_any_unit(unit):
    oracle = f"metamorphic:tolerance={0.3 * unit}"
    summary = run(Balance(1, unit), labelled()[0], task="regression", oracle=oracle)
    assert 0 == summary.seeds_skipped < summary.findings < summary.failures < summary.samples
    for finding in fuzzcore.open("c").findings():
        assert abs(values(finding.input) - values(finding.seed)) > 0.3
        assert finding.label == pytest.approx(unit * values(finding.seed).item(), abs=1e-5 * unit)


@pytest.mark.parametrize("oracle", ["metamorphic", "metamorphic:tolerance=0.01"])
@pytest.mark.parametrize(("negate", "holds"), [("0", True), ("true", False), ("false", False)])
def test_reflect_negates_only_the_outputs_that_its_option_names(oracle, negate, holds):
    summary = run(Balance(2), labelled(2), mutator=f"reflect:negate={negate}", oracle=oracle)
    assert (summary.failures == 0) == holds


@pytest.mark.parametrize("preset", ["guided", "mul2", "deeptest", "deephunter"])
def test_every_preset_falls_back_on_the_metamorphic_oracle(cli, preset):
    x, y = labelled()
    np.savez("s.npz", x=x, y=y)
    model = f"{write('net.py', SOURCE)}:Balance"
    result = cli("run", model, "s.npz", "-o", "c", "--preset", preset, "--samples", 1000)
    assert result.code == 0
    assert "class" not in result.out
    assert "without it" not in result.err
    assert cli("resume", "c", "--samples", 200, "--json").json["samples"] == 1200
    assert {finding.oracle for finding in fuzzcore.open("c").findings()} == {"metamorphic"}


def test_margins_guide_the_search_of_a_black_box_regression():
    chosen = {"black_box": True, "radius": 0.95, "queries": 20_000, "rng": 1}
    chosen |= {"task": "regression", "oracle": "metamorphic:tolerance=0.25"}
    led, blind = (
        fuzzcore.run(Balance(2), digits()[0][:20], corpus=kind, coverage=kind, **chosen).findings
        for kind in ("margin", "none")
    )
    assert led > 2 * blind + 20


def test_the_guided_search_drives_a_tabular_regression_further_than_sampling():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(40, 16), nn.Tanh(), nn.Linear(16, 1))
    rows = np.random.default_rng(0).normal(size=(50, 40)).astype(np.float32)
    chosen = {"task": "regression", "oracle": "metamorphic:tolerance=0.15", "radius": 0.2, "rng": 1}
    guided, sampled = (
        fuzzcore.run(model, rows, corpus=name, preset=name, queries=5000, **chosen).findings
        for name in ("guided", "mul2")
    )
    assert guided > 90 > 10 * sampled


@pytest.mark.parametrize("softmax", [False, True])
def test_a_tolerance_also_applies_to_the_scores_of_a_classifier(softmax):
    tolerance = 0.3 if softmax else 6
    summary = run(LENET, SEEDS, oracle=f"metamorphic:tolerance={tolerance},softmax={softmax}")
    found = list(fuzzcore.open("c").findings())
    after, before = (
        torch.from_numpy(onnx_scores(LENET, [getattr(f, name) for f in found]))
        for name in ("input", "seed")
    )
    changes = after.softmax(1) - before.softmax(1) if softmax else after - before
    for finding, change in zip(found, changes, strict=True):
        assert change[finding.outcome // 2] * (1 if finding.outcome % 2 else -1) > tolerance
    assert summary.failures < summary.samples
    assert any(finding.predicted == finding.label for finding in found)


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        ("labelled.npz --oracle label", "for classifiers, and the task is regression"),
        ("labelled.npz --oracle adjacency", "for classifiers"),
        ("labelled.npz --mutator splice", "for classifiers"),
        ("labelled.npz --oracle differential", "--against"),
        ("labelled.npz --against net.py:Balance", "differential:tolerance=T"),
        ("labelled.npz --oracle metamorphic:lambda=2,tolerance=1", "two rules"),
        ("labelled.npz --mutator reflect", "negate=true"),
        ("labelled.npz --task classification", "no class number"),
        ("bare.npz", "--task regression"),
        ("bare.npz --task regression", "there are no labels"),
        ("whole.npz", "--task regression"),
        ("exact.npz", "fits its labels exactly"),
    ],
)
def test_components_and_labels_that_do_not_fit_a_regression_are_refused(refused, flags, phrase):
    x, y = labelled()
    np.savez("labelled.npz", x=x, y=y)
    np.savez("bare.npz", x=x)
    np.savez("whole.npz", x=x, y=np.arange(200))
    np.savez("exact.npz", x=x, y=values(x / 255))
    write("net.py", SOURCE)
    refused(["run", "net.py:Balance", *flags.split(), "-o", "c", "--samples", 10], phrase)


def test_outputs_that_add_up_to_1_on_one_seed_are_not_taken_for_probabilities():
    rows = np.array([[0.25, 0.75], [9.0, 2.0], [3.0, 8.0]], np.float32)
    oracle = "metamorphic:tolerance=2"
    assert run(nn.Identity(), rows, mutator="sphere", radius=0.5, oracle=oracle).findings > 0


def test_metamorphic_without_a_tolerance_is_refused_for_a_classifier(refused):
    refused(["run", LENET, SEEDS, "-o", "c", "--oracle", "metamorphic"], "is for regression")


def test_labels_in_other_units_get_a_warning(caplog):
    x, y = labelled()
    run(Balance(1, 57.3), (x, y), samples=10)
    assert "a constant would have" in caplog.text
