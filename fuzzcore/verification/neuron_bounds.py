"""Sound bounds on the layers that count for coverage, over the balls around some inputs.

The bounds hold for the float32 numbers that a tracker reads, and not only for the exact network.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from fuzzcore.contracts.coverage_goals import LayerBounds
from fuzzcore.contracts.setup import Setup
from fuzzcore.errors import InputError
from fuzzcore.target.executor import Executor
from fuzzcore.target.layers import Layer
from fuzzcore.verification.network.rounding import UNIT_ROUNDOFF, Enclosure
from fuzzcore.verification.network.tracing import as_model_inputs, trace
from fuzzcore.verification.solver.balls import Balls, boxes_around
from fuzzcore.verification.solver.bounds import ForwardPass, bound_neurons
from fuzzcore.verification.solver.problem import Boxes, Problem, Property
from fuzzcore.verification.solver.solver import require_faithful_conversion

#: A model with more connections than this takes several seconds to trace.
_MOST_CONNECTIONS = 2**22
#: Work is counted in multiplications of a dense matrix. These are the rough costs of one entry of
#: a sparse matrix, and of handling one value.
_SPARSE_COST, _VALUE_COST = 4, 32
#: Intervals take about this many passes over a layer, most of them for the rounding errors.
_INTERVAL_PASSES = 6
#: A batch of balls has about this many values in all.
_BATCH_VALUES = 2**19
_CHECKED_INPUTS = 8


class NeuronBounds:
    """Bounds the layers of a model around its seeds.

    The constructor traces the model, and raises `InputError` if that is impossible or slow.
    """

    def __init__(self, target: Executor, setup: Setup) -> None:
        if target.traits.nondeterministic:
            raise InputError("the model's answers change by themselves.")
        self._target, self._setup = target, setup
        traced = trace(target, setup.seeds.inputs(slice(2)), True, _MOST_CONNECTIONS)
        self._traced, network = traced.layers, traced.network
        #: The layers that can be bounded.
        self.layers = [layer for layer in setup.layers if layer.name in traced.layers]
        #: How many balls to bound at once.
        self.batch_size = max(1, _BATCH_VALUES // (network.input_size + network.span(-1).stop))
        self._hull = self._box_around_all()
        # The solver needs a property, from whose box it takes the allowance for its own rounding.
        nothing = torch.zeros((1, len(network.layers[-1])), dtype=torch.float64)
        prop = Property(*self._hull, nothing, nothing[:, 0], nothing[:, :1].long())
        self._problem = Problem.of(network, prop, lambda: None)

    def work(self, layer: Layer, is_tight: bool) -> int:
        """Estimate the multiplications that bound this layer, and all before it, in one ball."""
        network, depth = self._problem.network, self._traced[layer.name].depth
        one_pass, substitution = _VALUE_COST * network.input_size, 0
        # A ReLU's output needs no layer after its own. Any other tensor may need one.
        for each in network.layers[: depth if layer.rectified else depth + 1]:
            substitution += len(each) * one_pass  # Each ReLU goes back through all earlier layers.
            matrix = each.affine.matrix
            one_pass += min(math.prod(matrix.shape), _SPARSE_COST * matrix.nnz)
            one_pass += _VALUE_COST * len(each)
        return _INTERVAL_PASSES * one_pass + (substitution if is_tight else 0)

    def in_balls(self, ids: Tensor, layers: Sequence[Layer], is_tight: bool) -> list[LayerBounds]:
        """Bound layers around the seeds `ids`: by intervals or, if `is_tight`, by substitution."""
        centres = self._setup.seeds.inputs(ids.to(self._setup.device))
        balls = Balls.around(self._setup.ball, centres, self._problem.network)
        return self._bound(balls, layers, is_tight)

    def in_all_balls(self, layers: Sequence[Layer]) -> list[LayerBounds]:
        """Bound layers by intervals, in one box that holds the balls of all seeds."""
        lower, upper = self._hull
        return self._bound(Boxes.of(lower[None], upper[None], self._problem.network), layers, False)

    def check(self) -> None:
        """Raise `InputError` unless the bounds at some single points hold what a tracker reads.

        This is the last guard against a model that does something which tracing cannot see.
        """
        setup, target = self._setup, self._target
        seeds = setup.seeds.inputs(setup.seeds.some(_CHECKED_INPUTS))
        lower, upper = boxes_around(setup.ball, seeds)
        shares = torch.rand(lower.shape, generator=torch.Generator().manual_seed(0)).double()
        others = as_model_inputs(target, setup.shape, lower.lerp(upper, shares))
        inputs = torch.cat([seeds, others])
        require_faithful_conversion(target, inputs)
        sizes = {layer.name: layer.neurons for layer in setup.layers}
        read = target.run(inputs, ["values"]).readings["values"].cpu().split([*sizes.values()], 1)
        values, points = dict(zip(sizes, read, strict=True)), inputs.flatten(1).cpu().double()
        bounds = self._bound(Boxes.of(points, points, self._problem.network), self.layers, False)
        for layer, (lower, upper, *_) in zip(self.layers, bounds, strict=True):
            is_inside = (lower <= values[layer.name]) & (values[layer.name] <= upper)
            if not (is_inside | lower.isnan()).all():
                raise InputError(f"the layer {layer.name} has other values than it was traced to.")

    def _box_around_all(self) -> tuple[Tensor, Tensor]:
        """Return the `[inputs]` ends of the least box that holds every seed's box."""
        seeds = self._setup.seeds
        extremes = replace(seeds, compact=torch.stack(seeds.compact.aminmax(dim=0)))
        lower, upper = boxes_around(self._setup.ball, extremes.inputs(slice(None)))
        return lower.amin(0), upper.amax(0)

    def _bound(self, boxes: Boxes, layers: Sequence[Layer], is_tight: bool) -> list[LayerBounds]:
        traced = [self._traced[layer.name] for layer in layers]
        forward, depth = ForwardPass(self._problem, boxes), max(each.depth for each in traced)
        if isinstance(boxes, Balls) and depth:
            boxes.bound_first_layer(self._problem, forward.errors(0))
        bound_neurons(self._problem, boxes, forward, depth, is_tight)
        assert forward.tape_pass
        enclosures = [forward.tape_pass.enclosure(each.step) for each in traced]
        return [
            _by_neuron(enclosure, each.shape, layer, forward.tape_pass.may_overflow)
            for enclosure, each, layer in zip(enclosures, traced, layers, strict=True)
        ]


