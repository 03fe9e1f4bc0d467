"""Failures grouped into findings, each with its closest example, at most so many per seed."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from fuzzcore.corpus.findings import Entry
from fuzzcore.corpus.records import Record
from fuzzcore.engine.contracts import Setup
from fuzzcore.engine.results import OUTCOMES, Results

BALL = "ball"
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
        self, setup: Setup, oracles: Sequence[str], mutators: Sequence[str], per_seed: int
    ) -> None:
        self._setup, self._oracles, self._mutators = setup, oracles, mutators
        self._per_seed = per_seed
        # A row of slots per seed. A free slot is infinitely far, so it is the first to be taken.
        self._keys = np.full((len(setup.seeds), 1), _FREE, np.int64)
        self._distances = np.full(self._keys.shape, np.inf, np.float32)
        self._entries: dict[tuple[int, int], Entry] = {}
        #: `[mutators]`: the findings whose closest example each one made.
        self.held = np.zeros(len(mutators), np.int64)
        #: `[mutators, seeds]`.
        self.broken = np.zeros((len(mutators), len(setup.seeds)), np.bool_)
        #: Sorted `label * classes + predicted`. A pair outlives a finding that is displaced.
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
        closer = distances < self._distances[seeds, self._slots(seeds, keys)]
        pairs = self._pairs(results, rows)
        new_pair = (pairs >= 0) & ~np.isin(pairs, self.pairs)
        (news,) = (closer | new_pair | ~self.broken[mutator, seeds]).nonzero()
        news = news[np.argsort(distances[news], kind="stable")]
        _, first = np.unique(np.stack([seeds[news], keys[news]]), axis=1, return_index=True)
        return Leads(oracles, rows).take(news[np.sort(first)])

    def keep(
        self, mutator: int, results: Results, leads: Leads, examples: NDArray[Any], now: float
    ) -> int:
        """Take in confirmed leads, with their inputs in stored form. Returns how many are new."""
        new = 0
        self.broken[mutator, results.seed_ids[leads.rows]] = True
        pairs = self._pairs(results, leads.rows)
        self.pairs = np.union1d(self.pairs, pairs[pairs >= 0])
        for oracle, row, example in zip(leads.oracles, leads.rows, examples, strict=True):
            entry = Entry(
                oracle=self._oracles[oracle],
                region=BALL,
                seed=int(results.seed_ids[row]),
                outcome=int(results.outcome[oracle, row]),
                predicted=int(results.predicted[row]),
                # The ball admitted it by exact arithmetic; float32 may round the root up.
                distance=min(float(results.distances[row]), self._setup.radius),
                mutator=self._mutators[mutator],
            )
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
        return np.isin(labels * self._setup.classes + others, self.pairs)

    def record(self) -> Record:
        """What cannot be told from the findings that are stored."""
        facts = {"last_new_seconds": self.last_new_seconds}
        return Record(facts, {"broken": self.broken, "pairs": self.pairs})

    def restore(self, record: Record, entries: Iterable[Entry]) -> None:
        self.last_new_seconds = record.facts["last_new_seconds"]
        self.broken, self.pairs = record.arrays["broken"].copy(), record.arrays["pairs"].copy()
        for entry in entries:
            self._place(entry)

    def _pairs(self, results: Results, rows: NDArray[np.intp]) -> NDArray[np.int64]:
        """Each row's class pair, or -1 where the class is right and the row fails otherwise."""
        labels, predicted = results.labels[rows], results.predicted[rows]
        return np.where(labels != predicted, labels * self._setup.classes + predicted, -1)

    def _slots(self, seeds: NDArray[np.int64], keys: NDArray[np.int64]) -> NDArray[np.intp]:
        """Each finding's own slot or, if it has none, its seed's farthest."""
        own = self._keys[seeds] == keys[:, None]
        return np.asarray(np.where(own, np.nan, self._distances[seeds]).argmax(1))  # NaN wins

    def _place(self, entry: Entry) -> tuple[bool, Entry | None]:
        """Whether `entry` won a slot, and from whom."""
        seed, key = entry.seed, self._oracles.index(entry.oracle) * OUTCOMES + entry.outcome
        keys, distances = self._keys[seed].tolist(), self._distances[seed].tolist()
        # Ties go by key, not by slot: slots are dealt anew on a resume.
        ranked = list(zip(distances, keys, strict=True))
        slot = keys.index(key) if key in keys else ranked.index(max(ranked))
        if np.float32(entry.distance) >= distances[slot]:
            return False, None
        if old := self._entries.pop((seed, keys[slot]), None):
            self.held[self._mutators.index(old.mutator)] -= 1
        self.held[self._mutators.index(entry.mutator)] += 1
        self._entries[seed, key] = entry
        self._keys[seed, slot], self._distances[seed, slot] = key, entry.distance
        if len(keys) < self._per_seed and _FREE not in self._keys[seed]:
            more = ((0, 0), (0, min(len(keys), self._per_seed - len(keys))))
            self._keys = np.pad(self._keys, more, constant_values=_FREE)
            self._distances = np.pad(self._distances, more, constant_values=np.inf)
        return True, old
