"""The command's guard against a model that hangs, or that ends the process with exit code 0.

The supervisor forks a watchdog process, which watches the calls into models and plugins. Being a
separate process, it notices a hang even in native code that holds the GIL. A hung call is ended in
up to three steps:

1. The watchdog alerts a thread of the supervisor, which raises an error inside the call. The
   campaign then saves itself as usual.
2. If the call still does not end, that thread saves what it can and ends the process.
3. If that thread cannot run, because the call holds the GIL, the watchdog kills the process.

All this changes the whole process, so only the command uses it, and never the library.
"""

import atexit
import ctypes
import json
import math
import mmap
import os
import platform
import select
import signal
import sys
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NoReturn

from fuzzcore.errors import RunError
from fuzzcore.registry.hooks import hookimpl
from fuzzcore.report.format import diagnostic
from fuzzcore.target import calls
from fuzzcore.target.process import GRACE_SECONDS, stop_signals

if TYPE_CHECKING:  # Importing NumPy would slow --help.
    from fuzzcore.corpus.summary import Summary

#: The time that a hung call gets to end after the error was raised in it.
_SECONDS_TO_UNWIND = 1.5
_POLL_SECONDS = 0.1
#: Signals this close together count as one. `timeout` signals the process, and then its group.
_SAME_SIGNAL_SECONDS = 0.05
#: The time that the command gets to react to an alert before it is killed.
_SECONDS_TO_ANSWER = 3.0
_SHOW_CURSOR = b"\x1b[?25h"
#: The real `os._exit`, which `Supervisor.start` replaces.
_exit_now = os._exit


class Supervisor:
    """Guards the command's process. It does nothing until `start` is called."""

    def __init__(self) -> None:
        #: The supervised process. A process that the model forks has another id.
        self._pid: int | None = None
        #: The latest totals, as a line of JSON.
        self._totals = b""
        #: The error with which a hung call is being ended.
        self._error: RunError | None = None
        #: Set once the command has finished.
        self._exit_code: int | None = None

    def start(self) -> None:
        """Begin supervising. This forks, so call it in the main thread, before importing torch."""
        if not hasattr(os, "fork"):
            return
        self._pid, self._stdout, self._calls = os.getpid(), os.dup(1), calls.open_calls()
        calls.share_activity(mmap.mmap(-1, calls.ACTIVITY_BYTES))
        calls.set_deadline(math.inf)
        alerts = self._fork_watchdog()
        signal.signal(signal.SIGURG, self._raise_in_call)
        threading.Thread(target=self._handle_alerts, args=[alerts], daemon=True).start()
        self._guard_exits()

    def finish(self, code: int) -> None:
        """Record the exit code. Call this once the command has printed everything.

        If a call has hung, this also flushes the output and ends the process at once.
        """
        if self._pid != os.getpid():
            return
        self._exit_code = code
        if self._error:  # A normal exit would wait for the threads of the hung model.
            for stream in (sys.stdout, sys.stderr):
                with suppress(OSError):
                    stream.flush()
            self._exit(code)

    @hookimpl
    def fuzzcore_progress(self, summary: "Summary") -> None:
        """Keep the totals, here and in the watchdog, so that --json can print them after a hang."""
        if self._pid:
            totals = summary.as_dict() | {"stopped": "error"}
            self._totals = json.dumps(totals, allow_nan=False).encode() + b"\n"
            with suppress(OSError), open(self._totals_pipe, "wb", closefd=False) as pipe:
                pipe.write(self._totals)

    def _fork_watchdog(self) -> int:
        """Start the watchdog process, and return the pipe from which its alerts are read."""
        read_signals, write_signals = os.pipe()
        read_totals, self._totals_pipe = os.pipe()
        read_alerts, write_alerts = os.pipe()
        command_pid = os.getpid()
        self._watchdog_pid = os.fork()
        if self._watchdog_pid == 0:  # This branch is the watchdog's process, and never returns.
            try:
                for number in stop_signals():
                    signal.signal(number, signal.SIG_IGN)
                for descriptor in (write_signals, self._totals_pipe, read_alerts):
                    os.close(descriptor)
                _Watchdog(command_pid, read_signals, read_totals, write_alerts).run()
            finally:
                _exit_now(0)
        for descriptor in (read_signals, read_totals, write_alerts):
            os.close(descriptor)
        # Python writes each signal's number to this pipe, even while a call holds the GIL.
        os.set_blocking(write_signals, False)
        signal.set_wakeup_fd(write_signals, warn_on_full_buffer=False)
        os.register_at_fork(after_in_child=_leave_supervision)
        atexit.register(self._stop_watchdog)
        return read_alerts

    def _stop_watchdog(self) -> None:
        if self._pid == os.getpid():
            with suppress(OSError, ValueError):  # ValueError is raised outside the main thread.
                os.kill(self._watchdog_pid, signal.SIGKILL)
                os.waitpid(self._watchdog_pid, 0)
                signal.set_wakeup_fd(-1)

    def _handle_alerts(self, alerts: int) -> None:
        """On each alert, raise an error in the hung call. If it still hangs, save and exit."""
        while alert := os.read(alerts, 1):
            calls.note_progress()  # This shows the watchdog that this thread can still run.
            if hung := list(self._calls):
                self._error = calls.hang_error(hung[-1].role, alert[0])
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGURG)
                time.sleep(_SECONDS_TO_UNWIND)
                if hung[0] in self._calls:
                    self._save_and_exit(self._error)

    def _raise_in_call(self, number: int, frame: object) -> None:
        """Handle SIGURG: raise the hang's error in the main thread, where the hung call runs."""
        if self._error and self._calls:
            raise calls.abort(self._error)

    def _save_and_exit(self, error: RunError) -> NoReturn:
        """Save what can be saved, report the error, and end the process without unwinding."""
        try:
            for save in calls.emergency_saves:
                save()
        finally:
            _report_directly(error, self._totals, self._stdout)
            self._exit(error.exit_code)

    def _exit(self, code: int) -> NoReturn:
        self._stop_watchdog()
        _exit_now(code)

    def _guard_exits(self) -> None:
        """Keep `os._exit` and C's `exit` from ending an unfinished command with exit code 0.

        They raise no exception that could be caught, so they are intercepted: the campaign is
        saved, and the command ends with an error. C's `exit` is intercepted only with glibc.
        """

        def check(call: str, code: int) -> None:
            if code % 256 == 0 and self._pid == os.getpid():
                if self._exit_code is not None:
                    self._exit(self._exit_code)
                self._save_and_exit(calls.exit_error("the model or a plugin", f"{call}({code})"))

        def guarded_exit(status: int) -> NoReturn:
            check("os._exit", status)
            _exit_now(status)

        os._exit = guarded_exit
        if platform.libc_ver()[0] == "glibc":
            libc, is_removing = ctypes.CDLL(None), threading.Event()

            def on_exit(argument: object, status: int) -> None:
                if not is_removing.is_set():
                    check("exit", status)

            callback = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int)(on_exit)

            def remove() -> None:
                """Unregister the callback before Python ends. That calls it, so disarm it first."""
                is_removing.set()
                libc["__cxa_finalize"](callback)

            libc["__cxa_atexit"](callback, None, callback)
            atexit.register(remove)


