"""The writer's loop: it keeps every worker busy, and saves what they send."""

import logging
import os
import pickle
import platform
import time
from collections.abc import Callable, Mapping
from concurrent import futures
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from fuzzcore.campaign.session import Session
from fuzzcore.campaign.settings import Settings
from fuzzcore.campaign.workers.exchange import Exchange
from fuzzcore.campaign.workers.hiring import Staff, Worker
from fuzzcore.campaign.workers.lanes import Lane, lanes_for
from fuzzcore.campaign.workers.process import Exited, Process
from fuzzcore.campaign.workers.stretch import Report, forget, stretch
from fuzzcore.corpus.summary import Stopped
from fuzzcore.engine.engine import Engine
from fuzzcore.engine.pulse import Pulse
from fuzzcore.errors import RunError, describe, log
from fuzzcore.target import calls
from fuzzcore.target.allocator import keep_freed_memory
from fuzzcore.target.machine import using_threads
from fuzzcore.target.silence import Silence

_STRETCH_SECONDS = 1.0
#: Stretches grow longer, so that taking them in needs at most this share of the writer's time.
_MOST_LOAD = 0.5
_LOOK_SECONDS = 0.05
#: After a stop, for the stretches that are under way.
_GRACE_SECONDS = 5.0
_MOST_DEATHS = 5


def seconds_left(engine: Engine) -> float:
    """Until --time or --plateau stops the campaign."""
    return min(engine.limits.left(name, engine.spent()) for name in ("time", "plateau"))


@dataclass
class _Watch:
    """Whether a lane's worker is making progress."""

    lane: Lane
    silence: Silence = field(default_factory=Silence)
    #: When it first showed progress after the order to stop.
    alive_at: float | None = None

    def look(self, is_stopping: bool) -> None:
        lane, executor = self.lane, self.lane.worker.executor
        # Of a cluster's worker, only its finished stretches can be seen.
        activity, pid = [lane.stretches + lane.deaths, calls.RUNNING, 0.0, 0.0], None
        if isinstance(executor, Process) and executor.activity:
            activity, pid = list(executor.activity), executor.pid
        activity[calls.HAS_BEGUN] = lane.stretches > 0
        activity[calls.STATE] = activity[calls.STATE] if lane.task else calls.IDLE
        self.silence.look(activity, pid)
        if is_stopping and not self.alive_at and not self.silence.seconds:
            self.alive_at = time.monotonic()

    @property
    def has_had_grace(self) -> bool:
        return bool(self.alive_at and time.monotonic() > self.alive_at + _GRACE_SECONDS)


