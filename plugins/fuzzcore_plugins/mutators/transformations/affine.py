"""Transformations that move pixels. All are about the image's centre."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

import fuzzcore
from fuzzcore_plugins.mutators.transformations.amounts import Amount, Length, pixels
from fuzzcore_plugins.mutators.transformations.critical import halves_between, one_in_each
from fuzzcore_plugins.mutators.transformations.warp import Border, Sampling, Warp

#: Added to an amount. At a round one, pixels lie exactly halfway between two sources.
_TIE_BREAK = 1e-10


class Affine(fuzzcore.Transformation):
    geometric = True

    def __init__(
        self,
        setup: fuzzcore.Setup,
        low: float,
        high: float,
        border: Border,
        grain: float | None = None,
    ) -> None:
        super().__init__(setup, low, high, grain)
        self._warp, self._border = Warp(setup.shape[1], setup.shape[2], setup.device), border

    @abstractmethod
    def sources(self, parameters: Tensor) -> Sequence[Tensor | float]:
        """The entries that `Warp` takes."""

    def apply(self, images: Tensor, parameters: Tensor) -> Tensor:
        return self._warp(images, self.sources(parameters), self._border)


class Resampling(Affine):
    """Its pixels' sources lie between other pixels."""

    def __init__(
        self, setup: fuzzcore.Setup, low: float, high: float, border: Border, sampling: Sampling
    ) -> None:
        super().__init__(setup, low, high, border)
        self._is_nearest = sampling == "nearest"
        self.limits += " with nearest-neighbour sampling" * self._is_nearest

    @abstractmethod
    def changes(self, x: Tensor, y: Tensor, centres: tuple[float, float]) -> Tensor:
        """The amounts at which the source of a pixel at x and y from the centre enters another."""

    def apply(self, images: Tensor, parameters: Tensor) -> Tensor:
        if not self._is_nearest:
            return super().apply(images, parameters)
        exact = parameters.double()
        exact = exact if exact is parameters else exact.round(decimals=6)
        return self._warp.nearest(images, self.sources(exact + _TIE_BREAK), self._border)

    def critical(self, image: Tensor) -> Tensor:
        # Bilinear sampling changes the image with every amount, so only a campaign's are listed.
        return self._amounts if self._is_nearest else self.every_amount()

    @cached_property
    def _amounts(self) -> Tensor:
        _, height, width = self.setup.shape
        changes = self.changes(*self._warp.offsets, ((width - 1) / 2, (height - 1) / 2))
        return one_in_each(changes - _TIE_BREAK, self.low, self.high, self.neutral)


class Translate(Affine):
    """Shift right and down, each by its own number of whole pixels.

    low, high: pixels or, below 1 or with %, a share of the shorter side.
    border: what comes into view: black, the nearest edge, or a mirror image.
    """

    unit = " px"

    def __init__(
        self,
        setup: fuzzcore.Setup,
        *,
        low: Length = -0.08,
        high: Length = 0.08,
        border: Border = "black",
    ) -> None:
        setup.require_images()
        side = min(setup.shape[1:])
        # On a tiny image, a share still moves by one pixel.
        first, last = (pixels(end, side) or (end > 0) - (end < 0) for end in (low, high))
        super().__init__(setup, first, last, border, grain=1)

    def draw(self, rows: int, rng: torch.Generator) -> Tensor:
        parameters = super().draw(rows, rng)
        parameters[:, 1] = self.amounts(rows, rng)
        return parameters

    def critical(self, image: Tensor) -> Tensor:
        shifts = self.every_amount()
        return torch.cartesian_prod(shifts, shifts, shifts.new_zeros(1))

    def extent(self, parameters: Tensor) -> Tensor:
        return parameters[:, 0].hypot(parameters[:, 1])

    def milder(self, parameters: Tensor) -> Tensor:
        swap = [1, 0, 2]
        return torch.cat(
            [super().milder(parameters), super().milder(parameters[:, swap])[..., swap]], 1
        )

    def sources(self, parameters: Tensor) -> Sequence[Tensor | float]:
        return 1, 0, -parameters[:, 0], 0, 1, -parameters[:, 1]

    def describe(self, notes: Sequence[float]) -> str:
        right, down, _ = notes
        return (
            f"translate {abs(right):g} px {'left' if right < 0 else 'right'} "
            f"and {abs(down):g} px {'up' if down < 0 else 'down'}"
        )


