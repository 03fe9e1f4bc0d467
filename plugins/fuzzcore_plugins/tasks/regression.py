"""The task of a model that predicts values."""

from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

import fuzzcore
from fuzzcore_plugins.oracles.metamorphic import Metamorphic
from fuzzcore_plugins.tasks.class_reading import are_shares, is_smoothed
from fuzzcore_plugins.tasks.margins import FAR, direction_margin


class Regression(fuzzcore.Task):
    """The model predicts one or more values for each input, and a label gives the right ones.

    It is recognised from labels that are not whole numbers. A goal is an output's rise or fall.
    """

    answer_kind, oracle, score_name = "values", "metamorphic", "mse"
    claim = "stays close to its label"
    score_is_error = suits_every_component = True

    @classmethod
    def recognises(cls, labels: NDArray[Any] | None, options: fuzzcore.TaskOptions) -> bool:
        """Return whether the labels are plainly values, as fractions are.

        Whole numbers may be classes, and so may smoothed rows and rows that add up to 1.
        """
        if labels is None or labels.dtype.kind != "f" or options.threshold is not None:
            return False
        values = labels.reshape(len(labels), -1)
        if values.shape[1] > 1 and (are_shares(values) or is_smoothed(values)):
            return False
        if (values == values.round()).all():
            return False
        return options.classes.numbers(labels).dtype.kind == "f"  # Fractions may be class names.

    def read_labels(self, labels: NDArray[Any]) -> NDArray[Any]:
        return super().read_labels(labels).reshape(len(labels), -1).astype(np.float32)

    def decode(self, output: fuzzcore.Output) -> fuzzcore.Decoded:
        scores = output.scores()
        if scores.shape[1] == 1 and not output.main.is_floating_point():
            raise output.error(
                "returns whole numbers, which are taken for classes, in a regression.",
                "Make it return floating-point values.",
            )
        return fuzzcore.Decoded(scores)

    def predict(self, decoded: fuzzcore.Decoded) -> Tensor:
        return decoded.scores

    def reference(self, answer: fuzzcore.Answer, labels: Tensor | None) -> Tensor:
        return answer.scores.nan_to_num(0, 0, 0) if labels is None else labels

    def check_seeds(self, model: fuzzcore.ModelProbe, seeds: fuzzcore.Seeds) -> Tensor:
        """Return which seeds have finite scores. Raise unless each output has a column of labels.

        Also warn if a constant would predict some output better than the model does.
        """
        if seeds.labels.shape != seeds.scores.shape:
            raise fuzzcore.InputError(
                f"this is taken for a regression, where the model's {seeds.scores.shape[1]} "
                "outputs need as many values for each seed, but the labels have "
                f"{seeds.labels.shape[1]}.",
                "Save one column of y for each output. For a classifier, save class numbers "
                "from 0.",
            )
        is_finite = self.is_finite(seeds.scores)
        scores, labels = seeds.scores[is_finite].double(), seeds.labels[is_finite].double()
        errors, spreads = (scores - labels).square().mean(0), labels.var(0, correction=0)
        for output in ((errors > spreads) & (spreads > 0)).nonzero()[:1, 0].tolist():
            fuzzcore.log.warning(
                f"the model's output {output} has a mean squared error of {errors[output]:.3g} on "
                f"the seeds, and a constant would have {spreads[output]:.3g}, so its findings may "
                f"mean little.\n{model.advice} They must be in its units, too."
            )
        return is_finite

    def judge(self, trial: fuzzcore.Trial) -> fuzzcore.Verdict:
        return self._usual_oracle.judge(trial)

    def describe(self, outcome: int) -> str:
        return self._usual_oracle.describe(outcome)

    def outcomes(self, trial: fuzzcore.Trial) -> Tensor:
        """Return 2 * the index of the output furthest from its label, plus 1 if it is too high."""
        errors = trial.predicted - trial.labels
        worst = errors.abs().argmax(1, keepdim=True)
        return (2 * worst + (errors.gather(1, worst) > 0)).squeeze(1)

    def row_scores(self, answer: fuzzcore.Answer, labels: Tensor) -> Tensor:
        return (answer.scores - labels).square().mean(1)

    @property
    def goal_count(self) -> int:
        """Two goals for each output: goal `2 * i` lowers output `i`, and `2 * i + 1` raises it."""
        return 2 * self.setup.outputs

    def margins(self, trial: fuzzcore.Trial, goals: Tensor) -> Tensor:
        """Return margins that rise towards 0 as each goal's output moves in the goal's direction.

        They never reach 0, because only the oracle knows how far is too far.
        """
        drifts = self._drifts(trial).gather(1, goals)
        return torch.where(drifts > 0, -1 / (1 + drifts.abs()), drifts - 1).clamp(min=-FAR)

    def nearest_goals(self, seeds: fuzzcore.Trial, count: int) -> Tensor:
        """Spread the goals evenly over the seeds, since no goal is nearer than another.

        Seed `i` always gets the goals from `i * count` on, wrapping around.
        """
        places = torch.arange(count, device=seeds.seed_ids.device)
        return (seeds.seed_ids[:, None] * count + places) % self.goal_count

    def reached_goals(self, trial: fuzzcore.Trial) -> Tensor:
        return self._drifts(trial).argmax(1)

    def finding_margin(self, examples: fuzzcore.Trial, outcomes: Tensor) -> fuzzcore.FindingMargin:
        return direction_margin(outcomes)

    @cached_property
    def _usual_oracle(self) -> Metamorphic:
        return Metamorphic(self.setup)

    @cached_property
    def _units(self) -> Tensor:
        """`[outputs]`: each output's spread over the seeds."""
        spreads = self.setup.seeds.scores.nan_to_num(0, 0, 0).std(0, correction=0)
        return spreads.where(spreads > 0, 1)

    def _drifts(self, trial: fuzzcore.Trial) -> Tensor:
        """Return `[rows, goals]`: how far each output has fallen and risen, in units of its spread.

        The change is from the seed's output or, with --against, from the target's to another
        model's.
        """
        drifts = (trial.scores - trial.seed_scores)[:, None]
        if trial.against.numel():
            drifts = trial.against - trial.scores[:, None]
        falls_and_rises = torch.stack([-drifts.amin(1), drifts.amax(1)], 2)
        return (falls_and_rises / self._units[:, None]).flatten(1)
