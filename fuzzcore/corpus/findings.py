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
    symptom: str
    #: Each as `plain` gives it.
    label: Any
    predicted: Any
    against: list[Any]
    distance: float
    mutator: str
    steps: str
    notes: list[float]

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


def plain(answer: NDArray[Any]) -> Any:
    """Classes or values as JSON, which can hold NaN and infinity only as text."""
    if answer.dtype.kind == "f" and not np.isfinite(answer).all():
        answer = np.where(np.isfinite(answer), answer.astype(object), answer.astype(str))
    return answer.tolist()


def _answer(stored: Any) -> Any:
    if not isinstance(stored, list):
        return stored
    return float(stored[0]) if len(stored) == 1 else tuple(map(float, stored))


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
    #: The right answer for this input, and the model's. Each is a class (-1 for NaN) or, in
    #: regression, a value, or a tuple of them where there are several outputs.
    label: Any
    predicted: Any
    #: The answer of each model of --against.
    against: tuple[Any, ...]
    #: What the oracle tells findings apart by. For `label` and `adjacency` it is `predicted`.
    outcome: int
    #: That outcome in words.
    symptom: str
    distance: float
    mutator: str
    #: What was done to the seed, in words.
    steps: str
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
        label=_answer(entry.label),
        predicted=_answer(entry.predicted),
        against=tuple(map(_answer, entry.against)),
        outcome=entry.outcome,
        symptom=entry.symptom,
        distance=entry.distance,
        mutator=entry.mutator,
        steps=entry.steps,
        oracle=entry.oracle,
        region=entry.region,
    )


def _expand(compact: NDArray[Any]) -> NDArray[np.float32]:
    values = compact.astype(np.float32)
    return values / np.float32(255) if compact.dtype == np.uint8 else values
