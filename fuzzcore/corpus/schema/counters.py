"""What a campaign has done: counters, which add up, and marks on seeds, which unite."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from fuzzcore.corpus.schema.header import Count, typed
from fuzzcore.corpus.storage.records import Record, expect

#: A class pair is its true class times this, plus its wrong class.
PAIR_BASE = 2**32

#: The counters that speak of one model only.
_VERDICTS = ("failures", "abstained", "aimed", "unguided_samples", "unguided_failures")
#: The marks that have a value for each mutator and seed.
_GRIDS: dict[str, type] = {
    **dict.fromkeys(("attempted", "tried", "broken", "on_target", "failed", "flat"), np.bool_),
    **dict.fromkeys(("judged", "steps", "crowded"), np.uint16),
    "visits": np.int32,
}
_GREATEST_COUNT = 2**16 - 1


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
class Counters:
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


def add_to(counts: NDArray[np.uint16], places: NDArray[np.int64]) -> None:
    """Add one for each of `places`, which may repeat. A count stays at the greatest that fits."""
    places, more = np.unique(places, return_counts=True)
    counts[places] = np.minimum(counts[places] + more, _GREATEST_COUNT)


def code_number(definition_digest: str) -> int:
    return int(definition_digest[:15], 16)


@dataclass
class SeedFlags:
    #: `[mutators, seeds]`: had a mutant; a sample; a finding; one of the class aimed at.
    attempted: NDArray[np.bool_]
    tried: NDArray[np.bool_]
    broken: NDArray[np.bool_]
    on_target: NDArray[np.bool_]
    #: `[mutators, seeds]`: had a failure, stored or not; had a gradient of zero.
    failed: NDArray[np.bool_]
    flat: NDArray[np.bool_]
    #: `[mutators, seeds]`: samples that no oracle abstained on; steps along a real gradient.
    judged: NDArray[np.uint16]
    steps: NDArray[np.uint16]
    #: `[mutators, seeds]`: the findings that the seed had when one more last found no slot.
    crowded: NDArray[np.uint16]
    #: `[mutators, seeds]`: how often the engine chose the seed, in rounds or for a real attempt.
    visits: NDArray[np.int32]
    #: `[mutators]`: whether its samples are independent draws.
    random: NDArray[np.bool_]
    #: `[seeds]`: the campaign's queries when the seed first broke, or 0.
    broken_at: NDArray[np.int64]
    #: `[1]`: the campaign's queries when it began on this model.
    start: NDArray[np.int64]
    #: `[1]`: the `code_number` of the model's code that the attempts were made on.
    code: NDArray[np.int64]
    #: `[1]`: whether any sample got another class than its seed or, in regression, other values.
    other_class: NDArray[np.bool_]
    #: The class pairs, sorted. A pair outlives a finding that is displaced.
    pairs: NDArray[np.int64]

    @classmethod
    def empty(cls, mutators: int, seeds: int) -> Self:
        grids: dict[str, Any] = {
            name: np.zeros((mutators, seeds), dtype) for name, dtype in _GRIDS.items()
        }
        return cls(
            **grids,
            random=np.zeros(mutators, np.bool_),
            broken_at=np.zeros(seeds, np.int64),
            start=np.zeros(1, np.int64),
            code=np.zeros(1, np.int64),
            other_class=np.zeros(1, np.bool_),
            pairs=np.empty(0, np.int64),
        )

    def unite(self, other: Self) -> None:
        """Counts keep the greater, since both may have counted the same samples."""
        self.pairs = np.union1d(self.pairs, other.pairs)
        is_earlier = (self.broken_at == 0) | (other.broken_at < self.broken_at)
        np.copyto(self.broken_at, other.broken_at, where=is_earlier & (other.broken_at > 0))
        for name in vars(self).keys() - {"pairs", "broken_at"}:
            np.maximum(getattr(self, name), getattr(other, name), out=getattr(self, name))

    def move_to_code(self, code: int, in_rounds: Sequence[bool] | None = None) -> bool:
        """Attempts on other code say nothing of this code. Returns whether any were forgotten.

        Only the mutators that are not `in_rounds` use their visits to count attempts.
        """
        is_lost = bool(self.code[0] != code and (self.judged.any() or self.steps.any()))
        self.code[0] = code
        if is_lost:
            self.judged[:], self.steps[:], self.flat[:] = 0, 0, False
            self.tried &= self.broken
            if in_rounds is not None:
                self.visits[np.logical_not(in_rounds)] = 0
        return is_lost

    def since(self, earlier: Self) -> Self:
        """With only the samples, steps and first breaks that came after `earlier`."""
        return replace(
            self,
            judged=self.judged - earlier.judged,
            steps=self.steps - earlier.steps,
            broken_at=np.where(earlier.broken_at > 0, 0, self.broken_at),
            start=earlier.start,
        )

    def add(self, other: Self) -> None:
        """As `unite`, where `other` has counted other samples and steps."""
        judged, steps = (
            np.minimum(mine.astype(np.int64) + more, _GREATEST_COUNT).astype(np.uint16)
            for mine, more in ((self.judged, other.judged), (self.steps, other.steps))
        )
        self.unite(replace(other, judged=judged, steps=steps))

    def stretched(self, end: int, new_start: int, new_end: int) -> Self:
        """As if the queries from `start` to `end` had been those from `new_start` to `new_end`."""
        ratio = (new_end - new_start) / max(1, end - self.start[0])
        moved = (new_start + (self.broken_at - self.start[0]) * ratio).round().clip(1)
        broken_at = np.where(self.broken_at > 0, moved.astype(np.int64), 0)
        return replace(self, broken_at=broken_at, start=np.array([new_start], np.int64))

    def rearranged(self, places: Sequence[int], mutators: int) -> Self:
        names = *_GRIDS, "random"
        moved: dict[str, Any] = {n: _moved(getattr(self, n), places, mutators) for n in names}
        return replace(self, **moved)

    def record(self) -> Record:
        return Record(arrays=dict(vars(self)))

    @classmethod
    def from_record(cls, record: Record, mutators: int, seeds: int) -> Self:
        return cls(**_like(record.arrays, cls.empty(mutators, seeds), "pairs"))


LIMITS = ("samples", "queries", "time", "plateau")


@dataclass(frozen=True)
class RngStream:
    """One stream of random numbers. It goes on only in its place, so copies never repeat it."""

    id: str
    #: A digest of the host, the path and the kind of device. Empty if it is to go on nowhere.
    place: str
    #: Seeds the order of the rounds.
    shuffle: Annotated[int, Field(ge=0)]


@dataclass(frozen=True)
class RecordCounts:
    """How many records there must be. A checksum cannot tell that a whole one is gone."""

    origins: Count = 0
    queues: Count = 0
    findings: Count = 0
    retired: Count = 0


@dataclass(frozen=True)
class ResumeState:
    origin: RngStream
    #: Totals over the campaign's whole life. None is no limit.
    limits: dict[str, int | float | None]
    #: The campaign's seconds at its last new finding, and at that or new coverage.
    last_finding: float | None
    last_news: float
    #: The retired findings that a new model gets right.
    fixed: Count
    inventory: RecordCounts
    #: The generator's state under `rng`, and the mutators' recent yields under `pacing`.
    arrays: dict[str, Any] = field(default_factory=dict)

    def elsewhere(self) -> Self:
        """For a copy, which must start an origin of its own."""
        return replace(self, origin=replace(self.origin, place=""))

    def record(self) -> Record:
        facts = vars(self) | {"origin": vars(self.origin), "inventory": vars(self.inventory)}
        arrays: dict[str, NDArray[Any]] = facts.pop("arrays")
        return Record(facts, arrays)

    @classmethod
    def from_record(cls, record: Record) -> Self:
        progress = typed(cls, record.facts | {"arrays": record.arrays})
        expect(progress.limits.keys() == set(LIMITS))
        return progress
