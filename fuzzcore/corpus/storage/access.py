"""Opening a corpus or a pack: `snapshot` to read it, and `creating` or `writing` to change it.

Damage becomes an error for the user here. `locks.py` keeps a second writer out.
"""

import errno
import os
import shlex
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from fuzzcore.corpus.schema.migrations import fully_redacted, migrated
from fuzzcore.corpus.state import require_undamaged
from fuzzcore.corpus.storage.lmdb import DATA_FILE, LOCK_FILE, Store, last_commit, write_database
from fuzzcore.corpus.storage.locks import LOCK_FILES, edit_lock, promise_to_pause, run_lock
from fuzzcore.corpus.storage.pack import MAGIC, Pack
from fuzzcore.corpus.storage.records import CorruptRecord, Record, Snapshot
from fuzzcore.errors import InputError, RunError
from fuzzcore.util.files import describe_os_error

_UNFINISHED = "unfinished.mdb"
_NAME_A_CORPUS = (
    "Name the folder that `fuzzcore run` got as -o, or a file that `fuzzcore pack` wrote."
)


class DamagedCorpus(InputError):
    """A corpus or a pack is damaged. `damage` says how, without the path and the hint."""

    def __init__(self, path: Path, damage: str) -> None:
        super().__init__(
            f"the {'pack' if path.is_file() else 'corpus'} {path} is damaged: {damage}.",
            "Copy it again from where it came, or save what is whole: "
            f"fuzzcore check {shlex.quote(str(path))} --salvage NEW",
        )
        self.damage = damage


def require_corpus(path: Path) -> None:
    """Raise InputError unless `path` is a file or a folder that has a corpus's data file."""
    with _reporting_read_errors(path):
        if not path.exists():
            raise InputError(f"the corpus {path} does not exist.", _NAME_A_CORPUS)
        if not (path.is_file() or (path / DATA_FILE).is_file()):
            raise InputError(f"{path} is not a corpus: it has no {DATA_FILE}.", _NAME_A_CORPUS)


@contextmanager
def _reporting_read_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"cannot read {path}: {error.strerror}.", "Check its permissions."
        ) from error


def open_data_file(path: Path) -> BinaryIO:
    """Open a pack, or the data file of a corpus, for reading."""
    require_corpus(path)
    with _reporting_read_errors(path):
        if path.is_file():
            return path.open("rb")
        # A buffer would keep pages that the writer has since replaced.
        return (path / DATA_FILE).open("rb", buffering=0)


@contextmanager
def reporting_damage(path: Path) -> Iterator[None]:
    """Turn a CorruptRecord into an error that names `path` and tells the user what to do."""
    try:
        yield
    except CorruptRecord as error:
        raise DamagedCorpus(path, str(error)) from error


@contextmanager
def snapshot(path: Path, with_totals: bool = True) -> Iterator[Snapshot]:
    """Open the last commit of a corpus or a pack, migrated in memory to the current format.

    Keep the block short. A running campaign cannot reuse pages meanwhile, so its file grows.
    A reader that needs no totals opens an older format faster with `with_totals=False`.
    """
    with open_data_file(path) as file, reporting_damage(path):
        if path.is_file():
            yield migrated(Snapshot(path, _read_pack(path, file), {}), with_totals)
        else:
            with last_commit(path, file) as tree:
                yield migrated(Snapshot(path, tree, {}), with_totals)


def _read_pack(path: Path, file: BinaryIO) -> Pack:
    """Return the pack in `file`, with its index read.

    Raise InputError if less than half of the signature matches. With more, the file is taken for a
    pack, which may be damaged.
    """
    start = file.read(len(MAGIC))
    matches = sum(expected == found for expected, found in zip(MAGIC, start, strict=False))
    if matches < len(start) / 2:
        raise InputError(f"{path} is not a corpus: it is a file, and no pack.", _NAME_A_CORPUS)
    pack = Pack(file)
    pack.read_index()
    return pack


