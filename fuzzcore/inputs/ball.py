"""The ball around a seed: measuring distance, and bringing mutants inside."""

import math
from typing import Literal

import torch
from torch import Tensor

from fuzzcore.errors import InputError
from fuzzcore.inputs.space import Space

Norm = Literal["l2", "linf", "l1", "l0"]

NORM_WORDS = {"l2": "L2", "linf": "L-infinity", "l1": "L1", "l0": "L0"}

_FLOAT32_WHOLE_NUMBERS = 2**24
# Where sizes are not exact, stay this far inside, so that any other arithmetic agrees.
_ROUNDING_ALLOWANCE = 1e-5


def default_radius(space: Space, norm: Norm) -> float:
    """A change of 8/255 to every value (l2, linf), or any change to 1% of them (l1, l0)."""
    if norm == "linf":
        return 8 / 255
    if norm == "l2":
        return float(f"{8 / 255 * math.sqrt(space.size):.2g}")
    return float(max(1, round(space.size / 100)))


class Ball:
    """All valid inputs within `radius` of a seed.

    Comparisons use a mutant's *size*: its distance in whole grid steps, squared for L2. That is
    an exact integer, whereas a float32 distance would refuse a full L-infinity step.
    """

    def __init__(self, space: Space, norm: Norm, radius: float) -> None:
        self.space, self.norm, self.radius = space, norm, radius
        self._steps = 1 if norm == "l0" else space.levels or 1
        self._power = 2 if norm == "l2" else 1
        # No two valid inputs are further apart than their number of values, in any norm.
        limit = (min(radius, space.size + 1) * self._steps) ** self._power
        if (space.levels or norm == "l0") and limit < _FLOAT32_WHOLE_NUMBERS:
            self._limit = float(math.floor(limit * (1 + 1e-9)))
        else:
            self._limit = limit * (1 - _ROUNDING_ALLOWANCE)
        if self._limit == 0:
            least = "1" if self._steps == 1 else f"1/{self._steps}"
            raise InputError(
                f"a radius of {radius:g} is less than the smallest possible change, {least}.",
                f"Every mutant would equal its seed. Pass a --radius of at least {least}.",
            )

    def contains(self, inputs: Tensor, centres: Tensor) -> Tensor:
        """Whether each valid input lies in the ball around the centre in the same row."""
        return self._size(inputs, centres) <= self._limit

    def confine(self, mutants: Tensor, seeds: Tensor) -> tuple[Tensor, Tensor]:
        """Finite mutants brought in bounds, onto the grid and into the ball, and their distances.

        A mutant that is valid already comes back unchanged. The arguments are not modified.
        """
        inputs = self.space.snap(mutants)
        sizes = self._size(inputs, seeds)
        rows = (sizes > self._limit).nonzero().squeeze(1)
        if len(rows):
            inputs[rows], sizes[rows] = self._pull_back(mutants[rows], seeds[rows], sizes[rows])
        return inputs, sizes ** (1 / self._power) / self._steps

    def _size(self, inputs: Tensor, centres: Tensor) -> Tensor:
        change = self.space.scale(inputs - centres).flatten(1)
        if self.space.levels:
            change.mul_(self.space.levels).round_()
        if self.norm == "l2":
            return change.square_().sum(1)
        if self.norm == "l0":
            return change.sign_().abs_().sum(1)
        return change.abs_().amax(1) if self.norm == "linf" else change.abs_().sum(1)

    def _pull_back(self, mutants: Tensor, seeds: Tensor, sizes: Tensor) -> tuple[Tensor, Tensor]:
        change = mutants.clamp_(*self.space.bounds).sub_(seeds)
        if self.norm in ("linf", "l0"):
            change = self._trim(change)
            sizes = torch.zeros_like(sizes)
        # Snapping can push a row out again, so shrink by what is measured, a little more each
        # time. A slack of 1 gives the seed itself, which ends the loop for certain.
        slack = 2.0**-10
        while True:
            shrink = (self._limit / sizes) ** (1 / self._power) * (1 - slack)
            shrink = torch.where(sizes > self._limit, shrink, 1)
            change *= shrink.view(-1, *[1] * len(self.space.shape))
            inputs = self.space.snap(seeds + change)
            sizes = self._size(inputs, seeds)
            if slack == 1 or bool((sizes <= self._limit).all()):
                return inputs, sizes
            slack *= 2

    def _trim(self, change: Tensor) -> Tensor:
        """Cut each value to the radius (linf), or keep only the largest changes (l0)."""
        scaled = self.space.scale(change)
        if self.norm == "linf":
            reach = self._limit / self._steps * (1 - _ROUNDING_ALLOWANCE)
            return self.space.unscale(scaled.clamp(-reach, reach))
        largest = scaled.flatten(1).abs().topk(int(self._limit), dim=1).indices
        kept = torch.zeros_like(scaled.flatten(1)).scatter_(1, largest, 1)
        return change * kept.view(change.shape)

    def __str__(self) -> str:
        levels = self.radius * 255
        fraction = self.radius < 1 and abs(levels - round(levels)) < 1e-6 and round(levels) % 51
        radius = f"{round(levels)}/255" if fraction else f"{self.radius:g}"
        return f"{NORM_WORDS[self.norm]} distance {radius}"
