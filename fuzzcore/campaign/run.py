"""Starting a campaign. Everything is checked before anything is written."""

import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fuzzcore.campaign.build import ComponentSpecs, assemble, generator, make_parts
from fuzzcore.campaign.conduct import conducting
from fuzzcore.campaign.harness import Opening, opening, warn_of_saturation
from fuzzcore.campaign.header import header_for, model_id_of
from fuzzcore.campaign.loading import SeedLoader, load_model
from fuzzcore.campaign.model_paths import Code, remember
from fuzzcore.campaign.preflight.model import starting_within, without_failing
from fuzzcore.campaign.preflight.radius import check_radius
from fuzzcore.campaign.resume import ProofCheck, resume
from fuzzcore.campaign.session import Session
from fuzzcore.campaign.settings import (
    DEFAULT_PRESET,
    DEFINING,
    KINDS,
    RunOptions,
    Settings,
    checked,
    read_toml,
)
from fuzzcore.campaign.state import place_of
from fuzzcore.corpus.reader import Corpus
from fuzzcore.corpus.schema.counters import LIMITS, RngStream, code_number
from fuzzcore.corpus.schema.header import CLAIMS, DISMISSALS, Header, digest
from fuzzcore.corpus.schema.seeds import StoredSeeds, seed_records
from fuzzcore.corpus.storage.access import snapshot
from fuzzcore.corpus.storage.lmdb import Store
from fuzzcore.corpus.storage.lock import creating, has_corpus, require_empty
from fuzzcore.corpus.storage.records import Record
from fuzzcore.corpus.summary import Summary
from fuzzcore.errors import InputError, log
from fuzzcore.inputs.features import warn_of_fixed_features
from fuzzcore.registry.discovery import Registry
from fuzzcore.registry.hooks import PROJECT
from fuzzcore.util.paths import stored_spec, usable_spec


def start(given: Mapping[str, Any], listeners: Sequence[object] = ()) -> Summary:
    corpus = require_essentials(given)
    require_empty(corpus)
    with conducting(Settings(**given), corpus, listeners) as conductor:
        registry = Registry([*given.get("plugin", ()), *conductor.listeners])
        settings, choices = with_preset(registry, {"rng": secrets.randbelow(2**31), **given})
        with starting_within(settings.queries), opening(registry, settings) as opened:
            session = new_session(opened, choices, given, corpus)
            with created(session, settings, corpus) as store:
                return conductor.run(session, store, settings)


@contextmanager
def created(session: Session, settings: Settings, corpus: Path) -> Iterator[Store]:
    # Before the corpus appears, so that a kill leaves none that cannot be resumed.
    remember(session.header, settings)
    with creating(corpus, first_records(session)) as store:
        yield store


def first_records(session: Session) -> Iterator[tuple[str, Record | bytes]]:
    header, compact = session.header, session.engine.setup.seeds.compact.cpu().numpy()
    yield from seed_records(header, session.table, compact)
    yield from header.records().items()
    yield from ((key, record) for key, record in session.changes(None)[1].items() if record)
    session.mark_saved()


