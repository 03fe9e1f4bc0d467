"""Checking the examples of all findings, which every command does before it writes."""

import zlib
from collections.abc import Iterable

from fuzzcore.corpus.schema.findings import FindingRecord
from fuzzcore.corpus.schema.header import EXAMPLE, Header
from fuzzcore.corpus.storage.records import Record, Snapshot, encode, verified

#: A record starts with a checksum of this size.
_CHECKSUM_BYTES = 4


def check_examples(records: Snapshot, header: Header, findings: Iterable[FindingRecord]) -> None:
    """Raise CorruptRecord unless `FindingRecord.example` can read the example of each finding.

    All examples have one shape and type, so their records differ only in the checksum and in the
    values at the end. A record that starts like a valid one therefore needs no decoding.
    """
    unchecked = {finding.keys[1]: finding for finding in findings}
    if not unchecked:
        return
    first = next(iter(unchecked.values())).example(records, header)
    valid = encode(b"", Record(arrays={"x": first}))
    values_start = len(valid) - first.nbytes
    for prefix in {key.partition(EXAMPLE)[0] for key in unchecked}:
        for batch in records.batches(prefix + EXAMPLE):
            for key, data in batch.items():
                finding = unchecked.get(name := key.decode(errors="replace"))
                if (
                    finding
                    and len(verified(key, data)) == len(valid)
                    and data[_CHECKSUM_BYTES:values_start] == valid[_CHECKSUM_BYTES:values_start]
                    and zlib.crc32(data[values_start:]) == finding.checksum
                ):
                    del unchecked[name]
    for finding in unchecked.values():
        finding.example(records, header)
