"""LMDB: atomic commits for the one writer, and a stable view of one commit for each reader.

A reader opens an LMDB transaction only to keep the writer from reusing the pages of a commit. It
reads those pages with `pages.Tree`.

A *guest* is a reader without write access, such as a colleague. It cannot enter itself in LMDB's
table of readers. It takes a shared lock on the data file instead, and a writer that sees this lock
keeps a transaction open on the guest's behalf.
"""

import errno
import os
import shutil
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import lmdb

from fuzzcore.corpus.storage.pages import Tree, read_meta, read_metas
from fuzzcore.corpus.storage.records import Changes, CorruptRecord, Record, encoded
from fuzzcore.errors import InputError, RunError

if sys.platform != "win32":
    import fcntl

DATA_FILE = "data.mdb"
LOCK_FILE = "lock.mdb"

_FIRST_MAP_SIZE = 64 * 2**20
_LEAST_FREE_BYTES = 2**20
#: A new corpus is written in commits of this size. LMDB holds a transaction in memory, and there
#: may be gigabytes of seeds.
_BYTES_PER_FIRST_COMMIT = 2**25
#: LMDB reuses the pages of a commit only after this many further commits.
_COMMITS_BEFORE_REUSE = 2
#: The room that is added to LMDB's memory map before a transaction is opened for a guest.
_SPARE_BYTES_FOR_GUESTS = 2**28
_TRIES_TO_CATCH_A_COMMIT, _SECONDS_BETWEEN_TRIES = 20, 0.001

# LMDB lets a process open a file only once, and allows no transaction while the map is resized.
# So readers share the environment that this process has open, and all transactions take one lock.
_process_lock = threading.RLock()
_environments: dict[Path, lmdb.Environment] = {}


@contextmanager
def last_commit(path: Path, file: BinaryIO) -> Iterator[Tree]:
    """Give the tree of the last commit, whose pages the writer does not reuse within the block.

    `file` is the data file of the corpus at `path`, opened without a buffer.
    """
    page_size = read_metas(file)[0].page_size  # checked first: LMDB would divide by a size of 0
    with _process_lock, ExitStack() as stack:
        try:
            environment = _environments.get(path.resolve()) or stack.enter_context(
                _read_only_environment(path)
            )
            if not environment.flags()["lock"]:
                stack.enter_context(_as_guest(path, file, page_size))
            tree = _hold_last_commit(environment, file, page_size, stack)
        except lmdb.Error as error:
            raise CorruptRecord(f"LMDB cannot read it ({error})") from error
        yield tree


@contextmanager
def _as_guest(path: Path, file: BinaryIO, page_size: int) -> Iterator[None]:
    """Ask the writer to protect the pages that a guest reads within the block.

    The protection ends if the writer stops or has to enlarge its map. So once further commits have
    been made, a bad record does not prove that the corpus is damaged.
    """

    def latest() -> int:
        return max(read_meta(file, number, page_size).commit for number in (0, 1))

    _announce_guest(file)
    first = latest()
    try:
        yield
    except CorruptRecord as error:
        if latest() < first + _COMMITS_BEFORE_REUSE:
            raise
        raise InputError(f"{path} changed while it was read.", "Try again.") from error


def _hold_last_commit(
    environment: lmdb.Environment, file: BinaryIO, page_size: int, stack: ExitStack
) -> Tree:
    """Return the tree of the last commit, protected by a transaction that lasts as long as `stack`.

    A writer may commit between the steps here, which looks like damage, so a failure is retried.
    """
    last_error = CorruptRecord("the two first pages of its file disagree")
    for _ in range(_TRIES_TO_CATCH_A_COMMIT):
        with ExitStack() as attempt:
            try:
                held = attempt.enter_context(environment.begin()).id()
                # A transaction sees a commit only once that is synced, so the file may hold a newer
                # commit. The transaction protects the pages of all newer commits too.
                commit = max(held, *(read_meta(file, n, page_size).commit for n in (0, 1)))
                # The order matters. If the second page is still the older one after the first
                # was read, then nobody had begun to overwrite the first.
                meta = read_meta(file, commit % 2, page_size)
                previous = read_meta(file, (commit + 1) % 2, page_size)
                if meta.commit == commit:
                    tree = Tree(file, meta)
                    tree.read_free_list(previous)
                    stack.push(attempt.pop_all())
                    return tree
            except lmdb.MapResizedError:  # the writer has grown the map since it was opened here
                environment.set_mapsize(0)
            except CorruptRecord as error:
                last_error = error
        time.sleep(_SECONDS_BETWEEN_TRIES)
    raise last_error


@contextmanager
def _read_only_environment(path: Path) -> Iterator[lmdb.Environment]:
    """Open LMDB for reading. If this user cannot write or create the lock file, use no lock."""
    lock_file = path / LOCK_FILE
    # Only the corpus's owner creates a lock file, because a colleague's would keep the owner from
    # writing. Creating it on a full disk would end the process with SIGBUS.
    is_owner = sys.platform == "win32" or (path / DATA_FILE).stat().st_uid == os.geteuid()
    is_there = lock_file.exists() and lock_file.stat().st_size > 0
    lock = os.access(lock_file if lock_file.exists() else path, os.W_OK)
    lock &= is_there or (_has_room(path) and is_owner)
    with lmdb.open(str(path), readonly=True, lock=lock, create=False, mode=0o666) as environment:
        _environments[path.resolve()] = environment
        try:
            yield environment
        finally:
            del _environments[path.resolve()]


