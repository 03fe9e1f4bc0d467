"""The oracle for a changed class."""

import torch
from torch import Tensor

import fuzzcore
from fuzzcore_plugins.oracles.excess import RELATIVE_ERROR


class Label(fuzzcore.Oracle):
    """Fail a sample that is not given its seed's class."""

    claim = "keeps the seed's class"

    def __init__(self, setup: fuzzcore.Setup) -> None:
        setup.require_classes()
        self._class_name, self._unit = setup.class_name, setup.seeds.score_unit

    def describe(self, outcome: int) -> str:
        return f"becomes {self._class_name(outcome)}"

    def conditions(self, samples: fuzzcore.Samples) -> Tensor:
        labels, classes = samples.labels[:, None], samples.seed_scores.shape[1]
        others = (labels + torch.arange(1, classes, device=labels.device)) % classes
        units = torch.eye(classes, classes + 1, device=labels.device)
        return units[labels] - units[others]

    def judge(self, trial: fuzzcore.Trial) -> fuzzcore.Verdict:
        labels, top = trial.labels, trial.scores.amax(1)
        margin = top - trial.scores.gather(1, labels[:, None]).squeeze(1)
        margin -= RELATIVE_ERROR * top.abs().nan_to_num_()
        margin /= self._unit
        margin += trial.predicted >= trial.scores.shape[1]  # a bare label that has no column
        return fuzzcore.Verdict(
            failed=trial.predicted != labels, abstained=margin.isnan(), severity=margin
        )
