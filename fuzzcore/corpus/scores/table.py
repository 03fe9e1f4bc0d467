"""The stored scores as arrays over levels and seeds, with their means and intervals."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fuzzcore.corpus.schema.conditions import CLEAN, Level, Status, StoredScores, scored_seeds
from fuzzcore.corpus.schema.seeds import SeedTable
from fuzzcore.util.statistics import Interval, bounded_mean_interval, error_interval, mean_interval


class ScoreTable:
    """The levels that are done, for the seeds that are not dropped."""

    def __init__(self, scores: StoredScores, table: SeedTable) -> None:
        self.metric, self._stored = scores.metric, scores.levels
        self.seeds = scored_seeds(table)
        #: The levels of each transformation that are done, in ascending order. "" has `CLEAN`.
        self.levels: dict[str, list[Level]] = defaultdict(list)
        for level in scores.levels:
            if scores.is_done(level, table):
                self.levels[level.condition].append(level)
        for levels in self.levels.values():
            levels.sort(key=lambda level: level.number)

    @property
    def has_clean(self) -> bool:
        return CLEAN.condition in self.levels

    @property
    def conditions(self) -> dict[str, list[Level]]:
        return {name: levels for name, levels in self.levels.items() if name != CLEAN.condition}

    def values(self, levels: Sequence[Level], grouping: int | None = None) -> NDArray[np.float64]:
        """Return `[levels, seeds]`: each seed's part in the score, or NaN if it has none.

        With the number of a `grouping`, a group's mean is that group's score. In a mean, an invalid
        answer counts as 0 or, if the score is an error, as infinity.
        """
        stored = [self._stored[level] for level in levels]
        values = np.array(
            [
                e.values if grouping is None or e.grouped is None else e.grouped[grouping]
                for e in stored
            ],
            np.float64,
        )
        if self.metric.is_mean:
            is_invalid = np.array([each.statuses == Status.INVALID for each in stored])
            values[is_invalid] = np.inf if self.metric.is_error else 0
        values[:, ~self.seeds] = np.nan
        return values

    def losses(self, values: NDArray[np.float64]) -> NDArray[np.float64]:
        """Return scores with the sign that makes the greater one worse."""
        return values if self.metric.is_error else -values

    def of_level(self, level: Level) -> dict[str, Any]:
        """Return a level's `score`, `low`, `high`, `samples` and `invalid`."""
        stored = self._stored[level]
        invalid = int((stored.statuses[self.seeds] == Status.INVALID).sum())
        samples = int(stored.are_samples[self.seeds].sum())
        return self.estimate(self.values([level])) | {"samples": samples, "invalid": invalid}

    def estimate(self, values: NDArray[np.float64]) -> dict[str, Any]:
        """Return the mean of `[levels, seeds]` values as `score`, with `low`, `high`, `samples`.

        The interval is over the seeds, since one seed's levels are not independent. The score is
        None if there is no value, or if one is infinite.
        """
        means, samples = seed_means(values), int((~np.isnan(values)).sum())
        means = means[~np.isnan(means)]
        score: float | None = None
        interval: Interval = None, None
        if len(means) and np.isfinite(means).all():
            score = float(means.mean())
            if self.metric.is_error:
                interval = error_interval(means)
            elif means.min() >= 0 and means.max() <= 1:
                interval = bounded_mean_interval(means)
            else:
                interval = mean_interval(means)
                # The parts of a share may lie outside 0..1, but its interval does not.
                if 0 <= score <= 1 and not self.metric.is_mean and interval[0] is not None:
                    interval = max(interval[0], 0.0), min(interval[1], 1.0)
        return {"score": score, "low": interval[0], "high": interval[1], "samples": samples}


def seed_means(values: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return `[seeds]`: the mean of `[levels, seeds]` values, or NaN for a seed that has none."""
    with np.errstate(invalid="ignore"):
        return np.asarray(np.nansum(values, 0) / (~np.isnan(values)).sum(0))
