"""The task that a worker runs, `run_slice`, and the messages that it takes and returns.

A *slice* is about a second of fuzzing on a *shard*, which is one worker's part of the campaign.
A worker keeps its engine between two slices, but only as a cache. A worker that lacks the engine
says so, and is sent the whole state. So any slice can run anywhere, and a lost slice is simply sent
again.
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

from fuzzcore.campaign.component_state import load_state
from fuzzcore.campaign.model_paths import load_stored_models
from fuzzcore.campaign.session import components_of, new_stream, restore_engine, states_of
from fuzzcore.corpus.identity import Identity, identify
from fuzzcore.corpus.schema.counters import Counters, SeedFlags
from fuzzcore.corpus.schema.findings import FindingRecord
from fuzzcore.corpus.state import ComponentState, CorpusState
from fuzzcore.corpus.storage.records import encoded
from fuzzcore.engine.budget import Limits
from fuzzcore.engine.fuzzer import Engine
from fuzzcore.errors import FuzzcoreError, InputError, RunError, describe, log
from fuzzcore.settings.declarations import Settings, Trait, settings_with
from fuzzcore.settings.parsing import resolve_paths
from fuzzcore.target.calls import aborts_as_errors

#: When a worker builds an engine, it drops those that have not run for this long, since their
#: coordinators have probably died.
_MAX_IDLE_SECONDS = 300


@dataclass(frozen=True)
class InitialState:
    """All that a worker needs to build a shard's engine."""

    #: The campaign's settings, from `pickle_settings`. They may hold the user's own objects.
    pickled_settings: bytes
    #: The settings that differ for this worker.
    overrides: dict[str, Any]
    contents: CorpusState
    #: The coordinator's version of fuzzcore, and the `sys.path` that unpickling the settings needs.
    release: str = field(default_factory=lambda: version("fuzzcore"))
    import_paths: list[str] = field(default_factory=lambda: list(sys.path))


@dataclass(frozen=True)
class Request:
    """The coordinator's request for one slice of a shard."""

    shard_id: str
    #: The number of the shard's earlier slices. A cached engine must have run exactly those.
    number: int
    #: How long the slice should take.
    seconds: float
    #: What the shard may still spend, counted from the start of this slice.
    limits: Limits
    #: The whole campaign's flags for each seed.
    seed_flags: SeedFlags
    #: What other shards have found on this shard's seeds since the last request.
    findings: list[FindingRecord]
    #: The states of the trackers whose coverage all workers share.
    coverage: dict[str, ComponentState]
    class_names: list[str] | None
    #: The state from which to build the engine, or None if the worker should already have the
    #: engine.
    initial: InitialState | None


@dataclass(frozen=True)
class SliceResult:
    """What one slice has changed."""

    counters: Counters
    #: The counts are those of this slice alone, and `start` is the worker's queries before it.
    seed_flags: SeedFlags
    #: New and improved findings, each with its input.
    findings: list[tuple[FindingRecord, NDArray[Any]]]
    #: The changed records of the shard's part of the queue, and the number of mutants in that part.
    queue_records: dict[str, bytes]
    queue_size: int
    states: dict[str, ComponentState]
    class_names: list[str] | None
    #: Whether the shard has used up its samples or its queries.
    is_finished: bool


@dataclass
class Response:
    """A worker's answer to a `Request`."""

    #: None if the worker needs the initial state, or could not start.
    result: SliceResult | None = None
    #: An error that ends the campaign. `result`, if there is one, holds the work before the error.
    error: RunError | None = None
    #: What the worker logged, as pairs of a level and a message.
    messages: list[tuple[int, str]] = field(default_factory=list)


@dataclass
class _CachedEngine:
    """A shard's engine between two slices."""

    engine: Engine
    threads: int
    #: Closing this stack restores the model to how it was before the engine was built.
    cleanup: ExitStack
    #: The `Request.number` that the engine can run next.
    next_number: int
    used_at: float = field(default_factory=time.monotonic)


#: The engines by the ids of their shards.
_engines: dict[str, _CachedEngine] = {}
#: Lets one task run at a time. Dask runs tasks in threads, which all share torch's settings.
_lock = threading.RLock()


def pickle_settings(settings: Settings) -> bytes:
    """Return the settings as workers get them: with absolute paths, and without the input data."""
    code = {name: getattr(settings, name) for name in settings_with(Trait.REMEMBERED | Trait.PATH)}
    unused = dict.fromkeys(settings_with(Trait.DATA))
    try:
        return bytes(cloudpickle.dumps(vars(settings) | resolve_paths(code, Path.cwd()) | unused))
    except Exception as error:
        raise InputError(
            f"the model or a plugin cannot be sent to workers. {describe(error)}",
            "Put it in a file, and name that: file.py:name for a model, file.py for a plugin.",
        ) from error


def run_slice(pickled_request: bytes) -> bytes:
    """Run the slice that a pickled `Request` asks for, and return a pickled `Response`.

    Both are bytes, so that Dask passes them on without looking inside.
    """
    response = Response()
    with _lock, _capturing_log(response.messages):
        try:
            with aborts_as_errors():
                request: Request = pickle.loads(pickled_request)
                if cached := _engine_for(request):
                    _fuzz(cached, request, response)
        except FuzzcoreError as error:
            response.error = RunError(f"a worker failed: {error.cause}", error.hint)
        except Exception as error:
            response.error = RunError(
                f"a worker failed: {describe(error)}",
                "Run without workers, and with --debug, to see where.",
            )
    return pickle.dumps(response)


