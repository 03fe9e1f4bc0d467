"""From what a reader returns to the seeds of a campaign."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from fuzzcore.errors import InputError, log
from fuzzcore.inputs import arrays, images
from fuzzcore.inputs.arrays import RoundedColumn, require_in_range, rounded_columns
from fuzzcore.inputs.features import Feature
from fuzzcore.inputs.images import Fit
from fuzzcore.inputs.reader import Array, SeedData, check_size
from fuzzcore.inputs.space import EIGHT_BIT, FeatureSpace, InputKind, Space, UnitSpace
from fuzzcore.util.parsing import shape_text
from fuzzcore.util.paths import short_names
from fuzzcore.util.result import Progress, no_progress


@dataclass(frozen=True)
class PrepareOptions:
    """What the user and the model ask of the seeds' inputs."""

    max_seeds: int | None = None
    features: Sequence[Feature] | None = None
    #: How the user wants images resized and cropped. Without that, the model's own way applies.
    fit: Fit = field(default_factory=Fit)
    model_fit: Fit = field(default_factory=Fit)
    #: One input as the model takes it, channels first. None stands for a free dimension.
    shape: tuple[int | None, ...] | None = None
    progress: Progress = no_progress


@dataclass(frozen=True)
class PreparedInputs:
    """The inputs of the chosen seeds."""

    space: Space
    #: `[seeds, *shape]`, in stored form.
    compact: Array
    #: Each seed's row in SEEDS, and its name there.
    rows: NDArray[np.int64]
    names: list[str] | None
    #: The columns that float32 has rounded. Only a model that takes float32 anyway may get them.
    rounded: Sequence[RoundedColumn] = ()


def prepare(data: SeedData, options: PrepareOptions, classes: Array | None) -> PreparedInputs:
    """Choose the seeds, decide what kind of input they are, and bring them into stored form.

    With each row's class in `classes`, --max-seeds takes equally many of each class.
    """
    x, rounded = data.x, list[RoundedColumn]()
    rows = _even_subset(len(x), classes, options.max_seeds or len(x))
    if isinstance(x, np.ndarray) and x.ndim == 2:
        columns = _column_names(x.shape[1], data.columns, options.features)
        require_in_range(x, columns)
        rounded = rounded_columns(x, columns)
        x = x.astype(np.float32, copy=False) if x.dtype.kind == "f" else x
    space, compact = _inputs(replace(data, x=x), rows, options)
    names = None if data.names is None else short_names([str(data.names[row]) for row in rows])
    return PreparedInputs(space, compact, rows, names, rounded)


def _column_names(
    width: int, columns: Sequence[str] | None, features: Sequence[Feature] | None = None
) -> Sequence[str]:
    if features and len(features) == width:
        return [feature.name for feature in features]
    return columns or [f"x{number}" for number in range(width)]


def _inputs(
    data: SeedData, rows: NDArray[np.int64], options: PrepareOptions
) -> tuple[Space, Array]:
    x, fit = data.x, options.fit or options.model_fit
    if isinstance(x, np.ndarray) and x.ndim == 2:
        is_unit = x.dtype == np.uint8 or (x.min() >= 0 and x.max() <= 1 and (x % 1).any())
        if not (options.features or data.columns):
            x = arrays.unflatten_images(x, options.shape) if is_unit or x.dtype.kind != "f" else x
        if x.ndim == 2 and options.fit:
            raise InputError(
                "the seeds are rows of values, and only images can be resized or cropped.",
                "Leave --size, --resize and --crop out.",
            )
        if x.ndim == 2 and (options.features or data.columns or not is_unit):
            return _table(x.astype(np.float32, copy=False), rows, data.columns, options.features)
        if x.ndim == 2:
            return _unit(x[rows], "table")
    if options.features:
        raise InputError("--features is for tables, and the seeds are images.", "Leave it out.")
    shape = options.shape if options.shape and len(options.shape) == 3 else (None,) * 3
    if isinstance(x, np.ndarray):
        x = arrays.as_images(x)
        if not fit:
            check_size((len(rows), *x.shape[1:]), x.itemsize, "SEEDS")
            return _unit(x[rows])
    return _unit(load_images(x, rows.tolist(), fit, shape, options.progress))


