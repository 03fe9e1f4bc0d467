"""Campaigns side by side, paired by seed, and whether a later one is worse than the first."""

import hashlib
import math
import os
import statistics
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fuzzcore.corpus.dismissals import Dismissals
from fuzzcore.corpus.doubts import label_only, shortfalls
from fuzzcore.corpus.findings import NONFINITE, Entry
from fuzzcore.corpus.listing import listing
from fuzzcore.corpus.reader import Corpus
from fuzzcore.corpus.schema import EXCEPTION, Header
from fuzzcore.corpus.seeds import SeedTable
from fuzzcore.corpus.summary import Summary
from fuzzcore.corpus.tally import Marks
from fuzzcore.errors import InputError, log
from fuzzcore.paths import shown_spec
from fuzzcore.result import Result
from fuzzcore.triage.likeness import differences

#: The chance that the two tests on broken seeds find a model worse although nothing differs.
_FALSE_ALARMS = 0.01
#: Closer distances than this ratio are a tie: one search may be a little luckier throughout.
_TIE = 0.95
_ALIKE_BUDGETS, _LEAST_BUDGET = 0.8, 0.5
#: So many shared seeds will do, however many more the first campaign has.
_ENOUGH_SEEDS = 50
#: Two like regressions' errors may differ by this ratio, however many seeds there are.
_ALIKE_ERRORS = 1.1
#: These change how well a campaign searches, but not for what.
_STRATEGY = ("black_box", "coverage", "scheduler")
_TOTALS = (
    *("model", "seeds", "seeds_skipped", "seeds_tried", "seeds_broken", "findings", "class_pairs"),
    *("dismissed", "samples", "queries", "seconds"),
)


@dataclass(frozen=True)
class Comparison(Result):
    """Each attribute is a key of the JSON output; docs/triage.md describes them."""

    campaigns: list[dict[str, Any]]
    #: For each campaign after the first, against that.
    pairs: list[dict[str, Any]]
    warnings: list[str]
    gate: dict[str, Any] | None


class _Break(NamedTuple):
    """A seed's closest finding. A seed that is skipped is broken at no distance."""

    distance: float
    is_minimized: bool = False


@dataclass(frozen=True)
class _Side:
    path: Path
    header: Header
    summary: Summary
    table: SeedTable
    marks: Marks
    entries: list[Entry]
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

    def has_dismissed(self, entry: Entry, seed: bytes) -> bool:
        """`entry` may be another campaign's."""
        is_possible = self.dismissals.judged and seed in self.seeds
        return bool(is_possible) and replace(entry, seed=self.seeds[seed]) in self.dismissals

    def breaks(self, sides: Sequence["_Side"]) -> dict[bytes, _Break]:
        """What a person has judged unreal on one model is so on the others."""
        breaks = dict.fromkeys(self.chosen(self.table.whole & ~self.table.usable), _Break(0.0))
        for entry in self.entries:
            seed, own = self.digests[entry.seed], _Break(entry.distance, entry.minimized)
            if not any(side.has_dismissed(entry, seed) for side in sides):
                breaks[seed] = min(own, breaks.get(seed, own))
        return breaks

    def crashes(self, sides: Sequence["_Side"]) -> set[bytes]:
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


class _Pair:
    """A later campaign, held against the first."""

    def __init__(self, first: _Side, other: _Side, sides: Sequence[_Side]) -> None:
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
        return _chance(len(new - old), len(old - new)) < self.level

    def _facts(self) -> dict[str, Any]:
        here, there = (len(b.keys() & self.tried - self.both) for b in (self.after, self.before))
        measured = self.distances if self.first.summary.norm == self.other.summary.norm else []
        closer = sum(new < _TIE * old for old, new in measured)
        farther = sum(old < _TIE * new for old, new in measured)
        chances = _chance(here, there), _chance(closer, farther)
        is_worse = min(chances) < self.level or self.larger_error() is not None
        is_worse |= self.has_more(*self.wrong) or self.has_more(*self.crashes)
        is_better = min(_chance(there, here), _chance(farther, closer)) < self.level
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


def compare(corpora: Iterable[str | os.PathLike[str]], fail_if_worse: bool = False) -> Comparison:
    """Each campaign after the first is compared with that."""
    paths = [Path(corpus).expanduser() for corpus in corpora]
    if len(paths) < 2:
        raise InputError("there is only one campaign to compare.", "Name the old, then the new.")
    first, *others = sides = list(map(_read, paths))
    pairs = [_Pair(first, other, sides) for other in others]
    for pair in pairs:
        _require_varied_answers(pair)
        if fail_if_worse:
            _require_like_campaigns(pair)
    warnings = [
        f"{first.path} and {p.other.path} differ in {how}." for p in pairs for how in _gaps(p)
    ]
    for warning in warnings:
        log.warning(warning)
    totals, gate = [_totals(side, sides) for side in sides], _gate(pairs) if fail_if_worse else None
    return Comparison(totals, [pair.facts for pair in pairs], warnings, gate)


