"""The inputs and notes of queue entries. Entries may share them. A commit writes what changed."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from fuzzcore.corpus.queue import StoredQueue, block_record, slots_per_block
from fuzzcore.corpus.records import Record


class Shelf:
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
