"""Failures grouped into findings, each with its closest example, so many per seed and region."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self, get_args

import numpy as np
from numpy.typing import NDArray

from fuzzcore.corpus.findings import OUTCOMES, Entry
from fuzzcore.corpus.records import Record
from fuzzcore.corpus.schema import EXCEPTION, Region
from fuzzcore.corpus.tally import PAIR_BASE, Marks
from fuzzcore.engine.results import Results

REGIONS: tuple[Region, ...] = get_args(Region)
_FREE = -1


@dataclass(frozen=True)
class Leads:
    """Failures that would add something: positions in a step's `Results`."""

    oracles: NDArray[np.intp]
    rows: NDArray[np.intp]

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, chosen: NDArray[Any] | slice) -> Self:
        return type(self)(self.oracles[chosen], self.rows[chosen])


class Findings:
    """An index of what the corpus holds. Examples stay in memory only until the next commit."""

    def __init__(
        self, seeds: int, oracles: Sequence[str], mutators: Mapping[str, Region], per_seed: int
    ) -> None:
        self._seeds, self._oracles, self._mutators = seeds, [*oracles, EXCEPTION], list(mutators)
        self._regions = list(mutators.values())
        self._per_seed = per_seed
        # A row of slots per region and seed. A free slot is infinitely far, so it is taken first.
        self._keys = np.full((len(REGIONS) * self._seeds, 1), _FREE, np.int64)
        self._distances = np.full(self._keys.shape, np.inf, np.float32)
        self._entries: dict[tuple[int, int], Entry] = {}
        #: `[mutators]`: the findings whose closest example each one made.
        self.held = np.zeros(len(mutators), np.int64)
        self.marks = Marks.empty(len(mutators), seeds)
        #: Changes since the last commit, by key; no example means that the finding was displaced.
        self.unsaved: dict[str, tuple[Entry, NDArray[Any] | None]] = {}
        #: The keys among those that are new findings, not only closer examples.
        self.fresh: set[str] = set()
        self.last_new_seconds: float | None = None

    def __len__(self) -> int:
        return len(self._entries)

    def leads(self, mutator: int, results: Results) -> Leads:
        """The closest solid failure of each finding, where it is news."""
        oracles, rows = results.solid.nonzero()
        if not len(rows):
            return Leads(oracles, rows)
        seeds, distances = results.seed_ids[rows], results.distances[rows]
        keys = oracles * OUTCOMES + results.outcome[oracles, rows]
        places = seeds + self._first_place(self._regions[mutator])
        closer = distances < self._distances[places, self._slots(places, keys)]
        pairs = results.pairs[rows]
        new_pair = (pairs >= 0) & ~np.isin(pairs, self.marks.pairs)
        (news,) = (closer | new_pair | ~self.marks.broken[mutator, seeds]).nonzero()
        news = news[np.argsort(distances[news], kind="stable")]
        _, first = np.unique(np.stack([seeds[news], keys[news]]), axis=1, return_index=True)
        return Leads(oracles, rows).take(news[np.sort(first)])

    def keep(self, evidence: Iterable[tuple[Entry, NDArray[Any]]], now: float) -> int:
        """Take in confirmed findings, each with its example. Returns how many are new."""
        new = 0
        for entry, example in evidence:
            self.marks.broken[self._mutators.index(entry.mutator), entry.seed] = True
            kept, old = self._place(entry)
            if kept:
                if old is None or old.key != entry.key:
                    self.fresh.add(entry.key)
                    self.last_new_seconds, new = now, new + 1
                if old is not None:
                    self.unsaved[old.key] = old, None
                self.unsaved[entry.key] = entry, example
        return new

    def add_pairs(self, pairs: NDArray[np.int64]) -> None:
        self.marks.pairs = np.union1d(self.marks.pairs, pairs[pairs >= 0])

    def has_pairs(self, labels: NDArray[np.int64], others: NDArray[np.int64]) -> NDArray[np.bool_]:
        return np.isin(labels * PAIR_BASE + others, self.marks.pairs)

    def entries(self) -> list[Entry]:
        return list(self._entries.values())

    def learn(self, entries: Iterable[Entry]) -> None:
        """Of findings that are stored already."""
        for entry in entries:
            self._place(entry)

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

    def _slots(self, places: NDArray[np.int64], keys: NDArray[np.int64]) -> NDArray[np.intp]:
        """Each finding's own slot or, if it has none, the farthest in its row."""
        own = self._keys[places] == keys[:, None]
        return np.asarray(np.where(own, np.nan, self._distances[places]).argmax(1))  # NaN wins

    def _place(self, entry: Entry) -> tuple[bool, Entry | None]:
        """Whether `entry` won a slot, and from whom."""
        place = self._first_place(entry.region) + entry.seed
        key = self._oracles.index(entry.oracle) * OUTCOMES + entry.outcome
        keys, distances = self._keys[place].tolist(), self._distances[place].tolist()
        # Ties go by key, not by slot: slots are dealt anew on a resume.
        ranked = list(zip(distances, keys, strict=True))
        slot = keys.index(key) if key in keys else ranked.index(max(ranked))
        if np.float32(entry.distance) >= distances[slot]:
            return False, None
        if old := self._entries.pop((place, keys[slot]), None):
            self.held[self._mutators.index(old.mutator)] -= 1
        self.held[self._mutators.index(entry.mutator)] += 1
        self._entries[place, key] = entry
        self._keys[place, slot], self._distances[place, slot] = key, entry.distance
        if len(keys) < self._per_seed and _FREE not in self._keys[place]:
            more = ((0, 0), (0, min(len(keys), self._per_seed - len(keys))))
            self._keys = np.pad(self._keys, more, constant_values=_FREE)
            self._distances = np.pad(self._distances, more, constant_values=np.inf)
        return True, old
