"""The oracles that leave the judging to the task."""

import torch
from torch import Tensor

import fuzzcore


class ByTask(fuzzcore.Oracle):
    """Fail a sample that the task's own rule fails. Seeds that it fails are skipped."""

    any_task = checks_seeds = has_task_outcomes = True

    def __init__(self, setup: fuzzcore.Setup) -> None:
        self._task, self.claim = setup.task_plugin, setup.task_plugin.claim

    def judge(self, trial: fuzzcore.Trial) -> fuzzcore.Verdict:
        return self._task.judge(trial)

    def describe(self, outcome: int) -> str:
        return self._task.describe(outcome)


class OfOneTask(ByTask):
    """The base of a task's default oracle, which has the same name as the task."""

    #: The name of that task.
    task: str

    def __init__(self, setup: fuzzcore.Setup) -> None:
        if setup.task_plugin.oracle != self.task:
            raise fuzzcore.NotApplicable(
                f"it is for --task {self.task}, and the task is {setup.task}."
            )
        super().__init__(setup)


class Label(ByTask):
    """Fail a sample that is not given its seed's class."""

    claim = "keeps the seed's class"
    # This oracle is not for any task, since another task with classes may judge by a rule that
    # `conditions` does not state.
    any_task = checks_seeds = False

    def __init__(self, setup: fuzzcore.Setup) -> None:
        setup.require_classes()
        super().__init__(setup)

    def conditions(self, samples: fuzzcore.Samples) -> Tensor:
        """Return conditions that put the right class's score above that of each other class."""
        labels, classes = samples.labels[:, None], samples.seed_scores.shape[1]
        others = (labels + torch.arange(1, classes, device=labels.device)) % classes
        units = torch.eye(classes, classes + 1, device=labels.device)
        return units[labels] - units[others]
