"""A small process that sees when the command hangs, even in native code that holds the GIL."""

import os
import select
import signal
import time
from contextlib import suppress
from dataclasses import dataclass, field

from fuzzcore.campaign.signals import GRACE_SECONDS, stop_signals
from fuzzcore.errors import RunError, escape_controls
from fuzzcore.target import calls
from fuzzcore.target.calls import Silence

_LOOK_SECONDS = 0.1
#: `timeout` sends one signal twice: to the process, and then to its group.
_ECHO_SECONDS = 0.05
_SECONDS_TO_ANSWER = 3.0
_SHOW_CURSOR = b"\x1b[?25h"


def report_directly(error: RunError, totals: bytes, stdout: int) -> None:
    """Print the error and the JSON totals past Python's streams, which a hung call may hold."""
    text = "error: " + "\n  ".join(map(escape_controls, str(error).split("\n"))) + "\n"
    for descriptor, data in ((2, text.encode()), (stdout, totals)):
        with suppress(OSError), open(descriptor, "wb", closefd=False) as stream:
            stream.write(_SHOW_CURSOR * stream.isatty() + data)


@dataclass
class Watchdog:
    """It runs in a fork of the command, with which it shares `calls.activity`."""

    command: int
    #: Pipes: the command's signals, and its latest totals as lines of JSON.
    signals: int
    totals: int
    #: A pipe that tells the command to end its call: a signal's number, or 0 for the time limit.
    orders: int
    _silence: Silence = field(default_factory=Silence)
    _received: list[tuple[float, int]] = field(default_factory=list)
    _unfinished: bytes = b""
    _latest: bytes = b""

    def run(self) -> None:
        """Returns when the command has ended."""
        while self._look():
            if not self._must_end():
                continue
            number = self._received[0][1] if self._received else 0
            os.write(self.orders, bytes([number]))
            events, until = calls.activity[calls.EVENTS], time.monotonic() + _SECONDS_TO_ANSWER
            while time.monotonic() < until:
                if not self._look():
                    return
            if calls.activity[calls.EVENTS] == events:  # none of its threads can run
                report_directly(calls.hang_error("the model or a plugin", number), self._latest, 1)
                os.kill(self.command, signal.SIGKILL)
                return

    def _must_end(self) -> bool:
        now, times = time.monotonic(), [at for at, _ in self._received]
        if any(times[0] + _ECHO_SECONDS < at < now - GRACE_SECONDS for at in times):
            return calls.activity[calls.STATE] != calls.IDLE
        return self._silence.is_hang and bool(times or now > calls.activity[calls.DEADLINE])

    def _look(self) -> bool:
        """Whether the command still runs."""
        for pipe in select.select([self.signals, self.totals], [], [], _LOOK_SECONDS)[0]:
            if not (data := os.read(pipe, 2**16)):
                return False
            if pipe == self.signals:
                self._received += [(time.monotonic(), n) for n in data if n in stop_signals()]
            else:
                *lines, self._unfinished = (self._unfinished + data).split(b"\n")
                self._latest = lines[-1] + b"\n" if lines else self._latest
        self._silence.look(calls.activity, self.command)
        return os.getppid() == self.command
