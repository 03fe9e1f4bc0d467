"""Asking the task for its score: of each seed, and of all seeds with an interval."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fuzzcore.contracts.batches import Trial
from fuzzcore.contracts.setup import Setup
from fuzzcore.contracts.task import Task
from fuzzcore.corpus.schema.conditions import Metric
from fuzzcore.errors import InputError
from fuzzcore.target.outputs import Answer, join_answers
from fuzzcore.util.statistics import CONFIDENCE

#: The number of resamples for the interval of a score that is no mean.
_RESAMPLES = 200


def metric_of(setup: Setup) -> Metric:
    """Return what is known of the task's score. Raise `InputError` if the task has none."""
    task = setup.task_plugin
    is_mean = type(task).score is Task.score
    if is_mean and type(task).row_scores is Task.row_scores:
        raise InputError(
            f"the task '{task.name}' has no score to measure.",
            "Give it `row_scores` or `score`. docs/tasks.md has their contracts.",
        )
    name = "agreement" if task.has_classes and not setup.seeds.labelled else task.score_name
    return Metric(str(name) or "score", bool(task.score_is_error), is_mean)


def answer_of(trial: Trial) -> Answer:
    details = trial.details if len(trial.details) else None
    return Answer(trial.scores, trial.logits, {}, None, trial.predicted, details)


def seed_scores(task: Task, metric: Metric, answer: Answer, labels: Tensor) -> NDArray[np.float32]:
    """Return `[rows]`: the score of each row alone, or NaN where the task gives none."""
    if metric.is_mean and (scores := task.row_scores(answer, labels)) is not None:
        return scores.float().cpu().numpy()
    rows = (slice(row, row + 1) for row in range(len(labels)))
    return np.array([task.score(_take(answer, row), labels[row]) for row in rows], np.float32)


def set_score(
    task: Task, parts: Sequence[tuple[Answer, Tensor]], tick: Callable[[], None]
) -> tuple[float | None, float | None, float | None]:
    """Return the score of all these answers and labels together, and its bootstrap interval."""
    answer, labels = join_answers([each for each, _ in parts]), torch.cat([y for _, y in parts])
    score = task.score(answer, labels)
    if score is None or not math.isfinite(score):
        return None, None, None
    rng, resampled = np.random.default_rng(0), []
    for _ in range(_RESAMPLES if len(labels) > 1 else 0):
        tick()
        rows = torch.from_numpy(rng.integers(len(labels), size=len(labels))).to(labels.device)
        resampled.append(task.score(_take(answer, rows), labels[rows]))
    scores = np.array(resampled, np.float64)
    if not np.isfinite(scores).any():
        return float(score), None, None
    ends = (1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2
    low, high = np.quantile(scores[np.isfinite(scores)], ends, method="weibull").tolist()
    return float(score), min(low, float(score)), max(high, float(score))


def _take(answer: Answer, rows: Tensor | slice) -> Answer:
    return Answer._make(each[rows] if isinstance(each, Tensor) else each for each in answer)
