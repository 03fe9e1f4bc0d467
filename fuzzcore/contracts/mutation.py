"""What mutators and schedulers are given, and what a mutator returns."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from fuzzcore.contracts.batches import Trial, refuse_answers
from fuzzcore.corpus.schema.counters import PAIR_BASE, SeedFlags
from fuzzcore.corpus.schema.header import Region
from fuzzcore.inputs.seeds import Seeds, expand
from fuzzcore.target.executor import JointObjective, Objective
from fuzzcore.target.layers import Reading
from fuzzcore.target.outputs import Answer


class Parents:
    """The queue entries that a mutator starts from. Each tensor is a copy, free to change."""

    def __init__(
        self,
        columns: Mapping[str, Tensor],
        entries: Tensor,
        stored: tuple[Tensor, Tensor],
        all_seeds: Seeds,
        note_size: int = 0,
        rounds: Tensor | None = None,
    ) -> None:
        """`entries` are rows of the queue's `columns`. `stored` is the queue's inputs and notes."""
        #: `[rows]` int64: how often an `in_rounds` mutator has had the seed before. Otherwise 0.
        self.rounds = torch.zeros_like(entries) if rounds is None else rounds
        self._columns, self._entries, self._note_size = columns, entries, note_size
        self._stored_inputs, self._stored_notes = stored
        self._all_seeds = all_seeds

    def __len__(self) -> int:
        return len(self._entries)

    @cached_property
    def inputs(self) -> Tensor:
        """`[rows, *shape]`: the inputs to mutate."""
        compact = self._all_seeds.compact.index_select(0, self._column("seed_ids"))
        return expand(self._overwrite_queued(compact, self._stored_inputs))

    @cached_property
    def notes(self) -> Tensor:
        """`[rows, note_size]`: the notes of each entry in the `transform` region. A seed has 0s."""
        # The queue keeps no room for the notes of a mutator whose parents are always seeds.
        notes = self._stored_notes[:, : self._note_size]
        if missing := self._note_size - notes.shape[1]:
            notes = pad(notes, (0, missing))
        return self._overwrite_queued(notes.new_zeros((len(self), self._note_size)), notes)

    @cached_property
    def seeds(self) -> Tensor:
        """`[rows, *shape]`: the seed that each entry comes from."""
        return self._all_seeds.inputs(self._column("seed_ids"))

    @cached_property
    def seed_ids(self) -> Tensor:
        """`[rows]` int64: each entry's seed, as a position in `setup.seeds`."""
        return self._column("seed_ids")

    @cached_property
    def labels(self) -> Tensor:
        """`[rows, ...]`: each seed's label, such as its class or its `[outputs]` values."""
        return self._all_seeds.labels[self._column("seed_ids")]

    @cached_property
    def goals(self) -> Tensor:
        """`[rows]` int64: the goal that a tracker gave the entry, such as a class, or -1."""
        return self._column("goals")

    @cached_property
    def radii(self) -> Tensor:
        """`[rows]`: the radius for each entry's mutants.

        It is the campaign's radius, or less if the search is after a closer example of a finding.
        """
        return self._column("radii")

    @cached_property
    def efforts(self) -> Tensor:
        """`[rows]`: the queries that were spent on the entry so far."""
        return self._column("efforts")

    @cached_property
    def later_efforts(self) -> Tensor:
        """`[rows]`: the part of `efforts` that was spent after the entry's seed had broken."""
        return self._column("later_efforts")

    def _overwrite_queued(self, of_seeds: Tensor, stored: Tensor) -> Tensor:
        """Overwrite each row of `of_seeds` whose entry is a mutant with its row of `stored`."""
        slots = self._column("slots")
        rows = (slots >= 0).nonzero().squeeze(1)
        return of_seeds.index_copy_(0, rows, stored.index_select(0, slots[rows]))

    def _column(self, name: str) -> Tensor:
        return self._columns[name][self._entries]


class _JointGradient(Protocol):
    def __call__(
        self, inputs: Tensor, objective: JointObjective, readings: Collection[Reading] = ()
    ) -> tuple[list[Answer], Tensor]: ...


@dataclass(frozen=True)
class Step:
    """What a mutator may use during one call. Each row that it runs on the model is a query."""

    #: The campaign's generator, on its device. A run repeats only if all randomness comes from it.
    rng: torch.Generator
    #: `gradient(inputs, objective)` returns the `[rows, outputs]` logits and, for each input, the
    #: gradient of `objective(logits, rows)`. The objective returns one value for each row. `rows`
    #: is a slice of the inputs, since the model may take them a batch at a time.
    gradient: Callable[[Tensor, Objective], tuple[Tensor, Tensor]]
    #: `joint_gradient(inputs, objective, readings)` is like `gradient`, but also runs the models of
    #: --against. It uses a list of each model's `Answer`, the target's first, in place of logits.
    joint_gradient: _JointGradient
    #: `model(inputs)` returns the target's `[rows, outputs]` logits, with their graph.
    model: Callable[[Tensor], Tensor]
    #: A function like `model` for each model of --surrogate. Their rows do not count as queries.
    surrogates: Sequence[Callable[[Tensor], Tensor]]
    #: Call `tick()` often in a long `mutate`, so that progress shows. At a limit or on Ctrl-C it
    #: raises, and the call is dropped, so change your own state only after the last tick.
    tick: Callable[[], None]
    #: `margin_gradient(inputs, seed_ids, goals)` returns the task's `[rows]` margins for `[rows]`
    #: goals, and the gradient of each. It works for every task that has goals.
    margin_gradient: Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]
    #: `judged_gradient(inputs, seed_ids, goals)` is like `margin_gradient`, but first returns
    #: `[rows]` bool: whether the oracles fail the input for its goal. The inputs must be valid. It
    #: also goes through the models of --against, which must have gradients. After a few seconds
    #: it also acts as `tick`.
    judged_gradient: Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor, Tensor]] = (
        refuse_answers
    )
    #: The queries that the budget allows this call. It covers `Mutator.queries` for each parent.
    queries_left: float = math.inf
    #: `trial(inputs, seed_ids, readings)` runs the target alone, and returns its answers with these
    #: readings of its layers. They keep their graph, for `torch.autograd`. Nothing is judged. If
    #: the model raises, the result is None: return those inputs as mutants, to have that examined.
    trial: Callable[[Tensor, Tensor, Collection[Reading]], Trial | None] = refuse_answers
    #: `judge(inputs, seed_ids, region)` runs valid inputs without gradients, and returns their
    #: `Trial` with the oracles' `failed` and `abstained`. Nothing is stored.
    judge: Callable[[Tensor, Tensor, Region], Trial] = refuse_answers


