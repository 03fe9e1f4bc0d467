"""Waiting: for --rate, and for a model that asks to be called again later."""

import math
import time
from collections import deque
from collections.abc import Callable

from fuzzcore.target.calls import note_progress

_LONGEST_NAP = 0.1
#: A server's clock sees calls a little closer together than they left.
_MARGIN = 1.02


def wait(seconds: float, tick: Callable[[], None]) -> None:
    until = time.monotonic() + seconds
    while (left := until - time.monotonic()) > 0:
        time.sleep(min(left, _LONGEST_NAP))
        note_progress()
        tick()


class Throttle:
    """No second holds more queries than the rate."""

    def __init__(self, rate: float) -> None:
        self.most_rows = max(1, math.floor(rate))
        self._window = _MARGIN * self.most_rows / rate
        self._calls: deque[tuple[float, int]] = deque()
        self._rows = 0

    def admit(self, rows: int, tick: Callable[[], None]) -> None:
        while self._calls and self._rows + rows > self.most_rows:
            wait(self._calls[0][0] + self._window - time.monotonic(), tick)
            self._rows -= self._calls.popleft()[1]
        self._calls.append((time.monotonic(), rows))
        self._rows += rows
