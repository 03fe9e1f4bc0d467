"""Uneven light: a cast shadow, and the glare of a lamp or of the sun."""

import math
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

import fuzzcore
from fuzzcore_plugins.mutators.transformations.amounts import Amount
from fuzzcore_plugins.mutators.transformations.corruption import Corruption
from fuzzcore_plugins.mutators.transformations.label_changes import square_covers
from fuzzcore_plugins.mutators.transformations.patterns import Patterns, per_image
from fuzzcore_plugins.mutators.transformations.textures import Array, Texture, window_size

# All lengths in this file are shares of the image's shorter side.

#: The least and the greatest width of a shadow, and the width of its soft edge.
_NARROWEST, _WIDEST, _PENUMBRA = 0.35, 0.9, 0.035
#: A shadow's edge lies at most this far from the image's centre.
_MOST_OFFSET = 0.15
#: The height and the length of each wave that makes a shadow's edges uneven.
_WAVES = ((0.035, 0.9), (0.008, 0.23))

#: A glare's source lies this share of the way from the image's centre to its edge, or further out.
#: Nearer to the centre it would hide the object, and could turn a 3 into an 8.
_INNERMOST = 0.75
#: The radius and the strength of a glare's white core, and of the halo around that.
_GLOWS = ((0.11, 7.0), (0.55, 1.5))
#: The number of rays, their width, their length and their strength.
_RAYS, _RAY_WIDTH, _RAY_LENGTH, _RAY_STRENGTH = 14, 0.012, 0.3, 2.2
#: The strength of a glare in red, green and blue.
_SUNLIGHT = (1.1, 1.0, 0.8)
#: A stronger light leaves less than a tenth of the contrast.
_BLINDING = math.log(10)


class Shadow(Corruption):
    """Cast a shadow across the image, as a tree or a building does.

    low, high: the share of the light that is lost in the shadow.
    """

    possible = (0, 1)

    def __init__(self, setup: fuzzcore.Setup, *, low: Amount = 0, high: Amount = 0.7) -> None:
        super().__init__(setup, low, high)

    @cached_property
    def _choices(self) -> Patterns:
        """The numbers that choose a shadow's offset, its width and the phase of its waves."""
        return Patterns((3,), self.setup.device)

    def render(self, images: Tensor, parameters: Tensor) -> Tensor:
        side = min(images.shape[2:])
        y, x = (
            (torch.arange(size, device=images.device) - (size - 1) / 2) / side
            for size in images.shape[2:]
        )
        angles = 2 * math.pi * parameters[:, 1:2]
        offsets, widths, phases = self._choices.select(parameters[:, 2]).split(1, 1)
        half_widths = (_NARROWEST + (_WIDEST - _NARROWEST) * widths) / 2
        middles = half_widths + _MOST_OFFSET * (2 * offsets - 1)
        # The distance from the shadow's middle line is the sum of a part for each axis.
        across = angles.cos() * x + angles.sin() * _waves(x, phases) - middles
        down = angles.sin() * y + angles.cos() * _waves(y, phases)
        distances = (across[:, None, None, :] + down[:, None, :, None]).abs_()
        outside = distances.sub_(half_widths[:, :, None, None]).div_(max(_PENUMBRA, 1 / side))
        shade: Tensor = outside.sub_(0.5).clamp_(-1, 0)
        return images * shade.mul_(per_image(parameters[:, 0])).add_(1)


def _waves(places: Tensor, phases: Tensor) -> Tensor:
    """Return `[rows, places]` heights of an uneven line, for `[rows, 1]` numbers in 0..1."""
    waves = [height * (2 * math.pi * (places + phases) / length).sin() for height, length in _WAVES]
    return waves[0] + waves[1]


class Glare(Corruption):
    """Shine a bright light into the lens from a random place near the edge, with a halo and rays.

    low, high: the strength, where 1 washes out much of the image.
    """

    possible = (0, 1)

    def __init__(self, setup: fuzzcore.Setup, *, low: Amount = 0, high: Amount = 0.6) -> None:
        super().__init__(setup, low, high)

    @cached_property
    def _light(self) -> Texture:
        """The light at full strength. Its source is in the middle, and a window moves it."""
        size = window_size(self.setup.shape)
        y, x = np.ix_(*((np.arange(2 * n) - n + 0.5) / min(size) for n in size))
        light = self._light_at(x, y)
        return Texture(light[None].astype(np.float32), self.setup.shape, self.setup.device)

    @cached_property
    def _rings(self) -> Array:
        """The mean light at full strength, at each whole number of pixels from the source."""
        side = min(self.setup.shape[1:])
        radii, angles = np.ix_(np.arange(side) / side, np.radians(np.arange(360)))
        return np.asarray(self._light_at(radii * np.cos(angles), radii * np.sin(angles)).mean(1))

    def _light_at(self, x: Array, y: Array) -> Array:
        radii, rng = np.hypot(x, y), np.random.default_rng(0)
        light: Array = np.zeros_like(radii)
        for radius, strength in _GLOWS:
            light += strength / (1 + (radii / radius) ** 2) ** 1.5
        # A ray that is thinner than a pixel is spread over a pixel, and is fainter for it.
        width = math.hypot(_RAY_WIDTH, 0.5 / min(window_size(self.setup.shape)))
        for ray in range(_RAYS):
            angle = 2 * math.pi * (ray + 0.3) / _RAYS
            along = x * math.cos(angle) + y * math.sin(angle)
            aside = y * math.cos(angle) - x * math.sin(angle)
            fading = (aside / width) ** 2 + radii / (_RAY_LENGTH * rng.uniform(0.4, 1))
            light += _RAY_STRENGTH * _RAY_WIDTH / width * np.exp(-fading) * (along > 0)
        return light

    def render(self, images: Tensor, parameters: Tensor) -> Tensor:
        light = self._light.enlarged(self._light.select(0, _window_places(parameters)))
        light.mul_(per_image(-parameters[:, 0]))
        if images.shape[1] == len(_SUNLIGHT):
            light = light * light.new_tensor(_SUNLIGHT)[:, None, None]
        # Each value nears white exponentially, as on film, so that the core has no hard edge.
        return (images - 1).mul_(light.exp_()).add_(1)

    def covers(self, notes: Tensor) -> Tensor:
        """Return the square around the white core, in which nothing can be made out."""
        _, height, width = self.setup.shape
        radii = (notes[:, :1] * notes.new_tensor(self._rings) > _BLINDING).sum(1)
        sources = (1 - _window_places(notes)) * notes.new_tensor([width, height])
        return square_covers(sources - radii[:, None], 2 * radii)


def _window_places(parameters: Tensor) -> Tensor:
    """Return `[rows, 2]` places in a glare's texture. The source moves the other way."""
    angles = 2 * math.pi * parameters[:, 1:2]
    directions = torch.cat([angles.cos(), angles.sin()], 1)
    on_edge = directions / directions.abs().amax(1, keepdim=True)
    return 0.5 + on_edge * (_INNERMOST + (1 - _INNERMOST) * parameters[:, 2:]) / 2
