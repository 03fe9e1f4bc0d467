"""The model's first sight of the seeds. A wrongly wired model would look like a great success."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fuzzcore.errors import InputError, RunError, log
from fuzzcore.inputs.seeds import expand
from fuzzcore.inputs.space import Space
from fuzzcore.target.target import OutOfQueries, Target

_PROBE_ROWS = 2
_MORE_QUERIES = "Raise --queries, or start with fewer seeds (--max-seeds)."


def reserve_queries(target: Target, queries: float | None, seeds: int) -> None:
    """Let the start-up spend all of `queries` but one, if that can be enough."""
    target.allowance = (queries or math.inf) - 1
    if target.allowance < seeds + _PROBE_ROWS:
        raise InputError(
            f"{queries:,.0f} queries leave nothing to fuzz with: "
            f"checking the {seeds:,} seeds takes up to {seeds + _PROBE_ROWS:,}.",
            _MORE_QUERIES,
        )


@contextmanager
def starting_within(queries: float | None) -> Iterator[None]:
    try:
        yield
    except OutOfQueries:
        raise InputError(
            f"{queries:,.0f} queries leave nothing to fuzz with: besides the first check, "
            "coverage runs every seed once, and every input of its profile.",
            _MORE_QUERIES,
        ) from None


def choose_layout(target: Target, compact: Tensor) -> None:
    """Channels-last where the model takes it. Many that call `view` do not."""
    target.channels_last = True
    if target.channels_last:
        with suppress(RunError):
            target(expand(compact[:_PROBE_ROWS]))
            return
    target.channels_last = False


def answer_seeds(
    target: Target, compact: Tensor, space: Space
) -> tuple[NDArray[np.int64], NDArray[np.float32], int]:
    """Each seed's class (-1 for NaN) and highest score, and the number of classes."""
    answers, tops = [], []
    with _as_bad_input(space):
        for part in compact.split(target.batch_size):
            scores = target(expand(part))
            tops.append(scores.amax(1))
            answers.append(torch.where(tops[-1].isnan(), -1, scores.argmax(1)))
    return torch.cat(answers).cpu().numpy(), torch.cat(tops).cpu().numpy(), scores.shape[1]


@contextmanager
def _as_bad_input(space: Space) -> Iterator[None]:
    try:
        yield
    except RunError as error:
        raise InputError(
            error.cause,
            error.cure
            or f"Each seed reaches it as {space}. Pass seeds of the shape that it takes.",
        ) from error


def check_answers(
    answers: NDArray[np.int64], labels: NDArray[np.int64], classes: int, space: Space
) -> None:
    if labels.max() >= classes:
        raise InputError(
            f"the labels run from {labels.min()} to {labels.max()}, "
            f"but the model has {classes} classes, 0 to {classes - 1}.",
            "Number the labels from 0, in the order of the model's outputs.",
        )
    wiring = (
        f"Each reaches it as {space}. If it was trained on normalised input, check --mean and "
        "--std. Check too that its weights are loaded, and that the labels are in its order."
    )
    if (answers < 0).all():
        raise InputError("the model returns NaN for every seed.", wiring)
    right = int((answers == labels).sum())
    if right == 0:
        raise InputError(f"the model gets none of the {len(labels):,} seeds right.", wiring)
    if right < len(labels) / 2:
        log.warning(
            f"the model gets only {right / len(labels):.1%} of the {len(labels):,} seeds right "
            f"(chance is {1 / classes:.1%}), so its findings may mean little.\n{wiring}"
        )
