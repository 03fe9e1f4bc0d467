"""Structural similarity (Wang et al. 2004), with the defaults of scikit-image."""

import math
import warnings
from collections.abc import Callable, Mapping
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fuzzcore.errors import describe, log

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


Metric = Callable[[NDArray[np.float32], NDArray[np.float32]], NDArray[np.float64]]

#: AlexNet's strides leave nothing of a smaller image.
_LEAST_SIDE = 32


def lpips() -> Metric | None:
    """None if the package is not installed, or does not load."""
    if find_spec("lpips") is None:
        return None
    try:
        torch = import_module("torch")  # only now, so that reading a corpus stays quick
        with warnings.catch_warnings(action="ignore"):  # of how it calls torchvision
            network = import_module("lpips").LPIPS(net="alex", verbose=False)
    except Exception as error:
        log.warning(
            f"LPIPS is left out, as its package does not load. {describe(error)}\n"
            "It needs a torchvision that fits torch, and downloads AlexNet on first use."
        )
        return None

    def measure(first: NDArray[np.float32], second: NDArray[np.float32]) -> NDArray[np.float64]:
        pair = [torch.tensor(images).expand(-1, 3, -1, -1) * 2 - 1 for images in (first, second)]
        if (zoom := -(_LEAST_SIDE // -min(first.shape[2:]))) > 1:
            pair = [torch.nn.functional.interpolate(x, scale_factor=zoom) for x in pair]
        with torch.no_grad():
            return np.asarray(network(*pair).flatten().numpy(), np.float64)

    return measure


NORMS = {"l0": 0, "l1": 1, "l2": 2, "linf": np.inf}
MEASURES = (*NORMS, "ssim", "ciede2000", "lpips")

_VALUES_AT_ONCE = 2**17


class PerceptualMetrics:
    def __init__(self, space: Mapping[str, Any]) -> None:
        """`space` as `Space.facts` gives it."""
        shape = space["shape"]
        # Any change of category counts 1, as does one from bound to bound.
        spans = [
            (f["high"] - f["low"]) * (f["kind"] != "categorical") for f in space.get("features", ())
        ]
        self._spans = np.array([span or 1 for span in spans] or 1)
        #: So many rows at a time keep the work in a CPU's cache.
        self.rows = max(1, _VALUES_AT_ONCE // math.prod(shape))
        self._for_images: dict[str, Metric] = {}
        if len(shape) == 3 and min(shape[1:]) >= 3:
            self._for_images["ssim"] = ssim
            if shape[0] in (1, 3):
                self._for_images["ciede2000"] = mean_difference
                self._for_images |= {"lpips": learned} if (learned := lpips()) else {}
        self.names = (*NORMS, *self._for_images)

    def __call__(
        self, inputs: NDArray[np.float32], seeds: NDArray[np.float32]
    ) -> dict[str, NDArray[np.float64]]:
        """By name, a value for each row."""
        columns = {name: np.empty(len(inputs)) for name in self.names}
        for start in range(0, len(inputs), self.rows):
            rows = slice(start, start + self.rows)
            pair = inputs[rows], seeds[rows]
            changes = (np.subtract(*pair, dtype=np.float64) / self._spans).reshape(len(pair[0]), -1)
            for name, order in NORMS.items():
                columns[name][rows] = np.linalg.norm(changes.clip(-1, 1), order, axis=1)
            for name, measure in self._for_images.items():
                columns[name][rows] = measure(*pair)
        return columns
