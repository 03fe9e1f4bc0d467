"""Projected gradient steps towards a goal."""

from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

import fuzzcore
from fuzzcore_plugins.mutators.ascent import ASCENTS

#: A row's steps stop once its margin is this high, in units of the seeds' `logit_unit`.
_STOP_MARGIN = 0.02
#: An entry's first mutant starts with a step of length 1. Later mutants of that entry start with a
#: random length between this and 1, so that they differ.
_SHORTEST_START = 0.3
#: The last step's length, as a share of the first's.
_DECAY = 0.15
_MOMENTUM = 0.7


class Gradient(fuzzcore.Mutator):
    """Follow the gradient of the task's margin towards the entry's goal, or else a random goal.

    For a classifier, a goal is a wrong class. In regression, a goal is an output's rise or fall.

    steps: the most gradient steps for one mutant. Each step is a query.
    """

    any_task = True

    def __init__(self, setup: fuzzcore.Setup, *, steps: Annotated[int, Field(ge=1)] = 8) -> None:
        setup.require_goals()
        setup.require_gradients()
        self._setup, self.queries = setup, steps
        self._ascent = ASCENTS[setup.norm](setup.space.levels)

    def mutate(self, parents: fuzzcore.Parents, step: fuzzcore.Step) -> fuzzcore.Mutants:
        space, ascent, rng = self._setup.space, self._ascent, step.rng
        random_goals = self._setup.task_plugin.random_goals(parents.labels, rng)
        goals = torch.where(parents.goals >= 0, parents.goals, random_goals)
        # The steps are taken on flat rows, with each feature's range scaled to 0..1.
        seeds, radii = space.to_unit(parents.seeds).flatten(1), parents.radii[:, None]
        radii = radii.clamp(max=space.size)
        changes = ascent.project(space.to_unit(parents.inputs).flatten(1) - seeds, seeds, radii)
        draws = torch.rand((len(parents), 1), generator=rng, device=rng.device)
        lengths = torch.where(parents.efforts[:, None] > 0, _SHORTEST_START**draws, 1)
        #: The rows that still take steps: those that have a gradient and are short of their goals.
        rows = torch.arange(len(parents), device=rng.device)
        momenta, has_gradient = torch.zeros_like(changes), torch.zeros_like(rows, dtype=torch.bool)

        def inputs(rows: Tensor, changes: Tensor) -> Tensor:
            return parents.seeds[rows] + space.unscale(changes.view(-1, *space.shape))

        for done in range(self.queries):
            margins, gradients = step.margin_gradient(
                inputs(rows, changes[rows]), parents.seed_ids[rows], goals[rows]
            )
            gradients = space.unscale(gradients).flatten(1)
            steepest = gradients.abs().amax(1, keepdim=True)
            has_gradient[rows] |= steepest[:, 0] > 0
            goes_on = (steepest[:, 0] > 0) & (margins < _STOP_MARGIN * self._setup.seeds.logit_unit)
            rows = rows[goes_on]
            if not len(rows):
                break
            momenta = (gradients / steepest).add_(momenta, alpha=_MOMENTUM)[goes_on]
            length = lengths[rows] * _DECAY ** (done / max(1, self.queries - 1))
            changes[rows] = ascent.step(changes[rows], momenta, seeds[rows], radii[rows], length)
        (rows,) = has_gradient.nonzero(as_tuple=True)
        return fuzzcore.Mutants(inputs(rows, ascent.for_grid(changes[rows], radii[rows])), rows)
