"""Converters for the operators that have weights or windows.

Each operator becomes the torch layer that a person would write. Layers are built on the `meta`
device, so that their initialisation draws nothing from torch's global random generator.
"""

from typing import Any

import torch
from torch import Tensor, nn

from fuzzcore_plugins.loaders.onnx.node import Function, Node, Unsupported


class HalvingMaxPool2d(nn.MaxPool2d):
    """A max pool of 2x2 or 3x3 with a stride of 2 and no padding.

    Unless the input needs gradients or is traced, it takes the maximum along each axis in turn,
    which is up to five times as fast as torch's own kernel.
    """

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
    """Batch normalisation for inputs of any rank, since the graph does not give the rank."""

    def forward(self, input: Tensor) -> Tensor:
        if self.training or self.running_mean is None or self.running_var is None:
            return super().forward(input)
        # One multiply-add takes half the time of torch's own kernel.
        scale = self.weight * (self.running_var + self.eps).rsqrt()
        shift = self.bias - self.running_mean * scale
        per_channel = (-1,) + (1,) * (input.ndim - 2)
        return torch.addcmul(shift.view(per_channel), input, scale.view(per_channel))

    def _check_input_dim(self, input: Tensor) -> None:
        """Accept every rank."""


class SamePadding(nn.Module):
    """ONNX's SAME_UPPER and SAME_LOWER padding, which depends on the input's size.

    It pads each axis with `value`, so that a window of that axis's span gives `ceil(size / stride)`
    outputs. If the padding is odd, the extra one goes at the end if `upper`, and else at the start.
    """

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
    """Reorder ONNX's pads for torch.

    ONNX lists all starts and then all ends. torch lists pairs, beginning with the last dimension.
    """
    half = len(pads) // 2
    return [pads[axis + side] for axis in reversed(range(half)) for side in (0, half)]


