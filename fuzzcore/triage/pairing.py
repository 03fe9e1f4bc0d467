"""Two campaigns paired by seed, and the tests of whether they differ beyond chance."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fuzzcore.corpus.reader import Corpus, listing
from fuzzcore.corpus.schema.counters import SeedFlags
from fuzzcore.corpus.schema.findings import NONFINITE, Dismissals, FindingRecord
from fuzzcore.corpus.schema.header import EXCEPTION, Header
from fuzzcore.corpus.schema.seeds import SeedTable
from fuzzcore.corpus.summary import Summary
from fuzzcore.corpus.unresolved import label_only, shortfalls
from fuzzcore.triage.comparability import differences

#: The chance that the two tests on broken seeds find a model worse although nothing differs.
_FALSE_ALARMS = 0.01
#: Closer distances than this ratio are a tie: one search may be a little luckier throughout.
_TIE = 0.95
#: Two like regressions' errors may differ by this ratio, however many seeds there are.
_ALIKE_ERRORS = 1.1


class Break(NamedTuple):
    """A seed's closest finding. A seed that is skipped is broken at no distance."""

    distance: float
    is_minimized: bool = False


@dataclass(frozen=True)
class Side:
    path: Path
    header: Header
    summary: Summary
    table: SeedTable
    marks: SeedFlags
    entries: list[FindingRecord]
    dismissals: Dismissals
    #: Each seed's digest, and the reverse. A seed is known by its content, so its row may differ.
    digests: list[bytes]
    seeds: dict[bytes, int]

    @property
    def budget(self) -> float:
        """Its queries a seed, on the model that it tests now."""
        return (self.summary.queries - int(self.marks.start[0])) / self.summary.seeds

    def chosen(self, flags: NDArray[np.bool_]) -> set[bytes]:
        return {self.digests[seed] for seed in flags.nonzero()[0]}

    def rows(self, seeds: Sequence[bytes]) -> list[int]:
        return [self.seeds[seed] for seed in seeds]

    def has_dismissed(self, entry: FindingRecord, seed: bytes) -> bool:
        """`entry` may be another campaign's."""
        is_possible = self.dismissals.judged and seed in self.seeds
        return bool(is_possible) and replace(entry, seed=self.seeds[seed]) in self.dismissals

    def breaks(self, sides: Sequence["Side"]) -> dict[bytes, Break]:
        """What a person has judged unreal on one model is so on the others."""
        breaks = dict.fromkeys(self.chosen(self.table.whole & ~self.table.usable), Break(0.0))
        for entry in self.entries:
            seed, own = self.digests[entry.seed], Break(entry.distance, entry.minimized)
            if not any(side.has_dismissed(entry, seed) for side in sides):
                breaks[seed] = min(own, breaks.get(seed, own))
        return breaks

    def crashes(self, sides: Sequence["Side"]) -> set[bytes]:
        """The seeds near which the model raises, or returns NaN or infinity."""
        return {
            self.digests[entry.seed]
            for entry in self.entries
            if (entry.oracle == EXCEPTION or entry.outcome == NONFINITE)
            and not any(side.has_dismissed(entry, self.digests[entry.seed]) for side in sides)
        }

    def unsettled(self) -> set[bytes]:
        """The unbroken seeds that show nothing about the model, whatever the budget was."""
        marks, scopes = self.marks, self.header.components.mutators.values()
        is_short = np.zeros_like(self.table.usable)
        regions = [None if scope.idle else scope.region for scope in scopes]
        for lack in shortfalls(marks, regions, math.prod(self.header.space["shape"])):
            is_short |= lack.samples > 0
        # Corpora of format 1 did not count the samples that were judged.
        is_counted = marks.judged.any() or self.summary.abstained == self.summary.samples
        was_judged = (marks.judged if is_counted else marks.tried).any(0) | marks.steps.any(0)
        is_open = ~was_judged | marks.failed.any(0) | (is_short & marks.flat.any(0))
        is_open |= label_only(self.header, self.table, marks)
        return self.chosen(is_open & self.table.usable & ~marks.broken.any(0))