def _announce_guest(file: BinaryIO) -> None:
    """Take a shared lock on the data file, which needs no write access and ends on closing."""
    if sys.platform != "win32":
        with suppress(OSError):  # not every file system has locks
            fcntl.flock(file, fcntl.LOCK_SH)


def _has_guests(data_file: Path) -> bool:
    """Return whether any reader holds the lock of `_announce_guest`."""
    if sys.platform != "win32":
        with suppress(OSError), data_file.open("rb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
    return False


def _has_room(path: Path) -> bool:
    return shutil.disk_usage(path).free >= _LEAST_FREE_BYTES


def _has_reached_size_limit(file: Path) -> bool:
    """Return whether `file` is as large as `ulimit -f` allows, which LMDB calls an I/O error."""
    with suppress(ImportError, OSError):
        import resource

        return 0 <= resource.getrlimit(resource.RLIMIT_FSIZE)[0] <= file.stat().st_size
    return False


def write_database(path: Path, name: str, records: Iterable[tuple[str, Record | bytes]]) -> None:
    """Write a new database to the file `name` in the folder `path`. Nobody else may open it yet."""
    with closing(Store(path, name)) as store:
        batch: dict[str, bytes] = {}
        size = 0
        for key, record in records:
            batch[key] = encoded(key, record)
            size += len(batch[key])
            if size >= _BYTES_PER_FIRST_COMMIT:
                store.commit(batch)
                batch, size = {}, 0
        store.commit(batch)


class Store:
    """The writer's handle on a corpus. Get one from `access.writing` or `access.creating`.

    Those two take the run lock and verify the file. This class does neither.
    """

    def __init__(self, path: Path, name: str = DATA_FILE) -> None:
        self.path, self._data = path, path / name
        self._key = path.resolve() if name == DATA_FILE else self._data
        self._guest_transaction: lmdb.Transaction | None = None
        self.open()

    def open(self) -> None:
        """Open the database, which another writer may have changed since `close`."""
        path, data, is_final = self.path, self._data, self._data.name == DATA_FILE
        if not _has_room(path):  # lmdb.open would die of SIGBUS
            raise self._cannot_write("the disk is full")
        map_size = _FIRST_MAP_SIZE + (2 * data.stat().st_size if data.exists() else 0)
        with _process_lock:
            try:
                self._environment = lmdb.open(
                    str(path if is_final else data),
                    map_size=map_size,
                    subdir=is_final,
                    lock=is_final,
                    mode=0o666,
                    lib_version=0,  # the file format that every py-lmdb reads
                )
            except lmdb.Error as error:
                raise self._cannot_write(str(error)) from error
            _environments[self._key] = self._environment

    def commit(self, changes: Changes) -> None:
        """Write all of `changes` or none of them."""
        with _process_lock:
            try:
                self._environment.reader_check()  # a killed reader would pin old pages for ever
                self._hold_for_guests()
                while not self._try_commit(changes):
                    self._end_guest_transaction()
                    self._environment.set_mapsize(2 * self._environment.info()["map_size"])
                    self._hold_for_guests()
            except lmdb.Error as error:
                raise self._cannot_write(str(error)) from error

    def _hold_for_guests(self) -> None:
        """Open a read transaction if guests are reading, to keep their pages. Otherwise end it."""
        if not _has_guests(self._data):
            self._end_guest_transaction()
        elif self._guest_transaction is None:
            # The map cannot grow while a transaction is open, so it is enlarged first.
            map_size = 2 * self._data.stat().st_size + _SPARE_BYTES_FOR_GUESTS
            if map_size > self._environment.info()["map_size"]:
                self._environment.set_mapsize(map_size)
            self._guest_transaction = self._environment.begin()

    def _end_guest_transaction(self) -> None:
        if self._guest_transaction is not None:
            self._guest_transaction.abort()
            self._guest_transaction = None

    def _try_commit(self, changes: Changes) -> bool:
        """Commit `changes`, or return False if the map is too small for them."""
        try:
            with self._environment.begin(write=True) as transaction:
                for key in sorted(changes):
                    if (record := changes[key]) is None:
                        transaction.delete(key.encode())
                    else:
                        transaction.put(key.encode(), encoded(key, record))
        except lmdb.MapFullError:
            return False
        return True

    def close(self) -> None:
        with _process_lock:
            if _environments.get(self._key) is self._environment:
                del _environments[self._key]
            self._guest_transaction = None
            self._environment.close()

    def _cannot_write(self, reason: str) -> RunError:
        """Return the error for a failed write, with a clearer reason than LMDB's if one applies."""
        if not _has_room(self.path):
            reason = "the disk is full"
        elif _has_reached_size_limit(self._data):
            reason = os.strerror(errno.EFBIG)
        return RunError(
            f"cannot write to the corpus {self.path}: {reason}.",
            "Check the free space, quota and permissions there. What was saved before is intact, "
            "and `fuzzcore resume` goes on from it.",
        )
