"""A worker process on this machine, as an executor. Run as a program, this file is that worker.

The standard library's process pool would run the user's script again in each worker. It can
neither kill a worker, nor keep a task with the worker that has its engine.

A loky executor with one worker solves those three problems, but not the rest. Hang detection needs
the worker's pid and shared memory, and loky offers neither. Loky gives a dead worker's exit
code only within a message, and we must tell `exit(0)` from a crash. And if psutil is installed,
loky replaces a worker whose memory has grown by 300 MB, which happens as a campaign's queue fills.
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
from typing import Any

from fuzzcore.target import calls
from fuzzcore.target.process import keep_freed_memory, stop_signals

_PARENT_POLL_SECONDS = 0.2
#: The option of Linux's `prctl` that sends a process a signal when its parent dies.
_PR_SET_PDEATHSIG = 1


class WorkerExited(BrokenExecutor):
    """The worker ended with exit code 0 within a task, which only the user's code can cause."""


class WorkerProcess(Executor):
    """An executor with one process, which gets its tasks through a pipe and runs them in turn.

    If the process dies, its task raises `BrokenExecutor`, and the next task starts a new process.
    """

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1)
        #: Keeps a restart from racing with `shutdown`.
        self._lock = threading.Lock()
        self._is_closed = False
        self._start()

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        return self._thread.submit(self._run_task, (function, args, kwargs))

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Kill the process at once. A worker has nothing to save."""
        with self._lock:
            self._is_closed = True
            self.child.kill()
        self._thread.shutdown(cancel_futures=True)
        self._reap()

    def _start(self) -> None:
        with tempfile.TemporaryFile(buffering=0) as file:
            file.write(bytes(calls.ACTIVITY_BYTES))
            shared = [file.fileno()] if os.name == "posix" else []
            #: The worker's `calls.activity`, or None on a system that cannot pass on an open file.
            self.activity = memoryview(mmap.mmap(file.fileno(), 0)).cast("d") if shared else None
            self.child: subprocess.Popen[bytes] = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(os.getpid()), *map(str, shared)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
                pass_fds=shared,
            )

    def _run_task(self, task: object) -> Any:
        """Send a task to the process, which is restarted if it has died, and return the result."""
        with self._lock:
            if self.child.returncode is not None and not self._is_closed:
                self._start()
        assert self.child.stdin
        assert self.child.stdout
        try:
            pickle.dump(task, self.child.stdin)
            self.child.stdin.flush()
            return pickle.load(self.child.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            code = self._reap()
            how = f"by {signal.Signals(-code).name}" if code < 0 else f"with exit code {code}"
            error_type = BrokenExecutor if code else WorkerExited
            raise error_type(f"process {self.child.pid} ended {how}") from None

    def _reap(self) -> int:
        """Give the process a second to end, then kill it, and return its exit code."""
        with suppress(subprocess.TimeoutExpired):
            self.child.wait(1)
        self.child.kill()
        for pipe in filter(None, (self.child.stdin, self.child.stdout)):
            with suppress(OSError):
                pipe.close()
        return self.child.wait()


def _exit_with_parent(parent_pid: int) -> None:
    while os.getppid() == parent_pid:
        time.sleep(_PARENT_POLL_SECONDS)
    os._exit(0)


def _serve(parent_pid: int, activity_file: int | None = None) -> None:
    """Run the tasks that arrive on standard input, until the coordinator goes away."""
    keep_freed_memory()
    if activity_file is not None:
        calls.share_activity(mmap.mmap(activity_file, 0))
    if sys.platform == "linux":  # `_exit_with_parent` cannot run while a hung model holds the GIL.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    # A terminal or a job scheduler signals every process, but only the coordinator should react.
    for number in stop_signals():
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, args=[parent_pid], daemon=True).start()
    # The pipes move to new descriptors, so that a model that reads or prints cannot disturb them.
    tasks, results = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    # This imports torch while the coordinator is still starting, and not with the first task.
    import fuzzcore.workers.worker  # noqa: F401

    with suppress(EOFError, BrokenPipeError, pickle.UnpicklingError):
        while True:
            function, args, kwargs = pickle.load(tasks)
            pickle.dump(function(*args, **kwargs), results)
            results.flush()
    os._exit(0)


if __name__ == "__main__":
    _serve(*map(int, sys.argv[1:]))
