"""Fog and rain."""

from abc import abstractmethod
from functools import cached_property
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import avg_pool2d, interpolate

import fuzzcore
from fuzzcore_plugins.mutators.transformations.amounts import Amount
from fuzzcore_plugins.mutators.transformations.critical import (
    level_changes,
    one_in_each,
    require_levels,
)
from fuzzcore_plugins.mutators.transformations.patterns import Patterns, per_image
from fuzzcore_plugins.mutators.transformations.warp import Warp

Mask = Annotated[int, Field(ge=0, lt=2**32)] | None

#: The brightness of the light that fog and raindrops scatter.
_AIRLIGHT = 0.85
#: Fog is drawn on a grid of this size, from noise of these sizes, each weaker than the last.
_FOG_GRID, _OCTAVES, _FADING = 32, (3, 6, 12, 24), 0.55
#: How deep the scene is taken to be at the top and at the bottom.
_FAR, _NEAR = 1.35, 0.65

#: On a larger image, rain is drawn at this size and enlarged, so that its streaks grow too.
_RAIN_SIDE = 320
#: For far and near drops: a streak's length as a share of the side, the share of the image that
#: streaks cover in the heaviest rain, and their opacity.
_DROPS = ((0.06, 0.16, 0.35), (0.14, 0.06, 0.7))
_MOST_SLANT = 0.35
#: In the heaviest rain, the scene moves this far towards this grey.
_OVERCAST, _GREY = 0.35, 0.3


def _impulses(size: int, device: torch.device) -> Tensor:
    return torch.eye(size**2, device=device).view(-1, 1, size, size)


class Weather(fuzzcore.Transformation):
    """With a fixed mask, the amount blends the image evenly towards one picture."""

    possible = (0, 1)

    def __init__(self, setup: fuzzcore.Setup, low: float, high: float, mask: int | None) -> None:
        super().__init__(setup, low, high)
        self._chances = None
        if mask is not None:
            self.limits += f" with mask {mask}"
            self._chances = torch.rand(
                2, generator=torch.Generator().manual_seed(mask), device="cpu"
            )

    @abstractmethod
    def drawn(self, images: Tensor, parameters: Tensor) -> Tensor:
        """With a mask of its own for each row."""

    def apply(self, images: Tensor, parameters: Tensor) -> Tensor:
        if self._chances is None:
            return self.drawn(images, parameters)
        levels, slopes = self._line(images)
        blended = slopes.mul_(per_image(parameters[:, 0])).add_(levels).clamp_(0, 255)
        return (blended.round_() if self.setup.space.levels else blended).float().div_(255)

    def critical(self, image: Tensor) -> Tensor:
        if self._chances is None:
            raise ValueError(f"its mask is random. Fix one, as in {self.verb}:mask=1.")
        require_levels(self.setup)
        levels, slopes = (tensor.flatten() for tensor in self._line(image[None]))
        return one_in_each(
            level_changes(levels, slopes, self.low, self.high), self.low, self.high, 0
        )

    def _line(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """In float64 levels: the images, and how they change for an amount of 1."""
        levels, (black, white) = images.double() * 255, self._halfway
        levels = levels.round_() if self.setup.space.levels else levels
        return levels, 2 * (255 * black + levels * (white - black - 1))

    @cached_property
    def _halfway(self) -> Tensor:
        """What an amount of 0.5 makes of a black image and of a white one."""
        assert self._chances is not None
        plain = torch.arange(2.0, device=self.setup.device).view(2, 1, 1, 1)
        parameters = plain.new_tensor([0.5, *self._chances.tolist()]).expand(2, 3)
        drawn = self.drawn(plain.expand(2, 1, *self.setup.shape[1:]), parameters)
        return drawn.double()


class Fog(Weather):
    """Veil the image in patchy fog, thicker towards the top, where things are usually further away.

    low, high: the share of the light that is lost at an average place.
    mask: a number that fixes the patches, as a sweep needs. By default each sample has its own.
    """

    def __init__(
        self, setup: fuzzcore.Setup, *, low: Amount = 0, high: Amount = 0.45, mask: Mask = None
    ) -> None:
        super().__init__(setup, low, high, mask)
        self._patterns = Patterns((sum(size**2 for size in _OCTAVES),), setup.device)
        # Enlarging is linear, so all the octaves together are one matrix product.
        enlarged = [
            _FADING**octave * interpolate(_impulses(size, setup.device), _FOG_GRID, mode="bicubic")
            for octave, size in enumerate(_OCTAVES)
        ]
        self._clouds = torch.cat(enlarged).flatten(1)
        self._depths = torch.linspace(_FAR, _NEAR, _FOG_GRID, device=setup.device)[:, None]

    def drawn(self, images: Tensor, parameters: Tensor) -> Tensor:
        clouds = self._patterns(parameters[:, 1]).sub_(0.5) @ self._clouds
        clouds = (clouds - clouds.mean(1, keepdim=True)).view(-1, 1, _FOG_GRID, _FOG_GRID)
        # Koschmieder's law: the light that arrives falls exponentially with the fog on its way.
        arriving = per_image(1 - parameters[:, 0]).clamp(min=0) ** (clouds.exp_() * self._depths)
        veil = interpolate(1 - arriving, images.shape[2:], mode="bilinear")
        return images.lerp(images.new_tensor(_AIRLIGHT), veil)


class Rain(Weather):
    """Draw slanting streaks of rain, near and far, over a duller scene.

    low, high: from 0, dry, to 1, a downpour.
    mask: a number that fixes the streaks, as a sweep needs. By default each sample has its own.
    """

    def __init__(
        self, setup: fuzzcore.Setup, *, low: Amount = 0, high: Amount = 0.6, mask: Mask = None
    ) -> None:
        super().__init__(setup, low, high, mask)
        _, height, width = setup.shape
        shrink = min(1, _RAIN_SIDE / min(height, width))
        self._height, width_drawn = round(height * shrink), round(width * shrink)
        self._lengths = [max(3, round(share * self._height)) for share, _, _ in _DROPS]
        drawn = (len(_DROPS), self._height + max(self._lengths), width_drawn)
        self._patterns = Patterns(drawn, setup.device)
        self._warp = Warp(height, width, setup.device)

    def drawn(self, images: Tensor, parameters: Tensor) -> Tensor:
        amounts, noise = per_image(parameters[:, 0]), self._patterns(parameters[:, 1])
        streaks = noise.new_zeros((len(noise), 1, self._height, noise.shape[3]))
        for layer, (_, cover, opacity), length in zip(
            noise.split(1, 1), _DROPS, self._lengths, strict=True
        ):
            fallen = (layer < amounts * cover / length).float().cumsum(2)
            trails = (fallen[:, :, length:] - fallen[:, :, :-length])[:, :, : self._height]
            streaks.add_(trails.clamp_(max=1), alpha=opacity)
        # Soft ends, and then the wind.
        streaks = avg_pool2d(streaks.clamp_(max=1), (3, 1), 1, (1, 0))
        slants = _MOST_SLANT * (2 * parameters[:, 2] - 1)
        streaks = self._warp(streaks, (1, slants, 0, 0, 1, 0), "mirror")
        dull = images.lerp(images.new_tensor(_GREY), _OVERCAST * amounts)
        return dull.lerp_(images.new_tensor(_AIRLIGHT), streaks)
