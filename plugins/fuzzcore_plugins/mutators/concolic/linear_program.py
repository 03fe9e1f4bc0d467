"""Solving for coverage goals by a linear program, as DeepConcolic does (Sun et al. 2018).

While the ReLUs of the earlier layers keep their signs, a dense network is linear in its input. So a
program can meet many narrow conditions at once, where gradient steps would go to and fro.
"""

import math

import numpy as np
import torch
from torch import Tensor

import fuzzcore
from fuzzcore_plugins.mutators.concolic.attempts import Attempts

#: The programs for one attempt. A later one corrects for the signs that an earlier one has changed.
_PROGRAMS = 3
#: The queries that `solve` may add to an attempt.
QUERIES = _PROGRAMS + 1
#: The most inputs times neurons. Such a program takes about a tenth of a second.
_MOST_WEIGHTS = 2**17
#: A sign is held, and a condition is passed, by this share of its size, to allow for rounding.
_MARGIN = 0.05
#: The cost of moving a value across its range, against that of leaving a condition wholly unmet.
_MOVE_COST = 1e-3


def is_small_relu_network(setup: fuzzcore.Setup) -> bool:
    """Return whether a linear program may suit the model. Only a run shows whether it is dense."""
    hidden = [layer for layer in setup.layers[:-1] if layer.activation]
    size = setup.space.size * sum(layer.neurons for layer in setup.layers)
    return bool(hidden) and all(layer.rectified for layer in hidden) and size <= _MOST_WEIGHTS


@torch.enable_grad()
def solve(setup: fuzzcore.Setup, attempts: Attempts, row: Tensor) -> bool:
    """Go on with the `[1]` row of some attempts. Return False if the model is not dense."""
    valid, inputs = attempts.valid.take(row), attempts.inputs[row]
    for done in range(QUERIES):
        leaf = inputs.requires_grad_()
        trial = attempts.run(row, leaf, "pre_activations", "peaks")
        if trial is not None and not trial.peaks.allclose(trial.pre_activations, equal_nan=True):
            return False
        if trial is None or attempts.best[row] < 0 or done == _PROGRAMS:
            break
        conditions = attempts.goal_set.conditions(trial, attempts.goals[row])[0]
        conditions = conditions[conditions.isfinite()]
        if not (len(conditions) and conditions.requires_grad):
            break
        held = trial.pre_activations[0, _earlier_neurons(setup, attempts, trial, conditions)]
        values = torch.cat([conditions, (_MARGIN * held.detach() - held) * held.detach().sign()])
        basis = torch.eye(len(values), device=values.device)
        (slopes,) = torch.autograd.grad(values, leaf, basis, is_grads_batched=True)
        slopes = setup.space.unscale(slopes[:, 0]).flatten(1).nan_to_num(0, 0, 0)
        change = _next_change(valid, valid.of(leaf.detach()), values.detach(), slopes)
        if change is None:
            break
        inputs = valid.on_grid(change)
        attempts.move(row, inputs)
    return True


def _earlier_neurons(
    setup: fuzzcore.Setup, attempts: Attempts, trial: fuzzcore.Trial, conditions: Tensor
) -> Tensor:
    """Return a `[neurons]` mask of the ReLUs in the layers before any that a condition is about."""
    readings = [getattr(trial, name) for name in attempts.goal_set.reads]
    gradients = torch.autograd.grad(
        conditions.sum(), readings, retain_graph=True, materialize_grads=True
    )
    is_later = (torch.cat(gradients) != 0).any(0).cumsum(0) > 0
    parts = is_later.split([layer.neurons for layer in setup.layers])
    layers = zip(setup.layers, parts, strict=True)
    return torch.cat([~part & ~part.any() & layer.rectified for layer, part in layers])


def _next_change(
    valid: fuzzcore.ChangeSpace, change: Tensor, values: Tensor, slopes: Tensor
) -> Tensor | None:
    """Return the nearest `[1, inputs]` change that brings linear functions below 0, or near to it.

    Each function has one of `values` at `change`, and a row of `slopes`. Those that are below 0
    must stay so. The program's variables are each value's rise and fall, and what is left unmet.
    """
    from scipy.optimize import linprog

    ball, size = valid.ball, change.shape[1]
    radius = min(ball.radius, size)
    # No box equals a ball in L2. This one allows for a sparse change, which is then projected.
    reach = radius * min(1, 3 / math.sqrt(size)) if ball.norm == "l2" else radius
    rises, falls = valid.high.clamp(max=reach) - change, change - valid.low.clamp(min=-reach)
    scales = slopes.norm(dim=1).clamp(min=1e-30)
    matrix, gaps = ((slopes / scales[:, None]).cpu().numpy(), (values / scales).cpu().numpy())
    is_unmet = gaps >= 0
    least = max(1e-4, ball.least_distance / 2)
    result = linprog(
        np.concatenate([np.full(2 * size, _MOVE_COST), np.ones(is_unmet.sum())]),
        A_ub=np.hstack([matrix, -matrix, -np.eye(len(gaps))[:, is_unmet]]),
        b_ub=-gaps - np.where(is_unmet, _MARGIN * gaps + least, np.minimum(-gaps, least)),
        bounds=[(0, max(0, most)) for most in torch.cat([rises, falls], 1)[0].tolist()]
        + [(0, None)] * is_unmet.sum(),
    )
    if not result.success:
        return None
    moved = change + change.new_tensor(result.x[:size] - result.x[size : 2 * size])
    return valid.project(moved, valid.sizes(moved).clamp(max=radius))
