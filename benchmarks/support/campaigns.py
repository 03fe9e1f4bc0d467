"""Running a campaign only to measure it."""

import resource
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from multiprocessing import get_context
from pathlib import Path
from typing import Any, TypeVar

import fuzzcore

T = TypeVar("T")

#: The `fuzzcore` command of this environment.
COMMAND = (sys.executable, "-m", "fuzzcore")


@contextmanager
def temporary_corpus() -> Iterator[Path]:
    """Yield a path for a new corpus, which is deleted afterwards."""
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder, "corpus")


def run_campaign(**settings: Any) -> fuzzcore.Summary:
    """Run a campaign, delete its corpus, and return its totals."""
    with temporary_corpus() as corpus:
        return fuzzcore.run(corpus=corpus, **settings)


def megabytes(max_rss: int) -> float:
    """Convert `ru_maxrss`, which macOS counts in bytes and Linux in KiB."""
    return max_rss * (1 if sys.platform == "darwin" else 1024) / 1e6


def with_peak_memory(function: Callable[[], T]) -> tuple[T, float]:
    """Call `function` in a new process. Return its result, and that process's peak memory in MB."""
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        result = process.submit(function).result()
        usage = process.submit(resource.getrusage, resource.RUSAGE_SELF).result()
    return result, megabytes(usage.ru_maxrss)
