"""Making a change smaller without turning it."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fuzzcore.contracts.batches import make_trial, seed_samples
from fuzzcore.engine.guards import GuardedMutator
from fuzzcore.inputs.ball import Norm
from fuzzcore.inputs.space import Space
from fuzzcore.target.outputs import Answer
from fuzzcore.triage.minimize.best import BestExamples

_HALVINGS = 9
_MOST_REVERTS, _MOST_REVERTS_IF_COUNTED = 24, 400
_MOST_ROUNDS = 32
#: A chain has this many variants, roughly.
_VARIANTS = 32


def per_row(values: Tensor, like: Tensor) -> Tensor:
    return values.view(-1, *[1] * (like.ndim - 1))


def approach(closest: BestExamples) -> None:
    """Bisect the line to the seed."""
    rows = closest.rows
    seeds, changes = closest.seeds[rows], closest.inputs[rows] - closest.seeds[rows]
    shares = seeds.new_full((len(rows),), 0.5)
    for halving in range(2, 2 + _HALVINGS):
        holds = closest.try_candidates(seeds + per_row(shares, seeds) * changes, rows).holds
        shares += torch.where(holds, -1, 1) * 0.5**halving


def revert(closest: BestExamples) -> None:
    """Put values back, the least changed first, in groups that grow while that works."""
    setup, rows = closest.setup, closest.rows
    changes = setup.space.scale(closest.inputs[rows] - closest.seeds[rows]).flatten(1).abs()
    counts = changes.count_nonzero(1)
    ranks = changes.where(changes > 0, torch.inf).argsort(dim=1, stable=True).argsort(1)
    starts, sizes = torch.zeros_like(counts), (counts // 8).clamp(min=1)
    is_counted = setup.norm == "l0" or not setup.space.levels
    for _ in range(_MOST_REVERTS_IF_COUNTED if is_counted else _MOST_REVERTS):
        if not len(left := (starts < counts).nonzero()[:, 0]):
            return
        own, start, size = rows[left], starts[left], sizes[left]
        group = (ranks[left] >= start[:, None]) & (ranks[left] < (start + size)[:, None])
        seeds = closest.seeds[own]
        holds = closest.try_candidates(
            seeds.where(group.view_as(seeds), closest.inputs[own]), own
        ).holds
        starts[left] += size * (holds | (size == 1))
        sizes[left] = torch.where(holds, 2 * size, size // 2).clamp(min=1)


def simplify(closest: BestExamples, mutator: GuardedMutator) -> None:
    """Take the best of a mutator's milder variants, until none is better."""
    for rows in closest.rows.split(max(1, closest.target.step_rows // _VARIANTS)):
        for _ in range(_MOST_ROUNDS):
            before = closest.notes[rows]
            if not len(rows) or not (variants := mutator.simplify(closest.seeds[rows], before)):
                break
            inputs, parents, notes = variants
            if admitted := mutator.admitted(closest.samples(inputs, rows[parents], notes)):
                closest.try_candidates(
                    admitted.inputs, rows[parents[admitted.mutant_rows]], admitted.notes
                )
            rows = rows[(closest.notes[rows] != before).any(1)]


_PROBES = 20
#: A probe's length against the change's, where it must flip an answer and where it need not.
_REACH, _REACH_WITH_MARGIN = 0.3, 0.1
#: Probes of an image are smooth, with so many cells along a side.
_CELLS = (7, 10, 14, 20)


def exact(closest: BestExamples, inputs: Tensor, rows: Tensor) -> Tensor:
    """Return the gradient of the findings' margin at these inputs, through every model."""
    margin, samples = (
        closest.margin,
        seed_samples(closest.setup.seeds, closest.seed_ids[rows], inputs),
    )
    assert margin

    def objective(answers: Sequence[Answer], part: slice) -> Tensor:
        return margin.measure(make_trial(samples.take(part), answers[0], answers[1:]), rows[part])

    closest.tick(len(rows))
    return closest.setup.space.unscale(closest.target.joint_gradient(inputs, objective)[1])


class Probing:
    """Random probes, weighted by what they do to the lead or, without one, to the verdict."""

    def __init__(self, by_margin: bool) -> None:
        self._by_margin, self._rng = by_margin, torch.Generator().manual_seed(0)

    def __call__(self, closest: BestExamples, inputs: Tensor, rows: Tensor) -> Tensor:
        space = closest.setup.space
        lengths = space.scale(inputs - closest.seeds[rows]).flatten(1).norm(dim=1)
        lengths *= _REACH_WITH_MARGIN if self._by_margin else _REACH
        if space.levels:  # or it would round away
            lengths = lengths.clamp(min=0.5 * space.size**0.5 / space.levels)
        weighted, total = torch.zeros_like(inputs), torch.zeros_like(inputs)
        mean, base = torch.zeros_like(lengths), None
        for _ in range(_PROBES):
            probes = per_row(lengths, inputs) * self._direction(space).to(inputs.device)
            tried = closest.try_candidates(inputs + space.unscale(probes), rows)
            values = tried.margins.nan_to_num(0, 0, 0) if self._by_margin else tried.holds.float()
            base = values if base is None else base
            moved = space.scale(tried.inputs - inputs)
            weighted.addcmul_(moved, per_row(values - base, inputs))
            total += moved
            mean += (values - base) / _PROBES
        return weighted - per_row(mean, inputs) * total

    def _direction(self, space: Space) -> Tensor:
        """Return a random direction of length 1, which the rows of a batch share."""
        shape = space.shape
        if space.kind == "image":
            cells = _CELLS[int(torch.randint(len(_CELLS), (), generator=self._rng))]
            coarse = [min(side, max(cells, cells * side // 64)) for side in shape[1:]]
            noise = torch.randn((1, shape[0], *coarse), generator=self._rng)
            noise = torch.nn.functional.interpolate(noise, shape[1:], mode="bilinear")[0]
        else:
            noise = torch.randn(shape, generator=self._rng)
        return noise / torch.linalg.vector_norm(noise)  # type: ignore[no-any-return]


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
    closest: BestExamples,
    rows: Tensor,
    slope: Callable[[BestExamples, Tensor, Tensor], Tensor],
    plan: Plan,
) -> None:
    """Changes are in shares of each feature's range, and stay off the grid."""
    space, norm, seeds = closest.setup.space, closest.setup.norm, closest.seeds[rows]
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
            holds = closest.try_candidates(inputs_for(changes), rows).holds[:, None]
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
