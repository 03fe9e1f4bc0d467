"""How commands print their progress and results, as text or as JSON, and with which exit code."""

import json
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import typer
from rich.console import Console

from fuzzcore.cli.supervision import supervisor
from fuzzcore.errors import Interrupted, RunError
from fuzzcore.report.dashboard import open_view, print_summary
from fuzzcore.report.terminal import PlainConsole, print_line
from fuzzcore.util.result import Progress, Result, throttled

if TYPE_CHECKING:  # Importing NumPy would slow --help.
    from fuzzcore.corpus.summary import Summary

GATE_FAILED = 1
#: After a signal, the exit code is this plus the signal's number.
SIGNALLED = 128

R = TypeVar("R", bound=Result)


def new_console(stderr: bool = False) -> Console:
    """Return a console that reads no markup and escapes control characters.

    With --json, pass `stderr=True`, since standard output must hold only the JSON.
    """
    return PlainConsole(stderr=stderr, highlight=False, markup=False, emoji=False)


def print_json(value: object) -> None:
    print(json.dumps(value, allow_nan=False))


def print_result(result: R, as_json: bool, print_text: Callable[[R, Console], None]) -> None:
    """Print a command's result as JSON, or else with `print_text`."""
    if as_json:
        print_json(result.as_dict())
    else:
        print_text(result, new_console())


def print_lines(value: object, as_json: bool, *lines: str) -> None:
    """Print `value` as JSON, or else print the lines."""
    if as_json:
        print_json(value)
    else:
        for line in lines:
            print_line(new_console(), line)


def print_totals(summary: "Summary", corpus: Path, as_json: bool) -> None:
    print_result(summary, as_json, partial(print_summary, corpus=corpus))


def exit_if_failed(gate: Mapping[str, Any] | None) -> None:
    """End the command with exit code 1 if it has a gate that did not pass."""
    if gate and not gate["passed"]:
        raise typer.Exit(GATE_FAILED)


@contextmanager
def stdout_kept_clean(as_json: bool) -> Iterator[None]:
    """With --json, send whatever a model or plugin prints, from Python or C, to standard error."""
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


@contextmanager
def showing_progress(as_json: bool, has_long_steps: bool = False) -> Iterator[Progress]:
    """Yield a callback that shows progress on standard error, and keep standard output clean.

    With `has_long_steps`, reports are not throttled, since the next one may be long in coming.
    """
    with stdout_kept_clean(as_json), open_view(Path(), new_console(stderr=True)) as view:
        yield view.fuzzcore_starting if has_long_steps else throttled(view.fuzzcore_starting)


def run_and_print(
    work: Callable[[Progress], R], as_json: bool, print_text: Callable[[R, Console], None]
) -> R:
    """Run `work(progress)`, and print and return its result.

    After a signal, print the partial result, and exit with 128 plus the signal's number.
    """
    signal = None
    try:
        with showing_progress(as_json) as progress:
            result = work(progress)
    except Interrupted as interruption:
        result, signal = interruption.summary, interruption.signal
    with suppress(OSError):  # After SIGHUP there is no terminal to print to.
        print_result(result, as_json, print_text)
    if signal is not None:
        raise typer.Exit(SIGNALLED + signal)
    return result


def run_campaign(
    campaign: Callable[[Sequence[Any]], "Summary"], corpus: Path, as_json: bool
) -> "Summary":
    """Run `campaign(listeners)` while showing its progress, and print and return its totals.

    After a signal or a `RunError`, print any totals so far, and then exit or raise the error.
    """
    try:
        with stdout_kept_clean(as_json), open_view(corpus, new_console(as_json)) as view:
            summary = campaign([view, supervisor] if as_json else [view])
    except (Interrupted, RunError) as ending:
        if ending.summary:
            with suppress(OSError):  # After SIGHUP there is no terminal to print to.
                print_totals(ending.summary, corpus, as_json)
        if isinstance(ending, Interrupted):
            raise typer.Exit(SIGNALLED + ending.signal) from None
        raise
    print_totals(summary, corpus, as_json)
    return summary
