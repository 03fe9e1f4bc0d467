"""Converters for the normalisations.

Each becomes a torch layer, or a function if its weights are computed while the model runs.
"""

from functools import partial

import torch
from torch import Tensor, nn

from fuzzcore_plugins.loaders.onnx.arithmetic import refusing_half
from fuzzcore_plugins.loaders.onnx.layers import ChannelNorm, with_weights
from fuzzcore_plugins.loaders.onnx.node import Function, Node, Unsupported


def _per_channel(values: Tensor, x: Tensor) -> Tensor:
    """Return one value for each channel, in a shape that broadcasts to `x`."""
    return values.reshape(-1, *[1] * (x.ndim - 2))


def batch_norm(node: Node) -> Function:
    node.require("spatial", 1)
    node.require("training_mode", 0)
    node.attribute("momentum")  # It matters only in training.
    eps = node.attribute("epsilon", 1e-5)

    def normalise(x: Tensor, *weights: Tensor) -> Tensor:
        scale, bias, mean, variance = (_per_channel(each, x) for each in weights)
        return torch.addcmul(bias, x - mean, scale * (variance + eps).rsqrt())

    if not node.has_weights(1, 2, 3, 4):
        return normalise
    scale, bias, mean, variance = (node.constant(place) for place in range(1, 5))
    layer = ChannelNorm(len(scale), eps=eps)
    layer.running_mean, layer.running_var = mean, variance
    return with_weights(layer, scale, bias)


def layer_norm(node: Node) -> Function:
    node.require("stash_type", 1)
    axis, eps = node.attribute("axis", -1), node.attribute("epsilon", 1e-5)
    if not node.has_weights(1, 2):
        return partial(_normalise_from, axis, eps)
    shape = node.peek(1).shape
    if 2 in node.inputs and torch.broadcast_shapes(shape, node.peek(2).shape) != shape:
        return partial(_normalise_from, axis, eps)
    scale, bias = node.constant(1), node.optional_constant(2)
    layer = nn.LayerNorm(list(shape), eps, device="meta")
    if axis != -len(shape) or 1 in shape or not shape:
        # Only the input shows whether the scale spans the axes, as torch assumes. A subclass would
        # change the digest that corpora have stored for the model.
        layer.forward = partial(_run_layer_norm, layer, axis)  # type: ignore[method-assign]
    return with_weights(layer, scale, None if bias is None else bias.expand_as(scale))


def _run_layer_norm(layer: nn.LayerNorm, axis: int, x: Tensor) -> Tensor:
    if x.shape[axis:] == layer.normalized_shape:
        return nn.LayerNorm.forward(layer, x)
    return _normalise_from(axis, layer.eps, x, layer.weight, layer.bias)


def _normalise_from(
    axis: int, eps: float, x: Tensor, scale: Tensor, bias: Tensor | None = None
) -> Tensor:
    """Compute a layer norm over the axes from `axis` on. The scale and the bias are broadcast."""
    scaled = nn.functional.layer_norm(x, x.shape[axis:], eps=eps) * scale
    return scaled if bias is None else scaled + bias


def rms_norm(node: Node) -> Function:
    node.require("stash_type", 1)
    axis, eps = node.attribute("axis", -1), node.attribute("epsilon", 1e-5)
    if node.has_weights(1) and axis == -node.peek(1).ndim < 0 and 1 not in node.peek(1).shape:
        layer = nn.RMSNorm(list(node.peek(1).shape), eps, device="meta")
        layer.weight = nn.Parameter(node.constant(1).contiguous())
        return layer
    return lambda x, scale: nn.functional.rms_norm(x, list(x.shape[axis:]), eps=eps) * scale


def instance_norm(node: Node) -> Function:
    eps = node.attribute("epsilon", 1e-5)
    if not node.has_weights(1, 2):
        return lambda x, scale, bias: nn.functional.group_norm(x, len(scale), scale, bias, eps)
    scale, bias = node.constant(1), node.constant(2)
    return with_weights(nn.GroupNorm(len(scale), len(scale), eps, device="meta"), scale, bias)


def group_norm(node: Node) -> Function:
    node.require("stash_type", 1)
    groups, eps = node.attribute("num_groups"), node.attribute("epsilon", 1e-5)

    def normalise(x: Tensor, *weights: Tensor) -> Tensor:
        scale, bias = (each.repeat_interleave(x.shape[1] // len(each)) for each in weights)
        return nn.functional.group_norm(x, groups, scale, bias, eps)

    # Before opset 21, the weights have one value for each group, and not for each channel.
    if node.opset < 21 or not node.has_weights(1, 2):
        return normalise
    scale, bias = node.constant(1), node.constant(2)
    return with_weights(nn.GroupNorm(groups, len(scale), eps, device="meta"), scale, bias)


def response_norm(node: Node) -> nn.Module:
    if (size := node.attribute("size")) % 2 == 0:
        raise Unsupported("has a window without a middle")
    alpha, beta = node.attribute("alpha", 1e-4), node.attribute("beta", 0.75)
    return refusing_half(nn.LocalResponseNorm(size, alpha, beta, node.attribute("bias", 1.0)))


def unit_norm(node: Node) -> Function:
    axis, order = node.attribute("axis", -1), node.attribute("p", 2)

    def normalise(x: Tensor) -> Tensor:
        lengths: Tensor = torch.linalg.vector_norm(x, order, axis, keepdim=True)
        return x / lengths.masked_fill(lengths == 0, 1)

    return normalise
