"""`sweep`, `verify`, and going on with the corpora that they made."""

import math
import secrets
import shlex
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from fuzzcore.campaign.build import ComponentSpecs
from fuzzcore.campaign.flag_groups import SWEEP, VERIFY, VNNLIB
from fuzzcore.campaign.harness import open_harness
from fuzzcore.campaign.loading import load_models
from fuzzcore.campaign.model_change import ChangedModel, require_same_weights
from fuzzcore.campaign.model_paths import load_stored_models, settings_for, stored_settings
from fuzzcore.campaign.resume import resume, resumed_session
from fuzzcore.campaign.run import create_corpus, new_session, require_same_campaign
from fuzzcore.campaign.runner import Extensions
from fuzzcore.campaign.session import Driver, Session
from fuzzcore.campaign.settings import RunOptions, Settings, parse_for_command
from fuzzcore.corpus.merge import with_proof_mutator
from fuzzcore.corpus.reader import Corpus
from fuzzcore.corpus.schema.header import COUNTERS, PROOFS, Header
from fuzzcore.corpus.schema.proofs import ProofSpec, StoredProof
from fuzzcore.corpus.state import CorpusState
from fuzzcore.corpus.storage.access import snapshot
from fuzzcore.corpus.storage.lmdb import Store
from fuzzcore.corpus.storage.lock import has_corpus, require_empty, require_folder, writing
from fuzzcore.corpus.summary import Summary
from fuzzcore.engine.budget import Limits
from fuzzcore.errors import InputError, Interrupted, log, suggest
from fuzzcore.inputs.ball import Ball
from fuzzcore.inputs.features import describe_bounds, warn_of_fixed_features
from fuzzcore.registry.discovery import Registry
from fuzzcore.registry.hooks import PROJECT
from fuzzcore.registry.options import choose
from fuzzcore.target.calls import set_deadline
from fuzzcore.util.paths import without_folders
from fuzzcore.util.result import Progress, no_progress
from fuzzcore.verification.job import ProofRun, Proofs, Prover, Verification, proofs_of, proving
from fuzzcore.verification.sweep import (
    Sweep,
    amounts_in_words,
    passed_cases_still_pass,
    rivals_digest,
)

_USUAL_SECONDS, _USUAL_BOUNDS = 60.0, "backward"
_LIMITS = ("samples", "queries", "time")


def sweep(flags: Mapping[str, Any], progress: Progress = no_progress) -> Proofs:
    given = parse_for_command("sweep", SWEEP, flags)
    specs, limits = given.pop("mutator", []), Limits(*(given.pop(key, None) for key in _LIMITS))
    if len(specs) != 1:
        raise InputError(
            f"a sweep takes one --mutator, and has {len(specs)}.",
            "Pass one such as rotate:low=-5,high=5. For another, repeat it with the same -o.",
        )
    registry = Registry(given.get("plugin", ()))
    spec = choose(registry, "mutator", specs[0]).with_defaults({})

    def proof_spec(job: ProofRun, definition: str) -> ProofSpec:
        return ProofSpec(_claim_text(job, None), definition)

    return _prove(spec, registry, given, {}, proof_spec, limits, progress)


def verify(
    flags: Mapping[str, Any],
    vnnlib: Path | None = None,
    bounds: str | None = None,
    progress: Progress = no_progress,
) -> Proofs | Verification:
    from fuzzcore.verification.solver.bounds import METHODS
    from fuzzcore.verification.vnnlib import verify_file

    if (bounds := bounds or _USUAL_BOUNDS) not in METHODS:
        raise InputError(f"--bounds cannot be '{bounds}'.", suggest(bounds, METHODS))
    given = parse_for_command("verify", VERIFY, flags)
    seconds = given.pop("time", _USUAL_SECONDS)
    set_deadline(seconds)
    if vnnlib:
        for key in sorted(given.keys() - VNNLIB):
            name = "SEEDS" if key == "seeds" else f"--{key.replace('_', '-')}"
            raise InputError(f"{name} does not go with --vnnlib.", "Leave one of them out.")
        return verify_file(vnnlib, given, seconds, bounds, progress)
    if given.pop("norm", "linf") != "linf":
        raise InputError("verify takes only --norm linf.", "Leave --norm out.")
    radius = given.pop("radius", None) or _radius_of(given.get("corpus"))
    if "seeds" not in given or not radius:
        raise InputError(
            "verify has no property.", "Pass --vnnlib FILE, or SEEDS and a --radius such as 3/255."
        )

    def proof_spec(job: ProofRun, definition: str) -> ProofSpec:
        setup = job.engine.setup
        # A corpus that this command makes has given the same warning.
        if radius != setup.ball.radius or job.session.header.components.searching:
            warn_of_fixed_features(setup.space.to_json(), "linf", radius)
        return ProofSpec(_claim_text(job, radius), definition, radius, seconds, bounds)

    spec, registry = f"{PROJECT}/box:radius={radius!r},as=verify", Registry(given.get("plugin", ()))
    ball = {"radius": radius, "norm": "linf"}
    return _prove(spec, registry, given, ball, proof_spec, Limits(), progress)


