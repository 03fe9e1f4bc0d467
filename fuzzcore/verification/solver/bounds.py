"""Lower bounds on a network's outputs over boxes of inputs.

`METHODS` has the four choices of `--bounds`, from the cheapest to the tightest:

- `interval` carries two numbers for each neuron through the layers.
- `symbolic` carries two linear functions of the input, and replaces them with numbers at an
  unstable ReLU (ReluVal, Wang et al. 2018).
- `relaxed` carries those functions through an unstable ReLU by a linear relaxation (Neurify, Wang
  et al. 2018).
- `backward` starts from the value to bound, and substitutes each layer's relaxation back to the
  input (CROWN, Zhang et al. 2018; DeepPoly, Singh et al. 2019).

Each method tightens the boxes' bounds on pre-activations in place, fills in the boxes' rounding
errors, and returns `[boxes, rows]` linear bounds: one for each of the property's constraints. All
these bounds hold for the values that the model computes, with its rounding. `branching` calls a
method on its regions, and `dual` tightens the bounds of `backward`.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import zip_longest
from typing import NamedTuple

import torch
from torch import Tensor

from fuzzcore.verification.network.layers import Network
from fuzzcore.verification.network.rounding import Enclosure, TapePass
from fuzzcore.verification.solver.problem import Boxes, LinearBounds, Problem, Property

#: A block of bounds has about this many values: few enough for the cache, and enough to spread a
#: call's overhead. A block has at least `_MIN_BLOCK_ROWS` bounds.
_BLOCK_VALUES, _MIN_BLOCK_ROWS = 2**17, 64
_MAX_SYMBOLIC_VALUES = 2**27


class Relaxation(NamedTuple):
    """A line below and a line above each ReLU. Each field is `[boxes, neurons]`.

    Within the bounds on z: `lower_slope * z <= relu(z) <= upper_slope * z + upper_offset`.
    """

    lower_slope: Tensor
    upper_slope: Tensor
    #: This is also the largest gap between the upper line and the ReLU. It is 0 for a stable ReLU.
    upper_offset: Tensor

    @classmethod
    def within(cls, lower: Tensor, upper: Tensor) -> "Relaxation":
        """Return the relaxation for pre-activations between `lower` and `upper`.

        The upper line is the chord between the two ends. The lower line has a slope of 0 or 1,
        whichever leaves the smaller area. For a stable ReLU, both lines are exact.
        """
        below_zero, above_zero = lower.clamp(max=0).neg_(), upper.clamp(min=0)
        slope = above_zero / (above_zero + below_zero).clamp_(min=1e-300)
        return cls((slope > 0.5).double(), slope, slope * below_zero)

    def capped(self, shares: Tensor, upper: Tensor) -> "Relaxation":
        """Return a copy in which each upper line is blended with the constant `relu(upper)`.

        `shares` is the constant's weight, from 0 to 1. Both lie above the ReLU, so any blend does.
        """
        kept = 1 - shares
        offset = self.upper_offset * kept + shares * upper.relu()
        return Relaxation(self.lower_slope, self.upper_slope * kept, offset)


def worth_splitting(problem: Problem, boxes: Boxes, relaxation: Relaxation) -> Tensor:
    """Return `[boxes, neurons]` bool: whether splitting each ReLU could tighten the bounds.

    That is so if the gap between the ReLU and its upper line exceeds the allowances for rounding.
    """
    gaps = relaxation.upper_offset
    return gaps > (4 * problem.slack + boxes.errors)[:, : gaps.shape[1]]


def block_rows(network: Network) -> int:
    """Return how many bounds to substitute back at once."""
    widest = max(network.input_size, *map(len, network.layers))
    return max(_MIN_BLOCK_ROWS, _BLOCK_VALUES // widest)


class ForwardPass:
    """Interval arithmetic and rounding errors for some boxes, one layer after another."""

    def __init__(self, problem: Problem, boxes: Boxes) -> None:
        network = problem.network

        def source_range(number: int) -> Enclosure:
            if number == 0:
                return Enclosure(boxes.lower, boxes.upper)
            span = network.spans[number - 1]
            return Enclosure(boxes.pre_lower[:, span].relu(), boxes.pre_upper[:, span].relu())

        self._network, self._boxes, self._source_range = network, boxes, source_range
        self.tape_pass = TapePass(network.tape, len(boxes), source_range) if network.tape else None
        self._centres: list[Tensor] = []
        self._radii: list[Tensor] = []

    def errors(self, number: int) -> Tensor:
        """Return a layer's `[boxes, size]` rounding errors, and store them in the boxes.

        All earlier layers must be bounded. If the network has no tape, or the layer is exact, the
        errors that the boxes already hold are returned.
        """
        stored = self._boxes.errors[:, self._network.span(number)]
        errors = self.tape_pass.errors(number) if self.tape_pass else None
        return stored if errors is None else stored.copy_(errors)

    def interval(self, number: int) -> tuple[Tensor, Tensor]:
        """Return `[boxes, size]` lower and upper bounds on a layer. Call it for each layer in turn.

        The centre is `W @ centres + b`, and the radius is `|W| @ radii` plus the rounding errors.
        """
        lower, upper, _ = self._source_range(number)
        self._centres.append((upper + lower) / 2)
        self._radii.append((upper - lower) / 2)
        layer = self._network.layers[number]
        centres, radii = layer(self._centres), layer.linear(self._radii, absolute=True)
        radii += self.errors(number)
        return centres - radii, centres + radii


def _tighten(problem: Problem, boxes: Boxes, span: slice, lower: Tensor, upper: Tensor) -> None:
    """Narrow one layer's pre-activation bounds, in place, to `lower` and `upper` where tighter.

    The new bounds are first widened to allow for the solver's own rounding.
    """
    boxes.pre_lower[:, span].clamp_(min=lower - problem.slack[span])
    boxes.pre_upper[:, span].clamp_(max=upper + problem.slack[span])


def interval(problem: Problem, boxes: Boxes) -> LinearBounds:
    """Bound the outputs by interval arithmetic. The bounds are constants, so their slopes are 0."""
    network, forward = problem.network, ForwardPass(problem, boxes)
    for number, span in enumerate(network.spans):
        _tighten(problem, boxes, span, *forward.interval(number))
    lower = forward.interval(len(network.spans))[0] - problem.constraint_slack
    return LinearBounds(lower.new_zeros((*lower.shape, network.input_size)), lower)


def _symbolic(problem: Problem, boxes: Boxes, is_relaxed: bool) -> LinearBounds:
    """Bound the outputs by carrying a lower and an upper linear function through the layers.

    A layer's functions are `[boxes, 1 + inputs, size]`: the offset, and then a slope for each
    input. Like an interval, a pair of functions crosses a layer as its centre and its radius.
    `is_relaxed` selects the method `relaxed`. Raise `MemoryError` if the functions are too large.
    """
    network, count = problem.network, len(boxes)
    if count * network.input_size * max(map(len, network.layers)) > _MAX_SYMBOLIC_VALUES:
        raise MemoryError
    # The offset is the slope of one more input, which is always 1.
    ones = boxes.lower.new_ones((count, 1))
    lower, upper = (torch.cat([ones, end], 1)[:, :, None] for end in (boxes.lower, boxes.upper))

    def range_of(functions: Tensor) -> tuple[Tensor, Tensor]:
        ends = functions * lower, functions * upper
        return torch.minimum(*ends).sum(1), torch.maximum(*ends).sum(1)

    identity = torch.eye(1 + network.input_size, dtype=torch.float64)[:, 1:].expand(count, -1, -1)
    centres, radii = [identity], [torch.zeros_like(identity)]
    forward = ForwardPass(problem, boxes)
    for number, (layer, span) in enumerate(zip_longest(network.layers, network.spans)):
        problem.tick()
        centre, radius = layer.linear(centres), layer.linear(radii, absolute=True)
        centre[:, 0] += layer.bias
        radius[:, 0] += forward.errors(number)
        below, above = centre - radius, centre + radius
        if span is None:  # The last layer has no ReLUs.
            break
        (below_min, below_max), (above_min, above_max) = range_of(below), range_of(above)
        _tighten(problem, boxes, span, below_min, above_max)
        pre_lower, pre_upper = boxes.pre_lower[:, span], boxes.pre_upper[:, span]
        is_active = (pre_lower >= 0) & (pre_upper > 0)
        is_unstable = (pre_lower < 0) & (pre_upper > 0)
        if is_relaxed:
            # Each function has its own range, and so its own chord. The lower function takes only
            # the chord's slope: a line through 0 with a slope from 0 to 1 lies below the ReLU.
            below_slope = Relaxation.within(below_min, below_max).upper_slope
            _, above_slope, above_offset = Relaxation.within(above_min, above_max)
        else:
            # The lower function becomes 0. The upper one becomes a constant if it may be negative.
            above_slope = (above_min >= 0).double()
            below_slope, above_offset = torch.zeros_like(above_slope), (1 - above_slope) * pre_upper
        below *= torch.where(is_unstable, below_slope, is_active.double())[:, None]
        above *= torch.where(is_unstable, above_slope, is_active.double())[:, None]
        above[:, 0] += is_unstable * above_offset
        centres.append((above + below) / 2)
        radii.append((above - below) / 2)
    return LinearBounds(below[:, 1:].transpose(1, 2), below[:, 0] - problem.constraint_slack)


def back_substitute(
    network: Network,
    coefficients: dict[int, Tensor],
    offsets: Tensor,
    relaxation_of: Callable[[int], Relaxation],
    errors: Tensor,
    pre_coefficients: Sequence[Tensor] = (),
    relu_coefficients: Tensor | None = None,
) -> LinearBounds:
    """Return `[count]` linear lower bounds on `offsets + sum(coefficients[s] @ source s)`.

    From the last layer to the first, each ReLU's output is replaced by its lower line if its
    coefficient is positive, and by its upper line otherwise. Each pre-activation is then replaced
    by its layer's affine map, less the worst that its rounding error can do. The caller must
    still subtract `Problem.slack`, the allowance for the solver's own rounding.

    Args:
        network: The network. Source 0 is its input, and source n + 1 is layer n's ReLU outputs.
        coefficients: `[count, source size]`, by source. The dict and its tensors are overwritten.
        offsets: `[count]`.
        relaxation_of: Returns a layer's relaxation, with fields of `[count or 1, size]`.
        errors: `[count or 1, neurons + rows]`: the model's rounding errors, as in `Boxes`.
        pre_coefficients: More terms of the sum: `[count, size]` on each layer's pre-activations.
        relu_coefficients: `[count, neurons]`. It is filled with each ReLU output's coefficient.
    """
    for number in reversed(range(len(pre_coefficients) or max(coefficients))):
        layer, span = network.layers[number], network.spans[number]
        if (on_outputs := coefficients.pop(number + 1, None)) is None:
            if not pre_coefficients:
                continue
            on_outputs = torch.zeros_like(pre_coefficients[number])
        if relu_coefficients is not None:
            relu_coefficients[:, span] = on_outputs
        # This is the solver's hottest loop, so it reuses the memory of `on_outputs` and `negative`.
        lower_slope, upper_slope, upper_offset = relaxation_of(number)
        negative = on_outputs.clamp(max=0)
        on_inputs = on_outputs.sub_(negative).mul_(lower_slope).addcmul_(negative, upper_slope)
        if pre_coefficients:
            on_inputs += pre_coefficients[number]
        offsets = negative.mul_(upper_offset).sum(1).add_(offsets).addmv_(on_inputs, layer.bias)
        magnitudes = torch.abs(on_inputs, out=negative)
        if len(errors) == 1:
            offsets -= magnitudes @ errors[0, span]
        else:
            offsets -= magnitudes.mul_(errors[:, span]).sum(1)
        for source, matrix in layer.weights.items():
            part = matrix.backward(on_inputs)
            if source in coefficients:
                part += coefficients[source]
            coefficients[source] = part
    if 0 not in coefficients:  # The sum does not depend on the input.
        return LinearBounds(offsets.new_zeros((len(offsets), network.input_size)), offsets)
    return LinearBounds(coefficients[0], offsets)


def bound_values(
    problem: Problem,
    boxes: Boxes,
    relaxations: Sequence[Relaxation],
    number: int,
    box_ids: Tensor,
    units: Tensor,
    signs: Tensor,
) -> LinearBounds:
    """Return `[count]` linear lower bounds on some values of layer `number` (-1 for the outputs).

    Bound i is on `signs[i]` times the layer's value `units[i]`, in the box `box_ids[i]`. So a sign
    of -1 gives an upper bound, negated. `relaxations` are those of the earlier layers. The caller
    must still subtract `Problem.slack`, the allowance for the solver's own rounding.
    """
    layer = problem.network.layers[number]

    def relaxation_of(earlier: int) -> Relaxation:
        if len(boxes) == 1:
            return relaxations[earlier]
        return Relaxation(*(tensor.index_select(0, box_ids) for tensor in relaxations[earlier]))

    problem.tick()
    coefficients = {
        source: matrix.rows(units).mul_(signs[:, None]) for source, matrix in layer.weights.items()
    }
    start = problem.network.span(number).start
    offsets = signs * layer.bias[units] - boxes.errors[box_ids, start + units]
    # Neighbouring boxes have much the same errors, and using their maximum for all is far cheaper.
    first, last = map(int, box_ids.aminmax()) if len(box_ids) else (0, 0)
    errors = boxes.errors[first : last + 1].amax(0, keepdim=True)
    return back_substitute(problem.network, coefficients, offsets, relaxation_of, errors)


def bound_neurons(
    problem: Problem, boxes: Boxes, forward: ForwardPass, depth: int, substitutes: bool = True
) -> list[Relaxation]:
    """Tighten the bounds on the first `depth` layers of ReLUs, and return their relaxations.

    Each layer is first bounded by intervals. Only the neurons that may then be unstable, or that
    enter a maximum, are substituted back, since the others' relaxations are exact already. Without
    `substitutes` none are, and there are no relaxations.
    """
    network = problem.network
    relaxations: list[Relaxation] = []
    is_pooled = torch.zeros(network.neuron_count, dtype=torch.bool)
    for pool in network.pools.values():
        is_pooled[pool] = True
    for number, span in enumerate(network.spans[:depth]):
        _tighten(problem, boxes, span, *forward.interval(number))
        lower, upper = boxes.pre_lower[:, span], boxes.pre_upper[:, span]
        if (candidates := network.pools.get(number)) is not None:
            lower.copy_(boxes.pre_lower[:, candidates].amax(1).relu())
            upper.copy_(boxes.pre_upper[:, candidates].amax(1).relu())
        if not substitutes:
            continue
        if number > 0 or boxes.hold_balls:  # In a whole box, the first intervals are exact.
            _tighten_backward(problem, boxes, relaxations, number, is_pooled[span])
        relaxations.append(Relaxation.within(lower, upper))
        if candidates is not None:
            boxes.is_capped[:, span] = _is_better_capped(problem, boxes, relaxations, number)
            relaxations[-1] = relaxations[-1].capped(boxes.is_capped[:, span].double(), upper)
    return relaxations


def backward(problem: Problem, boxes: Boxes) -> LinearBounds:
    """Bound the neurons, and then the outputs, by back-substitution."""
    network, forward = problem.network, ForwardPass(problem, boxes)
    relaxations = bound_neurons(problem, boxes, forward, len(network.spans))
    forward.errors(len(network.spans))  # This stores the outputs' errors in the boxes.
    rows, parts = len(network.layers[-1]), []
    for pairs in torch.arange(len(boxes) * rows).split(block_rows(network)):
        box_ids, units, signs = pairs // rows, pairs % rows, torch.ones(len(pairs)).double()
        parts.append(bound_values(problem, boxes, relaxations, -1, box_ids, units, signs))
    bounds = LinearBounds.concatenate(parts).map(lambda tensor: tensor.unflatten(0, (-1, rows)))
    return LinearBounds(bounds.slopes, bounds.offsets - problem.constraint_slack)


def _tighten_backward(
    problem: Problem,
    boxes: Boxes,
    relaxations: Sequence[Relaxation],
    number: int,
    is_pooled: Tensor,
) -> None:
    """Tighten the bounds on layer `number` in place, by back-substitution.

    Only the neurons that may be positive are bounded, and of those only the unstable ones and those
    that `is_pooled` marks as entering a max-pool.
    """
    span, block = problem.network.spans[number], block_rows(problem.network)
    lower, upper = boxes.pre_lower[:, span], boxes.pre_upper[:, span]
    # Each neuron's bound that is nearer to 0 is tightened first. If the neuron then proves stable,
    # the other bound is not needed. A sign of 1 stands for the lower bound, and -1 for the upper.
    nearer = torch.where(-lower < upper, 1.0, -1.0).double()
    for sides in (nearer, -nearer):
        box_ids, units = chosen = (((lower < 0) | is_pooled) & (upper > 0)).nonzero(as_tuple=True)
        signs = sides[chosen]
        minima = torch.empty_like(signs)
        for start in range(0, len(signs), block):
            part = slice(start, start + block)
            ids = box_ids[part]
            bounds = bound_values(
                problem, boxes, relaxations, number, ids, units[part], signs[part]
            )
            minima[part] = boxes.least(bounds, ids)
        minima -= problem.slack[span][units]
        lower[chosen] = lower[chosen].maximum(minima.where(signs > 0, -torch.inf))
        upper[chosen] = upper[chosen].minimum(-minima.where(signs < 0, -torch.inf))


def _is_better_capped(
    problem: Problem, boxes: Boxes, relaxations: Sequence[Relaxation], number: int
) -> Tensor:
    """Return `[boxes, size]` bool: whether a constant bounds each max-pool output above better.

    A maximum is built from several ReLUs, whose relaxations may all be at their loosest at once.
    The linear upper bound then lies mostly above the constant `pre_upper`. The two are compared at
    the centre of the box.
    """
    upper = boxes.pre_upper[:, problem.network.spans[number]]
    result = torch.zeros_like(upper, dtype=torch.bool)
    for pairs in (upper > 0).nonzero().split(block_rows(problem.network)):
        box_ids, units = pairs.unbind(1)
        signs = -torch.ones(len(pairs), dtype=torch.float64)
        negated = bound_values(problem, boxes, relaxations, number, box_ids, units, signs)
        centres = (boxes.lower + boxes.upper)[box_ids] / 2
        result[box_ids, units] = -negated.minimum(centres, centres) > upper[box_ids, units]
    return result


def constraint_bounds(network: Network, prop: Property, tick: Callable[[], None]) -> Tensor:
    """Return a lower bound on each of a property's constraints over its box, without branching.

    The result is `[rows]`, and bounds `prop.weights @ outputs + prop.offsets`.
    """
    problem, (lower, upper) = Problem.of(network, prop, tick), prop.covered_box
    root = Boxes.of(lower[None], upper[None], problem.network)
    return backward(problem, root).minimum(lower, upper)[0]


Method = Callable[[Problem, Boxes], LinearBounds]
METHODS: dict[str, Method] = {
    "interval": interval,
    "symbolic": partial(_symbolic, is_relaxed=False),
    "relaxed": partial(_symbolic, is_relaxed=True),
    "backward": backward,
}
