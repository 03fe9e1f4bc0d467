"""Judging by how far values lie from where they should be."""

from torch import Tensor

import fuzzcore

# The share of a score that may be float32 rounding. It is taken off a failure's severity, since in
# very large scores a small excess may be only rounding.
RELATIVE_ERROR = 1e-5
#: Outside classification, an output's unit of severity is this share of its spread over the seeds.
#: A finding needs a severity of 0.001, and so must fail by 0.01% of that spread.
_SHARE_OF_SPREAD = 0.1


class Excess:
    """Fails each row in which some value is further from its reference than a limit allows."""

    def __init__(self, setup: fuzzcore.Setup, unit: float | None = None) -> None:
        """For a classifier, severity is measured in `unit`, or else in the unit of its scores."""
        task = setup.task_plugin
        if task.answer_kind == "other" and type(task).decode is not fuzzcore.Task.decode:
            raise ValueError(
                f"it compares scores, which in the task {setup.task} may be only a digest of the "
                "model's output. Write an oracle that compares what the task predicts."
            )
        self._units: Tensor | float = unit or setup.seeds.score_unit
        if not task.has_classes:
            # Each output gets its own unit: from its spread over the seeds or, if the output is
            # constant, from its size.
            scores = setup.seeds.original.scores
            scores = scores[scores.isfinite().all(1)].double()
            spreads, sizes = scores.std(0, correction=0), scores.abs().amax(0)
            units = _SHARE_OF_SPREAD * spreads.where(spreads > 0, sizes)
            self._units = units.where(units > 0, self._units).float()

    def judge(
        self,
        values: Tensor,
        references: Tensor,
        limits: Tensor | float,
        at_seeds: Tensor | float = 0.0,
    ) -> fuzzcore.Verdict:
        """Judge `[rows, ..., outputs]` values against their references.

        The outcome is twice the position of the worst value, plus 1 if it is above its reference.
        `at_seeds` is how far the seeds' own values are above the references, if that is known.
        """
        differences = values - references
        excess = differences.abs() - limits
        rounding = RELATIVE_ERROR * references.abs().nan_to_num_()
        severity, worst = ((excess - rounding) / self._units).flatten(1).max(1)
        is_above = differences.flatten(1).gather(1, worst[:, None]).squeeze(1) > 0
        failed = (excess > 0).flatten(1).any(1)
        rises = differences - at_seeds
        used = (rises / (limits - at_seeds)).maximum(-rises / (limits + at_seeds))
        slack = 1 - used.flatten(1).amax(1)
        return fuzzcore.Verdict(failed, severity.isnan(), 2 * worst + is_above, severity, slack)


def direction(outcome: int, outputs: int, above: str, below: str) -> str:
    """Put an outcome of `Excess.judge` into words, such as "output 2 is too high"."""
    subject = f"output {outcome // 2 % outputs}" if outputs > 1 else "the output"
    return f"{subject} {above if outcome % 2 else below}"
