"""Campaigns on the detectors and segmenters of torchvision, and on a trained DETR."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import fuzzcore
from fuzzcore.campaign.loading import load_target
from fuzzcore.registry.discovery import Registry
from fuzzcore.settings.declarations import Settings
from support import write

models = pytest.importorskip("torchvision.models", reason="needs torchvision", exc_type=ImportError)
ops = pytest.importorskip("torchvision.ops")

SEEDS = np.random.default_rng(0).integers(0, 256, (2, 64, 64, 3), np.uint8)
BALL = {"norm": "linf", "radius": 8 / 255, "rng": 1, "threads": 1}
FEW = {"weights_backbone": None, "num_classes": 3}
SMALL = FEW | {"min_size": 64, "max_size": 64}
PROPOSALS = {"rpn_post_nms_top_n_test": 10, "box_detections_per_img": 5}
OPTIONS = {
    "fasterrcnn_mobilenet_v3_large_fpn": SMALL | PROPOSALS,
    "retinanet_resnet50_fpn": SMALL | {"score_thresh": 0.001, "detections_per_img": 5},
    "ssdlite320_mobilenet_v3_large": FEW | {"detections_per_img": 5},
    "deeplabv3_mobilenet_v3_large": FEW | {"aux_loss": True},
    "lraspp_mobilenet_v3_large": FEW,
}


def with_random_weights(name):
    """Return a model whose batch norms fit the seeds, so that its output depends on its input."""
    model = models.get_model(name, **OPTIONS[name]).eval()
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.train().momentum = 1
    with torch.no_grad():
        model(torch.from_numpy(SEEDS).permute(0, 3, 1, 2) / 255)
    return model.eval()


@pytest.mark.parametrize("name", OPTIONS)
def test_torchvisions_models_run_with_layers_and_gradients(name):
    task = "detection" if "detections_per_img" in str(OPTIONS[name]) else "segmentation"
    search = {"mutator": ["gradient", "sphere"], "coverage": ["nc"], "queries": 60}
    summary = fuzzcore.run(with_random_weights(name), SEEDS, corpus="c", **BALL, **search)
    header = fuzzcore.open("c").header
    assert header.task.name == task
    assert len(header.layer_map["layers"]) > 10
    assert header.layer_map["no_gradients"] is None
    assert summary.samples


def test_the_task_is_known_only_while_the_output_is_torchvisions():
    write(
        "m.py",
        """
        from torchvision.models import detection, segmentation

        def plain():
            return segmentation.lraspp_mobilenet_v3_large(weights_backbone=None)

        def changed():
            model = plain()
            model.forward = lambda x: x.mean((2, 3))
            return model

        def backbone():
            return detection.fasterrcnn_mobilenet_v3_large_fpn(weights_backbone=None).backbone
        """,
    )
    names = "plain", "changed", "backbone"
    tasks = [load_target(Registry(), Settings(model=f"m.py:{name}")).task for name in names]
    assert tasks == ["segmentation", None, None]


def test_detr_loses_objects_in_its_own_pipeline_too(data):
    transformers = pytest.importorskip("transformers")
    try:
        model = transformers.AutoModelForObjectDetection.from_pretrained("facebook/detr-resnet-50")
    except OSError:
        pytest.skip("needs facebook/detr-resnet-50")
    # Smaller photos keep the test short. One is tall and one is wide, so both are padded.
    processor = transformers.AutoImageProcessor.from_pretrained(
        "facebook/detr-resnet-50", size={"shortest_edge": 192, "longest_edge": 320}
    )
    model.save_pretrained("detr"), processor.save_pretrained("detr"), Path("photos").mkdir()
    photos = {}
    for file in sorted((data / "coco/images").iterdir()):
        photo = Image.open(file).convert("RGB")
        if photos.setdefault(photo.width > photo.height, (file.name, photo))[1] is photo:
            shutil.copy(file, "photos")
    fuzzcore.run("hf:detr", "photos", corpus="c", **BALL, mutator="gradient", queries=40)
    corpus = fuzzcore.open("c")
    findings = list(corpus.findings())
    assert findings
    fuzzcore.export("c", "out")

    @torch.no_grad()
    def best_score(image, finding):
        inputs = processor(image, return_tensors="pt")
        size = inputs["pixel_values"].shape[2:]
        (found,) = processor.post_process_object_detection(model(**inputs), 0, [size])
        is_there = ops.box_iou(found["boxes"], torch.tensor([finding.box]))[:, 0] >= 0.5
        is_named = torch.tensor(
            [f"class {n} " in finding.symptom for n in found["labels"].tolist()]
        )
        # The symptom of a relabelled object names its new class, and not the one that it has lost.
        is_there &= ~is_named if finding.kind == "relabelled" else is_named
        return float((found["scores"] * is_there).max()), size

    for finding in findings:
        before, _ = best_score(dict(photos.values())[finding.seed_name], finding)
        after, _ = best_score(Image.open(f"out/images/{finding.id}.png"), finding)
        assert after > 0.6 > before if finding.kind == "appeared" else after < 0.4 < 0.5 < before
