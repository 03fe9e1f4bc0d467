"""Where a command's words and its JSON go."""

import json
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, redirect_stdout, suppress
from pathlib import Path
from typing import TYPE_CHECKING

import typer
from rich.console import Console

from fuzzcore.cli.supervision import supervisor
from fuzzcore.errors import Interrupted, RunError
from fuzzcore.report.dashboard import PlainConsole, print_summary
from fuzzcore.report.live import watcher

if TYPE_CHECKING:  # so that --help is quick
    from fuzzcore.corpus.summary import Summary

Progress = Callable[[str, int, int], None]

GATE_FAILED = 1
SIGNALLED = 128
_SECONDS_BETWEEN_NEWS = 0.25


def console_for(as_json: bool) -> Console:
    """With --json, standard output is the script's, and words for people go to standard error."""
    return PlainConsole(stderr=as_json, highlight=False, markup=False, emoji=False)


def print_json(value: object) -> None:
    print(json.dumps(value, allow_nan=False))


@contextmanager
def stdout_kept_clean(as_json: bool) -> Iterator[None]:
    """Send what a model or plugin prints, from Python or from C, to standard error."""
    if not as_json:
        yield
        return
    sys.stdout.flush()
    original = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(original, 1)
        os.close(original)


def throttled(show: Progress) -> Progress:
    """Quick work shows nothing."""
    due = time.monotonic() + 1

    def progress(task: str, done: int, total: int) -> None:
        nonlocal due
        if time.monotonic() >= due:
            due = time.monotonic() + _SECONDS_BETWEEN_NEWS
            show(task, done, total)

    return progress


@contextmanager
def showing_progress(as_json: bool) -> Iterator[Progress]:
    with stdout_kept_clean(as_json), closing(watcher(Path(), console_for(True))) as view:
        yield throttled(view.fuzzcore_starting)


def show_campaign(
    campaign: Callable[[Sequence[object]], "Summary"], corpus: Path, as_json: bool
) -> None:
    """Run `campaign(listeners)`, and print its totals however it ends."""
    try:
        with stdout_kept_clean(as_json), closing(watcher(corpus, console_for(as_json))) as view:
            summary = campaign([view, supervisor] if as_json else [view])
    except Interrupted as interruption:
        with suppress(OSError):  # after SIGHUP there is no terminal
            _print_totals(interruption.summary, corpus, as_json)
        raise typer.Exit(SIGNALLED + interruption.signal) from None
    except RunError as error:
        if error.summary:
            with suppress(OSError):
                _print_totals(error.summary, corpus, as_json)
        raise
    show_summary(summary, corpus, as_json)


def show_summary(summary: "Summary", corpus: Path, as_json: bool) -> None:
    _print_totals(summary, corpus, as_json)
    if summary.gate and not summary.gate["passed"]:
        raise typer.Exit(GATE_FAILED)


def _print_totals(summary: "Summary", corpus: Path, as_json: bool) -> None:
    if as_json:
        print_json(summary.as_dict())
    else:
        print_summary(summary, corpus, console_for(as_json))
