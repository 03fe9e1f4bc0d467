"""File locks that take no write access, so that a colleague can read a running campaign."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock

if sys.platform != "win32":
    import fcntl


def share(file: BinaryIO) -> None:
    """Makes `is_shared` true of `file` until that is closed."""
    if sys.platform != "win32":
        with suppress(OSError):  # not every file system has locks
            fcntl.flock(file, fcntl.LOCK_SH)


def is_shared(path: Path) -> bool:
    if sys.platform != "win32":
        with suppress(OSError), path.open("rb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
    return False


@contextmanager
def excluding_writers(path: Path) -> Iterator[bool]:
    """Whether nobody holds the `FileLock` at `path`. If so, nobody takes it within the block."""
    with ExitStack() as stack:
        is_free = True
        try:
            if sys.platform == "win32":
                stack.enter_context(FileLock(path).acquire(timeout=0))
            else:
                fcntl.flock(stack.enter_context(path.open("rb")), fcntl.LOCK_SH | fcntl.LOCK_NB)
        except FileNotFoundError:
            pass
        except OSError:
            is_free = False
        yield is_free


def is_ours(path: Path) -> bool:
    return sys.platform == "win32" or path.stat().st_uid == os.geteuid()
