"""What a mutator is given, and what it gives back."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Protocol

import torch
from torch import Tensor

from fuzzcore.contracts.batches import Samples
from fuzzcore.corpus.schema.header import Region
from fuzzcore.engine.finding_index import FindingIndex
from fuzzcore.inputs.ball import Ball
from fuzzcore.inputs.seeds import Seeds, expand
from fuzzcore.target.executor import Answer, JointObjective, Objective
from fuzzcore.target.layers import Reading

if TYPE_CHECKING:
    from fuzzcore.engine.queue import InputStore

#: A temporary tensor of this size stays in a CPU's cache.
_CACHED_VALUES = 2**19


class Parents:
    """The rows that a mutator starts from. Each tensor is its own copy, free to change in place."""

    def __init__(
        self,
        columns: Mapping[str, Tensor],
        entries: Tensor,
        shelf: "InputStore",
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


@dataclass(frozen=True)
class Queue:
    """The inputs that the next mutator may start from: the seeds, then the rest, oldest first.

    Each property is a new tensor with one value per entry.
    """

    #: How many of the entries are seeds.
    seeds: int
    #: What one pick will cost, in queries.
    cost: float
    _columns: Mapping[str, Tensor]
    _labels: Tensor
    _tried: Tensor
    _findings: FindingIndex

    def __len__(self) -> int:
        return len(self._columns["seed_ids"])

    @property
    def seed_ids(self) -> Tensor:
        """The seed that it comes from, as a position in `setup.seeds`."""
        return self._columns["seed_ids"].clone()

    @property
    def picks(self) -> Tensor:
        """How often it was picked."""
        return self._columns["picks"].clone()

    @property
    def efforts(self) -> Tensor:
        """The cost of those picks, in queries."""
        return self._columns["efforts"].clone()

    @property
    def misses(self) -> Tensor:
        """Their cost since one gained anything or, with a goal, closed a tenth of the gap."""
        return self._columns["misses"].clone()

    @property
    def goals(self) -> Tensor:
        """The class that a tracker wants it to reach, or -1."""
        return self._columns["goals"].clone()

    @property
    def gaps(self) -> Tensor:
        """How far it is from its goal, in logits; 0 without one."""
        return self._columns["gaps"].clone()

    @property
    def radii(self) -> Tensor:
        """The radius for its mutants. Below the campaign's, they are to bring a finding closer."""
        return self._columns["radii"].clone()

    @property
    def tried(self) -> Tensor:
        """Whether its seed has had a sample."""
        return self._tried.index_select(0, self._columns["seed_ids"])

    @property
    def broken(self) -> Tensor:
        """Whether its seed has a finding."""
        broken = torch.from_numpy(self._findings.marks.broken.any(0)).to(self._labels.device)
        return broken.index_select(0, self._columns["seed_ids"])

    @property
    def new_pairs(self) -> Tensor:
        """Whether reaching its goal would add a class pair."""
        goals, labels = self._columns["goals"], self._labels.index_select(0, self.seed_ids)
        if labels.is_floating_point():
            return torch.zeros_like(goals, dtype=torch.bool)
        seen = self._findings.has_pairs(labels.cpu().numpy(), goals.cpu().numpy())
        return (goals >= 0) & ~torch.from_numpy(seen).to(goals.device)
