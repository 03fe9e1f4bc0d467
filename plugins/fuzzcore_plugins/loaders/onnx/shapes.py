"""Operators that move values without changing them. Sizes may be known only while it runs."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fuzzcore_plugins.loaders.batches import FreeReshape, joined
from fuzzcore_plugins.loaders.onnx.layers import torch_pads
from fuzzcore_plugins.loaders.onnx.node import Node, Unsupported

Function = Callable[..., Any]

_PAD_MODES = {"constant": "constant", "reflect": "reflect", "edge": "replicate"}


def _with_settings(node: Node, function: Function, *names: str) -> Function:
    """Calls `function(x, *settings)`. Each is an attribute, a constant, computed, or None."""
    computed = [place for place in node.inputs if place and not node.is_constant(place)]
    fixed = {
        place: node.setting(name, place)
        for place, name in enumerate(names, 1)
        if place not in computed
    }

    def call(x: Tensor, *values: Tensor) -> Any:
        settings = fixed | {place: v.tolist() for place, v in zip(computed, values, strict=True)}
        return function(x, *(settings[place] for place in sorted(settings)))

    return call


def concat(node: Node) -> Function:
    axis, join = node.attribute("axis"), joined if node.fixed_batch else torch.cat
    return lambda *parts: join(parts, axis)


def expand(node: Node) -> Function:
    def grow(x: Tensor, shape: list[int]) -> Tensor:
        return x.expand(torch.broadcast_shapes(x.shape, shape))

    return _with_settings(node, grow, "shape")


def tile(node: Node) -> Function:
    return _with_settings(node, Tensor.repeat, "repeats")


def pad(node: Node) -> Function:
    if (mode := node.attribute("mode", "constant")) not in _PAD_MODES:
        raise Unsupported(f"has mode={mode}")
    if 3 in node.inputs:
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
    node.attribute("cubic_coeff_a"), node.attribute("extrapolation_value")  # for other modes
    node.only("antialias", 0)
    node.only("exclude_outside", 0)
    node.only("keep_aspect_ratio_policy", "stretch")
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


def cut(node: Node) -> Function:
    def take(x: Tensor, starts: Any, ends: Any, axes: Any, steps: Any) -> Tensor:
        axes, steps = axes or range(len(starts)), steps or [1] * len(starts)
        for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
            places = range(x.shape[axis])[start:end:step]
            if step < 0:
                x = x.index_select(axis, torch.tensor(places, dtype=torch.int64, device=x.device))
            else:
                x = x[(slice(None),) * (axis % x.ndim) + (slice(places.start, places.stop, step),)]
        return x

    return _with_settings(node, take, "starts", "ends", "axes", "steps")


def scatter(node: Node) -> Function:
    node.only("reduction", "none")
    return lambda x, places, values: x.index_put(tuple(places.unbind(-1)), values)


def split(node: Node) -> Function:
    axis, count = node.attribute("axis", 0), node.attribute("num_outputs", node.outputs)

    def parts(x: Tensor, sizes: list[int] | None) -> Any:
        pieces = x.split(sizes or -(x.shape[axis] // -count), axis)
        return pieces if count > 1 else pieces[0]

    return _with_settings(node, parts, "split")


def flatten(node: Node) -> Function:
    axis = node.attribute("axis", 1)
    # The usual case keeps its batch free when it is traced for an export.
    return lambda x: x.flatten(1) if axis == 1 < x.ndim else x.reshape(x.shape[:axis].numel(), -1)


def gather(node: Node) -> Function:
    axis = node.attribute("axis", 0)
    return lambda x, indices: x[(slice(None),) * (axis % x.ndim) + (indices,)]


def squeeze(node: Node) -> Function:
    if axes := node.setting("axes", 1):
        return lambda x: x.squeeze(axes)
    return lambda x: x.squeeze()


def transpose(node: Node) -> Function:
    order = node.attribute("perm")
    return lambda x: x.permute(order or list(reversed(range(x.ndim))))


def unsqueeze(node: Node) -> Function:
    axes = node.setting("axes", 1)

    def unsqueeze(x: Tensor) -> Tensor:
        for axis in sorted(axis % (x.ndim + len(axes)) for axis in axes):
            x = x.unsqueeze(axis)
        return x

    return unsqueeze


def shape(node: Node) -> Function:
    part = slice(node.attribute("start"), node.attribute("end"))
    return lambda x: torch.tensor(x.shape[part], dtype=torch.int64, device=x.device)
