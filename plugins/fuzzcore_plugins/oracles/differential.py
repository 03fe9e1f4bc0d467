"""The oracle for models that should agree."""

from typing import Annotated

import torch
from pydantic import Field

import fuzzcore
from fuzzcore_plugins.oracles.excess import RELATIVE_ERROR, Excess, direction


class Differential(fuzzcore.Oracle):
    """Fail a sample on which the target and a model of --against disagree. It needs no labels.

    tolerance: how far their outputs may differ. Without it, their classes must be the same.
    """

    any_task = compares = checks_seeds = True

    def __init__(
        self, setup: fuzzcore.Setup, *, tolerance: Annotated[float, Field(ge=0)] | None = None
    ) -> None:
        setup.require_against()
        if tolerance is None and not setup.task_plugin.has_classes:
            raise ValueError(
                "values always differ a little. "
                "Write --oracle differential:tolerance=T, with how far they may."
            )
        self._outputs, self._tolerance, self._excess = setup.outputs, tolerance, Excess(setup)
        self._names = [model.name for model in setup.against]
        self._units = torch.ones(1, device=setup.device)
        if tolerance is None:
            units = [setup.seeds.score_unit, *(model.score_unit for model in setup.against)]
            self._units = torch.tensor(units, device=setup.device)
        same = "the same class" if tolerance is None else f"the same outputs, within {tolerance:g},"
        self.claim = f"gets {same} from {' and '.join(self._names)}"

    def judge(self, trial: fuzzcore.Trial) -> fuzzcore.Verdict:
        if self._tolerance is not None:
            return self._excess.judge(trial.against, trial.scores[:, None], self._tolerance)
        scores = torch.cat([trial.scores[:, None], trial.against], 1)
        top, classes = scores.topk(2, dim=2).values, scores.argmax(2)
        leads = top[:, :, 0] - top[:, :, 1] - RELATIVE_ERROR * top[:, :, 0].abs().nan_to_num_()
        leads /= self._units
        differs = classes != classes[:, :1]
        # A model's lead is how far its best score is above its second best. The severity is the
        # smaller of the target's lead and the largest lead of a model that disagrees.
        clearest, dissenter = leads.where(differs, -torch.inf).max(1)
        # The outcome names a model that is wrong, and its class. That is the target if it is wrong,
        # and otherwise the model that disagrees most clearly.
        blamed = dissenter * (classes[:, 0] == trial.labels)
        return fuzzcore.Verdict(
            failed=differs.any(1),
            abstained=leads.isnan().any(1),
            outcome=blamed * self._outputs + classes.gather(1, blamed[:, None]).squeeze(1),
            severity=clearest.minimum(leads[:, 0]),
        )

    def describe(self, outcome: int) -> str:
        if self._tolerance is not None:
            name = self._names[outcome // 2 // self._outputs]
            return f"{direction(outcome, self._outputs, 'is higher', 'is lower')} in {name}"
        model, answer = divmod(outcome, self._outputs)
        if model:
            return f"becomes class {answer} in {self._names[model - 1]}, and not in the target"
        return f"becomes class {answer} in the target, and not in every other model"
