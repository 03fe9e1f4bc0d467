"""Comparing two models on the unchanged seeds, where answers are neither classes nor values.

A model that gets less right on a seed has less to lose near it, and so looks more robust. Two
measures show that without the task's plugin: the task's usual score, which the corpus stores, and
how much of each label the task has changed because the model gets it wrong.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fuzzcore.corpus.schema.header import TaskInfo
from fuzzcore.corpus.schema.seeds import SeedTable
from fuzzcore.util.parsing import score_text
from fuzzcore.util.statistics import paired_test, sign_test

#: A score that has worsened by more than this share is never put down to chance.
_MOST_LOSS = 0.02
#: A score that has worsened by less than this share ties, however many seeds show it.
_LEAST_LOSS = 0.002

#: A campaign's seed table, and the ids that the shared seeds have in it.
Shared = tuple[SeedTable, Sequence[int]]


class CleanPair(NamedTuple):
    """The verdict on the unchanged seeds. Each reason goes on from "the new model", or is empty."""

    #: The entry `clean` of the JSON output.
    result: dict[str, Any]
    why_worse: str
    #: Why the new model may be worse, although the seeds are too few to show it.
    why_doubtful: str


def clean_pair(old: Shared, new: Shared, task: TaskInfo, significance: float) -> CleanPair | None:
    """Compare two models, or return None unless both have the task's score for some shared seed."""
    stored = [t.clean_scores[ids] for t, ids in (old, new) if t.clean_scores is not None]
    if len(stored) < 2 or not np.isfinite(stored[0]).any():
        return None
    before, after = (each[np.isfinite(stored[0])].astype(np.float64) for each in stored)
    if not np.isfinite(after).all():  # Its worst seeds might be the ones without a score.
        return None
    losses = after - before if task.score_is_error else before - after
    losses[np.isclose(before, after)] = 0
    first, score, p_worse = float(before.mean()), float(after.mean()), paired_test(losses)
    name = task.score_name or "score"
    old_text, new_text = (score_text(each, task.score_is_error) for each in (first, score))
    change = f"takes the {name} on the unchanged seeds from {old_text} to {new_text}"

    # A score such as the mAP only ranks the answers, and misses that more fall below a threshold.
    mistakes = _mistakes(*old)
    growth = _mistakes(*new) - mistakes
    more, fewer = int((growth > 0).sum()), int((growth < 0).sum())
    why_worse = ""
    if p_worse < significance and losses.mean() > _LEAST_LOSS * abs(first):
        why_worse = f"{change}, beyond what chance explains"
    elif sign_test(more, fewer) < significance and growth.sum() > _MOST_LOSS * mistakes.sum():
        why_worse = f"gets more of the label wrong for {more:,} seeds, and less for {fewer:,}"
    result = {"metric": name, "is_error": task.score_is_error, "first": first, "score": score}
    is_doubtful = losses.mean() > _MOST_LOSS * abs(first)
    return CleanPair(result | {"p_worse": p_worse}, why_worse, change if is_doubtful else "")


def _mistakes(table: SeedTable, ids: Sequence[int]) -> NDArray[np.int64]:
    """Return for each seed how many values of its label the task has changed."""
    return np.array([np.count_nonzero(table.labels[n] != table.given_labels[n]) for n in ids])
