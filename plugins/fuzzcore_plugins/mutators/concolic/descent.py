"""Solving for coverage goals by gradient steps.

Each step is as long as a linear model needs to meet the goal's conditions (Polyak's step). So a
search hits a narrow goal, and spends no more of the radius on one condition than it must.
"""

import math

import torch
from torch import Tensor

import fuzzcore
from fuzzcore_plugins.mutators.concolic.attempts import Attempts

#: A step is this many times as long as the linear model asks.
_OVERSHOOT = 1.25
#: The longest first step, the longest last step and the shortest step, in radii.
_FIRST_STEP, _LAST_STEP, _SHORTEST_STEP = 2.0, 0.4, 0.003
#: A search gives up after this many stalls. A stall is a point without a gradient, or a step of
#: full length that has closed less than this share of the gap.
_MOST_STALLS, _LEAST_PROGRESS = 2, 0.1
#: A goal is far out of reach if a linear model cannot close this share of its gap within the ball.
_LEAST_REACH = 0.25
#: How strongly a step avoids undoing the one before (Camerini, Fratta and Maffioli 1975).
_DEFLECTION = 1.5
#: A search that has just improved on its goal goes on only if it has more steps left than this.
_FEWEST_STEPS_LEFT = 5


@torch.enable_grad()
def descend(attempts: Attempts, steps: int, may_skip: Tensor | bool = False) -> None:
    """Take up to `steps` steps for each of the attempts, from its start. Each step is a query.

    The `[rows]` that `may_skip` take none if a linear model puts the goal far out of reach.
    """
    valid, inputs = attempts.valid, attempts.inputs.clone()
    # These are the attempts that still take steps. Every other tensor here has only those rows.
    rows, change = torch.arange(len(inputs), device=inputs.device), valid.of(inputs)
    direction, last_gaps, stalls = change * 0, attempts.best * 0, rows * 0
    for done in range(steps):
        before = attempts.best[rows]
        trial = attempts.run(rows, inputs.requires_grad_())
        if trial is None:
            return
        gaps, gradients = _gaps(attempts.goal_set.conditions(trial, attempts.goals[rows]), inputs)
        is_flat = (gaps >= 0) & ~gradients.flatten(1).any(1)
        attempts.is_flat[rows] |= is_flat
        stalls += is_flat | (last_gaps > 0) & ((gaps - last_gaps).abs() <= _LEAST_PROGRESS * gaps)
        # Going deeper into a goal that is reached has diminishing returns.
        best = attempts.best[rows]
        is_slight = (best < before) & (best > (1 + _LEAST_PROGRESS) * before)
        stalls += is_slight & attempts.goal_set.hides_faults
        if not done:
            slopes = valid.slopes(-valid.ball.space.unscale(gradients).flatten(1), change * 0)[:, 0]
            reach = slopes * (valid.ball.radius + valid.sizes(change)[:, 0])
            is_far = (reach < _LEAST_REACH * gaps) & ~is_flat & (attempts.best == 0)
            attempts.is_hopeless = is_far & may_skip
        goes_on = (
            (gaps >= 0)
            & ~attempts.is_hopeless[rows]
            & (stalls < _MOST_STALLS)
            & attempts.has_goal[rows]
        )
        if steps - done - 1 <= _FEWEST_STEPS_LEFT:
            goes_on &= best == before
        if not goes_on.any():
            return
        valid = valid.take(goes_on)
        rows, change, direction, stalls, gaps, gradients = (
            each[goes_on] for each in (rows, change, direction, stalls, gaps, gradients)
        )
        downhill = valid.movable(-valid.ball.space.unscale(gradients).flatten(1), change)
        direction = _deflected(downhill, direction)
        longest = _FIRST_STEP * (_LAST_STEP / _FIRST_STEP) ** (done / max(1, steps - 1))
        change, is_full = _stepped(valid, change, direction, gaps, longest, attempts.rng)
        direction, last_gaps = direction * ~is_full[:, None], gaps * is_full
        inputs = valid.on_grid(change)
        attempts.move(rows, inputs)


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
    """Return the changes after a step of up to `longest` radii, and which steps were so long."""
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
