"""One step of projected gradient ascent, for each of the four norms.

Seeds, gradients and *changes* (differences from the seed) are `[rows, values]`, on a scale where
every value's bounds are 0 and 1. Radii and step lengths are `[rows, 1]`.
"""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

import fuzzcore

_TINY = 1e-12


def _changes_to_bound(gradients: Tensor, seeds: Tensor) -> Tensor:
    """Return the changes that take each value along its gradient as far as its bound."""
    return (gradients > 0).float().sub_(seeds)


def _shrink_to_radius(changes: Tensor, sizes: Tensor, radii: Tensor) -> Tensor:
    """Scale down each row whose size exceeds its radius."""
    return changes * (radii / sizes.clamp(min=_TINY)).clamp(max=1)


class Ascent(ABC):
    """Takes gradient steps within the ball of one norm.

    `levels` is the number of grid steps between the bounds, such as 255, or None without a grid.
    """

    #: The norm's order, for the default `project`.
    order: int

    def __init__(self, levels: int | None) -> None:
        self.levels = levels

    def project(self, changes: Tensor, seeds: Tensor, radii: Tensor) -> Tensor:
        """Return the changes, brought inside the bounds and the ball."""
        clipped = changes.clamp(-seeds, 1 - seeds)
        sizes = torch.linalg.vector_norm(clipped, self.order, dim=1, keepdim=True)
        return _shrink_to_radius(clipped, sizes, radii)

    @abstractmethod
    def step(
        self, changes: Tensor, gradients: Tensor, seeds: Tensor, radii: Tensor, lengths: Tensor
    ) -> Tensor:
        """Return the changes after a step. A length of 1 can take a seed to the ball's surface."""

    def for_grid(self, changes: Tensor, radii: Tensor) -> Tensor:
        """Return the final changes, adjusted for rounding to the grid. Only `L2` alters them."""
        return changes


class L2(Ascent):
    """Steps along the normalised gradient."""

    order = 2

    def step(
        self, changes: Tensor, gradients: Tensor, seeds: Tensor, radii: Tensor, lengths: Tensor
    ) -> Tensor:
        # Ignore values that are already at their bound. They would only use up the step's length.
        can_move = _changes_to_bound(gradients, seeds).sub_(changes).abs_() > 1e-6
        direction = torch.nn.functional.normalize(gradients * can_move, dim=1, eps=_TINY)
        return self.project(changes.addcmul(direction, lengths * radii), seeds, radii)

    def for_grid(self, changes: Tensor, radii: Tensor) -> Tensor:
        # Shrink each change, in two passes, by as much as its rounded form exceeds the radius. That
        # loses less of the change than the engine's method, which rounds first.
        if self.levels:
            for _ in range(2):
                sizes = (changes * self.levels).round_().norm(dim=1, keepdim=True) / self.levels
                changes = _shrink_to_radius(changes, sizes, radii)
        return changes


class LInfinity(Ascent):
    """Steps along the sign of the gradient, as FGSM and PGD do."""

    def project(self, changes: Tensor, seeds: Tensor, radii: Tensor) -> Tensor:
        if self.levels:  # Only whole levels of the radius can be used.
            radii = (radii * self.levels + 1e-3).floor() / self.levels
        return changes.clamp(-seeds, 1 - seeds).clamp_(-radii, radii)

    def step(
        self, changes: Tensor, gradients: Tensor, seeds: Tensor, radii: Tensor, lengths: Tensor
    ) -> Tensor:
        return self.project(changes.addcmul(gradients.sign(), 2 * lengths * radii), seeds, radii)


class L1(Ascent):
    """Frank-Wolfe steps, towards the corner that spends the whole radius on the steepest values."""

    order = 1

    def step(
        self, changes: Tensor, gradients: Tensor, seeds: Tensor, radii: Tensor, lengths: Tensor
    ) -> Tensor:
        room = _changes_to_bound(gradients, seeds).abs_()
        # Sorting all values would be slow, and the few steepest nearly always use up the radius.
        candidates = min(seeds.shape[1], 16 + 8 * int(radii.max()))
        steepest = (gradients.abs() * (room > 0)).topk(candidates, dim=1).indices
        # Steepest first, each value moves to its bound, until the radius is used up.
        room = room.gather(1, steepest)
        moves = (radii - room.cumsum(1) + room).clamp_(min=0).minimum(room)
        corner = torch.zeros_like(seeds).scatter_(1, steepest, moves).mul_(gradients.sign())
        return changes.lerp(corner, lengths)


class L0(Ascent):
    """Moves every value towards a bound, and then keeps only the changes that matter most."""

    def project(self, changes: Tensor, seeds: Tensor, radii: Tensor) -> Tensor:
        clipped = changes.clamp(-seeds, 1 - seeds)
        # A change's priority is the squared error that dropping it would add:
        # changes**2 - (changes - clipped)**2.
        return fuzzcore.ChangeSpace.keep_best(clipped, clipped * (2 * changes - clipped), radii)

    def step(
        self, changes: Tensor, gradients: Tensor, seeds: Tensor, radii: Tensor, lengths: Tensor
    ) -> Tensor:
        to_bound = _changes_to_bound(gradients, seeds)
        gains = gradients * to_bound
        # Step far past the bounds. Otherwise a new value could never displace one at its bound.
        scales = 6 * lengths / gains.amax(1, keepdim=True).clamp(min=_TINY)
        return self.project(changes.addcmul(to_bound * gains, scales), seeds, radii)


ASCENTS: dict[str, type[Ascent]] = {"l2": L2, "linf": LInfinity, "l1": L1, "l0": L0}
