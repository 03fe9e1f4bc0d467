"""The inputs of queue entries. Entries may share one, and a commit writes only what changed."""

from collections.abc import Iterable

import torch
from torch import Tensor

from fuzzcore.corpus.records import Record

# A record costs as much as writing this many bytes.
_BLOCK_BYTES = 2**15


class Shelf:
    def __init__(self, like: Tensor) -> None:
        """`like` is a batch of inputs in their stored form."""
        self.inputs = like[:0].clone()
        self._per_block = max(1, _BLOCK_BYTES // like[0].nbytes)
        self._unsaved = torch.zeros(0, dtype=torch.bool, device=like.device)

    def put(self, inputs: Tensor, in_use: Tensor) -> Tensor:
        """Store `inputs` in the first slots that are not `in_use`, and return those."""
        is_free = torch.ones(len(self.inputs) + len(inputs), dtype=torch.bool, device=inputs.device)
        is_free[in_use] = False
        slots = is_free.nonzero().squeeze(1)[: len(inputs)]
        self._grow(int(slots[-1]) + 1)
        self.inputs.index_copy_(0, slots, inputs)
        self._unsaved[slots // self._per_block] = True
        return slots

    def unsaved(self) -> dict[int, Record]:
        blocks = self.inputs.unflatten(0, (len(self._unsaved), self._per_block))
        numbers = self._unsaved.nonzero().squeeze(1).tolist()
        return {number: Record(arrays={"x": blocks[number].cpu().numpy()}) for number in numbers}

    def mark_saved(self) -> None:
        self._unsaved.zero_()

    def blocks_of(self, slots: Tensor) -> list[int]:
        return list((slots // self._per_block).unique().tolist())

    def restore(self, blocks: Iterable[tuple[int, Record]]) -> None:
        for number, record in blocks:
            start, end = number * self._per_block, (number + 1) * self._per_block
            self._grow(end)
            self.inputs[start:end] = torch.from_numpy(record.arrays["x"].copy())

    def _grow(self, slots: int) -> None:
        if slots > len(self.inputs):
            blocks = -(max(slots, len(self.inputs) * 5 // 4) // -self._per_block)
            more = blocks - len(self._unsaved)
            room = self.inputs.new_zeros((more * self._per_block, *self.inputs.shape[1:]))
            self.inputs = torch.cat([self.inputs, room])
            self._unsaved = torch.cat([self._unsaved, self._unsaved.new_zeros(more)])
