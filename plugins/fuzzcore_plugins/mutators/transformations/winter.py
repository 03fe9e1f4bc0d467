"""Snow and frost."""

from abc import abstractmethod
from functools import cached_property

import numpy as np
from torch import Tensor

import fuzzcore
from fuzzcore_plugins.mutators.transformations.amounts import Amount
from fuzzcore_plugins.mutators.transformations.corruption import Corruption
from fuzzcore_plugins.mutators.transformations.patterns import per_image
from fuzzcore_plugins.mutators.transformations.textures import Array, Texture, tile_side
from fuzzcore_plugins.mutators.transformations.warp import opencv
from fuzzcore_plugins.mutators.transformations.winter_tiles import STAGES, frost_tile, snow_tile


class Overlay(Corruption):
    """A corruption that covers the image with one colour, through a mask that grows in stages."""

    possible = (0, 1)
    #: The red, green and blue of the cover. Images with other channels get the mean.
    colour: tuple[float, float, float]

    @abstractmethod
    def tile(self) -> Array:
        """Return `[1 + STAGES, side, side]` uint8 opacities, at even steps from amount 0 to 1."""

    @cached_property
    def _masks(self) -> Texture:
        cv2, size = opencv(), (tile_side(self.setup.shape),) * 2
        stages = [cv2.resize(stage, size, interpolation=cv2.INTER_AREA) for stage in self.tile()]
        return Texture.repeating(np.stack(stages), self.setup.shape, self.setup.device)

    def render(self, images: Tensor, parameters: Tensor) -> Tensor:
        progress = parameters[:, 0] * STAGES
        stages = progress.long().clamp_(max=STAGES - 1)
        before, after = (self._masks.select(stages + step, parameters[:, 1:]) for step in (0, 1))
        opacity = after.sub_(before).mul_(per_image(progress - stages)).add_(before).div_(255)
        colour = images.new_tensor(self.colour)[:, None, None]
        if images.shape[1] != len(colour):
            colour = colour.mean()
        return (colour - images).mul_(self._masks.enlarged(opacity)).add_(images)


class Snow(Overlay):
    """Draw falling snowflakes, near and far, over a paler scene.

    low, high: the strength, where 0 is clear and 1 is a blizzard.
    """

    colour = (0.98, 0.99, 1.0)

    def __init__(self, setup: fuzzcore.Setup, *, low: Amount = 0, high: Amount = 0.6) -> None:
        super().__init__(setup, low, high)

    def tile(self) -> Array:
        return snow_tile()


class Frost(Overlay):
    """Grow patches of rime and feathers of ice on a window in front of the scene.

    low, high: the strength, where 0 is clear and 1 is nearly frozen over.
    """

    colour = (0.86, 0.93, 1.0)

    def __init__(self, setup: fuzzcore.Setup, *, low: Amount = 0, high: Amount = 0.6) -> None:
        super().__init__(setup, low, high)

    def tile(self) -> Array:
        return frost_tile()
