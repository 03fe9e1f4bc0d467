"""The seeds as they are stored: one table, and their inputs in blocks."""

import math
import zlib
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from fuzzcore.corpus.schema.groups import Groups, groups_at
from fuzzcore.corpus.schema.header import SEED_BLOCK, SEED_TABLE, SPARE, Header
from fuzzcore.corpus.storage.records import (
    Record,
    Snapshot,
    by_key,
    by_name,
    expect,
    from_json,
    stored_as,
    stored_dataclass,
)
from fuzzcore.inputs.scores import score_unit

#: The size of a block of inputs. It is small because one flipped bit loses the whole block.
_BLOCK_BYTES = 2**15
#: The types that labels may have in a task with neither classes nor values.
_LABEL_TYPES = (np.bool_, np.uint8, np.int16, np.int32, np.int64, np.float32)
#: The keys of the labels that are compressed if they are masks, and the type of such labels.
_MASK_KEYS, _MASK_TYPE = ("labels", "full_labels"), np.dtype("<i2")


@stored_dataclass(frozen=True)
class SeedTable:
    """What is known about each seed. A seed's id is its place along the first axis."""

    #: The seed's row in SEEDS.
    rows: NDArray[np.int64] = stored_as("rows")
    #: `[seeds]` int64 classes, `[seeds, outputs]` float32 values, or `[seeds, ...]` in other tasks.
    labels: NDArray[Any] = stored_as("labels")
    #: `[seeds, outputs]`: the model's scores for the seed.
    scores: NDArray[np.float32] = stored_as("scores")
    #: False for a seed that is dropped or skipped, such as one that already fails.
    usable: NDArray[np.bool_] = stored_as("usable")
    names: list[str] | None = stored_as("names")
    #: The classes that a targeted attack is to reach.
    targets: NDArray[np.int64] | None = stored_as("targets", default=None)
    #: True for a seed whose input a salvage could not save. It is all zeros, and never usable.
    lost: NDArray[np.bool_] | None = stored_as("lost", default=None)
    #: The user's labels, if the task has left out of `labels` what the model gets wrong.
    full_labels: NDArray[Any] | None = stored_as("full_labels", default=None)
    #: How often the user has dropped the seed or taken it back. Odd means dropped. As a count, it
    #: keeps the latest state in a merge.
    drops: NDArray[np.int32] | None = stored_as("drops", default=None)
    #: Beside `drops`: what `usable` would be if no seed were dropped.
    passes: NDArray[np.bool_] | None = stored_as("passes", default=None)
    #: For each column that the user groups the seeds by, one text for each seed. Empty is unknown.
    groups: Groups = stored_as("groups", default_factory=dict)
    #: For labelled seeds of a task with neither classes nor values: each one's part in the task's
    #: usual score, which is their mean. NaN is none.
    clean_scores: NDArray[np.float32] | None = stored_as("clean_scores", default=None)

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def has_input(self) -> NDArray[np.bool_]:
        """`[seeds]`: True for each seed that has its input, and so is not `lost`."""
        return np.ones(len(self), np.bool_) if self.lost is None else ~self.lost

    @property
    def drop_counts(self) -> NDArray[np.int32]:
        return np.zeros(len(self), np.int32) if self.drops is None else self.drops

    @property
    def dropped(self) -> NDArray[np.bool_]:
        """`[seeds]`: True for each seed that the user has dropped."""
        return np.asarray(self.drop_counts % 2 == 1)

    @property
    def skipped(self) -> NDArray[np.bool_]:
        """`[seeds]`: True for each seed that is not dropped, and cannot be fuzzed."""
        return ~self.usable & ~self.dropped

    @property
    def passing(self) -> NDArray[np.bool_]:
        """`[seeds]`: True for each seed that can be fuzzed, even if it is dropped."""
        return self.usable if self.passes is None else self.passes & self.has_input

    def in_use(self, passing: NDArray[np.bool_], drops: NDArray[np.int32]) -> Self:
        """Return the table with these values for `passing` and `drop_counts`."""
        if not drops.any():
            return replace(self, usable=passing, drops=None, passes=None)
        return replace(self, usable=passing & (drops % 2 == 0), drops=drops, passes=passing)

    @property
    def given_labels(self) -> NDArray[Any]:
        """The labels as the user gave them, if the user gave any."""
        return self.labels if self.full_labels is None else self.full_labels

    @cached_property
    def is_partly_wrong(self) -> NDArray[np.bool_]:
        """`[seeds]`: True where part of the label is not tested, as the model gets it wrong."""
        return np.asarray((self.labels != self.given_labels).reshape(len(self), -1).any(1))

    def take(self, ids: NDArray[np.int64]) -> Self:
        """Return the table of only these seeds."""
        arrays: dict[str, Any] = {
            k: v[ids] for k, v in by_key(self).items() if isinstance(v, np.ndarray)
        }
        names = self.names and [self.names[seed] for seed in ids]
        groups = groups_at(self.groups, ids)
        return type(self)(names=names, groups=groups, **by_name(SeedTable, arrays))

    def name(self, seed: int) -> str:
        """Return a seed's name, or its row in SEEDS if seeds have no names."""
        return self.names[seed] if self.names else str(self.rows[seed])

    def records(self, header: Header, per_block: int) -> dict[str, Record]:
        """Return the table's record and its spare copy. A block has `per_block` inputs."""
        arrays = {key: v for key, v in by_key(self).items() if isinstance(v, np.ndarray)}
        meta: dict[str, Any] = {
            "names": self.names,
            "per_block": per_block,
            "model": header.model_id,
        }
        if self.groups:
            meta["groups"] = self.groups
        if self.labels.dtype == _MASK_TYPE and self.labels.shape[1:] == _mask_shape(header):
            meta["compressed"] = True  # Masks would make the table hundreds of times as large.
            arrays |= {key: _compressed(arrays[key]) for key in _MASK_KEYS if key in arrays}
        return dict.fromkeys((SEED_TABLE, SPARE + SEED_TABLE), Record(meta, arrays))


