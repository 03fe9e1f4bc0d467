"""Bounds on the rounding error of the model's floating-point arithmetic.

A proof must hold for what the model really computes. The traced network has one affine map between
two layers of ReLUs, where the model may run several operations and round after each.

A `Recorder` lists those operations on a `Tape` while the model is traced. For a box of inputs, a
`TapePass` replays the tape in interval arithmetic, with the standard model of rounding: each
operation is off by at most the unit roundoff times its result (Higham, "Accuracy and Stability of
Numerical Algorithms"). That bounds how far each pre-activation may lie from the affine map of the
values that the earlier ReLUs really gave. The solver treats this error as an unknown bias, and
carries it through the later layers.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fuzzcore.verification.network.affine import Affine, Matrix, NetworkBuilder

#: The relative error of one operation. The figure for float64 is 32 times the true one on purpose,
#: so that it also covers the float64 arithmetic that joins the operations into one map.
UNIT_ROUNDOFF = {torch.float32: 2.0**-24, torch.float64: 2.0**-48}
#: The error that is given to an output that may be infinite or NaN. It is finite, because infinity
#: would turn other bounds into NaN.
UNBOUNDED = 1e100


class Enclosure(NamedTuple):
    """The range and the rounding error of one operation's results, each as `[boxes, values]`."""

    #: The values that the model computes lie between these two.
    lower: Tensor
    upper: Tensor
    #: How far the computed values may lie from their affine map, or None if they are exact.
    errors: Tensor | None = None

    @property
    def errors_or_zeros(self) -> Tensor:
        return torch.zeros_like(self.lower) if self.errors is None else self.errors


#: One operation of the model. It reads its operands' enclosures from the pass, and returns its own.
Step = Callable[["TapePass"], Enclosure]


@dataclass(frozen=True)
class Tape:
    """The model's operations, in the order in which the model runs them."""

    steps: tuple[Step, ...]
    #: For each layer of the network, the number of the step that gives its values. It is None for a
    #: layer of ReLUs that only expresses a maximum, since the model does not compute that layer.
    layer_steps: tuple[int | None, ...]

    def followed_by(self, weights: Tensor) -> "Tape":
        """Return the tape with an exact `[rows, outputs]` linear map after the outputs."""
        last, magnitudes = self.layer_steps[-1], weights.abs().T
        assert last is not None

        def step(run: TapePass) -> Enclosure:
            errors = run.results[last].errors_or_zeros @ magnitudes
            return Enclosure(errors, errors, errors)  # Nothing reads the range of the last step.

        return Tape((*self.steps, step), (*self.layer_steps[:-1], len(self.steps)))


class TapePass:
    """One replay of a tape for a batch of boxes. Steps run only when they are needed."""

    def __init__(self, tape: Tape, box_count: int, source: Callable[[int], Enclosure]) -> None:
        """`source(n)` gives the range of the input (n = 0), or of layer n - 1's ReLU outputs."""
        self._tape, self.box_count, self.source = tape, box_count, source
        #: The result of each step that has run.
        self.results: list[Enclosure] = []
        self.may_overflow = torch.zeros(box_count, dtype=torch.bool)

    def enclosure(self, step: int) -> Enclosure:
        """Return the result of one step. The ranges of all ReLUs before that step must be known."""
        for earlier in self._tape.steps[len(self.results) : step + 1]:
            self.results.append(earlier(self))
        return self.results[step]

    def errors(self, number: int) -> Tensor | None:
        """Return the `[boxes, size]` rounding errors of layer `number`, or None if it has none.

        The ranges of all earlier layers must be known. The last layer's errors are never None.
        """
        if (end := self._tape.layer_steps[number]) is None:
            return None
        self.enclosure(end)
        if number < len(self._tape.layer_steps) - 1:
            return self.results[end].errors
        # An overflow anywhere spoils all outputs, since even a weight of zero passes it on as NaN.
        return self.results[end].errors_or_zeros.masked_fill(self.may_overflow[:, None], UNBOUNDED)


@dataclass(frozen=True)
class Arithmetic:
    """How the model computes a weighted sum. Its terms may be added in any order."""

    dtype: torch.dtype
    #: How many times each term is rounded before it is added.
    roundings: int = 1
    #: For a bias that is itself a sum, the summed magnitudes of its parts, as `[values]`.
    bias_magnitudes: NDArray[np.float64] | None = None
    #: For weights that the operation computes, their absolute error in units of roundoff.
    weight_error: float = 0
    #: For weights that are a matrix times a factor, the most by which either of the two alone can
    #: multiply a value. They may be applied in turn, with an overflow or an underflow in between.
    gain: float = 1


