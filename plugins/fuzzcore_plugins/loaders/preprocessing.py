"""Resizing and cropping images by calling a library's own preprocessing."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import product
from typing import Any

import torch
from PIL import Image
from torch import Tensor

import fuzzcore

#: The height and width of two images that show whether the result's size depends on the image.
_PROBE_SIZES = (360, 480), (520, 300)


@dataclass(frozen=True)
class LibraryFit(fuzzcore.Fit):
    """A `Fit` that leaves all of the work to a library, since each rounds in its own way."""

    #: Maps an image, as uint8 levels or as floats in 0..1, to the pixels that the model gets
    #: before they are normalised. Both are `[channels, height, width]`, and in RGB order.
    preprocess: Callable[[Tensor], Tensor] = field(kw_only=True, repr=False)
    channels: int = field(kw_only=True)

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
        """Search for the smallest image of noise whose middle the library returns unchanged."""
        for height, width in _sizes_from(*shape):
            image = _noise(self.channels, height, width)
            pixels = self.preprocess(image)
            spare = height - shape[0], width - shape[1]
            for top, left in product(*({each // 2, (each + 1) // 2} for each in spare)):
                if pixels.equal(image[:, top : top + shape[0], left : left + shape[1]]):
                    return fuzzcore.Frame(height, width, top, left)
        return fuzzcore.Frame(0, 0)


def to_pillow(image: Tensor, channels: int) -> Image.Image:
    """Return a grey or RGB image as a library's users would open it, for a model's `channels`."""
    levels = (image * 255).round().byte() if image.is_floating_point() else image
    array = levels.permute(1, 2, 0).squeeze(2).contiguous().numpy()
    return Image.fromarray(array).convert("L" if channels == 1 else "RGB")


def _noise(channels: int, height: int, width: int) -> Tensor:
    shape = channels, height, width
    return torch.randint(256, shape, generator=torch.Generator(), dtype=torch.uint8, device="cpu")


def _sizes_from(height: int, width: int) -> Iterator[tuple[int, int]]:
    """Yield sizes of about these proportions, from this size to one that is two thirds larger."""
    for taller in range(height, 5 * height // 3 + 1):
        wider = round(width * taller / height)
        for other in [wider] if height == width else range(max(width, wider - 2), wider + 3):
            yield taller, other
