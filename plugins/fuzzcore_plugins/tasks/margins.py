"""The margins of classification and regression: a class's lead, and an output's drift."""

import torch
from torch import Tensor

import fuzzcore

#: Stands for infinity, which would turn differences into NaN.
FAR = 1e30


def leads(logits: Tensor, classes: Tensor) -> Tensor:
    """Return `[rows, count]`: the logit of each of `classes`, minus the highest other logit."""
    if classes.shape[1] == 1:  # This form shares a gradient evenly among classes that tie.
        others = logits.scatter(1, classes, -torch.inf).amax(1, keepdim=True)
    else:
        top, top_classes = logits.topk(2, dim=1)
        others = torch.where(classes == top_classes[:, :1], top[:, 1:], top[:, :1])
    return (logits.gather(1, classes) - others).clamp(-FAR, FAR)


def signed(values: Tensor, directions: Tensor) -> Tensor:
    """Return `[rows, count]`: the value that each direction names, negated if it is to fall.

    A direction is twice a column of `values`, plus 1 if that column is to rise.
    """
    return values.gather(1, directions // 2) * (2 * (directions % 2) - 1)


def direction_margin(outcomes: Tensor) -> fuzzcore.FindingMargin:
    """Return the margin for findings whose outcomes are directions, as `signed` takes them.

    The margin grows as the output errs further in that direction. With --against, the outputs are
    the other models' differences from the target.
    """

    def measure(trial: fuzzcore.Trial, findings: Tensor) -> Tensor:
        values = trial.scores
        if trial.against.numel():
            values = (trial.against - values[:, None]).flatten(1)
        return signed(values, outcomes[findings, None] % (2 * values.shape[1]))[:, 0]

    return fuzzcore.FindingMargin(measure)
