"""Loading each form of MODEL, and finding the scores in what a model returns."""

import argparse
import collections
import pickle
import warnings
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import fuzzcore
from fuzzcore_plugins.loaders.batches import tensors_in
from fuzzcore_plugins.loaders.huggingface import HuggingFace
from fuzzcore_plugins.loaders.nnet import NNetFile
from fuzzcore_plugins.loaders.saved import TorchFile
from support import (
    LENET,
    SEEDS,
    Around,
    digits,
    findings_of,
    lenet,
    needs_gpu,
    offering,
    onnx_scores,
    seeds_from,
    write,
)

X, Y = (part[:40] for part in digits())
Pair = collections.namedtuple("Pair", "logits aux_logits")
NETWORK = """
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.conv, self.dense = nn.Conv2d(1, 2, 5, 4), nn.Linear(72, 10)

    def forward(self, x):
        return self.dense(torch.relu(self.conv(x - 0.1)).view(-1, 72)) * 20
"""


@dataclass
class Result:
    hidden: object
    logits: object


def run(model, seeds=(X, Y), corpus="c", **settings):
    settings = {"preset": "mul2", "radius": 10, "samples": 200, "rng": 1} | settings
    return fuzzcore.run(model, seeds, corpus=corpus, **settings)


def network():
    return fuzzcore.import_file(write("net.py", NETWORK)).Net().eval()


@pytest.mark.parametrize(
    ("after", "output"),
    [
        (lambda y: (y,), None),
        (lambda y: (y[:, :, None, None].expand(-1, -1, 3, 3), y, None), None),
        (lambda y: [y.argmax(1), y], None),
        (lambda y: {"scores": y, "classes": y.argmax(1)}, None),
        (lambda y: {"embedding": -y, "logits": y}, None),
        (lambda y: Pair(y, -y), None),
        (lambda y: Result(-y, y), None),
        (lambda y: SimpleNamespace(logits=y), None),
        (lambda y: y[:, :, None, None].double(), None),
        (lambda y: y.log_softmax(1), None),
        (lambda y: (-y, y), 1),
        (lambda y: {"a": -y, "b": y}, "b"),
    ],
)
def test_scores_are_found_in_each_usual_form_of_output(after, output):
    run(lenet(), corpus="plain")
    run(Around(after=after), output=output)
    assert findings_of("c") == findings_of("plain") != []


@pytest.mark.parametrize(
    ("after", "settings", "phrase"),
    [
        (
            lambda y: (-y, y),
            {},
            r"(?s)several outputs.*0 \(torch.float32 values of shape 40x10.*--output",
        ),
        (lambda y: {"a": y}, {"output": "b"}, "no output 'b'"),
        (
            lambda y: y[:, :, None, None].expand(-1, -1, 7, 7),
            {},
            "pass --task",
        ),
        (lambda y: {"out": y[:, :, None, None].expand(-1, -1, 7, 7)}, {}, "pass --task"),
        (lambda y: [{"boxes": row, "labels": row} for row in y], {}, "pass --task"),
        (lambda y: (y[..., None].expand(-1, -1, 4), y), {}, "returns boxes"),
        (lambda y: {"logits": y, "pred_boxes": y}, {}, "pass --task"),
        (lambda y: y, {"threshold": 0.3}, "single output"),
    ],
)
def test_an_ambiguous_or_unsupported_output_is_refused(after, settings, phrase):
    with pytest.raises(fuzzcore.InputError, match=phrase):
        run(Around(after=after), **settings)


def margin_of_three(y):
    """Return the logit of class 3, less the highest other logit."""
    return y[:, 3] - y.index_fill(1, torch.tensor(3), -99).amax(1)


@pytest.mark.parametrize(
    ("after", "threshold", "level"),
    [
        (margin_of_three, None, 0),
        (lambda y: margin_of_three(y).sigmoid()[:, None], None, 0),
        (lambda y: margin_of_three(y).sigmoid(), 0.9, np.log(9)),
        (lambda y: margin_of_three(y) + 50, 50, 0),
    ],
)
def test_a_single_output_is_fuzzed_as_a_binary_classifier(after, threshold, level):
    model = Around(after=after)
    run(model, (X, Y == 3), threshold=threshold, preset="guided", radius=3, samples=100)
    fuzzcore.resume("c", model=model, samples=100)
    findings = list(fuzzcore.open("c").findings())
    margins = margin_of_three(torch.tensor(onnx_scores(LENET, [f.input for f in findings])))
    assert {finding.label for finding in findings} == {0, 1}
    assert (margins > level).tolist() == [finding.label == 0 for finding in findings]


