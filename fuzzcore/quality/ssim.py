"""Structural similarity (Wang et al. 2004), with the defaults of scikit-image."""

import numpy as np
from numpy.typing import NDArray

Images = NDArray[np.floating]

_WINDOW = 7
_C1, _C2 = 0.01**2, 0.03**2


def ssim(first: Images, second: Images) -> NDArray[np.float64]:
    """`[rows]`, for `[rows, channels, height, width]` in 0..1. Each side needs 3 pixels."""
    side = min(first.shape[2:])
    window = min(_WINDOW, side - 1 + side % 2)
    x, y = first.astype(np.float64), second.astype(np.float64)
    mean_x, mean_y, squares, products = (_means(v, window) for v in (x, y, x * x + y * y, x * y))
    both, cross = mean_x**2 + mean_y**2, mean_x * mean_y
    unbiased = window**2 / (window**2 - 1)
    brightness = (2 * cross + _C1) / (both + _C1)
    structure = (2 * unbiased * (products - cross) + _C2) / (unbiased * (squares - both) + _C2)
    return np.asarray((brightness * structure).mean((1, 2, 3)))


def _means(images: Images, window: int) -> Images:
    """Of every window that lies wholly inside."""
    height, width = (size - window + 1 for size in images.shape[2:])
    rows = np.asarray(sum(images[:, :, start : start + height] for start in range(window)))
    return np.asarray(sum(rows[..., start : start + width] for start in range(window)) / window**2)
