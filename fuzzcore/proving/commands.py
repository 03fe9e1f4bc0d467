"""`sweep`, `verify`, and going on with the corpora that they made."""

import math
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from fuzzcore.campaign.groups import SWEEP, VERIFY, VNNLIB
from fuzzcore.campaign.resume import resume
from fuzzcore.campaign.session import Search, Session
from fuzzcore.campaign.settings import only
from fuzzcore.corpus import folder
from fuzzcore.corpus.access import snapshot
from fuzzcore.corpus.claims import Claim, Terms
from fuzzcore.corpus.reader import Corpus
from fuzzcore.corpus.summary import Summary
from fuzzcore.engine.limits import Limits
from fuzzcore.errors import InputError, Interrupted, suggest
from fuzzcore.inputs.ball import Ball
from fuzzcore.inputs.domain import domain_words, warn_of_fixed_features
from fuzzcore.inputs.gather import Progress, silently
from fuzzcore.paths import without_folders
from fuzzcore.proving.job import Job, Prover, proving
from fuzzcore.proving.lapsing import check_proofs
from fuzzcore.proving.opening import opened_for
from fuzzcore.proving.results import Proofs, Verification, proofs_of
from fuzzcore.proving.sweep import Sweep, amounts_in_words
from fuzzcore.registry.discovery import Registry
from fuzzcore.registry.hooks import PROJECT
from fuzzcore.registry.options import choose
from fuzzcore.target.calls import set_deadline

_USUAL_SECONDS, _USUAL_BOUNDS = 60.0, "backward"
_LIMITS = ("samples", "queries", "time")


def sweep(flags: Mapping[str, Any], progress: Progress = silently) -> Proofs:
    given = only("sweep", SWEEP, flags)
    specs, limits = given.pop("mutator", []), Limits(*(given.pop(key, None) for key in _LIMITS))
    if len(specs) != 1:
        raise InputError(
            f"a sweep takes one --mutator, and has {len(specs)}.",
            "Pass one such as rotate:low=-5,high=5. For another, repeat it with the same -o.",
        )
    registry = Registry(given.get("plugin", ()))
    spec = choose(registry, "mutator", specs[0]).with_defaults({})

    def terms(job: Job, definition: str) -> Terms:
        return Terms(_claim_text(job, None), definition)

    return _prove(spec, registry, given, {}, terms, limits, progress)


def verify(
    flags: Mapping[str, Any],
    vnnlib: Path | None = None,
    bounds: str | None = None,
    progress: Progress = silently,
) -> Proofs | Verification:
    from fuzzcore.proving.files import verify_file  # SciPy is slow to import
    from fuzzcore.proving.solver.bounds import METHODS

    if (bounds := bounds or _USUAL_BOUNDS) not in METHODS:
        raise InputError(f"--bounds cannot be '{bounds}'.", suggest(bounds, METHODS))
    given = only("verify", VERIFY, flags)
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

    def terms(job: Job, definition: str) -> Terms:
        setup = job.engine.setup
        # A corpus that this command makes has given the same warning.
        if radius != setup.ball.radius or job.session.header.components.searching:
            warn_of_fixed_features(setup.space.facts(), "linf", radius)
        return Terms(_claim_text(job, radius), definition, radius, seconds, bounds)

    spec, registry = f"{PROJECT}/box:radius={radius!r},as=verify", Registry(given.get("plugin", ()))
    ball = {"radius": radius, "norm": "linf"}
    return _prove(spec, registry, given, ball, terms, Limits(), progress)


def _claim_text(job: Job, radius: float | None) -> str:
    space, claim = job.engine.setup.space, job.session.header.components.claim
    if radius:
        text = f"Every input within {Ball(space, 'linf', radius)} of a seed {claim}."
    else:
        text = f"Every result of {job.mutator.component.limits} {claim}.{amounts_in_words(job)}"
    return without_folders(text + domain_words(space.facts(), "linf", radius))


def _radius_of(corpus: Path | None) -> float | None:
    settings = Corpus(corpus).header.settings if corpus and folder.has_corpus(corpus) else {}
    return settings["radius"] if settings.get("norm") == "linf" else None


def _prove(
    spec: str,
    registry: Registry,
    given: dict[str, Any],
    ball: Mapping[str, Any],
    terms: Callable[[Job, str], Terms],
    limits: Limits,
    progress: Progress,
) -> Proofs:
    fail_above = given.pop("fail_above", None)
    with opened_for(spec, registry, given, ball) as (session, name, definition, storing):
        job, started = Job(session, name, progress), time.monotonic()
        claim = Claim.new(terms(job, definition), len(session.table))
        claim.terms.answers = session.claims.answers
        if (old := session.claims.all.get(name)) and old.terms.definition == definition:
            claim.seeds, claim.terms.basis = old.seeds, old.terms.basis
            claim.seeds["seconds"] *= old.terms.bounds == claim.terms.bounds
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


def _prover(job: Job, limits: Limits, corpus: Path | None) -> Prover:
    job.engine.examiner.target.allowance = math.inf
    if job.claim.terms.radius is None:
        return Sweep(job, limits)
    from fuzzcore.proving.balls import Balls

    balls = Balls(job)
    if corpus and len(job.engine.findings):
        with snapshot(corpus) as records:
            unsaved, header = job.engine.findings.unsaved, job.session.header
            for entry in job.engine.findings.entries():
                is_saved = entry.key not in unsaved
                example = entry.example(records, header) if is_saved else unsaved[entry.key][1]
                balls.learn(entry.seed, example)
    return balls


def resume_proofs(
    source: Corpus, flags: Mapping[str, Any], into: Path | None, progress: Progress = silently
) -> Summary:
    """For a corpus that has no search of its own. `flags` are checked settings."""
    given = dict(flags)
    for key in sorted(given.keys() & {"plateau", "workers", "cluster"}):
        raise InputError(f"--{key} does not apply to a sweep or a verification.", "Leave it out.")
    limits = Limits(*(given.pop(key, None) for key in _LIMITS))

    def instead(session: Session, definition: str) -> Search:
        jobs = [Job(session, name, progress) for name in session.claims.all]
        for job in jobs:
            job.claim.renew(definition=definition)
            terms = job.claim.terms
            terms.text = _claim_text(job, terms.radius)
            if terms.radius:
                terms.time = limits.time or terms.time
        return proving(session, [(job, _prover(job, limits, into or source.path)) for job in jobs])

    return resume(
        source, given, (), into, are_totals=True, instead=instead, check_proofs=check_proofs
    )
