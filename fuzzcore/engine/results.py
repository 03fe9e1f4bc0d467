"""A judged batch as the bookkeeping needs it: on the host, where small vectors are cheap."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

OUTCOMES = 2**31
#: A class pair is its true class times this, plus its wrong class.
PAIR_BASE = 2**32
# Batch size, memory layout and hardware move logits by up to about 4e-5.
LEAST_SEVERITY = 1e-3


@dataclass(frozen=True)
class Results:
    #: `[rows]`.
    seed_ids: NDArray[np.int64]
    distances: NDArray[np.float32]
    #: `[rows]` classes, where -1 stands for scores with NaN; or `[rows, outputs]` values.
    labels: NDArray[Any]
    predicted: NDArray[Any]
    #: The same for each model of --against, along the second axis.
    against: NDArray[Any]
    #: `[oracles, rows]`.
    failed: NDArray[np.bool_]
    abstained: NDArray[np.bool_]
    outcome: NDArray[np.int64]
    severity: NDArray[np.float32]

    @property
    def solid(self) -> NDArray[np.bool_]:
        """`[oracles, rows]`: the failures that are severe enough to be stored."""
        return self.failed & (self.severity >= LEAST_SEVERITY)

    @property
    def pairs(self) -> NDArray[np.int64]:
        """`[rows]`: each one's class pair, or -1 where it has no wrong class."""
        if self.labels.ndim > 1:
            return np.full_like(self.seed_ids, -1)
        is_pair = (self.labels != self.predicted) & (self.predicted >= 0)
        return np.where(is_pair, self.labels * PAIR_BASE + self.predicted, -1)
