"""The published presets on their papers' kind of model. onnxruntime recomputes each finding."""

import numpy as np
import pytest

import fuzzcore
from support import onnx_scores, quantised

NARROW = (
    "chain:rule=deeptest,of=rotate:translate:scale,rotate=-10:10,translate=-10%:10%,scale=0.9:1.1"
)


def exported(cli, *arguments):
    summary = cli("run", *arguments, "-o", "c", "--rng", 1, "--json").json
    assert cli("export", "c", "-o", "f.npz").code == 0
    return summary, dict(np.load("f.npz"))


@pytest.mark.parametrize(("flags", "least"), [((), 120), (("--mutator", NARROW), 25)])
@pytest.mark.slow
def test_deeptest_finds_steering_errors(cli, data, flags, least):
    model, seeds = data / "driving/models/dronet_steering.onnx", data / "driving/prepared.npz"
    summary, found = exported(cli, model, seeds, "--preset", "deeptest", "--samples", 5000, *flags)
    frames, angles = (np.load(seeds)[name] for name in "xy")
    squares = (onnx_scores(model, frames[:, None] / np.float32(255))[:, 0] - angles) ** 2
    limit, rows = 5 * squares.mean(), found["seed_index"]
    assert summary["seeds_skipped"] == (squares > limit).sum() == 10
    assert summary["seeds_broken"] == len(set(rows)) >= least
    assert (squares[rows] <= limit).all()
    assert ((onnx_scores(model, found["inputs"])[:, 0] - angles[rows]) ** 2 > limit).all()


def test_deepxplore_makes_its_three_lenets_disagree_under_each_constraint(cli, data):
    models = [data / f"mnist/models/deepxplore_lenet{size}.onnx" for size in (1, 4, 5)]
    seeds, against = data / "mnist/mul2_inputs1000.npz", [f"--against={m}" for m in models[1:]]
    flags = ("--preset", "deepxplore", "--samples", 500, *against)
    summary, found = exported(cli, models[0], seeds, *flags)
    assert [counts["findings"] > 0 for counts in summary["mutators"].values()] == [True] * 3
    alone = fuzzcore.coverage(models[0], seeds, coverage="nc").coverage["nc"]
    assert summary["coverage"]["nc"]["covered"] > alone["covered"]
    for name, agree in (("seeds", True), ("inputs", False)):
        classes = np.stack([onnx_scores(model, found[name]).argmax(1) for model in models])
        assert ((classes == classes[0]).all(0) == agree).all()


@pytest.mark.parametrize("flags", [("--radius", 2), ("--preset", "tensorfuzz", "--radius", 0.4)])
def test_lenet5_and_its_eight_bit_copy_differ(cli, data, flags):
    model, seeds = data / "mnist/models/deephunter_lenet5.onnx", data / "mnist/mul2_inputs1000.npz"
    copy = quantised(model, "static", np.load(seeds)["x"])
    summary, found = exported(cli, model, seeds, "--against", copy, "--queries", 30_000, *flags)
    assert summary["findings"] > 0
    ours, theirs = (onnx_scores(file, found["inputs"]).argmax(1) for file in (model, copy))
    assert (ours != theirs).all()