def _claim_text(job: ProofRun, radius: float | None) -> str:
    space, claim = job.engine.setup.space, job.session.header.components.claim
    if radius:
        text = f"Every input within {Ball(space, 'linf', radius)} of a seed {claim}."
    else:
        text = f"Every result of {job.mutator.component.limits} {claim}.{amounts_in_words(job)}"
    return without_folders(text + describe_bounds(space.to_json(), "linf", radius))


def _radius_of(corpus: Path | None) -> float | None:
    settings = Corpus(corpus).header.settings if corpus and has_corpus(corpus) else {}
    return settings["radius"] if settings.get("norm") == "linf" else None


def _prove(
    spec: str,
    registry: Registry,
    given: dict[str, Any],
    ball: Mapping[str, Any],
    proof_spec: Callable[[ProofRun, str], ProofSpec],
    limits: Limits,
    progress: Progress,
) -> Proofs:
    fail_above = given.pop("fail_above", None)
    with opened_for(spec, registry, given, ball) as (session, name, definition, storing):
        job, started = ProofRun(session, name, progress), time.monotonic()
        claim = StoredProof.new(proof_spec(job, definition), len(session.table))
        claim.proof_spec.answers = session.claims.answers
        if (old := session.claims.all.get(name)) and old.proof_spec.definition == definition:
            claim.seeds, claim.proof_spec.basis = old.seeds, old.proof_spec.basis
            claim.seeds["seconds"] *= old.proof_spec.bounds == claim.proof_spec.bounds
        session.claims.all[name] = claim
        search = proving(session, [(job, _prover(job, limits, given.get("corpus")))])
        try:
            with storing() as store:
                summary = session.run(store, search)
        except Interrupted as interruption:
            interruption.summary = proofs_of(job, time.monotonic() - started, "signal")
            raise
        proofs = proofs_of(job, time.monotonic() - started, summary.stopped)
        return proofs.gated(fail_above, bool(summary.doubts["one_class"]))


def _prover(job: ProofRun, limits: Limits, corpus: Path | None) -> Prover:
    job.engine.target.budget.left = math.inf
    if job.claim.proof_spec.radius is None:
        return Sweep(job, limits)
    from fuzzcore.verification.robustness import RobustnessVerifier

    balls = RobustnessVerifier(job)
    if corpus and len(job.engine.findings):
        with snapshot(corpus) as records:
            unsaved, header = job.engine.findings.unsaved, job.session.header
            for entry in job.engine.findings.entries():
                is_saved = entry.key not in unsaved
                example = entry.example(records, header) if is_saved else unsaved[entry.key][1]
                balls.learn(entry.seed, example)
    return balls


def resume_proofs(
    source: Corpus, flags: Mapping[str, Any], into: Path | None, progress: Progress = no_progress
) -> Summary:
    """For a corpus that has no search of its own. `flags` are checked settings."""
    given = dict(flags)
    for key in sorted(given.keys() & {"plateau", "workers", "cluster"}):
        raise InputError(f"--{key} does not apply to a sweep or a verification.", "Leave it out.")
    limits = Limits(*(given.pop(key, None) for key in _LIMITS))

    def make_prover(session: Session, definition: str) -> Driver:
        jobs = [ProofRun(session, name, progress) for name in session.claims.all]
        for job in jobs:
            job.claim.set_model(definition=definition)
            proof_spec = job.claim.proof_spec
            proof_spec.text = _claim_text(job, proof_spec.radius)
            if proof_spec.radius:
                proof_spec.time = limits.time or proof_spec.time
        return proving(session, [(job, _prover(job, limits, into or source.path)) for job in jobs])

    extensions = Extensions(check_proofs)
    return resume(
        source, given, (), extensions, into, absolute_limits=True, make_prover=make_prover
    )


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
    if corpus and (corpus.is_file() or has_corpus(corpus)):
        require_folder(corpus)
        return _existing(spec, registry, given, corpus)
    if corpus:
        require_empty(corpus)
    return _new(spec, registry, {**given, **ball}, corpus)


@contextmanager
def _new(
    spec: str, registry: Registry, given: Mapping[str, Any], corpus: Path | None
) -> Iterator[Opened]:
    settings = Settings(**given, mutator=[spec], rng=secrets.randbelow(2**31))
    preset_defaults = dict.fromkeys({"oracle", "scheduler"} - given.keys(), PROJECT)
    models = load_models(registry, settings, ComponentSpecs.of(registry, settings, preset_defaults))
    with open_harness(settings, models) as harness:
        session = new_session(harness, corpus or Path(), searching=0)
        storing = partial(create_corpus, session, settings, corpus) if corpus else nullcontext
        yield Opened(session, session.engine.mutators[0].name, models.digests.definition, storing)


