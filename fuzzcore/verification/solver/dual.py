"""Tightens the bound on a clause by choosing good dual multipliers.

A back-substituted bound has three kinds of free parameter:

- alpha, from 0 to 1, is the slope of the line below an unstable ReLU (alpha-CROWN, Xu et al. 2021).
- beta, at least 0, is the Lagrange multiplier of a branch's assumption that a pre-activation z has
  the sign s. Wherever the assumption holds, adding `-beta * s * z` can only lower the value that is
  bounded (beta-CROWN, Wang et al. 2021).
- The row weights, at least 0, form a weighted sum of a clause's constraints (its rows). Wherever
  that sum is above 0, so is some constraint, and the clause is not met.

Any such values give a sound bound, so the search for them need not be trusted. `optimise_bounds`
searches by gradient ascent. `solve_leaves` gets multipliers from a linear program, for regions that
cannot be split any further. `branching` uses both.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fuzzcore.verification.solver.bounds import Relaxation, back_substitute, bound_values
from fuzzcore.verification.solver.problem import Boxes, LinearBounds, Problem, TensorBatch

#: The learning rate is multiplied by this at each step.
_DECAY = 0.95
#: When ReLUs are scored for splitting, the gap of a ReLU that is replaced by its lower line counts
#: only this much. That line's slope is optimised, so it loosens the bound less than an upper line.
_LOWER_LINE_COST = 0.1


@dataclass(frozen=True)
class Subproblems(TensorBatch):
    """Clauses to rule out, each with its assumptions on neurons and its current multipliers."""

    #: `[count]`: the number of the clause.
    clauses: Tensor
    #: `[count, neurons]`: 1 where a neuron is assumed active, -1 where inactive, and otherwise 0.
    signs: Tensor
    #: `[count, neurons]` each: the slopes of the lower lines, and the multipliers of `signs`. For a
    #: max-pool neuron, alpha is instead the constant's share in `Relaxation.capped`.
    alphas: Tensor
    betas: Tensor
    #: `[count, width]`: the weight of each of the clause's constraints in the sum that is bounded.
    constraint_weights: Tensor

    @classmethod
    def initial(cls, problem: Problem, boxes: Boxes, clauses: Tensor) -> "Subproblems":
        """Return one subproblem for each box and its clause, with no assumptions."""
        slopes = Relaxation.within(boxes.pre_lower, boxes.pre_upper).lower_slope
        alphas = slopes.where(~problem.is_maximum, boxes.is_capped)
        ones = alphas.new_ones((len(clauses), problem.clauses.shape[1]))
        signs = torch.zeros_like(alphas, dtype=torch.int8)
        return cls(clauses, signs, alphas, torch.zeros_like(alphas), ones / ones.shape[1])


class DualBounds(NamedTuple):
    """For each subproblem, a lower bound on the weighted sum of its clause's constraints."""

    #: `[count]`. Where it is above 0, the subproblem's clause is ruled out.
    minima: Tensor
    #: The `[count]` linear bounds. `minima` are their least values in the boxes.
    linear: LinearBounds
    #: The subproblems, with the multipliers that gave these bounds.
    subproblems: Subproblems
    #: `[count, neurons]`: the coefficient that reached each ReLU's output in back-substitution.
    relu_coefficients: Tensor

    def relaxation_costs(self, relaxation: Relaxation) -> Tensor:
        """Estimate how much each ReLU's relaxation lowers the bound, as `[count, neurons]`."""
        factors = torch.where(self.relu_coefficients < 0, 1, _LOWER_LINE_COST)
        return (self.relu_coefficients.abs() * factors) * relaxation.upper_offset


class _Adam:
    """Gradient ascent on one tensor, as in Adam, with a rate that decays."""

    def __init__(self, values: Tensor, rate: Tensor | float) -> None:
        self._values, self._rate = values.clone(), rate
        self._mean, self._square = torch.zeros_like(values), torch.zeros_like(values)

    def ascend(self, gradient: Tensor, step: int) -> Tensor:
        """Take a step. Return the optimiser's own tensor, for the caller to project in place."""
        self._mean.lerp_(gradient, max(0.3, 1 / (step + 1)))
        self._square.lerp_(gradient.square(), 1 / (step + 1))
        moves = self._mean / self._square.sqrt().add_(1e-30)
        return self._values.add_(moves.mul_(self._rate * _DECAY**step))


