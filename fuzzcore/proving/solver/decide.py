"""One property of one model, from the first search to the last branch."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor

from fuzzcore.errors import InputError
from fuzzcore.proving.network.layers import Network
from fuzzcore.proving.network.tracing import Traced, trace
from fuzzcore.proving.solver.bounds import METHODS
from fuzzcore.proving.solver.endings import as_two_logits, with_ties
from fuzzcore.proving.solver.faithful import points_in, require_faithful
from fuzzcore.proving.solver.inputs import split_inputs
from fuzzcore.proving.solver.neurons import split_neurons
from fuzzcore.proving.solver.problem import Boxes, Problem, Property
from fuzzcore.proving.solver.search import Search
from fuzzcore.target.anatomy import Anatomy
from fuzzcore.target.target import Target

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
    target: Target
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
        cls, target: Target, shape: tuple[int, ...], claims: Sequence[Property], bounds: str | None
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
            target.anatomy = Anatomy(outputs="logits" if cut else kind)  # type: ignore[arg-type]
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
