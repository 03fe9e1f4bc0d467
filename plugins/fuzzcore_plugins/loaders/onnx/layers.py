"""Operators with weights or windows. Each becomes the torch layer that a person would write."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fuzzcore_plugins.loaders.onnx.node import Node, Unsupported


class HalvingMaxPool2d(nn.MaxPool2d):
    """A stride of 2, without padding. torch's own kernel takes up to five times as long."""

    def forward(self, input: Tensor) -> Tensor:
        # `maximum` would split the gradient of a tie, and a tracer bounds a whole pool better.
        if input.requires_grad or torch.overrides.has_torch_function((input,)):
            return torch.max_pool2d(input, self.kernel_size, 2)
        for axis in (2, 3):
            first, second, *third = input.unfold(axis, self.kernel_size, 2).unbind(-1)  # type: ignore[arg-type]
            input = torch.maximum(first, second)
            if third:
                input.clamp_(min=third[0])
        return input


class ChannelNorm(nn.BatchNorm1d):
    """Batch normalisation of any rank: the graph does not say which."""

    def forward(self, input: Tensor) -> Tensor:
        if self.training or self.running_mean is None or self.running_var is None:
            return super().forward(input)
        # One multiply-add takes half the time of torch's own kernel.
        scale = self.weight * (self.running_var + self.eps).rsqrt()
        shift = self.bias - self.running_mean * scale
        per_channel = (-1,) + (1,) * (input.ndim - 2)
        return torch.addcmul(shift.view(per_channel), input, scale.view(per_channel))

    def _check_input_dim(self, input: Tensor) -> None:
        pass


