"""Models of the transformers library bring their task, and answer as in its own pipelines."""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import fuzzcore
from fuzzcore.campaign.loading import named_task
from fuzzcore.settings.declarations import Settings
from fuzzcore_plugins.loaders.huggingface import HuggingFace
from fuzzcore_plugins.loaders.preprocessing import PlacingFit
from support import seeds_from

hf = pytest.importorskip("transformers")

SIZES = (120, 200), (171, 110)
VIT = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
IMAGES = VIT | {"image_size": 32, "patch_size": 8}
LABELS = {"id2label": {0: "cat", 1: "dog", 2: "cow"}}
EDGES = {"size": {"shortest_edge": 64, "longest_edge": 96}}
SQUARE = {"size": {"height": 64, "width": 64}}
RESNET = {"embedding_size": 8, "hidden_sizes": [8] * 4, "depths": [1] * 4}
DETR = LABELS | {"d_model": 32, "num_queries": 5, "encoder_layers": 1, "decoder_layers": 2}


@pytest.fixture
def photos():
    rng = np.random.default_rng(0)
    Path("photos").mkdir()
    for number, size in enumerate(SIZES):
        Image.fromarray(rng.integers(0, 256, (*size, 3), np.uint8)).save(f"photos/{number}.png")
    return [Image.open(f"photos/{number}.png") for number in range(len(SIZES))]


def loaded(model, processor):
    """Return the model as fuzzcore loads it, its output for the photos, and its own processor."""
    model.eval().save_pretrained("m")
    processor.save_pretrained("m")
    ours = HuggingFace().load("m")
    levels = torch.from_numpy(seeds_from("photos", ours, task="regression", label="none").compact)
    mean, std = (torch.tensor(each).view(-1, 1, 1) for each in (ours.mean, ours.std))
    output = ours.module((levels / 255 - mean) / std)
    return ours, output, hf.AutoImageProcessor.from_pretrained("m")


def backbone(*stages):
    return {"backbone_config": hf.ResNetConfig(**RESNET, out_indices=list(stages))}


DETECTORS = {
    "Yolos": lambda: (hf.YolosConfig(**VIT, **LABELS, image_size=[64, 96]), EDGES),
    "Detr": lambda: (hf.DetrConfig(**DETR, **backbone(4)), EDGES),
    "DeformableDetr": lambda: (hf.DeformableDetrConfig(**DETR, **backbone(2, 3, 4)), EDGES),
    "RTDetr": lambda: (
        hf.RTDetrConfig(
            **DETR,
            backbone_config=hf.RTDetrResNetConfig(**RESNET, out_indices=[2, 3, 4]),
            encoder_in_channels=[8] * 3,
            encoder_hidden_dim=32,
            decoder_in_channels=[32] * 3,
        ),
        SQUARE,
    ),
}


@pytest.mark.parametrize("family", DETECTORS)
def test_a_detector_gives_the_boxes_of_its_own_post_processing(family, photos):
    config, size = DETECTORS[family]()
    model = getattr(hf, f"{family}ForObjectDetection")(config)
    ours, output, processor = loaded(model, getattr(hf, f"{family}ImageProcessorPil")(**size))
    assert (ours.task, ours.classes) == ("detection:nms=1", ["cat", "dog", "cow"])
    for photo, boxes, scores in zip(photos, output["boxes"], output["scores"], strict=True):
        inputs = processor(photo, return_tensors="pt")
        source, size = photo.size[::-1], inputs["pixel_values"].shape[2:]
        assert ours.fit.place(source) == fuzzcore.Placement(source, size, size)
        (theirs,) = processor.post_process_object_detection(model(**inputs), 0, [size])
        assert len(theirs["boxes"]) >= 5
        for box, score, label in zip(
            theirs["boxes"], theirs["scores"], theirs["labels"], strict=True
        ):
            is_same = (boxes - box).abs().amax(1) < 1e-2
            assert (is_same & ((scores[:, label] - score).abs() < 1e-5)).any()


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (None, "detection:nms=1"),
        ("detection", "detection:nms=1"),
        ("detection:iou=0.3", "detection:nms=1,iou=0.3"),
        ("detection:nms=0.5", "detection:nms=0.5"),
        ("other", "other"),
    ],
)
def test_naming_a_models_own_task_keeps_its_options(given, expected):
    model = fuzzcore.Model(torch.nn.Identity(), task="detection:nms=1")
    assert named_task(Settings(task=given), model) == expected