def test_a_single_output_without_labels_needs_a_task():
    with pytest.raises(fuzzcore.InputError, match="--task classification"):
        run(Around(after=margin_of_three), X)
    assert run(Around(after=margin_of_three), X, task="classification").classes == 2


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_findings_of_a_half_precision_model_reproduce_in_a_batch_of_one(dtype):
    model = network().to(dtype)
    run(model, X, preset="guided", radius=1, samples=60)
    findings = list(fuzzcore.open("c").findings())
    assert findings
    for finding in findings:
        assert model(torch.tensor(finding.input[None]).to(dtype)).argmax() == finding.predicted


@pytest.mark.parametrize("wrap", [nn.DataParallel, torch.compile])
def test_a_parallel_or_compiled_module_loads_weights_and_gives_the_same_findings(wrap):
    plain, trained = network(), network()
    trained.dense.bias.data += torch.arange(10) / 50
    torch.save(wrap(trained).state_dict(), "w.pt")
    settings = {"seeds": X, "coverage": "nc", "radius": 3}
    expected = run(trained, corpus="plain", **settings)
    assert run(wrap(plain), weights="w.pt", **settings).coverage == expected.coverage
    assert findings_of("c") == findings_of("plain") != []
    # Where there is a GPU, `DataParallel` itself moves the module to it.
    assert torch.equal(plain.dense.bias.cpu(), network().dense.bias)


class AttributeDict(dict):
    pass


class Alarm:
    """Creates the file `ran` if it is unpickled."""

    def __reduce__(self):
        return open, ("ran", "w")


def test_a_lightning_checkpoint_loads_and_nothing_in_it_runs():
    state = {f"model.{key}": -value for key, value in network().state_dict().items()}
    settings = AttributeDict(
        data=Path("x"), args=argparse.Namespace(lr=np.float64(0.1)), hook=Alarm()
    )
    torch.save({"epoch": 3, "state_dict": state, "hyper_parameters": settings}, "last.ckpt")
    trained = network()
    trained.load_state_dict({key[6:]: value for key, value in state.items()})
    run("net.py:Net", X, weights="last.ckpt")
    run(trained, X, corpus="plain")
    assert findings_of("c") == findings_of("plain") != []
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("name", "save", "phrase"),
    [
        ("m.h5", lambda path: path.write_bytes(b"\x89HDF"), "Export it to ONNX"),
        (
            "m.pth",
            lambda path: torch.save(network().state_dict(), path),
            "FILE.py:NAME --weights m.pth",
        ),
        ("m.pt", lambda path: torch.save(Alarm(), path), "--weights m.pt"),
        ("m.safetensors", lambda path: path.write_bytes(b""), "--weights m.safetensors"),
        ("m.pkl", lambda path: path.write_bytes(pickle.dumps(Alarm())), "FILE.py:FUNCTION"),
        ("m.pt2", lambda path: path.write_bytes(b"PK\x03\x04"), "cut short"),
        ("nowhere.net:build", lambda path: None, "no Python module 'nowhere'"),
    ],
)
def test_a_model_that_cannot_be_run_is_refused_with_advice(refused, name, save, phrase):
    save(Path(name))
    refused(["run", name, SEEDS, "-o", "c"], phrase)


def export(model, **options):
    torch.export.save(torch.export.export(model, (torch.zeros(2, 1, 28, 28),), **options), "m.pt2")
    return "m.pt2"


def script(model):
    with warnings.catch_warnings(action="ignore"):
        torch.jit.trace(model, torch.zeros(2, 1, 28, 28)).save("m.pt")
    return "m.pt"


def package(model):
    write("zoo/__init__.py", ""), write("zoo/nets.py", NETWORK)
    return "zoo.nets:Net"


@pytest.mark.parametrize(
    "form",
    [export, lambda m: export(m, dynamic_shapes=({0: torch.export.Dim.AUTO},)), script, package],
)
def test_exported_scripted_and_packaged_networks_give_real_findings(form):
    settings = {"seeds": X, "preset": "guided", "coverage": ["margin", "tknc"], "radius": 1}
    expected, summary = run(network(), corpus="plain", **settings), run(form(network()), **settings)
    assert summary.mutators["gradient"]["findings"] > 0
    assert (summary.coverage["tknc"]["total"] == expected.coverage["tknc"]["total"]) == (
        form is not script
    )
    model = network()
    for finding in fuzzcore.open("c").findings():
        assert model(torch.tensor(finding.input[None])).argmax() == finding.predicted
    assert fuzzcore.resume("c", samples=5).samples == 205


def test_an_exported_program_that_mixes_its_rows_keeps_its_batch_size():
    class Flipping(nn.Module):
        def forward(self, x):
            return x.flatten(1)[:, :3][torch.tensor([1, 0])].flip(0)

    x = torch.rand(5, 1, 28, 28)
    (outputs,) = TorchFile().load(export(Flipping())).module(x)
    assert torch.equal(outputs, x.flatten(1)[:, :3])


