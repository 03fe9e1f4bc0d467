"""Branch and bound on the input, for properties with few free inputs (ReluVal, Wang et al. 2018).

Each round takes a batch of boxes from a stack, and bounds them by a method from `bounds`. For each
pair of a box and an open clause, it then:

1. cuts off the part of the box in which a linear bound on one of the clause's rows is above 0;
2. with `backward`, tightens the bound in `dual`, and cuts again;
3. hands the pair to a linear program if the box is a leaf.

A pair whose box has become empty is ruled out. What remains of each box is halved along the input
that loosens the bound most, and goes back on the stack. `relu_split` is for many free inputs.
"""

from collections.abc import Iterator
from dataclasses import dataclass, fields, replace

import torch
from torch import Tensor

from fuzzcore.verification.solver.bounds import Method, Relaxation, backward, worth_splitting
from fuzzcore.verification.solver.dual import DualBounds, Subproblems, optimise_bounds, solve_leaves
from fuzzcore.verification.solver.problem import Boxes, LinearBounds, Problem, Round

#: A round takes as many boxes as have this many neurons in all, up to a limit.
_BATCH_VALUES, _MAX_BOXES = 2**17, 1024
_ASCENT_STEPS = 4
#: An input is not split while it is this much narrower than another, so all shrink in the end.
_MAX_ASPECT = 2.0**14


@dataclass(frozen=True)
class _Regions(Boxes):
    """Boxes that wait on the stack."""

    #: `[boxes, clauses]` bool: the clauses that are not yet ruled out in each box.
    is_open: Tensor

    def boxes(self, ids: Tensor) -> Boxes:
        """Return copies of some regions as plain `Boxes`."""
        return Boxes(*(getattr(self, field.name)[ids] for field in fields(Boxes)))


