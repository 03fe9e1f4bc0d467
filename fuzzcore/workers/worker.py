"""The one task that a worker runs: state in, a stretch of steps, what changed out.

A worker keeps its engine between two stretches, but only as a cache. One that lacks it says so, and
is sent the whole state. So any task can run anywhere, and a lost one is simply sent again.
"""

import copy
import logging
import pickle
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import cloudpickle
import torch
from numpy.typing import NDArray

from fuzzcore.campaign.flag_groups import OTHERS
from fuzzcore.campaign.model_paths import load_stored_models
from fuzzcore.campaign.session import (
    components_of,
    load_state,
    new_stream,
    restore_engine,
    states_of,
)
from fuzzcore.campaign.settings import Settings, resolve_paths
from fuzzcore.corpus.identity import Identity, identify
from fuzzcore.corpus.schema.counters import Counters, SeedFlags
from fuzzcore.corpus.schema.findings import FindingRecord
from fuzzcore.corpus.state import ComponentState, CorpusState
from fuzzcore.corpus.storage.records import encoded
from fuzzcore.corpus.summary import Stopped
from fuzzcore.engine.budget import Limits
from fuzzcore.engine.fuzzer import Engine
from fuzzcore.errors import FuzzcoreError, InputError, RunError, describe, log
from fuzzcore.target.calls import aborts_as_errors

_FORGET_AFTER_SECONDS = 300


@dataclass(frozen=True)
class Brief:
    """All that a worker needs to make its engine."""

    release: str
    #: The writer's `sys.path`, and then its settings, which may hold the user's own objects.
    paths: list[str]
    code: bytes
    #: What differs for this worker.
    settings: dict[str, Any]
    contents: CorpusState


@dataclass(frozen=True)
class Order:
    lane: str
    #: It counts the lane's stretches, so that a cached engine is known to be the right one.
    number: int
    seconds: float
    #: From now.
    limits: Limits
    #: What all workers have found: the marks, new findings, and the trackers that merge.
    marks: SeedFlags
    news: list[FindingRecord]
    coverage: dict[str, ComponentState]
    class_names: list[str] | None
    brief: Brief | None


@dataclass(frozen=True)
class Delta:
    tally: Counters
    #: With the counts of this stretch alone, and the worker's queries at its `start`.
    marks: SeedFlags
    evidence: list[tuple[FindingRecord, NDArray[Any]]]
    #: The changed records of the lane's part of the queue, and its entries.
    queue: dict[str, bytes]
    entries: int
    states: dict[str, ComponentState]
    class_names: list[str] | None
    stopped: Stopped | None


@dataclass
class Report:
    #: None if the worker needs a brief, or could not start.
    delta: Delta | None = None
    #: The cause and the cure.
    error: tuple[str, str] | None = None
    #: What it would have printed, each with its level.
    messages: list[tuple[int, str]] = field(default_factory=list)


@dataclass
class _Cached:
    engine: Engine
    threads: int
    loans: ExitStack
    number: int
    used_at: float = field(default_factory=time.monotonic)


_cache: dict[str, _Cached] = {}
# Dask runs a worker's tasks in threads, and torch's settings are the process's.
_turn = threading.Lock()


def code_of(settings: Settings) -> bytes:
    values = {name: getattr(settings, name) for name in ("model", "weights", "plugin", *OTHERS)}
    unused = dict.fromkeys(("seeds", "profile", "classes", "features"))
    try:
        return bytes(cloudpickle.dumps(dict(settings) | resolve_paths(values, Path.cwd()) | unused))
    except Exception as error:
        raise InputError(
            f"the model or a plugin cannot be sent to workers. {describe(error)}",
            "Put it in a file, and name that: file.py:name for a model, file.py for a plugin.",
        ) from error


def stretch(pickled: bytes) -> bytes:
    """From an `Order` to a `Report`. As bytes, Dask passes them on without looking inside."""
    report = Report()
    with _turn, _collecting(report.messages):
        try:
            with aborts_as_errors():
                _carry_out(pickle.loads(pickled), report)
        except FuzzcoreError as error:
            report.error = error.cause, error.hint
        except Exception as error:
            report.error = describe(error), "Run without workers, and with --debug, to see where."
    return pickle.dumps(report)


