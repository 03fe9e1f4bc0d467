"""The unit of storage: JSON and little-endian arrays under one checksum.

A dataclass that is stored in a record declares a key for each field, so renaming a field leaves
the format as it is. Changing a key changes the format, and needs a migration.

    @stored_dataclass(frozen=True)
    class Fingerprint:
        size: int = stored_as("size")

A `Snapshot` gives a corpus's records as of one commit, whether they are in LMDB or in a pack.
"""

import json
import struct
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import MISSING, dataclass, field, fields, replace
from functools import cache
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, Protocol, Self, TypeVar, cast, dataclass_transform

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray
from pydantic import TypeAdapter

T = TypeVar("T")
#: Some encoded records by their keys. Their checksums are not verified yet.
Batch = dict[bytes, bytes]
#: A batch is small enough to stay in the processor's cache while it is parsed.
BATCH_BYTES = 2**17
_adapter: Any = cache(TypeAdapter)
_WORD = struct.Struct("<I")
#: The start of a record: its checksum, and the size of its JSON.
_START = struct.Struct("<II")
#: What code may raise when it interprets a record with unexpected contents.
PARSE_ERRORS = (
    ArithmeticError,
    AttributeError,
    LookupError,
    RecursionError,
    TypeError,
    ValueError,
    struct.error,
    safetensors.SafetensorError,
)


class CorruptRecord(Exception):
    """The stored bytes are damaged. The message follows the words "the corpus is damaged:"."""


@dataclass(frozen=True)
class Record:
    """The value that is stored under one key of a corpus."""

    #: The JSON part. When it is written, it may also hold stored dataclasses.
    meta: dict[str, Any] = field(default_factory=dict)
    arrays: dict[str, NDArray[Any]] = field(default_factory=dict)


def stored_as(
    key: str, *, default: Any = MISSING, default_factory: Any = MISSING, repr: bool = True
) -> Any:
    """Declare a field that is stored under `key`. The other arguments are `dataclasses.field`'s."""
    options: Any = {"default": default, "default_factory": default_factory, "repr": repr}
    return field(**options, metadata={"alias": key})  # pydantic reads the alias


@dataclass_transform(field_specifiers=(stored_as,))
def stored_dataclass(*, frozen: bool = False, slots: bool = False) -> Callable[[type[T]], type[T]]:
    """Make a dataclass. Raise TypeError unless `stored_as` gives each field a unique key."""

    def decorate(cls: type[T]) -> type[T]:
        decorated: Any = dataclass(frozen=frozen, slots=slots)(cls)
        _names_by_key(decorated)
        return cast(type[T], decorated)

    return decorate


@cache
def _names_by_key(cls: Any) -> dict[str, str]:
    """Return the name of each field by its key, in the order of the fields."""
    names = {}
    for each in fields(cls):
        key = each.metadata.get("alias")
        if key is None or key in names:
            raise TypeError(f"{cls.__name__}.{each.name} needs a key of its own: use `stored_as`.")
        names[key] = each.name
    return names


def by_key(value: Any) -> dict[str, Any]:
    """Return the fields of a stored dataclass by their keys.

    Dataclasses within the fields are left as they are. `encode` converts those.
    """
    return {key: getattr(value, name) for key, name in _names_by_key(value.__class__).items()}


def by_name(cls: Any, values: Mapping[str, Any]) -> dict[str, Any]:
    """Return `values` with each stored key replaced by the name of its field in `cls`.

    Nothing is validated: this is for arrays, which `from_json` cannot take. An unknown key raises
    KeyError.
    """
    return {_names_by_key(cls)[key]: value for key, value in values.items()}


def from_json(kind: type[T], data: object) -> T:
    """Return untrusted JSON as a `kind`, such as a stored dataclass, or raise ValueError."""
    value: T = _adapter(kind).validate_python(data)
    return value


_JSON = json.JSONEncoder(separators=(",", ":"), allow_nan=False, default=by_key)


def encode(key: bytes, record: Record) -> bytes:
    """Return the bytes of a record: a checksum, the JSON's size, the JSON, and then the arrays."""
    text = _JSON.encode(record.meta).encode()
    # safetensors writes an array's memory as it lies, whatever its strides.
    arrays = {name: np.require(array, requirements="C") for name, array in record.arrays.items()}
    body = _WORD.pack(len(text)) + text + (safetensors.numpy.save(arrays) if arrays else b"")
    return _checksum(key, body) + body


def verified(key: bytes, data: bytes) -> bytes:
    """Return an encoded record as it is. Raise CorruptRecord if its checksum is wrong."""
    if data[: _WORD.size] != _checksum(key, data[_WORD.size :]):
        raise CorruptRecord(f"the record {key.decode(errors='replace')!r} fails its checksum")
    return data