@dataclass(frozen=True)
class Mutants:
    """What `mutate` returns if it has notes, or does not make one mutant for each parent."""

    #: `[mutants, *shape]`.
    inputs: Tensor
    #: `[mutants]` int64: each mutant's row in `parents`. By default, one for each in turn.
    parents: Tensor | None = None
    #: `[mutants, note_size]` finite floats: what was done, in a form of the mutator's choosing.
    notes: Tensor | None = None
    #: `[parents]`: the queries that were made for each parent, if their number varies. Each parent
    #: is then charged those and one for its mutant, in place of `Mutator.cost`.
    queries: Tensor | None = None
    #: Progress that no tracker can see, as outside the ball, where a new finding counts 1. It adds
    #: to the mutator's share of the work.
    gain: float = 0.0


@dataclass(frozen=True)
class Queue:
    """The inputs that the next mutator may start from: the seeds, then the rest, oldest first.

    Each property returns a new tensor with one value for each entry.
    """

    #: How many of the entries are seeds.
    seeds: int
    #: What one pick will cost, in queries.
    cost: float
    #: Whether any entry of the campaign has a goal, even one that this mutator may not take.
    has_goals: bool
    _columns: Mapping[str, Tensor]
    #: `[seeds]`: each seed's class, if the task has classes.
    _classes: Tensor | None
    _tried: Tensor
    _seed_flags: SeedFlags
    _suited: Tensor | None = None
    #: A batch of fewer picks than this would spend much of its time outside the model.
    least_picks: int = 1

    def __len__(self) -> int:
        return len(self._columns["seed_ids"])

    @property
    def seed_ids(self) -> Tensor:
        """The seed that the entry comes from, as a position in `setup.seeds`."""
        return self._columns["seed_ids"].clone()

    @property
    def picks(self) -> Tensor:
        """How often the entry was picked."""
        return self._columns["picks"].clone()

    @property
    def efforts(self) -> Tensor:
        """What the entry's picks have cost, in queries."""
        return self._columns["efforts"].clone()

    @property
    def later_efforts(self) -> Tensor:
        """The part of `efforts` that was spent after the entry's seed had broken."""
        return self._columns["later_efforts"].clone()

    @property
    def misses(self) -> Tensor:
        """The queries spent on the entry since it last paid off.

        An entry pays off when one of its mutants has a gain. An entry in a cell instead pays off
        when its gap has shrunk by a tenth, or its radius by 4%.
        """
        return self._columns["misses"].clone()

    @property
    def goals(self) -> Tensor:
        """The goal that a tracker wants the entry to reach, such as a class, or -1."""
        return self._columns["goals"].clone()

    @property
    def gaps(self) -> Tensor:
        """How far the entry is from its goal, in logits. It is 0 without a goal."""
        return self._columns["gaps"].clone()

    @property
    def radii(self) -> Tensor:
        """The radius for the entry's mutants: the campaign's, or less to find a closer example."""
        return self._columns["radii"].clone()

    @property
    def tried(self) -> Tensor:
        """Whether the entry's seed has had a sample."""
        return self._tried.index_select(0, self._columns["seed_ids"])

    @property
    def broken(self) -> Tensor:
        """Whether the entry's seed has a finding."""
        broken = torch.from_numpy(self._seed_flags.broken.any(0)).to(self._tried.device)
        return broken.index_select(0, self._columns["seed_ids"])

    @property
    def suited(self) -> Tensor:
        """Whether the next mutator is of the kind that does best on the entry's seed.

        Where the model's gradients work, that is one that follows them and `chooses_distance`.
        On the other seeds it is any other mutator.
        """
        suited = torch.ones_like(self._tried) if self._suited is None else self._suited
        return suited.index_select(0, self._columns["seed_ids"])

    @property
    def new_pairs(self) -> Tensor:
        """Whether reaching the entry's goal would give a class pair that is new to the campaign."""
        goals = self._columns["goals"]
        if self._classes is None:
            return torch.zeros_like(goals, dtype=torch.bool)
        pairs = self._classes.index_select(0, self._columns["seed_ids"]) * PAIR_BASE + goals
        is_known = np.isin(pairs.cpu().numpy(), self._seed_flags.pairs)
        return (goals >= 0) & ~torch.from_numpy(is_known).to(goals.device)
