"""Choosing and making a campaign's task, for new seeds or for a corpus."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fuzzcore.campaign.build import calling_factory, require_subclass
from fuzzcore.contracts.task import Task, TaskOptions
from fuzzcore.corpus.state import CorpusState
from fuzzcore.engine.task_guard import guard_task
from fuzzcore.errors import InputError, RunError
from fuzzcore.inputs.classes import ClassNames
from fuzzcore.registry.discovery import Registry
from fuzzcore.registry.options import ComponentSpec, parse_spec
from fuzzcore.settings.declarations import Settings
from fuzzcore.util.paths import restore_spec


def task_options(
    settings: Settings, classes: ClassNames, is_named: bool, label_form: Mapping[str, Any]
) -> TaskOptions:
    given = settings.threshold
    one, several = (None, tuple(given)) if isinstance(given, list) else (given, ())
    return TaskOptions(classes, one, is_named, settings.force, label_form, thresholds=several)


def takes_text(registry: Registry, spec: str | None) -> bool:
    """Return whether a task is named, and wants its labels as text."""
    factory = parse_spec(registry, "task", spec).entry.value if spec else None
    return bool(getattr(factory, "takes_text", False))


def make_task(spec: ComponentSpec, options: TaskOptions) -> Task:
    """Call a task's factory, and wrap the result so that its faults name its plugin."""
    who = f"the task '{spec.entry.name}' (from {spec.entry.origin})"
    with calling_factory(who, spec, "Fix it. Its factory is called as (options, **keywords)."):
        task: Task = spec.entry.value(options, **spec.options)
    require_subclass(who, task, Task)
    if options.threshold is not None and not task.takes_threshold:
        raise InputError(
            f"--threshold is for a classifier with a single output, and the task is {spec.name}.",
            "Leave it out.",
        )
    if options.ignore is not None and not task.takes_ignore:
        raise InputError(
            f"--ignore is for labels that are masks, and the task is {spec.name}.", "Leave it out."
        )
    if options.thresholds and not task.takes_thresholds:
        raise InputError(
            f"--threshold has {len(options.thresholds):,} values, and the task is {spec.name}.",
            "Give one value, such as 0.5, or name a task that takes several with --task."
            if task.takes_threshold
            else "Leave it out.",
        )
    task.name, task.spec, task.options = spec.entry.name, spec.spec, options
    task.class_names = options.classes.names
    guard_task(task, who)
    return task


def stored_task(registry: Registry, contents: CorpusState, settings: Settings) -> Task:
    """Make a corpus's task anew. The caller must load its stored state, or calibrate it."""
    names, info = contents.class_names, contents.header.task
    options = task_options(settings, ClassNames(names), True, info.label_form)
    task = make_task(parse_spec(registry, "task", restore_spec(info.spec)), options)
    if task.answer_kind != info.answer_kind:
        raise InputError(
            f"the task '{info.name}' has changed its answer_kind since the campaign began.",
            "Restore the plugin as it was then, or start a new campaign with `run`.",
        )
    task.class_names = names
    return task


def choose_task(
    registry: Registry, spec: str | None, labels: NDArray[Any] | None, options: TaskOptions
) -> ComponentSpec:
    """Return the task of --task or, without that flag, the last one that recognises the labels."""
    if spec:
        return parse_spec(registry, "task", spec)
    for entry in reversed(registry.entries("task")):
        if hasattr(entry.value, "recognises") and entry.value.recognises(labels, options):
            return parse_spec(registry, "task", entry.full_name)
    raise InputError("no task recognises these labels.", "Name one with --task.")


def storable(labels: object, count: int, task: Task) -> NDArray[Any]:
    """Return a task's labels as float32 or int64. Booleans, bytes and int16 stay as they are.

    Raise `RunError` unless they are numbers, with `count` rows.
    """
    array = np.asarray(labels)
    shape = array.shape if task.has_classes else array.shape[:1]
    if shape != (count,) or array.dtype.kind not in "buif":
        raise RunError(
            f"the task '{task.name}' must return a [seeds, ...] array of numbers "
            "from `read_labels`, with one number a seed if its answer_kind is 'class'.",
            "Fix the task. docs/tasks.md has its contract.",
        )
    if array.dtype.kind == "f":
        return array.astype(np.float32)
    return array if array.dtype in (np.bool_, np.uint8, np.int16) else array.astype(np.int64)
