"""An oracle's guard."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fuzzcore.corpus.findings import NONFINITE, NONFINITE_AGAINST, OUTCOMES
from fuzzcore.engine.batches import Samples, Trial, Verdict
from fuzzcore.engine.contracts import Oracle
from fuzzcore.engine.guards.base import Guarded
from fuzzcore.paths import without_folders


@dataclass(frozen=True)
class Ruling:
    """A verdict that was checked and completed, on the host."""

    failed: NDArray[np.bool_]
    abstained: NDArray[np.bool_]
    outcome: NDArray[np.int64]
    severity: NDArray[np.float32]


def _usual_outcomes(trial: Trial) -> Tensor:
    if not trial.predicted.is_floating_point():
        return trial.predicted
    errors = trial.predicted - trial.labels
    worst = errors.abs().argmax(1, keepdim=True)
    return (2 * worst + (errors.gather(1, worst) > 0)).squeeze(1)


class GuardedOracle(Guarded[Oracle]):
    """Oracles get copies, so that what is stored is what the model was given."""

    kind, contract = "oracle", Oracle

    def check_declarations(self) -> None:
        self._check_reads(self.component.reads)

    def screen(self, samples: Samples) -> Samples:
        if type(self.component).screen is Oracle.screen:
            return samples
        return self._kept(samples, self.component.screen)

    def conditions(self, samples: Samples) -> Tensor | None:
        with self.blamed():
            rows = self.component.conditions(samples.copy())
        if rows is None:
            return None
        count = rows.shape[1] if isinstance(rows, Tensor) and rows.ndim == 3 else 1
        shape = len(samples), max(1, count), self.setup.outputs + 1
        if not (rows := self._tensor(rows, "conditions", torch.float64, shape)).isfinite().all():
            raise self.fault("returned conditions that hold NaN or infinity.")
        return rows

    def describe(self, outcome: int) -> str:
        if outcome == NONFINITE:
            return "the model returns NaN or infinity"
        if outcome == NONFINITE_AGAINST:
            return "a model of --against returns NaN or infinity"
        with self.blamed():
            return without_folders(str(self.component.describe(outcome) or f"outcome {outcome}"))

    def judge(self, trial: Trial) -> Ruling:
        with self.blamed():
            verdict = self.component.judge(trial.copy())
        if not isinstance(verdict, Verdict):
            raise self.fault(f"returned a {type(verdict).__name__}, not a fuzzcore.Verdict.")

        def column(name: str, dtype: torch.dtype, default: Tensor | None = None) -> NDArray[Any]:
            value = getattr(verdict, name)
            value = default if value is None else value
            return self._tensor(value, f"'{name}'", dtype, (len(trial),)).cpu().numpy()

        abstained = column("abstained", torch.bool, torch.zeros_like(trial.seed_ids).bool())
        failed = column("failed", torch.bool) & ~abstained
        outcome = column("outcome", torch.int64, _usual_outcomes(trial))
        severity = column("severity", torch.float32, torch.full_like(trial.distances, torch.inf))
        if (failed & ((outcome < 0) | (outcome >= OUTCOMES))).any():
            raise self.fault(f"returned an outcome outside 0 to {OUTCOMES - 1}.")
        if np.isnan(severity[failed]).any():
            raise self.fault("returned a severity of NaN for a row that fails.")
        return Ruling(failed, abstained, outcome, severity)
