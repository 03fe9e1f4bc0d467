"""Parents for a mutator that is to visit every seed once before any twice."""

import torch
from torch import Tensor


class Rounds:
    """One order for all mutators, so that theirs are paired results even within a round.

    It is shuffled, so that the first part of a round is a fair sample of the seeds.
    """

    def __init__(self, seeds: int, rng: torch.Generator, device: torch.device) -> None:
        self._order = torch.randperm(seeds, generator=rng, device=rng.device).to(device)

    def following(self, visits: int, count: int) -> tuple[Tensor, Tensor]:
        """After so many `visits`: the next seeds' places in the queue, and the round of each."""
        numbers = torch.arange(visits, visits + count, device=self._order.device)
        return self._order[numbers % len(self._order)], numbers // len(self._order)
