"""Running samples through the target and the oracles."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fuzzcore.engine.batches import Samples
from fuzzcore.engine.guards import GuardedOracle
from fuzzcore.errors import RunError
from fuzzcore.target.target import Target


@dataclass(frozen=True)
class Results:
    """What the bookkeeping needs, on the host, where small vectors are cheap."""

    #: `[rows]`.
    seed_ids: NDArray[np.int64]
    labels: NDArray[np.int64]
    predicted: NDArray[np.int64]
    distances: NDArray[np.float32]
    #: `[oracles, rows]`.
    failed: NDArray[np.bool_]
    abstained: NDArray[np.bool_]
    outcome: NDArray[np.int64]
    severity: NDArray[np.float32]


@dataclass(frozen=True)
class Examiner:
    target: Target
    oracles: Sequence[GuardedOracle]
    classes: int

    def screen(self, samples: Samples) -> Samples:
        """The samples that every oracle wants run."""
        for oracle in self.oracles:
            samples = oracle.screen(samples)
        return samples

    def examine(self, samples: Samples) -> Results:
        trial = samples.scored(self.target(samples.inputs))
        if trial.scores.shape[1] != self.classes:
            raise RunError(
                f"the model returned {trial.scores.shape[1]} scores for each mutant, "
                f"but {self.classes} for each seed.",
                "Make it return one score per class, whatever the input and the batch size.",
            )
        rulings = [vars(oracle.judge(trial)) for oracle in self.oracles]
        per_row = (trial.seed_ids, trial.labels, trial.predicted, trial.distances)
        return Results(
            *(tensor.cpu().numpy() for tensor in per_row),
            **{name: np.stack([ruling[name] for ruling in rulings]) for name in rulings[0]},
        )
