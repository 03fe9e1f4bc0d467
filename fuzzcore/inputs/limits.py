"""How large the seeds may be. Each limit is checked before the memory is spent."""

import math
from pathlib import Path

from fuzzcore.errors import InputError
from fuzzcore.units import shape_text

MOST_SEEDS = 10_000_000
#: Of an image file, before it is resized.
MOST_PIXELS = 2**28
#: Of one seed: more than an 8K colour frame has.
MOST_VALUES = 2**27
#: Of all seeds in memory, and of an array in a file.
MOST_BYTES = 2**34
MOST_TEXT_BYTES = 2**31


def check_size(shape: tuple[int, ...], itemsize: int, what: object) -> None:
    """Raise InputError unless an array of seeds with this shape is within the limits."""
    count, values = shape[0] if shape else 1, math.prod(shape[1:])
    if count > MOST_SEEDS:
        raise InputError(
            f"{what} has {count:,} seeds, and the limit is {MOST_SEEDS:,}.", "Save a part of them."
        )
    if values > MOST_VALUES:
        raise InputError(
            f"each seed in {what} is {shape_text(shape[1:])}, "
            f"and the limit is {MOST_VALUES:,} values.",
            "Bring them to the model's size: for image files, with --size.",
        )
    if (size := count * values * itemsize) > MOST_BYTES:
        raise InputError(
            f"the {count:,} seeds in {what} would take {size / 2**30:,.1f} GiB, "
            f"and the limit is {MOST_BYTES // 2**30}.",
            "Save fewer of them. For image files, --max-seeds or a smaller --size will do.",
        )


def check_text_size(path: Path) -> None:
    if (size := path.stat().st_size) > MOST_TEXT_BYTES:
        raise InputError(
            f"{path} has {size / 2**30:,.1f} GiB, and the limit for text is "
            f"{MOST_TEXT_BYTES // 2**30}.",
            "Save a part of it, or save the seeds as .npz.",
        )