class Pair:
    """A later campaign, held against the first."""

    def __init__(self, first: Side, other: Side, sides: Sequence[Side]) -> None:
        self.first, self.other = first, other
        self.level = _FALSE_ALARMS / 2 / (len(sides) - 1)
        self.shared = _shared(first, other)
        self.before, self.after = _breaks(first, other, sides), _breaks(other, first, sides)
        tried = [
            side.chosen(side.marks.tried.any(0) | ~side.table.usable) for side in (first, other)
        ]
        self.tried = tried[0] & tried[1] & set(self.shared)
        self.both = self.before.keys() & self.after.keys() & self.tried
        #: The two distances of each seed, unless only one of them was minimised.
        self.distances = [
            (old.distance, new.distance)
            for old, new in ((self.before[seed], self.after[seed]) for seed in self.both)
            if old.is_minimized == new.is_minimized or not (old.distance and new.distance)
        ]
        finders = {entry.mutator for side in (first, other) for entry in side.entries}
        self.differences = list(differences(first.header, other.header, finders))
        #: The seeds that each gets wrong as they are, and those near which it crashes. Where nearly
        #: all seeds break on both models, the other tests would not see these.
        self.wrong = [
            {seed for seed, own in breaks.items() if not own.distance} & set(self.shared)
            for breaks in (self.before, self.after)
        ]
        self.crashes = [side.crashes(sides) & self.tried for side in (first, other)]
        self.facts = self._facts()

    def has_more(self, old: set[bytes], new: set[bytes]) -> bool:
        return sign_test(len(new - old), len(old - new)) < self.level

    def _facts(self) -> dict[str, Any]:
        here, there = (len(b.keys() & self.tried - self.both) for b in (self.after, self.before))
        measured = self.distances if self.first.summary.norm == self.other.summary.norm else []
        closer = sum(new < _TIE * old for old, new in measured)
        farther = sum(old < _TIE * new for old, new in measured)
        chances = sign_test(here, there), sign_test(closer, farther)
        is_worse = min(chances) < self.level or self.larger_error() is not None
        is_worse |= self.has_more(*self.wrong) or self.has_more(*self.crashes)
        is_better = min(sign_test(there, here), sign_test(farther, closer)) < self.level
        return {
            "corpus": str(self.other.path),
            "seeds": len(self.tried),
            "broken_in_both": len(self.both),
            "only_here": here,
            "only_in_first": there,
            "closer": closer,
            "farther": farther,
            "p_more_broken": chances[0],
            "p_closer": chances[1],
            "verdict": "worse" if is_worse else "better" if is_better else "alike",
        }

    def scores(self) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]] | None:
        """For the shared seeds that both answer: each model's scores, and the expected answers."""
        first, other = self.first, self.other
        if first.table.labels.shape[1:] != other.table.labels.shape[1:]:  # the tasks differ
            return None
        old, new = (side.table.scores[side.rows(self.shared)] for side in (first, other))
        teacher = other if other.header.labelled else first
        expected = teacher.table.labels[teacher.rows(self.shared)]
        if first.summary.task == "regression":
            rows = np.isfinite(old).all(1) & np.isfinite(new).all(1)
        else:
            rows = np.isfinite(old.max(1)) & np.isfinite(new.max(1))
        return (old[rows], new[rows], expected[rows]) if rows.any() else None

    @property
    def is_labelled(self) -> bool:
        return self.first.header.labelled or self.other.header.labelled

    def larger_error(self) -> float | None:
        """How many times a regression's error on the seeds has grown, if beyond chance.

        Broken seeds would not show that, since an oracle may allow a multiple of that error.
        """
        if self.first.summary.task != "regression" or not self.is_labelled:
            return None
        if (scores := self.scores()) is None:
            return None
        old, new, labels = (values.astype(np.float64) for values in scores)
        rounding = 1e-5 * np.abs(labels).max(0) + 1e-300
        before, after = (np.sqrt(np.square(own - labels).mean(0)) + rounding for own in (old, new))
        # The logarithm of two like models' ratio has a deviation of about 1 over the root of n.
        allowed = max(_ALIKE_ERRORS, math.exp(3 / math.sqrt(len(labels))))
        return ratio if (ratio := float((after / before).max())) > allowed else None


def read_side(path: Path) -> Side:
    summary = Corpus(path).summary()
    with listing(path) as listed:
        digests = [
            hashlib.sha256(listed.seeds.one(listed.records, seed).tobytes()).digest()
            for seed in range(len(listed.table))
        ]
        seeds = {digests[seed]: int(seed) for seed in listed.table.whole.nonzero()[0]}
        stored = listed.table, listed.marks(), listed.entries, listed.dismissals
        return Side(path, listed.header, summary, *stored, digests, seeds)


def _shared(first: Side, other: Side) -> list[bytes]:
    """A seed that has another label in each campaign is not the same seed."""
    seeds = [seed for seed in first.seeds if seed in other.seeds]
    ours, theirs = (side.table.labels[side.rows(seeds)] for side in (first, other))
    if not (first.header.labelled and other.header.labelled):
        return seeds
    return [s for s, a, b in zip(seeds, ours, theirs, strict=True) if np.array_equal(a, b)]


def _breaks(side: Side, peer: Side, sides: Sequence[Side]) -> dict[bytes, Break]:
    """Without labels no seed is skipped for a wrong class, so the peer's labels stand in."""
    breaks = side.breaks(sides)
    are_classes = side.summary.task == peer.summary.task == "classification"
    if are_classes and peer.header.labelled and not side.header.labelled:
        for seed in side.seeds.keys() & peer.seeds.keys():
            if side.table.labels[side.seeds[seed]] != peer.table.labels[peer.seeds[seed]]:
                breaks[seed] = Break(0.0)
    return breaks


def sign_test(heads: int, tails: int) -> float:
    """Of at least so many heads from a fair coin: the exact sign test, and McNemar's."""
    throws, ways, total = heads + tails, 1, 0
    for count in range(tails + 1):
        total, ways = total + ways, ways * (throws - count) // (count + 1)
    return float(total / 2**throws)


def budgets(pair: Pair) -> str:
    return f"{pair.first.budget:,.1f} queries a seed against {pair.other.budget:,.1f}"
