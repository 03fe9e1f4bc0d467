"""Finding the groups of seeds, such as a class or a camera, that a condition hurts most.

A slice is one group under one condition. Each seed counts once, with its mean over the condition's
levels. A slice is named if its seeds have lost more of their clean score than the others, and now
do worse. A group that is weak without any change is thus named once, as clean.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fuzzcore.corpus.schema.conditions import CLEAN
from fuzzcore.corpus.schema.header import Header
from fuzzcore.corpus.schema.seeds import SeedTable
from fuzzcore.corpus.scores.table import ScoreTable, seed_means

#: What slices by the seeds' classes are called, and the slices of the unchanged seeds.
BY_CLASS, UNCHANGED = "class", "clean"
#: The chance of naming any slice at all if no group differs from the others.
_SIGNIFICANCE = 0.02
#: Smaller groups could hardly ever be named, and would only raise the bar for the others.
_LEAST_SEEDS = 3
#: A seed counts as bad if its loss is above a cut. Each of these quantiles is tried as the cut.
_CUTS = (0.1, 0.3, 0.5, 0.7, 0.85, 0.95)
#: Losses that differ by less than this share of the largest score differ only by rounding.
_ROUNDING = 1e-6


class Grouping(NamedTuple):
    """One way to divide the seeds."""

    #: Its place among the corpus's groupings.
    number: int
    by: str
    #: `[seeds]`: the number of each seed's group.
    numbers: NDArray[np.intp]
    names: Sequence[str]

    def sizes(self, seeds: NDArray[np.bool_]) -> NDArray[np.intp]:
        """Return `[groups]`: how many of the seeds in a `[seeds]` mask each group has."""
        return np.bincount(self.numbers[seeds], minlength=len(self.names))


def groupings(header: Header, table: SeedTable, class_names: Sequence[str]) -> list[Grouping]:
    """Return the groupings by class, if the task has classes, and by each stored column."""
    found: list[Grouping] = []
    if header.task.has_classes and BY_CLASS not in table.groups:
        classes, numbers = np.unique(table.given_labels, return_inverse=True)
        names = [class_names[n] if n < len(class_names) else str(n) for n in classes.tolist()]
        found.append(Grouping(0, BY_CLASS, numbers, names))
    for column, texts in table.groups.items():
        values, numbers = np.unique(np.array(texts, object), return_inverse=True)
        found.append(Grouping(len(found), column, numbers, values.tolist()))
    return found


def worst_slices(
    scores: ScoreTable, divisions: Sequence[Grouping]
) -> tuple[list[dict[str, Any]], int]:
    """Return the slices that are worse than chance explains, and how many slices were tested.

    The first is the one that is surely furthest behind the other seeds.
    """
    if not scores.has_clean:
        return [], 0
    sizes = [each.sizes(scores.seeds) for each in divisions]
    testable = [(size >= _LEAST_SEEDS) & (size < scores.seeds.sum()) for size in sizes]
    tested = len(scores.levels) * sum(int(each.sum()) for each in testable)
    ranked = [
        found
        for grouping, is_testable in zip(divisions, testable, strict=True)
        if is_testable.any()
        for found in _weak_slices(scores, grouping, is_testable, _SIGNIFICANCE / tested)
    ]
    return [found for _, found in sorted(ranked, key=lambda each: -each[0])], tested


def _weak_slices(
    scores: ScoreTable, grouping: Grouping, is_testable: NDArray[np.bool_], significance: float
) -> Iterator[tuple[float, dict[str, Any]]]:
    """Yield each slice of one grouping that passes the tests, after its `_sure_gap`."""
    clean = scores.losses(scores.values([CLEAN], grouping.number)[0])
    for name, levels in scores.levels.items():
        values = scores.values(levels, grouping.number)
        losses = scores.losses(seed_means(values))
        rounding = _ROUNDING * np.abs(losses[np.isfinite(losses)]).max(initial=0)
        with np.errstate(invalid="ignore"):  # Both losses may be infinite.
            added = losses if name == CLEAN.condition else losses - clean
        if scores.metric.is_mean:
            p_values = _p_values(added, grouping, rounding)
        else:
            p_values = _p_values_of_means(added, grouping, is_testable, rounding)
        for group in np.flatnonzero(is_testable & (p_values <= significance)).tolist():
            members = grouping.numbers == group
            # A group may have lost much, and yet be no worse than the others.
            if (sure_gap := _sure_gap(losses, members)) > 0:
                where = {"by": grouping.by, "value": grouping.names[group]}
                found = {"condition": name or UNCHANGED, **where}
                others = {"others": scores.estimate(values[:, ~members])["score"]}
                yield sure_gap, found | scores.estimate(values[:, members]) | others


def _p_values(
    losses: NDArray[np.float64], grouping: Grouping, rounding: float
) -> NDArray[np.float64]:
    """Return `[groups]`: the chance that a random group of that size has so many bad seeds.

    This is Fisher's exact test. Unlike a test of means, it holds for small groups, rare failures
    and errors with a long tail. The result allows for the number of cuts that were tried.
    """
    from scipy.stats import hypergeom  # SciPy is slow to import.

    is_known, groups = ~np.isnan(losses), len(grouping.names)
    losses, numbers, least = losses[is_known], grouping.numbers[is_known], np.ones(groups)
    if not len(losses):
        return least
    sizes = np.bincount(numbers, minlength=groups)
    cuts = np.sort(losses)[(np.array(_CUTS) * (len(losses) - 1)).astype(int)]
    # If most seeds share the greatest loss, a cut at that loss would leave no seed bad.
    cuts = cuts.clip(max=losses[losses + rounding < losses.max()].max(initial=losses.min()))
    by_count = {int(bad.sum()): bad for bad in losses > cuts[:, None] + rounding if bad.any()}
    for count, is_bad in by_count.items():
        found = np.bincount(numbers[is_bad], minlength=groups)
        (likely,) = np.nonzero(found > sizes * count / len(losses))  # The test is slow.
        cases, places = np.unique(np.stack([found, sizes])[:, likely], axis=1, return_inverse=True)
        p_values = hypergeom.sf(cases[0] - 1, len(losses), count, cases[1])[places]
        least[likely] = np.minimum(least[likely], len(by_count) * p_values)
    return least


def _p_values_of_means(
    losses: NDArray[np.float64], grouping: Grouping, is_testable: NDArray[np.bool_], rounding: float
) -> NDArray[np.float64]:
    """Return `[groups]`: the p-value of Welch's test that a group's mean is above the others'.

    It is for a score that is no mean, where a seed's part says nothing by itself. A small group may
    agree by chance, so its variance counts as at least that of all seeds.
    """
    from scipy.special import stdtr

    is_known, p_values = ~np.isnan(losses), np.ones(len(grouping.names))
    losses, numbers = losses[is_known], grouping.numbers[is_known]
    for group in np.flatnonzero(is_testable).tolist():
        sides = losses[numbers == group], losses[numbers != group]
        if (least := min(map(len, sides))) > 1:
            gap = sides[0].mean() - sides[1].mean()
            variance = sum(max(each.var(ddof=1), losses.var()) / len(each) for each in sides)
            p_values[group] = stdtr(least - 1, -gap / np.sqrt(variance)) if gap > rounding else 1
    return p_values


def _sure_gap(losses: NDArray[np.float64], members: NDArray[np.bool_]) -> float:
    """Return by how much a group's mean loss exceeds the others', less two standard errors."""
    is_known = ~np.isnan(losses)
    losses, members = losses[is_known], members[is_known]
    # An infinite error counts as twice the largest finite one, so that groups can be ordered.
    losses = losses.clip(max=2 * np.abs(losses[np.isfinite(losses)]).max(initial=0) or 1)
    gap = losses[members].mean() - losses[~members].mean()
    error = losses.std() * np.sqrt(1 / members.sum() + 1 / (~members).sum())
    return float(gap - 2 * error)
