"""Campaigns side by side, paired by seed, and whether a later one is worse than the first."""

import hashlib
import math
import os
import statistics
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fuzzcore.corpus.listing import listing
from fuzzcore.corpus.reader import Corpus
from fuzzcore.corpus.schema import Header
from fuzzcore.corpus.summary import Summary
from fuzzcore.errors import InputError, log
from fuzzcore.result import Result

#: The chance that the gate fails although nothing differs, over all of its tests.
_FALSE_ALARMS = 0.01
#: Closer distances than this ratio are a tie: one search may be a little luckier throughout.
_TIE = 0.95
_ALIKE_BUDGETS, _LEAST_SHARE_TRIED = 0.8, 0.5
_SETTINGS = ("task", "radius", "norm", "black_box", "oracle", "mutator", "coverage", "scheduler")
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


@dataclass(frozen=True)
class _Side:
    path: Path
    header: Header
    summary: Summary
    #: A seed is known by its content, so its row may differ.
    seeds: set[bytes]
    skipped: set[bytes]
    tried: set[bytes]
    #: By (seed, oracle, region, outcome).
    distances: dict[tuple[bytes, str, str, int], float]
    dismissed: set[tuple[bytes, str, str, int]]
    is_minimized: bool

    def closest(self, dismissed: set[Any]) -> dict[bytes, float]:
        """By broken seed. One that is skipped is broken at no distance."""
        closest = dict.fromkeys(self.skipped, 0.0)
        for key, distance in self.distances.items():
            if key not in dismissed:
                closest[key[0]] = min(distance, closest.get(key[0], math.inf))
        return closest


def compare(corpora: Iterable[str | os.PathLike[str]], fail_if_worse: bool = False) -> Comparison:
    """Each campaign after the first is compared with that."""
    paths = [Path(corpus).expanduser() for corpus in corpora]
    if len(paths) < 2:
        raise InputError("there is only one campaign to compare.", "Name the old, then the new.")
    first, *others = sides = list(map(_read, paths))
    # What a person has judged unreal on one model is so on the other.
    dismissed = set().union(*(side.dismissed for side in sides))
    pairs = [_paired(first, side, dismissed, _FALSE_ALARMS / 2 / len(others)) for side in others]
    warnings = [
        f"{first.path} and {o.path} differ {how}." for o in others for how in _gaps(first, o)
    ]
    for side in others:
        if fail_if_worse and not first.seeds & side.seeds:
            raise InputError(
                f"{first.path} and {side.path} have no seed in common.",
                "Run both campaigns on the same seeds, at the same size.",
            )
    for warning in warnings:
        log.warning(warning)
    gate = _gate(first, others, pairs) if fail_if_worse else None
    return Comparison([_totals(side, dismissed) for side in sides], pairs, warnings, gate)


def _read(path: Path) -> _Side:
    summary = Corpus(path).summary()
    with listing(path) as listed:
        table, tried = listed.table, listed.marks().tried.any(0)
        ids = [
            hashlib.sha256(listed.seeds.one(listed.records, seed).tobytes()).digest()
            for seed in range(len(table))
        ]
        entries = {(ids[e.seed], e.oracle, e.region, e.outcome): e for e in listed.entries}

    def chosen(flags: Any) -> set[bytes]:
        return {ids[seed] for seed in flags.nonzero()[0]}

    return _Side(
        *(path, listed.header, summary),
        *(chosen(table.whole), chosen(table.whole & ~table.usable), chosen(tried)),
        distances={key: entry.distance for key, entry in entries.items()},
        dismissed={key for key, entry in entries.items() if entry in listed.dismissals},
        is_minimized=any(entry.minimized for entry in entries.values()),
    )


def _totals(side: _Side, dismissed: set[Any]) -> dict[str, Any]:
    distances = [distance for distance in side.closest(dismissed).values() if distance]
    totals = {name: getattr(side.summary, name) for name in _TOTALS}
    median = statistics.median(distances) if distances else None
    return {"corpus": str(side.path)} | totals | {"median_distance": median}


def _have_like_distances(one: _Side, other: _Side) -> bool:
    return one.summary.norm == other.summary.norm and one.is_minimized == other.is_minimized


def _paired(first: _Side, other: _Side, dismissed: set[Any], level: float) -> dict[str, Any]:
    seeds = (first.tried | first.skipped) & (other.tried | other.skipped)
    before, after = (
        {seed: d for seed, d in side.closest(dismissed).items() if seed in seeds}
        for side in (first, other)
    )
    both = before.keys() & after.keys()
    here, there = len(after) - len(both), len(before) - len(both)
    measured = both if _have_like_distances(first, other) else set()
    closer = sum(after[seed] < _TIE * before[seed] for seed in measured)
    farther = sum(before[seed] < _TIE * after[seed] for seed in measured)
    chances = _chance(here, there), _chance(closer, farther)
    is_better = min(_chance(there, here), _chance(farther, closer)) < level
    return {
        "corpus": str(other.path),
        "seeds": len(seeds),
        "broken_in_both": len(both),
        "only_here": here,
        "only_in_first": there,
        "closer": closer,
        "farther": farther,
        "p_more_broken": chances[0],
        "p_closer": chances[1],
        "verdict": "worse" if min(chances) < level else "better" if is_better else "alike",
    }


def _chance(heads: int, tails: int) -> float:
    """Of at least so many heads from a fair coin: the exact sign test, and McNemar's."""
    throws, ways, total = heads + tails, 1, 0
    for count in range(tails + 1):
        total, ways = total + ways, ways * (throws - count) // (count + 1)
    return float(total / 2**throws)


def _gaps(first: _Side, other: _Side) -> Iterator[str]:
    if first.seeds != other.seeds:
        yield f"in their seeds: they share {len(first.seeds & other.seeds):,}"
    for key in _SETTINGS:
        if (ours := first.header.settings.get(key)) != (theirs := other.header.settings.get(key)):
            texts = (" ".join(v) or "none" if isinstance(v, list) else v for v in (ours, theirs))
            yield "in --{}: {} against {}".format(key.replace("_", "-"), *texts)
    budgets = first.summary.queries, other.summary.queries
    if min(budgets) < _ALIKE_BUDGETS * max(budgets):
        yield "in budget: {:,} queries against {:,}".format(*budgets)
    if first.is_minimized != other.is_minimized:
        yield "in that one was minimised, so their distances are not compared"


def _gate(first: _Side, others: Sequence[_Side], pairs: Sequence[dict[str, Any]]) -> dict[str, Any]:
    for other, pair in zip(others, pairs, strict=True):
        if pair["seeds"] < _LEAST_SHARE_TRIED * len(shared := first.seeds & other.seeds):
            reason = (
                f"only {pair['seeds']:,} of {len(shared):,} seeds were tried in both "
                f"{first.path} and {other.path}; give them a larger budget"
            )
            return {"passed": False, "reason": reason}
        if pair["verdict"] == "worse":
            is_count = pair["p_more_broken"] <= pair["p_closer"]
            how = "on more seeds" if is_count else "at smaller distances"
            reason = f"{other.path} breaks {how} than {first.path}, beyond what chance explains"
            return {"passed": False, "reason": reason}
    return {"passed": True, "reason": f"nothing is worse than {first.path} beyond chance"}
