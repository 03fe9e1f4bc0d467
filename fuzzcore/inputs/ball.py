"""The ball around a seed: measuring distances, and bringing mutants inside.

Comparisons with the radius use the *size* of a change: its distance in grid steps, squared for L2.
On a grid the size is an exact whole number, whereas rounding in a float32 distance would put a full
L-infinity step outside the ball. A *limit* is a radius in the same unit.
"""

import math
from typing import Literal

import torch
from torch import Tensor

from fuzzcore.errors import InputError
from fuzzcore.inputs.features import WHOLE_STEP_TOLERANCE, describe_bounds
from fuzzcore.inputs.space import Space, from_levels

Norm = Literal["l2", "linf", "l1", "l0"]

_NORM_NAMES = {"l2": "L2", "linf": "L-infinity", "l1": "L1", "l0": "L0"}

#: float32 holds every whole number below this one.
_FLOAT32_WHOLE_NUMBERS = 2**24
#: Where float32 cannot measure a change exactly, mutants stay inside the radius by about this
#: share, so that a check with other arithmetic also finds them inside.
_ROUNDING_ALLOWANCE = 1e-5
#: A change of whole numbers is exact, and may use the whole radius. Multiplying its size by this
#: factor cancels `_ROUNDING_ALLOWANCE`.
_WHOLE_STEP_FACTOR = 1 - _ROUNDING_ALLOWANCE - WHOLE_STEP_TOLERANCE


def default_radius(space: Space, norm: Norm) -> float:
    """Return the radius that changes every value by 8/255 (l2, linf), or 1% of them (l1, l0)."""
    if norm == "linf":
        return 8 / 255
    if norm == "l2":
        return float(f"{8 / 255 * math.sqrt(space.size):.2g}")
    return float(max(1, round(space.size / 100)))


