"""Writing a file so that it is either the old one or the new one, whatever happens."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from glob import escape
from pathlib import Path
from typing import BinaryIO

from fuzzcore.errors import RunError

_ABANDONED_AFTER_SECONDS = 3600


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
