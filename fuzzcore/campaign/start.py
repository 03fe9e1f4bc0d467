"""Starting a campaign. Everything is checked before anything is written."""

import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from fuzzcore.campaign import health
from fuzzcore.campaign.assembly import assemble, generator, make_parts
from fuzzcore.campaign.components import Choices
from fuzzcore.campaign.conduct import conducting
from fuzzcore.campaign.headers import header_for, model_id_of
from fuzzcore.campaign.memory import remember
from fuzzcore.campaign.opening import Opening, opening, warn_of_saturation
from fuzzcore.campaign.progress import place_of
from fuzzcore.campaign.radius import check_radius
from fuzzcore.campaign.session import Session
from fuzzcore.campaign.settings import DEFAULT_PRESET, DEFINING, KINDS, Settings, checked, read_toml
from fuzzcore.corpus import folder
from fuzzcore.corpus.progress import LIMITS, Origin
from fuzzcore.corpus.records import Record
from fuzzcore.corpus.schema import CLAIMS, DISMISSALS, Header, digest
from fuzzcore.corpus.seeds import seed_records
from fuzzcore.corpus.store import Store
from fuzzcore.corpus.summary import Summary
from fuzzcore.corpus.tally import code_number
from fuzzcore.errors import InputError, log
from fuzzcore.inputs.domain import warn_of_fixed_features
from fuzzcore.registry.discovery import Registry
from fuzzcore.registry.hooks import PROJECT


def start(given: Mapping[str, Any], watchers: Sequence[object] = ()) -> Summary:
    corpus = require_essentials(given)
    folder.require_vacant(corpus)
    with conducting(Settings(**given), corpus, watchers) as conductor:
        registry = Registry([*given.get("plugin", ()), *conductor.watchers])
        settings, choices = with_preset(registry, {"rng": secrets.randbelow(2**31), **given})
        with health.starting_within(settings.queries), opening(registry, settings) as opened:
            session = first_session(opened, choices, given, corpus)
            with created(session, settings, corpus) as store:
                return conductor.run(session, store, settings)


@contextmanager
def created(session: Session, settings: Settings, corpus: Path) -> Iterator[Store]:
    # Before the corpus appears, so that a kill leaves none that cannot be resumed.
    remember(session.header, settings)
    with folder.creating(corpus, first_records(session)) as store:
        yield store


def first_records(session: Session) -> Iterator[tuple[str, Record | bytes]]:
    header, compact = session.header, session.engine.setup.seeds.compact.cpu().numpy()
    yield from seed_records(header, session.table, compact)
    yield from header.records().items()
    yield from ((key, record) for key, record in session.changes(None)[1].items() if record)
    session.mark_saved()


def first_session(
    opened: Opening,
    choices: Choices,
    given: Mapping[str, Any],
    corpus: Path,
    searching: int | None = None,
) -> Session:
    setup, target, parts = opened.setup, opened.target, make_parts(choices, opened.setup, searching)
    if "radius" in given and "ball" not in setup.regions:
        log.warning(
            "--radius has no effect: every mutator here is a transformation.\n"
            "Those keep to their own limits, such as rotate:low=-5,high=5."
        )
    radius = setup.radius if "ball" in setup.regions else None
    warn_of_fixed_features(setup.space.facts(), setup.norm, radius)
    usable = health.without_failing(opened.table.usable, target, parts.oracles, setup.seeds)
    table = replace(opened.table, usable=usable)
    header = header_for(opened, choices, parts, model_id_of(opened.digests[0]))
    origin = _first_origin(header, corpus, setup.device)
    engine = assemble(opened.settings, parts, setup, table, target, header.model_id, origin)
    engine.marks.code[0] = code_number(header.definition_digest)
    if "ball" in setup.regions and parts.searching:
        check_radius(setup, target, engine.pool.columns["seed_ids"], generator(setup.device, 0))
    opened.prepare_trackers(parts.trackers, parts.oracles)
    engine.feedback.prime(setup.seeds, parts.trackers)
    if "coverage" in given:
        warn_of_saturation(engine.feedback.trackers)
    session = Session(engine, header, table, origin, choices.registry)
    session.pending[DISMISSALS] = session.dismissals.record()
    session.pending[CLAIMS] = session.claims.record(header)
    return session


def _first_origin(header: Header, corpus: Path, device: torch.device) -> Origin:
    """Two campaigns with the same --rng draw the same samples, so a merge counts them once."""
    stream = [header.settings[key] for key in ("rng", *KINDS)]
    return Origin(digest(stream, device.type), place_of(corpus, device), header.settings["rng"])


def require_essentials(given: Mapping[str, Any]) -> Path:
    for key, what in (("model", "MODEL"), ("seeds", "SEEDS"), ("corpus", "-o CORPUS")):
        if key not in given:
            raise InputError(
                f"the campaign has no {key}.",
                f"Pass {what}, as in `fuzzcore run net.onnx seeds.npz -o corpus`, "
                f"or set '{key}' in the campaign file or the Python call.",
            )
    return Path(given["corpus"])


def with_preset(registry: Registry, given: Mapping[str, Any]) -> tuple[Settings, Choices]:
    name = given.get("preset")
    offer = registry.find("preset", name or f"{PROJECT}/{DEFAULT_PRESET}")
    preset = checked(Settings, read_toml(offer.value), f"the preset '{offer.name}'")
    if extra := preset.keys() - {*KINDS, *DEFINING, *LIMITS}:
        raise InputError(
            f"the preset '{offer.name}' sets '{extra.pop()}', which is for its user to choose.",
            "Remove that key from the preset.",
        )
    settings = Settings(**preset | dict(given))
    left_to = {
        key: offer.package if key in preset else PROJECT for key in KINDS if key not in given
    }
    return settings, Choices.of(registry, settings, left_to)
