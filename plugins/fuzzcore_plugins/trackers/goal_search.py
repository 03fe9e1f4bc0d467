"""The tables of the tracker `margin`: the best input so far for each seed and each goal near it."""

from typing import Any

import torch
from torch import Tensor

import fuzzcore
from fuzzcore_plugins.tasks.margins import FAR
from fuzzcore_plugins.trackers.steepness import Steepness

#: Once a goal is reached, the search looks for a closer failure. Its radius shrinks to at most this
#: share of the finding's distance.
_SHRINK = 0.9
#: While no closer failure is found, each better margin widens that radius again, by this share of
#: the way to the finding's distance.
_RELAX = 0.25
#: The gain for closing a whole *gap*, the margin that an entry still lacks. The gain is small,
#: since most progress never ends in a finding. Bringing a finding closer gains far less.
_PROGRESS_GAIN, _CLOSER_GAIN = 0.03, 3e-5


class GoalSearch:
    """Keeps the best input in the ball for each seed and goal. Its methods are a tracker's.

    The number of a cell is its seed's id times the task's `goal_count`, plus its goal.
    """

    def __init__(self, setup: fuzzcore.Setup, near: int) -> None:
        self._setup, self._task, self._near = setup, setup.task_plugin, near
        self._has_all_goals = near == self._task.goals_per_seed
        # Each table is `[seeds, near]`, and has one cell for each seed and each of its goals.
        infinite = torch.full((len(setup.seeds), self._near), torch.inf, device=setup.device)
        #: The cell's goal, or -1 if it is not in use.
        self._goals = torch.full_like(infinite, -1, dtype=torch.int64)
        #: How far the seed's own margin is below 0, which is the whole way to the goal.
        self._seed_gaps = torch.ones_like(infinite)
        #: The distance of the closest failure, and the radius within which the search goes on.
        self._closest, self._radii = infinite, torch.full_like(infinite, min(setup.radius, FAR))
        #: The best margin within that radius. It is NaN while the cell's entry is the closest
        #: failure, which lies outside the shrunken radius.
        self._best = -infinite
        self._steepness = Steepness(setup)

    def update(self, trial: fuzzcore.Trial) -> fuzzcore.Cells:
        self._steepness.update(trial)
        steepness = self._steepness.factors()
        self._adopt_unexpected_goals(trial, steepness)
        seeds, distances = trial.seed_ids, trial.distances[:, None]
        goals, best = self._goals[seeds], self._best[seeds]
        margins = self._margins(trial, goals)
        is_valid = (goals >= 0) & ~margins.isnan()  # NaN fails, but reaches no goal.
        reached = self._task.reached_goals(trial)
        is_reached = margins > 0 if reached is None else goals == reached[:, None]
        if reached is None and not self._setup.against:
            # A failure is one finding, however many goals it passes. The others need their own.
            is_top = margins >= margins.where(is_valid, -torch.inf).amax(1, keepdim=True)
            # In a tie the lowest goal counts, as it does in `argmax`.
            is_top &= goals == goals.where(is_top & is_valid, self._task.goal_count).amin(1, True)
            is_valid &= is_top | ~(is_reached & trial.failed[:, None])
        is_failure = is_valid & is_reached & trial.failed[:, None]
        is_closer = is_failure & (distances < self._closest[seeds])
        # An entry's own mutants win ties, so that the search can cross flat ground.
        is_aimed = goals == trial.goals[:, None]
        is_better = torch.where(is_aimed, ~(margins < best), margins > best)
        is_better &= is_valid & ~trial.abstained[:, None]
        is_better &= self._is_within(distances, seeds)
        rows, places = (is_closer | is_better).nonzero(as_tuple=True)
        cells, failing = seeds[rows] * self._near + places, is_closer[rows, places]
        margins = margins[rows, places]
        winners = best_of_each_cell(cells, failing, trial.distances[rows], margins)
        rows, places, cells, failing, margins = (
            column[winners] for column in (rows, places, cells, failing, margins)
        )
        gains = self._record(cells, failing, trial.distances[rows], margins)
        # Progress on another goal is luck, and says nothing about the mutation. So a row gains only
        # for a failure, for its parent's goal or, without such a goal, for the seed's first goal.
        is_credited = failing | is_aimed[rows, places] | ((trial.goals[rows] < 0) & (places == 0))
        gains = torch.zeros_like(trial.distances).index_add_(0, rows, gains * is_credited)
        is_done = self._closest.view(-1)[cells] <= self._setup.ball.least_distance * (1 + 1e-4)
        return fuzzcore.Cells(
            gains,
            rows,
            cells=seeds[rows] * self._task.goal_count + goals[rows, places],
            goals=goals[rows, places],
            gaps=torch.where(is_done, FAR, -margins / steepness[goals[rows, places]]),
            radii=self._radii.view(-1)[cells],
        )

    def evicted(self, cells: Tensor) -> None:
        cells = cells[(cells >= 0) & (cells < len(self._goals) * self._task.goal_count)]
        seeds, goals = cells // self._task.goal_count, cells % self._task.goal_count
        rows, places = (self._goals[seeds] == goals[:, None]).nonzero(as_tuple=True)
        self._best[seeds[rows], places] = -torch.inf

    def coverage(self) -> fuzzcore.Coverage:
        reached, in_use = self._closest < torch.inf, self._goals >= 0
        return fuzzcore.Coverage(int(reached.count_nonzero()), int(in_use.count_nonzero()))

    def state_dict(self) -> dict[str, Any]:
        return self._tables() | {"steepness": self._steepness.state}

    def _tables(self) -> dict[str, Tensor]:
        return {
            "classes": self._goals,
            "spans": self._seed_gaps,
            "closest": self._closest,
            "radii": self._radii,
            "best": self._best,
        }

    def _set_tables(self, state: dict[str, Any]) -> None:
        self._goals, self._seed_gaps, self._best = state["classes"], state["spans"], state["best"]
        self._closest, self._radii = state["closest"], state["radii"]

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._set_tables(state)
        self._steepness.state = state.get("steepness", self._steepness.state)  # Format 1 lacks it.

    def merge(self, state: dict[str, Any]) -> None:
        """Merge in another copy's tables, and keep the `near` best distinct goals of each seed.

        Goals are ranked by their closest failure, and then by their best margin.
        """
        both = {name: torch.cat([mine, state[name]], 1) for name, mine in self._tables().items()}
        self._steepness.merge(state.get("steepness", self._steepness.state))

        def sort_by(key: Tensor) -> None:
            order = key.argsort(dim=1, stable=True)
            both.update({name: table.gather(1, order) for name, table in both.items()})

        # The sorts are stable, so the last key counts most.
        for name, sign in (("classes", 1), ("radii", 1), ("best", -1), ("closest", 1)):
            sort_by(sign * both[name])
        goals = both["classes"]
        is_repeat = (goals[:, :, None] == goals[:, None, :]).tril(-1).any(2)
        both["classes"] = goals.masked_fill(is_repeat, -1)
        both["closest"] = both["closest"].masked_fill(is_repeat, torch.inf)
        sort_by((both["classes"] < 0).int())
        self._set_tables({name: t[:, : self._near].contiguous() for name, t in both.items()})

    def _margins(self, trial: fuzzcore.Trial, goals: Tensor) -> Tensor:
        """Return the margins for `[rows, near]` goals. NaN means that a row cannot reach one."""
        return self._task.margins(trial, goals.clamp(min=0))

    def _is_within(self, distances: Tensor, seeds: Tensor) -> Tensor:
        """Return `[rows, near]` bool: whether each of `[rows, 1]` distances may enter each cell."""
        return distances <= self._radii[seeds] * (1 + 1e-4)

    def _record(self, cells: Tensor, failing: Tensor, distances: Tensor, margins: Tensor) -> Tensor:
        """Update each cell's radius, closest failure and best margin, and return each cell's gain.

        `cells` are flat indices into the tables. The other arguments describe each cell's new
        entry, and `failing` marks the entries that are a closer failure.
        """
        spans, closest, radii, best = (
            table.view(-1)[cells]
            for table in (self._seed_gaps, self._closest, self._radii, self._best)
        )
        was_reached = closest.isfinite()
        # Progress counts mostly against the gap that is left, so it is worth more near the goal.
        gap = best.clamp(max=0).neg_().lerp_(spans, 0.2)
        progress = ((margins - best) / gap).nan_to_num_(0, 0, 0).clamp_(0, 1)
        gains = torch.where(failing, 1 - distances / closest, progress)
        # The next radius is where a straight line from the seed would cross the boundary.
        crossing = (spans / (spans + margins.clamp(min=0))).clamp_(0.5, _SHRINK)
        relaxed = torch.where(was_reached, radii.lerp(0.99 * closest, _RELAX), radii)
        radii = torch.where(failing, distances * crossing, relaxed)
        self._radii.view(-1)[cells] = radii.clamp_(min=self._setup.ball.least_distance)
        self._closest.view(-1)[cells] = torch.where(failing, distances, closest)
        self._best.view(-1)[cells] = torch.where(failing, torch.nan, margins)
        return gains * torch.where(was_reached, _CLOSER_GAIN, _PROGRESS_GAIN)

    def choose_goals(self, trial: fuzzcore.Trial) -> None:
        """Choose the nearest goals of each seed that has none yet, and is unchanged in `trial`."""
        (rows,) = (trial.distances == 0).nonzero(as_tuple=True)
        rows = rows[self._goals[trial.seed_ids[rows], 0] < 0]
        if not len(rows):
            return
        seeds = trial.take(rows)
        goals = self._task.nearest_goals(seeds, self._near)
        # A span is measured on the target alone, even if there are models of --against.
        spans = -self._task.margins(seeds.as_own_seeds(), goals.clamp(min=0))
        spans = spans.clamp(min=1e-6 * min(1, self._setup.seeds.logit_unit))
        self._goals[seeds.seed_ids] = goals
        self._seed_gaps[seeds.seed_ids] = spans.where((goals >= 0) & ~spans.isnan(), 1)

    def _adopt_unexpected_goals(self, trial: fuzzcore.Trial, steepness: Tensor) -> None:
        """Give these seeds the steepest goals, and the classes that their mutants have neared.

        A new goal replaces the seed's unreached goal with the worst margin, if there is one.
        """
        if self._has_all_goals:
            return
        factors, steepest = steepness.topk(self._near // 2)
        pairs = torch.cartesian_prod(trial.seed_ids.unique(), steepest[factors > 1])
        if self._task.has_classes:
            pairs = pairs[pairs[:, 1] != self._setup.seeds.labels[pairs[:, 0]]]
            pairs = torch.cat([self._unexpected_classes(trial), pairs])
        is_near = (self._goals[pairs[:, 0]] == pairs[:, 1:]).any(1)
        for seed, goal in dict.fromkeys(map(tuple, pairs[~is_near].tolist())):
            is_taken = torch.isin(self._goals[seed], pairs[pairs[:, 0] == seed, 1])
            is_free = self._closest[seed].isinf() & ~is_taken & (self._goals[seed] >= 0)
            if is_free.any():
                place = torch.where(is_free, self._best[seed], torch.inf).argmin()
                self._goals[seed, place], self._best[seed, place] = goal, -torch.inf

    def _unexpected_classes(self, trial: fuzzcore.Trial) -> Tensor:
        """Return `[pairs, 2]`: seeds, each with a class that it fails in or is nearest to."""
        seeds, nearest = trial.seed_ids, self._task.nearest_goals(trial, 1)
        has_failed = trial.failed & (trial.predicted != trial.labels)
        best = self._best[seeds].nan_to_num(torch.inf).amax(1)  # It is NaN after a failure.
        is_nearest = self._task.margins(trial, nearest.clamp(min=0))[:, 0] > best
        is_nearest &= (nearest[:, 0] >= 0) & (trial.distances > 0)
        is_nearest &= ~torch.isin(seeds, seeds[has_failed])
        pairs = torch.stack([seeds, trial.predicted.where(has_failed, nearest[:, 0])], 1)
        pairs = pairs[has_failed | is_nearest]
        return pairs[pairs[:, 1] < self._task.goal_count]  # A bare label may have no column.


def best_of_each_cell(cells: Tensor, failing: Tensor, distances: Tensor, margins: Tensor) -> Tensor:
    """Return the index of the best candidate for each distinct value in `cells`.

    Each argument has one value for each candidate. The best is the closest failure or, in a cell
    without failures, the highest margin.
    """
    by_merit = torch.where(failing, distances, -margins).argsort(stable=True)
    order = by_merit[(2 * cells + ~failing)[by_merit].argsort(stable=True)]
    cells = cells[order]
    return order[cells.diff(prepend=cells[:1] - 1) != 0]
