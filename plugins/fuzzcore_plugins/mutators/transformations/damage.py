"""Transformations that hide or disturb some of the pixels."""

from collections.abc import Sequence
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

import fuzzcore
from fuzzcore_plugins.mutators.transformations.amounts import Amount, Length, sizes
from fuzzcore_plugins.mutators.transformations.patterns import Patterns, per_image


def place_squares(sides: Tensor, shape: tuple[int, ...], chances: Tensor) -> Tensor:
    """`[rows, 2]`: the left and top of squares that lie wholly inside, from numbers in 0..1."""
    room = chances.new_tensor([shape[2], shape[1]]) - sides[:, None]
    return (chances * (room + 1)).floor_().minimum(room)


def square_masks(sides: Tensor, corners: Tensor, shape: tuple[int, ...]) -> Tensor:
    """`[rows, 1, height, width]` bool."""

    def inside(starts: Tensor, size: int) -> Tensor:
        places = torch.arange(size, device=starts.device) - starts[:, None]
        return (places >= 0) & (places < sides[:, None])

    across, down = inside(corners[:, 0], shape[2]), inside(corners[:, 1], shape[1])
    return down[:, None, :, None] & across[:, None, None, :]


class Occlude(fuzzcore.Transformation):
    """Cover a square at a random place.

    low, high: its side, in pixels or, below 1 or with %, as a share of the shorter side.
    fill: its value; 0 is black.
    """

    unit = " px"
    possible = (0, torch.inf)

    def __init__(
        self,
        setup: fuzzcore.Setup,
        *,
        low: Length | None = None,
        high: Length = 0.125,
        fill: Annotated[float, Field(ge=0, le=1)] = 0,
    ) -> None:
        setup.require_images()
        super().__init__(setup, *sizes(low, high, setup.shape, least=1), grain=1)
        self._fill = fill

    def critical(self, image: Tensor) -> Tensor:
        _, height, width = self.setup.shape
        places = torch.arange(max(height, width) + 1, device=image.device).float()
        cases = torch.cartesian_prod(self.every_amount(), places, places)
        return cases[(cases[:, 0] + cases[:, 1] <= width) & (cases[:, 0] + cases[:, 2] <= height)]

    def draw(self, rows: int, rng: torch.Generator) -> Tensor:
        parameters = super().draw(rows, rng)
        parameters[:, 1:] = place_squares(parameters[:, 0], self.setup.shape, parameters[:, 1:])
        return parameters

    def apply(self, images: Tensor, parameters: Tensor) -> Tensor:
        masks = square_masks(parameters[:, 0], parameters[:, 1:], self.setup.shape)
        return images.masked_fill(masks, self._fill)

    def describe(self, notes: Sequence[float]) -> str:
        return f"{super().describe(notes)} at x={notes[1]:g} y={notes[2]:g}"


class Noise(fuzzcore.Transformation):
    """Add Gaussian noise to every value, as a sensor does in poor light.

    low, high: its standard deviation, in 0..1.
    """

    possible = (0, 1)
    additive = True

    def __init__(self, setup: fuzzcore.Setup, *, low: Amount = 0, high: Amount = 0.05) -> None:
        super().__init__(setup, low, high)
        self._patterns = Patterns(setup.shape, setup.device, normal=True)

    def apply(self, images: Tensor, parameters: Tensor) -> Tensor:
        noise = self._patterns(parameters[:, 1]).mul_(per_image(parameters[:, 0]))
        return noise.add_(images).clamp_(0, 1)


class Pixels(fuzzcore.Transformation):
    """Set a few values at random, like faulty pixels of a sensor.

    low, high: how many; by default up to 1% of them.
    """

    verb = "pixels"
    additive = True
    possible = (0, torch.inf)

    def __init__(self, setup: fuzzcore.Setup, *, low: int = 1, high: int | None = None) -> None:
        high = max(low, setup.space.size // 100) if high is None else high
        self.possible = (0, setup.space.size)
        super().__init__(setup, low, high, grain=1)
        self._patterns = Patterns((2, max(1, high)), setup.device)

    def apply(self, images: Tensor, parameters: Tensor) -> Tensor:
        places, values = self._patterns(parameters[:, 1]).unbind(1)
        size, turns = self.setup.space.size, torch.arange(places.shape[1], device=images.device)
        # Those beyond a row's count go to a spare column. The greater of two at one place wins.
        places = (places * size).long().clamp_(max=size - 1).where(turns < parameters[:, :1], size)
        padded = torch.nn.functional.pad(images.flatten(1), (0, 1))
        padded.scatter_reduce_(1, places, values, "amax", include_self=False)
        return padded[:, :size].reshape(images.shape)
