"""Gradient steps within a ball, for each of the four norms.

Each norm steps as the attack that AttackBench (Cinà et al. 2025) ranks first in it.
"""

import copy
from abc import ABC, abstractmethod
from typing import Self

import torch
from torch import Tensor

from fuzzcore.search.changes import ChangeSpace, unit_rows


class Ascent(ABC):
    """A batch of changes that follow gradients, each within a radius. Make one with `for_norm`.

    Attributes:
        changes: The valid changes of the seeds.
        change: `[rows, values]`: where each row is. It is never rounded to the grid.
        radius_change: The share by which a search for the least distance first moves a radius.
    """

    radius_change = 0.1

    def __init__(self, changes: ChangeSpace, start: Tensor) -> None:
        self.changes, self.change = changes, start

    @staticmethod
    def for_norm(changes: ChangeSpace, start: Tensor) -> "Ascent":
        """Return the ascent that suits the ball's norm.

        Args:
            changes: The valid changes of the seeds.
            start: `[rows, values]`: the changes to start from.
        """
        if changes._plateaus and changes.ball.norm == "l1":
            return _Knapsack(changes, start)
        return _METHODS[changes.ball.norm](changes, start)

    def take(self, rows: Tensor) -> Self:
        """Return the ascent of only some rows.

        Args:
            rows: Their positions, or a `[rows]` bool mask.
        """
        taken = copy.copy(self)
        vars(taken).update({n: v[rows] for n, v in vars(self).items() if isinstance(v, Tensor)})
        taken.changes = self.changes.take(rows)
        return taken

    def margin_at_stake(self, gradients: Tensor, radii: Tensor) -> Tensor:
        """Return `[rows, 1]`: twice the margin that giving up the whole radius would cost.

        So a radius moves only half of the way that a margin suggests, which damps its swings.

        Args:
            gradients: `[rows, values]`: the margins' gradients.
            radii: `[rows, 1]`.
        """
        return 2 * radii * self.changes.slopes(gradients, self.change)

    @abstractmethod
    def step(self, gradients: Tensor, radii: Tensor, decay: Tensor | float) -> Tensor:
        """Take one step, and return the new `change`.

        Args:
            gradients: `[rows, values]`, by shares of each value's range.
            radii: `[rows, 1]`.
            decay: The step's length, from 1 for a first step to nearly 0. It may be `[rows, 1]`.
        """


class _Ddn(Ascent):
    """L2: decoupled direction and norm (Rony et al. 2019)."""

    _STEP = 0.8

    def step(self, gradients: Tensor, radii: Tensor, decay: Tensor | float) -> Tensor:
        direction = unit_rows(self.changes.movable(gradients, self.change))
        stepped = self.change.addcmul(direction, radii * decay, value=self._STEP)
        self.change = self.changes.project(stepped, radii)
        return self.change


class _Apgd(Ascent):
    """L-infinity: targeted APGD (Croce and Hein 2020), whose steps keep part of the last move."""

    _STEP, _NEW_MOVE = 2.0, 0.75
    _previous: Tensor | None = None

    def step(self, gradients: Tensor, radii: Tensor, decay: Tensor | float) -> Tensor:
        if levels := self.changes.ball.space.levels:
            radii = (radii * levels + 1e-3).floor_().clamp_(min=1) / levels
        change, project = self.change, self.changes.project
        stepped = project(change.addcmul(gradients.sign(), radii * decay, value=self._STEP), radii)
        if self._previous is not None:
            stepped = project((2 * change - self._previous).lerp_(stepped, self._NEW_MOVE), radii)
        self.change, self._previous = stepped, change
        return self.change


