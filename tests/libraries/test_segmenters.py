"""The segmenters of torchvision are read as they come."""

import pytest
import torch

import fuzzcore
from support_segmenters import assert_clear_change, scenes

torchvision = pytest.importorskip("torchvision", reason="needs torchvision", exc_type=ImportError)

SEARCH = {"task": "segmentation", "norm": "linf", "radius": "8/255", "rng": 1, "threads": 1}


def deeplab():
    make = torchvision.models.segmentation.deeplabv3_mobilenet_v3_large
    return make(weights=None, weights_backbone=None, aux_loss=True)


def test_deeplab_runs_with_random_weights_and_passes_no_gate():
    result = fuzzcore.run(deeplab(), scenes(2)[0], corpus="c", queries=30, fail_above=0, **SEARCH)
    assert result.samples
    assert not result.gate["passed"]


def test_deeplabs_findings_are_true():
    model, (x, _) = deeplab(), scenes(4, height=64, width=96)
    with torch.no_grad():  # With its statistics fitted, a random network depends on its input.
        for layer in model.modules():
            layer.momentum = 1
        model(torch.from_numpy(x).permute(0, 3, 1, 2) / 255)
        model.eval().classifier[-1].weight *= 5
    assert fuzzcore.run(model, x, corpus="c", queries=60, **SEARCH).findings
    for finding in fuzzcore.open("c").findings():
        with torch.no_grad():
            before, after = (
                model(torch.tensor(each)[None])["out"][0].numpy()
                for each in (finding.seed, finding.input)
            )
        assert_clear_change(finding, after, before.argmax(0))
