"""The check for mutators that know only the two built-in tasks."""

import fuzzcore


def require_builtin_task(setup: fuzzcore.Setup, subject: str = "it") -> None:
    """Raise Unavailable unless the task is classification or regression.

    `subject` starts the message, and names the part of the mutator that needs such a task.
    """
    if setup.task not in ("classification", "regression"):
        raise fuzzcore.Unavailable(
            f"{subject} knows only classification and regression, and the task is {setup.task}."
        )
