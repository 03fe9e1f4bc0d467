"""A judged batch as the bookkeeping needs it: on the host, where small vectors are cheap."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

OUTCOMES = 2**31
# Batch size, memory layout and hardware move logits by up to about 4e-5.
LEAST_SEVERITY = 1e-3


@dataclass(frozen=True)
class Results:
    #: `[rows]`.
    seed_ids: NDArray[np.int64]
    labels: NDArray[np.int64]
    predicted: NDArray[np.int64]
    distances: NDArray[np.float32]
    #: `[oracles, rows]`.
    failed: NDArray[np.bool_]
    abstained: NDArray[np.bool_]
    outcome: NDArray[np.int64]
    severity: NDArray[np.float32]

    @property
    def solid(self) -> NDArray[np.bool_]:
        """`[oracles, rows]`: the failures that are severe enough to be stored."""
        return self.failed & (self.severity >= LEAST_SEVERITY)
