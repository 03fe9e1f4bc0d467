"""What a reader of SEEDS is given, and what it gives back."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from fuzzcore.inputs import limits, text
from fuzzcore.inputs.features import Feature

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
    check_size = staticmethod(limits.check_size)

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
