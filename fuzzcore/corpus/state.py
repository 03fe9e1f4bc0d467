"""A whole corpus in memory, except its examples, and the check that all its records are valid.

Resuming, merging and salvaging work on a `CorpusState`.
"""

import hashlib
import json
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from fuzzcore.corpus.history import History
from fuzzcore.corpus.schema.conditions import StoredScores
from fuzzcore.corpus.schema.counters import Counters, RecordCounts, ResumeState, SeedFlags
from fuzzcore.corpus.schema.dismissals import Dismissals
from fuzzcore.corpus.schema.examples import check_examples
from fuzzcore.corpus.schema.findings import FindingRecord, read_findings
from fuzzcore.corpus.schema.header import (
    CLASS_NAMES,
    COMPONENT,
    COUNTERS,
    DISMISSALS,
    HEADER,
    HISTORY,
    PROOFS,
    RESUME_STATE,
    RETIRED,
    SEED_FLAGS,
    SUMMARY,
    UNCOUNTED,
    Header,
)
from fuzzcore.corpus.schema.proofs import StoredProofs
from fuzzcore.corpus.schema.queue import MAIN, StoredQueue, part_names
from fuzzcore.corpus.schema.seeds import SeedTable, StoredSeeds, seed_records
from fuzzcore.corpus.storage.records import (
    CorruptRecord,
    Record,
    Snapshot,
    encode,
    expect,
    from_json,
    parsing,
    verified,
)
from fuzzcore.corpus.summary import Stopped, Summary, summary_of
from fuzzcore.util.paths import stored_json

#: The key of the scheduler's state. That of any other component is KIND/NAME.
SCHEDULER = "scheduler"


@dataclass(frozen=True)
class ComponentState:
    """The saved state of one component."""

    #: The plain values of the component's `state_dict`. They are JSON within a string, because they
    #: may hold infinity. With None the component starts anew, and a tracker is rebuilt by replay.
    values: str | None
    #: The tensors of the `state_dict`.
    arrays: dict[str, NDArray[Any]]
    #: A tracker's `covered` and `total`.
    coverage: dict[str, int | float | None] | None = None
    #: A tracker's `covered` and `total` for each layer.
    layers: dict[str, dict[str, float | None]] | None = None

    def record(self) -> Record:
        values = self.values and stored_json(self.values)
        return Record(
            {"state": values, "coverage": self.coverage, "layers": self.layers}, self.arrays
        )

    @classmethod
    def from_record(cls, record: Record) -> Self:
        values, coverage = record.meta["state"], record.meta["coverage"]
        expect(values is None or isinstance(json.loads(values), dict))
        if coverage is not None:
            expect(isinstance(coverage["covered"], int | float) and "total" in coverage)
        layers = record.meta["layers"]
        for part in from_json(dict[str, dict[str, float | None]], layers or {}).values():
            expect(part["covered"] is not None and "total" in part)
        return cls(values, record.arrays, coverage, layers)

    @property
    def covered(self) -> float:
        """A tracker's coverage, or 0 if it is not known."""
        return (self.coverage or {}).get("covered") or 0

    @property
    def digest(self) -> bytes:
        """A digest that is equal for equal states."""
        return hashlib.sha256(encode(b"", self.record())).digest()

    def reset_copy(self) -> Self:
        """Return a state from which the component starts anew. The coverage figures are kept."""
        return replace(self, values=None, arrays={})


def component_keys(header: Header) -> list[str]:
    """Return the key of every component's state."""
    names = header.components
    kinds = {"mutator": names.mutators, "oracle": names.oracles, "tracker": names.trackers}
    return [SCHEDULER, *(f"{kind}/{name}" for kind in kinds for name in kinds[kind])]


def class_names_from(record: Record) -> list[str] | None:
    """Parse the record of class names, which holds None if the names are not known."""
    names = record.meta["names"]
    return None if names is None else from_json(list[str], names)