class Scale(Resampling):
    """Zoom out or in.

    low, high: the factor; 1 changes nothing.
    border: what comes into view: black, the nearest edge, or a mirror image.
    sampling: with nearest, a sweep covers every real amount, and not only a campaign's steps.
    """

    possible = (0.01, 100)
    neutral = 1

    def __init__(
        self,
        setup: fuzzcore.Setup,
        *,
        low: Amount = 0.85,
        high: Amount = 1.15,
        border: Border = "black",
        sampling: Sampling = "bilinear",
    ) -> None:
        super().__init__(setup, low, high, border, sampling)

    def sources(self, parameters: Tensor) -> Sequence[Tensor | float]:
        shrink = 1 / parameters[:, 0]
        return shrink, 0, 0, 0, shrink, 0

    def changes(self, x: Tensor, y: Tensor, centres: tuple[float, float]) -> Tensor:
        parts = []
        for offsets, centre in zip((x.unique(), y.unique()), centres, strict=True):
            rows, halves = halves_between(centre + offsets / self.low, centre + offsets / self.high)
            parts.append(offsets[rows] / (halves - centre))
        return torch.cat(parts)


class Shear(Resampling):
    """Slant: move each line sideways by the amount times its height above the centre.

    border: what comes into view: black, the nearest edge, or a mirror image.
    sampling: with nearest, a sweep covers every real amount, and not only a campaign's steps.
    """

    possible = (-5, 5)

    def __init__(
        self,
        setup: fuzzcore.Setup,
        *,
        low: Amount = -0.2,
        high: Amount = 0.2,
        border: Border = "black",
        sampling: Sampling = "bilinear",
    ) -> None:
        super().__init__(setup, low, high, border, sampling)

    def sources(self, parameters: Tensor) -> Sequence[Tensor | float]:
        return 1, parameters[:, 0], 0, 0, 1, 0

    def changes(self, x: Tensor, y: Tensor, centres: tuple[float, float]) -> Tensor:
        heights = y.unique()  # a line moves as one
        rows, halves = halves_between(self.low * heights, self.high * heights)
        return halves.div(heights[rows])


class Rotate(Resampling):
    """Turn anticlockwise.

    low, high: degrees.
    border: what comes into view: black, the nearest edge, or a mirror image.
    sampling: with nearest, a sweep covers every real amount, and not only a campaign's steps.
    """

    unit = "°"
    possible = (-360, 360)

    def __init__(
        self,
        setup: fuzzcore.Setup,
        *,
        low: float = -15,
        high: float = 15,
        border: Border = "black",
        sampling: Sampling = "bilinear",
    ) -> None:
        super().__init__(setup, low, high, border, sampling)

    def sources(self, parameters: Tensor) -> Sequence[Tensor | float]:
        angles = parameters[:, 0].deg2rad()
        cos, sin = angles.cos(), angles.sin()
        return cos, -sin, 0, sin, cos, 0

    def changes(self, x: Tensor, y: Tensor, centres: tuple[float, float]) -> Tensor:
        # Each coordinate of a source is its radius times the cosine of the angle plus a phase.
        middle, reach = (math.radians(self.high + sign * self.low) / 2 for sign in (1, -1))
        radii, parts = x.hypot(y), []
        for phases, centre in zip((y.atan2(x), (-x).atan2(y)), centres, strict=True):
            now = (middle + phases).cos()
            ends = (centre + radii * (now + way * reach).clamp(-1, 1) for way in (-1, 1))
            rows, halves = halves_between(*ends)
            across = halves - centre
            along = (x.square() + y.square())[rows] - across.square()  # exact, where acos is not
            turns = along.sqrt().atan2(across)
            parts += [(way * turns - phases[rows]).rad2deg() for way in (-1, 1)]
        angles = torch.cat(parts)
        laps = (angles + lap for lap in range(-720, 721, 360))
        return torch.cat([each[(each >= self.low) & (each <= self.high + 1)] for each in laps])
