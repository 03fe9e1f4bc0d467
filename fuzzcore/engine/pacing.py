"""Which mutator runs next, and on how many parents. It never reads the clock, so runs repeat."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fuzzcore.engine.contracts import Mutator
from fuzzcore.engine.tally import Tally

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


class Pacing:
    """Shares the work out by what each mutator has lately yielded for its cost."""

    def __init__(self, mutators: Sequence[Mutator], step_rows: int, seeds: int) -> None:
        self._mutators, self._step_rows, self._seeds = mutators, step_rows, seeds
        self._is_search = not all(mutator.from_seeds for mutator in mutators)
        #: For each mutator: its recent yield, the cost of that, and the work that it is owed.
        self.state = np.zeros((3, len(mutators)))

    def next_turn(self, tally: Tally, room: Sequence[float]) -> Turn | None:
        """`room` has the most samples that each mutator may make. None if none may make any."""
        _, costs, owed = self.state
        able = [index for index, most in enumerate(room) if most >= 1]
        if not able:
            return None
        # Each has a first turn, so near a limit those that still wait for one share what is left.
        waiting = [index for index in able if not costs[index]]
        index = waiting[0] if waiting else max(able, key=lambda index: owed[index])
        most = room[index] / max(1, len(waiting))
        if not self._mutators[index].queries:
            most *= 1 + tally.rejected[index] / (tally.samples[index] + 1)
        rows = min(most, self._step_rows / self._mutators[index].cost)
        if self._is_search:
            # A search learns between steps, not within one, so a short one needs small steps.
            rows = min(rows, max(_FEWEST_ROWS, self._seeds, tally.samples.sum() / _FEWEST_STEPS))
        return Turn(index, math.ceil(rows), room[index])

    def settle(self, turn: Turn, yielded: float) -> None:
        """`yielded` counts a new finding and a tracker's gain of 1 alike."""
        yields, costs, owed = self.state
        cost = turn.rows * self._mutators[turn.mutator].cost
        yields[turn.mutator] = _MEMORY * yields[turn.mutator] + yielded
        costs[turn.mutator] = _MEMORY * costs[turn.mutator] + cost
        rates = yields / np.maximum(costs, 1)
        weights = (rates / rates.max()) ** 2 if rates.any() else np.ones_like(rates)
        floor = min(_FLOOR, 1 / len(rates)) if self._is_search else _EVEN_SHARE / len(rates)
        owed += cost * (floor + (1 - floor * len(rates)) * weights / weights.sum())
        owed[turn.mutator] -= cost
