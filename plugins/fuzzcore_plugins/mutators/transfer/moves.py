"""From a direction to the next iterate. Changes are `[rows, *shape]`, in 0..1 units."""

import math

import torch
from torch import Tensor
from torch.nn.functional import max_pool2d

import fuzzcore
from fuzzcore_plugins.mutators.ascent import ASCENTS
from fuzzcore_plugins.mutators.transfer.slopes import normalised
from fuzzcore_plugins.mutators.transfer.views import filtered

#: All steps together, as an `Ascent`'s length. In L-infinity they add up to the radius, as
#: published. Elsewhere they must go further, since a path that turns would end inside the ball.
_PATHS = {"linf": 0.5, "l2": 2.5, "l1": 2.5, "l0": 2.5}


def epsilon(setup: fuzzcore.Setup) -> float:
    """The radius for one value: that of the largest L-infinity ball within the campaign's."""
    power = {"linf": 0, "l2": 0.5, "l1": 1, "l0": 1}[setup.norm]
    return min(1.0, setup.radius / math.pow(setup.space.size, power))


class Move:
    """The sign of the momentum or, in another norm, its steepest step. It serves one batch."""

    def __init__(
        self, setup: fuzzcore.Setup, seeds: Tensor, stride: float, momentum: float, npc: bool
    ) -> None:
        """`stride` is one step's share of the whole path."""
        self._ascent, self._seeds = ASCENTS[setup.norm](setup.space.levels), seeds.flatten(1)
        self._radii = torch.full_like(self._seeds[:, :1], min(setup.radius, setup.space.size))
        self._lengths = torch.full_like(self._radii, min(1, stride * _PATHS[setup.norm]))
        self.epsilon, self.stride, self._decay = epsilon(setup), stride, momentum
        self._momenta = torch.zeros_like(seeds)
        self._room = None
        if npc:
            self._room = -max_pool2d(-seeds, 3, 1, 1) - seeds, max_pool2d(seeds, 3, 1, 1) - seeds

    def lookahead(self) -> Tensor:
        """Nesterov: where the momentum alone would lead."""
        return self._momenta * (self._decay * self.stride * self.epsilon)

    def next(self, changes: Tensor, direction: Tensor) -> Tensor:
        self._momenta = normalised(direction).add_(self._momenta, alpha=self._decay)
        flat = changes.flatten(1), self._momenta.flatten(1)
        return self._within_npc(self._ascent.step(*flat, self._seeds, self._radii, self._lengths))

    def allowed(self, changes: Tensor) -> Tensor:
        return self._within_npc(self._ascent.project(changes.flatten(1), self._seeds, self._radii))

    def for_grid(self, changes: Tensor) -> Tensor:
        return self._ascent.for_grid(changes.flatten(1), self._radii).view_as(changes)

    def _within_npc(self, changes: Tensor) -> Tensor:
        """NPC: no value goes beyond the least or the greatest of the seed's 3 by 3 around it."""
        changes = changes.view_as(self._momenta)
        return changes if self._room is None else changes.clamp_(*self._room)


class PatchWise(Move):
    """Patch++, equations 14 and 15: long steps, whose overflow spills onto the pixels around."""

    def __init__(
        self, setup: fuzzcore.Setup, seeds: Tensor, stride: float, spill: float, npc: bool
    ) -> None:
        super().__init__(setup, seeds, stride, 0, npc)
        self._spill, self._unclipped = spill, torch.zeros_like(seeds)
        self._ring = torch.ones((3, 3), device=seeds.device)
        self._ring[1, 1] = 0

    def next(self, changes: Tensor, direction: Tensor) -> Tensor:
        length = self.stride * self.epsilon
        step = length * direction.sign()
        self._unclipped += step
        # Two steps of half the radius must not overflow by a rounding error.
        overflow = torch.nn.functional.softshrink(self._unclipped, self.epsilon * (1 + 1e-5))
        spilt = self._spill * length * filtered(overflow, self._ring).round(decimals=5).sign()
        self._unclipped += spilt
        return self.allowed(changes + step + spilt)
