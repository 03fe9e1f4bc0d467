"""Every measure that has a meaning for a campaign's inputs."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fuzzcore.quality.colour import mean_difference
from fuzzcore.quality.learned import Metric, lpips
from fuzzcore.quality.ssim import ssim

NORMS = {"l0": 0, "l1": 1, "l2": 2, "linf": np.inf}
MEASURES = (*NORMS, "ssim", "ciede2000", "lpips")

_VALUES_AT_ONCE = 2**17


class Gauge:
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
