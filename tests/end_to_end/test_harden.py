"""Hardening a model: the denoiser, fine-tuning, and the files that they give."""

import logging
import shutil
import signal
import threading
from pathlib import Path

import numpy as np
import onnx
import pytest
import safetensors.torch
import torch
from torch import nn

import fuzzcore
from fuzzcore.hardening import evaluate, export, swin
from fuzzcore.hardening.dataset import are_held_out
from fuzzcore.hardening.training import permix
from support import DENSE, RUN, SEEDS, digits, finish, lenet, onnx_scores, process

NOISY = (*RUN, "--max-seeds", 150, "--samples", 3000)


@pytest.fixture(autouse=True)
def _short_campaigns(monkeypatch):
    monkeypatch.setattr(evaluate, "_MAX_SEEDS", 10)
    monkeypatch.setattr(evaluate, "_QUERIES_PER_SEED", 20)


def test_permix_matches_equation_16_of_taefuzz():
    x, xa, xao, xb, xbo = torch.rand((5, 4, 3, 2, 2), generator=torch.Generator().manual_seed(0))
    phi = torch.tensor([0, 0.3, 0.5, 1]).view(-1, 1, 1, 1)
    expected = (x + (phi * (xa - xao) + (1 - phi) * (xb - xbo))).clip(0, 1)
    torch.testing.assert_close(permix(x, xa - xao, xb - xbo, phi), expected)


@pytest.mark.parametrize("is_shifted", [False, True])
def test_a_denoiser_block_matches_the_swin_layer_of_transformers(is_shifted):
    theirs = pytest.importorskip("transformers.models.swin.modeling_swin")
    torch.manual_seed(0)
    ours = swin._Block(swin.SIZES["small"], is_shifted)
    nn.init.normal_(ours.biases)
    config = theirs.SwinConfig(window_size=4, mlp_ratio=2, drop_path_rate=0)
    layer = theirs.SwinLayer(config, 32, (8, 12), 2, shift_size=2 * is_shifted).eval()
    linears = [m for m in layer.modules() if isinstance(m, nn.Linear)]
    thirds = zip(ours.qkv.weight.chunk(3), ours.qkv.bias.chunk(3), strict=True)
    rest = ((m.weight, m.bias) for m in (ours.project, ours.perceptron[1], ours.perceptron[3]))
    for linear, (weight, bias) in zip(linears, [*thirds, *rest], strict=True):
        linear.weight.data, linear.bias.data = weight.data, bias.data
    (table,) = (p for name, p in layer.named_parameters() if "bias_table" in name)
    table.data = ours.biases.data.T
    maps = torch.randn(2, 8, 12, 32)
    expected = layer(maps.flatten(1, 2), (8, 12))
    expected = expected[0] if isinstance(expected, tuple) else expected
    torch.testing.assert_close(ours(maps, 8, 12).flatten(1, 2), expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize(("size", "shape"), [("small", (1, 5, 11)), ("paper", (3, 9, 8))])
def test_an_untrained_denoiser_of_any_size_changes_nothing(size, shape):
    images, denoiser = torch.rand(2, *shape), swin.Denoiser(shape[0], swin.SIZES[size])
    assert denoiser(images).equal(images)
    if size == "paper":  # as published
        assert round(sum(p.numel() for p in denoiser.parameters()) / 1e6, 1) == 11.5


@pytest.mark.slow
def test_the_denoiser_learns_and_its_file_holds_the_model_and_its_preprocessing(cli):
    model = nn.Sequential(nn.BatchNorm2d(1, eps=1e-9), lenet()).eval()
    model[0].weight.data[:], model[0].bias.data[:] = 0.5, 0.25  # undoes --mean and --std
    options = {"preset": "mul2", "radius": 9, "mean": 0.25, "std": 0.5, "rng": 1}
    fuzzcore.run(model, SEEDS, corpus="c", samples=3000, **options)
    result = fuzzcore.harden("c", "out.onnx", model=model, steps=80)
    assert result.findings["before"] == 0
    assert result.findings["after"] > max(
        0.5, result.findings["jpeg"], result.findings["bit_depth"]
    )
    assert result.clean["after"] >= result.clean["before"] - 0.05

    findings = list(fuzzcore.open("c").findings())
    is_held = are_held_out(np.rint(np.stack([f.seed for f in findings]) * 255).astype(np.uint8))
    held = [finding for finding, chosen in zip(findings, is_held, strict=True) if chosen]
    assert (len(held), len(findings) - len(held)) == (
        result.held_out["findings"],
        result.trained_on["findings"],
    )
    answers = onnx_scores("out.onnx", np.stack([f.input for f in held])).argmax(1)
    assert np.mean(answers == [f.label for f in held]) == pytest.approx(
        result.findings["after"], abs=0.01
    )
    swin.Denoiser(1, swin.SIZES["small"]).load_state_dict(
        safetensors.torch.load_file("out.safetensors")
    )
    again = cli("run", "out.onnx", SEEDS, "--max-seeds", 10, "-o", "d", "--queries", 300, "--json")
    assert "gradient" in again.json["mutators"]


def test_a_black_box_gets_the_denoiser_alone():
    def labels(batch):
        return lenet()(torch.from_numpy(batch)).argmax(1).numpy()

    fuzzcore.run(
        labels, SEEDS, corpus="c", preset="mul2", radius=9, samples=600, max_seeds=150, rng=1
    )
    result = fuzzcore.harden("c", "out.onnx", model=labels, steps=2)
    assert not result.includes_model
    assert onnx_scores("out.onnx", np.zeros((1, 1, 28, 28), np.float32)).shape == (1, 1, 28, 28)
    with pytest.raises(fuzzcore.InputError, match="cannot be fine-tuned"):
        fuzzcore.harden("c", "other.onnx", model=labels, method="finetune")


def test_rotations_need_finetuning_which_leaves_the_original_model_unchanged(cli, refused):
    shutil.copy(DENSE, "net.onnx")
    cli(
        "run",
        "net.onnx",
        SEEDS,
        "-o",
        "c",
        "--mutator",
        "rotate:low=-30,high=30",
        "--samples",
        20_000,
        "--rng",
        1,
    )
    refused(["harden", "c", "-o", "out.onnx"], "rotate, which a denoiser cannot undo", "finetune")
    refused(["harden", "c", "-o", "net.onnx", "--method", "finetune"], "model's own file")
    Path("mine.safetensors").write_bytes(safetensors.torch.save({"w": torch.ones(1)}))
    refused(["harden", "c", "-o", "mine.onnx", "--method", "finetune"], "was not written by")
    result = cli(
        "harden", "c", "-o", "out.onnx", "--method", "finetune", "--steps", 300, "--json"
    ).json
    assert result["findings"]["after"] > 0.3
    assert Path("net.onnx").read_bytes() == DENSE.read_bytes()
    x, y = digits()
    assert (onnx_scores("out.onnx", x[:, None] / np.float32(255)).argmax(1) == y).mean() > 0.85
    refused(["harden", "c", "-o", "out.onnx", "--method", "finetune", "--clean", "x.npz"], "x.npz")


def test_harden_refuses_a_corpus_with_too_few_findings(cli, refused):
    cli(*RUN, "--max-seeds", 10, "--samples", 500)
    refused(["harden", "c", "-o", "out.onnx"], "too few findings")


@pytest.mark.parametrize("task", ["classification", "regression"])
def test_a_model_of_a_table_is_finetuned(task):
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 1)), torch.randn(300, 4) * 5
    model[2].bias.data -= model(x).median().item()
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    oracle = "label" if task == "classification" else "metamorphic:tolerance=0.3"
    fuzzcore.run(model, x, corpus="c", task=task, oracle=oracle, radius=0.1, samples=3000, rng=1)
    with pytest.raises(fuzzcore.InputError, match="for images"):
        fuzzcore.harden("c", "out.onnx", model=model)
    result = fuzzcore.harden(
        "c", "out.onnx", model=model, method="finetune", steps=50, clean=x * 0.9
    )
    assert result.measure == ("accuracy" if task == "classification" else "mse")
    assert result.trained_on["clean"] > 400
    assert result.findings["after"] != result.findings["before"]
    assert onnx_scores("out.onnx", x.numpy()[:2]).shape == (2, 1)
    assert all(tensor.equal(before[name]) for name, tensor in model.state_dict().items())


