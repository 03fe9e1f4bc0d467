"""The goals of the criteria on pairs of neurons. `pairs.py` explains conditions and decisions.

A *gap* is how much a value before its activation has yet to move, and is below 0 once it has. Gaps
are in units of the mean magnitude in the parent's layer, so that two layers can be compared.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

import fuzzcore

#: A search aims this far beyond each gap, so that it ends in a few steps and survives rounding.
_MARGIN = 0.1
#: How many more decisions a search for one condition tries to change at once.
_DECISIONS_AT_ONCE = 6
#: A search is likely to close gaps up to about this size, and any search costs as much as one such.
_REACH = 0.3


class PairLayer(NamedTuple):
    """The pairs between two adjacent layers."""

    #: The layers' columns in a reading.
    conditions: slice
    decisions: slice
    #: `[conditions, decisions]` bool: the pairs that count.
    counted: Tensor
    #: The same for those that are covered. It has one row if a decision covers all its pairs.
    covered: Tensor

    @property
    def uncovered(self) -> Tensor:
        return self.counted & ~self.covered


class _PairGoals(fuzzcore.CoverageGoals, ABC):
    """Goals that are numbered layer by layer. Each of them is one neuron of its layer."""

    reads = ("pre_activations",)
    pairwise = True

    def __init__(self, layers: list[PairLayer], growth: float | None) -> None:
        self._layers, self._growth = layers, growth
        self._sizes = [len(self.left(layer)) for layer in layers]

    @abstractmethod
    def left(self, layer: PairLayer) -> Tensor:
        """Return how many pairs each goal of a layer has left."""

    @abstractmethod
    def measure(self, layer: PairLayer, flips: Tensor, changes: Tensor, goals: Tensor) -> Tensor:
        """Return the `[pairs]` distances of some goals, given a row of gaps for each of them.

        `flips` are the gaps to a flip of each condition, and `changes` to each decision's change.
        """

    @abstractmethod
    def require(self, layer: PairLayer, flips: Tensor, changes: Tensor, goals: Tensor) -> Tensor:
        """Like `measure`, but return the gaps to close next: `[pairs, conditions + decisions]`."""

    def remaining(self) -> Tensor:
        return torch.cat(list(map(self.left, self._layers)))

    def distances(self, trial: fuzzcore.Trial, goals: Tensor) -> Tensor:
        distances = torch.zeros_like(goals, dtype=torch.float32)
        for layer, at, neurons in self._by_layer(goals):
            flips, changes = (gaps[at[0]] for gaps in self._gaps(trial, layer))
            distances = distances.index_put(at, self.measure(layer, flips, changes, neurons))
        return distances

    def conditions(self, trial: fuzzcore.Trial, goals: Tensor) -> Tensor:
        width = max(sum(layer.counted.shape) for layer in self._layers)
        values = torch.full((len(goals), width), -torch.inf, device=goals.device)
        for layer, (rows,), neurons in self._by_layer(goals):
            flips, changes = (gaps[rows] for gaps in self._gaps(trial, layer))
            gaps = self.require(layer, flips, changes, neurons) + _MARGIN
            gaps = pad(gaps, (0, width - gaps.shape[1]), value=-torch.inf)
            values = values.index_put((rows,), gaps)
        return values

    def _by_layer(self, goals: Tensor) -> Iterator[tuple[PairLayer, tuple[Tensor, ...], Tensor]]:
        """Yield each layer with the places of its goals, and with the neurons that these are."""
        for layer, size in zip(self._layers, self._sizes, strict=True):
            at = ((goals >= 0) & (goals < size)).nonzero(as_tuple=True)
            if len(at[0]):
                yield layer, at, goals[at]
            goals = goals - size

    def _gaps(self, trial: fuzzcore.Trial, layer: PairLayer) -> tuple[Tensor, Tensor]:
        """Return `flips` and `changes`. An input without a parent is compared with itself."""
        old = (trial if trial.parent is None else trial.parent).pre_activations.detach()

        def along_old_sign(values: Tensor, columns: slice) -> Tensor:
            units = old[:, columns].abs().mean(1, keepdim=True).clamp(min=1e-30)
            return values[:, columns] / units.where(old[:, columns] > 0, -units)

        flips = along_old_sign(trial.pre_activations, layer.conditions)
        changes = along_old_sign(trial.pre_activations, layer.decisions)
        if self._growth is not None:
            changes = self._growth * along_old_sign(old, layer.decisions) - changes
        return flips, changes


class SignGoals(_PairGoals):
    """`ss` and `sv`: a goal is to flip one condition, and change its uncovered decisions."""

    def __init__(self, layers: list[PairLayer], growth: float | None, tolerance: int) -> None:
        super().__init__(layers, growth)
        self._tolerance = tolerance

    def left(self, layer: PairLayer) -> Tensor:
        return layer.uncovered.sum(1)

    def measure(self, layer: PairLayer, flips: Tensor, changes: Tensor, goals: Tensor) -> Tensor:
        """Divide the gaps by the pairs that closing them may cover, or count the pairs covered."""
        changes = changes.where(layer.uncovered[goals], torch.inf)
        lacking = self._signs(flips, goals).relu().sum(1) + changes.amin(1).relu()
        prospects = torch.sigmoid(-changes / _REACH).sum(1)
        return torch.where(lacking > 0, (lacking + _REACH) / prospects, -(changes < 0).sum(1))

    def require(self, layer: PairLayer, flips: Tensor, changes: Tensor, goals: Tensor) -> Tensor:
        """Put the signs right first, and then go for the next decisions."""
        signs, is_uncovered = self._signs(flips, goals), layer.uncovered[goals]
        is_open = is_uncovered & (changes >= 0)
        ranks = changes.where(is_open, torch.inf).argsort(1).argsort(1)
        is_next = is_open & (ranks < _DECISIONS_AT_ONCE)
        is_next &= (signs < 0).all(1, keepdim=True) | (is_open == is_uncovered).all(1, keepdim=True)
        return torch.cat([signs, changes.where(is_next | is_uncovered & ~is_open, -torch.inf)], 1)

    def _signs(self, flips: Tensor, goals: Tensor) -> Tensor:
        """Return the gaps to the right signs: flipped for the goal, and kept for the others."""
        is_goal = torch.arange(flips.shape[1], device=goals.device) == goals[:, None]
        others = (-flips).masked_fill(is_goal, -torch.inf)
        tolerated = others.topk(min(self._tolerance, others.shape[1])).indices
        return flips.where(is_goal, others.scatter(1, tolerated, -torch.inf))


class DistanceGoals(_PairGoals):
    """`ds` and `dv`: a goal is to change one decision, while no condition flips."""

    def left(self, layer: PairLayer) -> Tensor:
        return layer.uncovered.sum(0)

    def measure(self, layer: PairLayer, flips: Tensor, changes: Tensor, goals: Tensor) -> Tensor:
        own, flipped = changes.gather(1, goals[:, None])[:, 0], (-flips).relu().sum(1)
        return own.where(flipped == 0, own.relu() + flipped)

    def require(self, layer: PairLayer, flips: Tensor, changes: Tensor, goals: Tensor) -> Tensor:
        return torch.cat([-flips, changes.gather(1, goals[:, None])], 1)