@dataclass
class CorpusState:
    """Every record of a corpus, parsed, except the findings' examples."""

    header: Header
    table: SeedTable
    #: `[seeds, *shape]`: the seeds' inputs, in their stored form.
    seeds: NDArray[Any]
    class_names: list[str] | None
    resume_state: ResumeState
    stopped: Stopped | None
    history: History
    #: The counters of each stream of random numbers, by the id of the stream.
    counters_by_stream: dict[str, Counters]
    seed_flags: SeedFlags
    #: The current model's findings, and the retired findings of earlier models.
    findings: list[FindingRecord]
    retired: list[FindingRecord]
    dismissals: Dismissals
    proofs: StoredProofs
    #: The components' states, by `component_keys`.
    states: dict[str, ComponentState]
    #: All parts of the queue joined into one, or None if a salvage lost the queue.
    queue: StoredQueue | None
    #: The findings that do not count since the campaign changed.
    uncounted: list[FindingRecord] = field(default_factory=list)
    scores: StoredScores = field(default_factory=StoredScores)

    @classmethod
    def read(cls, records: Snapshot, whole: bool = True) -> Self:
        """Read a corpus. Raise CorruptRecord if a record is missing or damaged.

        Unless `whole`, leave out the findings and the queue, which grow with the campaign.
        """
        header = records.read(HEADER, Header.from_record)
        stored = StoredSeeds.read(records, header)
        table, seeds = stored.table, stored.all(records)
        resume_state = records.read(RESUME_STATE, ResumeState.from_record)
        expected = resume_state.record_counts
        origins, parts = records.keys(COUNTERS), part_names(records)
        if (len(origins), len(parts)) != (expected.origins, expected.queues):
            raise CorruptRecord("some of its counters, or a part of its queue, are missing")
        queues = [StoredQueue.read(records, part, header, seeds) for part in parts if whole]

        def findings(count: int, kind: str = "") -> list[FindingRecord]:
            return read_findings(records, header, table, count, kind) if whole else []

        return cls(
            header=header,
            table=table,
            seeds=seeds,
            class_names=records.read(CLASS_NAMES, class_names_from),
            resume_state=resume_state,
            stopped=records.read(SUMMARY, Summary.from_record).stopped,
            history=records.read(HISTORY, History.from_record),
            counters_by_stream={
                key.removeprefix(COUNTERS): records.read(key, Counters.from_record, header)
                for key in origins
            },
            seed_flags=records.read(SEED_FLAGS, SeedFlags.from_record, header, len(table)),
            findings=findings(expected.findings),
            retired=findings(expected.retired, RETIRED),
            uncounted=findings(expected.uncounted, UNCOUNTED),
            dismissals=records.read(DISMISSALS, Dismissals.from_record),
            proofs=StoredProofs.read(records, header, table),
            scores=StoredScores.read(records, header, table),
            states={
                key: records.read(COMPONENT + key, ComponentState.from_record)
                for key in component_keys(header)
            },
            queue=StoredQueue.union(queues) if queues else None,
        )

    @property
    def counters(self) -> Counters:
        """The sum of all streams' counters. A fixed order makes the seconds round the same way."""
        empty = Counters.empty(len(self.header.components.mutators))
        return sum(
            (self.counters_by_stream[name] for name in sorted(self.counters_by_stream)), empty
        )

    @property
    def every_finding(self) -> list[FindingRecord]:
        """The findings that count, the retired ones and the uncounted ones."""
        return [*self.findings, *self.retired, *self.uncounted]

    @property
    def waiting_findings(self) -> list[FindingRecord]:
        """The findings that a change has put in doubt, and that have not been judged since."""
        seeds = set(self.resume_state.outdated.verdicts if self.resume_state.outdated else ())
        return [e for e in self.uncounted if e.uncounted == "unconfirmed" and e.seed in seeds]

    @property
    def record_counts(self) -> RecordCounts:
        """The counts of a corpus that has just this state's records."""
        findings = len(self.findings), len(self.retired), len(self.uncounted)
        return RecordCounts(len(self.counters_by_stream), int(self.queue is not None), *findings)

    def is_relabelled(self, finding: FindingRecord) -> bool:
        """Return whether the finding's example has another label than its seed."""
        task = self.header.task
        if task.is_of_format_1:  # That format has only the label.
            return bool(finding.label != self.table.labels[finding.seed].tolist())
        return finding.relabelled

    def summary(self) -> Summary:
        """Compute the totals anew from the other records."""
        parts, counts = self.header.components, Counter(each.mutator for each in self.findings)
        fixed = sum(finding.retired_as == "fixed" for finding in self.retired)
        return summary_of(
            self.header,
            self.table,
            replace(self.resume_state, fixed=fixed),
            self.stopped,
            counters=self.counters,
            flags=self.seed_flags,
            findings=self.findings,
            findings_by_mutator=np.array([counts[name] for name in parts.mutators]),
            dismissals=self.dismissals,
            proofs=self.proofs,
            scores=self.scores,
            coverage={
                name: self.states[f"tracker/{name}"].coverage or {"covered": 0, "total": None}
                for name in parts.trackers
            },
            queue=len(self.queue or ()),
            uncounted={finding.key for finding in self.uncounted},
        )

    def records(
        self, example_of: Callable[[FindingRecord], NDArray[Any]]
    ) -> Iterator[tuple[str, Record]]:
        """Yield every record of a corpus with this state. `example_of` supplies the examples.

        The summary and the record counts are computed anew, and the history gets one more point.
        """
        yield from seed_records(self.header, self.table, self.seeds)
        yield from self.small_records(self.summary(), self.record_counts)
        if self.queue is not None:
            yield from self.queue.records(MAIN)
        for finding in self.every_finding:
            yield from finding.records(example_of(finding)).items()

    def small_records(
        self, summary: Summary, record_counts: RecordCounts
    ) -> Iterator[tuple[str, Record]]:
        """Yield every record but those of the seeds, the queue and the findings."""
        history = replace(self.history)
        history.add(summary)
        yield from self.header.records().items()
        yield CLASS_NAMES, Record({"names": self.class_names})
        yield SUMMARY, summary.record()
        resume_state = replace(self.resume_state, record_counts=record_counts, fixed=summary.fixed)
        yield RESUME_STATE, resume_state.record()
        yield HISTORY, history.record()
        yield DISMISSALS, self.dismissals.record()
        yield PROOFS, self.proofs.record(self.header)
        yield from self.scores.records(self.header).items()
        yield SEED_FLAGS, self.seed_flags.record()
        for name, counters in self.counters_by_stream.items():
            yield COUNTERS + name, counters.record(self.header.model_id)
        for key, state in self.states.items():
            yield COMPONENT + key, state.record()


def require_undamaged(records: Snapshot) -> CorpusState:
    """Check everything, and return the corpus's state. Raise CorruptRecord at the first damage."""
    if errors := checksum_errors(records):
        raise errors[0]
    return validate(records)


def checksum_errors(records: Snapshot) -> list[CorruptRecord]:
    """Return an error for each record that fails its checksum.

    Raise CorruptRecord if the file's structure is damaged, since the records cannot be listed then.
    """
    records.source.verify()
    errors = []
    for batch in records.batches():
        for key, data in batch.items():
            try:
                verified(key, data)
            except CorruptRecord as error:
                errors.append(error)
    return errors


def validate(records: Snapshot) -> CorpusState:
    """Parse every record, and return the corpus's state. Raise CorruptRecord for an invalid one."""
    state = CorpusState.read(records)
    check_examples(records, state.header, state.every_finding)
    for finding in state.every_finding:
        if not finding.has_sound_masks(state.header):
            raise CorruptRecord(f"a mask of the finding {finding.id} cannot be read")
    with parsing(SUMMARY):
        state.summary()
    return state
