"""Running samples through the target and the oracles."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fuzzcore.contracts.batches import Samples, Trial
from fuzzcore.corpus.schema.findings import (
    NONFINITE,
    NONFINITE_AGAINST,
    FindingRecord,
    checksum_of,
    plain,
)
from fuzzcore.engine.finding_index import Candidates
from fuzzcore.engine.guards import GuardedMutator, GuardedOracle
from fuzzcore.engine.results import LEAST_SEVERITY, Results
from fuzzcore.errors import RunError, log
from fuzzcore.inputs.scores import TELLING_ROWS, confidences
from fuzzcore.target.executor import Executor
from fuzzcore.target.layers import Reading


@dataclass(frozen=True)
class Evaluator:
    target: Executor
    oracles: Sequence[GuardedOracle]
    outputs: int

    def screen(self, samples: Samples) -> Samples:
        """The samples that every oracle wants run."""
        for oracle in self.oracles:
            samples = oracle.screen(samples)
        return samples

    def examine(
        self, samples: Samples, readings: Collection[Reading] = (), alone: bool = False
    ) -> tuple[Trial, Results]:
        """The judged batch twice: as trackers see it, with their `readings`, and on the host."""
        wanted = {reading for oracle in self.oracles for reading in oracle.component.reads}
        answer = self.target.run(samples.inputs, sorted(wanted.union(readings)), alone)
        if answer.scores.shape[1] != self.outputs:
            raise RunError(
                f"the model returned {answer.scores.shape[1]} scores for each mutant, "
                f"but {self.outputs} for each seed.",
                "Make it return the same number, whatever the input and the batch size.",
            )
        against = self.target.against(samples.inputs, alone)
        read = {reading: answer.readings[reading] for reading in wanted}
        trial = samples.scored(answer._replace(readings=read), against)
        results = self._judge(trial, trial.scores[:, None][:, :0] if against is None else against)
        failed, abstained = (
            torch.from_numpy(verdicts.any(0)).to(samples.inputs.device)
            for verdicts in (results.significant, results.abstained)
        )
        return replace(samples.scored(answer, against), failed=failed, abstained=abstained), results

    def _judge(self, trial: Trial, against: Tensor) -> Results:
        rulings = [vars(oracle.judge(trial)) for oracle in self.oracles]
        answers = trial.scores, against
        if not trial.predicted.is_floating_point():
            answers = (
                trial.predicted.masked_fill(trial.scores.amax(1).isnan(), -1),
                classes_of(against),
            )
        scores = trial.scores[:, :1] * torch.nan if self.target.gives_labels else trial.scores
        per_row = (trial.seed_ids, trial.distances, trial.labels, *answers, scores)
        columns = {name: np.stack([ruling[name] for ruling in rulings]) for name in rulings[0]}
        columns["raised"] = np.full(len(trial), "", object)
        results = Results(*(tensor.cpu().numpy() for tensor in per_row), **columns)
        return _failing_nonfinite(results, trial.scores.cpu().numpy())


def _failing_nonfinite(results: Results, scores: NDArray[np.float32]) -> Results:
    """No claim holds of an answer that is no number, whatever the oracles are.

    Where no oracle has failed such a row, the first is made to. Minus infinity is a fair score
    for a class that loses.
    """
    has_classes = results.predicted.ndim == 1
    if has_classes:
        own, others = ~np.isfinite(scores.max(1)), (results.against < 0).any(1)
    else:
        own, others = ~np.isfinite(scores).all(1), ~np.isfinite(results.against).all((1, 2))
    if (rows := own | others).any():
        rows &= ~results.significant.any(0)
        results.failed[:, rows] = results.abstained[:, rows] = False
        results.failed[0, rows], results.severity[0, rows] = True, np.inf
        results.outcome[0, rows] = np.where(own[rows], NONFINITE, NONFINITE_AGAINST)
        if has_classes:
            results.predicted[rows & own] = -1
    return results


def classes_of(scores: Tensor) -> Tensor:
    """The class with the highest score along the last dimension, or -1 if that is not finite."""
    top, classes = scores.max(-1)
    return classes.masked_fill_(~top.isfinite(), -1)


_RUNS_IF_UNSTEADY = 4
_IF_ALONE = (
    "The model is random, or depends on the other rows of its batch. "
    "Make it deterministic: until then, its findings may not reproduce."
)
_IF_COMPARED = (
    "A model is random or, as in dynamic quantisation, depends on the other rows of its batch. "
    "To reproduce a finding, run its input alone."
)


class Confirmer:
    def __init__(self, evaluator: Evaluator) -> None:
        self._evaluator = evaluator
        self._warned = False

    def confirm(self, samples: Samples, results: Results, leads: Candidates) -> Candidates:
        """The leads that fail in the same way among other batch-mates, as far as queries last.

        Where models are compared they have none: a quantised or half-precision copy often depends
        on its batch by as much as it differs from the original. Nor have they for a touchy model.
        """
        target = self._evaluator.target
        if all(model.repeatable for model in (target, *target.against_models)):
            return leads
        for _ in range(_RUNS_IF_UNSTEADY if target.is_unsteady else 1):
            leads = self._again(samples, results, leads)
        return leads

    def _again(self, samples: Samples, results: Results, leads: Candidates) -> Candidates:
        target = self._evaluator.target
        leads = leads.take(slice(int(min(len(leads), target.queries_left))))
        if not leads:
            return leads
        rows = torch.from_numpy(leads.rows).to(samples.inputs.device)
        alone = bool(target.against_models) or target.batch_sensitive
        _, again = self._evaluator.examine(samples.take(rows), alone=alone)
        before, after = (leads.oracles, leads.rows), (leads.oracles, np.arange(len(leads)))
        same = again.failed[after] & (again.outcome[after] == results.outcome[before])
        if again.predicted.ndim == 1:  # values may round otherwise, but a class must hold
            same &= again.predicted == results.predicted[leads.rows]
        if not self._warned and (~same & (results.severity[before] > 100 * LEAST_SEVERITY)).any():
            self._warned = True
            log.warning(
                "a failure did not repeat when its input was run again, so it was not stored.\n"
                + (_IF_COMPARED if target.against_models else _IF_ALONE)
            )
        return leads.take(same & again.significant[after])


class Judge(Protocol):
    name: str

    def describe(self, outcome: int) -> str: ...


def evidence_for(
    leads: Candidates,
    samples: Samples,
    results: Results,
    mutator: GuardedMutator,
    judges: Sequence[Judge],
    model_id: str,
) -> list[tuple[FindingRecord, NDArray[Any]]]:
    """Each with its example, in stored form."""
    if not leads:
        return []
    setup, evidence = mutator.setup, []
    # The ball admitted its samples by exact arithmetic; float32 may round the root up.
    farthest = setup.radius if samples.region == "ball" else torch.inf
    chosen = samples.take(torch.from_numpy(leads.rows).to(setup.device))
    examples = setup.space.compact(chosen.inputs).cpu().numpy()
    changes = [""] * len(leads)
    if len(setup.shape) == 1:
        changes = setup.space.changes(chosen.inputs, chosen.seeds)
    sureness: list[Any] = [None] * len(leads)
    if setup.task == "classification":
        usual = setup.seeds.scores[:TELLING_ROWS].cpu().numpy()
        sureness = confidences(results.scores[leads.rows], usual)
    columns = leads.oracles, leads.rows, chosen.notes.tolist(), changes, sureness, examples
    for number, row, notes, change, confidence, example in zip(*columns, strict=True):
        judge, outcome = judges[number], int(results.outcome[number, row])
        entry = FindingRecord(
            oracle=judge.name,
            region=samples.region,
            seed=int(results.seed_ids[row]),
            outcome=outcome,
            symptom=results.raised[row] or judge.describe(outcome),
            label=plain(results.labels[row]),
            predicted=plain(results.predicted[row]),
            against=plain(results.against[row]),
            confidence=confidence,
            distance=min(float(results.distances[row]), farthest),
            mutator=mutator.name,
            steps=change or mutator.describe(notes),
            notes=notes,
            checksum=checksum_of(example),
            model=model_id,
        )
        evidence.append((entry, example.copy()))
    return evidence
