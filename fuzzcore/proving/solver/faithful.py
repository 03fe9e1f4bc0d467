"""Comparing the traced network with the real model, across a property's box."""

import torch
from torch import Tensor

from fuzzcore.errors import InputError
from fuzzcore.proving.network.layers import Network
from fuzzcore.proving.network.rounding import UNBOUNDED, UNIT, Enclosure, Meter
from fuzzcore.proving.network.tracing import SUPPORTED, Traced, uncut
from fuzzcore.proving.solver.bounds import row_bounds
from fuzzcore.proving.solver.endings import SIGMOID_ERROR, SOFTMAX_GAP
from fuzzcore.proving.solver.problem import Property
from fuzzcore.target.target import Target

#: So many of the inputs are also run without a batch.
_RUN_ALONE = 1
#: So many of the largest differences get a cheap bound on their error, and so many a full one.
_BOUNDED, _FULLY_BOUNDED = 16, 2
#: The last layer's rounding is cheap to bound. The earlier layers explain a few times as much.
_LAST_LAYERS = 8


def points_in(claim: Property, count: int) -> Tensor:
    """`[count, inputs]` float32 values: corners of the box, and points on its faces and inside."""
    rng = torch.Generator().manual_seed(0)
    shares = torch.rand((count, len(claim.lower)), generator=rng, dtype=torch.float64)
    shares[0::3].round_()
    shares[1::3] = (3 * shares[1::3] - 1).clamp(0, 1)
    shares[-2], shares[-1] = 0, 1
    return claim.lower.lerp(claim.upper, shares).float().double()


def require_faithful(
    target: Target, shape: tuple[int, ...], traced: Traced, points: Tensor
) -> None:
    """Refuse a model whose answers lie further from the network's than rounding explains."""
    fed = points.to(target.feed.device, torch.float32).view(-1, *shape)
    with uncut(target):
        parts = [target(fed), *(target(row[None]) for row in fed[-_RUN_ALONE:])]
    points = torch.cat([points, points[-_RUN_ALONE:]])
    logits = traced.network(points)
    if any(part.shape[1] != logits.shape[1] for part in parts):
        raise _unfaithful()
    answers = torch.cat(parts).cpu().double()
    sizes = UNIT[torch.float32] * logits.abs().amax(1, True).expand_as(logits)
    worst = _excess(traced.ending, logits, sizes, answers).argsort(descending=True)[:_BOUNDED]
    points, logits, answers = points[worst], logits[worst], answers[worst]
    errors = _last_errors(traced.network, points)
    excess = _excess(traced.ending, logits, _LAST_LAYERS * errors, answers)
    for row in excess.argsort(descending=True)[:_FULLY_BOUNDED].tolist():
        if excess[row] > 1:
            full = _full_errors(traced.network, points[row], logits[row])
            if _excess(traced.ending, logits[row, None], full[None], answers[row, None]) > 1:
                raise _unfaithful()


def _last_errors(network: Network, points: Tensor) -> Tensor:
    assert network.tape
    sources = [points]
    for layer in network.layers[:-1]:
        sources.append(layer(sources).relu_())
    meter = Meter(network.tape, len(points), lambda n: Enclosure(sources[n], sources[n]))
    errors = meter.errors(len(network.spans))
    assert errors is not None
    return errors


def _full_errors(network: Network, point: Tensor, logits: Tensor) -> Tensor:
    units = torch.eye(len(logits), dtype=torch.float64)
    rows = torch.cat([units, -units])
    claim = Property(point, point, rows, -rows @ logits, torch.arange(len(rows))[:, None])
    return -row_bounds(network, claim, lambda: None).view(2, -1).amin(0)


def _excess(ending: str | None, logits: Tensor, errors: Tensor, answers: Tensor) -> Tensor:
    """`[points]`: the largest difference, as a multiple of what these errors allow."""
    unit = UNIT[torch.float32]
    expected, allowed = logits, errors
    if ending == "sigmoid":
        expected, allowed = logits.sigmoid(), errors / 4 + SIGMOID_ERROR
    elif ending:
        expected = logits.log_softmax(1)
        allowed = 2 * errors.amax(1, True) + SOFTMAX_GAP + unit * (logits.shape[1] - 4 * expected)
        if ending == "softmax":
            expected = expected.exp()
            allowed = expected * allowed.clamp(max=200).expm1() + unit**2
    ratios = (answers - expected).abs() / (allowed + torch.finfo(torch.float32).tiny)
    # Where the model may overflow, any answer is possible and nothing will be proved.
    return ratios.nan_to_num(torch.inf).amax(1).masked_fill_(errors.amax(1) >= UNBOUNDED / 2, 0)


def _unfaithful() -> InputError:
    return InputError(
        "the model answers otherwise than the layers that were seen in it, so a proof about "
        "those would not cover it.",
        "It may be random, depend on its batch, or compute outside torch. " + SUPPORTED,
    )
