"""Transformations that hide or disturb some of the pixels."""

from collections.abc import Sequence
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

import fuzzcore
from fuzzcore_plugins.mutators.transformations.amounts import Amount, Length, size_range
from fuzzcore_plugins.mutators.transformations.label_changes import square_covers
from fuzzcore_plugins.mutators.transformations.patterns import Patterns, per_image


def place_squares(sides: Tensor, shape: tuple[int, ...], uniform: Tensor) -> Tensor:
    """Place squares with `[rows]` sides wholly inside an image, by `[rows, 2]` numbers in 0..1.

    Returns `[rows, 2]` corners: the left and the top of each square.
    """
    room = uniform.new_tensor([shape[2], shape[1]]) - sides[:, None]
    return (uniform * (room + 1)).floor_().minimum(room)


def square_masks(sides: Tensor, corners: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Return `[rows, 1, height, width]` bool: the pixels inside each row's square."""

    def inside(starts: Tensor, size: int) -> Tensor:
        offsets = torch.arange(size, device=starts.device) - starts[:, None]
        return (offsets >= 0) & (offsets < sides[:, None])

    across, down = inside(corners[:, 0], shape[2]), inside(corners[:, 1], shape[1])
    return down[:, None, :, None] & across[:, None, None, :]


class Occlude(fuzzcore.Transformation):
    """Cover a square at a random place.

    low, high: the square's side, in pixels or, if below 1 or with %, as a share of the image's
      shorter side.
    fill: the square's value. 0 is black.
    """

    unit = " px"
    possible = (0, torch.inf)
    any_task = True

    def __init__(
        self,
        setup: fuzzcore.Setup,
        *,
        low: Length | None = None,
        high: Length = 0.125,
        fill: Annotated[float, Field(ge=0, le=1)] = 0,
    ) -> None:
        setup.require_images()
        first, last = size_range(low, high, setup.shape, least=1)
        super().__init__(setup, first, last, grain=1)
        self._fill = fill

    def critical(self, image: Tensor) -> Tensor:
        _, height, width = self.setup.shape
        starts = torch.arange(max(height, width) + 1, device=image.device).float()
        cases = torch.cartesian_prod(self.every_amount(), starts, starts)
        return cases[(cases[:, 0] + cases[:, 1] <= width) & (cases[:, 0] + cases[:, 2] <= height)]

    def draw(self, rows: int, rng: torch.Generator) -> Tensor:
        """Draw each square's side, left and top."""
        parameters = super().draw(rows, rng)
        parameters[:, 1:] = place_squares(parameters[:, 0], self.setup.shape, parameters[:, 1:])
        return parameters

    def at_amount(self, parameters: Tensor, amount: float) -> Tensor:
        """Resize each square about its centre, and keep it inside the image."""
        _, height, width = self.setup.shape
        changed = super().at_amount(parameters, amount)
        corners = (parameters[:, 1:] + (parameters[:, :1] - amount) / 2).floor_()
        changed[:, 1:] = corners.minimum(corners.new_tensor([width, height]) - amount).clamp_(min=0)
        return changed

    def apply(self, images: Tensor, parameters: Tensor) -> Tensor:
        masks = square_masks(parameters[:, 0], parameters[:, 1:], self.setup.shape)
        return images.masked_fill(masks, self._fill)

    def covers(self, notes: Tensor) -> Tensor:
        return square_covers(notes[:, 1:], notes[:, 0])

    def describe(self, notes: Sequence[float]) -> str:
        return f"{super().describe(notes)} at x={notes[1]:g} y={notes[2]:g}"


class Noise(fuzzcore.Transformation):
    """Add Gaussian noise to every value, as a sensor does in poor light.

    low, high: the noise's standard deviation, on the 0..1 scale.
    """

    possible = (0, 1)
    additive = any_task = True

    def __init__(self, setup: fuzzcore.Setup, *, low: Amount = 0, high: Amount = 0.05) -> None:
        super().__init__(setup, low, high)
        self._patterns = Patterns(setup.shape, setup.device, normal=True)

    def apply(self, images: Tensor, parameters: Tensor) -> Tensor:
        noise = self._patterns.select(parameters[:, 1]).mul_(per_image(parameters[:, 0]))
        return noise.add_(images).clamp_(0, 1)


class Pixels(fuzzcore.Transformation):
    """Replace a few randomly chosen values with random ones, like faulty pixels of a sensor.

    low, high: the number of values to replace. By default it is up to 1% of the image's values.
    """

    additive = any_task = True

    def __init__(self, setup: fuzzcore.Setup, *, low: int = 1, high: int | None = None) -> None:
        high = max(low, setup.space.size // 100) if high is None else high
        self.possible = (0, setup.space.size)
        super().__init__(setup, low, high, grain=1)
        self._patterns = Patterns((2, max(1, high)), setup.device)

    def apply(self, images: Tensor, parameters: Tensor) -> Tensor:
        # A pattern has `high` positions and values, and each row uses as many as its amount says.
        positions, values = self._patterns.select(parameters[:, 1]).unbind(1)
        size = self.setup.space.size
        is_used = torch.arange(positions.shape[1], device=images.device) < parameters[:, :1]
        # Unused values go to a spare column. If two values have one position, the greater wins.
        positions = (positions * size).long().clamp_(max=size - 1).where(is_used, size)
        padded = torch.nn.functional.pad(images.flatten(1), (0, 1))
        padded.scatter_reduce_(1, positions, values, "amax", include_self=False)
        return padded[:, :size].reshape(images.shape)
