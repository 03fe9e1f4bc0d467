"""A corpus's findings as a list to choose from. Examples are read only when they are asked for."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from fuzzcore.corpus import schema
from fuzzcore.corpus.access import snapshot
from fuzzcore.corpus.claims import Claims
from fuzzcore.corpus.contents import class_names_from
from fuzzcore.corpus.dismissals import Dismissals
from fuzzcore.corpus.findings import Entry, Finding, finding_from, read_entries
from fuzzcore.corpus.progress import Progress
from fuzzcore.corpus.seeds import StoredSeeds
from fuzzcore.corpus.snapshot import Snapshot
from fuzzcore.corpus.tally import Marks


class Listing:
    """Examples can be read only while `records` are open."""

    def __init__(self, records: Snapshot) -> None:
        self.records = records
        self.header = records.read(schema.HEADER, schema.Header.from_record)
        self.seeds = StoredSeeds.read(records, self.header)
        self.table = self.seeds.table
        self.class_names = records.read(schema.CLASS_NAMES, class_names_from)
        self.dismissals = records.read(schema.DISMISSALS, Dismissals.from_record)
        self._counts = records.read(schema.PROGRESS, Progress.from_record).inventory

    @cached_property
    def entries(self) -> list[Entry]:
        """By seed, dismissed ones included."""
        return read_entries(self.records, self.header, self.table, self._counts.findings)

    @cached_property
    def fixed(self) -> list[Entry]:
        """Those of an earlier model that the present one gets right."""
        retired = read_entries(self.records, self.header, self.table, self._counts.retired, True)
        return [entry for entry in retired if entry.fate == "fixed"]

    def marks(self) -> Marks:
        size = len(self.header.components.mutators), len(self.table)
        return self.records.read(schema.MARKS, lambda record: Marks.from_record(record, *size))

    def claims(self) -> list[dict[str, Any]]:
        """Each with the rows of its broken, proved and open seeds."""
        claims = Claims.read(self.records, self.header, self.table)
        return claims.totals(self.header, self.table, self.entries if claims.all else [], True)

    def example(self, entry: Entry) -> NDArray[Any]:
        return entry.example(self.records, self.header)

    def finding(self, entry: Entry) -> Finding:
        seed = self.seeds.one(self.records, entry.seed)
        return finding_from(entry, self.example(entry), seed, self.table, entry in self.dismissals)

    def class_name(self, number: int) -> str:
        """Its first synonym, or else the number."""
        names = self.class_names or ()
        if number < 0:
            return "no class"
        return names[number].partition(",")[0] if number < len(names) else str(number)


@contextmanager
def listing(path: Path) -> Iterator[Listing]:
    with snapshot(path) as records:
        yield Listing(records)
