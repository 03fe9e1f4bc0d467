"""Targeted, projected gradient steps."""

from functools import partial
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

import fuzzcore
from fuzzcore_plugins.mutators.ascent import ASCENTS

#: A row stops once its goal leads by this much, in ordinary logits.
_LEAD = 0.02
#: The first step of a later try is between this share of the radius and all of it.
_SHORTEST_START = 0.3
#: The last step against the first.
_DECAY = 0.15
_MOMENTUM = 0.7


def _margins(goals: Tensor, logits: Tensor, rows: slice) -> Tensor:
    """How far each goal is ahead of every other class."""
    goals = goals[rows, None]
    return logits.gather(1, goals).squeeze(1) - logits.scatter(1, goals, -torch.inf).amax(1)


def _drifts(goals: Tensor, values: Tensor, rows: slice) -> Tensor:
    """In regression, a goal is twice an output, plus 1 if that is to rise."""
    goals = goals[rows]
    return values.gather(1, goals[:, None] // 2).squeeze(1) * (2 * (goals % 2) - 1)


class Gradient(fuzzcore.Mutator):
    """Follow the model's gradient towards the entry's goal, or else towards a random wrong class.

    In regression it drives an output up or down, as far as it goes.

    steps: the most for one mutant. Each is a query.
    """

    def __init__(self, setup: fuzzcore.Setup, *, steps: Annotated[int, Field(ge=1)] = 8) -> None:
        setup.require_gradients()
        self._setup, self.queries = setup, steps
        self._has_classes = setup.task == "classification"
        self._ascent = ASCENTS[setup.norm](setup.space.levels)

    def mutate(self, parents: fuzzcore.Parents, step: fuzzcore.Step) -> fuzzcore.Mutants:
        space, ascent, rng = self._setup.space, self._ascent, step.rng
        goals, seeds = self._goals(parents, rng), space.to_unit(parents.seeds).flatten(1)
        radii = parents.radii[:, None].clamp(max=space.size)
        changes = ascent.project(space.to_unit(parents.inputs).flatten(1) - seeds, seeds, radii)
        lots = torch.rand((len(parents), 1), generator=rng, device=rng.device)
        lengths = torch.where(parents.efforts[:, None] > 0, _SHORTEST_START**lots, 1)
        rows = torch.arange(len(parents), device=rng.device)
        momenta, has_slope = torch.zeros_like(changes), torch.zeros_like(rows, dtype=torch.bool)

        def inputs(rows: Tensor, changes: Tensor) -> Tensor:
            return parents.seeds[rows] + space.unscale(changes.view(-1, *space.shape))

        enough = _LEAD * self._setup.seeds.logit_unit if self._has_classes else torch.inf
        for done in range(self.queries):
            margins = partial(_margins if self._has_classes else _drifts, goals[rows])
            logits, slopes = step.gradient(inputs(rows, changes[rows]), margins)
            slopes = space.unscale(slopes).flatten(1)
            steepest = slopes.abs().amax(1, keepdim=True)
            has_slope[rows] |= steepest[:, 0] > 0
            goes_on = (steepest[:, 0] > 0) & (margins(logits, slice(None)) < enough)
            if not len(rows := rows[goes_on]):
                break
            momenta = (slopes / steepest).add_(momenta, alpha=_MOMENTUM)[goes_on]
            length = lengths[rows] * _DECAY ** (done / max(1, self.queries - 1))
            changes[rows] = ascent.step(changes[rows], momenta, seeds[rows], radii[rows], length)
        (rows,) = has_slope.nonzero(as_tuple=True)
        return fuzzcore.Mutants(inputs(rows, ascent.for_grid(changes[rows], radii[rows])), rows)

    def _goals(self, parents: fuzzcore.Parents, rng: torch.Generator) -> Tensor:
        classes = self._setup.outputs
        if not self._has_classes:
            any_goal = torch.randint(2 * classes, (len(parents),), generator=rng, device=rng.device)
            return torch.where(parents.goals >= 0, parents.goals, any_goal)
        shifts = torch.randint(1, classes, (len(parents),), generator=rng, device=rng.device)
        return torch.where(parents.goals >= 0, parents.goals, (parents.labels + shifts) % classes)
