"""The `fuzzcore` command, and how its errors are told."""

import io
import logging
import sys
import traceback
from typing import Annotated

import typer

import fuzzcore
from fuzzcore.cli import campaigns, datasets, hardening, proofs, readers, triage
from fuzzcore.cli.restart import restart_with_steady_memory
from fuzzcore.errors import FuzzcoreError, describe, harmless, log

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
    epilog="Add --debug to any command to see tracebacks.",
)
for command in (
    *(campaigns.demo, campaigns.run, campaigns.resume, readers.status),
    *(triage.report, triage.export, triage.replay, triage.minimize, triage.compare, triage.dismiss),
    *(readers.pack, campaigns.merge, campaigns.prune, readers.check),
    *(proofs.sweep, proofs.verify, hardening.harden),
    *(datasets.coverage, datasets.rank, datasets.adequacy, readers.plugins),
):
    app.command()(command)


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
    print(f"{level}: " + "\n  ".join(map(harmless, message.split("\n"))), file=sys.stderr)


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
        cure = "If the cause is not plain, this is a bug in fuzzcore. Add --debug to see where."
        _tell("error", f"{describe(error)}\n{cure}", error if debug else None)
        sys.exit(FuzzcoreError.exit_code)
