"""Settings of the whole process: the handlers of stop signals, and glibc's allocator."""

import ctypes
import platform
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from fuzzcore.target import calls

#: The time that a working model gets to finish its step, however many signals arrive.
GRACE_SECONDS = 2.0
#: The numbers of `mallopt`'s parameters, from glibc's malloc.h.
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def stop_signals() -> list[int]:
    """Return the signals that ask a campaign to stop. Windows has no SIGHUP."""
    names = "SIGINT", "SIGTERM", "SIGHUP"
    return [getattr(signal, name) for name in names if hasattr(signal, name)]


@contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Yield a list that collects the stop signals that arrive within the block.

    The caller stops between two steps, so that a resumed run repeats exactly. But a step may never
    end. So a second Ctrl-C raises `KeyboardInterrupt`, and any signal that arrives more than
    `GRACE_SECONDS` after the first aborts the current call into a model or a plugin.
    """
    received: list[int] = []
    first_at = 0.0

    def on_signal(number: int, frame: object) -> None:
        nonlocal first_at
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        first_at = first_at or time.monotonic()
        received.append(number)
        if time.monotonic() - first_at > GRACE_SECONDS and (hung := calls.open_calls()):
            raise calls.abort(calls.hang_error(hung[-1].role, received[0]))

    numbers = stop_signals()
    # Under `nohup`, SIGHUP must stay ignored.
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
        numbers.remove(signal.SIGHUP)
    if threading.current_thread() is not threading.main_thread():  # Only it may set handlers.
        numbers = []
    before = {number: signal.signal(number, on_signal) for number in numbers}
    calls.activity[calls.HAS_BEGUN] = True
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


def keep_freed_memory() -> None:
    """Make glibc reuse the memory of freed tensors, and not give it back to the system.

    On a small model, the page faults of fresh memory cost more than the arithmetic. These settings
    cannot be undone. So only the command and worker processes apply them, and never a library call.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)  # This is the most that glibc accepts.
        libc.mallopt(_M_TRIM_THRESHOLD, 512 * 2**20)
