"""Turning the user's arrays and Python objects into seeds.

This module decides from an array's shape and values whether it holds images or rows, finds the
columns that float32 cannot hold, and reads tuples, sparse arrays and torch data sets. It refuses
what is ambiguous.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, IterableDataset

from fuzzcore.errors import PLUGIN_ERRORS, InputError, describe, log
from fuzzcore.inputs.limits import check_features, check_size
from fuzzcore.inputs.reader import Array, SeedData
from fuzzcore.inputs.space import EIGHT_BIT
from fuzzcore.util.parsing import shape_text
from fuzzcore.util.result import Progress

#: Large arrays are processed in blocks of this many values, to keep temporary copies small.
_BLOCK_VALUES = 2**22

_FLOAT32 = np.finfo(np.float32)
#: Above this value, float32 skips whole numbers.
_LARGEST_WHOLE = 2**24
#: The largest rounding error that is accepted, as a share of a column's range. A usual radius is
#: 100 times as much.
_MAX_ERROR = 1e-4
#: The share of a column's distinct values that rounding may make equal. Among many rows some values
#: are always close, so only about `_ROWS_COMPARED` rows are compared.
_MAX_MERGED, _ROWS_COMPARED = 0.05, 1000
#: Values that differ by a smaller share than this differ only by float64's own rounding.
_FLOAT64_NOISE = 1e-14
#: Undoing a normalisation in float32 may leave a pixel this far outside 0..1.
_PIXEL_NOISE = 1e-5

_FORMS_HINT = "Pass a path, a tuple (x, y) of arrays or tensors, x alone, or a torch Dataset."
#: The keys under which an item of a data set may hold its input and its label.
_INPUT_KEYS = ("x", "image", "img", "pixel_values", "input", "inputs", "features")
_LABEL_KEYS = ("y", "label", "labels", "target")


def to_numpy(values: Any) -> Array:
    """Return a tensor, a sparse array, a data frame or a sequence as a NumPy array."""
    if is_sparse(values):
        check_size(values.shape, max(4, values.dtype.itemsize), "the sparse array")
        values = values.toarray()
    if isinstance(values, torch.Tensor):
        if values.layout != torch.strided:
            check_size(values.shape, max(4, values.itemsize), "the sparse tensor")
        values = values.detach().cpu().to_dense()
        if values.is_floating_point() and values.dtype != torch.float64:
            values = values.float()  # NumPy has no bfloat16.
        values = values.numpy()
    return np.asarray(values)


def is_sparse(values: object) -> bool:
    """Return whether `values` is a sparse array of SciPy's, which is slow to import."""
    return hasattr(values, "tocsr")


def check_sparse(x: Any) -> Any:
    """Return a sparse array in the form that can be indexed by rows. Raise unless it is a table."""
    if x.ndim != 2 or not min(x.shape):
        raise InputError(
            f"the sparse seeds have the shape {shape_text(x.shape)}.", "Save one seed in each row."
        )
    check_size(x.shape[:1], 1, "the sparse array")
    return x.tocsr()


def dense_rows(x: Any, rows: Array) -> Array:
    """Return these rows of a sparse array, followed by any rows that are needed for its bounds.

    If `rows` are not all rows, two more follow: each column's least value, and its greatest.
    """
    check_size((len(rows), x.shape[1]), max(4, x.dtype.itemsize), "the sparse array")
    check_features((len(rows), x.shape[1]))
    if len(rows) == x.shape[0]:
        return check_array(x.toarray())
    ends = [end.toarray().reshape(1, -1) for end in (x.min(0), x.max(0))]
    return check_array(np.concatenate([x[rows].toarray(), *ends]))


def check_array(x: Array, first_row: int = 0) -> Array:
    """Raise unless `x` is a batch of rows or images that holds only finite numbers.

    Return `x` with floats as float32. A table in float64 is not converted, because its precision is
    checked later. Booleans become 0 and 1 in a table, and black and white in images. `first_row` is
    the number that messages give to the first row.
    """
    if x.dtype.kind not in "buif":
        raise InputError(
            f"the seeds hold {x.dtype} values.", "Save x as uint8 pixels or as floating point."
        )
    if not 2 <= x.ndim <= 4 or x.size == 0:
        raise InputError(
            f"the seeds have the shape {shape_text(x.shape)}.",
            "Save x with one seed per row: NxHxW or NxHxWxC or NxCxHxW images, or NxF features.",
        )
    if x.dtype.kind == "b" and x.ndim > 2:
        return x * np.uint8(EIGHT_BIT)
    if x.dtype.kind in "bf":
        check_size(x.shape, 4, "SEEDS")
        with np.errstate(over="ignore"):
            is_float64_table = x.ndim == 2 and x.dtype.itemsize > 4
            x = x.astype(np.float64 if is_float64_table else np.float32, copy=False)
        if not (np.isfinite(x.min()) and np.isfinite(x.max())):
            row = next(row for row, values in enumerate(x) if not np.isfinite(values).all())
            raise InputError(
                f"row {first_row + row} of the seeds holds NaN or infinity.",
                "Remove such rows, or fill in their values.",
            )
    return x


