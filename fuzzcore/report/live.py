"""Listeners that show a campaign while it runs: a live view in a terminal, and lines in a log."""

import sys
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table

from fuzzcore.registry.hooks import hookimpl
from fuzzcore.report.dashboard import dashboard, print_line
from fuzzcore.report.format import progress_line, speed

if TYPE_CHECKING:  # Importing NumPy would slow --help.
    from fuzzcore.corpus.summary import Summary

#: The live view shows the speed over this many of the latest commits.
_COMMITS_FOR_SPEED = 10
_MOST_SECONDS_BETWEEN_LINES = 60


class LiveView:
    """Redraws the dashboard at each commit."""

    def __init__(self, corpus: Path, live: Live) -> None:
        self._corpus, self._live = corpus, live
        #: The samples and the seconds at each of the latest commits.
        self._recent: deque[tuple[int, float]] = deque(maxlen=_COMMITS_FOR_SPEED)

    @hookimpl
    def fuzzcore_starting(self, task: str, done: int, total: int) -> None:
        line = Table.grid(padding=(0, 1))
        line.add_row(task, ProgressBar(total, done, width=30), f"{done:,} of {total:,}")
        self._live.update(line, refresh=True)

    @hookimpl
    def fuzzcore_progress(self, summary: "Summary") -> None:
        self._recent.append((summary.samples, summary.seconds))
        samples, seconds = self._recent[0]
        recent_speed = speed(summary.samples - samples, summary.seconds - seconds)
        panel = dashboard(summary, self._corpus, self._live.console, recent_speed)
        self._live.update(panel, refresh=True)


class LogView:
    """Prints progress as plain lines. The pause between lines doubles until it is a minute."""

    def __init__(self, console: Console) -> None:
        self._console = console
        #: Start-up lines go by `time.monotonic()`, and later lines by the campaign's own seconds.
        self._start_up_pause, self._start_up_due = 1.0, 0.0
        self._pause = 1.0
        self._due: float | None = None

    @hookimpl
    def fuzzcore_starting(self, task: str, done: int, total: int) -> None:
        if time.monotonic() >= self._start_up_due:
            print_line(self._console, f"{task}: {done:,} of {total:,}")
            self._start_up_pause = min(2 * self._start_up_pause, _MOST_SECONDS_BETWEEN_LINES)
            self._start_up_due = time.monotonic() + self._start_up_pause

    @hookimpl
    def fuzzcore_progress(self, summary: "Summary") -> None:
        if self._due is None:
            print_line(
                self._console,
                f"Fuzzing {summary.model} from {summary.seeds:,} seeds "
                f"({summary.seeds_skipped:,} skipped, as they already fail), --rng {summary.rng}",
            )
            print_line(self._console, f"Claim: {summary.claim}")
            self._due = summary.seconds + self._pause
        elif summary.seconds >= self._due and summary.stopped is None:
            print_line(self._console, progress_line(summary))
            self._pause = min(2 * self._pause, _MOST_SECONDS_BETWEEN_LINES)
            self._due = summary.seconds + self._pause


@contextmanager
def open_view(corpus: Path, console: Console) -> Iterator[LiveView | LogView]:
    """Yield the live view if the console can redraw, and otherwise the view for a log."""
    if console.is_terminal and not console.is_dumb_terminal:
        with Live(
            "Loading the model and the seeds...",
            console=console,
            auto_refresh=False,  # A thread for redrawing would take CPU time from the campaign.
            transient=True,
            redirect_stderr=sys.stderr.isatty(),
        ) as live:
            yield LiveView(corpus, live)
    else:
        yield LogView(console)
