"""Boxes in which only a ball counts, which gives tighter bounds for the L2, L1 and L0 norms.

An L2 ball of the default radius touches both ends of nearly every pixel's range, so its box is
nearly the whole input space. A linear function falls far less within the ball: by at most the
radius times the dual norm of its slopes (Hölder's inequality).
"""

from dataclasses import dataclass
from typing import ClassVar

import torch
from scipy.sparse.linalg import norm as sparse_norm
from torch import Tensor

from fuzzcore.inputs.ball import Ball, Norm
from fuzzcore.verification.network.layers import Network
from fuzzcore.verification.solver.problem import Boxes, LinearBounds, Problem

#: `Ball.contains` rounds, so it may admit an input that lies a little outside the radius.
_RADIUS_FACTOR = 1 + 1e-4
#: The share of a value by which its float32 form may be off.
_FLOAT32_STEP = 2.0**-23
#: A value that can move less than this share of its range is bounded by the box alone.
_LITTLE_ROOM = 1e-4
_DUAL_ORDERS = {"l2": 2, "l1": torch.inf}


def boxes_around(ball: Ball, centres: Tensor) -> tuple[Tensor, Tensor]:
    """Return `[rows, inputs]` ends of boxes that hold the balls around `[rows, *shape]` centres."""
    centres = centres.double()
    lower, upper = ball.space.box(centres, ball.radius * _RADIUS_FACTOR)
    lower, upper = lower.minimum(centres), upper.maximum(centres)
    padding = _FLOAT32_STEP * lower.abs().maximum(upper.abs()).where(lower < upper, 0)
    return (lower - padding).flatten(1).cpu(), (upper + padding).flatten(1).cpu()


@dataclass(frozen=True)
class Balls(Boxes):
    """The parts of some boxes that lie within a radius of a centre. They cannot be split."""

    hold_balls: ClassVar[bool] = True
    #: `[boxes, inputs]`.
    centres: Tensor
    #: `[inputs]`: each input's range, which is a distance of 1.
    spans: Tensor
    norm: Norm
    radius: float

    @staticmethod
    def around(ball: Ball, centres: Tensor, network: Network) -> Boxes:
        """Return the balls around `[rows, *shape]` centres. L-infinity balls are plain boxes."""
        boxes = Boxes.of(*boxes_around(ball, centres), network)
        if ball.norm == "linf":
            return boxes
        spans = ball.space.unscale(torch.ones_like(centres[:1])).flatten().cpu().double()
        # On a grid, distances are measured between levels, which float32 holds only roughly.
        rounding = len(spans) * _FLOAT32_STEP if ball.space.levels else 0
        return Balls(
            **vars(boxes),
            centres=centres.flatten(1).cpu().double(),
            spans=spans,
            norm=ball.norm,
            radius=min(ball.radius, len(spans)) * _RADIUS_FACTOR + rounding,
        )

    def least(self, bounds: LinearBounds, box_ids: Tensor) -> Tensor:
        slopes, centres = bounds.slopes, self.centres[box_ids]
        room = (bounds.lowest_corner(self.lower[box_ids], self.upper[box_ids]) - centres).abs_()
        falls = slopes.abs() * room
        if self.norm == "l0":
            fall = falls.topk(min(int(self.radius), len(self.spans)), 1).values.sum(1)
        else:
            # A black pixel cannot get darker, so its slope need not count towards the norm.
            is_blocked = room <= _LITTLE_ROOM * self.spans
            free = (slopes * self.spans).masked_fill_(is_blocked, 0)
            fall = self.radius * torch.linalg.vector_norm(free, _DUAL_ORDERS[self.norm], 1)
            fall = (fall + (falls * is_blocked).sum(1)).minimum(falls.sum(1))
        least: Tensor = (slopes * centres).sum(1) + bounds.offsets - fall
        return least

    def bound_first_layer(self, problem: Problem, errors: Tensor) -> None:
        """Bound the first ReLUs by the norms of their weights, given their rounding `errors`.

        That costs no more than intervals do, while `least` is paid for each neuron in each ball.
        """
        layer, span = problem.network.layers[0], problem.network.spans[0]
        if self.norm in _DUAL_ORDERS:
            weights = layer.affine.padded_matrix(len(self.spans)).multiply(self.spans.numpy())
            norms = torch.from_numpy(sparse_norm(weights.tocsr(), _DUAL_ORDERS[self.norm], 1))
            middles, reach = layer([self.centres]), self.radius * norms + errors
            self.pre_lower[:, span] = middles - reach - problem.slack[span]
            self.pre_upper[:, span] = middles + reach + problem.slack[span]
