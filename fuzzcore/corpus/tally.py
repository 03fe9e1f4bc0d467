"""What a campaign has done: counters, which add up, and marks on seeds, which unite."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from fuzzcore.corpus.records import Record, expect
from fuzzcore.corpus.schema import typed

#: A class pair is its true class times this, plus its wrong class.
PAIR_BASE = 2**32

#: The counters that speak of one model only.
_VERDICTS = ("failures", "abstained", "aimed", "unguided_samples", "unguided_failures")


def _moved(array: NDArray[Any], places: Sequence[int], mutators: int) -> NDArray[Any]:
    moved = np.zeros((mutators, *array.shape[1:]), array.dtype)
    moved[list(places)] = array
    return moved


def _like(arrays: dict[str, NDArray[Any]], model: object, free: str) -> dict[str, Any]:
    """Copies, if they have the form of `model`'s. The array `free` may have any length."""
    for name, array in arrays.items():
        usual, start = getattr(model, name), int(name == free)
        expect(array.dtype == usual.dtype and array.shape[start:] == usual.shape[start:])
        expect(array.ndim == usual.ndim and (array >= 0).all() and np.isfinite(array).all())
    return {name: array.copy() for name, array in arrays.items()}


@dataclass
class Tally:
    """Each origin, which is one stream of random numbers, has its own."""

    #: `[mutators]`.
    samples: NDArray[np.int64]
    rejected: NDArray[np.int64]
    failures: NDArray[np.int64]
    abstained: NDArray[np.int64]
    #: The samples that were aimed at a class.
    aimed: NDArray[np.int64]
    #: Those that neither their mutator nor the scheduler steered: they estimate a failure rate.
    unguided_samples: NDArray[np.int64]
    unguided_failures: NDArray[np.int64]
    mutator_seconds: NDArray[np.float64]
    #: Failures by (label, predicted class). Only the cells that occur, so 1,000 classes are fine.
    confusion: Counter[tuple[int, int]] = field(default_factory=Counter)
    queries: int = 0
    surrogate_queries: int = 0
    seconds: float = 0.0

    @classmethod
    def empty(cls, mutators: int) -> Self:
        arrays: list[Any] = [*np.zeros((7, mutators), np.int64), np.zeros(mutators)]
        return cls(*arrays)

    def __add__(self, other: Self) -> Self:
        return type(self)(**{name: mine + vars(other)[name] for name, mine in vars(self).items()})

    @property
    def extent(self) -> tuple[object, ...]:
        """Of two tallies of one origin, the later has the greater."""
        return int(self.samples.sum()), self.queries, self.seconds, self.cells()

    def without_verdicts(self) -> Self:
        """The work alone, which still counts when the model is replaced."""
        zeros: dict[str, Any] = {name: np.zeros_like(self.samples) for name in _VERDICTS}
        return replace(self, **zeros, confusion=Counter())

    def rearranged(self, places: Sequence[int], mutators: int) -> Self:
        """With each mutator in its new place among so many."""
        arrays = {name: v for name, v in vars(self).items() if isinstance(v, np.ndarray)}
        moved: dict[str, Any] = {name: _moved(v, places, mutators) for name, v in arrays.items()}
        return replace(self, **moved)

    def cells(self) -> list[list[int]]:
        """The confusion matrix as sorted `[label, predicted, failures]`."""
        return sorted([*cell, count] for cell, count in self.confusion.items())

    def record(self, model_id: str) -> Record:
        arrays = dict(vars(self)) | {"confusion": np.array(self.cells(), np.int64).reshape(-1, 3)}
        facts = {name: arrays.pop(name) for name in ("queries", "surrogate_queries", "seconds")}
        return Record(facts | {"model": model_id}, arrays)

    @classmethod
    def from_record(cls, record: Record, mutators: int, model_id: str) -> Self:
        arrays, facts = dict(record.arrays), record.facts
        cells = typed(list[tuple[int, int, int]], arrays.pop("confusion").tolist())
        tally = cls(
            **_like(arrays, cls.empty(mutators), ""),
            confusion=Counter({(label, predicted): count for label, predicted, count in cells}),
            queries=int(facts["queries"]),
            surrogate_queries=int(facts["surrogate_queries"]),
            seconds=float(facts["seconds"]),
        )
        return tally if facts["model"] == model_id else tally.without_verdicts()


@dataclass
class Marks:
    #: `[mutators, seeds]`: had a mutant; a sample; a finding; one of the class aimed at.
    attempted: NDArray[np.bool_]
    tried: NDArray[np.bool_]
    broken: NDArray[np.bool_]
    on_target: NDArray[np.bool_]
    #: `[mutators, seeds]`: the rounds in which a mutator that goes in rounds has had the seed.
    visits: NDArray[np.int32]
    #: The class pairs, sorted. A pair outlives a finding that is displaced.
    pairs: NDArray[np.int64]

    @classmethod
    def empty(cls, mutators: int, seeds: int) -> Self:
        flags: list[Any] = list(np.zeros((4, mutators, seeds), np.bool_))
        arrays: list[Any] = [*flags, np.zeros((mutators, seeds), np.int32), np.empty(0, np.int64)]
        return cls(*arrays)

    def unite(self, other: Self) -> None:
        self.pairs = np.union1d(self.pairs, other.pairs)
        for name in vars(self).keys() - {"pairs"}:
            np.maximum(getattr(self, name), getattr(other, name), out=getattr(self, name))

    def rearranged(self, places: Sequence[int], mutators: int) -> Self:
        names = vars(self).keys() - {"pairs"}
        moved: dict[str, Any] = {n: _moved(getattr(self, n), places, mutators) for n in names}
        return replace(self, **moved)

    def record(self) -> Record:
        return Record(arrays=dict(vars(self)))

    @classmethod
    def from_record(cls, record: Record, mutators: int, seeds: int) -> Self:
        return cls(**_like(record.arrays, cls.empty(mutators, seeds), "pairs"))
