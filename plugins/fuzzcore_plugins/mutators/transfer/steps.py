"""The two halves of a step: choosing a direction, and moving along it.

Seeds, points, directions and *changes* (differences from the seed) are `[rows, *shape]`, on the
0..1 scale, with one row for each seed.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import max_pool2d

import fuzzcore
from fuzzcore_plugins.mutators.sampling import random_int16
from fuzzcore_plugins.mutators.transfer.ascent import ASCENTS
from fuzzcore_plugins.mutators.transfer.gradients import convolve, normalise_

#: The length of all steps together, in the unit of `Ascent.step`. In L-infinity they add up to the
#: radius, as published. In other norms they must go further, or a path that turns would end inside
#: the ball.
_PATH_LENGTHS = {"linf": 0.5, "l2": 2.5, "l1": 2.5, "l0": 2.5}


def epsilon(setup: fuzzcore.Setup) -> float:
    """Return the papers' epsilon: how far all values can move at once within the campaign's ball.

    The result is at most 1. An L0 radius is treated as an L1 radius.
    """
    power = {"linf": 0, "l2": 0.5, "l1": 1, "l0": 1}[setup.norm]
    return min(1.0, setup.radius / math.pow(setup.space.size, power))


def noise(rows: int, shape: tuple[int, ...], rng: torch.Generator) -> Tensor:
    """Return `[rows, *shape]` uniform values in -1..1, which do not depend on the batch size."""
    return random_int16(rows, math.prod(shape), rng).float().div_(2**15).view(rows, *shape)


@dataclass
class Direction:
    """Chooses each step's direction, which in this base class is the gradient at the point itself.

    One object serves one batch of seeds, for all its steps. Gradients are taken `batch_size` points
    at a time, so memory does not grow with the number of neighbours.
    """

    #: Takes a batch of points, and the row of each point's seed. Returns their gradients.
    gradients: Callable[[Tensor, Tensor], Tensor]
    batch_size: int
    rng: torch.Generator
    #: For subclasses: `[radii]` L-infinity distances, and how many neighbours to draw within each.
    radii: Tensor
    neighbours: int

    def at(self, points: Tensor, is_last_step: bool) -> Tensor:
        """Return the direction in which each point should move."""
        batches = self._batches(len(points))
        return torch.cat([self.gradients(points[rows], rows) for rows in batches])

    def neighbour_means(self, points: Tensor, normalise: bool) -> Tensor:
        """Return `[rows, radii, *shape]`: the mean gradient of random neighbours in each radius.

        With `normalise`, each neighbour's gradient is normalised before the mean is taken.
        """
        shape = points.shape[1:]
        # A *group* is a pair of a point and a radius.
        sums = points.new_zeros((len(points) * len(self.radii), *shape))
        radii = self.radii.view(-1, *[1] * len(shape))
        for batch in self._batches(len(sums) * self.neighbours):
            groups = batch // self.neighbours
            rows = groups // len(radii)
            neighbours = points.index_select(0, rows)
            neighbours.addcmul_(noise(len(rows), shape, self.rng), radii[groups % len(radii)])
            gradients = self.gradients(neighbours, rows)
            sums.index_add_(0, groups, normalise_(gradients) if normalise else gradients)
        return sums.div_(self.neighbours).view(len(points), -1, *shape)

    def _batches(self, total: int) -> Sequence[Tensor]:
        """Split the numbers below `total` into as few batches as possible, of about equal size."""
        numbers = torch.arange(total, device=self.radii.device)
        return numbers.tensor_split(math.ceil(total / self.batch_size))


class VarianceTuned(Direction):
    """VMI-FGSM's direction: the gradient plus the *variance* from the step before.

    The paper's variance is the mean gradient of a point's neighbours, minus the point's gradient.
    """

    _variance: Tensor | float = 0.0

    def at(self, points: Tensor, is_last_step: bool) -> Tensor:
        gradients = super().at(points, is_last_step)
        tuned = gradients + self._variance
        if not is_last_step:
            self._variance = self.neighbour_means(points, normalise=False)[:, 0] - gradients
        return tuned


class ManyRadii(Direction):
    """RMI's direction (TAEFuzz, equations 8 to 12): the mean gradient of neighbours at many radii.

    The gradients are normalised, so that each neighbour and each radius counts equally.
    """

    def at(self, points: Tensor, is_last_step: bool) -> Tensor:
        means = self.neighbour_means(points, normalise=True)
        return normalise_(means.flatten(0, 1)).view_as(means).mean(1)


class Move:
    """MI-FGSM's move: along the momentum's sign in L-infinity, and else by the norm's `Ascent`.

    One object serves one batch of seeds. `stride` is one step's share of the whole path, and
    `momentum` is the factor by which earlier directions decay. `npc` turns on TAEFuzz's NPC, which
    keeps each value between the least and the greatest of the seed's 3x3 pixels around it.
    """

    def __init__(
        self, setup: fuzzcore.Setup, seeds: Tensor, stride: float, momentum: float, npc: bool
    ) -> None:
        self._ascent, self._seeds = ASCENTS[setup.norm](setup.space.levels), seeds.flatten(1)
        self._radii = torch.full_like(self._seeds[:, :1], min(setup.radius, setup.space.size))
        self._lengths = torch.full_like(self._radii, min(1, stride * _PATH_LENGTHS[setup.norm]))
        self.epsilon, self.stride, self._decay = epsilon(setup), stride, momentum
        self._momenta = torch.zeros_like(seeds)
        #: With NPC, the least and the greatest change of each value.
        self._npc_bounds = None
        if npc:
            lowest, highest = -max_pool2d(-seeds, 3, 1, 1), max_pool2d(seeds, 3, 1, 1)
            self._npc_bounds = lowest - seeds, highest - seeds

    def lookahead(self) -> Tensor:
        """Return the offset to which the momentum alone would lead, for Nesterov's method."""
        return self._momenta * (self._decay * self.stride * self.epsilon)

    def step(self, changes: Tensor, direction: Tensor) -> Tensor:
        """Return the changes after one step. This may overwrite `direction`."""
        self._momenta = normalise_(direction).add_(self._momenta, alpha=self._decay)
        moved = self._ascent.step(
            changes.flatten(1), self._momenta.flatten(1), self._seeds, self._radii, self._lengths
        )
        return self._apply_npc(moved)

    def project(self, changes: Tensor) -> Tensor:
        """Return the changes, brought inside the bounds, the ball and NPC's bounds."""
        return self._apply_npc(self._ascent.project(changes.flatten(1), self._seeds, self._radii))

    def for_grid(self, changes: Tensor) -> Tensor:
        """Return the final changes, adjusted for rounding to the grid by `Ascent.for_grid`."""
        return self._ascent.for_grid(changes.flatten(1), self._radii).view_as(changes)

    def _apply_npc(self, flat_changes: Tensor) -> Tensor:
        """Give flattened changes their shape again, and clamp them to NPC's bounds if it is on."""
        changes = flat_changes.view_as(self._momenta)
        return changes if self._npc_bounds is None else changes.clamp_(*self._npc_bounds)


class PatchWise(Move):
    """Patch++'s move (TAEFuzz, equations 14 and 15): long steps, without momentum.

    Where a value's steps add up to more than epsilon, the 8 pixels around it move too, by `spill`
    times a step.
    """

    def __init__(
        self, setup: fuzzcore.Setup, seeds: Tensor, stride: float, spill: float, npc: bool
    ) -> None:
        super().__init__(setup, seeds, stride, momentum=0, npc=npc)
        self._spill, self._unclipped = spill, torch.zeros_like(seeds)
        self._ring = torch.tensor([[1.0, 1, 1], [1, 0, 1], [1, 1, 1]], device=seeds.device)

    def step(self, changes: Tensor, direction: Tensor) -> Tensor:
        length = self.stride * self.epsilon
        step = length * direction.sign()
        self._unclipped += step
        # The 1e-5 keeps two steps of half the radius from overflowing by a rounding error.
        overflow = torch.nn.functional.softshrink(self._unclipped, self.epsilon * (1 + 1e-5))
        spilt = self._spill * length * convolve(overflow, self._ring).round(decimals=5).sign()
        self._unclipped += spilt
        return self.project(changes + step + spilt)
