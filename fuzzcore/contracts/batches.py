"""What oracles and trackers are given, and what they return. Every tensor has one entry per row."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property
from typing import Any, NoReturn, Self

import torch
from torch import Tensor

from fuzzcore.corpus.schema.header import Region
from fuzzcore.errors import NotApplicable
from fuzzcore.inputs.seeds import Seeds
from fuzzcore.target.outputs import Answer

#: The placeholder for a field that this campaign does not fill in. It is compared by identity.
_EMPTY = torch.empty(0)


class HiddenAnswers(NotApplicable):
    """A component has read labels or scores of a task that it was not written for."""


def refuse_answers(*_: object, **__: object) -> NoReturn:
    """Raise `HiddenAnswers`, whatever it is called with."""
    raise HiddenAnswers(
        "it reads labels or scores, and was written for classes or values. "
        "If it suits every task, set any_task = True in its class."
    )


class _Hidden(Tensor):
    __torch_function__: Any = classmethod(refuse_answers)


#: Stands in for labels and scores that a component must not read. Any use of it raises.
HIDDEN = torch.empty(0).as_subclass(_Hidden)


@dataclass(frozen=True)
class Samples:
    """A batch of mutants that lie in bounds, on the grid and in their region."""

    _inputs: Tensor
    #: `[rows]` int64: each one's seed, as a position in `setup.seeds`.
    seed_ids: Tensor
    #: `[rows]`: the distance from the seed, in the campaign's norm.
    distances: Tensor
    _all_seeds: Seeds = field(repr=False)
    _: KW_ONLY
    #: "ball" if they keep to the radius, or "transform" if they keep to their mutator's limits.
    region: Region = "ball"
    #: Whether an oracle should take each row's own distance as the radius, in place of the
    #: campaign's. It is set when a stored finding is judged again.
    tight: bool = False
    #: `[rows]` int64: each one's position among the mutants that the mutator returned.
    mutant_rows: Tensor = field(default=_EMPTY, repr=False)
    #: `[rows, note_size]`: the mutator's notes on what it did.
    notes: Tensor = _EMPTY
    #: The name of their mutator if that is one of `setup.owners`, and otherwise "".
    owner: str = ""
    #: These two replace the seeds' labels and scores, where a mutator changes the right answers.
    _labels: Tensor = field(default=_EMPTY, repr=False)
    _seed_scores: Tensor = field(default=_EMPTY, repr=False)
    #: Whether `_inputs` is the engine's own tensor. `inputs` then copies it on first use, which
    #: saves the copy for the many components that never read the inputs.
    _is_shared: bool = field(default=False, repr=False)

    def __len__(self) -> int:
        return len(self.seed_ids)

    @cached_property
    def inputs(self) -> Tensor:
        """`[rows, *shape]`: the mutants."""
        return self._inputs.clone() if self._is_shared else self._inputs

    @property
    def seeds(self) -> Tensor:
        """`[rows, *shape]`: the seed of each mutant."""
        return self._all_seeds.inputs(self.seed_ids)

    @property
    def labels(self) -> Tensor:
        """`[rows, ...]`: the right answers.

        They are the seeds' labels, unless the mutator has changed or moved them.
        """
        return self._all_seeds.labels[self.seed_ids] if self._labels is _EMPTY else self._labels

    @property
    def seed_scores(self) -> Tensor:
        """`[rows, outputs]`: the model's scores for each row's seed.

        If the task predicts values, the mutator's `expect` has been applied to these scores too.
        """
        if self._seed_scores is _EMPTY:
            return self._all_seeds.scores[self.seed_ids]
        return self._seed_scores

    def take(self, rows: Tensor | slice) -> Self:
        """Return some of the rows.

        Args:
            rows: A slice, positions, or a `[rows]` bool mask.
        """
        tensors = self._tensors().items()
        if isinstance(rows, slice) or rows.ndim != 1:
            return replace(self, **{name: tensor[rows] for name, tensor in tensors})
        # `index_select` is several times as fast as indexing.
        places = torch.arange(len(self), device=rows.device)[rows]
        return replace(self, **{name: tensor.index_select(0, places) for name, tensor in tensors})

    def _fields(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "inputs"}

    def _tensors(self) -> dict[str, Any]:
        """Return the fields that have a value for each row."""
        fields = self._fields().items()
        tensors = {name: value for name, value in fields if isinstance(value, Tensor)}
        return {name: t for name, t in tensors.items() if t is not _EMPTY and t is not HIDDEN}


@dataclass(frozen=True)
class Trial(Samples):
    """Samples with the model's answers. A field that the campaign has no use for is empty."""

    #: `[rows, outputs]`. A bare label has one-hot scores or, if it lies beyond `setup.classes`,
    #: only zeros.
    scores: Tensor
    #: `[rows, ...]`: what the task makes of the output: a classifier's class, or predicted values.
    predicted: Tensor
    #: `[rows, outputs]`: the scores or, where those are a classifier's probabilities, what went
    #: into the softmax.
    logits: Tensor
    #: `[rows, models, outputs]`: the scores of the models of --against.
    against: Tensor = _EMPTY
    #: `[rows, neurons]`, over all of `setup.layers`: each neuron's mean. Name it in `reads`.
    values: Tensor = _EMPTY
    #: `[rows, neurons]`: that mean, with the row's layer scaled to 0..1. Name it in `reads`.
    scaled_values: Tensor = _EMPTY
    #: `[rows, neurons]`: each neuron's mean before its activation. Name it in `reads`.
    pre_activations: Tensor = _EMPTY
    #: `[rows, layers]` bool: whether NaN or infinity left the layer, or entered its activation.
    #: Name it in `reads`.
    nonfinite: Tensor = _EMPTY
    #: `[rows]` bool, for trackers: whether an oracle failed the row by enough for it to be stored.
    failed: Tensor = _EMPTY
    #: `[rows]` bool, for trackers: whether an oracle withheld judgement.
    abstained: Tensor = _EMPTY
    #: `[rows]` int64, for trackers: the goal of the row's parent, or -1.
    goals: Tensor = _EMPTY
    #: Each row's parent, if a tracker is `pairwise`.
    parent: "Trial | None" = None
    #: `[rows, ...]`: the task's `Decoded.details`.
    details: Tensor = _EMPTY
    #: `[rows, neurons]`: each neuron's greatest value at any position, before its activation. The
    #: neuron is on if that is above 0. Name it in `reads`.
    peaks: Tensor = _EMPTY

    def take(self, rows: Tensor | slice) -> Self:
        """Return some of the rows, with their parents.

        Args:
            rows: A slice, positions, or a `[rows]` bool mask.
        """
        taken = super().take(rows)
        return taken if self.parent is None else replace(taken, parent=self.parent.take(rows))

    def as_own_seeds(self) -> Self:
        """Return the rows with their own scores as `seed_scores`, and with `against` emptied.

        A seed's margins are then exactly those of no change, whatever rounding the batch has added,
        and whatever the models of --against say.
        """
        return replace(self, _seed_scores=self.scores, against=_EMPTY)


