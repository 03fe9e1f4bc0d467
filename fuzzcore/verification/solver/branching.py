"""Branch and bound: splitting a problem until each part of it is ruled out.

There are two ways to split. Each yields a `Round` for every batch that it takes from its stack.

`split_inputs` is for properties with few free inputs (ReluVal, Wang et al. 2018). Each round takes
a batch of boxes, and bounds them by a method from `bounds`. For each pair of a box and an open
clause, it then:

1. cuts off the part of the box in which a linear bound shows a constraint of the clause is unmet;
2. with `backward`, tightens the bound in `dual`, and cuts again;
3. hands the pair to a linear program if the box is a leaf, which is not worth splitting further.

A pair whose box has become empty is ruled out. What remains of each box is halved along the input
that loosens the bound most, and goes back on the stack.

`split_relus` is for properties with many free inputs (Neurify, Wang et al. 2018). The box of inputs
stays whole. A subproblem is one clause, with an assumed sign for some neurons. Each round bounds a
batch of subproblems, and `dual` enforces the signs. A subproblem that is not ruled out is split on
the unstable ReLU that loosens its bound most: one branch assumes that the ReLU is active, and the
other that it is inactive. A subproblem with no ReLU left to split goes to a linear program.
"""

from collections.abc import Iterator
from dataclasses import dataclass, fields, replace

import torch
from torch import Tensor

from fuzzcore.verification.solver.bounds import (
    Method,
    Relaxation,
    backward,
    block_rows,
    worth_splitting,
)
from fuzzcore.verification.solver.dual import DualBounds, Subproblems, optimise_bounds, solve_leaves
from fuzzcore.verification.solver.problem import Boxes, LinearBounds, Problem, Round

