"""The user's inputs, as the engine holds them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fuzzcore.inputs.space import EIGHT_BIT


@dataclass(frozen=True)
class Seeds:
    """Every seed, skipped ones too: their labels still tell where other classes lie.

    A seed's *id* is its position here.
    """

    #: `[count, *shape]`, in the stored form of `Space.compact`: a quarter of the memory for images.
    compact: Tensor
    #: `[count]` int64.
    labels: Tensor

    def __len__(self) -> int:
        return len(self.compact)

    def inputs(self, ids: Tensor | slice) -> Tensor:
        """A float32 copy of the chosen seeds."""
        rows = self.compact[ids] if isinstance(ids, slice) else self.compact.index_select(0, ids)
        return expand(rows)


def expand(compact: Tensor) -> Tensor:
    """A float32 copy of inputs in their stored form."""
    return compact.float().div_(EIGHT_BIT) if compact.dtype == torch.uint8 else compact.clone()
