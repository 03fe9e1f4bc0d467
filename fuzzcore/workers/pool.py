"""Where workers come from: processes on this machine, or a Dask cluster."""

import logging
import os
import time
import warnings
from collections.abc import Iterator, Mapping
from concurrent.futures import Executor
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple, Protocol

from fuzzcore.campaign.settings import Settings
from fuzzcore.errors import InputError, RunError, describe
from fuzzcore.target.torch_state import usable_cores
from fuzzcore.workers import worker
from fuzzcore.workers.local import Process
from fuzzcore.workers.worker import code_of

_PATIENCE_SECONDS = 10
_SECONDS_BETWEEN_COUNTS = 2


class Worker(NamedTuple):
    executor: Executor
    #: Unless --threads says otherwise.
    threads: int


class WorkerPool(Protocol):
    def workers(self) -> Mapping[str, Worker]:
        """By name, as of now. Raises RunError if there will be no more."""


class _Local(NamedTuple):
    processes: dict[str, Worker]

    def workers(self) -> Mapping[str, Worker]:
        return self.processes


class _Cluster:
    def __init__(self, address: str, most: int | None) -> None:
        import distributed

        is_file = address.lower().endswith(".json")
        try:
            self._client: Any = distributed.Client(
                **{"scheduler_file" if is_file else "address": _existing(address, is_file)},
                timeout=_PATIENCE_SECONDS,
                set_as_default=False,
            )
        except (OSError, ValueError, RuntimeError) as error:
            raise InputError(
                f"no Dask scheduler answers at {address}. {describe(error)}",
                "Start one with `dask scheduler`, and pass the address that it prints, such as "
                "tcp://HOST:8786, or its --scheduler-file.",
            ) from error
        self._address, self._most, self._counted_at = address, most, -float("inf")
        self._workers: dict[str, Worker] = {}

    def workers(self) -> Mapping[str, Worker]:
        try:
            if self._client.status != "running":
                raise OSError
            if time.monotonic() - self._counted_at > _SECONDS_BETWEEN_COUNTS:
                self._count()
        except Exception as error:  # its type depends on the moment
            raise RunError(
                f"the Dask scheduler at {self._address} has gone away.",
                "All but the last second is saved. Go on with `fuzzcore resume`, "
                "with or without --cluster.",
            ) from error
        return self._workers

    def _count(self) -> None:
        threads = self._client.nthreads(callback_timeout=_PATIENCE_SECONDS)
        names = sorted(threads, key=lambda name: (name not in self._workers, name))[: self._most]
        self._workers = {
            name: self._workers.get(name) or Worker(self._executor(name), threads[name])
            for name in names
        }
        self._counted_at = time.monotonic()

    def _executor(self, name: str) -> Executor:
        """A task goes where its state is, if that worker is still there."""
        options = {"pure": False, "workers": [name], "allow_other_workers": True}
        executor: Executor = self._client.get_executor(**options)
        return executor

    def close(self) -> None:
        with suppress(Exception):
            self._client.close(timeout=2)


def _existing(address: str, is_file: bool) -> str:
    """Dask would wait for a scheduler's file for ever."""
    until = time.monotonic() + 3 * _PATIENCE_SECONDS
    while is_file and not os.path.exists(address):  # noqa: PTH110
        if time.monotonic() > until:
            raise FileNotFoundError("there is no such file")
        time.sleep(0.2)
    return address


@contextmanager
def _dask_silenced() -> Iterator[None]:
    """What goes wrong is told once, in our words."""
    try:
        import distributed  # noqa: F401 (its import sets the levels of its loggers)
    except ImportError as error:
        raise InputError(
            "--cluster needs Dask distributed.", "Run: pip install 'fuzzcore[cluster]'"
        ) from error
    with warnings.catch_warnings(), ExitStack() as stack:
        warnings.filterwarnings("ignore", "Sending large graph")
        for name in ("distributed", "distributed.client", "tornado.application"):
            logger = logging.getLogger(name)
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.CRITICAL)
        yield


@contextmanager
def open_pool(settings: Settings) -> Iterator[WorkerPool | None]:
    """None if the campaign runs in this process."""
    count = settings.workers or 1
    if not settings.cluster and count == 1:
        yield None
        return
    code_of(settings)  # refuses what cannot be sent
    with ExitStack() as stack:
        if settings.cluster:
            stack.enter_context(_dask_silenced())
            cluster = _Cluster(settings.cluster, settings.workers)
            stack.callback(cluster.close)
            yield cluster
        else:
            processes = [stack.enter_context(Process(worker.__name__)) for _ in range(count)]
            threads = max(1, usable_cores() // count)
            yield _Local({str(n): Worker(each, threads) for n, each in enumerate(processes)})