@contextmanager
def _existing(
    spec: str, registry: Registry, given: Mapping[str, Any], corpus: Path
) -> Iterator[Opened]:
    source = Corpus(corpus)
    header = source.header
    stored = {key: value for key, value in stored_settings(header).items() if key == "max_seeds"}
    name, spec = _place_of(spec, registry, header)
    is_new = name not in header.components.mutators
    again = {key: given[key] for key in given.keys() & RunOptions.model_fields.keys()}
    if "plugin" in again:  # the campaign's own are still needed
        again["plugin"] = [*settings_for(header, {}, [corpus]).plugin, *again["plugin"]]
    settings = settings_for(header, again, [corpus])
    settings = settings.model_copy(update={"mutator": settings.mutator + [spec] * is_new})
    with _naming_the_cure(corpus):
        models = load_stored_models(header, settings, command=["resume", corpus])
        require_same_weights(header, models)
    require_same_campaign(source, stored | dict(given), models.registry, models.target)
    limits = Limits()
    origins: Mapping[str, Any] = {}

    def amend(contents: CorpusState) -> CorpusState:
        nonlocal limits, origins
        if contents.header.revision != header.revision:
            raise InputError(f"{corpus} was rewritten while it was read.", "Try again.")
        contents = with_proof_mutator(contents, name, spec) if is_new else contents
        limits, origins = Limits(**contents.progress.limits), contents.origins
        return contents

    with writing(corpus) as store, ExitStack() as stack:
        with _naming_the_cure(corpus):
            session = stack.enter_context(resumed_session(store, settings, models, True, amend))
        check_proofs(session)
        session.engine.limits = limits
        if is_new:
            _record_mutator(session, name)
            session.pending |= {COUNTERS + n: t.record(header.model_id) for n, t in origins.items()}
        yield Opened(
            session, name, models.digests.definition_in(header), partial(nullcontext, store)
        )


@contextmanager
def _naming_the_cure(corpus: Path) -> Iterator[None]:
    try:
        yield
    except ChangedModel as error:
        raise InputError(
            error.cause,
            "Pass another -o. Or first carry the corpus over to this model, which opens its claims "
            f"again: fuzzcore resume {shlex.quote(str(corpus))} --model MODEL --new-model",
        ) from error


def _record_mutator(session: Session, name: str) -> None:
    parts = session.header.components
    scopes = parts.mutators | {name: session.engine.mutators[-1].info(proof_only=True)}
    session.header = replace(session.header, components=replace(parts, mutators=scopes))
    session.pending |= session.header.records()


def _place_of(spec: str, registry: Registry, header: Header) -> tuple[str, str]:
    """The name and the spec of an equal claim in the campaign, or else of a new mutator."""
    wanted, specs = choose(registry, "mutator", spec), stored_settings(header)["mutator"]
    for name, own in zip(header.components.mutators, specs, strict=True):
        is_alike = (
            header.components.mutators[name].proof_only
            and own.partition(":")[0] == wanted.offer.full_name
        )
        if is_alike and choose(registry, "mutator", own).options == wanted.options:
            return name, own
    names = (wanted.name if number == 1 else f"{wanted.name}-{number}" for number in count(1))
    name = next(name for name in names if name not in header.components.mutators)
    return name, wanted.with_defaults({"as": name}, force=True)


def check_proofs(session: Session) -> None:
    """If any claim shows a change, all are open again. Its queries count against no limit."""
    claims, engine = session.claims.all, session.engine
    jobs = [
        ProofRun(session, name, no_progress) for name, claim in claims.items() if claim.has_work
    ]
    with engine.target.budget.uncounted():
        has_changed = any(map(_has_changed, jobs))
    if has_changed:
        for claim in claims.values():
            claim.reopen()
        session.pending[PROOFS] = session.claims.record(session.header)
        log.info(f"a model has changed, so these claims are open again: {', '.join(claims)}.")


def _has_changed(job: ProofRun) -> bool:
    is_fixed = job.engine.evaluator.is_repeatable
    if job.claim.proof_spec.radius is None:
        if job.claim.set_model(basis=rivals_digest(job)):
            return True
        # A black box's queries may be paid for, so a search never exceeds its limit on them.
        is_limited = job.engine.target.traits.opaque and job.engine.limits.queries is not None
        return not (is_fixed or is_limited or passed_cases_still_pass(job))
    if is_fixed:
        return False
    from fuzzcore.verification.robustness import RobustnessVerifier

    try:
        return RobustnessVerifier(job).has_lapsed
    except InputError:  # it could be traced when it was proved
        return True
