"""Fog and rain."""

from abc import abstractmethod
from functools import cached_property
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import avg_pool2d, interpolate

import fuzzcore
from fuzzcore_plugins.mutators.transformations import critical
from fuzzcore_plugins.mutators.transformations.amounts import Amount
from fuzzcore_plugins.mutators.transformations.patterns import Patterns, per_image
from fuzzcore_plugins.mutators.transformations.warp import Warp, affine_matrices

Mask = Annotated[int, Field(ge=0, lt=2**32)] | None

#: The brightness of the light that fog and raindrops scatter.
_AIRLIGHT = 0.85
#: Fog is drawn on a grid of this size. It is a sum of enlarged noise of these sizes (octaves), and
#: each octave is weaker than the one before by this factor.
_FOG_GRID, _OCTAVES, _FADING = 32, (3, 6, 12, 24), 0.55
#: The assumed depth of the scene at the top and at the bottom of the image.
_FAR, _NEAR = 1.35, 0.65

#: On a larger image, rain is drawn at this size and enlarged, so that its streaks grow too.
_RAIN_SIDE = 320
#: For far and near drops: a streak's length as a share of the side, the share of the image that
#: streaks cover in the heaviest rain, and their opacity.
_DROPS = ((0.06, 0.16, 0.35), (0.14, 0.06, 0.7))
_MOST_SLANT = 0.35
#: In the heaviest rain, the scene moves this far towards this grey.
_OVERCAST, _GREY = 0.35, 0.3


