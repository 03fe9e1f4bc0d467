"""Going on with a campaign, where it began or elsewhere."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from fuzzcore.campaign import health, sameness
from fuzzcore.campaign.assembly import limits_of
from fuzzcore.campaign.code import Code, asking_for_code, load_code, settings_for
from fuzzcore.campaign.conduct import conducting
from fuzzcore.campaign.memory import remember, used_bfloat16
from fuzzcore.campaign.merge import merge
from fuzzcore.campaign.progress import new_origin, place_of
from fuzzcore.campaign.replay import rebuild
from fuzzcore.campaign.revival import revived
from fuzzcore.campaign.session import Search, Session
from fuzzcore.campaign.settings import Settings
from fuzzcore.campaign.succession import succeeding
from fuzzcore.corpus import folder, portable
from fuzzcore.corpus.access import blaming, snapshot
from fuzzcore.corpus.contents import Contents
from fuzzcore.corpus.progress import Origin
from fuzzcore.corpus.reader import Corpus
from fuzzcore.corpus.schema import QUEUE, Header
from fuzzcore.corpus.store import Store
from fuzzcore.corpus.summary import Summary
from fuzzcore.engine.limits import Limits, Spent
from fuzzcore.errors import InputError, log
from fuzzcore.target.machine import choose_device
from fuzzcore.target.model import Model, definition_digest

#: Opens the session's claims again if its model has changed in a way that only a prover can see.
ProofCheck = Callable[[Session], None]


def resume(
    source: Corpus,
    given: Mapping[str, Any],
    watchers: Sequence[object] = (),
    into: Path | None = None,
    are_totals: bool = False,
    instead: Callable[[Session, str], Search] | None = None,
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
        folder.require_vacant(into)
    elif source.path.is_file():
        raise InputError(
            f"{source.path} is a pack, which is never written to.",
            "Name a new folder for its campaign with -o.",
        )
    if checkpoint := given.get("checkpoint"):
        source = _caught_up(source, checkpoint, given, into)
    if not (are_totals or given.get("new_model")):
        given = {"bfloat16": used_bfloat16(source.header), **given}
    settings = settings_for(source.header, given, [source.path, corpus])
    with conducting(settings, corpus, watchers) as conductor, ExitStack() as stack:
        command = ["resume", source.path, *(["-o", into] if into else [])]
        code = code_for(source.header, settings, conductor.watchers, command, model)
        if into:
            portable.unpack(source.path, into)
        try:
            store = stack.enter_context(folder.writing(corpus))
            session = stack.enter_context(resumed(store, settings, code, are_totals))
            check_proofs(session)
            search = instead(session, definition_digest(code.model)) if instead else None
        except InputError:
            stack.close()
            if into:  # so that the mended command can be run as it is
                folder.remove(into)
            raise
        remember(session.header, settings)
        return conductor.run(session, store, settings, search)


def code_for(
    header: Header,
    settings: Settings,
    watchers: Sequence[object],
    command: Sequence[object],
    model: Model | None = None,
) -> Code:
    try:
        code = load_code(header, settings, watchers, model)
    except InputError as error:
        raise asking_for_code(error, header, command) from error
    if not settings.new_model:
        sameness.require_same_weights(header, code)
    return code


@contextmanager
def resumed(
    store: Store,
    settings: Settings,
    code: Code,
    are_totals: bool,
    amend: Callable[[Contents], Contents] = lambda contents: contents,
) -> Iterator[Session]:
    """Ready to run. Nothing is written before its first commit."""
    with snapshot(store.path) as records:
        contents, queue_keys = amend(Contents.read(records)), records.keys(QUEUE)
    limits, origin = _limits(contents, limits_of(settings), are_totals), contents.progress.origin
    if origin.place != (here := place_of(store.path, choose_device(settings.device))):
        origin = new_origin(here)
    spent = _spent(contents)
    queries = limits.left("queries", spent)
    with ExitStack() as stack:
        with blaming(store.path), health.starting_within(queries):
            session = None
            if not (settings.new_model and sameness.may_differ(contents.header, code, are_totals)):
                try:
                    session = stack.enter_context(
                        _continuing(store.path, contents, settings, code, origin, limits)
                    )
                except sameness.ChangedModel:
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
        sameness.lapse_evidence(session, code)
        engine = session.engine
        engine.limits = limits
        if settings.plateau and not are_totals:
            engine.last_news = spent.time
        if contents.queue is None or not engine.pool.shelf.is_as_stored:
            session.pending |= dict.fromkeys(queue_keys)
        contents.queue = None  # the engine has its own copy
        if not are_totals and (reached := limits.reached(engine.spent())):
            log.warning(
                f"the campaign has reached its limit on {reached}.\n"
                "To go on, pass --samples, --queries, --time or --plateau."
            )
        yield session


@contextmanager
def _continuing(
    corpus: Path, contents: Contents, settings: Settings, code: Code, origin: Origin, limits: Limits
) -> Iterator[Session]:
    header, spent = contents.header, _spent(contents)
    sameness.require_same_weights(header, code)
    with revived(contents, settings, code, origin) as (engine, stale):
        session = Session.after(contents, engine, origin, code.registry)
        target, queries = engine.examiner.target, max(1, limits.left("queries", spent))
        is_over = limits.reached(spent._replace(plateau=0))
        if stale:
            health.reserve_queries(target, queries, len(contents.table))
        if stale or not (is_over or (contents.claims.all and not code.model.black_box)):
            sameness.require_same_behaviour(contents, code, engine, queries)
        elif not code.model.black_box or settings.fail_above is not None or settings.new_model:
            # A verdict must be about the model at hand, even if the budget has no room to check.
            sameness.require_same_behaviour(contents, code, engine, math.inf)
            target.take_queries()
        if stale:
            log.info(f"rebuilding {', '.join(tracker.name for tracker in stale)} by replay.")
            with snapshot(corpus) as records:
                rebuild(engine, stale, lambda entry: entry.example(records, header))
        yield session


def _spent(contents: Contents) -> Spent:
    tally = contents.tally
    plateau = tally.seconds - contents.progress.last_news
    return Spent(int(tally.samples.sum()), tally.queries, tally.seconds, plateau)


def _limits(contents: Contents, given: Limits, are_totals: bool) -> Limits:
    if are_totals:
        return given
    if given == Limits():
        return Limits(**contents.progress.limits)
    return given.after(_spent(contents)._replace(plateau=0))


def _caught_up(
    source: Corpus, checkpoint: Path, given: Mapping[str, Any], into: Path | None
) -> Corpus:
    """A job that returns to a node finds its old corpus there, and a newer checkpoint."""
    if not checkpoint.is_file() or not portable.holds_more(checkpoint, source.path):
        return source
    if into or Corpus(checkpoint).header.id != source.header.id:
        raise InputError(
            f"--checkpoint {checkpoint} holds work that {source.path} lacks.",
            "Name another file, or resume from that one.",
        )
    log.info(f"{checkpoint} is ahead of {source.path}, and is merged into it.")
    merge([source.path, checkpoint], source.path, given)
    return Corpus(source.path)
