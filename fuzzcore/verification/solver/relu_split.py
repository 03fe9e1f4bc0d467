"""Branch and bound on ReLUs, for properties with many free inputs (Neurify, Wang et al. 2018).

The box of inputs stays whole. A subproblem is one clause, with an assumed sign for some neurons.
Each round takes a batch of subproblems from a stack and bounds them, and `dual` enforces the signs.
A subproblem that is not ruled out is split on the unstable ReLU that loosens its bound most: one
branch assumes that the ReLU is active, and the other that it is inactive. A subproblem with no ReLU
left to split goes to a linear program. `input_split` is for few free inputs.
"""

from collections.abc import Iterator
from dataclasses import replace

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
from fuzzcore.verification.solver.problem import Boxes, Problem, Round

#: A round takes as many subproblems as have this many neurons or inputs in all, up to a limit.
_BATCH_VALUES, _MAX_SUBPROBLEMS = 2**17, 256
_ROOT_STEPS = 40
#: A branch starts from its parent's multipliers, which are nearly right. It takes few, small steps.
_BRANCH_STEPS, _BRANCH_RATE = 12, 0.1


def split_relus(problem: Problem, root: Boxes, method: Method) -> Iterator[Round]:
    """Yield each round of branch and bound in the one box `root`, until no subproblem is left."""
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
    """Bound each subproblem in its box, by the chosen method."""
    if method is backward:
        if batch.signs.any():
            return optimise_bounds(problem, boxes, batch, _BRANCH_STEPS, _BRANCH_RATE)
        return optimise_bounds(problem, boxes, batch, _ROOT_STEPS)
    row_minima = method(problem, boxes).minimum(boxes.lower[:, None], boxes.upper[:, None])
    minima = row_minima.gather(1, problem.clauses[batch.clauses]).amax(1)
    # Where a neuron's bounds have crossed, no input has the assumed signs.
    minima.masked_fill_((boxes.pre_lower > boxes.pre_upper).any(1), torch.inf)
    # Back-substitution then serves only to choose the next split and the candidates.
    return optimise_bounds(problem, boxes, batch, 0)._replace(minima=minima)


def _branch(parents: Subproblems, neurons: Tensor) -> Subproblems:
    """Return two children of each parent: one for each sign of its neuron in `[parents, 1]`."""
    children = parents.map(lambda tensor: tensor.repeat_interleave(2, 0))
    children.signs[0::2].scatter_(1, neurons, 1)
    children.signs[1::2].scatter_(1, neurons, -1)
    return children


def _without_stable_relus(problem: Problem, root: Boxes) -> tuple[Problem, Boxes]:
    """Return a smaller, equivalent problem, without the ReLUs that are stable in the whole box.

    Maxima that may be positive stay, since their constant upper bounds are still of use.
    """
    kept = root.is_unstable[0] | (problem.is_maximum & (root.pre_upper[0] > 0))
    active = root.pre_lower[0] >= 0
    network = problem.network.without_stable_relus(kept, active)
    slack = torch.cat([problem.slack[: len(kept)][kept], problem.row_slack])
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
    """Return the rounding errors of the smaller network, as `[kept neurons + rows]`.

    `errors` is `[neurons + rows]`. `passing` marks the active ReLUs that are removed. Their errors
    must not be lost, so each value also gets the error of every passing neuron before it, times
    the magnitude of its coefficient on that neuron.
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
