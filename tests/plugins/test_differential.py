"""Several models in one campaign. Findings are recomputed by onnxruntime, or by torch alone."""

import copy
import re
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
import safetensors.torch
import torch
from torch import nn

import fuzzcore
from fuzzcore_plugins.loaders.onnx import OnnxFile
from support import DENSE, LENET, SEEDS, digits, offering, onnx_scores, quantised, write

STRIDED = LENET.with_name("strided.onnx")


def run(against, model=LENET, corpus="c", **settings):
    settings = {"rng": 1, "max_seeds": 100, "queries": 8000, **settings}
    summary = fuzzcore.run(model, SEEDS, corpus=corpus, against=against, **settings)
    return summary, list(fuzzcore.open(corpus).findings())


def assert_recomputed(found, *models):
    inputs = np.stack([finding.input for finding in found])
    classes = np.stack([onnx_scores(model, inputs).argmax(1) for model in models], 1)
    assert classes.tolist() == [[finding.predicted, *finding.against] for finding in found]
    assert (classes != classes[:, :1]).any(1).all()


def test_disagreements_are_found_and_seeds_that_already_disagree_are_skipped():
    summary, found = run([DENSE, STRIDED], radius=2, max_seeds=None)
    x, y = digits()
    answers = [
        onnx_scores(m, x[:, None] / np.float32(255)).argmax(1) for m in (LENET, DENSE, STRIDED)
    ]
    assert summary.seeds == (np.stack(answers) == y).all(0).sum() < (answers[0] == y).sum()
    assert summary.against == ["dense.onnx", "strided.onnx"]
    assert_recomputed(found, LENET, DENSE, STRIDED)
    target_is_right = [f for f in found if f.predicted == f.label]
    assert 0 < len(target_is_right) < len(found)
    for finding in target_is_right:
        model, answer = divmod(finding.outcome, 10)
        assert finding.against[model - 1] == answer != finding.label
        assert f"class {answer} in {summary.against[model - 1]}" in finding.symptom


@pytest.mark.parametrize("oracle", ["differential", "differential:tolerance=0"])
def test_a_model_never_disagrees_with_itself(oracle):
    summary, _ = run(LENET, radius=4, oracle=oracle)
    assert summary.failures == summary.findings == 0
    assert summary.samples > 500


@pytest.mark.parametrize("kind", ["static", "dynamic"])
@pytest.mark.slow
def test_disagreements_with_an_eight_bit_onnx_file_hold_in_onnxruntime(kind):
    file = quantised(LENET, kind, digits()[0][:100])
    _, found = run(file, radius=3, queries=20_000)
    assert len(found) >= 3
    assert_recomputed(found, LENET, file)


def test_disagreements_with_a_half_precision_onnx_file_hold_in_onnxruntime():
    model = onnx.load(DENSE)
    for tensor in model.graph.initializer:
        if (array := onnx.numpy_helper.to_array(tensor)).dtype == np.float32:
            tensor.CopyFrom(onnx.numpy_helper.from_array(array.astype(np.float16), tensor.name))
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.elem_type = onnx.TensorProto.FLOAT16
    onnx.save(model, "half.onnx")
    _, found = run(
        "half.onnx", DENSE, oracle="differential:tolerance=0.003", preset="mul2", radius=9
    )
    inputs = np.stack([finding.input for finding in found])
    gaps = onnx_scores("half.onnx", inputs.astype(np.float16)) - onnx_scores(DENSE, inputs)
    assert (np.abs(gaps).max(1) > 0.003).all()


class ScaledByBatch(nn.Module):
    """A model whose rounding depends on the whole batch, as in dynamic quantisation."""

    def __init__(self, module):
        super().__init__()
        self.module = module

    def forward(self, x):
        scores = self.module(x)
        grain = scores.abs().max() / 20
        return (scores / grain).round() * grain + 0.01 * torch.arange(10)


@pytest.mark.parametrize("change", [ScaledByBatch, lambda module: module.bfloat16()])
def test_a_finding_against_a_coarser_module_holds_for_its_input_alone(change):
    model = OnnxFile().load(str(LENET)).module
    other = change(copy.deepcopy(model))
    _, found = run(other, model, radius=3)
    assert found
    for finding in found:
        x = torch.from_numpy(finding.input[None])
        assert model(x).argmax() != other(x.to(next(other.parameters()).dtype)).argmax()


NET = """
    import torch

    def net():
        return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(14 * 14, 10))
"""


def small_checkpoint(name, mean, std):
    """Save the weights of a least-squares fit to normalised digits of half the size."""
    x, y = digits()
    small = nn.functional.interpolate(
        torch.tensor(x)[:, None] / 255, 14, mode="bilinear", antialias=True
    )
    rows = ((small - mean) / std).flatten(1).double()
    fit = torch.linalg.solve(rows.T @ rows + torch.eye(196), rows.T @ torch.eye(10)[y].double())
    state = {"1.weight": 10 * fit.T.float().contiguous(), "1.bias": torch.zeros(10)}
    safetensors.torch.save_file(state, name)


