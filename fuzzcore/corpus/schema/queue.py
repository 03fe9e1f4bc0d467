"""The queue as it is stored: in one part, or in one for each worker."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from fuzzcore.corpus.schema.header import QUEUE, Header
from fuzzcore.corpus.schema.seeds import checked_inputs
from fuzzcore.corpus.storage.records import Record, expect
from fuzzcore.corpus.storage.snapshot import Snapshot

#: A key is a tracker's number times this, plus its cell.
CELLS = 2**48
#: As a slot: the input is the seed itself. As a key, a goal or an owner: there is none.
NONE = -1
#: The part of a campaign without workers.
MAIN = "main"
WHOLE_COLUMNS = ("seed_ids", "slots", "keys", "goals", "owners")
REAL_COLUMNS = ("radii", "gaps", "marks", "picks", "efforts", "misses")

# A record costs as much as writing this many bytes.
_BLOCK_BYTES = 2**15


def slots_per_block(bytes_per_input: int) -> int:
    return max(1, _BLOCK_BYTES // bytes_per_input)


def table_record(columns: dict[str, NDArray[Any]], seeds: int, per_block: int) -> Record:
    return Record({"seeds": seeds, "per_block": per_block}, columns)


def block_record(inputs: NDArray[Any], notes: NDArray[np.float32]) -> Record:
    return Record(arrays={"x": inputs} | ({"notes": notes} if notes.size else {}))


def part_names(records: Snapshot) -> list[str]:
    names = (key.removeprefix(QUEUE) for key in records.keys(QUEUE))
    return [name for name in names if "/" not in name]


@dataclass(frozen=True)
class StoredQueue:
    """`InputQueue` says what the columns mean."""

    #: How many of the entries are seeds. They come first.
    seeds: int
    columns: dict[str, NDArray[Any]]
    #: By slot.
    inputs: NDArray[Any]
    notes: NDArray[np.float32]
    #: Whether the corpus holds it as its only part, in these very slots.
    is_saved: bool = False

    def __len__(self) -> int:
        """Without the seeds."""
        return len(self.columns["slots"]) - self.seeds

    def take(self, rows: NDArray[Any]) -> Self:
        """These entries, in slots without gaps. Any seeds among them must come first."""
        rows = np.arange(len(self.columns["slots"]))[rows]
        columns = {name: column[rows] for name, column in self.columns.items()}
        slots = columns["slots"]
        used, slots[slots != NONE] = np.unique(slots[slots != NONE], return_inverse=True)
        seeds = int((rows < self.seeds).sum())
        return type(self)(seeds, columns, self.inputs[used], self.notes[used])

    def of_seeds(self, wanted: NDArray[np.bool_]) -> Self:
        chosen = wanted[self.columns["seed_ids"]]
        return self if chosen.all() else self.take(chosen)

    def renumbered(self, mutators: Sequence[int], trackers: Sequence[int]) -> Self:
        """With each mutator and tracker in its new place."""
        owners, keys = self.columns["owners"], self.columns["keys"]
        owners = np.array([*mutators, NONE])[owners]
        moved = np.array([*trackers, 0])[keys // CELLS] * CELLS + keys % CELLS
        columns = self.columns | {"owners": owners, "keys": np.where(keys == NONE, NONE, moved)}
        return replace(self, columns=columns, is_saved=False)

    @classmethod
    def union(cls, parts: Sequence[Self]) -> Self:
        """Each seed, each cell and each other input once, in the order of first appearance.

        A cell keeps the entry that is nearest to its goal, and equals the one that was tried most.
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
        names = "seed_ids", "slots", "keys", "owners"
        for row, (seed, slot, key, owner) in enumerate(
            zip(*(columns[name].tolist() for name in names), strict=True)
        ):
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
        per_block = slots_per_block(self.inputs.itemsize * int(np.prod(self.inputs.shape[1:])))
        yield QUEUE + part, table_record(self.columns, self.seeds, per_block)
        for number, start in enumerate(range(0, len(self.inputs), per_block)):
            rows = slice(start, start + per_block)
            yield f"{QUEUE}{part}/{number}", block_record(self.inputs[rows], self.notes[rows])

    @classmethod
    def read(
        cls, records: Snapshot, part: str, header: Header, seeds: NDArray[Any]
    ) -> "StoredQueue":
        """`seeds` are the campaign's inputs."""

        def parse(record: Record) -> "StoredQueue":
            columns = {name: array.copy() for name, array in record.arrays.items()}
            _check(columns, header, len(seeds), record.facts["seeds"])
            per_block, slots = int(record.facts["per_block"]), columns["slots"]
            expect(per_block > 0)
            blocks = {
                number: records.get(f"{QUEUE}{part}/{number}").arrays
                for number in np.unique(slots[slots != NONE] // per_block).tolist()
            }
            ends = [number * per_block + len(block["x"]) for number, block in blocks.items()]
            expect(slots.max(initial=NONE) < (size := max(ends, default=0)) < 2**31)
            widths = [block["notes"].shape[1] for block in blocks.values() if "notes" in block]
            inputs = np.zeros((size, *seeds.shape[1:]), seeds.dtype)
            notes = np.zeros((size, max(widths, default=0)), np.float32)
            for end, block in zip(ends, blocks.values(), strict=True):
                rows = slice(end - len(block["x"]), end)
                inputs[rows] = checked_inputs(block["x"], header, len(block["x"]))
                if "notes" in block:
                    notes[rows, : block["notes"].shape[1]] = block["notes"]
            is_saved = part == MAIN and per_block == slots_per_block(seeds[0].nbytes)
            return cls(record.facts["seeds"], columns, inputs, notes, is_saved)

        return records.read(QUEUE + part, parse)


def _check(columns: dict[str, NDArray[Any]], header: Header, seeds: int, first: int) -> None:
    ends = {
        "seed_ids": seeds,
        "keys": CELLS * len(header.components.trackers),
        "goals": 2 * header.outputs,
        "owners": len(header.components.mutators),
    }
    expect(columns.keys() == {*WHOLE_COLUMNS, *REAL_COLUMNS})
    expect(isinstance(first, int) and 0 <= first <= len(columns["slots"]))
    for name, column in columns.items():
        expect(column.shape == (len(columns["slots"]),))
        expect(column.dtype == (np.int64 if name in WHOLE_COLUMNS else np.float32))
        least = NONE if name in WHOLE_COLUMNS[1:] else 0
        expect(((column >= least) & (column < ends.get(name, np.inf))).all())
    expect((columns["radii"] <= np.float32(min(header.settings["radius"], 1e30))).all())
