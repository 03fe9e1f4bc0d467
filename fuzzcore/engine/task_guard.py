"""Checks on every call of a task, so that a fault names the task and not its caller.

Plugins call the task directly, through `setup.task_plugin`, so `guard_task` replaces the methods of
the task object itself.
"""

import functools
import inspect
import json
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from fuzzcore.contracts.batches import (
    Verdict,
)
from fuzzcore.contracts.task import Task
from fuzzcore.corpus.schema.explanations import Explanation
from fuzzcore.corpus.storage.records import from_json
from fuzzcore.engine.cures import for_error
from fuzzcore.errors import (
    PLUGIN_ERRORS,
    FuzzcoreError,
    RunError,
    describe,
    is_out_of_memory,
)
from fuzzcore.target.outputs import Decoded


class TaskError(RunError):
    """A task has broken its contract. The component that called the task is not at fault."""


def _is_rows(value: object, rows: int) -> bool:
    return isinstance(value, Tensor) and value.shape[:1] == (rows,)


def _is_decoded(value: object, rows: int) -> bool:
    if not (isinstance(value, Decoded) and all(v is None or _is_rows(v, rows) for v in value)):
        return False
    return value.scores.ndim == 2 and value.scores.dtype == torch.float32


def _is_verdict(value: object, rows: int) -> bool:
    if not (isinstance(value, Verdict) and _is_rows(value.failed, rows)):
        return False
    has_fractions = isinstance(value.outcome, Tensor) and value.outcome.is_floating_point()
    return (value.failed.ndim, value.failed.dtype, has_fractions) == (1, torch.bool, False)


def _is_explanation(value: object, *_: object) -> bool:
    """Return whether a value is None, or an explanation that a corpus could read back."""
    if not isinstance(value, Explanation):
        return value is None
    try:
        from_json(Explanation, json.loads(json.dumps(asdict(value), allow_nan=False)))
    except (TypeError, ValueError):
        return False
    return True


def _is_json(values: Any, rows: Any) -> bool:
    try:
        return len(json.loads(json.dumps(values, allow_nan=False))) == len(rows)
    except (TypeError, ValueError):
        return False


#: For some methods: what they must return, and a test of the result, given the arguments.
_TASK_RESULTS: dict[str, tuple[str, Callable[..., bool]]] = {
    "decode": (
        "a Decoded with [rows, outputs] float32 scores, and [rows, ...] details or none",
        lambda result, output: _is_decoded(result, output.rows),
    ),
    "predict": ("a [rows, ...] tensor", lambda result, decoded: _is_rows(result, len(decoded[0]))),
    "reference": (
        "a [seeds, ...] tensor of finite numbers, in the shape of the labels if it is given any,",
        lambda result, answer, labels: (
            _is_rows(result, len(answer.scores))
            and result.isfinite().all()
            and (labels is None or result.shape == labels.shape)
        ),
    ),
    "judge": (
        "a Verdict whose `failed` is [rows] bool, and whose `outcome` is [rows] integers,",
        lambda result, trial: _is_verdict(result, len(trial)),
    ),
    "check_seeds": (
        "a [seeds] bool tensor",
        lambda result, _, seeds: _is_rows(result, len(seeds)) and result.dtype == torch.bool,
    ),
    **dict.fromkeys(
        ("renumber", "move", "loosen", "cover"),
        (
            "a tensor like the labels",
            lambda result, labels, *_: isinstance(result, Tensor) and result.shape == labels.shape,
        ),
    ),
    "explain": ("an Explanation of finite numbers, or None,", _is_explanation),
    "margins": (
        "a tensor with the shape of the goals",
        lambda result, _, goals: isinstance(result, Tensor) and result.shape == goals.shape,
    ),
    "row_scores": (
        "a [rows] tensor or None",
        lambda result, _, labels: (
            result is None or (isinstance(result, Tensor) and result.shape == labels.shape[:1])
        ),
    ),
    "row_statistics": (
        "a [rows, ...] tensor or None",
        lambda result, _, labels: result is None or _is_rows(result, len(labels)),
    ),
    "labels_to_json": ("a JSON value for each row, without NaN", _is_json),
    "predictions_to_json": ("a JSON value for each row, without NaN", _is_json),
}


def guard_task(task: Task, who: str) -> None:
    """Wrap the task's methods in place, so that an exception in one names `who` as its cause.

    The methods in `_TASK_RESULTS` also have their results checked.
    """
    for name, member in vars(Task).items():
        if isinstance(member, property) and callable(getattr(type(task), name)):
            raise TaskError(f"{who} has `{name}` as a method.", "Put @property above it.")
        if callable(member) and not name.startswith("_"):
            setattr(task, name, _guarded_task_method(getattr(task, name), name, who))


def _guarded_task_method(method: Callable[..., Any], name: str, who: str) -> Callable[..., Any]:
    expected, is_valid = _TASK_RESULTS.get(name, ("", None))
    hint = "Fix the task. docs/tasks.md has its contract."
    signature = inspect.signature(method)

    @functools.wraps(method)
    def call(*arguments: Any, **keywords: Any) -> Any:
        try:
            result = method(*arguments, **keywords)
        except PLUGIN_ERRORS as error:
            if isinstance(error, FuzzcoreError) or is_out_of_memory(error):
                raise
            cure = f"{for_error(error, getattr(method, '__self__', None))}\n{hint}".strip()
            raise TaskError(f"{who} raised in `{name}`. {describe(error)}", cure) from error
        if is_valid and not is_valid(result, *signature.bind(*arguments, **keywords).args):
            raise TaskError(f"{who} must return {expected} from `{name}`.", hint)
        return result

    return call
