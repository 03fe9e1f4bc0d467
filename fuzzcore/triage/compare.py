"""Campaigns side by side: their totals, and how each differs from the first."""

import os
import statistics
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fuzzcore.errors import InputError, log
from fuzzcore.paths import shown_spec
from fuzzcore.result import Result
from fuzzcore.triage.compare_gate import require_like_campaigns, require_varied_answers, worse_gate
from fuzzcore.triage.pairing import Pair, Side, budgets, read_side

_ALIKE_BUDGETS = 0.8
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


def compare(corpora: Iterable[str | os.PathLike[str]], fail_if_worse: bool = False) -> Comparison:
    """Each campaign after the first is compared with that."""
    paths = [Path(corpus).expanduser() for corpus in corpora]
    if len(paths) < 2:
        raise InputError("there is only one campaign to compare.", "Name the old, then the new.")
    first, *others = sides = list(map(read_side, paths))
    pairs = [Pair(first, other, sides) for other in others]
    for pair in pairs:
        require_varied_answers(pair)
        if fail_if_worse:
            require_like_campaigns(pair)
    warnings = [
        f"{first.path} and {p.other.path} differ in {how}." for p in pairs for how in _gaps(p)
    ]
    for warning in warnings:
        log.warning(warning)
    totals, gate = (
        [_totals(side, sides) for side in sides],
        worse_gate(pairs) if fail_if_worse else None,
    )
    return Comparison(totals, [pair.facts for pair in pairs], warnings, gate)


def _totals(side: Side, sides: Sequence[Side]) -> dict[str, Any]:
    distances = [own.distance for own in side.breaks(sides).values() if own.distance]
    totals = {name: getattr(side.summary, name) for name in _TOTALS}
    median = statistics.median(distances) if distances else None
    return {"corpus": str(side.path)} | totals | {"median_distance": median}


def _gaps(pair: Pair) -> Iterator[str]:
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
        yield f"budget: {budgets(pair)}"
    if left_out := len(pair.both) - len(pair.distances):
        yield f"what was minimised, so the distances of {left_out:,} seeds are not compared"
