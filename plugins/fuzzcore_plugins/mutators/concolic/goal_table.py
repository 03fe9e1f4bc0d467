"""What a concolic search knows of each goal: the input nearest to it, and how its attempts went."""

from typing import Any

import torch
from torch import Tensor

import fuzzcore

#: A distance must shrink by this share to count as progress.
_PROGRESS = 0.1
#: Inputs other than seeds are saved with every commit, so they hold about this many values in all.
_MOST_VALUES, _FEWEST_INPUTS = 2**17, 4
#: The most distances that are computed at once.
_BLOCK = 2**14
_COLUMNS = ("remaining", "distances", "seed_ids", "slots", "misses", "is_fresh")


class GoalTable:
    """The record of one set of goals. Each tensor has one value for each goal."""

    def __init__(self, setup: fuzzcore.Setup, goals: fuzzcore.CoverageGoals) -> None:
        self.goals, self._setup = goals, setup
        self.remaining = goals.remaining()
        #: The nearest known input: its distance, its seed, and its place in `_inputs`. The place is
        #: -1 for a seed itself, and the seed is -1 while no input is known.
        self.distances = torch.full_like(self.remaining, torch.inf, dtype=torch.float32)
        self.seed_ids, self.slots = (torch.full_like(self.remaining, -1) for _ in range(2))
        #: The attempts since the last progress.
        self.misses = torch.zeros_like(self.remaining)
        #: Whether no attempt has started from the nearest input yet.
        self.is_fresh = torch.zeros_like(self.remaining, dtype=torch.bool)
        self._inputs = torch.empty((0, *setup.shape), device=setup.device)

    def nearest(self, goals: Tensor) -> Tensor:
        """Return the `[goals, *shape]` nearest known inputs."""
        inputs, slots = (
            self._setup.seeds.inputs(self.seed_ids[goals].clamp(min=0)),
            self.slots[goals],
        )
        return inputs.index_put((slots >= 0,), self._inputs[slots[slots >= 0]])

    def observe(self, trial: fuzzcore.Trial) -> None:
        """Note what the trackers have covered, and the rows that are nearer to a goal."""
        remaining = self.goals.remaining()
        has_gained, self.remaining = remaining < self.remaining, remaining
        self.misses[has_gained] = 0
        if (
            self.goals.pairwise
        ):  # A parent must be in the queue, where only the seeds are sure to be.
            trial = trial.take(trial.distances == 0)
        elif not self.goals.hides_faults:  # The nearest input was near to what is now covered.
            self.distances[has_gained] = torch.inf
        if len(trial) and remaining.any():
            blocks = remaining.nonzero()[:, 0].split(max(1, _BLOCK // len(trial)))
            found = [self._measure(trial, block) for block in blocks]
            self._keep_nearer(trial, *map(torch.cat, zip(*found, strict=True)))

    def state_dict(self) -> dict[str, Any]:
        (goals,) = self.remaining.nonzero(as_tuple=True)
        columns = {name: getattr(self, name)[goals] for name in _COLUMNS}
        return columns | {"goals": goals, "inputs": self._inputs}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.remaining, self._inputs = torch.zeros_like(self.remaining), state["inputs"]
        for name in _COLUMNS:
            getattr(self, name)[state["goals"]] = state[name]

    def _measure(self, trial: fuzzcore.Trial, goals: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the goals, with the least distance to each, and the row that has it."""
        distances = self.goals.distances(trial, goals.expand(len(trial), -1))
        return goals, *distances.nan_to_num(torch.inf, torch.inf).min(0)

    def _keep_nearer(
        self, trial: fuzzcore.Trial, goals: Tensor, least: Tensor, rows: Tensor
    ) -> None:
        old, is_seed = self.distances[goals], trial.distances[rows] == 0
        # A goal that was reached keeps its input, which may also serve as a start for other goals.
        is_progress = (least < (1 - _PROGRESS) * old) & (old >= 0) | (least < 0) & (old >= 0)
        is_nearer = is_progress | is_seed & (least < old)
        self.misses[goals[is_progress & old.isfinite()]] = 0
        goals, rows, is_seed = goals[is_nearer], rows[is_nearer], is_seed[is_nearer]
        self.distances[goals], self.seed_ids[goals] = least[is_nearer], trial.seed_ids[rows]
        self.is_fresh[goals], self.slots[goals] = True, -1
        if not is_seed.all():
            rows, places = rows[~is_seed].unique(return_inverse=True)
            self.slots[goals[~is_seed]] = len(self._inputs) + places
            self._inputs = torch.cat([self._inputs, trial.inputs[rows]])
            self._drop_inputs()

    def _drop_inputs(self) -> None:
        """Keep the inputs that are still to be tried, and then the newest. Seeds stand in for others."""
        self.slots[self.remaining == 0] = -1
        (goals,) = (self.slots >= 0).nonzero(as_tuple=True)
        slots, count = self.slots[goals], len(self._inputs)
        worth = torch.zeros(count, dtype=torch.int64, device=slots.device)
        worth.scatter_reduce_(0, slots, 1 + slots + count * self.is_fresh[goals], "amax")
        most = max(_FEWEST_INPUTS, _MOST_VALUES // self._setup.space.size)
        kept = worth.topk(min(most, int(worth.count_nonzero()))).indices.sort().values
        places = torch.full_like(worth, -1).index_copy_(
            0, kept, torch.arange(len(kept), device=kept.device)
        )
        self.slots[goals], self._inputs = places[slots], self._inputs[kept]
