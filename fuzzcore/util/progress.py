"""The callback through which long work reports its progress."""

from collections.abc import Callable

#: Called with a label for the work, the number of items done, and their total.
Progress = Callable[[str, int, int], None]


def no_progress(label: str, done: int, total: int) -> None:
    """Ignore a report of progress. This is the default `Progress` callback."""
