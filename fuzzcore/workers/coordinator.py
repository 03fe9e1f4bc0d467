"""Dividing a campaign among workers. A lane is one worker's share, with an origin of its own.

The writer's side of a stretch: what a lane is told, and how its delta joins the campaign.
"""

import logging
import math
import pickle
import sys
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent import futures
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from importlib.metadata import version
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fuzzcore.campaign.model_paths import stored_settings
from fuzzcore.campaign.runner import WorkerDriver
from fuzzcore.campaign.session import Session, components_of, load_state, state_of, states_of
from fuzzcore.campaign.settings import RunOptions, Settings
from fuzzcore.corpus.schema.counters import Counters
from fuzzcore.corpus.schema.findings import FindingRecord
from fuzzcore.corpus.schema.header import COUNTERS, QUEUE
from fuzzcore.corpus.schema.proofs import StoredProofs
from fuzzcore.corpus.schema.queue import StoredQueue, part_names
from fuzzcore.corpus.state import SCHEDULER, ComponentState, CorpusState
from fuzzcore.corpus.storage.access import snapshot
from fuzzcore.corpus.summary import History, Stopped
from fuzzcore.engine.budget import CommitTimer, Limits
from fuzzcore.engine.fuzzer import Engine
from fuzzcore.engine.guards import GuardedTracker
from fuzzcore.errors import RunError, describe, log
from fuzzcore.target import calls
from fuzzcore.target.calls import HangDetector
from fuzzcore.target.torch_state import using_threads
from fuzzcore.workers.local import Exited, Process
from fuzzcore.workers.pool import Worker, WorkerPool, open_pool
from fuzzcore.workers.worker import Brief, Delta, Order, Report, code_of, forget, stretch


@dataclass
class Shard:
    worker: Worker
    #: `[seeds]`: those that it searches.
    seeds: NDArray[np.bool_]
    #: Its share of what is left of the limits on samples and queries.
    samples: float
    queries: float
    tally: Counters
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    #: Its components' as of its last stretch, and the findings that it has not heard of.
    states: dict[str, ComponentState] = field(default_factory=dict)
    news: list[FindingRecord] = field(default_factory=list)
    stretches: int = 0
    needs_brief: bool = True
    is_spent: bool = False
    #: The times in a row that its worker died.
    deaths: int = 0
    task: Future[bytes] | None = None

    def limits(self, seconds: float) -> Limits:
        left = self.samples - self.tally.samples.sum(), self.queries - self.tally.queries, seconds
        return Limits(*(None if math.isinf(amount) else float(amount) for amount in left))


def shards_for(workers: Sequence[Worker], engine: Engine, usable: NDArray[np.bool_]) -> list[Shard]:
    """Each seed is in one lane, so that no two search for the same thing.

    Unless a failure rate is estimated: unequal workers would then skew it. Or there are too few.
    """
    is_estimate = engine.scheduler.component.unguided and any(
        mutator.component.unguided for mutator in engine.mutators
    )
    # Shuffled, since the seeds' own order may fall in step with the classes.
    ids = np.random.default_rng(0).permutation(np.flatnonzero(usable))
    shares, spent = 1 if is_estimate else min(len(workers), len(ids)), engine.usage()

    def part_of(limit: str, number: int) -> float:
        left = engine.limits.left(limit, spent)
        return left if math.isinf(left) else (left + len(workers) - 1 - number) // len(workers)

    return [
        Shard(
            worker,
            np.isin(np.arange(len(usable)), ids[number % shares :: shares]),
            part_of("samples", number),
            part_of("queries", number),
            Counters.empty(len(engine.mutators)),
        )
        for number, worker in enumerate(workers)
    ]


