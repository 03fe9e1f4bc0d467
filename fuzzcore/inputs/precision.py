"""Which columns of a table do not survive float32, the type in which seeds are kept."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fuzzcore.errors import InputError
from fuzzcore.inputs.reading import Array

#: Above this, float32 skips whole numbers.
_LARGEST_WHOLE = 2**24
#: Of a column's range. Distances are measured in that, and a usual radius is 100 times as much.
_MOST_ERROR = 1e-4
#: Among many rows, a few close values become equal by chance.
_ROWS_COMPARED, _MOST_MERGED = 1000, 0.05
#: Values that differ by a smaller share than this differ only by float64's own rounding.
_NOISE = 1e-14
_BLOCK_VALUES = 2**22
_FLOAT32 = np.finfo(np.float32)


@dataclass(frozen=True)
class Rounded:
    """A value that float32 changes by more than it does an ordinary decimal."""

    column: str
    row: int
    value: float
    #: Whether the column loses the differences between its rows.
    is_blurred: bool

    def refusal(self, role: str) -> InputError:
        return InputError(
            f"the column '{self.column}' does not fit in float32: {self.value!r} in row "
            f"{self.row} would reach {role} as {float(np.float32(self.value))!r}.",
            "Shift or scale that column, as in seconds since the first row, and undo that inside "
            "the model. If the rounding does not matter to it, save the seeds as float32.",
        )


def require_in_range(x: Array, names: Sequence[str]) -> None:
    """Refuse a column of `[rows, columns]` that float32 would turn into infinity."""
    if (is_huge := (x.max(0) > _FLOAT32.max) | (x.min(0) < _FLOAT32.min)).any():
        column = int(is_huge.argmax())
        row = int(np.abs(x[:, column]).argmax())
        raise InputError(
            f"the column '{names[column]}' does not fit in float32: it is {x[row, column]:g} "
            f"in row {row}, and the limit is {_FLOAT32.max:.2g}.",
            "Scale that column, and undo that inside the model.",
        )


def rounded_columns(x: Array, names: Sequence[str]) -> list[Rounded]:
    """For each column of `[rows, columns]` that float32 spoils, its worst value."""
    if np.can_cast(x.dtype, np.float32):
        return []
    found, width = [], max(1, _BLOCK_VALUES // len(x))
    for start in range(0, x.shape[1], width):
        block = x[:, start : start + width]
        exact, single = block.astype(np.float64), block.astype(np.float32)
        errors, sizes = np.abs(single - exact), np.abs(exact)
        if x.dtype.kind in "iu":  # float64 skips whole numbers too
            with np.errstate(invalid="ignore"):
                errors = np.maximum(errors, single.astype(x.dtype) != block)
        underflows = (sizes < _FLOAT32.tiny) & (errors > _FLOAT32.eps * sizes)
        is_lost = (errors > 0) & ((sizes > _LARGEST_WHOLE) | underflows)
        spans, worst = np.ptp(exact, axis=0), errors.max(0)
        is_blurred = (spans > _NOISE * sizes.max(0)) & (worst > _MOST_ERROR * spans)
        is_blurred |= _merges(exact[:: 1 + len(x) // _ROWS_COMPARED])
        for column in np.flatnonzero(is_lost.any(0) | is_blurred).tolist():
            row = int((is_lost if is_lost[:, column].any() else errors)[:, column].argmax())
            value = block[row, column].item()
            found.append(Rounded(names[start + column], row, value, bool(is_blurred[column])))
    return found


def _merges(exact: Array) -> Array:
    """For each column, whether float32 makes many of its distinct values equal."""
    ordered = np.sort(exact, 0)
    differs = np.diff(ordered, axis=0) > _NOISE * np.abs(ordered[1:])
    single = ordered.astype(np.float32)
    merged = differs & (single[1:] == single[:-1])
    return np.asarray(merged.sum(0) > _MOST_MERGED * (1 + differs.sum(0)))
