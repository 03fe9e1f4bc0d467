"""The model under test as a function from inputs to scores, with every query counted."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fuzzcore.errors import FOREIGN_FAULTS, InputError, RunError, describe
from fuzzcore.target.borrow import set_layout
from fuzzcore.target.model import Model
from fuzzcore.units import shape_text


def default_batch_size(input_size: int, device: torch.device) -> int:
    """By rule, not by a timer, so that runs repeat. On a CPU, activations should fit the cache."""
    values, most = (2**19, 512) if device.type == "cpu" else (2**24, 8192)
    return min(most, max(4, 2 ** int(math.log2(max(1, values / input_size)))))


def _step_rows(batch_size: int, model: Model, device: torch.device) -> int:
    """A few batches share a step's fixed costs. A heavy model gets fewer, so that it can stop."""
    weights = sum(parameter.numel() for parameter in model.module.parameters())
    affordable = (2**30 if device.type == "cpu" else 2**36) // max(1, weights)
    return max(16, min(4 * batch_size, affordable))


class Target:
    """Runs a module that is already in eval mode on `device`."""

    def __init__(
        self,
        model: Model,
        shape: tuple[int, ...],
        device: torch.device,
        *,
        mean: Sequence[float] | None = None,
        std: Sequence[float] | None = None,
        batch_size: int | None = None,
    ) -> None:
        self._queries = 0
        self.batch_size = min(default_batch_size(math.prod(shape), device), batch_size or 2**31)
        self.step_rows = _step_rows(self.batch_size, model, device)
        self.repeatable = model.repeatable
        self._module = model.module
        self._shape = _shape_for(model.input_shape, shape)
        self._mean = _per_channel("--mean", mean, shape, device)
        self._std = _per_channel("--std", std, shape, device)
        floats = (p.dtype for p in model.module.parameters() if p.is_floating_point())
        self._dtype = next(floats, torch.float32)
        self._layout = torch.contiguous_format

    @property
    def channels_last(self) -> bool:
        """Whether convolutions run in the layout that is faster, but that `view` may refuse."""
        return self._layout == torch.channels_last

    @channels_last.setter
    def channels_last(self, wanted: bool) -> None:
        possible = wanted and len(self._shape) == 3
        self._layout = torch.channels_last if possible else torch.contiguous_format
        set_layout(self._module, self._layout)

    def take_queries(self) -> int:
        """The rows that the model has run since this was last asked."""
        queries, self._queries = self._queries, 0
        return queries

    def __call__(self, inputs: Tensor) -> Tensor:
        """`[rows, *shape]` inputs to `[rows, classes]` float32 scores."""
        with torch.no_grad():
            return torch.cat([self._forward(part) for part in inputs.split(self.batch_size)])

    def _forward(self, inputs: Tensor) -> Tensor:
        if self._mean is not None:
            inputs = inputs - self._mean
        if self._std is not None:
            inputs = inputs / self._std
        # Always a copy: a model may work in place, and what we store must be what it was given.
        inputs = inputs.reshape(-1, *self._shape).to(
            self._dtype, memory_format=self._layout, copy=True
        )
        self._queries += len(inputs)
        try:
            scores = self._module(inputs)
        except FOREIGN_FAULTS as error:
            raise RunError(
                f"the model raised on a batch of {shape_text(tuple(inputs.shape))}. "
                + describe(error)
            ) from error
        if not (
            isinstance(scores, Tensor)
            and scores.is_floating_point()
            and scores.ndim == 2
            and scores.shape[0] == len(inputs)
            and scores.shape[1] > 1
        ):
            raise RunError(
                f"the model returned {_kind_of(scores)} for {len(inputs)} inputs.",
                "It must return one floating-point tensor, with a row for each input and a score "
                "for each of two or more classes. Wrap it in a module that does.",
            )
        return scores.to(torch.float32, copy=True)  # the model may reuse its output buffer


def _kind_of(value: object) -> str:
    if isinstance(value, Tensor):
        return f"{value.dtype} values of shape {shape_text(tuple(value.shape))}"
    return f"a {type(value).__name__}"


def _shape_for(declared: tuple[int | None, ...] | None, shape: tuple[int, ...]) -> tuple[int, ...]:
    """The seeds' shape as the model takes it. Only dimensions of size 1 may come or go."""
    if declared is None:
        return shape
    if len(declared) == len(shape) and all(
        d in (None, s) for d, s in zip(declared, shape, strict=True)
    ):
        return shape
    if [size for size in declared if size != 1] == [size for size in shape if size != 1]:
        return tuple(size or 1 for size in declared)
    cure = "Pass seeds of the model's shape, or the model that was made for these."
    if len(shape) == 3 and declared == (*shape[1:], shape[0]):
        cure = "Images reach the model channels first. Export it for channels-first input."
    raise InputError(
        f"the model takes inputs of shape {shape_text(declared)}, "
        f"but each seed has the shape {shape_text(shape)}.",
        cure,
    )


def _per_channel(
    flag: str, values: Sequence[float] | None, shape: tuple[int, ...], device: torch.device
) -> Tensor | None:
    if values is None:
        return None
    if len(values) not in (1, shape[0]):
        part = "channel" if len(shape) == 3 else "feature"
        raise InputError(
            f"{flag} has {len(values)} values, but the seeds have the shape {shape_text(shape)}.",
            f"Pass one value, or one per {part} ({shape[0]}).",
        )
    return torch.tensor(values, dtype=torch.float32, device=device).view(
        -1, *[1] * (len(shape) - 1)
    )