def as_images(x: Array) -> Array:
    """Return images as `[seeds, channels, height, width]`: uint8, or float32 in 0..1.

    16-bit images are scaled to 0..1. Raise `InputError` for a table, or for any other range of
    values.
    """
    if x.ndim == 2:
        raise InputError("the seeds are rows of values, and no images.", "Save them as NxHxWxC.")
    if x.ndim == 3:
        x = x[:, None]
    elif _has_channels_last(x):
        x = x.transpose(0, 3, 1, 2)
    if x.dtype == np.uint8:
        return x
    low, high = x.min(), x.max()
    if x.dtype.kind == "f" and low >= 0 and high <= 1:
        return x
    if x.dtype.kind == "f" and is_unit_range(low, high):
        return x.clip(0, 1)
    if x.dtype.kind != "f" and low >= 0 and high <= EIGHT_BIT:
        return x.astype(np.uint8)
    if x.dtype.kind == "u" and x.dtype.itemsize == 2:
        return np.divide(x, 2**16 - 1, dtype=np.float32)
    if low >= 0 and 16 < high <= EIGHT_BIT:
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


def is_unit_range(low: float, high: float) -> bool:
    """Return whether values from `low` to `high` lie in 0..1, but for float32's rounding."""
    return bool(low >= -_PIXEL_NOISE and high <= 1 + _PIXEL_NOISE)