class SamePadding(nn.Module):
    """ONNX's SAME_UPPER and SAME_LOWER, which depend on the input's size."""

    def __init__(self, spans: list[int], strides: list[int], upper: bool, value: float) -> None:
        super().__init__()
        self.spans, self.strides, self.upper, self.value = spans, strides, upper, value

    def forward(self, x: Tensor) -> Tensor:
        pads: list[int] = []
        for size, span, stride in zip(x.shape[2:], self.spans, self.strides, strict=True):
            total = max(0, (-(size // -stride) - 1) * stride + span - size)
            less, more = total // 2, total - total // 2
            pads = [less, more, *pads] if self.upper else [more, less, *pads]
        return nn.functional.pad(x, pads, value=self.value)


def torch_pads(pads: list[int]) -> list[int]:
    """ONNX lists all starts, then all ends; torch lists pairs, from the last dimension."""
    half = len(pads) // 2
    return [pads[axis + side] for axis in reversed(range(half)) for side in (0, half)]


def _window(
    node: Node, kernel: list[int], fill: float, most: Callable[[int], float]
) -> tuple[dict[str, Any], nn.Module | None]:
    """A layer's geometry, and a layer to put before it for padding that it cannot do itself."""
    if not 1 <= len(kernel) <= 3:
        raise Unsupported(f"has a window of {len(kernel)} dimensions")
    rank = len(kernel)
    strides, dilations = (node.attribute(name, [1] * rank) for name in ("strides", "dilations"))
    pads, auto = node.attribute("pads", [0] * 2 * rank), node.attribute("auto_pad", "NOTSET")
    geometry = {
        "kernel_size": tuple(kernel),
        "stride": tuple(strides),
        "dilation": tuple(dilations),
    }
    if auto.startswith("SAME"):
        spans = [
            (size - 1) * dilation + 1 for size, dilation in zip(kernel, dilations, strict=True)
        ]
        return geometry, SamePadding(spans, strides, auto == "SAME_UPPER", fill)
    if pads[:rank] == pads[rank:] and all(p <= most(k) for p, k in zip(pads, kernel, strict=False)):
        return geometry | {"padding": tuple(pads[:rank])}, None
    return geometry, getattr(nn, f"ConstantPad{rank}d")(tuple(torch_pads(pads)), fill)


def _weighted(layer: nn.Module, weight: Tensor, bias: Tensor | None) -> nn.Module:
    layer.weight = nn.Parameter(weight.contiguous())
    layer.register_parameter("bias", None if bias is None else nn.Parameter(bias.contiguous()))
    return layer


def mark_folded(layer: nn.Module, sizes: Tensor) -> None:
    """Tell `verify` that the layer's weights were computed from the file's, and so are rounded.

    `sizes` holds, for each output channel, the summed sizes of the parts of its bias.
    """
    layer.register_buffer("folded_sizes", sizes.detach(), persistent=False)


def conv(node: Node) -> list[nn.Module | None]:
    weight, bias, groups = node.constant(1), node.optional(2), node.attribute("group", 1)
    kernel = list(weight.shape[2:])
    node.only("kernel_shape", kernel)
    geometry, padding = _window(node, kernel, 0.0, lambda size: torch.inf)
    # On `meta`, so that no weights are drawn from the user's global random numbers.
    layer = getattr(nn, f"Conv{len(kernel)}d")(
        weight.shape[1] * groups, len(weight), groups=groups, device="meta", **geometry
    )
    return [padding, _weighted(layer, weight, bias)]


def linear(weight: Tensor, bias: Tensor | None) -> nn.Module:
    return _weighted(nn.Linear(weight.shape[1], len(weight), device="meta"), weight, bias)


def gemm(node: Node) -> nn.Module:
    node.only("transA", 0)
    weight, bias = node.constant(1), node.optional(2)
    alpha, beta = node.attribute("alpha", 1.0), node.attribute("beta", 1.0)
    weight = (weight if node.attribute("transB", 0) else weight.T) * alpha
    layer = linear(weight, None if bias is None else beta * bias.expand(1, len(weight))[0])
    if (alpha, beta) != (1, 1):
        mark_folded(layer, weight.new_zeros(len(weight)))
    return layer


def matmul(node: Node) -> Callable[..., Tensor]:
    """A third input is the bias that was moved here from the Add that followed."""
    if node.is_constant(1) and node.peek(1).ndim == 2:
        return linear(node.constant(1).T, node.optional(2))
    return torch.matmul


def batch_norm(node: Node) -> nn.Module:
    node.only("spatial", 1)
    node.only("training_mode", 0)
    node.attribute("momentum")  # for training only
    scale, bias, mean, variance = (node.constant(place) for place in range(1, 5))
    layer = ChannelNorm(len(scale), eps=node.attribute("epsilon", 1e-5))
    layer.running_mean, layer.running_var = mean, variance
    return _weighted(layer, scale, bias)


def layer_norm(node: Node) -> nn.Module:
    node.only("stash_type", 1)
    scale, bias = node.constant(1), node.optional(2)
    if (axis := node.attribute("axis", -1)) < 0 and axis != -scale.ndim:
        raise Unsupported("has a scale that does not span its axes")
    layer = nn.LayerNorm(list(scale.shape), node.attribute("epsilon", 1e-5), device="meta")
    return _weighted(layer, scale, None if bias is None else bias.expand_as(scale))


def instance_norm(node: Node) -> nn.Module:
    scale, bias = node.constant(1), node.constant(2)
    layer = nn.GroupNorm(len(scale), len(scale), node.attribute("epsilon", 1e-5), device="meta")
    return _weighted(layer, scale, bias)


def response_norm(node: Node) -> nn.Module:
    if (size := node.attribute("size")) % 2 == 0:
        raise Unsupported("has a window without a middle")
    usual = {"alpha": 1e-4, "beta": 0.75, "bias": 1.0}
    return nn.LocalResponseNorm(size, *(node.attribute(*item) for item in usual.items()))


def prelu(node: Node) -> Callable[..., Tensor]:
    """Its slopes broadcast from the last dimension, and torch's from the second."""
    return lambda x, slopes: torch.relu(x) + slopes * (x - x.abs()) / 2


def _pool_window(node: Node, fill: float) -> tuple[int, dict[str, Any], nn.Module | None]:
    kernel = node.attribute("kernel_shape")
    geometry, padding = _window(node, kernel, fill, lambda size: size // 2)
    geometry["ceil_mode"] = bool(node.attribute("ceil_mode", 0))
    if geometry["ceil_mode"] and padding:
        raise Unsupported("has ceil_mode together with uneven padding")
    return len(kernel), geometry, padding


def max_pool(node: Node) -> list[nn.Module | None]:
    node.attribute("storage_order")  # of the indices, an output that is refused
    rank, geometry, padding = _pool_window(node, -torch.inf)
    halving = {"stride": (2, 2), "dilation": (1, 1), "padding": (0, 0), "ceil_mode": False}
    for size in (2, 3):
        if geometry == halving | {"kernel_size": (size, size)}:
            return [padding, HalvingMaxPool2d(size, 2)]
    return [padding, getattr(nn, f"MaxPool{rank}d")(**geometry)]


def average_pool(node: Node) -> list[nn.Module | None]:
    rank, geometry, padding = _pool_window(node, 0.0)
    count_pads = bool(node.attribute("count_include_pad", 0))
    if set(geometry.pop("dilation")) != {1}:
        raise Unsupported("has dilations")
    if padding and not count_pads:
        raise Unsupported("leaves uneven padding out of its average")
    return [padding, getattr(nn, f"AvgPool{rank}d")(**geometry, count_include_pad=count_pads)]
