"""The queue: every usable seed, and the mutants that the trackers have chosen to keep."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from fuzzcore.contracts.batches import Cells, Samples
from fuzzcore.contracts.mutation import Parents, Queue
from fuzzcore.contracts.setup import Setup
from fuzzcore.corpus.schema.counters import SeedFlags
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
from fuzzcore.inputs.seeds import Seeds

#: An entry with a goal has paid off when its gap or its radius falls to this share of what it was.
_PAYOFF_GAP_SHARE, _PAYOFF_RADIUS_SHARE = 0.9, 0.96
#: The limits on a queue's size, unless --queue-size is given.
_MOST_ENTRIES, _MOST_BYTES = 50_000, 2**28
#: Stands for an infinite radius.
_FAR = 1e30


class InputStore:
    """The inputs and notes of queue entries, in numbered slots. Entries may share a slot.

    Slots are saved in blocks, and a commit writes only the blocks that have changed.
    """

    def __init__(self, like: Tensor, note_size: int, expected: int) -> None:
        """`like` is a batch of inputs in their stored form. Room is made for `expected` slots."""
        self.inputs = self._buffer = like[:0].clone()
        self._expected = expected
        self.notes = torch.zeros((0, note_size), device=like.device)
        self.per_block = slots_per_block(like[0].nbytes)
        self._unsaved = torch.zeros(0, dtype=torch.bool, device=like.device)
        #: Whether the slots are laid out as in the corpus. If not, its old blocks must be deleted.
        self.is_as_stored = False

    def put(self, inputs: Tensor, notes: Tensor, in_use: Tensor) -> Tensor:
        """Store `inputs` and `notes` in the first slots not `in_use`, and return those slots."""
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
        """Return the blocks that have changed since `mark_saved`, by their numbers."""
        blocks = {}
        for number in self._unsaved.nonzero().squeeze(1).tolist():
            rows = slice(number * self.per_block, (number + 1) * self.per_block)
            inputs, notes = self.inputs[rows].cpu().numpy(), self.notes[rows].cpu().numpy()
            blocks[number] = block_record(inputs, notes)
        return blocks

    def mark_saved(self) -> None:
        self._unsaved.zero_()

    def restore(self, stored: StoredQueue) -> None:
        count = len(stored.inputs)
        self._grow(count)
        self.inputs[:count] = torch.from_numpy(stored.inputs)
        width = min(self.notes.shape[1], stored.notes.shape[1])
        self.notes[:count, :width] = torch.from_numpy(stored.notes[:, :width])
        self._unsaved.fill_(not stored.is_saved)
        self.is_as_stored = stored.is_saved

    def _grow(self, slots: int) -> None:
        if slots > len(self.inputs):
            blocks = math.ceil(slots / self.per_block)
            before, rows = len(self.inputs), blocks * self.per_block
            if rows > len(self._buffer):
                # Reserve all the expected room at once. Memory costs nothing until it is written,
                # while growing later would hold the old and the new buffer together.
                most = max(rows, self._expected) * 5 // 4
                self._buffer = self.inputs.new_empty((most, *self.inputs.shape[1:]))
                self._buffer[:before] = self.inputs
            self.inputs = self._buffer[:rows]
            self.inputs[before:] = 0
            self.notes = torch.cat(
                [self.notes, self.notes.new_zeros((rows - before, self.notes.shape[1]))]
            )
            self._unsaved = pad(self._unsaved, (0, blocks - len(self._unsaved)))


def default_size(seeds: Seeds) -> int:
    """Return the most mutants that the queue holds by default."""
    return min(_MOST_ENTRIES, max(1, _MOST_BYTES // seeds.compact[0].nbytes))


class InputQueue:
    """The entries that can be picked as parents. The seeds come first, and are never dropped.

    An entry is one row of `columns`. `Queue` describes the columns that schedulers see. The rest:

    - `slots`: where its input lies in the `store`, or NONE for a seed.
    - `keys`: its tracker's number times CELLS, plus its cell; or NONE if it has no cell.
    - `marks`: its gap at the time when it last paid off.
    - `owners`: for a transformed input, the only mutator that may build on it. NONE in the ball.
    """

    def __init__(
        self, setup: Setup, seed_ids: Tensor, seed_flags: SeedFlags, size: int, note_size: int = 0
    ) -> None:
        """Start the queue with these seeds. `size` is the most mutants that it may hold."""
        self._setup, self.seed_flags, self.size = setup, seed_flags, size
        #: How many of the entries are seeds.
        self.seeds = len(seed_ids)
        self.columns = _new_entries(setup, seed_ids)
        #: `[seeds]` bool: whether a sample was made of the seed.
        self.tried = torch.zeros(len(setup.seeds), dtype=torch.bool, device=setup.device)
        self.store = InputStore(
            setup.seeds.compact, note_size, min(size, default_size(setup.seeds))
        )
        #: The keys in order, and their positions. It is None after the entries have changed.
        self._by_key: tuple[Tensor, Tensor] | None = None

    def __len__(self) -> int:
        return len(self.columns["seed_ids"])

    @property
    def excess(self) -> int:
        """The number of entries beyond the queue's size."""
        return max(0, len(self) - self.seeds - self.size)

    @property
    def usable(self) -> Tensor:
        """`[seeds]` bool: the seeds that are in the queue, and so were not skipped."""
        return torch.zeros_like(self.tried).index_fill_(0, self.columns["seed_ids"], True)

    def open_to(self, owner: int, only_seeds: bool) -> Tensor | None:
        """Return the positions of the entries that a mutator may take as parents, or None for all.

        Those are the seeds and, unless `only_seeds`, the entries that have this `owner`.
        """
        if only_seeds:
            return torch.arange(self.seeds, device=self._setup.device)
        is_open = self.columns["owners"] == owner
        is_open[: self.seeds] = True
        return None if is_open.all() else is_open.nonzero().squeeze(1)

    def view(self, entries: Tensor | None = None, cost: float = 1) -> Queue:
        """Return these entries, or all, as a scheduler sees them."""
        part = slice(None) if entries is None else entries
        columns = {name: column[part] for name, column in self.columns.items()}
        classes = self._setup.seeds.labels if self._setup.task_plugin.has_classes else None
        has_goals = bool((self.columns["goals"] != NONE).any())
        return Queue(self.seeds, cost, has_goals, columns, classes, self.tried, self.seed_flags)

    def parents(self, entries: Tensor, note_size: int = 0, rounds: Tensor | None = None) -> Parents:
        """Return these entries as a mutator sees them."""
        stored = self.store.inputs, self.store.notes
        return Parents(self.columns, entries, stored, self._setup.seeds, note_size, rounds)

    def charge(self, entries: Tensor, costs: Tensor) -> float:
        """Count one pick for each entry, at its cost. Return what went to closer examples."""
        broken = torch.from_numpy(self.seed_flags.broken.any(0)).to(costs.device)
        later = costs * broken[self.columns["seed_ids"][entries]]
        amounts = {"picks": torch.ones_like(costs), "later_efforts": later}
        for name, amount in (amounts | {"efforts": costs, "misses": costs}).items():
            self.columns[name].index_add_(0, entries, amount)
        return float(costs[self.columns["radii"][entries] < min(self._setup.radius, _FAR)].sum())

    def reward(self, entries: Tensor) -> None:
        """Reset the `misses` of these entries, whose mutants had a gain.

        Entries in cells are left alone, since `_replace_in_cells` decides when they have paid off.
        """
        self.columns["misses"][entries[self.columns["keys"][entries] == NONE]] = 0

    def add(self, tracker: int, gaining: Cells, samples: Samples, owner: int | None) -> None:
        """Queue the rows of `samples` that tracker number `tracker` has chosen in `gaining`.

        A row with a cell replaces that cell's entry. An `owner` of None means that the rows are
        seeds, whose inputs need no slot.
        """
        rows = gaining.rows
        if not len(rows):
            return
        entries = _new_entries(self._setup, samples.seed_ids[rows])
        if owner is not None:
            entries["owners"].fill_(owner)
            distinct, places = rows.unique(return_inverse=True)
            compact = self._setup.space.compact(samples.inputs.index_select(0, distinct))
            # In the ball any mutator may take an entry, and another's notes would mislead it.
            notes = samples.notes[distinct, : 0 if owner == NONE else None]
            slots = self.columns["slots"]
            entries["slots"] = self.store.put(compact, notes, slots[slots != NONE])[places]
            if gaining.as_seeds is not None:
                entries["slots"].masked_fill_(gaining.as_seeds, NONE)
        for name in ("goals", "gaps", "radii"):
            if (column := getattr(gaining, name)) is not None:
                entries[name] = column
        entries["marks"] = entries["gaps"]
        if gaining.cells is not None:
            entries["keys"] = tracker * CELLS + gaining.cells
            entries = self._replace_in_cells(entries)
        if len(entries["keys"]):
            self._set({name: torch.cat([old, entries[name]]) for name, old in self.columns.items()})

    def evict(self, worth: Tensor) -> Tensor:
        """Drop the `excess` mutants of least `worth`, and return their keys. Ties go by age."""
        dropped = self.seeds + worth[self.seeds :].argsort(stable=True)[: self.excess]
        keys, stays = self.columns["keys"][dropped], torch.ones_like(worth, dtype=torch.bool)
        stays[dropped] = False
        self.keep(stays)
        return keys

    def keep(self, stays: Tensor) -> None:
        """Drop every entry for which this `[entries]` mask is False."""
        kept = stays.nonzero().squeeze(1)
        self._set({name: column[kept] for name, column in self.columns.items()})

    def stored(self) -> StoredQueue:
        """Return the whole queue in its stored form, without the slots that are free."""
        columns = {name: column.cpu().numpy() for name, column in self.columns.items()}
        inputs, notes = self.store.inputs.cpu().numpy(), self.store.notes.cpu().numpy()
        return StoredQueue(self.seeds, columns, inputs, notes).take(np.arange(len(self)))

    def changes(self, part: str) -> dict[str, Record]:
        """Return the records to commit: the table of entries, and the blocks that have changed.

        `part` is added to the records' keys, and says which of the corpus's queues this is.
        """
        columns = {name: column.cpu().numpy() for name, column in self.columns.items()}
        blocks = {f"{QUEUE}{part}/{n}": block for n, block in self.store.unsaved().items()}
        return {QUEUE + part: table_record(columns, self.seeds, self.store.per_block)} | blocks

    def restore(self, stored: StoredQueue) -> None:
        """Load a stored queue. It may lack some of this queue's seeds, but must have no others."""
        seed_ids = self.columns["seed_ids"][: self.seeds]
        columns = {n: torch.tensor(v, device=seed_ids.device) for n, v in stored.columns.items()}
        places = torch.searchsorted(seed_ids, columns["seed_ids"][: stored.seeds])
        for name, of_seeds in _new_entries(self._setup, seed_ids).items():
            if of_seeds.is_floating_point():  # The other columns never change for a seed.
                of_seeds[places] = columns[name][: stored.seeds]
            columns[name] = torch.cat([of_seeds, columns[name][stored.seeds :]])
        self._set(columns)
        self.store.restore(stored)

    def _replace_in_cells(self, entries: dict[str, Tensor]) -> dict[str, Tensor]:
        """Overwrite the old entry of each occupied cell, and return the entries of new cells.

        If a cell's gap or its radius has shrunk enough, its `misses` are reset.
        """
        if self._by_key is None:
            self._by_key = self.columns["keys"].sort()
        keys, positions = self._by_key
        places = torch.searchsorted(keys, entries["keys"]).clamp_(max=len(keys) - 1)
        is_known = keys[places] == entries["keys"]
        known, new = is_known.nonzero().squeeze(1), (~is_known).nonzero().squeeze(1)
        old = positions[places[known]]
        is_nearer = entries["gaps"][known] <= _PAYOFF_GAP_SHARE * self.columns["marks"][old]
        is_closer = entries["radii"][known] < _PAYOFF_RADIUS_SHARE * self.columns["radii"][old]
        paid_off = old[is_nearer | is_closer]
        # The cell keeps its record of what was spent on it.
        for name in ("seed_ids", "slots", "owners", "goals", "gaps", "radii"):
            self.columns[name][old] = entries[name][known]
        self.columns["misses"][paid_off] = 0
        self.columns["marks"][paid_off] = self.columns["gaps"][paid_off]
        return {name: column[new] for name, column in entries.items()}

    def _set(self, columns: dict[str, Tensor]) -> None:
        self.columns, self._by_key = columns, None


def seed_parents(setup: Setup, seed_ids: Tensor, note_size: int = 0) -> Parents:
    """Return seeds as parents, for a mutator that is called outside a campaign."""
    stored = setup.seeds.compact[:0], torch.zeros((0, 0), device=setup.device)
    entries = torch.arange(len(seed_ids), device=setup.device)
    return Parents(_new_entries(setup, seed_ids), entries, stored, setup.seeds, note_size)


def _new_entries(setup: Setup, seed_ids: Tensor) -> dict[str, Tensor]:
    """Return the columns of entries for these seeds, with every value at its default."""
    zeros = torch.zeros_like(seed_ids, dtype=torch.float32)
    columns = {"seed_ids": seed_ids, "radii": zeros + min(setup.radius, _FAR)}
    columns |= {n: torch.full_like(seed_ids, NONE) for n in ("slots", "keys", "goals", "owners")}
    counts = "gaps", "marks", "picks", "efforts", "later_efforts", "misses"
    return columns | {name: zeros.clone() for name in counts}