def verified_json(batch: Batch) -> list[bytes]:
    """Return the JSON of records that have no arrays, as `decode` would find it.

    Raise ValueError if a record has arrays or is damaged. `decode` then tells which.
    """
    texts = [data[_START.size :] for data in batch.values()]
    bodies = [data[_WORD.size :] for data in batch.values()]
    checksums = map(zlib.crc32, bodies, map(zlib.crc32, batch))
    expect(all(map(bytes.startswith, batch.values(), map(_START.pack, checksums, map(len, texts)))))
    return texts


def decode(key: bytes, data: bytes) -> Record:
    """Return the record that `encode` wrote, or raise CorruptRecord."""
    body = verified(key, data)[_WORD.size :]
    with parsing(key.decode(errors="replace")):
        end = _WORD.size + _WORD.unpack_from(body)[0]
        meta = dict(json.loads(body[_WORD.size : end]))
        return Record(meta, safetensors.numpy.load(body[end:]) if body[end:] else {})


@contextmanager
def parsing(key: str) -> Iterator[None]:
    """Turn the errors of a block that interprets the record `key` into CorruptRecord.

    Anyone can write a correct checksum, so a record that passes it may still hold anything.
    """
    try:
        yield
    except PARSE_ERRORS as error:
        raise CorruptRecord(f"the record {key!r} makes no sense") from error


def expect(condition: object) -> None:
    """Raise ValueError unless `condition` holds. `parsing` turns that into CorruptRecord."""
    if not condition:
        raise ValueError


def _checksum(key: bytes, body: bytes) -> bytes:
    """Return a CRC that covers the key too, so that a record under the wrong key is caught."""
    return _WORD.pack(zlib.crc32(body, zlib.crc32(key)))


P = ParamSpec("P")
#: Records by their keys. None deletes a key, and bytes are a record that is already encoded.
Changes = Mapping[str, Record | bytes | None]
#: The key of a record in a damaged file, and a function that reads the record's bytes.
RecoveredRecord = tuple[bytes, Callable[[], bytes]]


class Source(Protocol):
    """Encoded records by their keys."""

    def get(self, key: bytes) -> bytes | None:
        """Return the record's bytes, or None if there is no such record."""

    def keys(self, prefix: bytes) -> Iterator[bytes]:
        """Yield the keys that start with `prefix`, in any order."""

    def batches(self, prefix: bytes) -> Iterator[Batch]:
        """Yield the records whose keys start with `prefix`, in any order, and each of them once."""
        for key in self.keys(prefix):
            yield {key: self.get(key) or b""}

    def verify(self) -> None:
        """Raise CorruptRecord unless every record that was written is there."""


def encoded(key: str, record: Record | bytes) -> bytes:
    """Return the bytes of a record that may be encoded already."""
    return record if isinstance(record, bytes) else encode(key.encode(), record)


@dataclass(frozen=True)
class Snapshot:
    """A read-only view of the records. Every method that reads may raise CorruptRecord."""

    path: Path
    source: Source
    #: Records that override the source's. A reader migrates an old corpus by setting these.
    changes: Changes

    def with_changes(self, changes: Changes) -> Self:
        """Return a view in which `changes` apply too. Nothing is written."""
        return replace(self, changes={**self.changes, **changes})

    def __contains__(self, key: str) -> bool:
        return self._find(key) is not None

    def raw(self, key: str) -> bytes:
        """Return a record's bytes, with the checksum verified."""
        return verified(key.encode(), self._require(key))

    def get(self, key: str) -> Record:
        """Return a decoded record."""
        return decode(key.encode(), self._require(key))

    def read(
        self,
        key: str,
        parse: Callable[Concatenate[Record, P], T],
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> T:
        """Return `parse(record, *args, **kwargs)`, which runs within `parsing`."""
        record = self.get(key)
        with parsing(key):
            return parse(record, *args, **kwargs)

    def keys(self, prefix: str = "") -> list[str]:
        """Return the keys that start with `prefix`, in order."""
        keys = {key.decode(errors="replace") for key in self.source.keys(prefix.encode())}
        keys.update(key for key in self.changes if key.startswith(prefix))
        return sorted(key for key in keys if self.changes.get(key, b"") is not None)

    def batches(self, prefix: str = "") -> Iterator[Batch]:
        """Yield the records whose keys start with `prefix`. This is faster than a `get` of each."""
        changed = {key.encode(): key for key in self.changes if key.startswith(prefix)}
        for batch in self.source.batches(prefix.encode()):
            yield {key: batch[key] for key in batch if key not in changed} if changed else batch
        yield {key: data for key, name in changed.items() if (data := self._find(name)) is not None}

    def _require(self, key: str) -> bytes:
        if (data := self._find(key)) is None:
            raise CorruptRecord(f"the record {key!r} is missing")
        return data

    def _find(self, key: str) -> bytes | None:
        if key not in self.changes:
            return self.source.get(key.encode())
        record = self.changes[key]
        return None if record is None else encoded(key, record)
