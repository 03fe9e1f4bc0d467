"""A pack: a corpus's records in one compressed file that is the same on every machine.

The file is a signature followed by numbered chunks. Each chunk holds some records, and has its own
marker and checksum, so a salvage can find the undamaged chunks of a damaged pack.
"""

import mmap
import struct
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache, partial
from typing import BinaryIO

from fuzzcore.corpus.storage.records import CorruptRecord, RecoveredRecord, expect

MAGIC = b"\x89fuzzcore pack\r\n"

_MARKER = b"\x89chk"
#: The start of a chunk: the marker, its number, its compressed size, its full size and a CRC.
_CHUNK = struct.Struct("<4sIQQI")
#: The start of an entry in a chunk: the sizes of the key and of the record.
_ENTRY = struct.Struct("<HQ")
#: A chunk is large enough to compress well, and small because one flipped bit loses all of it.
_CHUNK_BYTES = 2**16
_CHUNKS_IN_MEMORY = 16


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
    """A pack as a `Source` of records. Only the keys and a few chunks stay in memory."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._size = file, file.seek(0, 2)
        self._chunk = lru_cache(_CHUNKS_IN_MEMORY)(self._read_chunk)
        #: For each key, where its chunk starts in the file.
        self._chunk_starts: dict[bytes, int] = {}

    def read_index(self) -> None:
        """Check every chunk, and note its keys. Call this before `get` and `keys`."""
        self._file.seek(0)
        if self._file.read(len(MAGIC)) != MAGIC:
            raise CorruptRecord("it does not start as a pack does")
        start, expected = len(MAGIC), 0
        while True:
            number, end, records = self._chunk(start)
            if number != expected or not self._chunk_starts.keys().isdisjoint(records):
                raise CorruptRecord(f"chunk {expected:,} of it is missing or out of place")
            if not records:
                break
            self._chunk_starts |= dict.fromkeys(records, start)
            start, expected = end, expected + 1
        if end != self._size:
            raise CorruptRecord("it goes on after its end")

    def get(self, key: bytes) -> bytes | None:
        return self._record_in(self._chunk_starts[key], key) if key in self._chunk_starts else None

    def keys(self, prefix: bytes) -> Iterator[bytes]:
        return (key for key in self._chunk_starts if key.startswith(prefix))

    def verify(self) -> None:
        """Do nothing, because `read_index` has checked every chunk."""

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
                    for key in self._chunk(start)[2]:
                        yield key, partial(self._record_in, start, key)

    def _record_in(self, start: int, key: bytes) -> bytes:
        return self._chunk(start)[2][key]

    def _read_chunk(self, start: int) -> tuple[int, int, dict[bytes, bytes]]:
        """Return the number, the end offset and the records of the chunk at the offset `start`."""
        try:
            self._file.seek(start)
            marker, number, size, length, checksum = _CHUNK.unpack(self._file.read(_CHUNK.size))
            if (end := start + _CHUNK.size + size) > self._size:
                raise CorruptRecord("it is cut short")
            stored = self._file.read(size)
            expect(checksum == _checksum((marker, number, size, length), stored))
            # The limit keeps a stream that is longer than declared from filling the memory.
            chunk = zlib.decompressobj().decompress(stored, length + 1)
            expect(len(chunk) == length)
            return number, end, dict(_entries(chunk))
        except (struct.error, ValueError, OverflowError, zlib.error, OSError) as error:
            is_cut = start + _CHUNK.size > self._size
            what = "it is cut short" if is_cut else f"the chunk at byte {start:,} is broken"
            raise CorruptRecord(what) from error


def _entries(chunk: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Yield the key and the encoded record of each entry of an uncompressed chunk."""
    place = 0
    while place < len(chunk):
        key_size, size = _ENTRY.unpack_from(chunk, place)
        middle = place + _ENTRY.size + key_size
        yield chunk[place + _ENTRY.size : middle], chunk[middle : middle + size]
        place = middle + size
