"""The corpus folder: claiming a new one, and the lock that keeps a second campaign out."""

import os
import shlex
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from fuzzcore.corpus.records import Record
from fuzzcore.corpus.schema import SEED_BLOCK
from fuzzcore.corpus.store import DATA_FILE, LOCK_FILE, Store
from fuzzcore.errors import InputError

_BLOCKS_PER_COMMIT = 32
_RUN_LOCK = "run.lock"
# `idle` holds the lock for a moment, which must not turn a writer away.
_LOCK_PATIENCE_SECONDS = 2


def require_corpus(path: Path) -> None:
    if not path.exists():
        raise InputError(
            f"the corpus {path} does not exist.", "Name the folder that `fuzzcore run` got as -o."
        )
    if not (path / DATA_FILE).is_file():
        raise InputError(
            f"{path} is not a corpus: it has no {DATA_FILE}.",
            "Name the folder that `fuzzcore run` got as -o.",
        )


def require_vacant(path: Path) -> None:
    if (path / DATA_FILE).exists():
        raise InputError(
            f"there is already a corpus at {path}, and a run never overwrites one.",
            f"Go on with `fuzzcore resume {shlex.quote(str(path))}`, or pass another -o.",
        )
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise InputError(
            f"{path} exists, and is not an empty folder.", "Pass -o a path that is new or empty."
        )


@contextmanager
def creating(path: Path, records: Mapping[str, Record | None]) -> Iterator[Store]:
    """A new corpus that holds `records`. If they cannot be written, nothing is left behind."""
    require_vacant(path)
    was_there = path.exists()
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"cannot create the corpus {path}: {error.strerror}.",
            "Pass -o a path that you can write.",
        ) from error
    with ExitStack() as stack:
        stack.enter_context(_run_lock(path))
        if (path / DATA_FILE).exists():  # another run won the race for this folder
            require_vacant(path)
        try:
            store = stack.enter_context(closing(Store(path)))
            # LMDB holds a transaction in memory, and there may be gigabytes of seeds.
            blocks = [name for name in records if name.startswith(SEED_BLOCK)]
            for start in range(_BLOCKS_PER_COMMIT, len(blocks), _BLOCKS_PER_COMMIT):
                store.commit({name: records[name] for name in blocks[start:][:_BLOCKS_PER_COMMIT]})
            written = set(blocks[_BLOCKS_PER_COMMIT:])
            store.commit({name: record for name, record in records.items() if name not in written})
        except BaseException:
            stack.close()
            for name in (DATA_FILE, LOCK_FILE, _RUN_LOCK):
                (path / name).unlink(missing_ok=True)
            if not was_there:
                path.rmdir()
            raise
        yield store


@contextmanager
def writing(path: Path) -> Iterator[Store]:
    with _run_lock(path), closing(Store(path)) as store:
        yield store


@contextmanager
def idle(path: Path) -> Iterator[bool]:
    """Whether it is certain that no campaign runs here. If so, none starts within the block."""
    with ExitStack() as stack:
        is_idle = False
        with suppress(OSError):  # held, or not ours to take
            stack.enter_context(FileLock(path / _RUN_LOCK).acquire(timeout=0))
            is_idle = True
        yield is_idle


@contextmanager
def _run_lock(path: Path) -> Iterator[None]:
    if not os.access(path, os.W_OK):
        raise InputError(f"the folder {path} is read-only.", "Use a folder that you can write.")
    lock = FileLock(path / _RUN_LOCK)
    try:
        lock.acquire(timeout=_LOCK_PATIENCE_SECONDS)
    except Timeout:
        raise InputError(
            f"another campaign is running in {path}.",
            f"Stop it first, or watch it with `fuzzcore status {shlex.quote(str(path))}`.",
        ) from None
    try:
        yield
    finally:
        lock.release()
