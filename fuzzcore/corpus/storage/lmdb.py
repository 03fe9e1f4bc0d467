"""LMDB: atomic commits for the one writer, and a hold on one commit for each reader."""

import errno
import os
import shutil
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import lmdb

from fuzzcore.corpus.storage.file_locks import is_ours, is_shared, share
from fuzzcore.corpus.storage.records import CorruptRecord, Record
from fuzzcore.corpus.storage.recovery import Tree, read_meta, read_metas
from fuzzcore.corpus.storage.snapshot import Changes, encoded
from fuzzcore.errors import InputError, RunError

DATA_FILE = "data.mdb"
LOCK_FILE = "lock.mdb"

_FIRST_MAP_SIZE = 64 * 2**20
_LEAST_FREE_BYTES = 2**20
#: LMDB holds a transaction in memory, and there may be gigabytes of seeds.
_BYTES_PER_FIRST_COMMIT = 2**25
#: LMDB reuses the pages of a commit only after so many more.
_COMMITS_BEFORE_REUSE = 2
_ROOM_FOR_GUESTS = 2**28
_TRIES_TO_CATCH_A_COMMIT, _SECONDS_BETWEEN_TRIES = 20, 0.001

# LMDB allows one open per process, and no transaction while the map is resized. So readers borrow
# an environment that this process has, and all transactions here take turns.
_turn = threading.RLock()
_open: dict[Path, lmdb.Environment] = {}


@contextmanager
def last_commit(path: Path, file: BinaryIO) -> Iterator[Tree]:
    """`file` is the corpus's data, unbuffered. While this lasts, the writer reuses no page."""
    metas = read_metas(file)  # LMDB would divide by a page size of 0
    with _turn, ExitStack() as stack:
        try:
            environment = _open.get(path.resolve()) or stack.enter_context(_reading(path))
            if not environment.flags()["lock"]:
                stack.enter_context(_as_guest(path, file, metas[0].page_size))
            tree = _hold(environment, file, metas[0].page_size, stack)
        except lmdb.Error as error:
            raise CorruptRecord(f"LMDB cannot read it ({error})") from error
        yield tree


@contextmanager
def _as_guest(path: Path, file: BinaryIO, page_size: int) -> Iterator[None]:
    """For a reader that may not write LMDB's table of readers. The writer holds a commit for it.

    A writer that stops, or has to grow its map, lets go. So a flaw proves no damage after commits.
    """

    def latest() -> int:
        return max(read_meta(file, number, page_size).commit for number in (0, 1))

    share(file)
    first = latest()
    try:
        yield
    except CorruptRecord as flaw:
        if latest() < first + _COMMITS_BEFORE_REUSE:
            raise
        raise InputError(f"{path} changed while it was read.", "Try again.") from flaw


def _hold(environment: lmdb.Environment, file: BinaryIO, page_size: int, stack: ExitStack) -> Tree:
    """A writer may commit between our steps, so what looks like damage is tried again."""
    flaw = CorruptRecord("the two first pages of its file disagree")
    for _ in range(_TRIES_TO_CATCH_A_COMMIT):
        with ExitStack() as attempt:
            try:
                held = attempt.enter_context(environment.begin()).id()
                # LMDB names a commit only once it is synced. Holding one protects the later too.
                commit = max(held, *(read_meta(file, n, page_size).commit for n in (0, 1)))
                # In this order: while the other is older, nobody has begun to overwrite ours.
                ours, other = (read_meta(file, (commit + turn) % 2, page_size) for turn in (0, 1))
                if ours.commit == commit:
                    tree = Tree(file, ours)
                    tree.read_free_list(other)
                    stack.push(attempt.pop_all())
                    return tree
            except lmdb.MapResizedError:  # the writer has grown the map since we opened it
                environment.set_mapsize(0)
            except CorruptRecord as error:
                flaw = error
        time.sleep(_SECONDS_BETWEEN_TRIES)
    raise flaw


