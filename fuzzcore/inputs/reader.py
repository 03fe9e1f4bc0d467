"""What a reader of SEEDS is given and returns, and how large the seeds may be."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from fuzzcore.errors import InputError
from fuzzcore.inputs import text
from fuzzcore.inputs.features import Feature
from fuzzcore.util.parsing import shape_text

MOST_SEEDS = 10_000_000
#: Of an image file, before it is resized.
MOST_PIXELS = 2**28
#: Of one seed: more than an 8K colour frame has.
MOST_VALUES = 2**27
#: Of all seeds in memory, and of an array in a file.
MOST_BYTES = 2**34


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


Array = NDArray[Any]


@dataclass(frozen=True)
class SeedData:
    """Inputs as they were saved, with what else the source knows of them."""

    #: An array, or a sequence of images: paths, Pillow images or arrays. Only those of a sequence
    #: that are chosen as seeds are asked for.
    x: Array | Sequence[Any]
    #: Class numbers, class names or values.
    y: Array | None = None
    names: Sequence[str] | None = None
    #: For each seed, the class that a targeted attack is to reach.
    targets: Array | None = None
    #: The names of the features, in a table.
    columns: Sequence[str] | None = None


@dataclass(frozen=True)
class SeedOptions:
    """What the user and the model say about the seeds, and the means to read them safely."""

    #: --label: the column or the file that has the labels, or "none".
    label: str | None = None
    #: --features, in the model's order.
    features: Sequence[Feature] | None = None
    #: The number of values in one input, if the model tells.
    input_size: int | None = None

    read_text = staticmethod(text.read_text)
    plain = staticmethod(text.plain)
    check_size = staticmethod(check_size)

    @property
    def wants_labels(self) -> bool:
        return (self.label or "").lower() != "none"


class Reader(ABC):
    """One form of SEEDS."""

    #: How the form is written, for messages: "FILE.npz".
    form: str

    @abstractmethod
    def accepts(self, source: str) -> bool:
        """Whether `source` is written in this form. The file need not exist."""

    @abstractmethod
    def read(self, source: str, options: SeedOptions) -> SeedData:
        """Read the seeds, or raise `InputError`."""
