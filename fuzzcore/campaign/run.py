"""`fuzzcore run`: starting a campaign or, with --resume, going on with the one that it started.

Everything is checked before anything is written.
"""

import secrets
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fuzzcore.campaign.build import ComponentSpecs, build_engine, generator
from fuzzcore.campaign.harness import Harness, open_harness
from fuzzcore.campaign.header import new_header
from fuzzcore.campaign.loading import load_models, load_target
from fuzzcore.campaign.model_paths import save_paths
from fuzzcore.campaign.preflight.model import starting_within, without_failing_seeds
from fuzzcore.campaign.preflight.mutators import prepare_mutators, require_generator
from fuzzcore.campaign.preflight.search import check_radius, prepare_trackers, warn_of_saturation
from fuzzcore.campaign.resume import go_on_after_pause, resume
from fuzzcore.campaign.runner import Extensions, open_runner
from fuzzcore.campaign.seeds import LoadedSeeds, SeedLoader, SeedReading
from fuzzcore.campaign.session import Paused, Session, location_of
from fuzzcore.campaign.signed_specs import SIGNED, SignedSpecs
from fuzzcore.campaign.stored_plugins import stored_registry
from fuzzcore.corpus.reader import Corpus
from fuzzcore.corpus.schema.counters import LIMITS, RngStream, code_number
from fuzzcore.corpus.schema.header import DISMISSALS, PROOFS, Header, digest
from fuzzcore.corpus.schema.seeds import StoredSeeds, seed_records
from fuzzcore.corpus.storage.access import creating, has_corpus, require_empty, snapshot
from fuzzcore.corpus.storage.lmdb import Store
from fuzzcore.corpus.storage.locks import promise_to_pause
from fuzzcore.corpus.storage.records import Record
from fuzzcore.corpus.summary import Summary
from fuzzcore.errors import InputError, log
from fuzzcore.inputs.features import warn_of_fixed_features
from fuzzcore.registry.discovery import Registry
from fuzzcore.registry.hooks import PROJECT
from fuzzcore.settings.declarations import (
    KINDS,
    SETTINGS,
    Settings,
    Trait,
    flag_name,
    settings_with,
)
from fuzzcore.settings.parsing import parse_settings, read_toml
from fuzzcore.target.model import Model
from fuzzcore.util.paths import portable_spec, restore_spec, stored_spec


def start_campaign(
    given: Mapping[str, Any], listeners: Sequence[object], extensions: Extensions
) -> Summary:
    """Run a campaign with the settings that the user has `given`, which are already parsed."""
    for key, what in (("model", "MODEL"), ("seeds", "SEEDS"), ("corpus", "-o CORPUS")):
        if key not in given:
            raise InputError(
                f"the campaign has no {key}.",
                f"Pass {what}, as in `fuzzcore run net.onnx seeds.npz -o corpus`, "
                f"or set '{key}' in the campaign file or the Python call.",
            )
    corpus, checkpoint = Path(given["corpus"]), given.get("checkpoint")
    has_checkpoint = bool(checkpoint and checkpoint.exists())
    if given.get("resume") and (has_corpus(corpus) or has_checkpoint):
        return _resume_same_campaign(given, corpus, listeners, extensions)
    require_empty(corpus)
    if has_checkpoint:
        raise InputError(
            f"--checkpoint {checkpoint} exists, and a new campaign never overwrites one.",
            "Add --resume to go on from it, or name another file.",
        )
    with open_runner(Settings(**given), corpus, listeners, extensions) as runner:
        registry = Registry([*given.get("plugin", ()), *runner.listeners])
        settings, specs = with_preset(registry, {"rng": secrets.randbelow(2**31), **given})
        models = load_models(registry, settings, specs)
        with ExitStack() as holding:
            with starting_within(settings.queries), open_harness(settings, models) as harness:
                session = new_session(harness, corpus, given)
                store = holding.enter_context(create_corpus(session, settings, corpus))
                promise_to_pause(corpus)
                try:
                    return runner.run(session, store, settings)
                except Paused as pause:
                    limits = pause.limits
            del harness, session
            return go_on_after_pause(runner, store, settings, models, limits)


