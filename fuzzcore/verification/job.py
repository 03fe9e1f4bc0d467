"""One claim of a running session: how a prover shows progress, stops, and stores what it finds."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fuzzcore.campaign.session import Driver, Session
from fuzzcore.contracts.batches import Samples
from fuzzcore.corpus.schema.header import PROOFS
from fuzzcore.corpus.schema.proofs import ProofStatus, StoredProof
from fuzzcore.corpus.summary import Stopped
from fuzzcore.engine.budget import CommitTimer, StopStep
from fuzzcore.engine.fuzzer import Engine
from fuzzcore.engine.guards import GuardedMutator
from fuzzcore.engine.results import Candidates, Evaluated
from fuzzcore.target.budget import OutOfQueries
from fuzzcore.util.result import Progress, Result, gate


@dataclass
class ProofRun:
    session: Session
    #: Of the claim's mutator.
    name: str
    progress: Progress
    timer: CommitTimer | None = None

    @property
    def engine(self) -> Engine:
        return self.session.engine

    @property
    def claim(self) -> StoredProof:
        return self.session.claims.all[self.name]

    @property
    def number(self) -> int:
        return list(self.session.header.components.mutators).index(self.name)

    @property
    def mutator(self) -> GuardedMutator:
        return self.engine.mutators[self.number]

    @property
    def usable(self) -> NDArray[np.bool_]:
        return self.session.table.usable

    def tick(self, task: str, done: int, total: int) -> None:
        """Call it where the claim is in order. It may commit, and at a signal it raises."""
        assert self.timer
        self.timer.add_elapsed(self.number)
        self.progress(task, done, total)
        if self.timer.interrupted():
            raise StopStep("signal")
        if self.timer.is_due:
            self.timer.save()

    def samples(self, inputs: Tensor, ids: Tensor, notes: Tensor | None = None) -> Samples:
        setup, rows = self.engine.setup, torch.arange(len(ids), device=ids.device)
        return Samples(
            *(inputs, ids, setup.ball.distances(inputs, setup.seeds.inputs(ids)), setup.seeds),
            region=self.mutator.component.region,
            mutant_rows=rows,
            notes=inputs.new_zeros((len(ids), 0)) if notes is None else notes,
        )

    def confirm_and_keep(self, part: Evaluated, candidates: Candidates) -> Candidates:
        """Count a judged batch, and store and return the candidates that fail again."""
        confirmed = self.engine.evaluator.confirm(part, candidates)
        self.engine.count(self.number, part.results)
        self.mark_tried(part.results.seed_ids)
        self.engine.keep(self.number, part, confirmed)
        return confirmed

    def mark_tried(self, seeds: NDArray[np.int64] | int) -> None:
        for flags in (self.engine.seed_flags.attempted, self.engine.seed_flags.tried):
            flags[self.number, seeds] = True


class Prover(Protocol):
    def run(self) -> None:
        """It raises Halt if it stops early."""


def proving(session: Session, work: Sequence[tuple[ProofRun, Prover]]) -> Driver:
    """In the place of the fuzzing loop. What it spends does not count against that one's limits."""
    engine = session.engine
    before, limits, last_progress = engine.usage(), engine.limits, engine.last_progress

    def prepare_commit() -> None:
        now = engine.usage()
        engine.limits = replace(limits.after(now.since(before)), plateau=limits.plateau)
        engine.last_progress = last_progress + now.time - before.time
        session.pending[PROOFS] = session.claims.record(session.header)

    def search(interrupted: Callable[[], bool], commit: Callable[[], float]) -> Stopped | None:
        def save() -> float:
            prepare_commit()
            return commit()

        timer = CommitTimer(engine.counters, interrupted, save)
        try:
            for job, prover in work:
                job.timer = timer
                prover.run()
                timer.add_elapsed(job.number)
        except StopStep as halt:
            return halt.stopped
        except OutOfQueries:
            return "queries"
        finally:
            prepare_commit()
        return "done"

    prepare_commit()
    return search


_VERDICTS = {
    ProofStatus.PROVED: "proved",
    ProofStatus.OFF_GRID: "refuted",
    ProofStatus.BROKEN: "refuted",
}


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


def proofs_of(job: ProofRun, seconds: float, stopped: Stopped | None) -> Proofs:
    table, is_sweep, results = job.session.table, job.claim.proof_spec.radius is None, []
    for seed in np.flatnonzero(table.usable).tolist():
        own = job.claim.seeds[seed]
        verdict = _VERDICTS.get(own["standing"], "unknown")
        result: dict[str, Any] = {"seed": int(table.rows[seed]), "verdict": verdict}
        if is_sweep:
            result["cases"] = int(own["cases"])
        if verdict == "refuted":
            result["off_grid"] = bool(own["standing"] == ProofStatus.OFF_GRID)
        if verdict == "refuted" and is_sweep:
            parameters = own["parameters"].tolist()
            result |= {"parameter": parameters[0], "steps": job.mutator.describe(parameters)}
        results.append(result)
    verdicts = [result["verdict"] for result in results]
    return Proofs(
        model=job.session.header.model,
        claim=job.claim.proof_spec.text,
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
