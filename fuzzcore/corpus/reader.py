"""A corpus's findings as a list to choose from. Examples are read only when they are asked for."""

import dataclasses
import itertools
import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fuzzcore.corpus.schema.counters import ResumeState, SeedFlags
from fuzzcore.corpus.schema.findings import (
    Dismissals,
    Finding,
    FindingRecord,
    finding_from,
    read_entries,
    read_entry,
)
from fuzzcore.corpus.schema.header import (
    CLASS_NAMES,
    DISMISSALS,
    HEADER,
    HISTORY,
    MARKS,
    PROGRESS,
    SUMMARY,
    Header,
)
from fuzzcore.corpus.schema.history import History
from fuzzcore.corpus.schema.proofs import Claims
from fuzzcore.corpus.schema.seeds import StoredSeeds
from fuzzcore.corpus.state import class_names_from
from fuzzcore.corpus.storage.access import snapshot
from fuzzcore.corpus.storage.lock import idle
from fuzzcore.corpus.storage.snapshot import Snapshot
from fuzzcore.corpus.summary import Summary
from fuzzcore.errors import InputError
from fuzzcore.metrics import PerceptualMetrics


class FindingReader:
    """Examples can be read only while `records` are open."""

    def __init__(self, records: Snapshot) -> None:
        self.records = records
        self.header = records.read(HEADER, Header.from_record)
        self.seeds = StoredSeeds.read(records, self.header)
        self.table = self.seeds.table
        self.class_names = records.read(CLASS_NAMES, class_names_from)
        self.dismissals = records.read(DISMISSALS, Dismissals.from_record)
        self._counts = records.read(PROGRESS, ResumeState.from_record).inventory

    @cached_property
    def entries(self) -> list[FindingRecord]:
        """By seed, dismissed ones included."""
        return read_entries(self.records, self.header, self.table, self._counts.findings)

    @cached_property
    def fixed(self) -> list[FindingRecord]:
        """Those of an earlier model that the present one gets right."""
        retired = read_entries(self.records, self.header, self.table, self._counts.retired, True)
        return [entry for entry in retired if entry.fate == "fixed"]

    def marks(self) -> SeedFlags:
        size = len(self.header.components.mutators), len(self.table)
        return self.records.read(MARKS, lambda record: SeedFlags.from_record(record, *size))

    def claims(self) -> list[dict[str, Any]]:
        """Each with the rows of its broken, proved and open seeds."""
        claims = Claims.read(self.records, self.header, self.table)
        return claims.totals(self.header, self.table, self.entries if claims.all else [], True)

    def example(self, entry: FindingRecord) -> NDArray[Any]:
        return entry.example(self.records, self.header)

    def finding(self, entry: FindingRecord) -> Finding:
        seed = self.seeds.one(self.records, entry.seed)
        return finding_from(entry, self.example(entry), seed, self.table, entry in self.dismissals)

    def class_name(self, number: int) -> str:
        """Its first synonym, or else the number."""
        names = self.class_names or ()
        if number < 0:
            return "no class"
        return names[number].partition(",")[0] if number < len(names) else str(number)


@contextmanager
def listing(path: Path) -> Iterator[FindingReader]:
    with snapshot(path) as records:
        yield FindingReader(records)


_FINDINGS_PER_SNAPSHOT = 256


class Corpus:
    """A view of a corpus or a pack. It holds nothing open, and so blocks no campaign."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        with snapshot(self.path) as records:
            self.header = records.read(HEADER, Header.from_record)

    def summary(self) -> Summary:
        """The totals as of the last commit."""
        summary = self._stored_summary()
        if summary.stopped is None and self.path.is_dir():
            with idle(self.path) as is_idle:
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
            listed = FindingReader(records)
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
            return records.read(HISTORY, History.from_record).columns

    def claims(self) -> list[dict[str, Any]]:
        """As in the summary, and under `seeds` the rows that are broken, proved and open."""
        with snapshot(self.path) as records:
            return FindingReader(records).claims()

    def class_names(self) -> list[str]:
        """By class number. Empty if they are not known."""
        with snapshot(self.path) as records:
            return records.read(CLASS_NAMES, class_names_from) or []

    def quality(self) -> dict[str, dict[str, float]]:
        """By mutator: its `findings`, and the mean of each measure of how visible they are."""
        gauge, findings = PerceptualMetrics(self.header.space), self.findings()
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
            return records.read(SUMMARY, Summary.from_record)

    def _read_findings(
        self, records: Snapshot, entries: list[FindingRecord], listed: FindingReader
    ) -> Iterator[Finding]:
        if records.read(HEADER, Header.from_record).revision != listed.header.revision:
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
