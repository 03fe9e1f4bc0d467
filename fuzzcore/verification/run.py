"""The commands `sweep` and `verify`, and `resume` for a corpus that one of them made.

Each command opens a session, either on a new campaign or on an existing corpus. It adds its proof
to the session, or takes up the stored proof of the same claim, and runs a prover on the open seeds.

A proof holds only for the model on which it was made. `campaign/model_change.py` compares the
model's digests and its answers for the seeds. `check_proofs` looks for changes that those miss.

The solver is imported only where it is needed, because SciPy is slow to import.
"""

import math
import secrets
import shlex
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

from fuzzcore.campaign.build import ComponentSpecs
from fuzzcore.campaign.harness import open_harness
from fuzzcore.campaign.loading import load_models
from fuzzcore.campaign.model_change import ChangedModel
from fuzzcore.campaign.model_paths import settings_for, stored_settings
from fuzzcore.campaign.restore import resumed_session
from fuzzcore.campaign.resume import resume
from fuzzcore.campaign.run import create_corpus, new_session
from fuzzcore.campaign.runner import Extensions
from fuzzcore.campaign.session import Driver, Session
from fuzzcore.campaign.without_search import Storing, load_same_campaign, pop_limits
from fuzzcore.corpus.changes.definition import with_proof_mutator
from fuzzcore.corpus.reader import Corpus
from fuzzcore.corpus.schema.header import COUNTERS, PROOFS, Header
from fuzzcore.corpus.schema.proofs import ProofSpec, StoredProof
from fuzzcore.corpus.state import CorpusState
from fuzzcore.corpus.storage.access import has_corpus, require_empty, require_folder, writing
from fuzzcore.corpus.summary import Summary
from fuzzcore.engine.budget import Limits
from fuzzcore.errors import InputError, Interrupted, log, suggest
from fuzzcore.inputs.features import describe_bounds, warn_of_fixed_features
from fuzzcore.registry.discovery import Registry
from fuzzcore.registry.hooks import PROJECT
from fuzzcore.registry.options import parse_spec
from fuzzcore.settings.declarations import Settings, Trait, settings_of, settings_with
from fuzzcore.settings.parsing import parse_for_command
from fuzzcore.target.calls import set_deadline
from fuzzcore.util.paths import portable_spec, without_folders
from fuzzcore.util.result import Progress, no_progress
from fuzzcore.verification.context import (
    ProofContext,
    Proofs,
    Prover,
    Verification,
    proof_driver,
    proofs_of,
)
from fuzzcore.verification.sweep import Sweep, sweep_is_outdated

_DEFAULT_SECONDS, _DEFAULT_BOUNDS = 60.0, "backward"

#: A session, the name of the proof's mutator, the digest of the model's code, and its store.
_Opened = tuple[Session, str, str, Storing]


def sweep(flags: Mapping[str, Any], progress: Progress = no_progress) -> Proofs:
    """Run every distinct result of one transformation on each seed."""
    given = parse_for_command("sweep", flags)
    specs, limits = given.pop("mutator", []), pop_limits(given)
    if len(specs) != 1:
        raise InputError(
            f"a sweep takes one --mutator, and has {len(specs)}.",
            "Pass one such as rotate:low=-5,high=5. For another, repeat it with the same -o.",
        )
    registry = Registry(given.get("plugin", ()))
    mutator_spec = parse_spec(registry, "mutator", specs[0]).with_defaults({})
    return _prove(mutator_spec, registry, given, ProofSpec("", ""), limits, progress)


def verify(
    flags: Mapping[str, Any],
    vnnlib: Path | None = None,
    bounds: str | None = None,
    progress: Progress = no_progress,
) -> Proofs | Verification:
    """Verify the property in the file `vnnlib` or, without one, each seed's L-infinity ball."""
    from fuzzcore.verification.solver.bounds import METHODS
    from fuzzcore.verification.vnnlib import verify_file

    if (bounds := bounds or _DEFAULT_BOUNDS) not in METHODS:
        raise InputError(f"--bounds cannot be '{bounds}'.", suggest(bounds, METHODS))
    given = parse_for_command("verify", flags)
    seconds = given.pop("time", _DEFAULT_SECONDS)
    set_deadline(seconds)
    if vnnlib:
        if key := min(given.keys() - settings_of("vnnlib"), default=None):
            name = "SEEDS" if key == "seeds" else f"--{key.replace('_', '-')}"
            raise InputError(f"{name} does not go with --vnnlib.", "Leave one of them out.")
        return verify_file(vnnlib, given, seconds, bounds, progress)
    if given.pop("norm", "linf") != "linf":
        raise InputError("verify takes only --norm linf.", "Leave --norm out.")
    radius = given.pop("radius", None) or _stored_radius(given.get("corpus"))
    if "seeds" not in given or not radius:
        raise InputError(
            "verify has no property.", "Pass --vnnlib FILE, or SEEDS and a --radius such as 3/255."
        )
    mutator_spec = f"{PROJECT}/box:radius={radius!r},as=verify"
    proof_spec = ProofSpec("", "", radius, seconds, bounds)
    registry = Registry(given.get("plugin", ()))
    return _prove(mutator_spec, registry, given, proof_spec, Limits(), progress)


