"""Converters for the operators that resample an image: Resize, Upsample and GridSample."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fuzzcore_plugins.loaders.onnx.node import Function, Node, Unsupported, cached_table

#: The values of `coordinate_transformation_mode`. The first three are also torch's.
_GRIDS = (
    *("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"),
    *("half_pixel_symmetric", "tf_half_pixel_for_nn", "tf_crop_and_resize"),
)
_ROUNDINGS = ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")


@dataclass(frozen=True)
class _Sampling:
    """How a Resize finds each new value. The defaults are what opsets before 11 do."""

    mode: str
    grid: str = "asymmetric"
    #: How the mode "nearest" rounds. None means down when enlarging, and up when shrinking.
    rounding: str | None = None
    cubic_coefficient: float = -0.75
    antialias: bool = False
    exclude_outside: bool = False
    #: The value of the places that the grid "tf_crop_and_resize" puts outside the input.
    outside_value: float = 0.0


class _Axis(NamedTuple):
    """How one axis is resized."""

    before: int
    after: int
    scale: float
    #: The part of the axis that the grid "tf_crop_and_resize" reads, from 0 to 1.
    start: float = 0.0
    end: float = 1.0

    @property
    def is_unchanged(self) -> bool:
        return self == (self.before, self.before, 1, 0, 1)


def resize(node: Node) -> Function:
    if node.opset < 11:
        old = _Sampling(node.choice("mode", "nearest", "linear"))
        return node.with_settings(
            lambda x, scales: _resample(x, old, list(map(_by_scale, x.shape, scales))), "scales"
        )
    sampling = _Sampling(
        node.choice("mode", "nearest", "linear", "cubic"),
        node.choice("coordinate_transformation_mode", *_GRIDS),
        node.choice("nearest_mode", *_ROUNDINGS),
        node.attribute("cubic_coeff_a", -0.75),
        bool(node.attribute("antialias", 0)),
        bool(node.attribute("exclude_outside", 0)),
        node.attribute("extrapolation_value", 0.0),
    )
    policy = node.choice("keep_aspect_ratio_policy", "stretch", "not_larger", "not_smaller")
    named_axes = node.attribute("axes")
    has_fixed_rows = node.fixed_batch and not node.is_constant(0)

    def run(x: Tensor, region: Any, scales: Any, sizes: Any) -> Tensor:
        named = [axis % x.ndim for axis in named_axes or range(x.ndim)]
        before = [x.shape[axis] for axis in named]
        if sizes and named[0] == 0 and has_fixed_rows and x.ndim > 2:
            sizes = [len(x), *sizes[1:]]  # The file's number of images stands for any number.
        resized = _by_sizes(before, sizes, policy) if sizes else map(_by_scale, before, scales)
        axes = [_Axis(size, size, 1) for size in x.shape]
        for place, (number, axis) in enumerate(zip(named, resized, strict=True)):
            if region and sampling.grid == "tf_crop_and_resize":
                axis = axis._replace(start=region[place], end=region[len(named) + place])
            axes[number] = axis
        return _resample(x, sampling, axes)

    return node.with_settings(run, "roi", "scales", "sizes")


def _by_scale(size: int, scale: float) -> _Axis:
    # onnxruntime multiplies in float32, where 10 times 0.7 is 7 and not just below it.
    return _Axis(size, int(np.float32(size) * np.float32(scale)), scale)


def _by_sizes(before: Sequence[int], after: Sequence[int], policy: str) -> list[_Axis]:
    axes = [_Axis(old, new, new / old) for old, new in zip(before, after, strict=True)]
    if policy == "stretch":
        return axes
    scale = (min if policy == "not_larger" else max)(axis.scale for axis in axes)
    return [_Axis(size, int(size * scale + 0.5), scale) for size in before]


def _resample(x: Tensor, sampling: _Sampling, axes: list[_Axis]) -> Tensor:
    """Resize a tensor, with torch's own kernel where that agrees, and else one axis at a time."""
    if sampling.mode != "nearest" and not x.is_floating_point():
        raise Unsupported("interpolates between whole numbers")
    # onnxruntime ignores the scales if no size changes. With antialiasing, it does so axis by axis.
    ignores_scales = sampling.antialias or all(axis.before == axis.after for axis in axes)
    if ignores_scales and sampling.grid != "tf_crop_and_resize":
        axes = [axis._replace(scale=1) if axis.before == axis.after else axis for axis in axes]
    is_image = x.ndim == 4 and axes[0].is_unchanged and axes[1].is_unchanged
    if is_image and x.is_floating_point() and (options := _torch_options(sampling, axes[2:])):
        result: Tensor = nn.functional.interpolate(x, **options)
        return result
    outside = []
    for number, axis in enumerate(axes):
        if axis.is_unchanged:
            continue
        indices, weights, is_outside = _taps(sampling, axis, x.dtype, x.device)
        x = x.index_select(number, indices.flatten())
        if weights is not None:
            # `verify` refuses `einsum`, and must: it has no bound on the error of these weights.
            # torch's exporter, which `harden` uses, writes negative axes that onnxruntime refuses.
            last = x.ndim - 1
            taps = x.unflatten(number, indices.shape).movedim(
                (number, number + 1), (last, last + 1)
            )
            x = torch.einsum("...nt,nt->...n", taps, weights).movedim(last, number)
        if is_outside is not None:
            outside.append(is_outside.view(-1, *[1] * (x.ndim - number - 1)))
    for is_outside in outside:
        x = x.masked_fill(is_outside, sampling.outside_value)
    return x


