"""The callback through which long work reports how far it is."""

from collections.abc import Callable

#: Called with a label for the work, the number of items done, and their total.
Progress = Callable[[str, int, int], None]


def no_progress(label: str, done: int, total: int) -> None:
    """A `Progress` callback that shows nothing."""
