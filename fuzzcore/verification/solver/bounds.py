"""Four ways to bound a network over boxes. Each tightens the boxes' bounds on neurons, and returns
`[boxes, rows]` planes that lie below the outputs. All of these hold for the values that the model
computes, with its rounding.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import zip_longest
from typing import NamedTuple

import torch
from torch import Tensor

from fuzzcore.verification.network.layers import Network
from fuzzcore.verification.network.rounding import Enclosure, Meter
from fuzzcore.verification.solver.problem import Boxes, Planes, Problem, Property

#: The values in one temporary tensor: few enough for the cache, and enough to share a call's cost.
_BLOCK_VALUES, _FEWEST_ROWS = 2**17, 64
_MOST_SYMBOLIC_VALUES = 2**27


class Lines(NamedTuple):
    """Between a neuron's bounds: `below * z <= relu(z) <= above * z + lift`."""

    below: Tensor
    above: Tensor
    lift: Tensor

    @classmethod
    def within(cls, lows: Tensor, highs: Tensor) -> "Lines":
        """The line below is the one that leaves the smaller area."""
        depths, tops = lows.clamp(max=0).neg_(), highs.clamp(min=0)
        above = tops / (tops + depths).clamp_(min=1e-300)
        return cls((above > 0.5).double(), above, above * depths)

    def capped(self, shares: Tensor, highs: Tensor) -> "Lines":
        """With these shares of the lines above given to the level lines at `highs`."""
        kept = 1 - shares
        return Lines(self.below, self.above * kept, self.lift * kept + shares * highs.relu())


def _tighten(problem: Problem, boxes: Boxes, span: slice, lows: Tensor, highs: Tensor) -> None:
    boxes.lows[:, span].clamp_(min=lows - problem.slack[span])
    boxes.highs[:, span].clamp_(max=highs + problem.slack[span])


class _Errors:
    """Fills in the boxes' errors, layer by layer, as the bounds on earlier layers become known."""

    def __init__(self, network: Network, boxes: Boxes) -> None:
        def source(number: int) -> Enclosure:
            if not number:
                return Enclosure(boxes.lower, boxes.upper)
            span = network.spans[number - 1]
            return Enclosure(boxes.lows[:, span].relu(), boxes.highs[:, span].relu())

        self._network, self._boxes = network, boxes
        self._meter = Meter(network.tape, len(boxes), source) if network.tape else None

    def of(self, number: int) -> Tensor:
        stored = self._boxes.errors[:, self._network.span(number)]
        errors = self._meter.errors(number) if self._meter else None
        return stored if errors is None else stored.copy_(errors)


class _Intervals:
    """Of each source of the next layer."""

    def __init__(self, network: Network, boxes: Boxes) -> None:
        self.errors = _Errors(network, boxes)
        self._centres: list[Tensor] = []
        self._radii: list[Tensor] = []
        self._add(boxes.lower, boxes.upper)

    def _add(self, lows: Tensor, highs: Tensor) -> None:
        self._centres.append((highs + lows) / 2)
        self._radii.append((highs - lows) / 2)

    def add_relus(self, boxes: Boxes, span: slice) -> None:
        self._add(boxes.lows[:, span].relu(), boxes.highs[:, span].relu())

    def through(self, network: Network, number: int) -> tuple[Tensor, Tensor]:
        layer = network.layers[number]
        centres, radii = layer(self._centres), layer.linear(self._radii, absolute=True)
        radii += self.errors.of(number)
        return centres - radii, centres + radii


def interval(problem: Problem, boxes: Boxes) -> Planes:
    network, known = problem.network, _Intervals(problem.network, boxes)
    for number, span in enumerate(network.spans):
        _tighten(problem, boxes, span, *known.through(network, number))
        known.add_relus(boxes, span)
    lows = known.through(network, len(network.spans))[0] - problem.row_slack
    return Planes(lows.new_zeros((*lows.shape, network.inputs)), lows)


