"""Finding the goals whose margins change far faster than those of the others.

Such a goal may be far in its margin, and yet the nearest in distance.
"""

import math

import torch
from torch import Tensor

import fuzzcore

#: A goal is steep if its margin changes this many times as much as the median goal's.
_LEAST_RATIO = 2
#: Three standard deviations of the logarithm of a normal value's size. This keeps chance out.
_NOISE = 3.3
#: One sample counts for at most this ratio, since the other outputs may not change at all.
_MOST_RATIO = 1e3


class Steepness:
    """How fast each class or predicted value changes, over the samples that have no goal."""

    def __init__(self, setup: fuzzcore.Setup) -> None:
        task, self._seeds = setup.task_plugin, setup.seeds
        self._has_classes, self._goal_count = task.has_classes, task.goal_count
        self._is_measured = task.suits_every_component and not setup.against
        #: `[2, outputs]`: the sum of the logarithms of each output's ratios, and their number.
        self.state = torch.zeros((2, setup.outputs), device=setup.device)

    def update(self, trial: fuzzcore.Trial) -> None:
        (rows,) = ((trial.goals < 0) & (trial.distances > 0)).nonzero(as_tuple=True)
        if not (self._is_measured and len(rows)):
            return
        changes = trial.scores[rows] - trial.seed_scores[rows]
        if self._has_classes:
            after, before = map(self._seeds.as_logits, (trial.scores, trial.seed_scores))
            changes, labels = (after - before)[rows], trial.labels[rows, None]
            changes = (changes - changes.gather(1, labels)).scatter_(1, labels, torch.nan)
        sizes = changes.abs_()
        ratios = sizes / sizes.nanmedian(1, keepdim=True).values
        logs = ratios.clamp_(1 / _MOST_RATIO, _MOST_RATIO).log_()
        self.state = self.state + torch.stack([logs.nansum(0), logs.isfinite().sum(0)])

    def factors(self) -> Tensor:
        """Return `[goals]`: how many times steeper each goal is than most, or 1 if it is not."""
        if not self._is_measured:
            return self.state.new_ones(self._goal_count)
        sums, counts = self.state
        is_steep = sums - _NOISE * counts.sqrt() > counts * math.log(_LEAST_RATIO)
        factors: Tensor = (sums / counts).exp_().where(is_steep, 1)
        if self._has_classes:
            return factors
        # An output may change fast only because of its unit, so its two goals just get a lead.
        return factors.clamp_(max=_LEAST_RATIO).repeat_interleave(2)

    def merge(self, state: Tensor) -> None:
        """Keep the copy that has seen more, since both may have seen the same samples."""
        self.state = max(self.state, state, key=lambda each: float(each[1].sum()))
