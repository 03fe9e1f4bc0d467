"""A campaign from one start to one stop: saving its engine's state, and restoring that state."""

import dataclasses
import platform
import secrets
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import torch

from fuzzcore.campaign.build import build_engine, generator
from fuzzcore.campaign.catch_up import evict_unused, grown, outdated_states
from fuzzcore.campaign.component_state import load_state, state_of
from fuzzcore.campaign.extents import fill_in_extents
from fuzzcore.campaign.harness import open_harness
from fuzzcore.campaign.header import require_unchanged_plugins
from fuzzcore.campaign.loading import LoadedModels
from fuzzcore.corpus.history import History
from fuzzcore.corpus.schema.conditions import StoredScores
from fuzzcore.corpus.schema.counters import Outdated, RecordCounts, ResumeState, RngStream
from fuzzcore.corpus.schema.dismissals import Dismissals
from fuzzcore.corpus.schema.findings import Finding, FindingRecord, make_finding
from fuzzcore.corpus.schema.header import (
    CLASS_NAMES,
    COMPONENT,
    COUNTERS,
    HISTORY,
    RESUME_STATE,
    SEED_FLAGS,
    SUMMARY,
    Header,
    digest,
)
from fuzzcore.corpus.schema.old_ids import OldIds
from fuzzcore.corpus.schema.proofs import StoredProofs
from fuzzcore.corpus.schema.queue import MAIN
from fuzzcore.corpus.schema.seeds import SeedTable
from fuzzcore.corpus.state import SCHEDULER, ComponentState, CorpusState
from fuzzcore.corpus.storage.lmdb import Store
from fuzzcore.corpus.storage.records import Changes, Record, expect, parsing
from fuzzcore.corpus.summary import Stopped, Summary, summary_of
from fuzzcore.engine.budget import Limits
from fuzzcore.engine.fuzzer import Engine
from fuzzcore.engine.guards import Guarded, GuardedTracker
from fuzzcore.errors import Interrupted, RunError
from fuzzcore.registry.discovery import Registry
from fuzzcore.settings.declarations import Settings
from fuzzcore.target.calls import aborts_as_errors
from fuzzcore.target.process import deferred_signals

#: Does a session's work until a limit: `Engine.fuzz`, workers, a prover or a scorer. It is given
#: a test for a signal and a function that commits, and returns why it stopped.
Driver = Callable[[Callable[[], bool], Callable[[], float]], Stopped | None]


class Paused(Exception):
    """The search has saved its work and stopped, so that another command can change its corpus."""

    def __init__(self, limits: Limits) -> None:
        #: The limits on the campaign's totals, with which it is to go on.
        self.limits = limits