def _window(
    node: Node, kernel: list[int], fill: float, is_pool: bool
) -> tuple[dict[str, Any], nn.Module | None]:
    """Return the arguments that give a torch layer the node's window, and a padding layer or None.

    The padding layer pads with `fill`. It is needed where the torch layer cannot pad by itself.
    """
    rank = len(kernel)
    if not 1 <= rank <= 3:
        raise Unsupported(f"has a window of {rank} dimensions")
    strides, dilations = (node.attribute(name, [1] * rank) for name in ("strides", "dilations"))
    pads, auto = node.attribute("pads", [0] * 2 * rank), node.attribute("auto_pad", "NOTSET")
    geometry = {
        "kernel_size": tuple(kernel),
        "stride": tuple(strides),
        "dilation": tuple(dilations),
    }
    if auto.startswith("SAME"):
        spans = [(size - 1) * step + 1 for size, step in zip(kernel, dilations, strict=True)]
        return geometry, SamePadding(spans, strides, auto == "SAME_UPPER", fill)
    # torch's layers pad both sides alike, and its pools by at most half of the window.
    is_too_wide = is_pool and any(pad > size // 2 for pad, size in zip(pads, kernel, strict=False))
    if pads[:rank] == pads[rank:] and not is_too_wide:
        return geometry | {"padding": tuple(pads[:rank])}, None
    return geometry, getattr(nn, f"ConstantPad{rank}d")(tuple(torch_pads(pads)), fill)


def _with_weights(layer: nn.Module, weight: Tensor, bias: Tensor | None) -> nn.Module:
    layer.weight = nn.Parameter(weight.contiguous())
    layer.register_parameter("bias", None if bias is None else nn.Parameter(bias.contiguous()))
    return layer


def mark_folded(layer: nn.Module, sizes: Tensor) -> None:
    """Tell `verify` that the layer's weights were computed from the file's, and so are rounded.

    `sizes` holds, for each output channel, the sum of the magnitudes of the terms that were added
    to give its bias. `verify` bounds the rounding error from them.
    """
    layer.register_buffer("folded_sizes", sizes.detach(), persistent=False)


def conv(node: Node) -> list[nn.Module | None]:
    weight, bias, groups = node.constant(1), node.optional_constant(2), node.attribute("group", 1)
    kernel = list(weight.shape[2:])
    node.require("kernel_shape", kernel)
    geometry, padding = _window(node, kernel, 0.0, is_pool=False)
    layer = getattr(nn, f"Conv{len(kernel)}d")(
        weight.shape[1] * groups, len(weight), groups=groups, device="meta", **geometry
    )
    return [padding, _with_weights(layer, weight, bias)]


def _linear(weight: Tensor, bias: Tensor | None) -> nn.Module:
    return _with_weights(nn.Linear(weight.shape[1], len(weight), device="meta"), weight, bias)


def gemm(node: Node) -> nn.Module:
    node.require("transA", 0)
    weight, bias = node.constant(1), node.optional_constant(2)
    alpha, beta = node.attribute("alpha", 1.0), node.attribute("beta", 1.0)
    weight = (weight if node.attribute("transB", 0) else weight.T) * alpha
    layer = _linear(weight, None if bias is None else beta * bias.expand(1, len(weight))[0])
    if (alpha, beta) != (1, 1):
        mark_folded(layer, weight.new_zeros(len(weight)))
    return layer


def matmul(node: Node) -> Function:
    """Convert a MatMul. A third input is a bias that `GraphBuilder` moved here from an Add."""
    if node.is_constant(1) and node.peek(1).ndim == 2:
        return _linear(node.constant(1).T, node.optional_constant(2))
    return torch.matmul


def batch_norm(node: Node) -> nn.Module:
    node.require("spatial", 1)
    node.require("training_mode", 0)
    node.attribute("momentum")  # It matters only in training.
    scale, bias, mean, variance = (node.constant(place) for place in range(1, 5))
    layer = ChannelNorm(len(scale), eps=node.attribute("epsilon", 1e-5))
    layer.running_mean, layer.running_var = mean, variance
    return _with_weights(layer, scale, bias)


def layer_norm(node: Node) -> nn.Module:
    node.require("stash_type", 1)
    scale, bias = node.constant(1), node.optional_constant(2)
    if (axis := node.attribute("axis", -1)) < 0 and axis != -scale.ndim:
        raise Unsupported("has a scale that does not span its axes")
    layer = nn.LayerNorm(list(scale.shape), node.attribute("epsilon", 1e-5), device="meta")
    return _with_weights(layer, scale, None if bias is None else bias.expand_as(scale))


def instance_norm(node: Node) -> nn.Module:
    scale, bias = node.constant(1), node.constant(2)
    layer = nn.GroupNorm(len(scale), len(scale), node.attribute("epsilon", 1e-5), device="meta")
    return _with_weights(layer, scale, bias)


def response_norm(node: Node) -> nn.Module:
    if (size := node.attribute("size")) % 2 == 0:
        raise Unsupported("has a window without a middle")
    alpha, beta = node.attribute("alpha", 1e-4), node.attribute("beta", 0.75)
    return nn.LocalResponseNorm(size, alpha, beta, node.attribute("bias", 1.0))


def _pool_window(node: Node, fill: float) -> tuple[int, dict[str, Any], nn.Module | None]:
    """Return a pool's number of axes, its torch layer's arguments, and a padding layer or None."""
    kernel = node.attribute("kernel_shape")
    geometry, padding = _window(node, kernel, fill, is_pool=True)
    geometry["ceil_mode"] = bool(node.attribute("ceil_mode", 0))
    if geometry["ceil_mode"] and padding:
        raise Unsupported("has ceil_mode together with uneven padding")
    return len(kernel), geometry, padding


def max_pool(node: Node) -> list[nn.Module | None]:
    node.attribute("storage_order")  # It concerns only the indices, an output that is refused.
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
