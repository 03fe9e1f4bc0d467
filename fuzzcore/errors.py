"""Errors meant for the user. Each message gives the cause, and then a hint on how to fix it."""

import difflib
import logging
import re
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

log = logging.getLogger("fuzzcore")

#: What to catch around a plugin or a model. If one calls `sys.exit()`, that must not look like a
#: finished campaign.
PLUGIN_ERRORS = (Exception, SystemExit)
#: Control codes, marks that reverse the direction of text, and characters that XML forbids.
_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


class FuzzcoreError(Exception):
    """The base of every error that fuzzcore raises on purpose.

    The command prints the cause and the hint without a traceback.

    Args:
        cause: What went wrong, as a sentence that can follow "error: ".
        hint: What the user can do about it, in whole sentences.

    Attributes:
        cause: The first argument.
        hint: The second argument, or "".
        exit_code: The status that the command exits with.
    """

    exit_code = 3

    def __init__(self, cause: str, hint: str = "") -> None:
        super().__init__(f"{cause}\n{hint}" if hint else cause)
        self.cause, self.hint = cause, hint


class InputError(FuzzcoreError):
    """A setting, a file or a model cannot be used as it is. Nothing was written.

    Raise it from a plugin, with a cause and a hint, to refuse the user's input. The command then
    exits with status 2.
    """

    exit_code = 2


class Unavailable(InputError):
    """A component needs something that this campaign lacks, such as gradients.

    Raise it from a component's constructor, with a cause and a hint. If a preset chose the
    component, the campaign goes on without it. If the user chose it, the campaign is refused.
    """


class NotApplicable(Unavailable):
    """A component is meant for another task or region. A preset leaves it out without a note."""


class RunError(FuzzcoreError):
    """The run failed: a model or a plugin raised an exception, or the disk refused a write.

    The command exits with status 3.

    Attributes:
        summary: The `Summary` that was saved, or None if the campaign had not begun.
    """

    summary: Any = None


class ModelError(RunError):
    """The model caused the error, even if a plugin made the call."""


class ModelRaised(ModelError):
    """The model raised an exception, which is this error's `__cause__`."""

    #: What messages call the model that raised, such as "the model".
    role = ""


class OutOfMemory(ModelRaised):
    """The model ran out of memory. A smaller batch may fit."""


class Retry(Exception):
    """Raise this from a model to be called again with the same inputs, as after a rate limit.

    The queries of the repeated call count only once.

    Args:
        seconds: How long to wait before the next call.
    """

    def __init__(self, seconds: float = 1.0) -> None:
        super().__init__(seconds)
        self.seconds = float(seconds)


class Interrupted(KeyboardInterrupt):
    """A signal stopped the campaign. Everything is saved, and `summary` describes it."""

    def __init__(self, signal: int, summary: Any) -> None:
        super().__init__("the campaign was saved, and can be resumed")
        self.signal, self.summary = signal, summary


@contextmanager
def only_errors_logged() -> Iterator[None]:
    """Hide this thread's notes and warnings within the block."""
    thread = threading.get_ident()

    def is_shown(record: logging.LogRecord) -> bool:
        return record.levelno >= logging.ERROR or threading.get_ident() != thread

    log.addFilter(is_shown)
    try:
        yield
    finally:
        log.removeFilter(is_shown)


def describe(error: BaseException, edit: Callable[[str], str] = str) -> str:
    """Return an exception's type and message on one line, with the message shortened.

    `edit` changes the message before it is shortened.
    """
    text = " ".join(edit(str(error)).split())
    return f"{type(error).__name__}: {text[:400]}" if text else type(error).__name__


def escape_controls(text: str) -> str:
    """Spell out control characters, so that a name cannot control a terminal or break a file."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether an exception means that memory ran out.

    On a CPU, torch and onnxruntime raise general errors, so the message has to be read.
    """
    signs = "outofmemory", "out of memory", "can't allocate memory", "failed to allocate memory"
    return isinstance(error, MemoryError) or any(sign in describe(error).lower() for sign in signs)


def suggest(name: str, known: Iterable[str]) -> str:
    """Return the hint for an unknown name: the closest known name, and then all known names."""
    names = sorted(set(known))
    close = difflib.get_close_matches(name, names, n=1)
    guess = f"Did you mean '{close[0]}'? " if close else ""
    return f"{guess}Choose from: {', '.join(names)}." if names else "There are none to choose from."


def existing_file(path: str | Path, role: str) -> Path:
    """Check that a file which the user named exists.

    Args:
        path: The file.
        role: What messages call the file, such as "seeds file".

    Returns:
        `path`, as a `Path`.

    Raises:
        InputError: The path is a folder, or does not exist. The hint names a similar file, if any.
    """
    path = Path(path)
    if path.is_dir():
        raise InputError(f"the {role} {path} is a folder.", "Name a file.")
    if not path.exists():
        siblings = [sibling.name for sibling in path.parent.glob("*")]
        close = difflib.get_close_matches(path.name, siblings, n=1, cutoff=0.8)
        hint = f"Did you mean {path.parent / close[0]}?" if close else "Check the path."
        raise InputError(f"the {role} {path} does not exist.", hint)
    return path
