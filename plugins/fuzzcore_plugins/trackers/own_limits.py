"""The part of the tracker `margin` that guides one mutator with limits of its own.

In the ball, a mutant that goes too far is pulled back, so a search can trade an old change for a
better one. A mutant beyond a mutator's own limits is dropped instead. The best input for a goal may
then be at the limits, and have no mutants left. So this search also keeps the seed, and the best
input for each size of change, from which it can try other ways.
"""

import hashlib
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

import fuzzcore
from fuzzcore_plugins.tasks.margins import FAR
from fuzzcore_plugins.trackers.goal_search import GoalSearch, best_of_each_cell

#: Changes are sorted into *levels* by their L1 size. Level 0 is the seed. Level 1 has sizes up to
#: about `_LEAST_SIZE`, and the size doubles with each `_LEVELS_PER_DOUBLING` more.
_LEVELS, _LEVELS_PER_DOUBLING, _LEAST_SIZE = 84, 3, 2**-8
#: An entry that has reached its goal gets at most this share of the campaign's radius. Schedulers
#: know such an entry by its reduced radius, which does not limit mutants outside the ball.
_REACHED_SHARE = 0.99


class OwnLimitsSearch(GoalSearch):
    """Keeps the best inputs of the mutator `name`, which alone may build on them."""

    def __init__(self, setup: fuzzcore.Setup, in_ball: GoalSearch, name: str) -> None:
        """A seed starts with the goals that it has in `in_ball`."""
        task = setup.task_plugin
        self._goals_are_classes = task.has_classes and task.goal_count == setup.outputs
        # The extra place is for the seed's own class, which is wrong for a relabelled mutant.
        super().__init__(setup, in_ball._near + self._goals_are_classes)
        self._in_ball, self._l1 = in_ball, setup.ball.resized("l1", 1)
        self._has_all_goals = in_ball._has_all_goals
        self._radii.fill_(FAR)
        #: `[seeds, levels]`: the best margin at each level, over the goals that were open.
        self._by_level = self._best.new_full((len(setup.seeds), _LEVELS), -torch.inf)
        self._goal_cells, self._level_cells = _first_cell(name, "goal"), _first_cell(name, "level")

    def update(self, trial: fuzzcore.Trial) -> fuzzcore.Cells:
        self._take_goals(trial)
        by_goal = super().update(trial)
        assert by_goal.cells is not None
        assert by_goal.radii is not None
        radius = min(self._setup.radius, FAR)
        by_goal = replace(
            by_goal,
            cells=by_goal.cells + self._goal_cells,
            radii=by_goal.radii.clamp(max=_REACHED_SHARE * radius).where(
                by_goal.radii < FAR, radius
            ),
            as_seeds=torch.zeros_like(by_goal.rows, dtype=torch.bool),
        )
        parts = by_goal, self._keep_seeds(trial), self._keep_levels(trial)
        names = vars(by_goal).keys() - {"gains"}
        columns: dict[str, Any] = {n: torch.cat([getattr(p, n) for p in parts]) for n in names}
        return replace(by_goal, **columns)

    def evicted(self, cells: Tensor) -> None:
        super().evicted(cells - self._goal_cells)
        cells = cells - self._level_cells
        self._by_level.view(-1)[cells[(cells >= 0) & (cells < self._by_level.numel())]] = -torch.inf

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"levels": self._by_level}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._by_level = state["levels"]

    def merge(self, state: dict[str, Any]) -> None:
        super().merge(state)
        self._by_level = self._by_level.maximum(state["levels"])

    def _margins(self, trial: fuzzcore.Trial, goals: Tensor) -> Tensor:
        margins = super()._margins(trial, goals)
        if not self._goals_are_classes:
            return margins
        # To come nearer to the class that the mutator expects is no progress.
        return margins.masked_fill(goals == trial.labels[:, None], torch.nan)

    def _is_within(self, distances: Tensor, seeds: Tensor) -> Tensor:
        """Let any input enter an open goal's cell. Only a closer failure replaces a failure."""
        return self._closest[seeds].isinf()

    def _take_goals(self, trial: fuzzcore.Trial) -> None:
        """Give new seeds their goals, and make its own class a goal of each relabelled seed."""
        seeds, in_ball = trial.seed_ids, self._in_ball
        new = seeds[self._goals[seeds, 0] < 0]
        self._goals[new, : in_ball._near] = in_ball._goals[new]
        self._seed_gaps[new, : in_ball._near] = in_ball._seed_gaps[new]
        if self._goals_are_classes:
            classes, goals = self._setup.seeds.labels[seeds], self._goals[seeds]
            lacks_class = (trial.labels != classes) & (goals != classes[:, None]).all(1)
            lacks_class &= (goals[:, 0] >= 0) & (goals[:, -1] < 0)
            self._goals[seeds[lacks_class], -1] = classes[lacks_class]

    def _keep_seeds(self, trial: fuzzcore.Trial) -> fuzzcore.Cells:
        """Put each seed that is not there yet into its level 0, aimed at its nearest goal."""
        seeds = trial.seed_ids
        is_new = self._by_level[seeds, 0].isinf() & (self._goals[seeds, 0] >= 0)
        (rows,) = is_new.nonzero(as_tuple=True)
        gaps = self._seed_gaps[seeds[rows], 0]
        rows = rows[best_of_each_cell(seeds[rows], ~is_new[rows], gaps, gaps)]
        goals, margins = self._goals[seeds[rows], 0], -self._seed_gaps[seeds[rows], 0]
        return self._into_levels(trial, rows, torch.zeros_like(rows), goals, margins)

    def _keep_levels(self, trial: fuzzcore.Trial) -> fuzzcore.Cells:
        """Keep each row that is the best of its level, unless a smaller change is as good."""
        seeds = trial.seed_ids
        goals = self._goals[seeds]
        margins = self._margins(trial, goals)
        is_open = (goals >= 0) & self._closest[seeds].isinf() & ~margins.isnan()
        margins, places = margins.where(is_open, -torch.inf).max(1)
        doublings = (self._l1.distances(trial.inputs, trial.seeds) / _LEAST_SIZE).log2()
        levels = (1 + _LEVELS_PER_DOUBLING * doublings).round().clamp(1, _LEVELS - 1).long()
        # The seed does not count as a smaller change, since a search may have to get worse first.
        to_beat = self._by_level[seeds]
        to_beat[:, 0] = -torch.inf
        of_smaller = to_beat.cummax(1).values.gather(1, levels[:, None] - 1)[:, 0]
        of_level = to_beat.gather(1, levels[:, None])[:, 0]
        # A tie replaces the level's entry, so that the search can cross flat ground.
        is_better = (margins > of_smaller) & (margins >= of_level)
        (rows,) = (is_better & ~trial.failed & ~trial.abstained).nonzero(as_tuple=True)
        cells = seeds[rows] * _LEVELS + levels[rows]
        rows = rows[best_of_each_cell(cells, trial.failed[rows], margins[rows], margins[rows])]
        return self._into_levels(
            trial, rows, levels[rows], goals[rows, places[rows]], margins[rows]
        )

    def _into_levels(
        self, trial: fuzzcore.Trial, rows: Tensor, levels: Tensor, goals: Tensor, margins: Tensor
    ) -> fuzzcore.Cells:
        """Record these rows as the entries of their levels, and return their cells."""
        cells = trial.seed_ids[rows] * _LEVELS + levels
        self._by_level.view(-1)[cells] = margins
        return fuzzcore.Cells(
            torch.zeros_like(trial.distances),
            rows,
            cells=cells + self._level_cells,
            goals=goals,
            gaps=-margins / self._steepness.factors()[goals],
            radii=torch.full_like(margins, min(self._setup.radius, FAR)),
            as_seeds=levels == 0,
        )


def _first_cell(mutator: str, purpose: str) -> int:
    """Return where a range of cells starts: far above those of the ball, and below 2**47.

    It depends only on the names, so it holds when a campaign gains mutators or seeds. The starts
    are spread so widely that two ranges are most unlikely to overlap.
    """
    digest = hashlib.sha256(f"{mutator}/{purpose}".encode()).digest()
    return 2**46 + int.from_bytes(digest) % 2**46
