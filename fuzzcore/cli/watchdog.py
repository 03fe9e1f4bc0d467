"""A small process that notices when the command hangs, even in native code that holds the GIL.

The module `supervision` starts it, and describes how a hung call is ended.
"""

import os
import select
import signal
import time
from contextlib import suppress
from dataclasses import dataclass, field

from fuzzcore.errors import RunError
from fuzzcore.report.format import diagnostic
from fuzzcore.target import calls
from fuzzcore.target.process import GRACE_SECONDS, stop_signals

_POLL_SECONDS = 0.1
#: Signals this close together count as one. `timeout` signals the process, and then its group.
_SAME_SIGNAL_SECONDS = 0.05
#: The time that the command gets to react to an alert before it is killed.
_SECONDS_TO_ANSWER = 3.0
_SHOW_CURSOR = b"\x1b[?25h"


def report_directly(error: RunError, totals: bytes, stdout: int) -> None:
    """Write the error and the JSON totals to file descriptors.

    Python's streams are avoided, because the hung call may hold their locks.
    """
    message = f"{diagnostic('error', str(error))}\n".encode()
    for descriptor, data in ((2, message), (stdout, totals)):
        with suppress(OSError), open(descriptor, "wb", closefd=False) as stream:
            # The live view has hidden the cursor, and will not get to show it again.
            stream.write(_SHOW_CURSOR + data if stream.isatty() else data)


@dataclass
class Watchdog:
    """Runs in a fork of the command, and watches the `calls.activity` that they share."""

    command_pid: int
    #: The pipes from which it reads the command's signals, and its totals as lines of JSON.
    signals: int
    totals: int
    #: The pipe that tells the command to end its call. It carries the number of the signal that
    #: the user sent, or 0 if the time limit has passed.
    alerts: int
    _silence: calls.HangDetector = field(default_factory=calls.HangDetector)
    #: The time and the number of each signal to stop.
    _stop_signals: list[tuple[float, int]] = field(default_factory=list)
    _partial_line: bytes = b""
    _latest_totals: bytes = b""

    def run(self) -> None:
        """Watch the command until it has ended."""
        while self._poll():
            if not self._must_end_call():
                continue
            number = self._stop_signals[0][1] if self._stop_signals else 0
            os.write(self.alerts, bytes([number]))
            events, deadline = calls.activity[calls.EVENTS], time.monotonic() + _SECONDS_TO_ANSWER
            while time.monotonic() < deadline:
                if not self._poll():
                    return
            if calls.activity[calls.EVENTS] == events:  # No thread of the command can run.
                error = calls.hang_error("the model or a plugin", number)
                report_directly(error, self._latest_totals, 1)
                os.kill(self.command_pid, signal.SIGKILL)
                return

    def _must_end_call(self) -> bool:
        """Return whether the command's current call must be ended.

        Any call is ended shortly after a second signal to stop. A hung call is ended after the
        first signal, or once the time limit has passed.
        """
        now, times = time.monotonic(), [received for received, _ in self._stop_signals]
        repeats = [received for received in times if received > times[0] + _SAME_SIGNAL_SECONDS]
        if repeats and now > repeats[0] + GRACE_SECONDS:
            return calls.activity[calls.STATE] != calls.IDLE
        return self._silence.is_hang and (bool(times) or now > calls.activity[calls.DEADLINE])

    def _poll(self) -> bool:
        """Wait briefly for news from the command, and return whether the command still runs."""
        readable, _, _ = select.select([self.signals, self.totals], [], [], _POLL_SECONDS)
        for pipe in readable:
            if not (data := os.read(pipe, 2**16)):
                return False
            if pipe == self.signals:
                numbers = (number for number in data if number in stop_signals())
                self._stop_signals += [(time.monotonic(), number) for number in numbers]
            else:
                *lines, self._partial_line = (self._partial_line + data).split(b"\n")
                if lines:
                    self._latest_totals = lines[-1] + b"\n"
        self._silence.poll(calls.activity, self.command_pid)
        return os.getppid() == self.command_pid
