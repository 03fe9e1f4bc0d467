"""Reading the user's masks: bringing them into the input, and their values into class numbers."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import fuzzcore
from fuzzcore_plugins.tasks.segmentation.masks import MOST_CLASSES, NONE

#: The usual value for ignored pixels, and also for the object in a binary mask.
WHITE = 255
_NO_LABELS = "To take the model's own answers as labels, pass --label none."


class Coding(NamedTuple):
    """What the values in the user's masks mean."""

    #: The value for each class number, or None for a class that has none.
    values: list[int | None]
    #: The value for ignored pixels, if there is one.
    ignore: int | None


def read_masks(
    labels: NDArray[Any],
    placements: Sequence[fuzzcore.Placement],
    options: fuzzcore.TaskOptions,
    first: int,
) -> tuple[NDArray[np.int16], Coding]:
    """Return `[seeds, height, width]` class numbers, and how the user's values stand for them."""
    placed = [
        place.mask(_checked(mask, place, row), NONE)
        for row, (mask, place) in enumerate(zip(labels, placements, strict=True))
    ]
    coding = _coding([set(np.unique(mask).tolist()) - {NONE} for mask in placed], options, first)
    # A negative value has become `NONE`, which takes the table's last entry.
    table = np.full(max(mask.max() for mask in placed) + 2, NONE, np.int16)
    for number, value in enumerate(coding.values):
        if value is not None and value != coding.ignore and value < len(table) - 1:
            table[value] = number
    return np.stack([table[mask] for mask in placed]), coding


def categories_of(form: Mapping[str, Any]) -> dict[int, str]:
    """Return the name of each value that the masks' files declare."""
    return {int(value): str(name) for value, name in form.get("categories", ())}


def with_background(names: list[str] | None) -> list[str] | None:
    """Return the classes' names. A single name is that of the object in a binary mask."""
    return ["background", *names] if names and len(names) == 1 else names


def _checked(mask: Any, place: fuzzcore.Placement, row: int) -> NDArray[np.int32]:
    """Return one mask as whole numbers. Negative ones, which can be no class, become `NONE`."""
    if isinstance(mask, dict):
        raise fuzzcore.InputError(
            "the labels are boxes, and a segmenter needs masks.",
            f"Pass --label a folder of masks, or --task detection. {_NO_LABELS}",
        )
    array, what = np.asarray(mask), f"the mask of {place.name or f'seed {row}'}"
    if array.shape in ((1, *place.source), (*place.source, 1)):
        array = array.reshape(place.source)
    if array.ndim != 2 or array.dtype.kind not in "buif":
        raise fuzzcore.InputError(
            f"{what} has {array.dtype} values of the shape {array.shape}.",
            "Label each image with one class number for each pixel, not with colours or one-hot "
            f"channels. {_NO_LABELS}",
        )
    if array.shape != place.source:
        raise fuzzcore.InputError(
            f"{what} is {array.shape[0]}x{array.shape[1]}, and the image is "
            f"{place.source[0]}x{place.source[1]}.",
            "Save each mask at the size of its image. fuzzcore resizes the two together.",
        )
    is_whole = array.dtype.kind != "f" or (np.isfinite(array) & (array == array.round())).all()
    if not is_whole or int(array.max()) >= 2**16:
        raise fuzzcore.InputError(
            f"{what} has values that are no class numbers.",
            "Save whole numbers below 65,536, and resize masks only by the nearest neighbour.",
        )
    return np.asarray(array.astype(np.int64).clip(NONE), np.int32)


def _coding(found: Sequence[set[int]], options: fuzzcore.TaskOptions, first: int) -> Coding:
    """Work out what the values mean, given those that each mask has."""
    earlier, present = options.earlier_form, set().union(*found)
    ignore, values = options.ignore, earlier.get("values")
    names, categories = with_background(options.classes.names), categories_of(options.label_form)
    if ignore is None and values:
        ignore = earlier["ignore"]
    elif ignore is None and present <= {0, WHITE} and WHITE in present:
        values = [0, WHITE]
    elif ignore is None and max([*present, len(names or ()) - 1 + first]) <= WHITE:
        is_class = WHITE in categories and options.classes.find(categories[WHITE]) is not None
        ignore = None if is_class or len(names or ()) + first > WHITE else WHITE
    has_both = any({1, WHITE} <= each for each in found)
    is_binary = len(values) == 2 if values else present <= {0, 1, WHITE}
    if options.ignore is None and ignore in present and is_binary and not has_both:
        raise fuzzcore.InputError(
            f"some masks have the value 1 and others {ignore}, so {ignore} may mark the object or "
            "pixels to ignore.",
            f"Save all masks in one way. To ignore those pixels, pass --ignore {ignore}.",
        )
    present -= {ignore}
    if names and categories and values != [0, WHITE]:
        values = _values_by_name(present, categories, fuzzcore.ClassNames(names))
    elif not values:
        values = list(range(first, min(max([first + 1, *present]) + 1, MOST_CLASSES)))
    if unknown := sorted(present - set(values)):
        raise fuzzcore.InputError(
            f"the masks have the value {unknown[0]}, which stands for no class"
            + (" in the campaign's first masks." if earlier else "."),
            f"If it marks pixels to leave out, pass --ignore {unknown[0]}.",
        )
    return Coding(list(values), None if ignore is None or ignore < 0 else ignore)


def _values_by_name(
    present: set[int], categories: Mapping[int, str], classes: fuzzcore.ClassNames
) -> list[int | None]:
    """Return the value for each of the model's classes, going by the names of both."""
    values: list[int | None] = [None] * len(classes.names or ())
    for value in [*sorted(present), *sorted(categories.keys() - present)]:
        name = categories.get(value, str(value))
        number = classes.find(name)
        if number is not None and values[number] is None:
            values[number] = value
        elif value in present:
            raise fuzzcore.InputError(
                f"the masks' class '{name}' has no class of its own among the model's.",
                "List the model's classes in its order with --classes, under the masks' names. "
                f"To leave those pixels out, pass --ignore {value}.",
            )
    return values