def split_inputs(problem: Problem, root: Boxes, method: Method) -> Iterator[Round]:
    """Yield each round of branch and bound on the one box `root`, until no part of it is left."""
    count = max(1, min(_MAX_BOXES, _BATCH_VALUES // max(1, problem.network.neuron_count)))
    steps = _ASCENT_STEPS if method is backward else 0
    stack = [
        _Regions(**vars(root), is_open=torch.ones((1, len(problem.clauses)), dtype=torch.bool))
    ]
    while stack:
        regions = _Regions.pop_from(stack, count)
        linear = method(problem, regions)
        # From here on, each tensor has one entry for each pair of a region and an open clause.
        region_ids, clauses = regions.is_open.nonzero(as_tuple=True)
        linear = linear.take((region_ids[:, None], problem.clauses[clauses]))
        boxes = _clip(regions.boxes(region_ids), linear)
        is_left = ~boxes.is_empty
        if not is_left.any():
            continue
        region_ids, clauses = region_ids[is_left], clauses[is_left]
        boxes, linear = boxes.take(is_left), linear.take(is_left)
        dual, scores = _bound_and_score(problem, boxes, clauses, linear, steps)
        if method is backward:
            boxes = _clip(boxes, dual.linear.map(lambda tensor: tensor[:, None]))
        is_left = ~boxes.is_empty
        corners = dual.linear.lowest_corner(boxes.lower, boxes.upper)[is_left]
        centres = (boxes.lower + boxes.upper)[is_left] / 2
        is_leaf = is_left & _is_leaf(problem, boxes, root)
        undecided = solve_leaves(problem, boxes, is_leaf, clauses)
        is_left &= ~is_leaf
        if is_left.any():
            pairs = region_ids[is_left], clauses[is_left], boxes.take(is_left)
            stack.append(_halve(regions, root, *pairs, scores[is_left], dual.minima[is_left]))
        yield Round(torch.cat([*undecided, corners, centres]), len(undecided), len(regions))


def _clip(boxes: Boxes, bounds: LinearBounds) -> Boxes:
    """Shrink each box around the part in which all its `[boxes, count]` bounds are at most 0.

    From its lowest corner, a bound may rise by `-minimum` before it passes 0. So an input may move
    from that corner by at most `-minimum / |slope|`. The new end is rounded outwards. A box comes
    out empty if the minimum of one of its bounds is above 0.
    """
    lower, upper = boxes.lower[:, None], boxes.upper[:, None]
    room = -bounds.minimum(lower, upper)[:, :, None]
    reach = room / bounds.slopes.abs()
    highest = (lower + reach).nextafter(lower + torch.inf).where(bounds.slopes > 0, upper)
    lowest = (upper - reach).nextafter(upper - torch.inf).where(bounds.slopes < 0, lower)
    lowest = lowest.maximum(lower).masked_fill_(room < 0, torch.inf)
    return replace(boxes, lower=lowest.amax(1), upper=highest.minimum(upper).amin(1))


def _bound_and_score(
    problem: Problem, boxes: Boxes, clauses: Tensor, linear: LinearBounds, steps: int
) -> tuple[DualBounds, Tensor]:
    """Return a bound on each box's clause, and `[boxes, inputs]` scores for splitting each input.

    `linear` has `[boxes, width]` bounds on the clause's rows. An input's score is how far it moves
    the linear bound, plus its share of what the ReLUs' relaxations cost.
    """
    initial = Subproblems.initial(problem, boxes, clauses)

    def from_highest_row(values: Tensor, steps: int) -> DualBounds:
        weights = torch.zeros_like(values).scatter_(1, values.argmax(1, keepdim=True), 1)
        return optimise_bounds(problem, boxes, replace(initial, row_weights=weights), steps)

    minima = linear.minimum(boxes.lower[:, None], boxes.upper[:, None])
    dual = guide = from_highest_row(minima, steps)
    if problem.clauses.shape[1] > 1:
        # The row with the best bound may be one that no split can lift above 0. So the scores
        # follow the row that is highest at the centre of the box.
        at_centres = problem.network((boxes.lower + boxes.upper) / 2)
        guide = from_highest_row(at_centres.gather(1, problem.clauses[clauses]), 0)
    scores = _costs_by_input(problem, boxes, guide)
    return dual, scores + guide.linear.slopes.abs() * (boxes.upper - boxes.lower)


def _costs_by_input(problem: Problem, boxes: Boxes, dual: DualBounds) -> Tensor:
    """Return `[boxes, inputs]`: each ReLU's cost, shared out by how far each input moves it."""
    network, widths = problem.network, boxes.upper - boxes.lower
    (free,) = widths.any(0).nonzero(as_tuple=True)
    relaxation = Relaxation.within(boxes.pre_lower, boxes.pre_upper)
    costs, scores = dual.relaxation_costs(relaxation), torch.zeros_like(widths)
    # Each source is `[boxes, free inputs, size]`: how far it moves as one input crosses the box.
    sources = [torch.eye(network.input_size, dtype=torch.float64)[free] * widths[:, None]]
    for layer, span in zip(network.layers, network.spans, strict=False):
        moves = layer.linear(sources)
        sources.append(moves * relaxation.upper_slope[:, None, span])
        distances = moves.abs_()
        cost_per_distance = costs[:, span] / distances.sum(1).clamp_(min=1e-300)
        scores[:, free] += (distances * cost_per_distance[:, None]).sum(2)
    return scores


def _is_leaf(problem: Problem, boxes: Boxes, root: Boxes) -> Tensor:
    """Return `[boxes]` bool: the network is linear in the box, or float32 hardly resolves it."""
    relaxation = Relaxation.within(boxes.pre_lower, boxes.pre_upper)
    is_linear = ~worth_splitting(problem, boxes, relaxation).any(1)
    return is_linear | (boxes.upper - boxes.lower <= 2.0**-22 * (root.upper - root.lower)).all(1)


def _halve(
    regions: _Regions,
    root: Boxes,
    region_ids: Tensor,
    clauses: Tensor,
    boxes: Boxes,
    scores: Tensor,
    minima: Tensor,
) -> _Regions:
    """Return the two halves of what is left of each region.

    The last five arguments have an entry for each pair of a region and a clause that is still open.
    What is left of a region is the smallest box around the boxes of all its pairs. The regions with
    the lowest bounds come last, so they are taken from the stack first.
    """
    kept, places = region_ids.unique(return_inverse=True)

    def over_clauses(values: Tensor, reduction: str) -> Tensor:
        result = values.new_zeros((len(kept), values.shape[1]))
        index = places[:, None].expand_as(values)
        return result.scatter_reduce_(0, index, values, reduction, include_self=False)

    lower, upper = over_clauses(boxes.lower, "amin"), over_clauses(boxes.upper, "amax")
    is_open = torch.zeros_like(regions.is_open[kept])
    is_open[places, clauses] = True
    widths = (upper - lower) / (root.upper - root.lower).clamp(min=1e-300)
    scores = over_clauses(scores, "sum") + 1e-200 * widths  # If all are 0, the widest input wins.
    scores.masked_fill_(widths * _MAX_ASPECT < widths.amax(1, keepdim=True), -1)
    order = over_clauses(minima[:, None], "amin")[:, 0].argsort(descending=True)
    twice = order.repeat_interleave(2)
    # The halves inherit their region's bounds on neurons, which hold in any part of the region.
    halves = replace(
        regions.take(kept[twice]), lower=lower[twice], upper=upper[twice], is_open=is_open[twice]
    )
    axes = scores.argmax(1, keepdim=True)[order]
    middles = ((lower + upper) / 2)[order].gather(1, axes)
    halves.upper[0::2].scatter_(1, axes, middles)
    halves.lower[1::2].scatter_(1, axes, middles)
    return halves
