"""Schedulers that ignore goals: `uniform`, and those of DeepHunter, TensorFuzz and DeepTest."""

import math
from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor

import fuzzcore


class Uniform(fuzzcore.Scheduler):
    """Pick every entry equally often: in shuffled rounds if all are seeds, and else at random."""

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
        """Return the next `count` picks among the queue's first `entries` positions.

        Each round picks every position once, in a random order. A round may span several calls.
        """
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


class Falling(fuzzcore.Scheduler):
    """Pick entries at random, with a weight that falls as an entry is picked (DeepHunter).

    The weight starts at 0.8, and each pick lowers it by 0.2, down to 0.2.
    """

    def select(self, queue: fuzzcore.Queue, count: int, rng: torch.Generator) -> Tensor:
        weights = (0.8 - 0.2 * queue.picks).clamp_(min=0.2)
        return torch.multinomial(weights, count, replacement=True, generator=rng)


class Recent(fuzzcore.Scheduler):
    """Pick among the newest entries and one random entry of the whole queue (TensorFuzz).

    newest: how many entries count as new. Seeds never do.
    """

    def __init__(self, setup: fuzzcore.Setup, *, newest: Annotated[int, Field(ge=1)] = 5) -> None:
        self._newest = newest

    def select(self, queue: fuzzcore.Queue, count: int, rng: torch.Generator) -> Tensor:
        newest = min(self._newest, len(queue) - queue.seeds)
        any_entries = torch.randint(len(queue), (count,), generator=rng, device=rng.device)
        ages = torch.randint(newest + 1, (count,), generator=rng, device=rng.device)
        return torch.where(ages < newest, len(queue) - 1 - ages, any_entries)


class Stack(Uniform):
    """Take the seeds in turn, and pick each seed's newest entry that has tries left (DeepTest).

    tries: how many picks in a row an entry may have without a gain. Then the seed's next older
      entry is picked instead. The seed itself never runs out of tries.
    """

    unguided = False

    def __init__(self, setup: fuzzcore.Setup, *, tries: Annotated[int, Field(ge=1)] = 10) -> None:
        super().__init__(setup)
        self._tries, self._seed_count = tries, len(setup.seeds)

    def select(self, queue: fuzzcore.Queue, count: int, rng: torch.Generator) -> Tensor:
        seed_ids, positions = queue.seed_ids, torch.arange(len(queue), device=rng.device)
        has_tries = (queue.misses < self._tries * queue.cost) | (positions < queue.seeds)
        newest = positions.new_zeros(self._seed_count)
        newest.scatter_reduce_(0, seed_ids, positions.where(has_tries, 0), "amax")
        return newest[seed_ids[self.in_turn(queue.seeds, count, rng)]]
