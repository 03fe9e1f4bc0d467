"""Transformations that move pixels: translation, and zoom, shear and rotation about the centre."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property

import torch
from torch import Tensor

import fuzzcore
from fuzzcore_plugins.mutators.transformations.amounts import Amount, Length, to_pixels
from fuzzcore_plugins.mutators.transformations.critical import one_per_interval, rounding_points
from fuzzcore_plugins.mutators.transformations.warp import Border, Sampling, Warp, affine_matrices

#: Nearest-neighbour sampling adds this to each amount. At a round amount, many pixels would
#: otherwise lie exactly halfway between two sources.
_TIE_BREAK = 1e-10


class Affine(fuzzcore.Transformation):
    """A transformation that warps each image by a matrix. Subclasses implement `sources`."""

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
        self._warp, self.border = Warp(setup.shape[1], setup.shape[2], setup.device), border
        # Other tasks move their labels, such as boxes, by `matrices`. A mirrored border shows some
        # objects twice, which no matrix can express.
        self.any_task = border != "mirror" or setup.task_plugin.excuses_borders

    @abstractmethod
    def sources(self, parameters: Tensor) -> Tensor:
        """Return `[rows, 2, 3]` matrices that map each result pixel to its source (`warp.py`)."""

    def apply(self, images: Tensor, parameters: Tensor) -> Tensor:
        return self._warp.bilinear(images, self.sources(parameters), self.border)

    def matrices(self, notes: Tensor) -> Tensor:
        return self._warp.forward_matrices(self.sources(notes))


class Translate(Affine):
    """Shift the image by whole pixels. The shifts to the right and downwards are drawn separately.

    low, high: the shift, in pixels or, if below 1 or with %, as a share of the shorter side.
    border: what fills the area that comes into view: black, the nearest edge, or a mirror image.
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
        super().__init__(setup, to_pixels(low, side, 1), to_pixels(high, side, 1), border, grain=1)

    def draw(self, rows: int, rng: torch.Generator) -> Tensor:
        """Draw the shift to the right as the first parameter, and downwards as the second."""
        parameters = super().draw(rows, rng)
        parameters[:, 1] = self.amounts(rows, rng)
        return parameters

    def at_amount(self, parameters: Tensor, amount: float) -> Tensor:
        """Shift along one axis, which the third parameter picks.

        A slanting shift by whole pixels could not have exactly this length.
        """
        changed, is_horizontal = parameters.clone(), parameters[:, 2] < 0.5
        changed[:, 0] = torch.where(is_horizontal, amount, 0)
        changed[:, 1] = torch.where(is_horizontal, 0, amount)
        return changed

    def critical(self, image: Tensor) -> Tensor:
        shifts = self.every_amount()
        return torch.cartesian_prod(shifts, shifts, shifts.new_zeros(1))

    def extent(self, parameters: Tensor) -> Tensor:
        return parameters[:, 0].hypot(parameters[:, 1])

    def milder(self, parameters: Tensor) -> Tensor:
        """Shorten the horizontal shift in some variants, and the vertical shift in the others."""
        swapped = [1, 0, 2]
        vertical = super().milder(parameters[:, swapped])[..., swapped]
        return torch.cat([super().milder(parameters), vertical], 1)

    def sources(self, parameters: Tensor) -> Tensor:
        return affine_matrices(parameters, (1, 0, -parameters[:, 0]), (0, 1, -parameters[:, 1]))

    def describe(self, notes: Sequence[float]) -> str:
        right, down, _ = notes
        return (
            f"translate {abs(right):g} px {'left' if right < 0 else 'right'} "
            f"and {abs(down):g} px {'up' if down < 0 else 'down'}"
        )


@dataclass(eq=False)
class Resampling(Affine):
    """A warp whose sources fall between pixels, so that it needs a method of sampling.

    The fields after `setup` are the options. Each subclass gives `low` and `high` their defaults.
    """

    setup: fuzzcore.Setup
    _: KW_ONLY
    low: float
    high: float
    border: Border = "black"
    sampling: Sampling = "bilinear"

    def __post_init__(self) -> None:
        super().__init__(self.setup, self.low, self.high, self.border)
        if self.sampling == "nearest":
            self.limits += " with nearest-neighbour sampling"

    @abstractmethod
    def change_points(self, x: Tensor, y: Tensor, centre: tuple[float, float]) -> Tensor:
        """Return the amounts at which some pixel's nearest source changes, in any order.

        `x` and `y` are `[pixels]` positions, measured from the centre. `centre` is the position of
        that centre, measured from the first pixel.
        """

    def apply(self, images: Tensor, parameters: Tensor) -> Tensor:
        if self.sampling == "bilinear":
            return super().apply(images, parameters)
        if parameters.dtype != torch.float64:
            # A campaign's amounts are float32. Recover the short decimals that they stand for.
            parameters = parameters.double().round(decimals=6)
        return self._warp.nearest(images, self.sources(parameters + _TIE_BREAK), self.border)

    def critical(self, image: Tensor) -> Tensor:
        # With bilinear sampling, every real amount gives another image. So a sweep can cover only
        # the amounts that a campaign draws.
        return self.every_amount() if self.sampling == "bilinear" else self._nearest_cases

    @cached_property
    def _nearest_cases(self) -> Tensor:
        """A sweep's amounts, which give every nearest-neighbour warp. They suit every seed."""
        _, height, width = self.setup.shape
        x, y, _ = self._warp.points.double()
        points = self.change_points(x, y, ((width - 1) / 2, (height - 1) / 2))
        return one_per_interval(points - _TIE_BREAK, self.low, self.high, self.neutral)


