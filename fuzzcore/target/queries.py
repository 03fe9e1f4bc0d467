"""Counting a model's queries, and keeping to --queries and --rate."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from fuzzcore.target.calls import note_progress

_LONGEST_SLEEP_SECONDS = 0.1
#: A server sees calls a little closer together than they were sent, so the window is stretched.
_WINDOW_MARGIN = 1.02


class OutOfQueries(BaseException):
    """Raised when a call of the model needs more queries than are left.

    It is not an `Exception`, so that the handlers of plugins' errors let it pass.
    """


class QueryBudget:
    """Counts a model's queries, and keeps to --queries and --rate. One query is one input."""

    def __init__(self, rate: float | None = None) -> None:
        #: The queries that may still be made.
        self.left = math.inf
        #: With --rate, the most queries that one call may make.
        self.rows_per_call = max(1, math.floor(rate)) if rate else None
        #: Called while the model is waited for, so that a campaign can save and stop meanwhile.
        self.on_wait: Callable[[], None] = lambda: None
        self._window = _WINDOW_MARGIN * max(1, math.floor(rate)) / rate if rate else 0.0
        #: The time and the rows of each call that may still lie within the rate's window.
        self._recent_calls: deque[tuple[float, int]] = deque()
        self._recent_rows = 0
        self._uncollected = 0

    def spend(self, queries: int) -> None:
        self._uncollected += queries
        self.left -= queries

    def collect(self) -> int:
        """Return the number of queries that were spent since the last call of this method."""
        queries, self._uncollected = self._uncollected, 0
        return queries

    @contextmanager
    def uncounted(self) -> Iterator[None]:
        """Let the block make any number of queries, and count none of them."""
        before = self.left, self._uncollected
        self.left, self._uncollected = math.inf, 0
        try:
            yield
        finally:
            self.left, self._uncollected = before

    def wait_for_rate(self, rows: int) -> None:
        """Wait until --rate allows a call with this many rows, and record that call as made."""
        if self.rows_per_call is None:
            return
        while self._recent_calls and self._recent_rows + rows > self.rows_per_call:
            self.wait(self._recent_calls[0][0] + self._window - time.monotonic())
            self._recent_rows -= self._recent_calls.popleft()[1]
        self._recent_calls.append((time.monotonic(), rows))
        self._recent_rows += rows

    def wait(self, seconds: float) -> None:
        """Sleep in short pieces. After each, call `on_wait`, and report to the hang detector."""
        until = time.monotonic() + seconds
        while (left := until - time.monotonic()) > 0:
            time.sleep(min(left, _LONGEST_SLEEP_SECONDS))
            note_progress()
            self.on_wait()