class Weather(fuzzcore.Transformation):
    """A transformation that draws a random pattern, its mask, over the image.

    The option `mask` fixes that pattern. Each value then changes linearly with the amount, so that
    a sweep can compute every amount at which the image changes.
    """

    possible = (0, 1)
    any_task = True

    def __init__(self, setup: fuzzcore.Setup, low: float, high: float, mask: int | None) -> None:
        super().__init__(setup, low, high)
        #: With a fixed mask, `[2]`: the random parameters that every row uses in place of its own.
        self._fixed = None
        if mask is not None:
            self.limits += f" with mask {mask}"
            self._fixed = torch.rand(2, generator=torch.Generator().manual_seed(mask), device="cpu")

    @abstractmethod
    def render(self, images: Tensor, parameters: Tensor) -> Tensor:
        """Draw the weather over each image, with the mask that its parameters select."""

    def apply(self, images: Tensor, parameters: Tensor) -> Tensor:
        if self._fixed is None:
            return self.render(images, parameters)
        levels, slopes = self._levels_and_slopes(images)
        blended = slopes.mul_(per_image(parameters[:, 0])).add_(levels).clamp_(0, 255)
        blended = (blended.round_() if self.setup.space.levels else blended).float()
        # The divisor is a tensor, because a GPU would multiply by a number's rounded reciprocal.
        return blended.div_(blended.new_full((), 255))

    def critical(self, image: Tensor) -> Tensor:
        if self._fixed is None:
            raise ValueError(f"its mask is random. Fix one, as in {self.verb}:mask=1.")
        critical.require_levels(self.setup)
        levels, slopes = (tensor.flatten() for tensor in self._levels_and_slopes(image[None]))
        points = critical.level_change_points(levels, slopes, self.low, self.high)
        return critical.one_per_interval(points, self.low, self.high, self.neutral)

    def _levels_and_slopes(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return the images, and how each value changes for each unit of the amount.

        Both are float64, on the scale 0..255. This needs a fixed mask.
        """
        levels, (black, white) = images.double() * 255, self._halfway
        levels = levels.round_() if self.setup.space.levels else levels
        # An amount of 0.5 takes a value v in 0..1 to black + v * (white - black).
        return levels, 2 * (255 * black + levels * (white - black - 1))

    @cached_property
    def _halfway(self) -> Tensor:
        """`[2, 1, height, width]`: a black and a white image under the fixed mask at amount 0.5."""
        assert self._fixed is not None
        plain = torch.arange(2.0, device=self.setup.device).view(2, 1, 1, 1)
        parameters = plain.new_tensor([0.5, *self._fixed.tolist()]).expand(2, 3)
        return self.render(plain.expand(2, 1, *self.setup.shape[1:]), parameters).double()


class Fog(Weather):
    """Add patchy fog. It is thicker towards the top, where things are usually further away.

    low, high: the share of the light that is lost at an average place.
    mask: a number that fixes the patches, as a sweep needs. By default each sample has its own.
    """

    def __init__(
        self, setup: fuzzcore.Setup, *, low: Amount = 0, high: Amount = 0.45, mask: Mask = None
    ) -> None:
        super().__init__(setup, low, high, mask)
        self._patterns = Patterns((sum(size**2 for size in _OCTAVES),), setup.device)
        enlarged = []
        for octave, size in enumerate(_OCTAVES):
            impulses = torch.eye(size**2, device=setup.device).view(-1, 1, size, size)
            enlarged.append(_FADING**octave * interpolate(impulses, _FOG_GRID, mode="bicubic"))
        #: `[noise values, grid points]`. Enlarging is linear, so a product with this matrix
        #: enlarges all octaves and adds them up.
        self._clouds = torch.cat(enlarged).flatten(1)
        self._depths = torch.linspace(_FAR, _NEAR, _FOG_GRID, device=setup.device)[:, None]

    def render(self, images: Tensor, parameters: Tensor) -> Tensor:
        clouds = self._patterns.select(parameters[:, 1]).sub_(0.5) @ self._clouds
        clouds = (clouds - clouds.mean(1, keepdim=True)).view(-1, 1, _FOG_GRID, _FOG_GRID)
        # Koschmieder's law: the light that arrives falls exponentially with the fog on its way.
        arriving = per_image(1 - parameters[:, 0]).clamp(min=0) ** (clouds.exp_() * self._depths)
        veil = interpolate(1 - arriving, images.shape[2:], mode="bilinear")
        return images.lerp(images.new_tensor(_AIRLIGHT), veil)


class Rain(Weather):
    """Draw slanting streaks of rain, near and far, over a duller scene.

    low, high: the strength, where 0 is dry and 1 is a downpour.
    mask: a number that fixes the streaks, as a sweep needs. By default each sample has its own.
    """

    def __init__(
        self, setup: fuzzcore.Setup, *, low: Amount = 0, high: Amount = 0.6, mask: Mask = None
    ) -> None:
        super().__init__(setup, low, high, mask)
        _, height, width = setup.shape
        shrink = min(1, _RAIN_SIDE / min(height, width))
        self._drawn_height, drawn_width = round(height * shrink), round(width * shrink)
        self._lengths = [max(3, round(share * self._drawn_height)) for share, _, _ in _DROPS]
        shape = (len(_DROPS), self._drawn_height + max(self._lengths), drawn_width)
        self._patterns = Patterns(shape, setup.device)
        self._warp = Warp(height, width, setup.device)

    def render(self, images: Tensor, parameters: Tensor) -> Tensor:
        amounts, noise = per_image(parameters[:, 0]), self._patterns.select(parameters[:, 1])
        streaks = noise.new_zeros((len(noise), 1, self._drawn_height, noise.shape[3]))
        layers = noise.split(1, 1)
        for layer, (_, cover, opacity), length in zip(layers, _DROPS, self._lengths, strict=True):
            # A drop lies wherever the noise is low. A running sum over `length` lines, taken as
            # a difference of cumulative sums, turns each drop into a vertical streak.
            drops = (layer < amounts * cover / length).float().cumsum(2)
            trails = (drops[:, :, length:] - drops[:, :, :-length])[:, :, : self._drawn_height]
            streaks.add_(trails.clamp_(max=1), alpha=opacity)
        # Soften the ends of the streaks, and then slant them as wind would.
        streaks = avg_pool2d(streaks.clamp_(max=1), (3, 1), 1, (1, 0))
        slants = _MOST_SLANT * (2 * parameters[:, 2] - 1)
        shears = affine_matrices(parameters, (1, slants, 0), (0, 1, 0))
        streaks = self._warp.bilinear(streaks, shears, "mirror")
        dull = images.lerp(images.new_tensor(_GREY), _OVERCAST * amounts)
        return dull.lerp_(images.new_tensor(_AIRLIGHT), streaks)