def _read(path: Path) -> _Side:
    summary = Corpus(path).summary()
    with listing(path) as listed:
        digests = [
            hashlib.sha256(listed.seeds.one(listed.records, seed).tobytes()).digest()
            for seed in range(len(listed.table))
        ]
        seeds = {digests[seed]: int(seed) for seed in listed.table.whole.nonzero()[0]}
        stored = listed.table, listed.marks(), listed.entries, listed.dismissals
        return _Side(path, listed.header, summary, *stored, digests, seeds)


def _shared(first: _Side, other: _Side) -> list[bytes]:
    """A seed that has another label in each campaign is not the same seed."""
    seeds = [seed for seed in first.seeds if seed in other.seeds]
    ours, theirs = (side.table.labels[side.rows(seeds)] for side in (first, other))
    if not (first.header.labelled and other.header.labelled):
        return seeds
    return [s for s, a, b in zip(seeds, ours, theirs, strict=True) if np.array_equal(a, b)]


def _breaks(side: _Side, peer: _Side, sides: Sequence[_Side]) -> dict[bytes, _Break]:
    """Without labels no seed is skipped for a wrong class, so the peer's labels stand in."""
    breaks = side.breaks(sides)
    are_classes = side.summary.task == peer.summary.task == "classification"
    if are_classes and peer.header.labelled and not side.header.labelled:
        for seed in side.seeds.keys() & peer.seeds.keys():
            if side.table.labels[side.seeds[seed]] != peer.table.labels[peer.seeds[seed]]:
                breaks[seed] = _Break(0.0)
    return breaks


def _totals(side: _Side, sides: Sequence[_Side]) -> dict[str, Any]:
    distances = [own.distance for own in side.breaks(sides).values() if own.distance]
    totals = {name: getattr(side.summary, name) for name in _TOTALS}
    median = statistics.median(distances) if distances else None
    return {"corpus": str(side.path)} | totals | {"median_distance": median}


def _chance(heads: int, tails: int) -> float:
    """Of at least so many heads from a fair coin: the exact sign test, and McNemar's."""
    throws, ways, total = heads + tails, 1, 0
    for count in range(tails + 1):
        total, ways = total + ways, ways * (throws - count) // (count + 1)
    return float(total / 2**throws)


def _gaps(pair: _Pair) -> Iterator[str]:
    first, other = pair.first, pair.other
    if not len(first.seeds) == len(other.seeds) == len(pair.shared):
        yield f"their seeds or labels: they share {len(pair.shared):,}"
    yield from pair.differences
    for key in _STRATEGY:
        values = [side.header.settings.get(key) for side in (first, other)]
        texts = [" ".join(sorted(v)) or "none" if isinstance(v, list) else str(v) for v in values]
        if texts[0] != texts[1]:
            yield "--{}: {} against {}".format(key.replace("_", "-"), *map(shown_spec, texts))
    if min(first.budget, other.budget) < _ALIKE_BUDGETS * max(first.budget, other.budget):
        yield f"budget: {_budgets(pair)}"
    if left_out := len(pair.both) - len(pair.distances):
        yield f"what was minimised, so the distances of {left_out:,} seeds are not compared"


def _budgets(pair: _Pair) -> str:
    return f"{pair.first.budget:,.1f} queries a seed against {pair.other.budget:,.1f}"


def _require_varied_answers(pair: _Pair) -> None:
    """Nothing breaks a constant model, so it would look the better one."""
    if (scores := pair.scores()) is None:
        return
    _, new, expected = scores
    answers = new.argmax(1) if pair.other.summary.task == "classification" else new
    if (answers == answers[0]).all() and not (expected == expected[0]).all():
        what = f"one class, {answers[0]}" if answers.ndim == 1 else "the same answer"
        raise InputError(
            f"the model of {pair.other.path} gives all {len(answers):,} seeds {what}, "
            "where they should have several.",
            "Check that its weights are loaded, and its --mean and --std. Then run it again.",
        )


def _require_like_campaigns(pair: _Pair) -> None:
    first, other = pair.first, pair.other
    if not pair.shared:
        raise InputError(
            f"{first.path} and {other.path} have no seed in common.",
            "Run both campaigns on the same seeds and labels, at the same size.",
        )
    if pair.differences:
        raise InputError(
            f"{first.path} and {other.path} cannot be gated against each other, since they differ "
            f"in {'; in '.join(pair.differences)}.",
            "Run both with the same settings. If a default has changed, run the baseline again.",
        )
    if other.budget < _LEAST_BUDGET * first.budget:
        missing = math.ceil((first.budget - other.budget) * other.summary.seeds)
        raise InputError(
            f"{other.path} had under half the budget of {first.path}: {_budgets(pair)}.",
            f"Bring it level: fuzzcore resume {other.path} --queries {missing}",
        )


