"""A pack: a corpus's records in one compressed file that is the same on every machine."""

import mmap
import struct
import zlib
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import lru_cache, partial
from itertools import islice, takewhile
from typing import BinaryIO

from fuzzcore.corpus.storage.records import CorruptRecord

MAGIC = b"\x89fuzzcore pack\r\n"

_MARK = b"\x89chk"
_CHUNK = struct.Struct("<4sIQQI")  # the mark, its number, its size as stored and as read, a CRC
_ENTRY = struct.Struct("<HQ")  # the sizes of a key and of its record
#: Large enough to compress well, and no more than one flipped bit should cost.
_CHUNK_BYTES = 2**16
_CHUNKS_IN_MEMORY = 16


def write_pack(file: BinaryIO, records: Iterable[tuple[str, bytes]]) -> None:
    file.write(MAGIC)
    for number, chunk in enumerate(_chunks(records)):
        stored = zlib.compress(chunk, 6 if len(chunk) < 16 * _CHUNK_BYTES else 1)
        fields = _MARK, number, len(stored), len(chunk)
        file.write(_CHUNK.pack(*fields, _checksum(fields, stored)) + stored)


def _chunks(records: Iterable[tuple[str, bytes]]) -> Iterator[bytes]:
    """The last is empty, and only the last: a pack that was cut between two has no end."""
    chunk = bytearray()
    for key, data in records:
        chunk += _ENTRY.pack(len(key.encode()), len(data)) + key.encode() + data
        if len(chunk) >= _CHUNK_BYTES:
            yield bytes(chunk)
            chunk.clear()
    yield from ([bytes(chunk), b""] if chunk else [b""])


def _checksum(fields: tuple[bytes, int, int, int], stored: bytes) -> int:
    return zlib.crc32(stored, zlib.crc32(_CHUNK.pack(*fields, 0)[:-4]))


class Pack:
    """Every chunk is checked on opening. Only the keys stay in memory."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._size = file, file.seek(0, 2)
        self._chunk = lru_cache(_CHUNKS_IN_MEMORY)(self._read_chunk)
        self._places: dict[bytes, int] = {}
        self._keys: list[bytes] = []

    def read_index(self) -> None:
        self._file.seek(0)
        if self._file.read(len(MAGIC)) != MAGIC:
            raise CorruptRecord("it does not start as a pack does")
        start, expected = len(MAGIC), 0
        while True:
            number, end, records = self._chunk(start)
            if number != expected or not self._places.keys().isdisjoint(records):
                raise CorruptRecord(f"chunk {expected:,} of it is missing or out of place")
            if not records:
                break
            self._places |= dict.fromkeys(records, start)
            start, expected = end, expected + 1
        if end != self._size:
            raise CorruptRecord("it goes on after its end")
        self._keys = sorted(self._places)

    def get(self, key: bytes) -> bytes | None:
        return self._in(self._places[key], key) if key in self._places else None

    def keys(self, prefix: bytes) -> Iterator[bytes]:
        after = islice(self._keys, bisect_left(self._keys, prefix), None)
        return takewhile(lambda key: key.startswith(prefix), after)

    def verify(self) -> None:
        """`read_index` has."""

    def survivors(self) -> Iterator[tuple[bytes, Callable[[], bytes]]]:
        """The records of every whole chunk, each with a way to read it."""
        if not self._size:
            return
        with mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            start = -1
            while (start := data.find(_MARK, start + 1)) >= 0:
                with suppress(CorruptRecord):
                    for key in self._chunk(start)[2]:
                        yield key, partial(self._in, start, key)

    def _in(self, start: int, key: bytes) -> bytes:
        return self._chunk(start)[2][key]

    def _read_chunk(self, start: int) -> tuple[int, int, dict[bytes, bytes]]:
        """Its number, where it ends, and its records."""
        try:
            self._file.seek(start)
            mark, number, size, length, checksum = _CHUNK.unpack(self._file.read(_CHUNK.size))
            if (end := start + _CHUNK.size + size) > self._size:
                raise CorruptRecord("it is cut short")
            stored = self._file.read(size)
            if checksum != _checksum((mark, number, size, length), stored):
                raise ValueError
            # No further than it says, whatever the stream holds.
            chunk = zlib.decompressobj().decompress(stored, length + 1)
            if len(chunk) != length:
                raise ValueError
            return number, end, dict(_entries(chunk))
        except (struct.error, ValueError, OverflowError, zlib.error, OSError) as error:
            is_cut = start + _CHUNK.size > self._size
            what = "it is cut short" if is_cut else f"the chunk at byte {start:,} is broken"
            raise CorruptRecord(what) from error


def _entries(chunk: bytes) -> Iterator[tuple[bytes, bytes]]:
    place = 0
    while place < len(chunk):
        key_size, size = _ENTRY.unpack_from(chunk, place)
        middle = place + _ENTRY.size + key_size
        yield chunk[place + _ENTRY.size : middle], chunk[middle : middle + size]
        place = middle + size