def has_corpus(path: Path) -> bool:
    """Return whether the folder `path` holds a corpus."""
    return (path / DATA_FILE).exists()


def require_folder(path: Path) -> None:
    """Raise InputError unless `path` is a corpus's folder. A pack is refused."""
    require_corpus(path)
    if path.is_file():
        raise InputError(
            f"{path} is a pack, which is never written to.",
            f"Unpack it first: fuzzcore merge {shlex.quote(str(path))} -o CORPUS",
        )


def require_empty(path: Path) -> None:
    """Raise InputError if creating a corpus at `path` could overwrite anything."""
    if has_corpus(path):
        raise InputError(
            f"there is already a corpus at {path}, and fuzzcore never overwrites one.",
            f"Go on with `fuzzcore resume {shlex.quote(str(path))}`, or pass another -o.",
        )
    leftovers = {*LOCK_FILES, _UNFINISHED}  # left behind by a run that was killed early
    if path.exists() and (not path.is_dir() or {p.name for p in path.iterdir()} - leftovers):
        raise InputError(
            f"{path} exists, and is not an empty folder.", "Pass -o a path that is new or empty."
        )


@contextmanager
def creating(path: Path, records: Iterable[tuple[str, Record | bytes]]) -> Iterator[Store]:
    """Create a corpus of `records`, and give its store. The corpus appears whole or not at all."""
    require_empty(path)
    was_there = path.exists()
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        error_type = RunError if error.errno in (errno.ENOSPC, errno.EDQUOT) else InputError
        raise error_type(
            f"cannot create the corpus {path}: {describe_os_error(error)}.",
            "Pass -o a path that you can write.",
        ) from error
    with run_lock(path):
        require_empty(path)  # another run may have won the race for this folder
        try:
            (path / _UNFINISHED).unlink(missing_ok=True)
            write_database(path, _UNFINISHED, records)
        except BaseException:
            remove(path, keep_folder=was_there)
            raise
        (path / _UNFINISHED).replace(path / DATA_FILE)
        sync_folder(path)
        with closing(Store(path)) as store:
            yield store


def create(path: Path, records: Iterable[tuple[str, Record | bytes]]) -> None:
    """Create a corpus of `records`, and close it."""
    with creating(path, records):
        pass


def remove(path: Path, keep_folder: bool = False) -> None:
    """Delete a corpus. Call this only for a corpus that the current command has just created."""
    for name in (_UNFINISHED, DATA_FILE, LOCK_FILE, *LOCK_FILES):
        (path / name).unlink(missing_ok=True)
    if not keep_folder:
        with suppress(OSError):
            path.rmdir()


@contextmanager
def writing(path: Path, pauses: bool = False) -> Iterator[Store]:
    """Lock a corpus, migrate it to the current format, and give its store.

    The corpus is checked in full first, because writing to a damaged file would spread the damage.
    Pass `pauses` for a search, which makes way for editors.
    """
    require_folder(path)
    with run_lock(path):
        if pauses:
            promise_to_pause(path)
        with _open_store(path, checks_all=True) as store:
            yield store


@contextmanager
def editing(path: Path, checks_all: bool = True) -> Iterator[Store]:
    """Like `writing`, for a short change. A search that is running there pauses for the block.

    Without `checks_all`, the caller must have read every record that it replaces.
    """
    require_folder(path)
    with edit_lock(path), _open_store(path, checks_all) as store:
        yield store


@contextmanager
def _open_store(path: Path, checks_all: bool) -> Iterator[Store]:
    with snapshot(path) as records:
        changes = fully_redacted(records).changes
        if checks_all or changes:
            require_undamaged(records)
    with closing(Store(path)) as store:
        if changes:
            store.commit(changes)
        yield store


def sync_folder(path: Path) -> None:
    """Flush a folder to the disk, so that a renamed file in it survives a power cut."""
    with suppress(OSError):  # not every system can open a folder
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
