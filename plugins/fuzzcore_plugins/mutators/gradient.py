"""Gradient steps towards a goal and, once it is reached, towards the seed."""

from functools import partial
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

import fuzzcore

#: A row's steps stop once its margin is this high, in units of the seeds' `logit_unit`.
_STOP_MARGIN = 0.02
#: An entry's first mutant starts with a step of length 1. Later mutants of that entry start with a
#: random length between this and 1, so that they differ.
_SHORTEST_START = 0.3
#: The last step's length, as a share of the first's.
_DECAY = 0.15
#: An entry with a goal starts from its seed until this many queries have been spent on it.
_FRESH_EFFORTS = 3
#: After this many queries an entry may lie on a local maximum. With this probability, a mutant then
#: starts from a random change instead. That moves at least this share of the values.
_RESTART_EFFORTS, _RESTART_CHANCE, _LEAST_DENSITY = 16, 0.7, 0.003
#: A step stays within this many times the distance at which a linear model would fail, so that
#: even a first finding is near its seed. The radius also grows by this factor in each step, and is
#: the full one after `_GROWING_STEPS`.
_OVERSHOOT, _GROWING_STEPS = 4, 3
#: A step bears its gradient out if the margin rises by what the gradient has promised, to within
#: this factor. A row gives up after `_MOST_BAD_STEPS` at the full radius, if no step has.
_MOST_ERROR, _MOST_BAD_STEPS = 20, 3
#: The steps of an entry's first search for a closer example. A later search adds this share of all
#: earlier ones.
_FIRST_CLOSER_STEPS, _CLOSER_GROWTH = 20, 0.6