@dataclass
class Session:
    """An engine with all that the corpus stores beside it. `commit` is where a search is saved."""

    engine: Engine
    header: Header
    table: SeedTable
    #: The stream of random numbers in use, under whose id the counters are stored.
    stream: RngStream
    registry: Registry
    history: History = field(default_factory=History)
    #: The ids of the other streams that have counters in the corpus.
    other_streams: set[str] = field(default_factory=set)
    dismissals: Dismissals = field(default_factory=Dismissals)
    proofs: StoredProofs = field(default_factory=StoredProofs)
    scores: StoredScores = field(default_factory=StoredScores)
    #: The number of retired findings, and how many of those are fixed.
    retired: int = 0
    fixed: int = 0
    #: The keys of the findings that do not count.
    uncounted: set[str] = field(default_factory=set)
    #: What is still to be brought up to date, and the keys of the states that wait for that.
    outdated: Outdated | None = None
    unbuilt: set[str] = field(default_factory=set)
    #: More records for the next commit to write. None deletes a record.
    pending: dict[str, Record | bytes | None] = field(default_factory=dict)
    #: The size of each stored part of the queue, if workers or `prune` write those parts. With
    #: None, each commit saves the engine's own queue.
    queue_sizes: dict[str, int] | None = None
    workers: int = 1
    _saved_class_names: int = -1

    @classmethod
    def from_corpus(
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
            other_streams=set(contents.counters_by_stream),
            dismissals=contents.dismissals,
            proofs=contents.proofs,
            scores=contents.scores,
            uncounted={finding.key for finding in contents.uncounted},
        )
        session.set_retired(contents.retired)
        return session

    @property
    def class_names(self) -> list[str] | None:
        return self.engine.setup.task_plugin.class_names

    def set_retired(self, records: Sequence[FindingRecord]) -> None:
        """Set the counts `retired` and `fixed` from these retired findings."""
        self.retired = len(records)
        self.fixed = sum(record.retired_as == "fixed" for record in records)

    def run(
        self,
        store: Store | None,
        driver: Driver,
        after_commit: Callable[[bool], None] = lambda is_last: None,
        must_pause: Callable[[], bool] = lambda: False,
    ) -> Summary:
        """Let the driver work, and commit as it asks. Return the final totals.

        After a signal or a `RunError`, commit once more and then raise. Without a `store`, nothing
        is written. `after_commit` is told whether the commit was the last. Once `must_pause`,
        commit as a campaign that is still running, and raise `Paused`.
        """

        def commit() -> float:
            seconds = self.commit(store, None)[1]
            after_commit(False)
            return seconds

        is_paused = False
        with deferred_signals() as signals:
            try:
                with aborts_as_errors():
                    commit()
                    stopped = driver(lambda: bool(signals) or must_pause(), commit)
                    is_paused = stopped == "signal" and not signals
                    summary = self.commit(store, None if is_paused else stopped)[0]
                    if is_paused and signals:
                        is_paused, summary = False, self.commit(store, stopped)[0]
            except RunError as error:
                error.summary = self.commit(store, "error")[0]
                raise
            finally:
                after_commit(not is_paused)
        if is_paused:
            raise Paused(self.engine.limits)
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
        """Note that all changes so far are in the corpus."""
        self._saved_class_names = len(self.class_names or ())
        self.pending.clear()
        self.engine.findings.mark_saved()
        self.engine.queue.store.mark_saved()

    def resume_state(self) -> ResumeState:
        """Return what the engine's next step depends on, besides its components and its queue."""
        engine = self.engine
        streams, queues = self.other_streams | {self.stream.id}, self.queue_sizes or [MAIN]
        return ResumeState(
            stream=self.stream,
            limits=dataclasses.asdict(engine.limits),
            last_finding=engine.findings.last_new_seconds,
            last_progress=engine.last_progress,
            fixed=self.fixed,
            record_counts=RecordCounts(
                len(streams), len(queues), len(engine.findings), self.retired, len(self.uncounted)
            ),
            arrays={"rng": engine.rng.get_state().numpy(), "pacing": engine.schedule.state},
            outdated=self.outdated,
        )

    def changes(self, stopped: Stopped | None) -> tuple[Summary, Changes]:
        """Add a point to the history, and return the totals and the next commit's records."""
        engine, resume_state = self.engine, self.resume_state()
        engine.usage()  # This adds the latest queries to the counters.
        queue_size = len(engine.queue) - engine.queue.seeds
        summary = summary_of(
            self.header,
            self.table,
            resume_state,
            stopped,
            counters=engine.earlier + engine.counters,
            flags=engine.seed_flags,
            findings_by_mutator=engine.findings.by_mutator,
            coverage=engine.coverage.totals(),
            queue=sum(self.queue_sizes.values()) if self.queue_sizes else queue_size,
            findings=engine.findings.records(),
            dismissals=self.dismissals,
            proofs=self.proofs,
            scores=self.scores,
            uncounted=self.uncounted,
        )
        states = {key: state for key, state in states_of(engine).items() if key not in self.unbuilt}
        summary = dataclasses.replace(summary, workers=self.workers)
        self.history.add(summary)
        changes = {
            **self.pending,
            SUMMARY: summary.record(),
            RESUME_STATE: resume_state.record(),
            HISTORY: self.history.record(),
            SEED_FLAGS: engine.seed_flags.record(),
            COUNTERS + self.stream.id: engine.counters.record(self.header.model_id),
            **{COMPONENT + key: state.record() for key, state in states.items()},
            **({} if self.queue_sizes else engine.queue.changes(MAIN)),
            **engine.findings.changes(),
        }
        # A black box may have answered with a name that is new.
        if len(self.class_names or ()) != self._saved_class_names:
            changes[CLASS_NAMES] = Record({"names": self.class_names})
        return summary, changes

    def _new_findings(self) -> Sequence[Finding]:
        """Return the findings that listeners have not yet been told of."""
        findings, seeds = self.engine.findings, self.engine.setup.seeds.compact
        table, task, dismissals = self.table, self.header.task, self.dismissals
        return [
            make_finding(
                record, example, seeds[record.seed].cpu().numpy(), table, task, record in dismissals
            )
            for key, (record, example) in findings.unsaved.items()
            if key in findings.new_keys and example is not None
        ]


