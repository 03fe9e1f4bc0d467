"""The noise of a camera's sensor, other than Gaussian noise."""

from functools import cached_property

from torch import Tensor

import fuzzcore
from fuzzcore_plugins.mutators.transformations.amounts import Amount
from fuzzcore_plugins.mutators.transformations.corruption import Corruption
from fuzzcore_plugins.mutators.transformations.patterns import Patterns, per_image

#: The noise of a value below this is computed as for this one, since roots of 0 are slow.
_DARKEST = 1e-20


class ShotNoise(Corruption):
    """Add the noise of counting few photons, which is greater where the image is bright.

    low, high: the noise's standard deviation at white, on the 0..1 scale. White is then
      1 / amount² photons.
    """

    verb = "shot noise"
    possible = (0, 1)
    additive = True

    def __init__(self, setup: fuzzcore.Setup, *, low: Amount = 0, high: Amount = 0.2) -> None:
        super().__init__(setup, low, high)

    @cached_property
    def _patterns(self) -> Patterns:
        return Patterns(self.setup.shape, self.setup.device, normal=True)

    def render(self, images: Tensor, parameters: Tensor) -> Tensor:
        # Whole counts would jump about as the amount grows. The Cornish-Fisher expansion is smooth,
        # and has a Poisson count's mean, variance and skew. Its skew fades out below one photon.
        amounts, normal = per_image(parameters[:, 0]), self._patterns.select(parameters[:, 1])
        noise = images.clamp(min=_DARKEST).sqrt_().mul_(amounts).mul_(normal)
        skew = normal.square_().sub_(1).div_(6).mul_(images.minimum(amounts.square()))
        return noise.add_(skew).add_(images)


class ImpulseNoise(Corruption):
    """Set randomly chosen values to 0 or 1, as bit errors do. This is salt-and-pepper noise.

    low, high: the share of the values that are set.
    """

    verb = "impulse noise"
    possible = (0, 1)
    additive = True

    def __init__(self, setup: fuzzcore.Setup, *, low: Amount = 0, high: Amount = 0.08) -> None:
        super().__init__(setup, low, high)

    @cached_property
    def _patterns(self) -> Patterns:
        return Patterns(self.setup.shape, self.setup.device)

    def render(self, images: Tensor, parameters: Tensor) -> Tensor:
        # Where the noise is least or greatest, -1 or 1 is added, which the clipping turns into 0 or
        # 1. So a greater amount sets the same values, and more.
        noise = self._patterns.select(parameters[:, 1]).mul_(2).sub_(1)
        is_set = noise.abs().gt_(per_image(1 - parameters[:, 0]))
        return noise.sign_().mul_(is_set).add_(images)
