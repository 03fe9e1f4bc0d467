"""What passes between components in one step. Every tensor has one entry per row."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor

from fuzzcore.inputs.ball import Ball
from fuzzcore.inputs.seeds import Seeds, expand
from fuzzcore.target.target import Answer, Objective


class Parents:
    """The rows that a mutator starts from. Each tensor is its own copy, free to change in place."""

    def __init__(
        self, columns: Mapping[str, Tensor], entries: Tensor, shelf: Tensor, all_seeds: Seeds
    ) -> None:
        self._columns, self._entries = columns, entries
        self._shelf, self._all_seeds = shelf, all_seeds

    def __len__(self) -> int:
        return len(self._entries)

    @cached_property
    def inputs(self) -> Tensor:
        """`[rows, *shape]`: the queue entries to mutate."""
        compact = self._all_seeds.compact.index_select(0, self._column("seed_ids"))
        slots = self._column("slots")
        rows = (slots >= 0).nonzero().squeeze(1)
        return expand(compact.index_copy_(0, rows, self._shelf.index_select(0, slots[rows])))

    @cached_property
    def seeds(self) -> Tensor:
        """`[rows, *shape]`: the seed that each entry comes from."""
        return self._all_seeds.inputs(self._column("seed_ids"))

    @cached_property
    def seed_ids(self) -> Tensor:
        """`[rows]`: positions in `setup.seeds`."""
        return self._column("seed_ids")

    @cached_property
    def labels(self) -> Tensor:
        """`[rows]`: each seed's class."""
        return self._all_seeds.labels[self._column("seed_ids")]

    @cached_property
    def goals(self) -> Tensor:
        """`[rows]`: the class that a tracker wants the entry to reach, or -1."""
        return self._column("goals")

    @cached_property
    def radii(self) -> Tensor:
        """`[rows]`: the campaign's radius, or less where a finding is being brought closer."""
        return self._column("radii")

    @cached_property
    def efforts(self) -> Tensor:
        """`[rows]`: the queries spent on the entry so far."""
        return self._column("efforts")

    def as_samples(self, ball: Ball) -> "Samples":
        inputs, distances = ball.confine(self.inputs, self.seeds)
        return Samples(inputs, self.seed_ids, distances, self._all_seeds)

    def _column(self, name: str) -> Tensor:
        return self._columns[name][self._entries]


@dataclass(frozen=True)
class Step:
    """What a mutator may use during one call."""

    #: The campaign's generator, on its device. A run repeats only if all randomness comes from it.
    rng: torch.Generator
    #: `gradient(inputs, objective)` gives the logits, and the gradient of `objective(logits, rows)`
    #: for each input. `rows` is a slice, since the model may take them a batch at a time.
    gradient: Callable[[Tensor, Objective], tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class Mutants:
    """A mutator's result, where it is not one mutant per parent."""

    #: `[mutants, *shape]`.
    inputs: Tensor
    #: `[mutants]` int64: each mutant's row in `parents`.
    parents: Tensor


_NOT_READ = torch.empty(0)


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
    #: `[rows]`: each one's position in what the mutator returned.
    mutant_rows: Tensor = field(default=_NOT_READ, kw_only=True, repr=False)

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

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        names = parts[0]._tensors()
        columns: dict[str, Any] = {n: torch.cat([getattr(p, n) for p in parts]) for n in names}
        return replace(parts[0], **columns)

    def first(self, most: float) -> Self:
        return self.take(slice(int(most))) if len(self) > most else self

    def copy(self) -> Self:
        return replace(self, **{name: tensor.clone() for name, tensor in self._tensors().items()})

    def scored(self, answer: Answer) -> "Trial":
        own = self.inputs, self.seed_ids, self.distances, self._all_seeds
        readings: dict[str, Any] = dict(answer.readings.items())
        return Trial(*own, answer.scores, answer.scores.argmax(1), answer.logits, **readings)

    def _tensors(self) -> dict[str, Any]:
        tensors = {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}
        return {name: tensor for name, tensor in tensors.items() if tensor is not _NOT_READ}


@dataclass(frozen=True)
class Trial(Samples):
    """Samples with the model's answers. What follows `logits` is for trackers, and else empty."""

    #: `[rows, classes]`.
    scores: Tensor
    #: `[rows]`: the class with the highest score.
    predicted: Tensor
    #: `[rows, classes]`: the scores or, where those are probabilities, what went into the softmax.
    logits: Tensor
    #: `[rows, neurons]`, over all of `setup.layers`, if a tracker `reads` them: each neuron's mean,
    #: that mean when the row's whole layer is scaled to 0..1, and its mean before the activation.
    values: Tensor = _NOT_READ
    scaled_values: Tensor = _NOT_READ
    pre_activations: Tensor = _NOT_READ
    #: `[rows]` bool: an oracle failed it by enough to be stored; an oracle withheld judgement.
    failed: Tensor = _NOT_READ
    abstained: Tensor = _NOT_READ
    #: `[rows]`: the goal of its parent, or -1.
    goals: Tensor = _NOT_READ
    #: Each row's parent, if a tracker is `pairwise`.
    parent: "Trial | None" = None

    def take(self, rows: Tensor | slice) -> Self:
        taken = super().take(rows)
        return taken if self.parent is None else replace(taken, parent=self.parent.take(rows))


@dataclass(frozen=True)
class Cells:
    """A tracker's answer, where a better row is to take the place of an older one in the queue."""

    #: `[rows]`: what each row of the trial gained. A new finding counts 1.
    gains: Tensor
    #: `[kept]` int64: the rows that join the queue. One may join several times.
    rows: Tensor
    #: `[kept]` int64, distinct and from 0: each replaces the entry that has its cell.
    cells: Tensor | None = None
    #: `[kept]`: the entries' `Queue.goals`, `Queue.gaps` and `Queue.radii`.
    goals: Tensor | None = None
    gaps: Tensor | None = None
    radii: Tensor | None = None

    def take(self, kept: Tensor) -> "Cells":
        gains, *columns = vars(self).values()
        return Cells(gains, *(None if column is None else column[kept] for column in columns))  # type: ignore[arg-type]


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
