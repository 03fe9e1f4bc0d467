"""For each seed and each wrong class near it, the input that comes closest to being that class."""

from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor

import fuzzcore
from fuzzcore_plugins.trackers.goals import FAR, goals_for

#: Once a class is reached, the search goes on within at most this share of the finding's distance.
_SHRINK = 0.9
#: While it fails there, each improvement gives back this share of what was taken.
_RELAX = 0.25
#: The gain for closing a whole gap: little, since most progress never ends in a finding.
#: Bringing a finding closer gains a tenth of that.
_PROGRESS, _CLOSER = 0.03, 0.003


def _firsts(groups: Tensor, ranks: Tensor) -> Tensor:
    """The position of the lowest rank in each group; the earliest of equals."""
    order = ranks.argsort(stable=True)
    groups, within = groups[order].sort(stable=True)
    return order[within[groups.diff(prepend=groups[:1] - 1) != 0]]


class Margin(fuzzcore.Tracker):
    """Each seed's nearest wrong classes, and how many of them were reached. It needs no hooks.

    It queues the input with the best margin for each, and then ever closer failing ones.
    With --against, a class is reached where the models split over it.
    In regression, each output's rise and fall stand in for the classes.

    near: the wrong classes to aim at for each seed.
    """

    per_seed = True

    def __init__(self, setup: fuzzcore.Setup, *, near: Annotated[int, Field(ge=1)] = 20) -> None:
        setup.require_ball()
        self._setup, self._goals = setup, goals_for(setup)
        self._near = min(near, self._goals.each)
        blank = torch.full((len(setup.seeds), self._near), torch.inf, device=setup.device)
        #: One cell for each seed and near class. A class of -1 marks a seed that is not in use.
        self._classes = torch.full_like(blank, -1, dtype=torch.int64)
        #: The margin that the seed itself lacks.
        self._spans = torch.ones_like(blank)
        #: The distance of the closest failure, and the radius within which the search goes on.
        self._closest, self._radii = blank, torch.full_like(blank, min(setup.radius, FAR))
        #: The best margin there. NaN while the entry is a failure that lies beyond that radius.
        self._best = -blank

    def update(self, trial: fuzzcore.Trial) -> fuzzcore.Cells:
        if trial.region != "ball":
            return fuzzcore.Cells(torch.zeros_like(trial.distances), trial.seed_ids[:0])
        self._meet_seeds(trial)
        self._adopt_strays(trial)
        seeds, distances = trial.seed_ids, trial.distances[:, None]
        classes, best = self._classes[seeds], self._best[seeds]
        margins, is_there = self._goals.standing(trial, classes)
        is_goal = classes == trial.goals[:, None]
        is_closer = is_there & (distances < self._closest[seeds])
        is_closer &= trial.failed[:, None] & ~margins.isnan()  # NaN fails, and is in no class
        # The entry's own mutants win ties, so that the search can cross flat ground.
        climbs = torch.where(is_goal, ~(margins < best), margins > best)
        climbs &= (distances <= self._radii[seeds] * (1 + 1e-4)) & ~margins.isnan()
        climbs &= (classes >= 0) & ~trial.abstained[:, None]
        rows, places = (is_closer | climbs).nonzero(as_tuple=True)
        cells, reached = seeds[rows] * self._near + places, is_closer[rows, places]
        margins = margins[rows, places]
        winners = self._winners(cells, reached, trial.distances[rows], margins)
        rows, places, cells, reached, margins = (
            column[winners] for column in (rows, places, cells, reached, margins)
        )
        gains = self._advance(cells, reached, trial.distances[rows], margins)
        # Only progress towards what was aimed at says how good a move was.
        aimed = is_goal[rows, places] | ((trial.goals[rows] < 0) & (places == 0))
        gains = torch.zeros_like(trial.distances).index_add_(0, rows, gains * (aimed | reached))
        goals, radii = classes[rows, places], self._radii.view(-1)[cells]
        is_done = self._closest.view(-1)[cells] <= self._setup.ball.least_distance * (1 + 1e-4)
        gaps = torch.where(is_done, FAR, -margins)
        return fuzzcore.Cells(
            gains, rows, seeds[rows] * self._goals.count + goals, goals, gaps, radii
        )

    def _winners(
        self, cells: Tensor, reached: Tensor, distances: Tensor, margins: Tensor
    ) -> Tensor:
        """For each cell its closest failure or, if there is none, its best margin."""
        firsts = _firsts(2 * cells + ~reached, torch.where(reached, distances, -margins))
        cells = cells[firsts]
        return firsts[cells.diff(prepend=cells[:1] - 1) != 0]

    def _advance(
        self, cells: Tensor, reached: Tensor, distances: Tensor, margins: Tensor
    ) -> Tensor:
        """Record each cell's new entry, and return what it gained."""
        spans, closest, radii, best = (
            table.view(-1)[cells] for table in (self._spans, self._closest, self._radii, self._best)
        )
        was_reached = closest.isfinite()
        # Mostly against the gap that is left, so that a step counts for more near the goal.
        left = best.clamp(max=0).neg_().lerp_(spans, 0.2)
        progress = ((margins - best) / left).nan_to_num_(0, 0, 0).clamp_(0, 1)
        gains = torch.where(reached, 1 - distances / closest, progress)
        # Where a straight line from the seed would cross the boundary.
        crossing = (spans / (spans + margins.clamp(min=0))).clamp_(0.5, _SHRINK)
        relaxed = torch.where(was_reached, radii.lerp(0.99 * closest, _RELAX), radii)
        radii = torch.where(reached, distances * crossing, relaxed)
        self._radii.view(-1)[cells] = radii.clamp_(min=self._setup.ball.least_distance)
        self._closest.view(-1)[cells] = torch.where(reached, distances, closest)
        self._best.view(-1)[cells] = torch.where(reached, torch.nan, margins)
        return gains * torch.where(was_reached, _CLOSER, _PROGRESS)

    def _meet_seeds(self, trial: fuzzcore.Trial) -> None:
        """A seed's own answer decides which classes are near it."""
        (rows,) = (trial.distances == 0).nonzero(as_tuple=True)
        if len(rows):
            trial = trial.take(rows[self._goals.is_right(trial)[rows]])
            trial = trial.take(self._classes[trial.seed_ids, 0] < 0)
            self._classes[trial.seed_ids], spans = self._goals.nearest(trial, self._near)
            self._spans[trial.seed_ids] = spans.clamp_(
                min=1e-6 * min(1, self._setup.seeds.logit_unit)
            )

    def _adopt_strays(self, trial: fuzzcore.Trial) -> None:
        """A failure in a class that was not near takes the place of one that is not reached."""
        if self._near == self._goals.each:
            return
        failed = trial.take(trial.failed & ~self._goals.is_right(trial))
        if not len(failed):
            return
        pairs = torch.stack([failed.seed_ids, failed.predicted], 1)
        pairs = pairs[pairs[:, 1] < self._goals.count]  # a bare label may have no column
        is_near = (self._classes[pairs[:, 0]] == pairs[:, 1:]).any(1)
        for seed, stray in dict.fromkeys(map(tuple, pairs[~is_near].tolist())):
            is_taken = torch.isin(self._classes[seed], pairs[pairs[:, 0] == seed, 1])
            is_free = self._closest[seed].isinf() & ~is_taken & (self._classes[seed] >= 0)
            if is_free.any():
                place = torch.where(is_free, self._best[seed], torch.inf).argmin()
                self._classes[seed, place], self._best[seed, place] = stray, -torch.inf

    def evicted(self, cells: Tensor) -> None:
        seeds, classes = cells // self._goals.count, cells % self._goals.count
        rows, places = (self._classes[seeds] == classes[:, None]).nonzero(as_tuple=True)
        self._best[seeds[rows], places] = -torch.inf

    def coverage(self) -> fuzzcore.Coverage:
        in_use = int((self._classes[:, 0] >= 0).count_nonzero())
        return fuzzcore.Coverage(
            int((self._closest < torch.inf).count_nonzero()), in_use * self._near
        )

    def state_dict(self) -> dict[str, Any]:
        names = ("classes", "spans", "closest", "radii", "best")
        return {name: getattr(self, f"_{name}") for name in names}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in self.state_dict():
            setattr(self, f"_{name}", state[name])

    def merge(self, state: dict[str, Any]) -> None:
        """Each seed keeps its best classes: by the closest failure, and then by margin."""
        both = {name: torch.cat([mine, state[name]], 1) for name, mine in self.state_dict().items()}

        def arrange(key: Tensor) -> None:
            order = key.argsort(dim=1, stable=True)
            both.update({name: table.gather(1, order) for name, table in both.items()})

        for name, sign in (("classes", 1), ("radii", 1), ("best", -1), ("closest", 1)):
            arrange(sign * both[name])
        classes = both["classes"]
        is_repeat = (classes[:, :, None] == classes[:, None, :]).tril(-1).any(2)
        arrange((is_repeat | (classes < 0)).int())
        self.load_state_dict({name: t[:, : self._near].contiguous() for name, t in both.items()})
