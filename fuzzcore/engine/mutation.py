"""What a mutator is given, and what it gives back."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import torch
from torch import Tensor

from fuzzcore.corpus.schema import Region
from fuzzcore.engine.batches import Samples
from fuzzcore.engine.shelf import Shelf
from fuzzcore.inputs.ball import Ball
from fuzzcore.inputs.seeds import Seeds, expand
from fuzzcore.target.anatomy import Reading
from fuzzcore.target.target import Answer, JointObjective, Objective

#: A temporary tensor of this size stays in a CPU's cache.
_CACHED_VALUES = 2**19


class Parents:
    """The rows that a mutator starts from. Each tensor is its own copy, free to change in place."""

    def __init__(
        self,
        columns: Mapping[str, Tensor],
        entries: Tensor,
        shelf: Shelf,
        all_seeds: Seeds,
        note_size: int = 0,
        rounds: Tensor | None = None,
    ) -> None:
        #: `[rows]`, for a mutator that goes `in_rounds`: how often it has had each seed before.
        self.rounds = torch.zeros_like(entries) if rounds is None else rounds
        self._columns, self._entries, self._note_size = columns, entries, note_size
        self._shelf, self._all_seeds = shelf, all_seeds

    def __len__(self) -> int:
        return len(self._entries)

    @cached_property
    def inputs(self) -> Tensor:
        """`[rows, *shape]`: the queue entries to mutate."""
        compact = self._all_seeds.compact.index_select(0, self._column("seed_ids"))
        return expand(self._shelved(self._shelf.inputs, compact))

    @cached_property
    def notes(self) -> Tensor:
        """`[rows, note_size]`: the entry's, in the `transform` region. Zeros for a seed."""
        # The shelf has no room for the notes of a mutator whose parents are always seeds.
        notes = self._shelf.notes[:, : self._note_size]
        if missing := self._note_size - notes.shape[1]:
            notes = torch.nn.functional.pad(notes, (0, missing))
        return self._shelved(notes, notes.new_zeros((len(self), self._note_size)))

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
        """`[rows]`: each seed's class or, in regression, its `[outputs]` values."""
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

    def bear(self, mutants: Tensor, notes: Tensor, region: Region, ball: Ball) -> "Samples":
        """A mutant of each, brought in bounds, onto the grid and, in that region, into the ball.

        Those that then equal their seeds are dropped.
        """
        if region == "ball":
            inputs, distances = ball.confine(mutants, self.seeds, self.radii)
        else:
            inputs = ball.space.snap(
                mutants if ball.space.levels else ball.space.hold(mutants, self.seeds)
            )
            distances = self._distances(inputs, ball)
        rows = torch.arange(len(self), device=inputs.device)
        own = inputs, self.seed_ids, distances, self._all_seeds
        samples = Samples(*own, region=region, mutant_rows=rows, notes=notes)
        return samples if distances.all() else samples.take(distances > 0)

    def as_samples(self, ball: Ball) -> "Samples":
        distances = self._distances(self.inputs, ball)
        return Samples(self.inputs, self.seed_ids, distances, self._all_seeds)

    def _distances(self, inputs: Tensor, ball: Ball) -> Tensor:
        rows = max(1, _CACHED_VALUES // ball.space.size)
        blocks = zip(inputs.split(rows), self.seed_ids.split(rows), strict=True)
        return torch.cat([ball.distances(x, self._all_seeds.inputs(ids)) for x, ids in blocks])

    def _shelved(self, shelved: Tensor, of_seeds: Tensor) -> Tensor:
        slots = self._column("slots")
        rows = (slots >= 0).nonzero().squeeze(1)
        return of_seeds.index_copy_(0, rows, shelved.index_select(0, slots[rows]))

    def _column(self, name: str) -> Tensor:
        return self._columns[name][self._entries]


class _JointGradient(Protocol):
    def __call__(
        self, inputs: Tensor, objective: JointObjective, readings: Collection[Reading] = ()
    ) -> tuple[list[Answer], Tensor]: ...


@dataclass(frozen=True)
class Step:
    """What a mutator may use during one call."""

    #: The campaign's generator, on its device. A run repeats only if all randomness comes from it.
    rng: torch.Generator
    #: `gradient(inputs, objective)` gives the logits, and the gradient of `objective(logits, rows)`
    #: for each input. `rows` is a slice, since the model may take them a batch at a time.
    gradient: Callable[[Tensor, Objective], tuple[Tensor, Tensor]]
    #: `joint_gradient(inputs, objective, readings)` also goes through the models of --against:
    #: in place of the logits stands each model's `Answer`, the target's first.
    joint_gradient: _JointGradient
    #: `model(inputs)` gives the target's logits, with their graph. Each row is a query.
    model: Callable[[Tensor], Tensor]
    #: The same for each model of --surrogate. Those rows are counted apart.
    surrogates: Sequence[Callable[[Tensor], Tensor]]
    #: Call it often in a long `mutate`, so that progress shows. At a limit or Ctrl-C it raises,
    #: and the call is dropped: change your own state only after the last tick.
    tick: Callable[[], None]


@dataclass(frozen=True)
class Mutants:
    """A mutator's result, where it has notes, or is not one mutant per parent."""

    #: `[mutants, *shape]`.
    inputs: Tensor
    #: `[mutants]` int64: each mutant's row in `parents`. By default, one for each in turn.
    parents: Tensor | None = None
    #: `[mutants, note_size]` finite floats: what was done, in a form of the mutator's choosing.
    notes: Tensor | None = None