def resume_proofs(
    source: Corpus, flags: Mapping[str, Any], into: Path | None, progress: Progress = no_progress
) -> Summary:
    """Resume every proof of a corpus that has no search. `flags` are already parsed."""
    given = dict(flags)
    limits = pop_limits(given)

    def make_driver(session: Session, definition: str) -> Driver:
        for proof in session.proofs.all.values():
            proof.set_model(definition=definition)
            if proof.proof_spec.radius and limits.time:
                proof.proof_spec.time = limits.time
        contexts = [ProofContext(session, name, progress) for name in session.proofs.all]
        return proof_driver(
            session, [_make_prover(c, limits, into or source.path) for c in contexts]
        )

    return resume(
        source,
        given,
        (),
        Extensions(check_proofs),
        into,
        absolute_limits=True,
        make_driver=make_driver,
    )


def check_proofs(session: Session) -> None:
    """Reopen every proof if any proof shows that a model has changed.

    The queries that this takes count against no limit.
    """
    proofs = session.proofs.all
    with session.engine.target.budget.uncounted():
        has_changed = any(
            _is_outdated(ProofContext(session, name, no_progress))
            for name, proof in proofs.items()
            if proof.has_work
        )
    if has_changed:
        for proof in proofs.values():
            proof.reopen()
        session.pending[PROOFS] = session.proofs.record(session.header)
        log.info(f"a model has changed, so these claims are open again: {', '.join(proofs)}.")


def _is_outdated(context: ProofContext) -> bool:
    """Return whether a model has changed since the proof was made, although its digests match.

    That can happen through a setting, or on a server. Unless the model is known to repeat, a sweep
    runs some of its cases again, and a verification traces the model again. A proof whose `basis`
    has changed is reopened here.
    """
    if context.proof.proof_spec.radius is None:
        return sweep_is_outdated(context)
    if context.engine.evaluator.is_repeatable:
        return False
    from fuzzcore.verification.robustness import RobustnessVerifier

    try:
        return RobustnessVerifier(context).was_outdated
    except InputError:  # The model could be traced when the proof was made.
        return True


def _stored_radius(corpus: Path | None) -> float | None:
    """Return the radius of the campaign in `corpus`, if there is one and its norm is L-infinity."""
    settings = Corpus(corpus).header.settings if corpus and has_corpus(corpus) else {}
    return settings["radius"] if settings.get("norm") == "linf" else None


def _prove(
    mutator_spec: str,
    registry: Registry,
    given: dict[str, Any],
    proof_spec: ProofSpec,
    limits: Limits,
    progress: Progress,
) -> Proofs:
    """Work on one proof, in a new or an existing corpus, or in none.

    `proof_spec` lacks its text and its digests, which are known only once the model is open.
    """
    fail_above, corpus = given.pop("fail_above", None), given.get("corpus")
    if corpus and (corpus.is_file() or has_corpus(corpus)):
        opening = _open_existing(mutator_spec, registry, given, corpus)
    else:
        ball = {"radius": proof_spec.radius, "norm": "linf"} if proof_spec.radius else {}
        opening = _open_new(mutator_spec, registry, given | ball, corpus)
    with opening as (session, name, definition, storing):
        started = time.monotonic()
        _add_proof(session, name, replace(proof_spec, definition=definition))
        context = ProofContext(session, name, progress)
        driver = proof_driver(session, [_make_prover(context, limits, corpus)])
        try:
            with storing as store:
                summary = session.run(store, driver)
        except Interrupted as interruption:
            interruption.summary = proofs_of(context, time.monotonic() - started, "signal")
            raise
        result = proofs_of(context, time.monotonic() - started, summary.stopped)
        return result.gated(fail_above, summary.doubts)


def _add_proof(session: Session, name: str, proof_spec: ProofSpec) -> None:
    """Add the proof `name` to the session, in place of any stored proof of that name.

    The stored proof's results are kept if the model's code is the same.
    """
    setup, radius = session.engine.setup, proof_spec.radius
    # `new_session` has already warned about the ball of a corpus that `verify` makes.
    if radius and (radius != setup.ball.radius or session.header.components.searching):
        warn_of_fixed_features(setup.space.to_json(), "linf", radius)
    proof = StoredProof.new(replace(proof_spec, answers=session.proofs.answers), len(session.table))
    stored = session.proofs.all.get(name)
    if stored and stored.proof_spec.definition == proof_spec.definition:
        proof.seeds, proof.proof_spec.basis = stored.seeds, stored.proof_spec.basis
        if stored.proof_spec.bounds != proof_spec.bounds:
            proof.seeds["seconds"] = 0  # Other bounds may decide a seed in the same time.
    session.proofs.all[name] = proof


