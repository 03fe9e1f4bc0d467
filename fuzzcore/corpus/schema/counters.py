"""What a campaign has done so far: its counters, its seed flags, and its resume state."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, Final, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from fuzzcore.corpus.schema.header import Count, Header
from fuzzcore.corpus.storage.records import (
    Record,
    by_key,
    by_name,
    expect,
    from_json,
    stored_as,
    stored_dataclass,
)

#: A class pair is one number: the true class times this base, plus the wrong class.
PAIR_BASE = 2**32
#: The keys of `ResumeState.limits`.
LIMITS: Final = ("samples", "queries", "time", "plateau")

#: The keys of the counters that depend on the model's answers.
_VERDICT_KEYS = ("failures", "abstained", "aimed", "unguided_samples", "unguided_failures")
#: The keys and the types of the flags that have a value for each mutator and seed.
_GRID_TYPES: dict[str, type] = {
    **dict.fromkeys(("attempted", "tried", "broken", "on_target", "failed", "flat"), np.bool_),
    **dict.fromkeys(("judged", "steps", "crowded"), np.uint16),
    "visits": np.int32,
}
#: The keys of the flags whose length does not follow from the header.
_ANY_LENGTH = ("pairs", "neurons")
#: The keys of the flags that have one value for each seed.
_PER_SEED = ("broken_at", "added_at", "nearness", "random_nearness", "random_slack", "delays")
_MAX_COUNT = 2**16 - 1
#: The greatest `SeedFlags.nearness`, which stands for a slack of 0.
MOST_NEARNESS = 2.0**100


def _moved(array: NDArray[Any], places: Sequence[int], mutators: int) -> NDArray[Any]:
    """Return `mutators` rows of zeros, with row `i` of `array` copied to row `places[i]`."""
    moved = np.zeros((mutators, *array.shape[1:]), array.dtype)
    moved[list(places)] = array
    return moved


def _checked_arrays(arrays: dict[str, NDArray[Any]], template: object) -> dict[str, Any]:
    """Return writable copies of stored arrays, by the names of the fields of `template`.

    Each array must have the type and the shape of that field, and only finite values from 0 up.
    """
    expected = by_key(template)
    for key, array in arrays.items():
        expect(array.dtype == expected[key].dtype and array.ndim == expected[key].ndim)
        expect(array.shape == expected[key].shape or key in _ANY_LENGTH)
        expect((array >= 0).all() and np.isfinite(array).all())
    return by_name(type(template), {key: array.copy() for key, array in arrays.items()})


@stored_dataclass()
class Counters:
    """The work that was done with one stream of random numbers. The counters of streams add up."""

    #: Each array is `[mutators]`. `Summary` says what the first four count.
    samples: NDArray[np.int64] = stored_as("samples")
    rejected: NDArray[np.int64] = stored_as("rejected")
    failures: NDArray[np.int64] = stored_as("failures")
    abstained: NDArray[np.int64] = stored_as("abstained")
    #: The samples that an attack aimed at a target class.
    aimed: NDArray[np.int64] = stored_as("aimed")
    #: The samples that neither the mutator nor the scheduler steered, which give a failure rate.
    unguided_samples: NDArray[np.int64] = stored_as("unguided_samples")
    unguided_failures: NDArray[np.int64] = stored_as("unguided_failures")
    mutator_seconds: NDArray[np.float64] = stored_as("mutator_seconds")
    #: Failures by (label, predicted class). Only cells that occur are kept, so it stays small.
    confusion: Counter[tuple[int, int]] = stored_as("confusion", default_factory=Counter)
    queries: int = stored_as("queries", default=0)
    surrogate_queries: int = stored_as("surrogate_queries", default=0)
    seconds: float = stored_as("seconds", default=0.0)

    @classmethod
    def empty(cls, mutators: int) -> Self:
        """Return counters of zero for this many mutators."""
        keys = ("samples", "rejected", *_VERDICT_KEYS)
        counts = {key: np.zeros(mutators, np.int64) for key in keys}
        return cls(**by_name(cls, counts), mutator_seconds=np.zeros(mutators))

    def __add__(self, other: Self) -> Self:
        return type(self)(**{name: mine + vars(other)[name] for name, mine in vars(self).items()})

    @property
    def sort_key(self) -> tuple[object, ...]:
        """A key that is greater for the later of two counters of the same stream."""
        return int(self.samples.sum()), self.queries, self.seconds, self.confusion_cells()

    def without_verdicts(self) -> Self:
        """Return a copy for a new model, with zeros for the counts that depend on the answers."""
        zeros = {key: np.zeros_like(self.samples) for key in _VERDICT_KEYS}
        return replace(self, **by_name(Counters, zeros), confusion=Counter())

    def without_rates(self, mutators: NDArray[np.bool_] | bool = True) -> Self:
        """Return a copy in which these mutators have no samples that estimate a failure rate."""
        return replace(
            self,
            unguided_samples=np.where(mutators, 0, self.unguided_samples),
            unguided_failures=np.where(mutators, 0, self.unguided_failures),
        )

    def rearranged(self, places: Sequence[int], mutators: int) -> Self:
        """Return counters for `mutators` mutators, in which mutator `i` becomes `places[i]`."""
        arrays = {name: v for name, v in vars(self).items() if isinstance(v, np.ndarray)}
        moved: dict[str, Any] = {name: _moved(v, places, mutators) for name, v in arrays.items()}
        return replace(self, **moved)

    def confusion_cells(self) -> list[list[int]]:
        """Return the confusion matrix as sorted rows of `[label, predicted, failures]`."""
        return sorted([*cell, count] for cell, count in self.confusion.items())

    def record(self, model_id: str) -> Record:
        cells = np.array(self.confusion_cells(), np.int64).reshape(-1, 3)
        arrays = by_key(self) | {"confusion": cells}
        meta = {key: arrays.pop(key) for key in ("queries", "surrogate_queries", "seconds")}
        return Record(meta | {"model": model_id}, arrays)

    @classmethod
    def from_record(cls, record: Record, header: Header) -> Self:
        """Parse stored counters. If they are of an earlier model, apply `without_verdicts`."""
        arrays, meta = dict(record.arrays), record.meta
        cells = from_json(list[tuple[int, int, int]], arrays.pop("confusion").tolist())
        counters = cls(
            **_checked_arrays(arrays, cls.empty(len(header.components.mutators))),
            confusion=Counter({(label, predicted): count for label, predicted, count in cells}),
            queries=int(meta["queries"]),
            surrogate_queries=int(meta["surrogate_queries"]),
            seconds=float(meta["seconds"]),
        )
        return counters if meta["model"] == header.model_id else counters.without_verdicts()


def add_to(counts: NDArray[np.uint16], places: NDArray[np.int64]) -> None:
    """Add one to `counts` at each of `places`, which may repeat. A count stops at 65,535."""
    places, more = np.unique(places, return_counts=True)
    counts[places] = np.minimum(counts[places] + more, _MAX_COUNT)


def code_number(definition_digest: str) -> int:
    """Return the digest of a model's code as a number that fits an int64 array."""
    return int(definition_digest[:15], 16)