def _mask_shape(header: Header) -> tuple[int, ...]:
    """Return the shape of a label that has a value for each pixel of an input."""
    return tuple(header.space["shape"][1:])


def _compressed(masks: NDArray[Any]) -> NDArray[np.uint8]:
    return np.frombuffer(zlib.compress(np.ascontiguousarray(masks, _MASK_TYPE).data), np.uint8)


def _table_arrays(record: Record, header: Header) -> dict[str, NDArray[Any]]:
    """Return the arrays of the seed table's record, with any masks decompressed."""
    arrays = dict(record.arrays)
    for key in (key for key in _MASK_KEYS if key in arrays and record.meta.get("compressed")):
        shape = len(arrays["rows"]), *_mask_shape(header)
        size = math.prod(shape) * _MASK_TYPE.itemsize
        try:
            data = zlib.decompressobj().decompress(arrays[key].tobytes(), max(1, size))
        except zlib.error as error:
            raise ValueError from error
        arrays[key] = np.frombuffer(data, _MASK_TYPE).reshape(shape)
    return arrays


def same_scores(one: NDArray[Any], other: NDArray[Any]) -> NDArray[np.bool_]:
    """Return for each row of two `[rows, outputs]` arrays whether they differ only by rounding."""
    close = np.isclose(one, other, rtol=1e-3, atol=1e-3 * score_unit(other), equal_nan=True)
    return np.asarray(close.all(1))


