"""A judged batch in NumPy arrays, since small vectors are cheaper to count there than in torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from fuzzcore.contracts.batches import Samples, Trial

# Batch size, memory layout and hardware move ordinary logits by up to about 4e-5. Oracles divide
# by the scores' unit, so that this holds at any scale.
LEAST_SEVERITY = 1e-3
#: The fields of `Results` that have one row for each oracle.
_VERDICT_FIELDS = ("failed", "abstained", "outcome", "severity")


@dataclass(frozen=True)
class Results:
    """The verdicts on a batch, with what is needed to count and to store them."""

    #: `[rows]`.
    seed_ids: NDArray[np.int64]
    distances: NDArray[np.float32]
    #: `[rows, ...]`. A predicted class is -1 where the model gave none, as for NaN.
    labels: NDArray[Any]
    predicted: NDArray[Any]
    #: `[rows, models, ...]`: the predictions of the models of --against.
    against: NDArray[Any]
    #: `[rows, outputs]`, or NaN where the model raised or gave a bare label.
    scores: NDArray[np.float32]
    #: `[rows]`: the number that stands for the right and the predicted class together, or -1 if
    #: the row has no wrong class.
    pairs: NDArray[np.int64]
    #: `[rows]`: what the model raised, in words, or "" where it answered.
    raised: NDArray[np.object_]
    #: `[oracles, rows]`. Where the model raised, one more oracle at the end has failed the row.
    failed: NDArray[np.bool_]
    abstained: NDArray[np.bool_]
    outcome: NDArray[np.int64]
    severity: NDArray[np.float32]

    @property
    def significant(self) -> NDArray[np.bool_]:
        """`[oracles, rows]`: the failures that are severe enough to be stored."""
        return self.failed & (self.severity >= LEAST_SEVERITY)

    @property
    def passed(self) -> NDArray[np.bool_]:
        """`[rows]`: the rows that every oracle has judged, and none has failed."""
        return np.asarray(~(self.failed | self.abstained).any(0))

    @classmethod
    def joined(cls, parts: Sequence[Self], order: NDArray[Any], oracles: int) -> Self:
        """Return the rows of all parts in this order, with verdicts for so many oracles."""
        columns = {}
        for name in vars(parts[0]):
            arrays = [getattr(part, name) for part in parts]
            if name in _VERDICT_FIELDS:
                arrays = [np.pad(array, [(0, oracles - len(array)), (0, 0)]) for array in arrays]
                columns[name] = np.concatenate(arrays, 1)[:, order]
            else:
                columns[name] = np.concatenate(arrays)[order]
        return cls(**columns)


class Evaluated(NamedTuple):
    """Samples that were run and judged together."""

    samples: Samples
    #: The model's answers, as trackers see them. None for a sample on which the model raised.
    trial: Trial | None
    results: Results


@dataclass(frozen=True)
class Candidates:
    """Failures that may become findings, as positions in the `[oracles, rows]` of a `Results`."""

    oracles: NDArray[np.intp]
    rows: NDArray[np.intp]

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, chosen: NDArray[Any] | slice) -> Self:
        return type(self)(self.oracles[chosen], self.rows[chosen])
