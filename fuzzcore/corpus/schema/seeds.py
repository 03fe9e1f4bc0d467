"""The seeds as they are stored."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fuzzcore.corpus.schema.header import SEED_BLOCK, SEED_TABLE, SPARE, Header, typed
from fuzzcore.corpus.storage.records import Record, expect
from fuzzcore.corpus.storage.snapshot import Snapshot
from fuzzcore.inputs.scores import score_unit

#: What one flipped bit costs.
_BLOCK_BYTES = 2**15


@dataclass(frozen=True)
class SeedTable:
    """What is known about each seed, by id."""

    #: The seed's row in SEEDS.
    rows: NDArray[np.int64]
    #: Classes or, in regression, a row of values each.
    labels: NDArray[Any]
    #: What the model returns for the seed.
    scores: NDArray[np.float32]
    #: False where the seed itself already fails, and is skipped.
    usable: NDArray[np.bool_]
    names: list[str] | None
    #: The classes that a targeted attack is to reach.
    targets: NDArray[np.int64] | None = None
    #: After a salvage: the seeds whose inputs are gone. They are zeros, and never usable.
    lost: NDArray[np.bool_] | None = None

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def whole(self) -> NDArray[np.bool_]:
        return np.ones(len(self), np.bool_) if self.lost is None else ~self.lost

    def name(self, seed: int) -> str:
        return self.names[seed] if self.names else str(self.rows[seed])

    def records(self, header: Header, per_block: int) -> dict[str, Record]:
        arrays = {name: v for name, v in vars(self).items() if isinstance(v, np.ndarray)}
        facts = {"names": self.names, "per_block": per_block, "model": header.model_id}
        return dict.fromkeys((SEED_TABLE, SPARE + SEED_TABLE), Record(facts, arrays))


def same_scores(one: NDArray[Any], other: NDArray[Any]) -> NDArray[np.bool_]:
    """For each row of two `[rows, outputs]` arrays, whether rounding can explain the difference."""
    close = np.isclose(one, other, rtol=1e-3, atol=1e-3 * score_unit(other), equal_nan=True)
    return np.asarray(close.all(1))


def seed_records(
    header: Header, table: SeedTable, compact: NDArray[Any]
) -> Iterator[tuple[str, Record]]:
    per_block = max(1, _BLOCK_BYTES // compact[0].nbytes)
    yield from table.records(header, per_block).items()
    for block, start in enumerate(range(0, len(compact), per_block)):
        yield f"{SEED_BLOCK}{block}", Record(arrays={"x": compact[start : start + per_block]})


def checked_inputs(inputs: NDArray[Any], header: Header, *rows: int) -> NDArray[Any]:
    """For use within `parsing`."""
    dtype = np.uint8 if header.space.get("levels") == 255 else np.float32
    expect(inputs.shape == (*rows, *header.space["shape"]) and inputs.dtype == dtype)
    return inputs


class StoredSeeds:
    """A corpus's seeds. Their inputs are read a block at a time, as they are needed."""

    def __init__(self, record: Record, header: Header) -> None:
        names = typed(list[str], record.facts["names"] or []) or None
        self.table = table = SeedTable(names=names, **record.arrays)
        self.per_block, self._header = typed(int, record.facts["per_block"]), header
        self._cached: tuple[int, NDArray[Any]] | None = None
        expect(self.per_block > 0 and record.facts["model"] == header.model_id)
        expect({len(v) for v in vars(table).values() if v is not None} == {len(table)})
        expect(table.usable.dtype == table.whole.dtype == np.bool_ and table.usable.ndim == 1)
        expect(table.usable.any() and table.scores.shape[1:] == (header.outputs,))
        if header.settings["task"] == "classification":
            expect(table.labels.dtype == np.int64 and table.labels.ndim == 1)
            expect(table.labels.min() >= 0 and table.labels.max() < header.outputs)
        else:
            expect(table.labels.dtype == np.float32 and table.labels.shape == table.scores.shape)

    @classmethod
    def read(cls, records: Snapshot, header: Header) -> "StoredSeeds":
        return records.read(SEED_TABLE, lambda record: cls(record, header))

    @property
    def blocks(self) -> range:
        return range(-(len(self.table) // -self.per_block))

    def block(self, records: Snapshot, number: int) -> NDArray[Any]:
        rows = min(self.per_block, len(self.table) - number * self.per_block)
        return records.read(
            f"{SEED_BLOCK}{number}", lambda r: checked_inputs(r.arrays["x"], self._header, rows)
        )

    def one(self, records: Snapshot, seed: int) -> NDArray[Any]:
        number, row = divmod(seed, self.per_block)
        if self._cached is None or self._cached[0] != number:
            self._cached = number, self.block(records, number)
        return np.asarray(self._cached[1][row])

    def all(self, records: Snapshot) -> NDArray[Any]:
        first = self.one(records, 0)
        compact = np.empty((len(self.table), *first.shape), first.dtype)
        for number in self.blocks:
            compact[number * self.per_block :][: self.per_block] = self.block(records, number)
        return compact
