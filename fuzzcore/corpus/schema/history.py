"""The totals over time, in a bounded number of points."""

import time
from dataclasses import dataclass, field
from typing import Self

import numpy as np
from numpy.typing import NDArray

from fuzzcore.corpus.storage.records import Record, expect
from fuzzcore.corpus.summary import Summary

_MOST_POINTS = 400
_COUNTS = ("seconds", "samples", "queries", "failures", "findings", "seeds_broken", "class_pairs")


@dataclass
class History:
    #: The summary's counts, `coverage/NAME` and the Unix `time`. What is not known is NaN.
    columns: dict[str, NDArray[np.float64]] = field(default_factory=dict)

    def add(self, summary: Summary) -> None:
        point = {name: getattr(summary, name) for name in _COUNTS} | {"time": time.time()}
        point |= {f"coverage/{name}": part["covered"] for name, part in summary.coverage.items()}
        unknown = np.full(len(self.columns.get("seconds", ())), np.nan)
        self.columns = {
            name: np.append(self.columns.get(name, unknown), np.nan if value is None else value)
            for name, value in point.items()
        }
        while len(seconds := self.columns["seconds"]) > _MOST_POINTS:
            # Points thin out with their age, but for the first ones, where most is found.
            room = np.minimum(seconds[-1] - seconds, 4 * (seconds - seconds[0]))[1:-1] + 1
            dullest = 1 + ((seconds[2:] - seconds[:-2]) / room).argmin()
            self.columns = {name: np.delete(v, dullest) for name, v in self.columns.items()}

    def record(self) -> Record:
        return Record(arrays=self.columns)

    @classmethod
    def from_record(cls, record: Record) -> Self:
        shape = (len(record.arrays.get("seconds", ())),)
        expect(all(v.shape == shape and v.dtype == np.float64 for v in record.arrays.values()))
        return cls(dict(sorted(record.arrays.items())))