@stored_dataclass()
class SeedFlags:
    """What each mutator has done with each seed. A merge uses `unite`, and sums nothing.

    An array is `[mutators, seeds]` unless its comment gives another shape.
    """

    #: A mutant was made of the seed.
    attempted: NDArray[np.bool_] = stored_as("attempted")
    #: A mutant of the seed was run.
    tried: NDArray[np.bool_] = stored_as("tried")
    #: A finding was stored.
    broken: NDArray[np.bool_] = stored_as("broken")
    #: A failure reached the class that it was aimed at.
    on_target: NDArray[np.bool_] = stored_as("on_target")
    #: A sample failed, whether or not it was stored.
    failed: NDArray[np.bool_] = stored_as("failed")
    #: A gradient was zero, or led to no mutant.
    zero_gradient: NDArray[np.bool_] = stored_as("flat")
    #: The number of samples on which no oracle abstained.
    judged: NDArray[np.uint16] = stored_as("judged")
    #: The number of steps along a gradient that was not zero.
    steps: NDArray[np.uint16] = stored_as("steps")
    #: How many findings the seed had when --findings-per-seed last made it drop a further one.
    findings_when_full: NDArray[np.uint16] = stored_as("crowded")
    #: How often the engine, and not the scheduler, chose the seed: in a round over all seeds, or
    #: to complete a real attempt.
    visits: NDArray[np.int32] = stored_as("visits")
    #: `[mutators]`: whether the mutator's samples are independent random draws.
    random: NDArray[np.bool_] = stored_as("random")
    #: `[seeds]`: the campaign's query count when the seed first broke, or 0 if it is unbroken.
    broken_at: NDArray[np.int64] = stored_as("broken_at")
    #: `[seeds]`: the campaign's query count when the seed was added, or 0 for the first seeds.
    added_at: NDArray[np.int64] = stored_as("added_at")
    #: `[seeds]` each. These are the inverse of the least `Verdict.slack` of any sample in the
    #: ball, the same for the random samples, and the greatest slack of a random
    #: sample. So each only grows, from 0. A campaign of only random samples leaves them at 0.
    nearness: NDArray[np.float32] = stored_as("nearness")
    random_nearness: NDArray[np.float32] = stored_as("random_nearness")
    random_slack: NDArray[np.float32] = stored_as("random_slack")
    #: `[1]`: the campaign's query count when the model, or the model's code, last changed, plus
    #: the queries that `disregard` has left out since.
    start: NDArray[np.int64] = stored_as("start")
    #: `[1]`: the `code_number` of the model's code on which the attempts were made.
    code: NDArray[np.int64] = stored_as("code")
    #: `[1]`: whether the model gave any sample another answer than its seed. In a task without
    #: classes, that means other scores.
    answer_changed: NDArray[np.bool_] = stored_as("other_class")
    #: `[1]`: how many seeds, from the first, every tracker has been shown.
    seeds_shown: NDArray[np.int64] = stored_as("seeds_shown")
    #: `[neurons]`, or empty: what is known of each, as `engine/inactive_neurons.py` numbers it.
    neurons: NDArray[np.uint8] = stored_as("neurons")
    #: `[1]`: how many seeds, from the first, have been run to see which neurons they switch on.
    seeds_read: NDArray[np.int64] = stored_as("seeds_read")
    #: `[seeds]`: how often `Mutator.delays_gate` has changed for the seed. Odd means that a gate
    #: must wait. As a count, it keeps the latest state in a merge.
    delays: NDArray[np.int32] = stored_as("delays")
    #: `[pairs]`: the class pairs, sorted. A pair stays even if its finding is dropped.
    pairs: NDArray[np.int64] = stored_as("pairs")

    @classmethod
    def empty(cls, mutators: int, seeds: int) -> Self:
        """Return the flags of a campaign that has done nothing."""
        grids: dict[str, Any] = {
            key: np.zeros((mutators, seeds), dtype) for key, dtype in _GRID_TYPES.items()
        }
        return cls(
            **by_name(cls, grids),
            random=np.zeros(mutators, np.bool_),
            broken_at=np.zeros(seeds, np.int64),
            added_at=np.zeros(seeds, np.int64),
            nearness=np.zeros(seeds, np.float32),
            random_nearness=np.zeros(seeds, np.float32),
            random_slack=np.zeros(seeds, np.float32),
            start=np.zeros(1, np.int64),
            code=np.zeros(1, np.int64),
            answer_changed=np.zeros(1, np.bool_),
            seeds_shown=np.zeros(1, np.int64),
            neurons=np.empty(0, np.uint8),
            seeds_read=np.zeros(1, np.int64),
            delays=np.zeros(seeds, np.int32),
            pairs=np.empty(0, np.int64),
        )

    def unite(self, other: Self) -> None:
        """Merge the flags of `other` into these, in place. A seed's earlier `broken_at` wins.

        Each count becomes the greater of the two, because both may have counted the same samples.
        """
        self.pairs = np.union1d(self.pairs, other.pairs)
        is_earlier = (self.broken_at == 0) | (other.broken_at < self.broken_at)
        np.copyto(self.broken_at, other.broken_at, where=is_earlier & (other.broken_at > 0))
        if len(other.neurons):
            self.neurons = np.maximum(other.neurons, self.neurons if len(self.neurons) else 0)
        for name, mine in vars(self).items():
            if name not in (*_ANY_LENGTH, "broken_at"):
                np.maximum(mine, getattr(other, name), out=mine)

    def move_to_code(self, code: int, in_rounds: Sequence[bool] | None = None) -> bool:
        """Note the model's current code, and forget the attempts that were made on other code.

        `in_rounds` says which mutators take seeds in rounds. The others count their attempts by
        `visits`, so their visits are forgotten too. Return whether anything was forgotten.
        """
        is_lost = bool(self.code[0] != code and (self.judged.any() or self.steps.any()))
        self.code[0] = code
        if is_lost:
            self.neurons, self.seeds_read[0] = np.empty(0, np.uint8), 0
            self.judged[:], self.steps[:], self.zero_gradient[:] = 0, 0, False
            self.nearness[:] = self.random_nearness[:] = self.random_slack[:] = 0
            self.tried &= self.broken
            if in_rounds is not None:
                self.visits[np.logical_not(in_rounds)] = 0
        return is_lost

    def add_slacks(self, mutator: int, seeds: NDArray[np.int64], slacks: NDArray[Any]) -> None:
        """Take in the slacks of a mutator's samples in the ball. An infinite one is unknown."""
        seeds, slacks = seeds[slacks < np.inf], slacks[slacks < np.inf].clip(1 / MOST_NEARNESS)
        np.maximum.at(self.nearness, seeds, 1 / slacks)
        if self.random[mutator]:
            np.maximum.at(self.random_nearness, seeds, 1 / slacks)
            np.maximum.at(self.random_slack, seeds, slacks)

    def disregard(self, queries: int) -> None:
        """Leave out a dropped step's or a resume's queries, so that the search goes on the same."""
        self.start += queries
        self.broken_at[self.broken_at > 0] += queries
        self.added_at[self.added_at > 0] += queries

    def since(self, earlier: Self) -> Self:
        """Return a copy whose `judged`, `steps` and `broken_at` leave out what `earlier` had."""
        return replace(
            self,
            judged=self.judged - earlier.judged,
            steps=self.steps - earlier.steps,
            broken_at=np.where(earlier.broken_at > 0, 0, self.broken_at),
            start=earlier.start,
        )

    def add(self, other: Self) -> None:
        """Merge `other` in as `unite` does, but sum `judged` and `steps`, which count new work."""
        judged, steps = (
            np.minimum(mine.astype(np.int64) + more, _MAX_COUNT).astype(np.uint16)
            for mine, more in ((self.judged, other.judged), (self.steps, other.steps))
        )
        self.unite(replace(other, judged=judged, steps=steps))

    def rescaled(self, end: int, new_start: int, new_end: int) -> Self:
        """Return the flags with `broken_at` rescaled to another span of queries.

        The queries from `self.start` to `end` become those from `new_start` to `new_end`.
        """
        ratio = (new_end - new_start) / max(1, end - self.start[0])
        moved = (new_start + (self.broken_at - self.start[0]) * ratio).round().clip(1)
        broken_at = np.where(self.broken_at > 0, moved.astype(np.int64), 0)
        return replace(self, broken_at=broken_at, start=np.array([new_start], np.int64))

    def rearranged(self, places: Sequence[int], mutators: int) -> Self:
        """Return flags for `mutators` mutators, in which mutator `i` becomes `places[i]`."""
        arrays = by_key(self)
        moved = {key: _moved(arrays[key], places, mutators) for key in (*_GRID_TYPES, "random")}
        return replace(self, **by_name(SeedFlags, moved))

    def placed(self, places: NDArray[np.int64], seeds: int) -> Self:
        """Return a copy for `seeds` seeds, in which seed `i` becomes `places[i]`."""
        arrays = {key: array.copy() for key, array in by_key(self).items()}
        for key in (*_GRID_TYPES, *_PER_SEED):
            arrays[key] = _moved(arrays[key].T, places.tolist(), seeds).T.copy()
        return type(self)(**by_name(SeedFlags, arrays))

    def of_seeds(self, mask: NDArray[np.bool_]) -> Self:
        """Return flags in which nothing was done with the seeds for which `mask` is false."""
        if mask.all():
            return self
        arrays = by_key(self)
        masked = {key: arrays[key] * mask for key in (*_GRID_TYPES, *_PER_SEED)}
        return replace(self, **by_name(SeedFlags, masked))

    def record(self) -> Record:
        return Record(arrays=by_key(self))

    @classmethod
    def from_record(cls, record: Record, header: Header, seeds: int) -> Self:
        template = cls.empty(len(header.components.mutators), seeds)
        return cls(**_checked_arrays(record.arrays, template))


