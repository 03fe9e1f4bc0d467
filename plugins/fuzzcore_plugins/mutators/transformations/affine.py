"""Transformations that move pixels. All are about the image's centre."""

from abc import abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

import fuzzcore
from fuzzcore_plugins.mutators.transformations.amounts import Amount, Length, pixels
from fuzzcore_plugins.mutators.transformations.warp import Border, Warp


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


class Scale(Affine):
    """Zoom out or in.

    low, high: the factor; 1 changes nothing.
    border: what comes into view: black, the nearest edge, or a mirror image.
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
    ) -> None:
        super().__init__(setup, low, high, border)

    def sources(self, parameters: Tensor) -> Sequence[Tensor | float]:
        shrink = 1 / parameters[:, 0]
        return shrink, 0, 0, 0, shrink, 0


class Shear(Affine):
    """Slant: move each line sideways by the amount times its height above the centre.

    border: what comes into view: black, the nearest edge, or a mirror image.
    """

    possible = (-5, 5)

    def __init__(
        self,
        setup: fuzzcore.Setup,
        *,
        low: Amount = -0.2,
        high: Amount = 0.2,
        border: Border = "black",
    ) -> None:
        super().__init__(setup, low, high, border)

    def sources(self, parameters: Tensor) -> Sequence[Tensor | float]:
        return 1, parameters[:, 0], 0, 0, 1, 0


class Rotate(Affine):
    """Turn anticlockwise.

    low, high: degrees.
    border: what comes into view: black, the nearest edge, or a mirror image.
    """

    unit = "°"
    possible = (-360, 360)

    def __init__(
        self, setup: fuzzcore.Setup, *, low: float = -15, high: float = 15, border: Border = "black"
    ) -> None:
        super().__init__(setup, low, high, border)

    def sources(self, parameters: Tensor) -> Sequence[Tensor | float]:
        angles = parameters[:, 0].deg2rad()
        cos, sin = angles.cos(), angles.sin()
        return cos, -sin, 0, sin, cos, 0
