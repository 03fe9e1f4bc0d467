"""Turns what a reader returns into the inputs of a campaign's seeds.

`prepare` chooses the rows for `--max-seeds`, and decides on the input space:

- Rows of values are a table, in which each column has its own bounds. But if the columns have no
  names, and hold 8-bit data or fractions in 0..1, all columns get the bounds 0 and 1. Rows without
  column names may also be flattened images, if the model takes those.
  Counts and flags that are saved as uint8 are features, and not 8-bit data.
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
from fuzzcore.inputs.letterbox import Letterbox
from fuzzcore.inputs.limits import check_features, check_size
from fuzzcore.inputs.pixels import look_like_pixels
from fuzzcore.inputs.placement import Placement
from fuzzcore.inputs.reader import Array, SeedData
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
    #: Whether images are letterboxed where neither `fit` nor `model_fit` says how to size them.
    letterboxes: bool = False
    #: The height and width of a campaign's earlier seeds, to which new ones are padded.
    earlier_size: tuple[int, int] | None = None
    #: Whether `features` are the model's own, so that they do not rule out images.
    has_model_features: bool = False
    #: Whether the user gave `--mean` or `--std`.
    is_normalised: bool = False
    #: Whether the model looks its inputs up in a table, so that bytes are indices and not pixels.
    takes_indices: bool = False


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
    #: For images: where each lies in the input, or None where that is not known.
    placements: Sequence[Placement | None] = ()


def prepare(data: SeedData, options: PrepareOptions, classes: Array | None) -> PreparedInputs:
    """Choose the seeds, decide what kind of input they are, and bring them into stored form.

    If `classes` gives each row's class, --max-seeds takes equally many of each class, as far as
    each has enough rows.
    """
    x, rounded, placements = data.x, list[arrays.RoundedColumn](), list[Placement | None]()
    count = np.shape(x)[0] if arrays.is_sparse(x) else len(x)
    rows = _choose_rows(count, classes, options.max_seeds or count)
    if arrays.is_sparse(x):
        x, first_rows = arrays.dense_rows(x, rows), np.arange(len(rows))
        space, compact, rounded = _prepare_rows(x, first_rows, data.columns, options)
    elif isinstance(x, np.ndarray) and x.ndim == 2:
        space, compact, rounded = _prepare_rows(x, rows, data.columns, options)
    else:
        space, compact, placements = _prepare_images(x, rows, options)
    names = None if data.names is None else short_names([str(data.names[row]) for row in rows])
    return PreparedInputs(space, compact, rows, names, rounded, placements)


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
    x: Array, rows: NDArray[np.int64], titles: Sequence[str] | None, options: PrepareOptions
) -> tuple[Space, Array, list[arrays.RoundedColumn]]:
    """Return the input space for the 2-D array `x`, and the chosen `rows` in stored form.

    The third result lists the columns that float32 rounds. `titles` are the names in SEEDS.
    """
    features, low, high = options.features, x.min(), x.max()
    is_float, is_byte = x.dtype.kind == "f", x.dtype == np.uint8
    takes_unit = options.has_model_features and {(f.low, f.high) for f in features or ()} == {
        (0, 1)
    }
    if is_byte and high > 1 and takes_unit and look_like_pixels(x):
        features = None
    is_named = bool(features or titles)
    if not is_named and (not is_float or arrays.is_unit_range(low, high)):
        images = arrays.unflatten_images(x, options.shape)
        if images.ndim > 2:
            images = images.astype(np.float32, copy=False) if is_float else images
            return *_prepare_images(images, rows, options)[:2], []
    if options.fit:
        raise InputError(
            "the seeds are rows of values, and only images can be resized or cropped.",
            "Leave --size, --resize and --crop out.",
        )
    if is_byte and not (is_named or options.takes_indices) and look_like_pixels(x):
        log.info(
            "the seeds are taken for 8-bit images, and divided by 255.\n"
            "If they are features in their own units, save them as int16, or pass --features."
        )
        return *_in_unit_space(x[rows], "table"), []
    is_unit = not is_named and is_float and arrays.is_unit_range(low, high)
    if is_unit and (low < 0 or high > 1):  # Only 8-bit data shows that the excess is rounding.
        is_unit = arrays.is_on_grid(x)
        x = x.clip(0, 1) if is_unit else x
    is_unit = is_unit and arrays.has_fractions(x)
    if is_unit and x.dtype == np.float32:
        return *_in_unit_space(x[rows], "table"), []
    check_features(x.shape)
    columns = titles or [f"x{number}" for number in range(x.shape[1])]
    if features and len(features) == x.shape[1]:
        columns = [feature.name for feature in features]
    arrays.require_in_range(x, columns)
    rounded = arrays.rounded_columns(x, columns)
    x = x.astype(np.float32, copy=False)
    if is_unit:
        return *_in_unit_space(x[rows], "table"), rounded
    # The space comes from all rows, so that --max-seeds does not narrow the bounds.
    space = FeatureSpace.of_rows(features or list(map(Feature, columns)), x)
    if not features or (options.has_model_features and any(f.kind is None for f in features)):
        note = f"the features, as the seeds show them: {space.overview()}.\n"
        note += "To set bounds, or to mark a feature as categorical or frozen, pass --features."
        if is_byte and high > 1 and not is_named:
            note += " If they are pixels, divide them by 255."
        log.info(note)
    return space, x[rows], rounded


def _prepare_images(
    x: Array | Sequence[Any], rows: NDArray[np.int64], options: PrepareOptions
) -> tuple[Space, Array, list[Placement | None]]:
    """Return the space of some images, the chosen images in stored form, and their placements."""
    if options.features and not options.has_model_features:
        raise InputError("--features is for tables, and the seeds are images.", "Leave it out.")
    if options.features and not options.is_normalised:
        _require_unit_bounds(options.features)
    fit, shape = options.fit or options.model_fit, options.shape or ()
    # A model that pads by itself takes padded files too, such as an export.
    expects_padding = fit.pads
    if options.letterboxes and not fit:
        fit = _usual_letterbox(shape, options.earlier_size)
    if isinstance(x, np.ndarray):
        x = arrays.as_images(x)
        if not fit:
            check_size((len(rows), *x.shape[1:]), x.itemsize, "SEEDS")
            size = x.shape[2], x.shape[3]
            return *_in_unit_space(x[rows], "image"), [Placement(size, size, size)] * len(rows)
    least = options.earlier_size or (1, 1)
    stack = load_images(x, rows.tolist(), fit, shape, options.progress, least)
    if stack.is_padded and not expects_padding:
        height, width = stack.images.shape[2:]
        log.info(
            f"images keep their proportions, and are padded to {height}x{width}. "
            "If the model was trained on stretched images, pass --size."
        )
    is_padded = stack.is_padded or expects_padding
    return *_in_unit_space(
        stack.images, "image", is_padded, expects_padding and not fit.result
    ), stack.placements


def _usual_letterbox(shape: tuple[int | None, ...], earlier: tuple[int, int] | None) -> Letterbox:
    """Return the letterbox for a model that takes this shape, or else for the `earlier` size."""
    _, height, width = shape if len(shape) == 3 else (None, None, None)
    return Letterbox((height, width)) if height and width else Letterbox(earlier, enlarges=False)


def _require_unit_bounds(features: Sequence[Feature]) -> None:
    """Raise unless a model whose inputs have these bounds takes pixels in 0..1."""
    low = min(feature.low or 0 for feature in features)
    high = max(1 if feature.high is None else feature.high for feature in features)
    if not arrays.is_unit_range(low, high):
        raise InputError(
            f"the model takes values from {low:g} to {high:g}, and images reach it in 0..1.",
            "Give its scaling as --mean and --std. For 0..255, that is --std 1/255.",
        )


def _in_unit_space(x: Array, kind: InputKind, *padding: bool) -> tuple[Space, Array]:
    """Return the 0..1 input space for `x`, and `x` in stored form.

    `x` holds uint8 levels or floats in 0..1. Floats that are all multiples of 1/255 become levels.
    `padding` are the last arguments of `UnitSpace`.
    """
    if x.dtype.kind == "f" and arrays.is_on_grid(x):
        x = arrays.to_levels(x)
    levels = None if x.dtype.kind == "f" else EIGHT_BIT
    return UnitSpace(x.shape[1:], levels, kind, *padding), np.ascontiguousarray(x)
