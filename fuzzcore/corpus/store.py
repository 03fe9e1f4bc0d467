"""Checksummed records in LMDB: snapshots for readers, atomic commits for the one writer."""

import os
import shutil
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import lmdb

from fuzzcore.corpus.records import DamagedRecord, Record, decode, encode
from fuzzcore.errors import InputError, RunError

DATA_FILE = "data.mdb"
LOCK_FILE = "lock.mdb"

_FIRST_MAP_SIZE = 64 * 2**20
_LEAST_FREE_BYTES = 2**20

# LMDB allows one open per process, and no transaction while the map is resized. So readers borrow
# a writer's environment if this process has one, and all transactions here take turns.
_turn = threading.RLock()
_writers: dict[Path, lmdb.Environment] = {}


def damaged(path: Path, what: str) -> InputError:
    return InputError(
        f"the corpus {path} is damaged: {what}.",
        "Restore it from a backup, or copy it again from where it came.",
    )


class Snapshot:
    """The records as of one commit."""

    def __init__(self, path: Path, transaction: lmdb.Transaction) -> None:
        self.path = path
        self._transaction = transaction

    def find(self, key: str) -> Record | None:
        data = self._transaction.get(key.encode())
        return None if data is None else self._decode(key.encode(), bytes(data))

    def get(self, key: str) -> Record:
        record = self.find(key)
        if record is None:
            raise damaged(self.path, f"the record '{key}' is missing")
        return record

    def under(self, prefix: str) -> Iterator[tuple[str, Record]]:
        """The records whose keys start with `prefix`, each with the rest of its key."""
        cursor = self._transaction.cursor()
        if cursor.set_range(prefix.encode()):
            for raw_key, data in cursor:
                key = bytes(raw_key)
                if not key.startswith(prefix.encode()):
                    return
                record = self._decode(key, bytes(data))
                yield key.decode().removeprefix(prefix), record

    def _decode(self, key: bytes, data: bytes) -> Record:
        try:
            return decode(key, data)
        except DamagedRecord:
            name = key.decode(errors="replace")
            raise damaged(self.path, f"the record {name!r} fails its checksum") from None


@contextmanager
def snapshot(path: Path) -> Iterator[Snapshot]:
    """Keep it short: while it lasts, the writer cannot reuse freed pages."""
    with _turn:
        shared = _writers.get(path.resolve())
        try:
            environment = shared or _open_to_read(path)
            try:
                with _begin_read(environment) as transaction:
                    yield Snapshot(path, transaction)
            finally:
                if not shared:
                    environment.close()
        except lmdb.Error as error:
            raise damaged(path, f"LMDB cannot read it ({error})") from error


def _open_to_read(path: Path) -> lmdb.Environment:
    lock_file = path / LOCK_FILE
    # A corpus on read-only media can have no lock table, and needs none.
    lock = os.access(lock_file if lock_file.exists() else path, os.W_OK)
    return lmdb.open(str(path), readonly=True, lock=lock, create=False)


def _begin_read(environment: lmdb.Environment) -> lmdb.Transaction:
    while True:
        try:
            return environment.begin()
        except lmdb.MapResizedError:  # the writer has grown the map since we opened it
            environment.set_mapsize(0)


class Store:
    """The writer's handle. The caller holds the run lock."""

    def __init__(self, path: Path) -> None:
        self._path, self._key = path, path.resolve()
        if shutil.disk_usage(path).free < _LEAST_FREE_BYTES:  # lmdb.open would die of SIGBUS
            raise self._cannot_write("the disk is full")
        data = path / DATA_FILE
        map_size = _FIRST_MAP_SIZE + (2 * data.stat().st_size if data.exists() else 0)
        with _turn:
            try:
                # lib_version=0 is the file format that every py-lmdb reads.
                self._environment = lmdb.open(
                    str(path), map_size=map_size, mode=0o666, lib_version=0
                )
            except lmdb.Error as error:
                raise self._cannot_write(str(error)) from error
            _writers[self._key] = self._environment

    def commit(self, changes: Mapping[str, Record | None]) -> None:
        """Write all of `changes` or none of them. None deletes a key."""
        with _turn:
            try:
                self._environment.reader_check()  # a killed reader would pin old pages for ever
                while not self._try_commit(changes):
                    self._environment.set_mapsize(2 * self._environment.info()["map_size"])
            except lmdb.Error as error:
                raise self._cannot_write(str(error)) from error

    def _try_commit(self, changes: Mapping[str, Record | None]) -> bool:
        try:
            with self._environment.begin(write=True) as transaction:
                for name in sorted(changes):
                    key, record = name.encode(), changes[name]
                    if record is None:
                        transaction.delete(key)
                    else:
                        transaction.put(key, encode(key, record))
        except lmdb.MapFullError:
            return False
        return True

    def close(self) -> None:
        with _turn:
            del _writers[self._key]
            self._environment.close()

    def _cannot_write(self, reason: str) -> RunError:
        return RunError(
            f"cannot write to the corpus {self._path}: {reason}.",
            "Check the free space, quota and permissions there. What was saved before is intact.",
        )