class _Sparse(Ascent, ABC):
    """The base of the methods that change few values. They step as Adam does."""

    radius_change = 0.2
    _MEAN_DECAY, _SQUARE_DECAY = 0.7, 0.99
    #: Adam's epsilon is large, since the values with small gradients should stay unchanged.
    _EPSILON = 0.3

    def __init__(self, changes: ChangeSpace, start: Tensor) -> None:
        super().__init__(changes, start)
        self._means, self._squares, self._steps = start * 0, start * 0, 0

    def margin_at_stake(self, gradients: Tensor, radii: Tensor) -> Tensor:
        # Most changed values lie on a bound, where the slope towards further change says little.
        return (gradients * self.change).abs_().sum(1, keepdim=True)

    def adam(self, gradients: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
        """Take in gradients, divided by `[rows, 1]` scales. Return Adam's means and its weights."""
        gradients = (gradients / scales).nan_to_num_(0, 0, 0)
        self._steps += 1
        self._means.lerp_(gradients, 1 - self._MEAN_DECAY)
        self._squares.lerp_(gradients.square_(), 1 - self._SQUARE_DECAY)
        spreads = (self._squares / (1 - self._SQUARE_DECAY**self._steps)).sqrt_()
        means = self._means / (1 - self._MEAN_DECAY**self._steps)
        return means, spreads.add_(self._EPSILON).reciprocal_()


class _Pdpgd(_Sparse):
    """L1: primal-dual proximal gradient steps (Matyasko and Chau 2021).

    The dual variable, which is the proximal step's threshold, is the least that fits the radius.
    """

    _STEP = 1.5

    def step(self, gradients: Tensor, radii: Tensor, decay: Tensor | float) -> Tensor:
        means, weights = self.adam(gradients, gradients.abs().amax(1, keepdim=True))
        # In a radius below 1, a full step would put the whole change on a single value.
        stepped = self.change.addcmul(means * weights, self._STEP * decay * radii.clamp(max=1))
        self.change = self.changes.project(stepped, radii, weights)
        return self.change


class _Knapsack(Ascent):
    """L1 on coarse plateaus: the best change for the mean of the recent gradients.

    There a value's gain depends as much on its way to the next plateau as on its gradient.
    """

    radius_change = 0.2
    #: The weight of the newest gradient in that mean, in a step of full length.
    _NEW_GRADIENT = 0.5

    def __init__(self, changes: ChangeSpace, start: Tensor) -> None:
        super().__init__(changes, start)
        assert changes._plateaus
        self._plateaus, self._seeds = changes._plateaus, changes._seed_levels()
        self._means = torch.zeros_like(start)

    def margin_at_stake(self, gradients: Tensor, radii: Tensor) -> Tensor:
        ways, worths = self._plateaus.next_steps(self._seeds, self.change)
        worths = self.change.abs() + (worths - ways) / self._plateaus.top
        return (gradients * worths).abs_().sum(1, keepdim=True)

    def step(self, gradients: Tensor, radii: Tensor, decay: Tensor | float) -> Tensor:
        top = self._plateaus.top
        self._means += (unit_rows(gradients) - self._means) * (self._NEW_GRADIENT * decay)
        levels = self._plateaus.best_in_l1(self._seeds, self._means, radii * top)
        self.change = (levels - self._seeds) / top
        return self.change


class _SigmaZero(_Sparse):
    """L0: the normalised steps and the moving threshold of sigma-zero (Cinà et al. 2025).

    The threshold is set to pass as many values as the radius allows. The values below it fade
    instead of being reset, so that a steady gradient can lift one above it.
    """

    _FADE = 0.7
    #: Its steps stay long, since a short one cannot replace a value.
    _DECAY_POWER = 0.6

    def __init__(self, changes: ChangeSpace, start: Tensor) -> None:
        super().__init__(changes, start)
        self._dense = start

    def step(self, gradients: Tensor, radii: Tensor, decay: Tensor | float) -> Tensor:
        gains = gradients.abs() * self.changes.room(gradients)
        means, weights = self.adam(gradients, gains.amax(1, keepdim=True))
        stepped = self._dense.addcmul(means, weights * decay**self._DECAY_POWER)
        self.change = self.changes.project(stepped, radii)
        self._dense = self.change.where(self.change != 0, self._FADE * self.changes.clip(stepped))
        return self.change


_METHODS: dict[str, type[Ascent]] = {"l2": _Ddn, "linf": _Apgd, "l1": _Pdpgd, "l0": _SigmaZero}
