"""A finding as it is stored, and as it is handed to the user."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fuzzcore.corpus.records import Record
from fuzzcore.corpus.schema import EXAMPLE, FINDING, SUMMARY, SeedTable
from fuzzcore.corpus.store import Snapshot, damaged


@dataclass(frozen=True, slots=True)
class Entry:
    """A finding without its example, which is a record of its own so that lists stay cheap."""

    oracle: str
    region: str
    seed: int
    outcome: int
    predicted: int
    distance: float
    mutator: str

    @property
    def key(self) -> str:
        return f"{self.oracle}/{self.region}/{self.seed}/{self.outcome}"

    def records(self, example: NDArray[Any] | None) -> dict[str, Record | None]:
        """The changes that store this finding or, with no example, delete it."""
        if example is None:
            return {FINDING + self.key: None, EXAMPLE + self.key: None}
        return {
            FINDING + self.key: Record({name: getattr(self, name) for name in self.__slots__}),
            EXAMPLE + self.key: Record(arrays={"x": example}),
        }


def read_entries(snapshot: Snapshot) -> list[Entry]:
    entries = [Entry(**record.facts) for _, record in snapshot.under(FINDING)]
    # A checksum cannot tell that a whole record is gone.
    if len(entries) != (expected := snapshot.get(SUMMARY).facts["findings"]):
        raise damaged(snapshot.path, f"it has {len(entries):,} of its {expected:,} findings")
    return sorted(entries, key=lambda e: (e.seed, e.oracle, e.region, e.outcome))


@dataclass(frozen=True, eq=False)
class Finding:
    """One distinct way in which a seed breaks, with the closest example found."""

    #: The failing input and its seed: float32, in the units that mutators see.
    input: NDArray[np.float32] = field(repr=False)
    seed: NDArray[np.float32] = field(repr=False)
    #: The seed's row in SEEDS.
    seed_index: int
    seed_name: str
    label: int
    predicted: int
    #: What the oracle tells findings apart by. For `label` and `adjacency` it is `predicted`.
    outcome: int
    distance: float
    mutator: str
    oracle: str
    region: str


def finding_from(
    entry: Entry, example: NDArray[Any], seed: NDArray[Any], table: SeedTable
) -> Finding:
    return Finding(
        input=_expand(example),
        seed=_expand(seed),
        seed_index=int(table.rows[entry.seed]),
        seed_name=table.name(entry.seed),
        label=int(table.labels[entry.seed]),
        predicted=entry.predicted,
        outcome=entry.outcome,
        distance=entry.distance,
        mutator=entry.mutator,
        oracle=entry.oracle,
        region=entry.region,
    )


def _expand(compact: NDArray[Any]) -> NDArray[np.float32]:
    values = compact.astype(np.float32)
    return values / np.float32(255) if compact.dtype == np.uint8 else values