@stored_dataclass(frozen=True)
class RngStream:
    """One stream of random numbers, which the corpus's keys call an origin.

    A stream is resumed only at the `location` where it began. A copy of the corpus starts a new
    stream, so that copies never draw the same samples.
    """

    id: str = stored_as("id")
    #: A digest of the host, the path and the kind of device. Empty means never to resume it.
    location: str = stored_as("place")
    #: The random seed for the order in which rounds visit the seeds.
    shuffle: Annotated[int, Field(ge=0)] = stored_as("shuffle")


@stored_dataclass(frozen=True)
class RecordCounts:
    """How many records of each kind there must be. No checksum can show that a record is gone.

    `origins` counts the streams' counters, and `queues` counts the parts of the queue.
    """

    origins: Count = stored_as("origins", default=0)
    queues: Count = stored_as("queues", default=0)
    findings: Count = stored_as("findings", default=0)
    retired: Count = stored_as("retired", default=0)
    uncounted: Count = stored_as("uncounted", default=0)


@stored_dataclass(frozen=True)
class Outdated:
    """What a change to the campaign has left for the next run of its search to bring up to date."""

    #: If the seeds in use have changed: how many seeds the components' states were made for.
    seeds: Count | None = stored_as("seeds", default=None)
    #: Whether the search's goals have changed, so that what was kept for each seed is of no use.
    goals: bool = stored_as("goals", default=False)
    #: The ids of the seeds whose findings the oracles must judge again.
    verdicts: list[Count] = stored_as("verdicts", default_factory=list)
    #: Whether an oracle's limit has changed, so that it may skip other seeds.
    passing: bool = stored_as("passing", default=False)

    def __or__(self, later: Self) -> Self:
        verdicts = sorted({*self.verdicts, *later.verdicts})
        goals, passing = self.goals or later.goals, self.passing or later.passing
        return type(self)(self.seeds or later.seeds, goals, verdicts, passing)