def _leave_supervision() -> None:
    """In a process that the model forked, stop passing calls and signals to the watchdog."""
    signal.set_wakeup_fd(-1)
    calls.share_activity(bytearray(calls.ACTIVITY_BYTES))


def _report_directly(error: RunError, totals: bytes, stdout: int) -> None:
    """Write the error and the JSON totals to file descriptors.

    Python's streams are avoided, because the hung call may hold their locks.
    """
    message = f"{diagnostic('error', str(error))}\n".encode()
    for descriptor, data in ((2, message), (stdout, totals)):
        with suppress(OSError), open(descriptor, "wb", closefd=False) as stream:
            # The live view has hidden the cursor, and will not get to show it again.
            stream.write(_SHOW_CURSOR + data if stream.isatty() else data)


@dataclass
class _Watchdog:
    """The watchdog process. It detects hangs from `calls.activity`, which the command shares."""

    command_pid: int
    #: The pipes that carry the command's signal numbers, and its totals as lines of JSON.
    signals: int
    totals: int
    #: The pipe that tells the command to end its call. It carries the number of the signal that
    #: the user sent, or 0 if the time limit has passed.
    alerts: int
    _silence: calls.HangDetector = field(default_factory=calls.HangDetector)
    #: The time and the number of each stop signal, such as SIGINT, that the command has received.
    _stop_signals: list[tuple[float, int]] = field(default_factory=list)
    _partial_line: bytes = b""
    _latest_totals: bytes = b""

    def run(self) -> None:
        """Watch the command until it ends. Alert it to a hang, and kill it if it cannot react."""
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
                _report_directly(error, self._latest_totals, 1)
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
        """Wait briefly for the command's signals and totals, and update the hang detector.

        Return whether the command is still running.
        """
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


supervisor = Supervisor()
