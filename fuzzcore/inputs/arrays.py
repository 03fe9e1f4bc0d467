"""From arrays as users save them to seeds in fuzzcore's units. What is unclear is refused."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset

from fuzzcore.errors import PLUGIN_ERRORS, InputError, describe, log
from fuzzcore.inputs.reader import Array, SeedData, check_size
from fuzzcore.inputs.space import EIGHT_BIT
from fuzzcore.util.parsing import shape_text
from fuzzcore.util.progress import Progress

_BLOCK_VALUES = 2**22


def from_python(values: Any) -> Array:
    if isinstance(values, torch.Tensor):
        values = values.detach().cpu()
        is_coarse = values.is_floating_point() and values.dtype != torch.float64
        return np.asarray((values.float() if is_coarse else values).numpy())
    return np.asarray(values)


def checked(x: Array, first_row: int = 0) -> Array:
    """Whole numbers, or finite floats. Those are float32, except in rows of values."""
    if x.dtype.kind not in "buif":
        raise InputError(
            f"the seeds hold {x.dtype} values.", "Save x as uint8 pixels or as floating point."
        )
    if not 2 <= x.ndim <= 4 or x.size == 0:
        raise InputError(
            f"the seeds have the shape {shape_text(x.shape)}.",
            "Save x with one seed per row: NxHxW or NxHxWxC or NxCxHxW images, or NxF features.",
        )
    if x.dtype.kind in "bf":
        with np.errstate(over="ignore"):
            is_wide = x.ndim == 2 and x.dtype.itemsize > 4
            x = x.astype(np.float64 if is_wide else np.float32, copy=False)
        if not (np.isfinite(x.min()) and np.isfinite(x.max())):
            row = next(row for row, values in enumerate(x) if not np.isfinite(values).all())
            raise InputError(
                f"row {first_row + row} of the seeds holds NaN or infinity.",
                "Remove such rows, or fill in their values.",
            )
    return x


def as_images(x: Array) -> Array:
    """Channels first, as uint8 or as float32 in 0..1."""
    if x.ndim == 2:
        raise InputError("the seeds are rows of values, and no images.", "Save them as NxHxWxC.")
    if x.ndim == 3:
        x = x[:, None]
    elif x.shape[1] not in (1, 3) and x.shape[3] <= 4 and (x.shape[3] in (1, 3) or x.shape[1] > 4):
        x = x.transpose(0, 3, 1, 2)
    if x.dtype == np.uint8:
        return x
    low, high = x.min(), x.max()
    if low >= 0 and high <= (1 if x.dtype.kind == "f" else EIGHT_BIT):
        return x if x.dtype.kind == "f" else x.astype(np.uint8)
    if x.dtype.kind == "u" and x.dtype.itemsize == 2:
        return np.divide(x, 2**16 - 1, dtype=np.float32)
    if low >= 0 and high <= EIGHT_BIT and high > 16:
        hint = (
            "They look like 8-bit pixels: save them as uint8, or divide by 255. "
            "If the model takes 0..255, also pass --std 1/255."
        )
    else:
        hint = (
            "They look normalised already. Save them as they were before that (in a Dataset, "
            "leave Normalize out), and give the model's own normalisation as --mean and --std."
        )
    raise InputError(
        f"the seeds are {x.dtype} images with values from {low:g} to {high:g}, "
        "but images must be 8-bit, or floating point in 0..1.",
        hint,
    )


def on_the_grid(x: Array) -> bool:
    """Whether floats are 8-bit data that was divided by 255."""
    if x.ndim == 2 and ((x > 0) & (x < 0.5 / EIGHT_BIT)).any():
        return False  # these may be features in a small unit, which must not become 0
    parts = (part * EIGHT_BIT for part in np.array_split(x, 1 + x.size // _BLOCK_VALUES))
    return all(np.abs(part - part.round()).max(initial=0) <= 1e-3 for part in parts)


def in_levels(x: Array) -> Array:
    levels, block = np.empty(x.shape, np.uint8), max(1, _BLOCK_VALUES // x[0].size)
    for start in range(0, len(x), block):
        levels[start : start + block] = (x[start : start + block] * EIGHT_BIT).round()
    return levels


def unflattened(x: Array, wanted: tuple[int | None, ...] | None) -> Array:
    """Rows of pixels as the images that the model takes, if they have as many values."""
    if not wanted or len(wanted) != 3 or not wanted[0]:
        return x
    channels, side = wanted[0], math.isqrt(x.shape[1] // wanted[0])
    height, width = wanted[1] or side, wanted[2] or side
    if channels * height * width != x.shape[1] or min(height, width) < 2:
        return x
    planes = x.reshape(-1, channels, height, width)
    if channels == 1:
        return planes
    # In the wrong order, neighbouring values are much less alike.
    pixels = x.reshape(-1, height, width, channels).transpose(0, 3, 1, 2)
    is_planar = _roughness(planes) < _roughness(pixels)
    order = "one channel after the other" if is_planar else "one pixel after the other"
    log.info(f"each row is read as a {height}x{width} image, {order}.")
    return planes if is_planar else pixels


def _roughness(images: Array) -> float:
    some = images[:100].astype(np.float32)
    return float(sum(np.abs(np.diff(some, axis=axis)).mean() for axis in (2, 3)))


#: Above this, float32 skips whole numbers.
_LARGEST_WHOLE = 2**24
#: Of a column's range. Distances are measured in that, and a usual radius is 100 times as much.
_MOST_ERROR = 1e-4
#: Among many rows, a few close values become equal by chance.
_ROWS_COMPARED, _MOST_MERGED = 1000, 0.05
#: Values that differ by a smaller share than this differ only by float64's own rounding.
_NOISE = 1e-14
_PRECISION_BLOCK_VALUES = 2**22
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
    found, width = [], max(1, _PRECISION_BLOCK_VALUES // len(x))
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


_FORMS = "Pass a path, a tuple (x, y) of arrays or tensors, x alone, or a torch Dataset."
_INPUT_KEYS = ("x", "image", "img", "pixel_values", "input", "inputs", "features")
_LABEL_KEYS = ("y", "label", "labels", "target")


def from_objects(source: Any, progress: Progress) -> SeedData:
    if isinstance(source, tuple) and len(source) in (2, 3):
        x, y, targets = (*source, None)[:3]
        y, targets = (None if values is None else from_python(values) for values in (y, targets))
        data = from_objects(x, progress)
        return SeedData(data.x, y, targets=targets, columns=data.columns)
    if hasattr(source, "__array__"):
        columns = [str(name) for name in getattr(source, "columns", ())]
        return SeedData(from_python(source), columns=columns or None)
    if isinstance(source, DataLoader):
        raise InputError("the seeds are a DataLoader.", "Pass its .dataset.")
    if isinstance(source, IterableDataset):
        items: list[Any] = []
        for item in source:
            items.append(item)
            check_size((len(items), np.size(_split(item)[0])), 4, "the data set")
        source = items
    if isinstance(source, Mapping) or not all(
        hasattr(source, a) for a in ("__len__", "__getitem__")
    ):
        raise InputError(f"the seeds are a {type(source).__name__}.", _FORMS)
    return _from_items(source, progress)


def _from_items(items: Any, progress: Progress) -> SeedData:
    """Images are read twice, for their labels and when chosen, so that they are never all held."""
    if not (count := len(items)):
        raise InputError("there are no seeds.", _FORMS)
    check_size((count,), 1, "the data set")
    first, label = _split(_item(items, 0))
    are_rows = isinstance(first, list | tuple) or len(getattr(first, "shape", ())) == 1
    rows, labels = [], []
    for row in range(count if are_rows or label is not None else 0):
        progress("Reading the data set", row, count)
        x, y = _split(_item(items, row))
        labels.append(from_python(y))
        if are_rows:
            rows.append(from_python(x))
    try:
        y = None if label is None else np.stack(labels)
        return SeedData(np.stack(rows) if are_rows else _Inputs(items), y)
    except ValueError:
        raise InputError(
            "the seeds, or their labels, differ in shape.", "Give each the same number of values."
        ) from None


def _item(items: Any, row: int) -> Any:
    try:
        return items[row]
    except PLUGIN_ERRORS as error:
        raise InputError(
            f"the data set raised for item {row}. {describe(error)}", "Mend it, or leave it out."
        ) from error


def _split(item: Any) -> tuple[Any, Any]:
    """Its input, and its label or None."""
    if isinstance(item, Mapping):
        x, y = (next((k for k in keys if k in item), None) for keys in (_INPUT_KEYS, _LABEL_KEYS))
        if x is None or (y is None and len(item) > 1):
            raise InputError(
                f"an item of the data set has the keys {', '.join(map(str, item))}.",
                "Make it return (input, label), or call them 'image' and 'label'.",
            )
        return item[x], None if y is None else item[y]
    if isinstance(item, tuple | list) and item and not isinstance(item[0], int | float):
        return item[0], item[1] if len(item) > 1 else None
    return item, None


class _Inputs(Sequence[Any]):
    def __init__(self, items: Any) -> None:
        self._items = items

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, row: Any) -> Any:
        return _split(_item(self._items, row))[0]
