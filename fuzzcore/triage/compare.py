"""The `compare` command, and its gate: which campaigns it refuses, fails, or cannot decide on."""

import math
import os
import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from fuzzcore.corpus.schema.header import TaskInfo
from fuzzcore.corpus.schema.seeds import same_scores
from fuzzcore.errors import InputError, log
from fuzzcore.triage.compare_levels import LevelPair, totals_of
from fuzzcore.triage.pairing import SIMILAR_BUDGET_RATIO, Campaign, Pair, SeedScores
from fuzzcore.util.paths import shown_spec
from fuzzcore.util.result import Result
from fuzzcore.util.statistics import sign_test

#: The gate refuses a later campaign with less than this share of the baseline's budget.
_LEAST_BUDGET_RATIO = 0.5
#: This many shared seeds are enough for the gate, however many the first campaign has.
_ENOUGH_SEEDS = 50
#: These settings change how well a campaign searches, but not what it searches for.
_STRATEGY = ("black_box", "coverage", "scheduler")
_TOTALS = (
    *("model", "seeds", "seeds_skipped", "seeds_tried", "seeds_broken", "findings", "class_pairs"),
    *("dismissed", "samples", "queries", "seconds", "median_least_distance"),
)
#: The share of seeds broken is given at these quantiles of all campaigns' least distances.
_QUANTILES = (0.1, 0.25, 0.5, 0.75, 0.9, 1)


@dataclass(frozen=True)
class Comparison(Result):
    """The result of `compare`. Each attribute is a key of the JSON output."""

    #: Each campaign's main totals, and under `broken_within` its shares of seeds by distance.
    campaigns: list[dict[str, Any]]
    #: For each later campaign: its counts and p-values against the first, and a `verdict`.
    pairs: list[dict[str, Any]]
    #: The differences between the campaigns that may make the comparison unfair.
    warnings: list[str]
    #: `passed` and `reason`, if a gate was asked for.
    gate: dict[str, Any] | None


def compare(corpora: Iterable[str | os.PathLike[str]], fail_if_worse: bool = False) -> Comparison:
    """Compare later campaigns with a baseline, seed by seed, to see if a new model is less robust.

    It reads only the corpora, and needs no model. Corpora of `conditions` are paired by seed and
    level, and compared by their scores.

    Args:
        corpora: Two or more campaign folders or packs. The first is the baseline.
        fail_if_worse: Whether to add a gate. The gate fails if a later campaign is significantly
            worse, and also if the evidence is too weak to rule that out.

    Returns:
        A `Comparison`. Its `campaigns` has each campaign's totals, and its `pairs` has the
        `verdict` on each later campaign: "worse", "better" or "alike". Its `warnings` lists the
        settings that differ, and its `gate` has `passed` and `reason`, or is None without a gate.

    Raises:
        InputError: If there are fewer than two corpora, if one cannot be read, or if a later model
            gives all seeds the same answer. With a gate, also if the campaigns differ in what they
            searched for, share no seed, or if a later one had less than half the budget.
    """
    paths = [Path(corpus).expanduser() for corpus in corpora]
    if len(paths) < 2:
        raise InputError("there is only one campaign to compare.", "Name the old, then the new.")
    campaigns = [Campaign(path) for path in paths]
    pairs = [Pair(campaigns[0], later, campaigns) for later in campaigns[1:]]
    for pair in pairs:
        _require_same_kind(pair)
        _require_varied_answers(pair)
    if campaigns[0].header.levels:
        return _compare_levels(pairs, fail_if_worse)
    for pair in pairs if fail_if_worse else ():
        _require_comparable(pair, pair.differences)
        _require_similar_budgets(pair)
    return Comparison(
        campaigns=_totals(campaigns),
        pairs=[pair.result for pair in pairs],
        warnings=[text for pair in pairs for text in _warn(pair, _search_differences(pair))],
        gate=_gate(pairs, _why_worse, _why_inconclusive) if fail_if_worse else None,
    )


def _compare_levels(pairs: Sequence[Pair], fail_if_worse: bool) -> Comparison:
    """Compare corpora of `conditions`."""
    paired = {pair: LevelPair(pair, len(pairs)) for pair in pairs}
    for pair, levels in paired.items():
        pair.result = levels.result
        if fail_if_worse:
            _require_comparable(pair, list(levels.differences()))

    def why_inconclusive(pair: Pair) -> Iterator[str]:
        return chain(paired[pair].why_inconclusive(), _why_models_do_not_compare(pair))

    return Comparison(
        campaigns=[totals_of(each) for each in (pairs[0].old, *(pair.new for pair in pairs))],
        pairs=[pair.result for pair in pairs],
        warnings=[text for pair in pairs for text in _warn(pair, paired[pair].differences())],
        gate=(
            _gate(pairs, lambda pair: paired[pair].why_worse(), why_inconclusive)
            if fail_if_worse
            else None
        ),
    )


