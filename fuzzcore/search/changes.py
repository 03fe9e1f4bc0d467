"""The valid changes of a batch of seeds, in the form in which a search moves them."""

import copy
from collections.abc import Callable, Sequence
from typing import Self

import torch
from torch import Tensor

from fuzzcore.inputs.ball import Ball
from fuzzcore.inputs.space import from_levels
from fuzzcore.search.plateaus import Plateaus

_ORDERS = {"l2": 2, "linf": torch.inf, "l1": 1, "l0": 0}
_TINY = 1e-12
#: A value this near to a bound lies on it.
_ON_BOUND = 1e-6
#: A change is rounded at the first share of its size. If the result has less than the second
#: share, or is too large, a better scale is searched for.
_FIRST_SCALE, _CLOSE_ENOUGH = 0.997, 0.98
#: The logarithms of the least and the greatest scale in that search.
_LOG_SCALES = (-4.0, 4.0)
_HALVINGS = 14
#: A whole number of levels may have been rounded down by up to this factor.
_LONGER = 1 + 1e-4
#: From this many values on, a pass over an input takes a real share of the time of a model.
_LARGE_INPUT = 2**18


class ChangeSpace:
    """Converts between inputs and their changes from some seeds, and keeps changes valid.

    A *change* is `[rows, values]`, in shares of each value's range. Sizes and radii are
    `[rows, 1]`, in the ball's norm. No method modifies its arguments.

    Args:
        ball: The campaign's ball, as `setup.ball`.
        seeds: `[rows, *shape]`.
        plateaus: The first level of each run of levels that the model cannot tell apart, if any.

    Attributes:
        ball: The campaign's ball.
        low: `[rows, values]`: how far each value may fall. It is 0 for a value that cannot change.
        high: `[rows, values]`: how far each value may rise.
    """

    def __init__(self, ball: Ball, seeds: Tensor, plateaus: Sequence[int] = ()) -> None:
        space = ball.space
        self.ball, self._seeds = ball, seeds
        self._plateaus = None
        if plateaus and space.levels:
            found = Plateaus(plateaus, space.levels, seeds.device)
            # The few, long moves of L1 hardly notice a dead zone.
            if ball.norm == "l2" or (ball.norm == "l1" and found.are_coarse):
                self._plateaus = found
        self.low, self.high = (space.scale(bound - seeds).flatten(1) for bound in space.bounds)
        if space.features:
            is_free = space.hold(seeds + torch.inf, seeds).isinf()
            if space.categorical is not None and ball.radius < 1:  # Any change counts 1.
                is_free &= ~space.categorical
            self.low, self.high = self.low * is_free, self.high * is_free
        elif space.is_padded:
            is_free = space.hold(seeds + 1, seeds).sub_(seeds).sign_().flatten(1)
            self.low, self.high = self.low * is_free, self.high * is_free

    def take(self, rows: Tensor) -> Self:
        """Return the changes of only some seeds.

        Args:
            rows: Their positions, or a `[rows]` bool mask.
        """
        taken = copy.copy(self)
        taken._seeds, taken.low, taken.high = self._seeds[rows], self.low[rows], self.high[rows]
        return taken

    def of(self, inputs: Tensor) -> Tensor:
        """Return the changes that lead to these inputs.

        Args:
            inputs: `[rows, *shape]`.
        """
        return self.ball.space.scale(inputs - self._seeds).flatten(1)

    def inputs(self, changes: Tensor) -> Tensor:
        """Return the `[rows, *shape]` valid inputs that are nearest to the changed seeds.

        Args:
            changes: `[rows, values]`.
        """
        space = self.ball.space
        changed = self._seeds + space.unscale(changes.view_as(self._seeds))
        return space.snap(space.hold(changed, self._seeds))

    def sizes(self, changes: Tensor) -> Tensor:
        """Return `[rows, 1]`: the size of each change, before it is rounded to the grid.

        Args:
            changes: `[rows, values]`.
        """
        if self.ball.norm == "linf":  # torch's own norm takes twenty times as long.
            return changes.abs().amax(1, keepdim=True)
        sizes: Tensor = torch.linalg.vector_norm(changes, _ORDERS[self.ball.norm], 1, keepdim=True)
        return sizes

    def distances(self, inputs: Tensor) -> Tensor:
        """Return `[rows, 1]`: the distance of each valid input from its seed.

        Args:
            inputs: `[rows, *shape]`.
        """
        return self.ball.distances(inputs, self._seeds.clone())[:, None]

    def clip(self, changes: Tensor) -> Tensor:
        """Return the changes, cut to the bounds.

        Args:
            changes: `[rows, values]`.
        """
        return changes.clamp(self.low, self.high)

    def room(self, directions: Tensor, changes: Tensor | float = 0.0) -> Tensor:
        """Return `[rows, values]`: how far each value can still move in its direction.

        Args:
            directions: `[rows, values]`, of which only the signs count.
            changes: `[rows, values]`: where the values are now. By default, at the seeds.
        """
        return self.low.lerp(self.high, _is_positive(directions)).sub_(changes).abs_()

    def movable(self, gradients: Tensor, changes: Tensor) -> Tensor:
        """Return the gradients, with 0 for each value that they push against its bound.

        Args:
            gradients: `[rows, values]`.
            changes: `[rows, values]`: where the values are now.
        """
        return _is_positive(self.room(gradients, changes).sub_(_ON_BOUND)).mul_(gradients)

    def slopes(self, gradients: Tensor, changes: Tensor) -> Tensor:
        """Return `[rows, 1]`: the most that a linear function could rise over a distance of 1.

        Args:
            gradients: `[rows, values]`: the function's gradients.
            changes: `[rows, values]`: where the values are now.
        """
        norm = self.ball.norm
        if norm == "l0":
            return (gradients.abs() * self.room(gradients, changes)).amax(1, keepdim=True)
        free, dual = self.movable(gradients, changes), {"l2": 2, "linf": 1, "l1": torch.inf}[norm]
        slopes: Tensor = torch.linalg.vector_norm(free, dual, 1, keepdim=True)
        return slopes

    def project(self, changes: Tensor, radii: Tensor, weights: Tensor | float = 1.0) -> Tensor:
        """Return the nearest changes within the bounds and the radii.

        In L2 a shorter change is also stretched to its radius, as far as the bounds allow.

        Args:
            changes: `[rows, values]`.
            radii: `[rows, 1]`.
            weights: In L1, how strongly each value is shrunk.
        """
        norm, clipped = self.ball.norm, self.clip(changes)
        if norm == "l2":
            return self.clip(clipped.mul_(radii / self.sizes(clipped).clamp_(min=_TINY)))
        if norm == "linf":
            return clipped.maximum(-radii).minimum(radii)
        if norm == "l0":
            # A value's priority is the squared error that dropping its change would add.
            return self.keep_best(clipped, clipped * (2 * changes - clipped), radii)
        return self._soft_threshold(changes, radii, weights)

    def on_grid(self, changes: Tensor) -> Tensor:
        """Return valid `[rows, *shape]` inputs whose distances are at most the changes' sizes.

        Plain rounding would erase a small change that is spread over many values. So in L2 and L1
        each change is first scaled until its rounded form has about its own size. For a linear
        model, no input on the grid does better at that distance.

        Args:
            changes: `[rows, values]`, within the bounds.
        """
        space = self.ball.space
        if space.categorical is not None and self.ball.norm != "l0":  # Such a change counts 1.
            changes = changes.masked_fill(space.categorical & (self.sizes(changes) < 1), 0)
        if self._plateaus and self.ball.norm == "l1":
            return self._on_plateaus(changes)
        if self._plateaus:
            return self._scaled_to_fit(changes, self.sizes(changes), self._on_plateaus)
        if self.ball.norm == "linf" and space.whole is not None:
            return self._rounded_inwards(changes)
        if self.ball.norm in ("linf", "l0") or not (space.levels or space.whole is not None):
            return self.inputs(changes)
        sizes, inputs = self.sizes(changes), self.inputs(_FIRST_SCALE * changes)
        distances = self.distances(inputs)
        (rows,) = ((distances > sizes) | (distances < _CLOSE_ENOUGH * sizes))[:, 0].nonzero().T
        if len(rows):
            part = self.take(rows)
            inputs[rows] = part._scaled_to_fit(changes[rows], sizes[rows], part.inputs)
        return inputs

    def _rounded_inwards(self, changes: Tensor) -> Tensor:
        """Return a table's rows, in which no feature has rounded to beyond its change's size."""
        inputs, limits = self.inputs(changes), self.sizes(changes) + _ON_BOUND
        for nearer in (self.ball.space.snap(inputs - changes.sign()), self._seeds):
            inputs = inputs.where(self.of(inputs).abs_() <= limits, nearer)
        return inputs

    def _seed_levels(self) -> Tensor:
        """Return `[rows, values]`: the seeds, in levels of the grid."""
        return (self._seeds.flatten(1) * (self.ball.space.levels or 1)).round_()

    def _on_plateaus(self, changes: Tensor) -> Tensor:
        """Return inputs in which each value has stayed, or has just entered another plateau."""
        assert self._plateaus
        seeds, top = self._seed_levels(), self._plateaus.top
        if self.ball.norm == "l2":
            levels = self._plateaus.nearest_in_l2(seeds, changes * top)
        else:
            levels = self._plateaus.cut_back(seeds, seeds + (changes * top * _LONGER).trunc_())
        return from_levels(levels, top).view_as(self._seeds)

    def _scaled_to_fit(
        self, changes: Tensor, sizes: Tensor, rounded: Callable[[Tensor], Tensor]
    ) -> Tensor:
        """Return the inputs for the largest multiples of the changes that round to `sizes`."""
        # Equal values would all round up together, so they are made to differ slightly.
        changes = changes * torch.linspace(1, 1.02, changes.shape[1], device=changes.device)
        least, most = _LOG_SCALES
        is_large = changes.shape[1] > _LARGE_INPUT and not self._plateaus
        levels = self.ball.space.levels if is_large else None
        bounds = [(each * levels).round_() for each in (self.low, self.high)] if levels else []

        def distances(scales: Tensor) -> Tensor:
            if not levels:
                return self.distances(rounded(changes * scales))
            # Rounding only the change takes a third of the passes, and differs only in ties.
            return self.sizes((changes * (scales * levels)).round_().clamp_(*bounds)) / levels

        logs = torch.full_like(sizes, least)
        for halving in range(1, _HALVINGS):
            trial = logs + (most - least) / 2**halving
            logs = trial.where(distances(trial.exp()) <= sizes, logs)
        return rounded(changes * logs.exp())

    def _soft_threshold(self, changes: Tensor, radii: Tensor, weights: Tensor | float) -> Tensor:
        """Shrink all values of a row by one weighted amount, the least that fits an L1 radius."""
        lengths, room = changes.abs(), self.room(changes)

        def shrunk(amounts: Tensor) -> Tensor:
            return (lengths - amounts * weights).clamp_(min=0).clamp_(max=room)

        amounts = largest = (lengths / weights).amax(1, keepdim=True)
        for halving in range(1, _HALVINGS + 1):
            trial = amounts - largest / 2**halving
            amounts = trial.where(shrunk(trial).sum(1, keepdim=True) <= radii, amounts)
        return shrunk(amounts).copysign_(changes)

    @staticmethod
    def keep_best(changes: Tensor, priorities: Tensor, counts: Tensor) -> Tensor:
        """Return the changes, with 0 for all but some values of each row.

        Args:
            changes: `[rows, values]`.
            priorities: `[rows, values]`. The values with the highest are kept.
            counts: `[rows, 1]`: how many to keep.
        """
        best = priorities.topk(min(int(counts.max()), priorities.shape[1]), dim=1).indices
        is_kept = torch.arange(1, best.shape[1] + 1, device=best.device) <= counts
        return changes * torch.zeros_like(changes).scatter_(1, best, is_kept.float())


def _is_positive(values: Tensor) -> Tensor:
    """Return 1 where a value is above 0, and else 0. A comparison takes several times as long."""
    return values.sign().clamp_(min=0)


def unit_rows(vectors: Tensor) -> Tensor:
    """Scale each row to an L2 length of 1. A row of zeros stays as it is."""
    vectors = vectors / vectors.abs().amax(1, keepdim=True)  # Their squares might underflow.
    return vectors.div_(vectors.norm(dim=1, keepdim=True)).nan_to_num_(0, 0, 0)