class _WeightedSum:
    """The step for `matrix @ values + bias`, which is the only step that rounds computed values.

    Let T be the summed magnitudes of the terms, R the magnitude of the result, and u the unit
    roundoff. Rounding the terms costs `u * T` each time. The last addition costs `u * R`. Any other
    addition costs u times a partial sum. In any order, a partial sum is at most the sum of the
    terms of one sign, which is at most `(T + R) / 2`. So with n additions, the error is at most

        u * (roundings * T + (n - 1) * (T + R) / 2 + R)

    Adding zero is exact, so only terms that may be nonzero count towards n.
    """

    def __init__(
        self, operand: int, matrix: Any, bias: NDArray[Any], arithmetic: Arithmetic
    ) -> None:
        """`operand` is the number of the step that gives the values."""
        self._operand, self._entries, self._arithmetic = operand, matrix, arithmetic
        self._bias, magnitudes = torch.tensor(bias), abs(bias)
        if arithmetic.bias_magnitudes is not None:
            magnitudes = np.maximum(magnitudes, arithmetic.bias_magnitudes)
        self._bias_magnitudes = torch.tensor(magnitudes)
        terms = np.diff(matrix.indptr) + (bias != 0)
        self._additions, self._max_terms = torch.tensor(terms - 1.0), int(terms.max(initial=1))
        dtype, roundings = arithmetic.dtype, arithmetic.roundings
        # Later operations also round the errors of earlier ones: (1 + u)^n is below exp(n * u).
        unit = UNIT_ROUNDOFF[dtype]
        self._unit = unit * np.exp(unit * (self._max_terms + roundings))
        # Two errors do not scale with the values: underflow, and the bias's cast to the type.
        underflow = torch.finfo(dtype).tiny * self._max_terms * (1 + roundings)
        underflow *= max(1, arithmetic.gain)
        self._fixed_errors = _cast_errors(self._bias, dtype) + underflow

    @cached_property
    def _matrix(self) -> Matrix:
        return Matrix(self._entries)

    def __call__(self, run: TapePass) -> Enclosure:
        lower, upper, earlier_errors = run.results[self._operand]
        absolute, arithmetic = self._matrix.absolute, self._arithmetic
        magnitudes = upper.maximum(-lower)
        centres = self._matrix((upper + lower).div_(2)).add_(self._bias)
        radii = absolute((upper - lower).div_(2))
        # These are T, R and n of the formula.
        totals = absolute(magnitudes).add_(self._bias_magnitudes)
        results = centres.abs().add_(radii)
        additions = self._additions.minimum(magnitudes.count_nonzero(1)[:, None])
        errors = (totals + results).mul_((additions - 1).clamp_(min=0).div_(2))
        errors.addcmul_(results, additions.clamp(0, 1)).add_(totals, alpha=arithmetic.roundings)
        largest = magnitudes.amax(1)
        if arithmetic.weight_error:
            errors += arithmetic.weight_error * largest[:, None]
        errors.mul_(self._unit).add_(self._fixed_errors)
        # An average is summed before it is divided, so its operands' sum must fit too. The test is
        # negated so that NaN counts as an overflow.
        peaks = totals.amax(1).maximum(largest * max(self._max_terms, arithmetic.gain))
        run.may_overflow |= ~(peaks < torch.finfo(arithmetic.dtype).max / 4)
        # The operand's range includes its errors already, so the range grows only by the new ones.
        radii += errors
        if earlier_errors is not None:
            errors += absolute(earlier_errors)
        return Enclosure(centres - radii, centres + radii, errors)


