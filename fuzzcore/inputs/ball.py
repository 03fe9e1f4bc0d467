"""The ball around a seed: measuring distance, and bringing mutants inside."""

import math
from typing import Literal

import torch
from torch import Tensor

from fuzzcore.errors import InputError
from fuzzcore.inputs.features import WHOLE_STEP_TOLERANCE, domain_words
from fuzzcore.inputs.space import Space

Norm = Literal["l2", "linf", "l1", "l0"]

NORM_WORDS = {"l2": "L2", "linf": "L-infinity", "l1": "L1", "l0": "L0"}

_FLOAT32_WHOLE_NUMBERS = 2**24
# Where sizes are not exact, stay this far inside, so that any other arithmetic agrees.
_ROUNDING_ALLOWANCE = 1e-5
#: An exact size times this passes such a limit if, and only if, it is within the radius.
_EXACTLY = 1 - _ROUNDING_ALLOWANCE - WHOLE_STEP_TOLERANCE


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
        self._noise: Tensor | None = None
        self._power = 2 if norm == "l2" else 1
        # No two valid inputs are further apart than their number of values, in any norm.
        limit = (min(radius, space.size + 1) * self._steps) ** self._power
        self._is_exact = bool(space.levels) or norm == "l0"
        if self._is_exact and limit < _FLOAT32_WHOLE_NUMBERS:
            self._limit = float(math.floor(limit * (1 + 1e-9)))
        else:
            self._limit = limit * (1 - _ROUNDING_ALLOWANCE)
        #: Changes of whole numbers need no allowance for rounding, and may use the whole radius.
        self._weights = None
        if space.whole is not None and not self._is_exact:
            self._weights = torch.where(space.whole, _EXACTLY ** (1 / self._power), 1)
        if self._limit == 0:
            least = "1" if self._steps == 1 else f"1/{self._steps}"
            raise InputError(
                f"a radius of {radius:g} is less than the smallest possible change, {least}.",
                f"Every mutant would equal its seed. Pass a --radius of at least {least}.",
            )

    def contains(self, inputs: Tensor, centres: Tensor) -> Tensor:
        """Whether each valid input lies in the ball around the centre in the same row."""
        return ~(self._size(inputs, centres) > self._limit)

    def distances(self, inputs: Tensor, centres: Tensor) -> Tensor:
        """Of each input from the centre in its row, up to rounding. It overwrites `centres`."""
        change = self.space.measure(centres.sub_(inputs)).flatten(1)
        if self.norm == "l2":
            return change.square_().sum(1).sqrt_()
        change = change.abs_().sign_() if self.norm == "l0" else change.abs_()
        return change.amax(1) if self.norm == "linf" else change.sum(1)

    def resized(self, norm: Norm, radius: float) -> "Ball":
        return Ball(self.space, norm, radius)

    def box(self, seeds: Tensor) -> tuple[Tensor, Tensor]:
        """The least and the greatest value of each feature, in an L-infinity ball."""
        return self.space.box(seeds, self.radius)

    def holds_box(self, radius: float) -> bool:
        """Whether it holds all of an L-infinity ball, wherever that lies."""
        size = self.space.size
        reach = {"linf": radius, "l2": radius * math.sqrt(size), "l1": radius * size, "l0": size}
        return reach[self.norm] <= self.radius

    @property
    def least_distance(self) -> float:
        """Of a mutant from its seed; 0 where values are continuous."""
        return 1 / self._steps if self._is_exact else 0.0

    def confine(
        self, mutants: Tensor, seeds: Tensor, radii: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Finite mutants brought in bounds, onto the grid and into the ball, and their distances.

        A mutant that is valid already comes back unchanged. The arguments are not modified.
        `radii` make each row's ball smaller.
        """
        mutants = self.space.hold(mutants, seeds)
        limits = self._limits(mutants.new_empty(len(mutants)), radii)
        if self.space.categorical is not None:
            mutants = self._few_categories(mutants, seeds, limits, self.space.categorical)
        inputs = self.space.snap(mutants)
        sizes = self._size(inputs, seeds)
        rows = (sizes > limits).nonzero().squeeze(1)
        if len(rows) and self.space.levels and self.norm in ("l2", "l1"):
            self._step_back(inputs, seeds, sizes, limits, rows, self.space.levels)
        elif len(rows):
            outside = (tensor.index_select(0, rows) for tensor in (mutants, seeds, sizes, limits))
            inputs[rows], sizes[rows] = self._pull_back(*outside)
        if self._weights is not None:
            return inputs, self.distances(inputs, seeds.clone())
        return inputs, sizes ** (1 / self._power) / self._steps

    def _few_categories(
        self, mutants: Tensor, seeds: Tensor, limits: Tensor, categorical: Tensor
    ) -> Tensor:
        """No change of category can be made smaller, so keep only the largest that fit."""
        most = (limits / (1 if self._is_exact else _EXACTLY + WHOLE_STEP_TOLERANCE / 2)).floor()
        most = most * self.space.size if self.norm == "linf" else most
        wishes = self.space.scale(mutants - seeds).abs() * categorical
        wishes = wishes * ((snapped := self.space.snap(mutants)) != seeds)
        ranks = wishes.argsort(dim=1, descending=True, stable=True).argsort(1)
        return torch.where(categorical, snapped.where(ranks < most[:, None], seeds), mutants)

    def _limits(self, sizes: Tensor, radii: Tensor | None) -> Tensor:
        limits = torch.full_like(sizes, self._limit)
        if radii is None:
            return limits
        smaller = (radii * self._steps) ** self._power * (1 + _ROUNDING_ALLOWANCE)
        return limits.minimum(smaller.floor_() if self._is_exact else smaller)

    def _size(self, inputs: Tensor, centres: Tensor) -> Tensor:
        change = self.space.measure(inputs - centres).flatten(1)
        if self.space.levels:
            change.mul_(self.space.levels).round_()
        if self._weights is not None:
            change.mul_(self._weights)
        if self.norm == "l2":
            return change.square_().sum(1)
        if self.norm == "l0":
            return change.sign_().abs_().sum(1)
        return change.abs_().amax(1) if self.norm == "linf" else change.abs_().sum(1)

    def _step_back(
        self,
        inputs: Tensor,
        seeds: Tensor,
        sizes: Tensor,
        limits: Tensor,
        rows: Tensor,
        levels: int,
    ) -> None:
        """Shrink these rows of `inputs` along the grid, in place, and update their `sizes`.

        Rounding is dithered. Otherwise a change of one level would survive any small shrink, and
        then all such changes would vanish at once.
        """
        flat, starts = (
            inputs.flatten(1),
            seeds.flatten(1).index_select(0, rows).mul_(levels).round_(),
        )
        change = flat.index_select(0, rows).mul_(levels).round_().sub_(starts)
        dither = self._dither(inputs.device).index_select(0, sizes[rows].long() % self.space.size)
        shrink, slack = torch.ones_like(sizes[rows]), 2.0**-9
        while len(rows):
            shrink *= (limits[rows] / sizes[rows]) ** (1 / self._power) * (1 - slack)
            steps = torch.addcmul(dither, change, shrink[:, None]).floor_()
            sizes[rows] = (steps.square() if self.norm == "l2" else steps.abs()).sum(1)
            flat.index_copy_(0, rows, steps.add_(starts).div_(levels))
            (left,) = (sizes[rows] > limits[rows]).nonzero(as_tuple=True)
            rows, starts, change, dither, shrink = (
                tensor.index_select(0, left) for tensor in (rows, starts, change, dither, shrink)
            )
            slack = min(1, 2 * slack)  # at 1 it gives the seed, which ends the loop for certain

    def _dither(self, device: torch.device) -> Tensor:
        """Rows of fixed numbers in 0..1, so that equal mutants are confined alike."""
        if self._noise is None:
            noise = torch.rand(
                2 * self.space.size, generator=torch.Generator().manual_seed(0), device="cpu"
            )
            self._noise = (0.999 * noise).to(device).unfold(0, self.space.size, 1)
        return self._noise

    def _pull_back(
        self, mutants: Tensor, seeds: Tensor, sizes: Tensor, limits: Tensor
    ) -> tuple[Tensor, Tensor]:
        change = mutants.clamp_(*self.space.bounds).sub_(seeds)
        fixed = None if self.norm == "l0" else self.space.categorical  # they fit already
        if self.norm in ("linf", "l0"):
            trimmed = self._trim(change, limits)
            change = trimmed if fixed is None else torch.where(fixed, change, trimmed)
            sizes = torch.zeros_like(sizes)
        # Snapping can push a row out again, so shrink by what is measured, a little more each
        # time. A slack of 1 gives the seed itself, which ends the loop for certain.
        slack = 2.0**-10
        while True:
            shrink = (limits / sizes) ** (1 / self._power) * (1 - slack)
            shrink = self._per_row(torch.where(sizes > limits, shrink, 1))
            change *= shrink if fixed is None else torch.where(fixed, 1, shrink)
            inputs = self.space.snap(seeds + change)
            sizes = self._size(inputs, seeds)
            if slack == 1 or not (sizes > limits).any():
                return inputs, sizes
            slack *= 2

    def _trim(self, change: Tensor, limits: Tensor) -> Tensor:
        """Cut each value to the radius (linf), or keep only the largest changes (l0)."""
        scaled = self.space.scale(change)
        if self.norm == "linf":
            reach = self._per_row(limits / self._steps * (1 - _ROUNDING_ALLOWANCE))
            return self.space.unscale(scaled.minimum(reach).maximum(-reach))
        largest = scaled.flatten(1).abs().topk(int(limits.max()), dim=1).indices
        allowed = torch.arange(largest.shape[1], device=change.device) < limits[:, None]
        kept = torch.zeros_like(scaled.flatten(1)).scatter_(1, largest, allowed.float())
        return change * kept.view(change.shape)

    def _per_row(self, values: Tensor) -> Tensor:
        return values.view(-1, *[1] * len(self.space.shape))

    def domain_words(self) -> str:
        """The sentences on bounds and frozen features that follow a claim about this ball."""
        return domain_words(self.space.facts(), self.norm, self.radius)

    def __str__(self) -> str:
        levels = self.radius * 255
        fraction = self.radius < 1 and abs(levels - round(levels)) < 1e-6 and round(levels) % 51
        radius = f"{round(levels)}/255" if fraction else f"{self.radius:g}"
        return f"{NORM_WORDS[self.norm]} distance {radius}"
