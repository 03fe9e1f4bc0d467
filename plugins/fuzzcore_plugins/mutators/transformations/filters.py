"""Transformations that mix each pixel with its neighbours. OpenCV does the work, on the CPU."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from functools import cache
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

import fuzzcore
from fuzzcore_plugins.mutators.transformations.amounts import Length, size_range, to_pixels
from fuzzcore_plugins.mutators.transformations.label_changes import edge_shifts
from fuzzcore_plugins.mutators.transformations.patterns import per_image
from fuzzcore_plugins.mutators.transformations.warp import affine_matrices, opencv

Array = NDArray[Any]

_BLURS = ("box", "gaussian", "bilateral")
#: DeepTest's sigma for the bilateral filter, both for colour (in levels) and for space (in pixels).
_BILATERAL_SIGMA = 75
#: The directions of a motion blur. No filter has more variants than this.
_ANGLES = 12
_BEST_QUALITY = 100


def _to_opencv(images: Tensor, as_levels: bool) -> Array:
    """Return images as OpenCV takes them: `[images, height, width, channels]`, uint8 or float32.

    With `as_levels` they are uint8 in 0..255. Unless there are three channels, each channel becomes
    a grey image of its own.
    """
    if images.shape[1] != 3:
        images = images.flatten(0, 1)[:, None]
    if as_levels:
        images = (images * 255).round_().short().byte()  # This is faster than .byte() alone.
    return images.cpu().numpy().transpose(0, 2, 3, 1)


def _from_opencv(arrays: Array, like: Tensor) -> Tensor:
    """Undo `_to_opencv`, giving a tensor with the shape and the device of `like`."""
    images = torch.from_numpy(arrays).to(like.device).permute(0, 3, 1, 2).reshape(like.shape)
    # The divisor is a tensor, because a GPU would multiply by a number's rounded reciprocal.
    return images if images.is_floating_point() else images.float().div_(like.new_full((), 255))


class Filter(fuzzcore.Transformation):
    """A transformation that runs a kernel over the image. With `odd`, only odd kernels are used.

    The first parameter is the kernel's size, and a size of 1 changes nothing. The second is a whole
    number that picks a *variant*, such as the direction of a motion blur.
    """

    unit = " px"
    possible = (1, 255)
    neutral = 1
    any_task = True
    #: The mode of `np.pad` that matches the border of the OpenCV function.
    border: Literal["reflect", "edge"] = "reflect"

    def __init__(self, setup: fuzzcore.Setup, low: float | None, high: float, odd: bool) -> None:
        setup.require_images()
        first, last = size_range(low, high, setup.shape, least=3 if odd else 2)
        if odd:
            if first == last and not first % 2:
                raise ValueError(f"its size must be odd, and {first} is not.")
            first, last = first | 1, (last - 1) | 1  # Round both ends inwards to odd numbers.
        super().__init__(setup, first, last, grain=1)
        self._odd = odd

    @abstractmethod
    def filtered(self, image: Array, size: int, variant: int) -> Array:
        """Filter one `[height, width, channels]` image."""

    def needs_levels(self, size: int) -> bool:
        """Return whether OpenCV is given uint8 levels, and not floats, for this kernel size."""
        return bool(self.setup.space.levels)

    def draw(self, rows: int, rng: torch.Generator) -> Tensor:
        parameters = super().draw(rows, rng)
        if self._odd:  # An even size goes up or down by 1, at random.
            nudges = torch.where(parameters[:, 2] < 0.5, 1, -1)
            parameters[:, 0] += nudges.where(parameters[:, 0] % 2 == 0, 0)
        parameters[:, 1], parameters[:, 2] = self.variants(parameters), 0
        return parameters

    def _nearest_level_amount(self, amount: float) -> float:
        # An even kernel also shifts the image by half a pixel, which would make a curve zigzag.
        largest_odd = (int(self.high) - 1) | 1
        if largest_odd < self.low:
            return round(amount)
        return min(2 * round((amount - 1) / 2) + 1, largest_odd)

    def critical(self, image: Tensor) -> Tensor:
        """List every size with each of its variants."""
        sizes = self.every_amount()[:: 2 if self._odd else 1]
        # These stand in for the random numbers, and lie close enough together to hit every variant.
        uniform = (torch.arange(_ANGLES, device=sizes.device) + 0.5) / _ANGLES
        cases = torch.cartesian_prod(sizes, uniform, sizes.new_zeros(1))
        cases[:, 1] = self.variants(cases)
        return torch.as_tensor(cases.unique(dim=0))

    def milder(self, parameters: Tensor) -> Tensor:
        milder = super().milder(parameters)
        if self._odd:
            milder[:, :, 0] -= 1 - milder[:, :, 0] % 2  # Round even sizes down.
        return milder

    def matrices(self, notes: Tensor) -> Tensor | None:
        """Return a shift of half a pixel for each even kernel, which has no middle pixel.

        Return None if the filter has only odd kernels, which move nothing.
        """
        if self._odd:
            return None
        shifts = torch.where(notes[:, 0] % 2 == 0, 0.5, 0)
        return affine_matrices(notes.float(), (1, 0, shifts), (0, 1, shifts))

    def variants(self, parameters: Tensor) -> Tensor:
        """Choose `[rows]` variants, given each row's size and then a random number in 0..1.

        By default a filter has only variant 0.
        """
        return torch.zeros_like(parameters[:, 1])

    def apply(self, images: Tensor, parameters: Tensor) -> Tensor:
        result = torch.empty_like(images)
        # One number for each pair of size and variant, so that rows can be grouped by kernel.
        kernels = (parameters[:, 0] * _ANGLES + parameters[:, 1]).long()
        for kernel in kernels.unique().tolist():
            size, variant = divmod(kernel, _ANGLES)
            (rows,) = (kernels == kernel).nonzero(as_tuple=True)
            if len(rows) == len(images) and size > 1:  # This saves two copies of the batch.
                return self._filter_batch(images, size, variant)
            part = images.index_select(0, rows)
            filtered = self._filter_batch(part, size, variant) if size > 1 else part
            result.index_copy_(0, rows, filtered)
        return result

    def _filter_batch(self, images: Tensor, size: int, variant: int) -> Tensor:
        """Filter a batch in one call, as one tall image with borders between its parts."""
        arrays, reach = _to_opencv(images, self.needs_levels(size)), size // 2
        height = arrays.shape[1]
        padded = arrays.take(np.pad(np.arange(height), reach, self.border), 1)
        tall = self.filtered(padded.reshape(-1, *padded.shape[2:]), size, variant)
        return _from_opencv(tall.reshape(padded.shape)[:, reach : reach + height], images)


class Blur(Filter):
    """Blur with a box, Gaussian or bilateral kernel.

    low, high: the kernel's size, in pixels or, if below 1 or with %, as a share of the
      shorter side.
    kind: with any, each mutant gets one of the three at random. Only a box can have an even size.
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
        if kind == "any" and 0 < high < 1:
            # Allow a size of 3 if it fits. Otherwise a small image would only ever get a box.
            side = min(setup.shape[1:])
            high = max(min(3, side), to_pixels(high, side, least=2))
        self.verb = "blur" if kind == "any" else f"{kind} blur"
        super().__init__(setup, low, high, odd=kind not in ("any", "box"))
        self._kind = kind

    def at_amount(self, parameters: Tensor, amount: float) -> Tensor:
        """With the kind any, always use a box, so that a level has one strength for all seeds."""
        changed = super().at_amount(parameters, amount)
        if self._kind == "any":
            changed[:, 1] = _BLURS.index("box")
        return changed

    def milder(self, parameters: Tensor) -> Tensor:
        milder = super().milder(parameters)
        # Only a box, which is variant 0, can have an even size. Round the others up.
        sizes, variants, _ = milder.unbind(2)
        sizes[(variants > 0) & (sizes % 2 == 0)] += 1
        return milder

    def variants(self, parameters: Tensor) -> Tensor:
        if self._kind != "any":
            return torch.full_like(parameters[:, 1], _BLURS.index(self._kind))
        is_odd = parameters[:, 0] % 2 == 1
        return (parameters[:, 1] * len(_BLURS)).floor_().where(is_odd, 0)

    def filtered(self, image: Array, size: int, variant: int) -> Array:
        if _BLURS[variant] == "bilateral":
            colour_sigma = _BILATERAL_SIGMA / (1 if image.dtype == np.uint8 else 255)
            return np.asarray(opencv().bilateralFilter(image, size, colour_sigma, _BILATERAL_SIGMA))
        if _BLURS[variant] == "gaussian":
            return np.asarray(opencv().GaussianBlur(image, (size, size), 0))
        return np.asarray(opencv().blur(image, (size, size)))

    def describe(self, notes: Sequence[float]) -> str:
        return f"{_BLURS[int(notes[1])]} blur {self.words(notes[0])}"


