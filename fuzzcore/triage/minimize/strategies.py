"""The strategies that propose better examples, and the order in which `search` uses them.

A finding outside the ball gets `simplify`, which tries the mutator's milder variants. If it has an
amount, `scan` then tries the milder amounts of its range, and `simplify` runs once more.

A finding in the ball gets these steps:

1. `bisect` shortens the change from the seed, and keeps its direction.
2. `descend` turns the change by the gradient of the finding's margin, as a campaign does. Without
   gradients, `walk` moves along the decision boundary by random probes.
3. `revert` resets the values that the failure does not need to the seed's.
4. `bisect` runs once more.

Each strategy works on a whole batch of findings, and hands its candidates to `BestExamples`.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress

import torch
from torch import Tensor

from fuzzcore.contracts.batches import make_trial, seed_samples
from fuzzcore.engine.mutator_guard import GuardedMutator
from fuzzcore.errors import ModelRaised
from fuzzcore.search.boundary import BoundaryWalk
from fuzzcore.search.changes import ChangeSpace
from fuzzcore.search.least_distance import least_distance
from fuzzcore.target.outputs import Answer
from fuzzcore.triage.minimize.best import BestExamples

_BISECTIONS = 9
#: The most rounds of `revert`. The second limit is for L0 and for inputs without a grid, where each
#: changed value matters.
_MAX_REVERTS, _MAX_THOROUGH_REVERTS = 24, 400
#: The most rounds of `simplify`, and about how many variants a finding has in each round.
_MAX_SIMPLIFICATIONS, _VARIANTS_PER_FINDING = 32, 32
#: How many parameters `scan` draws, and the most that it tries for one finding.
_DRAWS, _MAX_SCANNED = 8192, 256
#: The steps of each run of `descend`, and the rounds of `walk`.
_GRADIENT_STEPS, _ROUNDS = (24, 36), 25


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
                descend(best)
        elif best.margin:
            walk(best, by_margin=True)
        # A margin that is not exact may point the wrong way, since a plugin's oracle may give its
        # outcomes any meaning. If no finding has come 1% closer, or there is no margin, estimate
        # the gradient only from which probes fail.
        is_stuck = (best.distances[best.rows] > 0.99 * before).all()
        if not best.margin or (is_stuck and not best.margin.is_exact):
            walk(best, by_margin=False)
    revert(best)
    bisect(best)


def soften(best: BestExamples, mutator: GuardedMutator) -> None:
    """Search for milder examples of findings outside the ball."""
    simplify(best, mutator, best.rows)
    if mutator.has_amount and mutator.applies_draws:
        before = best.extents[best.rows]
        scan(best, mutator)
        simplify(best, mutator, best.rows[best.extents[best.rows] < before])


def scan(best: BestExamples, mutator: GuardedMutator) -> None:
    """Try milder parameters from all over a transformation's range, the mildest first.

    `simplify` stops at the first amounts that pass, and never crosses the neutral amount. The
    parameters here are drawn as a campaign draws them, so each is one that the mutator can make.
    """
    drawn = mutator.draw(_DRAWS, torch.Generator(best.setup.device).manual_seed(0))
    # Draws with one description differ at most in a random pattern, so one of them is enough.
    places = {mutator.describe(notes): place for place, notes in enumerate(drawn.tolist())}
    drawn = drawn[list(places.values())]
    extents, order = mutator.extents(drawn).sort(stable=True)
    drawn = drawn[order]
    for rows in best.rows.split(max(1, best.target.step_rows // _VARIANTS_PER_FINDING)):
        # A finding with too many milder draws gets some that are spread evenly among them.
        counts = torch.searchsorted(extents, best.extents[rows])[:, None].clamp(min=_MAX_SCANNED)
        for turns in torch.arange(_MAX_SCANNED, device=rows.device).split(_VARIANTS_PER_FINDING):
            picks = turns * counts // _MAX_SCANNED
            is_milder = picks < torch.searchsorted(extents, best.extents[rows])[:, None]
            if not is_milder.any():
                break
            owners, notes = rows[is_milder.nonzero()[:, 0]], drawn[picks[is_milder]]
            _try_variants(best, mutator, mutator.apply(best.seeds[owners], notes), owners, notes)


def simplify(best: BestExamples, mutator: GuardedMutator, all_rows: Tensor) -> None:
    """Replace each example by the mutator's best milder variant, until no variant is better."""
    for rows in all_rows.split(max(1, best.target.step_rows // _VARIANTS_PER_FINDING)):
        for _ in range(_MAX_SIMPLIFICATIONS):
            old_notes = best.notes[rows]
            if not len(rows) or not (variants := mutator.simplify(best.seeds[rows], old_notes)):
                break
            inputs, parents, notes, *_ = variants
            _try_variants(best, mutator, inputs, rows[parents], notes)
            rows = rows[(best.notes[rows] != old_notes).any(1)]


def _try_variants(
    best: BestExamples, mutator: GuardedMutator, inputs: Tensor, rows: Tensor, notes: Tensor
) -> None:
    """Try those of the mutator's latest mutants that it admits, each for its finding in `rows`."""
    if kept := mutator.admitted(best.samples(inputs, rows, notes)):
        best.try_candidates(kept.inputs, rows[kept.mutant_rows], kept.notes)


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


def descend(best: BestExamples) -> None:
    """Follow the gradients of the findings' margins, through the target and --against's models."""
    margin, rows = best.margin, best.rows
    assert margin

    def measure(inputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        # The verdicts come from a run of their own, which keeps whatever is a better example.
        tried = best.try_candidates(inputs, rows)
        samples = seed_samples(best.setup.seeds, best.seed_ids[rows], inputs)

        def margins(answers: Sequence[Answer], part: slice) -> Tensor:
            return margin.measure(
                make_trial(samples.take(part), answers[0], answers[1:]), rows[part]
            )

        best.before_queries()
        gradients = best.target.joint_gradient(inputs, margins)[1]
        # A margin that is not exact does not say how far the boundary is.
        return tried.fails, tried.margins * margin.is_exact, gradients

    for steps in _GRADIENT_STEPS:
        changes = best.setup.change_space(best.seeds[rows])
        least_distance(changes, best.inputs[rows], measure, steps)


def walk(best: BestExamples, by_margin: bool) -> None:
    """Walk along the boundary, by the probes' margins or else only by whether they fail."""

    def respond(inputs: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        tried = best.try_candidates(inputs, best.rows[rows])
        return tried.fails, tried.margins if by_margin else tried.fails.float()

    changes = ChangeSpace(best.setup.ball, best.seeds[best.rows])
    points = changes.of(best.inputs[best.rows])
    walker = BoundaryWalk(
        changes, points, torch.zeros_like(points), torch.zeros_like(points[:, :1])
    )
    rng = torch.Generator().manual_seed(0)
    for _ in range(_ROUNDS):
        walker.advance(respond, rng, by_margin)


def _per_row(values: Tensor, batch: Tensor) -> Tensor:
    """Reshape `[rows]` values so that they broadcast over the rows of a batch."""
    return values.view(-1, *[1] * (batch.ndim - 1))
