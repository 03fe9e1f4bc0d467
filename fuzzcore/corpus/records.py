"""The unit of storage: JSON and little-endian arrays under one checksum."""

import json
import struct
import zlib
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

_WORD = struct.Struct("<I")
_JSON = json.JSONEncoder(separators=(",", ":"), allow_nan=False)


class DamagedRecord(Exception):
    """The bytes are not those that were written under this key."""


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


def decode(key: bytes, data: bytes) -> Record:
    body = data[_WORD.size :]
    if data[: _WORD.size] != _checksum(key, body):
        raise DamagedRecord
    try:
        end = _WORD.size + _WORD.unpack_from(body)[0]
        facts = json.loads(body[_WORD.size : end])
        return Record(facts, safetensors.numpy.load(body[end:]) if body[end:] else {})
    except (struct.error, ValueError, safetensors.SafetensorError) as error:
        raise DamagedRecord from error


def _checksum(key: bytes, body: bytes) -> bytes:
    """Covers the key too, so that a whole record under the wrong key is caught."""
    return _WORD.pack(zlib.crc32(body, zlib.crc32(key)))
