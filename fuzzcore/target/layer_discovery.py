"""Finding out, in a few queries, which layers a model has and whether it gives gradients.

What components may know of a model.
"""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from fuzzcore.errors import InputError, NotApplicable, RunError, Unavailable, describe, suggest
from fuzzcore.inputs.scores import are_probabilities, are_shares, score_unit
from fuzzcore.inputs.seeds import Seeds
from fuzzcore.target.executor import TARGET, Executor
from fuzzcore.target.hooks import LOGITS, ForwardHooks
from fuzzcore.target.layers import Layer, LayerMap, strengths

_WEIGHTED = ("linear", "conv1d", "conv2d", "conv3d")
_NAMES_SHOWN = 40


class _Weighted(NamedTuple):
    """A call of a dense layer or a convolution."""

    weights: Tensor
    is_dense: bool
    inputs: int
    #: The shape of the last tensor before it that still had places as well as channels.
    unflattened: torch.Size


@dataclass
class _Call:
    name: str
    module: nn.Module | None
    input: Tensor | None
    #: How many weighted calls had been made when it began, and when it ended.
    first_weighted: int
    last_weighted: int = 0
    output: Tensor | None = None
    inner: list["_Call"] = field(default_factory=list)
    #: A function that counts under its module's name.
    is_wrapped: bool = False
    is_activation: bool = False

    def is_relu(self) -> bool:
        function = self.inner[-1] if self.inner else self
        name = function.name.partition("#")[0].rpartition(".")[2]
        return name == "relu()" and function.output is self.output

    def only_activates(self) -> bool:
        """Whether this module is an activation: one function, or more, as in x * sigmoid(x)."""
        if not self.inner or any(inner.module is not None for inner in self.inner):
            return False
        if self.input is None or self.output is None or self.first_weighted != self.last_weighted:
            return False
        if self.output is self.inner[-1].output:  # so it may have added or normalised first
            return len(self.inner) == 1 and self.input is self.inner[0].input
        return self.input.shape == self.output.shape


class _Recorder(ForwardHooks):
    def __init__(self) -> None:
        super().__init__()
        self.calls: dict[str, _Call] = {}
        self.weighted: list[_Weighted] = []
        self.last_activation: Tensor | None = None
        self._open: list[_Call] = []
        self._unflattened = torch.Size()
        self._outlines: dict[int, tuple[weakref.ref[Tensor], Tensor]] = {}

    def _outline(self, tensor: Tensor | None) -> Tensor | None:
        """Its shape and identity. The values of every layer would take more than the model."""
        if tensor is None:
            return None
        if id(tensor) not in self._outlines or self._outlines[id(tensor)][0]() is not tensor:
            self._outlines[id(tensor)] = (
                weakref.ref(tensor),
                torch.empty(tensor.shape, device="meta"),
            )
        return self._outlines[id(tensor)][1]

    def enter(self, name: str, tensor: Tensor | None, module: nn.Module | None) -> None:
        call = _Call(name, module, self._outline(tensor), len(self.weighted))
        if self._open:
            self._open[-1].inner.append(call)
        self._open.append(call)

    def leave(self, name: str, tensor: Tensor | None) -> None:
        call = self.calls[name] = self._open.pop()
        call.output, call.last_weighted = self._outline(tensor), len(self.weighted)
        call.is_activation = call.module is None or call.only_activates()
        if call.is_activation:
            self.last_activation = tensor
            for inner in call.inner:
                inner.is_wrapped = True

    def on_function(self, function: str, arguments: Sequence[Any], result: object) -> None:
        if function in _WEIGHTED and len(arguments) > 1 and arguments[1].ndim > 1:
            is_dense = function == "linear"
            inputs = arguments[0].shape[-1 if is_dense else 1]
            self.weighted.append(_Weighted(arguments[1], is_dense, inputs, self._unflattened))
        if isinstance(result, Tensor) and result.ndim > 2:
            self._unflattened = result.shape


def discover_layers(target: Executor, seeds: Seeds, globs: Sequence[str] | None) -> LayerMap:
    """Find a model's layers, and give the executor their map. `globs` replace the usual choice."""
    layer_map = _inspect(target, seeds, globs)
    # Scaled probabilities, such as percentages, show only over many rows. The seeds' scores are
    # those rows, but only for the target.
    has_scores = target.traits.role == TARGET and not target.traits.gives_labels
    if not target.task.has_classes:  # Other outputs are taken as they are, even if they sum to 1.
        layer_map = replace(layer_map, outputs="logits")
    elif has_scores and layer_map.outputs == "logits" and are_shares(seeds.scores.cpu().numpy()):
        layer_map = replace(layer_map, outputs="probabilities")
    target.layer_map = layer_map
    return layer_map


