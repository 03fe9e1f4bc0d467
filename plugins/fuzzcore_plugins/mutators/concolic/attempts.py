"""A batch of attempts at coverage goals, and the best input that each has reached."""

import math
from dataclasses import replace
from typing import Literal

import torch
from torch import Tensor

import fuzzcore

#: The share of the rows that go on after matching. Their starts are the nearest to their goals.
_MATCHED_SHARE = 0.7


class Attempts:
    """Searches for goals of one set, each from its own start. Solvers move them on.

    Args:
        setup: The campaign.
        step: Runs the model.
        goal_set: The set that the goals belong to.
        goals: Each row's goal. With `misses`, at least as many goals as rows, which are then
            matched with the starts that are near to them.
        seed_ids: `[rows]`: each row's seed.
        starts: `[rows, *shape]`: where each row starts.
        known: `[rows, *shape]`: the known input that each builds on, which is mostly its start.
        misses: How often each of `goals` was missed lately. That counts against it in a match.
    """

    def __init__(
        self,
        setup: fuzzcore.Setup,
        step: fuzzcore.Step,
        goal_set: fuzzcore.CoverageGoals,
        goals: Tensor,
        seed_ids: Tensor,
        starts: Tensor,
        known: Tensor,
        misses: Tensor | None = None,
    ) -> None:
        self.goal_set, self.goals, self.rng = goal_set, goals, step.rng
        self._setup, self._step, self._seed_ids = setup, step, seed_ids
        self._known, self._misses = known, misses
        self._parent: fuzzcore.Trial | None = None
        self.valid = setup.change_space(setup.seeds.inputs(seed_ids))
        #: Each row's best input that reaches its goal or, without one, its latest input.
        self.inputs = starts.clone()
        #: `[rows]`: the distance of that input, or 0 if it does not reach the goal.
        self.best = torch.zeros_like(seed_ids, dtype=torch.float32)
        #: `[rows]` bool: the rows that have a goal. Matching leaves some without one.
        self.has_goal = torch.ones_like(seed_ids, dtype=torch.bool)
        #: `[rows]` bool: the rows that have come to a point without a gradient.
        self.is_flat = ~self.has_goal
        #: `[rows]` bool: the rows that have ended at once, because the goal is far out of reach.
        self.is_hopeless = ~self.has_goal
        self.queries = torch.zeros_like(seed_ids)
        #: Whether the model has raised. The attempts then end, so that the engine examines them.
        self.has_raised = False

    def run(
        self, rows: Tensor, inputs: Tensor, *more: Literal["pre_activations", "peaks"]
    ) -> fuzzcore.Trial | None:
        """Run inputs for some rows, and keep those that are the best so far.

        The first call must be for all rows at their starts. Returns the trial, which has its graph
        and `more` readings besides the goals', or None if the model raises.
        """
        reads = sorted({*self.goal_set.reads, *more})
        trial = self._step.trial(inputs, self._seed_ids[rows], reads)
        self.queries[rows] += 1
        if trial is None:
            self.inputs[rows], self.has_raised = inputs.detach(), True
            return None
        with torch.no_grad():
            if self._parent is None:
                self._parent = self._run_known(trial)
                if self._misses is not None:
                    self._match_goals(trial, self._misses)
            trial = replace(trial, parent=self._parent.take(rows))
            distances = self.goal_set.distances(trial, self.goals[rows, None])[:, 0]
            is_best = distances < self.best[rows]
            self.best[rows[is_best]], self.inputs[rows[is_best]] = (
                distances[is_best],
                inputs[is_best],
            )
        return trial

    def move(self, rows: Tensor, inputs: Tensor) -> None:
        """Take note of the next inputs of some rows. If they are the last, the engine runs them."""
        is_open = self.best[rows] == 0
        self.inputs[rows[is_open]] = inputs[is_open]

    def continued(self, rows: Tensor, goal_set: fuzzcore.CoverageGoals) -> "Attempts":
        """Return attempts that start where these rows have ended, with goals of another set."""
        inputs, seed_ids = self.inputs[rows], self._seed_ids[rows]
        return Attempts(
            self._setup, self._step, goal_set, self.goals[rows], seed_ids, inputs, inputs
        )

    def _run_known(self, first: fuzzcore.Trial) -> fuzzcore.Trial:
        """Return the trial of the known inputs, given that of the starts."""
        reads, differs = self.goal_set.reads, (self._known != self.inputs).flatten(1).any(1)
        readings = {name: getattr(first, name).detach().clone() for name in reads}
        if differs.any():
            self.queries += differs
            others = self._step.trial(self._known[differs], self._seed_ids[differs], reads)
            for name in reads if others else ():
                readings[name][differs] = getattr(others, name)
        return replace(first, **readings)

    def _match_goals(self, first: fuzzcore.Trial, misses: Tensor) -> None:
        """Give some rows different goals, taking the nearest pairs of a row and a goal first."""
        distances = self.goal_set.distances(first, self.goals.expand(len(first), -1))
        distances = (distances * (1 + misses)).nan_to_num(torch.finfo().max).cpu()
        places = torch.full_like(self.queries, -1)
        for _ in range(math.ceil(_MATCHED_SHARE * len(first))):
            row, place = divmod(int(distances.argmin()), len(self.goals))
            places[row] = place
            distances[row], distances[:, place] = torch.inf, torch.inf
        self.goals, self.has_goal = self.goals[places], places >= 0
