"""Bounds on the rounding error of the model's floating-point arithmetic.

The solver's network has one affine map between two layers of ReLUs, where the model may run several
operations. A `Tape` lists those operations. For a box of inputs, it bounds how far each value that
enters a ReLU may lie from the affine map of the values that the earlier ReLUs really gave. The
solver treats that distance as an unknown bias, and carries it through the later layers.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fuzzcore.verification.network.affine import Affine, Circuit, Matrix

#: The relative error of one operation. The figure for float64 is 32 times too large, so that it
#: also covers the float64 arithmetic that joins the operations into one map.
UNIT = {torch.float32: 2.0**-24, torch.float64: 2.0**-48}
#: The error of an output that may be infinite or NaN. Infinity would turn other bounds into NaN.
UNBOUNDED = 1e100


class Enclosure(NamedTuple):
    """Each field is `[boxes, values]`."""

    #: The computed values lie between these.
    lows: Tensor
    highs: Tensor
    #: The distance of the computed values from their affine map. None if they are exact.
    errors: Tensor | None = None

    @property
    def sizes(self) -> Tensor:
        return self.highs.maximum(-self.lows)

    @property
    def errors_or_zeros(self) -> Tensor:
        return torch.zeros_like(self.lows) if self.errors is None else self.errors


#: One operation. It reads its operands from the meter.
Step = Callable[["Meter"], Enclosure]


@dataclass(frozen=True)
class Tape:
    steps: tuple[Step, ...]
    #: For each layer, the step that gives its values. None where the solver added the layer.
    ends: tuple[int | None, ...]

    def followed_by(self, weights: Tensor) -> "Tape":
        """With an exact `[rows, outputs]` map after the outputs."""
        last, sizes = self.ends[-1], weights.abs().T
        assert last is not None

        def mixed(meter: Meter) -> Enclosure:
            errors = meter.results[last].errors_or_zeros @ sizes
            return Enclosure(errors, errors, errors)  # Nothing reads the range of the last step.

        return Tape((*self.steps, mixed), (*self.ends[:-1], len(self.steps)))


class Meter:
    """One pass over a tape for a batch of boxes."""

    def __init__(self, tape: Tape, count: int, source: Callable[[int], Enclosure]) -> None:
        """`source` gives the range of the inputs for 0, and of the ReLUs of layer n for n + 1."""
        self._tape, self.count, self.source = tape, count, source
        self.results: list[Enclosure] = []
        self.may_overflow = torch.zeros(count, dtype=torch.bool)

    def errors(self, number: int) -> Tensor | None:
        """`[boxes, size]` for a layer. The ranges of all earlier layers must be known."""
        if (end := self._tape.ends[number]) is None:
            return None
        for step in self._tape.steps[len(self.results) : end + 1]:
            self.results.append(step(self))
        if number < len(self._tape.ends) - 1:
            return self.results[end].errors
        # Even a weight of zero passes an overflow on, as NaN.
        return self.results[end].errors_or_zeros.masked_fill(self.may_overflow[:, None], UNBOUNDED)


@dataclass(frozen=True)
class Arithmetic:
    """How the model computes a weighted sum. Its terms may be added in any order."""

    dtype: torch.dtype
    #: How often a term is rounded before it is added.
    roundings: int = 1
    #: For a bias that is itself a sum, the summed sizes of its parts.
    bias_sizes: NDArray[np.float64] | None = None
    #: For weights that the operation computes, their absolute error in units of rounding.
    weight_error: float = 0


class _Sum:
    """The step for `matrix @ values + bias`.

    Adding zero is exact, so only terms that may be nonzero count. The last addition is off by a
    share of the result. Any other is off by a share of a partial sum, which is at most the sum of
    the terms of one sign: half of the summed sizes plus half of the result's size.
    """

    def __init__(self, source: int, matrix: Any, bias: NDArray[Any], how: Arithmetic) -> None:
        self._source, self._entries, self._how = source, matrix, how
        self._bias = torch.tensor(bias)
        sizes = abs(bias) if how.bias_sizes is None else np.maximum(abs(bias), how.bias_sizes)
        self._bias_sizes = torch.tensor(sizes)
        terms = np.diff(matrix.indptr) + (bias != 0)
        self._additions, self._most = torch.tensor(terms - 1.0), int(terms.max(initial=1))
        # Later operations also round the errors of earlier ones.
        self._unit = UNIT[how.dtype] * np.exp(UNIT[how.dtype] * (self._most + how.roundings))
        underflow = torch.finfo(how.dtype).tiny * self._most * (1 + how.roundings)
        self._floor = _cast_errors(self._bias, how.dtype) + underflow

    @cached_property
    def _matrix(self) -> Matrix:
        return Matrix(self._entries)

    def __call__(self, meter: Meter) -> Enclosure:
        given, absolute, how = meter.results[self._source], self._matrix.absolute, self._how
        sizes = given.sizes
        centres = self._matrix((given.highs + given.lows).div_(2)).add_(self._bias)
        radii = absolute((given.highs - given.lows).div_(2))
        totals, results = absolute(sizes).add_(self._bias_sizes), centres.abs().add_(radii)
        additions = self._additions.minimum(sizes.count_nonzero(1)[:, None])
        own = (totals + results).mul_((additions - 1).clamp_(min=0).div_(2))
        own.addcmul_(results, additions.clamp(0, 1)).add_(totals, alpha=how.roundings)
        largest = sizes.amax(1)
        if how.weight_error:
            own += how.weight_error * largest[:, None]
        own.mul_(self._unit).add_(self._floor)
        # An average is summed before it is divided, so its operands' sum must fit too.
        peaks = totals.amax(1).maximum(largest * self._most)
        meter.may_overflow |= ~(peaks < torch.finfo(how.dtype).max / 4)
        radii += own
        errors = own if given.errors is None else own.add_(absolute(given.errors))
        return Enclosure(centres - radii, centres + radii, errors)


def _cast_errors(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Python's numbers are float64, and an operation rounds them to its own type."""
    return (values - values.to(dtype)).abs_().nan_to_num_(0, UNBOUNDED)


