"""The locks that give a corpus one writer at a time, and let a running search make way for another.

- A command that writes for long holds the *run lock*, which keeps a second such command out.
- Whoever may write at this moment holds the *write lock*.
- An *editor*, which makes one short change, holds the *edit lock* from before it waits for the
  write lock. A search that sees this saves its work, and lends the write lock to the editor.

The system frees the locks of a process that is killed, so neither side can be left waiting.
"""

import os
import platform
import shlex
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from fuzzcore.corpus.storage.lmdb import DATA_FILE, LOCK_FILE
from fuzzcore.errors import InputError, log
from fuzzcore.util.files import writing_to

if sys.platform != "win32":
    import fcntl

_RUN_LOCK, _WRITE_LOCK, _EDIT_LOCK, _PID_FILE = "run.lock", "write.lock", "edit.lock", "run.pid"
LOCK_FILES = _RUN_LOCK, _WRITE_LOCK, _EDIT_LOCK, _PID_FILE
#: The second line of the pid file, if its process pauses for editors.
_PAUSES = "\npauses"
#: How long a writer waits for the run lock. A reader may hold it briefly, in `excluding_writers`.
_LOCK_TIMEOUT_SECONDS = 2
_POLL_SECONDS, _SECONDS_BEFORE_NOTE = 0.1, 5
_NETWORK_TYPES = ("nfs", "cifs", "smb", "lustre", "gpfs", "beegfs", "ceph", "fuse.sshfs")


class _Held(threading.local):
    """The write locks that this thread has with a run lock, by their corpora's folders."""

    def __init__(self) -> None:
        self.locks: dict[Path, FileLock] = {}


_held = _Held()


@contextmanager
def run_lock(path: Path) -> Iterator[None]:
    """Hold the run lock and the write lock, and note which process has them."""
    _require_writable(path)
    with ExitStack() as stack:
        if not _take(stack, path / _RUN_LOCK, _LOCK_TIMEOUT_SECONDS):
            raise _already_running(path)
        stack.callback((path / _PID_FILE).unlink, missing_ok=True)
        _write_pid(path)
        _warn_if_networked(path)
        # An editor may still be at work, if the search that paused for it was killed.
        write_lock = _take(stack, path / _WRITE_LOCK, -1)
        assert write_lock
        _held.locks[path.resolve()] = write_lock
        stack.callback(_held.locks.pop, path.resolve())
        yield


@contextmanager
def edit_lock(path: Path) -> Iterator[None]:
    """Hold the write lock, once a search that is running has paused.

    Raise InputError if the corpus is in use by a command that does not pause.
    """
    _require_writable(path)
    if path.resolve() in _held.locks:
        raise InputError(
            f"{path} cannot be changed from within its own campaign, such as by a hook.",
            "Call this from another thread or process, or after the campaign.",
        )
    with ExitStack() as stack:
        _take(stack, path / _EDIT_LOCK, -1)
        started = last_promise = time.monotonic()
        has_told = False
        while not _take(stack, path / _RUN_LOCK, _POLL_SECONDS):
            now = time.monotonic()
            if _pid_text(path).endswith(_PAUSES):
                last_promise = now
                if _take(stack, path / _WRITE_LOCK, 0):
                    break
            if now > last_promise + _LOCK_TIMEOUT_SECONDS:
                raise _already_running(path)
            if now > started + _SECONDS_BEFORE_NOTE and not has_told:
                log.info("waiting for the campaign to pause.")
                has_told = True
        else:  # Nothing is running.
            (path / _PID_FILE).unlink(missing_ok=True)
            _take(stack, path / _WRITE_LOCK, -1)
        yield


def promise_to_pause(path: Path) -> None:
    """Tell editors that the holder of the run lock is a search, for which they should wait."""
    _write_pid(path, _PAUSES)


