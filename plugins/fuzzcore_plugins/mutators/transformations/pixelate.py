"""Pixelation, which is the look of an image that was enlarged from too few pixels."""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fuzzcore_plugins.mutators.transformations.corruption import SizedCorruption, by_amount
from fuzzcore_plugins.mutators.transformations.label_changes import edge_shifts

#: Blocks with fewer pixels to a side would only blur the image, and all about equally. So blocks
#: of this size fade in instead.
_SMALLEST_BLOCK = 2


class Pixelate(SizedCorruption):
    """Divide the image into square blocks, and give each block its mean colour.

    low, high: by how much a block is wider than a pixel, as a share of the shorter side.
      By default up to 1%, and at least 1 pixel.
    """

    usual = 0.01, 1

    def render(self, images: Tensor, parameters: Tensor) -> Tensor:
        return by_amount(images, parameters, _pixelated)

    def critical(self, image: Tensor) -> Tensor:
        return self.every_amount()

    def displacement(self, notes: Tensor) -> Tensor | None:
        """An edge moves to a side of its block."""
        return edge_shifts(self.setup, notes[:, 0] * min(self.setup.shape[1:]))


def _pixelated(images: Tensor, amount: float) -> Tensor:
    """Pixelate a batch by one amount."""
    block = 1 + amount * min(images.shape[2:])
    if block >= _SMALLEST_BLOCK:
        return _block_means(images, block)
    faded = (block - 1) / (_SMALLEST_BLOCK - 1)
    return _block_means(images, _SMALLEST_BLOCK).sub_(images).mul_(faded).add_(images)


def _block_means(images: Tensor, block: float) -> Tensor:
    """Give each square with a side of `block` pixels its mean colour.

    The products are sparse, because the rounding of a dense product depends on the batch's size.
    """
    height, width = images.shape[2:]
    (shorten, heighten), (narrow, widen) = _resizers(height, block), _resizers(width, block)
    # Each product works on the first axis, so the axes are swapped in between.
    lines = _product(shorten, images.cpu().numpy().reshape(-1, height, width).swapaxes(0, 1))
    lines = _product(widen, _product(narrow, lines.swapaxes(0, 2))).swapaxes(0, 2)
    planes = torch.from_numpy(_product(heighten, lines)).transpose(0, 1)
    return planes.contiguous().view(images.shape).to(images.device)


def _product(matrix: Any, array: NDArray[Any]) -> NDArray[Any]:
    """Multiply a sparse matrix with the first axis of an array."""
    return np.reshape(matrix @ array.reshape(len(array), -1), (-1, *array.shape[1:]))


def _resizers(size: int, block: float) -> tuple[Any, Any]:
    """Return sparse matrices that take a line of pixels to the means of its blocks, and back.

    The blocks are counted from the line's middle. A pixel on the edge between two blocks belongs
    partly to each, so that the result changes gradually with `block`.
    """
    from scipy.sparse import csr_array  # The import is slow, and most campaigns do not need it.

    middle = size // 2
    steps = np.arange(math.floor(-middle / block), math.ceil((size - middle) / block) + 1)
    edges = np.unique((middle + block * steps).clip(0, size))
    covered = (edges[:, None] - np.arange(size)).clip(0, 1)
    overlaps = np.diff(covered, axis=0)
    means = overlaps / overlaps.sum(1, keepdims=True)
    return csr_array(means.astype(np.float32)), csr_array(overlaps.T.astype(np.float32))
