"""The coordinator: it sends slices to workers, and decides when to save, retry and stop."""

import logging
import pickle
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from fuzzcore.campaign.runner import WorkerDriver
from fuzzcore.campaign.session import Session
from fuzzcore.corpus.summary import Stopped
from fuzzcore.engine.budget import CommitTimer
from fuzzcore.errors import RunError, describe, log
from fuzzcore.settings.declarations import Settings
from fuzzcore.target import calls
from fuzzcore.target.torch_state import using_threads
from fuzzcore.workers.local import WorkerExited, WorkerProcess
from fuzzcore.workers.pool import Worker, WorkerPool, open_pool
from fuzzcore.workers.shards import Shard, ShardedSession
from fuzzcore.workers.worker import Response, drop_engines, run_slice

_SLICE_SECONDS = 1.0
#: Slices are made longer if applying their results takes over this share of the coordinator's time.
_MAX_LOAD = 0.5
_POLL_SECONDS = 0.05
#: After a stop, the slices that are under way get this long to finish.
_GRACE_SECONDS = 5.0
#: The campaign ends when a shard's worker has died this many times in a row.
_MAX_DEATHS = 5


@dataclass
class _Job:
    """A shard with the worker that runs it, and what is known of that worker's health."""

    shard: Shard
    worker: Worker
    #: The slice that is under way, if there is one.
    future: Future[bytes] | None = None
    #: The number of times in a row that the worker has died.
    deaths: int = 0
    detector: calls.HangDetector = field(default_factory=calls.HangDetector)
    #: When the grace period ends. It starts when the worker first shows progress after a stop.
    grace_ends_at: float | None = None

    def poll(self, is_stopping: bool) -> None:
        """Report the worker's activity to the hang detector.

        If `is_stopping`, also start the grace period, once the worker has shown progress.
        """
        executor = self.worker.executor
        if isinstance(executor, WorkerProcess) and executor.activity:
            activity, pid = list(executor.activity), executor.child.pid
        else:  # A cluster's worker shows progress only when a slice ends.
            activity, pid = [self.shard.slices + self.deaths, calls.RUNNING, 0.0, 0.0], None
        activity[calls.HAS_BEGUN] = self.shard.slices > 0
        if not self.future:
            activity[calls.STATE] = calls.IDLE
        self.detector.poll(activity, pid)
        if is_stopping and not self.grace_ends_at and not self.detector.seconds:
            self.grace_ends_at = time.monotonic() + _GRACE_SECONDS


