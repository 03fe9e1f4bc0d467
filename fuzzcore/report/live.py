"""Showing a campaign while it runs."""

import sys
import time
from collections import deque
from pathlib import Path
from typing import TYPE_CHECKING

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table

from fuzzcore.registry.hooks import hookimpl
from fuzzcore.report.dashboard import dashboard, print_line
from fuzzcore.report.format import progress_line, speed

if TYPE_CHECKING:  # so that --help is quick
    from fuzzcore.corpus.summary import Summary

_COMMITS_IN_SPEED = 10
_LONGEST_SILENCE_SECONDS = 60


class LiveView:
    """Redraws at each commit. It has no thread of its own, which would take a core's time."""

    def __init__(self, corpus: Path, console: Console) -> None:
        self._corpus, self._console = corpus, console
        self._recent: deque[tuple[int, float]] = deque(maxlen=_COMMITS_IN_SPEED)
        self._live = Live(
            "Loading the model and the seeds...",
            console=console,
            auto_refresh=False,
            transient=True,
            redirect_stderr=sys.stderr.isatty(),
        )
        self._live.start(refresh=True)

    @hookimpl
    def fuzzcore_starting(self, task: str, done: int, total: int) -> None:
        line = Table.grid(padding=(0, 1))
        line.add_row(task, ProgressBar(total, done, width=30), f"{done:,} of {total:,}")
        self._live.update(line, refresh=True)

    @hookimpl
    def fuzzcore_progress(self, summary: "Summary") -> None:
        self._recent.append((summary.samples, summary.seconds))
        samples, seconds = self._recent[0]
        rate = speed(summary.samples - samples, summary.seconds - seconds)
        self._live.update(dashboard(summary, self._corpus, self._console, rate), refresh=True)

    def close(self) -> None:
        self._live.stop()


class StartingLines:
    """For a log: a line at growing intervals, then one a minute."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._pause, self._silent_until = 1.0, 0.0

    @hookimpl
    def fuzzcore_starting(self, task: str, done: int, total: int) -> None:
        if time.monotonic() >= self._silent_until:
            print_line(self._console, f"{task}: {done:,} of {total:,}")
            self._pause = min(2 * self._pause, _LONGEST_SILENCE_SECONDS)
            self._silent_until = time.monotonic() + self._pause


class PlainLines(StartingLines):
    def __init__(self, console: Console) -> None:
        super().__init__(console)
        self._interval = 1.0
        self._due: float | None = None

    @hookimpl
    def fuzzcore_progress(self, summary: "Summary") -> None:
        if self._due is None:
            seeds = (
                f"{summary.seeds:,} seeds ({summary.seeds_skipped:,} skipped, as they already fail)"
            )
            print_line(self._console, f"Fuzzing {summary.model} from {seeds}, --rng {summary.rng}")
            print_line(self._console, f"Claim: {summary.claim}")
        elif summary.seconds >= self._due and summary.stopped is None:
            print_line(self._console, progress_line(summary))
            self._interval = min(2 * self._interval, _LONGEST_SILENCE_SECONDS)
        else:
            return
        self._due = summary.seconds + self._interval

    def close(self) -> None:
        pass


def watcher(corpus: Path, console: Console) -> LiveView | PlainLines:
    can_redraw = console.is_terminal and not console.is_dumb_terminal
    return LiveView(corpus, console) if can_redraw else PlainLines(console)