def _table(
    x: Array,
    rows: NDArray[np.int64],
    columns: Sequence[str] | None,
    given: Sequence[Feature] | None,
) -> tuple[Space, Array]:
    """The space comes from all rows, so that a subset does not narrow the bounds."""
    names = _column_names(x.shape[1], columns)
    space = FeatureSpace.of_rows(given or list(map(Feature, names)), x)
    if not given:
        log.info(
            f"the features, as the seeds show them: {space.overview()}.\n"
            "To set bounds, or to mark a feature as categorical or frozen, pass --features."
        )
    return space, x[rows]


def _unit(x: Array, kind: InputKind = "image") -> tuple[Space, Array]:
    """8-bit data keeps its grid, also when it was saved already divided by 255."""
    if x.dtype.kind == "f" and arrays.is_on_grid(x):
        x = arrays.to_levels(x)
    levels = None if x.dtype.kind == "f" else EIGHT_BIT
    return UnitSpace(x.shape[1:], levels, kind), np.ascontiguousarray(x)


def _even_subset(count: int, labels: Array | None, wanted: int) -> NDArray[np.int64]:
    """Rows in file order: the first few of each class or, without classes, evenly spaced ones."""
    if labels is None or wanted >= count:
        wanted = min(wanted, count)
        return np.arange(wanted, dtype=np.int64) * count // wanted
    by_class = np.argsort(labels, kind="stable")
    rank = np.empty(count, np.int64)
    rank[by_class] = np.arange(count) - np.searchsorted(labels[by_class], labels[by_class])
    return np.sort(np.argsort(rank, kind="stable")[:wanted])


def load_images(
    items: Sequence[Any] | Array,
    rows: Sequence[int],
    fit: images.Fit,
    shape: tuple[int | None, ...],
    progress: Progress,
) -> Array:
    """`[rows, channels, height, width]`: uint8, unless every image is finer than that.

    `shape` is what the model takes. Without a `fit`, images are stretched to that.
    """
    stack, first, (channels, height, width) = torch.empty(0), "", shape
    for place, row in enumerate(rows):
        progress("Reading images", place, len(rows))
        item = items[row]
        name = os.fspath(item) if isinstance(item, str | os.PathLike) else f"row {row}"
        image = _image(item, row)
        if not fit and height and width and image.shape[1:] != (height, width):
            fit = images.Fit(size=(height, width))
            log.info(
                f"images are stretched to the model's {height}x{width}. See --resize and --crop."
            )
        image = images.with_channels(fit(image, name), channels)
        if not place:
            check_size((len(rows), *image.shape), image.element_size(), "SEEDS")
            stack, first = image.new_empty((len(rows), *image.shape)), name
        if image.shape[1:] != stack.shape[2:] or {len(image), stack.shape[1]} - {1, 3, len(image)}:
            raise InputError(
                f"the images differ in size: {first} is {shape_text(tuple(stack.shape[1:]))}, "
                f"and {name} is {shape_text(tuple(image.shape))}.",
                "Pass the model's size: --size 224 stretches them, "
                "and --resize 256 --crop 224 keeps their shape.",
            )
        if len(image) > stack.shape[1]:  # the first in colour
            check_size((len(rows), *image.shape), stack.element_size(), "SEEDS")
            stack = stack.repeat(1, len(image), 1, 1)
        if stack.dtype != image.dtype:
            stack, image = _in_levels(stack), _in_levels(image)
        stack[place] = image
    return stack.numpy()


def _image(item: object, row: int) -> Tensor:
    if isinstance(item, Image.Image):
        image = images.from_pillow(item, f"in row {row}")
    elif isinstance(item, str | os.PathLike):
        image = images.decode(item)
    else:
        array = arrays.as_images(arrays.check_array(arrays.to_numpy(item)[None], row))[0]
        image = torch.from_numpy(np.array(array))
    if image.is_floating_point() and arrays.is_on_grid(image.numpy()):
        return _in_levels(image)
    return image


def _in_levels(image: Tensor) -> Tensor:
    if not image.is_floating_point():
        return image
    return image.nan_to_num().mul_(EIGHT_BIT).round_().clamp_(0, EIGHT_BIT).byte()