def forget(lanes: list[str]) -> None:
    with _turn:
        _drop(lanes)


def _drop(lanes: list[str]) -> None:
    for lane in lanes:
        if cached := _cache.pop(lane, None):
            cached.loans.close()


def _carry_out(order: Order, report: Report) -> None:
    if order.brief:
        long_ago = time.monotonic() - _FORGET_AFTER_SECONDS
        _drop([order.lane, *(lane for lane, kept in _cache.items() if kept.used_at < long_ago)])
        _cache[order.lane] = _made(order.brief, order.number)
    cached = _cache.get(order.lane)
    if not cached or cached.number != order.number:
        return
    engine, cached.number = cached.engine, order.number + 1
    torch.set_num_threads(cached.threads)  # each thread of Dask's has its own
    _catch_up(engine, order)
    engine.limits = order.limits.after(engine.usage())
    before = copy.deepcopy(engine.seed_flags)
    before.start[0] = engine.usage().queries
    stopped: Stopped | None = "error"
    try:
        with aborts_as_errors():
            stopped = engine.fuzz(lambda: False, lambda: 0.0, order.seconds)
    except RunError as error:  # what came before it is good
        report.error = error.cause, error.hint
    report.delta, cached.used_at = _delta(engine, order.lane, before, stopped), time.monotonic()


def _made(brief: Brief, number: int) -> _Cached:
    if (release := version("fuzzcore")) != brief.release:
        raise RunError(
            f"it has fuzzcore {release}, and the campaign runs {brief.release}.",
            "Install the same release everywhere.",
        )
    sys.path += [path for path in brief.paths if path not in sys.path]
    settings = Settings.model_construct(**pickle.loads(brief.code) | brief.settings)
    header = brief.contents.header
    try:
        code = load_stored_models(header, settings)
        if identify(header, code.digests) is Identity.CHANGED:
            raise InputError(f"its {header.model} has other weights.")
    except InputError as error:
        hint = "Every worker needs the same model and plugins, at the same paths."
        raise RunError(error.cause, hint) from error
    with ExitStack() as loans:
        engine, _ = loans.enter_context(
            restore_engine(brief.contents, settings, code, new_stream())
        )
        brief.contents.queue = None  # the engine has its own copy
        return _Cached(engine, torch.get_num_threads(), loans.pop_all(), number)


def _catch_up(engine: Engine, order: Order) -> None:
    engine.seed_flags.unite(order.marks)
    engine.findings.load(order.news)
    parts = components_of(engine)
    for key, state in order.coverage.items():
        load_state(parts[key], state, merging=True)
    if (names := engine.setup.task_plugin.class_names) is not None and order.class_names:
        names += order.class_names[len(names) :]


def _delta(engine: Engine, lane: str, before: SeedFlags, stopped: Stopped | None) -> Delta:
    engine.usage()  # books the last queries
    tally, pool, unsaved = engine.counters, engine.queue, engine.findings.unsaved.values()
    engine.earlier, engine.counters = engine.earlier + tally, Counters.empty(len(engine.mutators))
    delta = Delta(
        tally=replace(tally, seconds=0.0),  # the campaign's time is the writer's
        marks=engine.seed_flags.since(before),
        evidence=[(entry, example) for entry, example in unsaved if example is not None],
        queue={key: encoded(key, record) for key, record in pool.changes(lane).items()},
        entries=len(pool) - pool.seeds,
        states=states_of(engine),
        class_names=engine.setup.task_plugin.class_names,
        stopped=stopped,
    )
    engine.findings.mark_saved()
    pool.store.mark_saved()
    return delta


@contextmanager
def _collecting(messages: list[tuple[int, str]]) -> Iterator[None]:
    """Of this thread only: a cluster's workers may be threads of the writer's process."""
    thread = threading.get_ident()

    def collect(record: logging.LogRecord) -> bool:
        if record.thread == thread:
            messages.append((record.levelno, record.getMessage()))
        return record.thread != thread

    log.addFilter(collect)
    if log.getEffectiveLevel() > logging.INFO:
        log.setLevel(logging.INFO)
    try:
        yield
    finally:
        log.removeFilter(collect)
