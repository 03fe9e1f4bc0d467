"""DeepCover's criteria: how a change in one layer, the condition, shows in the next, the decision.

A goal is a pair of neurons in adjacent layers, and the change is that from a parent to its mutant.
"""

import itertools
from collections.abc import Iterator
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

import fuzzcore
from fuzzcore_plugins.trackers.bitmap import Bitmap, neuron_spans

Count = Annotated[int, Field(ge=1)]
Tolerance = Annotated[int, Field(ge=0)]
Growth = Annotated[float, Field(ge=1)]

_BLOCK_GOALS = 2**21
_ROWS_PER_PROSPECT = 16


class Pairs(Bitmap):
    """Goals are filed under their decision layer."""

    reads = ("pre_activations",)
    pairwise = True

    def __init__(self, setup: fuzzcore.Setup, strongest: int | None, growth: float | None) -> None:
        """Without `growth` a decision is a change of sign."""
        self._growth, neurons = growth, neuron_spans(setup)
        self.columns: dict[str, tuple[slice, slice]] = {}
        #: `[conditions, decisions]` bool: the pairs that are goals.
        self.wanted: dict[str, Tensor] = {}
        for before, after in itertools.pairwise(setup.layers):
            wanted = torch.tensor(True, device=setup.device).expand(before.neurons, after.neurons)
            if strongest:
                if (strengths := setup.strengths(before, after)) is None:
                    continue
                order = strengths.argsort(dim=0, descending=True, stable=True)[:strongest]
                wanted = torch.zeros_like(wanted).scatter_(0, order, True) & (strengths > 0)
            self.columns[after.name] = neurons[before.name], neurons[after.name]
            self.wanted[after.name] = wanted
        if not self.wanted:
            joined = " that are joined by one dense or convolutional layer" if strongest else ""
            raise fuzzcore.Unavailable(f"it needs two adjacent layers{joined}. See --layers.")
        super().__init__(setup, {name: self.bits(pairs) for name, pairs in self.wanted.items()})

    def bits(self, wanted: Tensor) -> int:
        return wanted.numel()

    def changes(self, trial: fuzzcore.Trial) -> Iterator[tuple[str, Tensor, Tensor]]:
        """For each layer, `[rows, neurons]` bool: the conditions that flip, and the decisions."""
        assert trial.parent is not None
        old, new = trial.parent.pre_activations, trial.pre_activations
        flipped = (old > 0) != (new > 0)
        decided = flipped
        if self._growth is not None:
            decided = ~flipped & (new.abs() > self._growth * old.abs())
        decided = decided & ~(old + new).sum(1, keepdim=True).isnan()
        for name, (conditions, decisions) in self.columns.items():
            yield name, flipped[:, conditions], decided[:, decisions]


