"""The user's inputs, as the engine holds them."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from fuzzcore.inputs.scores import LEAST_FLOAT, are_shares, logit_unit, score_unit
from fuzzcore.inputs.space import EIGHT_BIT, from_levels


@dataclass(frozen=True)
class Seeds:
    """All seeds of a campaign, as `setup.seeds`. A seed's *id* is its position here.

    Skipped seeds are among them, since their labels still tell where other classes lie.
    """

    #: `[seeds, *shape]` in stored form: uint8 levels for 8-bit images, and else float32.
    compact: Tensor
    #: `[seeds, ...]`: each seed's right answer, such as its class or its `[outputs]` values.
    labels: Tensor
    #: `[seeds, outputs]`: the model's scores for each seed.
    scores: Tensor = field(default=torch.empty(0))
    #: Whether the labels are the user's, and not the model's own answers.
    labelled: bool = True
    #: `[seeds]` int64: the class that a targeted attack is to reach, if SEEDS names any.
    targets: Tensor | None = None
    #: `[seeds]` bool: the seeds that the user has dropped, or None if there are none.
    dropped: Tensor | None = None
    #: The number of seeds with which the campaign began, or None if that is all of them.
    _first: int | None = None
    _name_of: Callable[[int], str] = field(default=str, repr=False)

    def __len__(self) -> int:
        return len(self.compact)

    def name(self, seed_id: int) -> str:
        """Return what the user calls a seed, as `Finding.seed_name` has it.

        Args:
            seed_id: The seed's position here.
        """
        return self._name_of(seed_id)

    @property
    def original(self) -> "Seeds":
        """The seeds with which the campaign began. A limit that is taken from these never moves."""
        if self._first is None:
            return self
        columns = {name: v for name, v in vars(self).items() if isinstance(v, Tensor)}
        first: dict[str, Any] = {name: column[: self._first] for name, column in columns.items()}
        return replace(self, **first, _first=None)

    @cached_property
    def score_unit(self) -> float:
        """The scale of the model's scores: about 1 for ordinary logits. Divide severities by it."""
        return score_unit(self.scores[: self._first].cpu().numpy())

    @cached_property
    def logit_unit(self) -> float:
        """The scale of the model's logits. It differs from `score_unit` for probabilities."""
        return logit_unit(self.scores[: self._first].cpu().numpy())

    def as_logits(self, scores: Tensor) -> Tensor:
        """Return a classifier's scores, or their logarithms if it returns probabilities.

        Args:
            scores: `[rows, classes]`, of seeds or of samples.
        """
        return scores.clamp(min=LEAST_FLOAT).log() if self._are_shares else scores

    @cached_property
    def _are_shares(self) -> bool:
        return are_shares(self.scores.cpu().numpy())

    def some(self, most: int) -> Tensor:
        """Return the ids of a random sample of the seeds. Every call gives the same sample.

        Args:
            most: The size of the sample, if there are enough seeds.

        Returns:
            `[count]` int64, in ascending order.
        """
        # Evenly spaced ids could fall in step with the order of the classes.
        ids = torch.randperm(len(self), generator=torch.Generator().manual_seed(0), device="cpu")
        return ids[:most].sort().values.to(self.compact.device)

    def inputs(self, ids: Tensor | slice) -> Tensor:
        """Return a copy of some seeds.

        Args:
            ids: `[rows]` int64, or a slice.

        Returns:
            `[rows, *shape]` float32.
        """
        rows = self.compact[ids] if isinstance(ids, slice) else self.compact.index_select(0, ids)
        return expand(rows)


def expand(compact: Tensor) -> Tensor:
    """Return a float32 copy of inputs that are in their stored form."""
    return (
        from_levels(compact.float(), EIGHT_BIT) if compact.dtype == torch.uint8 else compact.clone()
    )
