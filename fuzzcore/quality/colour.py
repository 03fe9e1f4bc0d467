"""The colour difference CIEDE2000, as set out by Sharma, Wu and Dalal (2005)."""

import numpy as np
from numpy.typing import NDArray

Values = NDArray[np.floating]

_XYZ_FROM_RGB = np.array(
    [[0.412453, 0.357580, 0.180423], [0.212671, 0.715160, 0.072169], [0.019334, 0.119193, 0.950227]]
)
_D65_WHITE = np.array([0.95047, 1.0, 1.08883])


def mean_difference(first: Values, second: Values) -> NDArray[np.float64]:
    """`[rows]`: the mean over the pixels of `[rows, channels, height, width]` sRGB or grey."""
    one, other = (np.moveaxis(images, 1, -1) for images in (first, second))
    changed = (one != other).any(-1)
    differences = np.zeros(changed.shape)
    differences[changed] = ciede2000(_lab(one[changed]), _lab(other[changed]))
    return np.asarray(differences.mean((1, 2)))


def _lab(pixels: Values) -> Values:
    rgb = np.broadcast_to(pixels, (len(pixels), 3)).astype(np.float64)
    linear = np.where(rgb > 0.04045, ((rgb + 0.055) / 1.055) ** 2.4, rgb / 12.92)
    xyz = linear @ _XYZ_FROM_RGB.T / _D65_WHITE
    x, y, z = np.where(xyz > 0.008856, np.cbrt(xyz), 7.787 * xyz + 16 / 116).T
    return np.stack([116 * y - 16, 500 * (x - y), 200 * (y - z)], 1)


def ciede2000(first: Values, second: Values) -> Values:
    """`[colours]`, for `[colours, 3]` in CIELAB."""
    lightness, a, b = np.stack([first, second]).transpose(2, 0, 1)
    a = a * (1.5 - _saturation(np.hypot(a, b).mean(0)) / 2)
    chroma, hue = np.hypot(a, b), np.degrees(np.arctan2(b, a)) % 360

    turn, mean_hue = hue[1] - hue[0], hue.mean(0)
    is_long_way = np.abs(turn) > 180
    turn = turn - 360 * np.sign(turn) * is_long_way
    # Grey has no hue, but then no term that depends on the hues is left.
    mean_hue = (mean_hue + 180 * is_long_way) % 360

    mean_chroma, from_middle = chroma.mean(0), (lightness.mean(0) - 50) ** 2
    waves = ((-0.17, 1, -30), (0.24, 2, 0), (0.32, 3, 6), (-0.20, 4, -63))
    hue_weight = 1 + sum(w * np.cos(np.radians(k * mean_hue + phase)) for w, k, phase in waves)
    by_lightness = np.diff(lightness, axis=0)[0] / (
        1 + 0.015 * from_middle / np.sqrt(20 + from_middle)
    )
    by_chroma = (chroma[1] - chroma[0]) / (1 + 0.045 * mean_chroma)
    by_hue = 2 * np.sqrt(chroma.prod(0)) * np.sin(np.radians(turn / 2))
    by_hue /= 1 + 0.015 * mean_chroma * hue_weight
    blueness = np.radians(60 * np.exp(-(((mean_hue - 275) / 25) ** 2)))
    rotation = -2 * _saturation(mean_chroma) * np.sin(blueness)
    total = by_lightness**2 + by_chroma**2 + by_hue**2 + rotation * by_chroma * by_hue
    return np.asarray(np.sqrt(total))


def _saturation(chroma: Values) -> Values:
    power = chroma**7
    return np.sqrt(power / (power + 25.0**7))
