"""A whole corpus in memory, but for its examples: what resuming, merging and salvaging work on."""

import hashlib
import json
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from fuzzcore.corpus.schema.counters import Counters, RecordCounts, ResumeState, SeedFlags
from fuzzcore.corpus.schema.findings import Dismissals, FindingRecord, read_entries
from fuzzcore.corpus.schema.header import (
    CLAIMS,
    CLASS_NAMES,
    COMPONENT,
    DISMISSALS,
    HEADER,
    HISTORY,
    MARKS,
    ORIGIN,
    PROGRESS,
    SUMMARY,
    Header,
    typed,
)
from fuzzcore.corpus.schema.history import History
from fuzzcore.corpus.schema.proofs import Claims
from fuzzcore.corpus.schema.queue import MAIN, StoredQueue, part_names
from fuzzcore.corpus.schema.seeds import SeedTable, StoredSeeds, seed_records
from fuzzcore.corpus.storage.records import CorruptRecord, Record, encode, expect
from fuzzcore.corpus.storage.snapshot import Snapshot
from fuzzcore.corpus.summary import Counts, Stopped, Summary, summarise
from fuzzcore.util.paths import stored_json

SCHEDULER = "scheduler"


@dataclass(frozen=True)
class State:
    """One component's."""

    #: The plain values of its `state_dict`, as JSON text: that may hold infinity. With None it
    #: starts anew, and a tracker is rebuilt by replay.
    values: str | None
    arrays: dict[str, NDArray[Any]]
    #: A tracker's `covered` and `total`.
    coverage: dict[str, int | float | None] | None = None
    #: The same for each of its layers.
    layers: dict[str, dict[str, float | None]] | None = None

    def record(self) -> Record:
        values = self.values and stored_json(self.values)
        return Record(
            {"state": values, "coverage": self.coverage, "layers": self.layers}, self.arrays
        )

    @classmethod
    def from_record(cls, record: Record) -> Self:
        values, coverage = record.facts["state"], record.facts["coverage"]
        dict(json.loads("{}" if values is None else values))
        if coverage is not None:
            coverage = {"covered": coverage["covered"] + 0, "total": coverage["total"]}
        layers = record.facts["layers"]
        for part in typed(dict[str, dict[str, float | None]], layers or {}).values():
            expect(part["covered"] is not None and "total" in part)
        return cls(values, record.arrays, coverage, layers)

    @property
    def covered(self) -> float:
        return (self.coverage or {}).get("covered") or 0

    @property
    def digest(self) -> bytes:
        return hashlib.sha256(encode(b"", self.record())).digest()

    def forgotten(self) -> Self:
        return replace(self, values=None, arrays={})


def component_keys(header: Header) -> list[str]:
    names = header.components
    kinds = {"mutator": names.mutators, "oracle": names.oracles, "tracker": names.trackers}
    return [SCHEDULER, *(f"{kind}/{name}" for kind in kinds for name in kinds[kind])]


def class_names_from(record: Record) -> list[str] | None:
    return None if record.facts["names"] is None else typed(list[str], record.facts["names"])


@dataclass
class CorpusState:
    header: Header
    table: SeedTable
    #: `[count, *shape]`, in their stored form.
    seeds: NDArray[Any]
    class_names: list[str] | None
    progress: ResumeState
    stopped: Stopped | None
    history: History
    origins: dict[str, Counters]
    marks: SeedFlags
    entries: list[FindingRecord]
    retired: list[FindingRecord]
    dismissals: Dismissals
    claims: Claims
    #: By `component_keys`.
    states: dict[str, State]
    #: None if it was lost.
    queue: StoredQueue | None

    @classmethod
    def read(cls, records: Snapshot) -> Self:
        header = records.read(HEADER, Header.from_record)
        stored, mutators = StoredSeeds.read(records, header), len(header.components.mutators)
        table, seeds = stored.table, stored.all(records)
        progress = records.read(PROGRESS, ResumeState.from_record)
        expected, origins, parts = progress.inventory, records.keys(ORIGIN), part_names(records)
        if (len(origins), len(parts)) != (expected.origins, expected.queues):
            raise CorruptRecord("some of its counters, or a part of its queue, are missing")
        tally = partial(Counters.from_record, mutators=mutators, model_id=header.model_id)
        marks = partial(SeedFlags.from_record, mutators=mutators, seeds=len(table))
        queues = [StoredQueue.read(records, part, header, seeds) for part in parts]
        return cls(
            header=header,
            table=table,
            seeds=seeds,
            class_names=records.read(CLASS_NAMES, class_names_from),
            progress=progress,
            stopped=records.read(SUMMARY, Summary.from_record).stopped,
            history=records.read(HISTORY, History.from_record),
            origins={key.removeprefix(ORIGIN): records.read(key, tally) for key in origins},
            marks=records.read(MARKS, marks),
            entries=read_entries(records, header, table, expected.findings),
            retired=read_entries(records, header, table, expected.retired, retired=True),
            dismissals=records.read(DISMISSALS, Dismissals.from_record),
            claims=Claims.read(records, header, table),
            states={
                key: records.read(COMPONENT + key, State.from_record)
                for key in component_keys(header)
            },
            queue=StoredQueue.union(queues) if queues else None,
        )

    @property
    def tally(self) -> Counters:
        """Over all origins, in an order that rounds the seconds alike everywhere."""
        empty = Counters.empty(len(self.header.components.mutators))
        return sum((self.origins[name] for name in sorted(self.origins)), empty)

    def is_relabelled(self, entry: FindingRecord) -> bool:
        """Whether its right answer is not its seed's."""
        return bool(entry.label != self.table.labels[entry.seed].tolist())

    def summary(self) -> Summary:
        held, names = Counter(entry.mutator for entry in self.entries), self.header.components
        coverage = {
            name: self.states[f"tracker/{name}"].coverage or {"covered": 0, "total": None}
            for name in names.trackers
        }
        counts = Counts(
            self.tally,
            self.marks,
            np.array([held[name] for name in names.mutators]),
            coverage,
            len(self.queue or ()),
            self.entries,
            self.dismissals,
            self.claims,
        )
        progress = replace(self.progress, fixed=sum(e.fate == "fixed" for e in self.retired))
        return summarise(self.header, self.table, progress, counts, self.stopped)

    def records(
        self, example_of: Callable[[FindingRecord], NDArray[Any]]
    ) -> Iterator[tuple[str, Record]]:
        """All of a corpus."""
        summary, history = self.summary(), replace(self.history)
        history.add(summary)
        queues = int(self.queue is not None)
        inventory = RecordCounts(len(self.origins), queues, len(self.entries), len(self.retired))
        yield from self.header.records().items()
        yield from seed_records(self.header, self.table, self.seeds)
        yield CLASS_NAMES, Record({"names": self.class_names})
        yield SUMMARY, summary.record()
        progress = replace(self.progress, inventory=inventory, fixed=summary.fixed)
        yield PROGRESS, progress.record()
        yield HISTORY, history.record()
        yield DISMISSALS, self.dismissals.record()
        yield CLAIMS, self.claims.record(self.header)
        yield MARKS, self.marks.record()
        for name, tally in self.origins.items():
            yield ORIGIN + name, tally.record(self.header.model_id)
        for key, state in self.states.items():
            yield COMPONENT + key, state.record()
        if self.queue is not None:
            yield from self.queue.records(MAIN)
        for entry in (*self.entries, *self.retired):
            yield from entry.records(example_of(entry)).items()
