"""The queue as it is stored: in one part, or in one part for each worker.

A part is a table with a row for each entry, and blocks that hold the entries' inputs. An entry
names its input by a *slot*, which is the input's place in those blocks.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from fuzzcore.corpus.schema.header import QUEUE, Header
from fuzzcore.corpus.schema.seeds import checked_inputs
from fuzzcore.corpus.storage.records import Record, Snapshot, expect

#: An entry's key is its tracker's number times this, plus the number of its cell.
CELLS = 2**48
#: As a slot, it means that the input is the seed itself. As a key, goal or owner it means none.
NONE = -1
#: The name of the only part in a campaign without workers.
MAIN = "main"
#: The stored keys of the int64 columns, and of the float32 columns.
_INT_COLUMNS = ("seed_ids", "slots", "keys", "goals", "owners")
_FLOAT_COLUMNS = ("radii", "gaps", "marks", "picks", "efforts", "later_efforts", "misses")

#: The size of a block. The fixed cost of writing a record is about that of this many bytes.
_BLOCK_BYTES = 2**15


def slots_per_block(bytes_per_input: int) -> int:
    """Return how many inputs one block holds."""
    return max(1, _BLOCK_BYTES // bytes_per_input)


def table_record(columns: dict[str, NDArray[Any]], seeds: int, per_block: int) -> Record:
    """Return the record of a part's table, whose first `seeds` entries are seeds."""
    return Record({"seeds": seeds, "per_block": per_block}, columns)


def block_record(inputs: NDArray[Any], notes: NDArray[np.float32]) -> Record:
    """Return the record of one block of inputs, with the mutators' notes on them."""
    return Record(arrays={"x": inputs} | ({"notes": notes} if notes.size else {}))


def part_names(records: Snapshot) -> list[str]:
    """Return the names of the queue's parts."""
    names = (key.removeprefix(QUEUE) for key in records.keys(QUEUE))
    return [name for name in names if "/" not in name]


