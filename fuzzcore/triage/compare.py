"""The gate of `compare`: what it refuses, and when it fails or is inconclusive."""

import math
import os
import statistics
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fuzzcore.errors import InputError, log
from fuzzcore.triage.pairing import Pair, Side, budgets, read_side, sign_test
from fuzzcore.util.paths import shown_spec
from fuzzcore.util.result import Result

_LEAST_BUDGET = 0.5
#: So many shared seeds will do, however many more the first campaign has.
_ENOUGH_SEEDS = 50


def require_varied_answers(pair: Pair) -> None:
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


def require_like_campaigns(pair: Pair) -> None:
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
            f"{other.path} had under half the budget of {first.path}: {budgets(pair)}.",
            f"Bring it level: fuzzcore resume {other.path} --queries {missing}",
        )


def worse_gate(pairs: Sequence[Pair]) -> dict[str, Any]:
    for pair in pairs:
        if pair.facts["verdict"] == "worse":
            return {"passed": False, "reason": _how_worse(pair)}
    for pair in pairs:
        if doubt := next(_doubts(pair), None):
            return {"passed": False, "reason": f"inconclusive: {doubt}"}
    return {"passed": True, "reason": f"nothing is worse than {pairs[0].first.path} beyond chance"}


def _how_worse(pair: Pair) -> str:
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


def _doubts(pair: Pair) -> Iterator[str]:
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
            "of this ball; have it return unrounded scores, such as logits"
        )
    if sign_test(room := _room(pair), 0) >= pair.level:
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


def _room(pair: Pair) -> int:
    """The most seeds that one of the two sign tests could have counted against the later model."""
    settled = pair.tried - pair.other.unsettled()
    fixed = (settled & pair.before.keys()) - pair.after.keys()
    could_be_closer = [old for old, _ in pair.distances] + [pair.before[s].distance for s in fixed]
    return max(len(pair.tried - pair.before.keys()), sum(old > 0 for old in could_be_closer))


def _answers_differ(pair: Pair) -> bool:
    if pair.is_labelled or (scores := pair.scores()) is None:
        return False
    old, new, _ = (values.astype(np.float64) for values in scores)
    if pair.first.summary.task == "classification":
        return bool((old.argmax(1) != new.argmax(1)).mean() > 0.5)
    # By more than half of what the first model's answers vary.
    return bool(np.square(new - old).mean() > (old.var(0).mean() or np.square(old).mean()) / 4)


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