def _warn(pair: Pair, differences: Iterable[str]) -> list[str]:
    """Log and return a warning for each of these differences, and for one in the seeds."""
    old, new = pair.old, pair.new
    if not len(old.seeds) == len(new.seeds) == len(pair.shared):
        differences = [f"their seeds or labels: they share {len(pair.shared):,}", *differences]
    warnings = [f"{old.path} and {new.path} differ in {each}." for each in differences]
    for warning in warnings:
        log.warning(warning)
    return warnings


def _totals(campaigns: Sequence[Campaign]) -> list[dict[str, Any]]:
    """Return each campaign's main totals, with the distances at which its seeds broke.

    All campaigns give their shares of broken seeds at the same distances. A skipped seed counts as
    broken at 0.
    """
    distances = [[each.distance for each in one.breaks(campaigns).values()] for one in campaigns]
    pooled = np.concatenate(distances)
    steps = {0.0} if (pooled == 0).any() else set()
    if pooled.any():
        steps.update(np.quantile(pooled[pooled > 0], _QUANTILES, method="inverted_cdf").tolist())
    return [
        {
            "corpus": str(campaign.path),
            **{name: getattr(campaign.summary, name) for name in _TOTALS},
            "median_distance": statistics.median(filter(None, own)) if any(own) else None,
            "broken_within": [
                [step, sum(distance <= step for distance in own) / len(campaign.seeds)]
                for step in sorted(steps)
            ],
        }
        for campaign, own in zip(campaigns, distances, strict=True)
    ]


def _search_differences(pair: Pair) -> Iterator[str]:
    """Yield each difference that deserves a warning, as the end of "they differ in ..."."""
    old, new = pair.old, pair.new
    yield from pair.differences
    for key in _STRATEGY:
        before, after = (_setting_text(each.header.settings.get(key)) for each in (old, new))
        if before != after:
            yield f"--{key.replace('_', '-')}: {shown_spec(before)} against {shown_spec(after)}"
    if min(old.budget, new.budget) < SIMILAR_BUDGET_RATIO * max(old.budget, new.budget):
        yield f"budget: {_budgets(pair)}"
    if pair.misled:
        yield f"their searches: {_bad_gradients(pair.misled)}"
    if left_out := len(pair.broken_in_both) - len(pair.distances):
        yield f"what was minimised, so the distances of {left_out:,} seeds are not compared"


def _setting_text(value: object) -> str:
    return (" ".join(sorted(value)) or "none") if isinstance(value, list) else str(value)


def _budgets(pair: Pair) -> str:
    return f"{pair.old.budget:,.1f} queries a seed against {pair.new.budget:,.1f}"


def _bad_gradients(campaign: Campaign) -> str:
    return f"the gradients of the model of {campaign.path} are zero, partial or misleading"


def _require_same_kind(pair: Pair) -> None:
    if bool(pair.old.header.levels) != bool(pair.new.header.levels):
        raise InputError(
            f"only one of {pair.old.path} and {pair.new.path} holds the scores of `conditions`.",
            "Make both with the same command.",
        )


def _require_varied_answers(pair: Pair) -> None:
    """Raise if the new model gives all shared seeds one answer, although their labels differ.

    Nothing breaks a constant model, so it would look better than the old model.
    """
    if pair.scores is None:
        return
    has_classes, labels = pair.new.header.task.has_classes, pair.scores.labels
    answers = pair.scores.new.argmax(1) if has_classes else pair.scores.new
    if (answers == answers[0]).all() and not (labels == labels[0]).all():
        answer = f"one class, {answers[0]}" if has_classes else "the same answer"
        raise InputError(
            f"the model of {pair.new.path} gives all {len(answers):,} seeds {answer}, "
            "where they should have several.",
            "Check that its weights are loaded, and its --mean and --std. Then run it again.",
        )


def _require_comparable(pair: Pair, differences: Sequence[str]) -> None:
    """Raise unless the campaigns share a seed, and have no `differences` in what they tested."""
    old, new = pair.old, pair.new
    if not pair.shared:
        raise InputError(
            f"{old.path} and {new.path} have no seed in common.",
            "Run both campaigns on the same seeds and labels, at the same size.",
        )
    if differences:
        raise InputError(
            f"{old.path} and {new.path} cannot be gated against each other, since they differ "
            f"in {'; in '.join(differences)}.",
            "Run both with the same settings. If a default has changed, run the baseline again.",
        )


def _require_similar_budgets(pair: Pair) -> None:
    """Raise if the new campaign had under half the budget of the old one."""
    old, new = pair.old, pair.new
    if new.budget < _LEAST_BUDGET_RATIO * old.budget:
        missing = math.ceil((old.budget - new.budget) * new.summary.seeds)
        raise InputError(
            f"{new.path} had under half the budget of {old.path}: {_budgets(pair)}.",
            f"Bring it level: fuzzcore resume {new.path} --queries {missing}",
        )


