"""A campaign from one start to one stop: its commits, and those who watch them."""

import dataclasses
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Self

from fuzzcore.campaign.signals import deferred_signals
from fuzzcore.campaign.state import states_of
from fuzzcore.corpus.schema.counters import RecordCounts, ResumeState, RngStream
from fuzzcore.corpus.schema.findings import Dismissals, Finding, finding_from
from fuzzcore.corpus.schema.header import (
    CLASS_NAMES,
    COMPONENT,
    HISTORY,
    MARKS,
    ORIGIN,
    PROGRESS,
    SUMMARY,
    Header,
)
from fuzzcore.corpus.schema.history import History
from fuzzcore.corpus.schema.proofs import Claims
from fuzzcore.corpus.schema.queue import MAIN
from fuzzcore.corpus.schema.seeds import SeedTable
from fuzzcore.corpus.state import CorpusState
from fuzzcore.corpus.storage.lmdb import Store
from fuzzcore.corpus.storage.records import Record
from fuzzcore.corpus.storage.snapshot import Changes
from fuzzcore.corpus.summary import Counts, Stopped, Summary, summarise
from fuzzcore.engine.fuzzer import Engine, fuzz
from fuzzcore.errors import Interrupted, RunError
from fuzzcore.registry.discovery import Registry
from fuzzcore.target.calls import aborts_as_errors

#: Given a test for an interruption and a way to commit, it runs to a limit, as `fuzz` does.
Driver = Callable[[Callable[[], bool], Callable[[], float]], Stopped | None]


@dataclass
class Session:
    engine: Engine
    header: Header
    table: SeedTable
    origin: RngStream
    registry: Registry
    history: History = field(default_factory=History)
    #: The ids of the other origins.
    origins: set[str] = field(default_factory=set)
    retired: int = 0
    fixed: int = 0
    dismissals: Dismissals = field(default_factory=Dismissals)
    claims: Claims = field(default_factory=Claims)
    #: What else the next commit is to write.
    pending: dict[str, Record | bytes | None] = field(default_factory=dict)
    #: Once workers hold the queue: the entries in each of its parts.
    queues: dict[str, int] | None = None
    workers: int = 1
    _saved_names: int = -1

    @classmethod
    def after(
        cls, contents: CorpusState, engine: Engine, origin: RngStream, registry: Registry
    ) -> Self:
        fixed = sum(entry.fate == "fixed" for entry in contents.retired)
        earlier = contents.history, set(contents.origins), len(contents.retired), fixed
        notes = contents.dismissals, contents.claims
        return cls(engine, contents.header, contents.table, origin, registry, *earlier, *notes)

    @property
    def fuzz(self) -> Driver:
        return partial(fuzz, self.engine)

    def run(
        self,
        store: Store | None,
        search: Driver,
        after_commit: Callable[[bool], None] = lambda is_last: None,
    ) -> Summary:
        """After a signal or a fault, save first and then raise.

        `after_commit` is told whether it was the last.
        """

        def commit() -> float:
            seconds = self.commit(store, None)[1]
            after_commit(False)
            return seconds

        with deferred_signals() as signals:
            try:
                with aborts_as_errors():
                    commit()
                    stopped = search(lambda: bool(signals), commit)
                    summary = self.commit(store, stopped)[0]
            except RunError as error:
                error.summary = self.commit(store, "error")[0]
                raise
            finally:
                after_commit(True)
        if stopped == "signal":
            raise Interrupted(signals[0], summary)
        return summary

    def commit(self, store: Store | None, stopped: Stopped | None) -> tuple[Summary, float]:
        """Also returns the seconds that saving took, without those of listeners."""
        started = time.monotonic()
        summary, changes = self.changes(stopped)
        if store:
            store.commit(changes)
        seconds = time.monotonic() - started
        if self.registry.listens_to("fuzzcore_findings") and (findings := self._fresh_findings()):
            self.registry.notify("fuzzcore_findings", findings=findings)
        self.mark_saved()
        self.registry.notify("fuzzcore_progress", summary=summary)
        return summary, seconds

    def mark_saved(self) -> None:
        self._saved_names = len(self.class_names or ())
        self.pending.clear()
        self.engine.findings.mark_saved()
        self.engine.pool.shelf.mark_saved()

    @property
    def class_names(self) -> list[str] | None:
        return self.engine.evaluator.target.outputs.names

    def progress(self) -> ResumeState:
        engine, findings = self.engine, self.engine.findings
        origins, queues = len(self.origins | {self.origin.id}), len(self.queues or [MAIN])
        return ResumeState(
            origin=self.origin,
            limits=dataclasses.asdict(engine.limits),
            last_finding=findings.last_new_seconds,
            last_news=engine.last_news,
            fixed=self.fixed,
            inventory=RecordCounts(origins, queues, len(findings), self.retired),
            arrays={"rng": engine.rng.get_state().numpy(), "pacing": engine.pacing.state},
        )

    def changes(self, stopped: Stopped | None) -> tuple[Summary, Changes]:
        """All that the next commit writes."""
        engine, progress = self.engine, self.progress()
        engine.spent()  # books the last queries
        queue = sum(self.queues.values()) if self.queues else len(engine.pool) - engine.pool.seeds
        tally, coverage = engine.past + engine.tally, engine.feedback.coverage()
        held, entries = engine.findings.held, engine.findings.entries()
        counts = Counts(
            tally, engine.marks, held, coverage, queue, entries, self.dismissals, self.claims
        )
        summary = summarise(self.header, self.table, progress, counts, stopped)
        summary = dataclasses.replace(summary, workers=self.workers)
        self.history.add(summary)
        changes = {
            **self.pending,
            SUMMARY: summary.record(),
            PROGRESS: progress.record(),
            HISTORY: self.history.record(),
            MARKS: engine.marks.record(),
            ORIGIN + self.origin.id: engine.tally.record(self.header.model_id),
            **{COMPONENT + key: state.record() for key, state in states_of(engine).items()},
            **({} if self.queues else engine.pool.changes(MAIN)),
            **engine.findings.changes(),
        }
        if len(self.class_names or ()) != self._saved_names:  # a black box may answer with new ones
            changes[CLASS_NAMES] = Record({"names": self.class_names})
        return summary, changes

    def _fresh_findings(self) -> Sequence[Finding]:
        findings, seeds = self.engine.findings, self.engine.setup.seeds.compact
        return [
            finding_from(
                entry,
                example,
                seeds[entry.seed].cpu().numpy(),
                self.table,
                entry in self.dismissals,
            )
            for key, (entry, example) in findings.unsaved.items()
            if key in findings.fresh and example is not None
        ]
