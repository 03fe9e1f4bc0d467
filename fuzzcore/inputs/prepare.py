"""Turns what a reader returns into the inputs of a campaign's seeds.

`prepare` chooses the rows for `--max-seeds`, and decides on the input space:

- Rows of values are a table, in which each column has its own bounds. But if the columns have no
  names, and hold 8-bit data or fractions in 0..1, all columns get the bounds 0 and 1. Rows without
  column names may also be flattened images, if the model takes those.
- Anything else is a set of images, which are decoded, resized and cropped as needed.

8-bit data is stored as uint8 levels, also if it was saved divided by 255, so mutants keep its grid.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fuzzcore.errors import InputError, log
from fuzzcore.inputs import arrays, images
from fuzzcore.inputs.features import Feature
from fuzzcore.inputs.image_stack import load_images
from fuzzcore.inputs.reader import Array, SeedData, check_size
from fuzzcore.inputs.space import EIGHT_BIT, FeatureSpace, InputKind, Space, UnitSpace
from fuzzcore.util.paths import short_names
from fuzzcore.util.result import Progress, no_progress


@dataclass(frozen=True)
class PrepareOptions:
    """What the user and the model ask of the seeds' inputs."""

    max_seeds: int | None = None
    #: A table's features, from `--features` or from the model.
    features: Sequence[Feature] | None = None
    #: How the user wants images resized and cropped. If it is empty, `model_fit` applies.
    fit: images.Fit = field(default_factory=images.Fit)
    model_fit: images.Fit = field(default_factory=images.Fit)
    #: The shape of one input of the model, channels first. A size of None stands for any size.
    shape: tuple[int | None, ...] | None = None
    progress: Progress = no_progress
    #: Whether the labels are places in the images, which resizing or cropping would make wrong.
    has_placed_labels: bool = False


@dataclass(frozen=True)
class PreparedInputs:
    """The inputs of the chosen seeds."""

    space: Space
    #: `[seeds, *shape]`, in stored form: uint8 levels for 8-bit data, and otherwise float32.
    compact: Array
    #: Each seed's row in SEEDS, and its name there.
    rows: NDArray[np.int64]
    names: list[str] | None
    #: The columns that lose too much in float32. They are acceptable only if the model itself takes
    #: float32.
    rounded: Sequence[arrays.RoundedColumn] = ()


def prepare(data: SeedData, options: PrepareOptions, classes: Array | None) -> PreparedInputs:
    """Choose the seeds, decide what kind of input they are, and bring them into stored form.

    If `classes` gives each row's class, --max-seeds takes equally many of each class, as far as
    each has enough rows.
    """
    x, rounded = data.x, list[arrays.RoundedColumn]()
    rows = _choose_rows(len(x), classes, options.max_seeds or len(x))
    if isinstance(x, np.ndarray) and x.ndim == 2:
        columns = data.columns or [f"x{number}" for number in range(x.shape[1])]
        if options.features and len(options.features) == x.shape[1]:
            columns = [feature.name for feature in options.features]
        arrays.require_in_range(x, columns)
        rounded = arrays.rounded_columns(x, columns)
        is_named = bool(options.features or data.columns)
        space, compact = _prepare_rows(x, rows, columns, is_named, options)
    else:
        space, compact = _prepare_images(x, rows, options)
    names = None if data.names is None else short_names([str(data.names[row]) for row in rows])
    return PreparedInputs(space, compact, rows, names, rounded)


def _choose_rows(count: int, classes: Array | None, limit: int) -> NDArray[np.int64]:
    """Return the ascending indices of at most `limit` of `count` rows.

    With `classes`, these are the first few rows of each class. Otherwise they are evenly spaced.
    """
    limit = min(limit, count)
    if classes is None or limit == count:
        return np.arange(limit, dtype=np.int64) * count // limit
    by_class = np.argsort(classes, kind="stable")
    rank = np.empty(count, np.int64)  # A row's position among the rows of its class.
    rank[by_class] = np.arange(count) - np.searchsorted(classes[by_class], classes[by_class])
    return np.sort(np.argsort(rank, kind="stable")[:limit])


def _prepare_rows(
    x: Array,
    rows: NDArray[np.int64],
    columns: Sequence[str],
    is_named: bool,
    options: PrepareOptions,
) -> tuple[Space, Array]:
    """Return the input space for the 2-D array `x`, and the chosen `rows` in stored form.

    `is_named` says that SEEDS or the options name the columns, which makes the rows a table.
    """
    is_float = x.dtype.kind == "f"
    x = x.astype(np.float32, copy=False) if is_float else x
    is_unit = x.dtype == np.uint8 or (x.min() >= 0 and x.max() <= 1 and (x % 1).any())
    if not is_named and (is_unit or not is_float):
        x = arrays.unflatten_images(x, options.shape)
    if x.ndim > 2:
        return _prepare_images(x, rows, options)
    if options.fit:
        raise InputError(
            "the seeds are rows of values, and only images can be resized or cropped.",
            "Leave --size, --resize and --crop out.",
        )
    if is_unit and not is_named:
        return _in_unit_space(x[rows], "table")
    x = x.astype(np.float32, copy=False)
    # The space comes from all rows, so that --max-seeds does not narrow the bounds.
    space = FeatureSpace.of_rows(options.features or list(map(Feature, columns)), x)
    if not options.features:
        log.info(
            f"the features, as the seeds show them: {space.overview()}.\n"
            "To set bounds, or to mark a feature as categorical or frozen, pass --features."
        )
    return space, x[rows]


def _prepare_images(
    x: Array | Sequence[Any], rows: NDArray[np.int64], options: PrepareOptions
) -> tuple[Space, Array]:
    """Return the space of some images, and the chosen images in stored form."""
    if options.features:
        raise InputError("--features is for tables, and the seeds are images.", "Leave it out.")
    if isinstance(x, np.ndarray):
        x = arrays.as_images(x)
        if not (options.fit or options.model_fit):
            check_size((len(rows), *x.shape[1:]), x.itemsize, "SEEDS")
            return _in_unit_space(x[rows], "image")
    fit, shape = options.fit or options.model_fit, options.shape or ()
    stack = load_images(x, rows.tolist(), fit, shape, options.has_placed_labels, options.progress)
    return _in_unit_space(stack, "image")


def _in_unit_space(x: Array, kind: InputKind) -> tuple[Space, Array]:
    """Return the 0..1 input space for `x`, and `x` in stored form.

    `x` holds uint8 levels or floats in 0..1. Floats that are all multiples of 1/255 become levels.
    """
    if x.dtype.kind == "f" and arrays.is_on_grid(x):
        x = arrays.to_levels(x)
    levels = None if x.dtype.kind == "f" else EIGHT_BIT
    return UnitSpace(x.shape[1:], levels, kind), np.ascontiguousarray(x)
