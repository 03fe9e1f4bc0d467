"""Noticing a change of the model by a setting or a server, which no digest of its code covers."""

import math

from fuzzcore.campaign.session import Session
from fuzzcore.corpus.schema import CLAIMS
from fuzzcore.errors import InputError, log
from fuzzcore.inputs.gather import silently
from fuzzcore.proving.audit import passed_cases_still_pass, rivals_digest
from fuzzcore.proving.job import Job


def check_proofs(session: Session) -> None:
    """If any claim shows a change, all are open again. Its queries count against no limit."""
    claims, engine = session.claims.all, session.engine
    jobs = [Job(session, name, silently) for name, claim in claims.items() if claim.has_work]
    if not jobs:
        return
    target = engine.examiner.target
    engine.spent()  # books the queries so far
    allowance, target.allowance = target.allowance, math.inf
    if any(map(_has_changed, jobs)):
        for claim in claims.values():
            claim.reopen()
        session.pending[CLAIMS] = session.claims.record(session.header)
        log.info(f"a model has changed, so these claims are open again: {', '.join(claims)}.")
    target.take_queries()
    target.allowance = allowance


def _has_changed(job: Job) -> bool:
    target = job.engine.examiner.target
    is_fixed = all(model.repeatable for model in (target, *target.rivals))
    if job.claim.terms.radius is None:
        if job.claim.renew(basis=rivals_digest(job)):
            return True
        # A black box's queries may be paid for, so a search never exceeds its limit on them.
        is_limited = target.is_closed and job.engine.limits.queries is not None
        return not (is_fixed or is_limited or passed_cases_still_pass(job))
    if is_fixed:
        return False
    from fuzzcore.proving.balls import Balls  # SciPy is slow to import

    try:
        return Balls(job).has_lapsed
    except InputError:  # it could be traced when it was proved
        return True
