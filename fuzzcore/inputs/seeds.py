"""The user's inputs, as the engine holds them."""

from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from fuzzcore.inputs.labels import Task
from fuzzcore.inputs.scores import logit_unit, score_unit
from fuzzcore.inputs.space import EIGHT_BIT


@dataclass(frozen=True)
class Seeds:
    """Every seed, skipped ones too: their labels still tell where other classes lie.

    A seed's *id* is its position here.
    """

    #: `[count, *shape]`, in the stored form of `Space.compact`: a quarter of the memory for images.
    compact: Tensor
    #: `[count]` int64 classes or, in regression, `[count, outputs]` float32 values.
    labels: Tensor
    #: `[count, outputs]`: what the model returns for each.
    scores: Tensor = field(default=torch.empty(0))
    #: Whether the labels are the user's, and not the model's own answers.
    labelled: bool = True
    #: `[count]` int64: the class that a targeted attack is to reach, if SEEDS names any.
    targets: Tensor | None = None

    @property
    def task(self) -> Task:
        return "regression" if self.labels.is_floating_point() else "classification"

    @cached_property
    def score_unit(self) -> float:
        """About 1 for ordinary logits, and in proportion to the model's scores."""
        return score_unit(self.scores.cpu().numpy()) if self.scores.ndim == 2 else 1.0

    @cached_property
    def logit_unit(self) -> float:
        """The same for its logits. Those of probabilities are logarithms."""
        return logit_unit(self.scores.cpu().numpy()) if self.scores.ndim == 2 else 1.0

    def __len__(self) -> int:
        return len(self.compact)

    def some(self, most: int) -> Tensor:
        """The ids of so many, always the same. Even spacing could fall in step with the classes."""
        ids = torch.randperm(len(self), generator=torch.Generator().manual_seed(0), device="cpu")
        return ids[:most].sort().values.to(self.labels.device)

    def inputs(self, ids: Tensor | slice) -> Tensor:
        """A float32 copy of the chosen seeds."""
        rows = self.compact[ids] if isinstance(ids, slice) else self.compact.index_select(0, ids)
        return expand(rows)


def expand(compact: Tensor) -> Tensor:
    """A float32 copy of inputs in their stored form."""
    return compact.float().div_(EIGHT_BIT) if compact.dtype == torch.uint8 else compact.clone()
