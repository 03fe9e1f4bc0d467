"""Runs provers in a campaign's session, in place of the fuzzing loop, and reports their results.

A prover reaches the session through a `ProofContext`. It judges inputs with the campaign's own
evaluator, so a counterexample is confirmed and stored like any other finding.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fuzzcore.campaign.session import Driver, Session
from fuzzcore.contracts.batches import Samples
from fuzzcore.corpus.gate import partly_wrong_reason
from fuzzcore.corpus.schema.header import PROOFS
from fuzzcore.corpus.schema.proofs import ProofStatus
from fuzzcore.corpus.summary import Stopped
from fuzzcore.engine.budget import CommitTimer, StopStep
from fuzzcore.engine.evaluator import Candidates, Evaluated, Results
from fuzzcore.target.queries import OutOfQueries
from fuzzcore.util.result import Progress, Result, gate

#: The verdict for each status. Any other status is "unknown".
_VERDICTS = {
    ProofStatus.PROVED: "proved",
    ProofStatus.OFF_GRID: "refuted",
    ProofStatus.BROKEN: "refuted",
}


class ProofContext:
    """One stored proof in a session, with the means to show progress and to store findings.

    Each proof has a mutator of the same `name`, which the search never uses. That mutator says
    which inputs the claim covers, and the prover's samples and findings are counted under it.
    """

    #: Decides when to commit. `proof_driver` sets it before the prover runs.
    timer: CommitTimer

    def __init__(self, session: Session, name: str, progress: Progress) -> None:
        self.session, self.engine, self.setup = session, session.engine, session.engine.setup
        self.proof = session.proofs.all[name]
        self.mutator_number = list(session.header.components.mutators).index(name)
        self.mutator = self.engine.mutators[self.mutator_number]
        self._progress = progress

    def tick(self, activity: str, done: int, total: int) -> None:
        """Show progress, commit if that is due, and raise `StopStep` after a signal.

        Call this only while the proof is in a state that may be stored.
        """
        self.timer.add_elapsed(self.mutator_number)
        self._progress(activity, done, total)
        if self.timer.interrupted():
            raise StopStep("signal")
        if self.timer.is_due:
            self.timer.save()

    def seed_input(self, seed: int) -> Tensor:
        """Return one seed as a batch of the shape `[1, *shape]`."""
        return self.setup.seeds.inputs(slice(seed, seed + 1))

    def samples(self, inputs: Tensor, seed_ids: Tensor, notes: Tensor | None = None) -> Samples:
        """Return inputs as samples of the proof's mutator. `notes` are a sweep's parameters."""
        return Samples(
            inputs,
            seed_ids,
            self.setup.ball.distances(inputs, self.setup.seeds.inputs(seed_ids)),
            self.setup.seeds,
            region=self.mutator.component.region,
            mutant_rows=torch.arange(len(seed_ids), device=seed_ids.device),
            notes=inputs.new_zeros((len(seed_ids), 0)) if notes is None else notes,
        )

    def refuting(self, results: Results) -> NDArray[np.bool_]:
        """Return `results.failed` without the changes that the task itself calls unclear."""
        is_other = self.engine.setup.task_plugin.answer_kind == "other"
        return np.asarray(results.failed & ~(is_other & (results.severity == 0)))

    def confirm_and_keep(self, part: Evaluated, candidates: Candidates) -> Candidates:
        """Run the candidate failures again, and store and return those that are confirmed.

        Also count the judged batch `part` under the proof's mutator, and mark its seeds as tried.
        """
        confirmed = self.engine.evaluator.confirm(part, candidates)
        self.engine.count(self.mutator_number, part.results)
        self.mark_tried(part.results.seed_ids)
        self.engine.keep(self.mutator_number, part, confirmed)
        return confirmed

    def mark_tried(self, seed_ids: NDArray[np.int64] | int) -> None:
        """Record that the proof's mutator has worked on these seeds."""
        for flags in (self.engine.seed_flags.attempted, self.engine.seed_flags.tried):
            flags[self.mutator_number, seed_ids] = True


class Prover(Protocol):
    """Decides the open seeds of one proof."""

    context: ProofContext

    def claim(self) -> str:
        """Return the sentences that say what is to be proved for each seed."""

    def run(self) -> None:
        """Work until every seed is tried. Raise `StopStep` or `OutOfQueries` to stop early."""


def proof_driver(session: Session, provers: Sequence[Prover]) -> Driver:
    """Return a driver that runs the provers in turn, and stores the proofs with each commit.

    The search's limits are raised by whatever the provers spend, so proofs cost a search nothing.
    """
    engine = session.engine
    before, limits, last_progress = engine.usage(), engine.limits, engine.last_progress

    def prepare_commit() -> None:
        now = engine.usage()
        engine.limits = replace(limits.after(now.since(before)), plateau=limits.plateau)
        engine.last_progress = last_progress + now.time - before.time
        session.pending[PROOFS] = session.proofs.record(session.header)

    def drive(interrupted: Callable[[], bool], commit: Callable[[], float]) -> Stopped | None:
        def save() -> float:
            prepare_commit()
            return commit()

        timer = CommitTimer(engine.counters, interrupted, save)
        try:
            for prover in provers:
                prover.context.timer = timer
                prover.run()
                timer.add_elapsed(prover.context.mutator_number)
        except StopStep as stop:
            return stop.stopped
        except OutOfQueries:
            return "queries"
        finally:
            prepare_commit()
        return "done"

    prepare_commit()
    return drive


