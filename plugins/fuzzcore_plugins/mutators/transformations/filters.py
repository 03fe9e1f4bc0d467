"""Transformations that mix each pixel with its neighbours. OpenCV does the work, on the CPU."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from functools import cache, cached_property
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

import fuzzcore
from fuzzcore_plugins.mutators.transformations.amounts import Length, sizes
from fuzzcore_plugins.mutators.transformations.opencv import opencv

Array = NDArray[Any]

_BLURS = ("box", "gaussian", "bilateral")
#: DeepTest's spread for the bilateral filter: in levels, and in pixels.
_BILATERAL_SIGMA = 75
_ANGLES = 12
_BEST_QUALITY = 100


def _to_host(images: Tensor, as_levels: bool) -> Array:
    """`[images, height, width, channels]`. Unless there are three, each channel is an image."""
    if images.shape[1] != 3:
        images = images.flatten(0, 1)[:, None]
    if as_levels:
        images = (images * 255).round_().short().byte()  # faster than directly
    return images.cpu().numpy().transpose(0, 2, 3, 1)


def _from_host(arrays: Array, like: Tensor) -> Tensor:
    images = torch.from_numpy(arrays).to(like.device).permute(0, 3, 1, 2).reshape(like.shape)
    return images if images.is_floating_point() else images.float().div_(255)


class Filter(fuzzcore.Transformation):
    """Its parameters are the kernel's size, and a variant. A size of 1 changes nothing."""

    unit = " px"
    possible = (1, 255)
    neutral = 1
    #: How NumPy pads, to match OpenCV's own border.
    border: Literal["reflect", "edge"] = "reflect"

    def __init__(self, setup: fuzzcore.Setup, low: float | None, high: float, odd: bool) -> None:
        setup.require_images()
        first, last = sizes(low, high, setup.shape, least=2 + odd)
        if odd:
            if first == last and not first % 2:
                raise ValueError(f"its size must be odd, and {first} is not.")
            first, last = first | 1, (last - 1) | 1
        super().__init__(setup, first, last, grain=1)
        self._odd = odd

    @abstractmethod
    def filtered(self, image: Array, size: int, variant: int) -> Array:
        """For one `[height, width, channels]` image."""

    def needs_levels(self, size: int) -> bool:
        return bool(self.setup.space.levels)

    def draw(self, rows: int, rng: torch.Generator) -> Tensor:
        parameters = super().draw(rows, rng)
        if self._odd:  # an even size goes up or down, by chance
            is_even = 1 - parameters[:, 0] % 2
            parameters[:, 0] += is_even * (2 * (parameters[:, 2] < 0.5) - 1)
        parameters[:, 1], parameters[:, 2] = self.variants(parameters), 0
        return parameters

    def critical(self, image: Tensor) -> Tensor:
        return self._kernels

    @cached_property
    def _kernels(self) -> Tensor:
        sizes = self.every_amount()[:: 1 + self._odd]
        chances = (torch.arange(_ANGLES, device=sizes.device) + 0.5) / _ANGLES
        cases = torch.cartesian_prod(sizes, chances, sizes.new_zeros(1))
        cases[:, 1] = self.variants(cases)
        return torch.as_tensor(cases.unique(dim=0))

    def milder(self, parameters: Tensor) -> Tensor:
        variants = super().milder(parameters)
        variants[:, :, 0] -= self._odd * (1 - variants[:, :, 0] % 2)
        return variants

    def variants(self, parameters: Tensor) -> Tensor:
        """Whole numbers, from the sizes and the chances in the second column."""
        return torch.zeros_like(parameters[:, 1])

    def apply(self, images: Tensor, parameters: Tensor) -> Tensor:
        result = torch.empty_like(images)
        kernels = (parameters[:, 0] * _ANGLES + parameters[:, 1]).long()
        for kernel in kernels.unique().tolist():
            size, variant = divmod(kernel, _ANGLES)
            (rows,) = (kernels == kernel).nonzero(as_tuple=True)
            if len(rows) == len(images) and size > 1:
                return self._together(images, size, variant)
            part = images.index_select(0, rows)
            result.index_copy_(0, rows, self._together(part, size, variant) if size > 1 else part)
        return result

    def _together(self, images: Tensor, size: int, variant: int) -> Tensor:
        """One call for all: the images are stacked into a tall one, with borders between them."""
        arrays, reach = _to_host(images, self.needs_levels(size)), size // 2
        height = arrays.shape[1]
        padded = arrays.take(np.pad(np.arange(height), reach, self.border), 1)
        tall = self.filtered(padded.reshape(-1, *padded.shape[2:]), size, variant)
        return _from_host(tall.reshape(padded.shape)[:, reach : reach + height], images)


