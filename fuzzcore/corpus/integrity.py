"""Checking that every record of a corpus or a pack is present, undamaged and valid."""

from fuzzcore.corpus.schema.header import SUMMARY
from fuzzcore.corpus.state import CorpusState
from fuzzcore.corpus.storage.records import CorruptRecord, parsing
from fuzzcore.corpus.storage.snapshot import Snapshot


def require_undamaged(records: Snapshot) -> CorpusState:
    """Check everything, and return the corpus's state. Raise CorruptRecord at the first damage."""
    if errors := checksum_errors(records):
        raise errors[0]
    return validate(records)


def checksum_errors(records: Snapshot) -> list[CorruptRecord]:
    """Return an error for each record that fails its checksum.

    Raise CorruptRecord if the file's structure is damaged, since the records cannot be listed then.
    """
    records.source.verify()
    errors = []
    for key in records.keys():  # noqa: SIM118
        try:
            records.raw(key)
        except CorruptRecord as error:
            errors.append(error)
    return errors


def validate(records: Snapshot) -> CorpusState:
    """Parse every record, and return the corpus's state. Raise CorruptRecord for an invalid one."""
    state = CorpusState.read(records)
    for entry in (*state.entries, *state.retired):
        entry.example(records, state.header)
    with parsing(SUMMARY):
        state.summary()
    return state
