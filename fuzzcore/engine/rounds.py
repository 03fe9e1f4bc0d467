"""Parents for a mutator that is to visit every seed once before any twice."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


class Rounds:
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