@dataclass(frozen=True)
class Cells:
    """A tracker's result, where a better row is to replace an older one in the queue.

    A cell is a place in the queue that holds one entry, such as the best input for one goal.
    """

    #: `[rows]`: what each row of the trial gained. A new finding counts 1.
    gains: Tensor
    #: `[kept]` int64: the rows that join the queue. One may join several times.
    rows: Tensor
    #: `[kept]` int64, distinct and from 0: each row replaces the entry that has its cell.
    cells: Tensor | None = None
    #: `[kept]` int64: the goal that each entry is to reach, for `Queue.goals`.
    goals: Tensor | None = None
    #: `[kept]`: how far each entry is from its goal, for `Queue.gaps`.
    gaps: Tensor | None = None
    #: `[kept]`: the radius for each entry's mutants, for `Queue.radii`.
    radii: Tensor | None = None
    #: `[kept]` bool: the entry holds its row's seed in place of the row, so that a search can start
    #: again from there.
    as_seeds: Tensor | None = None

    def take(self, kept: Tensor) -> "Cells":
        """Return a copy with only some of the entries that join the queue. `gains` stays whole.

        Args:
            kept: Positions or a bool mask, over the entries that join the queue.
        """
        columns = vars(self).items()
        return replace(self, **{n: v[kept] for n, v in columns if n != "gains" and v is not None})


