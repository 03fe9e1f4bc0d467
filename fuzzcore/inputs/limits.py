"""The limits on the size of the seeds, and on how far a small file may expand."""

import math
from pathlib import Path

from fuzzcore.errors import InputError
from fuzzcore.util.parsing import shape_text

_MAX_SEEDS = 10_000_000
#: The most values in one seed. An 8K colour frame has fewer.
_MAX_VALUES = 2**27
#: The most columns in a table. Each has a name and bounds of its own.
_MAX_FEATURES = 2**20
#: The most bytes for all seeds in memory, or for one array in a file.
_MAX_BYTES = 2**34
#: The most scores for all seeds, if the model returns bare labels that are made into one-hot rows.
_MAX_ONE_HOT = 2**28
#: Any file may expand to this many bytes, since masks and sparse features compress very well.
#: The copies that a campaign makes of that much still fit in 4 GB.
_ALWAYS_ALLOWED = 2**28
#: Beyond that, a file may expand to this many times its own size.
_MAX_EXPANSION = 100


def check_size(shape: tuple[int, ...], itemsize: int, what: object) -> None:
    """Raise unless an array of seeds is within the limits. Call this before allocating the array.

    Args:
        shape: `(seeds, *shape of one seed)`, as a file's header declares it.
        itemsize: The bytes in one value.
        what: What messages call the array's source, such as its path.

    Raises:
        InputError: There are too many seeds, too many values in one seed, or too many bytes.
    """
    count = shape[0] if shape else 1
    values = math.prod(shape[1:])
    if count > _MAX_SEEDS:
        raise InputError(
            f"{what} has {count:,} seeds, and the limit is {_MAX_SEEDS:,}.", "Save a part of them."
        )
    if values > _MAX_VALUES:
        raise InputError(
            f"each seed in {what} is {shape_text(shape[1:])}, "
            f"and the limit is {_MAX_VALUES:,} values.",
            "Bring them to the model's size: for image files, with --size.",
        )
    if (size := count * values * itemsize) > _MAX_BYTES:
        raise InputError(
            f"the {count:,} seeds in {what} would take {size / 2**30:,.1f} GiB, "
            f"and the limit is {_MAX_BYTES // 2**30}.",
            "Save fewer of them. For image files, --max-seeds or a smaller --size will do.",
        )


def check_features(shape: tuple[int, ...]) -> None:
    """Raise unless a table of `(rows, features)` is within the limits once it is float32."""
    if shape[1] > _MAX_FEATURES:
        raise InputError(
            f"each seed has {shape[1]:,} features, and the limit is {_MAX_FEATURES:,}.",
            "Save one seed in each row. Save images as NxHxW or NxHxWxC.",
        )
    check_size(shape, 4, "SEEDS")


def check_one_hot(rows: int, classes: int) -> None:
    """Raise unless this many bare labels can each be given a score for every class."""
    if rows * classes > _MAX_ONE_HOT:
        raise InputError(
            f"the labels go up to class {classes - 1:,}, for {rows:,} seeds. The limit for classes "
            f"times seeds is {_MAX_ONE_HOT:,}.",
            "Number the classes from 0 without gaps, or use fewer seeds with --max-seeds.",
        )


def check_expansion(
    size: int, path: Path, hint: str = "Save fewer seeds, or save them in full with numpy.savez."
) -> None:
    """Raise if a small file would take far more memory than its size suggests.

    Args:
        size: The bytes that the file's contents would take in memory, as its headers declare them.
        path: The file.
        hint: What the error advises.

    Raises:
        InputError: `size` is above 256 MiB, and also above 100 times the size of the file.
    """
    on_disk = path.stat().st_size
    if size > max(_ALWAYS_ALLOWED, _MAX_EXPANSION * on_disk):
        raise InputError(
            f"{path} has {on_disk:,} bytes, but would expand to {size / 2**30:,.2f} GiB. The limit "
            f"is {_ALWAYS_ALLOWED // 2**20} MiB, or {_MAX_EXPANSION} times a file's size if that "
            "is more.",
            hint,
        )
