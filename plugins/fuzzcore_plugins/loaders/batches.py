"""Tools that let a network take batches of any size, though it was exported for one size."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn


class FreeReshape(nn.Module):
    """A reshape to a constant shape, in which the axis that holds the rows follows the batch size.

    `shape` is the result's shape for `batch` rows, and the first call must have that many rows. The
    axis is a guess, so check the whole network with `rows_are_independent`.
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
        """Guess which axis of the output holds the rows, given the input's axis that does."""
        shape, before = self._shape, math.prod(self._example[:source])
        if self._example[source] != self._batch and self._batch in shape:
            # The rows were merged with heads or tokens, and this reshape separates them again.
            return shape.index(self._batch)
        # Otherwise the axes before the rows have the same product as in the input. The last axis
        # holds features, and never the rows.
        axes = [axis for axis in range(max(1, len(shape) - 1)) if math.prod(shape[:axis]) <= before]
        return next((axis for axis in axes if math.prod(shape[:axis]) == before), axes[-1])


def cat_with_constants(parts: Sequence[Tensor], axis: int = 0) -> Tensor:
    """Concatenate, and repeat a constant such as a class token to fit the batch's rows."""
    if len({len(part) for part in parts}) > 1 and axis % parts[0].ndim != 0:
        # The part with the most values in a row is taken to be the data, and gives the row count.
        rows = len(max(parts, key=lambda part: part[:1].numel()))
        parts = [p if len(p) == rows else p[:1].expand(rows, *p.shape[1:]) for p in parts]
    return torch.cat(list(parts), axis)


def tensors_in(output: object) -> list[Tensor]:
    """Return the tensors in a model's output, which may nest tuples, lists and mappings."""
    values = list(output.values()) if isinstance(output, Mapping) else output
    if isinstance(values, list | tuple):
        return [tensor for value in values for tensor in tensors_in(value)]
    return [output] if isinstance(output, Tensor) else []


def are_close(actual: Tensor, expected: Tensor) -> bool:
    """Return whether two outputs have the same shape, and differ by no more than rounding."""
    if actual.shape != expected.shape:
        return False
    atol = 1e-4 * max(1, expected.float().nan_to_num(0, 0, 0).abs().max().item())
    return torch.allclose(actual.float(), expected.float(), rtol=1e-3, atol=atol, equal_nan=True)


def random_inputs(rows: int, shape: Sequence[Any]) -> Tensor:
    """Return the same random batch on every call, without using torch's global generator."""
    return torch.rand((rows, *shape), generator=torch.Generator(), device="cpu")


@torch.no_grad()
def rows_are_independent(
    module: Callable[[Tensor], Any], batch: int, shape: Sequence[int | None]
) -> bool:
    """Return whether random rows get the same outputs in batches of `batch`, `2 * batch` and 1.

    `shape` is that of one input. The answer is False if a size in `shape` is unknown, or if the
    module cannot run the other two batch sizes.
    """
    if not all(shape):
        return False

    def flat_outputs(inputs: Tensor) -> Tensor:
        outputs = tensors_in(module(inputs.clone()))
        return torch.cat([output.reshape(len(inputs), -1).float() for output in outputs], 1)

    inputs = random_inputs(2 * batch, shape)
    separate = torch.cat([flat_outputs(part) for part in inputs.split(batch)])
    try:
        return all(are_close(flat_outputs(inputs[:n]), separate[:n]) for n in (2 * batch, 1))
    except (RuntimeError, IndexError):
        return False
