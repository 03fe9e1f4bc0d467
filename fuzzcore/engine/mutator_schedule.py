"""Which mutator runs next, and on how many parents. It never reads the clock, so runs repeat."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fuzzcore.contracts.components import Mutator

#: The share of the work that a mutator keeps while it yields nothing: that may change.
_FLOOR = 0.02
#: Where all start from seeds, each is a test of its own, and this much is shared evenly.
_EVEN_SHARE = 0.6
#: What a mutator's earlier turns still count for after one more.
_MEMORY = 0.75
_FEWEST_ROWS, _FEWEST_STEPS = 64, 256


class Turn(NamedTuple):
    mutator: int
    #: The parents to pick, and the most samples that may come of them.
    rows: int
    room: float


class MutatorSchedule:
    """Shares the work out by what each mutator has lately yielded for its cost."""

    def __init__(self, mutators: Sequence[Mutator], step_rows: int, seeds: int) -> None:
        self.mutators, self._step_rows, self._seeds = mutators, step_rows, seeds
        self._is_search = not all(mutator.from_seeds for mutator in mutators)
        self._most_rows = [math.inf] * len(mutators)
        #: For each mutator: its recent yield, the cost of that, and the work that it is owed.
        self.state = np.zeros((3, len(mutators)))

    def next_turn(
        self, samples: NDArray[np.int64], rejected: NDArray[np.int64], room: Sequence[float]
    ) -> Turn | None:
        """`room` has the most samples that each mutator may make. None if none may make any."""
        _, costs, owed = self.state
        samples = samples[: len(room)]  # without those of proofs
        able = [index for index, most in enumerate(room) if most >= 1]
        if not able:
            return None
        # Each has a first turn, so near a limit those that still wait for one share what is left.
        waiting = [index for index in able if not costs[index]]
        is_near = max(room) <= self._step_rows
        due = [index for index in waiting if is_near or owed[index] >= self._savings(index)]
        if due:
            index = min(due, key=self._savings)
        else:
            index = max(able, key=lambda index: owed[index] - self._savings(index))
        mutator, most = self.mutators[index], room[index] / max(1, len(waiting))
        if not (mutator.queries or mutator.in_rounds):
            most *= 1 + rejected[index] / (samples[index] + 1)
        rows = self._step_rows / mutator.cost
        if self._is_search:
            # A search learns between steps, not within one, so a short one needs small steps.
            rows = min(rows, max(_FEWEST_ROWS, self._seeds, samples.sum() / _FEWEST_STEPS))
        rows = max(rows, min(mutator.least_rows, self._seeds))
        return Turn(index, math.ceil(min(most, rows, self._most_rows[index])), room[index])

    @property
    def has_tried_all(self) -> bool:
        """Whether each mutator has had a turn, but for those that wait for a long one."""
        return all(cost or self._savings(index) for index, cost in enumerate(self.state[1]))

    def halve(self, turn: Turn) -> None:
        """That turn did not fit in memory."""
        self._most_rows[turn.mutator] = turn.rows // 2

    def _savings(self, index: int) -> float:
        """What a mutator must be owed before a turn that is longer than the others'.

        So the cheap ones have had some of their share when a limit cuts that turn short.
        """
        mutator = self.mutators[index]
        return max(0, min(mutator.least_rows, self._seeds) * mutator.cost - self._step_rows) / 2

    def settle(self, turn: Turn, yielded: float) -> None:
        """`yielded` counts a new finding and a tracker's gain of 1 alike."""
        yields, costs, owed = self.state
        cost = turn.rows * self.mutators[turn.mutator].cost
        yields[turn.mutator] = _MEMORY * yields[turn.mutator] + yielded
        costs[turn.mutator] = _MEMORY * costs[turn.mutator] + cost
        rates = yields / np.maximum(costs, 1)
        weights = (rates / rates.max()) ** 2 if rates.any() else np.ones_like(rates)
        weights[[i for i in range(len(costs)) if not costs[i] and self._savings(i)]] = (
            1  # still untried
        )
        floor = min(_FLOOR, 1 / len(rates)) if self._is_search else _EVEN_SHARE / len(rates)
        owed += cost * (floor + (1 - floor * len(rates)) * weights / weights.sum())
        owed[turn.mutator] -= cost


class RoundRobin:
    """One order for all mutators, so that theirs are paired results even within a round.

    It is shuffled, so that the first part of a round is a fair sample of the seeds.
    """

    def __init__(self, seed_ids: Tensor, rng: torch.Generator) -> None:
        """`seed_ids` are those of the queue's first entries."""
        self._order = torch.randperm(len(seed_ids), generator=rng, device=rng.device).numpy()
        self.seed_ids, self._device = seed_ids.cpu().numpy()[self._order], seed_ids.device

    def following(self, visits: NDArray[np.int32], count: int) -> tuple[Tensor, Tensor]:
        """Given each seed's `visits`: the next seeds' places in the queue, and their rounds."""
        laps = np.arange(1 + -(count // -len(self._order)))
        rounds = (visits[self.seed_ids, None] + laps).ravel()
        chosen = rounds.argsort(kind="stable")[:count]
        places = torch.from_numpy(self._order[chosen // len(laps)])
        return places.to(self._device), torch.from_numpy(rounds[chosen]).to(self._device)
