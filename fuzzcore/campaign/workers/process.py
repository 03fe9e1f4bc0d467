"""A worker on this machine, as an executor. Run as a program, this file is that worker.

The standard library's pool would run the user's script again in each worker, and can neither kill
one nor keep a task with the worker that has its state.
"""

import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, Executor, Future, ThreadPoolExecutor
from contextlib import suppress
from importlib import import_module
from typing import Any, TypeVar

T = TypeVar("T")

_SECONDS_BETWEEN_LOOKS = 0.2


class Process(Executor):
    """If the worker dies, its task raises BrokenExecutor, and the next starts another."""

    def __init__(self, module: str) -> None:
        """It imports `module` at once, and not only when the first task comes."""
        self._module, self._calls = module, ThreadPoolExecutor(1)
        self._child, self._is_closed = self._started(), False
        self._changing = threading.Lock()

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
        command = [sys.executable, "-P", "-m", __name__, self._module, str(os.getpid())]
        paths = {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
        pipe = subprocess.PIPE
        return subprocess.Popen(command, stdin=pipe, stdout=pipe, env=os.environ | paths)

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
            raise BrokenExecutor(f"process {self._child.pid} ended {how}") from None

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


def _serve(module: str, parent: int) -> None:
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
    _serve(sys.argv[1], int(sys.argv[2]))
