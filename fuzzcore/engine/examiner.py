"""Running samples through the target and the oracles."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fuzzcore.corpus.findings import NONFINITE, NONFINITE_AGAINST
from fuzzcore.engine.batches import Samples, Trial
from fuzzcore.engine.guards import GuardedOracle
from fuzzcore.engine.results import Results
from fuzzcore.errors import RunError
from fuzzcore.target.anatomy import Reading
from fuzzcore.target.target import Target


@dataclass(frozen=True)
class Examiner:
    target: Target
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
            for verdicts in (results.solid, results.abstained)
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
        rows &= ~results.solid.any(0)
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
