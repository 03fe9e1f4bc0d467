"""Counters. Each origin, which is one stream of random numbers, has its own, and they add up."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from fuzzcore.corpus.records import Record
from fuzzcore.engine.results import PAIR_BASE, Results


@dataclass
class Tally:
    #: `[mutators]`.
    samples: NDArray[np.int64]
    rejected: NDArray[np.int64]
    failures: NDArray[np.int64]
    abstained: NDArray[np.int64]
    #: The parents that each was given, and its samples that were aimed at a class.
    visits: NDArray[np.int64]
    aimed: NDArray[np.int64]
    mutator_seconds: NDArray[np.float64]
    #: `[mutators, seeds]`: had a mutant; had a sample; failed with the class that was aimed at.
    attempted: NDArray[np.bool_]
    tried: NDArray[np.bool_]
    on_target: NDArray[np.bool_]
    #: Failures by (label, predicted class). Only the cells that occur, so 1,000 classes are fine.
    confusion: Counter[tuple[int, int]] = field(default_factory=Counter)
    queries: int = 0
    surrogate_queries: int = 0
    seconds: float = 0.0

    @classmethod
    def empty(cls, mutators: int, seeds: int) -> Self:
        counts, marks = np.zeros((6, mutators), np.int64), np.zeros((3, mutators, seeds), np.bool_)
        arrays: list[Any] = [*counts, np.zeros(mutators), *marks]
        return cls(*arrays)

    def count(self, mutator: int, results: Results, aims: NDArray[np.int64] | None) -> None:
        if aims is not None and results.predicted.ndim == 1:
            self.aimed[mutator] += len(aims)
            hits = results.solid.any(0) & (results.predicted == aims)
            self.on_target[mutator, results.seed_ids[hits]] = True
        failed = results.failed.any(0)
        self.samples[mutator] += failed.size
        self.failures[mutator] += failed.sum()
        self.abstained[mutator] += (results.abstained.any(0) & ~failed).sum()
        self.tried[mutator, results.seed_ids] = True
        pairs = results.pairs[failed]
        cells, counts = np.unique(pairs[pairs >= 0], return_counts=True)
        for cell, count in zip(cells.tolist(), counts.tolist(), strict=True):
            self.confusion[divmod(cell, PAIR_BASE)] += count

    def __add__(self, other: Self) -> Self:
        return type(self)(**{name: mine + vars(other)[name] for name, mine in vars(self).items()})

    def cells(self) -> list[list[int]]:
        """The confusion matrix as sorted `[label, predicted, failures]`."""
        return sorted([*cell, count] for cell, count in self.confusion.items())

    def record(self) -> Record:
        arrays = dict(vars(self)) | {"confusion": np.array(self.cells(), np.int64).reshape(-1, 3)}
        names = "queries", "surrogate_queries", "seconds"
        return Record({name: arrays.pop(name) for name in names}, arrays)

    @classmethod
    def from_record(cls, record: Record) -> Self:
        arrays: dict[str, Any] = {name: array.copy() for name, array in record.arrays.items()}
        cells = arrays.pop("confusion").tolist()
        confusion = Counter({(label, predicted): count for label, predicted, count in cells})
        return cls(**arrays, **record.facts, confusion=confusion)
