"""Reading a corpus, also while its campaign runs."""

import dataclasses
import itertools
import os
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from fuzzcore.corpus import folder
from fuzzcore.corpus.findings import Entry, Finding, finding_from, read_entries
from fuzzcore.corpus.schema import CLASS_NAMES, EXAMPLE, FINDING, SUMMARY, StoredSeeds, read_header
from fuzzcore.corpus.store import Snapshot, snapshot
from fuzzcore.corpus.summary import Summary
from fuzzcore.quality.gauge import Gauge

_FINDINGS_PER_SNAPSHOT = 128


class Corpus:
    """A view of a corpus. It holds nothing open, so it needs no closing and blocks no campaign."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        folder.require_corpus(self.path)
        with snapshot(self.path) as records:
            self.header = read_header(records)

    def summary(self) -> Summary:
        """The totals as of the last commit."""
        summary = self._stored_summary()
        if summary.stopped is None:
            with folder.idle(self.path) as is_idle:
                summary = self._stored_summary()
            if is_idle and summary.stopped is None:  # killed before it could say so
                return dataclasses.replace(summary, stopped="error")
        return summary

    def findings(self) -> Iterator[Finding]:
        """Every finding, by seed, each with its closest example."""
        with snapshot(self.path) as records:
            entries, seeds = read_entries(records), StoredSeeds(records)
        for start in range(0, len(entries), _FINDINGS_PER_SNAPSHOT):
            with snapshot(self.path) as records:
                part = entries[start : start + _FINDINGS_PER_SNAPSHOT]
                findings = [_read_finding(records, entry.key, seeds) for entry in part]
            yield from filter(None, findings)

    def class_names(self) -> list[str]:
        """By class number. Empty if they are not known."""
        with snapshot(self.path) as records:
            return list(records.get(CLASS_NAMES).facts["names"] or ())

    def quality(self) -> dict[str, dict[str, float]]:
        """By mutator: its `findings`, and the mean of each measure of how visible they are."""
        gauge, findings = Gauge(self.header.space), self.findings()
        sums: defaultdict[str, Any] = defaultdict(float)
        while part := list(itertools.islice(findings, gauge.rows)):
            columns = gauge(np.stack([f.input for f in part]), np.stack([f.seed for f in part]))
            rows = np.stack([np.ones(len(part)), *columns.values()], 1)
            for finding, row in zip(part, rows, strict=True):
                sums[finding.mutator] += row
        return {
            name: {"findings": int(row[0])}
            | dict(zip(gauge.names, (row[1:] / row[0]).tolist(), strict=True))
            for name, row in sorted(sums.items())
        }

    def _stored_summary(self) -> Summary:
        with snapshot(self.path) as records:
            return Summary.from_record(records.get(SUMMARY))

    def __repr__(self) -> str:
        return f"Corpus({str(self.path)!r})"


def _read_finding(records: Snapshot, key: str, seeds: StoredSeeds) -> Finding | None:
    # Read the entry again: a running campaign may have replaced it since it was listed.
    record = records.find(FINDING + key)
    if record is None:
        return None
    entry = Entry(**record.facts)
    example = records.get(EXAMPLE + key).arrays["x"]
    return finding_from(entry, example, seeds.one(records, entry.seed), seeds.table)


def open(path: str | os.PathLike[str]) -> Corpus:
    """Open a corpus for reading."""
    return Corpus(path)
