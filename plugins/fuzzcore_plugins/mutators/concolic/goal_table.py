"""What a concolic search knows of each goal: the input nearest to it, and how its attempts went."""

from typing import Any

import torch
from torch import Tensor

import fuzzcore

#: A distance must shrink by this share to count as progress. Below 0 it must grow by the second.
_PROGRESS, _DEEPER = 0.1, 0.5
#: Inputs other than seeds are saved with every commit, so they take about this much space in all.
_MOST_BYTES, _FEWEST_INPUTS = 2**20, 8
#: The most distances that are computed at once.
_BLOCK = 2**14
_COLUMNS = (
    *("remaining", "distances", "seed_ids", "slots", "misses", "is_fresh", "is_blocked"),
    *("is_paying", "has_fault", "seed_distances", "reached_at", "tried_until"),
)


class GoalTable:
    """The record of one set of goals. Each tensor has one value for each goal."""

    def __init__(self, setup: fuzzcore.Setup, goals: fuzzcore.CoverageGoals) -> None:
        self.goals, self._setup = goals, setup
        self.remaining = goals.remaining()
        #: The nearest known input: its distance, its seed, and its place in `_inputs`. The place is
        #: -1 for a seed itself, and the seed is -1 while no input is known.
        self.distances = torch.full_like(self.remaining, torch.inf, dtype=torch.float32)
        self.seed_ids, self.slots = (torch.full_like(self.remaining, -1) for _ in range(2))
        #: The distance of the nearest seed.
        self.seed_distances = self.distances.clone()
        #: The attempts since the last progress.
        self.misses = torch.zeros_like(self.remaining)
        #: Whether no attempt has started from the nearest input yet, and whether an attempt has
        #: found no gradient, as behind another neuron that is off.
        self.is_fresh, self.is_blocked = (self.misses > 0 for _ in range(2))
        #: Whether the goal has covered something since its last attempt.
        self.is_paying = self.misses > 0
        #: Whether a goal that may hide a fault has shown one.
        self.has_fault = self.misses > 0
        #: The goals that were reached are numbered from 1, in that order. `tried_until` is the last
        #: of those from whose input this goal was attempted.
        self.reached_at, self.tried_until = (self.misses.clone() for _ in range(2))
        self._inputs = setup.seeds.compact[:0].clone()

    def nearest(self, goals: Tensor) -> Tensor:
        """Return the `[goals, *shape]` nearest known inputs."""
        seeds, slots = self._setup.seeds.inputs(self.seed_ids[goals]), self.slots[goals]
        stored = self._inputs[slots[slots >= 0]]
        if not stored.is_floating_point():
            # A GPU would multiply by the rounded reciprocal of a plain number.
            stored = stored / seeds.new_full((), 255)
        return seeds.index_put((slots >= 0,), stored)

    def observe(self, trial: fuzzcore.Trial) -> None:
        """Note what the trackers have covered, and the rows that are nearer to a goal."""
        remaining = self.goals.remaining()
        has_gained, self.remaining = remaining < self.remaining, remaining
        self.misses[has_gained], self.is_paying[has_gained] = 0, True
        self.has_fault |= has_gained & (self.distances < 0) & self.goals.hides_faults
        if not (self.goals.hides_faults or self.goals.pairwise):
            self.distances[has_gained] = torch.inf  # It was the distance to what is now covered.
        # A pair's parent must be in the queue, where only the seeds are sure to be. And until some
        # seeds are known, most goals only seem to be open.
        if self.goals.pairwise or not ((self.seed_ids >= 0) | (remaining == 0)).any():
            trial = trial.take(trial.distances == 0)
        if len(trial) and remaining.any():
            (goals,) = remaining.nonzero(as_tuple=True)
            blocks = goals.expand(len(trial), -1).split(max(1, _BLOCK // len(trial)), 1)
            distances = torch.cat([self.goals.distances(trial, block) for block in blocks], 1)
            self._keep_nearer(trial, goals, distances.nan_to_num(torch.inf, torch.inf))

    def state_dict(self) -> dict[str, Any]:
        (goals,) = self.remaining.nonzero(as_tuple=True)
        columns = {name: getattr(self, name)[goals] for name in _COLUMNS}
        return columns | {"goals": goals, "inputs": self._inputs}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.remaining, self._inputs = torch.zeros_like(self.remaining), state["inputs"]
        for name in _COLUMNS:
            getattr(self, name)[state["goals"]] = state[name]

    def _keep_nearer(self, trial: fuzzcore.Trial, goals: Tensor, distances: Tensor) -> None:
        """Take in the `[rows, goals]` distances of a batch from the open goals."""
        (least, rows), old = distances.min(0), self.distances[goals]
        is_nearer = least < old * torch.where(old < 0, 1 + _DEEPER, 1 - _PROGRESS)
        is_reached = (least < 0) & (old >= 0)
        if self.goals.hides_faults and is_reached.any():
            # A row that reaches a new goal may open the way to another. It is then a better start
            # than a nearer input, on which a search for that goal has merely ended.
            opened, places = distances[rows[is_reached]].min(0)
            is_opened = (
                (opened < (1 - _PROGRESS) * self.seed_distances[goals]) & (least >= 0) & (old >= 0)
            )
            least, rows = (
                opened.where(is_opened, least),
                rows[is_reached][places].where(is_opened, rows),
            )
            is_nearer |= is_opened
            latest = self.reached_at.maximum(self.tried_until)[goals].max()
            self.reached_at[goals[is_reached]] = latest + is_reached.cumsum(0)[is_reached]
        self.misses[goals[is_nearer & (old >= 0)]] = 0
        is_seed = trial.distances[rows] == 0
        self.seed_distances[goals[is_seed]] = self.seed_distances[goals].minimum(least)[is_seed]
        is_nearer |= is_seed & (least < old)
        goals, rows, is_seed = goals[is_nearer], rows[is_nearer], is_seed[is_nearer]
        self.distances[goals], self.seed_ids[goals] = least[is_nearer], trial.seed_ids[rows]
        self.is_fresh[goals], self.slots[goals] = True, -1
        if not is_seed.all():
            rows, places = rows[~is_seed].unique(return_inverse=True)
            self.slots[goals[~is_seed]] = len(self._inputs) + places
            self._inputs = torch.cat([self._inputs, self._setup.space.compact(trial.inputs[rows])])
            self._drop_inputs()

    def _drop_inputs(self) -> None:
        """Keep the inputs that reach a goal, then the untried, and then the newest.

        A goal that loses its input falls back on that input's seed.
        """
        self.slots[self.remaining == 0] = -1
        (goals,) = (self.slots >= 0).nonzero(as_tuple=True)
        slots, count = self.slots[goals], len(self._inputs)
        ranks = 2 * (self.distances[goals] < 0) + self.is_fresh[goals]
        worth = slots.new_zeros(count).scatter_reduce_(0, slots, 1 + slots + count * ranks, "amax")
        most = max(_FEWEST_INPUTS, _MOST_BYTES // self._inputs[0].nbytes)
        is_kept = (worth > 0) & (worth >= worth.topk(min(most, count)).values[-1])
        self.slots[goals] = (is_kept.cumsum(0) - 1).where(is_kept, -1)[slots]
        self._inputs = self._inputs[is_kept]
