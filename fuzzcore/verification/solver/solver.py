"""One property of one model, from the first search to the last branch."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor

from fuzzcore.errors import InputError
from fuzzcore.target.executor import Executor
from fuzzcore.target.layers import LayerMap
from fuzzcore.verification.network.layers import Network
from fuzzcore.verification.network.rounding import UNBOUNDED, UNIT, Enclosure, Meter
from fuzzcore.verification.network.tracing import SUPPORTED, Traced, trace, uncut
from fuzzcore.verification.solver.bounds import METHODS, row_bounds
from fuzzcore.verification.solver.falsify import Search
from fuzzcore.verification.solver.input_split import split_inputs
from fuzzcore.verification.solver.output_layers import (
    SIGMOID_ERROR,
    SOFTMAX_GAP,
    as_two_logits,
    with_ties,
)
from fuzzcore.verification.solver.problem import Boxes, Problem, Property
from fuzzcore.verification.solver.relu_split import split_neurons

#: With more inputs that vary, halving one of them gains too little.
_MOST_INPUTS_TO_SPLIT = 16
#: Splitting inputs closes in on an example by itself, and so needs fewer searches.
_ROUNDS_PER_SEARCH = {split_inputs: 16, split_neurons: 8}
#: The multiplications for one comparison with the real model, which bound its number of inputs.
_WORK_PER_CHECK, _MOST_CHECKED = 2**23, 256


class _TimeUp(BaseException):
    pass


@dataclass(frozen=True)
class Decision:
    verdict: Literal["sat", "unsat", "timeout", "unknown"]
    #: `[inputs]` in float64, for `sat`.
    example: Tensor | None = None


@dataclass
class Solver:
    target: Executor
    shape: tuple[int, ...]
    traced: Traced
    #: It gives the target's logits, up to a shift of them all where they follow a softmax.
    network: Network
    bounds: str = "backward"
    #: Called often. It may raise.
    tick: Callable[[], None] = lambda: None
    #: How many regions were bounded so far.
    regions: int = field(default=0, init=False)

    @classmethod
    def of(
        cls,
        target: Executor,
        shape: tuple[int, ...],
        claims: Sequence[Property],
        bounds: str | None,
    ) -> "Solver":
        """For properties like these."""
        examples = points_in(claims[0], 4)
        traced = trace(target, examples.to(target.feed.device, torch.float32).view(-1, *shape))
        network, cut = traced.network, target.outputs.cut
        keeps_order_only = traced.ending or (cut and cut.is_probability)
        if keeps_order_only and not all(claim.compares_only for claim in claims):
            raise InputError(
                f"the model ends in {traced.ending or 'a probability'}, so only the order of its "
                "outputs can be verified, and the property is about their values.",
                "Export it without that last step, and state the property on its logits.",
            )
        if cut:
            network = network.followed_by(*as_two_logits(cut, traced.ending))
        # A saturated softmax has no gradient, and its logarithm has.
        kind = "probabilities" if traced.ending == "softmax" else "logits"
        if not target.anatomy.layers:
            target.anatomy = LayerMap(outputs="logits" if cut else kind)  # type: ignore[arg-type]
        return cls(target, shape, traced, network, bounds or "backward")

    def decide(self, claims: Sequence[Property], seconds: float) -> Decision:
        """`sat` if any of them fails."""
        deadline = time.monotonic() + seconds

        def tick() -> None:
            self.tick()
            if time.monotonic() > deadline:
                raise _TimeUp

        try:
            with torch.no_grad():
                decision = self._decide(claims, tick)
                for claim in claims:
                    self.check(claim)
                return decision
        except _TimeUp:
            return Decision("timeout")
        except MemoryError:
            raise InputError(
                f"--bounds {self.bounds} needs too much memory for this model.", "Leave it out."
            ) from None

    def _decide(self, claims: Sequence[Property], tick: Callable[[], None]) -> Decision:
        searches = [Search(self.target, self.shape, self.network, each, tick) for each in claims]
        for search in searches:
            if (example := search.explore()) is not None:
                return Decision("sat", example)
        is_settled = True
        for claim, search in zip(claims, searches, strict=True):
            wider = with_ties(
                claim, self.network, self.traced.ending, self.target.outputs.cut, tick
            )
            problem, (lower, upper) = Problem.of(self.network, wider, tick), claim.covered
            root = Boxes.around(lower[None], upper[None], problem.network)
            is_narrow = (claim.lower < claim.upper).sum() <= _MOST_INPUTS_TO_SPLIT
            split = split_inputs if is_narrow else split_neurons
            for count, suspects in enumerate(split(problem, root, METHODS[self.bounds]), 1):
                self.regions += suspects.regions
                is_settled &= not suspects.unsettled
                example = search.check(suspects.inputs, suspects.unsettled)
                if example is None and count % _ROUNDS_PER_SEARCH[split] == 0:
                    example = search.explore()
                if example is not None:
                    return Decision("sat", example)
        return Decision("unsat" if is_settled else "unknown")

    def check(self, claim: Property) -> None:
        """Refuse a model that differs from the traced network in this property's box."""
        count = max(16, min(_MOST_CHECKED, _WORK_PER_CHECK // max(1, self.network.weights)))
        require_faithful(self.target, self.shape, self.traced, points_in(claim, count))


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
    target: Executor, shape: tuple[int, ...], traced: Traced, points: Tensor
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
