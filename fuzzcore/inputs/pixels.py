"""Telling flattened 8-bit images from counts and flags, which are also saved as uint8."""

import math

import numpy as np

from fuzzcore.inputs.reader import Array

#: About this many values are looked at.
_SAMPLE_VALUES = 2**20
#: Rows with fewer values are images only if they make a square and are bright.
_MIN_PIXELS, _MIN_SIDE = 100, 4
#: Most counts that are not 0 are at most this, and most such pixels are above it.
_SMALL_COUNT = 15
#: A usual set of images has some pixel above this.
_BRIGHT = 127
#: In an image, a pixel and the pixel below it have at least this correlation.
_MIN_CORRELATION = 0.4


def look_like_pixels(x: Array) -> bool:
    """Return whether the `[rows, values]` of uint8 in `x` are images, and not features."""
    brightest, width = int(x.max()), x.shape[1]
    if brightest <= 1:
        return False
    sample = x[:: 1 + x.size // _SAMPLE_VALUES]
    used = sample[sample > 0]
    has_large_values = bool(np.median(used) > _SMALL_COUNT) if used.size else True
    sides = {n: math.isqrt(width // n) for n in (1, 3)}
    # The values from a pixel to the one below it, with whole pixels or whole channels in a row.
    strides = [
        stride
        for channels, side in sides.items()
        if channels * side * side == width and side >= _MIN_SIDE
        for stride in (side, channels * side)
    ]
    if strides and width >= _MIN_PIXELS:
        is_mostly_zero = 2 * used.size < sample.size
        if has_large_values and (brightest > _BRIGHT or not is_mostly_zero):
            return True
        return any(_are_correlated(sample, stride) for stride in strides)
    return has_large_values and brightest > _BRIGHT and bool(strides or width >= _MIN_PIXELS)


def _are_correlated(rows: Array, stride: int) -> bool:
    """Return whether values that lie `stride` columns apart tend to rise and fall together."""
    values = rows[:, :_SAMPLE_VALUES].astype(np.float32)
    values -= values.mean(0) if len(rows) > 1 else values.mean()
    together = (values[:, stride:] * values[:, :-stride]).mean()
    return bool(together > _MIN_CORRELATION * np.square(values).mean())