class Blur(Filter):
    """Blur with a box, Gaussian or bilateral kernel.

    low, high: its size, in pixels or, below 1 or with %, as a share of the shorter side.
    kind: with any, each row draws one. Only a box can have an even size.
    """

    def __init__(
        self,
        setup: fuzzcore.Setup,
        *,
        low: Length | None = None,
        high: Length = 0.03,
        kind: Literal["any", "box", "gaussian", "bilateral"] = "any",
    ) -> None:
        setup.require_images()
        if kind == "any" and 0 < high < 1:  # or a small image would only ever get a box
            high = max(min(3, *setup.shape[1:]), sizes(low, high, setup.shape, least=2)[1])
        self.verb = "blur" if kind == "any" else f"{kind} blur"
        super().__init__(setup, low, high, odd=kind not in ("any", "box"))
        self._kind = kind

    def milder(self, parameters: Tensor) -> Tensor:
        variants = super().milder(parameters)
        variants[:, :, 0] += (variants[:, :, 1] > 0) * (
            1 - variants[:, :, 0] % 2
        )  # only a box is even
        return variants

    def variants(self, parameters: Tensor) -> Tensor:
        if self._kind != "any":
            return torch.full_like(parameters[:, 1], _BLURS.index(self._kind))
        return (parameters[:, 1] * len(_BLURS)).floor_() * (parameters[:, 0] % 2)

    def filtered(self, image: Array, size: int, variant: int) -> Array:
        cv2, spread = opencv(), _BILATERAL_SIGMA / (1 if image.dtype == np.uint8 else 255)
        if _BLURS[variant] == "bilateral":
            return np.asarray(cv2.bilateralFilter(image, size, spread, _BILATERAL_SIGMA))
        if _BLURS[variant] == "gaussian":
            return np.asarray(cv2.GaussianBlur(image, (size, size), 0))
        return np.asarray(cv2.blur(image, (size, size)))

    def describe(self, notes: Sequence[float]) -> str:
        return f"{_BLURS[int(notes[1])]} blur {self.words(notes[0])}"


class Median(Filter):
    """Give each pixel the median of a square around it.

    low, high: its odd size, in pixels or, below 1 or with %, as a share of the shorter side.
    """

    border = "edge"

    def __init__(self, setup: fuzzcore.Setup, *, low: Length | None = None, high: Length = 0.025):
        super().__init__(setup, low, high, odd=True)

    def needs_levels(self, size: int) -> bool:
        return size > 5 or super().needs_levels(size)

    def filtered(self, image: Array, size: int, variant: int) -> Array:
        return np.asarray(opencv().medianBlur(image, size))


class Erode(Filter):
    """Give each pixel the least value of a square around it, which thins what is bright.

    low, high: its size, in pixels or, below 1 or with %, as a share of the shorter side.
    """

    border = "edge"

    def __init__(self, setup: fuzzcore.Setup, *, low: Length | None = None, high: Length = 0.015):
        super().__init__(setup, low, high, odd=False)

    def filtered(self, image: Array, size: int, variant: int) -> Array:
        return np.asarray(opencv().erode(image, np.ones((size, size), np.uint8)))


class Dilate(Erode):
    """Give each pixel the greatest value of a square around it, which thickens what is bright.

    low, high: its size, in pixels or, below 1 or with %, as a share of the shorter side.
    """

    def filtered(self, image: Array, size: int, variant: int) -> Array:
        return np.asarray(opencv().dilate(image, np.ones((size, size), np.uint8)))


class Motion(Filter):
    """Smear along a line in a random direction, as a moving camera does.

    low, high: its odd length, in pixels or, below 1 or with %, as a share of the shorter side.
    """

    verb = "motion blur"

    def __init__(self, setup: fuzzcore.Setup, *, low: Length | None = None, high: Length = 0.05):
        super().__init__(setup, low, high, odd=True)

    def variants(self, parameters: Tensor) -> Tensor:
        return (parameters[:, 1] * _ANGLES).floor_()

    def filtered(self, image: Array, size: int, variant: int) -> Array:
        return np.asarray(opencv().filter2D(image, -1, _line(size, variant * math.pi / _ANGLES)))

    def describe(self, notes: Sequence[float]) -> str:
        return f"{super().describe(notes)} at {notes[1] * 180 / _ANGLES:g}°"


@cache
def _line(length: int, angle: float) -> Array:
    """Points one pixel apart, each shared among the four pixels around it."""
    offsets = np.arange(length) - length // 2
    down, across = (
        np.maximum(0, 1 - np.abs(offsets[:, None] - slope * offsets))
        for slope in (-math.sin(angle), math.cos(angle))
    )
    return np.asarray(down @ across.T / length, np.float32)


class Jpeg(fuzzcore.Transformation):
    """Save as a JPEG and load it again.

    low, high: the quality. 100 stands for no compression.
    """

    verb = "JPEG quality"
    possible = (1, _BEST_QUALITY)
    neutral = _BEST_QUALITY

    def __init__(self, setup: fuzzcore.Setup, *, low: int = 30, high: int = 95) -> None:
        super().__init__(setup, low, high, grain=1)

    def critical(self, image: Tensor) -> Tensor:
        return self.every_amount()

    def apply(self, images: Tensor, parameters: Tensor) -> Tensor:
        cv2, arrays = opencv(), _to_host(images, as_levels=True)[..., ::-1].copy()  # as BGR
        qualities = parameters[:, 0].int().repeat_interleave(len(arrays) // len(images))
        for array, quality in zip(arrays, qualities.tolist(), strict=True):
            _, file = cv2.imencode(".jpg", array, [cv2.IMWRITE_JPEG_QUALITY, quality])
            array[:] = cv2.imdecode(file, cv2.IMREAD_UNCHANGED).reshape(array.shape)
        compressed = _from_host(arrays[..., ::-1].copy(), images)
        return compressed.where(parameters[:, 0, None, None, None] < _BEST_QUALITY, images)