class Crew:
    def __init__(self, session: Session, corpus: Path, staff: Staff, settings: Settings) -> None:
        self._session, self._engine, self._staff = session, session.engine, staff
        self._exchange = Exchange(session, corpus, settings)
        self._said: set[str] = set()
        self._error: RunError | None = None
        #: The seconds that the writer takes for one stretch, of late.
        self._cost = 0.0

    def fuzz(self, interrupted: Callable[[], bool], commit: Callable[[], float]) -> Stopped:
        """As `loop.fuzz`. Whenever the workers change, the work is divided anew."""
        pulse = Pulse(self._engine.tally, interrupted, commit)
        with using_threads(1):  # the cores are the workers'
            while not (stopped := self._stopped(pulse)):
                if not (workers := dict(self._staff.workers())):
                    self._say("the cluster has no workers yet. The campaign waits for some.")
                    time.sleep(_LOOK_SECONDS)
                    pulse.book()
                    if pulse.is_due:
                        pulse.save()
                    continue
                lanes = lanes_for(list(workers.values()), self._engine, self._session.table.usable)
                commit()
                self._exchange.divide(lanes)
                try:
                    self._drive(lanes, workers, pulse)
                finally:
                    _release(lanes)
                if self._error:
                    raise self._error
                if all(lane.is_spent for lane in lanes):
                    return self._stopped(pulse) or "queries"
        return stopped

    def _stopped(self, pulse: Pulse) -> Stopped | None:
        reached = self._engine.limits.reached(self._engine.spent())
        return reached or ("signal" if pulse.interrupted() else None)

    def _drive(self, lanes: list[Lane], workers: Mapping[str, Worker], pulse: Pulse) -> None:
        """Until every lane is spent, or there is a reason to stop or to divide anew."""
        stopped_at, has_begun = None, False
        watches = [_Watch(lane) for lane in lanes]
        loading_until = time.monotonic() + seconds_left(self._engine)
        while True:
            # The first stretch is empty: it loads the model, which is not the campaign's time.
            if has_begun:
                pulse.book()
            else:
                pulse.skip()
            has_begun = all(lane.stretches for lane in lanes)
            stopped = self._stopped(pulse)
            if not stopped_at and (self._error or stopped or self._staff.workers() != workers):
                stopped_at = time.monotonic()
            idle = [lane for lane in lanes if not (lane.task or lane.is_spent or stopped_at)]
            if self._session.pending and any(lane.needs_brief for lane in idle):
                pulse.save()
            for lane in idle:
                if has_begun or not lane.stretches:
                    self._send(lane, len(lanes))
            if pulse.is_due or (self._session.pending and pulse.has_rested):
                pulse.save()
            for watch in watches:
                watch.look(bool(stopped_at))
            busy = [watch for watch in watches if watch.lane.task]
            if not busy or (stopped_at and not has_begun):
                return
            is_late = stopped or (not has_begun and time.monotonic() > loading_until)
            if is_late and all(watch.silence.is_hang or watch.has_had_grace for watch in busy):
                if any(watch.silence.is_hang for watch in busy):
                    self._error = self._error or _hang_error()
                    return
                # Workers know the time limit, and are about to send their last stretches.
                if stopped != "time" or pulse.interrupted():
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

    def _send(self, lane: Lane, lanes: int) -> None:
        seconds = max(_STRETCH_SECONDS, lanes * self._cost / _MOST_LOAD) if lane.stretches else 0
        order = pickle.dumps(self._exchange.order(lane, seconds))
        try:
            lane.task = lane.worker.executor.submit(_stretch_in_worker, order, _process_id())
        except Exception as error:
            lane.task = futures.Future()
            lane.task.set_exception(error)

    def _receive(self, lane: Lane, task: futures.Future[bytes]) -> None:
        started, lane.task, lane.needs_brief = time.monotonic(), None, True
        try:
            report: Report = pickle.loads(task.result())
        except Exception as error:
            self._mourn(lane, error)
            return
        for level, message in report.messages:
            self._say(message, level)
        if report.error:
            cause, cure = report.error
            cause = cause if report.delta else f"a worker failed: {cause}"
            self._error = self._error or RunError(cause, cure)
        if report.delta and self._exchange.absorb(lane, report.delta):
            lane.is_spent = report.delta.stopped in ("samples", "queries")
            lane.deaths *= not lane.stretches
            lane.needs_brief, lane.stretches = False, lane.stretches + 1
        self._cost += (time.monotonic() - started - self._cost) / 8

    def _mourn(self, lane: Lane, error: Exception) -> None:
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


def _process_id() -> tuple[str, int]:
    return platform.node(), os.getpid()


def _stretch_in_worker(order: bytes, writer: tuple[str, int]) -> bytes:
    if _process_id() != writer:  # a cluster's workers may be threads of the caller's process
        keep_freed_memory()
    return stretch(order)


def _release(lanes: list[Lane]) -> None:
    """Dask logs an error for a task that is still under way when its client closes."""
    with suppress(Exception):
        tasks = [lane.worker.executor.submit(forget, [lane.id]) for lane in lanes]
        futures.wait(tasks, _STRETCH_SECONDS)