def _cast_errors(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Return how far float64 constants move when an operation rounds them to its own type."""
    return (values - values.to(dtype)).abs_().nan_to_num_(0, UNBOUNDED)


@dataclass(frozen=True)
class Recorded:
    """A flat vector of the model's values, as an exact affine map and as a step of the tape."""

    #: What the values are in exact arithmetic.
    affine: Affine
    #: The number of the tape's step that computes the values.
    step: int
    #: Whether the model computes the values from the input and the ReLUs' outputs without rounding.
    is_exact: bool

    def __len__(self) -> int:
        return len(self.affine)


class Recorder:
    """Builds a network and its tape. Each method records one operation, and returns its result."""

    def __init__(self, input_size: int) -> None:
        self.builder = NetworkBuilder(input_size)
        self._steps: list[Step] = []
        self._layer_steps: dict[int, int] = {}
        self.inputs = self._source(self.builder.inputs)

    def tape(self, outputs: Recorded) -> Tape:
        """Return the finished tape of a model that returns `outputs`."""
        layer_steps = map(self._layer_steps.get, range(len(self.builder.layers)))
        return Tape(tuple(self._steps), (*layer_steps, outputs.step))

    def constant(self, values: NDArray[np.float64], dtype: torch.dtype) -> Recorded:
        """Record constants, which the model rounds to `dtype`."""
        exact = torch.tensor(values)
        errors = _cast_errors(exact, dtype)
        parts = [exact - errors, exact + errors]
        if errors.any():
            parts.append(errors)

        def step(run: TapePass) -> Enclosure:
            return Enclosure(*(part.expand(run.box_count, -1) for part in parts))

        return self._add(Affine.constant(values), step, is_exact=not errors.any())

    def take(self, values: Recorded, indices: NDArray[np.int64]) -> Recorded:
        """Record `values[indices]`."""
        if np.array_equal(indices, np.arange(len(values))):
            return values
        chosen = torch.tensor(indices)
        step = partial(_map_enclosure, values.step, lambda part: part[:, chosen])
        return self._add(values.affine[indices], step, values.is_exact)

    def concatenate(self, parts: Sequence[Recorded]) -> Recorded:
        """Record the values of all the parts, one part after another."""
        if len(parts) == 1:
            return parts[0]
        steps, is_exact = [part.step for part in parts], all(part.is_exact for part in parts)

        def step(run: TapePass) -> Enclosure:
            operands = [run.results[number] for number in steps]
            return Enclosure(
                torch.cat([each.lower for each in operands], 1),
                torch.cat([each.upper for each in operands], 1),
                None if is_exact else torch.cat([each.errors_or_zeros for each in operands], 1),
            )

        return self._add(Affine.concatenate([part.affine for part in parts]), step, is_exact)

    def negate(self, values: Recorded) -> Recorded:
        """Record `-values`, which is exact."""
        number = values.step  # The step must not keep the affine map alive.

        def step(run: TapePass) -> Enclosure:
            lower, upper, errors = run.results[number]
            return Enclosure(-upper, -lower, errors)

        return self._add(values.affine.scaled(-1.0), step, values.is_exact)

    def weighted_sum(
        self, values: Recorded, matrix: Any, bias: NDArray[Any], arithmetic: Arithmetic
    ) -> Recorded:
        """Record `matrix @ values + bias`, for a SciPy sparse matrix."""
        matrix = matrix.tocsr()
        affine = values.affine.mapped(matrix)
        affine = replace(affine, bias=affine.bias + bias)
        step = _WeightedSum(values.step, matrix, bias, arithmetic)
        return self._add(affine, step, is_exact=False)

    def relu(self, values: Recorded) -> Recorded:
        """Record a layer of ReLUs."""
        self._layer_steps[len(self.builder.layers)] = values.step
        return self._source(self.builder.relu(values.affine))

    def maximum(self, values: Recorded, windows: NDArray[np.int64]) -> Recorded:
        """Record the largest value in each window, for `[candidates, maxima]` indices.

        The error of a maximum is at most the largest error among its candidates.
        """
        affine = self.builder.maximum(values.affine, windows, values.is_exact)
        chosen = torch.tensor(windows)
        step = partial(_map_enclosure, values.step, lambda part: part[:, chosen].amax(1))
        return self._add(affine, step, values.is_exact)

    def _source(self, affine: Affine) -> Recorded:
        """Record the input, or the newest ReLUs' outputs. These count as free of rounding errors.

        Each layer's errors are measured from the values that the earlier ReLUs really gave.
        """
        number = len(self.builder.layers)
        return self._add(affine, lambda run: run.source(number), is_exact=True)

    def _add(self, affine: Affine, step: Step, is_exact: bool) -> Recorded:
        self._steps.append(step)
        return Recorded(affine, len(self._steps) - 1, is_exact)


def _map_enclosure(operand: int, change: Callable[[Tensor], Tensor], run: TapePass) -> Enclosure:
    """Apply `change` to both bounds and to the errors of an earlier step's result."""
    lower, upper, errors = run.results[operand]
    return Enclosure(change(lower), change(upper), None if errors is None else change(errors))
