"""A corpus's records as of one commit, whether they are in LMDB or in a pack."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Concatenate, ParamSpec, Protocol, Self, TypeVar

from fuzzcore.corpus.storage.records import CorruptRecord, Record, decode, encode, parsing, verified

T = TypeVar("T")
P = ParamSpec("P")
#: Records by their keys. None deletes a key, and bytes are a record that is already encoded.
Changes = Mapping[str, Record | bytes | None]
#: The key of a record in a damaged file, and a function that reads the record's bytes.
Survivor = tuple[bytes, Callable[[], bytes]]


class Source(Protocol):
    """Encoded records by their keys."""

    def get(self, key: bytes) -> bytes | None:
        """Return the record's bytes, or None if there is no such record."""

    def keys(self, prefix: bytes) -> Iterator[bytes]:
        """Yield the keys that start with `prefix`, in any order."""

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
    #: Records that hide those of the source. A reader migrates an old corpus by setting these.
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

    def _require(self, key: str) -> bytes:
        if (data := self._find(key)) is None:
            raise CorruptRecord(f"the record {key!r} is missing")
        return data

    def _find(self, key: str) -> bytes | None:
        if key not in self.changes:
            return self.source.get(key.encode())
        record = self.changes[key]
        return None if record is None else encoded(key, record)
