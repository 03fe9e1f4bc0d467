"""Watched calls into a model or a plugin, which may exit the process or never return.

Each call updates the process's `activity` record. Another process reads that record, to tell a hung
call from a slow one.
"""

import mmap
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import TracebackType

from fuzzcore.errors import ModelError, RunError

#: The least time after which a call counts as hung, during start-up and after it. At the start
#: nothing is known about the model's speed, and a first call may compile it.
_SECONDS_AT_START, _SECONDS_LATER = 30.0, 15.0
#: A call must also have taken this many times as long as the longest one that returned.
_SLOWDOWN_FACTOR = 5
#: The most time that one poll may add. A longer gap means that the job was suspended.
_MAX_POLL_SECONDS = 1.0
#: A loading process makes progress when it has read or written this many more bytes.
_PROGRESS_BYTES = 2**20

#: The slots of `activity`. EVENTS counts the starts and ends of calls, STATE is one of the three
#: states below, DEADLINE is the `time.monotonic()` of the time limit, and HAS_BEGUN is set once
#: the start-up is over.
EVENTS, STATE, DEADLINE, HAS_BEGUN = range(4)
IDLE, LOADING, RUNNING = range(3)
ACTIVITY_BYTES = 32

activity = memoryview(bytearray(ACTIVITY_BYTES)).cast("d")
#: Functions that save the campaign if the process must end in a call. Another thread runs them.
emergency_saves: list[Callable[[], None]] = []


class Aborted(BaseException):
    """Ends a run from within a call. It is not an `Exception`, so it cannot become a finding."""

    def __init__(self, error: RunError) -> None:
        super().__init__(error.cause)
        self.error = error


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.calls: list[WatchedCall] = []


_thread = _ThreadState()


class WatchedCall:
    """A `with` block around a call into a model or a plugin. `role` names the code in messages.

    The block is recorded in `activity`, so that a hang is noticed. `sys.exit` within the block
    raises `Aborted`.
    """

    __slots__ = ("aborted", "role", "state")

    def __init__(self, role: str, is_loading: bool = False) -> None:
        self.role, self.state = role, LOADING if is_loading else RUNNING
        self.aborted: Aborted | None = None

    def __enter__(self) -> None:
        _thread.calls.append(self)
        activity[EVENTS] += 1
        activity[STATE] = self.state

    def __exit__(
        self, kind: object, raised: BaseException | None, traceback: TracebackType | None
    ) -> None:
        calls = _thread.calls
        calls.pop()
        activity[EVENTS] += 1
        activity[STATE] = calls[-1].state if calls else IDLE
        # The called code may have swallowed the first `Aborted`.
        if self.aborted and raised is not self.aborted:
            raise self.aborted from None
        if isinstance(raised, SystemExit):
            raise abort(exit_error(self.role, f"sys.exit({raised.code!r})")) from raised


def exit_error(role: str, call: str) -> RunError:
    """Return the error for code that tried to end the process with `call`."""
    return ModelError(
        f"{role} called {call}, so the run is incomplete.",
        "Make it return, or raise an exception. What was saved is intact.",
    )


def hang_error(role: str, signal: int = 0) -> RunError:
    """Return the error for a call that did not return after `signal`, or after the time limit."""
    if not signal:
        return ModelError(
            f"{role} seems to hang: the time limit is past, and a call has not returned.",
            "Give its calls a timeout or, if it is only slow, raise --time. "
            "What was saved is intact.",
        )
    error = ModelError(
        f"{role} had not returned after a signal to stop, so its call was ended.",
        "What was saved is intact.",
    )
    error.exit_code = 128 + signal
    return error


def abort(error: RunError) -> Aborted:
    """Return an exception that ends the run with `error`.

    Each open call of this thread raises it again as it ends, in case the called code swallows it.
    """
    aborted = Aborted(error)
    for call in _thread.calls:
        call.aborted = aborted
    return aborted


def open_calls() -> list[WatchedCall]:
    """Return this thread's open calls, the outermost first. The list stays up to date."""
    return _thread.calls


def share_activity(memory: mmap.mmap | bytearray) -> None:
    """Keep `activity` in this memory, where another process can read it."""
    global activity
    activity = memoryview(memory).cast("d")


def note_progress() -> None:
    """Record that a long call is waiting on purpose, and is not hung."""
    activity[EVENTS] += 1


def set_deadline(seconds: float) -> None:
    """Record that the time limit is `seconds` from now. No call counts as hung before then."""
    activity[DEADLINE] = time.monotonic() + seconds


@contextmanager
def aborts_as_errors() -> Iterator[None]:
    """Turn `Aborted` into its `RunError`. Use this outside all code that recovers from errors."""
    try:
        yield
    except Aborted as aborted:
        raise aborted.error from aborted


class HangDetector:
    """Detects a hang, by timing how long a process stays in one call with no sign of progress."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._longest_call, self._timeout = 0.0, _SECONDS_AT_START
        self._events, self._state, self._io_bytes = 0.0, float(IDLE), 0
        self._polled_at = time.monotonic()

    def poll(self, activity: Sequence[float], pid: int | None = None) -> None:
        """Update the timer from a process's `activity` record. Call this several times a second."""
        now, events, state = time.monotonic(), activity[EVENTS], activity[STATE]
        if state == IDLE or events != self._events or (state == LOADING and self._did_io(pid)):
            if self._state == RUNNING:
                self._longest_call = max(self._longest_call, self.seconds)
            self.seconds = 0.0
        else:
            self.seconds += min(now - self._polled_at, _MAX_POLL_SECONDS)
        self._polled_at, self._events, self._state = now, events, state
        least = _SECONDS_LATER if activity[HAS_BEGUN] else _SECONDS_AT_START
        self._timeout = max(least, _SLOWDOWN_FACTOR * self._longest_call)

    @property
    def is_hang(self) -> bool:
        """Whether the current call has made no progress for too long."""
        return self.seconds > self._timeout

    def _did_io(self, pid: int | None) -> bool:
        """Return whether the process has read or written 1 MiB since the result was last True.

        Imports, downloads and reading weights all show in the bytes that Linux counts.
        """
        try:
            lines = Path(f"/proc/{pid}/io").read_text().splitlines()
        except OSError:
            return False
        total = sum(int(line.split()[1]) for line in lines if line.startswith(("rchar", "write_b")))
        if total < self._io_bytes + _PROGRESS_BYTES:
            return False
        self._io_bytes = total
        return True