@pytest.mark.slow
def test_interrupted_training_resumes_to_the_same_weights_and_warns_of_fresh_findings(cli):
    cli(*NOISY)
    harden = "harden", "c", "--method", "finetune", "--steps", 500, "--threads", 1
    with process(*harden, "-o", "one.onnx") as child:
        while "Training, at a loss" not in (line := child.stderr.readline()) and line:
            pass
        child.send_signal(signal.SIGINT)
        assert finish(child).code == 130
    assert not Path("one.onnx").exists()
    resumed = cli(*harden, "-o", "one.onnx")
    assert "going on from step" in resumed.err
    assert "does not stop a search that is aimed at it" in resumed.out
    cli(*harden, "-o", "two.onnx")
    one, two = (safetensors.torch.load_file(f"{name}.safetensors") for name in ("one", "two"))
    torch.testing.assert_close(one, two, rtol=0, atol=0)


def test_harden_hides_only_the_advice_of_its_own_fresh_campaigns(monkeypatch, caplog):
    torch.manual_seed(0)
    model, new_session = nn.Linear(4, 2), evaluate.new_session
    fuzzcore.run(
        model, torch.randn(200, 4), corpus="c", radius=0.4, oracle="label", samples=2000, rng=1
    )

    def logging_session(*args):
        fuzzcore.log.warning("from the campaign")
        other = threading.Thread(target=fuzzcore.log.warning, args=["from another thread"])
        other.start()
        other.join()
        return new_session(*args)

    monkeypatch.setattr(evaluate, "new_session", logging_session)
    monkeypatch.setattr(fuzzcore.log, "propagate", True)
    caplog.set_level(logging.INFO, "fuzzcore")
    filters = list(fuzzcore.log.filters)
    fuzzcore.harden("c", "out.onnx", model=model, method="finetune", steps=1)
    assert "from another thread" in caplog.messages
    assert "from the campaign" not in caplog.messages
    assert (fuzzcore.log.level, fuzzcore.log.filters) == (logging.INFO, filters)


@pytest.mark.parametrize("steps", ["0", "1.5", "many"])
def test_harden_refuses_steps_that_are_no_positive_count(refused, steps):
    refused(["harden", "c", "-o", "out.onnx", "--steps", steps], f"--steps cannot be '{steps}'")


def test_doc_strings_are_cleared_at_every_depth_and_nothing_else_changes():
    proto, expected = onnx.load(DENSE), onnx.load(DENSE)
    for model in (proto, expected):
        model.graph.node[0].attribute.add(name="body").g.node.add(op_type="Relu")
    inner = proto.graph.node[0].attribute[-1].g.node[0]
    proto.doc_string = proto.graph.doc_string = inner.doc_string = "a private path"
    for model in (proto, expected):
        export._clear_doc_strings(model)
    assert proto == expected
    assert b"private" not in proto.SerializeToString()
    assert proto.graph.initializer == onnx.load(DENSE).graph.initializer
