"""LPIPS (Zhang et al. 2018), through its authors' package."""

import warnings
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec

import numpy as np
from numpy.typing import NDArray

from fuzzcore.errors import describe, log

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
