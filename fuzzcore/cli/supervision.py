"""The command's guard against a model that hangs, or that ends the process with exit code 0.

It changes the whole process, and may end it, so the library never uses it.
"""

import atexit
import ctypes
import json
import math
import mmap
import os
import platform
import signal
import sys
import threading
import time
from contextlib import suppress
from typing import TYPE_CHECKING, NoReturn

from fuzzcore.campaign.signals import stop_signals
from fuzzcore.cli.watchdog import Watchdog, report_directly
from fuzzcore.errors import RunError
from fuzzcore.registry.hooks import hookimpl
from fuzzcore.target import calls

if TYPE_CHECKING:  # so that --help is quick
    from fuzzcore.corpus.summary import Summary

_SECONDS_TO_UNWIND = 1.5
_exit_now = os._exit


class Supervisor:
    """It does nothing until it is started."""

    def __init__(self) -> None:
        self._pid: int | None = None
        self._totals = b""
        #: Why the watchdog has ordered the present call to end.
        self._error: RunError | None = None
        self._exit_code: int | None = None

    def start(self) -> None:
        """Call it in the main thread, before torch is imported: it forks."""
        if not hasattr(os, "fork"):
            return
        self._pid, self._stdout, self._calls = os.getpid(), os.dup(1), calls.open_calls()
        calls.share_activity(mmap.mmap(-1, calls.ACTIVITY_BYTES))
        calls.set_deadline(math.inf)
        orders = self._fork_watchdog()
        signal.signal(signal.SIGURG, self._end_call)
        threading.Thread(target=self._obey, args=[orders], daemon=True).start()
        self._guard_exits()

    def finish(self, code: int) -> None:
        """Call it when the command has said all that it has to say."""
        if self._pid != os.getpid():
            return
        self._exit_code = code
        if self._error:  # Python would wait for the threads of a hung model
            for stream in (sys.stdout, sys.stderr):
                with suppress(OSError):
                    stream.flush()
            self._exit(code)

    @hookimpl
    def fuzzcore_progress(self, summary: "Summary") -> None:
        """Keep what --json must print if the campaign cannot end by itself."""
        if self._pid:
            totals = summary.as_dict() | {"stopped": "error"}
            self._totals = json.dumps(totals, allow_nan=False).encode() + b"\n"
            with suppress(OSError), open(self._totals_pipe, "wb", closefd=False) as pipe:
                pipe.write(self._totals)

    def _fork_watchdog(self) -> int:
        """Returns the pipe of its orders."""
        (signals, wakeup), (totals, self._totals_pipe) = os.pipe(), os.pipe()
        (orders, ordering), command = os.pipe(), os.getpid()
        if not (watchdog := os.fork()):
            try:
                for number in stop_signals():
                    signal.signal(number, signal.SIG_IGN)
                for descriptor in (wakeup, self._totals_pipe, orders):
                    os.close(descriptor)
                Watchdog(command, signals, totals, ordering).run()
            finally:
                _exit_now(0)
        self._watchdog = watchdog
        for descriptor in (signals, totals, ordering):
            os.close(descriptor)
        os.set_blocking(wakeup, False)
        signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
        os.register_at_fork(after_in_child=_leave_supervision)
        atexit.register(self._stop_watchdog)
        return orders

    def _stop_watchdog(self) -> None:
        if self._pid == os.getpid():
            with suppress(OSError, ValueError):  # ValueError: this is not the main thread
                os.kill(self._watchdog, signal.SIGKILL)
                os.waitpid(self._watchdog, 0)
                signal.set_wakeup_fd(-1)

    def _obey(self, orders: int) -> None:
        """Raise in the hung call, so that the run saves. If the call goes on, end the process."""
        while order := os.read(orders, 1):
            calls.note_progress()  # tells the watchdog that this thread can run
            if hung := list(self._calls):
                self._error = calls.hang_error(hung[-1].role, order[0])
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGURG)
                time.sleep(_SECONDS_TO_UNWIND)
                if hung[0] in self._calls:
                    self._end(self._error)

    def _end_call(self, number: int, frame: object) -> None:
        if self._error and self._calls:
            raise calls.abort(self._error)

    def _end(self, error: RunError) -> NoReturn:
        try:
            for save in calls.emergency_saves:
                save()
        finally:
            report_directly(error, self._totals, self._stdout)
            self._exit(error.exit_code)

    def _exit(self, code: int) -> NoReturn:
        self._stop_watchdog()
        _exit_now(code)

    def _guard_exits(self) -> None:
        """`os._exit` and C's `exit` raise nothing that could be caught."""

        def check(call: str, code: int) -> None:
            if code % 256 == 0 and self._pid == os.getpid():
                if self._exit_code is not None:
                    self._exit(self._exit_code)
                self._end(calls.exit_error("the model or a plugin", f"{call}({code})"))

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
                """The callback must not outlive the interpreter. Removing it also calls it."""
                is_removing.set()
                libc["__cxa_finalize"](callback)

            libc["__cxa_atexit"](callback, None, callback)
            atexit.register(remove)


def _leave_supervision() -> None:
    """The calls and signals of a process that the model forks are not the command's."""
    signal.set_wakeup_fd(-1)
    calls.share_activity(bytearray(calls.ACTIVITY_BYTES))


supervisor = Supervisor()
