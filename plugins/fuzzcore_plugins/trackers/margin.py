"""The tracker that keeps, for each seed and each goal near it, the input nearest to that goal."""

from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor

import fuzzcore
from fuzzcore_plugins.trackers.goal_search import GoalSearch
from fuzzcore_plugins.trackers.own_limits import OwnLimitsSearch


class Margin(fuzzcore.Tracker):
    """Each seed's nearest goals, such as wrong classes, and how many of them were reached.

    For each goal it queues the input with the best margin and, once the goal is reached, failures
    ever closer to the seed. It reads no layers. With --against, a class is reached where the models
    disagree about it. In regression, the goals are each output's rise and fall. A mutator that
    builds on its mutants outside the ball has goals and inputs of its own.

    near: the number of goals to aim at for each seed.
    """

    any_task = per_seed = True

    def __init__(self, setup: fuzzcore.Setup, *, near: Annotated[int, Field(ge=1)] = 20) -> None:
        if not setup.owners:
            setup.require_ball()
        setup.require_goals()
        near = min(near, setup.task_plugin.goals_per_seed)
        self._has_ball = "ball" in setup.regions
        #: It chooses each seed's first goals for the owners too, even if no mutator uses the ball.
        self._in_ball = GoalSearch(setup, near)
        self._owners = {name: OwnLimitsSearch(setup, self._in_ball, name) for name in setup.owners}

    def update(self, trial: fuzzcore.Trial) -> fuzzcore.Cells:
        if trial.owner in self._owners:
            return self._owners[trial.owner].update(trial)
        if trial.region == "ball":
            self._in_ball.choose_goals(trial)
            if self._has_ball:
                return self._in_ball.update(trial)
        return fuzzcore.Cells(torch.zeros_like(trial.distances), trial.seed_ids[:0])

    def evicted(self, cells: Tensor) -> None:
        for search in self._searches():
            search.evicted(cells)

    def coverage(self) -> fuzzcore.Coverage:
        parts = [search.coverage() for search in self._searches()]
        return fuzzcore.Coverage(sum(p.covered for p in parts), sum(p.total or 0 for p in parts))

    def state_dict(self) -> dict[str, Any]:
        state = self._in_ball.state_dict()
        for name, search in self._owners.items():
            state |= {f"{name}/{key}": table for key, table in search.state_dict().items()}
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for search, part in self._parts(state):
            search.load_state_dict(part)

    def merge(self, state: dict[str, Any]) -> None:
        for search, part in self._parts(state):
            search.merge(part)

    def _searches(self) -> list[GoalSearch]:
        """Return the searches that have cells."""
        return (
            [self._in_ball, *self._owners.values()] if self._has_ball else [*self._owners.values()]
        )

    def _parts(self, state: dict[str, Any]) -> list[tuple[GoalSearch, dict[str, Any]]]:
        """Return each search with its part of a state. A state may be older than an owner."""
        parts = [(self._in_ball, state)]
        for name, search in self._owners.items():
            keys = (key for key in state if key.startswith(f"{name}/"))
            if part := {key.partition("/")[2]: state[key] for key in keys}:
                parts.append((search, part))
        return parts
