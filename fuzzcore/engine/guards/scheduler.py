"""A scheduler's guard."""

import torch
from torch import Tensor

from fuzzcore.engine.contracts import Scheduler
from fuzzcore.engine.guards.base import Guarded
from fuzzcore.engine.queue import Queue


class GuardedScheduler(Guarded[Scheduler]):
    kind, contract = "scheduler", Scheduler

    def select(self, queue: Queue, count: int, rng: torch.Generator) -> Tensor:
        with self.blamed():
            entries = self.component.select(queue, count, rng)
        return self._positions(entries, "queue positions", count, len(queue))

    def worth(self, queue: Queue) -> Tensor:
        with self.blamed():
            worth = self.component.worth(queue)
        return self._numbers(worth, "the entries' worth", len(queue))
