"""How a command reports to its caller: progress while it works, and a result at the end."""

import time
from collections.abc import Callable
from typing import Any

#: Called with a label for the work, the number of items done, and their total.
Progress = Callable[[str, int, int], None]
_SECONDS_BETWEEN_UPDATES = 0.25


def no_progress(label: str, done: int, total: int) -> None:
    """Ignore a report of progress. This is the default `Progress` callback."""


def throttled(show: Progress, delay: float = 1.0) -> Progress:
    """Return a callback that calls `show` a few times a second, once `delay` seconds are past."""
    due = time.monotonic() + delay

    def progress(label: str, done: int, total: int) -> None:
        nonlocal due
        if time.monotonic() >= due:
            due = time.monotonic() + _SECONDS_BETWEEN_UPDATES
            show(label, done, total)

    return progress


class Result:
    """Base class for a command's result: a dataclass whose fields are the keys of its JSON."""

    def as_dict(self) -> dict[str, Any]:
        """Return the result as the command prints it with `--json`."""
        return dict(vars(self))


def gate(bad: int, total: int, what: str, most: float) -> dict[str, Any]:
    """Return the verdict of `--fail-above`, as JSON with the keys "passed" and "reason".

    `bad` of the `total` seeds count against the gate, and the reason calls them `what`. `most` is
    the largest share of such seeds that passes.
    """
    passed = bad <= most * total + 1e-9
    reason = (
        f"{bad:,} of {total:,} seeds ({bad / total:.2%}) are {what}, "
        f"{'within' if passed else 'above'} the limit of {most * 100:g}%"
    )
    return {"passed": passed, "reason": reason}
