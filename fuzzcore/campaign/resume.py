"""Going on from a stored campaign, where it began or elsewhere: `fuzzcore resume` and `prune`.

Both restore the session as it stopped. `resume` then runs it, and `prune` only cuts its queue.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from fuzzcore.campaign.build import limits_of
from fuzzcore.campaign.header import frame_of
from fuzzcore.campaign.loading import LoadedModels
from fuzzcore.campaign.merge import merge_corpora
from fuzzcore.campaign.model_change import (
    ChangedModel,
    forget_outdated_evidence,
    model_may_have_changed,
    require_same_answers,
    require_same_task,
    require_same_weights,
    switch_model,
)
from fuzzcore.campaign.model_paths import (
    load_stored_models,
    save_paths,
    settings_for,
    used_bfloat16,
)
from fuzzcore.campaign.preflight.model import reserve_queries, starting_within
from fuzzcore.campaign.runner import Extensions, open_runner
from fuzzcore.campaign.session import Driver, Session, location_of, new_stream, restore_engine
from fuzzcore.corpus.packing import has_unmerged_work, unpack
from fuzzcore.corpus.reader import Corpus
from fuzzcore.corpus.schema.counters import RngStream
from fuzzcore.corpus.schema.header import QUEUE
from fuzzcore.corpus.schema.queue import MAIN
from fuzzcore.corpus.state import CorpusState
from fuzzcore.corpus.storage.access import (
    remove,
    reporting_damage,
    require_empty,
    require_folder,
    snapshot,
    writing,
)
from fuzzcore.corpus.storage.lmdb import Store
from fuzzcore.corpus.summary import Summary
from fuzzcore.engine.budget import Limits, Usage
from fuzzcore.engine.coverage import show_profile
from fuzzcore.engine.guards import GuardedTracker
from fuzzcore.engine.rebuild import prune_queue, rebuild_coverage
from fuzzcore.errors import InputError, log
from fuzzcore.settings.declarations import Settings
from fuzzcore.target.model import Model
from fuzzcore.target.torch_state import choose_device
from fuzzcore.util.result import Result


def resume(
    source: Corpus,
    given: Mapping[str, Any],
    listeners: Sequence[object],
    extensions: Extensions,
    into: Path | None = None,
    *,
    absolute_limits: bool = False,
    make_driver: Callable[[Session, str], Driver] | None = None,
    model: Model | None = None,
) -> Summary:
    """Go on with a campaign until a limit or a signal.

    Args:
        source: The corpus or the pack.
        given: The user's settings, already parsed.
        listeners: Plugins that are told of progress.
        extensions: Workers, and the check of proofs.
        into: A new folder for the campaign. A pack needs one.
        absolute_limits: Whether the limits apply to the campaign's totals, not to the work to come.
        make_driver: Makes what runs in place of the search, given the model's definition digest.
        model: The model that `given` names, if it is loaded already.
    """
    if into and into.is_dir() and into.samefile(source.path):
        into = None
    corpus = into or source.path
    if into:
        require_empty(into)
    elif source.path.is_file():
        raise InputError(
            f"{source.path} is a pack, which is never written to.",
            "Name a new folder for its campaign with -o.",
        )
    if checkpoint := given.get("checkpoint"):
        source = _merge_checkpoint(source, checkpoint, given, into)
    if not (absolute_limits or given.get("new_model")):
        given = {"bfloat16": used_bfloat16(source.header), **given}
    settings = settings_for(source.header, given, [source.path, corpus])
    with open_runner(settings, corpus, listeners, extensions) as runner, ExitStack() as stack:
        command = ["resume", source.path, *(["-o", into] if into else [])]
        models = load_stored_models(source.header, settings, runner.listeners, model, command)
        if not settings.new_model:
            require_same_weights(source.header, models)
        was_there = corpus.exists()
        if into:
            unpack(source.path, into)
        try:
            store = stack.enter_context(writing(corpus))
            session = stack.enter_context(resumed_session(store, settings, models, absolute_limits))
            extensions.check_proofs(session)
            definition = models.digests.definition_in(session.header)
            prover = make_driver(session, definition) if make_driver else None
        except InputError:
            stack.close()
            if into:  # The corrected command can then be run as it is.
                remove(into, keep_folder=was_there)
            raise
        save_paths(session.header, settings)
        return runner.run(session, store, settings, prover)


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
        engine.limits = limits
        if settings.plateau and not absolute_limits:
            engine.last_progress = usage.time
        if contents.queue is None or not engine.queue.store.is_as_stored:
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
        is_over = limits.reached(usage._replace(plateau=0))
        if stateless:
            reserve_queries(engine.target, queries, len(contents.table))
        if stateless or not (is_over or (contents.proofs.all and not is_opaque)):
            require_same_answers(contents, models, engine, queries)
        elif not is_opaque or settings.fail_above is not None or settings.new_model:
            # The model is checked before any verdict is given, even if no queries are left.
            with engine.target.budget.uncounted():
                require_same_answers(contents, models, engine, math.inf)
        engine.seed_flags.disregard(engine.usage().queries - usage.queries)
        if stateless:
            log.info(f"rebuilding {', '.join(tracker.name for tracker in stateless)} by replay.")
            with snapshot(corpus) as records:
                rebuild_coverage(
                    engine, stateless, lambda finding: finding.example(records, header)
                )
        yield session


def _usage(contents: CorpusState) -> Usage:
    """Return what a stored campaign has spent."""
    counters = contents.counters
    plateau = counters.seconds - contents.resume_state.last_progress
    return Usage(int(counters.samples.sum()), counters.queries, counters.seconds, plateau)


def _merge_checkpoint(
    source: Corpus, checkpoint: Path, given: Mapping[str, Any], into: Path | None
) -> Corpus:
    """Return the corpus, after merging into it any work that only the checkpoint holds.

    That happens when a job returns to a node, and finds its old corpus there. Raise `InputError`
    instead of merging if the checkpoint is another campaign's, or if `into` is given.
    """
    if not checkpoint.is_file() or not has_unmerged_work(checkpoint, source.path):
        return source
    if into or Corpus(checkpoint).header.id != source.header.id:
        raise InputError(
            f"--checkpoint {checkpoint} holds work that {source.path} lacks.",
            "Name another file, or resume from that one.",
        )
    log.info(f"{checkpoint} is ahead of {source.path}, and is merged into it.")
    merge_corpora([source.path, checkpoint], source.path, given)
    return Corpus(source.path)


@dataclass(frozen=True)
class Pruning(Result):
    """The result of `prune`. Each attribute is a key of the JSON output."""

    #: The queue's entries besides the seeds, before pruning.
    queue_before: int
    #: The queue's entries besides the seeds, after pruning.
    queue: int


def prune_corpus(corpus: Corpus, given: Mapping[str, Any]) -> Pruning:
    """Drop the queue entries that add no coverage. Findings and coverage stay as they are."""
    require_folder(corpus.path)
    before, settings = corpus.summary(), settings_for(corpus.header, given, [corpus.path])
    models = load_stored_models(corpus.header, settings, command=["prune", corpus.path])
    with (
        writing(corpus.path) as store,
        resumed_session(store, settings, models, absolute_limits=True) as session,
    ):
        engine = session.engine

        def new_trackers() -> list[GuardedTracker]:
            trackers = models.specs.make(GuardedTracker, engine.setup)
            show_profile(engine.target, trackers, engine.setup.seeds)
            return trackers

        prune_queue(engine, new_trackers)
        engine.limits = Limits(**before.limits)
        # The queue is written anew, so that the freed slots leave the corpus.
        stored = engine.queue.stored()
        with snapshot(corpus.path) as records:
            session.pending |= dict.fromkeys(records.keys(QUEUE))
        session.pending.update(stored.records(MAIN))
        session.queue_sizes = {MAIN: len(stored)}
        return Pruning(before.queue, session.commit(store, before.stopped or "signal")[0].queue)
