"""Writing a file so that it is either the old one or the new one, whatever happens."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from glob import escape
from pathlib import Path
from typing import BinaryIO

from fuzzcore.errors import InputError, RunError

_ABANDONED_AFTER_SECONDS = 3600


def require_replaceable(path: Path, start: bytes, kind: str) -> None:
    """Only an earlier file of its kind is: a slip of the hand must not cost the user their data."""
    with suppress(OSError), path.open("rb") as file:
        if file.read(len(start)) in (start, b""):
            return
    if path.exists():
        raise InputError(
            f"{path} exists, and is not an earlier {kind}.", "Name another, or delete it first."
        )


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        for other in path.parent.glob(f".{escape(path.name)}.*.partial"):  # of a killed process
            with suppress(OSError):
                if time.time() - other.stat().st_mtime > _ABANDONED_AFTER_SECONDS:
                    other.unlink()
        try:
            with partial.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise RunError(
            f"cannot write {path}: {error.strerror}.", "Check the free space and permissions there."
        ) from error
