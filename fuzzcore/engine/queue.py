"""The inputs and notes of queue entries. Entries may share them. A commit writes what changed."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from fuzzcore.contracts.batches import Cells, Samples
from fuzzcore.contracts.mutation import Parents, Queue
from fuzzcore.contracts.setup import Setup
from fuzzcore.corpus.schema.header import QUEUE
from fuzzcore.corpus.schema.queue import (
    CELLS,
    NONE,
    StoredQueue,
    block_record,
    slots_per_block,
    table_record,
)
from fuzzcore.corpus.storage.records import Record
from fuzzcore.engine.finding_index import FindingIndex
from fuzzcore.inputs.seeds import Seeds


class InputStore:
    def __init__(self, like: Tensor, note_size: int, expected: int) -> None:
        """`like` is a batch of inputs in their stored form. It is `expected` to hold so many."""
        self.inputs = self._room = like[:0].clone()
        self._expected = expected
        self.notes = torch.zeros((0, note_size), device=like.device)
        self.per_block = slots_per_block(like[0].nbytes)
        self._unsaved = torch.zeros(0, dtype=torch.bool, device=like.device)
        #: Whether the corpus's blocks are these, and need not be replaced.
        self.is_as_stored = False

    def put(self, inputs: Tensor, notes: Tensor, in_use: Tensor) -> Tensor:
        """Store `inputs` in the first slots that are not `in_use`, and return those."""
        is_free = torch.ones(len(self.inputs) + len(inputs), dtype=torch.bool, device=inputs.device)
        is_free[in_use] = False
        slots = is_free.nonzero().squeeze(1)[: len(inputs)]
        self._grow(int(slots[-1]) + 1)
        self.inputs.index_copy_(0, slots, inputs)
        if self.notes.numel():
            self.notes[slots] = pad(notes, (0, self.notes.shape[1] - notes.shape[1]))
        self._unsaved[slots // self.per_block] = True
        return slots

    def unsaved(self) -> dict[int, Record]:
        blocks = {}
        for number in self._unsaved.nonzero().squeeze(1).tolist():
            rows = slice(number * self.per_block, (number + 1) * self.per_block)
            blocks[number] = block_record(
                *(t[rows].cpu().numpy() for t in (self.inputs, self.notes))
            )
        return blocks

    def mark_saved(self) -> None:
        self._unsaved.zero_()

    def restore(self, stored: StoredQueue) -> None:
        self._grow(count := len(stored.inputs))
        self.inputs[:count] = torch.from_numpy(stored.inputs)
        width = min(self.notes.shape[1], stored.notes.shape[1])
        self.notes[:count, :width] = torch.from_numpy(stored.notes[:, :width])
        self._unsaved.fill_(not stored.is_saved)
        self.is_as_stored = stored.is_saved

    def _grow(self, slots: int) -> None:
        if slots > len(self.inputs):
            blocks = -(slots // -self.per_block)
            before, rows = len(self.inputs), blocks * self.per_block
            if rows > len(self._room):
                # Memory that is never written costs none, and a copy would need twice as much.
                most = max(rows, self._expected) * 5 // 4
                self._room = self.inputs.new_empty((most, *self.inputs.shape[1:]))
                self._room[:before] = self.inputs
            self.inputs = self._room[:rows]
            self.inputs[before:] = 0
            self.notes = torch.cat(
                [self.notes, self.notes.new_zeros((rows - before, self.notes.shape[1]))]
            )
            self._unsaved = pad(self._unsaved, (0, blocks - len(self._unsaved)))


_REAL_STEP = 0.9
_MOST_ENTRIES = 50_000
_MOST_BYTES = 2**28


def default_size(seeds: Seeds) -> int:
    return min(_MOST_ENTRIES, max(1, _MOST_BYTES // seeds.compact[0].nbytes))


class InputQueue:
    """Entries are rows of `columns`; `Queue` says what most of those mean.

    `slots` place their inputs on the shelf, `keys` name their cells, and `marks` are the gaps at
    which their misses last ended. A transformed entry is a parent only for the mutator that made
    it, which `owners` names. The rest lie in the ball, and are for every mutator that keeps to it.
    """

    def __init__(
        self, setup: Setup, seed_ids: Tensor, findings: FindingIndex, size: int, note_size: int = 0
    ) -> None:
        self._setup, self._findings, self.size = setup, findings, size
        self.seeds = len(seed_ids)
        self.columns = self._new_entries(seed_ids)
        #: `[seeds]`: whether a sample was made of it.
        self.tried = torch.zeros(len(setup.seeds), dtype=torch.bool, device=setup.device)
        self.shelf = InputStore(
            setup.seeds.compact, note_size, min(size, default_size(setup.seeds))
        )
        self._by_key: tuple[Tensor, Tensor] | None = None

    def __len__(self) -> int:
        return len(self.columns["seed_ids"])

    @property
    def excess(self) -> int:
        return max(0, len(self) - self.seeds - self.size)

    @property
    def usable(self) -> Tensor:
        """`[seeds]` bool: those that are in the queue."""
        return torch.zeros_like(self.tried).index_fill_(0, self.columns["seed_ids"], True)

    def open_to(self, owner: int) -> Tensor | None:
        """The positions of the seeds and of `owner`'s entries. None if those are all there is."""
        is_open = self.columns["owners"] == owner
        is_open[: self.seeds] = True
        return None if is_open.all() else is_open.nonzero().squeeze(1)

    def queue(self, entries: Tensor | None = None, cost: float = 1) -> Queue:
        part = slice(None) if entries is None else entries
        columns = {name: column[part] for name, column in self.columns.items()}
        return Queue(
            self.seeds, cost, columns, self._setup.seeds.labels, self.tried, self._findings
        )

    def parents(self, entries: Tensor, note_size: int = 0, rounds: Tensor | None = None) -> Parents:
        return Parents(self.columns, entries, self.shelf, self._setup.seeds, note_size, rounds)

    def charge(self, entries: Tensor, cost: float) -> None:
        """Count one pick for each of `entries`."""
        ones = torch.ones_like(entries, dtype=torch.float32)
        for name, amount in (("picks", 1), ("efforts", cost), ("misses", cost)):
            self.columns[name].index_add_(0, entries, ones, alpha=amount)

    def reward(self, entries: Tensor) -> None:
        """These led to a gain. A cell's entry is judged by its gap instead, in `_replace`."""
        self.columns["misses"][entries[self.columns["keys"][entries] == NONE]] = 0

    def admit(self, tracker: int, valued: Cells, samples: Samples, owner: int | None) -> None:
        """Take in a batch's valued rows. An `owner` of None means that they are seeds."""
        rows = valued.rows
        if not len(rows):
            return
        entries = self._new_entries(samples.seed_ids[rows])
        if owner is not None:
            entries["owners"].fill_(owner)
            distinct, places = rows.unique(return_inverse=True)
            compact = self._setup.space.compact(samples.inputs.index_select(0, distinct))
            # In the ball any mutator may take an entry, and another's notes would mislead it.
            notes = samples.notes[distinct, : 0 if owner == NONE else None]
            slots = self.columns["slots"]
            entries["slots"] = self.shelf.put(compact, notes, slots[slots != NONE])[places]
        for name in ("goals", "gaps", "radii"):
            if (column := getattr(valued, name)) is not None:
                entries[name] = column
        entries["marks"] = entries["gaps"]
        if valued.cells is not None:
            entries["keys"] = tracker * CELLS + valued.cells
            entries = self._replace(entries)
        if len(entries["keys"]):
            self._set({name: torch.cat([old, entries[name]]) for name, old in self.columns.items()})

    def evict(self, worth: Tensor) -> Tensor:
        """Drop the excess of least `worth`, the older of equals, and return their keys."""
        losers = self.seeds + worth[self.seeds :].argsort(stable=True)[: self.excess]
        keys, stays = self.columns["keys"][losers], torch.ones_like(worth, dtype=torch.bool)
        stays[losers] = False
        self.keep(stays)
        return keys

    def keep(self, stays: Tensor) -> None:
        kept = stays.nonzero().squeeze(1)
        self._set({name: column[kept] for name, column in self.columns.items()})

    def stored(self) -> StoredQueue:
        """All of it, without the slots that are free."""
        columns = {name: column.cpu().numpy() for name, column in self.columns.items()}
        inputs, notes = self.shelf.inputs.cpu().numpy(), self.shelf.notes.cpu().numpy()
        return StoredQueue(self.seeds, columns, inputs, notes).take(np.arange(len(self)))

    def changes(self, part: str) -> dict[str, Record]:
        """The records that bring this part of the stored queue up to date."""
        columns = {name: column.cpu().numpy() for name, column in self.columns.items()}
        blocks = {f"{QUEUE}{part}/{n}": block for n, block in self.shelf.unsaved().items()}
        return {QUEUE + part: table_record(columns, self.seeds, self.shelf.per_block)} | blocks

    def restore(self, stored: StoredQueue) -> None:
        """`stored` may lack some of the seeds, and must have no others."""
        seed_ids = self.columns["seed_ids"][: self.seeds]
        columns = {n: torch.tensor(v, device=seed_ids.device) for n, v in stored.columns.items()}
        places = torch.searchsorted(seed_ids, columns["seed_ids"][: stored.seeds])
        for name, seeds in self._new_entries(seed_ids).items():
            if seeds.is_floating_point():
                seeds[places] = columns[name][: stored.seeds]
            columns[name] = torch.cat([seeds, columns[name][stored.seeds :]])
        self._set(columns)
        self.shelf.restore(stored)

    def _new_entries(self, seed_ids: Tensor) -> dict[str, Tensor]:
        zeros = torch.zeros_like(seed_ids, dtype=torch.float32)
        return (
            {"seed_ids": seed_ids, "radii": zeros + min(self._setup.radius, 1e30)}
            | {
                name: torch.full_like(seed_ids, NONE)
                for name in ("slots", "keys", "goals", "owners")
            }
            | {name: zeros.clone() for name in ("gaps", "marks", "picks", "efforts", "misses")}
        )

    def _replace(self, entries: dict[str, Tensor]) -> dict[str, Tensor]:
        """Put each entry in the place of its cell's old one. Returns those of new cells."""
        if self._by_key is None:
            self._by_key = self.columns["keys"].sort()
        keys, positions = self._by_key
        places = torch.searchsorted(keys, entries["keys"]).clamp_(max=len(keys) - 1)
        is_known = keys[places] == entries["keys"]
        known, new = (chosen.nonzero().squeeze(1) for chosen in (is_known, ~is_known))
        old = positions[places[known]]
        # Its misses end when its gap has shrunk by a real step since the last such mark.
        moved = entries["gaps"][known] <= _REAL_STEP * self.columns["marks"][old]
        moved = old[moved | (entries["radii"][known] < self.columns["radii"][old])]
        # The cell keeps its record of what was spent on it.
        for name in ("seed_ids", "slots", "owners", "goals", "gaps", "radii"):
            self.columns[name][old] = entries[name][known]
        self.columns["misses"][moved], self.columns["marks"][moved] = 0, self.columns["gaps"][moved]
        return {name: column[new] for name, column in entries.items()}

    def _set(self, columns: dict[str, Tensor]) -> None:
        self.columns, self._by_key = columns, None
