"""A corpus's records as of one commit, wherever they lie."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, TypeVar

from fuzzcore.corpus.storage.records import CorruptRecord, Record, decode, encode, parsing, verified

T = TypeVar("T")
#: None deletes a key. Bytes are a record that is already encoded.
Changes = Mapping[str, Record | bytes | None]


class Source(Protocol):
    def get(self, key: bytes) -> bytes | None: ...

    def keys(self, prefix: bytes) -> Iterator[bytes]:
        """In order."""

    def verify(self) -> None:
        """Raise Flaw unless all that was written is there."""


def encoded(key: str, record: Record | bytes) -> bytes:
    return record if isinstance(record, bytes) else encode(key.encode(), record)


@dataclass(frozen=True)
class Snapshot:
    """Each method may raise Flaw."""

    path: Path
    source: Source
    #: What a migration lays over the source.
    changes: Changes

    def __contains__(self, key: str) -> bool:
        return self._raw(key) is not None

    def raw(self, key: str) -> bytes:
        return verified(key.encode(), self._present(key))

    def get(self, key: str) -> Record:
        return decode(key.encode(), self._present(key))

    def read(self, key: str, parse: Callable[[Record], T]) -> T:
        record = self.get(key)
        with parsing(key):
            return parse(record)

    def keys(self, prefix: str = "") -> list[str]:
        keys = {key.decode(errors="replace") for key in self.source.keys(prefix.encode())}
        keys.update(key for key in self.changes if key.startswith(prefix))
        return sorted(key for key in keys if self.changes.get(key, b"") is not None)

    def _present(self, key: str) -> bytes:
        if (data := self._raw(key)) is None:
            raise CorruptRecord(f"the record {key!r} is missing")
        return data

    def _raw(self, key: str) -> bytes | None:
        if key not in self.changes:
            return self.source.get(key.encode())
        record = self.changes[key]
        return None if record is None else encoded(key, record)
