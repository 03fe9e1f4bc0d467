"""Restoring a stored campaign's session as it stopped, on the same model or a new one."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

from fuzzcore.campaign.build import limits_of
from fuzzcore.campaign.catch_up import catch_up
from fuzzcore.campaign.header import frame_of
from fuzzcore.campaign.loading import LoadedModels
from fuzzcore.campaign.model_change import (
    ChangedModel,
    forget_outdated_evidence,
    model_may_have_changed,
    require_same_answers,
    require_same_task,
    require_same_weights,
    switch_model,
)
from fuzzcore.campaign.preflight.model import reserve_queries, starting_within
from fuzzcore.campaign.session import (
    Session,
    components_of,
    location_of,
    new_stream,
    restore_engine,
)
from fuzzcore.corpus.schema.counters import Outdated, RngStream
from fuzzcore.corpus.schema.header import QUEUE
from fuzzcore.corpus.state import CorpusState
from fuzzcore.corpus.storage.access import (
    reporting_damage,
    snapshot,
)
from fuzzcore.corpus.storage.lmdb import Store
from fuzzcore.engine.budget import Limits, Usage
from fuzzcore.engine.guards import GuardedTracker
from fuzzcore.engine.rebuild import rebuild_coverage
from fuzzcore.errors import log
from fuzzcore.settings.declarations import Settings
from fuzzcore.target.queries import OutOfQueries
from fuzzcore.target.torch_state import choose_device


@contextmanager
def resumed_session(
    store: Store,
    settings: Settings,
    models: LoadedModels,
    absolute_limits: bool,
    amend: Callable[[CorpusState], CorpusState] = lambda contents: contents,
) -> Iterator[Session]:
    """Yield a session that goes on from a corpus. Nothing is written before its first commit.

    `amend` may change the state that was read, before the engine is built from it. With
    `absolute_limits`, the settings' limits apply to the campaign's totals, not to the work to come.
    """
    with snapshot(store.path) as records:
        contents, queue_keys = amend(CorpusState.read(records)), records.keys(QUEUE)
    usage, limits = _usage(contents), limits_of(settings)
    if not absolute_limits:
        limits = limits.after(usage._replace(plateau=0))
        if limits == Limits():  # Without new limits, the campaign finishes its old budget.
            limits = Limits(**contents.resume_state.limits)
    # A copy of a corpus gets a random stream of its own, or both would draw the same samples.
    here = location_of(store.path, choose_device(settings.device))
    stream = contents.resume_state.stream
    if stream.location != here:
        stream = new_stream(here)
    queries = limits.left("queries", usage)
    with ExitStack() as stack:
        with reporting_damage(store.path), starting_within(queries):
            session = None
            is_new_model = settings.new_model and model_may_have_changed(
                contents.header, models, is_repeated=absolute_limits
            )
            if not is_new_model:
                try:
                    same = _with_same_model(store.path, contents, settings, models, stream, limits)
                    session = stack.enter_context(same)
                except ChangedModel:
                    if not settings.new_model:
                        raise
            if session is None:
                other = switch_model(
                    store.path, contents, settings, models, new_stream(here), queries
                )
                session = stack.enter_context(other)
        forget_outdated_evidence(session, models)
        engine = session.engine
        if not session.header.frame and (frame := frame_of(models.target.fit, engine.setup)):
            session.header = replace(session.header, frame=frame)  # Format 1 did not store it.
            session.pending |= session.header.records()
        if session.unbuilt:  # It must not search before it has caught up.
            limits = replace(limits, queries=min(limits.queries or 0, engine.usage().queries))
        engine.limits = limits
        if settings.plateau and not absolute_limits:
            engine.last_progress = usage.time
        if (
            session.unbuilt and contents.queue is not None
        ):  # The stored queue fits the stored states.
            parts = [key.removeprefix(QUEUE) for key in queue_keys if key.count("/") == 1]
            session.queue_sizes = dict.fromkeys(parts, 0) | {parts[0]: len(contents.queue)}
        elif contents.queue is None or not engine.queue.store.is_as_stored:
            session.pending |= dict.fromkeys(queue_keys)
        contents.queue = None  # The engine has its own copy, so this one can be freed.
        if not absolute_limits and (reached := limits.reached(engine.usage())):
            log.warning(
                f"the campaign has reached its limit on {reached}.\n"
                "To go on, pass --samples, --queries, --time or --plateau."
            )
        yield session


@contextmanager
def _with_same_model(
    corpus: Path,
    contents: CorpusState,
    settings: Settings,
    models: LoadedModels,
    stream: RngStream,
    limits: Limits,
) -> Iterator[Session]:
    """Yield the session as it stopped, or raise `ChangedModel` if the model is another.

    Trackers without a stored state are rebuilt by replay.
    """
    header, usage, is_opaque = contents.header, _usage(contents), models.target.black_box
    require_same_weights(header, models)
    with restore_engine(contents, settings, models, stream) as (engine, stateless):
        require_same_task(header, engine.setup.task_plugin)
        session = Session.from_corpus(contents, engine, stream, models.registry)
        queries = max(1, limits.left("queries", usage))
        is_over, outdated = (
            limits.reached(usage._replace(plateau=0)),
            contents.resume_state.outdated,
        )
        must_rebuild = bool(stateless) and not outdated
        if must_rebuild:
            reserve_queries(engine.target, queries, len(contents.table))
        if must_rebuild or not (is_over or (contents.proofs.all and not is_opaque)):
            require_same_answers(contents, models, engine, queries)
        elif not is_opaque or settings.fail_above is not None or settings.new_model:
            # The model is checked before any verdict is given, even if no queries are left.
            with engine.target.budget.uncounted():
                require_same_answers(contents, models, engine, math.inf)
        if outdated:
            _catch_up(corpus, session, outdated, stateless, limits)
        engine.seed_flags.disregard(engine.usage().queries - usage.queries)
        if must_rebuild:
            log.info(f"rebuilding {', '.join(tracker.name for tracker in stateless)} by replay.")
            with snapshot(corpus) as records:
                rebuild_coverage(
                    engine, stateless, lambda finding: finding.example(records, header)
                )
        yield session


def _catch_up(
    corpus: Path,
    session: Session,
    outdated: Outdated,
    stateless: Sequence[GuardedTracker],
    limits: Limits,
) -> None:
    """Bring the components up to date with the campaign's changes, unless no queries are left."""
    engine, header = session.engine, session.header
    engine.target.budget.left = limits.left("queries", engine.usage())
    if outdated.verdicts:
        session.outdated = Outdated(verdicts=outdated.verdicts)
    try:
        if engine.target.budget.left <= 0:
            raise OutOfQueries
        with snapshot(corpus) as records:
            excluded = catch_up(engine, outdated, stateless, lambda f: f.example(records, header))
    except OutOfQueries:
        if engine.target.budget.left > 0:
            log.warning("too few queries are left to take in the change.\nRaise --queries.")
        session.outdated = outdated
        session.unbuilt = set(components_of(engine))
        return
    if excluded:
        session.header = header.with_excluded(excluded)
        session.pending |= session.header.records()


def _usage(contents: CorpusState) -> Usage:
    """Return what a stored campaign has spent."""
    counters = contents.counters
    plateau = counters.seconds - contents.resume_state.last_progress
    return Usage(int(counters.samples.sum()), counters.queries, counters.seconds, plateau)