def _symbolic(problem: Problem, boxes: Boxes, is_relaxed: bool) -> Planes:
    """Each value lies between two planes, as `[boxes, 1 + inputs, size]`: heights, then slopes."""
    network, count = problem.network, len(boxes)
    if count * network.inputs * max(map(len, network.layers)) > _MOST_SYMBOLIC_VALUES:
        raise MemoryError
    ones = boxes.lower.new_ones((count, 1))
    lower, upper = (torch.cat([ones, end], 1)[:, :, None] for end in (boxes.lower, boxes.upper))

    def extremes(planes: Tensor) -> tuple[Tensor, Tensor]:
        ends = planes * lower, planes * upper
        return torch.minimum(*ends).sum(1), torch.maximum(*ends).sum(1)

    first = torch.eye(1 + network.inputs, dtype=torch.float64)[:, 1:].expand(count, -1, -1)
    middles, gaps = [first], [torch.zeros_like(first)]
    errors = _Errors(network, boxes)
    for number, (layer, span) in enumerate(zip_longest(network.layers, network.spans)):
        problem.tick()
        middle, gap = layer.linear(middles), layer.linear(gaps, absolute=True)
        middle[:, 0] += layer.bias
        gap[:, 0] += errors.of(number)
        below, above = middle - gap, middle + gap
        if span is None:
            break
        (least, most_below), (least_above, most) = extremes(below), extremes(above)
        _tighten(problem, boxes, span, least, most)
        lows, highs = boxes.lows[:, span], boxes.highs[:, span]
        is_on, is_unstable = (lows >= 0) & (highs > 0), (lows < 0) & (highs > 0)
        if is_relaxed:  # each plane has its own range, and so its own line
            under, over = Lines.within(least, most_below), Lines.within(least_above, most)
            slopes, lift = (under.above, over.above), over.lift
        else:  # a plane that changes its sign gives way to a constant
            stays = (least_above >= 0).double()
            slopes, lift = (0 * stays, stays), (1 - stays) * highs
        for planes, slope in zip((below, above), slopes, strict=True):
            planes *= torch.where(is_unstable, slope, is_on.double())[:, None]
        above[:, 0] += is_unstable * lift
        middles.append((above + below) / 2)
        gaps.append((above - below) / 2)
    return Planes(below[:, 1:].transpose(1, 2), below[:, 0] - problem.row_slack)


def substitute(
    network: Network,
    waiting: dict[int, Tensor],
    heights: Tensor,
    lines: Callable[[int], Lines],
    errors: Tensor,
    pulls: Sequence[Tensor] = (),
    seen: dict[int, Tensor] | None = None,
) -> Planes:
    """Planes below `heights` plus the coefficients that are `waiting`, by source.

    `errors` are those of `Boxes`, with a row for each plane or one for all.
    `pulls` are more coefficients, on what enters each layer of ReLUs. Those that reach the ReLUs'
    outputs are left in `seen`. The tensors in `waiting` are overwritten.
    """
    for number in reversed(range(len(pulls) or max(waiting))):
        if (outer := waiting.pop(number + 1, None)) is None:
            if not pulls:
                continue
            outer = torch.zeros_like(pulls[number])
        below, above, lift = lines(number)
        negative = outer.clamp(max=0)
        if seen is not None:
            seen[number] = outer.clone()
        inner = outer.sub_(negative).mul_(below).addcmul_(negative, above)
        if pulls:
            inner += pulls[number]
        layer = network.layers[number]
        heights = negative.mul_(lift).sum(1).add_(heights).addmv_(inner, layer.bias)
        sizes, own = torch.abs(inner, out=negative), errors[:, network.spans[number]]
        heights -= sizes @ own[0] if len(own) == 1 else sizes.mul_(own).sum(1)
        for source, matrix in layer.terms.items():
            part = matrix.back(inner)
            waiting[source] = part.add_(waiting[source]) if source in waiting else part
    slopes = waiting.get(0)
    is_flat = slopes is None
    return Planes(heights.new_zeros((len(heights), network.inputs)) if is_flat else slopes, heights)  # type: ignore[arg-type]


def planes_below(
    problem: Problem,
    boxes: Boxes,
    lines: Sequence[Lines],
    number: int,
    owners: Tensor,
    neurons: Tensor,
    signs: Tensor,
) -> Planes:
    """Below `signs` times these values of a layer, each in the box that owns it."""
    layer = problem.network.layers[number]

    def own_lines(before: int) -> Lines:
        if len(lines[before].lift) == 1:
            return lines[before]
        return Lines(*(tensor.index_select(0, owners) for tensor in lines[before]))

    problem.tick()
    waiting = {n: matrix.rows(neurons).mul_(signs[:, None]) for n, matrix in layer.terms.items()}
    start = problem.network.span(number).start
    heights = signs * layer.bias[neurons] - boxes.errors[owners, start + neurons]
    # Neighbouring boxes have much the same errors, and one row for all of them is far cheaper.
    first, last = map(int, owners.aminmax()) if len(owners) else (0, 0)
    errors = boxes.errors[first : last + 1].amax(0, True)
    return substitute(problem.network, waiting, heights, own_lines, errors)


