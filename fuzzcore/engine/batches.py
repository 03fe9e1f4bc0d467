"""What passes between components in one step. Every tensor has one entry per row."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor

from fuzzcore.inputs.seeds import Seeds


class Parents:
    """The rows that a mutator starts from. Each tensor is its own copy, free to change in place."""

    def __init__(self, seed_ids: Tensor, all_seeds: Seeds) -> None:
        self._seed_ids, self._all_seeds = seed_ids, all_seeds

    def __len__(self) -> int:
        return len(self._seed_ids)

    @cached_property
    def inputs(self) -> Tensor:
        """`[rows, *shape]`: the queue entries to mutate."""
        return self._all_seeds.inputs(self._seed_ids)

    @cached_property
    def seeds(self) -> Tensor:
        """`[rows, *shape]`: the seed that each entry comes from."""
        return self._all_seeds.inputs(self._seed_ids)

    @cached_property
    def seed_ids(self) -> Tensor:
        """`[rows]`: positions in `setup.seeds`."""
        return self._seed_ids.clone()

    @cached_property
    def labels(self) -> Tensor:
        """`[rows]`: each seed's class."""
        return self._all_seeds.labels[self._seed_ids]


@dataclass(frozen=True)
class Step:
    """What a mutator may use during one call."""

    #: The campaign's generator, on its device. A run repeats only if all randomness comes from it.
    rng: torch.Generator


@dataclass(frozen=True)
class Mutants:
    """A mutator's result, where it is not one mutant per parent."""

    #: `[mutants, *shape]`.
    inputs: Tensor
    #: `[mutants]` int64: each mutant's row in `parents`.
    parents: Tensor


@dataclass(frozen=True)
class Samples:
    """Mutants that lie in bounds, on the grid and in the ball."""

    #: `[rows, *shape]`.
    inputs: Tensor
    #: `[rows]`: positions in `setup.seeds`.
    seed_ids: Tensor
    #: `[rows]`: from the seed, in the campaign's norm.
    distances: Tensor
    _all_seeds: Seeds = field(repr=False)

    def __len__(self) -> int:
        return len(self.inputs)

    @property
    def seeds(self) -> Tensor:
        """`[rows, *shape]`."""
        return self._all_seeds.inputs(self.seed_ids)

    @property
    def labels(self) -> Tensor:
        """`[rows]`: each seed's class."""
        return self._all_seeds.labels[self.seed_ids]

    def take(self, rows: Tensor | slice) -> Self:
        return replace(self, **{name: tensor[rows] for name, tensor in self._tensors().items()})

    def copy(self) -> Self:
        return replace(self, **{name: tensor.clone() for name, tensor in self._tensors().items()})

    def scored(self, scores: Tensor) -> "Trial":
        predicted = scores.argmax(1)
        return Trial(self.inputs, self.seed_ids, self.distances, self._all_seeds, scores, predicted)

    def _tensors(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}


@dataclass(frozen=True)
class Trial(Samples):
    """Samples with the model's answers."""

    #: `[rows, classes]`.
    scores: Tensor
    #: `[rows]`: the class with the highest score.
    predicted: Tensor


@dataclass(frozen=True)
class Verdict:
    """An oracle's answer. Each tensor is `[rows]`."""

    #: bool.
    failed: Tensor
    #: bool: would have failed, but the oracle withholds judgement. By default none.
    abstained: Tensor | None = None
    #: Whole numbers from 0 that tell one seed's findings apart. By default the predicted class.
    outcome: Tensor | None = None
    #: By how much the row fails. Below 0.001 it is counted, but not stored. By default infinite.
    severity: Tensor | None = None