def has_fractions(x: Array) -> bool:
    """Return whether some value is not a whole number."""
    return any((block % 1).any() for block in np.array_split(x, 1 + x.size // _BLOCK_VALUES))


def _has_channels_last(x: Array) -> bool:
    """Return whether a batch of images is NxHxWxC. Images have 1 to 4 channels, usually 1 or 3."""
    first, last = x.shape[1], x.shape[3]
    return first not in (1, 3) and (last in (1, 3) or last <= 4 < first)


def is_on_grid(x: Array) -> bool:
    """Return whether floats in 0..1 are 8-bit data that was divided by 255."""
    if x.ndim == 2 and x.min() >= 0 and ((x > 0) & (x < 0.5 / EIGHT_BIT)).any():
        return False  # These may be features in a small unit, which must not become 0.
    return all(np.abs(levels - levels.round()).max(initial=0) <= 1e-3 for levels in _times_255(x))


def to_levels(x: Array) -> Array:
    """Return floats in 0..1 as uint8 levels in 0..255."""
    return np.concatenate([levels.round().astype(np.uint8) for levels in _times_255(x)])


def _times_255(x: Array) -> Iterator[Array]:
    """Yield `x` times 255, a block of rows at a time."""
    return (block * EIGHT_BIT for block in np.array_split(x, 1 + x.size // _BLOCK_VALUES))


def unflatten_images(x: Array, model_shape: tuple[int | None, ...] | None) -> Array:
    """Return `[seeds, values]` as images if the model takes images of that size, or else `x`.

    `model_shape` is one input of the model, channels first, with None for a free dimension. Free
    dimensions are taken to make a square.
    """
    if not model_shape or len(model_shape) != 3 or not model_shape[0]:
        return x
    channels, side = model_shape[0], math.isqrt(x.shape[1] // model_shape[0])
    height, width = model_shape[1] or side, model_shape[2] or side
    if channels * height * width != x.shape[1] or min(height, width) < 2:
        return x
    planes = x.reshape(-1, channels, height, width)
    if channels == 1:
        return planes
    # The row may list whole channels or whole pixels. The right order gives the smoother image.
    pixels = x.reshape(-1, height, width, channels).transpose(0, 3, 1, 2)
    is_planar = _roughness(planes) < _roughness(pixels)
    order = "one channel after the other" if is_planar else "one pixel after the other"
    log.info(f"each row is read as a {height}x{width} image, {order}.")
    return planes if is_planar else pixels


def _roughness(images: Array) -> float:
    """Return the mean difference between neighbouring pixels in the first few images."""
    sample = images[:100].astype(np.float32)
    return float(sum(np.abs(np.diff(sample, axis=axis)).mean() for axis in (2, 3)))


@dataclass(frozen=True)
class RoundedColumn:
    """A table's column that loses too much precision in float32, with one value as an example."""

    column: str
    row: int
    value: float
    #: Whether the rounding is large beside the column's range, or makes many of its values equal.
    hides_differences: bool

    def refusal(self, role: str) -> InputError:
        """Return the error that refuses this column. `role` is what messages call the model."""
        return InputError(
            f"the column '{self.column}' does not fit in float32: {self.value!r} in row "
            f"{self.row} would reach {role} as {float(np.float32(self.value))!r}.",
            "Shift or scale that column, as in seconds since the first row, and undo that inside "
            "the model. If the rounding does not matter to it, save the seeds as float32.",
        )


def require_in_range(x: Array, names: Sequence[str]) -> None:
    """Raise if float32 would turn a value of `x`, which is `[rows, columns]`, into infinity."""
    is_huge = (x.max(0) > _FLOAT32.max) | (x.min(0) < _FLOAT32.min)
    if is_huge.any():
        column = int(is_huge.argmax())
        row = int(np.abs(x[:, column]).argmax())
        raise InputError(
            f"the column '{names[column]}' does not fit in float32: it is {x[row, column]:g} "
            f"in row {row}, and the limit is {_FLOAT32.max:.2g}.",
            "Scale that column, and undo that inside the model.",
        )


def rounded_columns(x: Array, names: Sequence[str]) -> list[RoundedColumn]:
    """Return the columns of `x`, which is `[rows, columns]`, that lose too much in float32."""
    if np.can_cast(x.dtype, np.float32):
        return []
    found, width = [], max(1, _BLOCK_VALUES // len(x))
    for start in range(0, x.shape[1], width):
        block = x[:, start : start + width]
        exact, single = block.astype(np.float64), block.astype(np.float32)
        errors, sizes = np.abs(single - exact), np.abs(exact)
        if x.dtype.kind in "iu":  # Large whole numbers are rounded in float64 too.
            with np.errstate(invalid="ignore"):
                errors = np.maximum(errors, single.astype(x.dtype) != block)
        underflows = (sizes < _FLOAT32.tiny) & (errors > _FLOAT32.eps * sizes)
        # A value is lost if it is too large or too small for float32 to hold its digits.
        is_lost = (errors > 0) & ((sizes > _LARGEST_WHOLE) | underflows)
        spans, worst = np.ptp(exact, axis=0), errors.max(0)
        hides_differences = (spans > _FLOAT64_NOISE * sizes.max(0)) & (worst > _MAX_ERROR * spans)
        hides_differences |= _merges_values(exact[:: 1 + len(x) // _ROWS_COMPARED])
        for column in np.flatnonzero(is_lost.any(0) | hides_differences).tolist():
            ranking = is_lost if is_lost[:, column].any() else errors
            row = int(ranking[:, column].argmax())
            value = block[row, column].item()
            found.append(
                RoundedColumn(names[start + column], row, value, bool(hides_differences[column]))
            )
    return found


def _merges_values(exact: Array) -> Array:
    """Return, for each column, whether float32 makes many of its distinct values equal."""
    ordered = np.sort(exact, 0)
    differs = np.diff(ordered, axis=0) > _FLOAT64_NOISE * np.abs(ordered[1:])
    single = ordered.astype(np.float32)
    merged = differs & (single[1:] == single[:-1])
    return np.asarray(merged.sum(0) > _MAX_MERGED * (1 + differs.sum(0)))


def seeds_from_python(source: Any, progress: Progress) -> SeedData:
    """Return the seeds in a Python object: `x`, `(x, y)`, `(x, y, targets)` or a data set."""
    if isinstance(source, tuple) and len(source) in (2, 3):
        y = None if source[1] is None else _labels_array(source[1])
        targets = None if len(source) == 2 or source[2] is None else to_numpy(source[2])
        # A tuple of two or three images, as a DataLoader's batch may be, is no pair.
        x = list(source[0]) if isinstance(source[0], tuple) else source[0]
        titles = [str(title) for title in getattr(source[1], "columns", ())]
        form = {"titles": titles} if len(titles) > 1 else None
        return replace(seeds_from_python(x, progress), y=y, targets=targets, label_form=form)
    if is_sparse(source):
        return SeedData(source)
    if hasattr(source, "__array__"):
        columns = [str(name) for name in getattr(source, "columns", ())]
        return SeedData(to_numpy(source), columns=columns or None)
    if isinstance(source, DataLoader):
        raise InputError("the seeds are a DataLoader.", "Pass its .dataset.")
    if isinstance(source, IterableDataset):
        items: list[Any] = []
        for item in source:
            items.append(item)
            check_size((len(items), np.size(_input_and_label(item)[0])), 4, "the data set")
        source = items
    is_indexable = hasattr(source, "__len__") and hasattr(source, "__getitem__")
    if isinstance(source, Mapping) or not is_indexable:
        raise InputError(f"the seeds are a {type(source).__name__}.", _FORMS_HINT)
    return _from_items(source, progress)


def _from_items(items: Any, progress: Progress) -> SeedData:
    """Return the seeds in a data set that can be indexed.

    Images are not kept, so that they are never all in memory. Each is fetched once for its label,
    if it has one, and again if it is chosen as a seed.
    """
    if not (count := len(items)):
        raise InputError("there are no seeds.", _FORMS_HINT)
    check_size((count,), 1, "the data set")
    first, label = _input_and_label(_fetch(items, 0))
    are_rows = isinstance(first, list | tuple) or len(getattr(first, "shape", ())) == 1
    if not are_rows and label is None:
        return SeedData(_LazyInputs(items))
    rows, labels = [], []
    for row in range(count):
        progress("Reading the data set", row, count)
        x, y = _input_and_label(_fetch(items, row))
        labels.append(_one_label(y))
        if are_rows:
            rows.append(to_numpy(x))
    try:
        y = None if label is None else _stacked(labels)
        return SeedData(np.stack(rows) if are_rows else _LazyInputs(items), y)
    except ValueError:
        raise InputError(
            "the seeds, or their labels, differ in shape.", "Give each the same number of values."
        ) from None


def _labels_array(labels: Any) -> Array:
    """Return the `y` of `(x, y)` as an array with a row for each seed."""
    is_list = isinstance(labels, list | tuple) or (
        isinstance(labels, np.ndarray) and labels.dtype == object and labels.ndim == 1
    )
    first = labels[0] if is_list and len(labels) else None
    try:
        if isinstance(first, Mapping | Image.Image) or len(getattr(first, "shape", ())) > 1:
            return _stacked(list(map(_one_label, labels)))
        with suppress(ValueError):
            return to_numpy(labels)
        return _stacked(list(map(to_numpy, labels)))
    except ValueError:
        raise InputError(
            "the labels differ in shape.", "Give each the same number of values."
        ) from None


def _one_label(label: Any) -> Any:
    """Return one seed's label as an array or, if it is a dict, with arrays for its tensors."""
    if not isinstance(label, Mapping):
        return to_numpy(label)
    for key, value in label.items():
        # torchvision's `BoundingBoxes` know their format, and an array would not.
        form = getattr(getattr(value, "format", None), "name", "XYXY")
        if form != "XYXY":
            raise InputError(
                f"the labels' '{key}' have the format {form}.",
                'Convert them with torchvision\'s ConvertBoundingBoxFormat("XYXY").',
            )
    return {k: to_numpy(v) if isinstance(v, torch.Tensor) else v for k, v in label.items()}


def _stacked(labels: Sequence[Any]) -> Array:
    """Return labels as one array. Raise `ValueError` if they differ in shape, and must not.

    It holds objects if they are dicts, images of several sizes, or lists of several lengths.
    """
    if all(isinstance(label, Mapping) for label in labels):
        return np.fromiter(labels, object)
    if len(set(map(np.shape, labels))) > 1 and min(map(np.ndim, labels)) > 1:
        planes = (each[0] if each.shape[:-2] == (1,) else each for each in labels)
        return np.fromiter(planes, object)
    are_lists = (each.ndim == 1 and (each.dtype.kind in "Uiu" or not each.size) for each in labels)
    if len(set(map(np.shape, labels))) > 1 and all(are_lists):
        return np.fromiter(labels, object)
    return np.stack(labels)


def _fetch(items: Any, row: int) -> Any:
    """Return one item of the user's data set. If the data set raises, raise `InputError`."""
    try:
        return items[row]
    except PLUGIN_ERRORS as error:
        raise InputError(
            f"the data set raised for item {row}. {describe(error)}", "Fix it, or leave it out."
        ) from error


def _input_and_label(item: Any) -> tuple[Any, Any]:
    """Split an item of a data set into its input and its label, which may be None."""
    if isinstance(item, Mapping):
        input_key = next((key for key in _INPUT_KEYS if key in item), None)
        label_key = next((key for key in _LABEL_KEYS if key in item), None)
        if input_key is None or (label_key is None and len(item) > 1):
            raise InputError(
                f"an item of the data set has the keys {', '.join(map(str, item))}.",
                "Make it return (input, label), or call them 'image' and 'label'.",
            )
        return item[input_key], None if label_key is None else item[label_key]
    # A sequence of numbers is one row of values, and not a pair.
    if isinstance(item, tuple | list) and item and not isinstance(item[0], int | float):
        return item[0], item[1] if len(item) > 1 else None
    return item, None


class _LazyInputs(Sequence[Any]):
    """The inputs of a data set without their labels. Each is fetched when it is asked for."""

    def __init__(self, items: Any) -> None:
        self._items = items

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, row: Any) -> Any:
        return _input_and_label(_fetch(self._items, row))[0]
