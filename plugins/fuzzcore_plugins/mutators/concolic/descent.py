"""Solving for coverage goals by gradient steps.

Each step is as long as a linear model needs to meet the goal's conditions (Polyak's step). So a
search hits a narrow goal, and spends no more of the radius on one condition than it must.
"""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

import fuzzcore

#: A step is this many times as long as the linear model asks.
_OVERSHOOT = 1.5
#: The longest first step, the longest last step and the shortest step, in radii.
_FIRST_STEP, _LAST_STEP, _SHORTEST_STEP = 2.0, 0.4, 0.003
#: A search gives up after this many steps of full length that closed less than this share of its gap.
_MOST_STALLS, _LEAST_PROGRESS = 2, 0.1
#: How strongly a step avoids undoing the one before (Camerini, Fratta and Maffioli 1975).
_DEFLECTION = 1.0


@dataclass(frozen=True)
class Attempts:
    """Searches for some goals of one set. Each tensor has a row for each search."""

    goal_set: fuzzcore.CoverageGoals
    goals: Tensor
    seed_ids: Tensor
    #: Where each search starts, and the known input that it builds on. They are mostly the same.
    starts: Tensor
    known: Tensor

    def take(self, rows: Tensor) -> "Attempts":
        return Attempts(self.goal_set, *(each[rows] for each in list(vars(self).values())[1:]))

    def parent(self, first: fuzzcore.Trial, step: fuzzcore.Step, queries: Tensor) -> fuzzcore.Trial:
        """Return the trial of `known`, given that of `starts`. Add what it costs to `queries`."""
        reads, differs = self.goal_set.reads, (self.known != self.starts).flatten(1).any(1)
        readings = {name: getattr(first, name).detach().clone() for name in reads}
        if differs.any():
            queries += differs
            with torch.no_grad():
                others = step.trial(self.known[differs], self.seed_ids[differs], reads)
            for name in reads if others else ():
                readings[name][differs] = getattr(others, name)
        return replace(first, **readings)


@dataclass(frozen=True)
class Solved:
    """The results of searches. Each tensor has a row for each search."""

    #: The best input that reaches the goal or, without one, the last.
    inputs: Tensor
    is_reached: Tensor
    queries: Tensor


@torch.enable_grad()
def descend(setup: fuzzcore.Setup, attempts: Attempts, step: fuzzcore.Step, steps: int) -> Solved:
    """Take up to `steps` steps for each attempt. Each is a query, and `known` may be one more."""
    goal_set, inputs = attempts.goal_set, attempts.starts
    valid = setup.change_space(setup.seeds.inputs(attempts.seed_ids))
    change, results, queries = valid.of(inputs), inputs.clone(), torch.zeros_like(attempts.goals)
    best, last_gaps = (torch.zeros_like(change[:, 0]) for _ in range(2))
    stalls, direction, parent = torch.zeros_like(queries), torch.zeros_like(change), None
    #: The attempts that still take steps. `valid`, `inputs`, `change` and `direction` have only those.
    rows = torch.arange(len(inputs), device=inputs.device)
    for done in range(steps):
        leaf = inputs.detach().requires_grad_()
        trial = step.trial(leaf, attempts.seed_ids[rows], goal_set.reads)
        queries[rows] += 1
        if trial is None:
            results[rows] = inputs
            break
        parent = parent or attempts.parent(trial, step, queries)
        trial, goals = replace(trial, parent=parent.take(rows)), attempts.goals[rows]
        with torch.no_grad():
            distances = goal_set.distances(trial, goals[:, None])[:, 0]
        is_best = distances < best[rows]
        best[rows[is_best]], results[rows[is_best]] = distances[is_best], inputs[is_best]
        gaps, gradients = _gaps(goal_set.conditions(trial, goals), leaf)
        is_stalled = (last_gaps[rows] > 0) & (
            (gaps - last_gaps[rows]).abs() <= _LEAST_PROGRESS * gaps
        )
        stalls[rows] += is_stalled
        goes_on = (gaps >= 0) & (stalls[rows] < _MOST_STALLS)
        if not goes_on.any():
            break
        rows, valid, change, gaps = (
            rows[goes_on],
            valid.take(goes_on),
            change[goes_on],
            gaps[goes_on],
        )
        downhill = valid.movable(-setup.space.unscale(gradients[goes_on]).flatten(1), change)
        direction = _deflected(downhill, direction[goes_on])
        longest = _FIRST_STEP * (_LAST_STEP / _FIRST_STEP) ** (done / max(1, steps - 1))
        change, is_full = _stepped(valid, change, direction, gaps, longest, step.rng)
        direction, last_gaps[rows] = direction * ~is_full[:, None], gaps * is_full
        inputs = valid.on_grid(change)
        results[rows[best[rows] == 0]] = inputs[best[rows] == 0]
    return Solved(results, best < 0, queries)