def with_preset(registry: Registry, given: Mapping[str, Any]) -> tuple[Settings, ComponentSpecs]:
    """Fill in from the preset what the user has not given, and look up the components."""
    entry = registry.find(
        "preset", given.get("preset") or f"{PROJECT}/{SETTINGS['preset'].default}"
    )
    preset = parse_settings(read_toml(entry.value), f"the preset '{entry.name}'")
    if extra := preset.keys() - {*settings_with(Trait.STORED), *LIMITS}:
        raise InputError(
            f"the preset '{entry.name}' sets '{extra.pop()}', which is for its user to choose.",
            "Remove that key from the preset.",
        )
    values, added = preset | dict(given), set[tuple[str, str]]()
    packages = {key: entry.package if key in preset else PROJECT for key in KINDS}
    chosen = KINDS.keys() & given
    for key in chosen.intersection(SIGNED):
        if (signed := SignedSpecs.of(given[key])).has_signs:
            usual = preset.get(key, SETTINGS[key].default)
            values[key], names = signed.applied_to(key, usual, registry, packages[key])
            added |= {(KINDS[key], name) for name in names}
            chosen -= set() if signed.plain else {key}
    settings = Settings(**values)
    specs = ComponentSpecs.of(registry, settings, {k: packages[k] for k in KINDS.keys() - chosen})
    return settings, replace(specs, added=frozenset(added))


def new_session(
    harness: Harness, corpus: Path, given: Collection[str] = (), searching: int | None = None
) -> Session:
    """Make the components and the engine of a new campaign, and show the trackers the seeds.

    Args:
        harness: A harness whose seeds have just been run.
        corpus: Where the campaign will be stored. Nothing is written yet.
        given: The names of the settings that the user chose. Some warnings are only for those.
        searching: How many of the mutators, from the first, take part in the search. None is all.
    """
    setup, target = harness.setup, harness.target
    components = harness.models.specs.make_all(setup)
    components = components._replace(searching=len(components.mutators[:searching]))
    if setup.surrogates:
        components.require_use_of_surrogates()
    has_ball = "ball" in setup.regions
    if "radius" in given and not has_ball:
        log.warning(
            "--radius has no effect: every mutator here is a transformation.\n"
            "Those keep to their own limits, such as rotate:low=-5,high=5."
        )
    warn_of_fixed_features(setup.space.to_json(), setup.norm, setup.radius if has_ball else None)
    usable = without_failing_seeds(harness.table.usable, setup, target, components.oracles)
    with_turns = components.mutators[: components.searching]
    require_generator(harness, with_turns)
    excluded = prepare_mutators(setup, target, with_turns, components.oracles, usable)
    header = new_header(harness, components, excluded)
    stream = _first_stream(header, corpus, setup.device)
    engine = build_engine(
        harness.settings, components, setup, target, usable, header.model_id, stream
    )
    engine.seed_flags.code[0] = code_number(header.definition_digest)
    if has_ball and components.searching:
        check_radius(setup, target, engine.queue.columns["seed_ids"], generator(setup.device, 0))
    prepare_trackers(harness, components.trackers, components.oracles)
    engine.coverage.observe_seeds(components.trackers, may_wait=True)
    if "coverage" in given:
        warn_of_saturation(components.trackers)
    table = replace(harness.table, usable=usable)
    session = Session(engine, header, table, stream, harness.models.registry)
    session.pending[DISMISSALS] = session.dismissals.record()
    session.pending[PROOFS] = session.proofs.record(header)
    return session


@contextmanager
def create_corpus(session: Session, settings: Settings, corpus: Path) -> Iterator[Store]:
    """Write a new session's corpus, and keep it open for writing."""
    # The paths are saved first, so that a kill leaves no corpus that cannot be resumed.
    save_paths(session.header, settings)
    with creating(corpus, first_records(session)) as store:
        yield store


def first_records(session: Session) -> Iterator[tuple[str, Record | bytes]]:
    """Yield all records of a new session's corpus, and then mark the session as saved."""
    header, compact = session.header, session.engine.setup.seeds.compact.cpu().numpy()
    yield from seed_records(header, session.table, compact)
    yield from header.records().items()
    yield from ((key, record) for key, record in session.changes(None)[1].items() if record)
    session.mark_saved()