@contextmanager
def _reading(path: Path) -> Iterator[lmdb.Environment]:
    lock_file = path / LOCK_FILE
    # On a full disk, making the file would be SIGBUS. A file that a colleague made would keep the
    # owner from writing.
    is_there = lock_file.exists() and lock_file.stat().st_size > 0
    lock = os.access(lock_file if lock_file.exists() else path, os.W_OK)
    lock &= is_there or (_has_room(path) and is_ours(path / DATA_FILE))
    with lmdb.open(str(path), readonly=True, lock=lock, create=False, mode=0o666) as environment:
        _open[path.resolve()] = environment
        try:
            yield environment
        finally:
            del _open[path.resolve()]


def _has_room(path: Path) -> bool:
    return shutil.disk_usage(path).free >= _LEAST_FREE_BYTES


def _has_reached_size_limit(file: Path) -> bool:
    """Under `ulimit -f` a write is cut short, which LMDB calls an input/output error."""
    with suppress(ImportError, OSError):
        import resource

        return 0 <= resource.getrlimit(resource.RLIMIT_FSIZE)[0] <= file.stat().st_size
    return False


def write_first(path: Path, name: str, records: Iterable[tuple[str, Record | bytes]]) -> None:
    """A new database in the file `name` of the folder `path`, which nobody else has open."""
    with closing(Store(path, name)) as store:
        batch: dict[str, bytes] = {}
        size = 0
        for key, record in records:
            batch[key] = encoded(key, record)
            if (size := size + len(batch[key])) >= _BYTES_PER_FIRST_COMMIT:
                store.commit(batch)
                batch, size = {}, 0
        store.commit(batch)


class Store:
    """The writer's handle. The caller holds the run lock, and has verified the file."""

    def __init__(self, path: Path, name: str = DATA_FILE) -> None:
        self.path, self._key = path, path.resolve() if name == DATA_FILE else path / name
        data, is_final = path / name, name == DATA_FILE
        self._data = data
        self._held: lmdb.Transaction | None = None
        if not _has_room(path):  # lmdb.open would die of SIGBUS
            raise self._cannot_write("the disk is full")
        map_size = _FIRST_MAP_SIZE + (2 * data.stat().st_size if data.exists() else 0)
        with _turn:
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
            _open[self._key] = self._environment

    def commit(self, changes: Changes) -> None:
        """Write all of `changes` or none of them."""
        with _turn:
            try:
                self._environment.reader_check()  # a killed reader would pin old pages for ever
                self._hold_for_guests()
                while not self._try_commit(changes):
                    self._let_go()
                    self._environment.set_mapsize(2 * self._environment.info()["map_size"])
                    self._hold_for_guests()
            except lmdb.Error as error:
                raise self._cannot_write(str(error)) from error

    def _hold_for_guests(self) -> None:
        """Keep the last commit's pages for as long as a reader without write access is there."""
        if not is_shared(self._data):
            self._let_go()
        elif self._held is None:
            # The map cannot grow while a commit is held, so it grows now.
            wanted = 2 * self._data.stat().st_size + _ROOM_FOR_GUESTS
            if wanted > self._environment.info()["map_size"]:
                self._environment.set_mapsize(wanted)
            self._held = self._environment.begin()

    def _let_go(self) -> None:
        if self._held is not None:
            self._held.abort()
            self._held = None

    def _try_commit(self, changes: Changes) -> bool:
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
        with _turn:
            del _open[self._key]
            self._environment.close()

    def _cannot_write(self, reason: str) -> RunError:
        if not _has_room(self.path):
            reason = "the disk is full"
        elif _has_reached_size_limit(self._data):
            reason = os.strerror(errno.EFBIG)
        return RunError(
            f"cannot write to the corpus {self.path}: {reason}.",
            "Check the free space, quota and permissions there. What was saved before is intact, "
            "and `fuzzcore resume` goes on from it.",
        )