def drop_engines(shard_ids: list[str]) -> None:
    """Free the engines that this worker has for these shards."""
    with _lock:
        for shard_id in _engines.keys() & shard_ids:
            _engines.pop(shard_id).cleanup.close()


def _engine_for(request: Request) -> _CachedEngine | None:
    """Return the engine that can run the request, or None if this worker does not have it.

    If the request has an initial state, build the engine anew, and drop any long idle engines.
    """
    if request.initial:
        oldest = time.monotonic() - _MAX_IDLE_SECONDS
        idle = [shard_id for shard_id, cached in _engines.items() if cached.used_at < oldest]
        drop_engines([request.shard_id, *idle])
        _engines[request.shard_id] = _build_engine(request.initial, request.number)
    cached = _engines.get(request.shard_id)
    return cached if cached and cached.next_number == request.number else None


def _build_engine(initial: InitialState, next_number: int) -> _CachedEngine:
    """Load the model and the plugins, check that they are the campaign's, and restore the state."""
    if (release := version("fuzzcore")) != initial.release:
        raise RunError(
            f"it has fuzzcore {release}, and the campaign runs {initial.release}.",
            "Install the same release everywhere.",
        )
    sys.path += [path for path in initial.import_paths if path not in sys.path]
    settings = Settings(**pickle.loads(initial.pickled_settings) | initial.overrides)
    contents, cleanup = initial.contents, ExitStack()
    try:
        models = load_stored_models(contents.header, settings)
        if identify(contents.header, models.digests) is Identity.CHANGED:
            raise InputError(f"its {contents.header.model} has other weights.")
    except InputError as error:
        raise RunError(
            error.cause, "Every worker needs the same model and plugins, at the same paths."
        ) from error
    engine, _ = cleanup.enter_context(restore_engine(contents, settings, models, new_stream()))
    contents.queue = None  # This frees memory. The engine has its own copy.
    return _CachedEngine(engine, torch.get_num_threads(), cleanup, next_number)


def _fuzz(cached: _CachedEngine, request: Request, response: Response) -> None:
    """Run the engine for one slice, and fill in the response."""
    engine = cached.engine
    cached.next_number += 1
    torch.set_num_threads(cached.threads)  # Each of Dask's threads has its own number.
    _catch_up(engine, request)
    engine.limits = request.limits.after(engine.usage())
    flags_before = copy.deepcopy(engine.seed_flags)
    flags_before.start[0] = engine.usage().queries
    stopped = None
    try:
        with aborts_as_errors():
            stopped = engine.fuzz(lambda: False, lambda: 0.0, request.seconds)
    except RunError as error:  # The work before the error is still valid.
        response.error = RunError(error.cause, error.hint)  # A plugin's subclass may not pickle.
    response.result = _take_changes(engine, request.shard_id, flags_before, stopped)
    cached.used_at = time.monotonic()


def _catch_up(engine: Engine, request: Request) -> None:
    """Give the engine the other workers' seed flags, findings, coverage and class names."""
    engine.seed_flags.unite(request.seed_flags)
    engine.findings.load(request.findings)
    for key, state in request.coverage.items():
        load_state(components_of(engine)[key], state, merging=True)
    if (names := engine.setup.task_plugin.class_names) is not None and request.class_names:
        names += request.class_names[len(names) :]


def _take_changes(
    engine: Engine, shard_id: str, flags_before: SeedFlags, stopped: str | None
) -> SliceResult:
    """Return what has changed since the last slice, mark it as saved, and reset the counters."""
    engine.usage()  # This adds the latest queries to the counters.
    queue, unsaved = engine.queue, engine.findings.unsaved.values()
    result = SliceResult(
        counters=replace(engine.counters, seconds=0.0),  # The coordinator counts the time.
        seed_flags=engine.seed_flags.since(flags_before),
        findings=[(record, example) for record, example in unsaved if example is not None],
        queue_records={key: encoded(key, value) for key, value in queue.changes(shard_id).items()},
        queue_size=len(queue) - queue.seeds,
        states=states_of(engine),
        class_names=engine.setup.task_plugin.class_names,
        is_finished=stopped in ("samples", "queries"),
    )
    engine.earlier += engine.counters
    engine.counters = Counters.empty(len(engine.mutators))
    engine.findings.mark_saved()
    queue.store.mark_saved()
    return result


@contextmanager
def _capturing_log(messages: list[tuple[int, str]]) -> Iterator[None]:
    """Collect this thread's notes and warnings in `messages`, in place of printing them.

    Other threads log as usual, since a cluster's workers may be threads of the user's process.
    """
    thread, level = threading.get_ident(), log.level

    def capture(record: logging.LogRecord) -> bool:
        if record.thread == thread:
            messages.append((record.levelno, record.getMessage()))
        return record.thread != thread

    log.addFilter(capture)
    if log.getEffectiveLevel() > logging.INFO:
        log.setLevel(logging.INFO)
    try:
        yield
    finally:
        log.setLevel(level)
        log.removeFilter(capture)
