"""Where workers come from: processes on this machine, or a Dask cluster."""

import logging
import os
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Executor
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

from fuzzcore.errors import InputError, RunError, describe
from fuzzcore.settings.declarations import Settings
from fuzzcore.target.torch_state import usable_cores
from fuzzcore.workers.local import WorkerProcess
from fuzzcore.workers.worker import pickle_settings

#: How long a Dask scheduler may take to answer.
_TIMEOUT_SECONDS = 10
#: How often the scheduler is asked for its workers.
_REFRESH_SECONDS = 2


class Worker(NamedTuple):
    """A process that can run slices, which are stretches of about a second of fuzzing."""

    executor: Executor
    #: The number of threads that torch gets there, unless --threads is given.
    threads: int


#: A function that returns the current workers by name. It raises `RunError` if the cluster's
#: scheduler has gone.
WorkerPool = Callable[[], Mapping[str, Worker]]


class _Cluster:
    """A connection to a Dask scheduler, given by its address or by its scheduler file."""

    def __init__(self, client_type: Any, address: str, max_workers: int | None) -> None:
        self._address, self._max_workers = address, max_workers
        self._workers: dict[str, Worker] = {}
        self._refreshed_at = -float("inf")
        is_file = address.lower().endswith(".json")
        try:
            if is_file:
                _wait_for_file(address)
            self._client = client_type(
                **{"scheduler_file" if is_file else "address": address},
                timeout=_TIMEOUT_SECONDS,
                set_as_default=False,
            )
        except (OSError, ValueError, RuntimeError) as error:
            raise InputError(
                f"no Dask scheduler answers at {address}. {describe(error)}",
                "Start one with `dask scheduler`, and pass the address that it prints, such as "
                "tcp://HOST:8786, or its --scheduler-file.",
            ) from error

    def workers(self) -> Mapping[str, Worker]:
        """Return the current workers by name. This is the cluster's `WorkerPool`."""
        try:
            if self._client.status != "running":
                raise OSError
            if time.monotonic() - self._refreshed_at > _REFRESH_SECONDS:
                self._refresh()
        except Exception as error:  # Its type depends on when the scheduler went away.
            raise RunError(
                f"the Dask scheduler at {self._address} has gone away.",
                "All but the last second is saved. Go on with `fuzzcore resume`, "
                "with or without --cluster.",
            ) from error
        return self._workers

    def _refresh(self) -> None:
        """Ask the scheduler for its workers. If --workers allows fewer, prefer those in use."""
        threads = self._client.nthreads(callback_timeout=_TIMEOUT_SECONDS)
        names = sorted(threads, key=lambda name: (name not in self._workers, name))
        # A task goes to the worker that has its engine, or to another if that worker has gone.
        executor = partial(self._client.get_executor, pure=False, allow_other_workers=True)
        self._workers = {
            name: self._workers.get(name) or Worker(executor(workers=[name]), threads[name])
            for name in names[: self._max_workers]
        }
        self._refreshed_at = time.monotonic()

    def close(self) -> None:
        with suppress(Exception):
            self._client.close(timeout=2)


def _wait_for_file(path: str) -> None:
    """Raise unless a scheduler file appears soon. Dask would wait for it for ever."""
    deadline = time.monotonic() + 3 * _TIMEOUT_SECONDS
    while not os.path.exists(path):  # noqa: PTH110
        if time.monotonic() > deadline:
            raise FileNotFoundError("there is no such file")
        time.sleep(0.2)


def _restore_on_exit(stack: ExitStack, name: str) -> logging.Logger:
    """Return the logger `name`, and have `stack` restore its level and handlers on closing."""
    logger = logging.getLogger(name)
    stack.callback(logger.setLevel, logger.level)
    stack.callback(vars(logger).update, handlers=list(logger.handlers), propagate=logger.propagate)
    return logger


def _import_dask_client(stack: ExitStack) -> Any:
    """Return Dask's `Client` class, and silence Dask's log until `stack` closes.

    fuzzcore reports Dask's errors in its own words.
    """
    # Importing Dask configures these loggers, which the host program may use too.
    for name in ("bokeh", "tornado", "tornado.application"):
        _restore_on_exit(stack, name)
    try:
        from distributed import Client
    except ImportError as error:
        raise InputError(
            "--cluster needs Dask distributed.", "Run: pip install 'fuzzcore[cluster]'"
        ) from error
    stack.enter_context(warnings.catch_warnings())
    warnings.filterwarnings("ignore", "Sending large graph")
    for name in ("distributed", "distributed.client", "tornado.application"):
        _restore_on_exit(stack, name).setLevel(logging.CRITICAL)
    return Client


@contextmanager
def open_pool(settings: Settings) -> Iterator[WorkerPool]:
    """Connect to the cluster of --cluster, or else start the processes of --workers."""
    pickle_settings(settings)  # Refuse unpicklable settings before a corpus is created.
    with ExitStack() as stack:
        if settings.cluster:
            cluster = _Cluster(_import_dask_client(stack), settings.cluster, settings.workers)
            yield stack.enter_context(closing(cluster)).workers
        else:
            count = settings.workers or 1
            threads = max(1, usable_cores() // count)
            workers = {
                str(number): Worker(stack.enter_context(WorkerProcess()), threads)
                for number in range(count)
            }
            yield lambda: workers