class Median(Filter):
    """Give each pixel the median of a square around it.

    low, high: the square's size, which is odd, in pixels or, if below 1 or with %, as a share of
      the shorter side.
    """

    border = "edge"

    def __init__(self, setup: fuzzcore.Setup, *, low: Length | None = None, high: Length = 0.025):
        super().__init__(setup, low, high, odd=True)

    def needs_levels(self, size: int) -> bool:
        # OpenCV takes floats only for sizes up to 5.
        return size > 5 or super().needs_levels(size)

    def filtered(self, image: Array, size: int, variant: int) -> Array:
        return np.asarray(opencv().medianBlur(image, size))

    def displacement(self, notes: Tensor) -> Tensor | None:
        """It rounds corners, and removes whatever is thinner than half of the kernel."""
        return edge_shifts(self.setup, (notes[:, 0] - 1) / 2)


class Erode(Filter):
    """Give each pixel the least value of a square around it, which thins what is bright.

    low, high: the square's size, in pixels or, if below 1 or with %, as a share of the
      shorter side.
    """

    border = "edge"

    def __init__(self, setup: fuzzcore.Setup, *, low: Length | None = None, high: Length = 0.015):
        super().__init__(setup, low, high, odd=False)

    def filtered(self, image: Array, size: int, variant: int) -> Array:
        return np.asarray(opencv().erode(image, np.ones((size, size), np.uint8)))

    def displacement(self, notes: Tensor) -> Tensor | None:
        return edge_shifts(self.setup, (notes[:, 0] - 1) / 2)


