"""What passes between components in one step. Every tensor has one entry per row."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, Protocol, Self

import torch
from torch import Tensor

from fuzzcore.engine.shelf import Shelf
from fuzzcore.inputs.ball import Ball
from fuzzcore.inputs.seeds import Seeds, expand
from fuzzcore.target.anatomy import Reading
from fuzzcore.target.target import Answer, JointObjective, Objective

#: What a mutant may be: inside the ball around its seed, or a transformation of that seed.
Region = Literal["ball", "transform"]

_NOT_READ = torch.empty(0)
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
    ) -> None:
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
        notes = self._shelf.notes[:, : self._note_size]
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
            inputs = ball.space.snap(mutants)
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
class Samples:
    """Mutants that lie in bounds, on the grid and in their region."""

    _inputs: Tensor
    #: `[rows]`: positions in `setup.seeds`.
    seed_ids: Tensor
    #: `[rows]`: from the seed, in the campaign's norm.
    distances: Tensor
    _all_seeds: Seeds = field(repr=False)
    _: KW_ONLY
    region: Region = "ball"
    #: `[rows]`: each one's position in what the mutator returned.
    mutant_rows: Tensor = field(default=_NOT_READ, repr=False)
    #: `[rows, note_size]`: the mutator's own.
    notes: Tensor = _NOT_READ
    _labels: Tensor = field(default=_NOT_READ, repr=False)
    _seed_scores: Tensor = field(default=_NOT_READ, repr=False)
    #: Whether `_inputs` are another's, to be copied if they are used. Most components never do.
    _is_lent: bool = field(default=False, repr=False)

    def __len__(self) -> int:
        return len(self.seed_ids)

    @cached_property
    def inputs(self) -> Tensor:
        """`[rows, *shape]`."""
        return self._inputs.clone() if self._is_lent else self._inputs

    @property
    def seeds(self) -> Tensor:
        """`[rows, *shape]`."""
        return self._all_seeds.inputs(self.seed_ids)

    @property
    def labels(self) -> Tensor:
        """The right answers: the seeds' labels, or what the mutator `expect`s in their place."""
        return self._all_seeds.labels[self.seed_ids] if self._labels is _NOT_READ else self._labels

    @property
    def seed_scores(self) -> Tensor:
        """`[rows, outputs]`: the model's for each seed; in regression, as `expect` changes them."""
        is_changed = self._seed_scores is not _NOT_READ
        return self._seed_scores if is_changed else self._all_seeds.scores[self.seed_ids]

    def expecting(self, expect: Callable[[Tensor, Tensor], Tensor]) -> Self:
        changed = replace(self, _labels=expect(self.labels, self.notes))
        if self._all_seeds.task == "regression":
            return replace(changed, _seed_scores=expect(self.seed_scores, self.notes))
        return changed

    def take(self, rows: Tensor | slice) -> Self:
        tensors = self._tensors().items()
        if isinstance(rows, slice) or rows.ndim != 1:
            return replace(self, **{name: tensor[rows] for name, tensor in tensors})
        # Several times as fast as indexing.
        places = torch.arange(len(self), device=rows.device)[rows]
        return replace(self, **{name: tensor.index_select(0, places) for name, tensor in tensors})

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        names = parts[0]._tensors()
        columns: dict[str, Any] = {n: torch.cat([getattr(p, n) for p in parts]) for n in names}
        return replace(parts[0], **columns)

    def first(self, most: float) -> Self:
        return self.take(slice(int(most))) if len(self) > most else self

    def copy(self) -> Self:
        copies = {name: t.clone() for name, t in self._tensors().items() if name != "_inputs"}
        return replace(self, **copies, _is_lent=True)

    def scored(self, answer: Answer, against: Tensor | None = None) -> "Trial":
        scores, is_class = answer.scores, self._all_seeds.task == "classification"
        readings: dict[str, Any] = dict(answer.readings.items())
        return Trial(
            **self._fields(),
            **readings,
            scores=scores,
            predicted=scores.argmax(1) if is_class else scores,
            logits=answer.logits,
            against=_NOT_READ if against is None else against,
        )

    def _fields(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "inputs"}

    def _tensors(self) -> dict[str, Any]:
        tensors = {name: value for name, value in self._fields().items() if torch.is_tensor(value)}
        return {name: tensor for name, tensor in tensors.items() if tensor is not _NOT_READ}


@dataclass(frozen=True)
class Trial(Samples):
    """Samples with the model's answers. What a campaign has no use for is empty."""

    #: `[rows, outputs]`.
    scores: Tensor
    #: `[rows]`: the class with the highest score. In regression, the scores.
    predicted: Tensor
    #: `[rows, outputs]`: the scores or, where those are probabilities, what went into the softmax.
    logits: Tensor
    #: `[rows, models, outputs]`: the scores of the models of --against.
    against: Tensor = _NOT_READ
    #: `[rows, neurons]`, over all of `setup.layers`, if named in `reads`: each neuron's mean,
    #: that mean when the row's whole layer is scaled to 0..1, and its mean before the activation.
    values: Tensor = _NOT_READ
    scaled_values: Tensor = _NOT_READ
    pre_activations: Tensor = _NOT_READ
    #: `[rows, layers]` bool, likewise: NaN or infinity left the layer, or entered its activation.
    nonfinite: Tensor = _NOT_READ
    #: The rest is for trackers. `[rows]` bool: an oracle failed it by enough to be stored;
    #: an oracle withheld judgement.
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
    #: In regression: twice the output that is furthest from its label, plus 1 if it is above.
    outcome: Tensor | None = None
    #: By how much the row fails. Below 0.001 it is counted, but not stored. By default infinite.
    severity: Tensor | None = None
