"""What oracles and trackers are given, and give back. Every tensor has one entry per row."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor

from fuzzcore.corpus.schema.header import Region
from fuzzcore.inputs.seeds import Seeds
from fuzzcore.target.executor import Answer

_NOT_READ = torch.empty(0)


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
    #: Whether each row's ball is only as wide as its own distance, as when a finding is replayed.
    tight: bool = False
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
        predicted = answer.labels
        if predicted is None:
            predicted = scores.argmax(1) if is_class else scores
        readings: dict[str, Any] = dict(answer.readings.items())
        return Trial(
            **self._fields(),
            **readings,
            scores=scores,
            predicted=predicted,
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
    #: A bare label has one-hot scores or, where it lies beyond `setup.classes`, only zeros.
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
    #: By how much the row fails, in `setup.seeds.score_unit`s. Below 0.001 it is counted, and
    #: leaves a gate inconclusive, but is not stored. By default infinite.
    severity: Tensor | None = None
