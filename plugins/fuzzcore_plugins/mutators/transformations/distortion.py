"""Transformations that displace each pixel by a random field."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import grid_sample

from fuzzcore_plugins.mutators.transformations.corruption import SizedCorruption
from fuzzcore_plugins.mutators.transformations.label_changes import edge_shifts
from fuzzcore_plugins.mutators.transformations.patterns import per_image
from fuzzcore_plugins.mutators.transformations.textures import Texture, smooth_noise, tile_side


class Distortion(SizedCorruption):
    """A corruption whose amount is the root mean square of the pixels' displacements."""

    #: The distance over which the displacement changes, as a share of the shorter side.
    ripple: float

    @cached_property
    def _field(self) -> Texture:
        """The displacements across and down, with a root mean square length of 1."""
        side, rng = tile_side(self.setup.shape), np.random.default_rng(0)
        tile = np.stack([smooth_noise(side, self.ripple / 2, rng) * 0.5**0.5 for _ in range(2)])
        return Texture.repeating(tile, self.setup.shape, self.setup.device)

    def render(self, images: Tensor, parameters: Tensor) -> Tensor:
        height, width = images.shape[2:]
        lengths, sources = per_image(parameters[:, 0]) * min(height, width), []
        for axis, size in enumerate((width, height)):
            # In the coordinates of grid_sample, an image spans -1..1.
            places = (2 * torch.arange(size, device=images.device) + 1) / size - 1
            shifts = self._field.enlarged(self._field.select(axis, parameters[:, 1:]))
            sources.append(
                shifts.mul_(lengths * 2 / size).add_(places[:, None] if axis else places)
            )
        grid = torch.cat(sources, 1).permute(0, 2, 3, 1)
        return grid_sample(images, grid, padding_mode="border", align_corners=False)

    def _furthest(self, notes: Tensor) -> Tensor:
        """Return `[rows]`: the most pixels by which each row's field moves a point on an axis."""
        across, down = (self._field.select(axis, notes[:, 1:]).abs_() for axis in (0, 1))
        return across.maximum(down).amax((1, 2, 3)) * notes[:, 0] * min(self.setup.shape[1:])


class Glass(Distortion):
    """Scatter the pixels among their neighbours, as frosted glass does.

    low, high: the typical distance by which a pixel is scattered, as a share of the shorter side.
      By default up to 1%, and at least 0.6 pixels.
    """

    # Neighbouring pixels go in unrelated directions. So, as under a blur, no object moves.
    ripple = 0.003

    usual = 0.01, 0.6

    def displacement(self, notes: Tensor) -> Tensor | None:
        return edge_shifts(self.setup, self._furthest(notes))


class Elastic(Distortion):
    """Bend the image smoothly, as if it were printed on rubber or seen through hot air.

    low, high: the typical distance by which a point moves, as a share of the shorter side.
      By default up to 2%, and at least 0.75 pixels.
    """

    ripple = 0.05
    # Whole parts of an object move, and no matrix can say where to.
    geometric = True

    usual = 0.02, 0.75

    def displacement(self, notes: Tensor) -> Tensor:
        return self._furthest(notes)
