"""Errors meant for the user. Each message names the cause, then the cure."""

import difflib
import logging
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

log = logging.getLogger("fuzzcore")

# Other people's code may call sys.exit(); that must not look like a finished campaign.
PLUGIN_ERRORS = (Exception, SystemExit)
_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


class FuzzcoreError(Exception):
    """The base of every error that fuzzcore raises on purpose."""

    exit_code = 3

    def __init__(self, cause: str, hint: str = "") -> None:
        super().__init__(f"{cause}\n{hint}" if hint else cause)
        self.cause, self.hint = cause, hint


class InputError(FuzzcoreError):
    """Bad usage or bad input. Nothing was written."""

    exit_code = 2


class Unavailable(InputError):
    """A component needs what this campaign lacks. A preset goes on without it."""


class NotApplicable(Unavailable):
    """A component is for another task or region. A preset that leaves it out says nothing."""


class RunError(FuzzcoreError):
    """The run broke: a model or plugin raised, or the disk refused a write."""

    #: The `Summary` that was saved, if the campaign had begun.
    summary: Any = None


class ModelError(RunError):
    """The model is at fault, also where a plugin made the call."""


class ModelRaised(ModelError):
    """Its `__cause__` is the model's own exception."""

    #: Which model it was, as messages call it.
    role = ""


class OutOfMemory(ModelRaised):
    """Fewer rows at a time may fit."""


class Retry(Exception):
    """A model raises it to be called again with the same inputs, after so many seconds."""

    def __init__(self, seconds: float = 1.0) -> None:
        super().__init__(seconds)
        self.seconds = float(seconds)


class Interrupted(KeyboardInterrupt):
    """A signal stopped the campaign, and everything is saved."""

    def __init__(self, signal: int, summary: Any) -> None:
        super().__init__("the campaign was saved, and can be resumed")
        self.signal, self.summary = signal, summary


def describe(error: BaseException, edit: Callable[[str], str] = str) -> str:
    """Someone else's exception on one line. `edit` changes its text before that is shortened."""
    text = " ".join(edit(str(error)).split())
    return type(error).__name__ + (f": {text[:400]}" if text else "")


def escape_controls(text: str) -> str:
    """With control characters spelt out, so that a name cannot steer a terminal or break a file."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)


def is_out_of_memory(error: BaseException) -> bool:
    """On a CPU, torch and onnxruntime say so only in words."""
    signs = "outofmemory", "out of memory", "can't allocate memory", "failed to allocate memory"
    return isinstance(error, MemoryError) or any(sign in describe(error).lower() for sign in signs)


def suggest(name: str, known: Iterable[str]) -> str:
    """The cure for an unknown name: the likeliest meant, and all that exist."""
    names = sorted(set(known))
    close = difflib.get_close_matches(name, names, n=1)
    guess = f"Did you mean '{close[0]}'? " if close else ""
    return f"{guess}Choose from: {', '.join(names)}." if names else "There are none to choose from."


def existing_file(path: str | Path, role: str) -> Path:
    """`path`, or an error that says which of the user's files is missing."""
    path = Path(path)
    if path.is_dir():
        raise InputError(f"the {role} {path} is a folder.", "Name a file.")
    if not path.exists():
        siblings = [sibling.name for sibling in path.parent.glob("*")]
        close = difflib.get_close_matches(path.name, siblings, n=1, cutoff=0.8)
        hint = f"Did you mean {path.parent / close[0]}?" if close else "Check the path."
        raise InputError(f"the {role} {path} does not exist.", hint)
    return path