def location_of(corpus: Path, device: torch.device) -> str:
    """Return a digest of where a campaign runs, by which a copy of its corpus is recognised."""
    return digest(platform.node(), str(corpus.resolve()), device.type)


def new_stream(location: str = "") -> RngStream:
    """Return a random stream that no other campaign draws from."""
    return RngStream(uuid.uuid4().hex, location, secrets.randbits(32))


def components_of(engine: Engine) -> dict[str, Guarded[Any]]:
    """Return all components by the keys under which their states are stored."""
    named: list[Guarded[Any]] = [*engine.mutators, *engine.evaluator.oracles]
    named += engine.coverage.trackers
    return {SCHEDULER: engine.scheduler} | {f"{each.kind}/{each.name}": each for each in named}


def states_of(engine: Engine) -> dict[str, ComponentState]:
    """Return the components' states. One that has faulted is left out, so its old state stays."""
    components = components_of(engine).items()
    return {key: state_of(guarded) for key, guarded in components if not guarded.has_faulted}


@contextmanager
def restore_engine(
    contents: CorpusState, settings: Settings, models: LoadedModels, stream: RngStream
) -> Iterator[tuple[Engine, list[GuardedTracker]]]:
    """Yield the engine as of a corpus's last commit, and the trackers that must be rebuilt.

    The model has not been run, so the caller must still check that it is the same.
    """
    header = contents.header
    with open_harness(settings, models, contents) as harness:
        setup, usable = harness.setup, contents.table.usable
        components = models.specs.make_all(setup, header.components.mutators)
        require_unchanged_plugins(header, models.specs, components.mutators, components.oracles)
        engine = build_engine(
            settings, components, setup, harness.target, usable, header.model_id, stream
        )
        engine.rng = generator(setup.device, None)
        yield engine, load_into(engine, contents, stream)


def load_into(engine: Engine, contents: CorpusState, stream: RngStream) -> list[GuardedTracker]:
    """Restore a new engine from a corpus, and return the trackers that must be rebuilt.

    If `stream` is the stored one, the engine goes on with the same random numbers.
    """
    resume_state = contents.resume_state
    engine.limits, engine.last_progress = Limits(**resume_state.limits), resume_state.last_progress
    with parsing(RESUME_STATE):
        engine.schedule.state[:] = resume_state.arrays.get("pacing", 0)
        if stream == resume_state.stream:
            expect(len(resume_state.arrays["rng"]) == len(engine.rng.get_state()))
            engine.rng.set_state(torch.from_numpy(resume_state.arrays["rng"].copy()))
            engine.counters += contents.counters_by_stream[stream.id]
    for name, counters in contents.counters_by_stream.items():
        if name != stream.id:
            engine.earlier += counters
    engine.seed_flags.unite(contents.seed_flags)
    engine.findings.completed = fill_in_extents(contents, engine.mutators)
    engine.findings.old_ids = OldIds(contents.every_finding)
    engine.findings.dismissals = contents.dismissals
    engine.findings.load(contents.findings)
    engine.findings.last_new_seconds = resume_state.last_finding
    engine.queue.tried |= torch.from_numpy(engine.seed_flags.tried.any(0)).to(engine.setup.device)
    states, trackers = fitted_states(components_of(engine), contents), engine.coverage.trackers
    if outdated := resume_state.outdated:
        states |= outdated_states(engine, states, outdated)
    if contents.queue is not None:
        engine.queue.restore(contents.queue.of_seeds(contents.table.usable))
    else:  # A per-seed tracker's state refers to the queue's cells, so it is lost with the queue.
        states |= {
            f"tracker/{t.name}": ComponentState(None, {}) for t in trackers if t.component.per_seed
        }
    for key, guarded in components_of(engine).items():
        load_state(guarded, states[key])
    stateless = [each for each in trackers if states[f"tracker/{each.name}"].values is None]
    if outdated and contents.queue is not None:
        evict_unused(engine, stateless, contents.queue, contents.table.usable)
    return stateless


def fitted_states(
    components: Mapping[str, Guarded[Any]], contents: CorpusState
) -> dict[str, ComponentState]:
    """Return the stored states of some new components, with room for the seeds that were added."""
    before, after = (contents.resume_state.outdated or Outdated()).seeds, len(contents.table)
    if before in (None, after):
        return {key: contents.states[key] for key in components}
    return {
        key: grown(contents.states[key], state_of(guarded), before or after, after)
        for key, guarded in components.items()
    }