def _make_prover(context: ProofContext, limits: Limits, corpus: Path | None) -> Prover:
    """Return a proof's prover, store the claim's text in the proof, and lift the query limit.

    Raise `InputError` if the model or the mutator allows no proof.
    """
    context.engine.target.budget.left = math.inf  # The search's limit does not apply.
    radius = context.proof.proof_spec.radius
    if radius is None:
        prover: Prover = Sweep(context, limits)
    else:
        from fuzzcore.verification.robustness import RobustnessVerifier

        prover = RobustnessVerifier(context, corpus)
    bounds = describe_bounds(context.setup.space.to_json(), "linf", radius)
    context.proof.proof_spec.text = without_folders(prover.claim() + bounds)
    return prover


@contextmanager
def _open_new(
    mutator_spec: str, registry: Registry, given: Mapping[str, Any], corpus: Path | None
) -> Iterator[_Opened]:
    """Start a campaign that has no search, and whose only mutator is the proof's."""
    if corpus:
        require_empty(corpus)
    settings = Settings(**given, mutator=[mutator_spec], rng=secrets.randbelow(2**31))
    defaults = dict.fromkeys({"oracle", "scheduler"} - given.keys(), PROJECT)
    models = load_models(registry, settings, ComponentSpecs.of(registry, settings, defaults))
    with open_harness(settings, models) as harness:
        session = new_session(harness, corpus or Path(), searching=0)
        storing = create_corpus(session, settings, corpus) if corpus else nullcontext()
        yield session, session.engine.mutators[0].name, models.digests.definition, storing


@contextmanager
def _open_existing(
    mutator_spec: str, registry: Registry, given: Mapping[str, Any], corpus: Path
) -> Iterator[_Opened]:
    """Open the campaign in a corpus, and add the proof's mutator unless the campaign has it."""
    require_folder(corpus)
    source = Corpus(corpus)
    header = source.header
    if header.levels:
        raise InputError(f"{corpus} holds the scores of `conditions`.", "Pass another -o.")
    name, mutator_spec = _name_mutator(mutator_spec, registry, header)
    is_new = name not in header.components.mutators
    options = {key: given[key] for key in given.keys() & settings_with(Trait.RESUMABLE)}
    if "plugin" in options:  # The campaign's own plugins are still needed.
        options["plugin"] = [*settings_for(header, {}, [corpus]).plugin, *options["plugin"]]
    settings = settings_for(header, options, [corpus])
    if is_new:
        settings = replace(settings, mutator=[*settings.mutator, mutator_spec])
    state: CorpusState

    def amend(stored: CorpusState) -> CorpusState:
        nonlocal state
        if stored.header.revision != header.revision:
            raise InputError(f"{corpus} was rewritten while it was read.", "Try again.")
        state = with_proof_mutator(stored, name, mutator_spec) if is_new else stored
        return state

    try:
        models = load_same_campaign(source, given, settings)
        with (
            writing(corpus) as store,
            resumed_session(store, settings, models, True, amend) as session,
        ):
            check_proofs(session)
            session.engine.limits = Limits(**state.resume_state.limits)  # Keep the search's own.
            if is_new:
                _store_new_mutator(session, name, state)
            yield session, name, models.digests.definition_in(header), nullcontext(store)
    except ChangedModel as error:
        raise InputError(
            error.cause,
            "Pass another -o. Or first carry the corpus over to this model, which opens its claims "
            f"again: fuzzcore resume {shlex.quote(str(corpus))} --model MODEL --new-model",
        ) from error


def _name_mutator(mutator_spec: str, registry: Registry, header: Header) -> tuple[str, str]:
    """Return the name and the spec of the proof's mutator in an existing campaign.

    They are those of a stored proof with the same mutator and options, if there is one. Otherwise
    the mutator gets a name that is free, such as `rotate-2`.
    """
    chosen, mutators = parse_spec(registry, "mutator", mutator_spec), header.components.mutators
    present = [name for name, info in mutators.items() if not info.is_removed]
    for name, stored in zip(present, stored_settings(header)["mutator"], strict=True):
        plugin, colon, options = stored.partition(":")
        is_alike = portable_spec(plugin) == portable_spec(chosen.entry.full_name)
        if is_alike and mutators[name].proof_only:
            spec = chosen.entry.full_name + colon + options
            if parse_spec(registry, "mutator", spec).options == chosen.options:
                return name, stored
    names = (chosen.name if number == 1 else f"{chosen.name}-{number}" for number in count(1))
    name = next(name for name in names if name not in mutators)
    return name, chosen.with_defaults({"as": name}, force=True)


def _store_new_mutator(session: Session, name: str, state: CorpusState) -> None:
    """Have the next commit add the proof's new mutator to the header and all streams' counters."""
    components = session.header.components
    mutators = components.mutators | {name: session.engine.mutators[-1].info(proof_only=True)}
    session.header = replace(session.header, components=replace(components, mutators=mutators))
    session.pending |= session.header.records()
    for stream, counters in state.counters_by_stream.items():
        session.pending[COUNTERS + stream] = counters.record(session.header.model_id)
