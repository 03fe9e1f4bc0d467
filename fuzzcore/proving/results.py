"""What sweeps and verifications return."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from fuzzcore.corpus.claims import Standing
from fuzzcore.corpus.summary import Stopped
from fuzzcore.proving.job import Job
from fuzzcore.result import Result, gate

_VERDICTS = {Standing.PROVED: "proved", Standing.OFF_GRID: "refuted", Standing.BROKEN: "refuted"}


@dataclass(frozen=True)
class Proofs(Result):
    """Each attribute is a key of the JSON output; docs/proofs.md describes them."""

    model: str
    claim: str
    seeds: int
    seeds_skipped: int
    proved: int
    refuted: int
    unknown: int
    off_grid: int
    cases: int | None
    seconds: float
    stopped: Stopped | None
    results: list[dict[str, Any]]
    gate: dict[str, Any] | None = None

    def gated(self, fail_above: float | None, has_one_class: bool) -> Self:
        """`has_one_class` says that no input, seed or other, was seen to get a second class."""
        if fail_above is None:
            return self
        total = self.seeds + self.seeds_skipped
        verdict = gate(total - self.proved, total, "not proved", fail_above)
        if verdict["passed"] and has_one_class:
            reason = (
                f"inconclusive: {verdict['reason']}, but the model gave every input one class, as "
                "a constant model would. Add a seed of another class"
            )
            verdict |= {"passed": False, "reason": reason}
        return replace(self, gate=verdict)


@dataclass(frozen=True)
class Verification(Result):
    verdict: str
    #: X_0, X_1, ..., and what the model returns for them.
    counterexample: list[float] | None
    outputs: list[float] | None
    #: The parts of the input, or the choices of signs, that were bounded.
    regions: int
    seconds: float


def proofs_of(job: Job, seconds: float, stopped: Stopped | None) -> Proofs:
    table, is_sweep, results = job.session.table, job.claim.terms.radius is None, []
    for seed in np.flatnonzero(table.usable).tolist():
        own = job.claim.seeds[seed]
        verdict = _VERDICTS.get(own["standing"], "unknown")
        result: dict[str, Any] = {"seed": int(table.rows[seed]), "verdict": verdict}
        if is_sweep:
            result["cases"] = int(own["cases"])
        if verdict == "refuted":
            result["off_grid"] = bool(own["standing"] == Standing.OFF_GRID)
        if verdict == "refuted" and is_sweep:
            parameters = own["parameters"].tolist()
            result |= {"parameter": parameters[0], "steps": job.mutator.describe(parameters)}
        results.append(result)
    verdicts = [result["verdict"] for result in results]
    return Proofs(
        model=job.session.header.model,
        claim=job.claim.terms.text,
        seeds=len(results),
        seeds_skipped=len(table) - len(results),
        proved=verdicts.count("proved"),
        refuted=verdicts.count("refuted"),
        unknown=verdicts.count("unknown"),
        off_grid=sum(result.get("off_grid", False) for result in results),
        cases=sum(result["cases"] for result in results) if is_sweep else None,
        seconds=seconds,
        stopped=stopped,
        results=results,
    )
