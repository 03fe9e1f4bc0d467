"""The scheduler without preferences."""

from typing import Any

import torch
from torch import Tensor

import fuzzcore


class Uniform(fuzzcore.Scheduler):
    """Pick every entry equally often: each once, in a random order, and then again."""

    unguided = True

    def __init__(self, setup: fuzzcore.Setup) -> None:
        self._waiting = torch.empty(0, dtype=torch.int64, device=setup.device)

    def select(self, queue: fuzzcore.Queue, count: int, rng: torch.Generator) -> Tensor:
        if len(queue) > queue.seeds:  # entries come and go, so there are no rounds to keep
            return torch.randint(len(queue), (count,), generator=rng, device=rng.device)
        return self.in_turn(len(queue), count, rng)

    def in_turn(self, entries: int, count: int, rng: torch.Generator) -> Tensor:
        if (missing := count - len(self._waiting)) > 0:
            rounds = -(missing // -entries)
            draws = torch.rand((rounds, entries), generator=rng, device=rng.device)
            self._waiting = torch.cat([self._waiting, draws.argsort(dim=1, stable=True).flatten()])
        chosen, self._waiting = self._waiting[:count], self._waiting[count:]
        return chosen

    def state_dict(self) -> dict[str, Any]:
        return {"waiting": self._waiting}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._waiting = state["waiting"]
