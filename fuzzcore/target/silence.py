"""Telling a hung call from a slow one, by the activity of the process that makes it."""

import time
from collections.abc import Sequence
from pathlib import Path

from fuzzcore.target.calls import EVENTS, HAS_BEGUN, IDLE, LOADING, RUNNING, STATE

#: At the start nothing is known about the model's speed, and a first call may compile it.
_SECONDS_AT_START, _SECONDS_LATER = 30.0, 15.0
_TIMES_THE_LONGEST = 5
#: A longer pause between two looks means that the job was suspended.
_LONGEST_STEP_SECONDS = 1.0
_BYTES_OF_PROGRESS = 2**20


class Silence:
    """How long a process has been within one call, with no sign of progress."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._longest, self._patience = 0.0, _SECONDS_AT_START
        self._events, self._state, self._bytes = 0.0, float(IDLE), 0
        self._looked_at = time.monotonic()

    def look(self, activity: Sequence[float], pid: int | None = None) -> None:
        """Call it several times a second, with the `calls.activity` of that process."""
        self._looked_at, before = time.monotonic(), self._looked_at
        events, state = activity[EVENTS], activity[STATE]
        if state == IDLE or events != self._events or (state == LOADING and self._loads(pid)):
            if self._state == RUNNING:
                self._longest = max(self._longest, self.seconds)
            self.seconds = 0.0
        else:
            self.seconds += min(self._looked_at - before, _LONGEST_STEP_SECONDS)
        self._events, self._state = events, state
        least = _SECONDS_LATER if activity[HAS_BEGUN] else _SECONDS_AT_START
        self._patience = max(least, _TIMES_THE_LONGEST * self._longest)

    @property
    def is_hang(self) -> bool:
        return self.seconds > self._patience

    def _loads(self, pid: int | None) -> bool:
        """Imports, downloads and reading weights show in the bytes that Linux counts."""
        try:
            lines = Path(f"/proc/{pid}/io").read_text().splitlines()
        except OSError:
            return False
        moved = sum(int(line.split()[1]) for line in lines if line.startswith(("rchar", "write_b")))
        if moved < self._bytes + _BYTES_OF_PROGRESS:
            return False
        self._bytes = moved
        return True
