"""A session for one claim: in a new corpus, in an existing one, or in none."""

import secrets
import shlex
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from fuzzcore.campaign import sameness
from fuzzcore.campaign.code import settings_for, stored_settings
from fuzzcore.campaign.components import Choices
from fuzzcore.campaign.opening import opening
from fuzzcore.campaign.requeue import require_same_campaign
from fuzzcore.campaign.resume import code_for, resumed
from fuzzcore.campaign.session import Session
from fuzzcore.campaign.settings import Resumption, Settings
from fuzzcore.campaign.start import created, first_session
from fuzzcore.corpus import folder
from fuzzcore.corpus.contents import Contents
from fuzzcore.corpus.reader import Corpus
from fuzzcore.corpus.schema import ORIGIN, Header
from fuzzcore.corpus.store import Store
from fuzzcore.corpus.union import with_idle_mutator
from fuzzcore.engine.limits import Limits
from fuzzcore.errors import InputError
from fuzzcore.proving.lapsing import check_proofs
from fuzzcore.registry.discovery import Registry
from fuzzcore.registry.hooks import PROJECT
from fuzzcore.registry.options import choose
from fuzzcore.target.model import definition_digest


class Opened(NamedTuple):
    session: Session
    #: Of the mutator that names the claim's region.
    name: str
    #: The model's `definition_digest`.
    definition: str
    #: Nothing is written before it is entered.
    storing: Callable[[], AbstractContextManager[Store | None]]


def opened_for(
    spec: str, registry: Registry, given: Mapping[str, Any], ball: Mapping[str, Any]
) -> AbstractContextManager[Opened]:
    """`given` has no limits. `ball` has the radius and the norm for a new corpus."""
    corpus = given.get("corpus")
    if corpus and (corpus.is_file() or folder.has_corpus(corpus)):
        folder.require_folder(corpus)
        return _existing(spec, registry, given, corpus)
    if corpus:
        folder.require_vacant(corpus)
    return _new(spec, registry, {**given, **ball}, corpus)


@contextmanager
def _new(
    spec: str, registry: Registry, given: Mapping[str, Any], corpus: Path | None
) -> Iterator[Opened]:
    settings = Settings(**given, mutator=[spec], rng=secrets.randbelow(2**31))
    left_to = dict.fromkeys({"oracle", "scheduler"} - given.keys(), PROJECT)
    choices = Choices.of(registry, settings, left_to)
    with opening(registry, settings) as opened:
        session = first_session(opened, choices, {}, corpus or Path(), searching=0)
        storing = partial(created, session, settings, corpus) if corpus else nullcontext
        yield Opened(session, session.engine.mutators[0].name, opened.digests[1], storing)


@contextmanager
def _existing(
    spec: str, registry: Registry, given: Mapping[str, Any], corpus: Path
) -> Iterator[Opened]:
    source = Corpus(corpus)
    header = source.header
    stored = {key: value for key, value in stored_settings(header).items() if key == "max_seeds"}
    name, spec = _place_of(spec, registry, header)
    is_new = name not in header.components.mutators
    again = {key: given[key] for key in given.keys() & Resumption.model_fields.keys()}
    if "plugin" in again:  # the campaign's own are still needed
        again["plugin"] = [*settings_for(header, {}, [corpus]).plugin, *again["plugin"]]
    settings = settings_for(header, again, [corpus])
    settings = settings.model_copy(update={"mutator": settings.mutator + [spec] * is_new})
    with _naming_the_cure(corpus):
        code, limits = code_for(header, settings, (), ["resume", corpus]), Limits()
    require_same_campaign(source, stored | dict(given), code)
    origins: Mapping[str, Any] = {}

    def amend(contents: Contents) -> Contents:
        nonlocal limits, origins
        if contents.header.revision != header.revision:
            raise InputError(f"{corpus} was rewritten while it was read.", "Try again.")
        contents = with_idle_mutator(contents, name, spec) if is_new else contents
        limits, origins = Limits(**contents.progress.limits), contents.origins
        return contents

    with folder.writing(corpus) as store, ExitStack() as stack:
        with _naming_the_cure(corpus):
            session = stack.enter_context(resumed(store, settings, code, True, amend))
        check_proofs(session)
        session.engine.limits = limits
        if is_new:
            _record_mutator(session, name)
            session.pending |= {ORIGIN + n: t.record(header.model_id) for n, t in origins.items()}
        yield Opened(session, name, definition_digest(code.model), partial(nullcontext, store))


@contextmanager
def _naming_the_cure(corpus: Path) -> Iterator[None]:
    try:
        yield
    except sameness.ChangedModel as error:
        raise InputError(
            error.cause,
            "Pass another -o. Or first carry the corpus over to this model, which opens its claims "
            f"again: fuzzcore resume {shlex.quote(str(corpus))} --model MODEL --new-model",
        ) from error


def _record_mutator(session: Session, name: str) -> None:
    parts = session.header.components
    scopes = parts.mutators | {name: session.engine.mutators[-1].scope(idle=True)}
    session.header = replace(session.header, components=replace(parts, mutators=scopes))
    session.pending |= session.header.records()


def _place_of(spec: str, registry: Registry, header: Header) -> tuple[str, str]:
    """The name and the spec of an equal claim in the campaign, or else of a new mutator."""
    wanted, specs = choose(registry, "mutator", spec), stored_settings(header)["mutator"]
    for name, own in zip(header.components.mutators, specs, strict=True):
        is_alike = (
            header.components.mutators[name].idle
            and own.partition(":")[0] == wanted.offer.full_name
        )
        if is_alike and choose(registry, "mutator", own).options == wanted.options:
            return name, own
    names = (wanted.name if number == 1 else f"{wanted.name}-{number}" for number in count(1))
    name = next(name for name in names if name not in header.components.mutators)
    return name, wanted.with_defaults({"as": name}, force=True)
