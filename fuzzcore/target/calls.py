"""Telling a hung call from a slow one, by the activity of the process that makes it."""

import mmap
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import TracebackType

from fuzzcore.errors import ModelError, RunError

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


#: The slots of `activity`. EVENTS counts the starts and ends of calls, STATE is one of the three
#: states below, DEADLINE is the `time.monotonic()` of the time limit, and HAS_BEGUN is set once
#: the start-up is over.
EVENTS, STATE, DEADLINE, HAS_BEGUN = range(4)
IDLE, LOADING, RUNNING = range(3)
ACTIVITY_BYTES = 32

activity = memoryview(bytearray(ACTIVITY_BYTES)).cast("d")
#: What to save if the process must end within a call. They run in another thread.
emergency_saves: list[Callable[[], None]] = []


class Aborted(BaseException):
    """Ends a run from within a call. It passes the code that turns exceptions into findings."""

    def __init__(self, error: RunError) -> None:
        super().__init__(error.cause)
        self.error = error


class _Thread(threading.local):
    def __init__(self) -> None:
        self.calls: list[WatchedCall] = []


_thread = _Thread()


class WatchedCall:
    """A `with` block around a call into other people's code. `role` names that code in messages.

    `sys.exit` within the block raises `Aborted`.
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
    return ModelError(
        f"{role} called {call}, so the run is incomplete.",
        "Make it return, or raise an exception. What was saved is intact.",
    )


def hang_error(role: str, signal: int = 0) -> RunError:
    """For a call that was ended after this signal or, without one, after the time limit."""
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
    """The exception to raise. Each open call of this thread raises it again as it ends."""
    aborted = Aborted(error)
    for call in _thread.calls:
        call.aborted = aborted
    return aborted


def open_calls() -> list[WatchedCall]:
    """This thread's open calls, the outermost first. The list stays up to date."""
    return _thread.calls


def share_activity(memory: mmap.mmap | bytearray) -> None:
    """Keep `activity` in this memory, where another process can read it."""
    global activity
    activity = memoryview(memory).cast("d")


def note_progress() -> None:
    """Say that a long call is waiting on purpose, and is not hung."""
    activity[EVENTS] += 1


def set_deadline(seconds: float) -> None:
    """Say when the time limit is reached. No call counts as hung before that."""
    activity[DEADLINE] = time.monotonic() + seconds


@contextmanager
def aborts_as_errors() -> Iterator[None]:
    """Turn `Aborted` into its `RunError`, once no code is left that would recover from that."""
    try:
        yield
    except Aborted as aborted:
        raise aborted.error from aborted
