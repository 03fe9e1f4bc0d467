"""Resamples a batch of images, with an affine matrix for each image.

A *source matrix* is a 2x3 matrix that takes a pixel (x, y, 1) of the result to the place in the
original from which it gets its value. Both are measured in pixels from the image's centre.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import grid_sample

Border = Literal["black", "edge", "mirror"]
Sampling = Literal["bilinear", "nearest"]
#: One row of a batch of matrices: three numbers, or `[rows]` tensors where the matrices differ.
MatrixRow = Sequence[Tensor | float]

_TORCH_BORDERS = {"black": "zeros", "edge": "border", "mirror": "reflection"}
_CV_BORDERS = {"black": "BORDER_CONSTANT", "edge": "BORDER_REPLICATE", "mirror": "BORDER_REFLECT"}
#: On a CPU, images with more pixels than this go to OpenCV. OpenCV is twice as fast for each pixel,
#: but needs a slow call for each channel of each image.
_MOST_PIXELS_IN_TORCH = 64 * 64


@cache
def opencv() -> Any:
    """Return the module cv2, limited to as many threads as torch uses.

    It is imported on first use, because the import is slow and most campaigns do not need it.
    """
    import cv2

    cv2.setNumThreads(min(cv2.getNumThreads(), torch.get_num_threads()))
    return cv2


def affine_matrices(parameters: Tensor, x_row: MatrixRow, y_row: MatrixRow) -> Tensor:
    """Return `[rows, 2, 3]` matrices whose two rows are `x_row` and `y_row`.

    `parameters` gives only the number of matrices, their dtype and their device.
    """
    matrices = parameters.new_empty((len(parameters), 6))
    for column, entry in enumerate([*x_row, *y_row]):
        matrices[:, column] = entry
    return matrices.view(-1, 2, 3)


class Warp:
    """Applies `[rows, 2, 3]` source matrices to `[rows, channels, height, width]` images."""

    def __init__(self, height: int, width: int, device: torch.device) -> None:
        self._height, self._width = height, width
        self._y, self._x = (torch.arange(n, device=device) - (n - 1) / 2 for n in (height, width))
        y, x = torch.meshgrid(self._y, self._x, indexing="ij")
        #: `[3, height * width]`: each pixel's (x, y, 1), measured from the centre.
        self.points = torch.stack([x, y, torch.ones_like(x)]).flatten(1)
        self._half_size = torch.tensor([[width / 2], [height / 2]], device=device)
        #: From pixels to the coordinates of `grid_sample`, in which an image spans -1..1.
        self._to_grid = torch.tensor([[2 / width], [2 / height]], device=device)
        self._uses_opencv = device.type == "cpu" and height * width > _MOST_PIXELS_IN_TORCH

    def bilinear(self, images: Tensor, sources: Tensor, border: Border) -> Tensor:
        """Warp with bilinear interpolation. The result always has this warp's height and width."""
        sources = sources.to(images.dtype)
        if self._uses_opencv and images.shape[2:] == (self._height, self._width):
            return self._bilinear_in_opencv(images, sources, border)
        # A matrix product would be shorter, but its rounding depends on the batch size. A sweep
        # must get exactly the images that a campaign gets.
        by_x, by_y, shift = (sources * self._to_grid)[:, :, :, None, None].unbind(2)
        grid = (by_x * self._x + (by_y * self._y[:, None] + shift)).permute(0, 2, 3, 1)
        return grid_sample(images, grid, padding_mode=_TORCH_BORDERS[border], align_corners=False)

    def nearest(self, images: Tensor, sources: Tensor, border: Border) -> Tensor:
        """Warp by copying the nearest pixel.

        `sources` are float64, so that a pixel changes its source at exactly the amount that a
        sweep has computed.
        """
        # A source may lie exactly on the edge between two pixels. The tiny shrink then picks the
        # pixel that is nearer to the centre.
        shrunk = (1 - 2.0**-48) * sources.view(-1, 3)
        positions = (shrunk @ self.points.double()).view(len(images), 2, -1)
        indices, is_inside = [], torch.ones_like(positions[:, 0], dtype=torch.bool)
        for position, size in zip(positions.unbind(1), (self._width, self._height), strict=True):
            index = (position + size / 2).floor_().long()
            if border == "mirror":
                index = (index % (2 * size)).minimum((-1 - index) % (2 * size))
            indices.append(index.clamp(0, size - 1))
            is_inside &= indices[-1] == index
        flat = (indices[1] * self._width + indices[0])[:, None].expand(-1, images.shape[1], -1)
        moved = images.flatten(2).gather(2, flat)
        if border == "black":
            moved.mul_(is_inside[:, None])
        return moved.view(images.shape)

    def forward_matrices(self, sources: Tensor) -> Tensor:
        """Return matrices that take a point of the original to its place in the result.

        They are the inverses of `sources`, measured from the image's corner as `matrices` requires.
        """
        linear, shift = sources.float().split([2, 1], 2)
        inverse = linear.inverse()
        return torch.cat([inverse, self._half_size - inverse @ (self._half_size + shift)], 2)

    def _bilinear_in_opencv(self, images: Tensor, sources: Tensor, border: Border) -> Tensor:
        cv2, size = opencv(), (self._width, self._height)
        flags, mode = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP, getattr(cv2, _CV_BORDERS[border])
        # OpenCV measures from the centre of the first pixel.
        matrices, centre = sources.double().numpy(), (np.array(size) - 1) / 2
        matrices[:, :, 2] += centre - matrices[:, :, :2] @ centre
        images = images.contiguous()
        result = torch.empty_like(images)
        for matrix, image, warped in zip(matrices, images.numpy(), result.numpy(), strict=True):
            for channel, warped_channel in zip(image, warped, strict=True):
                cv2.warpAffine(channel, matrix, size, warped_channel, flags, mode)
        return result
