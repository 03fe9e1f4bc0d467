"""Transformations that change every value alike."""

import torch
from torch import Tensor

import fuzzcore
from fuzzcore_plugins.mutators.transformations.amounts import Amount
from fuzzcore_plugins.mutators.transformations.patterns import per_image


class Brightness(fuzzcore.Transformation):
    """Add to every value.

    low, high: in 0..1, so 20 levels are 20/255.
    """

    possible = (-1, 1)

    def __init__(
        self, setup: fuzzcore.Setup, *, low: Amount = -32 / 255, high: Amount = 32 / 255
    ) -> None:
        if max(-low, high) > 1:
            raise ValueError("values lie in 0..1, so write levels as in low=-20/255,high=20/255.")
        levels = setup.space.levels
        super().__init__(setup, low, high, 1 / levels if levels else None)

    def apply(self, images: Tensor, parameters: Tensor) -> Tensor:
        return torch.add(images, per_image(parameters[:, 0])).clamp_(0, 1)

    def words(self, amount: float) -> str:
        levels = self.setup.space.levels
        return f"{round(amount * levels):+}/{levels}" if levels else f"{amount:+g}"


class Contrast(fuzzcore.Transformation):
    """Multiply every value, as DeepTest and DeepHunter do.

    low, high: the factor; 1 changes nothing.
    """

    possible = (0, 255)
    neutral = 1

    def __init__(self, setup: fuzzcore.Setup, *, low: Amount = 0.7, high: Amount = 1.3) -> None:
        super().__init__(setup, low, high)

    def apply(self, images: Tensor, parameters: Tensor) -> Tensor:
        return torch.mul(images, per_image(parameters[:, 0])).clamp_(0, 1)
