"""The summary of a running engine."""

import dataclasses

from fuzzcore.corpus.schema import Header
from fuzzcore.corpus.summary import Stopped, Summary, estimate_rate
from fuzzcore.engine.loop import Engine
from fuzzcore.engine.tally import Tally


def summarise(engine: Engine, header: Header, stopped: Stopped | None) -> Summary:
    spent, setup, findings = engine.spent(), engine.setup, engine.findings
    tally = engine.past + engine.tally
    has_classes = setup.task == "classification"
    # Bare labels may go beyond the classes that were known at the start.
    classes = max(setup.outputs, 1 + max((cell[1] for cell in tally.confusion), default=0))
    return Summary(
        model=header.model,
        against=[model.name for model in setup.against],
        surrogates=[model.name for model in setup.surrogates],
        task=setup.task,
        claim=_claim(engine),
        seeds=engine.pool.seeds,
        seeds_skipped=len(setup.seeds) - engine.pool.seeds,
        seeds_tried=int(tally.tried.any(0).sum()),
        classes=classes if has_classes else None,
        radius=setup.radius,
        norm=setup.norm,
        rng=header.settings["rng"],
        samples=spent.samples,
        queries=spent.queries,
        surrogate_queries=tally.surrogate_queries,
        rejected=int(tally.rejected.sum()),
        failures=int(tally.failures.sum()),
        abstained=int(tally.abstained.sum()),
        findings=len(findings),
        seeds_broken=int(findings.broken.any(0).sum()),
        class_pairs=len(findings.pairs) if has_classes else None,
        failure_rate=_failure_rate(engine, tally),
        regions=findings.by_region(),
        seconds=spent.time,
        last_finding_seconds=findings.last_new_seconds,
        plateau_seconds=spent.plateau,
        coverage=engine.feedback.coverage(),
        queue=len(engine.pool) - engine.pool.seeds,
        mutators={m.name: _yield_of(engine, tally, i) for i, m in enumerate(engine.mutators)},
        confusion=tally.cells(),
        limits=dataclasses.asdict(engine.limits),
        stopped=stopped,
    )


def _yield_of(engine: Engine, tally: Tally, mutator: int) -> dict[str, object]:
    # An attack that gives up returns the seed itself, which makes no sample, but is no success.
    attempted, broken = int(tally.attempted[mutator].sum()), engine.findings.broken[mutator]
    on_target = int((tally.on_target[mutator] & broken).sum())
    return {
        "samples": int(tally.samples[mutator]),
        "failures": int(tally.failures[mutator]),
        "findings": int(engine.findings.held[mutator]),
        "seeds_attempted": attempted,
        "seeds_tried": int(tally.tried[mutator].sum()),
        "seeds_broken": int(broken.sum()),
        "success_rate": int(broken.sum()) / attempted if attempted else None,
        "target_rate": on_target / attempted if tally.aimed[mutator] else None,
        "seconds": float(tally.mutator_seconds[mutator]),
    }


def _claim(engine: Engine) -> str:
    claims = (o.component.claim or f"passes the oracle '{o.name}'" for o in engine.examiner.oracles)
    claim, ball = ", and ".join(claims), f"Every input within {engine.setup.ball} of a seed"
    changes = [
        mutator.component.limits or mutator.name
        for mutator in engine.mutators
        if mutator.component.region == "transform"
    ]
    if not changes:
        return f"{ball} {claim}."
    inputs = f"{ball}, and every" if "ball" in engine.setup.regions else "Every"
    # The claim comes first, since the list may be too long for the screen.
    return f"{inputs} transformed seed {claim}. Transformations: {'; '.join(changes)}."


def _failure_rate(engine: Engine, tally: Tally) -> dict[str, object] | None:
    """From one unguided mutator: a mix, or a search, would estimate nothing."""
    if engine.scheduler.component.unguided:
        for mutator, failures, samples in zip(
            engine.mutators, tally.failures, tally.samples, strict=True
        ):
            if mutator.component.unguided and samples:
                return estimate_rate(mutator.name, int(failures), int(samples))
    return None
