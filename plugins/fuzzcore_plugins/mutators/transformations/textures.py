"""Pictures that are drawn once, and from which each mutant takes a window at a random place."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import interpolate

Array = NDArray[Any]

#: If an image's shorter side is above this, its windows are drawn at this size and enlarged.
LARGEST_SIDE = 320


def window_size(shape: tuple[int, ...]) -> tuple[int, int]:
    """Return the height and the width at which windows are drawn for images of this shape."""
    shrink = min(1, LARGEST_SIDE / min(shape[1:]))
    return round(shape[1] * shrink), round(shape[2] * shrink)


def tile_side(shape: tuple[int, ...]) -> int:
    """Return the side of a repeating tile, which is twice the shorter side of a window."""
    return 2 * min(window_size(shape))


def smooth_noise(side: int, grain: float, rng: np.random.Generator) -> Array:
    """Return a `[side, side]` tile of normal noise that repeats without a seam.

    It is white noise under a Gaussian blur of `grain` times the side, scaled to a deviation of 1.
    """
    from scipy import ndimage  # The import is slow, and most campaigns do not need it.

    spectrum = np.fft.rfft2(rng.standard_normal((side, side)))
    spectrum[0, 0] = 0
    blurred = np.fft.irfft2(ndimage.fourier_gaussian(spectrum, grain * side, side), (side, side))
    return np.asarray(blurred / blurred.std(), np.float32)


class Texture:
    """A `[layers, height, width]` picture that is larger than a window for images of `shape`."""

    def __init__(self, layers: Array, shape: tuple[int, ...], device: torch.device) -> None:
        height, width = window_size(shape)
        self._size = shape[1:]
        picture = torch.from_numpy(np.ascontiguousarray(layers)).to(device)
        #: A `[layers, tops, lefts, height, width]` view of every window.
        self._windows = picture.unfold(1, height, 1).unfold(2, width, 1)

    @classmethod
    def repeating(cls, tile: Array, shape: tuple[int, ...], device: torch.device) -> "Texture":
        """Make a texture from a `[layers, side, side]` tile. A window can start anywhere."""
        height, width = window_size(shape)
        return cls(np.pad(tile, ((0, 0), (0, height - 1), (0, width - 1)), "wrap"), shape, device)

    def select(self, layers: Tensor | int, places: Tensor) -> Tensor:
        """Return `[rows, 1, height, width]` float windows, from one layer or from `[rows]` layers.

        `places` are `[rows, 2]` numbers in 0..1, which choose each window's left and top.
        """
        _, tops, lefts, _, _ = self._windows.shape
        left = (places[:, 0] * lefts).long().clamp_(max=lefts - 1)
        top = (places[:, 1] * tops).long().clamp_(max=tops - 1)
        return self._windows[layers, top, left][:, None].to(places.dtype)

    def enlarged(self, windows: Tensor) -> Tensor:
        """Bring `[rows, channels, height, width]` windows to the size of the images."""
        if windows.shape[2:] == self._size:
            return windows
        # One at a time, since torch picks its method, and so its rounding, by the batch's shape.
        return torch.cat([interpolate(x, self._size, mode="bilinear") for x in windows.split(1)])
