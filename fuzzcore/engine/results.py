"""A judged batch as the bookkeeping needs it: on the host, where small vectors are cheap."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from fuzzcore.corpus.schema.counters import PAIR_BASE, Counters, SeedFlags

# Batch size, memory layout and hardware move ordinary logits by up to about 4e-5. Oracles divide
# by the scores' unit, so that this holds at any scale.
LEAST_SEVERITY = 1e-3
_BY_ORACLE = ("failed", "abstained", "outcome", "severity")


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
    #: `[rows, outputs]`, or NaN where the model raised or gave a bare label.
    scores: NDArray[np.float32]
    #: `[oracles, rows]`.
    failed: NDArray[np.bool_]
    abstained: NDArray[np.bool_]
    outcome: NDArray[np.int64]
    severity: NDArray[np.float32]
    #: `[rows]`: what the model raised, in words, or "" where it answered.
    raised: NDArray[np.object_]

    @property
    def significant(self) -> NDArray[np.bool_]:
        """`[oracles, rows]`: the failures that are severe enough to be stored."""
        return self.failed & (self.severity >= LEAST_SEVERITY)

    @property
    def pairs(self) -> NDArray[np.int64]:
        """`[rows]`: each one's class pair, or -1 where it has no wrong class."""
        if self.labels.ndim > 1:
            return np.full_like(self.seed_ids, -1)
        is_pair = (self.labels != self.predicted) & (self.predicted >= 0)
        return np.where(is_pair, self.labels * PAIR_BASE + self.predicted, -1)

    def widened(self, oracles: int, outputs: int) -> Self:
        """With so many oracles and scores, as those of a model that raises may lack."""
        missing = [(0, oracles - len(self.failed)), (0, 0)]
        verdicts: dict[str, Any] = {n: np.pad(getattr(self, n), missing) for n in _BY_ORACLE}
        scores = np.broadcast_to(self.scores, (len(self.scores), outputs))
        return replace(self, scores=scores, **verdicts)

    @classmethod
    def joined(cls, parts: Sequence[Self], order: NDArray[Any]) -> Self:
        """`order` picks from all of their rows."""

        def column(name: str) -> NDArray[Any]:
            axis = int(name in _BY_ORACLE)
            return np.concatenate([getattr(part, name) for part in parts], axis).take(order, axis)

        return cls(**{name: column(name) for name in vars(parts[0])})

    def count(self, tally: Counters, mutator: int, is_unguided: bool) -> None:
        failed = self.failed.any(0)
        tally.samples[mutator] += failed.size
        tally.failures[mutator] += failed.sum()
        tally.abstained[mutator] += (self.abstained.any(0) & ~failed).sum()
        if is_unguided:
            tally.unguided_samples[mutator] += failed.size
            tally.unguided_failures[mutator] += failed.sum()
        pairs = self.pairs[failed]
        cells, counts = np.unique(pairs[pairs >= 0], return_counts=True)
        for cell, count in zip(cells.tolist(), counts.tolist(), strict=True):
            tally.confusion[divmod(cell, PAIR_BASE)] += count

    def count_aims(
        self, tally: Counters, marks: SeedFlags, mutator: int, aims: NDArray[np.int64]
    ) -> None:
        if self.predicted.ndim == 1:
            tally.aimed[mutator] += len(aims)
            hits = self.significant.any(0) & (self.predicted == aims)
            marks.on_target[mutator, self.seed_ids[hits]] = True
