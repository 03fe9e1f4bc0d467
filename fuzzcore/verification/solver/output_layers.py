"""A last sigmoid, softmax or threshold, which the solver's network leaves out.

In exact arithmetic each keeps the order of the logits. In float32 it makes ties between logits that
are close together, or that lie where it saturates. A proof must rule those out too.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import product

import torch
from torch import Tensor

from fuzzcore.errors import InputError
from fuzzcore.target.outputs import BinaryThreshold
from fuzzcore.verification.network.layers import Network
from fuzzcore.verification.network.rounding import UNBOUNDED, UNIT
from fuzzcore.verification.solver.bounds import row_bounds
from fuzzcore.verification.solver.problem import Property

_UNIT = UNIT[torch.float32]
#: The absolute error of a computed sigmoid. Runtimes approximate it, so no relative bound holds.
SIGMOID_ERROR = 8 * _UNIT
#: Beyond this logit, the order of two sigmoids is not relied on.
_SIGMOID_RANGE = 11.0
#: Further below the largest logit, a softmax may underflow. Within this range, the rounding of the
#: difference, of the exponential and of the quotient cannot close the gap.
_SOFTMAX_RANGE, SOFTMAX_GAP = 64.0, 512 * _UNIT
_MOST_VARIANTS = 64

#: The weights of a row, and then its offset.
_Row = tuple[float, ...]


def as_two_logits(cut: BinaryThreshold, ending: str | None) -> tuple[Tensor, Tensor]:
    """The weights and offsets that `BinaryThreshold.scores` has, up to the order of the two."""
    level = torch.tensor(cut.threshold, dtype=torch.float64)
    if ending and not (ending == "sigmoid" and 0 < cut.threshold < 1):
        raise InputError(
            f"the model's single output, from {ending}, never crosses {cut.threshold:g}.",
            "Pass another --threshold.",
        )
    return level.new_tensor([[0], [1]]), torch.stack(
        [0 * level, -level.logit() if ending else -level]
    )


def with_ties(
    claim: Property,
    network: Network,
    ending: str | None,
    cut: BinaryThreshold | None,
    tick: Callable[[], None],
) -> Property:
    """A property of the network's logits that fails wherever the model's outputs may fail."""
    if cut:
        gap = claim.weights[:, 1].abs() * _gap_at(cut, ending)
        # Subtracting the threshold rounds the second logit, by a share of its value.
        return replace(claim, offsets=claim.offsets - gap - 2 * _UNIT * claim.offsets.abs())
    if not ending:
        return claim
    pairs = list(
        zip(claim.weights.argmax(1).tolist(), claim.weights.argmin(1).tolist(), strict=True)
    )
    clauses = [sorted({pairs[row] for row in clause}) for clause in claim.clauses.tolist()]
    units = torch.eye(claim.weights.shape[1], dtype=torch.float64)

    def least(weights: Tensor) -> list[float]:
        asked = replace(claim, weights=weights, offsets=weights.new_zeros(len(weights)))
        return row_bounds(network, asked, tick).nan_to_num(-UNBOUNDED).tolist()

    causes = (_sigmoid_ties if ending == "sigmoid" else _softmax_ties)(clauses, units, least)
    variants: list[tuple[_Row, ...]] = []
    for clause in clauses:
        choices = sorted((causes[pair] for pair in clause), key=len)
        # A clause with fewer rows holds in more places, so leaving rows out is sound.
        while len(choices) > 1 and math.prod(map(len, choices)) > _MOST_VARIANTS:
            choices.pop()
        variants += product(*choices)
    return _with_clauses(claim, list(dict.fromkeys(variants)))


def _gap_at(cut: BinaryThreshold, ending: str | None) -> float:
    """How near to the threshold the network's output may get either class."""
    # A probability and its threshold are compared as logits, which are rounded again.
    roundings = 16 - 8 * math.log(cut.threshold) if cut.is_probability else 2
    gap = abs(cut.threshold) * _UNIT * roundings
    if not ending:
        return gap
    shares = cut.threshold + (gap + SIGMOID_ERROR) * torch.tensor([-1, 0, 1], dtype=torch.float64)
    return min(UNBOUNDED, float(shares.clamp(0, 1).logit().diff().max()))


_Clauses = Sequence[Sequence[tuple[int, int]]]
#: For outputs a and b, rows of which one is at most 0 wherever the model may give a <= b.
_Causes = dict[tuple[int, int], list[_Row]]


def _row(weights: Tensor, offset: float) -> _Row:
    return *weights.tolist(), offset


def _sigmoid_ties(
    clauses: _Clauses, units: Tensor, least: Callable[[Tensor], list[float]]
) -> _Causes:
    """If b stays below t and a above -t, the two sigmoids differ least where b is t."""
    bounds, causes = least(torch.cat([units, -units])), {}
    for a, b in (pair for clause in clauses for pair in clause):
        reaches = [(-bounds[a], units[a]), (-bounds[len(units) + b], -units[b])]
        edge = min(_SIGMOID_RANGE, max(0, *(reach for reach, _ in reaches)))
        share = 1 / (1 + math.exp(-edge)) + 2 * SIGMOID_ERROR
        causes[a, b] = [_row(units[a] - units[b], edge - math.log(share / (1 - share)))]
        causes[a, b] += [_row(weights, edge) for reach, weights in reaches if reach > edge]
    return causes


def _softmax_ties(
    clauses: _Clauses, units: Tensor, least: Callable[[Tensor], list[float]]
) -> _Causes:
    pairs = {pair for clause in clauses for pair in clause}
    # Where a <= c fails the property by itself, a cannot lie far below c unnoticed.
    alone = {clause[0] for clause in clauses if len(clause) == 1}
    far = sorted({(a, c) for a, _ in pairs for c in range(len(units)) if c != a} - alone)
    bounds = least(torch.stack([units[a] - units[c] for a, c in far])) if far else []
    far = [pair for pair, bound in zip(far, bounds, strict=True) if bound <= -_SOFTMAX_RANGE]
    return {
        (a, b): [_row(units[a] - units[b], -SOFTMAX_GAP)]
        + [_row(units[a] - units[c], _SOFTMAX_RANGE) for own, c in far if own == a and c != b]
        for a, b in pairs
    }


def _with_clauses(claim: Property, clauses: Sequence[Sequence[_Row]]) -> Property:
    numbers = {row: n for n, row in enumerate(dict.fromkeys(r for each in clauses for r in each))}
    rows, width = torch.tensor(list(numbers), dtype=torch.float64), max(map(len, clauses))
    table = [[numbers[clause[n % len(clause)]] for n in range(width)] for clause in clauses]
    return replace(claim, weights=rows[:, :-1], offsets=rows[:, -1], clauses=torch.tensor(table))
