"""The `fuzzcore` command, and how its errors are told."""

import errno
import functools
import io
import logging
import sys
import traceback
from contextlib import suppress
from typing import Annotated, Any

import typer

import fuzzcore
from fuzzcore.cli import campaigns, flags
from fuzzcore.cli.analysis import adequacy, coverage, harden, rank, sweep, verify
from fuzzcore.cli.corpus import (
    check,
    compare,
    dismiss,
    export,
    minimize,
    pack,
    plugins,
    replay,
    report,
    status,
)
from fuzzcore.cli.restart import is_own_process, restart_with_steady_memory
from fuzzcore.cli.supervision import supervisor
from fuzzcore.errors import FuzzcoreError, describe, escape_controls, log
from fuzzcore.target import calls
from fuzzcore.target.allocator import keep_freed_memory
from fuzzcore.util.files import reason_of
from fuzzcore.util.parsing import parse_seconds

_WITHOUT_MODELS = ("status", "report", "export", "compare", "dismiss", "pack", "check")


def _supervised(command: flags.Command) -> flags.Command:
    """The command, with a guard against a model or plugin that exits or hangs."""

    @functools.wraps(command)
    def supervised(**values: Any) -> None:
        if is_own_process():
            keep_freed_memory()
            supervisor.start()
        with suppress(ValueError):  # there is no --time, or the command will refuse it
            calls.set_deadline(parse_seconds(values.get("time")))
        try:
            with calls.aborts_as_errors():
                command(**values)
        except SystemExit as ending:  # our own code raises typer.Exit
            raise calls.exit_error(
                "the model or a plugin", f"sys.exit({ending.code!r})"
            ) from ending

    return supervised


app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
    epilog="Add --debug to any command to see tracebacks.",
)
for command in (
    *(campaigns.demo, campaigns.run, campaigns.resume, status),
    *(report, export, replay, minimize, compare, dismiss),
    *(pack, campaigns.merge, campaigns.prune, check),
    *(sweep, verify, harden),
    *(coverage, rank, adequacy, plugins),
):
    app.command()(command if command.__name__ in _WITHOUT_MODELS else _supervised(command))


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"fuzzcore {fuzzcore.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Find inputs on which a neural network fails."""


def _tell(level: str, message: str, error: BaseException | None) -> None:
    if error:
        traceback.print_exception(error)
    print(f"{level}: " + "\n  ".join(map(escape_controls, message.split("\n"))), file=sys.stderr)


class _Warnings(logging.Handler):
    def __init__(self, debug: bool) -> None:
        super().__init__()
        self._debug = debug

    def emit(self, record: logging.LogRecord) -> None:
        error = record.exc_info[1] if self._debug and record.exc_info else None
        level = "note" if record.levelno == logging.INFO else record.levelname.lower()
        _tell(level, record.getMessage(), error)


def main() -> None:
    restart_with_steady_memory()
    try:
        _run_command()
    except SystemExit as ending:
        supervisor.finish(int(ending.code or 0))
        raise


def _run_command() -> None:
    debug = "--debug" in sys.argv
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a file's name may be any bytes
    log.handlers, log.propagate = [_Warnings(debug)], False
    log.setLevel(logging.INFO)
    try:
        app([argument for argument in sys.argv[1:] if argument != "--debug"], prog_name="fuzzcore")
    except FuzzcoreError as error:
        _tell("error", str(error), error if debug else None)
        sys.exit(error.exit_code)
    except Exception as error:
        hint = "If the cause is not plain, this is a bug in fuzzcore. Add --debug to see where."
        message = f"{describe(error)}\n{hint}"
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            message = f"cannot write: {reason_of(error)}.\nCheck the free space and quota."
        _tell("error", message, error if debug else None)
        sys.exit(FuzzcoreError.exit_code)