class Exchange:
    def __init__(self, session: Session, corpus: Path, settings: Settings) -> None:
        self._session, self._engine = session, session.engine
        # The start has filled in defaults, and dropped the preset's components that do not fit.
        settled = stored_settings(session.header).items()
        settings = settings.model_copy(
            update={key: value for key, value in settled if key not in RunOptions.model_fields}
        )
        self._corpus, self._settings, self._code = corpus, settings, code_of(settings)
        self._seeds = self._engine.setup.seeds.compact.cpu().numpy()
        self._parts = components_of(self._engine)
        trackers = {k: t for k, t in self._parts.items() if isinstance(t, GuardedTracker)}
        self._shared = {k: t for k, t in trackers.items() if t.merges and not t.component.per_seed}
        self.lanes: Sequence[Shard] = ()
        #: By lane: the campaign's queries when it got its last order.
        self._began: dict[str, int] = {}

    def divide(self, lanes: Sequence[Shard]) -> None:
        """Give each its part of the queue. The session must have nothing unsaved."""
        session, self.lanes = self._session, lanes
        with snapshot(self._corpus) as records:
            parts = [
                StoredQueue.read(records, name, session.header, self._seeds)
                for name in part_names(records)
            ]
            session.pending |= dict.fromkeys(records.keys(QUEUE))
        queue, session.queue_sizes, session.workers = StoredQueue.union(parts), {}, len(lanes)
        for lane in lanes:
            own = queue.of_seeds(lane.seeds)
            session.pending.update(own.records(lane.id))
            session.queue_sizes[lane.id] = len(own)

    def order(self, lane: Shard, seconds: float) -> Order:
        """With a brief, the session must have nothing unsaved."""
        engine, brief = self._engine, self._brief(lane) if lane.needs_brief else None
        news, lane.news = [] if brief else lane.news, []
        self._began[lane.id] = engine.usage().queries
        return Order(
            lane=lane.id,
            number=lane.stretches,
            seconds=seconds,
            limits=lane.limits(engine.limits.left("time", engine.usage())),
            marks=engine.seed_flags,
            news=news,
            coverage={key: state_of(tracker) for key, tracker in self._shared.items()},
            class_names=self._session.class_names,
            brief=brief,
        )

    def absorb(self, lane: Shard, delta: Delta) -> bool:
        """False, and nothing is kept, if it gave a new class the number that another lane has."""
        session, engine, names = self._session, self._engine, self._session.class_names
        if names is not None and delta.class_names:
            if names[: len(delta.class_names)] != delta.class_names[: len(names)]:
                return False
            names += delta.class_names[len(names) :]
        achieved = engine.progress_key()
        self._take_states(lane, delta.states)
        lane.tally += delta.tally
        engine.earlier += delta.tally
        # The other lanes have made about as many queries meanwhile.
        began, made = self._began[lane.id], delta.tally.queries
        end = began + made * sum(not each.is_spent for each in self.lanes)
        marks = delta.marks.rescaled(int(delta.marks.start[0]) + made, began, end)
        engine.seed_flags.add(replace(marks, start=engine.seed_flags.start))
        engine.findings.keep(delta.evidence, engine.usage())
        for other in self.lanes:
            if other is not lane and not other.is_spent:
                other.news += (entry for entry, _ in delta.evidence if other.seeds[entry.seed])
        if engine.progress_key() != achieved:
            engine.last_progress = engine.usage().time
        assert session.queue_sizes is not None
        session.queue_sizes[lane.id] = delta.entries
        session.other_streams.add(lane.id)
        session.pending |= delta.queue
        session.pending[COUNTERS + lane.id] = lane.tally.record(session.header.model_id)
        return True

    def _take_states(self, lane: Shard, states: dict[str, ComponentState]) -> None:
        """Of what does not merge, the corpus keeps the best coverage, and else the first lane's."""
        lane.states |= {key: state for key, state in states.items() if key not in self._shared}
        for key, state in states.items():
            part = self._parts[key]
            if not isinstance(part, GuardedTracker):
                # A lane's scheduler knows only the lane's seeds.
                if lane is self.lanes[0] and key != SCHEDULER:
                    load_state(part, state)
            elif part.merges:
                load_state(part, state, merging=True)
            elif state.covered > (part.coverage()["covered"] or 0):
                load_state(part, state)

    def _brief(self, lane: Shard) -> Brief:
        session, engine, settings = self._session, self._engine, self._settings
        target, count = engine.target, len(self.lanes)
        header = replace(
            session.header, layer_map=session.header.layer_map and target.layer_map.to_json()
        )
        with snapshot(self._corpus) as records:
            queue = StoredQueue.read(records, lane.id, header, self._seeds)
        contents = CorpusState(
            header=header,
            table=replace(session.table, usable=lane.seeds),
            seeds=self._seeds,
            class_names=session.class_names,
            progress=session.resume_state(),
            stopped=None,
            history=History(),
            origins={lane.id: engine.earlier + engine.counters},
            marks=engine.seed_flags,
            entries=[entry for entry in engine.findings.entries() if lane.seeds[entry.seed]],
            retired=[],
            dismissals=session.dismissals,
            claims=StoredProofs(),
            states=states_of(engine) | {SCHEDULER: ComponentState(None, {})} | lane.states,
            queue=replace(queue, is_saved=True),
        )
        own = {
            "threads": settings.threads or lane.worker.threads,
            "rate": settings.rate and settings.rate / count,
            "queue_size": math.ceil(engine.queue.size / count),
        }
        return Brief(version("fuzzcore"), list(sys.path), self._code, own, contents)


