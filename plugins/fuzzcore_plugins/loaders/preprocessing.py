"""Resizing and cropping images by calling a library's own preprocessing."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import product
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

import fuzzcore

#: The height and width of two images that show whether the result's size depends on the image.
_PROBE_SIZES = (360, 480), (520, 300)
#: Rounding may move a resized ramp by this many levels.
_MOST_ERROR = 2


@dataclass(frozen=True)
class LibraryFit(fuzzcore.Fit):
    """A `Fit` that leaves all of the work to a library, since each rounds in its own way."""

    #: Maps an image, as uint8 levels or as floats in 0..1, to the pixels that the model gets
    #: before they are normalised. Both are `[channels, height, width]`, and in RGB order.
    preprocess: Callable[[Tensor], Tensor] = field(kw_only=True, repr=False)
    channels: int = field(kw_only=True)
    drops_alpha = True

    @classmethod
    def of(cls, preprocess: Callable[[Tensor], Tensor], channels: int, method: Any) -> "LibraryFit":
        """Return the fit for this function. `method` is what --size and --resize will use."""
        one, other = (preprocess(_noise(channels, *size)).shape[1:] for size in _PROBE_SIZES)
        crop = (one[0], one[1]) if one == other else None
        return cls(crop=crop, method=method, preprocess=preprocess, channels=channels)

    def __bool__(self) -> bool:
        return True

    def __call__(self, image: Tensor, name: object) -> Tensor:
        # The library may scale the shorter side up, and a thin image would then fill the memory.
        side, (shorter, longer) = max(self.result or _PROBE_SIZES[0]), sorted(image.shape[1:])
        fuzzcore.SeedOptions.check_size((1, self.channels, side, side * longer // shorter), 1, name)
        if len(image) != self.channels and {len(image), self.channels} != {1, 3}:
            raise fuzzcore.InputError(
                f"{name} has {len(image)} channels, and the model takes {self.channels}.",
                "Pass seeds with the model's channels.",
            )
        return self.preprocess(image)

    def frame(self, shape: tuple[int, int]) -> fuzzcore.Frame:
        """Search for an image of noise whose middle the library returns unchanged."""
        for height, width in self._likely_sizes(shape):
            image = _noise(self.channels, height, width)
            pixels = self.preprocess(image)
            spare = height - shape[0], width - shape[1]
            for top, left in product(*({each // 2, (each + 1) // 2} for each in spare)):
                if pixels.equal(image[:, top : top + shape[0], left : left + shape[1]]):
                    return fuzzcore.Frame(height, width, top, left)
        return fuzzcore.Frame(0, 0)

    def _likely_sizes(self, shape: tuple[int, int]) -> Iterator[tuple[int, int]]:
        """Yield the sizes to which the library may resize an image before it crops it."""
        yield shape
        for probe in dict.fromkeys([(2 * max(shape),) * 2, (2 * shape[0], 2 * shape[1])]):
            height, width = (self._resized_length(probe, axis) for axis in (0, 1))
            for taller, wider in product((0, -1, 1), repeat=2):
                size = height + taller, width + wider
                if all(
                    side <= length <= 4 * side for side, length in zip(shape, size, strict=True)
                ):
                    yield size

    def _resized_length(self, size: tuple[int, ...], axis: int) -> int:
        """Measure the length to which one axis is resized, by what becomes of a ramp's slope."""
        line = self._ramp(size, axis)
        slope = np.polyfit(np.arange(len(line)), line, 1)[0]
        return round(255 / slope) if slope > 0 else 0

    def _ramp(self, size: tuple[int, ...], axis: int) -> NDArray[Any]:
        """Return what the library makes of levels that rise from 0 to 255 along one axis."""
        ramp = torch.linspace(0.5, size[axis] - 0.5, size[axis], device="cpu") * 255 / size[axis]
        image = ramp.round().byte().unsqueeze(1 - axis).expand(self.channels, *size)
        pixels = self.preprocess(image)[0]
        return pixels.select(1 - axis, pixels.shape[1 - axis] // 2).numpy()


@dataclass(frozen=True)
class PlacingFit(LibraryFit):
    """A `LibraryFit` that measures where each image lies, so that boxes and masks can follow it.

    Measuring runs the library twice for each size of image, which a classifier is spared.
    """

    _known: dict[tuple[int, int], fuzzcore.Placement | None] = field(
        default_factory=dict, kw_only=True, repr=False, compare=False
    )

    def place(self, source: tuple[int, int]) -> fuzzcore.Placement | None:
        if source not in self._known:
            rows, columns = (_span(self._ramp(source, axis), source[axis]) for axis in (0, 1))
            self._known[source] = None
            if rows and columns:
                resized, shape, corner = zip(rows, columns, strict=True)
                self._known[source] = fuzzcore.Placement(source, resized, shape, *corner)
        return self._known[source]


class PaddingFit(PlacingFit):
    """A `PlacingFit` for a library whose results differ in size."""

    pads = True


def _span(line: NDArray[Any], source: int) -> tuple[int, int, int] | None:
    """Return an axis's length after resizing, its final length, and where the image begins on it.

    `line` is what became of a ramp of `source` pixels. Return None if it was not just resized and
    cropped, as when the library pads it.
    """
    length, centres = len(line), np.arange(len(line)) + 0.5
    inner = slice(length // 10, length - length // 10)  # Resampling bends the ends.
    slope, start = np.polyfit(centres[inner], line[inner], 1)
    if slope <= 0 or np.abs(line - start - slope * centres).max() > _MOST_ERROR + 255 / source:
        return None
    resized = round(255 / slope)
    offset = round(length / 2 - (start + slope * length / 2) * resized / 255)
    if abs(resized - length) <= max(1, length / 500) and abs(offset) <= max(1, length / 500):
        return length, length, 0
    return (resized, length, offset) if length - resized - 1 <= offset <= 1 else None


def to_pillow(image: Tensor, channels: int) -> Image.Image:
    """Return a grey or RGB image as a library's users would open it, for a model's `channels`."""
    levels = (image * 255).round().byte() if image.is_floating_point() else image
    array = levels.permute(1, 2, 0).squeeze(2).contiguous().numpy()
    return Image.fromarray(array).convert("L" if channels == 1 else "RGB")


def _noise(channels: int, height: int, width: int) -> Tensor:
    shape = channels, height, width
    return torch.randint(256, shape, generator=torch.Generator(), dtype=torch.uint8, device="cpu")