def test_an_nnet_file_agrees_with_the_same_network_in_onnx(data):
    (path,) = data.glob("acasxu/nnet/*_2_9_*")
    (twin,) = data.glob("acasxu/**/*_2_9_*.onnx")
    x = torch.rand(20, 5, generator=torch.Generator().manual_seed(0)) * 0.6 - 0.3
    expected = onnx_scores(twin, x.view(-1, 1, 1, 5).numpy())
    np.testing.assert_allclose(
        NNetFile().load(f"{path}:normalised").module(x).detach(), expected, atol=1e-4
    )
    raw = x * torch.tensor([60261, 6.283185, 6.283185, 1100, 1200]) + torch.tensor(
        [19791.091, 0, 0, 650, 600]
    )
    np.testing.assert_allclose(
        NNetFile().load(str(path)).module(raw).detach(), expected * 373.94992 + 7.518884, atol=0.05
    )
    assert run(path, raw, radius=0.2, oracle="label").findings
    with pytest.raises(fuzzcore.InputError, match=":normalised"):
        run(path, x, corpus="d")


def test_the_error_for_a_faulty_nnet_file_names_the_line():
    write("m.nnet", "// note\n1,2,1,2,\n2,1,\n0,\n0,0,\n1,1,\n0,0,0,\n1,1,1,\n0.5,\n0,\n")
    with pytest.raises(
        fuzzcore.InputError, match=r"line 9 of m\.nnet should hold a neuron's weights: 2"
    ):
        NNetFile().load("m.nnet")


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("ViT", {"size": {"height": 32, "width": 32}}),
        (
            "ConvNext",
            {
                "size": {"shortest_edge": 32},
                "crop_pct": 0.8,
                "resample": 3,
                "image_std": [0.2, 0.3, 0.4],
            },
        ),
        ("DeiT", {"size": {"height": 40, "width": 40}, "crop_size": {"height": 32, "width": 32}}),
        ("MobileViT", {"size": {"shortest_edge": 36}, "crop_size": {"height": 32, "width": 32}}),
    ],
)
def test_a_hugging_face_folder_answers_as_with_its_own_processor(kind, options):
    import transformers

    torch.manual_seed(0)
    sizes = {
        "hidden_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "intermediate_size": 8,
    }
    names = dict(enumerate(["dog", "cat", "eel"]))
    config = transformers.ViTConfig(
        image_size=32, patch_size=8, id2label=names, initializer_range=0.2, **sizes
    )
    model, processor = (
        transformers.ViTForImageClassification(config).eval(),
        getattr(transformers, f"{kind}ImageProcessor")(**options),
    )
    model.save_pretrained("m"), processor.save_pretrained("m")
    photo = Image.fromarray(np.random.default_rng(0).integers(0, 256, (4, 5, 3), np.uint8)).resize(
        (75, 50)
    )
    photo.save(write("f/cat/a.png", ""))
    assert seeds_from("f", HuggingFace().load("m")).labels.tolist() == [1]
    seen = []

    class Spy(fuzzcore.Oracle):
        def judge(self, trial):
            seen.append(trial.seed_scores[0])
            return fuzzcore.Verdict(trial.distances < 0)

    run(
        "m",
        "f",
        label="none",
        oracle="spy",
        plugin=offering(oracles={"spy": Spy}),
        samples=1,
        radius=1,
    )
    expected = model(**processor(photo, return_tensors="pt")).logits[0].detach()
    np.testing.assert_allclose(seen[0], expected, atol=0.01)


def test_a_hugging_face_model_of_another_kind_is_refused_before_its_weights_are_read(refused):
    write("m/config.json", '{"model_type": "maskformer", "architectures": ["MaskFormerModel"]}')
    refused(["run", "m", SEEDS, "-o", "c"], "is a MaskFormerModel, and no image classifier")


def test_timm_sizes_its_head_for_the_weights():
    timm = pytest.importorskip(
        "timm", reason="timm needs a torchvision that fits torch", exc_type=ImportError
    )
    model = timm.create_model("resnet10t", num_classes=3, in_chans=1).eval()
    torch.save(model.state_dict(), "w.pt")
    summary = run("timm:resnet10t", X[:4], weights="w.pt", samples=4)
    assert (summary.classes, fuzzcore.open("c").class_names()) == (3, [])
    assert fuzzcore.open("c").header.space["shape"] == [1, 176, 176]


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize("order", [slice(None), [1, 0]], ids=["free batch", "fixed batch"])
def test_an_exported_program_runs_on_another_device(device, order):
    class Creating(nn.Module):
        def forward(self, x):
            made = torch.arange(3, device=x.device) * torch.tensor([1.0, 2, 3]).to(x.device)
            return x.flatten(1)[order, :3] + made

    x = torch.rand(2, 1, 28, 28)
    module = TorchFile().load(export(Creating())).module
    (outputs,) = tensors_in(module.to(device)(x.to(device)))
    assert outputs.device.type == device
    if device != "meta":
        torch.testing.assert_close(outputs.cpu(), Creating()(x))
