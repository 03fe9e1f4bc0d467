"""Decides properties of one model. This is the package's entry point.

`Solver.of` traces the model. `Solver.decide` first searches for a counterexample. It then runs
branch and bound, on inputs or on ReLUs, and passes each round's candidates to the search. Before it
gives a verdict, it runs the real model at points across the box. If the answers differ from the
traced network's by more than rounding explains, the model is refused.
"""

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
from fuzzcore.verification.network.rounding import UNBOUNDED, UNIT_ROUNDOFF, Enclosure, TapePass
from fuzzcore.verification.network.tracing import (
    SUPPORTED,
    TracedModel,
    as_model_inputs,
    raw_outputs,
    trace,
)
from fuzzcore.verification.solver.bounds import METHODS, constraint_bounds
from fuzzcore.verification.solver.branching import split_inputs, split_relus
from fuzzcore.verification.solver.falsify import Falsifier
from fuzzcore.verification.solver.output_layers import (
    SIGMOID_ERROR,
    SOFTMAX_GAP,
    as_two_logits,
    widen_for_ties,
)
from fuzzcore.verification.solver.problem import Boxes, Problem, Property

#: With more free inputs than this, halving one of them gains too little, so ReLUs are split.
_MAX_INPUTS_TO_SPLIT = 16
#: The rounds of branching between two random searches for a counterexample. Splitting inputs closes
#: in on a counterexample by itself, and so needs fewer searches.
_ROUNDS_PER_SEARCH = {split_inputs: 16, split_relus: 8}

#: One comparison with the real model may cost this many multiplications, which limits its points.
_WORK_PER_CHECK, _MAX_CHECKED_POINTS = 2**23, 256
#: In `Solver.check`, this many points, where model and network differ most, get a cheap estimate of
#: their rounding error. This many of those then get a full bound.
_ESTIMATED_POINTS, _BOUNDED_POINTS = 16, 2
#: The estimate is this multiple of the last layer's error, since the earlier layers add to it.
_ESTIMATE_FACTOR = 8


class _TimeUp(BaseException):
    """Unwinds the solver at its deadline, past any handler of ordinary errors."""


@dataclass(frozen=True)
class Decision:
    """The verdict on some properties."""

    #: `sat` means that there is a counterexample, and `unsat` that there is none. `unknown` means
    #: that some region could not be split further, and was neither ruled out nor refuted.
    verdict: Literal["sat", "unsat", "timeout", "unknown"]
    #: For `sat`, the `[inputs]` counterexample in float64.
    example: Tensor | None = None


