"""Which mutator runs next, and on how many parents. It never reads the clock, so runs repeat."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fuzzcore.contracts.components import Mutator

#: The share of the work that a mutator keeps while it yields nothing, since that may change.
_LEAST_SHARE = 0.02
#: Where all mutators start from seeds, each is a test of its own, and this much is shared evenly.
_EVEN_SHARE = 0.6
#: What a mutator's earlier turns still count for after one more.
_DECAY = 0.75
#: A search has steps of at least so many rows, which grow only after so many steps.
_FEWEST_ROWS, _FEWEST_STEPS = 64, 256


class Turn(NamedTuple):
    """One step's mutator, and its size."""

    mutator: int
    #: The parents to pick.
    rows: int
    #: The most samples that the budget lets come of them.
    max_samples: float


class MutatorSchedule:
    """Shares the work among the mutators by what each has lately yielded for its cost.

    After each turn, its cost is handed out as credit by those shares, and charged to the mutator
    that had the turn. The mutator with the most credit goes next.
    """

    def __init__(self, mutators: Sequence[Mutator], step_rows: int, seeds: int) -> None:
        self.mutators, self._step_rows, self._seeds = mutators, step_rows, seeds
        self._is_search = not all(mutator.from_seeds for mutator in mutators)
        self._most_rows = [math.inf] * len(mutators)
        #: `[3, mutators]`: each one's recent yield, the cost of that yield, and its credit.
        self.state = np.zeros((3, len(mutators)))

    @property
    def has_tried_all(self) -> bool:
        """Whether each mutator has had a turn, apart from those that still save up for one."""
        return all(cost or self._credit_needed(index) for index, cost in enumerate(self.state[1]))

    def next_turn(
        self, samples: NDArray[np.int64], rejected: NDArray[np.int64], affordable: Sequence[float]
    ) -> Turn | None:
        """Return the next turn, or None if the budget allows no mutator a sample.

        Args:
            samples: `[mutators]`: the samples that each has had.
            rejected: `[mutators]`: its mutants that were dropped before the model ran.
            affordable: For each mutator that has turns, the most samples that it may make now.
        """
        _, costs, credit = self.state
        allowed = [index for index, most in enumerate(affordable) if most >= 1]
        if not allowed:
            return None
        # Every mutator gets a first turn. Near a limit, those that still wait share what is left.
        waiting = [index for index in allowed if not costs[index]]
        is_near_limit = max(affordable) <= self._step_rows
        due = [i for i in waiting if is_near_limit or credit[i] >= self._credit_needed(i)]
        if due:
            index = min(due, key=self._credit_needed)
        else:
            index = max(allowed, key=lambda i: credit[i] - self._credit_needed(i))
        mutator, most = self.mutators[index], affordable[index] / max(1, len(waiting))
        if not (mutator.queries or mutator.in_rounds):  # Its rejected mutants cost nothing.
            most *= 1 + rejected[index] / (samples[index] + 1)
        rows = self._step_rows / mutator.cost
        if self._is_search:
            # A search learns between steps, not within one, so a short search needs small steps.
            so_far = samples[: len(affordable)].sum()
            rows = min(rows, max(_FEWEST_ROWS, self._seeds, so_far / _FEWEST_STEPS))
        rows = max(rows, min(mutator.least_rows, self._seeds))
        return Turn(index, math.ceil(min(most, rows, self._most_rows[index])), affordable[index])

    def halve(self, turn: Turn) -> None:
        """Give this turn's mutator half as many rows from now on. They did not fit in memory."""
        self._most_rows[turn.mutator] = turn.rows // 2

    def record_yield(self, turn: Turn, yielded: float) -> None:
        """Update the shares after a turn. A new finding yields 1, as does a tracker's gain of 1."""
        yields, costs, credit = self.state
        cost, count = turn.rows * self.mutators[turn.mutator].cost, len(self.mutators)
        yields[turn.mutator] = _DECAY * yields[turn.mutator] + yielded
        costs[turn.mutator] = _DECAY * costs[turn.mutator] + cost
        rates = yields / np.maximum(costs, 1)
        weights = (rates / rates.max()) ** 2 if rates.any() else np.ones_like(rates)
        # A mutator that still saves up for its first turn counts as much as the best.
        untried = [i for i in range(count) if not costs[i] and self._credit_needed(i)]
        weights[untried] = 1
        least = min(_LEAST_SHARE, 1 / count) if self._is_search else _EVEN_SHARE / count
        credit += cost * (least + (1 - least * count) * weights / weights.sum())
        credit[turn.mutator] -= cost

    def _credit_needed(self, index: int) -> float:
        """Return the credit that a mutator needs before it may run an oversized batch.

        The cheap mutators have then had some of their share, should a limit cut that batch short.
        """
        mutator = self.mutators[index]
        return max(0, min(mutator.least_rows, self._seeds) * mutator.cost - self._step_rows) / 2


class RoundRobin:
    """Picks parents for mutators that visit every seed once before any seed twice.

    All mutators use one order, so that their results can be compared even within a round. The
    order is shuffled, so that the first part of a round is a fair sample of the seeds.
    """

    def __init__(self, seed_ids: Tensor, rng: torch.Generator) -> None:
        """`seed_ids` are the seeds in the queue, which are its first entries."""
        self._order = torch.randperm(len(seed_ids), generator=rng, device=rng.device).numpy()
        #: The seeds in that order.
        self.seed_ids = seed_ids.cpu().numpy()[self._order]
        self._device = seed_ids.device

    def following(self, visits: NDArray[np.int32], count: int) -> tuple[Tensor, Tensor]:
        """Return the queue positions of the next `count` seeds, and the round that each is in.

        `visits` is `[seeds]`: how often the mutator has had each seed.
        """
        laps = np.arange(1 + math.ceil(count / len(self._order)))
        rounds = (visits[self.seed_ids, None] + laps).ravel()
        chosen = rounds.argsort(kind="stable")[:count]
        places = torch.from_numpy(self._order[chosen // len(laps)])
        return places.to(self._device), torch.from_numpy(rounds[chosen]).to(self._device)
