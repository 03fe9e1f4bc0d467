"""Writing a file so that it is either the old one or the new one, whatever happens."""

import errno
import hashlib
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from glob import escape
from pathlib import Path
from typing import BinaryIO

import platformdirs

from fuzzcore.errors import InputError, RunError

_ABANDONED_AFTER_SECONDS = 3600
_CHECKSUM = re.compile(rb"<!-- fuzzcore sha256 ([0-9a-f]{64}) -->\n?")


def state_folder() -> Path:
    """Where this user's notes are kept, which no corpus may hold."""
    return platformdirs.user_state_path("fuzzcore")


def with_checksum(markup: bytes) -> bytes:
    """HTML or XML with a last comment by which `require_replaceable` notices an edit."""
    return markup + f"<!-- fuzzcore sha256 {_checksum(markup)} -->\n".encode()


def _checksum(markup: bytes) -> str:
    return hashlib.sha256(markup.replace(b"\r\n", b"\n")).hexdigest()  # git may change line ends


def require_replaceable(path: Path, start: bytes, kind: str) -> None:
    """Refuse `path` unless it is new, empty, or an unedited HTML or XML file of this kind."""
    if not path.exists():
        return
    markup = None
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                head = file.read(2 * len(start))
                if not head or head.replace(b"\r\n", b"\n").startswith(start):
                    markup = (head + file.read()).replace(b"\r\n", b"\n")
    if markup is None:
        raise InputError(
            f"{path} exists, and is not an earlier {kind}.", "Name another, or delete it first."
        )
    if (found := _CHECKSUM.search(markup)) and found[1].decode() != _checksum(
        markup[: found.start()] + markup[found.end() :]
    ):
        raise edited(path)


def edited(path: Path, what: str = "it was edited") -> InputError:
    return InputError(
        f"{path} is not replaced: {what}, and that would be lost.",
        "Name another, or move or delete it first.",
    )


def reason_of(error: OSError) -> str:
    """Why a write failed, in words."""
    reason = error.strerror or str(error)
    return f"the disk is full ({reason})" if error.errno == errno.ENOSPC else reason


@contextmanager
def writing_to(place: object) -> Iterator[None]:
    """Turn a failed write into an error for the user."""
    try:
        yield
    except OSError as error:
        raise RunError(
            f"cannot write {place}: {reason_of(error)}.",
            "Check the free space, quota and permissions there.",
        ) from error


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    with writing_to(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        for other in path.parent.glob(f".{escape(path.name)}.*.partial"):  # of a killed process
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