class Gradient(fuzzcore.Mutator):
    """Follow the gradient of the task's margin towards the entry's goal, or else a random goal.

    For a classifier, a goal is a wrong class. In regression, a goal is an output's rise or fall.
    Once the goal is reached, it searches for the failure that is nearest to the seed.

    steps: the most gradient steps towards a goal, for one mutant. Each step is a query.
    closer: the most gradient steps for one closer example. 0 only takes `steps` in a smaller ball.
    """

    any_task = chooses_distance = True

    def __init__(
        self,
        setup: fuzzcore.Setup,
        *,
        steps: Annotated[int, Field(ge=1)] = 8,
        closer: Annotated[int, Field(ge=0)] = 64,
    ) -> None:
        setup.require_goals()
        setup.require_gradients()
        self._setup, self.queries, self._closer = setup, steps, closer
        try:
            for model in setup.against:
                model.require_gradients()
        except fuzzcore.Unavailable:  # A disagreement cannot be followed through one model alone.
            self._closer = 0

    def mutate(self, parents: fuzzcore.Parents, step: fuzzcore.Step) -> fuzzcore.Mutants:
        random_goals = self._setup.task_plugin.random_goals(parents.labels, step.rng)
        goals = torch.where(parents.goals >= 0, parents.goals, random_goals)
        is_reached = (parents.goals >= 0) & (parents.radii < min(self._setup.radius, 1e30))
        is_reached &= self._closer > 0
        mutants, queries = parents.inputs, torch.zeros_like(goals)
        has_mutant = is_reached.clone()
        if len(rows := (~is_reached).nonzero()[:, 0]):
            ascended = self._ascend(parents, rows, goals, step)
            mutants[rows], queries[rows], has_mutant[rows] = ascended
        if len(rows := is_reached.nonzero()[:, 0]):
            affordable = (step.queries_left - int(queries.sum())) / len(rows)
            earlier = _CLOSER_GROWTH * float(parents.later_efforts[rows].median())
            steps = int(min(_FIRST_CLOSER_STEPS + earlier, self._closer, affordable))
            valid = self._setup.change_space(parents.seeds[rows])
            measure = partial(_judged, step, parents.seed_ids[rows], goals[rows])
            mutants[rows] = fuzzcore.least_distance(valid, mutants[rows], measure, steps)
            queries[rows] = steps
        return fuzzcore.Mutants(mutants[has_mutant], has_mutant.nonzero()[:, 0], queries=queries)

    def _ascend(
        self, parents: fuzzcore.Parents, rows: Tensor, goals: Tensor, step: fuzzcore.Step
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Take projected gradient steps from these parents, each until it reaches its goal.

        Returns:
            For each of `rows`: the last input, the queries, and whether the gradient was of use.
        """
        setup, rng = self._setup, step.rng
        valid = setup.change_space(parents.seeds[rows])
        radii = parents.radii[rows, None].clamp(max=setup.space.size)
        efforts = parents.efforts[rows]
        # A lucky random mutant may lie at the full radius, so an aimed search first starts afresh.
        is_fresh = ((parents.goals[rows] >= 0) & (efforts < _FRESH_EFFORTS))[:, None]
        starts = valid.of(parents.inputs[rows]).mul_(~is_fresh * 1.0)
        starts = valid.project(starts, radii.minimum(valid.sizes(starts)))
        draws, chances = torch.rand((2, len(rows), 1), generator=rng, device=rng.device)
        restarts = (efforts[:, None] >= _RESTART_EFFORTS) & (chances < _RESTART_CHANCE)
        if len(places := restarts.nonzero()[:, 0]):
            starts[places] = _random_changes(valid.take(places), radii[places], rng)
        is_first = is_fresh | restarts | (efforts[:, None] == 0)
        lengths = torch.where(is_first, 1, _SHORTEST_START**draws)
        ascent, inputs = fuzzcore.Ascent.for_norm(valid, starts), valid.on_grid(starts)
        queries, check = torch.zeros_like(rows), _GradientCheck(rows)
        #: The places in `rows` that still take steps. `ascent` and `current` have only those.
        active, current = torch.arange(len(rows), device=rng.device), inputs
        for done in range(self.queries):
            margins, gradients = step.margin_gradient(
                current, parents.seed_ids[rows[active]], goals[rows[active]]
            )
            gradients = setup.space.unscale(gradients).flatten(1)
            if setup.space.features or setup.space.is_padded:
                gradients *= ascent.changes.high > ascent.changes.low
            queries[active] += 1
            has_gradient = (gradients.amax(1) > 0) | (gradients.amin(1) < 0)  # `any` is slower.
            goes_on = check.update(active, margins, has_gradient, done > _GROWING_STEPS)
            goes_on &= margins < _STOP_MARGIN * setup.seeds.logit_unit
            if not goes_on.any():
                break
            if not goes_on.all():
                ascent, active, current = ascent.take(goes_on), active[goes_on], current[goes_on]
                margins, gradients = margins[goes_on], gradients[goes_on]
            reach = radii[active]
            if (steps_to_grow := min(_GROWING_STEPS, self.queries - 1) - done) > 0:
                reach = _grown_radii(ascent, margins, gradients, reach, steps_to_grow)
            decay = lengths[active] * _DECAY ** (done / max(1, self.queries - 1))
            previous = current
            inputs[active] = current = ascent.changes.on_grid(ascent.step(gradients, reach, decay))
            moves = setup.space.scale(current - previous).flatten(1)
            check.promised[active] = moves.mul_(gradients).sum(1)
        return inputs, queries, check.is_useful


def _judged(
    step: fuzzcore.Step, seed_ids: Tensor, goals: Tensor, inputs: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    return step.judged_gradient(inputs, seed_ids, goals)


def _random_changes(valid: fuzzcore.ChangeSpace, radii: Tensor, rng: torch.Generator) -> Tensor:
    """Return random changes of about these radii. Except in L-infinity, most of them are sparse."""
    noise = torch.randn(valid.low.shape, generator=rng, device=rng.device)
    if valid.ball.norm != "linf":
        densities = _LEAST_DENSITY ** torch.rand(radii.shape, generator=rng, device=rng.device)
        noise *= torch.rand(noise.shape, generator=rng, device=rng.device) < densities
    return valid.project(noise, radii)


def _grown_radii(
    ascent: fuzzcore.Ascent, margins: Tensor, gradients: Tensor, full: Tensor, steps_left: int
) -> Tensor:
    """Return the `[rows, 1]` radii for an early step, which are to be `full` in `steps_left`."""
    valid = ascent.changes
    slopes = valid.slopes(gradients, ascent.change)
    needed = (margins[:, None].abs() / slopes).nan_to_num_(torch.inf)
    least = (full / _OVERSHOOT**steps_left).clamp(min=valid.ball.least_distance)
    return (valid.sizes(ascent.change) + _OVERSHOOT * needed).maximum(least).minimum(full)


class _GradientCheck:
    """Tells the rows whose gradients are of use from those whose gradients are zero or mislead."""

    def __init__(self, rows: Tensor) -> None:
        #: `[rows]`: how much the last step was to raise the margin, going by the gradient.
        self.promised = torch.zeros_like(rows, dtype=torch.float32)
        self._first, self._last = (torch.full_like(self.promised, torch.nan) for _ in range(2))
        self._has_gradient, self._is_borne_out, self._is_doubted = (rows < 0 for _ in range(3))
        self._bad_steps = torch.zeros_like(rows)

    @property
    def is_useful(self) -> Tensor:
        """`[rows]` bool: the rows that had a gradient, unless steps tested it and all failed."""
        return self._has_gradient & (self._is_borne_out | ~self._is_doubted)

    def update(self, rows: Tensor, margins: Tensor, has_gradient: Tensor, is_late: bool) -> Tensor:
        """Take in the margins after a step, and return which of these `rows` should go on."""
        promised, first = self.promised[rows], self._first[rows]
        first = self._first[rows] = margins.where(first.isnan(), first)
        ratios, self._last[rows] = (margins - self._last[rows]) / promised, margins
        is_good = (promised > 0) & (ratios > 1 / _MOST_ERROR) & (ratios < _MOST_ERROR)
        # However wrong a gradient's size is, it is of use if it closes half of the gap.
        self._is_borne_out[rows] |= is_good | (margins > first / 2)
        self._is_doubted[rows] |= promised > 0
        self._has_gradient[rows] |= has_gradient
        self._bad_steps[rows] += (promised > 0) & is_late
        return has_gradient & (self._is_borne_out[rows] | (self._bad_steps[rows] < _MOST_BAD_STEPS))