@dataclass(frozen=True)
class Proofs(Result):
    """The result of `sweep`, or of `verify` with seeds. Each attribute is a key of the JSON."""

    #: The model's name.
    model: str
    #: The sentence that was to be proved for each seed.
    claim: str
    #: The number of seeds that were not skipped: the sum of `proved`, `refuted` and `unknown`.
    seeds: int
    #: The number of seeds that were left out, for example because they already fail.
    seeds_skipped: int
    #: The number of seeds for which the claim holds.
    proved: int
    #: The number of seeds that have a counterexample.
    refuted: int
    #: The number of seeds that are neither proved nor refuted.
    unknown: int
    #: The number of refuted seeds that have no finding, because the counterexample lies between the
    #: levels of the grid, or fails by too little.
    off_grid: int
    #: The number of cases that the sweep has run, in earlier commands too. None for `verify`.
    cases: int | None
    #: The time that this command spent on the proof.
    seconds: float
    #: Why the command ended: "done", "signal", or the name of the limit that it reached.
    stopped: Stopped | None
    #: For each seed, its row as `seed`, and its `verdict`. A refuted seed also has `off_grid`. In a
    #: sweep, each seed has `cases`, and a refuted seed has `parameter` and `steps`.
    results: list[dict[str, Any]]
    #: The verdict of `--fail-above`, with `passed` and `reason`. None without that flag.
    gate: dict[str, Any] | None = None

    def gated(self, fail_above: float | None, doubts: Mapping[str, int]) -> Self:
        """Return this result with the verdict of `--fail-above`.

        Args:
            fail_above: The largest share of all seeds that may lack a proof, or None for no gate.
            doubts: As in `Summary`. Every claim holds for a constant model, so such a model does
                not pass. Nor does a proof count for a seed that is partly wrong.
        """
        if fail_above is None:
            return self
        total, why = self.seeds + self.seeds_skipped, None
        verdict = gate(total - self.proved, total, "not proved", fail_above)
        if not gate(total - self.proved + doubts["partly_wrong"], total, "", fail_above)["passed"]:
            why = partly_wrong_reason(doubts["partly_wrong"])
        elif doubts["one_class"]:
            why = (
                "the model gave every input one class, as a constant model would. "
                "Add a seed of another class"
            )
        if verdict["passed"] and why:
            verdict = {"passed": False, "reason": f"inconclusive: {verdict['reason']}, but {why}"}
        return replace(self, gate=verdict)


@dataclass(frozen=True)
class Verification(Result):
    """The result of `verify` with a property file. Each attribute is a key of the JSON."""

    #: "unsat" if the property is proved, and "sat" if there is a counterexample. Otherwise
    #: "timeout", or "unknown" if rounding may decide whether the property holds.
    verdict: str
    #: For "sat", the values of X_0, X_1, ... that violate the property. Otherwise None.
    counterexample: list[float] | None
    #: What the model returns for the counterexample, as Y_0, Y_1, ...
    outputs: list[float] | None
    #: The number of parts of the input box, or of choices of the ReLUs' signs, that were bounded.
    regions: int
    #: The time that the verification took, without loading the model.
    seconds: float


def proofs_of(context: ProofContext, seconds: float, stopped: Stopped | None) -> Proofs:
    """Return the result of `sweep` or `verify`: each seed's verdict so far, and the totals."""
    table, proof, results = context.session.table, context.proof, []
    is_sweep = proof.proof_spec.radius is None
    for source_row, state in zip(table.rows[table.usable], proof.seeds[table.usable], strict=True):
        verdict = _VERDICTS.get(state["standing"], "unknown")
        result: dict[str, Any] = {"seed": int(source_row), "verdict": verdict}
        if is_sweep:
            result["cases"] = int(state["cases"])
        if verdict == "refuted":
            result["off_grid"] = bool(state["standing"] == ProofStatus.OFF_GRID)
        if verdict == "refuted" and is_sweep:
            parameters = state["parameters"].tolist()
            result |= {"parameter": parameters[0], "steps": context.mutator.describe(parameters)}
        results.append(result)
    verdicts = [result["verdict"] for result in results]
    return Proofs(
        model=context.session.header.model,
        claim=proof.proof_spec.text,
        seeds=len(results),
        seeds_skipped=int(table.skipped.sum()),
        proved=verdicts.count("proved"),
        refuted=verdicts.count("refuted"),
        unknown=verdicts.count("unknown"),
        off_grid=sum(result.get("off_grid", False) for result in results),
        cases=sum(result["cases"] for result in results) if is_sweep else None,
        seconds=seconds,
        stopped=stopped,
        results=results,
    )