def test_a_second_model_has_its_own_options_and_the_corpus_stores_them(cli, refused, monkeypatch):
    write("net.py", NET)
    small_checkpoint("w.safetensors", 0.9, 0.3)
    spec = "net.py:net,weights=w.safetensors,mean=0.9,std=0.3,size=14"
    start = ("run", LENET, SEEDS, "--samples", 500, "--radius", 2, "--against")
    summary = cli(*start, spec, "-o", "c", "--json").json
    assert summary["seeds"] > 4 * summary["seeds_skipped"]
    assert summary["findings"] > 0
    assert "most of the seeds" in cli(*start, spec.replace("0.9", "-9"), "-o", "wrong").err
    assert cli("resume", "c", "--samples", 100, "--json").json["samples"] == 600

    shutil.copytree("c", "moved")
    monkeypatch.setenv("XDG_STATE_HOME", str(Path("elsewhere").resolve()))
    resume = ("resume", "moved", "--samples", 100, "--model", LENET)
    small_checkpoint("other.safetensors", 0, 1)
    refused(resume, "--against net.py:net,weights=w.safetensors")
    refused([*resume, "--against", "net.py:net,weights=other.safetensors"], "other weights")
    refused([*resume, "--against", spec.replace("0.9", "0.5")], "or options")
    again = cli(*resume, "--against", "net.py:net,weights=w.safetensors", "--json").json
    assert again["samples"] == 700
    assert cli("export", "moved", "-o", "f.npz").code == 0
    assert np.load("f.npz")["against"].shape == (again["findings"], 1)


def test_two_checkpoints_of_one_shared_module_do_not_overwrite_each_other():
    write("shared_net.py", NET.replace("14", "28") + "    one = net()")
    write("net.py", "from shared_net import one")
    for name, bias in (("old", 0), ("new", 1.0)):
        state = {"1.weight": torch.zeros(10, 784), "1.bias": torch.arange(10.0)}
        state["1.weight"][0, 0] = 100 * bias
        safetensors.torch.save_file(state, f"{name}.safetensors")
    against, chosen = "net.py:one,weights=new.safetensors", {"weights": "old.safetensors"}
    summary = fuzzcore.run(
        "net.py:one",
        digits()[0],
        corpus="c",
        against=against,
        preset="mul2",
        radius=4,
        samples=200,
        **chosen,
    )
    assert summary.findings > 0


def test_a_second_model_in_a_campaign_file_is_found_in_the_same_folder(cli):
    file = write("folder/c.toml", f"model='{LENET}'\nseeds='{SEEDS}'\nagainst=['other.onnx,std=1']")
    shutil.copy(DENSE, "folder/other.onnx")
    assert cli("run", file, "-o", "c", "--samples", 10, "--json").json["against"] == ["other.onnx"]


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        (f"--against {DENSE} --oracle label", "no effect"),
        (f"--against {DENSE},scale=2", "MODEL[,weights=FILE]"),
        (f"--against {DENSE},size=14", "--against dense.onnx takes inputs of shape"),
        ("--against new.safetensors", "weights=new.safetensors"),
        ("--against missing.onnx", "does not exist"),
        ("--against net.py:net", "--against net.py:net raised"),
        ("--against five.py:net,size=14", "has 5 outputs, and the target 10"),
        (f"--against {DENSE} --preset deepxplore --black-box", "--black-box forbids"),
        ("--preset deepxplore", "Name another with --against"),
    ],
)
def test_a_wrong_use_of_against_is_refused(refused, flags, phrase):
    write("net.py", NET)
    write("five.py", NET.replace("10", "5"))
    refused(["run", LENET, SEEDS, "-o", "c", "--samples", 10, *flags.split()], phrase)


@pytest.mark.parametrize("constraint", ["light", "occlude", "blackout"])
def test_deepxplore_keeps_to_its_constraint(constraint):
    spec = f"deepxplore:constraint={constraint},most=0.4,stride=0.15,steps=20"
    _, found = run([DENSE, STRIDED], preset="deepxplore", mutator=spec, queries=4000)
    assert_recomputed(found, LENET, DENSE, STRIDED)
    for finding in found:
        image, seed = (np.rint(255 * x[0]) for x in (finding.input, finding.seed))
        numbers = [int(n) for n in re.findall(r"-?\d+", finding.steps)]
        if constraint == "light":
            assert abs(numbers[0]) <= 102
            np.testing.assert_array_equal(image, (seed + numbers[0]).clip(0, 255))
        elif constraint == "occlude":
            side, left, top = numbers
            image[top : top + side, left : left + side] = seed[top : top + side, left : left + side]
            assert side == 10
            np.testing.assert_array_equal(image, seed)
        else:
            assert (image <= seed).all()
            assert (seed - image).sum() <= 36 * numbers[1] * 39


def test_deepxplore_raises_the_neurons_that_a_tracker_names():
    class OneNeuron(fuzzcore.Tracker):
        reads = ("values",)

        def __init__(self, setup, *, neuron: int):
            self.neurons = torch.arange(sum(layer.neurons for layer in setup.layers)) == neuron

        def update(self, trial):
            seen.append(trial.values[:, -10:].argmax(1))
            return torch.zeros(len(trial))

        def coverage(self):
            return fuzzcore.Coverage(0, None)

        def uncovered(self):
            return self.neurons

    class Flat(nn.Module):
        def forward(self, x):
            return 0 * x.flatten(1)[:, :10] + torch.eye(10)[0] * 1e-3

    seen, neurons = [], fuzzcore.coverage(LENET, SEEDS).coverage["nc"]["total"]
    run(
        Flat(),
        mutator="deepxplore:constraint=occlude,side=28,steps=20,coverage=100",
        coverage=f"one:neuron={neurons - 3}",  # the logit of class 7
        oracle="differential:tolerance=1000",
        plugin=offering(trackers={"one": OneNeuron}),
        queries=1500,
    )
    assert (seen[0] == 7).float().mean() < 0.2 < 0.9 < (seen[-1] == 7).float().mean()