def _gate(
    pairs: Sequence[Pair],
    why_worse: Callable[[Pair], str],
    why_inconclusive: Callable[[Pair], Iterator[str]],
) -> dict[str, Any]:
    """Return the verdict of --fail-if-worse."""
    for pair in pairs:
        if pair.result["verdict"] == "worse":
            return {"passed": False, "reason": why_worse(pair)}
    for pair in pairs:
        if reason := next(why_inconclusive(pair), None):
            return {"passed": False, "reason": f"inconclusive: {reason}"}
    return {"passed": True, "reason": f"nothing is worse than {pairs[0].old.path} beyond chance"}


def _why_worse(pair: Pair) -> str:
    """Say which test found the new campaign worse."""
    old, new = pair.old.path, pair.new.path
    p_more_broken, p_closer = pair.result["p_more_broken"], pair.result["p_closer"]
    if pair.error_growth:
        return f"{new} has {pair.error_growth:.3g} times the error of {old} on the seeds themselves"
    if pair.clean and pair.clean.why_worse:
        return f"against {old}, the model of {new} {pair.clean.why_worse}"
    p_closer = 1 if pair.lagging is pair.old else p_closer
    if min(p_more_broken, p_closer) < pair.significance:
        how = "on more seeds" if p_more_broken <= p_closer else "at smaller distances"
        return f"{new} breaks {how} than {old}, beyond what chance explains"
    is_wrong = pair.has_grown(*pair.wrong)
    before, after = map(len, pair.wrong if is_wrong else pair.crashes)
    failure = "is wrong on" if is_wrong else "raises, or returns NaN or infinity, near"
    return f"the model of {new} {failure} {after:,} seeds, against {before:,} in {old}"


def _why_inconclusive(pair: Pair) -> Iterator[str]:
    """Yield the reasons why the new model could be worse, although no test found it so."""
    old, new, shared, task = pair.old, pair.new, set(pair.shared), pair.new.header.task
    if not (task.has_classes or task.has_values):
        yield from _why_other_task_is_inconclusive(pair)
    if new.summary.stopped in ("error", None):
        yield f"{new.path} ended in an error, was killed or is still running; let it finish"
    yield from _why_models_do_not_compare(pair)
    if 2 * len(pair.tried) < len(shared):
        yield (
            f"only {len(pair.tried):,} of {len(shared):,} seeds were tried in both "
            f"{old.path} and {new.path}; give them a larger budget"
        )
    if 2 * new.summary.doubts["label_only"] > new.summary.seeds:
        yield (
            f"the model of {new.path} gives most seeds only a class, which cannot guide a search "
            "of this ball; have it return unrounded scores, such as logits"
        )
    before = (pair.old_breaks.keys() | old.unsettled()) & shared
    after = (pair.new_breaks.keys() | new.unsettled()) & shared
    if pair.has_grown(before, after):
        yield (
            f"{new.path} would be worse if its {len(after - pair.new_breaks.keys()):,} unsettled "
            "seeds broke: they had no judged sample, gradients of zero, only a class, or a failure "
            "that was not stored; give it a larger budget"
        )
    new_crashes = pair.crashes[1]
    if new_crashes and not old.crashes([]):  # Even a dismissed crash of the old model counts.
        yield (
            f"the model of {new.path} raises, or returns NaN or infinity, near "
            f"{len(new_crashes):,} seeds, and that of {old.path} never did; "
            "fix it, or dismiss those findings"
        )
    if pair.lagging is new or (pair.lagging and pair.result["p_closer"] < pair.significance):
        yield _why_lagging(pair, pair.lagging)
    if pair.misses_boundary:
        yield (
            f"the closest findings of {new.path} are far more confident than those of {old.path}, "
            "so its scores may have misled the search; minimise both campaigns"
        )
    if sign_test(informative := _informative_seeds(pair), 0) >= pair.significance:
        yield _too_few_seeds(pair, informative)


def _why_models_do_not_compare(pair: Pair) -> Iterator[str]:
    """Yield the reasons for doubt that come from the seeds, whatever was done with them."""
    old, new, task = pair.old, pair.new, pair.new.header.task
    if len(pair.shared) < min(_ENOUGH_SEEDS, len(old.seeds) / 2):
        yield (
            f"{new.path} has only {len(pair.shared):,} of the {len(old.seeds):,} seeds of "
            f"{old.path}; run both on the same seeds"
        )
    if new.summary.doubts["one_class"]:
        noun = "class" if task.has_classes else "output"
        yield f"the model of {new.path} gave every input one {noun}; add a seed of another {noun}"
    if pair.scores and not pair.is_labelled and _answers_differ(pair.scores, task):
        yield (
            f"the models of {old.path} and {new.path} answer most seeds differently, and "
            "without labels neither is known to be right; label the seeds"
        )