def clip():
    return hf.CLIPConfig(text_config=VIT, vision_config=IMAGES, projection_dim=6)


ENCODERS = {
    "dinov2": lambda: (hf.Dinov2Model(hf.Dinov2Config(**IMAGES)), lambda m, x: m(x).pooler_output),
    "resnet": lambda: (hf.ResNetModel(hf.ResNetConfig(**RESNET)), lambda m, x: m(x).pooler_output),
    "dino": lambda: (
        hf.ViTModel(hf.ViTConfig(**IMAGES), add_pooling_layer=False),
        lambda m, x: m(x).last_hidden_state[:, 0],
    ),
    "clip": lambda: (
        hf.CLIPModel(clip()),
        lambda m, x: m.visual_projection(m.vision_model(x).pooler_output),
    ),
    "clip's tower": lambda: (
        hf.CLIPVisionModelWithProjection(clip().vision_config),
        lambda m, x: m(x).image_embeds,
    ),
}


@pytest.mark.parametrize("name", ENCODERS)
def test_an_encoder_gives_its_pooled_vector(name, photos):
    model, vectors = ENCODERS[name]()
    ours, output, processor = loaded(model, hf.CLIPImageProcessorPil(size=36, crop_size=32))
    assert (ours.task, ours.classes) == ("embedding", None)
    expected = vectors(model, processor(photos, return_tensors="pt")["pixel_values"])
    torch.testing.assert_close(output, expected.flatten(1), atol=1e-4, rtol=1e-3)


def test_a_segmenter_gives_its_logits(photos):
    config = hf.SegformerConfig(**LABELS, hidden_sizes=[8, 8, 10, 8], decoder_hidden_size=8)
    model = hf.SegformerForSemanticSegmentation(config)
    ours, output, processor = loaded(model, hf.SegformerImageProcessorPil(**SQUARE))
    assert (ours.task, ours.classes) == ("segmentation", ["cat", "dog", "cow"])
    assert ours.fit.place(SIZES[0]) == fuzzcore.Placement(SIZES[0], (64, 64), (64, 64))
    expected = model(**processor(photos, return_tensors="pt")).logits
    torch.testing.assert_close(fuzzcore.Output(output, 2, "it").main, expected)


def test_a_configuration_with_several_labels_is_a_tagger(photos):
    config = hf.ResNetConfig(**RESNET, **LABELS, problem_type="multi_label_classification")
    model = hf.ResNetForImageClassification(config)
    assert loaded(model, hf.ViTImageProcessorPil(**SQUARE))[0].task == "multilabel"


@pytest.mark.parametrize("source", [(333, 500), (640, 427), (97, 131), (300, 1500), (28, 28)])
def test_a_librarys_crop_is_measured_and_its_padding_is_not_guessed(source):
    known = fuzzcore.Fit(resize=256, crop=(224, 224))
    measured = PlacingFit.of(lambda image: known(image, ""), 3, "bilinear").place(source)
    box = np.array([[0.45, 0.45, 0.55, 0.55]]) * np.tile(source[::-1], 2)
    np.testing.assert_allclose(measured.boxes(box), known.place(source).boxes(box), atol=1)
    for sides in (0, 9, 0, 0), (0, 0, 9, 0):
        padding = PlacingFit.of(lambda x, s=sides: torch.nn.functional.pad(x, s), 3, "bilinear")
        assert padding.place(source) is None