def _inspect(target: Executor, seeds: Seeds, globs: Sequence[str] | None) -> LayerMap:
    ids = torch.arange(max(_sizes(target)), device=seeds.compact.device) % len(seeds)
    batches = [seeds.inputs(ids[:size]) for size in _sizes(target)]
    if target.traits.black_box:
        scores = torch.cat([target.run(batch).scores for batch in batches])
        reason = "it is a black box" if target.traits.opaque else "--black-box forbids them"
        return LayerMap((), _kind_of(target, scores), reason)
    # Two sizes of batch tell which dimension of a tensor holds the rows.
    (few, _), (more, layer_map) = (_record(target, batch) for batch in batches)
    layers = _layers(target.module, few, more, [len(batch) for batch in batches], globs)
    target.layer_map = layer_map
    return replace(layer_map, layers=layers, no_gradients=_why_no_gradients(target, batches[0]))


def _sizes(target: Executor) -> tuple[int, int]:
    more = min(3, target.batch_size)
    return max(1, more - 1), more


def _kind_of(target: Executor, scores: Tensor) -> Literal["logits", "probabilities"]:
    is_real = not target.traits.gives_labels
    return "probabilities" if is_real and are_probabilities(scores) else "logits"


def _record(target: Executor, inputs: Tensor) -> tuple[_Recorder, LayerMap]:
    recorder = _Recorder()
    try:
        with torch.no_grad():
            decoded = target.forward(inputs, recorder)
    except RunError as error:
        hint = "That was while its layers were being watched. If hooks upset it, pass --black-box."
        raise InputError(error.cause, error.hint or hint) from error
    scores = decoded.scores if decoded.labels is None else decoded.labels

    def is_result(tensor: Tensor | None) -> bool:
        return tensor is not None and torch.equal(tensor.float().flatten(), scores.flatten())

    ends_in_activation = is_result(recorder.last_activation)
    recorder.enter(LOGITS, None, None)
    recorder.leave(LOGITS, scores)
    recorder.calls[LOGITS].is_wrapped = ends_in_activation
    if recorder.softmax and is_result(recorder.softmax[1]):
        return recorder, LayerMap(outputs="softmax")
    return recorder, LayerMap(outputs=_kind_of(target, scores))


def _layers(
    module: nn.Module, few: _Recorder, more: _Recorder, rows: list[int], globs: Sequence[str] | None
) -> tuple[Layer, ...]:
    found = {
        name: layer
        for name, call in more.calls.items()
        if not call.is_wrapped
        and name in few.calls
        and (layer := _layer(call, few.calls[name], rows, more.weighted))
    }
    if globs is None:
        names = [name for name in found if more.calls[name].is_activation]
    else:
        names = _matching(list(found), globs)
    parameters = {id(parameter): name for name, parameter in module.named_parameters()}
    layers = [found[name] for name in names[:1]]
    for name in names[1:]:
        start, end = (more.calls[key].last_weighted for key in (layers[-1].name, name))
        layers.append(_linked(layers[-1], found[name], more.weighted[start:end], parameters))
    return tuple(layers)


def _layer(call: _Call, smaller: _Call, rows: list[int], weighted: list[_Weighted]) -> Layer | None:
    """None for a tensor that has no neurons, or that does not belong to the batch's rows."""
    if call.output is None or smaller.output is None:
        return None
    shape, other = call.output.shape, smaller.output.shape
    if len(shape) != len(other) or len(shape) < 2:
        return None
    row_axes = [
        axis
        for axis in range(len(shape))
        if shape[axis] * rows[0] == other[axis] * rows[1] and shape[axis] % rows[1] == 0
    ]
    if not row_axes or shape[row_axes[0]] == 0:
        return None
    others = [axis for axis in range(len(shape)) if axis != row_axes[0]]
    first, last = others[0], others[-1]
    # Channels come first after a convolution and last after a dense layer, unless they were moved.
    maker = weighted[call.last_weighted - 1] if call.last_weighted else None
    usual = [last, first] if (maker.is_dense if maker else len(shape) < 4) else [first, last]
    fitting = [axis for axis in usual if maker and shape[axis] == len(maker.weights)]
    axis = (fitting or usual)[0]
    is_activation = call.is_activation and call.input is not None
    return Layer(
        call.name, shape[axis], row_axes[0], axis, is_activation, is_activation and call.is_relu()
    )


