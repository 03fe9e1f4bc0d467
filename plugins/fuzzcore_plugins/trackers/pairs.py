"""DeepCover's criteria `ss`, `sv`, `ds` and `dv`, which adapt MC/DC coverage to neural networks.

They cover pairs of neurons in adjacent layers, by how the neurons change from a parent to its
mutant. A pair's neuron in the first layer is its *condition*, and that in the second its
*decision*.
"""

import itertools
from collections.abc import Iterator
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

import fuzzcore
from fuzzcore_plugins.trackers.bitmap import Bitmap, neurons_by_layer, spans
from fuzzcore_plugins.trackers.pair_goals import DistanceGoals, PairLayer, SignGoals

Count = Annotated[int, Field(ge=1)]
Tolerance = Annotated[int, Field(ge=0)]
Growth = Annotated[float, Field(ge=1)]

#: The most pairs that are examined at once.
_BLOCK_PAIRS = 2**21
#: One row in this many may join the queue only because it is near to covering new pairs.
_ROWS_PER_PROSPECT = 16


class Pairs(Bitmap):
    """The base of the four criteria. A pair is reported under the layer of its decision.

    With `growth`, a decision changes when its magnitude grows by that factor and it keeps its sign.
    Without, it changes when its sign does. With `strongest`, only the pairs along that many of each
    decision's strongest weights count.
    """

    reads = ("pre_activations",)
    pairwise = True

    def __init__(self, setup: fuzzcore.Setup, strongest: int | None, growth: float | None) -> None:
        self._growth, neurons = growth, spans(neurons_by_layer(setup))
        #: By decision layer: the columns of the conditions and of the decisions in a reading.
        self.columns: dict[str, tuple[slice, slice]] = {}
        #: By decision layer, `[conditions, decisions]` bool: the pairs that count.
        self.counted: dict[str, Tensor] = {}
        for before, after in itertools.pairwise(setup.layers):
            counted = torch.tensor(True, device=setup.device).expand(before.neurons, after.neurons)
            if strongest:
                if (strengths := setup.strengths(before, after)) is None:
                    continue
                order = strengths.argsort(dim=0, descending=True, stable=True)[:strongest]
                counted = torch.zeros_like(counted).scatter_(0, order, True) & (strengths > 0)
            self.columns[after.name] = neurons[before.name], neurons[after.name]
            self.counted[after.name] = counted
        if not self.counted:
            joined = " that are joined by one dense or convolutional layer" if strongest else ""
            raise fuzzcore.Unavailable(f"it needs two adjacent layers{joined}. See --layers.")
        bits_by_layer = {name: self.bit_count(pairs) for name, pairs in self.counted.items()}
        super().__init__(setup, bits_by_layer)

    def bit_count(self, counted: Tensor) -> int:
        """Return the number of bits for one layer's pairs."""
        return counted.numel()

    def pair_layers(self) -> list[PairLayer]:
        """Return each decision layer, with a view of its bits that follows the coverage."""
        return [
            PairLayer(
                *self.columns[name],
                counted,
                self.covered[self.spans[name]].view(-1, counted.shape[1]),
            )
            for name, counted in self.counted.items()
        ]

    def changes(self, trial: fuzzcore.Trial) -> Iterator[tuple[str, Tensor, Tensor]]:
        """Compare each row with its parent. Yield each decision layer's name, and two masks.

        The masks are `[rows, neurons]` bool. They show the conditions whose sign has flipped, and
        the decisions that have changed.
        """
        assert trial.parent is not None
        old, new = trial.parent.pre_activations, trial.pre_activations
        flipped = (old > 0) != (new > 0)
        decided = flipped
        if self._growth is not None:
            decided = ~flipped & (new.abs() > self._growth * old.abs())
        # A row with a NaN anywhere covers nothing.
        decided = decided & ~(old + new).sum(1, keepdim=True).isnan()
        for name, (conditions, decisions) in self.columns.items():
            yield name, flipped[:, conditions], decided[:, decisions]


