"""Transformations that change every value of an image in the same way."""

import torch
from torch import Tensor

import fuzzcore
from fuzzcore_plugins.mutators.transformations import critical
from fuzzcore_plugins.mutators.transformations.amounts import Amount
from fuzzcore_plugins.mutators.transformations.patterns import per_image

#: Each contrast factor is multiplied by this. At a round factor, many products lie exactly halfway
#: between two levels, and this makes all of them round up.
_TIE_BREAK = 1 + 1e-6


class Brightness(fuzzcore.Transformation):
    """Add the same number to every value.

    low, high: the number, on the 0..1 scale. So 20 levels are 20/255.
    """

    possible = (-1, 1)
    any_task = True

    def __init__(
        self, setup: fuzzcore.Setup, *, low: Amount = -32 / 255, high: Amount = 32 / 255
    ) -> None:
        if max(-low, high) > 1:
            raise ValueError("values lie in 0..1, so write levels as in low=-20/255,high=20/255.")
        levels = setup.space.levels
        super().__init__(setup, low, high, grain=1 / levels if levels else None)

    def apply(self, images: Tensor, parameters: Tensor) -> Tensor:
        return torch.add(images, per_image(parameters[:, 0]).float()).clamp_(0, 1)

    def critical(self, image: Tensor) -> Tensor:
        levels = critical.require_levels(self.setup)
        steps = torch.arange(round(self.low * levels), round(self.high * levels) + 1)
        return steps.to(image.device, torch.float64) / levels

    def words(self, amount: float) -> str:
        levels = self.setup.space.levels
        # Adding 0.0 turns -0.0 into 0.0.
        return f"{round(amount * levels, 3) + 0.0:+g}/{levels}" if levels else f"{amount:+g}"

    def _nearest_level_amount(self, amount: float) -> float:
        return amount  # Its grain only keeps a campaign from drawing one image in several ways.


class Contrast(fuzzcore.Transformation):
    """Multiply every value by the same factor, as DeepTest and DeepHunter do.

    low, high: the factor. 1 changes nothing.
    """

    possible = (0, 255)
    neutral = 1
    any_task = True

    def __init__(self, setup: fuzzcore.Setup, *, low: Amount = 0.7, high: Amount = 1.3) -> None:
        super().__init__(setup, low, high)

    def apply(self, images: Tensor, parameters: Tensor) -> Tensor:
        return torch.mul(images, per_image(parameters[:, 0] * _TIE_BREAK).float()).clamp_(0, 1)

    def critical(self, image: Tensor) -> Tensor:
        levels = (image.double() * critical.require_levels(self.setup)).round().unique()
        points = critical.level_change_points(torch.zeros_like(levels), levels, self.low, self.high)
        return critical.one_per_interval(points / _TIE_BREAK, self.low, self.high, self.neutral)
