"""Along the boundary to the seed: a step that makes the outcome firmer, then a smaller ball."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from fuzzcore.inputs.ball import Norm
from fuzzcore.triage.minimize.closest import Closest

_LEAST_FADE = 0.02


class Plan(NamedTuple):
    steps: int
    #: At the start, as shares of the change: a step's length, and how much the ball may shrink.
    stride: float
    shrink: float
    #: The bisections of the ball's size after each step.
    looks: int


WITH_GRADIENTS, WITH_PROBES = Plan(60, 0.4, 0.12, 1), Plan(30, 0.3, 0.12, 4)


def descend(
    closest: Closest, rows: Tensor, slope: Callable[[Closest, Tensor, Tensor], Tensor], plan: Plan
) -> None:
    """Changes are in shares of each feature's range, and stay off the grid."""
    space, norm, seeds = closest.rig.setup.space, closest.rig.setup.norm, closest.seeds[rows]
    low, high = (space.scale(bound - seeds).flatten(1) for bound in space.bounds)
    is_free = space.hold(seeds + torch.inf, seeds).isinf().flatten(1)
    low, high = low * is_free, high * is_free

    def inputs_for(changes: Tensor) -> Tensor:
        return seeds + space.unscale(changes.view_as(seeds))

    changes = space.scale(closest.inputs[rows] - seeds).flatten(1)
    radii = closest.distances[rows, None]
    for step in range(plan.steps):
        fade = max(_LEAST_FADE, (1 + math.cos(math.pi * step / plan.steps)) / 2)
        slopes = slope(closest, inputs_for(changes), rows).flatten(1)
        slopes = slopes * torch.where(slopes > 0, changes < high, changes > low)
        slopes = _unit(slopes.sign() if norm == "linf" else slopes)
        stride = plan.stride * fade * changes.norm(dim=1, keepdim=True)
        wanted = (changes + stride * slopes).clamp(low, high)
        for look in range(plan.looks):
            changes = _within(wanted, radii, norm).clamp(low, high)
            holds = closest.offer(inputs_for(changes), rows).holds[:, None]
            radii = radii * (1 + torch.where(holds, -1, 1) * plan.shrink * fade / 2**look)
        radii = radii.minimum(2 * closest.distances[rows, None])


def _unit(vectors: Tensor) -> Tensor:
    vectors = vectors / vectors.abs().amax(1, keepdim=True)  # their squares might underflow
    return (vectors / vectors.norm(dim=1, keepdim=True)).nan_to_num_(0, 0, 0)  # type: ignore[no-any-return]


def _within(changes: Tensor, radii: Tensor, norm: Norm) -> Tensor:
    """The nearest in each row's ball; in L2, on its surface."""
    if norm == "l2":
        return _unit(changes) * radii
    if norm == "linf":
        return changes.clamp(-radii, radii)
    sizes, order = changes.abs().sort(dim=1, descending=True)
    counts = torch.arange(1, sizes.shape[1] + 1, device=sizes.device)
    if norm == "l0":
        is_kept = counts <= radii.round().clamp(min=1)
        return changes * torch.zeros_like(is_kept).scatter_(1, order, is_kept)
    cut = ((sizes.cumsum(1) - radii) / counts).amax(1, keepdim=True).clamp(min=0)
    return changes.sign() * (changes.abs() - cut).clamp(min=0)