def _gaps(conditions: Tensor, leaf: Tensor) -> tuple[Tensor, Tensor]:
    """Return each row's weighted sum of its unmet conditions, or -1 if none, and its gradient."""
    is_unmet = (conditions >= 0) & conditions.isfinite()
    unmet = conditions.where(is_unmet, 0)
    weights = (unmet / unmet.amax(1, keepdim=True)).detach().nan_to_num_(1)
    gaps = (weights * unmet).sum(1)
    gradients = torch.zeros_like(leaf)
    if gaps.requires_grad:
        (gradients,) = torch.autograd.grad(gaps.sum(), leaf, materialize_grads=True)
    return gaps.detach().where(is_unmet.any(1), -1), gradients.nan_to_num(0, 0, 0)


def _deflected(downhill: Tensor, previous: Tensor) -> Tensor:
    """Return directions without the part that would undo the previous step."""
    along = (downhill * previous).sum(1, keepdim=True) / previous.square().sum(1, keepdim=True)
    return downhill - _DEFLECTION * along.nan_to_num_(0, 0, 0).clamp_(max=0) * previous


def _stepped(
    valid: fuzzcore.ChangeSpace,
    change: Tensor,
    downhill: Tensor,
    gaps: Tensor,
    longest: float,
    rng: torch.Generator,
) -> tuple[Tensor, Tensor]:
    """Return the changes after a step of at most `longest` radii, and which steps were that long."""
    ball, size = valid.ball, change.shape[1]
    radius = min(ball.radius, {"l2": math.sqrt(size), "linf": 1}.get(ball.norm, size))
    # Without a gradient, a random step may find one.
    noise = valid.movable(torch.randn(change.shape, generator=rng, device=rng.device), change)
    heading = downhill.where(downhill.any(1, keepdim=True), noise)
    heading = (heading / heading.abs().amax(1, keepdim=True)).nan_to_num_(0, 0, 0)

    def lengths(headings: Tensor) -> Tensor:
        slopes = (downhill * headings).sum(1, keepdim=True)
        return (_OVERSHOOT * gaps[:, None] / slopes).nan_to_num_(torch.inf, torch.inf)

    if ball.norm != "l2":  # The gradient is the finest way, but not the steepest in this norm.
        is_short = valid.sizes(heading * lengths(heading)) <= _LAST_STEP * radius
        heading = heading.where(is_short, _steepest(valid, change, heading, radius))
    if ball.norm == "l0":
        least, most = _SHORTEST_STEP, longest
    else:
        heading = (heading / valid.sizes(heading)).nan_to_num_(0, 0, 0)
        least, most = max(_SHORTEST_STEP * radius, ball.least_distance), longest * radius
    wanted = lengths(heading)
    stepped = change + heading * wanted.clamp(min=least).clamp(max=max(least, most))
    sizes = valid.sizes(valid.clip(stepped))
    return valid.project(stepped, sizes.clamp(max=radius)), wanted[:, 0] >= most


def _steepest(
    valid: fuzzcore.ChangeSpace, change: Tensor, heading: Tensor, radius: float
) -> Tensor:
    """Return the headings that gain most for their length in L-infinity, L1 or L0."""
    if valid.ball.norm == "linf":
        return heading.sign()
    room = valid.room(heading, change)
    counts = torch.full_like(change[:, :1], math.ceil(radius))
    return valid.keep_best(heading.sign() * room, heading.abs() * room, counts)
