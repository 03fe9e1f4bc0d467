"""Branch and bound on neurons, as in Neurify: for networks with many inputs."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from fuzzcore.verification.solver.bounds import (
    Lines,
    Method,
    backward,
    planes_below,
    rows_at_once,
    worth_splitting,
)
from fuzzcore.verification.solver.dual import Ascent, Multipliers, ascend
from fuzzcore.verification.solver.problem import Boxes, Planes, Problem, Suspects

_BATCH_VALUES, _MOST_REGIONS = 2**17, 256
_FIRST_STEPS, _STEPS = 40, 12
#: A branch starts from its parent's multipliers, which are nearly right.
_RATE = 0.1


def split_neurons(problem: Problem, root: Boxes, method: Method) -> Iterator[Suspects]:
    """Ends when every clause is ruled out under every choice of signs."""
    least = method(problem, root).least(root.lower[:, None], root.upper[:, None])[0]
    (clauses,) = (~(least[problem.clauses] > 0).any(1)).nonzero(as_tuple=True)
    if not len(clauses):
        return
    problem, root = _reduced(problem, root)
    network = problem.network
    count = max(2, min(_MOST_REGIONS, _BATCH_VALUES // max(network.inputs, network.neurons)))
    if method is not backward:
        count = max(1, count // network.inputs)
    stack = [Multipliers.first(problem, root.take(0 * clauses), clauses)]
    while stack:
        regions = Multipliers.popped(stack, count)
        boxes = root.take(0 * regions.clauses)
        boxes.lows.masked_fill_(regions.signs > 0, 0)
        boxes.highs.masked_fill_(regions.signs < 0, 0)
        ascent = _bounded(problem, boxes, regions, method)
        left = ~(ascent.bounds > 0)
        lifts = Lines.within(boxes.lows, boxes.highs).lift
        can_split = worth_splitting(problem, boxes, lifts)
        suspects, unsettled = [ascent.planes.lowest_corner(boxes.lower, boxes.upper)[left]], 0
        for row in (left & ~can_split.any(1)).nonzero().flatten().tolist():
            box, left[row] = boxes.take(slice(row, row + 1)), False
            point = settle(problem, box, int(regions.clauses[row]), regions.signs[row])
            if point is not None:
                suspects.insert(0, point[None])
                unsettled += 1
        if left.any():
            (rows,) = left.nonzero(as_tuple=True)
            rows = rows[ascent.bounds[rows].argsort(descending=True)]
            scores = (ascent.losses + 1e-200 * lifts).where(can_split, -1)
            stack.append(_branches(ascent.multipliers.take(rows), scores[rows].argmax(1, True)))
        yield Suspects(torch.cat(suspects), unsettled, len(regions))


def _reduced(problem: Problem, root: Boxes) -> tuple[Problem, Boxes]:
    """Without the ReLUs whose sign is the same all over the box."""
    kept = root.unstable[0] | (problem.maxima & (root.highs[0] > 0))
    network = problem.network.reduced(kept, root.lows[0] >= 0)
    slack = torch.cat([problem.slack[: len(kept)][kept], problem.row_slack])
    errors = _carried_errors(problem, root.errors[0], kept, ~kept & (root.lows[0] >= 0))
    lows, highs, caps = (tensor[:, kept] for tensor in (root.lows, root.highs, root.caps))
    root = Boxes(root.lower, root.upper, lows, highs, caps, errors[None])
    return replace(problem, network=network, slack=slack, maxima=problem.maxima[kept]), root


def _carried_errors(problem: Problem, errors: Tensor, kept: Tensor, passing: Tensor) -> Tensor:
    """The errors of the kept neurons and of the rows, with those of the ReLUs that only pass on."""
    network, parts = problem.network, []
    for number, layer in enumerate(network.layers):
        span, is_last = network.span(number), number == len(network.spans)
        chosen = torch.arange(len(layer)) if is_last else kept[span].nonzero().squeeze(1)
        for neurons in chosen.split(rows_at_once(network)) if len(chosen) else ():
            problem.tick()
            total = errors[span][neurons]
            waiting = {n: matrix.rows(neurons) for n, matrix in layer.terms.items() if n}
            while waiting:
                before = max(waiting) - 1
                inner = waiting.pop(before + 1) * passing[network.spans[before]]
                total += inner.abs() @ errors[network.spans[before]]
                for source, matrix in network.layers[before].terms.items():
                    if source:
                        waiting[source] = matrix.back(inner) + waiting.get(source, 0)
            parts.append(total)
    return torch.cat(parts)


def _bounded(problem: Problem, boxes: Boxes, regions: Multipliers, method: Method) -> Ascent:
    if method is backward:
        if regions.signs.any():
            return ascend(problem, boxes, regions, _STEPS, _RATE)
        return ascend(problem, boxes, regions, _FIRST_STEPS)
    planes: Planes = method(problem, boxes)
    least = planes.least(boxes.lower[:, None], boxes.upper[:, None])
    bounds: Tensor = least.gather(1, problem.clauses[regions.clauses]).amax(1)
    bounds.masked_fill_((boxes.lows > boxes.highs).any(1), torch.inf)  # the signs cannot hold
    return ascend(problem, boxes, regions, 0)._replace(bounds=bounds)


def _branches(regions: Multipliers, neurons: Tensor) -> Multipliers:
    both = regions.map(lambda tensor: tensor.repeat_interleave(2, 0))
    both.signs[0::2].scatter_(1, neurons, 1)
    both.signs[1::2].scatter_(1, neurons, -1)
    return both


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
