"""Inactive neurons that have no effect when they are on alone, as one goal for a search.

Such a *silent* neuron must feed something that is still closed. So a fault may need several of them
at once, as in `relu(a) * relu(b) * relu(c)`, although each is covered by itself.
"""

import torch
from torch import Tensor

from fuzzcore.contracts.batches import Trial
from fuzzcore.contracts.coverage_goals import CoverageGoals
from fuzzcore.engine.inactive_neurons import GROWTH, InactiveNeurons, Known
from fuzzcore.errors import ModelRaised
from fuzzcore.target.executor import Executor

#: A change of the scores by less than this share of their size is rounding.
_ROUNDING = 1e-5
#: In a wide model any input switches on dozens by chance. Only this many of a row are tested.
_MOST_PER_ROW = 4


class SilentNeurons(CoverageGoals):
    """The goal of switching all silent neurons on together, near every seed."""

    reads = ("peaks",)
    hides_faults = True

    def __init__(self, inactive: InactiveNeurons, target: Executor) -> None:
        self._inactive, self._target = inactive, target

    def test(self, trial: Trial) -> None:
        """Find out which of the inactive neurons that are on for the first time are silent.

        Each is held far above its value, which costs one query.
        """
        is_new = (trial.peaks > 0) & self._inactive.mask & self._inactive.where(Known.NOTHING)
        highest = trial.peaks.where(is_new, 0).topk(min(_MOST_PER_ROW, is_new.shape[1])).indices
        is_new &= torch.zeros_like(is_new).scatter_(1, highest, True)
        (neurons,) = is_new.any(0).nonzero(as_tuple=True)
        if not 0 < len(neurons) <= self._target.budget.left:
            return
        rows = is_new[:, neurons].byte().argmax(0)
        is_held = torch.arange(is_new.shape[1], device=rows.device) == neurons[:, None]
        held, before = (1 + 2 * trial.peaks[rows]).where(is_held, torch.nan), trial.scores[rows]
        self._inactive.learn(neurons, Known.TESTED)
        try:
            after = self._target.run(trial.inputs[rows], held=held).scores
        except ModelRaised:
            return
        is_same = (after - before).abs().amax(1) <= _ROUNDING * before.abs().amax(1)
        self._inactive.learn(neurons[is_same], Known.SILENT)

    def remaining(self) -> Tensor:
        """It falls with each further silent neuron too, so that a search starts again."""
        is_silent = self._inactive.where(Known.SILENT)
        count = is_silent.sum(0, keepdim=True)
        seeds = self._inactive.remaining().where(is_silent, torch.iinfo(torch.int64).max).min()
        return (seeds + len(is_silent) - count).where((count > 1) & (seeds > 0), 0)

    def distances(self, trial: Trial, goals: Tensor) -> Tensor:
        return -self._peaks(trial).amin(1, keepdim=True).expand_as(goals)

    def conditions(self, trial: Trial, goals: Tensor) -> Tensor:
        peaks = self._peaks(trial)
        return GROWTH * peaks.detach().amin(1, keepdim=True).clamp(min=0) - peaks

    def _peaks(self, trial: Trial) -> Tensor:
        return trial.peaks[:, self._inactive.where(Known.SILENT)]
