"""Asking the task for its score: for each seed, or each seed's part in that of all seeds."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fuzzcore.contracts.batches import Trial
from fuzzcore.contracts.setup import Setup
from fuzzcore.contracts.task import Task
from fuzzcore.corpus.schema.conditions import Metric
from fuzzcore.engine.task_guard import TaskError
from fuzzcore.errors import InputError
from fuzzcore.target.outputs import Answer, join_answers

#: A seed's effect on a score is measured among this many seeds, so that the work stays linear.
_BLOCK_ROWS = 100


class Answered(NamedTuple):
    """The model's answers for a batch, and the labels that they are scored against."""

    seed_ids: NDArray[np.int64]
    answer: Answer
    labels: Tensor


class Summarised(NamedTuple):
    """The task's `row_statistics` for a batch, which stand in for its answers and labels."""

    seed_ids: NDArray[np.int64]
    statistics: Tensor


def summarised(task: Task, batch: Answered) -> Answered | Summarised:
    """Return what must be kept of a batch until the score of its whole level can be given."""
    statistics = task.row_statistics(batch.answer, batch.labels)
    return batch if statistics is None else Summarised(batch.seed_ids, statistics.detach())


def metric_of(setup: Setup) -> Metric:
    """Return what is known of the task's score. Raise `InputError` if the task has none."""
    task = setup.task_plugin
    is_mean = type(task).score is Task.score and type(task).row_statistics is Task.row_statistics
    if is_mean and type(task).row_scores is Task.row_scores:
        raise InputError(
            f"the task '{task.name}' has no score to measure.",
            "Give it `row_scores`, `row_statistics` or `score`. docs/tasks.md has their contracts.",
        )
    name = "agreement" if task.has_classes and not setup.seeds.labelled else task.score_name
    return Metric(str(name) or "score", bool(task.score_is_error), is_mean)


def answer_of(trial: Trial) -> Answer:
    details = trial.details if len(trial.details) else None
    return Answer(trial.scores, trial.logits, {}, None, trial.predicted, details, trial.seed_ids)


def seed_scores(task: Task, answer: Answer, labels: Tensor) -> NDArray[np.float32]:
    """Return `[rows]`: each row's score, for a task whose score is their mean. NaN is none."""
    scores = task.row_scores(answer, labels)
    if scores is None:
        return np.full(len(labels), np.nan, np.float32)
    return scores.float().cpu().numpy()


def clean_scores(task: Task, answer: Answer, labels: NDArray[Any] | None) -> NDArray[Any] | None:
    """Return `[seeds]` values whose mean is the task's usual score on these unchanged seeds.

    `compare` needs them for answers that it cannot judge without the task. They are None for any
    other answers, without labels, and unless the task scores rows from their predictions alone.
    """
    if labels is None or task.answer_kind != "other" or type(task).score is not Task.score:
        return None
    ids, device = np.arange(len(labels)), answer.scores.device
    batches = (
        Answered(part, _rows_of(answer, part), torch.tensor(labels[part], device=device))
        for part in np.array_split(ids, math.ceil(len(ids) / _BLOCK_ROWS))
    )
    try:
        if type(task).row_statistics is Task.row_statistics:
            values = np.concatenate([seed_scores(task, b.answer, b.labels) for b in batches])
        else:
            scorer = SetScorer(task, [summarised(task, each) for each in batches], lambda: None)
            values = scorer.parts(np.zeros_like(ids), ids)
    except TaskError:  # It may need the details, which are not kept for the seeds.
        return None
    return values if np.isfinite(values).any() else None


def _rows_of(answer: Answer, rows: Any) -> Answer:
    return Answer._make(each[rows] if isinstance(each, Tensor) else each for each in answer)


class SetScorer:
    """Divides a score that is no mean, such as F1, among the seeds of one level.

    `tick` is called between the calls of the task, since those may take long.
    """

    def __init__(
        self, task: Task, batches: Sequence[Answered | Summarised], tick: Callable[[], None]
    ) -> None:
        self._tick, self._score_rows = tick, _row_scorer(task, batches)
        self._seed_ids = np.concatenate([each.seed_ids for each in batches])

    def parts(self, groups: NDArray[np.intp], order: NDArray[np.int64]) -> NDArray[np.float32]:
        """Return `[seeds]` values whose mean over each group is the task's score for that group.

        They are the jackknife's pseudo-values: how far a seed's value lies from that mean shows how
        much the score changes without the seed. So intervals and tests can treat the score as a
        mean. `groups` and `order` have a number for each seed.
        """
        values = np.full(len(groups), np.nan, np.float32)
        rows = order[self._seed_ids].argsort(kind="stable")
        group_of = groups[self._seed_ids[rows]]
        for group in np.unique(group_of):
            members = rows[group_of == group]
            blocks = np.array_split(members, math.ceil(len(members) / _BLOCK_ROWS))
            effects = np.concatenate([self._effects(block) for block in blocks])
            values[self._seed_ids[members]] = self._score(members) + effects - effects.mean()
        return values

    def _effects(self, rows: NDArray[np.intp]) -> NDArray[np.float64]:
        """Return how much each row adds to the score of these rows, times the number of others."""
        if len(rows) == 1:
            return np.zeros(1)
        without = np.array([self._score(np.delete(rows, place)) for place in range(len(rows))])
        return np.asarray((len(rows) - 1) * np.nan_to_num(self._score(rows) - without))

    def _score(self, rows: NDArray[np.intp]) -> float:
        self._tick()
        score = self._score_rows(torch.from_numpy(rows))
        return float(score) if score is not None and math.isfinite(score) else math.nan


def _row_scorer(
    task: Task, batches: Sequence[Answered | Summarised]
) -> Callable[[Tensor], float | None]:
    """Return a function that gives the task's score for some of the rows of all the batches."""
    whole = [each for each in batches if isinstance(each, Answered)]
    if not whole:
        statistics = torch.cat([b.statistics for b in batches if isinstance(b, Summarised)])
        return lambda rows: task.score_of(statistics[rows])
    if len(whole) < len(batches):
        raise TaskError(
            f"the task '{task.name}' returns None from `row_statistics` for only some batches.",
            "Fix the task. docs/tasks.md has its contract.",
        )
    answer = join_answers([each.answer for each in whole])
    labels = torch.cat([each.labels for each in whole])
    return lambda rows: task.score(_rows_of(answer, rows), labels[rows])