def _why_lagging(pair: Pair, lagging: Campaign) -> str:
    """Say why one campaign's search was the weaker, and how to bring the two level."""
    if pair.misled is lagging:
        return f"{_bad_gradients(lagging)}, so it looks too robust; run both with --black-box"
    more = math.ceil(abs(pair.old.budget - pair.new.budget) * lagging.summary.seeds)
    return (
        f"the distances depend on the budgets, which differ: {_budgets(pair)}; minimise both "
        f"campaigns, or bring them level: fuzzcore resume {lagging.path} --queries {more}"
    )


def _too_few_seeds(pair: Pair, informative: int) -> str:
    """Say that too few seeds could show a worse model, and what to do about that."""
    half, least = len(pair.shared) / 2, pair.old.least_distance
    cure = "use more seeds or a larger budget, and minimise both campaigns or neither"
    if sum(0 < old.distance <= least for old, _ in pair.distances) > half:
        cure = "most already fail after the smallest step of this norm, so use --norm l2"
    elif sum(not pair.new.has_sought(new) for _, new in pair.distances) > half:
        cure = "most break in both, so minimise both campaigns, or give them a larger budget"
    new = pair.new.path
    return f"only {informative} seeds could show that {new} is worse, which is too few; {cure}"


def _informative_seeds(pair: Pair) -> int:
    """Return how many seeds could have shown that the new model is worse.

    Of the tests of broken seeds and of distances, the one with more such seeds counts. A distance
    tells nothing if none can be smaller, or if the new search has not sought a smaller one.
    """
    could_break = pair.tried - pair.old_breaks.keys()
    settled = pair.tried - pair.new.unsettled()
    fixed = (settled & pair.old_breaks.keys()) - pair.new_breaks.keys()
    old_distances = [old.distance for old, new in pair.distances if pair.new.has_sought(new)]
    old_distances += [pair.old_breaks[seed].distance for seed in fixed]
    return max(
        len(could_break), sum(distance > pair.old.least_distance for distance in old_distances)
    )


def _why_other_task_is_inconclusive(pair: Pair) -> Iterator[str]:
    """Yield any reasons to distrust a comparison whose answers are neither classes nor values.

    A model that gets less right on a seed has less to lose near it, and so looks more robust. So
    without the task's score for both models, the seeds' scores and labels must not have changed.
    """
    old, new = pair.old, pair.new
    if old.header.labelled != new.header.labelled:
        yield f"only one of {old.path} and {new.path} has labels; label the seeds of both"
    if new.header.task.has_gallery and pair.is_labelled:
        # A seed is right or wrong as a whole, and the wrong ones are counted as broken. But a seed
        # that is alone with its label is right for any model.
        sizes = np.unique(new.table.labels[new.ids(pair.shared)], axis=0, return_counts=True)[1]
        mates = int(sizes[sizes > 1].sum())
        if mates < min(_ENOUGH_SEEDS, len(pair.shared) / 2) and not _are_same(pair, "scores"):
            yield (
                f"only {mates:,} seeds share their label with another, so the seeds cannot show "
                f"whether the model of {new.path} tells identities apart; give each several seeds"
            )
    elif pair.clean:
        if doubt := pair.clean.why_doubtful:
            yield f"against {old.path}, the model of {new.path} {doubt}; use more seeds"
    elif not all(_are_same(pair, column) for column in ("scores", "labels")):
        cure = "" if old.header.labelled else "label the seeds, or "
        yield (
            f"the models of {old.path} and {new.path} answer the seeds differently, and only the "
            f"task '{new.header.task.name}' could say which is better; {cure}gate {new.path} with "
            "--fail-above, and check the model's usual score yourself"
        )


def _are_same(pair: Pair, column: str) -> bool:
    """Return whether a column of the seed table is the same in both campaigns, but for rounding."""
    before, after = (
        getattr(each.table, column)[each.ids(pair.shared)].reshape(len(pair.shared), -1)
        for each in (pair.old, pair.new)
    )
    return before.shape == after.shape and bool(same_scores(after * 1.0, before * 1.0).all())


def _answers_differ(scores: SeedScores, task: TaskInfo) -> bool:
    """Return whether two models give most seeds different classes, or clearly different values."""
    old, new = scores.old, scores.new
    if task.has_classes:
        return bool((old.argmax(1) != new.argmax(1)).mean() > 0.5)
    # Values differ if they moved by more than half the deviation of the old model's answers.
    variance = old.var(0).mean() or np.square(old).mean()
    return bool(np.square(new - old).mean() > variance / 4)