@dataclass(eq=False, kw_only=True)
class Scale(Resampling):
    """Zoom out or in.

    low, high: the zoom factor. 1 changes nothing.
    border: what fills the area that comes into view: black, the nearest edge, or a mirror image.
    sampling: bilinear or nearest. With nearest, a sweep covers every real amount in the range, and
      not only those that a campaign can draw.
    """

    low: Amount = 0.85
    high: Amount = 1.15
    possible = (0.01, 100)
    neutral = 1

    def sources(self, parameters: Tensor) -> Tensor:
        shrink = 1 / parameters[:, 0]
        return affine_matrices(parameters, (shrink, 0, 0), (0, shrink, 0))

    def change_points(self, x: Tensor, y: Tensor, centre: tuple[float, float]) -> Tensor:
        # On each axis, a source lies at middle + offset / amount. Solve that for the amount.
        amounts = []
        for offsets, middle in zip((x.unique(), y.unique()), centre, strict=True):
            rows, edges = rounding_points(middle + offsets / self.low, middle + offsets / self.high)
            amounts.append(offsets[rows] / (edges - middle))
        return torch.cat(amounts)


@dataclass(eq=False, kw_only=True)
class Shear(Resampling):
    """Slant the image, by moving each line of pixels sideways.

    low, high: how far a line moves for each pixel of its height above the centre.
    border: what fills the area that comes into view: black, the nearest edge, or a mirror image.
    sampling: bilinear or nearest. With nearest, a sweep covers every real amount in the range, and
      not only those that a campaign can draw.
    """

    low: Amount = -0.2
    high: Amount = 0.2
    possible = (-5, 5)

    def sources(self, parameters: Tensor) -> Tensor:
        return affine_matrices(parameters, (1, parameters[:, 0], 0), (0, 1, 0))

    def change_points(self, x: Tensor, y: Tensor, centre: tuple[float, float]) -> Tensor:
        # All pixels of a line move together, by the amount times the line's height.
        heights = y.unique()
        rows, edges = rounding_points(self.low * heights, self.high * heights)
        return edges.div(heights[rows])


@dataclass(eq=False, kw_only=True)
class Rotate(Resampling):
    """Rotate the image anticlockwise.

    low, high: the angle, in degrees.
    border: what fills the area that comes into view: black, the nearest edge, or a mirror image.
    sampling: bilinear or nearest. With nearest, a sweep covers every real amount in the range, and
      not only those that a campaign can draw.
    """

    low: float = -15
    high: float = 15
    unit = "°"
    possible = (-360, 360)

    def sources(self, parameters: Tensor) -> Tensor:
        angles = parameters[:, 0].deg2rad()
        cos, sin = angles.cos(), angles.sin()
        return affine_matrices(parameters, (cos, -sin, 0), (sin, cos, 0))

    def change_points(self, x: Tensor, y: Tensor, centre: tuple[float, float]) -> Tensor:
        # On each axis, a source lies at middle + radius * cos(angle + phase).
        mid_angle = math.radians(self.high + self.low) / 2
        half_range = math.radians(self.high - self.low) / 2
        radii, solutions = x.hypot(y), []
        for phases, middle in zip((y.atan2(x), (-x).atan2(y)), centre, strict=True):
            # A cosine changes by no more than its angle does, which bounds the source's path.
            cosines = (mid_angle + phases).cos()
            rows, edges = rounding_points(
                middle + radii * (cosines - half_range).clamp(-1, 1),
                middle + radii * (cosines + half_range).clamp(-1, 1),
            )
            # This is acos(adjacent / radius), which would lose precision near 0° and 180°.
            adjacent = edges - middle
            opposite = ((x.square() + y.square())[rows] - adjacent.square()).sqrt()
            arcs = opposite.atan2(adjacent)
            solutions += [-arcs - phases[rows], arcs - phases[rows]]
        # Each solution recurs after every full turn.
        angles = torch.cat(solutions).rad2deg()
        recurrences = (angles + turn for turn in range(-720, 721, 360))
        return torch.cat([a[(a >= self.low) & (a <= self.high + 1)] for a in recurrences])
