"""What is exported must fail in a runtime that we did not write."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from support import LENET, RUN, SEEDS, assert_valid, distances_in_levels, onnx_scores


def assert_real(model, seeds_file, norm, radius, mean=0.0, std=1.0):
    with np.load("f.npz", allow_pickle=False) as found, np.load(seeds_file) as saved:
        found, x, y = dict(found), saved["x"], saved["y"]
    inputs, seeds, rows = found["inputs"], found["seeds"], found["seed_index"]
    assert len(inputs) > 10
    x = x[:, None] if x.ndim == 3 else x.transpose(0, 3, 1, 2)
    np.testing.assert_array_equal(seeds, x[rows].astype(np.float32) / np.float32(255))
    np.testing.assert_array_equal(found["label"], y[rows])
    assert_valid(inputs, seeds, norm, radius)
    np.testing.assert_allclose(found["distance"], distances_in_levels(inputs, seeds, norm), 1e-5)
    assert found["distance"].max() <= radius
    mean, std = (np.float32(value).reshape(-1, 1, 1) for value in (mean, std))
    np.testing.assert_array_equal(onnx_scores(model, (seeds - mean) / std).argmax(1), y[rows])
    answers = onnx_scores(model, (inputs - mean) / std).argmax(1)
    np.testing.assert_array_equal(answers, found["predicted"])
    assert (answers != y[rows]).all()
    assert len(set(zip(rows, answers, strict=True))) == len(inputs)
    return len(inputs)


@pytest.mark.parametrize(
    ("norm", "radius"), [("l2", 7), ("linf", 120 / 255), ("l1", 140), ("l0", 120)]
)
def test_findings_fail_under_onnxruntime(cli, norm, radius):
    ball = "--norm", norm, "--radius", radius
    totals = cli("run", LENET, SEEDS, "-o", "c", *ball, "--samples", 8000, "--json").json
    assert cli("export", "c", "-o", "f.npz", "--json").json["findings"] == totals["findings"]
    assert assert_real(LENET, SEEDS, norm, radius) == totals["findings"]


@pytest.mark.parametrize(("name", "radius"), [("lenet1", 4), ("lenet5", 11)])
def test_findings_on_the_papers_models(cli, data, name, radius):
    model = data / f"mnist/models/deephunter_{name}.onnx"
    seeds = data / "mnist/mul2_inputs1000.npz"
    cli("run", model, seeds, "-o", "c", "--radius", radius, "--samples", 50_000)
    cli("export", "c", "-o", "f.npz")
    assert_real(model, seeds, "l2", radius)


def test_findings_in_colour_with_normalisation(cli, data):
    model, seeds = data / "cifar10/models/deephunter_resnet20.onnx", data / "cifar10/test1000.npz"
    mean, std = [0.4914, 0.4822, 0.4465], [0.2470, 0.2435, 0.2616]
    flags = "--mean", mean, "--std", std, "--max-seeds", 200, "--radius", 3, "--samples", 600
    cli("run", model, seeds, "-o", "c", *flags)
    cli("export", "c", "-o", "f.npz")
    assert_real(model, seeds, "l2", 3, mean, std)


def test_no_findings_is_an_empty_file_with_every_column(cli):
    cli("run", LENET, SEEDS, "-o", "c", "--radius", 0.2, "--max-seeds", 5, "--samples", 10)
    assert cli("export", "c", "-o", "f.npz").code == 0
    with np.load("f.npz", allow_pickle=False) as found:
        assert found["inputs"].shape == found["seeds"].shape == (0, 1, 28, 28)
        assert set(found.files) == {
            *("inputs", "seeds", "seed_index", "seed_name", "label", "predicted"),
            *("distance", "mutator", "oracle", "region"),
            *("against", "steps", "outcome", "symptom"),
            *("l0", "l1", "l2", "linf", "ssim", "ciede2000"),
        }


def test_only_an_earlier_export_is_replaced(cli):
    cli(*RUN, "--samples", 100)
    shutil.copy(SEEDS, "seeds.npz")
    assert cli("export", "c", "-o", "seeds.npz").code == 2
    assert Path("seeds.npz").read_bytes() == SEEDS.read_bytes()
    assert [cli("export", "c", "-o", "f.npz").code for _ in range(2)] == [0, 0]
