"""Making a back-substituted bound tighter by gradient ascent on its free multipliers.

Any multipliers give a sound bound, so the ascent needs no care: it only keeps the best.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from fuzzcore.verification.solver.bounds import Lines, substitute
from fuzzcore.verification.solver.problem import Batch, Boxes, Planes, Problem

_DECAY = 0.95
#: A line below a ReLU can be turned, so it costs the bound less than the line above.
_LOSS_BELOW = 0.1


@dataclass(frozen=True)
class Multipliers(Batch):
    #: `[rows]`: the clause that is to be ruled out.
    clauses: Tensor
    #: `[rows, neurons]`: 1 or -1 where a neuron is assumed to be on or off, and else 0.
    signs: Tensor
    #: `[rows, neurons]`: the slope of the line below each ReLU, and the price of each assumption.
    #: For a maximum, the slope is the share of its cap.
    slopes: Tensor
    prices: Tensor
    #: `[rows, width]`: how the clause's rows are mixed.
    shares: Tensor

    @classmethod
    def first(cls, problem: Problem, boxes: Boxes, clauses: Tensor) -> "Multipliers":
        slopes = Lines.within(boxes.lows, boxes.highs).below.where(~problem.maxima, boxes.caps)
        shares = slopes.new_ones((len(clauses), problem.clauses.shape[1]))
        signs = torch.zeros_like(slopes, dtype=torch.int8)
        return cls(clauses, signs, slopes, torch.zeros_like(slopes), shares / shares.shape[1])


class Ascent(NamedTuple):
    #: `[rows]`: above 0, the clause holds nowhere in the box.
    bounds: Tensor
    planes: Planes
    multipliers: Multipliers
    #: `[rows, neurons]`: what each neuron's relaxation costs the bound.
    losses: Tensor


class _Adam:
    def __init__(self, values: Tensor, rate: Tensor | float) -> None:
        self.values, self._rate = values.clone(), rate
        self._mean, self._square = torch.zeros_like(values), torch.zeros_like(values)

    def climb(self, gradient: Tensor, step: int) -> Tensor:
        self._mean.lerp_(gradient, max(0.3, 1 / (step + 1)))
        self._square.lerp_(gradient.square(), 1 / (step + 1))
        moves = self._mean / self._square.sqrt().add_(1e-30)
        return self.values.add_(moves.mul_(self._rate * _DECAY**step))


def ascend(
    problem: Problem, boxes: Boxes, start: Multipliers, steps: int, rate: float = 0.3
) -> Ascent:
    """`boxes` have a row for each of `start`, with bounds that agree with its signs."""
    network, rows = problem.network, problem.clauses[start.clauses]
    fixed, is_unstable = Lines.within(boxes.lows, boxes.highs), boxes.unstable
    signs, has_signs = start.signs.double(), bool(start.signs.any())
    slopes, shares = _Adam(start.slopes, rate), _Adam(start.shares, rate / 2)
    is_unstable, has_maxima = is_unstable & ~problem.maxima, bool(problem.maxima.any())
    prices: _Adam | None = None
    now, best = start, None
    for step in range(steps + 1):
        problem.tick()
        lines = fixed._replace(below=now.slopes.where(is_unstable, fixed.below))
        if has_maxima:
            lines = lines.capped(now.slopes * problem.maxima, boxes.highs)
        planes, outer = _bound(problem, boxes, lines, now, signs if has_signs else None)
        bounds = planes.least(boxes.lower, boxes.upper)
        latest = Ascent(bounds, planes, now, outer)
        best = latest if best is None else _better(latest, best)
        if step == steps or (best.bounds > 0).all():
            break
        corner = planes.lowest_corner(boxes.lower, boxes.upper)
        entering, outputs = _relaxed_values(problem, lines, corner, outer)
        gradient = outer.relu() * entering
        if has_maxima:
            gradient = gradient.where(~problem.maxima, (-outer).relu() * (entering - boxes.highs))
        changes = {"slopes": slopes.climb(gradient, step).clamp_(0, 1).clone()}
        if has_signs:
            prices = prices or _Adam(start.prices, rate / 2 * _sizes(network.spans, outer))
            changes["prices"] = prices.climb(-signs * entering, step).clamp_(min=0).clone()
        if rows.shape[1] > 1:
            values = outputs.gather(1, rows)
            mix = shares.climb(values - (values * now.shares).sum(1, True), step).clamp_(min=1e-9)
            changes["shares"] = mix.div_(mix.sum(1, True)).clone()
        now = Multipliers(**vars(now) | changes)
    assert best is not None
    outer = best.losses
    return best._replace(losses=(outer.abs() * torch.where(outer < 0, 1, _LOSS_BELOW)) * fixed.lift)


def _sizes(spans: list[slice], outer: Tensor) -> Tensor:
    """The scale of a price: that of the coefficients which it is to offset."""
    parts = [outer[:, span].abs() for span in spans]
    return torch.cat([part + part.mean(1, True) for part in parts], 1)


def _bound(
    problem: Problem, boxes: Boxes, lines: Lines, now: Multipliers, signs: Tensor | None
) -> tuple[Planes, Tensor]:
    """Planes below the mix of rows, and the coefficients on all ReLUs' outputs."""
    network, last = problem.network, problem.network.layers[-1]
    rows = problem.clauses[now.clauses]
    mix = now.shares.new_zeros((len(rows), len(last))).scatter_add_(1, rows, now.shares)
    heights, pulls = mix @ (last.bias - problem.row_slack), []
    heights -= (mix * boxes.errors[:, network.neurons :]).sum(1)
    if signs is not None:
        heights -= now.prices @ problem.slack[: network.neurons]
        pulls = list((-signs * now.prices).split([len(layer) for layer in network.layers[:-1]], 1))
    seen: dict[int, Tensor] = {}
    planes = substitute(
        network,
        {source: matrix.back(mix) for source, matrix in last.terms.items()},
        heights,
        lambda number: Lines(*(tensor[:, network.spans[number]] for tensor in lines)),
        boxes.errors,
        pulls,
        seen,
    )
    outer = torch.zeros_like(lines.lift)
    for number, coefficients in seen.items():
        outer[:, network.spans[number]] = coefficients
    return planes, outer


def _relaxed_values(
    problem: Problem, lines: Lines, inputs: Tensor, outer: Tensor
) -> tuple[Tensor, Tensor]:
    """What enters the ReLUs, and the outputs, with each ReLU on the line that the bound used.

    These are the bound's gradient.
    """
    is_above = outer < 0
    slopes, lifts = lines.above.where(is_above, lines.below), lines.lift * is_above
    sources, entering = [inputs], torch.empty_like(outer)
    for layer, span in zip(problem.network.layers, problem.network.spans, strict=False):
        entering[:, span] = values = layer(sources)
        sources.append(torch.addcmul(lifts[:, span], values, slopes[:, span]))
    return entering, problem.network.layers[-1](sources)


def _better(one: Ascent, other: Ascent) -> Ascent:
    wins = one.bounds > other.bounds

    def pick(ours: Tensor, theirs: Tensor) -> Tensor:
        return (
            ours
            if ours is theirs
            else ours.where(wins if ours.ndim == 1 else wins[:, None], theirs)
        )

    def pick_all(ours: Batch, theirs: Batch) -> list[Tensor]:
        return list(map(pick, vars(ours).values(), vars(theirs).values()))

    return Ascent(
        pick(one.bounds, other.bounds),
        Planes(*pick_all(one.planes, other.planes)),
        Multipliers(*pick_all(one.multipliers, other.multipliers)),
        pick(one.losses, other.losses),
    )
