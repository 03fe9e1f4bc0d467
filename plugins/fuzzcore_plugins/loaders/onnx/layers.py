"""Converters for dense and convolutional layers, and the layers that torch lacks.

Each operator becomes the torch layer that a person would write, or a function if its weights are
computed while the model runs. Layers are built on the `meta` device, so that their initialisation
draws nothing from torch's global random generator.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fuzzcore_plugins.loaders.onnx.arithmetic import widened
from fuzzcore_plugins.loaders.onnx.node import Function, Node, Unsupported
from fuzzcore_plugins.loaders.onnx.windows import Window, torch_pads, window_attributes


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


class Adapted(nn.Module):
    """A torch layer whose inputs or results differ from those of its ONNX operator.

    It returns `function(layer, *inputs)`.
    """

    def __init__(self, layer: nn.Module, function: Function) -> None:
        super().__init__()
        self.layer, self.function = layer, function

    def forward(self, *inputs: Tensor) -> Any:
        return self.function(self.layer, *inputs)


def padding_layer(window: Window, fill: float) -> nn.Module:
    """Return the layer that pads with `fill`, for a window that torch's own layers cannot pad."""
    if window.is_same:
        return SamePadding(window.spans, list(window.strides), window.is_upper, fill)
    layer: nn.Module = getattr(nn, f"ConstantPad{window.rank}d")(
        tuple(torch_pads(window.pads)), fill
    )
    return layer


def with_weights(layer: nn.Module, weight: Tensor, bias: Tensor | None) -> nn.Module:
    """Give a layer its parameters, and return it."""
    layer.weight = nn.Parameter(weight.contiguous())
    layer.register_parameter("bias", None if bias is None else nn.Parameter(bias.contiguous()))
    return layer


def mark_folded(layer: nn.Module, sizes: Tensor) -> None:
    """Tell `verify` that the layer's weights were computed from the file's, and so are rounded.

    `sizes` holds, for each output channel, the sum of the magnitudes of the terms that were added
    to give its bias. `verify` bounds the rounding error from them.
    """
    layer.register_buffer("folded_sizes", sizes.detach(), persistent=False)


def _kernel(weight: Tensor, declared: list[int] | None) -> list[int]:
    """Return the size of a convolution's kernel, which must agree with its `kernel_shape`."""
    if declared not in (None, list(weight.shape[2:])):
        raise Unsupported(f"has kernel_shape={declared}")
    return list(weight.shape[2:])