def _matching(names: list[str], globs: Sequence[str]) -> list[str]:
    def matches(name: str, glob: str) -> bool:
        return fnmatchcase(name, glob) or fnmatchcase(name.partition("#")[0], glob)

    for glob in globs:
        if not any(matches(name, glob) for name in names):
            hint = suggest(glob, names[:_NAMES_SHOWN])
            if len(names) > _NAMES_SHOWN:
                hint += f" There are {len(names) - _NAMES_SHOWN} more."
            raise InputError(
                f"--layers {glob} names nothing that runs and gives a value for each input.",
                f"{hint} `fuzzcore coverage MODEL SEEDS --layers '*'` lists them all.",
            )
    return [name for name in names if any(matches(name, glob) for glob in globs)]


def _linked(
    before: Layer, after: Layer, between: list[_Weighted], parameters: dict[int, str]
) -> Layer:
    """`after`, with the weights that take `before`'s neurons to its own."""
    for weights, is_dense, inputs, unflattened in between:
        flattened = is_dense and inputs != before.neurons and unflattened[1:].numel() == inputs
        takes = inputs == before.neurons or (flattened and inputs % before.neurons == 0)
        if takes and len(weights) == after.neurons and id(weights) in parameters:
            interleaved = flattened and unflattened[1] != before.neurons
            return replace(after, weights=parameters[id(weights)], interleaved=interleaved)
    return after


def _why_no_gradients(target: Executor, inputs: Tensor) -> str | None:
    if target.traits.gives_labels:
        return "it returns bare labels"
    try:
        target.gradient(inputs, lambda logits, rows: logits[:, 0])
    except RunError as error:
        return f"asking for one raises {describe(error.__cause__ or error)}"
    return None


_MOST_COST_RATIO = 32
_SEEDS_FOR_UNIT = 16


class ModelInfo:
    """A model as components see it, such as each of `setup.against` and `setup.surrogates`.

    Finding its layers costs a few queries, so that waits until something asks for them.
    """

    def __init__(
        self,
        executor: Executor,
        seeds: Seeds,
        globs: Sequence[str] | None = None,
        layer_map: LayerMap | None = None,
        name: str = "",
        relative_to: Executor | None = None,
    ) -> None:
        """`globs` are --layers. Pass `layer_map` if a corpus has stored it."""
        self._executor, self._seeds, self._globs = executor, seeds, globs
        self._layer_map = layer_map
        executor.layer_map = layer_map or LayerMap()
        #: The name of its file, for messages.
        self.name = name
        #: A guess at the work for one row, in queries of the model under test.
        self.cost = 1.0
        if relative_to and relative_to.traits.row_cost and executor.traits.row_cost:
            ratio = executor.traits.row_cost / relative_to.traits.row_cost
            self.cost = min(max(ratio, 1 / _MOST_COST_RATIO), _MOST_COST_RATIO)

    @property
    def batch_size(self) -> int:
        """The most rows that the model is given in one call."""
        return self._executor.batch_size

    @cached_property
    def score_unit(self) -> float:
        """Like `Seeds.score_unit`, from this model's scores for a few of the seeds."""
        inputs = self._seeds.inputs(self._seeds.some(_SEEDS_FOR_UNIT))
        return score_unit(self._executor.run(inputs).scores.cpu().numpy())

    @property
    def layers(self) -> tuple[Layer, ...]:
        """The layers that count for coverage. It raises `Unavailable` if the model shows none."""
        traits, layers = self._executor.traits, self._discover().layers
        if layers:
            return layers
        if traits.opaque:
            raise NotApplicable("it reads the model's layers, and the model is a black box.")
        why = "--black-box forbids" if traits.black_box else "it does not show"
        raise Unavailable(f"it reads the model's layers, which {why}.")

    def require_gradients(self) -> None:
        """Raise `Unavailable` unless gradients can be taken through the model."""
        if reason := self._discover().no_gradients:
            traits = self._executor.traits
            kind = NotApplicable if traits.gives_labels or traits.opaque else Unavailable
            raise kind(f"it needs the gradients of {traits.role}, but {reason.rstrip('.')}.")

    def strengths(self, before: Layer, after: Layer) -> Tensor | None:
        """Return `[before.neurons, after.neurons]` absolute weights, if any join these layers."""
        return strengths(self._module, before, after)

    @cached_property
    def _module(self) -> nn.Module:
        return self._executor.module

    def _discover(self) -> LayerMap:
        """Return the map of the model's layers, and find it first if it is not known."""
        if self._layer_map is None:
            self._layer_map = discover_layers(self._executor, self._seeds, self._globs)
        return self._layer_map
