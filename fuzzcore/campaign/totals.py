"""The summary of a running engine."""

import dataclasses

from fuzzcore.corpus.schema import Header
from fuzzcore.corpus.summary import Stopped, Summary, estimate_rate
from fuzzcore.engine.findings import BALL
from fuzzcore.engine.loop import Engine
from fuzzcore.engine.tally import Tally


def summarise(engine: Engine, header: Header, stopped: Stopped | None) -> Summary:
    spent, setup, findings = engine.spent(), engine.setup, engine.findings
    tally = engine.past + engine.tally
    seeds_broken = int(findings.broken.any(0).sum())
    mutators = {
        mutator.name: {
            "samples": int(tally.samples[index]),
            "failures": int(tally.failures[index]),
            "findings": int(findings.held[index]),
            "seeds_tried": int(tally.tried[index].sum()),
            "seeds_broken": int(findings.broken[index].sum()),
            "seconds": float(tally.mutator_seconds[index]),
        }
        for index, mutator in enumerate(engine.mutators)
    }
    return Summary(
        model=header.model,
        claim=_claim(engine),
        seeds=engine.pool.seeds,
        seeds_skipped=len(setup.seeds) - engine.pool.seeds,
        seeds_tried=int(tally.tried.any(0).sum()),
        classes=setup.classes,
        radius=setup.radius,
        norm=setup.norm,
        rng=header.settings["rng"],
        samples=spent.samples,
        queries=spent.queries,
        surrogate_queries=0,
        rejected=int(tally.rejected.sum()),
        failures=int(tally.failures.sum()),
        abstained=int(tally.abstained.sum()),
        findings=len(findings),
        seeds_broken=seeds_broken,
        class_pairs=len(findings.pairs),
        failure_rate=_failure_rate(engine, tally),
        regions={BALL: {"findings": len(findings), "seeds_broken": seeds_broken}},
        seconds=spent.time,
        last_finding_seconds=findings.last_new_seconds,
        plateau_seconds=spent.plateau,
        coverage=engine.feedback.coverage(),
        queue=len(engine.pool) - engine.pool.seeds,
        mutators=mutators,
        confusion=tally.cells(),
        limits=dataclasses.asdict(engine.limits),
        stopped=stopped,
    )


def _claim(engine: Engine) -> str:
    claims = (o.component.claim or f"passes the oracle '{o.name}'" for o in engine.examiner.oracles)
    return f"Every input within {engine.setup.ball} of a seed {', and '.join(claims)}."


def _failure_rate(engine: Engine, tally: Tally) -> dict[str, object] | None:
    """From one unguided mutator: a mix, or a search, would estimate nothing."""
    if engine.scheduler.component.unguided:
        for mutator, failures, samples in zip(
            engine.mutators, tally.failures, tally.samples, strict=True
        ):
            if mutator.component.unguided and samples:
                return estimate_rate(mutator.name, int(failures), int(samples))
    return None
