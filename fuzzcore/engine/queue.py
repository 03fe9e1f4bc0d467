"""The queue as a scheduler sees it."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from fuzzcore.engine.findings import Findings


@dataclass(frozen=True)
class Queue:
    """The inputs that the next mutator may start from: the seeds, then the rest, oldest first.

    Each property is a new tensor with one value per entry.
    """

    #: How many of the entries are seeds.
    seeds: int
    #: What one pick will cost, in queries.
    cost: float
    _columns: Mapping[str, Tensor]
    _labels: Tensor
    _tried: Tensor
    _findings: Findings

    def __len__(self) -> int:
        return len(self._columns["seed_ids"])

    @property
    def seed_ids(self) -> Tensor:
        """The seed that it comes from, as a position in `setup.seeds`."""
        return self._columns["seed_ids"].clone()

    @property
    def picks(self) -> Tensor:
        """How often it was picked."""
        return self._columns["picks"].clone()

    @property
    def efforts(self) -> Tensor:
        """The cost of those picks, in queries."""
        return self._columns["efforts"].clone()

    @property
    def misses(self) -> Tensor:
        """Their cost since one gained anything or, with a goal, closed a tenth of the gap."""
        return self._columns["misses"].clone()

    @property
    def goals(self) -> Tensor:
        """The class that a tracker wants it to reach, or -1."""
        return self._columns["goals"].clone()

    @property
    def gaps(self) -> Tensor:
        """How far it is from its goal, in logits; 0 without one."""
        return self._columns["gaps"].clone()

    @property
    def radii(self) -> Tensor:
        """The radius for its mutants. Below the campaign's, they are to bring a finding closer."""
        return self._columns["radii"].clone()

    @property
    def tried(self) -> Tensor:
        """Whether its seed has had a sample."""
        return self._tried.index_select(0, self._columns["seed_ids"])

    @property
    def broken(self) -> Tensor:
        """Whether its seed has a finding."""
        broken = torch.from_numpy(self._findings.marks.broken.any(0)).to(self._labels.device)
        return broken.index_select(0, self._columns["seed_ids"])

    @property
    def new_pairs(self) -> Tensor:
        """Whether reaching its goal would add a class pair."""
        goals, labels = self._columns["goals"], self._labels.index_select(0, self.seed_ids)
        if labels.is_floating_point():
            return torch.zeros_like(goals, dtype=torch.bool)
        seen = self._findings.has_pairs(labels.cpu().numpy(), goals.cpu().numpy())
        return (goals >= 0) & ~torch.from_numpy(seen).to(goals.device)