def optimise_bounds(
    problem: Problem, boxes: Boxes, start: Subproblems, steps: int, rate: float = 0.3
) -> DualBounds:
    """Return the best bound that each subproblem reaches in `steps` of projected gradient ascent.

    The ascent begins at the multipliers in `start`, and ends early once every bound is above 0.
    `boxes` has a box for each subproblem, whose bounds on neurons must agree with its signs.
    """
    rows, is_maximum = problem.clauses[start.clauses], problem.is_maximum
    default = Relaxation.within(boxes.pre_lower, boxes.pre_upper)
    has_alpha, has_maxima = boxes.is_unstable & ~is_maximum, bool(is_maximum.any())
    signs = start.signs.double() if start.signs.any() else None
    alphas, constraint_weights = (
        _Adam(start.alphas, rate),
        _Adam(start.constraint_weights, rate / 2),
    )
    betas: _Adam | None = None
    current, best = start, None
    for step in range(steps + 1):
        problem.tick()
        slopes = current.alphas.where(has_alpha, default.lower_slope)
        relaxation = default._replace(lower_slope=slopes)
        if has_maxima:
            relaxation = relaxation.capped(current.alphas * is_maximum, boxes.pre_upper)
        latest = _bound_subproblems(problem, boxes, relaxation, current, signs)
        best = latest if best is None else _best_of(latest, best)
        if step == steps or (best.minima > 0).all():
            break
        # The bound is the value of a linear network at its lowest corner. So the gradient for each
        # multiplier is the term that it multiplies there, and no autograd is needed.
        corner = latest.linear.lowest_corner(boxes.lower, boxes.upper)
        coefficients = latest.relu_coefficients
        pre_activations, outputs = _run_relaxed(problem, relaxation, corner, coefficients)
        gradient = coefficients.relu() * pre_activations
        if has_maxima:
            for_caps = (-coefficients).relu() * (pre_activations - boxes.pre_upper)
            gradient = gradient.where(~is_maximum, for_caps)
        # The clamps keep the multipliers in the ranges in which the bound is sound.
        changes = {"alphas": alphas.ascend(gradient, step).clamp_(0, 1).clone()}
        if signs is not None:
            betas = betas or _Adam(start.betas, rate / 2 * _beta_scales(problem, coefficients))
            changes["betas"] = betas.ascend(-signs * pre_activations, step).clamp_(min=0).clone()
        if rows.shape[1] > 1:
            values = outputs.gather(1, rows)
            gradient = values - (values * current.constraint_weights).sum(1, keepdim=True)
            weights = constraint_weights.ascend(gradient, step).clamp_(min=1e-9)
            changes["constraint_weights"] = weights.div_(weights.sum(1, keepdim=True)).clone()
        current = replace(current, **changes)
    assert best is not None
    return best


def _beta_scales(problem: Problem, relu_coefficients: Tensor) -> Tensor:
    """Return `[count, neurons]` factors for the betas' learning rate.

    A beta must offset its ReLU's coefficient. So the factor is the magnitude of that coefficient,
    plus the mean magnitude in its layer.
    """
    parts = [relu_coefficients[:, span].abs() for span in problem.network.spans]
    return torch.cat([part + part.mean(1, keepdim=True) for part in parts], 1)


def _bound_subproblems(
    problem: Problem,
    boxes: Boxes,
    relaxation: Relaxation,
    subproblems: Subproblems,
    signs: Tensor | None,
) -> DualBounds:
    """Bound `constraint_weights @ constraints - sum(betas * signs * pre-activations)` from below.

    `signs` are the subproblems' signs in float64, or None if nothing is assumed.
    """
    network, last = problem.network, problem.network.layers[-1]
    rows, weights = problem.clauses[subproblems.clauses], subproblems.constraint_weights
    mix = weights.new_zeros((len(rows), len(last))).scatter_add_(1, rows, weights)
    offsets = mix @ (last.bias - problem.constraint_slack)
    offsets -= (mix * boxes.errors[:, network.neuron_count :]).sum(1)
    pre_coefficients: tuple[Tensor, ...] = ()
    if signs is not None:
        offsets -= subproblems.betas @ problem.slack[: network.neuron_count]
        sizes = [len(layer) for layer in network.layers[:-1]]
        pre_coefficients = (-signs * subproblems.betas).split(sizes, 1)
    relu_coefficients = torch.zeros_like(relaxation.upper_offset)
    linear = back_substitute(
        network,
        {source: matrix.backward(mix) for source, matrix in last.weights.items()},
        offsets,
        lambda number: Relaxation(*(tensor[:, network.spans[number]] for tensor in relaxation)),
        boxes.errors,
        pre_coefficients,
        relu_coefficients,
    )
    minima = linear.minimum(boxes.lower, boxes.upper)
    return DualBounds(minima, linear, subproblems, relu_coefficients)


