"""The oracle for outputs that should barely change."""

from dataclasses import replace
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

import fuzzcore
from fuzzcore_plugins.oracles.excess import Excess, direction

_LAMBDA = 5.0


class Metamorphic(fuzzcore.Oracle):
    """Fail a sample whose outputs move too far: from the label, or from the seed's own.

    lambda: DeepTest's rule, and the default for regression with labels: an output's squared error
      may be this many times its mean over the seeds. By default 5.
    tolerance: instead, how far any output may move from what it is for the seed. It needs no
      labels, and is the only rule outside regression.
    softmax: compare the probabilities of a classifier that returns logits.
    """

    any_task = True

    def __init__(
        self,
        setup: fuzzcore.Setup,
        *,
        lambda_: Annotated[float, Field(gt=0)] | None = None,
        tolerance: Annotated[float, Field(ge=0)] | None = None,
        softmax: bool = False,
    ) -> None:
        self._setup, self._softmax = setup, softmax
        self.checks_seeds = tolerance is None
        self._limits: Tensor | float
        if tolerance is None:
            self._limits = self._limits_from_error(lambda_ or _LAMBDA)
        elif lambda_:
            raise ValueError("lambda= and tolerance= are two rules. Choose one.")
        else:
            self._limits = tolerance
            what = "probabilities" if softmax else "outputs"
            self.claim = f"keeps its {what} within {tolerance:g} of the seed's"
        if softmax:
            setup.require_classes()
        if setup.task_plugin.has_classes:
            are_probabilities = fuzzcore.are_probabilities(setup.seeds.scores)
            self._softmax &= not are_probabilities
            if (softmax or are_probabilities) and (tolerance or 0) >= 1:
                raise ValueError("no probability can change by 1. Lower the tolerance.")
        self._excess = Excess(setup, 1.0 if self._softmax else None)

    def _limits_from_error(self, factor: float) -> Tensor:
        """Return `[outputs]` limits by DeepTest's rule, and set `claim` to state them.

        A limit is the square root of `factor` times the output's mean squared error on the seeds.
        """
        seeds, hint = self._setup.seeds.original, "Write --oracle metamorphic:tolerance=T"
        if self._setup.task_plugin.answer_kind != "values":
            raise ValueError(
                "its rule on the mean squared error is for regression. "
                f"{hint} to limit the change in the model's scores."
            )
        squares = (seeds.scores.double() - seeds.labels).square()[seeds.scores.isfinite().all(1)]
        errors = squares.mean(0)
        sizes = seeds.labels.double().square().mean(0)
        if not seeds.labelled or (errors <= 1e-10 * sizes).any():
            reason = (
                "the model fits its labels exactly" if seeds.labelled else "there are no labels"
            )
            raise ValueError(
                f"{reason}, so there is no usual error to go by. "
                f"{hint}, with how far an output may move."
            )
        limits = (factor * errors).sqrt().float()
        shown = ", ".join(f"{limit:.3g}" for limit in limits[:4].tolist())
        if len(limits) > 4:
            shown += ", ..."
        self.claim = f"stays within {shown} of its label (squared, {factor:g} times the seeds' MSE)"
        return limits

    def conditions(self, samples: fuzzcore.Samples) -> Tensor | None:
        if self._softmax:
            return None
        references = (samples.labels if self.checks_seeds else samples.seed_scores).double()
        units = torch.eye(references.shape[1], device=references.device).expand(
            len(samples), -1, -1
        )
        sides = [
            torch.cat([sign * units, (self._limits - sign * references)[:, :, None]], 2)
            for sign in (1, -1)
        ]
        return torch.cat(sides, 1)

    def judge(self, trial: fuzzcore.Trial) -> fuzzcore.Verdict:
        values, references = trial.scores, trial.labels if self.checks_seeds else trial.seed_scores
        if self._softmax:
            values, references = values.softmax(1), references.softmax(1)
        at_seeds = trial.seed_scores - trial.labels if self.checks_seeds else 0.0
        verdict = self._excess.judge(values, references, self._limits, at_seeds)
        if self._setup.task_plugin.answer_kind == "values":
            return verdict
        # Where the mutator changes the label, nothing says what the scores should be.
        differs = trial.labels != self._setup.seeds.labels[trial.seed_ids]
        is_relabelled = differs.reshape(len(trial), -1).any(1)
        return replace(verdict, abstained=(verdict.failed & is_relabelled) | values.isnan().any(1))

    def describe(self, outcome: int) -> str:
        return direction(outcome, self._setup.outputs, "is too high", "is too low")
