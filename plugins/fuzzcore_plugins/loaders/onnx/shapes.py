"""Converters for the operators that rearrange values.

Their sizes and indices may be constants, or may be computed while the model runs.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fuzzcore_plugins.loaders.batches import FreeReshape, cat_with_constants
from fuzzcore_plugins.loaders.onnx.layers import torch_pads
from fuzzcore_plugins.loaders.onnx.node import Function, Node, Unsupported

_PAD_MODES = {"constant": "constant", "reflect": "reflect", "edge": "replicate"}


def _with_settings(node: Node, function: Function, *names: str) -> Function:
    """Return a function that calls `function(x, *settings)`, with one setting for each name.

    The nth setting comes from the node's nth input after `x`, which may be a constant or be
    computed while the model runs, or else from the attribute of that name. Without either, it is
    None.
    """
    computed = [index for index in node.inputs if index and not node.is_constant(index)]
    fixed = {
        index: node.setting(name, index)
        for index, name in enumerate(names, 1)
        if index not in computed
    }

    def call(x: Tensor, *values: Tensor) -> Any:
        settings = fixed | {index: v.tolist() for index, v in zip(computed, values, strict=True)}
        return function(x, *(settings[index] for index in sorted(settings)))

    return call


def _index_axis(x: Tensor, axis: int, index: Tensor | slice) -> Tensor:
    """Return `x[:, ..., :, index]`, with the index at this axis."""
    return x[(slice(None),) * (axis % x.ndim) + (index,)]


def concat(node: Node) -> Function:
    axis = node.attribute("axis")
    join = cat_with_constants if node.fixed_batch else torch.cat
    return lambda *parts: join(parts, axis)


def expand(node: Node) -> Function:
    return _with_settings(
        node, lambda x, shape: x.expand(torch.broadcast_shapes(x.shape, shape)), "shape"
    )


def tile(node: Node) -> Function:
    return _with_settings(node, Tensor.repeat, "repeats")


def pad(node: Node) -> Function:
    if (mode := node.attribute("mode", "constant")) not in _PAD_MODES:
        raise Unsupported(f"has mode={mode}")
    if 3 in node.inputs:  # That input is `axes`.
        raise Unsupported("names its axes")

    def fill(x: Tensor, pads: list[int], value: Any) -> Tensor:
        sides = torch_pads(pads)
        if mode == "constant":
            return nn.functional.pad(x, sides, value=value[0] if isinstance(value, list) else value)
        if any(sides[-4:]):
            raise Unsupported(f"has mode={mode} on its rows or channels")
        return nn.functional.pad(x, sides[:-4], _PAD_MODES[mode])

    return _with_settings(node, fill, "pads", "value")


def reshape(node: Node) -> Function:
    # A 0 copies that dimension. With allowzero it would mean an empty tensor, which has no use.
    node.attribute("allowzero")
    if node.fixed_batch and node.is_constant(1) and not node.is_constant(0) and node.peek(1).all():
        return FreeReshape(node.constant(1).tolist(), node.fixed_batch)

    def arrange(x: Tensor, shape: list[int]) -> Tensor:
        return x.reshape([size or x.shape[axis] for axis, size in enumerate(shape)])

    return _with_settings(node, arrange, "shape")


def resize(node: Node) -> Function:
    mode = node.attribute("mode", "nearest")
    grid = node.attribute("coordinate_transformation_mode", "half_pixel")
    rounding = node.attribute("nearest_mode", "round_prefer_floor")
    for name in ("cubic_coeff_a", "extrapolation_value"):  # Only unsupported modes use them.
        node.attribute(name)
    node.require("antialias", 0)
    node.require("exclude_outside", 0)
    node.require("keep_aspect_ratio_policy", "stretch")
    is_nearest = (mode, grid, rounding) == ("nearest", "asymmetric", "floor")
    is_linear = mode == "linear" and grid in ("half_pixel", "pytorch_half_pixel", "align_corners")
    if node.opset < 11 or not (is_nearest or is_linear):
        raise Unsupported(f"has mode={mode} on the grid {grid}")
    options: dict[str, Any] = {"mode": "nearest"}
    if is_linear:
        options = {"mode": "bilinear", "align_corners": grid == "align_corners"}

    def scale(x: Tensor, _: object, scales: Sequence[float], sizes: Sequence[int]) -> Any:
        if x.ndim != 4 or (sizes[1] != x.shape[1] if sizes else list(scales[:2]) != [1, 1]):
            raise Unsupported("resizes more than an image's height and width")
        if sizes:
            return nn.functional.interpolate(x, sizes[2:], **options)
        return nn.functional.interpolate(x, scale_factor=scales[2:], **options)

    return _with_settings(node, scale, "roi", "scales", "sizes")


def slice_axes(node: Node) -> Function:
    def take(x: Tensor, starts: Any, ends: Any, axes: Any, steps: Any) -> Tensor:
        axes, steps = axes or range(len(starts)), steps or [1] * len(starts)
        for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
            indices = range(x.shape[axis])[start:end:step]
            if step < 0:  # torch cannot slice backwards.
                x = x.index_select(axis, torch.tensor(indices, dtype=torch.int64, device=x.device))
            else:
                x = _index_axis(x, axis, slice(indices.start, indices.stop, step))
        return x

    return _with_settings(node, take, "starts", "ends", "axes", "steps")


def scatter(node: Node) -> Function:
    node.require("reduction", "none")
    return lambda x, indices, values: x.index_put(tuple(indices.unbind(-1)), values)


def split(node: Node) -> Function:
    axis, count = node.attribute("axis", 0), node.attribute("num_outputs", node.outputs)
    node.returns_tuple = count > 1

    def parts(x: Tensor, sizes: list[int] | None) -> Any:
        pieces = x.split(sizes or math.ceil(x.shape[axis] / count), axis)
        return pieces if count > 1 else pieces[0]

    return _with_settings(node, parts, "split")


def flatten(node: Node) -> Function:
    axis = node.attribute("axis", 1)
    # `flatten` serves the usual case, since it keeps the batch size free in a traced export.
    return lambda x: x.flatten(1) if axis == 1 < x.ndim else x.reshape(x.shape[:axis].numel(), -1)


def gather(node: Node) -> Function:
    axis = node.attribute("axis", 0)
    return lambda x, indices: _index_axis(x, axis, indices)


def squeeze(node: Node) -> Function:
    axes = node.setting("axes", 1)
    return lambda x: x.squeeze(axes) if axes else x.squeeze()


def transpose(node: Node) -> Function:
    order = node.attribute("perm")
    return lambda x: x.permute(order or list(reversed(range(x.ndim))))


def unsqueeze(node: Node) -> Function:
    axes = node.setting("axes", 1)

    def add_axes(x: Tensor) -> Tensor:
        for axis in sorted(axis % (x.ndim + len(axes)) for axis in axes):
            x = x.unsqueeze(axis)
        return x

    return add_axes


def shape(node: Node) -> Function:
    part = slice(node.attribute("start"), node.attribute("end"))
    return lambda x: torch.tensor(x.shape[part], dtype=torch.int64, device=x.device)
