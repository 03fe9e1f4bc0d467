"""Choosing changes for a model that cannot tell some 8-bit levels apart.

A value has its whole effect as soon as it enters a new *plateau*, so it should stay where it is or
only just enter one. Everything here is `[rows, values]`, in levels.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

#: In L1, each further pass spends what the earlier ones have left of a radius.
_PASSES = 3


class Plateaus:
    """The runs of levels from 0 to `top` that start at `firsts`."""

    def __init__(self, firsts: Sequence[int], top: int, device: torch.device) -> None:
        self.top = top
        #: Whether most levels have an equal neighbour, unlike those of a model with a dead zone.
        self.are_coarse = 2 * len(firsts) <= top + 1
        self._firsts = torch.tensor(firsts, dtype=torch.float32, device=device)
        self._lasts = torch.cat([self._firsts[1:] - 1, self._firsts.new_tensor([top])])
        self._centres = (self._firsts + self._lasts) / 2

    def next_steps(self, starts: Tensor, directions: Tensor) -> tuple[Tensor, Tensor]:
        """Return the way into each value's next plateau, and how many levels that step is worth.

        Both are 0 if there is no further plateau in the value's direction.
        """
        own = self._numbers(starts)
        next_ones = (own + directions.sign().long()).clamp_(0, len(self._firsts) - 1)
        ways = (self._entered(starts, next_ones) - starts).abs_()
        return ways, (self._centres[next_ones] - self._centres[own]).abs_()

    def cut_back(self, starts: Tensor, ends: Tensor) -> Tensor:
        """Return the levels nearest to `starts` that lie on the plateaus of `ends`."""
        return self._entered(starts, self._numbers(ends))

    def nearest_in_l2(self, starts: Tensor, moves: Tensor) -> Tensor:
        """Return the levels that serve a linear model best, if `moves` would without plateaus.

        A value enters its next plateau if that is worth its squared distance.
        """
        ways, worths = self.next_steps(starts, moves)
        lengths = ways.maximum(moves.abs() + self.top / len(self._firsts) / 2)
        lengths *= (ways > 0) & (2 * worths * moves.abs() >= ways.square())
        return self.cut_back(starts, starts + lengths.copysign_(moves).round_())

    def best_in_l1(self, starts: Tensor, gradients: Tensor, radii: Tensor) -> Tensor:
        """Return the levels within `[rows, 1]` radii at which a linear function is about highest.

        It takes the steps with the most gain for their way, as a greedy knapsack does.
        """
        ends, slopes = starts, gradients.abs()
        for _ in range(_PASSES):
            left = radii - (ends - starts).abs_().sum(1, keepdim=True)
            if left.max() < 1:
                break
            ways, worths = self.next_steps(ends, gradients)
            fits = (ways > 0) & (ways <= left)
            # Beyond its next plateau, a value gains a level for each level that it moves.
            rest = (self.cut_back(ends, self.top * (gradients > 0).float()) - ends).abs_() - ways
            gains = torch.cat([slopes * (worths / ways.clamp(min=1)).clamp_(min=1), slopes], 1)
            costs = torch.cat([ways * fits, rest * fits], 1)
            # Each step costs a level or more, so a photo's other values need no sorting.
            count = min(costs.shape[1], int(left.max()) + 1)
            order = gains.masked_fill_(costs == 0, -1).topk(count).indices
            costs = costs.gather(1, order)
            spent = (left - costs.cumsum(1) + costs).floor_().clamp_(min=0).minimum(costs)
            lengths = torch.zeros_like(ends).scatter_add_(1, order % ends.shape[1], spent)
            ends = self.cut_back(ends, ends + lengths.copysign_(gradients))
        return ends

    def _numbers(self, levels: Tensor) -> Tensor:
        return (torch.bucketize(levels, self._firsts, right=True) - 1).clamp_(min=0)

    def _entered(self, starts: Tensor, numbers: Tensor) -> Tensor:
        return starts.clamp(self._firsts[numbers], self._lasts[numbers])
