"""Metrics of how visible a change is: norms for any input, and perceptual metrics for images."""

import math
import warnings
from collections.abc import Callable, Mapping
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fuzzcore.errors import describe, log

Batch = NDArray[np.float32]
#: Takes two batches of `[rows, channels, height, width]` images in 0..1, and returns `[rows]`.
Metric = Callable[[Batch, Batch], NDArray[np.float64]]

_NORMS = {"l0": 0, "l1": 1, "l2": 2, "linf": np.inf}
_LEAST_SSIM_WINDOW, _SSIM_WINDOW = 3, 7
#: Images with a side shorter than this are enlarged for LPIPS, since the strides of its AlexNet
#: would leave nothing of them.
_LEAST_LPIPS_SIDE = 32
#: Inputs are measured in batches of this many values, which keeps the temporary arrays small.
_VALUES_PER_BATCH = 2**17


class PerceptualMetrics:
    """Measures the difference between inputs and their seeds, by every metric that applies."""

    def __init__(self, space: Mapping[str, Any]) -> None:
        """`space` is the input space as a corpus's header stores it."""
        shape = space["shape"]
        # Each feature's change is divided by its range, so a change from bound to bound counts 1.
        # So does any change of category.
        spans = [
            1 if feature["kind"] == "categorical" else feature["high"] - feature["low"]
            for feature in space.get("features", ())
        ]
        self._spans = np.array([span or 1 for span in spans]) if spans else 1
        self._image_metrics = _image_metrics(shape) if space["input"] == "image" else {}
        #: The number of rows to measure at once.
        self.rows = max(1, _VALUES_PER_BATCH // math.prod(shape))
        #: The names of the metrics, in the order of the results.
        self.names = (*_NORMS, *self._image_metrics)

    def __call__(self, inputs: Batch, seeds: Batch) -> dict[str, NDArray[np.float64]]:
        """Return `[rows]` values for each metric. Both arguments are `[rows, *shape]`."""
        columns = {name: np.empty(len(inputs)) for name in self.names}
        for start in range(0, len(inputs), self.rows):
            rows = slice(start, start + self.rows)
            changes = np.subtract(inputs[rows], seeds[rows], dtype=np.float64) / self._spans
            changes = changes.reshape(len(changes), -1).clip(-1, 1)
            for name, order in _NORMS.items():
                columns[name][rows] = np.linalg.norm(changes, order, axis=1)
            for name, metric in self._image_metrics.items():
                columns[name][rows] = metric(inputs[rows], seeds[rows])
        return columns


def _image_metrics(shape: list[int]) -> dict[str, Metric]:
    """Return the perceptual metrics that are defined for images of this shape."""
    channels, height, width = shape
    if min(height, width) < _LEAST_SSIM_WINDOW:
        return {}
    if channels not in (1, 3):  # The other metrics need grey or RGB.
        return {"ssim": ssim}
    metrics = {"ssim": ssim, "ciede2000": mean_ciede2000, "lpips": _load_lpips()}
    return {name: metric for name, metric in metrics.items() if metric}


@cache
def _from_skimage(module: str, name: str) -> Any:
    """Import a function of scikit-image on first use, so that reading a corpus stays quick."""
    with warnings.catch_warnings():  # The import adds a warning filter, which is undone here.
        return getattr(import_module(f"skimage.{module}"), name)


def ssim(first: Batch, second: Batch) -> NDArray[np.float64]:
    """Return the structural similarity (Wang et al. 2004) of each pair of images."""
    similarity = _from_skimage("metrics", "structural_similarity")
    side = min(first.shape[2:])
    # The window's side must be odd, and must fit into the image.
    window = min(_SSIM_WINDOW, side if side % 2 else side - 1)
    pairs = zip(first.astype(np.float64), second.astype(np.float64), strict=True)
    return np.array(
        [similarity(x, y, win_size=window, data_range=1, channel_axis=0) for x, y in pairs]
    )


def mean_ciede2000(first: Batch, second: Batch) -> NDArray[np.float64]:
    """Return the mean CIEDE2000 colour difference of each pair of sRGB or grey images."""
    first, second = np.moveaxis(first, 1, -1), np.moveaxis(second, 1, -1)
    # The formula is expensive, so it skips the pixels that are equal.
    changed = (first != second).any(-1)
    differences = np.zeros(changed.shape)
    differences[changed] = ciede2000(_to_lab(first[changed]), _to_lab(second[changed]))
    return np.asarray(differences.mean((1, 2)))


def ciede2000(first: NDArray[Any], second: NDArray[Any]) -> NDArray[np.float64]:
    """Return the `[colours]` differences between two `[colours, 3]` arrays in CIELAB."""
    return np.asarray(_from_skimage("color", "deltaE_ciede2000")(first, second))


def _to_lab(pixels: Batch) -> NDArray[np.float64]:
    """Convert `[pixels, 3]` sRGB values, or `[pixels, 1]` grey values, to CIELAB."""
    rgb = np.broadcast_to(pixels, (len(pixels), 3)).astype(np.float64)
    return np.asarray(_from_skimage("color", "rgb2lab")(rgb))


def _load_lpips() -> Metric | None:
    """Return the LPIPS metric, or None if its package is not installed or does not load."""
    if find_spec("lpips") is None:
        return None
    try:
        # The package warns about its own calls of torchvision, which the user cannot change.
        with warnings.catch_warnings(action="ignore"):
            torch = import_module("torch")  # No other way of reading a corpus needs torch.
            network = import_module("lpips").LPIPS(net="alex", verbose=False)
    except Exception as error:
        log.warning(
            f"LPIPS is left out, as its package does not load. {describe(error)}\n"
            "It needs a torchvision that fits torch, and downloads AlexNet on first use."
        )
        return None

    def lpips(first: Batch, second: Batch) -> NDArray[np.float64]:
        # The network takes RGB images in -1..1.
        pair = [torch.tensor(images).expand(-1, 3, -1, -1) * 2 - 1 for images in (first, second)]
        zoom = math.ceil(_LEAST_LPIPS_SIDE / min(first.shape[2:]))
        if zoom > 1:
            pair = [torch.nn.functional.interpolate(images, scale_factor=zoom) for images in pair]
        with torch.no_grad():
            return np.asarray(network(*pair).flatten().numpy(), np.float64)

    return lpips