def conv(node: Node) -> Function | list[nn.Module | None]:
    attributes, groups = window_attributes(node), node.attribute("group", 1)
    declared = node.attribute("kernel_shape")

    def convolve(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
        window = Window.of(attributes, _kernel(weight, declared))
        padded = nn.functional.pad(x, torch_pads(window.pads_for(x.shape[2:])))
        function = getattr(nn.functional, f"conv{window.rank}d")
        return function(padded, weight, bias, window.strides, 0, window.dilations, groups)

    if not node.has_weights(1, 2):
        return convolve
    weight, bias = node.constant(1), node.optional_constant(2)
    window = Window.of(attributes, _kernel(weight, declared))
    layer = getattr(nn, f"Conv{window.rank}d")(
        weight.shape[1] * groups,
        len(weight),
        groups=groups,
        device="meta",
        **window.arguments(with_padding=window.is_even),
    )
    padding = None if window.is_even else padding_layer(window, 0.0)
    return [padding, with_weights(layer, weight, bias)]


def conv_transpose(node: Node) -> Function:
    attributes, groups = window_attributes(node), node.attribute("group", 1)
    declared, target = node.attribute("kernel_shape"), node.attribute("output_shape")
    extra = node.attribute("output_padding")

    def convolve(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        window = Window.of(attributes, _kernel(weight, declared))
        function = getattr(nn.functional, f"conv_transpose{window.rank}d")
        options = {"stride": window.strides, "dilation": window.dilations, "groups": groups}
        return _fit_transposed(
            window, extra, target, lambda padded: function(padded, weight, bias, **options), x
        )

    if not node.has_weights(1, 2):
        return convolve
    weight, bias = node.constant(1), node.optional_constant(2)
    window = Window.of(attributes, _kernel(weight, declared))
    # torch's layer crops both sides alike, and adds less than one stride.
    adds_little = all(
        size < stride for size, stride in zip(extra or (), window.strides, strict=False)
    )
    is_plain = window.is_even and adds_little and not target
    layer = getattr(nn, f"ConvTranspose{window.rank}d")(
        len(weight),
        weight.shape[1] * groups,
        output_padding=tuple(extra) if is_plain and extra else 0,
        groups=groups,
        device="meta",
        **window.arguments(with_padding=is_plain),
    )
    layer = with_weights(layer, weight, bias)
    return layer if is_plain else Adapted(layer, partial(_fit_transposed, window, extra, target))


def _fit_transposed(
    window: Window, extra: list[int] | None, target: list[int] | None, convolve: Function, x: Tensor
) -> Tensor:
    """Run a transposed convolution that has no padding, and crop its result as the node says.

    `extra` is the node's `output_padding`, and `target` is its `output_shape`.
    """
    crops, zeros = [slice(None)] * 2, [0] * 2 * window.rank
    for axis, size in enumerate(x.shape[2:]):
        stride = window.strides[axis]
        reached = (size - 1) * stride + window.spans[axis]
        whole = reached + (extra[axis] if extra else 0)
        if target or window.is_same:
            length = target[axis - window.rank] if target else min(whole, size * stride)
            surplus = max(0, whole - length)
            start = surplus // 2 if window.is_upper else surplus - surplus // 2
        else:
            start = window.pads[axis]
            length = whole - start - window.pads[window.rank + axis]
        crops.append(slice(start, start + length))
        # Zeros after the input extend the result by values that hold only the bias.
        zeros[window.rank + axis] = max(0, -((reached - start - length) // stride))
    result: Tensor = convolve(nn.functional.pad(x, torch_pads(zeros)) if any(zeros) else x)
    return result[tuple(crops)]


def _linear(weight: Tensor, bias: Tensor | None) -> nn.Module:
    return with_weights(nn.Linear(weight.shape[1], len(weight), device="meta"), weight, bias)


def _transposed(x: Tensor) -> Tensor:
    return x.transpose(-1, -2) if x.ndim > 1 else x


def gemm(node: Node) -> Function | list[Function | None]:
    alpha, beta = node.attribute("alpha", 1.0), node.attribute("beta", 1.0)
    transposes_a, transposes_b = node.attribute("transA", 0), node.attribute("transB", 0)

    def multiply(a: Tensor, b: Tensor, c: Tensor | None = None) -> Tensor:
        a, b = _transposed(a) if transposes_a else a, b.T if transposes_b else b
        return _scaled_product(a, b, c if beta else None, alpha, beta)

    has_bias_by_row = node.is_constant(2) and node.peek(2).shape[:-1].numel() > 1
    if has_bias_by_row or not node.has_weights(1, 2):
        return multiply
    weight, bias = node.constant(1), node.optional_constant(2)
    weight = weight if transposes_b else weight.T
    if bias is not None:
        # With a beta of 0 the bias has no effect, even if it is infinite.
        bias = beta * (bias if beta else bias.nan_to_num()).reshape(-1).expand(len(weight))
    layer = _linear(weight * alpha, bias)
    if (alpha, beta) != (1, 1):
        mark_folded(layer, weight.new_zeros(len(weight)))
        # A runtime keeps alpha and the weights apart, so it may overflow where this layer does not.
        gain = weight.abs().sum(dtype=torch.float64).clamp(min=abs(alpha))
        layer.register_buffer("folded_gain", gain.to(weight.dtype), persistent=False)
    return [_transposed if transposes_a else None, layer]


def _scaled_product(a: Tensor, b: Tensor, c: Tensor | None, alpha: float, beta: float) -> Tensor:
    """Return `alpha * a @ b + beta * c`, for an `a` of any rank and a matrix `b`."""
    if not a.is_floating_point() and (alpha % 1 or beta % 1):
        raise Unsupported("scales whole numbers by a fraction")
    shape = (*a.shape[:-1], b.shape[1])
    rows, c = a.shape[:-1].numel(), a.new_zeros(()) if c is None else c
    # This is one call, so that `verify` allows for the terms being added in any order.
    product = torch.addmm(
        c.expand(shape).reshape(rows, b.shape[1]),
        a.reshape(rows, len(b)),
        b,
        beta=beta,
        alpha=alpha,
    )
    return product if a.ndim == 2 else product.reshape(shape)


def matmul(node: Node) -> Function:
    """Convert a MatMul. A third input is a bias that `GraphBuilder` moved here from an Add."""
    if node.has_weights(1) and node.peek(1).ndim == 2:
        return _linear(node.constant(1).T, node.optional_constant(2))
    if 2 in node.inputs:
        return lambda x, weight, bias: x @ weight + bias
    return widened(torch.matmul)