def new_session(
    opened: Opening,
    choices: ComponentSpecs,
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
    usable = without_failing(opened.table.usable, target, parts.oracles, setup.seeds)
    table = replace(opened.table, usable=usable)
    header = header_for(opened, choices, parts, model_id_of(opened.digests[0]))
    origin = _first_origin(header, corpus, setup.device)
    engine = assemble(opened.settings, parts, setup, table, target, header.model_id, origin)
    engine.marks.code[0] = code_number(header.definition_digest)
    if "ball" in setup.regions and parts.searching:
        check_radius(setup, target, engine.pool.columns["seed_ids"], generator(setup.device, 0))
    opened.prepare_trackers(parts.trackers, parts.oracles)
    engine.feedback.observe_seeds(setup.seeds, parts.trackers)
    if "coverage" in given:
        warn_of_saturation(engine.feedback.trackers)
    session = Session(engine, header, table, origin, choices.registry)
    session.pending[DISMISSALS] = session.dismissals.record()
    session.pending[CLAIMS] = session.claims.record(header)
    return session


def _first_origin(header: Header, corpus: Path, device: torch.device) -> RngStream:
    """Two campaigns with the same --rng draw the same samples, so a merge counts them once."""
    stream = [header.settings[key] for key in ("rng", *KINDS)]
    return RngStream(digest(stream, device.type), place_of(corpus, device), header.settings["rng"])


def require_essentials(given: Mapping[str, Any]) -> Path:
    for key, what in (("model", "MODEL"), ("seeds", "SEEDS"), ("corpus", "-o CORPUS")):
        if key not in given:
            raise InputError(
                f"the campaign has no {key}.",
                f"Pass {what}, as in `fuzzcore run net.onnx seeds.npz -o corpus`, "
                f"or set '{key}' in the campaign file or the Python call.",
            )
    return Path(given["corpus"])


def with_preset(registry: Registry, given: Mapping[str, Any]) -> tuple[Settings, ComponentSpecs]:
    name = given.get("preset")
    offer = registry.find("preset", name or f"{PROJECT}/{DEFAULT_PRESET}")
    preset = checked(Settings, read_toml(offer.value), f"the preset '{offer.name}'")
    if extra := preset.keys() - {*KINDS, *DEFINING, *LIMITS}:
        raise InputError(
            f"the preset '{offer.name}' sets '{extra.pop()}', which is for its user to choose.",
            "Remove that key from the preset.",
        )
    settings = Settings(**preset | dict(given))
    preset_defaults = {
        key: offer.package if key in preset else PROJECT for key in KINDS if key not in given
    }
    return settings, ComponentSpecs.of(registry, settings, preset_defaults)


def run(
    given: Mapping[str, Any], listeners: Sequence[object] = (), *, check_proofs: ProofCheck
) -> Summary:
    """`given` comes from `parse_user_settings`. `listeners` are plugins that are not remembered."""
    corpus, checkpoint = require_essentials(given), given.get("checkpoint")
    has_checkpoint = bool(checkpoint and checkpoint.exists())
    if not (given.get("resume") and (has_corpus(corpus) or has_checkpoint)):
        if has_checkpoint:
            require_empty(corpus)
            raise InputError(
                f"--checkpoint {checkpoint} exists, and a new campaign never overwrites one.",
                "Add --resume to go on from it, or name another file.",
            )
        return start(given, listeners)
    is_here = has_corpus(corpus)
    source = Corpus(corpus if is_here else given["checkpoint"])
    if not source.header.components.searching:
        raise _another(source.path, "it was made by a sweep or a verification")
    registry = Registry(given.get("plugin", ()))
    settings = _same_settings(source, given, registry)
    model = load_model(registry, settings.model, settings.weights)
    _require_same_seeds(source, SeedLoader(registry, settings, model))
    log.info(f"going on with the campaign in {source.path}.")
    # The limits may be a preset's.
    wanted = given.keys() | {"samples", "queries", "time", "plateau", "plugin", "weights"}
    again = {key: getattr(settings, key) for key in wanted & RunOptions.model_fields.keys()}
    again.setdefault("workers", None)
    return resume(
        source,
        again,
        listeners,
        None if is_here else corpus,
        absolute_limits=True,
        model=model,
        check_proofs=check_proofs,
    )


def require_same_campaign(
    source: Corpus, given: Mapping[str, Any], code: Code | None = None
) -> None:
    """With `code`, the model is not loaded again."""
    registry = code.registry if code else Registry(given.get("plugin", ()))
    settings = _same_settings(source, given, registry)
    model = code.model if code else load_model(registry, settings.model, settings.weights)
    _require_same_seeds(source, SeedLoader(registry, settings, model))


def _same_settings(source: Corpus, given: Mapping[str, Any], registry: Registry) -> Settings:
    stored = source.header.settings
    stored = stored | {"mutator": stored["mutator"][: source.header.components.searching]}
    settings, choices = with_preset(registry, given)
    asked = {key: given[key] for key in DEFINING if key in given.keys() - RunOptions.model_fields}
    asked |= {key: specs for key, specs in choices.specs().items() if key in given}
    if "preset" in given:
        asked["preset"] = settings.preset
    for key, value in asked.items():
        old = stored.get(key)
        if key in KINDS:  # `stored_spec` also notes the paths, for a user who is new here
            is_same = list(map(stored_spec, value)) == old
            old = value if is_same else list(map(usable_spec, stored[key]))
        if value != old:
            raise _another(source.path, f"--{key.replace('_', '-')} was {old}")
    return settings


def _require_same_seeds(source: Corpus, intake: SeedLoader) -> None:
    seeds = intake.seeds()
    with snapshot(source.path) as records:
        old = StoredSeeds.read(records, source.header)
        is_same = len(seeds.compact) == len(old.table) and all(
            np.array_equal(seeds.compact[seed], old.one(records, seed))
            for seed in np.flatnonzero(old.table.whole).tolist()
        )
    if seeds.labels is not None or source.header.labelled:
        is_same &= seeds.labels is not None and np.array_equal(seeds.labels, old.table.labels)
    if not is_same:
        raise _another(source.path, "its seeds or labels were others")


def _another(path: Path, how: str) -> InputError:
    return InputError(
        f"{path} holds another campaign: {how}.",
        "Repeat the command that began it, or name new paths for a new one.",
    )