def _gate(pairs: Sequence[_Pair]) -> dict[str, Any]:
    for pair in pairs:
        if pair.facts["verdict"] == "worse":
            return {"passed": False, "reason": _how_worse(pair)}
    for pair in pairs:
        if doubt := next(_doubts(pair), None):
            return {"passed": False, "reason": f"inconclusive: {doubt}"}
    return {"passed": True, "reason": f"nothing is worse than {pairs[0].first.path} beyond chance"}


def _how_worse(pair: _Pair) -> str:
    first, other, facts = pair.first.path, pair.other.path, pair.facts
    if ratio := pair.larger_error():
        return f"{other} has {ratio:.3g} times the error of {first} on the seeds themselves"
    if min(facts["p_more_broken"], facts["p_closer"]) >= pair.level:
        is_wrong = pair.has_more(*pair.wrong)
        old, new = map(len, pair.wrong if is_wrong else pair.crashes)
        what = "is wrong on" if is_wrong else "raises, or returns NaN or infinity, near"
        return f"the model of {other} {what} {new:,} seeds, against {old:,} in {first}"
    how = "on more seeds" if facts["p_more_broken"] <= facts["p_closer"] else "at smaller distances"
    return f"{other} breaks {how} than {first}, beyond what chance explains"


def _doubts(pair: _Pair) -> Iterator[str]:
    """Why the later model could be worse although no test says so."""
    first, other, shared = pair.first, pair.other, set(pair.shared)
    if other.summary.stopped in ("error", None):
        yield f"{other.path} ended in an error, was killed or is still running; let it finish"
    if len(shared) < min(_ENOUGH_SEEDS, len(first.seeds) / 2):
        yield (
            f"{other.path} has only {len(shared):,} of the {len(first.seeds):,} seeds of "
            f"{first.path}; run both on the same seeds"
        )
    if 2 * len(pair.tried) < len(shared):
        yield (
            f"only {len(pair.tried):,} of {len(shared):,} seeds were tried in both "
            f"{first.path} and {other.path}; give them a larger budget"
        )
    if 2 * other.summary.doubts["label_only"] > other.summary.seeds:
        yield (
            f"the model of {other.path} gives most seeds only a class, which cannot guide a search "
            "of this ball; have it return its logits or unrounded probabilities"
        )
    if _chance(room := _room(pair), 0) >= pair.level:
        yield (
            f"only {room} seeds could show that {other.path} is worse, which is too few; "
            "use more seeds or a larger budget, and minimise both campaigns or neither"
        )
    if other.summary.doubts["one_class"]:
        yield f"the model of {other.path} gave every input one class; add a seed of another class"
    old, new = (
        (breaks.keys() | side.unsettled()) & shared
        for side, breaks in ((first, pair.before), (other, pair.after))
    )
    if pair.has_more(old, new):
        yield (
            f"{other.path} would be worse if its {len(new - pair.after.keys()):,} unsettled seeds "
            "broke: they had no judged sample, gradients of zero, only a class, or a failure that "
            "was not stored; give it a larger budget"
        )
    if pair.crashes[1] and not first.crashes([]):
        yield (
            f"the model of {other.path} raises, or returns NaN or infinity, near "
            f"{len(pair.crashes[1]):,} seeds, and that of {first.path} never did; "
            "fix it, or dismiss those findings"
        )
    if _answers_differ(pair):
        yield (
            f"the models of {first.path} and {other.path} answer most seeds differently, and "
            "without labels neither is known to be right; label the seeds"
        )


def _room(pair: _Pair) -> int:
    """The most seeds that one of the two sign tests could have counted against the later model."""
    settled = pair.tried - pair.other.unsettled()
    mended = (settled & pair.before.keys()) - pair.after.keys()
    could_be_closer = [old for old, _ in pair.distances] + [pair.before[s].distance for s in mended]
    return max(len(pair.tried - pair.before.keys()), sum(old > 0 for old in could_be_closer))


def _answers_differ(pair: _Pair) -> bool:
    if pair.is_labelled or (scores := pair.scores()) is None:
        return False
    old, new, _ = (values.astype(np.float64) for values in scores)
    if pair.first.summary.task == "classification":
        return bool((old.argmax(1) != new.argmax(1)).mean() > 0.5)
    # By more than half of what the first model's answers vary.
    return bool(np.square(new - old).mean() > (old.var(0).mean() or np.square(old).mean()) / 4)
