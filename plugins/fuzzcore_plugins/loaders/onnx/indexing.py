"""Converters for the operators that read or write values by their indices."""

from typing import Any

import torch
from torch import Tensor

from fuzzcore_plugins.loaders.onnx.node import Function, Node

#: torch's name for each way in which a scatter combines an update with the value in its place.
_REDUCTIONS = {"add": "sum", "mul": "prod", "max": "amax", "min": "amin", "mean": "mean"}


def _index_axis(x: Tensor, axis: int, index: Tensor | slice) -> Tensor:
    """Return `x[:, ..., :, index]`, with the index at this axis."""
    return x[(slice(None),) * (axis % x.ndim) + (index,)]


def _from_start(indices: Tensor, size: int) -> Tensor:
    """Return int64 indices in which the negative ones are counted from the start instead."""
    return indices.long().where(indices >= 0, indices + size)


def slice_axes(node: Node) -> Function:
    def take(x: Tensor, starts: Any, ends: Any, axes: Any, steps: Any) -> Tensor:
        axes, steps = axes or range(len(starts)), steps or [1] * len(starts)
        for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
            size = x.shape[axis]
            # Unlike Python, ONNX moves a start that lies before the first value onto that value.
            indices = range(size)[max(start, -size) : end : step]
            if step < 0:  # torch cannot slice backwards.
                x = x.flip(axis)
                indices = range(size - 1 - indices.start, size - 1 - indices.stop, -step)
            x = _index_axis(x, axis, slice(indices.start, indices.stop, min(abs(step), size + 1)))
        return x

    return node.with_settings(take, "starts", "ends", "axes", "steps")


def gather(node: Node) -> Function:
    axis = node.attribute("axis", 0)
    return lambda x, indices: _index_axis(x, axis, indices)


def gather_elements(node: Node) -> Function:
    axis = node.attribute("axis", 0)
    return lambda x, indices: x.gather(axis, _from_start(indices, x.shape[axis]))


def gather_tuples(node: Node) -> Function:
    """Convert a GatherND, in which the last axis of the indices holds coordinates."""
    shared = node.attribute("batch_dims", 0)

    def take(x: Tensor, indices: Tensor) -> Tensor:
        leading = [
            torch.arange(size, device=x.device).view(-1, *[1] * (indices.ndim - 2 - axis))
            for axis, size in enumerate(x.shape[:shared])
        ]
        return x[(*leading, *indices.unbind(-1))]

    return take


def _scatter(x: Tensor, axis: int, indices: Tensor, updates: Tensor, reduction: str) -> Tensor:
    if reduction == "none":
        return x.scatter(axis, indices, updates)
    return x.scatter_reduce(axis, indices, updates, _REDUCTIONS[reduction])


def scatter_elements(node: Node) -> Function:
    axis, reduction = node.attribute("axis", 0), node.choice("reduction", "none", *_REDUCTIONS)
    return lambda x, indices, updates: _scatter(
        x, axis, _from_start(indices, x.shape[axis]), updates, reduction
    )


def scatter_tuples(node: Node) -> Function:
    """Convert a ScatterND, in which the last axis of the indices holds coordinates."""
    reduction = node.choice("reduction", "none", *_REDUCTIONS)

    def update(x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
        depth, count = indices.shape[-1], indices.shape[:-1].numel()
        if reduction == "none" and depth:
            return x.index_put(tuple(indices.unbind(-1)), updates)
        # With the indexed axes flattened into one, each tuple names a row.
        rows = indices.new_zeros(count, dtype=torch.int64)
        for size, column in zip(x.shape, indices.reshape(count, depth).T, strict=False):
            rows = rows * size + _from_start(column, size)
        table = x.reshape(x.shape[:depth].numel(), x.shape[depth:].numel())
        updates = updates.reshape(count, table.shape[1])
        return _scatter(table, 0, rows[:, None].expand_as(updates), updates, reduction).view_as(x)

    return update


def triangle(node: Node) -> Function:
    keep = torch.triu if node.attribute("upper", 1) else torch.tril
    return node.with_settings(lambda x, k: keep(x, k[0] if isinstance(k, list) else k or 0), "k")
