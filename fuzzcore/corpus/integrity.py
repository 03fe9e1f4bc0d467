"""Whether every record of a corpus or a pack is there, whole, and makes sense."""

from fuzzcore.corpus.schema.header import SUMMARY
from fuzzcore.corpus.state import CorpusState
from fuzzcore.corpus.storage.records import CorruptRecord, parsing
from fuzzcore.corpus.storage.snapshot import Snapshot


def require_whole(records: Snapshot) -> CorpusState:
    if flaws := flaws_in(records):
        raise flaws[0]
    return sensible(records)


def flaws_in(records: Snapshot) -> list[CorruptRecord]:
    """Raises the first of those after which nothing more can be said."""
    records.source.verify()
    flaws = []
    for key in records.keys():  # noqa: SIM118
        try:
            records.raw(key)
        except CorruptRecord as flaw:
            flaws.append(flaw)
    return flaws


def sensible(records: Snapshot) -> CorpusState:
    contents = CorpusState.read(records)
    for entry in (*contents.entries, *contents.retired):
        entry.example(records, contents.header)
    with parsing(SUMMARY):
        contents.summary()
    return contents
