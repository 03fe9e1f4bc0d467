"""Converters for the operators that reduce, accumulate or sort along axes."""

import math
from typing import Any

import torch
from torch import Tensor

from fuzzcore_plugins.loaders.onnx.node import Function, Node


def reduction(function: Function, node: Node) -> Function:
    """Convert a Reduce operator that computes `function(x, axes, keep)`."""
    is_noop_without_axes = node.attribute("noop_with_empty_axes", 0)
    keep = bool(node.attribute("keepdims", 1))

    def reduce(x: Tensor, axes: list[int] | int | None) -> Any:
        axes = [axes] if isinstance(axes, int) else axes
        if not axes and (is_noop_without_axes or not x.ndim):
            # The rest of the operator, such as a square or a logarithm, still applies.
            result = function(x.unsqueeze(-1), [-1], False)
        else:
            result = function(x, axes or list(range(x.ndim)), keep)
        # torch sums whole numbers in int64.
        return result if result.dtype == x.dtype else result.to(x.dtype)

    return node.with_settings(reduce, "axes")


def _as_floats(x: Tensor) -> Tensor:
    """Return `x` in a floating-point type that can hold its sums."""
    return x if x.dtype in (torch.float32, torch.float64) else x.double()


def total(x: Tensor, axes: list[int], keep: bool) -> Tensor:
    return x.sum(axes, keep)


def mean(x: Tensor, axes: list[int], keep: bool) -> Tensor:
    return _as_floats(x).mean(axes, keep)


def sum_of_magnitudes(x: Tensor, axes: list[int], keep: bool) -> Tensor:
    return x.abs().sum(axes, keep)


def sum_of_squares(x: Tensor, axes: list[int], keep: bool) -> Tensor:
    return x.square().sum(axes, keep)


def length(x: Tensor, axes: list[int], keep: bool) -> Tensor:
    lengths: Tensor = torch.linalg.vector_norm(_as_floats(x), dim=axes, keepdim=keep)
    return lengths


def log_sum(x: Tensor, axes: list[int], keep: bool) -> Tensor:
    return _as_floats(x).sum(axes, keep).log()


def log_sum_exp(x: Tensor, axes: list[int], keep: bool) -> Tensor:
    return _as_floats(x).logsumexp(axes, keep)


def product(x: Tensor, axes: list[int], keep: bool) -> Tensor:
    for axis in sorted((axis % x.ndim for axis in axes), reverse=True):
        x = x.prod(axis, keepdim=keep)
    return x


def _limits(x: Tensor) -> tuple[float, float]:
    """Return the least and the greatest value of a tensor's type."""
    if x.is_floating_point():
        return -math.inf, math.inf
    if x.dtype == torch.bool:
        return False, True
    return torch.iinfo(x.dtype).min, torch.iinfo(x.dtype).max


def largest(x: Tensor, axes: list[int], keep: bool) -> Tensor:
    # torch refuses the maximum of no values. In ONNX, it is the type's least value.
    return x.amax(axes, keep) if x.numel() else x.new_full(x.sum(axes, keep).shape, _limits(x)[0])


def smallest(x: Tensor, axes: list[int], keep: bool) -> Tensor:
    return x.amin(axes, keep) if x.numel() else x.new_full(x.sum(axes, keep).shape, _limits(x)[1])


def arg_extreme(function: Function, node: Node) -> Function:
    """Convert an ArgMax or an ArgMin. torch's `function` gives the first index of a tie."""
    axis, keep = node.attribute("axis", 0), bool(node.attribute("keepdims", 1))
    if node.attribute("select_last_index", 0):
        return lambda x: x.shape[axis] - 1 - function(x.flip(axis), axis, keepdim=keep)
    return lambda x: function(x, axis, keepdim=keep)


def cumulative_sum(node: Node) -> Function:
    is_exclusive, is_reversed = node.attribute("exclusive", 0), node.attribute("reverse", 0)

    def accumulate(x: Tensor, axis: int | list[int]) -> Tensor:
        axis = axis[0] if isinstance(axis, list) else axis
        sums = (x.flip(axis) if is_reversed else x).cumsum(axis).to(x.dtype)
        if is_exclusive and x.numel():
            # The sums are shifted, because subtracting `x` from them would lose small ones.
            zeros = torch.zeros_like(sums.narrow(axis, 0, 1))
            sums = torch.cat([zeros, sums.narrow(axis, 0, x.shape[axis] - 1)], axis)
        return sums.flip(axis) if is_reversed else sums

    return node.with_settings(accumulate, "axis")


def top_k(node: Node) -> Function:
    axis, descending = node.attribute("axis", -1), bool(node.attribute("largest", 1))
    node.attribute("sorted")  # Without it, any order will do.
    node.returns_tuple = True

    def take(x: Tensor, count: int | list[int]) -> tuple[Tensor, Tensor]:
        count = count[0] if isinstance(count, list) else count
        # ONNX gives a tie to the lower index, which `torch.topk` does not promise.
        values, indices = x.sort(dim=axis, descending=descending, stable=True)
        return values.narrow(axis, 0, count), indices.narrow(axis, 0, count)

    return node.with_settings(take, "k")
