"""The blurs of a lens that is out of focus, or that zooms during the exposure."""

import math
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

import fuzzcore
from fuzzcore_plugins.mutators.transformations.amounts import Amount
from fuzzcore_plugins.mutators.transformations.corruption import (
    Corruption,
    SizedCorruption,
    by_amount,
)
from fuzzcore_plugins.mutators.transformations.warp import Warp, affine_matrices, opencv

#: For a larger kernel OpenCV may use a Fourier transform, which rounds by the whole array.
_LARGEST_DIRECT_KERNEL = 7
#: Zoom blur averages at least one zoom for each this many pixels of the shorter side.
_PIXELS_PER_ZOOM = 32


class Defocus(SizedCorruption):
    """Spread each point over a disc, as a lens does that is out of focus.

    low, high: the disc's radius, as a share of the shorter side.
      By default up to 2%, and at least 1.25 pixels.
    """

    usual = 0.02, 1.25

    def render(self, images: Tensor, parameters: Tensor) -> Tensor:
        return by_amount(images, parameters, self._blurred)

    def critical(self, image: Tensor) -> Tensor:
        return self.every_amount()

    def _blurred(self, images: Tensor, amount: float) -> Tensor:
        cv2, (height, width) = opencv(), images.shape[2:]
        kernel = _disc_kernel(amount * min(height, width))
        planes, reach = images.cpu().numpy().reshape(-1, height, width), len(kernel) // 2
        if len(kernel) > _LARGEST_DIRECT_KERNEL:
            blurred = np.stack([cv2.filter2D(plane, -1, kernel) for plane in planes])
        else:  # One call filters them all, as one tall image with borders between its parts.
            padded = planes.take(np.pad(np.arange(height), reach, "reflect"), 1)
            tall = cv2.filter2D(padded.reshape(-1, width), -1, kernel)
            blurred = tall.reshape(padded.shape)[:, reach : reach + height]
        return torch.from_numpy(blurred).to(images.device).contiguous().view(images.shape)


def _disc_kernel(radius: float) -> NDArray[np.float32]:
    """Return a square kernel that averages over a disc, whose radius is in pixels.

    The disc is a grid of points, and each point's weight is shared among the four pixels around it.
    So even a disc within one pixel blurs a little.
    """
    reach = math.ceil(radius)
    count = max(64, 4 * reach)
    points = (np.arange(count) + 0.5) * 2 / count - 1
    is_inside = np.hypot(points, points[:, None]) <= 1
    shares = np.maximum(0, 1 - np.abs(np.arange(-reach, reach + 1)[:, None] - radius * points))
    return np.asarray(shares @ is_inside @ shares.T / is_inside.sum(), np.float32)


class ZoomBlur(Corruption):
    """Smear along the lines from the centre, as a camera does that zooms or moves forwards.

    low, high: the smear's length, as a share of the distance from the centre.
    """

    verb = "zoom blur"
    possible = (0, 1)

    def __init__(self, setup: fuzzcore.Setup, *, low: Amount = 0, high: Amount = 0.15) -> None:
        super().__init__(setup, low, high)
        self._rounds = max(2, math.ceil(math.log2(min(setup.shape[1:]) / _PIXELS_PER_ZOOM)))

    @cached_property
    def _warp(self) -> Warp:
        return Warp(self.setup.shape[1], self.setup.shape[2], self.setup.device)

    def render(self, images: Tensor, parameters: Tensor) -> Tensor:
        def zoomed(images: Tensor, share: float) -> Tensor:
            shrink = (parameters[:, 0] * -share).exp()
            sources = affine_matrices(parameters, (shrink, 0, 0), (0, shrink, 0))
            return self._warp.bilinear(images, sources, "edge")

        # Each round averages two copies, which doubles the number of evenly spaced zooms. Together
        # they reach equally far in and out, so that nothing moves on average.
        last = 0.5**self._rounds
        images = zoomed(images, 0.5).add_(images)
        for halvings in range(2, self._rounds):
            images = zoomed(images, -(0.5**halvings)).add_(images)
        return zoomed(images, -0.5 * last).add_(zoomed(images, -1.5 * last)).mul_(last)

    def critical(self, image: Tensor) -> Tensor:
        return self.every_amount()
