"""The schedulers of DeepHunter, DeepTest and TensorFuzz."""

from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

import fuzzcore
from fuzzcore_plugins.schedulers.uniform import Uniform


class Falling(fuzzcore.Scheduler):
    """DeepHunter's: an entry's chance falls with its picks, from 0.8 by 0.2 down to 0.2."""

    def select(self, queue: fuzzcore.Queue, count: int, rng: torch.Generator) -> Tensor:
        chances = (0.8 - 0.2 * queue.picks).clamp_(min=0.2)
        return torch.multinomial(chances, count, replacement=True, generator=rng)


class Recent(fuzzcore.Scheduler):
    """TensorFuzz's: pick among the newest entries and one more, drawn from the whole queue.

    newest: how many count as new. Seeds never do.
    """

    def __init__(self, setup: fuzzcore.Setup, *, newest: Annotated[int, Field(ge=1)] = 5) -> None:
        self._newest = newest

    def select(self, queue: fuzzcore.Queue, count: int, rng: torch.Generator) -> Tensor:
        newest = min(self._newest, len(queue) - queue.seeds)
        anyone, age = (
            torch.randint(end, (count,), generator=rng, device=rng.device)
            for end in (len(queue), newest + 1)
        )
        return torch.where(age < newest, len(queue) - 1 - age, anyone)


class Stack(Uniform):
    """DeepTest's: take the seeds in turn, and of each the newest entry that still has tries left.

    tries: the picks in a row without a gain, after which an entry gives way to the one before it.
    """

    unguided = False

    def __init__(self, setup: fuzzcore.Setup, *, tries: Annotated[int, Field(ge=1)] = 10) -> None:
        super().__init__(setup)
        self._tries, self._seeds = tries, len(setup.seeds)

    def select(self, queue: fuzzcore.Queue, count: int, rng: torch.Generator) -> Tensor:
        seed_ids, positions = queue.seed_ids, torch.arange(len(queue), device=rng.device)
        is_open = (queue.misses < self._tries * queue.cost) | (positions < queue.seeds)
        tops = positions.new_zeros(self._seeds)
        tops.scatter_reduce_(0, seed_ids, positions * is_open, "amax")
        return tops[seed_ids[self.in_turn(queue.seeds, count, rng)]]