class SignPairs(Pairs):
    """`ss` and `sv`: a pair is covered when its condition flips its sign and its decision changes.

    At most `tolerance` other conditions of that layer may flip too.
    """

    def __init__(
        self, setup: fuzzcore.Setup, strongest: int | None, growth: float | None, tolerance: int
    ) -> None:
        super().__init__(setup, strongest, growth)
        self._most_flips = 1 + tolerance
        self._totals = {name: int(pairs.count_nonzero()) for name, pairs in self.counted.items()}

    def update(self, trial: fuzzcore.Trial) -> fuzzcore.Cells:
        gains = torch.zeros_like(trial.seed_ids)
        for name, flipped, decided in self.changes(trial):
            counted, span = self.counted[name], self.spans[name]
            covered, width = self.covered[span].view(counted.shape), counted.shape[1]
            has_few_flips = flipped.sum(1, keepdim=True) <= self._most_flips
            # The blocks are in the order of the rows, so the first row to reach a pair gains it.
            for block in (flipped & has_few_flips).nonzero().split(max(1, _BLOCK_PAIRS // width)):
                rows, conditions = block.unbind(1)
                reached = decided[rows] & counted[conditions] & ~covered[conditions]
                flips, decisions = reached.nonzero(as_tuple=True)
                bits = span.start + conditions[flips] * width + decisions
                gains += self.cover(rows[flips], bits, len(trial))
        # A row that has covered a pair may be a poor parent for covering others. So also queue the
        # rows whose mutants are the likeliest to cover new pairs.
        prospects, best = self._prospects(trial).topk(len(trial) // _ROWS_PER_PROSPECT)
        is_kept = (gains > 0).index_fill_(0, best[prospects > 0], True)
        return fuzzcore.Cells(gains, is_kept.nonzero().squeeze(1))

    def coverage_goals(self) -> fuzzcore.CoverageGoals:
        return SignGoals(self.pair_layers(), self._growth, self._most_flips - 1)

    def _prospects(self, trial: fuzzcore.Trial) -> Tensor:
        """Estimate, for each row, how many new pairs one more mutation could cover.

        A mutation covers a pair if it takes both the condition that is nearest to zero and the
        decision across zero, but not the second nearest condition. Each pair counts by the share
        of mutation lengths, up to the usual length, that would do so.
        """
        assert trial.parent is not None
        usual_change = (trial.pre_activations - trial.parent.pre_activations).abs_().nanmean(0)
        # Each neuron's distance from zero, in units of its usual change.
        distances = (trial.pre_activations.abs() / usual_change).nan_to_num_(torch.inf)
        prospects = torch.zeros_like(trial.distances)
        for name, (conditions, decisions) in self.columns.items():
            counted = self.counted[name]
            least, nearest = distances[:, conditions].topk(min(2, len(counted)), largest=False)
            covered = self.covered[self.spans[name]].view(counted.shape)
            is_uncovered = counted[nearest[:, 0]] & ~covered[nearest[:, 0]]
            shares = least[:, -1:].clamp(max=1) - distances[:, decisions].maximum(least[:, :1])
            prospects += (shares.clamp_(min=0) * is_uncovered).sum(1)
        return prospects

    def layer_coverage(self, layer: str) -> fuzzcore.Coverage:
        return fuzzcore.Coverage(super().layer_coverage(layer).covered, self._totals[layer])


class DistancePairs(Pairs):
    """`ds` and `dv`: a pair is covered when its decision changes and no condition flips its sign.

    A decision thus covers all of its pairs at once, so one bit stands for them all.
    """

    def __init__(self, setup: fuzzcore.Setup, strongest: int | None, growth: float | None) -> None:
        super().__init__(setup, strongest, growth)
        self.weights = torch.cat([pairs.count_nonzero(0) for pairs in self.counted.values()])

    def bit_count(self, counted: Tensor) -> int:
        return counted.shape[1]

    def update(self, trial: fuzzcore.Trial) -> Tensor:
        changes = self.changes(trial)
        reached = [decided & ~flipped.any(1, keepdim=True) for _, flipped, decided in changes]
        return self.cover_mask(torch.cat(reached, 1))

    def coverage_goals(self) -> fuzzcore.CoverageGoals:
        return DistanceGoals(self.pair_layers(), self._growth)


def sign_sign(
    setup: fuzzcore.Setup, *, tolerance: Tolerance = 0, strongest: Count | None = None
) -> fuzzcore.Tracker:
    """Pairs of neurons in adjacent layers that changed their signs together (DeepCover).

    tolerance: how many other neurons of the first layer may change their sign too.
    strongest: count only the pairs along this many of each neuron's strongest incoming weights.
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

    growth: as for `sv`.
    strongest: as for `ss`.
    """
    return DistancePairs(setup, strongest, growth)
