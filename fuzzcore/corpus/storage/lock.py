"""The corpus folder: making a new one, and the lock that keeps a second campaign out."""

import errno
import os
import platform
import shlex
from collections.abc import Iterable, Iterator
from contextlib import (
    AbstractContextManager,
    ExitStack,
    closing,
    contextmanager,
    nullcontext,
    suppress,
)
from pathlib import Path

from filelock import FileLock, Timeout

from fuzzcore.corpus.integrity import require_whole
from fuzzcore.corpus.schema.migrations import fully_redacted
from fuzzcore.corpus.storage.access import require_corpus, snapshot
from fuzzcore.corpus.storage.file_locks import excluding_writers
from fuzzcore.corpus.storage.lmdb import DATA_FILE, LOCK_FILE, Store, write_first
from fuzzcore.corpus.storage.records import Record
from fuzzcore.errors import InputError, RunError, log
from fuzzcore.util.files import reason_of, writing_to

_RUN_LOCK, _WRITER, _UNFINISHED = "run.lock", "run.pid", "unfinished.mdb"
# `idle` holds the lock for a moment, which must not turn a writer away.
_LOCK_PATIENCE_SECONDS = 2
_NETWORKED = ("nfs", "cifs", "smb", "lustre", "gpfs", "beegfs", "ceph", "fuse.sshfs")


def has_corpus(path: Path) -> bool:
    return (path / DATA_FILE).exists()


def require_folder(path: Path) -> None:
    require_corpus(path)
    if path.is_file():
        raise InputError(
            f"{path} is a pack, which is never written to.",
            f"Unpack it first: fuzzcore merge {shlex.quote(str(path))} -o CORPUS",
        )


def require_empty(path: Path) -> None:
    if has_corpus(path):
        raise InputError(
            f"there is already a corpus at {path}, and fuzzcore never overwrites one.",
            f"Go on with `fuzzcore resume {shlex.quote(str(path))}`, or pass another -o.",
        )
    leftovers = {_RUN_LOCK, _WRITER, _UNFINISHED}  # of a start that was killed
    if path.exists() and (not path.is_dir() or {p.name for p in path.iterdir()} - leftovers):
        raise InputError(
            f"{path} exists, and is not an empty folder.", "Pass -o a path that is new or empty."
        )


@contextmanager
def creating(path: Path, records: Iterable[tuple[str, Record | bytes]]) -> Iterator[Store]:
    """A new corpus that holds `records`. It appears whole, or not at all."""
    require_empty(path)
    was_there = path.exists()
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise (RunError if error.errno in (errno.ENOSPC, errno.EDQUOT) else InputError)(
            f"cannot create the corpus {path}: {reason_of(error)}.",
            "Pass -o a path that you can write.",
        ) from error
    with ExitStack() as stack:
        stack.enter_context(_run_lock(path))
        require_empty(path)  # another run may have won the race for this folder
        try:
            (path / _UNFINISHED).unlink(missing_ok=True)
            write_first(path, _UNFINISHED, records)
        except BaseException:
            remove(path, keep_folder=was_there)
            raise
        (path / _UNFINISHED).replace(path / DATA_FILE)
        sync_folder(path)
        yield stack.enter_context(closing(Store(path)))


def create(path: Path, records: Iterable[tuple[str, Record | bytes]]) -> None:
    with creating(path, records):
        pass


def remove(path: Path, keep_folder: bool = False) -> None:
    """Only for a corpus that this command has just made."""
    for name in (_UNFINISHED, DATA_FILE, LOCK_FILE, _RUN_LOCK, _WRITER):
        (path / name).unlink(missing_ok=True)
    if not keep_folder:
        with suppress(OSError):
            path.rmdir()


@contextmanager
def writing(path: Path) -> Iterator[Store]:
    """It is checked first, and brought to today's format. LMDB would spread any damage."""
    require_folder(path)
    with _run_lock(path):
        with snapshot(path) as records:
            require_whole(records)
            changes = fully_redacted(records).changes
        with closing(Store(path)) as store:
            if changes:
                store.commit(changes)
            yield store


def idle(path: Path) -> AbstractContextManager[bool]:
    """Whether it is certain that no campaign runs here. It needs no write access."""
    return excluding_writers(path / _RUN_LOCK)


@contextmanager
def unwritten(path: Path) -> Iterator[None]:
    """Keeps campaigns out of a corpus that is only read."""
    with idle(path) if path.is_dir() else nullcontext(True) as is_idle:
        if not is_idle:
            raise _running(path)
        yield


def sync_folder(path: Path) -> None:
    """So that a renaming in it outlasts a power cut."""
    with suppress(OSError):  # not every system can
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def _run_lock(path: Path) -> Iterator[None]:
    for own in (path, *(path / name for name in (DATA_FILE, LOCK_FILE))):
        if own.exists() and not os.access(own, os.W_OK):
            raise InputError(
                f"{'the folder ' * own.is_dir()}{own} is read-only.",
                "Use a folder that you can write.",
            )
    lock = FileLock(path / _RUN_LOCK)
    with writing_to(f"to the corpus {path}"):
        try:
            lock.acquire(timeout=_LOCK_PATIENCE_SECONDS)
        except Timeout:
            raise _running(path) from None
    try:
        with suppress(OSError):  # the store tells of a full disk
            (path / _WRITER).write_text(f"{os.getpid()} on {platform.node()}")
        _warn_if_networked(path)
        yield
    finally:
        (path / _WRITER).unlink(missing_ok=True)
        lock.release()


def _running(path: Path) -> InputError:
    return InputError(
        f"another campaign is running in {path}{_writer_of(path)}.",
        f"Stop it first, or watch it with `fuzzcore status {shlex.quote(str(path))}`.",
    )


def _writer_of(path: Path) -> str:
    try:
        return f", as process {(path / _WRITER).read_text()}"
    except (OSError, ValueError):
        return ""


def _warn_if_networked(path: Path, mounts: Path = Path("/proc/mounts")) -> None:
    with suppress(OSError, ValueError):
        kinds = {
            Path(place.replace("\\040", " ")): kind
            for _, place, kind, *_ in map(str.split, mounts.read_text().splitlines())
        }
        places = (path.resolve(), *path.resolve().parents)
        kind = next((kinds[place] for place in places if place in kinds), "")
        if kind.startswith(_NETWORKED):
            log.warning(
                f"{path} is on a network file system ({kind}), which LMDB does not support.\n"
                "Put the corpus on a local disk, and keep a pack here with --checkpoint."
            )
