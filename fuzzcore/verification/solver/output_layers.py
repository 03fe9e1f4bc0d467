"""Allows for a final sigmoid, softmax or threshold, which the traced network leaves out.

In exact arithmetic, each of these keeps the order of the logits, so a property of that order can be
verified on the logits alone. In float32, each makes ties: between logits that are close together,
or that lie where the function saturates. A tie can change the predicted class, so a proof must rule
ties out too. `solver` therefore bounds the wider property from `widen_for_ties`, although it
searches for a counterexample to the original one.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import product

import torch
from torch import Tensor

from fuzzcore.errors import InputError
from fuzzcore.target.outputs import Threshold
from fuzzcore.verification.network.layers import Network
from fuzzcore.verification.network.rounding import UNBOUNDED, UNIT_ROUNDOFF
from fuzzcore.verification.solver.bounds import constraint_bounds
from fuzzcore.verification.solver.problem import Property, index_constraints

_UNIT = UNIT_ROUNDOFF[torch.float32]
#: The absolute error of a computed sigmoid. Runtimes approximate it, so no relative bound holds.
SIGMOID_ERROR = 8 * _UNIT
#: The order of two sigmoids is not relied on where both logits are beyond this, on the same side.
_SIGMOID_RANGE = 11.0
#: A softmax may underflow for a logit that lies further than this below the largest.
_SOFTMAX_RANGE = 64.0
#: Within `_SOFTMAX_RANGE`, logits that differ by this much keep their order. The rounding of the
#: subtraction, the exponential and the division cannot close the gap.
SOFTMAX_GAP = 512 * _UNIT
#: One clause of the property may turn into this many clauses of the wider property.
_MAX_VARIANTS = 64

#: One constraint, `weights @ logits + offset <= 0`, as its weights followed by its offset.
_Row = tuple[float, ...]
#: The pair (a, b) stands for the condition `output[a] <= output[b]`.
_Pair = tuple[int, int]
#: For each pair, constraints on the logits. Wherever the model may meet the pair's condition, at
#: least one of these constraints is met.
_Alternatives = dict[_Pair, list[_Row]]
#: Takes `[count, outputs]` weights, and returns lower bounds on `weights @ logits` over the box.
_LowerBounds = Callable[[Tensor], list[float]]


def as_two_logits(cut: Threshold, activation: str | None) -> tuple[Tensor, Tensor]:
    """Return `[2, 1]` weights and `[2]` offsets that turn a single output y into `(0, y - level)`.

    The level is the threshold, or its logit if the model ends in a sigmoid. These two logits are in
    the same order as those of `Threshold.scores`. Raise `InputError` if the output of `activation`
    can never cross the threshold.
    """
    if activation and not (activation == "sigmoid" and 0 < cut.threshold < 1):
        raise InputError(
            f"the model's single output, from {activation}, never crosses {cut.threshold:g}.",
            "Pass another --threshold.",
        )
    threshold = torch.tensor(cut.threshold, dtype=torch.float64)
    level = threshold.logit() if activation else threshold
    return level.new_tensor([[0], [1]]), torch.stack([0 * threshold, -level])


def widen_for_ties(
    prop: Property,
    network: Network,
    activation: str | None,
    cut: Threshold | None,
    tick: Callable[[], None],
) -> Property:
    """Return `prop` widened to count as failures the ties that the model's last step may make.

    The result is a property of the network's logits, and fails wherever the model's outputs may
    fail `prop`. With a final `activation`, each constraint of `prop` must only compare two outputs.
    """
    if cut:
        gap = prop.weights[:, 1].abs() * _threshold_gap(cut, activation)
        # Subtracting the threshold rounds the second logit, by a share of its value.
        return replace(prop, offsets=prop.offsets - gap - 2 * _UNIT * prop.offsets.abs())
    if not activation:
        return prop
    pairs = list(zip(prop.weights.argmax(1).tolist(), prop.weights.argmin(1).tolist(), strict=True))
    clauses = [sorted({pairs[row] for row in clause}) for clause in prop.clauses.tolist()]
    one_hot = torch.eye(prop.weights.shape[1], dtype=torch.float64)

    def lower_bounds(weights: Tensor) -> list[float]:
        query = replace(prop, weights=weights, offsets=weights.new_zeros(len(weights)))
        return constraint_bounds(network, query, tick).nan_to_num(-UNBOUNDED).tolist()

    find_ties = _sigmoid_ties if activation == "sigmoid" else _softmax_ties
    alternatives = find_ties(clauses, one_hot, lower_bounds)
    # A clause needs one alternative for each of its pairs. Each such choice is a new clause.
    variants: list[tuple[_Row, ...]] = []
    for clause in clauses:
        choices = sorted((alternatives[pair] for pair in clause), key=len)
        # A clause with fewer constraints is met in more places, so leaving some out is sound.
        while len(choices) > 1 and math.prod(map(len, choices)) > _MAX_VARIANTS:
            choices.pop()
        variants += product(*choices)
    rows, table = index_constraints(list(dict.fromkeys(variants)))
    matrix = torch.tensor(rows, dtype=torch.float64)
    return replace(prop, weights=matrix[:, :-1], offsets=matrix[:, -1], clauses=table)


def _threshold_gap(cut: Threshold, activation: str | None) -> float:
    """Return the distance from the threshold within which the network may give either class."""
    # A probability and its threshold are compared as logits, which are rounded again.
    roundings = 16 - 8 * math.log(cut.threshold) if cut.is_probability else 2
    gap = abs(cut.threshold) * _UNIT * roundings
    if not activation:
        return gap
    # Turn the gap between probabilities into one between logits, on whichever side it is wider.
    sides = torch.tensor([-1, 0, 1], dtype=torch.float64)
    probabilities = cut.threshold + (gap + SIGMOID_ERROR) * sides
    return min(UNBOUNDED, float(probabilities.clamp(0, 1).logit().diff().max()))


def _row(weights: Tensor, offset: float) -> _Row:
    return *weights.tolist(), offset


def _sigmoid_ties(
    clauses: Sequence[Sequence[_Pair]], one_hot: Tensor, lower_bounds: _LowerBounds
) -> _Alternatives:
    """Return the ways in which the model may compute `sigmoid(a) <= sigmoid(b)`, for logits a, b.

    While b stays below an edge t and a stays above -t, a given gap between the logits moves the
    sigmoids least where b is t. So either `a - b` is within the gap that outweighs both sigmoids'
    errors there, or `a <= -t`, or `b >= t`. The last two are left out if the box cannot reach them.
    """
    bounds, alternatives = lower_bounds(torch.cat([one_hot, -one_hot])), {}
    for a, b in (pair for clause in clauses for pair in clause):
        # How far below 0 logit a may be, and how far above 0 logit b may be.
        reaches = [(-bounds[a], one_hot[a]), (-bounds[len(one_hot) + b], -one_hot[b])]
        edge = min(_SIGMOID_RANGE, max(0, *(reach for reach, _ in reaches)))
        beyond = 1 / (1 + math.exp(-edge)) + 2 * SIGMOID_ERROR
        close = _row(one_hot[a] - one_hot[b], edge - math.log(beyond / (1 - beyond)))
        saturated = [_row(weights, edge) for reach, weights in reaches if reach > edge]
        alternatives[a, b] = [close, *saturated]
    return alternatives


def _softmax_ties(
    clauses: Sequence[Sequence[_Pair]], one_hot: Tensor, lower_bounds: _LowerBounds
) -> _Alternatives:
    """Return the ways in which the model's softmax of logit a may be at most that of logit b.

    Either `a - b` is within the gap, or a lies so far below a third logit c that it may underflow.
    """
    pairs = {pair for clause in clauses for pair in clause}
    # If `a <= c` is a clause by itself, the property fails already wherever a lies far below c.
    covered = {clause[0] for clause in clauses if len(clause) == 1}
    far = sorted({(a, c) for a, _ in pairs for c in range(len(one_hot)) if c != a} - covered)
    bounds = lower_bounds(torch.stack([one_hot[a] - one_hot[c] for a, c in far])) if far else []
    far = [pair for pair, bound in zip(far, bounds, strict=True) if bound <= -_SOFTMAX_RANGE]
    return {
        (a, b): [_row(one_hot[a] - one_hot[b], -SOFTMAX_GAP)]
        + [_row(one_hot[a] - one_hot[c], _SOFTMAX_RANGE) for low, c in far if low == a and c != b]
        for a, b in pairs
    }
