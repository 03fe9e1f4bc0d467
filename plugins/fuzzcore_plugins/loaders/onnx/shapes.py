"""Converters for the operators that rearrange values.

Their sizes and indices may be constants, or may be computed while the model runs.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn

from fuzzcore_plugins.loaders.batches import FreeReshape, cat_with_constants
from fuzzcore_plugins.loaders.onnx.node import Function, Node, Unsupported, cached_table
from fuzzcore_plugins.loaders.onnx.windows import torch_pads

_TORCH_PAD_MODES = {"reflect": "reflect", "edge": "replicate"}


def concat(node: Node) -> Function:
    axis = node.attribute("axis")
    join = cat_with_constants if node.fixed_batch else torch.cat
    return lambda *parts: join(parts, axis)


def expand(node: Node) -> Function:
    return node.with_settings(
        lambda x, shape: x.expand(torch.broadcast_shapes(x.shape, shape)), "shape"
    )


def tile(node: Node) -> Function:
    return node.with_settings(Tensor.repeat, "repeats")


def pad(node: Node) -> Function:
    mode = node.choice("mode", "constant", "reflect", "edge", "wrap")

    def fill(x: Tensor, pads: list[int], value: Any, axes: list[int] | None) -> Tensor:
        if axes is not None:
            named, pads = pads, [0] * 2 * x.ndim
            for place, axis in enumerate(axes):
                pads[axis % x.ndim :: x.ndim] = named[place :: len(axes)]
        if mode != "constant":
            return _pad_with_copies(x, pads, mode)
        if isinstance(value, list):
            value = value[0] if value else None
        if min(pads, default=0) < 0 < max(pads):  # A crop may reach into the other side's padding.
            x = nn.functional.pad(x, torch_pads([max(0, pad) for pad in pads]), value=value)
            pads = [min(0, pad) for pad in pads]
        return nn.functional.pad(x, torch_pads(pads), value=value)

    if mode == "constant" and 2 in node.inputs and not node.is_constant(2):
        return _with_computed_value(node, fill)
    return node.with_settings(fill, "pads", "value", "axes")


def _with_computed_value(node: Node, fill: Function) -> Function:
    """Convert a Pad whose value is computed. The value stays a tensor, to keep its gradient."""
    fixed_pads, fixed_axes = (
        node.constant(index).tolist() if node.is_constant(index) else None for index in (1, 3)
    )

    def fill_with(x: Tensor, pads: Tensor | None, value: Tensor, axes: Tensor | None) -> Any:
        sides = fixed_pads if pads is None else pads.tolist()
        named = fixed_axes if axes is None else axes.tolist()
        is_inside = fill(torch.ones_like(x, dtype=torch.bool), sides, None, named)
        return fill(x, sides, None, named).where(is_inside, value.reshape(()))

    return node.with_gaps(fill_with, 4)


def _pad_with_copies(x: Tensor, pads: list[int], mode: str) -> Tensor:
    """Pad a tensor with copies of its own values. A negative pad crops it first."""
    sides = list(zip(x.shape, pads[: x.ndim], pads[x.ndim :], strict=True))
    # torch's faster kernels pad up to three axes after the channels, by less than their size.
    is_small = all(0 <= pad < size for size, *both in sides for pad in both)
    is_spatial = 3 <= x.ndim <= 5 and not any(torch_pads(pads)[-4:])
    if mode in _TORCH_PAD_MODES and is_small and is_spatial and x.is_floating_point():
        return nn.functional.pad(x, torch_pads(pads)[:-4], _TORCH_PAD_MODES[mode])
    for axis, (size, before, after) in enumerate(sides):
        if before or after:
            x = x.index_select(axis, _padded_indices(size, before, after, mode, x.device))
    return x


@cached_table
def _padded_indices(size: int, before: int, after: int, mode: str, device: torch.device) -> Tensor:
    """Return the index of the value that each place of a padded axis copies."""
    first = max(0, -before)
    kept = size - first - max(0, -after)
    if kept < 1:
        raise Unsupported("pads an empty axis with copies")
    places = torch.arange(-max(0, before), kept + max(0, after), device=device)
    if mode == "wrap":
        return first + places % kept
    if mode == "edge" or kept == 1:
        return first + places.clamp(0, kept - 1)
    return first + kept - 1 - (places % (2 * kept - 2) - (kept - 1)).abs()


def reshape(node: Node) -> Function:
    allows_zero = node.attribute("allowzero", 0)  # Without it, a 0 copies the input's size.
    if node.fixed_batch and node.is_constant(1) and not node.is_constant(0) and node.peek(1).all():
        return FreeReshape(node.constant(1).tolist(), node.fixed_batch)

    def arrange(x: Tensor, shape: list[int]) -> Tensor:
        if allows_zero:
            return x.reshape(shape)
        return x.reshape([size or x.shape[axis] for axis, size in enumerate(shape)])

    return node.with_settings(arrange, "shape")


def split(node: Node) -> Function:
    axis, count = node.attribute("axis", 0), node.attribute("num_outputs", node.outputs)
    node.returns_tuple = count > 1

    def parts(x: Tensor, sizes: list[int] | None) -> Any:
        if not sizes:
            # The last parts are smaller, and may be empty.
            size, step = x.shape[axis], math.ceil(x.shape[axis] / count)
            sizes = [min(step, max(0, size - part * step)) for part in range(count)]
        pieces = x.split(sizes, axis)
        return pieces if count > 1 else pieces[0]

    return node.with_settings(parts, "split")


def flatten(node: Node) -> Function:
    axis = node.attribute("axis", 1)

    def to_matrix(x: Tensor) -> Tensor:
        # `flatten` serves the usual case, since it keeps the batch size free in a traced export.
        if axis == 1 < x.ndim:
            return x.flatten(1)
        return x.reshape(x.shape[:axis].numel(), x.shape[axis:].numel())

    return to_matrix


def squeeze(node: Node) -> Function:
    return node.with_settings(lambda x, axes: x.squeeze(axes) if axes else x.squeeze(), "axes")


def transpose(node: Node) -> Function:
    order = node.attribute("perm")
    return lambda x: x.permute(order or list(reversed(range(x.ndim))))


def unsqueeze(node: Node) -> Function:
    def add_axes(x: Tensor, axes: list[int] | int) -> Tensor:
        axes = [axes] if isinstance(axes, int) else axes
        for axis in sorted(axis % (x.ndim + len(axes)) for axis in axes):
            x = x.unsqueeze(axis)
        return x

    return node.with_settings(add_axes, "axes")


def depth_to_space(node: Node) -> Function:
    block = node.attribute("blocksize")
    if node.choice("mode", "DCR", "CRD") == "CRD":
        return nn.PixelShuffle(block)

    def spread(x: Tensor) -> Tensor:
        blocks: Tensor = x.unflatten(1, (block, block, -1)).permute(0, 3, 4, 1, 5, 2)
        return blocks.flatten(4).flatten(2, 3)

    return spread


def space_to_depth(node: Node) -> Function:
    block = node.attribute("blocksize")
    if node.choice("mode", "DCR", "CRD") == "CRD":
        return nn.PixelUnshuffle(block)

    def stack(x: Tensor) -> Tensor:
        blocks: Tensor = x.unflatten(3, (-1, block)).unflatten(2, (-1, block))
        return blocks.permute(0, 3, 5, 1, 2, 4).flatten(1, 3)

    return stack


def shape(node: Node) -> Function:
    part = slice(node.attribute("start"), node.attribute("end"))
    return lambda x: torch.tensor(x.shape[part], dtype=torch.int64, device=x.device)


def count_values(x: Tensor) -> Tensor:
    return torch.tensor(x.numel(), dtype=torch.int64, device=x.device)
