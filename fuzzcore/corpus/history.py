"""A bounded number of a campaign's earlier totals, for the report's charts."""

import time
from dataclasses import dataclass, field
from typing import Self

import numpy as np
from numpy.typing import NDArray

from fuzzcore.corpus.storage.records import Record, by_key, expect
from fuzzcore.corpus.summary import Summary

_MAX_POINTS = 400
_TOTALS = ("seconds", "samples", "queries", "failures", "findings", "seeds_broken", "class_pairs")


@dataclass
class History:
    """The totals over time. Each commit adds a point, and older points are thinned out."""

    #: Some of the summary's totals, `coverage/NAME` and the Unix `time`. NaN means unknown.
    columns: dict[str, NDArray[np.float64]] = field(default_factory=dict)

    def add(self, summary: Summary) -> None:
        """Append a point, and drop an older one if there are too many."""
        totals = by_key(summary)
        point = {key: totals[key] for key in _TOTALS} | {"time": time.time()}
        point |= {f"coverage/{name}": part["covered"] for name, part in summary.coverage.items()}
        unknown = np.full(len(self.columns.get("seconds", ())), np.nan)
        self.columns = {
            key: np.append(self.columns.get(key, unknown), np.nan if value is None else value)
            for key, value in point.items()
        }
        while len(seconds := self.columns["seconds"]) > _MAX_POINTS:
            # Drop the point that leaves the smallest gap for its age. Points near the start stay
            # dense too, because most findings come early.
            allowed_gap = np.minimum(seconds[-1] - seconds, 4 * (seconds - seconds[0]))[1:-1] + 1
            dropped = 1 + ((seconds[2:] - seconds[:-2]) / allowed_gap).argmin()
            self.columns = {key: np.delete(v, dropped) for key, v in self.columns.items()}

    def record(self) -> Record:
        return Record(arrays=self.columns)

    @classmethod
    def from_record(cls, record: Record) -> Self:
        shape = (len(record.arrays.get("seconds", ())),)
        expect(all(v.shape == shape and v.dtype == np.float64 for v in record.arrays.values()))
        return cls(dict(sorted(record.arrays.items())))