def require_same_campaign(
    source: Corpus,
    given: Mapping[str, Any],
    registry: Registry,
    model: Model | None = None,
    read: SeedReading = SeedLoader.seeds,
) -> tuple[Settings, Model]:
    """Raise `InputError` unless these settings and their seeds are those that began the campaign.

    Returns:
        The settings, filled in from the preset, and their model, which is loaded unless given.
    """
    header = source.header
    settings, specs = with_preset(registry, given)
    fixed = given.keys() - settings_with(Trait.RESUMABLE)
    asked = {key: given[key] for key in settings_with(Trait.STORED) if key in fixed}
    asked |= {key: value for key, value in specs.as_settings().items() if key in given}
    if "preset" in given:
        asked["preset"] = settings.preset
    stored = header.settings | {
        "mutator": header.settings["mutator"][: header.components.searching]
    }
    for key, value in asked.items():
        old = stored.get(key)
        if key in KINDS:  # `stored_spec` also notes the paths, which may be new to this user.
            is_same = _portable(map(stored_spec, value)) == _portable(stored[key])
            if key in SIGNED and (signed := SignedSpecs.of(given[key])).has_signs:
                is_same = _has_signed(header, key, signed, specs)
            old = value if is_same else list(map(restore_spec, stored[key]))
        if value != old:
            raise another_campaign(source, f"{flag_name(key)} was {old}")
    model = model or load_target(registry, settings)
    _require_same_seeds(source, read(SeedLoader(registry, settings, model)), "task" in given)
    return settings, model


def _resume_same_campaign(
    given: Mapping[str, Any], corpus: Path, listeners: Sequence[object], extensions: Extensions
) -> Summary:
    """Resume for `run --resume`, from the corpus or else from the checkpoint.

    The settings must be those that began the campaign. The limits apply to the campaign's totals.
    """
    is_here = has_corpus(corpus)
    source = Corpus(corpus if is_here else given["checkpoint"])
    if not source.header.components.searching:
        raise another_campaign(source, "`run` did not make it")
    registry = stored_registry(source.header, given.get("plugin", ()))
    settings, model = require_same_campaign(source, given, registry)
    log.info(f"going on with the campaign in {source.path}.")
    # These keys are passed even if they are not given: the limits may come from a preset, and the
    # others must not fall back to the values that were saved by the last run.
    keys = given.keys() | {*LIMITS, "plugin", "weights", "workers"}
    options = {key: getattr(settings, key) for key in settings_with(Trait.RESUMABLE) if key in keys}
    into = None if is_here else corpus
    return resume(source, options, listeners, extensions, into, absolute_limits=True, model=model)


def _first_stream(header: Header, corpus: Path, device: torch.device) -> RngStream:
    """Return a new campaign's random stream.

    Its id is a digest of what decides its samples, so that a merge counts equal streams once.
    """
    decisive = [header.settings["rng"], *(_portable(header.settings[key]) for key in KINDS)]
    return RngStream(
        digest(decisive, device.type), location_of(corpus, device), header.settings["rng"]
    )


def _require_same_seeds(source: Corpus, loaded: LoadedSeeds, is_task_named: bool) -> None:
    """Raise `InputError` unless these are the corpus's seeds, labels and task."""
    header = source.header
    task = portable_spec(stored_spec(loaded.task.spec))
    if is_task_named and task != portable_spec(header.task.spec):
        raise another_campaign(source, f"--task was {restore_spec(header.task.spec)}")
    compact, labels = loaded.inputs.compact, loaded.labels
    with snapshot(source.path) as records:
        old = StoredSeeds.read(records, header)
        # The command that began the campaign does not name the seeds that were added since.
        is_same = len(compact) in (len(old.table), header.first_seeds) and all(
            np.array_equal(compact[seed], old.one(records, seed))
            for seed in np.flatnonzero(old.table.has_input[: len(compact)]).tolist()
        )
    is_same &= (labels is not None) == header.labelled
    stored = old.table.given_labels[: len(compact)]
    if not (is_same and (labels is None or np.array_equal(labels, stored))):
        raise another_campaign(source, "its seeds or labels were others")


def _has_signed(header: Header, key: str, signed: SignedSpecs, specs: ComponentSpecs) -> bool:
    """Return whether a campaign has the components that the user names, and none that is removed.

    The preset's are not compared, since those that did not fit the model are missing.
    """
    stored, kind = header.specs_by_name(key), KINDS[key]
    present = [
        name for name in stored if key != "mutator" or header.components.mutators[name].searches
    ]
    named = (
        each for each in specs.by_kind[kind] if signed.plain or (kind, each.name) in specs.added
    )
    wanted = _portable(stored_spec(each.spec) for each in named)
    has_all = set(wanted) <= set(_portable(stored[name] for name in present))
    return has_all and not set(signed.removed) & set(present)


def _portable(specs: Iterable[str]) -> list[str]:
    return list(map(portable_spec, specs))


def another_campaign(source: Corpus, difference: str) -> InputError:
    """Return the error for a command that is not the one that began this corpus."""
    hint = "Repeat the command that began it, or name new paths for a new one."
    if edits := source.header.edits:
        hint += f" It has since been changed ({edits[-1].text}), so `resume` may be simpler."
    return InputError(f"{source.path} holds another campaign: {difference}.", hint)
