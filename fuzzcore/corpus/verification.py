"""Whether every record of a corpus or a pack is there, whole, and makes sense."""

from fuzzcore.corpus.contents import Contents
from fuzzcore.corpus.records import Flaw, making_sense
from fuzzcore.corpus.schema import SUMMARY
from fuzzcore.corpus.snapshot import Snapshot


def require_whole(records: Snapshot) -> Contents:
    if flaws := flaws_in(records):
        raise flaws[0]
    return sensible(records)


def flaws_in(records: Snapshot) -> list[Flaw]:
    """Raises the first of those after which nothing more can be said."""
    records.source.verify()
    flaws = []
    for key in records.keys():  # noqa: SIM118
        try:
            records.raw(key)
        except Flaw as flaw:
            flaws.append(flaw)
    return flaws


def sensible(records: Snapshot) -> Contents:
    contents = Contents.read(records)
    for entry in (*contents.entries, *contents.retired):
        entry.example(records, contents.header)
    with making_sense(SUMMARY):
        contents.summary()
    return contents