_STRETCH_SECONDS = 1.0
#: Stretches grow longer, so that taking them in needs at most this share of the writer's time.
_MOST_LOAD = 0.5
_LOOK_SECONDS = 0.05
#: After a stop, for the stretches that are under way.
_GRACE_SECONDS = 5.0
_MOST_DEATHS = 5


@dataclass
class _Watch:
    """Whether a lane's worker is making progress."""

    lane: Shard
    silence: HangDetector = field(default_factory=HangDetector)
    #: When it first showed progress after the order to stop.
    alive_at: float | None = None

    def poll(self, is_stopping: bool) -> None:
        lane, executor = self.lane, self.lane.worker.executor
        # Of a cluster's worker, only its finished stretches can be seen.
        activity, pid = [lane.stretches + lane.deaths, calls.RUNNING, 0.0, 0.0], None
        if isinstance(executor, Process) and executor.activity:
            activity, pid = list(executor.activity), executor.pid
        activity[calls.HAS_BEGUN] = lane.stretches > 0
        activity[calls.STATE] = activity[calls.STATE] if lane.task else calls.IDLE
        self.silence.poll(activity, pid)
        if is_stopping and not self.alive_at and not self.silence.seconds:
            self.alive_at = time.monotonic()

    @property
    def has_had_grace(self) -> bool:
        return bool(self.alive_at and time.monotonic() > self.alive_at + _GRACE_SECONDS)


