"""Common architectures from both of torch's exporters convert, with gradients and layers."""

import numpy as np
import pytest
import torch
from torch import nn

import fuzzcore
from fuzzcore_plugins.loaders.onnx import OnnxFile
from support_onnx_files import session

timm = pytest.importorskip("timm")
models = pytest.importorskip("torchvision.models")
transformers = pytest.importorskip("transformers")
pytest.importorskip("onnxscript")

pytestmark = pytest.mark.filterwarnings("ignore")

SIZE = 224
TRANSFORMER = {"hidden_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}


def from_transformers(kind, **sizes):
    config = getattr(transformers, f"{kind}Config")(num_labels=10, **sizes)
    return getattr(transformers, f"{kind}ForImageClassification")(config)


def from_timm(name, **sizes):
    return timm.create_model(name, num_classes=10, **sizes)


def efficientnet():
    blocks = [(1, 3, 1, 16, 8, 1), (4, 5, 2, 8, 16, 2)]
    settings = [models.efficientnet.MBConvConfig(*block) for block in blocks]
    return models.EfficientNet(settings, 0.2, num_classes=10)


def convnext():
    settings = [models.convnext.CNBlockConfig(*block) for block in [(16, 32, 1), (32, None, 1)]]
    return models.ConvNeXt(settings, num_classes=10)


NETWORKS = {
    "torchvision resnet": lambda: models.ResNet(models.resnet.BasicBlock, [1, 1, 1, 1], 10),
    "torchvision mobilenet": lambda: models.mobilenet_v3_small(num_classes=10),
    "torchvision efficientnet": efficientnet,
    "torchvision convnext": convnext,
    "torchvision vit": lambda: models.VisionTransformer(SIZE, 16, 1, 2, 24, 48, num_classes=10),
    "torchvision swin": lambda: models.SwinTransformer(
        [4, 4], 16, [2, 1], [2, 2], [7, 7], num_classes=10
    ),
    "timm resnet": lambda: from_timm("test_resnet"),
    "timm mobilenet": lambda: from_timm("mobilenetv3_small_050"),
    "timm efficientnet": lambda: from_timm("test_efficientnet", pad_type="same"),
    "timm convnext": lambda: from_timm("test_convnext"),
    "timm vit": lambda: from_timm("vit_tiny_patch16_224", depth=1, embed_dim=24),
    "timm swin": lambda: from_timm(
        "swin_tiny_patch4_window7_224", embed_dim=16, depths=(2, 1), num_heads=(2, 2)
    ),
    "timm dinov2": lambda: from_timm(
        "vit_small_patch14_dinov2", depth=1, embed_dim=24, img_size=SIZE
    ),
    "transformers resnet": lambda: from_transformers(
        "ResNet", embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1]
    ),
    "transformers mobilenet": lambda: from_transformers("MobileNetV2", depth_multiplier=0.25),
    "transformers efficientnet": lambda: from_transformers(
        "EfficientNet", width_coefficient=0.25, depth_coefficient=0.1, hidden_dim=320
    ),
    "transformers convnext": lambda: from_transformers(
        "ConvNext", hidden_sizes=[8, 16], depths=[1, 1], num_stages=2
    ),
    "transformers vit": lambda: from_transformers("ViT", intermediate_size=48, **TRANSFORMER),
    # With its default attention, the newer exporter raises on this model.
    "transformers swin": lambda: from_transformers(
        "Swin", embed_dim=16, depths=[2, 1], num_heads=[2, 2], attn_implementation="eager"
    ),
    # Its positions were made for a larger image, so the graph resizes them.
    "transformers dinov2": lambda: from_transformers("Dinov2", image_size=518, **TRANSFORMER),
}
#: These move the batch axis around, so they are also tried with other batches than 1.
RESHAPING = ["torchvision convnext", "torchvision vit", "timm swin", "transformers dinov2"]
EXPORTS = [(name, 1) for name in NETWORKS] + [(n, size) for n in RESHAPING for size in (2, None)]


def images(rows):
    """Return images that differ in their large shapes too, since pooling averages noise away."""
    shapes = nn.functional.interpolate(torch.rand(rows, 3, 3, 3), SIZE, mode="bilinear")
    return 0.8 * shapes + 0.2 * torch.rand(rows, 3, SIZE, SIZE)


@torch.no_grad()
def randomised(network):
    """Give every layer weights that matter. Many start at zero, which would hide a wrong layer."""
    for name, parameter in network.named_parameters():
        if name.endswith("weight") and parameter.ndim > 1:
            parameter.normal_(0, parameter[0].numel() ** -0.5)
        elif name.endswith("bias"):
            parameter.normal_(0, 0.1)
        else:
            parameter.uniform_(0.5, 1.5)
    for layer in network.eval().modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.train().momentum = 1.0
    network(images(4))
    return network.eval()


@pytest.mark.parametrize("dynamo", [True, False])
@pytest.mark.parametrize(("name", "batch"), EXPORTS)
def test_an_exported_network_has_gradients_and_layers_and_agrees(name, batch, dynamo, caplog):
    torch.manual_seed(0)
    options = {"input_names": ["x"], "dynamo": dynamo, "verbose": False}
    if batch is None:
        options |= {"dynamic_shapes": ({0: "n"},)} if dynamo else {"dynamic_axes": {"x": [0]}}
    torch.onnx.export(randomised(NETWORKS[name]()), (images(batch or 2),), "m.onnx", **options)

    inputs, run = images(3), session().run
    copies = (np.stack([row] * (batch or 1)) for row in inputs.numpy())
    expected = np.stack([run(None, {"x": each})[0][0] for each in copies])
    tolerance = 2e-4 * np.abs(expected).max()
    assert np.abs(expected[0] - expected[1]).max() > 20 * tolerance
    with torch.no_grad():
        scores = OnnxFile().load("m.onnx").module(inputs)
    np.testing.assert_allclose(scores, expected, atol=tolerance)

    seeds = (255 * inputs).permute(0, 2, 3, 1).byte().numpy()
    summary = fuzzcore.run("m.onnx", seeds, corpus="c", samples=1, coverage=["nc"], rng=1)
    assert "gradient" in summary.mutators
    assert "black box" not in caplog.text
    assert "no activation" not in caplog.text
