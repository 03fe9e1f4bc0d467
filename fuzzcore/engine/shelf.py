"""The inputs and notes of queue entries. Entries may share them. A commit writes what changed."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn.functional import pad

from fuzzcore.corpus.records import Record

# A record costs as much as writing this many bytes.
_BLOCK_BYTES = 2**15


class Shelf:
    def __init__(self, like: Tensor, note_size: int, expected: int) -> None:
        """`like` is a batch of inputs in their stored form. It is `expected` to hold so many."""
        self.inputs = self._room = like[:0].clone()
        self._expected = expected
        self.notes = torch.zeros((0, note_size), device=like.device)
        self._per_block = max(1, _BLOCK_BYTES // like[0].nbytes)
        self._unsaved = torch.zeros(0, dtype=torch.bool, device=like.device)

    def put(self, inputs: Tensor, notes: Tensor, in_use: Tensor) -> Tensor:
        """Store `inputs` in the first slots that are not `in_use`, and return those."""
        is_free = torch.ones(len(self.inputs) + len(inputs), dtype=torch.bool, device=inputs.device)
        is_free[in_use] = False
        slots = is_free.nonzero().squeeze(1)[: len(inputs)]
        self._grow(int(slots[-1]) + 1)
        self.inputs.index_copy_(0, slots, inputs)
        if self.notes.numel():
            self.notes[slots] = pad(notes, (0, self.notes.shape[1] - notes.shape[1]))
        self._unsaved[slots // self._per_block] = True
        return slots

    def unsaved(self) -> dict[int, Record]:
        numbers = self._unsaved.nonzero().squeeze(1).tolist()
        return {
            number: Record(
                arrays={name: t.cpu().numpy() for name, t in self._block(number).items()}
            )
            for number in numbers
        }

    def mark_saved(self) -> None:
        self._unsaved.zero_()

    def blocks_of(self, slots: Tensor) -> list[int]:
        return list((slots // self._per_block).unique().tolist())

    def restore(self, blocks: Iterable[tuple[int, Record]]) -> None:
        for number, record in blocks:
            self._grow((number + 1) * self._per_block)
            for name, tensor in self._block(number).items():
                tensor.copy_(torch.from_numpy(record.arrays[name].copy()))

    def _block(self, number: int) -> dict[str, Tensor]:
        rows = slice(number * self._per_block, (number + 1) * self._per_block)
        return {"x": self.inputs[rows]} | (
            {"notes": self.notes[rows]} if self.notes.numel() else {}
        )

    def _grow(self, slots: int) -> None:
        if slots > len(self.inputs):
            blocks = -(slots // -self._per_block)
            before, rows = len(self.inputs), blocks * self._per_block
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
