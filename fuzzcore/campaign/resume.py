"""Going on with a campaign, where it began or elsewhere."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from fuzzcore.campaign.build import limits_of
from fuzzcore.campaign.conduct import conducting
from fuzzcore.campaign.merge import merge
from fuzzcore.campaign.model_identity import (
    ChangedModel,
    lapse_evidence,
    model_may_have_changed,
    require_same_behaviour,
    require_same_weights,
)
from fuzzcore.campaign.model_paths import (
    Code,
    asking_for_code,
    load_code,
    remember,
    settings_for,
    used_bfloat16,
)
from fuzzcore.campaign.new_model import succeeding
from fuzzcore.campaign.preflight.model import reserve_queries, starting_within
from fuzzcore.campaign.revival import revived
from fuzzcore.campaign.session import Driver, Session
from fuzzcore.campaign.settings import Settings
from fuzzcore.campaign.state import new_origin, place_of
from fuzzcore.corpus.packing import has_unmerged_work, unpack
from fuzzcore.corpus.reader import Corpus
from fuzzcore.corpus.schema.counters import RngStream
from fuzzcore.corpus.schema.header import QUEUE, Header
from fuzzcore.corpus.state import CorpusState
from fuzzcore.corpus.storage.access import blaming, snapshot
from fuzzcore.corpus.storage.lmdb import Store
from fuzzcore.corpus.storage.lock import remove, require_empty, writing
from fuzzcore.corpus.summary import Summary
from fuzzcore.engine.budget import Limits, Usage
from fuzzcore.engine.rebuild import rebuild
from fuzzcore.errors import InputError, log
from fuzzcore.target.model import Model, definition_digest
from fuzzcore.target.torch_state import choose_device

#: Opens the session's claims again if its model has changed in a way that only a prover can see.
ProofCheck = Callable[[Session], None]


def resume(
    source: Corpus,
    given: Mapping[str, Any],
    listeners: Sequence[object] = (),
    into: Path | None = None,
    absolute_limits: bool = False,
    instead: Callable[[Session, str], Driver] | None = None,
    model: Model | None = None,
    *,
    check_proofs: ProofCheck,
) -> Summary:
    """`given` are checked settings. With `into`, the campaign goes on in a new corpus there.

    `instead` is given the model's definition, and makes what runs in the place of the loop.
    `model` is the one that `given` names, if it is loaded already.
    """
    into = None if into and into.is_dir() and into.samefile(source.path) else into
    corpus = into or source.path
    if into:
        require_empty(into)
    elif source.path.is_file():
        raise InputError(
            f"{source.path} is a pack, which is never written to.",
            "Name a new folder for its campaign with -o.",
        )
    if checkpoint := given.get("checkpoint"):
        source = _caught_up(source, checkpoint, given, into)
    if not (absolute_limits or given.get("new_model")):
        given = {"bfloat16": used_bfloat16(source.header), **given}
    settings = settings_for(source.header, given, [source.path, corpus])
    with conducting(settings, corpus, listeners) as conductor, ExitStack() as stack:
        command = ["resume", source.path, *(["-o", into] if into else [])]
        code = code_for(source.header, settings, conductor.listeners, command, model)
        if into:
            unpack(source.path, into)
        try:
            store = stack.enter_context(writing(corpus))
            session = stack.enter_context(resumed(store, settings, code, absolute_limits))
            check_proofs(session)
            search = instead(session, definition_digest(code.model)) if instead else None
        except InputError:
            stack.close()
            if into:  # so that the mended command can be run as it is
                remove(into)
            raise
        remember(session.header, settings)
        return conductor.run(session, store, settings, search)


def code_for(
    header: Header,
    settings: Settings,
    listeners: Sequence[object],
    command: Sequence[object],
    model: Model | None = None,
) -> Code:
    try:
        code = load_code(header, settings, listeners, model)
    except InputError as error:
        raise asking_for_code(error, header, command) from error
    if not settings.new_model:
        require_same_weights(header, code)
    return code


@contextmanager
def resumed(
    store: Store,
    settings: Settings,
    code: Code,
    absolute_limits: bool,
    amend: Callable[[CorpusState], CorpusState] = lambda contents: contents,
) -> Iterator[Session]:
    """Ready to run. Nothing is written before its first commit."""
    with snapshot(store.path) as records:
        contents, queue_keys = amend(CorpusState.read(records)), records.keys(QUEUE)
    limits, origin = (
        _limits(contents, limits_of(settings), absolute_limits),
        contents.progress.origin,
    )
    if origin.place != (here := place_of(store.path, choose_device(settings.device))):
        origin = new_origin(here)
    spent = _spent(contents)
    queries = limits.left("queries", spent)
    with ExitStack() as stack:
        with blaming(store.path), starting_within(queries):
            session = None
            if not (
                settings.new_model
                and model_may_have_changed(contents.header, code, absolute_limits)
            ):
                try:
                    session = stack.enter_context(
                        _continuing(store.path, contents, settings, code, origin, limits)
                    )
                except ChangedModel:
                    if not settings.new_model:
                        raise
            if session is None:
                if queries <= 0:
                    raise InputError(
                        "the campaign has spent its queries, so none are left for the new model.",
                        "Raise --queries.",
                    )
                changed = {"queries": queries, "task": contents.header.settings["task"]}
                anew = settings.model_copy(update=changed)
                session = stack.enter_context(
                    succeeding(store.path, contents, anew, code, new_origin(here))
                )
        lapse_evidence(session, code)
        engine = session.engine
        engine.limits = limits
        if settings.plateau and not absolute_limits:
            engine.last_news = spent.time
        if contents.queue is None or not engine.pool.shelf.is_as_stored:
            session.pending |= dict.fromkeys(queue_keys)
        contents.queue = None  # the engine has its own copy
        if not absolute_limits and (reached := limits.reached(engine.spent())):
            log.warning(
                f"the campaign has reached its limit on {reached}.\n"
                "To go on, pass --samples, --queries, --time or --plateau."
            )
        yield session


@contextmanager
def _continuing(
    corpus: Path,
    contents: CorpusState,
    settings: Settings,
    code: Code,
    origin: RngStream,
    limits: Limits,
) -> Iterator[Session]:
    header, spent = contents.header, _spent(contents)
    require_same_weights(header, code)
    with revived(contents, settings, code, origin) as (engine, stale):
        session = Session.after(contents, engine, origin, code.registry)
        target, queries = engine.evaluator.target, max(1, limits.left("queries", spent))
        is_over = limits.reached(spent._replace(plateau=0))
        if stale:
            reserve_queries(target, queries, len(contents.table))
        if stale or not (is_over or (contents.claims.all and not code.model.black_box)):
            require_same_behaviour(contents, code, engine, queries)
        elif not code.model.black_box or settings.fail_above is not None or settings.new_model:
            # A verdict must be about the model at hand, even if the budget has no room to check.
            require_same_behaviour(contents, code, engine, math.inf)
            target.take_queries()
        if stale:
            log.info(f"rebuilding {', '.join(tracker.name for tracker in stale)} by replay.")
            with snapshot(corpus) as records:
                rebuild(engine, stale, lambda entry: entry.example(records, header))
        yield session


def _spent(contents: CorpusState) -> Usage:
    tally = contents.tally
    plateau = tally.seconds - contents.progress.last_news
    return Usage(int(tally.samples.sum()), tally.queries, tally.seconds, plateau)


def _limits(contents: CorpusState, given: Limits, absolute_limits: bool) -> Limits:
    if absolute_limits:
        return given
    if given == Limits():
        return Limits(**contents.progress.limits)
    return given.after(_spent(contents)._replace(plateau=0))


def _caught_up(
    source: Corpus, checkpoint: Path, given: Mapping[str, Any], into: Path | None
) -> Corpus:
    """A job that returns to a node finds its old corpus there, and a newer checkpoint."""
    if not checkpoint.is_file() or not has_unmerged_work(checkpoint, source.path):
        return source
    if into or Corpus(checkpoint).header.id != source.header.id:
        raise InputError(
            f"--checkpoint {checkpoint} holds work that {source.path} lacks.",
            "Name another file, or resume from that one.",
        )
    log.info(f"{checkpoint} is ahead of {source.path}, and is merged into it.")
    merge([source.path, checkpoint], source.path, given)
    return Corpus(source.path)
