"""The strategies that propose closer examples, and the order in which `search` uses them.

A finding from a transformation gets `simplify`, which tries the mutator's milder variants.
A finding in the ball gets these steps:

1. `bisect` shortens the change from the seed, and keeps its direction.
2. `descend` turns the change, by moving along the decision boundary towards the seed. It follows
   the gradient of the finding's margin or, without gradients, an estimate from random probes.
3. `revert` resets the values that the failure does not need to the seed's.
4. `bisect` runs once more.

Each strategy works on a whole batch of findings, and hands its candidates to `BestExamples`.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from fuzzcore.contracts.batches import make_trial, seed_samples
from fuzzcore.engine.guards import GuardedMutator
from fuzzcore.errors import ModelRaised
from fuzzcore.inputs.ball import Norm
from fuzzcore.inputs.space import Space
from fuzzcore.target.outputs import Answer
from fuzzcore.triage.minimize.best import BestExamples

_BISECTIONS = 9
#: The most rounds of `revert`. The second limit is for L0 and for inputs without a grid, where each
#: changed value matters.
_MAX_REVERTS, _MAX_THOROUGH_REVERTS = 24, 400
#: The most rounds of `simplify`, and about how many variants a finding has in each round.
_MAX_SIMPLIFICATIONS, _VARIANTS_PER_FINDING = 32, 32
#: The number of probes, which are small random moves of an input, for one estimate of a gradient.
_PROBES = 20
#: A probe of an image is smooth noise, with one of these numbers of cells along each side.
_PROBE_CELLS = (7, 10, 14, 20)


class Schedule(NamedTuple):
    """The steps of `descend`. `step_size` and `radius_change` decay from these values."""

    steps: int
    #: The length of a step, as a share of the length of the change from the seed.
    step_size: float
    #: The share by which the radius shrinks after a failing candidate, or else grows.
    radius_change: float
    #: The number of radii that are tried after each step. An expensive step is worth more tries.
    tries: int


_WITH_GRADIENTS = Schedule(steps=60, step_size=0.4, radius_change=0.12, tries=1)
_WITH_PROBES = Schedule(steps=30, step_size=0.3, radius_change=0.12, tries=4)


def search(best: BestExamples, may_turn: bool, has_gradients: Callable[[], bool]) -> None:
    """Search for closer examples of findings in the ball.

    Args:
        best: The findings with their best examples, which are improved in place.
        may_turn: Whether a change may take a new direction. Otherwise each value only moves back
            towards the seed's.
        has_gradients: Returns whether gradients may be used. Finding that out can cost queries.
    """
    bisect(best)
    if may_turn:
        before = best.distances[best.rows]
        if best.margin and has_gradients():
            with suppress(ModelRaised):  # The remaining steps need no gradients.
                descend(best, _exact_gradient, _WITH_GRADIENTS)
        elif best.margin:
            descend(best, _probing(by_margin=True), _WITH_PROBES)
        # A margin that is not exact may point the wrong way, since a plugin's oracle may give its
        # outcomes any meaning. If no finding has come 1% closer, or there is no margin, estimate
        # the gradient only from which probes fail.
        is_stuck = (best.distances[best.rows] > 0.99 * before).all()
        if not best.margin or (is_stuck and not best.margin.is_exact):
            descend(best, _probing(by_margin=False), _WITH_PROBES)
    revert(best)
    bisect(best)


def simplify(best: BestExamples, mutator: GuardedMutator) -> None:
    """Replace each example by the mutator's best milder variant, until no variant is better."""
    for rows in best.rows.split(max(1, best.target.step_rows // _VARIANTS_PER_FINDING)):
        for _ in range(_MAX_SIMPLIFICATIONS):
            old_notes = best.notes[rows]
            if not len(rows) or not (variants := mutator.simplify(best.seeds[rows], old_notes)):
                break
            inputs, parents, notes = variants
            if kept := mutator.admitted(best.samples(inputs, rows[parents], notes)):
                best.try_candidates(kept.inputs, rows[parents[kept.mutant_rows]], kept.notes)
            rows = rows[(best.notes[rows] != old_notes).any(1)]


def bisect(best: BestExamples) -> None:
    """Search the straight line from each seed to its example for the nearest failure."""
    seeds = best.seeds[best.rows]
    changes = best.inputs[best.rows] - seeds
    shares = seeds.new_full((len(seeds),), 0.5)
    for halving in range(2, 2 + _BISECTIONS):
        fails = best.try_candidates(seeds + _per_row(shares, seeds) * changes, best.rows).fails
        shares += torch.where(fails, -1, 1) * 0.5**halving


def revert(best: BestExamples) -> None:
    """Reset changed values to the seed's in groups, starting with the least changed values.

    If the example still fails after a reset, the next group is twice as large. Otherwise the reset
    is dropped and the group is halved. A single value that the failure needs stays changed.
    """
    space = best.setup.space
    changes = space.scale(best.inputs[best.rows] - best.seeds[best.rows]).flatten(1).abs()
    counts = changes.count_nonzero(1)
    ranks = changes.where(changes > 0, torch.inf).argsort(dim=1, stable=True).argsort(1)
    # Each finding's next group has the ranks from `starts` to `starts + sizes`.
    starts, sizes = torch.zeros_like(counts), (counts // 8).clamp(min=1)
    is_thorough = best.setup.norm == "l0" or not space.levels
    for _ in range(_MAX_THOROUGH_REVERTS if is_thorough else _MAX_REVERTS):
        if not (active := starts < counts).any():
            return
        rows, start, size = best.rows[active], starts[active], sizes[active]
        in_group = (ranks[active] >= start[:, None]) & (ranks[active] < (start + size)[:, None])
        reverted = best.seeds[rows].where(in_group.view(-1, *space.shape), best.inputs[rows])
        fails = best.try_candidates(reverted, rows).fails
        starts[active] += size.where(fails | (size == 1), 0)
        sizes[active] = torch.where(fails, 2 * size, size // 2).clamp(min=1)


def descend(
    best: BestExamples, gradient_at: Callable[[BestExamples, Tensor], Tensor], schedule: Schedule
) -> None:
    """Move along the decision boundary towards the seeds.

    Each step follows the gradient, which makes the failure firmer, and is then projected into a
    ball around the seed. The ball shrinks while the candidates fail, and grows while they do not.
    Changes are measured in shares of each feature's range, and are not rounded between steps.
    `gradient_at(best, inputs)` returns the gradient, exact or estimated, for each of `best.rows`.
    """
    space, norm, seeds = best.setup.space, best.setup.norm, best.seeds[best.rows]
    # The bounds of each value's change. Both are 0 for a frozen feature.
    is_free = space.hold(seeds + torch.inf, seeds).isinf().flatten(1)
    low, high = (space.scale(bound - seeds).flatten(1).where(is_free, 0) for bound in space.bounds)

    def inputs_for(changes: Tensor) -> Tensor:
        return seeds + space.unscale(changes.view_as(seeds))

    changes = space.scale(best.inputs[best.rows] - seeds).flatten(1)
    radii = best.distances[best.rows, None]
    for step in range(schedule.steps):
        decay = max(0.02, (1 + math.cos(math.pi * step / schedule.steps)) / 2)
        gradient = gradient_at(best, inputs_for(changes)).flatten(1)
        # A value that lies at a bound cannot move beyond it.
        gradient = gradient * torch.where(gradient > 0, changes < high, changes > low)
        direction = _normalised(gradient.sign() if norm == "linf" else gradient)
        length = schedule.step_size * decay * changes.norm(dim=1, keepdim=True)
        stepped = (changes + length * direction).clamp(low, high)
        for halving in range(schedule.tries):
            changes = _project(stepped, radii, norm).clamp(low, high)
            fails = best.try_candidates(inputs_for(changes), best.rows).fails[:, None]
            growth = torch.where(fails, -1, 1) * schedule.radius_change * decay / 2**halving
            radii = radii * (1 + growth)
        radii = radii.minimum(2 * best.distances[best.rows, None])


def _exact_gradient(best: BestExamples, inputs: Tensor) -> Tensor:
    """Return the gradient of the findings' margins, through the target and --against's models."""
    samples = seed_samples(best.setup.seeds, best.seed_ids[best.rows], inputs)

    def margins(answers: Sequence[Answer], part: slice) -> Tensor:
        assert best.margin
        trial = make_trial(samples.take(part), answers[0], answers[1:])
        return best.margin.measure(trial, best.rows[part])

    best.before_queries()
    return best.setup.space.unscale(best.target.joint_gradient(inputs, margins)[1])


def _probing(by_margin: bool) -> Callable[[BestExamples, Tensor], Tensor]:
    """Return `_estimated_gradient` with a random generator of its own."""
    return partial(_estimated_gradient, by_margin=by_margin, rng=torch.Generator().manual_seed(0))


def _estimated_gradient(
    best: BestExamples, inputs: Tensor, by_margin: bool, rng: torch.Generator
) -> Tensor:
    """Estimate a gradient, as the covariance of random probes with the model's responses.

    The response is the margin or, unless `by_margin`, whether the probe fails.
    """
    space = best.setup.space
    lengths = space.scale(inputs - best.seeds[best.rows]).flatten(1).norm(dim=1)
    lengths *= 0.1 if by_margin else 0.3  # To change a verdict, a probe must cross the boundary.
    if space.levels:  # A shorter probe would be rounded away.
        lengths = lengths.clamp(min=0.5 * space.size**0.5 / space.levels)
    weighted_moves, total_moves = torch.zeros_like(inputs), torch.zeros_like(inputs)
    mean_response, first = torch.zeros_like(lengths), None
    for _ in range(_PROBES):
        probes = _per_row(lengths, inputs) * _random_direction(space, rng).to(inputs.device)
        tried = best.try_candidates(inputs + space.unscale(probes), best.rows)
        responses = tried.margins.nan_to_num(0, 0, 0) if by_margin else tried.fails.float()
        # Responses are taken relative to the first, so that rounding does not swamp their spread.
        first = responses if first is None else first
        moves = space.scale(tried.inputs - inputs)
        weighted_moves.addcmul_(moves, _per_row(responses - first, inputs))
        total_moves += moves
        mean_response += (responses - first) / _PROBES
    return weighted_moves - _per_row(mean_response, inputs) * total_moves


def _random_direction(space: Space, rng: torch.Generator) -> Tensor:
    """Return a random direction of length 1, with the shape of one input."""
    shape = space.shape
    if space.kind == "image":
        cells = _PROBE_CELLS[int(torch.randint(len(_PROBE_CELLS), (), generator=rng))]
        coarse = [min(side, max(cells, cells * side // 64)) for side in shape[1:]]
        noise = torch.randn((1, shape[0], *coarse), generator=rng)
        noise = torch.nn.functional.interpolate(noise, shape[1:], mode="bilinear")[0]
    else:
        noise = torch.randn(shape, generator=rng)
    return noise.div(torch.linalg.vector_norm(noise))


def _per_row(values: Tensor, batch: Tensor) -> Tensor:
    """Reshape `[rows]` values so that they broadcast over the rows of a batch."""
    return values.view(-1, *[1] * (batch.ndim - 1))


def _normalised(vectors: Tensor) -> Tensor:
    """Scale each row to length 1. A row of zeros stays as it is."""
    vectors = vectors / vectors.abs().amax(1, keepdim=True)  # Their squares might underflow.
    return vectors.div(vectors.norm(dim=1, keepdim=True)).nan_to_num_(0, 0, 0)


def _project(changes: Tensor, radii: Tensor, norm: Norm) -> Tensor:
    """Return the nearest change within each row's radius. In L2, it has exactly that length."""
    if norm == "l2":
        return _normalised(changes) * radii
    if norm == "linf":
        return changes.clamp(-radii, radii)
    sizes, order = changes.abs().sort(dim=1, descending=True)
    counts = torch.arange(1, sizes.shape[1] + 1, device=sizes.device)
    if norm == "l0":  # Keep the largest changes.
        is_kept = counts <= radii.round().clamp(min=1)
        return changes * torch.zeros_like(is_kept).scatter_(1, order, is_kept)
    # In L1, shrink every change by the same amount (Duchi et al. 2008).
    threshold = ((sizes.cumsum(1) - radii) / counts).amax(1, keepdim=True).clamp(min=0)
    return changes.sign() * (changes.abs() - threshold).clamp(min=0)