class SignPairs(Pairs):
    """The condition is that one neuron changes its sign, and at most `tolerance` others do."""

    def __init__(
        self, setup: fuzzcore.Setup, strongest: int | None, growth: float | None, tolerance: int
    ) -> None:
        super().__init__(setup, strongest, growth)
        self._most_flips = 1 + tolerance
        self._totals = {name: int(pairs.count_nonzero()) for name, pairs in self.wanted.items()}

    def update(self, trial: fuzzcore.Trial) -> fuzzcore.Cells:
        gains = torch.zeros_like(trial.seed_ids)
        for name, flipped, decided in self.changes(trial):
            wanted, span = self.wanted[name], self.spans[name]
            covered, width = self.covered[span].view(wanted.shape), wanted.shape[1]
            few = flipped.sum(1, keepdim=True) <= self._most_flips
            # In order of rows, so that an earlier block gains a goal before a later one.
            for block in (flipped & few).nonzero().split(max(1, _BLOCK_GOALS // width)):
                rows, conditions = block.unbind(1)
                reached = decided[rows] & wanted[conditions] & ~covered[conditions]
                flips, decisions = reached.nonzero(as_tuple=True)
                goals = span.start + conditions[flips] * width + decisions
                gains += self.claim(rows[flips], goals, len(trial))
        # A row that covered a pair is close to that pair, not to new ones. So add the best parents.
        prospects, best = self._prospects(trial).topk(len(trial) // _ROWS_PER_PROSPECT)
        is_kept = (gains > 0).index_fill_(0, best[prospects > 0], True)
        return fuzzcore.Cells(gains, is_kept.nonzero().squeeze(1))

    def _prospects(self, trial: fuzzcore.Trial) -> Tensor:
        """About how many new pairs a small step from each row could cover.

        A step of at most the usual length must pass the zeros of the nearest condition and of
        a decision, but not that of the second nearest condition.
        """
        assert trial.parent is not None
        usual_change = (trial.pre_activations - trial.parent.pre_activations).abs_().nanmean(0)
        ways = (trial.pre_activations.abs() / usual_change).nan_to_num_(torch.inf)
        prospects = torch.zeros_like(trial.distances)
        for name, (conditions, decisions) in self.columns.items():
            wanted = self.wanted[name]
            way, nearest = ways[:, conditions].topk(min(2, len(wanted)), largest=False)
            covered = self.covered[self.spans[name]].view(wanted.shape)
            is_open = wanted[nearest[:, 0]] & ~covered[nearest[:, 0]]
            room = way[:, -1:].clamp(max=1) - ways[:, decisions].maximum(way[:, :1])
            prospects += (room.clamp_(min=0) * is_open).sum(1)
        return prospects

    def count(self, layer: str) -> fuzzcore.Coverage:
        return fuzzcore.Coverage(super().count(layer).covered, self._totals[layer])


class DistancePairs(Pairs):
    """The condition is that no neuron changes its sign. So a decision covers all of its pairs."""

    def __init__(self, setup: fuzzcore.Setup, strongest: int | None, growth: float | None) -> None:
        super().__init__(setup, strongest, growth)
        self.weights = torch.cat([pairs.count_nonzero(0) for pairs in self.wanted.values()])

    def bits(self, wanted: Tensor) -> int:
        return wanted.shape[1]

    def update(self, trial: fuzzcore.Trial) -> Tensor:
        changes = self.changes(trial)
        reached = [decided & ~flipped.any(1, keepdim=True) for _, flipped, decided in changes]
        return self.claim_all(torch.cat(reached, 1))


def sign_sign(
    setup: fuzzcore.Setup, *, tolerance: Tolerance = 0, strongest: Count | None = None
) -> fuzzcore.Tracker:
    """Pairs where one neuron's change of sign came with one in the next layer (DeepCover).

    tolerance: how many other neurons of the first layer may change their sign too.
    strongest: count only the pairs along each neuron's so many strongest incoming weights.
    """
    return SignPairs(setup, strongest, None, tolerance)


def sign_value(
    setup: fuzzcore.Setup,
    *,
    growth: Growth = 2,
    tolerance: Tolerance = 0,
    strongest: Count | None = None,
) -> fuzzcore.Tracker:
    """Pairs where one neuron's change of sign came with growth in the next layer (DeepCover).

    growth: the factor that the second neuron's magnitude must exceed, with its sign kept.
    tolerance, strongest: as for `ss`.
    """
    return SignPairs(setup, strongest, growth, tolerance)


def distance_sign(setup: fuzzcore.Setup, *, strongest: Count | None = None) -> fuzzcore.Tracker:
    """Pairs whose second neuron changed its sign, while none in the layer before did (DeepCover).

    strongest: as for `ss`.
    """
    return DistancePairs(setup, strongest, None)


def distance_value(
    setup: fuzzcore.Setup, *, growth: Growth = 5, strongest: Count | None = None
) -> fuzzcore.Tracker:
    """Pairs whose second neuron grew, while no sign in the layer before changed (DeepCover).

    growth: as for `sv`. strongest: as for `ss`.
    """
    return DistancePairs(setup, strongest, growth)
