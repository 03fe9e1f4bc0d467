"""Reading a corpus or a pack, even while its campaign runs."""

import dataclasses
import itertools
import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from fuzzcore.corpus.history import History
from fuzzcore.corpus.schema.conditions import StoredScores
from fuzzcore.corpus.schema.counters import ResumeState, SeedFlags
from fuzzcore.corpus.schema.dismissals import Dismissals
from fuzzcore.corpus.schema.findings import (
    ID_LENGTH,
    Finding,
    FindingRecord,
    ListedFinding,
    id_of,
    list_findings,
    make_finding,
    read_findings,
    with_explanation,
)
from fuzzcore.corpus.schema.header import (
    CLASS_NAMES,
    DISMISSALS,
    FINDING,
    HEADER,
    HISTORY,
    RESUME_STATE,
    RETIRED,
    SEED_FLAGS,
    SUMMARY,
    UNCOUNTED,
    Header,
)
from fuzzcore.corpus.schema.proofs import StoredProofs
from fuzzcore.corpus.schema.seeds import StoredSeeds
from fuzzcore.corpus.scores.result import Conditions, conditions_of
from fuzzcore.corpus.state import class_names_from
from fuzzcore.corpus.storage.access import snapshot
from fuzzcore.corpus.storage.locks import excluding_writers
from fuzzcore.corpus.storage.records import Record, Snapshot
from fuzzcore.corpus.summary import Summary, with_corpus
from fuzzcore.corpus.temporary import temporary_at
from fuzzcore.errors import InputError
from fuzzcore.inputs.classes import short_name
from fuzzcore.metrics import PerceptualMetrics

T = TypeVar("T")
#: A running campaign's file grows while a snapshot lasts, so findings are read in small parts.
_FINDINGS_PER_SNAPSHOT = 256


class FindingReader:
    """Reads a snapshot's findings, with the seeds, dismissals and proofs that belong to them.

    An example is read only when it is asked for, and only while `records` is open.
    """

    def __init__(self, records: Snapshot) -> None:
        self.records = records
        self.header = records.read(HEADER, Header.from_record)
        self.seeds = StoredSeeds.read(records, self.header)
        self.table = self.seeds.table
        self.class_names = records.read(CLASS_NAMES, class_names_from)
        self.dismissals = records.read(DISMISSALS, Dismissals.from_record)
        self._counts = records.read(RESUME_STATE, ResumeState.from_record).record_counts
        #: How many findings there must be under each prefix of keys.
        self._expected = {
            "": self._counts.findings,
            UNCOUNTED: self._counts.uncounted,
            RETIRED: self._counts.retired,
        }

    def listed(self, prefix: str = "") -> list[ListedFinding]:
        """Read the findings under a prefix such as RETIRED, in the form that is quick to read."""
        return list_findings(self.records, self.header, self.table, self._expected[prefix], prefix)

    @cached_property
    def findings(self) -> list[FindingRecord]:
        """The current findings, sorted by seed, including those that are dismissed."""
        return read_findings(self.records, self.header, self.table, self._counts.findings)

    @cached_property
    def fixed(self) -> list[FindingRecord]:
        """The findings of earlier models that the current model gets right."""
        count = self._counts.retired
        retired = read_findings(self.records, self.header, self.table, count, RETIRED)
        return [finding for finding in retired if finding.retired_as == "fixed"]

    @cached_property
    def uncounted(self) -> list[FindingRecord]:
        """The findings that do not count, unless the search has found an example that does."""
        count = self._counts.uncounted
        stored = read_findings(self.records, self.header, self.table, count, UNCOUNTED)
        return [finding for finding in stored if FINDING + finding.stored_key not in self.records]

    def starting_with(self, start: str) -> list[FindingRecord]:
        """Return the findings under any prefix of keys whose ids begin with `start`."""
        # An id is a digest of the key, so a whole id is found without parsing other findings.
        for prefix in self._expected if len(start) == ID_LENGTH else ():
            skipped = len(prefix + FINDING)
            for batch in self.records.batches(prefix + FINDING):
                for key in (key.decode() for key in batch if id_of(key[skipped:]) == start):
                    parse = FindingRecord.from_record
                    return [self.records.read(key, parse, key, self.header, self.table)]
        # This checks every record, so that a damaged finding is not taken for an unknown one.
        everything = itertools.chain.from_iterable(map(self.listed, self._expected))
        return [finding for finding in everything if finding.id.startswith(start)]

    def seed_flags(self) -> SeedFlags:
        """Read what each mutator has done with each seed that is not dropped."""
        flags = self.records.read(SEED_FLAGS, SeedFlags.from_record, self.header, len(self.table))
        return flags.of_seeds(~self.table.dropped)

    def claims(self) -> list[dict[str, Any]]:
        """Return, for each sweep or verification, which seeds it has broken, proved or left open.

        The items are those of `Corpus.claims`.
        """
        proofs = StoredProofs.read(self.records, self.header, self.table)
        # A finding can refute only a verification, which is the kind of claim that has a radius.
        needs_findings = any(proof.proof_spec.radius for proof in proofs.all.values())
        findings = self.listed() if needs_findings else []
        return proofs.totals(self.header, self.table, findings, with_rows=True)

    def scores(self) -> StoredScores:
        """Read what `conditions` has measured."""
        return StoredScores.read(self.records, self.header, self.table)

    def conditions(self) -> Conditions | None:
        """Return the result of `conditions`, or None if that did not make the corpus."""
        if not self.header.levels:
            return None
        return conditions_of(self.header, self.table, self.scores(), self.class_names)

    def example(self, finding: FindingRecord) -> NDArray[Any]:
        """Read a finding's example, in its stored form."""
        return finding.example(self.records, self.header)

    def finding(self, record: FindingRecord) -> Finding:
        """Read a finding's example and seed, and return the finding as the user gets it."""
        seed, is_dismissed = self.seeds.one(self.records, record.seed), record in self.dismissals
        finding = make_finding(
            record, self.example(record), seed, self.table, self.header.task, is_dismissed
        )
        return with_explanation(finding, record.explanation, self.class_names or ())

    def class_name(self, number: int) -> str:
        """Return a class's name up to the first comma, or else its number. -1 is "no class"."""
        return short_name(self.class_names or (), number)


