"""Masks as the task stores them, and what transformations do to them.

A mask is `[height, width]` int16. A tested pixel has its class. An untested pixel has `-2 - class`,
so that its class is still known. A pixel without a class has `NONE`. Predictions have the same
form, in which the pixels that the model is unsure of are untested.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fuzzcore_plugins.mutators.transformations.warp import opencv

Mask = NDArray[np.int16]
NONE = -1
MOST_CLASSES = 2**15 - 2
#: An object is excused if less than this share of it stays in view, unless what stays fills this
#: share of the image.
_VISIBLE_SHARE, _LARGE_SHARE = 0.5, 0.05


class Parts(NamedTuple):
    """The connected parts of a mask's classes. Part 0 stands for the pixels without a class."""

    #: `[height, width]`: the part of each pixel.
    numbers: NDArray[np.int32]
    #: `[parts]` each: the class, and the number of pixels.
    classes: NDArray[np.int64]
    sizes: NDArray[np.int64]
    #: `[parts, 4]`: x1, y1, x2, y2.
    boxes: NDArray[np.int64]

    def tally(self, chosen: NDArray[np.bool_]) -> NDArray[np.int64]:
        """Return `[parts]`: how many of the chosen pixels each part has."""
        return np.bincount(self.numbers[chosen], minlength=len(self.sizes))


def classes_of(masks: Any) -> Any:
    """Return each pixel's class, tested or not, or `NONE`. It takes a tensor or an array."""
    return abs(masks + 1) - 1


def untested(masks: Any, chosen: Any) -> Any:
    """Return the masks with the chosen pixels untested. It takes tensors or arrays."""
    return masks - (masks + 1) * 2 * (chosen & (masks >= 0))


def is_uniform(values: NDArray[Any], radius: int) -> NDArray[np.bool_]:
    """Return where all values within `radius` pixels, along each axis, are the same."""
    cv2, kernel = opencv(), np.ones((2 * radius + 1,) * 2, np.uint8)
    values = values.astype(np.int16, copy=False)
    return np.asarray(cv2.erode(values, kernel) == cv2.dilate(values, kernel))


def parts_of(classes: Mask) -> Parts:
    """Return the connected parts of `[height, width]` classes. Corners connect too."""
    numbers = np.zeros(classes.shape, np.int32)
    own, statistics = [NONE], [np.zeros((1, 5), np.int64)]
    for number in np.flatnonzero(np.bincount(classes.ravel() + 1)[1:]).tolist():
        is_own = classes == number
        count, found, sizes, _ = opencv().connectedComponentsWithStats(is_own.view(np.uint8))
        np.add(found, len(own) - 1, out=numbers, where=is_own)
        own += [number] * (count - 1)
        statistics.append(sizes[1:])
    corners, sides, areas = np.split(np.concatenate(statistics), [2, 4], 1)
    return Parts(numbers, np.array(own), areas[:, 0], np.c_[corners, corners + sides])


def for_each(change: Callable[..., Mask], masks: Tensor, *others: Tensor) -> Tensor:
    """Return `[rows, height, width]`: `change` applied to the arrays of each row."""
    rows = zip(*(each.cpu().numpy() for each in (masks, *others)), strict=True)
    changed = [change(*row) for row in rows]
    return torch.from_numpy(np.stack(changed)).to(masks) if changed else masks


def moved(mask: Mask, matrix: NDArray[Any], edge: int) -> Mask:
    """Return the mask of an image that a `[2, 3]` matrix has moved. Each pixel takes the nearest.

    What comes into view has no class, whatever fills it.
    """
    if np.array_equal(matrix, np.eye(2, 3)):
        return mask
    linear, shift = matrix[:, :2].astype(np.float64), matrix[:, 2]
    if not (stretch := abs(np.linalg.det(linear))):
        return np.full_like(mask, NONE)
    (height, width), parts = mask.shape, parts_of(classes_of(mask))
    x, y = np.arange(width) + 0.5 - shift[0], np.arange(height)[:, None] + 0.5 - shift[1]
    # The sources are places in an image with a frame of one pixel, which has no class.
    columns, rows = (
        (by_x * x + (by_y * y + 1)).clip(0, size + 1).astype(np.intp)
        for (by_x, by_y), size in zip(np.linalg.inv(linear), (width, height), strict=True)
    )
    sources = rows * (width + 2) + columns
    # Resampling blurs and widens the edges, and moves every border by up to a pixel.
    is_exact = stretch == 1 and not (matrix % 1).any()
    mask = _with_wider_edges(mask, max(1, edge), 0 if is_exact else 1)
    mask = np.pad(mask, 1, constant_values=NONE).take(sources)
    return _without_remnants(mask, np.pad(parts.numbers, 1).take(sources), stretch * parts.sizes)


def loosened(mask: Mask, pixels: float, edge: int) -> Mask:
    """Return the mask of an image in which each point may have moved by this many pixels."""
    if (radius := math.ceil(pixels)) <= 0:
        return mask
    framed = np.pad(classes_of(mask), 1, constant_values=NONE)
    is_certain = is_uniform(framed, radius)[1:-1, 1:-1]
    return np.where(is_certain, _with_wider_edges(mask, radius + edge, radius), NONE)


def covered(mask: Mask, covers: NDArray[Any]) -> Mask:
    """Return a mask in which the pixels that `[count, 5]` covers touch have no class."""
    hidden = mask.copy()
    for x1, y1, x2, y2 in covers[:, :4].clip(0, max(mask.shape)).tolist():
        if x2 > x1 and y2 > y1:
            hidden[int(y1) : math.ceil(y2), int(x1) : math.ceil(x2)] = NONE
    if np.array_equal(hidden, mask):
        return mask
    parts = parts_of(classes_of(mask))
    return _without_remnants(hidden, parts.numbers, parts.sizes)


def _with_wider_edges(mask: Mask, edge: int, spread: int) -> Mask:
    """Leave the pixels untested that are within `edge` of another class, or `spread` of such."""
    is_kept = is_uniform(classes_of(mask), edge) & is_uniform(mask >= 0, spread)
    return np.asarray(untested(mask, ~is_kept))


def _without_remnants(mask: Mask, numbers: NDArray[np.int32], sizes: NDArray[Any]) -> Mask:
    """Leave the parts untested of which too little is in view. `sizes` are their whole sizes."""
    visible = np.bincount(numbers[mask != NONE], minlength=len(sizes))
    is_remnant = (visible < _VISIBLE_SHARE * sizes) & (visible < _LARGE_SHARE * mask.size)
    return np.asarray(untested(mask, is_remnant[numbers]))