#: A round takes as many boxes or subproblems as have this many neurons in all, up to these limits.
_BATCH_VALUES, _MAX_BOXES, _MAX_SUBPROBLEMS = 2**17, 1024, 256
#: The steps of gradient ascent for a box of `split_inputs`, and for the root of `split_relus`.
_BOX_STEPS, _ROOT_STEPS = 4, 40
#: The steps and the learning rate for any later subproblem of `split_relus`. It starts from its
#: parent's multipliers, which are nearly right, so it takes few, small steps.
_BRANCH_STEPS, _BRANCH_RATE = 12, 0.1
#: An input is not split while another is this many times wider, so that all inputs shrink in the
#: end.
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
    """Rule out the box `root` by halving it along inputs, and yield a `Round` for each batch.

    A batch that the first bounds rule out entirely yields nothing. `method` computes the bounds.
    """
    count = max(1, min(_MAX_BOXES, _BATCH_VALUES // max(1, problem.network.neuron_count)))
    steps = _BOX_STEPS if method is backward else 0
    stack = [_Regions(**vars(root), is_open=torch.ones((1, len(problem.clauses))).bool())]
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
            region_ids, clauses, boxes = region_ids[is_left], clauses[is_left], boxes.take(is_left)
            scores, minima = scores[is_left], dual.minima[is_left]
            stack.append(_halve(regions, root, region_ids, clauses, boxes, scores, minima))
        yield Round(torch.cat([*undecided, corners, centres]), len(undecided), len(regions))


def _clip(boxes: Boxes, bounds: LinearBounds) -> Boxes:
    """Return each box shrunk to the part where all its `[boxes, count]` bounds may be at most 0.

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

    `linear` has `[boxes, width]` bounds on the clause's constraints. The best of them is tightened
    for `steps` steps. An input's score is how far it moves the linear bound, plus its share of how
    much the ReLUs' relaxations lower the bound. The highest score marks the best split.
    """
    initial = Subproblems.initial(problem, boxes, clauses)

    def from_highest_row(values: Tensor, steps: int) -> DualBounds:
        weights = torch.zeros_like(values).scatter_(1, values.argmax(1, keepdim=True), 1)
        return optimise_bounds(problem, boxes, replace(initial, constraint_weights=weights), steps)

    minima = linear.minimum(boxes.lower[:, None], boxes.upper[:, None])
    dual = guide = from_highest_row(minima, steps)
    if problem.clauses.shape[1] > 1:
        # The constraint with the best bound may be one that no split can lift above 0. So the
        # scores follow the constraint whose value is highest at the centre of the box.
        at_centres = problem.network((boxes.lower + boxes.upper) / 2)
        guide = from_highest_row(at_centres.gather(1, problem.clauses[clauses]), 0)
    scores = _costs_by_input(problem, boxes, guide)
    return dual, scores + guide.linear.slopes.abs() * (boxes.upper - boxes.lower)


def _costs_by_input(problem: Problem, boxes: Boxes, dual: DualBounds) -> Tensor:
    """Return `[boxes, inputs]`: how much of the bound's looseness is due to each input.

    What a ReLU's relaxation takes off the bound is shared among the inputs, by how far each input
    moves that ReLU's pre-activation.
    """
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
    """Return `[boxes]` bool: whether a box is not worth splitting any further.

    That is so if the network is linear in the box, up to rounding, or if every side of the box is
    so small a share of `root`'s that float32 hardly resolves it.
    """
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
    """Return the two halves of what is left of each region, split on its highest-scoring input.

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


def split_relus(problem: Problem, root: Boxes, method: Method) -> Iterator[Round]:
    """Rule out the box `root` by splitting on ReLUs' signs, and yield a `Round` for each batch.

    Nothing is yielded if the first bounds rule out every clause. `method` computes the bounds.
    """
    minima = method(problem, root).minimum(root.lower[:, None], root.upper[:, None])[0]
    is_ruled_out = (minima[problem.clauses] > 0).any(1)
    if is_ruled_out.all():
        return
    (clauses,) = (~is_ruled_out).nonzero(as_tuple=True)
    problem, root = _without_stable_relus(problem, root)
    network = problem.network
    size = max(network.input_size, network.neuron_count)
    count = max(2, min(_MAX_SUBPROBLEMS, _BATCH_VALUES // size))
    if method is not backward:  # A symbolic bound holds a slope for each input of each neuron.
        count = max(1, count // network.input_size)
    stack = [Subproblems.initial(problem, root.take(torch.zeros_like(clauses)), clauses)]
    while stack:
        batch = Subproblems.pop_from(stack, count)
        boxes = root.take(torch.zeros_like(batch.clauses))  # Each gets its own copy of the root.
        boxes.pre_lower.masked_fill_(batch.signs > 0, 0)
        boxes.pre_upper.masked_fill_(batch.signs < 0, 0)
        dual = _bound(problem, boxes, batch, method)
        is_left = ~(dual.minima > 0)  # A bound of NaN rules nothing out.
        corners = dual.linear.lowest_corner(boxes.lower, boxes.upper)[is_left]
        relaxation = Relaxation.within(boxes.pre_lower, boxes.pre_upper)
        can_split = worth_splitting(problem, boxes, relaxation)
        is_leaf = is_left & ~can_split.any(1)
        undecided = solve_leaves(problem, boxes, is_leaf, batch.clauses, batch.signs)
        (parents,) = (is_left & ~is_leaf).nonzero(as_tuple=True)
        if len(parents):
            # The lowest bounds come last, so they are taken from the stack first.
            parents = parents[dual.minima[parents].argsort(descending=True)]
            # If no ReLU costs anything, the loosest one is split.
            scores = dual.relaxation_costs(relaxation) + 1e-200 * relaxation.upper_offset
            neurons = scores.where(can_split, -1)[parents].argmax(1, keepdim=True)
            stack.append(_branch(dual.subproblems.take(parents), neurons))
        yield Round(torch.cat([*undecided, corners]), len(undecided), len(batch))


def _bound(problem: Problem, boxes: Boxes, batch: Subproblems, method: Method) -> DualBounds:
    """Return a lower bound for each subproblem in its box. Above 0, it rules the subproblem out."""
    if method is backward:
        if batch.signs.any():
            return optimise_bounds(problem, boxes, batch, _BRANCH_STEPS, _BRANCH_RATE)
        return optimise_bounds(problem, boxes, batch, _ROOT_STEPS)
    row_minima = method(problem, boxes).minimum(boxes.lower[:, None], boxes.upper[:, None])
    minima = row_minima.gather(1, problem.clauses[batch.clauses]).amax(1)
    # Where a neuron's bounds have crossed, no input has the assumed signs.
    minima.masked_fill_((boxes.pre_lower > boxes.pre_upper).any(1), torch.inf)
    # The dual bound only chooses the next split and the candidates for a counterexample.
    return optimise_bounds(problem, boxes, batch, 0)._replace(minima=minima)


def _branch(parents: Subproblems, neurons: Tensor) -> Subproblems:
    """Return two children of each parent: one assumes a neuron active, and the other inactive.

    `neurons` is `[parents, 1]`, and names that neuron for each parent.
    """
    children = parents.map(lambda tensor: tensor.repeat_interleave(2, 0))
    children.signs[0::2].scatter_(1, neurons, 1)
    children.signs[1::2].scatter_(1, neurons, -1)
    return children


def _without_stable_relus(problem: Problem, root: Boxes) -> tuple[Problem, Boxes]:
    """Return an equivalent problem and box without the ReLUs that are stable in all of `root`.

    Max-pool neurons that may be positive stay, since their constant upper bounds are still of use.
    """
    kept = root.is_unstable[0] | (problem.is_maximum & (root.pre_upper[0] > 0))
    active = root.pre_lower[0] >= 0
    network = problem.network.without_stable_relus(kept, active)
    slack = torch.cat([problem.slack[: len(kept)][kept], problem.constraint_slack])
    errors = _carried_errors(problem, root.errors[0], kept, ~kept & active)
    root = replace(
        root,
        pre_lower=root.pre_lower[:, kept],
        pre_upper=root.pre_upper[:, kept],
        is_capped=root.is_capped[:, kept],
        errors=errors[None],
    )
    return replace(problem, network=network, slack=slack, is_maximum=problem.is_maximum[kept]), root


def _carried_errors(problem: Problem, errors: Tensor, kept: Tensor, passing: Tensor) -> Tensor:
    """Return the model's rounding errors for a network that has only the `kept` ReLUs.

    `errors` has one value for each neuron and then for each constraint, and the result leaves out
    the removed neurons. `passing` marks the active ReLUs that are removed. Their errors must not be
    lost, so each value also gets the error of every passing neuron before it, times the magnitude
    of its coefficient on that neuron.
    """
    network, parts = problem.network, []
    for number, layer in enumerate(network.layers):
        span, is_last = network.span(number), number == len(network.spans)
        chosen = torch.arange(len(layer)) if is_last else kept[span].nonzero().squeeze(1)
        if not len(chosen):
            continue
        for units in chosen.split(block_rows(network)):
            problem.tick()
            total = errors[span][units]
            # Substitute back through the passing ReLUs. The input, source 0, has no error.
            coefficients = {n: matrix.rows(units) for n, matrix in layer.weights.items() if n > 0}
            while coefficients:
                earlier = max(coefficients) - 1
                passed = coefficients.pop(earlier + 1) * passing[network.spans[earlier]]
                total += passed.abs() @ errors[network.spans[earlier]]
                for source, matrix in network.layers[earlier].weights.items():
                    if source > 0:
                        coefficients[source] = matrix.backward(passed) + coefficients.get(source, 0)
            parts.append(total)
    return torch.cat(parts)