def _torch_options(sampling: _Sampling, axes: list[_Axis]) -> dict[str, Any] | None:
    """Return the arguments with which `interpolate` resizes an image as ONNX does, if there are."""
    sizes = [axis.after for axis in axes]
    if sampling.mode == "nearest":
        # With other scales, a place that falls on a pixel's edge may round to either side.
        repeats = all(axis.scale in (1, 2, 4, 8) for axis in axes)
        rounds_down = sampling.grid == "asymmetric" and sampling.rounding in ("floor", None)
        return {"size": sizes, "mode": "nearest"} if repeats and rounds_down else None
    if sampling.mode != "linear" or sampling.antialias or sampling.grid not in _GRIDS[:3]:
        return None
    if sampling.grid == "pytorch_half_pixel" and 1 in sizes:
        return None
    options = {"mode": "bilinear", "align_corners": sampling.grid == "align_corners"}
    if options["align_corners"] or all(axis.scale == axis.after / axis.before for axis in axes):
        return options | {"size": sizes}
    # torch rounds the sizes down in float64, and copies an axis that keeps its size.
    for axis in axes:
        keeps_size = axis.before == axis.after and axis.scale != 1
        if keeps_size or int(axis.before * axis.scale) != axis.after:
            return None
    return options | {"scale_factor": [float(axis.scale) for axis in axes]}


@cached_table
def _taps(
    sampling: _Sampling, axis: _Axis, dtype: torch.dtype, device: torch.device
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Return the values that each place of a resized axis is made from.

    The results are their `[after, taps]` indices, their weights unless there is only one tap, and
    `[after]` flags for the places that lie outside the input, if the grid has such places.
    """
    # A place on a pixel's edge must round as in onnxruntime, which computes it in float32.
    is_precise = dtype == torch.float64 and sampling.mode != "nearest"
    new = torch.arange(axis.after, dtype=dtype if is_precise else torch.float32, device=device)
    places, last = _source_places(new, sampling.grid, axis), axis.before - 1
    is_outside = (places < 0) | (places > last) if sampling.grid == "tf_crop_and_resize" else None
    if sampling.mode == "nearest":
        rounding = sampling.rounding or ("ceil" if axis.scale < 1 else "floor")
        return _rounded(places, rounding).long().clamp(0, last)[:, None], None, is_outside
    # Antialiasing widens the kernel by as much as the axis shrinks.
    shrink = min(axis.scale, 1) if sampling.antialias and axis.after else 1
    reach = math.ceil((1 if sampling.mode == "linear" else 2) / shrink)
    indices = places.floor()[:, None] + torch.arange(1 - reach, reach + 1, device=device)
    weights = _kernel(sampling, (indices - places[:, None]).abs() * shrink)
    if sampling.exclude_outside:
        weights = weights.masked_fill((indices < 0) | (indices > last), 0)
    weights = (weights / weights.sum(1, keepdim=True)).nan_to_num(0)
    return indices.long().clamp(0, last), weights.to(dtype), is_outside


def _source_places(new: Tensor, grid: str, axis: _Axis) -> Tensor:
    """Return where in the input each of the `new` places of an axis lies."""
    # The divisors are tensors, because a GPU would multiply by a number's rounded reciprocal.
    scale, steps, last = new.new_tensor(axis.scale), new.new_tensor(axis.after - 1), axis.before - 1
    if grid == "asymmetric":
        return new / scale
    if grid == "tf_half_pixel_for_nn":
        return (new + 0.5) / scale
    if grid == "tf_crop_and_resize":
        start, end = new.new_tensor(axis.start), new.new_tensor(axis.end)
        if axis.after == 1:
            return new + (start + end) * last / 2
        return start * last + new * (end - start) * last / steps
    if axis.after == 1 and grid in ("align_corners", "pytorch_half_pixel"):
        return new
    if grid == "align_corners":
        return new * last / steps
    if grid == "half_pixel_symmetric":
        offset = axis.before / 2 * (1 - new.new_tensor(axis.after) / (scale * axis.before))
        return offset + (new + 0.5) / scale - 0.5
    return (new + 0.5) / scale - 0.5


def _rounded(places: Tensor, rounding: str) -> Tensor:
    if rounding in ("floor", "ceil"):
        return places.floor() if rounding == "floor" else places.ceil()
    # onnxruntime takes a place that is within 1e-6 of the middle as a tie.
    middle = 0.5 + 1e-6 if rounding == "round_prefer_floor" else 0.5 - 1e-6
    return places.floor() + (places - places.floor() > middle)


def _kernel(sampling: _Sampling, distances: Tensor) -> Tensor:
    """Return the weight of a value at each distance from a new place."""
    if sampling.mode == "linear":
        return (1 - distances).clamp(min=0)
    a = sampling.cubic_coefficient
    near = ((a + 2) * distances - (a + 3)) * distances**2 + 1
    far = a * (distances - 1) * (distances - 2) ** 2
    return near.where(distances <= 1, far).masked_fill(distances >= 2, 0)


def grid_sample(node: Node) -> Function:
    mode = node.choice("mode", "linear", "nearest", "cubic", "bilinear", "bicubic")
    mode = {"linear": "bilinear", "cubic": "bicubic"}.get(mode, mode)
    sample = partial(
        nn.functional.grid_sample,
        mode=mode,
        padding_mode=node.choice("padding_mode", "zeros", "border", "reflection"),
        align_corners=bool(node.attribute("align_corners", 0)),
    )

    def run(x: Tensor, grid: Tensor) -> Tensor:
        if x.ndim != 4 and (x.ndim != 5 or mode == "bicubic"):
            raise Unsupported(f"samples {x.ndim - 2} axes in the mode {mode}")
        if not x.is_floating_point():
            raise Unsupported("samples whole numbers")
        return sample(x, grid.to(x.dtype))

    return run
