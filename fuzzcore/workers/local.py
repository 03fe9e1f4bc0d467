"""A worker on this machine, as an executor. Run as a program, this file is that worker.

The standard library's pool would run the user's script again in each worker, and can neither kill
one nor keep a task with the worker that has its state.
"""

import ctypes
import mmap
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, Executor, Future, ThreadPoolExecutor
from contextlib import suppress
from importlib import import_module
from typing import Any, TypeVar

from fuzzcore.target import calls
from fuzzcore.target.process import keep_freed_memory

T = TypeVar("T")

_SECONDS_BETWEEN_LOOKS = 0.2
_PR_SET_PDEATHSIG = 1


class Exited(BrokenExecutor):
    """The worker ended with exit code 0 within a task, which only the user's code can cause."""


class Process(Executor):
    """If the worker dies, its task raises BrokenExecutor, and the next starts another."""

    def __init__(self, module: str) -> None:
        """It imports `module` at once, and not only when the first task comes."""
        self._module, self._calls = module, ThreadPoolExecutor(1)
        self._child, self._is_closed = self._started(), False
        self._changing = threading.Lock()

    @property
    def pid(self) -> int:
        return self._child.pid

    def submit(self, function: Callable[..., T], /, *arguments: Any, **keywords: Any) -> Future[T]:
        return self._calls.submit(self._call, (function, arguments, keywords))

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """At once: a worker holds nothing that is not lost with its task anyway."""
        with self._changing:
            self._is_closed = True
            self._child.kill()
        self._calls.shutdown(cancel_futures=True)
        self._ended()

    def _started(self) -> "subprocess.Popen[bytes]":
        paths = {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
        with tempfile.TemporaryFile(buffering=0) as file:
            file.write(bytes(calls.ACTIVITY_BYTES))
            shared = [file.fileno()] if os.name == "posix" else []
            #: The worker's `calls.activity`, where the system can share it.
            self.activity = memoryview(mmap.mmap(file.fileno(), 0)).cast("d") if shared else None
            arguments = self._module, *map(str, (os.getpid(), *shared))
            return subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, *arguments],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=os.environ | paths,
                pass_fds=shared,
            )

    def _call(self, task: object) -> Any:
        with self._changing:
            if self._child.returncode is not None and not self._is_closed:
                self._child = self._started()
        assert self._child.stdin
        assert self._child.stdout
        try:
            pickle.dump(task, self._child.stdin)
            self._child.stdin.flush()
            return pickle.load(self._child.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            code = self._ended()
            how = f"by {signal.Signals(-code).name}" if code < 0 else f"with exit code {code}"
            kind = BrokenExecutor if code else Exited
            raise kind(f"process {self._child.pid} ended {how}") from None

    def _ended(self) -> int:
        with suppress(subprocess.TimeoutExpired):
            self._child.wait(1)
        self._child.kill()
        for pipe in filter(None, (self._child.stdin, self._child.stdout)):
            with suppress(OSError):
                pipe.close()
        return self._child.wait()


def _end_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(_SECONDS_BETWEEN_LOOKS)
    os._exit(0)


def _serve(module: str, parent: int, activity: int | None = None) -> None:
    keep_freed_memory()
    if activity is not None:
        calls.share_activity(mmap.mmap(activity, 0))
    if sys.platform == "linux":  # `_end_with` cannot run while a hung model holds the GIL
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    # A terminal and a job scheduler signal every process. The writer decides what then happens.
    for name in ("SIGINT", "SIGTERM", "SIGHUP"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)
    threading.Thread(target=_end_with, args=[parent], daemon=True).start()
    tasks, results = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # for what a model prints
    import_module(module)
    with suppress(EOFError, BrokenPipeError, pickle.UnpicklingError):
        while True:
            function, arguments, keywords = pickle.load(tasks)
            pickle.dump(function(*arguments, **keywords), results)
            results.flush()
    os._exit(0)


if __name__ == "__main__":
    _serve(sys.argv[1], *map(int, sys.argv[2:]))
