"""Failures grouped into findings, each with its closest example, so many per seed and region."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self, get_args

import numpy as np
from numpy.typing import NDArray

from fuzzcore.corpus.findings import Entry
from fuzzcore.corpus.records import Record
from fuzzcore.engine.batches import Region
from fuzzcore.engine.results import OUTCOMES, PAIR_BASE, Results
from fuzzcore.engine.setup import Setup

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
        self, setup: Setup, oracles: Sequence[str], mutators: Mapping[str, Region], per_seed: int
    ) -> None:
        self._seeds, self._oracles, self._mutators = len(setup.seeds), oracles, list(mutators)
        self._regions = list(mutators.values())
        self._per_seed = per_seed
        # A row of slots per region and seed. A free slot is infinitely far, so it is taken first.
        self._keys = np.full((len(REGIONS) * self._seeds, 1), _FREE, np.int64)
        self._distances = np.full(self._keys.shape, np.inf, np.float32)
        self._entries: dict[tuple[int, int], Entry] = {}
        #: `[mutators]`: the findings whose closest example each one made.
        self.held = np.zeros(len(mutators), np.int64)
        #: `[mutators, seeds]`.
        self.broken = np.zeros((len(mutators), len(setup.seeds)), np.bool_)
        #: Sorted, in the form of `Results.pairs`. A pair outlives a finding that is displaced.
        self.pairs = np.empty(0, np.int64)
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
        new_pair = (pairs >= 0) & ~np.isin(pairs, self.pairs)
        (news,) = (closer | new_pair | ~self.broken[mutator, seeds]).nonzero()
        news = news[np.argsort(distances[news], kind="stable")]
        _, first = np.unique(np.stack([seeds[news], keys[news]]), axis=1, return_index=True)
        return Leads(oracles, rows).take(news[np.sort(first)])

    def keep(
        self,
        mutator: int,
        entries: Sequence[Entry],
        examples: NDArray[Any],
        pairs: NDArray[np.int64],
        now: float,
    ) -> int:
        """Take in confirmed leads, with their inputs in stored form. Returns how many are new."""
        new = 0
        self.broken[mutator, [entry.seed for entry in entries]] = True
        self.pairs = np.union1d(self.pairs, pairs[pairs >= 0])
        for entry, example in zip(entries, examples, strict=True):
            kept, old = self._place(entry)
            if kept:
                if old is None or old.key != entry.key:
                    self.fresh.add(entry.key)
                    self.last_new_seconds, new = now, new + 1
                if old is not None:
                    self.unsaved[old.key] = old, None
                self.unsaved[entry.key] = entry, example.copy()
        return new

    def has_pairs(self, labels: NDArray[np.int64], others: NDArray[np.int64]) -> NDArray[np.bool_]:
        return np.isin(labels * PAIR_BASE + others, self.pairs)

    def by_region(self) -> dict[str, dict[str, int]]:
        """The ball, and any other region that a mutator samples."""
        members = {region: np.equal(self._regions, region) for region in REGIONS}
        return {
            region: {
                "findings": int(self.held[mutators].sum()),
                "seeds_broken": int(self.broken[mutators].any(0).sum()),
            }
            for region, mutators in members.items()
            if region == "ball" or mutators.any()
        }

    def record(self) -> Record:
        """What cannot be told from the findings that are stored."""
        facts = {"last_new_seconds": self.last_new_seconds}
        return Record(facts, {"broken": self.broken, "pairs": self.pairs})

    def restore(self, record: Record, entries: Iterable[Entry]) -> None:
        self.last_new_seconds = record.facts["last_new_seconds"]
        self.broken, self.pairs = record.arrays["broken"].copy(), record.arrays["pairs"].copy()
        for entry in entries:
            self._place(entry)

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