@dataclass(frozen=True)
class Computed:
    """Values of the model: their affine map, and the step that computes them."""

    affine: Affine
    step: int
    is_exact: bool

    def __len__(self) -> int:
        return len(self.affine)


class Recording:
    """Builds a network's circuit and its tape together."""

    def __init__(self, inputs: int) -> None:
        self.circuit = Circuit(inputs)
        self._steps: list[Step] = []
        self._ends: dict[int, int] = {}
        self.inputs = self._source(self.circuit.inputs)

    def tape(self, outputs: Computed) -> Tape:
        ends = map(self._ends.get, range(len(self.circuit.layers)))
        return Tape(tuple(self._steps), (*ends, outputs.step))

    def constant(self, values: NDArray[np.float64], dtype: torch.dtype) -> Computed:
        exact = torch.tensor(values)
        errors = _cast_errors(exact, dtype)
        parts = [exact - errors, exact + errors, *([errors] if errors.any() else [])]

        def step(meter: Meter) -> Enclosure:
            return Enclosure(*(part.expand(meter.count, -1) for part in parts))

        return self._add(Affine.constant(values), step, not errors.any())

    def take(self, values: Computed, rows: NDArray[np.int64]) -> Computed:
        if np.array_equal(rows, np.arange(len(values))):
            return values
        chosen = torch.tensor(rows)
        step = partial(_each, values.step, lambda part: part[:, chosen])
        return self._add(values.affine[rows], step, values.is_exact)

    def stacked(self, parts: Sequence[Computed]) -> Computed:
        if len(parts) == 1:
            return parts[0]
        steps, is_exact = [part.step for part in parts], all(part.is_exact for part in parts)

        def step(meter: Meter) -> Enclosure:
            given = [meter.results[number] for number in steps]
            return Enclosure(
                torch.cat([each.lows for each in given], 1),
                torch.cat([each.highs for each in given], 1),
                None if is_exact else torch.cat([each.errors_or_zeros for each in given], 1),
            )

        return self._add(Affine.stacked([part.affine for part in parts]), step, is_exact)

    def negated(self, values: Computed) -> Computed:
        number = values.step

        def step(meter: Meter) -> Enclosure:
            given = meter.results[number]
            return Enclosure(-given.highs, -given.lows, given.errors)

        return self._add(values.affine.scaled(-1.0), step, values.is_exact)

    def sum(self, values: Computed, matrix: Any, bias: NDArray[Any], how: Arithmetic) -> Computed:
        """`matrix @ values + bias`, for a sparse matrix."""
        matrix = matrix.tocsr()
        affine = values.affine.mapped(matrix)
        affine = replace(affine, bias=affine.bias + bias)
        return self._add(affine, _Sum(values.step, matrix, bias, how), False)

    def relu(self, values: Computed) -> Computed:
        self._ends[len(self.circuit.layers)] = values.step
        return self._source(self.circuit.relu(values.affine))

    def largest(self, values: Computed, windows: NDArray[np.int64]) -> Computed:
        """Of each column of `windows`. A maximum is no further off than its worst candidate."""
        affine = self.circuit.largest(values.affine, windows, values.is_exact)
        chosen = torch.tensor(windows)
        step = partial(_each, values.step, lambda part: part[:, chosen].amax(1))
        return self._add(affine, step, values.is_exact)

    def _source(self, affine: Affine) -> Computed:
        number = len(self.circuit.layers)
        return self._add(affine, lambda meter: meter.source(number), True)

    def _add(self, affine: Affine, step: Step, is_exact: bool) -> Computed:
        self._steps.append(step)
        return Computed(affine, len(self._steps) - 1, is_exact)


def _each(source: int, change: Callable[[Tensor], Tensor], meter: Meter) -> Enclosure:
    lows, highs, errors = meter.results[source]
    return Enclosure(change(lows), change(highs), None if errors is None else change(errors))
