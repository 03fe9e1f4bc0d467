"""The schedulers of DeepHunter and TensorFuzz."""

from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

import fuzzcore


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