class Coordinator:
    """Runs a session on a pool of workers."""

    def __init__(
        self, pool: WorkerPool, session: Session, corpus: Path, settings: Settings
    ) -> None:
        self._pool, self._session, self._engine = pool, session, session.engine
        self._sharded = ShardedSession(session, corpus, settings)
        #: Logs each distinct message once, since all workers send the same notes.
        self._log_once = cache(log.log)
        #: The first error. It is raised once the other workers' slices have come in.
        self._error: RunError | None = None
        #: A moving average of the seconds that applying one response takes.
        self._seconds_per_response = 0.0

    def fuzz(self, interrupted: Callable[[], bool], commit: Callable[[], float]) -> Stopped:
        """Do the work of `Engine.fuzz` on the workers, and return why the campaign stopped."""
        timer = CommitTimer(self._engine.counters, interrupted, commit)
        with using_threads(1):  # The workers need the cores.
            while not (stopped := self._engine.reason_to_stop(timer)):
                if not (workers := self._pool()):
                    self._wait_for_workers(timer)
                    continue
                commit()
                shards = self._sharded.divide(len(workers))
                jobs = list(map(_Job, shards, workers.values()))
                try:
                    self._drive(jobs, workers, timer)
                finally:
                    _drop_worker_engines(jobs)
                if self._error:
                    raise self._error
                if all(shard.is_finished for shard in shards):
                    return self._engine.reason_to_stop(timer) or "queries"
        return stopped

    def _wait_for_workers(self, timer: CommitTimer) -> None:
        """Wait a moment, while the cluster has no workers. This counts as the campaign's time."""
        self._log_once(logging.INFO, "the cluster has no workers yet. The campaign waits for some.")
        time.sleep(_POLL_SECONDS)
        timer.add_elapsed()
        if timer.is_due:
            timer.save()

    def _drive(self, jobs: list[_Job], workers: Mapping[str, Worker], timer: CommitTimer) -> None:
        """Run slices until all shards are finished, the campaign stops, or the workers change."""
        stopping_since, all_loaded = None, False
        loading_deadline = time.monotonic() + self._engine.seconds_left()
        while True:
            # A shard's first slice only loads the model, and does not count as the campaign's time.
            if all_loaded:
                timer.add_elapsed()
            else:
                timer.skip_elapsed()
            all_loaded = all(job.shard.slices for job in jobs)

            stopped = self._engine.reason_to_stop(timer)
            if not stopping_since and (self._error or stopped or self._pool() != workers):
                stopping_since = time.monotonic()
            if not stopping_since:
                self._send_requests(jobs, all_loaded, timer)
            if timer.is_due or (self._session.pending and timer.may_save_early):
                timer.save()

            for job in jobs:
                job.poll(bool(stopping_since))
            busy = [job for job in jobs if job.future]
            if not busy or (stopping_since and not all_loaded):
                return
            is_overdue = stopped or (not all_loaded and time.monotonic() > loading_deadline)
            if is_overdue and self._should_give_up(busy, stopped, timer):
                return
            # After an error or a change of workers, no result depends on the last slices, so they
            # are abandoned when the grace period is over.
            is_past_grace = stopping_since and time.monotonic() > stopping_since + _GRACE_SECONDS
            if is_past_grace and (self._error or not stopped):
                return
            self._collect_responses(busy)

    def _send_requests(self, jobs: list[_Job], all_loaded: bool, timer: CommitTimer) -> None:
        """Start a slice on each idle worker whose shard is not finished.

        A shard's first slice only loads the model. No worker searches until `all_loaded`.
        """
        idle = [job for job in jobs if not job.future and not job.shard.is_finished]
        if self._session.pending and any(job.shard.needs_initial_state for job in idle):
            timer.save()  # An initial state takes the shard's queue from the corpus.
        seconds = max(_SLICE_SECONDS, len(jobs) * self._seconds_per_response / _MAX_LOAD)
        for job in idle:
            if all_loaded or not job.shard.slices:
                self._send(job, seconds if job.shard.slices else 0)

    def _send(self, job: _Job, seconds: float) -> None:
        request = pickle.dumps(self._sharded.request(job.shard, seconds, job.worker.threads))
        try:
            job.future = job.worker.executor.submit(run_slice, request)
        except Exception as error:  # `_receive` then treats the worker as lost.
            job.future = Future()
            job.future.set_exception(error)

    def _should_give_up(
        self, busy: list[_Job], stopped: Stopped | None, timer: CommitTimer
    ) -> bool:
        """Return whether to stop waiting for the slices of `busy`. A hang is recorded as an error.

        Every worker that does not hang first gets its grace period.
        """
        now = time.monotonic()
        working = [job for job in busy if not job.detector.is_hang]
        if any(job.grace_ends_at is None or now <= job.grace_ends_at for job in working):
            return False
        if len(working) < len(busy):
            self._error = self._error or RunError(
                "a worker seems to hang: it was due to stop, and a call has not returned.",
                "Give the model's calls a timeout or, if it is only slow, raise --time. "
                "What was saved is intact.",
            )
            return True
        # Workers stop by themselves at the time limit, so their last slices are worth the wait.
        return stopped != "time" or timer.interrupted()

    def _collect_responses(self, busy: list[_Job]) -> None:
        """Wait a moment for a slice to end, and take in all slices that have ended."""
        with calls.WatchedCall("a worker's model"):  # A second signal can then end the wait.
            wait([job.future for job in busy if job.future], _POLL_SECONDS, FIRST_COMPLETED)
        for job in busy:
            if job.future and job.future.done():
                self._receive(job, job.future)

    def _receive(self, job: _Job, future: Future[bytes]) -> None:
        """Apply a slice's response, log its messages, and record any error.

        If the response has no result that can be kept, the next request resends the initial state.
        """
        started, shard = time.monotonic(), job.shard
        job.future, shard.needs_initial_state = None, True
        try:
            response: Response = pickle.loads(future.result())
        except Exception as error:
            self._on_worker_lost(job, error)
            return
        for level, message in response.messages:
            self._log_once(level, message)
        self._error = self._error or response.error
        if response.result and self._sharded.apply_result(shard, response.result):
            if shard.slices:  # Merely loading the model does not show that a worker can search.
                job.deaths = 0
            shard.slices += 1
            shard.needs_initial_state = False
        self._seconds_per_response += (time.monotonic() - started - self._seconds_per_response) / 8

    def _on_worker_lost(self, job: _Job, error: Exception) -> None:
        """Count a worker's death, and warn that its slice is run again.

        If the worker called `exit(0)` or died too often, record an error that ends the campaign.
        """
        self._pool()  # This raises if the cluster's scheduler is what has gone.
        job.deaths += 1
        reason = str(error) if isinstance(error, BrokenExecutor) else describe(error)
        if isinstance(error, WorkerExited):
            self._error = self._error or calls.exit_error("a worker's model or plugin", "exit(0)")
        elif job.deaths < _MAX_DEATHS:
            log.warning(f"a worker was lost: {reason}.\nIts last slice of work is run again.")
        else:
            self._error = self._error or RunError(
                f"a worker died {job.deaths} times in a row: {reason}.",
                "The model may crash its process, or memory may be short. Try fewer --workers.",
            )


def _drop_worker_engines(jobs: list[_Job]) -> None:
    """Have the workers drop the shards' engines.

    This waits briefly, since Dask logs an error if its client closes during a task.
    """
    with suppress(Exception):
        futures = [job.worker.executor.submit(drop_engines, [job.shard.id]) for job in jobs]
        wait(futures, _SLICE_SECONDS)


@contextmanager
def start_workers(settings: Settings) -> Iterator[WorkerDriver | None]:
    """Start the workers that the settings ask for, and yield a factory of drivers that use them.

    Yield None if the campaign is to run in this process.
    """
    if settings.cluster or (settings.workers or 1) > 1:
        with open_pool(settings) as pool:
            yield lambda session, corpus, final: Coordinator(pool, session, corpus, final).fuzz
    else:
        yield None
