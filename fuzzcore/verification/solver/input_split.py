"""Branch and bound on the input, as in ReluVal: for networks with few inputs."""

from collections.abc import Iterator
from dataclasses import dataclass, fields, replace

import torch
from torch import Tensor

from fuzzcore.verification.solver.bounds import Lines, Method, backward, worth_splitting
from fuzzcore.verification.solver.dual import Ascent, Multipliers, ascend
from fuzzcore.verification.solver.problem import Boxes, Planes, Problem, Suspects
from fuzzcore.verification.solver.relu_split import settle

_BATCH_VALUES, _MOST_BOXES = 2**17, 1024
_STEPS = 4
#: An input waits while it is this much narrower than another, so that every one shrinks in the end.
_MOST_ASPECT = 2.0**14


@dataclass(frozen=True)
class _Parts(Boxes):
    #: `[boxes, clauses]` bool: those that are not ruled out.
    open: Tensor

    def boxes(self, rows: Tensor) -> Boxes:
        return Boxes(*(getattr(self, field.name)[rows] for field in fields(Boxes)))


def split_inputs(problem: Problem, root: Boxes, method: Method) -> Iterator[Suspects]:
    """Ends when no part of the box is left."""
    network = problem.network
    count = max(1, min(_MOST_BOXES, _BATCH_VALUES // max(1, network.neurons)))
    stack = [_Parts(**vars(root), open=torch.ones((1, len(problem.clauses)), dtype=torch.bool))]
    while stack:
        parts = _Parts.popped(stack, count)
        planes = method(problem, parts)
        owners, clauses = parts.open.nonzero(as_tuple=True)
        rows = problem.clauses[clauses]
        planes = planes.map(lambda tensor: tensor[owners[:, None], rows])  # noqa: B023
        boxes = _clipped(parts.boxes(owners), planes)
        left = ~boxes.are_empty
        owners, clauses, boxes, planes = (
            owners[left],
            clauses[left],
            boxes.take(left),
            planes.take(left),
        )
        if not len(owners):
            continue
        ascent, scores = _bounded(problem, boxes, clauses, planes, _STEPS * (method is backward))
        if method is backward:
            boxes = _clipped(boxes, ascent.planes.map(lambda tensor: tensor[:, None]))
        left = ~boxes.are_empty
        corners = ascent.planes.lowest_corner(boxes.lower, boxes.upper)
        suspects, unsettled = [corners[left], (boxes.lower + boxes.upper)[left] / 2], 0
        for pair in (left & _are_leaves(problem, boxes, root)).nonzero().flatten().tolist():
            point = settle(problem, boxes.take(slice(pair, pair + 1)), int(clauses[pair]))
            left[pair] = False
            if point is not None:
                suspects.insert(0, point[None])
                unsettled += 1
        if left.any():
            own = owners[left], clauses[left], boxes.take(left), scores[left], ascent.bounds[left]
            stack.append(_halves(parts, root, *own))
        yield Suspects(torch.cat(suspects), unsettled, len(parts))


def _bounded(
    problem: Problem, boxes: Boxes, clauses: Tensor, planes: Planes, steps: int
) -> tuple[Ascent, Tensor]:
    """Also `[boxes, inputs]`: how much a split of each promises."""
    first = Multipliers.first(problem, boxes, clauses)

    def from_best(values: Tensor, steps: int) -> Ascent:
        shares = torch.zeros_like(values).scatter_(1, values.argmax(1, True), 1)
        return ascend(problem, boxes, replace(first, shares=shares), steps)

    ascents = [from_best(planes.least(boxes.lower[:, None], boxes.upper[:, None]), steps)]
    if problem.clauses.shape[1] > 1:
        # The row with the best bound may be one that no split can lift above 0.
        middles = problem.network((boxes.lower + boxes.upper) / 2)
        ascents.append(from_best(middles.gather(1, problem.clauses[clauses]), 0))
    scores = _influences(problem, boxes, ascents[-1].losses)
    return ascents[0], scores + ascents[-1].planes.slopes.abs() * (boxes.upper - boxes.lower)


def _clipped(boxes: Boxes, planes: Planes) -> Boxes:
    """Without what lies where one of its `[boxes, planes]` is above 0. It may come out empty."""
    lower, upper = boxes.lower[:, None], boxes.upper[:, None]
    room = -planes.least(lower, upper)[:, :, None]
    reach = room / planes.slopes.abs()
    highest = (lower + reach).nextafter(lower + torch.inf).where(planes.slopes > 0, upper)
    lowest = (upper - reach).nextafter(upper - torch.inf).where(planes.slopes < 0, lower)
    lowest = lowest.maximum(lower).masked_fill_(room < 0, torch.inf)
    return replace(boxes, lower=lowest.amax(1), upper=highest.minimum(upper).amin(1))


def _are_leaves(problem: Problem, boxes: Boxes, root: Boxes) -> Tensor:
    """Where the network is linear, or float32 hardly tells the ends apart."""
    is_linear = ~worth_splitting(problem, boxes, Lines.within(boxes.lows, boxes.highs).lift).any(1)
    return is_linear | (boxes.upper - boxes.lower <= 2.0**-22 * (root.upper - root.lower)).all(1)


def _influences(problem: Problem, boxes: Boxes, losses: Tensor) -> Tensor:
    """`[boxes, inputs]`: each ReLU's loss, shared among the inputs by how far they move it."""
    network, widths = problem.network, boxes.upper - boxes.lower
    (free,) = widths.any(0).nonzero(as_tuple=True)
    slopes, scores = Lines.within(boxes.lows, boxes.highs).above, torch.zeros_like(widths)
    sources = [torch.eye(network.inputs, dtype=torch.float64)[free] * widths[:, None]]
    for layer, span in zip(network.layers, network.spans, strict=False):
        moves = layer.linear(sources)
        sources.append(moves * slopes[:, None, span])
        shares = losses[:, span] / moves.abs_().sum(1).clamp_(min=1e-300)
        scores[:, free] += (moves * shares[:, None]).sum(2)
    return scores


def _halves(
    parts: _Parts,
    root: Boxes,
    owners: Tensor,
    clauses: Tensor,
    boxes: Boxes,
    scores: Tensor,
    bounds: Tensor,
) -> _Parts:
    """Of what is left of each part for any of its clauses. The most doubtful come last."""
    kept, places = owners.unique(return_inverse=True)

    def over_clauses(values: Tensor, reduction: str) -> Tensor:
        result = values.new_zeros((len(kept), values.shape[1]))
        index = places[:, None].expand_as(values)
        return result.scatter_reduce_(0, index, values, reduction, include_self=False)

    lower, upper = over_clauses(boxes.lower, "amin"), over_clauses(boxes.upper, "amax")
    is_open = torch.zeros_like(parts.open[kept]).index_put_((places, clauses), torch.tensor(True))
    widths = (upper - lower) / (root.upper - root.lower).clamp(min=1e-300)
    scores = over_clauses(scores, "sum") + 1e-200 * widths
    scores.masked_fill_(widths * _MOST_ASPECT < widths.amax(1, True), -1)
    order = over_clauses(bounds[:, None], "amin")[:, 0].argsort(descending=True)
    twice = order.repeat_interleave(2)
    halves = replace(
        parts.take(kept[twice]), lower=lower[twice], upper=upper[twice], open=is_open[twice]
    )
    axes = scores.argmax(1, True)[order]
    middles = ((lower + upper) / 2)[order].gather(1, axes)
    halves.upper[0::2].scatter_(1, axes, middles)
    halves.lower[1::2].scatter_(1, axes, middles)
    return halves
