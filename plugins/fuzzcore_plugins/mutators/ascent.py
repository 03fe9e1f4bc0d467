"""One step uphill within a ball, for each norm. Tensors are `[rows, values]`, in 0..1 units."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

_TINY = 1e-12


def _room(slopes: Tensor, seeds: Tensor) -> Tensor:
    """The change that takes each value uphill as far as its bound."""
    return (slopes > 0).float().sub_(seeds)


def _shrunk(changes: Tensor, radii: Tensor, order: int) -> Tensor:
    sizes: Tensor = torch.linalg.vector_norm(changes, order, dim=1, keepdim=True)
    return changes * (radii / sizes.clamp(min=_TINY)).clamp(max=1)


def keep_best(changes: Tensor, merits: Tensor, counts: Tensor) -> Tensor:
    """Each row's `counts` changes of the highest merit, and zeros elsewhere."""
    places = merits.topk(min(int(counts.max()), merits.shape[1]), dim=1).indices
    allowed = torch.arange(1, places.shape[1] + 1, device=places.device) <= counts
    return changes * torch.zeros_like(changes).scatter_(1, places, allowed.float())


class Ascent(ABC):
    def __init__(self, levels: int | None) -> None:
        self.levels = levels

    @abstractmethod
    def project(self, changes: Tensor, seeds: Tensor, radii: Tensor) -> Tensor:
        """The changes brought inside the bounds and the ball."""

    @abstractmethod
    def step(
        self, changes: Tensor, slopes: Tensor, seeds: Tensor, radii: Tensor, lengths: Tensor
    ) -> Tensor:
        """A length of 1 can take a seed to the ball's surface."""

    def for_grid(self, changes: Tensor, radii: Tensor) -> Tensor:
        """Changes that are still in the ball once they are rounded."""
        return changes


class L2(Ascent):
    def project(self, changes: Tensor, seeds: Tensor, radii: Tensor) -> Tensor:
        return _shrunk(changes.clamp(-seeds, 1 - seeds), radii, 2)

    def step(
        self, changes: Tensor, slopes: Tensor, seeds: Tensor, radii: Tensor, lengths: Tensor
    ) -> Tensor:
        # What points out of a bound would only use up the step's length.
        slopes = slopes * (_room(slopes, seeds).sub_(changes).abs_() > 1e-6)
        direction = torch.nn.functional.normalize(slopes, dim=1, eps=_TINY)
        return self.project(changes.addcmul(direction, lengths * radii), seeds, radii)

    def for_grid(self, changes: Tensor, radii: Tensor) -> Tensor:
        # Shrinking first and rounding then loses less than the engine's way round.
        if self.levels:
            for _ in range(2):
                sizes = (changes * self.levels).round_().norm(dim=1, keepdim=True) / self.levels
                changes = changes * (radii / sizes.clamp(min=_TINY)).clamp(max=1)
        return changes


class LInfinity(Ascent):
    def project(self, changes: Tensor, seeds: Tensor, radii: Tensor) -> Tensor:
        radii = (radii * self.levels + 1e-3).floor() / self.levels if self.levels else radii
        return changes.clamp(-seeds, 1 - seeds).clamp_(-radii, radii)

    def step(
        self, changes: Tensor, slopes: Tensor, seeds: Tensor, radii: Tensor, lengths: Tensor
    ) -> Tensor:
        return self.project(changes.addcmul(slopes.sign(), 2 * lengths * radii), seeds, radii)


class L1(Ascent):
    def project(self, changes: Tensor, seeds: Tensor, radii: Tensor) -> Tensor:
        return _shrunk(changes.clamp(-seeds, 1 - seeds), radii, 1)

    def step(
        self, changes: Tensor, slopes: Tensor, seeds: Tensor, radii: Tensor, lengths: Tensor
    ) -> Tensor:
        """Frank-Wolfe: towards the corner that spends the whole radius on the steepest values."""
        room = _room(slopes, seeds).abs_()
        enough = min(seeds.shape[1], 16 + 8 * int(radii.max()))
        places = (slopes.abs() * (room > 0)).topk(enough, dim=1).indices
        wanted = room.gather(1, places)
        granted = (radii - wanted.cumsum(1) + wanted).clamp_(min=0).minimum(wanted)
        corner = torch.zeros_like(room).scatter_(1, places, granted).mul_(slopes.sign())
        return changes.lerp(corner, lengths)


class L0(Ascent):
    def project(self, changes: Tensor, seeds: Tensor, radii: Tensor) -> Tensor:
        clipped = changes.clamp(-seeds, 1 - seeds)
        # Keep those whose loss would take the result furthest from what was asked.
        return keep_best(clipped, clipped * (2 * changes - clipped), radii)

    def step(
        self, changes: Tensor, slopes: Tensor, seeds: Tensor, radii: Tensor, lengths: Tensor
    ) -> Tensor:
        room = _room(slopes, seeds)
        gains = slopes * room
        # Far past the bounds, or a new value could never displace one that has reached its own.
        reach = 6 * lengths / gains.amax(1, keepdim=True).clamp(min=_TINY)
        return self.project(changes.addcmul(room * gains, reach), seeds, radii)


ASCENTS: dict[str, type[Ascent]] = {"l2": L2, "linf": LInfinity, "l1": L1, "l0": L0}