def _run_relaxed(
    problem: Problem, relaxation: Relaxation, inputs: Tensor, relu_coefficients: Tensor
) -> tuple[Tensor, Tensor]:
    """Run the network with each ReLU replaced by the line that the bound used for it.

    Return the `[count, neurons]` pre-activations, and the `[count, rows]` constraints' values.
    """
    uses_upper = relu_coefficients < 0
    slopes = relaxation.upper_slope.where(uses_upper, relaxation.lower_slope)
    offsets = relaxation.upper_offset * uses_upper
    sources, pre_activations = [inputs], torch.empty_like(relu_coefficients)
    for layer, span in zip(problem.network.layers, problem.network.spans, strict=False):
        pre_activations[:, span] = values = layer(sources)
        sources.append(torch.addcmul(offsets[:, span], values, slopes[:, span]))
    return pre_activations, problem.network.layers[-1](sources)


def _best_of(new: DualBounds, old: DualBounds) -> DualBounds:
    """Return the higher bound for each subproblem, with the multipliers that gave that bound."""
    is_better = new.minima > old.minima

    def pick(from_new: Tensor, from_old: Tensor) -> Tensor:
        if from_new is from_old:
            return from_new
        return from_new.where(is_better if from_new.ndim == 1 else is_better[:, None], from_old)

    def pick_fields(from_new: TensorBatch, from_old: TensorBatch) -> list[Tensor]:
        return list(map(pick, vars(from_new).values(), vars(from_old).values()))

    return DualBounds(
        pick(new.minima, old.minima),
        LinearBounds(*pick_fields(new.linear, old.linear)),
        Subproblems(*pick_fields(new.subproblems, old.subproblems)),
        pick(new.relu_coefficients, old.relu_coefficients),
    )


def solve_leaves(
    problem: Problem, boxes: Boxes, is_leaf: Tensor, clauses: Tensor, signs: Tensor | None = None
) -> list[Tensor]:
    """Try a linear program on each box that `is_leaf` marks, to rule out the box's clause.

    `is_leaf` and `clauses` are `[boxes]`, and `signs` is `[boxes, neurons]`. Return a `[1, inputs]`
    point for each leaf that is not ruled out: the point that comes nearest to meeting the clause.
    """
    points: list[Tensor] = []
    for leaf in is_leaf.nonzero().flatten().tolist():
        box, assumed = boxes.take(slice(leaf, leaf + 1)), None if signs is None else signs[leaf]
        constraints = _leaf_constraints(problem, box, int(clauses[leaf]), assumed)
        if (point := _find_feasible(constraints, box.lower[0], box.upper[0])) is not None:
            points.insert(0, point[None])
    return points


def _leaf_constraints(
    problem: Problem, box: Boxes, clause: int, signs: Tensor | None
) -> LinearBounds:
    """Return linear functions that are all at most 0 wherever the clause and the signs hold."""
    spans = problem.network.spans
    relaxations = [Relaxation.within(box.pre_lower[:, s], box.pre_upper[:, s]) for s in spans]

    def bound(number: int, units: Tensor, factors: Tensor, slack: Tensor) -> LinearBounds:
        box_ids = torch.zeros_like(units)
        linear = bound_values(problem, box, relaxations, number, box_ids, units, factors.double())
        return LinearBounds(linear.slopes, linear.offsets - slack[units])

    rows = problem.clauses[clause].unique()
    parts = [bound(-1, rows, torch.ones_like(rows), problem.constraint_slack)]
    for number, span in enumerate(spans):
        if signs is not None and signs[span].any():
            units = signs[span].nonzero().squeeze(1)
            parts.append(bound(number, units, -signs[span][units], problem.slack[span]))
    return LinearBounds.concatenate(parts)


def _find_feasible(constraints: LinearBounds, lower: Tensor, upper: Tensor) -> Tensor | None:
    """Return None if the constraints cannot all be at most 0 in the box, or else the best point.

    The linear program minimises t, with every constraint at most t. Its solver has tolerances, so
    its optimum proves nothing. Only its multipliers are trusted to rule the box out: they mix the
    constraints into one, whose minimum over the box is computed here. If the program fails, the
    centre of the box is returned.
    """
    from scipy.optimize import linprog  # It is slow to import, and seldom needed.

    scales = constraints.slopes.abs().sum(1).add_(constraints.offsets.abs()).clamp_(min=1e-300)
    slopes, offsets = constraints.slopes / scales[:, None], constraints.offsets / scales
    result = linprog(
        c=np.append(np.zeros(len(lower)), 1),
        A_ub=np.hstack([slopes.numpy(), -np.ones((len(slopes), 1))]),
        b_ub=-offsets.numpy(),
        bounds=[*zip(lower.tolist(), upper.tolist(), strict=True), (None, None)],
    )
    if not result.success:
        return (lower + upper) / 2
    multipliers = torch.from_numpy(-result.ineqlin.marginals).clamp(min=0)
    if LinearBounds(multipliers @ slopes, multipliers @ offsets).minimum(lower, upper) > 0:
        return None
    return torch.from_numpy(result.x[:-1]).clamp(lower, upper)