@dataclass
class Solver:
    """A traced model, ready to have properties decided."""

    target: Executor
    #: The shape of one input of the model.
    shape: tuple[int, ...]
    traced: TracedModel
    #: The network that properties are stated on. It gives the executor's logits. After a softmax,
    #: the two may differ by a shift of all the logits.
    network: Network
    #: The name of a method in `METHODS`.
    bounds: str = "backward"
    #: Called often, to show progress. It may raise to stop the solver.
    tick: Callable[[], None] = lambda: None
    #: How many regions have been bounded so far.
    regions: int = field(default=0, init=False)

    @classmethod
    def of(
        cls,
        target: Executor,
        shape: tuple[int, ...],
        properties: Sequence[Property],
        bounds: str | None,
    ) -> "Solver":
        """Trace the model, and return its solver. Raise `InputError` if it cannot be verified.

        `properties` give inputs to trace on, and must suit the model's final activation. `bounds`
        names a method in `METHODS`. If `target` has no layers mapped, its `layer_map` is replaced.
        """
        examples = as_model_inputs(target, shape, _points_in(properties[0], 4))
        require_faithful_conversion(target, examples)
        traced = trace(target, examples)
        network, activation, cut = traced.network, traced.final_activation, target.task.threshold
        keeps_order_only = activation or (cut and cut.is_probability)
        if keeps_order_only and not all(prop.compares_only for prop in properties):
            raise InputError(
                f"the model ends in {activation or 'a probability'}, so only the order of its "
                "outputs can be verified, and the property is about their values.",
                "Export it without that last step, and state the property on its logits.",
            )
        if cut:
            network = network.followed_by(*as_two_logits(cut, activation))
        if not target.layer_map.layers:
            # The executor takes the logarithm of probabilities. The search needs that, because a
            # saturated softmax has no gradient, and its logarithm has.
            is_softmax = activation == "softmax" and not cut
            target.layer_map = LayerMap(outputs="probabilities" if is_softmax else "logits")
        return cls(target, shape, traced, network, bounds or "backward")

    def decide(self, properties: Sequence[Property], seconds: float) -> Decision:
        """Return `sat` if any property has a counterexample, and `unsat` if all are proved.

        Otherwise return `unknown`, or `timeout` after `seconds`. Raise `InputError` if the real
        model differs from the traced network, or if the method of bounds needs too much memory.
        """
        deadline = time.monotonic() + seconds

        def tick() -> None:
            self.tick()
            if time.monotonic() > deadline:
                raise _TimeUp

        try:
            with torch.no_grad():
                decision = self._search_and_branch(properties, tick)
                for prop in properties:
                    self.check(prop)
                return decision
        except _TimeUp:
            return Decision("timeout")
        except MemoryError:
            raise InputError(
                f"--bounds {self.bounds} needs too much memory for this model.", "Leave it out."
            ) from None

    def _search_and_branch(
        self, properties: Sequence[Property], tick: Callable[[], None]
    ) -> Decision:
        """Search each property for a counterexample, and then run branch and bound on each."""
        searches = [Falsifier(self.target, self.shape, self.network, p, tick) for p in properties]
        for search in searches:
            if (example := search.explore()) is not None:
                return Decision("sat", example)
        undecided, activation = 0, self.traced.final_activation
        for prop, search in zip(properties, searches, strict=True):
            wider = widen_for_ties(prop, self.network, activation, self.target.task.threshold, tick)
            problem, (lower, upper) = Problem.of(self.network, wider, tick), prop.covered_box
            root = Boxes.of(lower[None], upper[None], problem.network)
            free_inputs = (prop.lower < prop.upper).sum()
            split = split_inputs if free_inputs <= _MAX_INPUTS_TO_SPLIT else split_relus
            for count, outcome in enumerate(split(problem, root, METHODS[self.bounds]), 1):
                self.regions += outcome.regions
                undecided += outcome.undecided
                example = search.try_candidates(outcome.candidates, outcome.undecided)
                if example is None and count % _ROUNDS_PER_SEARCH[split] == 0:
                    example = search.explore()
                if example is not None:
                    return Decision("sat", example)
        return Decision("unknown" if undecided else "unsat")

    def check(self, prop: Property) -> None:
        """Raise `InputError` if the model and the traced network disagree at sampled points.

        The points lie in the property's box, and rounding may explain a difference. A full bound on
        the rounding error is expensive. So the points are ranked twice by cheaper estimates, and
        only the worst get a full bound. Only a full bound can refuse the model.
        """
        network, activation = self.traced.network, self.traced.final_activation
        affordable = _WORK_PER_CHECK // max(1, self.network.weight_count)
        points = _points_in(prop, max(16, min(_MAX_CHECKED_POINTS, affordable)))
        inputs = as_model_inputs(self.target, self.shape, points)
        require_faithful_conversion(self.target, inputs)
        with raw_outputs(self.target):
            # The last point is also run alone, since the model may treat a batch differently.
            parts = [self.target.run(rows).scores for rows in (inputs, inputs[-1:])]
        points = torch.cat([points, points[-1:]])
        logits = network(points)
        if any(part.shape[1] != logits.shape[1] for part in parts):
            raise _model_differs()
        answers = torch.cat(parts).cpu().double()
        errors = UNIT_ROUNDOFF[torch.float32] * logits.abs().amax(1, keepdim=True).expand_as(logits)
        ratios = _error_ratios(activation, logits, errors, answers)
        worst = ratios.argsort(descending=True)[:_ESTIMATED_POINTS]
        points, logits, answers = points[worst], logits[worst], answers[worst]
        errors = _ESTIMATE_FACTOR * _last_layer_errors(network, points)
        ratios = _error_ratios(activation, logits, errors, answers)
        for row in ratios.argsort(descending=True)[:_BOUNDED_POINTS].tolist():
            if ratios[row] > 1:
                errors = _total_errors(network, points[row], logits[row])[None]
                if _error_ratios(activation, logits[row, None], errors, answers[row, None]) > 1:
                    raise _model_differs()