@dataclass(frozen=True)
class Verdict:
    """An oracle's or a task's judgement of a batch."""

    #: `[rows]` bool: whether the row fails.
    failed: Tensor
    #: `[rows]` bool: the row would have failed, but judgement is withheld. By default none.
    abstained: Tensor | None = None
    #: `[rows]` int64 from 0, which tells one seed's findings apart. By default the task's
    #: `outcomes`: a classifier's predicted class or, for predicted values, twice the output that
    #: is furthest from its label, plus 1 if it is above.
    outcome: Tensor | None = None
    #: `[rows]`: by how much the row fails, in units of `setup.seeds.score_unit`. A failure below
    #: 0.001 is counted, and leaves a gate inconclusive, but is not stored. By default infinite.
    severity: Tensor | None = None
    #: `[rows]`: how far a passing row is from failing, as a share of how far its seed is. Where it
    #: could fail in several ways, give the least share. It tells a gate which seeds a longer search
    #: might break. By default infinite, which means unknown.
    slack: Tensor | None = None


def seed_samples(seeds: Seeds, ids: Tensor, inputs: Tensor | None = None) -> Samples:
    """Return the seeds `ids` as samples, or `inputs` as their mutants. All distances are 0."""
    inputs = seeds.inputs(ids) if inputs is None else inputs
    return Samples(inputs, ids, torch.zeros_like(ids, dtype=torch.float32), seeds)


def make_trial(samples: Samples, answer: Answer, against: Sequence[Answer] = ()) -> Trial:
    """Return the samples with the target's answer, and the answers of the models of --against."""
    readings: dict[str, Any] = dict(answer.readings.items())
    return Trial(
        **samples._fields(),
        **readings,
        scores=answer.scores,
        predicted=answer.predicted,
        logits=answer.logits,
        details=_EMPTY if answer.details is None else answer.details,
        against=torch.stack([each.scores for each in against], 1) if against else _EMPTY,
    )


def join_trials(parts: Sequence[Trial]) -> Trial:
    """Return the rows of all the parts as one trial."""
    names = parts[0]._tensors()
    columns: dict[str, Any] = {n: torch.cat([getattr(part, n) for part in parts]) for n in names}
    return replace(parts[0], **columns)


def copy_for_plugin(samples: Samples, hide_answers: bool = False) -> Any:
    """Return a copy that a plugin may change, so that what is stored is what the model saw.

    With `hide_answers`, any use of the copy's labels, goals or answers raises `HiddenAnswers`.
    """
    copies = {name: t.clone() for name, t in samples._tensors().items() if name != "_inputs"}
    if hide_answers:
        names = "_labels", "_seed_scores", "scores", "logits", "predicted", "against", "details"
        copies |= {name: HIDDEN for name in (*names, "goals") if name in vars(samples)}
        if isinstance(samples, Trial) and samples.parent is not None:
            copies["parent"] = copy_for_plugin(samples.parent, hide_answers)
    return replace(samples, **copies, _is_shared=True)


def with_answers(samples: Samples, labels: Tensor, seed_scores: Tensor) -> Samples:
    """Return the samples with these labels and `seed_scores`, in place of their seeds' own."""
    return replace(samples, _labels=labels, _seed_scores=seed_scores)


def with_expected(
    samples: Samples, change: Callable[[Tensor], Tensor], also_scores: bool = False
) -> Samples:
    """Return the samples with `change` applied to their labels.

    With `also_scores`, it is applied to their `seed_scores` too.
    """
    samples = replace(samples, _labels=change(samples.labels))
    return replace(samples, _seed_scores=change(samples.seed_scores)) if also_scores else samples
