"""--head: the raw outputs of the YOLO families, decoded where the model is loaded."""

import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from PIL import Image
from torch import nn

import fuzzcore
from fuzzcore.campaign.loading import load_target
from fuzzcore.inputs.space import UnitSpace
from fuzzcore.registry.discovery import Registry
from fuzzcore.settings.declarations import Settings
from fuzzcore.target.calls import aborts_as_errors
from fuzzcore.target.preprocess import Preprocessor
from fuzzcore.target.reference import Reference

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning"
)

SIZE, CLASSES, HEADS = (64, 96), 3, ("yolov5", "yolov8", "yolox")
#: The column, the row and the stride of each cell, in the order of YOLOX's demo.
GRID = [(x, y, s) for s in (8, 16, 32) for y in range(SIZE[0] // s) for x in range(SIZE[1] // s)]


class Tiny(nn.Module):
    """Each cell of each grid reports a box of its own size, of the class of its colour."""

    def __init__(self, form):
        super().__init__()
        self.form, self.mix = form, nn.Conv2d(3, CLASSES, 1)
        self.mix.weight.data, self.mix.bias.data[:] = 20 * torch.eye(3)[..., None, None], -15

    def forward(self, x):
        x = x.flip(1) / 255 if "yolox" in self.form else x
        pooled = [nn.functional.avg_pool2d(self.mix(x), s).flatten(2) for s in (8, 16, 32)]
        logits = torch.cat(pooled, 2).transpose(1, 2)
        scores = logits if "logits" in self.form else logits.sigmoid()
        one, grid = scores[..., :1] * 0 + 1, torch.tensor(GRID).float()
        boxes = torch.cat([grid[:, :2] + 0.5, torch.ones(len(grid), 2)], 1) * grid[:, 2:] * one
        if "shares" in self.form:
            boxes = boxes / max(SIZE)
        if self.form == "yolox":
            boxes = torch.tensor([0.5, 0.5, 0, 0]) * one
        if "yolov8" in self.form:
            return torch.cat([boxes, scores * 0.9], 2).transpose(1, 2)
        rows = torch.cat([boxes, one * 0.9, scores], 2)
        return rows.repeat(1, 3, 1) if "yolov5" in self.form else rows


def export(form, name="m.onnx", **metadata):
    torch.onnx.export(Tiny(form), (torch.zeros(1, 3, *SIZE),), name, dynamo=False)
    proto = onnx.load(name)
    onnx.helper.set_model_props(proto, {key: str(value) for key, value in metadata.items()})
    onnx.save(proto, name)
    return name


def load(model, head):
    return load_target(Registry(), Settings(model=model, head=head))


def answer(model, images, module=None, **given):
    space = UnitSpace(tuple(images.shape[1:]), 255)
    options = {"mean": None, "std": None, "bgr": False, "size": None, "role": "it"} | given
    with aborts_as_errors():
        return (module or model.module)(
            Preprocessor(model, space, images.device, **options)(images)
        )


def red_corner():
    images = torch.zeros(2, 3, *SIZE)
    images[:, 0, 8:16, 16:24] = 1
    return images


def as_function(module):
    return lambda x: module(torch.from_numpy(x)).detach().numpy()


@pytest.mark.parametrize("kind", ["module", "function", "onnx"])
@pytest.mark.parametrize("form", [*HEADS, "yolox decoded"])
def test_each_family_finds_the_red_square(form, kind):
    sources = {"module": Tiny, "function": lambda form: as_function(Tiny(form)), "onnx": export}
    model, images = load(sources[kind](form), form.split()[0]), red_corner().requires_grad_()
    assert (model.task, model.fit.size) == ("detection", SIZE if kind == "onnx" else (640, 640))
    assert model.fit.is_centred == ("yolox" not in form)
    for module in filter(None, (model.reference, model.module)):
        output = answer(model, images, module)
        best = output["scores"][1, :, 0].argmax()
        assert output["boxes"][1, best].tolist() == [16, 8, 24, 16]
        assert output["scores"][1, best].tolist() == pytest.approx([0.894, 0, 0], abs=1e-3)
    assert output["scores"].requires_grad == (kind != "function")


def test_flags_that_repeat_the_head_change_nothing():
    model = load(Tiny("yolox"), "yolox")
    repeated = answer(model, red_corner(), bgr=True, std=[1 / 255])
    assert repeated["scores"].equal(answer(model, red_corner())["scores"])


def selected(x):
    scores = np.linspace(0.9, 0.1, 300)
    return np.stack(
        [scores * 0 + 1, scores * 0 + 1, scores * 9, scores * 9, scores, scores * 0], 1
    )[None].repeat(len(x), 0)


@pytest.mark.parametrize(
    ("model", "head", "phrase"),
    [
        *(
            (form, head, f"layout of --head {form}")
            for form in HEADS
            for head in HEADS
            if head != form
        ),
        ("yolox decoded", "yolov5", "layout of --head yolox"),
        ("yolov8 logits", "yolov8", "last sigmoid"),
        ("yolov5 shares", "yolov5", "not in pixels"),
        *((selected, head, "selected boxes") for head in HEADS),
        (lambda x: x.mean((2, 3)), "yolov8", "returns [2, 3]"),
        (lambda x: np.zeros((len(x), 100, 8)), "yolox", "size of the input"),
    ],
    ids=lambda value: value if isinstance(value, str) else "function",
)
def test_an_output_of_another_form_is_refused(model, head, phrase):
    with pytest.raises(fuzzcore.RunError) as raised:
        answer(load(Tiny(model) if isinstance(model, str) else model, head), red_corner())
    assert phrase in raised.value.cause + raised.value.hint


@pytest.mark.parametrize(("form", "more"), [("yolov8", {"task": "detect"}), ("yolov5", {})])
def test_ultralytics_metadata_gives_the_head_and_the_classes(form, more):
    file = export(form, names={0: "red", 1: "green", 2: "blue"}, stride=32, **more)
    model = load(file, None)
    assert (model.head, model.task, model.classes) == (form, "detection", ["red", "green", "blue"])
    assert load(file, "none").task is None
    assert load(export(form, names="__import__('os')", stride=32, **more), None).head is None


def test_yolox_nano_is_decoded_as_by_its_own_demo(data):
    import cv2

    file, photo = data / "detectors/yolox_nano.onnx", min((data / "coco").rglob("*.jpg"))
    rgb = np.array(Image.open(photo).convert("RGB"))
    ratio = 416 / max(rgb.shape[:2])
    resized = cv2.resize(rgb[..., ::-1], (int(rgb.shape[1] * ratio), int(rgb.shape[0] * ratio)))
    padded = np.full((416, 416, 3), 114, np.float32)
    padded[: len(resized), : resized.shape[1]] = resized
    session = onnxruntime.InferenceSession(file)
    raw = session.run(None, {session.get_inputs()[0].name: padded.transpose(2, 0, 1)[None]})[0][0]
    grid = np.array([(x, y, s) for s in (8, 16, 32) for y, x in np.ndindex(416 // s, 416 // s)])
    centres, sizes = (raw[:, :2] + grid[:, :2]) * grid[:, 2:], np.exp(raw[:, 2:4]) * grid[:, 2:]

    model = load(str(file), "yolox")
    fitted = model.fit(torch.from_numpy(rgb).permute(2, 0, 1), photo)
    images = torch.full((1, 3, 416, 416), 114 / 255)
    images[0, :, : fitted.shape[1], : fitted.shape[2]] = fitted / 255
    reference = Reference(model.reference)
    with torch.no_grad():
        output = answer(model, images, lambda batch: reference.compare(model.module, batch))
    assert (reference.difference, reference.name) == (None, "onnxruntime")
    assert output["scores"].max() > 0.2
    np.testing.assert_allclose(output["scores"][0], raw[:, 4:5] * raw[:, 5:], atol=1e-4)
    boxes = np.hstack([centres - sizes / 2, centres + sizes / 2])
    np.testing.assert_allclose(output["boxes"][0], boxes, atol=0.02)


@pytest.fixture
def squares():
    images = (red_corner() * 255).byte().permute(0, 2, 3, 1).numpy().copy()
    images[1] = np.roll(images[1], (16, 1), (0, 2))
    np.savez("seeds.npz", x=images)
    return "seeds.npz", "--norm", "linf", "--radius", 0.3, "--rng", 1, "--threads", 1


def test_the_head_is_stored_with_the_campaign(cli, squares):
    def run(model, corpus, *more):
        return cli("run", model, *squares, "-o", corpus, "--queries", 150, "--json", *more).json

    assert run(export("yolox"), "c", "--head", "yolox")["seeds_broken"] == 2
    assert fuzzcore.open("c").header.settings["head"] == "yolox"
    Path("m.onnx").rename("moved.onnx")  # It is found by its fingerprint.
    assert cli("resume", "c", "--queries", 30).code == 0
    assert cli("minimize", "c", "--queries", 60).code == 0
    run("moved.onnx", "c", "--head", "yolox", "--resume")
    run("moved.onnx", "d", "--head", "yolox", "--black-box")
    assert cli("merge", "c", "c", "-o", "merged").code == 0

    # The same detector in another family's form has the same faults.
    other = "replay", "c", "--model", export("yolov8", "v8.onnx")
    assert "layout of --head yolov8" in cli(*other).err
    for arguments in ("replay", "c"), (*other, "--head", "yolov8"):
        result = json.loads(cli(*arguments, "--json").out)
        assert result["findings"]
        assert not result["not_reproduced"]


def test_a_raw_output_without_a_head_is_refused(cli, squares):
    for more in (), ("--task", "detection"):
        result = cli("run", export("yolov8"), *squares, "-o", "c", *more)
        assert result.code
        assert "--head" in result.err


class Decoded(nn.Module):
    def __init__(self):
        super().__init__()
        self.model = Tiny("yolov8")

    def forward(self, x):
        centres, sizes, scores = self.model(x).transpose(1, 2).split([2, 2, CLASSES], 2)
        return torch.cat([centres - sizes / 2, centres + sizes / 2], 2), scores


def test_an_onnx_file_with_boxes_and_scores_needs_only_the_task(cli, squares):
    names = {"output_names": ["boxes", "scores"], "dynamo": False}
    torch.onnx.export(Decoded(), (torch.zeros(1, 3, *SIZE),), "m.onnx", **names)
    run = "run", "m.onnx", *squares, "-o", "c", "--queries", 100, "--json"
    assert "pass --task" in cli(*run).err
    assert cli(*run, "--task", "detection").json["seeds_broken"] == 2
    assert not fuzzcore.open("c").header.model_traits["conversion_dropped"]


@pytest.mark.parametrize("name", ["fastestdet", "selfie_segmentation"])
def test_real_detectors_and_segmenters_convert_with_gradients(name, data):
    model = load(str(data / f"detectors/{name}.onnx"), None)
    inputs, reference = (
        torch.rand(2, *model.input_shape).requires_grad_(),
        Reference(model.reference),
    )
    reference.compare(model.module, inputs).sum().backward()
    assert reference.difference is None
    assert inputs.grad.any()


@pytest.mark.slow
def test_workers_load_the_head(cli, squares):
    run = "run", export("yolox"), *squares, "--head", "yolox", "-o", "c", "--workers", 2
    assert cli(*run, "--queries", 300, "--json").json["seeds_broken"]
