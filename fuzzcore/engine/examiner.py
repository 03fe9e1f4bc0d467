"""Running samples through the target and the oracles."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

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
    classes: int

    def screen(self, samples: Samples) -> Samples:
        """The samples that every oracle wants run."""
        for oracle in self.oracles:
            samples = oracle.screen(samples)
        return samples

    def examine(self, samples: Samples, readings: Sequence[Reading] = ()) -> tuple[Trial, Results]:
        """The judged batch twice: as trackers see it, and on the host."""
        answer = self.target.run(samples.inputs, readings)
        trial = samples.scored(answer._replace(readings={}))
        if trial.scores.shape[1] != self.classes:
            raise RunError(
                f"the model returned {trial.scores.shape[1]} scores for each mutant, "
                f"but {self.classes} for each seed.",
                "Make it return one score per class, whatever the input and the batch size.",
            )
        rulings = [vars(oracle.judge(trial)) for oracle in self.oracles]
        per_row = (trial.seed_ids, trial.labels, trial.predicted, trial.distances)
        results = Results(
            *(tensor.cpu().numpy() for tensor in per_row),
            **{name: np.stack([ruling[name] for ruling in rulings]) for name in rulings[0]},
        )
        failed, abstained = (
            torch.from_numpy(verdicts.any(0)).to(samples.inputs.device)
            for verdicts in (results.solid, results.abstained)
        )
        return replace(samples.scored(answer), failed=failed, abstained=abstained), results
