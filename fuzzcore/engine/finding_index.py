"""Failures grouped into findings, each with its closest example, so many per seed and region."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self, get_args

import numpy as np
from numpy.typing import NDArray

from fuzzcore.corpus.schema.counters import PAIR_BASE, SeedFlags
from fuzzcore.corpus.schema.findings import OUTCOMES, Dismissals, FindingRecord
from fuzzcore.corpus.schema.header import EXCEPTION, Region
from fuzzcore.corpus.storage.records import Record
from fuzzcore.engine.budget import Usage
from fuzzcore.engine.results import Results

REGIONS: tuple[Region, ...] = get_args(Region)
_FREE = -1


@dataclass(frozen=True)
class Candidates:
    """Failures that would add something: positions in a step's `Results`."""

    oracles: NDArray[np.intp]
    rows: NDArray[np.intp]

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, chosen: NDArray[Any] | slice) -> Self:
        return type(self)(self.oracles[chosen], self.rows[chosen])


class FindingIndex:
    """An index of what the corpus holds. Examples stay in memory only until the next commit."""

    def __init__(
        self, seeds: int, oracles: Sequence[str], mutators: Mapping[str, Region], per_seed: int
    ) -> None:
        self._seeds, self._oracles, self._mutators = seeds, [*oracles, EXCEPTION], list(mutators)
        self._regions = list(mutators.values())
        self._per_seed = per_seed
        #: Set it before any finding is learnt.
        self.dismissals = Dismissals()
        #: A place is a region and a seed. Each has its findings by key.
        self._entries: defaultdict[int, dict[int, FindingRecord]] = defaultdict(dict)
        # The same as arrays, with the distance that a failure must beat: for each stored finding,
        # and for one that is new to its place.
        self._keys = np.full((len(REGIONS) * self._seeds, 1), _FREE, np.int64)
        self._to_beat = np.zeros(self._keys.shape, np.float32)
        self._to_enter = np.full(len(self._keys), np.inf, np.float32)
        #: `[mutators]`: the findings whose closest example each one made.
        self.held = np.zeros(len(mutators), np.int64)
        self.marks = SeedFlags.empty(len(mutators), seeds)
        #: Changes since the last commit, by key; no example means that the finding was displaced.
        self.unsaved: dict[str, tuple[FindingRecord, NDArray[Any] | None]] = {}
        #: The keys among those that are new findings, not only closer examples.
        self.fresh: set[str] = set()
        self.last_new_seconds: float | None = None

    def __len__(self) -> int:
        return int(self.held.sum())

    def leads(self, mutator: int, results: Results) -> Candidates:
        """The closest solid failure of each finding, where it is news."""
        oracles, rows = results.significant.nonzero()
        if not len(rows):
            return Candidates(oracles, rows)
        seeds, distances = results.seed_ids[rows], results.distances[rows]
        keys = oracles * OUTCOMES + results.outcome[oracles, rows]
        places = seeds + self._first_place(self._regions[mutator])
        own = self._keys[places] == keys[:, None]
        is_known = own.any(1)
        to_beat = np.where(is_known, self._to_beat[places, own.argmax(1)], self._to_enter[places])
        closer = distances < to_beat
        self._mark_crowded(mutator, places[~is_known & ~closer])
        pairs = results.pairs[rows]
        new_pair = (pairs >= 0) & ~np.isin(pairs, self.marks.pairs)
        (news,) = (closer | new_pair | ~self.marks.broken[mutator, seeds]).nonzero()
        news = news[np.argsort(distances[news], kind="stable")]
        _, first = np.unique(np.stack([seeds[news], keys[news]]), axis=1, return_index=True)
        return Candidates(oracles, rows).take(news[np.sort(first)])

    def keep(self, evidence: Iterable[tuple[FindingRecord, NDArray[Any]]], spent: Usage) -> int:
        """Take in confirmed findings, each with its example. Returns how many are new."""
        new = 0
        for entry, example in evidence:
            self.marks.broken[self._mutators.index(entry.mutator), entry.seed] = True
            self.marks.broken_at[entry.seed] = self.marks.broken_at[entry.seed] or spent.queries
            kept, old = self._place(entry)
            if kept:
                is_reopened = old and old in self.dismissals and entry not in self.dismissals
                if old is None or old.key != entry.key or is_reopened:
                    self.fresh.add(entry.key)
                    self.last_new_seconds, new = spent.time, new + 1
                if old is not None:
                    self.unsaved[old.key] = old, None
                self.unsaved[entry.key] = entry, example
        return new

    def add_pairs(self, pairs: NDArray[np.int64]) -> None:
        self.marks.pairs = np.union1d(self.marks.pairs, pairs[pairs >= 0])

    def has_pairs(self, labels: NDArray[np.int64], others: NDArray[np.int64]) -> NDArray[np.bool_]:
        return np.isin(labels * PAIR_BASE + others, self.marks.pairs)

    def entries(self) -> list[FindingRecord]:
        return [entry for own in self._entries.values() for entry in own.values()]

    def learn(self, entries: Iterable[FindingRecord]) -> None:
        """Of findings that are stored already. An undone dismissal may exceed the cap."""
        for entry in entries:
            self._place(entry, is_stored=True)

    def changes(self) -> dict[str, Record | None]:
        changes: dict[str, Record | None] = {}
        for entry, example in self.unsaved.values():
            changes |= dict.fromkeys(entry.keys) if example is None else entry.records(example)
        return changes

    def mark_saved(self) -> None:
        self.unsaved.clear()
        self.fresh.clear()

    def _first_place(self, region: str) -> int:
        return REGIONS.index(region) * self._seeds

    def _mark_crowded(self, mutator: int, places: NDArray[np.int64]) -> None:
        """A failure found no slot there. That matters if all that did are dismissed later."""
        held = (self._keys[places] != _FREE).sum(1)
        self.marks.crowded[mutator, places % self._seeds] = held

    def _rank(self, entry: FindingRecord) -> tuple[bool, np.float32]:
        """The lower is kept. A dismissed example yields to any other."""
        return entry in self.dismissals, np.float32(entry.distance)

    def _place(
        self, entry: FindingRecord, is_stored: bool = False
    ) -> tuple[bool, FindingRecord | None]:
        """Whether `entry` won a slot, and from whom."""
        place = self._first_place(entry.region) + entry.seed
        key = self._oracles.index(entry.oracle) * OUTCOMES + entry.outcome
        own, rival = self._entries[place], key
        needs_slot = not (key in own or is_stored or entry in self.dismissals)
        if needs_slot and np.isfinite(self._to_enter[place]):
            # Ties go by key, since the order of the entries differs after a resume.
            rival = max((e.distance, k) for k, e in own.items() if e not in self.dismissals)[1]
        old = own.get(rival)
        wins = old is None or self._rank(entry) < self._rank(old)
        if old and rival != key:
            loser = old if wins else entry
            self._mark_crowded(self._mutators.index(loser.mutator), np.array([place]))
        if not wins:
            return False, None
        if old:
            del own[rival]
            self.held[self._mutators.index(old.mutator)] -= 1
        own[key] = entry
        self.held[self._mutators.index(entry.mutator)] += 1
        self._index(place)
        return True, old

    def _index(self, place: int) -> None:
        own = self._entries[place]
        if len(own) > (width := self._keys.shape[1]):
            self._keys = np.pad(self._keys, ((0, 0), (0, width)), constant_values=_FREE)
            self._to_beat = np.pad(self._to_beat, ((0, 0), (0, width)))
        real, to_beat = [], []
        for entry in own.values():
            is_dismissed = entry in self.dismissals
            if not is_dismissed:
                real.append(entry.distance)
            # Another transformation counts again, however far its example is.
            to_beat.append(np.inf if is_dismissed and entry.region != "ball" else entry.distance)
        self._keys[place, : len(own)], self._to_beat[place, : len(own)] = list(own), to_beat
        self._to_enter[place] = max(real) if len(real) >= self._per_seed else np.inf
