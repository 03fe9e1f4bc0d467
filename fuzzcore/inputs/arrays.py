"""From arrays as users save them to seeds in fuzzcore's units. What is unclear is refused."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from fuzzcore.errors import InputError
from fuzzcore.inputs.labels import Task, read_labels, read_targets
from fuzzcore.inputs.space import EIGHT_BIT, FeatureSpace, Space, UnitSpace
from fuzzcore.units import shape_text

Array = NDArray[Any]


@dataclass(frozen=True)
class SeedData:
    """What a reader returns: inputs as they were saved, with labels and names if there are any."""

    x: Array
    y: Array | None = None
    names: Sequence[str] | None = None
    #: For each seed, the class that a targeted attack is to reach.
    targets: Array | None = None


class Reader(ABC):
    """One form of SEEDS."""

    #: How the form is written, for messages: "FILE.npz".
    form: str

    @abstractmethod
    def accepts(self, source: str) -> bool:
        """Whether `source` is written in this form. The file need not exist."""

    @abstractmethod
    def read(self, source: str) -> SeedData:
        """Read the seeds, or raise `InputError`."""


@dataclass(frozen=True)
class PreparedSeeds:
    """The chosen seeds, before the model has seen them."""

    space: Space
    compact: Array
    task: Task
    #: `[count]` int64 classes or, in regression, `[count, outputs]` float32 values.
    labels: Array | None
    #: Each seed's row in SEEDS.
    rows: NDArray[np.int64]
    names: list[str] | None
    targets: NDArray[np.int64] | None
    #: The classes that the labels and targets of all rows imply, chosen or not.
    classes: int


def prepare(data: SeedData, max_seeds: int | None, task: Task | None = None) -> PreparedSeeds:
    x = _checked_inputs(data.x)
    labels = None
    if data.y is not None:
        task, labels = read_labels(data.y, len(x), task)
    targets = None if data.targets is None else read_targets(data.targets, len(x))
    named = [int(c.max()) for c in (labels, targets) if c is not None and c.dtype.kind == "i"]
    # The space comes from all rows, so that a subset does not narrow the bounds.
    space, compact = _rows(x) if x.ndim == 2 else _images(x)
    rows = _even_subset(len(x), None if task == "regression" else labels, max_seeds or len(x))
    return PreparedSeeds(
        space=space,
        compact=np.ascontiguousarray(compact[rows]),
        task=task or "classification",
        labels=None if labels is None else labels[rows],
        rows=rows,
        names=None if data.names is None else [str(data.names[row]) for row in rows],
        targets=None if targets is None else targets[rows],
        classes=1 + max(named, default=0),
    )


def _checked_inputs(x: Array) -> Array:
    if x.dtype.kind not in "uif":
        raise InputError(
            f"the seeds hold {x.dtype} values.", "Save x as uint8 pixels or as floating point."
        )
    if not 2 <= x.ndim <= 4 or x.size == 0:
        raise InputError(
            f"the seeds have the shape {shape_text(x.shape)}.",
            "Save x with one seed per row: NxHxW or NxHxWxC or NxCxHxW images, or NxF features.",
        )
    if x.dtype.kind == "f":
        with np.errstate(over="ignore"):
            x = x.astype(np.float32, copy=False)
        finite = np.isfinite(x).reshape(len(x), -1).all(1)
        if not finite.all():
            raise InputError(
                f"row {finite.argmin()} of the seeds holds NaN or infinity.",
                "Remove such rows, or fill in their values.",
            )
    return x


def _images(x: Array) -> tuple[Space, Array]:
    if x.ndim == 3:
        x = x[:, None]
    elif x.shape[1] not in (1, 3) and x.shape[3] <= 4 and (x.shape[3] in (1, 3) or x.shape[1] > 4):
        x = x.transpose(0, 3, 1, 2)
    low, high = x.min(), x.max()
    if low >= 0 and high <= (1 if x.dtype.kind == "f" else EIGHT_BIT):
        return _unit(x)
    if low >= 0 and high <= EIGHT_BIT and high > 16:
        cure = (
            "They look like 8-bit pixels: save them as uint8, or divide by 255. "
            "If the model takes 0..255, also pass --std 1/255."
        )
    else:
        cure = "Save them without normalisation, and give the model's own as --mean and --std."
    raise InputError(
        f"the seeds are {x.dtype} images with values from {low:g} to {high:g}, "
        "but images must be 8-bit, or floating point in 0..1.",
        cure,
    )


def _rows(x: Array) -> tuple[Space, Array]:
    if x.dtype == np.uint8:
        return _unit(x)
    x = x.astype(np.float32, copy=False)
    low, high, whole = x.min(0), x.max(0), (x == x.round()).all(0)
    if low.min() >= 0 and high.max() <= 1 and not whole.all():
        return _unit(x)
    return FeatureSpace(*map(torch.from_numpy, (low, high, whole))), x


def _unit(x: Array) -> tuple[Space, Array]:
    """8-bit data keeps its grid, also when it was saved already divided by 255."""
    shape = x.shape[1:]
    if x.dtype.kind != "f":
        return UnitSpace(shape, EIGHT_BIT), x.astype(np.uint8, copy=False)
    levels = np.empty(x.shape, np.uint8)
    block = max(1, 2**22 // x[0].size)
    for start in range(0, len(x), block):
        scaled = x[start : start + block] * EIGHT_BIT
        levels[start : start + block] = rounded = scaled.round()
        if np.abs(scaled - rounded).max() > 1e-3:
            return UnitSpace(shape, None), x
    return UnitSpace(shape, EIGHT_BIT), levels


def _even_subset(count: int, labels: Array | None, wanted: int) -> NDArray[np.int64]:
    """Rows in file order: the first few of each class or, without classes, evenly spaced ones."""
    if labels is None or wanted >= count:
        wanted = min(wanted, count)
        return np.arange(wanted, dtype=np.int64) * count // wanted
    by_class = np.argsort(labels, kind="stable")
    rank = np.empty(count, np.int64)
    rank[by_class] = np.arange(count) - np.searchsorted(labels[by_class], labels[by_class])
    return np.sort(np.argsort(rank, kind="stable")[:wanted])
