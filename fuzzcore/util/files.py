"""Writing files safely: never half a file, and never over a file that the user made or edited."""

import errno
import hashlib
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from glob import escape
from pathlib import Path
from typing import BinaryIO

import platformdirs

from fuzzcore.errors import InputError, RunError

_ABANDONED_AFTER_SECONDS = 3600
_CHECKSUM = re.compile(rb"<!-- fuzzcore sha256 ([0-9a-f]{64}) -->\n?")
#: What temporary campaigns would have written to the state folder, by path.
_state_in_memory: dict[Path, bytes] = {}
_is_state_in_memory = ContextVar("is_state_in_memory", default=False)


def state_folder() -> Path:
    """Return the user's folder for what must stay out of a corpus, such as local paths."""
    return platformdirs.user_state_path("fuzzcore")


@contextmanager
def state_in_memory() -> Iterator[None]:
    """Within the block, have `write_state` keep its data in this process, and not on the disk."""
    token = _is_state_in_memory.set(True)
    try:
        yield
    finally:
        _is_state_in_memory.reset(token)


def write_state(path: Path, data: bytes) -> None:
    """Write a file in the state folder, or raise `RunError`."""
    if _is_state_in_memory.get():
        _state_in_memory[path] = data
        return
    _state_in_memory.pop(path, None)
    with atomic_write(path) as file:
        file.write(data)


def read_state(path: Path) -> bytes:
    """Return what `write_state` was last given for this path, or raise `OSError`."""
    return _state_in_memory.get(path) or path.read_bytes()


def with_checksum(markup: bytes) -> bytes:
    """Append a checksum to HTML or XML, in a comment, so that a later edit can be noticed."""
    return markup + f"<!-- fuzzcore sha256 {_checksum(markup)} -->\n".encode()


def _checksum(markup: bytes) -> str:
    return hashlib.sha256(markup.replace(b"\r\n", b"\n")).hexdigest()  # Git may change line ends.


def require_replaceable(path: Path, start: bytes, kind: str) -> None:
    """Raise unless `path` is missing, empty, or an unedited HTML or XML file that fuzzcore wrote.

    Such a file begins with `start`. `kind` is what messages call it, such as "report".
    """
    if not path.exists():
        return
    markup = _read_if_starts_with(path, start)
    if markup is None:
        raise InputError(
            f"{path} exists, and is not an earlier {kind}.", "Name another, or delete it first."
        )
    found = _CHECKSUM.search(markup)
    if found and found[1].decode() != _checksum(_CHECKSUM.sub(b"", markup, count=1)):
        raise edited_file_error(path)


def _read_if_starts_with(path: Path, start: bytes) -> bytes | None:
    """Return a file's bytes with Unix line ends, or None unless it is empty or has this `start`."""
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                head = file.read(2 * len(start))  # Windows line ends make the start longer.
                if not head or head.replace(b"\r\n", b"\n").startswith(start):
                    return (head + file.read()).replace(b"\r\n", b"\n")
    return None


def edited_file_error(path: Path, what: str = "it was edited") -> InputError:
    """Return the error for a file that is not replaced because the user has changed it."""
    return InputError(
        f"{path} is not replaced: {what}, and that would be lost.",
        "Name another, or move or delete it first.",
    )


def describe_os_error(error: OSError) -> str:
    """Return why a write failed, for a message."""
    reason = error.strerror or str(error)
    return f"the disk is full ({reason})" if error.errno == errno.ENOSPC else reason


@contextmanager
def writing_to(place: object) -> Iterator[None]:
    """Turn an `OSError` in the block into a `RunError` that names `place`."""
    try:
        yield
    except OSError as error:
        raise RunError(
            f"cannot write {place}: {describe_os_error(error)}.",
            "Check the free space, quota and permissions there.",
        ) from error


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Yield a temporary file that replaces `path` once the block has ended without an error.

    After a crash or a kill, `path` holds either all of the old contents or all of the new.
    """
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    with writing_to(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        # Remove the temporary files that killed processes left behind.
        for other in path.parent.glob(f".{escape(path.name)}.*.partial"):
            with suppress(OSError):
                if time.time() - other.stat().st_mtime > _ABANDONED_AFTER_SECONDS:
                    other.unlink()
        try:
            with partial.open("w+b") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def escaped_name(text: str) -> str:
    """Return a text as the name of a folder, with %XX for what a file system might misread.

    A dot is escaped where it would hide the folder, lead out of it, or look like a table's suffix.
    A first character is also escaped if a spreadsheet would take the path for a formula.
    """
    return re.sub(
        r'[\x00-\x1f\x7f/\\:*?"<>|%]|^[.=+@-]|[. ]$|\.(?=(?i:csv|json)$)',
        lambda found: f"%{ord(found[0]):02X}",
        text,
    )