class Ball:
    """All valid inputs within a distance of a seed. A component gets its ball as `setup.ball`.

    One ball serves every seed: the methods take a batch of inputs, and the centre for each row.
    Distances are measured after each value's bounds are scaled to 0..1, and any change of category
    counts 1. In the shapes below, `shape` is the shape of one input.

    Args:
        space: The valid inputs.
        norm: How distance is measured: "l2", "linf", "l1" or "l0".
        radius: The largest distance from the seed.

    Attributes:
        space: The valid inputs.
        norm: How distance is measured.
        radius: The largest distance from the seed.

    Raises:
        InputError: The radius is less than the smallest possible change.
    """

    def __init__(self, space: Space, norm: Norm, radius: float) -> None:
        self.space, self.norm, self.radius = space, norm, radius
        self._steps_per_unit = 1 if norm == "l0" else space.levels or 1
        self._dither_rows: Tensor | None = None
        self._power = 2 if norm == "l2" else 1
        # No two valid inputs are further apart than their number of values, in any norm.
        limit = (min(radius, space.size + 1) * self._steps_per_unit) ** self._power
        self._is_exact = bool(space.levels) or norm == "l0"
        if self._is_exact and limit < _FLOAT32_WHOLE_NUMBERS:
            self._limit = float(math.floor(limit * (1 + 1e-9)))
        else:
            self._limit = limit * (1 - _ROUNDING_ALLOWANCE)
        #: `[features]`: the factor for each feature's change, if some features are whole numbers.
        self._weights = None
        if space.whole is not None and not self._is_exact:
            self._weights = torch.where(space.whole, _WHOLE_STEP_FACTOR ** (1 / self._power), 1)
        if self._limit == 0:
            least = "1" if self._steps_per_unit == 1 else f"1/{self._steps_per_unit}"
            raise InputError(
                f"a radius of {radius:g} is less than the smallest possible change, {least}.",
                f"Every mutant would equal its seed. Pass a --radius of at least {least}.",
            )

    def contains(self, inputs: Tensor, centres: Tensor) -> Tensor:
        """Return whether each input lies in the ball around its centre.

        Args:
            inputs: `[rows, *shape]` inputs that are within the bounds and on the grid.
            centres: `[rows, *shape]`, usually the seeds.

        Returns:
            `[rows]` bool.
        """
        return ~(self._size(inputs, centres) > self._limit)

    def distances(self, inputs: Tensor, centres: Tensor) -> Tensor:
        """Return the distance of each input from its centre.

        The result has float32's rounding, so use `contains` to compare with the radius.

        Args:
            inputs: `[rows, *shape]`.
            centres: `[rows, *shape]`. This tensor is overwritten, so pass a copy to keep it.

        Returns:
            `[rows]` distances in the ball's norm.
        """
        sizes = self._reduce(self.space.measure(centres.sub_(inputs)).flatten(1))
        return sizes.sqrt_() if self.norm == "l2" else sizes

    def resized(self, norm: Norm, radius: float) -> "Ball":
        """Return a ball in the same space with another norm and radius.

        Args:
            norm: "l2", "linf", "l1" or "l0".
            radius: The new radius, in that norm.

        Raises:
            InputError: The radius is less than the smallest possible change.
        """
        return Ball(self.space, norm, radius)

    def box(self, seeds: Tensor) -> tuple[Tensor, Tensor]:
        """Return the range of each value in an L-infinity ball of this ball's radius.

        The ranges stay within the bounds, and a frozen feature's range is its seed's value. The
        ends are not rounded to the 8-bit grid.

        Args:
            seeds: `[rows, *shape]`: the centres.

        Returns:
            The least and the greatest values, each `[rows, *shape]`.
        """
        return self.space.box(seeds, self.radius)

    def holds_box(self, radius: float) -> bool:
        """Return whether this ball contains a whole L-infinity ball with the same centre.

        Args:
            radius: The radius of the L-infinity ball.
        """
        size = self.space.size
        corner = {"linf": radius, "l2": radius * math.sqrt(size), "l1": radius * size, "l0": size}
        return corner[self.norm] <= self.radius

    @property
    def least_distance(self) -> float:
        """The smallest distance of a mutant from its seed, or 0 if values are continuous."""
        return 1 / self._steps_per_unit if self._is_exact else 0.0

    def confine(
        self, mutants: Tensor, seeds: Tensor, radii: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Bring mutants within the bounds, onto the grid and into the ball.

        A mutant that is valid already comes back unchanged. Frozen features get their seed's values
        back. The arguments are not modified.

        Args:
            mutants: `[rows, *shape]` finite values.
            seeds: `[rows, *shape]`: the centre for each mutant.
            radii: `[rows]`: a smaller radius for each row. None means the ball's own radius.

        Returns:
            The valid inputs, `[rows, *shape]`, and their distances from the seeds, `[rows]`.
        """
        mutants = self.space.hold(mutants, seeds)
        limits = self._limits(mutants, radii)
        if self.space.categorical is not None:
            mutants = self._limit_category_changes(mutants, seeds, limits, self.space.categorical)
        inputs = self.space.snap(mutants)
        sizes = self._size(inputs, seeds)
        rows = (sizes > limits).nonzero().squeeze(1)
        if len(rows) and self.space.levels and self.norm in ("l2", "l1"):
            self._shrink_on_grid(inputs, seeds, sizes, limits, rows, self.space.levels)
        elif len(rows):
            inputs[rows], sizes[rows] = self._shrink_and_snap(
                mutants.index_select(0, rows),
                seeds.index_select(0, rows),
                sizes[rows],
                limits[rows],
            )
        if self._weights is not None:
            return inputs, self.distances(inputs, seeds.clone())
        return inputs, sizes ** (1 / self._power) / self._steps_per_unit

    def _limit_category_changes(
        self, mutants: Tensor, seeds: Tensor, limits: Tensor, categorical: Tensor
    ) -> Tensor:
        """Return the mutants with only as many changes of category as fit in the ball.

        Such a change cannot be made smaller, so the categories that the mutator moved furthest keep
        their change, and the others get their seed's value back.
        """
        cost = 1 if self._is_exact else _WHOLE_STEP_FACTOR + WHOLE_STEP_TOLERANCE / 2
        allowed = (limits / cost).floor()
        if self.norm == "linf":  # If one change fits, all do.
            allowed *= self.space.size
        snapped = self.space.snap(mutants)
        requested = self.space.scale(mutants - seeds).abs() * (categorical & (snapped != seeds))
        ranks = requested.argsort(dim=1, descending=True, stable=True).argsort(1)
        return torch.where(categorical, snapped.where(ranks < allowed[:, None], seeds), mutants)

    def _limits(self, mutants: Tensor, radii: Tensor | None) -> Tensor:
        """Return each mutant's largest allowed `_size`, from the ball's radius or from `radii`.

        The smaller of the two radii counts.
        """
        limits = mutants.new_full((len(mutants),), self._limit)
        if radii is None:
            return limits
        smaller = (radii * self._steps_per_unit) ** self._power * (1 + _ROUNDING_ALLOWANCE)
        return limits.minimum(smaller.floor_() if self._is_exact else smaller)

    def _size(self, inputs: Tensor, centres: Tensor) -> Tensor:
        """Return each input's distance from its centre: in grid steps if any, squared for L2."""
        change = self.space.measure(inputs - centres).flatten(1)
        if self.space.levels:
            change.mul_(self.space.levels).round_()
        if self._weights is not None:
            change.mul_(self._weights)
        return self._reduce(change)

    def _reduce(self, change: Tensor) -> Tensor:
        """Return the norm of each row of `change`, squared for L2. `change` is overwritten."""
        if self.norm == "l2":
            return change.square_().sum(1)
        if self.norm == "l0":
            return change.sign_().abs_().sum(1)
        return change.abs_().amax(1) if self.norm == "linf" else change.abs_().sum(1)

    def _shrink_on_grid(
        self,
        inputs: Tensor,
        seeds: Tensor,
        sizes: Tensor,
        limits: Tensor,
        rows: Tensor,
        levels: int,
    ) -> None:
        """Move these `rows` of `inputs` into the ball, in place, and update their `sizes`.

        Each change is scaled down and rounded to the grid. Fixed noise is added before the
        rounding. Otherwise a change of one level would survive any small shrink, and then all such
        changes would vanish at once.
        """
        flat = inputs.flatten(1)
        starts = seeds.flatten(1).index_select(0, rows).mul_(levels).round_()
        change = flat.index_select(0, rows).mul_(levels).round_().sub_(starts)
        dither = self._dither(inputs.device).index_select(0, sizes[rows].long() % self.space.size)
        shrink, extra_shrink = torch.ones_like(sizes[rows]), 2.0**-9
        while len(rows):
            shrink *= (limits[rows] / sizes[rows]) ** (1 / self._power) * (1 - extra_shrink)
            steps = torch.addcmul(dither, change, shrink[:, None]).floor_()
            sizes[rows] = (steps.square() if self.norm == "l2" else steps.abs()).sum(1)
            flat.index_copy_(0, rows, from_levels(steps.add_(starts), levels))
            outside = (sizes[rows] > limits[rows]).nonzero().squeeze(1)
            rows, starts, change, dither, shrink = (
                tensor.index_select(0, outside) for tensor in (rows, starts, change, dither, shrink)
            )
            extra_shrink = min(
                1, 2 * extra_shrink
            )  # At 1 the change is 0, so the loop always ends.

    def _dither(self, device: torch.device) -> Tensor:
        """Return noise in 0..1 for rounding. It is fixed, so equal mutants get equal results."""
        if self._dither_rows is None:
            noise = torch.rand(
                2 * self.space.size, generator=torch.Generator().manual_seed(0), device="cpu"
            )
            self._dither_rows = (0.999 * noise).to(device).unfold(0, self.space.size, 1)
        return self._dither_rows

    def _shrink_and_snap(
        self, mutants: Tensor, seeds: Tensor, sizes: Tensor, limits: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return mutants that were outside the ball as valid inputs inside it, and their sizes."""
        change = mutants.clamp_(*self.space.bounds).sub_(seeds)
        # The changes of category are within the radius already, and cannot be made smaller.
        fixed = None if self.norm == "l0" else self.space.categorical
        if self.norm in ("linf", "l0"):
            trimmed = self._trim(change, limits)
            change = trimmed if fixed is None else torch.where(fixed, change, trimmed)
            sizes = torch.zeros_like(sizes)
        # Rounding to the grid can push a mutant out again, so shrink it by its measured excess, and
        # by `extra_shrink`, a share that doubles each time. At 1 the change is 0, which ends the
        # loop.
        extra_shrink = 2.0**-10
        while True:
            shrink = (limits / sizes) ** (1 / self._power) * (1 - extra_shrink)
            shrink = self._per_row(torch.where(sizes > limits, shrink, 1))
            change *= shrink if fixed is None else torch.where(fixed, 1, shrink)
            inputs = self.space.snap(seeds + change)
            sizes = self._size(inputs, seeds)
            if extra_shrink == 1 or not (sizes > limits).any():
                return inputs, sizes
            extra_shrink *= 2

    def _trim(self, change: Tensor, limits: Tensor) -> Tensor:
        """Return `change` clipped to the radius (linf), or with only its largest values (l0)."""
        scaled = self.space.scale(change)
        if self.norm == "linf":
            reach = self._per_row(limits / self._steps_per_unit * (1 - _ROUNDING_ALLOWANCE))
            return self.space.unscale(scaled.minimum(reach).maximum(-reach))
        largest = scaled.flatten(1).abs().topk(int(limits.max()), dim=1).indices
        allowed = torch.arange(largest.shape[1], device=change.device) < limits[:, None]
        kept = torch.zeros_like(scaled.flatten(1)).scatter_(1, largest, allowed.float())
        return change * kept.view(change.shape)

    def _per_row(self, values: Tensor) -> Tensor:
        """Reshape `[rows]` values so that they broadcast over a batch of inputs."""
        return values.view(-1, *[1] * len(self.space.shape))

    def describe_bounds(self) -> str:
        """Return the sentences on bounds and fixed features that follow a claim about this ball."""
        return describe_bounds(self.space.to_json(), self.norm, self.radius)

    def __str__(self) -> str:
        levels = self.radius * 255
        is_whole_levels = self.radius < 1 and abs(levels - round(levels)) < 1e-6
        # A multiple of 51/255 is a multiple of 0.2, which reads better as a decimal.
        is_fraction = is_whole_levels and round(levels) % 51 != 0
        radius = f"{round(levels)}/255" if is_fraction else f"{self.radius:g}"
        return f"{_NORM_NAMES[self.norm]} distance {radius}"
