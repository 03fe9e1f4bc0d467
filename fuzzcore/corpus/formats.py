"""Format versions, and the migrations that lead from each to the next."""

from collections.abc import Callable
from dataclasses import replace

from fuzzcore.corpus import format_2
from fuzzcore.corpus.records import Flaw, Record, expect
from fuzzcore.corpus.schema import FORMAT, HEADER, SPARE
from fuzzcore.corpus.snapshot import Changes, Snapshot
from fuzzcore.errors import InputError

#: By the format that each starts from: the records to replace, add or delete for the next.
#: Readers lay them over the file, which only a writer changes. The version is raised for them.
MIGRATIONS: dict[int, Callable[[Snapshot], Changes]] = {1: format_2.from_format_1}


def current(records: Snapshot) -> Snapshot:
    """The same corpus in today's format."""
    if HEADER not in records:
        raise Flaw("it has no header, so it is empty or another program's")
    version = records.read(HEADER, _version)
    if version > FORMAT:
        raise InputError(
            f"{records.path} has format {version}, and this fuzzcore reads up to {FORMAT}.",
            "Upgrade fuzzcore.",
        )
    for old in range(version, FORMAT):
        records = replace(records, changes={**records.changes, **MIGRATIONS[old](records)})
        header = records.get(HEADER)
        header = replace(header, facts=header.facts | {"format": old + 1})
        records = replace(
            records, changes={**records.changes, HEADER: header, SPARE + HEADER: header}
        )
    return records


def _version(header: Record) -> int:
    expect(isinstance(version := header.facts["format"], int) and version >= 1)
    return int(version)