def _by_neuron(
    enclosure: Enclosure, shape: torch.Size, layer: Layer, may_overflow: Tensor
) -> LayerBounds:
    """Turn `[balls, values]` bounds on a tensor of this shape into bounds on a tracker's values."""
    positions = shape.numel() // layer.neurons
    # The values are cast to float32 and summed in any order. The sum is then scaled.
    share = math.expm1((positions + 3) * UNIT_ROUNDOFF[torch.float32])
    limits = torch.finfo(torch.float32)
    largest = enclosure.upper.maximum(-enclosure.lower).amax(1)
    is_unknown = may_overflow | ~(largest * positions < limits.max / 4)

    def raised(values: Tensor) -> Tensor:
        """Return `[balls, neurons, positions]` upper bounds. Rounding never changes a sign."""
        higher = values + share * values.abs() + positions * limits.tiny
        higher = higher.where(values > 0, higher.clamp(max=0))
        higher = higher.masked_fill_(is_unknown[:, None], torch.nan).reshape(-1, *shape)
        return higher.movedim(1 + layer.neuron_axis, 1).reshape(-1, layer.neurons, positions)

    lower, upper = -raised(-enclosure.lower), raised(enclosure.upper)
    least, greatest = lower.flatten(1).aminmax(dim=1, keepdim=True)
    return LayerBounds(lower.mean(2), upper.mean(2), least, greatest)
