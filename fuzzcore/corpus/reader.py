"""Reading a corpus, also while its campaign runs."""

import dataclasses
import itertools
import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fuzzcore.corpus import folder, schema
from fuzzcore.corpus.access import snapshot
from fuzzcore.corpus.contents import class_names_from
from fuzzcore.corpus.findings import Entry, Finding, read_entry
from fuzzcore.corpus.history import History
from fuzzcore.corpus.listing import Listing
from fuzzcore.corpus.schema import Header
from fuzzcore.corpus.snapshot import Snapshot
from fuzzcore.corpus.summary import Summary
from fuzzcore.errors import InputError
from fuzzcore.quality.gauge import Gauge

_FINDINGS_PER_SNAPSHOT = 256


class Corpus:
    """A view of a corpus or a pack. It holds nothing open, and so blocks no campaign."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        with snapshot(self.path) as records:
            self.header = records.read(schema.HEADER, Header.from_record)

    def summary(self) -> Summary:
        """The totals as of the last commit."""
        summary = self._stored_summary()
        if summary.stopped is None and self.path.is_dir():
            with folder.idle(self.path) as is_idle:
                summary = self._stored_summary()
            if is_idle and summary.stopped is None:  # killed before it could say so
                return dataclasses.replace(summary, stopped="error")
        return summary

    def findings(self, *, fixed: bool = False) -> Iterator[Finding]:
        """Every finding, by seed, each with its closest example.

        With `fixed`, those of an earlier model that the present one gets right.
        """
        with ExitStack() as first:
            records = first.enter_context(snapshot(self.path))
            listed = Listing(records)
            self.header, entries = listed.header, listed.fixed if fixed else listed.entries
            if is_folder := self.path.is_dir():  # the caller may take long, and a campaign may run
                first.close()
            for start in range(0, len(entries), _FINDINGS_PER_SNAPSHOT):
                part = entries[start : start + _FINDINGS_PER_SNAPSHOT]
                with snapshot(self.path) if is_folder else nullcontext(records) as now:
                    findings = list(self._read_findings(now, part, listed))
                yield from findings

    def history(self) -> dict[str, NDArray[np.float64]]:
        """The main totals over time, a column each. Older points lie further apart."""
        with snapshot(self.path) as records:
            return records.read(schema.HISTORY, History.from_record).columns

    def claims(self) -> list[dict[str, Any]]:
        """As in the summary, and under `seeds` the rows that are broken, proved and open."""
        with snapshot(self.path) as records:
            return Listing(records).claims()

    def class_names(self) -> list[str]:
        """By class number. Empty if they are not known."""
        with snapshot(self.path) as records:
            return records.read(schema.CLASS_NAMES, class_names_from) or []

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
            return records.read(schema.SUMMARY, Summary.from_record)

    def _read_findings(
        self, records: Snapshot, entries: list[Entry], listed: Listing
    ) -> Iterator[Finding]:
        if records.read(schema.HEADER, Header.from_record).revision != listed.header.revision:
            raise InputError(f"{self.path} was rewritten while it was read.", "Try again.")
        listed.records = records
        for key in (entry.keys[0] for entry in entries):
            # Read again: a running campaign may have replaced or displaced it since.
            if key in records:
                yield listed.finding(read_entry(records, key, listed.header, listed.table))

    def __repr__(self) -> str:
        return f"Corpus({str(self.path)!r})"


def open(path: str | os.PathLike[str]) -> Corpus:
    """Open a corpus or a pack for reading."""
    return Corpus(path)