class Dilate(Erode):
    """Give each pixel the greatest value of a square around it, which thickens what is bright.

    low, high: the square's size, in pixels or, if below 1 or with %, as a share of the
      shorter side.
    """

    def filtered(self, image: Array, size: int, variant: int) -> Array:
        return np.asarray(opencv().dilate(image, np.ones((size, size), np.uint8)))


class Motion(Filter):
    """Smear along a line in a random direction, as a moving camera does.

    low, high: the line's length, which is odd, in pixels or, if below 1 or with %, as a share of
      the shorter side.
    """

    verb = "motion blur"

    def __init__(self, setup: fuzzcore.Setup, *, low: Length | None = None, high: Length = 0.05):
        super().__init__(setup, low, high, odd=True)

    def variants(self, parameters: Tensor) -> Tensor:
        return (parameters[:, 1] * _ANGLES).floor_()

    def filtered(self, image: Array, size: int, variant: int) -> Array:
        return np.asarray(opencv().filter2D(image, -1, _line_kernel(size, variant)))

    def describe(self, notes: Sequence[float]) -> str:
        return f"{super().describe(notes)} at {notes[1] * 180 / _ANGLES:g}°"


@cache
def _line_kernel(length: int, direction: int) -> Array:
    """Return a `[length, length]` kernel that averages along a line through its middle.

    The line's angle is `direction * 180 / _ANGLES` degrees. It is a row of points one pixel apart,
    and each point's weight is shared among the four pixels around it.
    """
    offsets, angle = np.arange(length) - length // 2, direction * math.pi / _ANGLES
    down, across = (
        np.maximum(0, 1 - np.abs(offsets[:, None] - slope * offsets))
        for slope in (-math.sin(angle), math.cos(angle))
    )
    return np.asarray(down @ across.T / length, np.float32)


class Jpeg(fuzzcore.Transformation):
    """Save the image as a JPEG, and load it again.

    low, high: the quality. 100 stands for no compression.
    """

    verb = "JPEG quality"
    possible = (1, _BEST_QUALITY)
    neutral = _BEST_QUALITY
    any_task = True

    def __init__(self, setup: fuzzcore.Setup, *, low: int = 30, high: int = 95) -> None:
        super().__init__(setup, low, high, grain=1)

    def critical(self, image: Tensor) -> Tensor:
        return self.every_amount()

    def apply(self, images: Tensor, parameters: Tensor) -> Tensor:
        cv2, arrays = opencv(), _to_opencv(images, as_levels=True)[..., ::-1].copy()  # RGB to BGR
        qualities = parameters[:, 0].int().repeat_interleave(len(arrays) // len(images))
        for array, quality in zip(arrays, qualities.tolist(), strict=True):
            _, file = cv2.imencode(".jpg", array, [cv2.IMWRITE_JPEG_QUALITY, quality])
            array[:] = cv2.imdecode(file, cv2.IMREAD_UNCHANGED).reshape(array.shape)
        compressed = _from_opencv(arrays[..., ::-1].copy(), images)
        return compressed.where(per_image(parameters[:, 0] < _BEST_QUALITY), images)
