"""The scheduler that has no preferences."""

import math
from typing import Any

import torch
from torch import Tensor

import fuzzcore


class Uniform(fuzzcore.Scheduler):
    """Pick every entry equally often: each once in a random order, and then all again."""

    unguided = True

    def __init__(self, setup: fuzzcore.Setup) -> None:
        #: The picks that are left from the current round.
        self._waiting = torch.empty(0, dtype=torch.int64, device=setup.device)

    def select(self, queue: fuzzcore.Queue, count: int, rng: torch.Generator) -> Tensor:
        # Entries other than seeds come and go, so with those there can be no fixed rounds.
        if len(queue) > queue.seeds:
            return torch.randint(len(queue), (count,), generator=rng, device=rng.device)
        return self.in_turn(len(queue), count, rng)

    def in_turn(self, entries: int, count: int, rng: torch.Generator) -> Tensor:
        """Return the next `count` picks from rounds through the first `entries`, each shuffled."""
        if count > len(self._waiting):
            rounds = math.ceil((count - len(self._waiting)) / entries)
            draws = torch.rand((rounds, entries), generator=rng, device=rng.device)
            self._waiting = torch.cat([self._waiting, draws.argsort(dim=1, stable=True).flatten()])
        chosen, self._waiting = self._waiting[:count], self._waiting[count:]
        return chosen

    def state_dict(self) -> dict[str, Any]:
        return {"waiting": self._waiting}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._waiting = state["waiting"]
