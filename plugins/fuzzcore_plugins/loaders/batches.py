"""Freeing a network from the batch size of the example that it was exported with."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn


class FreeReshape(nn.Module):
    """A reshape to fixed sizes, of which the one that holds the rows follows the batch.

    Its first call must have the example's batch size. It guesses, so check the whole network.
    """

    def __init__(self, shape: Sequence[int], batch: int) -> None:
        super().__init__()
        self._shape, self._batch, self._example = list(shape), batch, torch.Size()

    def forward(self, x: Tensor) -> Tensor:
        if not self._example:
            self._example, self._shape = x.shape, list(x.reshape(self._shape).shape)
        grown = [axis for axis, size in enumerate(x.shape) if size != self._example[axis]]
        if not grown:
            return x.reshape(self._shape)
        shape, axis = self._shape, self._axis_of_rows(grown[0])
        return x.reshape([*shape[:axis], -1, *shape[axis + 1 :]])

    def _axis_of_rows(self, source: int) -> int:
        shape, before = self._shape, math.prod(self._example[:source])
        if self._example[source] != self._batch and self._batch in shape:
            return shape.index(self._batch)  # they were merged with heads or tokens
        # Otherwise they lie where as many values precede them as did before. The last axis is
        # for features.
        axes = [axis for axis in range(max(1, len(shape) - 1)) if math.prod(shape[:axis]) <= before]
        return next((axis for axis in axes if math.prod(shape[:axis]) == before), axes[-1])


def joined(parts: Sequence[Tensor], axis: int = 0) -> Tensor:
    """`cat`, where a constant, such as a class token, was made for another number of rows."""
    rows = {len(part) for part in parts}
    if len(rows) > 1 and axis % parts[0].ndim:
        most = len(max(parts, key=lambda part: part[:1].numel()))
        parts = [p if len(p) == most else p[:1].expand(most, *p.shape[1:]) for p in parts]
    return torch.cat(list(parts), axis)


def tensors_in(output: object) -> list[Tensor]:
    values = list(output.values()) if isinstance(output, Mapping) else output
    if isinstance(values, list | tuple):
        return [tensor for value in values for tensor in tensors_in(value)]
    return [output] if isinstance(output, Tensor) else []


def agree(one: Tensor, other: Tensor) -> bool:
    if one.shape != other.shape:
        return False
    queries_left = 1e-4 * max(1, other.float().nan_to_num(0, 0, 0).abs().max().item())
    return torch.allclose(one.float(), other.float(), rtol=1e-3, atol=queries_left, equal_nan=True)


def examples(rows: int, shape: Sequence[int]) -> Tensor:
    return torch.rand((rows, *shape), generator=torch.Generator(), device="cpu")


@torch.no_grad()
def keeps_rows_apart(module: Callable[[Tensor], Any], batch: int, shape: Sequence[int]) -> bool:
    """Whether two batches give the same outputs together as they do one after the other."""

    def table(inputs: Tensor) -> Tensor:
        outputs = tensors_in(module(inputs.clone()))
        return torch.cat([output.reshape(len(inputs), -1).float() for output in outputs], 1)

    inputs = examples(2 * batch, shape)
    apart = torch.cat([table(part) for part in inputs.split(batch)])
    try:
        return agree(table(inputs), apart) and agree(table(inputs[:1]), apart[:1])
    except (RuntimeError, IndexError):
        return False