@stored_dataclass(frozen=True)
class ResumeState:
    """What a campaign's next step depends on, besides its counters, queue and components."""

    stream: RngStream = stored_as("origin")
    #: By the keys in LIMITS. They apply to the campaign's totals, and None means no limit.
    limits: dict[str, int | float | None] = stored_as("limits")
    #: The campaign's seconds at its last new finding.
    last_finding: float | None = stored_as("last_finding")
    #: The campaign's seconds at its last new finding or new coverage.
    last_progress: float = stored_as("last_news")
    #: The number of retired findings that the current model gets right.
    fixed: Count = stored_as("fixed")
    record_counts: RecordCounts = stored_as("inventory")
    #: The generator's state under `rng`, and the `MutatorSchedule`'s state under `pacing`.
    arrays: dict[str, Any] = stored_as("arrays", default_factory=dict)
    outdated: Outdated | None = stored_as("outdated", default=None)

    def with_outdated(self, outdated: Outdated) -> Self:
        """Return the state with more to bring up to date, and without the mutators' yields."""
        arrays = {key: value for key, value in self.arrays.items() if key != "pacing"}
        return replace(self, arrays=arrays, outdated=(self.outdated or Outdated()) | outdated)

    def for_copy(self) -> Self:
        """Return the state for a copy of the corpus, which must start a new stream."""
        return replace(self, stream=replace(self.stream, location=""))

    def record(self) -> Record:
        meta = by_key(self)
        arrays = meta.pop("arrays")
        return Record(meta, arrays)

    @classmethod
    def from_record(cls, record: Record) -> Self:
        state = from_json(cls, record.meta | {"arrays": record.arrays})
        expect(state.limits.keys() == set(LIMITS))
        return state