@contextmanager
def open_findings(path: Path, with_totals: bool = True) -> Iterator[FindingReader]:
    """Open a snapshot of a corpus or a pack, and give a reader of its findings."""
    with snapshot(path, with_totals) as records:
        yield FindingReader(records)


class Corpus:
    """A read-only view of a corpus or a pack, as `fuzzcore.open` returns it.

    Each method reads the last commit. Nothing stays open in between, so the view needs no closing
    and blocks no campaign. Each method raises InputError if a record that it reads is damaged.

    Args:
        path: The folder of a corpus, or the file of a pack.

    Raises:
        InputError: The path is no corpus or pack, it is damaged, or its format is too new.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        self._temporary = temporary_at(self.path)  # This keeps a temporary corpus from deletion.
        self.header = self._read(HEADER, Header.from_record)

    def summary(self) -> Summary:
        """Return the campaign's totals.

        Returns:
            The totals as of the last commit. `stopped` is None while the campaign runs, and is
            "error" if the campaign was killed.
        """
        summary = self._read(SUMMARY, Summary.from_record)
        if summary.stopped is None and self.path.is_dir():
            with excluding_writers(self.path) as is_idle:
                if is_idle:
                    summary = self._read(SUMMARY, Summary.from_record)  # it may have just ended
            if is_idle and summary.stopped is None:  # it was killed before it could say so
                summary = dataclasses.replace(summary, stopped="error")
        return with_corpus(summary, self.path)

    def findings(self, *, fixed: bool = False, uncounted: bool = False) -> Iterator[Finding]:
        """Yield every finding with its best example, in the order of the seeds.

        Args:
            fixed: Yield the findings of earlier models that the current model gets right, in place
                of the current model's findings.
            uncounted: Yield the findings that do not count since the campaign changed, in place of
                those that do.

        Returns:
            An iterator of `Finding`, dismissed findings included. It reads a few examples at a
            time, so a corpus may be larger than the memory.

        Raises:
            InputError: The header was rewritten during the iteration, such as by `add`.
        """
        with ExitStack() as first:
            records = first.enter_context(snapshot(self.path, with_totals=False))
            reader = FindingReader(records)
            self.header = reader.header
            kind = "fixed" if fixed else "findings"
            findings: list[FindingRecord] = getattr(reader, "uncounted" if uncounted else kind)
            # The caller may take long, so a corpus gets a short snapshot for each part. A pack
            # never changes and is slow to open, so its snapshot stays open.
            if is_folder := self.path.is_dir():
                first.close()
            for start in range(0, len(findings), _FINDINGS_PER_SNAPSHOT):
                part = findings[start : start + _FINDINGS_PER_SNAPSHOT]
                newest = snapshot(self.path, with_totals=False) if is_folder else None
                with newest or nullcontext(records) as now:
                    batch = list(self._read_findings(now, part, reader))
                yield from batch

    def history(self) -> dict[str, NDArray[np.float64]]:
        """Return the main totals over time.

        Returns:
            Arrays of shape `[points]`, by name: `seconds`, `samples`, `queries`, `failures`,
            `findings`, `seeds_broken`, `class_pairs`, `coverage/NAME` for each criterion, and the
            Unix `time`. There are at most 400 points, and older points lie further apart. An
            unknown value is NaN.
        """
        return self._read(HISTORY, History.from_record).columns

    def claims(self) -> list[dict[str, Any]]:
        """Return the results of the corpus's sweeps and verifications.

        Returns:
            The items of `Summary.claims`. Each also has `seeds`, which lists the seeds that are
            `broken`, `proved`, `open` (undecided) and `off_grid`, by their rows in the user's data.
        """
        with open_findings(self.path) as reader:
            return reader.claims()

    def conditions(self) -> Conditions | None:
        """Return the scores of a corpus that `fuzzcore.conditions` made.

        Returns:
            That function's result as of the last commit, without a gate. None for other corpora.
        """
        with open_findings(self.path) as reader:
            return reader.conditions()

    def class_names(self) -> list[str]:
        """Return the names of the classes.

        Returns:
            The names by class number. The list is empty if the names are not known.
        """
        return self._read(CLASS_NAMES, class_names_from) or []

    def quality(self) -> dict[str, dict[str, float]]:
        """Measure how visible the findings' changes are. This reads every example.

        Returns:
            For each mutator that has findings: their number under `findings`, and the mean of each
            measure that applies to the inputs, such as `l2` or `ssim`.
        """
        metrics, findings = PerceptualMetrics(self.header.space), self.findings()
        sums: defaultdict[str, Any] = defaultdict(float)
        while part := list(itertools.islice(findings, metrics.rows)):
            columns = metrics(np.stack([f.input for f in part]), np.stack([f.seed for f in part]))
            # The first column counts the findings, and each further one is a measure.
            rows = np.stack([np.ones(len(part)), *columns.values()], 1)
            for finding, row in zip(part, rows, strict=True):
                sums[finding.mutator] += row
        return {
            name: {"findings": int(row[0])}
            | dict(zip(metrics.names, (row[1:] / row[0]).tolist(), strict=True))
            for name, row in sorted(sums.items())
        }

    def _read(self, key: str, parse: Callable[[Record], T]) -> T:
        """Return one parsed record of the last commit."""
        with snapshot(self.path, with_totals=key == SUMMARY) as records:
            return records.read(key, parse)

    def _read_findings(
        self, records: Snapshot, findings: list[FindingRecord], reader: FindingReader
    ) -> Iterator[Finding]:
        """Point `reader` at the newer snapshot `records`, and yield the `findings` that remain.

        Raise InputError if the header has been rewritten since `reader` was made.
        """
        if records.read(HEADER, Header.from_record).revision != reader.header.revision:
            raise InputError(f"{self.path} was rewritten while it was read.", "Try again.")
        reader.records = records
        for key in (finding.keys[0] for finding in findings):
            # The finding is read again, because a running campaign may have changed or dropped it.
            if key in records:
                finding = records.read(
                    key, FindingRecord.from_record, key, reader.header, reader.table
                )
                yield reader.finding(finding)

    def __fspath__(self) -> str:
        return str(self.path)

    def _repr_html_(self) -> str:
        from fuzzcore.corpus.display import corpus_html  # Only a notebook needs it.

        return corpus_html(self)

    def __repr__(self) -> str:
        return f"Corpus({str(self.path)!r})"


def with_conditions(summary: Summary, path: Path) -> Summary:
    """Return the totals of the corpus at `path` with all of its `conditions`, if it has any."""
    if not (summary.conditions and (result := Corpus(path).conditions())):
        return summary
    return with_corpus(dataclasses.replace(summary, conditions=result.as_dict()), path)


def open(path: str | os.PathLike[str]) -> Corpus:
    """Open a corpus or a pack for reading.

    This needs neither the model nor torch, and works while the campaign runs.

    Args:
        path: The folder of a corpus, or the file of a pack.

    Returns:
        A `Corpus`, which gives the campaign's totals and findings. It needs no closing.

    Raises:
        InputError: The path is no corpus or pack, it is damaged, or its format is too new.
    """
    return Corpus(path)