@dataclass(frozen=True)
class StoredQueue:
    """One part of the queue, as arrays. The engine's `InputQueue` says what the columns mean."""

    #: How many of the entries are seeds. They come first.
    seeds: int
    columns: dict[str, NDArray[Any]]
    #: The inputs in their stored form, and the mutators' notes on them, by slot.
    inputs: NDArray[Any]
    notes: NDArray[np.float32]
    #: Whether the corpus holds exactly this queue as its MAIN part, with the same slots and blocks.
    is_saved: bool = False

    def __len__(self) -> int:
        """Return the number of entries, not counting the seeds."""
        return len(self.columns["slots"]) - self.seeds

    def take(self, rows: NDArray[Any]) -> Self:
        """Return the entries at `rows`, with slots renumbered from 0. Seeds must come first."""
        rows = np.arange(len(self.columns["slots"]))[rows]
        columns = {name: column[rows] for name, column in self.columns.items()}
        slots = columns["slots"]
        used, new_slots = np.unique(slots[slots != NONE], return_inverse=True)
        slots[slots != NONE] = new_slots
        seeds = int((rows < self.seeds).sum())
        return type(self)(seeds, columns, self.inputs[used], self.notes[used])

    def of_seeds(self, mask: NDArray[np.bool_]) -> Self:
        """Return the entries that descend from the seeds for which `mask` is true."""
        chosen = mask[self.columns["seed_ids"]]
        return self if chosen.all() else self.take(chosen)

    def renumbered(self, mutators: Sequence[int], trackers: Sequence[int]) -> Self:
        """Return the queue with mutator `i` as number `mutators[i]`, and likewise for trackers."""
        owners, keys = self.columns["owners"], self.columns["keys"]
        # NONE is -1, so it picks the extra item at the end of each list.
        owners = np.array([*mutators, NONE])[owners]
        moved = np.array([*trackers, 0])[keys // CELLS] * CELLS + keys % CELLS
        columns = self.columns | {"owners": owners, "keys": np.where(keys == NONE, NONE, moved)}
        return replace(self, columns=columns, is_saved=False)

    @classmethod
    def union(cls, parts: Sequence[Self]) -> Self:
        """Join parts into one queue, without duplicates of a seed, a cell or another entry.

        Seeds come first, and the rest are in the order of their first appearance. A cell keeps the
        entry with the smallest radius, then the smallest gap, and then the most effort.
        """
        if len(parts) == 1:
            return parts[0]
        columns = {n: np.concatenate([p.columns[n] for p in parts]) for n in parts[0].columns}
        starts = np.cumsum([0] + [len(part.inputs) for part in parts[:-1]])
        shifts = np.repeat(starts, [len(part.columns["slots"]) for part in parts])
        columns["slots"] += np.where(columns["slots"] == NONE, 0, shifts)
        width = max(part.notes.shape[1] for part in parts)
        notes = [np.pad(part.notes, ((0, 0), (0, width - part.notes.shape[1]))) for part in parts]
        inputs = np.concatenate([part.inputs for part in parts])
        is_seed = np.concatenate([np.arange(len(p) + p.seeds) < p.seeds for p in parts])
        ranks = np.lexsort((-columns["efforts"], columns["gaps"], columns["radii"])).argsort()
        best: dict[object, int] = {}
        lists = [columns[name].tolist() for name in ("seed_ids", "slots", "keys", "owners")]
        for row, (seed, slot, key, owner) in enumerate(zip(*lists, strict=True)):
            identity: object = key
            if key == NONE:
                identity = seed, owner, None if slot == NONE else hash(inputs[slot].tobytes())
            best[identity] = min(best.get(identity, row), row, key=ranks.__getitem__)
        rows = np.array(list(best.values()), np.int64)
        seeds = rows[is_seed[rows]]
        seeds = seeds[columns["seed_ids"][seeds].argsort()]
        joined = cls(0, columns, inputs, np.concatenate(notes))
        return replace(joined.take(np.append(seeds, rows[~is_seed[rows]])), seeds=len(seeds))

    def records(self, part: str) -> Iterator[tuple[str, Record]]:
        """Yield the table and the blocks, as the part with this name."""
        per_block = slots_per_block(self.inputs.itemsize * int(np.prod(self.inputs.shape[1:])))
        yield QUEUE + part, table_record(self.columns, self.seeds, per_block)
        for number, start in enumerate(range(0, len(self.inputs), per_block)):
            rows = slice(start, start + per_block)
            yield f"{QUEUE}{part}/{number}", block_record(self.inputs[rows], self.notes[rows])

    @classmethod
    def read(
        cls, records: Snapshot, part: str, header: Header, seeds: NDArray[Any]
    ) -> "StoredQueue":
        """Read one part. `seeds` are the seeds' inputs, whose shape and type all inputs share."""

        def parse(record: Record) -> "StoredQueue":
            columns = {name: array.copy() for name, array in record.arrays.items()}
            columns.setdefault("later_efforts", np.zeros_like(columns["efforts"]))  # format 1
            _check_table(columns, header, len(seeds), record.meta["seeds"])
            per_block, slots = int(record.meta["per_block"]), columns["slots"]
            expect(per_block > 0)
            blocks = {
                number: records.get(f"{QUEUE}{part}/{number}").arrays
                for number in np.unique(slots[slots != NONE] // per_block).tolist()
            }
            ends = [number * per_block + len(block["x"]) for number, block in blocks.items()]
            size = max(ends, default=0)
            expect(slots.max(initial=NONE) < size < 2**31)
            widths = [block["notes"].shape[1] for block in blocks.values() if "notes" in block]
            inputs = np.zeros((size, *seeds.shape[1:]), seeds.dtype)
            notes = np.zeros((size, max(widths, default=0)), np.float32)
            for end, block in zip(ends, blocks.values(), strict=True):
                rows = slice(end - len(block["x"]), end)
                inputs[rows] = checked_inputs(block["x"], header, len(block["x"]))
                if "notes" in block:
                    notes[rows, : block["notes"].shape[1]] = block["notes"]
            is_saved = part == MAIN and per_block == slots_per_block(seeds[0].nbytes)
            return cls(record.meta["seeds"], columns, inputs, notes, is_saved)

        return records.read(QUEUE + part, parse)


def _check_table(
    columns: dict[str, NDArray[Any]], header: Header, seeds: int, seed_entries: int
) -> None:
    """Raise ValueError unless a part's table fits this header and this number of seeds."""
    ends = {
        "seed_ids": seeds,
        "keys": CELLS * len(header.components.trackers),
        # Classes and values give at most two goals for each output. Other tasks number their own.
        "goals": 2 * header.outputs if header.task.is_of_format_1 else np.inf,
        "owners": len(header.components.mutators),
    }
    expect(columns.keys() == {*_INT_COLUMNS, *_FLOAT_COLUMNS})
    expect(isinstance(seed_entries, int) and 0 <= seed_entries <= len(columns["slots"]))
    for name, column in columns.items():
        expect(column.shape == (len(columns["slots"]),))
        expect(column.dtype == (np.int64 if name in _INT_COLUMNS else np.float32))
        least = NONE if name in _INT_COLUMNS and name != "seed_ids" else 0
        expect(((column >= least) & (column < ends.get(name, np.inf))).all())
    expect((columns["radii"] <= np.float32(min(header.settings["radius"], 1e30))).all())