class Editors:
    """A search's view of those who wait to change its corpus."""

    def __init__(self, path: Path) -> None:
        self._path, self._lock = path, FileLock(path / _EDIT_LOCK)
        self._are_waiting, self._due_at = False, 0.0

    def are_waiting(self) -> bool:
        """Return whether an editor waits. This is cheap enough for every step."""
        if not self._are_waiting and time.monotonic() >= self._due_at:
            self._due_at = time.monotonic() + _POLL_SECONDS
            try:
                if (self._path / _EDIT_LOCK).exists():
                    self._lock.acquire(timeout=0)
                    self._lock.release()
            except OSError as error:
                self._are_waiting = isinstance(error, Timeout)
        return self._are_waiting


def make_way(path: Path) -> None:
    """Lend the write lock, and return once the editor has finished. Close the store first."""
    write_lock = _held.locks[path.resolve()]
    write_lock.release()
    with FileLock(path / _EDIT_LOCK):
        write_lock.acquire()


@contextmanager
def excluding_writers(path: Path) -> Iterator[bool]:
    """Give True if no campaign is running at `path`, and then keep campaigns out within the block.

    Give False if a campaign is running, or if that cannot be told. This needs no write access.
    """
    with ExitStack() as stack:
        is_idle = True
        try:
            if sys.platform == "win32":
                stack.enter_context(FileLock(path / _RUN_LOCK).acquire(timeout=0))
            else:
                file = stack.enter_context((path / _RUN_LOCK).open("rb"))
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except FileNotFoundError:
            pass
        except OSError:
            is_idle = False
        yield is_idle


def has_writer(path: Path) -> bool:
    """Return whether a campaign, or another command that writes, is known to hold the run lock."""
    with excluding_writers(path) as is_idle:
        # On its own, the lock also looks taken if it cannot be tested.
        return not is_idle and os.path.exists(path / _PID_FILE)  # noqa: PTH110 (Path's may raise)


@contextmanager
def keeping_idle(path: Path) -> Iterator[None]:
    """Keep campaigns out of a corpus within the block. Raise InputError if one is running."""
    with excluding_writers(path) if path.is_dir() else nullcontext(True) as is_idle:
        if not is_idle:
            raise _already_running(path)
        yield


def _take(stack: ExitStack, file: Path, seconds: float) -> FileLock | None:
    """Hold a lock until `stack` closes, or return None after `seconds`. -1 waits for ever."""
    lock = FileLock(file)
    with writing_to(f"to the corpus {file.parent}"):
        try:
            lock.acquire(timeout=seconds)
        except Timeout:
            return None
    stack.callback(lock.release)
    return lock


def _require_writable(path: Path) -> None:
    for needed in (path, path / DATA_FILE, path / LOCK_FILE):
        if needed.exists() and not os.access(needed, os.W_OK):
            name = f"the folder {needed}" if needed.is_dir() else needed
            raise InputError(f"{name} is read-only.", "Use a folder that you can write.")


def _write_pid(path: Path, ending: str = "") -> None:
    with suppress(OSError):  # If the disk is full, the store reports that.
        (path / _PID_FILE).write_text(f"{os.getpid()} on {platform.node()}{ending}")


def _pid_text(path: Path) -> str:
    try:
        return (path / _PID_FILE).read_text()
    except (OSError, ValueError):
        return ""


def _already_running(path: Path) -> InputError:
    pid = _pid_text(path).removesuffix(_PAUSES)
    process = f", as process {pid}" if pid else ""
    return InputError(
        f"another campaign is running in {path}{process}.",
        f"Stop it first, or watch it with `fuzzcore status {shlex.quote(str(path))}`.",
    )


def _warn_if_networked(path: Path, mounts: Path = Path("/proc/mounts")) -> None:
    """Warn if the table of `mounts` shows that `path` is on a network file system."""
    with suppress(OSError, ValueError):
        kinds = {
            Path(place.replace("\\040", " ")): kind
            for _, place, kind, *_ in map(str.split, mounts.read_text().splitlines())
        }
        places = (path.resolve(), *path.resolve().parents)
        kind = next((kinds[place] for place in places if place in kinds), "")
        if kind.startswith(_NETWORK_TYPES):
            log.warning(
                f"{path} is on a network file system ({kind}), which LMDB does not support.\n"
                "Put the corpus on a local disk, and keep a pack here with --checkpoint."
            )