class Coordinator:
    def __init__(
        self, session: Session, corpus: Path, staff: WorkerPool, settings: Settings
    ) -> None:
        self._session, self._engine, self._staff = session, session.engine, staff
        self._exchange = Exchange(session, corpus, settings)
        self._said: set[str] = set()
        self._error: RunError | None = None
        #: The seconds that the writer takes for one stretch, of late.
        self._cost = 0.0

    def fuzz(self, interrupted: Callable[[], bool], commit: Callable[[], float]) -> Stopped:
        """As `loop.fuzz`. Whenever the workers change, the work is divided anew."""
        timer = CommitTimer(self._engine.counters, interrupted, commit)
        with using_threads(1):  # the cores are the workers'
            while not (stopped := self._stopped(timer)):
                if not (workers := dict(self._staff.workers())):
                    self._say("the cluster has no workers yet. The campaign waits for some.")
                    time.sleep(_LOOK_SECONDS)
                    timer.add_elapsed()
                    if timer.is_due:
                        timer.save()
                    continue
                lanes = shards_for(list(workers.values()), self._engine, self._session.table.usable)
                commit()
                self._exchange.divide(lanes)
                try:
                    self._drive(lanes, workers, timer)
                finally:
                    _release(lanes)
                if self._error:
                    raise self._error
                if all(lane.is_spent for lane in lanes):
                    return self._stopped(timer) or "queries"
        return stopped

    def _stopped(self, timer: CommitTimer) -> Stopped | None:
        reached = self._engine.limits.reached(self._engine.usage())
        return reached or ("signal" if timer.interrupted() else None)

    def _drive(self, lanes: list[Shard], workers: Mapping[str, Worker], timer: CommitTimer) -> None:
        """Until every lane is spent, or there is a reason to stop or to divide anew."""
        stopped_at, has_begun = None, False
        watches = [_Watch(lane) for lane in lanes]
        loading_until = time.monotonic() + self._engine.seconds_left()
        while True:
            # The first stretch is empty: it loads the model, which is not the campaign's time.
            if has_begun:
                timer.add_elapsed()
            else:
                timer.skip_elapsed()
            has_begun = all(lane.stretches for lane in lanes)
            stopped = self._stopped(timer)
            if not stopped_at and (self._error or stopped or self._staff.workers() != workers):
                stopped_at = time.monotonic()
            proof_only = [lane for lane in lanes if not (lane.task or lane.is_spent or stopped_at)]
            if self._session.pending and any(lane.needs_brief for lane in proof_only):
                timer.save()
            for lane in proof_only:
                if has_begun or not lane.stretches:
                    self._send(lane, len(lanes))
            if timer.is_due or (self._session.pending and timer.may_save_early):
                timer.save()
            for watch in watches:
                watch.poll(bool(stopped_at))
            busy = [watch for watch in watches if watch.lane.task]
            if not busy or (stopped_at and not has_begun):
                return
            is_late = stopped or (not has_begun and time.monotonic() > loading_until)
            if is_late and all(watch.silence.is_hang or watch.has_had_grace for watch in busy):
                if any(watch.silence.is_hang for watch in busy):
                    self._error = self._error or _hang_error()
                    return
                # Workers know the time limit, and are about to send their last stretches.
                if stopped != "time" or timer.interrupted():
                    return
            # After an error, or to divide the work anew, no verdict depends on the last stretches.
            is_past_grace = stopped_at and time.monotonic() > stopped_at + _GRACE_SECONDS
            if is_past_grace and (self._error or not stopped):
                return
            with calls.WatchedCall("a worker's model"):  # so that a second signal ends the wait
                tasks = [lane.task for lane in lanes if lane.task]
                futures.wait(tasks, _LOOK_SECONDS, futures.FIRST_COMPLETED)
            for lane in lanes:
                if lane.task and lane.task.done():
                    self._receive(lane, lane.task)

    def _send(self, lane: Shard, lanes: int) -> None:
        seconds = max(_STRETCH_SECONDS, lanes * self._cost / _MOST_LOAD) if lane.stretches else 0
        order = pickle.dumps(self._exchange.order(lane, seconds))
        try:
            lane.task = lane.worker.executor.submit(stretch, order)
        except Exception as error:
            lane.task = futures.Future()
            lane.task.set_exception(error)

    def _receive(self, lane: Shard, task: futures.Future[bytes]) -> None:
        started, lane.task, lane.needs_brief = time.monotonic(), None, True
        try:
            report: Report = pickle.loads(task.result())
        except Exception as error:
            self._mourn(lane, error)
            return
        for level, message in report.messages:
            self._say(message, level)
        if report.error:
            cause, hint = report.error
            cause = cause if report.delta else f"a worker failed: {cause}"
            self._error = self._error or RunError(cause, hint)
        if report.delta and self._exchange.absorb(lane, report.delta):
            lane.is_spent = report.delta.stopped in ("samples", "queries")
            lane.deaths *= not lane.stretches
            lane.needs_brief, lane.stretches = False, lane.stretches + 1
        self._cost += (time.monotonic() - started - self._cost) / 8

    def _mourn(self, lane: Shard, error: Exception) -> None:
        self._staff.workers()  # raises if it is the scheduler that is gone
        lane.deaths += 1
        what = str(error) if isinstance(error, futures.BrokenExecutor) else describe(error)
        if isinstance(error, Exited):
            self._error = self._error or calls.exit_error("a worker's model or plugin", "exit(0)")
        elif lane.deaths < _MOST_DEATHS:
            log.warning(f"a worker was lost: {what}.\nIts last stretch is run again.")
        else:
            self._error = self._error or RunError(
                f"a worker died {lane.deaths} times in a row: {what}.",
                "The model may crash its process, or memory may be short. Try fewer --workers.",
            )

    def _say(self, message: str, level: int = logging.INFO) -> None:
        if message not in self._said:
            self._said.add(message)
            log.log(level, message)


def _hang_error() -> RunError:
    return RunError(
        "a worker seems to hang: it was due to stop, and a call has not returned.",
        "Give the model's calls a timeout or, if it is only slow, raise --time. "
        "What was saved is intact.",
    )


def _release(lanes: list[Shard]) -> None:
    """Dask logs an error for a task that is still under way when its client closes."""
    with suppress(Exception):
        tasks = [lane.worker.executor.submit(forget, [lane.id]) for lane in lanes]
        futures.wait(tasks, _STRETCH_SECONDS)


@contextmanager
def start_workers(settings: Settings) -> Iterator[WorkerDriver | None]:
    """Start the workers that the settings ask for, and yield what runs a session on them."""
    with open_pool(settings) as pool:
        if pool is None:
            yield None
        else:
            yield lambda session, corpus, settled: Coordinator(session, corpus, pool, settled).fuzz