def worth_splitting(problem: Problem, boxes: Boxes, lifts: Tensor) -> Tensor:
    """`[boxes, neurons]` bool: the ReLUs whose relaxation is looser than their rounding."""
    return lifts > (4 * problem.slack + boxes.errors)[:, : lifts.shape[1]]


def rows_at_once(network: Network) -> int:
    return max(_FEWEST_ROWS, _BLOCK_VALUES // max(network.inputs, *map(len, network.layers)))


def _are_better_capped(
    problem: Problem, boxes: Boxes, lines: Sequence[Lines], number: int
) -> Tensor:
    """For a layer of maxima. The ReLUs that make one up may all be at their loosest at once, so
    that the plane above it lies mostly above its own bound.
    """
    highs = boxes.highs[:, problem.network.spans[number]]
    owners, neurons = (highs > 0).nonzero(as_tuple=True)
    down = -torch.ones(len(owners), dtype=torch.float64)
    result = torch.zeros_like(highs, dtype=torch.bool)
    for part in torch.arange(len(owners)).split(rows_at_once(problem.network)):
        own = owners[part], neurons[part]
        planes = planes_below(problem, boxes, lines, number, *own, down[part])
        middles = (boxes.lower + boxes.upper)[own[0]] / 2
        result[own] = -planes.least(middles, middles) > highs[own]
    return result


def backward(problem: Problem, boxes: Boxes) -> Planes:
    """Only neurons whose sign is open are substituted back: the others' lines are exact."""
    network, known, lines = problem.network, _Intervals(problem.network, boxes), list[Lines]()
    block, is_pooled = rows_at_once(network), torch.zeros(network.neurons, dtype=torch.bool)
    for pool in network.pools.values():
        is_pooled[pool] = True
    for number, span in enumerate(network.spans):
        _tighten(problem, boxes, span, *known.through(network, number))
        lows, highs = boxes.lows[:, span], boxes.highs[:, span]
        if (candidates := network.pools.get(number)) is not None:
            lows.copy_(boxes.lows[:, candidates].amax(1).relu())
            highs.copy_(boxes.highs[:, candidates].amax(1).relu())
        # The nearer bound goes first: if it settles the sign, the other is not needed.
        for is_nearer in (True, False) if number else ():
            is_wanted = ((lows < 0) | is_pooled[span]) & (highs > 0)
            owners, neurons = is_wanted.nonzero(as_tuple=True)
            if is_nearer:
                nearer = torch.where(-lows < highs, 1.0, -1.0).double()
            signs = nearer[owners, neurons] * (1 if is_nearer else -1)
            least = torch.empty_like(signs)
            for start in range(0, len(owners), block):
                part = slice(start, start + block)
                planes = planes_below(
                    problem, boxes, lines, number, owners[part], neurons[part], signs[part]
                )
                least[part] = planes.least(boxes.lower[owners[part]], boxes.upper[owners[part]])
            least -= problem.slack[span][neurons]
            places = owners, neurons
            lows[places] = lows[places].maximum(least.where(signs > 0, -torch.inf))
            highs[places] = highs[places].minimum(-least.where(signs < 0, -torch.inf))
        known.add_relus(boxes, span)
        lines.append(Lines.within(lows, highs))
        if candidates is not None:
            boxes.caps[:, span] = _are_better_capped(problem, boxes, lines, number)
            lines[-1] = lines[-1].capped(boxes.caps[:, span].double(), highs)
    rows, parts = known.errors.of(len(network.spans)).shape[1], []
    for pairs in torch.arange(len(boxes) * rows).split(block):
        ones = torch.ones(len(pairs), dtype=torch.float64)
        parts.append(planes_below(problem, boxes, lines, -1, pairs // rows, pairs % rows, ones))
    planes = Planes.joined(parts).map(lambda tensor: tensor.unflatten(0, (-1, rows)))
    return Planes(planes.slopes, planes.heights - problem.row_slack)


def row_bounds(network: Network, claim: Property, tick: Callable[[], None]) -> Tensor:
    """`[rows]`: a lower bound on each of the property's rows over its whole box."""
    problem, (lower, upper) = Problem.of(network, claim, tick), claim.covered
    root = Boxes.around(lower[None], upper[None], problem.network)
    return backward(problem, root).least(lower, upper)[0]


Method = Callable[[Problem, Boxes], Planes]
METHODS: dict[str, Method] = {
    "interval": interval,
    "symbolic": partial(_symbolic, is_relaxed=False),
    "relaxed": partial(_symbolic, is_relaxed=True),
    "backward": backward,
}
