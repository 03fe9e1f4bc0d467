"""The entry point of the `fuzzcore` command, which also turns errors into messages."""

import errno
import functools
import gc
import io
import logging
import sys
import traceback
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import typer

import fuzzcore
from fuzzcore.cli import analysis, campaigns, corpus, flags
from fuzzcore.cli.supervision import supervisor
from fuzzcore.errors import FuzzcoreError, describe, is_out_of_memory, log
from fuzzcore.report.format import diagnostic
from fuzzcore.target import calls
from fuzzcore.target.process import keep_freed_memory
from fuzzcore.util.files import describe_os_error
from fuzzcore.util.parsing import parse_seconds

#: In the order of --help.
_COMMANDS: list[flags.Command] = [
    campaigns.demo,
    campaigns.run,
    campaigns.resume,
    campaigns.add,
    campaigns.drop,
    corpus.status,
    corpus.findings,
    corpus.show,
    corpus.report,
    corpus.export,
    corpus.replay,
    corpus.minimize,
    corpus.compare,
    corpus.dismiss,
    corpus.pack,
    campaigns.merge,
    campaigns.prune,
    corpus.check,
    analysis.conditions,
    analysis.sweep,
    analysis.verify,
    analysis.harden,
    analysis.coverage,
    analysis.rank,
    analysis.adequacy,
    corpus.plugins,
]
#: These commands load no model and no plugin file, so they need no supervision.
_WITHOUT_MODELS = (
    "status",
    "findings",
    "show",
    "report",
    "export",
    "compare",
    "dismiss",
    "drop",
    "pack",
    "check",
)


def _is_own_process() -> bool:
    """Return whether this process was started as `fuzzcore`, and not as a program that calls it."""
    program, *arguments = sys.argv
    is_fuzzcore = Path(program).name == "fuzzcore" or Path(program).match("fuzzcore/__main__.py")
    return is_fuzzcore and sys.orig_argv[-len(arguments) :] == arguments


def _supervised(command: flags.Command) -> flags.Command:
    """Wrap a command in a guard against a model or plugin that exits or hangs."""

    @functools.wraps(command)
    def supervised(**values: Any) -> None:
        if _is_own_process():  # Both calls change the whole process, and cannot be undone.
            keep_freed_memory()
            supervisor.start()
        with suppress(ValueError):  # There is no --time, or the command will refuse its value.
            calls.set_deadline(parse_seconds(values.get("time")))
        try:
            with calls.aborts_as_errors():
                command(**values)
        except SystemExit as ending:  # fuzzcore's own code raises typer.Exit instead.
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
for command in _COMMANDS:
    app.command()(command if command.__name__ in _WITHOUT_MODELS else _supervised(command))


def _print_version(is_set: bool) -> None:
    if is_set:
        print(f"fuzzcore {fuzzcore.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Find inputs on which a neural network fails."""


def _print_diagnostic(level: str, message: str, error: BaseException | None) -> None:
    """Print a message to standard error, after the traceback of `error` if there is one."""
    if error:
        traceback.print_exception(error)
    print(diagnostic(level, message), file=sys.stderr)


class _StderrHandler(logging.Handler):
    """Prints the library's log as notes and warnings, with tracebacks only for --debug."""

    def __init__(self, debug: bool) -> None:
        super().__init__()
        self._debug = debug

    def emit(self, record: logging.LogRecord) -> None:
        error = record.exc_info[1] if self._debug and record.exc_info else None
        level = "note" if record.levelno == logging.INFO else record.levelname.lower()
        _print_diagnostic(level, record.getMessage(), error)


def main() -> None:
    """Run the command in `sys.argv`, and exit with its code."""
    try:
        _run_command()
    except SystemExit as ending:
        supervisor.finish(int(ending.code or 0))
        if _is_own_process() and set(sys.argv[1:2]) & set(_WITHOUT_MODELS):
            gc.freeze()  # Python's last collections would add a tenth to such a short command.
        raise


def _run_command() -> None:
    """Run the command. It always ends in SystemExit, and prints any error as a message."""
    debug = "--debug" in sys.argv
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A file's name may hold any bytes.
    log.handlers, log.propagate = [_StderrHandler(debug)], False
    log.setLevel(logging.INFO)
    try:
        app([argument for argument in sys.argv[1:] if argument != "--debug"], prog_name="fuzzcore")
    except FuzzcoreError as error:
        _print_diagnostic("error", str(error), error if debug else None)
        sys.exit(error.exit_code)
    except Exception as error:
        hint = "If the cause is not plain, this is a bug in fuzzcore. Add --debug to see where."
        message = f"{describe(error)}\n{hint}"
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            message = f"cannot write: {describe_os_error(error)}.\nCheck the free space and quota."
        elif is_out_of_memory(error):
            message = (
                f"out of memory. {describe(error)}\nUse fewer or smaller seeds, or more memory."
            )
        _print_diagnostic("error", message, error if debug else None)
        sys.exit(FuzzcoreError.exit_code)
