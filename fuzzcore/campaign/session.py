"""A campaign from one start to one stop: its commits, and those who watch them."""

import dataclasses
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Self

from fuzzcore.campaign.signals import deferred_signals
from fuzzcore.campaign.state import states_of
from fuzzcore.corpus.schema.counters import RecordCounts, ResumeState, RngStream
from fuzzcore.corpus.schema.findings import (
    Dismissals,
    Finding,
    FindingRecord,
    make_finding,
)
from fuzzcore.corpus.schema.header import (
    CLASS_NAMES,
    COMPONENT,
    COUNTERS,
    HISTORY,
    RESUME_STATE,
    SEED_FLAGS,
    SUMMARY,
    Header,
)
from fuzzcore.corpus.schema.history import History
from fuzzcore.corpus.schema.proofs import StoredProofs
from fuzzcore.corpus.schema.queue import MAIN
from fuzzcore.corpus.schema.seeds import SeedTable
from fuzzcore.corpus.state import CorpusState
from fuzzcore.corpus.storage.lmdb import Store
from fuzzcore.corpus.storage.records import Record
from fuzzcore.corpus.storage.snapshot import Changes
from fuzzcore.corpus.summary import Stopped, Summary, summary_of
from fuzzcore.engine.fuzzer import Engine
from fuzzcore.errors import Interrupted, RunError
from fuzzcore.registry.discovery import Registry
from fuzzcore.target.calls import aborts_as_errors

#: Does a session's work until a limit: `Engine.fuzz`, workers, or a prover. It is given a test for
#: a signal and a function that commits, and returns why it stopped.
Driver = Callable[[Callable[[], bool], Callable[[], float]], Stopped | None]


@dataclass
class Session:
    """An engine with all that the corpus stores beside it. `commit` is where a search is saved."""

    engine: Engine
    header: Header
    table: SeedTable
    #: The random stream that this session draws from, and counts for.
    stream: RngStream
    registry: Registry
    history: History = field(default_factory=History)
    #: The ids of the other streams that have counters in the corpus.
    other_streams: set[str] = field(default_factory=set)
    dismissals: Dismissals = field(default_factory=Dismissals)
    claims: StoredProofs = field(default_factory=StoredProofs)
    #: The number of an earlier model's findings that are kept apart, and of those that are fixed.
    retired: int = 0
    fixed: int = 0
    #: More records for the next commit to write. None deletes a record.
    pending: dict[str, Record | bytes | None] = field(default_factory=dict)
    #: Where the queue is stored apart from the engine's, as for workers: the size of each part.
    queue_sizes: dict[str, int] | None = None
    workers: int = 1
    _saved_class_names: int = -1

    @classmethod
    def after(
        cls, contents: CorpusState, engine: Engine, stream: RngStream, registry: Registry
    ) -> Self:
        """Return a session that goes on from a corpus."""
        session = cls(
            engine,
            contents.header,
            contents.table,
            stream,
            registry,
            history=contents.history,
            other_streams=set(contents.origins),
            dismissals=contents.dismissals,
            claims=contents.claims,
        )
        session.set_retired(contents.retired)
        return session

    @property
    def class_names(self) -> list[str] | None:
        return self.engine.setup.task_plugin.class_names

    def set_retired(self, records: Sequence[FindingRecord]) -> None:
        self.retired, self.fixed = (
            len(records),
            sum(record.retired_as == "fixed" for record in records),
        )

    def run(
        self,
        store: Store | None,
        driver: Driver,
        after_commit: Callable[[bool], None] = lambda is_last: None,
    ) -> Summary:
        """Let the driver work, and commit as it asks. On a signal or a fault, save and then raise.

        Without a `store`, nothing is written. `after_commit` is told whether it was the last.
        """

        def commit() -> float:
            seconds = self.commit(store, None)[1]
            after_commit(False)
            return seconds

        with deferred_signals() as signals:
            try:
                with aborts_as_errors():
                    commit()
                    stopped = driver(lambda: bool(signals), commit)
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
        """Write all changes in one transaction, and then tell the listeners.

        Returns:
            The totals, and the seconds that saving took, without those of the listeners.
        """
        started = time.monotonic()
        summary, changes = self.changes(stopped)
        if store:
            store.commit(changes)
        seconds = time.monotonic() - started
        if self.registry.listens_to("fuzzcore_findings") and (findings := self._new_findings()):
            self.registry.notify("fuzzcore_findings", findings=findings)
        self.mark_saved()
        self.registry.notify("fuzzcore_progress", summary=summary)
        return summary, seconds

    def mark_saved(self) -> None:
        self._saved_class_names = len(self.class_names or ())
        self.pending.clear()
        self.engine.findings.mark_saved()
        self.engine.queue.store.mark_saved()

    def resume_state(self) -> ResumeState:
        """Return what the engine's next step depends on, besides its components and its queue."""
        engine = self.engine
        streams, queues = self.other_streams | {self.stream.id}, self.queue_sizes or [MAIN]
        return ResumeState(
            origin=self.stream,
            limits=dataclasses.asdict(engine.limits),
            last_finding=engine.findings.last_new_seconds,
            last_progress=engine.last_progress,
            fixed=self.fixed,
            record_counts=RecordCounts(
                len(streams), len(queues), len(engine.findings), self.retired
            ),
            arrays={"rng": engine.rng.get_state().numpy(), "pacing": engine.schedule.state},
        )

    def changes(self, stopped: Stopped | None) -> tuple[Summary, Changes]:
        """Return the totals, and all the records that the next commit writes."""
        engine, progress = self.engine, self.resume_state()
        engine.usage()  # This adds the latest queries to the counters.
        queue_size = len(engine.queue) - engine.queue.seeds
        summary = summary_of(
            self.header,
            self.table,
            progress,
            stopped,
            counters=engine.earlier + engine.counters,
            flags=engine.seed_flags,
            findings_by_mutator=engine.findings.by_mutator,
            coverage=engine.coverage.totals(),
            queue=sum(self.queue_sizes.values()) if self.queue_sizes else queue_size,
            entries=engine.findings.entries(),
            dismissals=self.dismissals,
            claims=self.claims,
        )
        summary = dataclasses.replace(summary, workers=self.workers)
        self.history.add(summary)
        changes = {
            **self.pending,
            SUMMARY: summary.record(),
            RESUME_STATE: progress.record(),
            HISTORY: self.history.record(),
            SEED_FLAGS: engine.seed_flags.record(),
            COUNTERS + self.stream.id: engine.counters.record(self.header.model_id),
            **{COMPONENT + key: state.record() for key, state in states_of(engine).items()},
            **({} if self.queue_sizes else engine.queue.changes(MAIN)),
            **engine.findings.changes(),
        }
        # A black box may have answered with a name that is new.
        if len(self.class_names or ()) != self._saved_class_names:
            changes[CLASS_NAMES] = Record({"names": self.class_names})
        return summary, changes

    def _new_findings(self) -> Sequence[Finding]:
        findings, seeds = self.engine.findings, self.engine.setup.seeds.compact
        table, task, dismissals = self.table, self.header.task, self.dismissals
        return [
            make_finding(
                record, example, seeds[record.seed].cpu().numpy(), table, task, record in dismissals
            )
            for key, (record, example) in findings.unsaved.items()
            if key in findings.new_keys and example is not None
        ]
