"""Checking the calls of a task, so that a fault names the plugin at fault.

Plugins call the task too, through `setup.task_plugin`. So the checks replace the methods of the
task object itself. A component, in contrast, is wrapped in a separate `Guarded` object.
"""

import functools
import json
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fuzzcore.contracts.task import Task
from fuzzcore.errors import PLUGIN_ERRORS, FuzzcoreError, RunError, describe, is_out_of_memory
from fuzzcore.target.outputs import Decoded


def _is_rows(value: object, rows: int) -> bool:
    return isinstance(value, Tensor) and value.shape[:1] == (rows,)


def _is_decoded(value: object, rows: int) -> bool:
    if not (isinstance(value, Decoded) and all(v is None or _is_rows(v, rows) for v in value)):
        return False
    return value.scores.ndim == 2 and value.scores.dtype == torch.float32


def _is_json(values: Any, rows: Any) -> bool:
    try:
        return len(json.loads(json.dumps(values, allow_nan=False))) == len(rows)
    except (TypeError, ValueError):
        return False


#: For some methods: what they must return, and a test of the result, given the arguments.
_RESULTS: dict[str, tuple[str, Callable[..., bool]]] = {
    "decode": (
        "a Decoded with [rows, outputs] float32 scores, and [rows, ...] details or none",
        lambda result, output: _is_decoded(result, output.rows),
    ),
    "predict": ("a [rows, ...] tensor", lambda result, decoded: _is_rows(result, len(decoded[0]))),
    "reference": (
        "a [seeds, ...] tensor of finite numbers",
        lambda result, answer, _: _is_rows(result, len(answer.scores)) and result.isfinite().all(),
    ),
    "check_seeds": (
        "a [seeds] bool tensor",
        lambda result, _, seeds: _is_rows(result, len(seeds)) and result.dtype == torch.bool,
    ),
    "move": (
        "a tensor like the labels",
        lambda result, labels, _: isinstance(result, Tensor) and result.shape == labels.shape,
    ),
    "margins": (
        "a tensor with the shape of the goals",
        lambda result, _, goals: isinstance(result, Tensor) and result.shape == goals.shape,
    ),
    "labels_to_json": ("a JSON value for each row, without NaN", _is_json),
    "predictions_to_json": ("a JSON value for each row, without NaN", _is_json),
}


def guard_task(task: Task, who: str) -> None:
    """Wrap the task's methods in place, so that an exception in one names `who` as its cause.

    The methods in `_RESULTS` also have their results checked, unless they are called with keywords.
    """
    for name, member in vars(Task).items():
        if callable(member) and not name.startswith("_"):
            setattr(task, name, _guarded(getattr(task, name), name, who))


def _guarded(method: Callable[..., Any], name: str, who: str) -> Callable[..., Any]:
    expected, is_valid = _RESULTS.get(name, ("", None))
    hint = "Fix the task. docs/tasks.md has its contract."

    @functools.wraps(method)
    def call(*arguments: Any, **keywords: Any) -> Any:
        try:
            result = method(*arguments, **keywords)
        except PLUGIN_ERRORS as error:
            if isinstance(error, FuzzcoreError) or is_out_of_memory(error):
                raise
            raise RunError(f"{who} raised in `{name}`. {describe(error)}", hint) from error
        if is_valid and not keywords and not is_valid(result, *arguments):
            raise RunError(f"{who} must return {expected} from `{name}`.", hint)
        return result

    return call
