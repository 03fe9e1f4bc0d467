"""The queue's entries: every usable seed, and at most so many inputs that a tracker valued."""

import numpy as np
import torch
from torch import Tensor

from fuzzcore.corpus.queue import CELLS, NONE, StoredQueue, table_record
from fuzzcore.corpus.records import Record
from fuzzcore.corpus.schema import QUEUE
from fuzzcore.engine.batches import Cells, Samples
from fuzzcore.engine.findings import Findings
from fuzzcore.engine.mutation import Parents
from fuzzcore.engine.queue import Queue
from fuzzcore.engine.setup import Setup
from fuzzcore.engine.shelf import Shelf
from fuzzcore.inputs.seeds import Seeds

_REAL_STEP = 0.9
_MOST_ENTRIES = 50_000
_MOST_BYTES = 2**28


def default_size(seeds: Seeds) -> int:
    return min(_MOST_ENTRIES, max(1, _MOST_BYTES // seeds.compact[0].nbytes))


class Pool:
    """Entries are rows of `columns`; `Queue` says what most of those mean.

    `slots` place their inputs on the shelf, `keys` name their cells, and `marks` are the gaps at
    which their misses last ended. A transformed entry is a parent only for the mutator that made
    it, which `owners` names. The rest lie in the ball, and are for every mutator that keeps to it.
    """

    def __init__(
        self, setup: Setup, seed_ids: Tensor, findings: Findings, size: int, note_size: int = 0
    ) -> None:
        self._setup, self._findings, self.size = setup, findings, size
        self.seeds = len(seed_ids)
        self.columns = self._new_entries(seed_ids)
        #: `[seeds]`: whether a sample was made of it.
        self.tried = torch.zeros(len(setup.seeds), dtype=torch.bool, device=setup.device)
        self.shelf = Shelf(setup.seeds.compact, note_size, min(size, default_size(setup.seeds)))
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
