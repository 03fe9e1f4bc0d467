"""The unit of storage: JSON and little-endian arrays under one checksum."""

import json
import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

_WORD = struct.Struct("<I")
_JSON = json.JSONEncoder(separators=(",", ":"), allow_nan=False)
_NONSENSE = (
    *(LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RecursionError),
    *(struct.error, safetensors.SafetensorError),
)


class CorruptRecord(Exception):
    """The bytes are not those that were written. Its text goes after "the corpus is damaged:"."""


@dataclass(frozen=True)
class Record:
    facts: dict[str, Any] = field(default_factory=dict)
    arrays: dict[str, NDArray[Any]] = field(default_factory=dict)


def encode(key: bytes, record: Record) -> bytes:
    facts = _JSON.encode(record.facts).encode()
    # safetensors writes an array's memory as it lies, whatever its strides.
    arrays = {name: np.require(array, requirements="C") for name, array in record.arrays.items()}
    body = _WORD.pack(len(facts)) + facts + (safetensors.numpy.save(arrays) if arrays else b"")
    return _checksum(key, body) + body


def verified(key: bytes, data: bytes) -> bytes:
    if data[: _WORD.size] != _checksum(key, data[_WORD.size :]):
        raise CorruptRecord(f"the record {key.decode(errors='replace')!r} fails its checksum")
    return data


def decode(key: bytes, data: bytes) -> Record:
    body = verified(key, data)[_WORD.size :]
    with parsing(key.decode(errors="replace")):
        end = _WORD.size + _WORD.unpack_from(body)[0]
        facts = dict(json.loads(body[_WORD.size : end]))
        return Record(facts, safetensors.numpy.load(body[end:]) if body[end:] else {})


@contextmanager
def parsing(key: str) -> Iterator[None]:
    """Around whatever interprets a record. Anyone can write a right checksum."""
    try:
        yield
    except _NONSENSE as error:
        raise CorruptRecord(f"the record {key!r} makes no sense") from error


def expect(condition: object) -> None:
    """For use within `parsing`."""
    if not condition:
        raise ValueError


def _checksum(key: bytes, body: bytes) -> bytes:
    """Covers the key too, so that a whole record under the wrong key is caught."""
    return _WORD.pack(zlib.crc32(body, zlib.crc32(key)))
