"""Converters for the pools."""

import math
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn

from fuzzcore_plugins.loaders.onnx.layers import HalvingMaxPool2d, padding_layer
from fuzzcore_plugins.loaders.onnx.node import Function, Node, Unsupported, cached_table
from fuzzcore_plugins.loaders.onnx.windows import Window, torch_pads, window_attributes


def over_space(function: Function) -> Function:
    """Return a function that reduces every axis after the channels."""
    return lambda x: function(x, list(range(2, x.ndim)), keepdim=True)


def _pool_window(node: Node) -> tuple[Window, bool]:
    """Return a pool's window, and whether a last window may reach beyond the padding."""
    window = Window.of(window_attributes(node), node.attribute("kernel_shape"))
    # SAME padding fixes the number of windows, so ceil_mode has no effect on it.
    return window, bool(node.attribute("ceil_mode", 0)) and not window.is_same


def _torch_can_pad(window: Window) -> bool:
    """Return whether torch's pools take this padding. They pad by at most half of the kernel."""
    pairs = zip(window.pads, window.kernel, strict=False)
    return window.is_even and all(pad <= size // 2 for pad, size in pairs)


def _pads_with_overhang(window: Window, ceil_mode: bool, sizes: Sequence[int]) -> list[int]:
    """Return the window's pads, with the ends moved to where the last windows end."""
    pads = window.pads_for(sizes)
    if not ceil_mode:
        return pads
    for axis, (size, span) in enumerate(zip(sizes, window.spans, strict=True)):
        stride, filled = window.strides[axis], pads[axis] + size
        last = math.ceil((filled + pads[window.rank + axis] - span) / stride) * stride
        if last >= filled:  # A window that would start after the input is left out.
            last -= stride
        pads[window.rank + axis] = last + span - filled
    return pads


def max_pool(node: Node) -> list[Function | None]:
    node.attribute("storage_order")  # It concerns only the indices, an output that is refused.
    window, ceil_mode = _pool_window(node)
    pool = getattr(nn, f"MaxPool{window.rank}d")
    if _torch_can_pad(window):
        is_halving = window.strides == (2, 2) and window.kernel in ((2, 2), (3, 3))
        if is_halving and window.dilations == (1, 1) and not ceil_mode and not any(window.pads):
            return [HalvingMaxPool2d(window.kernel[0], 2)]
        return [pool(**window.arguments(with_padding=True), ceil_mode=ceil_mode)]

    def pad(x: Tensor) -> Tensor:
        pads = _pads_with_overhang(window, ceil_mode, x.shape[2:])
        return nn.functional.pad(x, torch_pads(pads), value=-torch.inf)

    padding = pad if ceil_mode else padding_layer(window, -torch.inf)
    return [padding, pool(**window.arguments(with_padding=False))]


def average_pool(node: Node) -> Function | list[Function]:
    window, ceil_mode = _pool_window(node)
    count_pads = bool(node.attribute("count_include_pad", 0))
    if set(window.dilations) == {1}:
        pool = partial(getattr(nn, f"AvgPool{window.rank}d"), window.kernel, window.strides)
        if _torch_can_pad(window):
            padding = window.pads[: window.rank]
            return [pool(padding, ceil_mode=ceil_mode, count_include_pad=count_pads)]
        if count_pads and not ceil_mode:
            return [padding_layer(window, 0.0), pool(count_include_pad=True)]
    elif window.rank == 3 and count_pads and ceil_mode:
        # onnx's own tests and onnxruntime divide the last windows of this form by different counts.
        raise Unsupported("has ceil_mode, count_include_pad and dilations in three dimensions")
    return partial(_average, window, ceil_mode, count_pads)


def _average(window: Window, ceil_mode: bool, count_pads: bool, x: Tensor) -> Tensor:
    """Compute any average pool: pool over zero padding, and then correct each window's divisor.

    Each window is summed in one call, so that `verify` allows for any order of its terms.
    """
    sizes = x.shape[2:]
    padded = nn.functional.pad(x, torch_pads(_pads_with_overhang(window, ceil_mode, sizes)))
    is_dilated = set(window.dilations) != {1}
    if is_dilated:  # torch's average pools have no dilation.
        convolve = getattr(nn.functional, f"conv{window.rank}d")
        ones = x.new_ones((x.shape[1], 1, *window.kernel))
        pooled = convolve(padded, ones, None, window.strides, 0, window.dilations, x.shape[1])
    else:
        pool = getattr(nn.functional, f"avg_pool{window.rank}d")
        pooled = pool(padded, window.kernel, window.strides)
    unit = 1 if is_dilated else math.prod(window.kernel)
    divisors = _divisors(window, count_pads, sizes, pooled.shape[2:], unit, x.dtype, x.device)
    return torch.div(pooled, divisors)


@cached_table
def _divisors(
    window: Window,
    count_pads: bool,
    sizes: torch.Size,
    results: torch.Size,
    unit: int,
    dtype: torch.dtype,
    device: torch.device,
) -> Tensor:
    """Return how many values each window averages, divided by `unit`, in the shape `results`."""
    pads, counts = window.pads_for(sizes), torch.ones((), dtype=torch.int64, device=device)
    for axis, size in enumerate(sizes):
        before, after = pads[axis], pads[window.rank + axis]
        low, high = (0, before + size + after) if count_pads else (before, before + size)
        starts = torch.arange(results[axis], device=device) * window.strides[axis]
        taps = torch.arange(window.kernel[axis], device=device) * window.dilations[axis]
        places = starts[:, None] + taps
        counts = counts[..., None] * ((low <= places) & (places < high)).sum(1)
    # A window that holds only padding has a sum of 0, and onnxruntime gives 0 for it.
    return counts.clamp(min=1).to(dtype) / unit
