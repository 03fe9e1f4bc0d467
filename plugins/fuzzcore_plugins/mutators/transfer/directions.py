"""Which way is uphill: by the gradient at a point alone, or by its neighbours' too."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from fuzzcore_plugins.mutators.transfer.slopes import normalised

_HALF_RANGE = 2**15


def noise(rows: int, shape: tuple[int, ...], rng: torch.Generator) -> Tensor:
    """Uniform in -1..1, four values from each 64-bit draw. Batches do not change the draws."""
    size = math.prod(shape)
    bits = torch.empty((rows, -(size // -4)), dtype=torch.int64, device=rng.device)
    levels = bits.random_(-(2**63), None, generator=rng).view(torch.int16)[:, :size]
    return levels.float().div_(_HALF_RANGE).view(rows, *shape)


@dataclass(frozen=True)
class Probe:
    """Takes gradients a batch at a time, so memory does not grow with the number of neighbours."""

    #: From a batch of points, and the parent of each, to their gradients.
    slopes: Callable[[Tensor, Tensor], Tensor]
    batch_size: int
    rng: torch.Generator

    def at(self, points: Tensor) -> Tensor:
        parts = self._batches(len(points), points.device)
        return torch.cat([self.slopes(points[rows], rows) for rows in parts])

    def around(self, points: Tensor, reaches: Tensor, count: int, fairly: bool) -> Tensor:
        """`[rows, reaches, *shape]`: the mean gradient of `count` neighbours within each reach.

        `fairly` normalises each neighbour's first.
        """
        shape = points.shape[1:]
        sums = points.new_zeros((len(points) * len(reaches), *shape))
        reaches = reaches.view(-1, *[1] * len(shape))
        for neighbours in self._batches(len(sums) * count, points.device):
            groups = neighbours // count
            rows, rings = groups // len(reaches), groups % len(reaches)
            moved = points.index_select(0, rows)
            moved.addcmul_(noise(len(rows), shape, self.rng), reaches[rings])
            gradients = self.slopes(moved, rows)
            sums.index_add_(0, groups, normalised(gradients) if fairly else gradients)
        return sums.div_(count).view(len(points), -1, *shape)

    def _batches(self, total: int, device: torch.device) -> Iterator[Tensor]:
        yield from torch.arange(total, device=device).tensor_split(-(total // -self.batch_size))


class Direction:
    """The gradient at the point itself. One object serves one batch of parents, step after step."""

    def __init__(self, probe: Probe) -> None:
        self.probe = probe

    def at(self, points: Tensor, is_last: bool) -> Tensor:
        return self.probe.at(points)


class VarianceTuned(Direction):
    """VMI: the gradient, plus by how much the last step's differed from its neighbours' mean."""

    def __init__(self, probe: Probe, reaches: Tensor, neighbours: int) -> None:
        super().__init__(probe)
        self._reaches, self._neighbours = reaches, neighbours
        self._variance: Tensor | float = 0.0

    def at(self, points: Tensor, is_last: bool) -> Tensor:
        own = self.probe.at(points)
        tuned = own + self._variance
        if not is_last:
            means = self.probe.around(points, self._reaches, self._neighbours, fairly=False)
            self._variance = means[:, 0] - own
        return tuned


class ManyRadii(Direction):
    """RMI, equations 8 to 12 of TAEFuzz: every neighbour, and every radius, has an equal say."""

    def __init__(self, probe: Probe, reaches: Tensor, neighbours: int) -> None:
        super().__init__(probe)
        self._reaches, self._neighbours = reaches, neighbours

    def at(self, points: Tensor, is_last: bool) -> Tensor:
        means = self.probe.around(points, self._reaches, self._neighbours, fairly=True)
        return normalised(means.flatten(0, 1)).view_as(means).mean(1)
