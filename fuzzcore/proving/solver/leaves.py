"""The linear program for a region in which no ReLU is left to split."""

import numpy as np
import torch
from torch import Tensor

from fuzzcore.proving.solver.bounds import Lines, planes_below
from fuzzcore.proving.solver.problem import Boxes, Planes, Problem


def settle(problem: Problem, box: Boxes, clause: int, signs: Tensor | None = None) -> Tensor | None:
    """None if the clause holds nowhere in this one box under these signs; else its best input.

    The solver has tolerances, so only its multipliers are used, and the bound is made here.
    """
    from scipy.optimize import linprog  # slow to import, and seldom needed

    planes, lower, upper = _conditions(problem, box, clause, signs), box.lower[0], box.upper[0]
    scales = planes.slopes.abs().sum(1).add_(planes.heights.abs()).clamp_(min=1e-300)
    planes = Planes(planes.slopes / scales[:, None], planes.heights / scales)
    # The least t that no plane is above.
    result = linprog(
        c=np.append(np.zeros(len(lower)), 1),
        A_ub=np.hstack([planes.slopes.numpy(), -np.ones((len(planes), 1))]),
        b_ub=-planes.heights.numpy(),
        bounds=[*zip(lower.tolist(), upper.tolist(), strict=True), (None, None)],
    )
    if not result.success:
        return (lower + upper) / 2
    shares = torch.from_numpy(-result.ineqlin.marginals).clamp(min=0)
    if Planes(shares @ planes.slopes, shares @ planes.heights).least(lower, upper) > 0:
        return None
    return torch.from_numpy(result.x[:-1]).clamp(lower, upper)


def _conditions(problem: Problem, box: Boxes, clause: int, signs: Tensor | None) -> Planes:
    """Planes that are all at most 0 wherever the clause and the signs hold."""
    spans = problem.network.spans
    lines = [Lines.within(box.lows[:, span], box.highs[:, span]) for span in spans]

    def below(number: int, values: Tensor, factors: Tensor, slack: Tensor) -> Planes:
        planes = planes_below(problem, box, lines, number, 0 * values, values, factors.double())
        return Planes(planes.slopes, planes.heights - slack[values])

    rows = problem.clauses[clause].unique()
    parts = [below(-1, rows, torch.ones_like(rows), problem.row_slack)]
    for number, span in enumerate(spans):
        if signs is not None and len(neurons := signs[span].nonzero().squeeze(1)):
            parts.append(below(number, neurons, -signs[span][neurons], problem.slack[span]))
    return Planes.joined(parts)