def seed_records(
    header: Header, table: SeedTable, inputs: NDArray[Any], saved: int = 0
) -> Iterator[tuple[str, Record]]:
    """Yield the records of the table, and of the seeds' `inputs` in their stored form.

    The blocks that hold only the first `saved` seeds are left out.
    """
    per_block = max(1, _BLOCK_BYTES // inputs[0].nbytes)
    yield from table.records(header, per_block).items()
    for block in range(saved // per_block, math.ceil(len(inputs) / per_block)):
        rows = slice(block * per_block, (block + 1) * per_block)
        yield f"{SEED_BLOCK}{block}", Record(arrays={"x": inputs[rows]})


def checked_inputs(inputs: NDArray[Any], header: Header, *rows: int) -> NDArray[Any]:
    """Return `inputs`. Raise ValueError unless they have the shape and dtype that are stored.

    Pass the number of `rows` for a batch, and nothing for a single input.
    """
    dtype = np.uint8 if header.space.get("levels") == 255 else np.float32
    expect(inputs.shape == (*rows, *header.space["shape"]) and inputs.dtype == dtype)
    return inputs


class StoredSeeds:
    """A corpus's seeds. Their inputs are read a block at a time, as they are needed."""

    def __init__(self, record: Record, header: Header) -> None:
        """Parse and check the seed table. Call this within `parsing`, which reports a bad one."""
        names = from_json(list[str], record.meta["names"] or []) or None
        groups = from_json(Groups, record.meta.get("groups", {}))
        arrays = by_name(SeedTable, _table_arrays(record, header))
        self.table = table = SeedTable(names=names, groups=groups, **arrays)
        self.per_block, self._header = from_json(int, record.meta["per_block"]), header
        self._cached: tuple[int, NDArray[Any]] | None = None
        expect(self.per_block > 0 and record.meta["model"] == header.model_id)
        columns = [names, *arrays.values(), *groups.values()]
        expect({len(column) for column in columns if column is not None} == {len(table)})
        expect(table.usable.dtype == table.has_input.dtype == np.bool_ and table.usable.ndim == 1)
        expect(table.passing.dtype == np.bool_ and table.drop_counts.dtype == np.int32)
        expect(np.array_equal(table.usable, table.passing & ~table.dropped))
        expect((header.first_seeds or 0) <= len(table))
        expect(table.usable.any() and table.scores.shape[1:] == (header.outputs,))
        if header.task.has_classes:
            expect(table.labels.dtype == np.int64 and table.labels.ndim == 1)
            expect(table.labels.min() >= 0 and table.labels.max() < header.outputs)
        elif header.task.has_values:
            expect(table.labels.dtype == np.float32 and table.labels.shape == table.scores.shape)
        else:
            expect(table.labels.dtype in _LABEL_TYPES)
        expect(table.given_labels.shape == table.labels.shape)
        clean = table.clean_scores
        expect(clean is None or (clean.dtype == np.float32 and clean.ndim == 1))

    @classmethod
    def read(cls, records: Snapshot, header: Header) -> "StoredSeeds":
        return records.read(SEED_TABLE, cls, header)

    @property
    def blocks(self) -> range:
        """The numbers of the blocks."""
        return range(math.ceil(len(self.table) / self.per_block))

    def block(self, records: Snapshot, number: int) -> NDArray[Any]:
        """Read the inputs of one block."""
        rows = min(self.per_block, len(self.table) - number * self.per_block)
        return records.read(
            f"{SEED_BLOCK}{number}", lambda r: checked_inputs(r.arrays["x"], self._header, rows)
        )

    def one(self, records: Snapshot, seed: int) -> NDArray[Any]:
        """Read one seed's input. The last block is cached, so going through in order is cheap."""
        number, row = divmod(seed, self.per_block)
        if self._cached is None or self._cached[0] != number:
            self._cached = number, self.block(records, number)
        return np.asarray(self._cached[1][row])

    def all(self, records: Snapshot) -> NDArray[Any]:
        """Read the inputs of all seeds, without ever holding them in memory twice."""
        first = self.one(records, 0)
        inputs = np.empty((len(self.table), *first.shape), first.dtype)
        for number in self.blocks:
            start = number * self.per_block
            inputs[start : start + self.per_block] = self.block(records, number)
        return inputs
