"""Going on from a stored campaign, where it began or elsewhere: `fuzzcore resume` and `prune`.

Both restore the session as it stopped. `resume` then runs it, and `prune` only cuts its queue.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from fuzzcore.campaign.changes.redefine import change_campaign
from fuzzcore.campaign.changes.request import ChangeRequest, load_with_new_models, plan_changes
from fuzzcore.campaign.loading import LoadedModels
from fuzzcore.campaign.merge import merge_corpora
from fuzzcore.campaign.model_change import (
    require_same_weights,
)
from fuzzcore.campaign.model_paths import (
    load_stored_models,
    save_paths,
    settings_for,
    stored_settings,
    used_bfloat16,
)
from fuzzcore.campaign.restore import resumed_session
from fuzzcore.campaign.runner import Extensions, Runner, open_runner
from fuzzcore.campaign.session import (
    Driver,
    Paused,
    Session,
)
from fuzzcore.corpus.packing import has_unmerged_work, unpack
from fuzzcore.corpus.reader import Corpus
from fuzzcore.corpus.schema.header import QUEUE
from fuzzcore.corpus.schema.queue import MAIN
from fuzzcore.corpus.storage.access import (
    remove,
    reporting_damage,
    require_empty,
    require_folder,
    snapshot,
    writing,
)
from fuzzcore.corpus.storage.lmdb import Store
from fuzzcore.corpus.storage.locks import make_way
from fuzzcore.corpus.summary import Summary
from fuzzcore.engine.budget import Limits
from fuzzcore.engine.coverage import show_profile
from fuzzcore.engine.guards import GuardedTracker
from fuzzcore.engine.rebuild import prune_queue
from fuzzcore.errors import InputError, Interrupted, log
from fuzzcore.settings.declarations import Settings, Trait, settings_with
from fuzzcore.target.model import Model
from fuzzcore.target.process import deferred_signals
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
    request, header, settings = plan_changes(source.header, given, [source.path, corpus])
    with open_runner(settings, corpus, listeners, extensions) as runner, ExitStack() as holding:
        command = ["resume", source.path, *(["-o", into] if into else [])]
        models = load_with_new_models(
            header, settings, runner.listeners, model, command, bool(request)
        )
        if not settings.new_model:
            require_same_weights(source.header, models)
        was_there = corpus.exists()
        if into:
            unpack(source.path, into)
        with ExitStack() as stack:
            try:
                store = holding.enter_context(writing(corpus, pauses=not make_driver))
                if request:  # After a kill, the changed campaign must find its new plugins.
                    new: dict[str, Any] = {k: [] for k, v in header.extra_models.items() if not v}
                    save_paths(header, replace(settings, **new))
                left = _after_change(store, request, settings, models, absolute_limits)
                session = stack.enter_context(resumed_session(store, left, models, absolute_limits))
                extensions.check_proofs(session)
                definition = models.digests.definition_in(session.header)
                prover = make_driver(session, definition) if make_driver else None
            except InputError:
                stack.close()
                holding.close()
                if into:  # The corrected command can then be run as it is.
                    remove(into, keep_folder=was_there)
                raise
            save_paths(session.header, settings)
            try:
                return runner.run(session, store, settings, prover)
            except Paused as pause:
                limits = pause.limits
        del session
        return go_on_after_pause(runner, store, settings, models, limits)


def _after_change(
    store: Store, request: ChangeRequest, settings: Settings, models: LoadedModels, is_total: bool
) -> Settings:
    """Make the change, and return the settings with the queries that are left for the search.

    If the limits are on the campaign's totals, the change has been counted in those.
    """
    if settings.new_model:  # That judges every finding again anyway.
        return settings
    limit = None if is_total else settings.queries
    with reporting_damage(store.path):
        spent = change_campaign(store, request, replace(settings, queries=limit), models)
    return replace(settings, queries=limit - spent) if limit else settings


def go_on_after_pause(
    runner: Runner, store: Store, settings: Settings, models: LoadedModels, limits: Limits
) -> Summary:
    """Let the command that waits change the corpus, and then search on until the same limits.

    The search is restored from the corpus, as by `resume`, and pauses as often as it is asked to.
    """
    models = replace(models, specs=replace(models.specs, optional=frozenset()))
    while True:
        with ExitStack() as stack:
            with deferred_signals() as signals:
                store.close()
                make_way(store.path)
                store.open()
                stored = stored_settings(Corpus(store.path).header)
                fixed = {k: v for k, v in stored.items() if k not in settings_with(Trait.RESUMABLE)}
                settings = replace(settings, **fixed, **vars(limits), new_model=False)
                _after_change(store, ChangeRequest({}), settings, models, is_total=True)
                session = stack.enter_context(resumed_session(store, settings, models, True))
            if signals:
                raise Interrupted(signals[0], session.commit(store, "signal")[0])
            try:
                return runner.run(session, store, settings)
            except Paused as pause:
                limits = pause.limits
        del session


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
