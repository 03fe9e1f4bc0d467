"""Models from timm and transformers get their own pixels, and exported images reproduce there."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import fuzzcore
from fuzzcore_plugins.loaders import huggingface
from fuzzcore_plugins.loaders.timm import _as_model
from support import seeds_from

timm = pytest.importorskip("timm", reason="needs timm and torchvision", exc_type=ImportError)
transformers = pytest.importorskip("transformers")

SIZES = (333, 500), (427, 301), (97, 131)


def photos():
    """Save noise of several sizes, in which a shift by one pixel changes everything."""
    rng = np.random.default_rng(0)
    Path("photos").mkdir()
    for number, size in enumerate(SIZES):
        image = Image.fromarray(rng.integers(0, 256, (*size, 3), np.uint8))
        if number == 1:
            image.putalpha(100)
        (image.convert("L") if number == 2 else image).save(f"photos/{number}.png")
    return [Image.open(f"photos/{number}.png").convert("RGB") for number in range(len(SIZES))]


def as_the_model_gets(levels, model):
    mean, std = (torch.tensor(each).view(-1, 1, 1) for each in (model.mean, model.std))
    return (torch.as_tensor(levels) / 255 - mean) / std


def assert_same_level(levels, model, expected):
    error = (as_the_model_gets(levels, model) - expected) * torch.tensor(model.std).view(-1, 1, 1)
    assert error.abs().max() * 255 < 0.51


def assert_frame_gives_back(levels, model, preprocess):
    frame, (height, width) = model.fit.frame(levels.shape[1:]), levels.shape[1:]
    image = Image.new("RGB", (frame.width, frame.height))
    image.paste(Image.fromarray(levels.transpose(1, 2, 0)), (frame.left, frame.top))
    assert frame.holds((height, width))
    assert_same_level(levels, model, preprocess(image))


def test_seeds_equal_timms_own_for_every_pretrained_configuration():
    images, distinct, module = photos(), {}, torch.nn.Identity()
    for name in timm.list_pretrained():
        module.pretrained_cfg = timm.get_pretrained_cfg(name).to_dict()
        config = timm.data.resolve_model_data_config(module)
        distinct[repr(config)] = module.pretrained_cfg, config
    assert len(distinct) > 150
    for module.pretrained_cfg, config in distinct.values():
        model = _as_model(timm, "timm:resnet18", module, None)
        seeds, theirs = seeds_from("photos", model).compact, timm.data.create_transform(**config)
        for seed, image in zip(seeds, images, strict=True):
            assert_same_level(seed, model, theirs(image))
        if config["crop_pct"] <= 1:
            assert_frame_gives_back(seeds[0], model, theirs)
        else:
            assert not model.fit.frame(seeds.shape[2:]).holds(seeds.shape[2:])


@pytest.mark.parametrize(
    "kind",
    [
        *("Beit", "Bit", "CLIP", "ConvNext", "DeiT", "Donut", "EfficientNet", "Levit"),
        *("MobileNetV1", "MobileNetV2", "MobileViT", "Perceiver", "PoolFormer", "Pvt"),
        *("Segformer", "Siglip", "ViT"),
    ],
)
@pytest.mark.parametrize("backend", ["", "Pil"])
def test_seeds_equal_those_of_each_kind_of_image_processor(kind, backend):
    sizes = {"Donut": {"height": 256, "width": 192}, "MobileViT": {"shortest_edge": 288}}
    options = {"size": sizes[kind]} if kind in sizes else {}
    processor = getattr(transformers, f"{kind}ImageProcessor{backend}")(**options)
    model = huggingface._with_preprocessing(fuzzcore.Model(torch.nn.Identity()), processor, 3)

    def theirs(image):
        values = processor(image, return_tensors="pt")["pixel_values"][0]
        return values.flip(0) if kind == "MobileViT" else values

    images, seeds = photos(), seeds_from("photos", model).compact
    for seed, image in zip(seeds, images, strict=True):
        assert_same_level(seed, model, theirs(image))
    assert_frame_gives_back(seeds[0], model, theirs)


@pytest.mark.parametrize(
    ("size", "crop"), [((64, 64), (48, 56)), ((300, 90), (101, 90)), ((640, 1100), (600, 1024))]
)
def test_a_frame_is_found_for_a_crop_of_other_proportions(size, crop):
    size, crop = ({"height": height, "width": width} for height, width in (size, crop))
    processor = transformers.DeiTImageProcessor(size=size, crop_size=crop)
    model = huggingface._with_preprocessing(fuzzcore.Model(torch.nn.Identity()), processor, 3)
    frame = model.fit.frame(model.fit.result)
    assert (frame.height, frame.width) == (size["height"], size["width"])


def timm_folder(name="model", **changes):
    """Save a small model with random weights as timm does for the hub. Return it in eval mode."""
    torch.manual_seed(0)
    overlay = {"input_size": (3, 64, 64), "crop_pct": 0.85, "mean": (0.3, 0.4, 0.5)} | changes
    model = timm.create_model("test_resnet", num_classes=5, pretrained_cfg_overlay=overlay)
    model(torch.randn(16, 3, 64, 64))  # This gives the batch norms some statistics.
    timm.models._hub.save_for_hf(model.eval(), name, safe_serialization=True)
    return model


def exported(folder):
    with Path(folder, "index.csv").open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert rows
    return [(Image.open(Path(folder, row["file"])), int(row["predicted"])) for row in rows]


def fuzz(model, **settings):
    settings = {"corpus": "c", "samples": 30, "rng": 1, "radius": 20} | settings
    return fuzzcore.run(model, "photos", mutator="gradient", **settings)


@pytest.mark.parametrize("source", ["model", "hf:model", "timm:model", "timm:local-dir:model"])
def test_exported_images_fail_in_timms_own_pipeline_and_as_seeds(source, monkeypatch):
    model = timm_folder()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    photos(), fuzz(source)
    for command in (lambda corpus: None, fuzzcore.minimize):
        command("c"), fuzzcore.export("c", "out")
        images, predicted = zip(*exported("out"), strict=True)
        assert {image.size for image in images} == {(75, 75)}
        assert model(torch.stack(list(map(transform, images)))).argmax(1).tolist() == [*predicted]
    ranking = fuzzcore.rank(source, "out", label="none").ranking
    assert sorted(row["predicted"] for row in ranking) == sorted(predicted)
    if "local-dir" not in source:
        monkeypatch.chdir("out")
        assert fuzzcore.replay("../c").still_failing == len(images)


def test_no_png_is_written_where_the_pipeline_pads_every_image():
    timm_folder(crop_pct=1.15), photos(), fuzz("timm:model")
    fuzzcore.export("c", "out")
    assert list(Path("out").rglob("*.npy"))
    assert not list(Path("out").rglob("*.png"))


@pytest.mark.parametrize("source", ["model", "timm:model"])
def test_a_timm_folder_without_preprocessing_needs_a_mean_and_a_std(source):
    timm_folder(), photos()
    config = json.loads(Path("model/config.json").read_text())
    Path("model/config.json").write_text(json.dumps(config | {"pretrained_cfg": {}}))
    with pytest.raises(fuzzcore.InputError, match="--mean and --std"):
        fuzz(source, size=64)
    assert fuzz(source, size=64, mean=0.5, std=0.25).samples


def test_a_new_model_brings_its_own_normalisation_and_frame():
    timm_folder(), timm_folder("other", mean=(0.6, 0.5, 0.4), crop_pct=0.9), photos()
    fuzz("timm:model")
    fuzzcore.resume("c", model="timm:other", new_model=True, samples=1)
    header = fuzzcore.open("c").header
    assert (header.settings["mean"], header.frame) == ([0.6, 0.5, 0.4], (71, 71, 4, 4))


def test_resize_and_crop_cut_where_torchvision_does():
    from torchvision.transforms.functional import center_crop

    for side in range(8, 16):
        image = torch.arange(side * 17, dtype=torch.uint8).view(1, side, 17)
        assert fuzzcore.Fit(crop=(8, 8))(image, "image").equal(center_crop(image, [8, 8]))


def test_images_that_pillow_cannot_hold_keep_their_values():
    model = timm.create_model("test_resnet", num_classes=5, in_chans=4)
    torch.save(model.state_dict(), "w.pt")
    x = np.random.default_rng(0).random((3, 4, 90, 70), np.float32)
    fuzzcore.run("timm:test_resnet", x, weights="w.pt", corpus="c", samples=4)
    space = fuzzcore.open("c").header.space
    assert (space["shape"], space["levels"]) == ([4, 160, 160], None)
