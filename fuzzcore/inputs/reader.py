"""The contract for plugins that read SEEDS."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from fuzzcore.inputs import limits, text
from fuzzcore.inputs.features import Feature
from fuzzcore.inputs.limits import check_size as check_size

Array = NDArray[Any]


@dataclass(frozen=True)
class SeedData:
    """What a `Reader` returns: the inputs as they were saved, with their labels and names.

    fuzzcore checks, scales and resizes the inputs afterwards, so a reader need not.

    Attributes:
        x: The inputs. An array holds rows of values as `[seeds, features]`, or images as
            `[seeds, height, width]`, with an optional axis of channels before or after the height
            and width. A sequence holds images as paths, Pillow images or arrays, and only the
            items that are chosen as seeds are fetched. A structured array is a table whose fields
            may also hold labels and IDs. Of a SciPy sparse array, only the chosen rows are
            filled in.
        y: The labels: `[seeds]` class numbers or class names, `[seeds, classes]` one-hot rows, or
            `[seeds]` or `[seeds, outputs]` values for a regression. With None, the model's own
            answers are the labels.
        names: A name for each seed, such as its file's, to show with its findings.
        targets: `[seeds]`: for each seed, the class that a targeted attack is to reach.
        columns: The names of the features, if `x` is a table.
        groups: The columns that `SeedOptions.by` names, by their titles, each with one value for
            each row of `x`. Leave out a column that the source lacks, and fuzzcore reports it.
            Other columns are never read or stored, so they may be empty. Their titles are shown
            to a user who mistypes a name. `Columns.groups` returns such a mapping.
        label_form: How the labels were saved, as JSON, so that an export can write the same form.
            The task gets it too. docs/seeds.md lists the keys.
    """

    x: Array | Sequence[Any]
    y: Array | None = None
    names: Sequence[str] | None = None
    targets: Array | None = None
    columns: Sequence[str] | None = None
    groups: Mapping[str, Sequence[Any]] | None = None
    label_form: Mapping[str, Any] | None = None


@dataclass(frozen=True)
class SeedOptions:
    """What a `Reader` is given: the user's settings for the seeds, and helpers to read them.

    The helpers `read_text`, `plain`, `check_size` and `check_expansion` are static, so a loader can
    use them too.

    Attributes:
        label: The value of `--label`: the column, array or file that has the labels, or "none".
        features: The features that `--features` describes, or else the columns that the model
            knows by name, in their order.
        input_size: The number of values in one input, if the model or its first layer shows it.
        is_size_declared: Whether the model declares `input_size`, so that no other size will do.
        max_seeds: The value of `--max-seeds`. A reader still returns all rows.
        dropped: The columns that the model was fitted on but does not use. They are no labels.
        by: The columns by which the user groups the seeds, such as a camera or a site. Return them
            in `SeedData.groups`, and do not guess that one of them has the labels. A reader that
            ignores `by` still works, but its seeds cannot be grouped.
        is_by_optional: Whether the source may lack columns of `by`, as seeds that are added may.
        wants_text: Whether the task wants a single column of labels as text, with any empty cells.
    """

    label: str | None = None
    features: Sequence[Feature] | None = None
    input_size: int | None = None
    is_size_declared: bool = False
    max_seeds: int | None = None
    dropped: Sequence[str] = ()
    by: Sequence[str] = ()
    is_by_optional: bool = False
    wants_text: bool = False

    #: `read_text(path, role)` returns the contents of a text file in UTF-8, Windows-1252, or UTF-16
    #: with a byte-order mark, or raises `InputError`. `role` is what messages call the file, such
    #: as "seeds file".
    read_text = staticmethod(text.read_text)
    #: `plain(name)` returns the form in which names are compared: in lower case, and without the
    #: spaces, underscores and hyphens between words. So "Net worth" matches "net_worth".
    plain = staticmethod(text.plain)
    #: `check_size(shape, itemsize, what)` raises `InputError` if an array of seeds is too large to
    #: load. Call it before allocating the array. `shape` is `(seeds, *shape of one seed)`,
    #: `itemsize` is the bytes in one value, and `what` is what messages call the array's source.
    check_size = staticmethod(check_size)
    #: `check_expansion(size, path)` raises `InputError` if the file at `path` would take `size`
    #: bytes in memory, and that is above 256 MiB and also above 100 times the file's own size.
    check_expansion = staticmethod(limits.check_expansion)

    @property
    def wants_labels(self) -> bool:
        """Whether to read labels. False if the user passed `--label none`."""
        return (self.label or "").lower() != "none"


class Reader(ABC):
    """Base class for plugins that read one form of SEEDS, such as a file format.

    Return an instance from the hook `fuzzcore_readers`. The first reader that accepts a source
    reads it, and the readers of later plugins are asked first.

    Attributes:
        form: How messages show this form of SEEDS, such as "FILE.npz".
    """

    form: str

    @abstractmethod
    def accepts(self, source: str) -> bool:
        """Return whether `source` is written in this reader's form.

        Args:
            source: SEEDS as the user typed it. The file need not exist.
        """

    @abstractmethod
    def read(self, source: str, options: SeedOptions) -> SeedData:
        """Read the seeds.

        Args:
            source: SEEDS as the user typed it. `accepts` has returned True for it.
            options: The user's settings for the seeds.

        Returns:
            All inputs in the source, with their labels. fuzzcore applies `--max-seeds` itself.

        Raises:
            InputError: The source is missing, damaged or ambiguous.
        """