def _points_in(prop: Property, count: int) -> Tensor:
    """Return `[count, inputs]` repeatable random points on the box's corners, faces and inside.

    The points are rounded to float32, but have the type float64.
    """
    rng = torch.Generator().manual_seed(0)
    shares = torch.rand((count, len(prop.lower)), generator=rng, dtype=torch.float64)
    shares[0::3].round_()
    shares[1::3] = (3 * shares[1::3] - 1).clamp(0, 1)
    shares[-2], shares[-1] = 0, 1
    return prop.lower.lerp(prop.upper, shares).float().double()


def _last_layer_errors(network: Network, points: Tensor) -> Tensor:
    """Return `[points, outputs]` bounds on the rounding errors that arise after the last ReLUs."""
    assert network.tape
    sources = network.sources(points)
    tape_pass = TapePass(network.tape, len(points), lambda n: Enclosure(sources[n], sources[n]))
    errors = tape_pass.errors(len(network.spans))
    assert errors is not None
    return errors


def _total_errors(network: Network, point: Tensor, logits: Tensor) -> Tensor:
    """Return `[outputs]` bounds on how far the model may lie from the exact logits at one point."""
    identity = torch.eye(len(logits), dtype=torch.float64)
    rows = torch.cat([identity, -identity])
    prop = Property(point, point, rows, -rows @ logits, torch.arange(len(rows))[:, None])
    return -constraint_bounds(network, prop, lambda: None).view(2, -1).amin(0)


def _error_ratios(
    activation: str | None, logits: Tensor, errors: Tensor, answers: Tensor
) -> Tensor:
    """Return each point's largest difference from the model, as a multiple of what is allowed.

    The network's `logits`, their `errors` and the model's `answers` are all `[points, outputs]`.
    The errors are carried through the final activation, which adds rounding of its own.
    """
    unit = UNIT_ROUNDOFF[torch.float32]
    expected, allowed = logits, errors
    if activation == "sigmoid":  # Its slope is at most 1/4.
        expected, allowed = logits.sigmoid(), errors / 4 + SIGMOID_ERROR
    elif activation:  # A log-softmax moves by at most twice the largest error in the logits.
        expected, largest = logits.log_softmax(1), errors.amax(1, keepdim=True)
        allowed = 2 * largest + SOFTMAX_GAP + unit * (logits.shape[1] - 4 * expected)
        if activation == "softmax":
            expected = expected.exp()
            allowed = expected * allowed.clamp(max=200).expm1() + unit**2
    ratios = (answers - expected).abs() / (allowed + torch.finfo(torch.float32).tiny)
    # Where the model may overflow, any answer is possible, and nothing will be proved.
    return ratios.nan_to_num(torch.inf).amax(1).masked_fill_(errors.amax(1) >= UNBOUNDED / 2, 0)


def require_faithful_conversion(target: Executor, inputs: Tensor) -> None:
    """Refuse a converted model that differs from its reference, here or on any earlier input."""
    target.compare_with_reference(inputs)
    if target.reference and target.reference.difference:
        raise InputError(
            f"the conversion of the model to torch {target.reference.difference}, "
            "so a proof about the conversion would not cover the model.",
            "Search it with `run`, or export it again with other operators.",
        )


def _model_differs() -> InputError:
    return InputError(
        "the model answers otherwise than the layers that were seen in it, so a proof about "
        "those would not cover it.",
        "It may be random, depend on its batch, or compute outside torch. " + SUPPORTED,
    )
