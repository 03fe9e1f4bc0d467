"""A pack: a corpus's records in one compressed file that is the same on every machine.

The file is a signature followed by numbered chunks. Each chunk holds some records, and has its own
marker and checksum, so a salvage can find the undamaged chunks of a damaged pack.
"""

import mmap
import struct
import zlib
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache, partial
from typing import BinaryIO

from fuzzcore.corpus.storage.records import (
    BATCH_BYTES,
    Batch,
    CorruptRecord,
    RecoveredRecord,
    expect,
)

MAGIC = b"\x89fuzzcore pack\r\n"

_MARKER = b"\x89chk"
#: The start of a chunk: the marker, its number, its compressed size, its full size and a CRC.
_CHUNK = struct.Struct("<4sIQQI")
#: The start of an entry in a chunk: the sizes of the key and of the record.
_ENTRY = struct.Struct("<HQ")
#: A chunk is large enough to compress well, and small because one flipped bit loses all of it.
_CHUNK_BYTES = 2**16
_CHUNKS_IN_MEMORY = 16
#: Most findings are smaller than this, so listing them decompresses no chunk a second time.
_SMALL_RECORD_BYTES = 768


def write_pack(file: BinaryIO, records: Iterable[tuple[str, bytes]]) -> None:
    """Write encoded records as a pack, in the order given."""
    file.write(MAGIC)
    for number, chunk in enumerate(_chunks(records)):
        stored = zlib.compress(chunk, 6 if len(chunk) < 16 * _CHUNK_BYTES else 1)
        fields = _MARKER, number, len(stored), len(chunk)
        file.write(_CHUNK.pack(*fields, _checksum(fields, stored)) + stored)


def _chunks(records: Iterable[tuple[str, bytes]]) -> Iterator[bytes]:
    """Yield uncompressed chunks. An empty one ends the pack, so that any cut is noticed."""
    chunk = bytearray()
    for key, data in records:
        chunk += _ENTRY.pack(len(key.encode()), len(data)) + key.encode() + data
        if len(chunk) >= _CHUNK_BYTES:
            yield bytes(chunk)
            chunk.clear()
    if chunk:
        yield bytes(chunk)
    yield b""


def _checksum(fields: tuple[bytes, int, int, int], stored: bytes) -> int:
    return zlib.crc32(stored, zlib.crc32(_CHUNK.pack(*fields, 0)[:-4]))


class Pack:
    """A pack as a `Source` of records. Chunks are decompressed only when they are needed.

    Only the keys, the small records and a few chunks stay in memory.
    """

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._size = file, file.seek(0, 2)
        self._chunk = lru_cache(_CHUNKS_IN_MEMORY)(self._read_chunk)
        #: For each key, the record if it is small, and else where its chunk starts in the file.
        self._index: dict[bytes, bytes | int] = {}
        #: Where each chunk starts whose keys are not in the index yet.
        self._unread: deque[int] = deque()

    def read_index(self) -> None:
        """Check every chunk's checksum and place. Call this before reading any record."""
        self._file.seek(0)
        if self._file.read(len(MAGIC)) != MAGIC:
            raise CorruptRecord("it does not start as a pack does")
        start = len(MAGIC)
        while True:
            number, length, stored = self._compressed(start)
            if number != len(self._unread):
                raise CorruptRecord(f"chunk {len(self._unread):,} of it is missing or out of place")
            end = start + _CHUNK.size + len(stored)
            if not length:
                break
            self._unread.append(start)
            start = end
        if end != self._size:
            raise CorruptRecord("it goes on after its end")

    def get(self, key: bytes) -> bytes | None:
        # The findings lie in the middle of a pack, so other records are sought from both ends.
        while key not in self._index and self._unread:
            self._index_chunk(-1 if len(self._unread) % 2 else 0)
        found = self._index.get(key)
        return self._record_in(found, key) if isinstance(found, int) else found

    def keys(self, prefix: bytes) -> Iterator[bytes]:
        self.verify()
        return (key for key in self._index if key.startswith(prefix))

    def batches(self, prefix: bytes) -> Iterator[Batch]:
        batch: Batch = {}
        size = 0
        for key in self.keys(prefix):
            found = self._index[key]
            batch[key] = data = self._record_in(found, key) if isinstance(found, int) else found
            size += len(data)
            if size >= BATCH_BYTES:
                yield batch
                batch, size = {}, 0
        yield batch

    def verify(self) -> None:
        """Decompress the chunks that are not in the index yet, which checks their contents."""
        while self._unread:
            self._index_chunk(0)

    def recover(self) -> Iterator[RecoveredRecord]:
        """Scan for undamaged chunks, and yield each record's key with a function that reads it.

        This works on a damaged pack, on which `read_index` fails.
        """
        if not self._size:
            return
        with mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            start = -1
            while (start := data.find(_MARKER, start + 1)) >= 0:
                with suppress(CorruptRecord):
                    for key in self._chunk(start):
                        yield key, partial(self._record_in, start, key)

    def _index_chunk(self, place: int) -> None:
        """Move the chunk at this place in `_unread` into the index."""
        start = self._unread[place]
        records = self._chunk(start)
        if not self._index.keys().isdisjoint(records):
            raise CorruptRecord(f"the chunk at byte {start:,} is out of place")
        for key, data in records.items():
            self._index[key] = data if len(data) <= _SMALL_RECORD_BYTES else start
        del self._unread[place]

    def _record_in(self, start: int, key: bytes) -> bytes:
        return self._chunk(start)[key]

    def _compressed(self, start: int) -> tuple[int, int, bytes]:
        """Return the number, the full size and the checked data of the chunk at this offset."""
        if start + _CHUNK.size > self._size:
            raise CorruptRecord("it is cut short")
        with _reading_chunk(start):
            self._file.seek(start)
            marker, number, size, length, checksum = _CHUNK.unpack(self._file.read(_CHUNK.size))
            if start + _CHUNK.size + size > self._size:
                raise CorruptRecord("it is cut short")
            stored = self._file.read(size)
            expect(checksum == _checksum((marker, number, size, length), stored))
            return number, length, stored

    def _read_chunk(self, start: int) -> Batch:
        """Return the records of the chunk at the offset `start`."""
        _, length, stored = self._compressed(start)
        with _reading_chunk(start):
            # The limit keeps a stream that is longer than declared from filling the memory.
            chunk = zlib.decompressobj().decompress(stored, length + 1)
            expect(len(chunk) == length)
            return _entries(chunk)


@contextmanager
def _reading_chunk(start: int) -> Iterator[None]:
    """Turn the errors of a block that reads the chunk at this offset into CorruptRecord."""
    try:
        yield
    except (struct.error, ValueError, OverflowError, zlib.error, OSError) as error:
        raise CorruptRecord(f"the chunk at byte {start:,} is broken") from error


def _entries(chunk: bytes) -> Batch:
    """Return the encoded records of an uncompressed chunk."""
    records, place = {}, 0
    while place < len(chunk):
        key_size, size = _ENTRY.unpack_from(chunk, place)
        middle = place + _ENTRY.size + key_size
        place = middle + size
        records[chunk[middle - key_size : middle]] = chunk[middle:place]
    return records
