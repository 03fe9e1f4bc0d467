"""Going on from a reached goal to a failure."""

import torch
from torch import Tensor

import fuzzcore

#: A search aims at this margin, in units of the seeds' `logit_unit`.
_MARGIN = 0.02


class FailureGoals(fuzzcore.CoverageGoals):
    """Some goals, each of which also asks for the failure that is nearest to the search's start.

    A hidden neuron may have too little effect to make the model fail, but enough to tip an attack.
    """

    def __init__(self, setup: fuzzcore.Setup, goals: fuzzcore.CoverageGoals) -> None:
        self._task, self._goals, self.reads = setup.task_plugin, goals, goals.reads
        self._margin = _MARGIN * setup.seeds.logit_unit

    def remaining(self) -> Tensor:
        return self._goals.remaining()

    def distances(self, trial: fuzzcore.Trial, goals: Tensor) -> Tensor:
        return self._goals.distances(trial, goals).maximum(self._gaps(trial))

    def conditions(self, trial: fuzzcore.Trial, goals: Tensor) -> Tensor:
        is_reached = self._goals.distances(trial, goals[:, None]) < 0
        return torch.where(is_reached, self._gaps(trial), self._goals.conditions(trial, goals))

    def _gaps(self, trial: fuzzcore.Trial) -> Tensor:
        """Return `[rows, 1]`: the margin that is lacking, or -1 if the start has no goal left."""
        assert trial.parent is not None
        nearest = self._task.nearest_goals(trial.parent, 1)
        return (self._margin - self._task.margins(trial, nearest.clamp(min=0))).where(
            nearest >= 0, -1
        )
