"""Finds a model's layers, and whether it gives gradients. `ModelInfo` shows both to components.

The model is run on two small batches of different sizes, while hooks record every call of a module
or of an activation function. The dimension of an output that grows with the batch holds the rows.
The dense layer or convolution before an output tells which dimension holds the neurons, and which
weights join one layer to the next. By default, the layers are the activations.
"""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import cached_property
from itertools import pairwise
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from fuzzcore.errors import (
    InputError,
    NotApplicable,
    RunError,
    Unavailable,
    suggest,
)
from fuzzcore.inputs.scores import are_probabilities, are_shares, score_unit, tell_only_classes
from fuzzcore.inputs.seeds import Seeds
from fuzzcore.target.executor import TARGET, Executor
from fuzzcore.target.guidance import check_guidance, with_gradients
from fuzzcore.target.hooks import LOGITS, ForwardHooks
from fuzzcore.target.layers import Layer, LayerMap, strengths

_WEIGHTED = ("linear", "conv1d", "conv2d", "conv3d")
_NAMES_SHOWN = 40
#: `ModelInfo.cost` is only a guess, so it stays within this factor of 1.
_MAX_COST_RATIO = 32
_SEEDS_FOR_UNIT = 16


class ModelInfo:
    """A model as components see it, such as each of `setup.against` and `setup.surrogates`.

    Finding a model's layers costs a few queries, so it waits until a component asks for the layers
    or for gradients.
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
        """Describe a model. Only fuzzcore calls this.

        Args:
            executor: Runs the model.
            seeds: The inputs on which the layers are found.
            globs: The patterns of `--layers`, or None for the model's activations.
            layer_map: The layers, if a corpus has stored them.
            name: The name of the model's file.
            relative_to: The model under test, with which `cost` compares this model.
        """
        self._executor, self._seeds, self._globs = executor, seeds, globs
        self._layer_map = layer_map
        executor.layer_map = layer_map or LayerMap()
        #: The name of the model's file, for use in messages. It is empty for the model under test.
        self.name = name
        #: For a surrogate, an estimate of the work for one row, in queries of the model under test.
        #: For any other model, 1.
        self.cost = 1.0
        if relative_to and relative_to.traits.row_cost and executor.traits.row_cost:
            ratio = executor.traits.row_cost / relative_to.traits.row_cost
            self.cost = min(max(ratio, 1 / _MAX_COST_RATIO), _MAX_COST_RATIO)

    @property
    def batch_size(self) -> int:
        """The most rows that the model is given in one call."""
        return self._executor.batch_size

    @cached_property
    def score_unit(self) -> float:
        """The scale of this model's scores, as `Seeds.score_unit` is for the model under test.

        The first use runs the model on up to 16 seeds.
        """
        inputs = self._seeds.inputs(self._seeds.some(_SEEDS_FOR_UNIT))
        return score_unit(self._executor.run(inputs).scores.cpu().numpy())

    @property
    def layers(self) -> tuple[Layer, ...]:
        """The layers that count for coverage, in the order in which they run.

        Raises:
            Unavailable: No layers were found, or the model is used as a black box.
        """
        traits, layers = self._executor.traits, self._discover().layers
        if layers:
            return layers
        if traits.opaque:
            raise NotApplicable("it reads the model's layers, and the model is a black box.")
        why = "--black-box forbids" if traits.black_box else "it does not show"
        raise Unavailable(f"it reads the model's layers, which {why}.")

    @property
    def plateaus(self) -> tuple[int, ...]:
        """The first level of each run of 8-bit levels that the model cannot tell apart, or ()."""
        return self._discover().plateaus

    @property
    def gives_only_classes(self) -> bool:
        """Whether, for some seeds, neither scores nor gradients say how near another class is."""
        layer_map, scores = self._discover(), self._seeds.scores.cpu().numpy()
        return layer_map.scores_jump or bool(
            layer_map.no_gradients and tell_only_classes(scores).any()
        )

    def require_gradients(self) -> None:
        """Raise unless gradients can be taken through the model.

        Call this in the constructor of a component that needs them.

        Raises:
            Unavailable: The model gives no gradients. The message says why.
        """
        if reason := self._discover().no_gradients:
            traits = self._executor.traits
            kind = NotApplicable if traits.gives_labels or traits.opaque else Unavailable
            raise kind(f"it needs the gradients of {traits.role}, but {reason.rstrip('.')}.")

    def strengths(self, before: Layer, after: Layer) -> Tensor | None:
        """Return how strongly each neuron of one layer feeds each neuron of the next.

        Args:
            before: One of `layers`.
            after: The layer that follows `before` in `layers`.

        Returns:
            `[before.neurons, after.neurons]` absolute weights, or None if no dense layer or
            convolution joins the two layers.
        """
        return strengths(self._module, before, after)

    @cached_property
    def _module(self) -> nn.Module:
        """The model's module. A merge overrides this, so that it loads a model only on demand."""
        return self._executor.module

    def _discover(self) -> LayerMap:
        """Return the map of the model's layers, and find it first if it is not known."""
        if self._layer_map is None:
            self._layer_map = discover_layers(self._executor, self._seeds, self._globs)
        return self._layer_map


def discover_layers(target: Executor, seeds: Seeds, globs: Sequence[str] | None) -> LayerMap:
    """Find a model's layers, its kind of output and whether it gives gradients.

    The map is returned, and also set as `target.layer_map`. `globs` are the patterns of --layers.
    """
    size = min(3, target.batch_size)
    larger = torch.arange(size, device=seeds.compact.device) % len(seeds)
    batches = [seeds.inputs(larger[: max(1, size - 1)]), seeds.inputs(larger)]
    if target.traits.black_box:
        has_own_scores = target.traits.role == TARGET and len(seeds.scores)
        scores = seeds.scores if has_own_scores else target.run(batches[1]).scores
        reason = "it is a black box" if target.traits.opaque else "--black-box forbids them"
        layer_map = LayerMap((), _kind_of_scores(target, scores), reason)
    else:
        (small, _), (large, outputs) = (_record(target, batch) for batch in batches)
        layers = _choose_layers(target.module, small, large, globs)
        layer_map = with_gradients(target, LayerMap(layers, outputs, None), batches[0])
        calls = (large.calls[layer.name] for layer in layers if globs is None)
        written = (c.name for c in calls if large.written & {e.name for e in (c, *c.inner[-1:])})
        layer_map = replace(layer_map, written=frozenset(written))
    # Scaled probabilities, such as percentages, can be recognised only over many rows. The seeds'
    # stored scores give enough rows, but only for the target.
    has_scores = target.traits.role == TARGET and not target.traits.gives_labels
    if not target.task.has_classes:  # Other outputs are taken as they are, even if they sum to 1.
        layer_map = replace(layer_map, outputs="logits")
    elif has_scores and layer_map.outputs == "logits" and are_shares(seeds.scores.cpu().numpy()):
        layer_map = replace(layer_map, outputs="probabilities")
    target.layer_map = layer_map
    if has_scores:
        check_guidance(target, seeds, batches[0][0])
    return target.layer_map


class _Weighted(NamedTuple):
    """A call of a dense layer or a convolution."""

    weights: Tensor
    is_dense: bool
    #: The number of features or channels that it takes.
    inputs: int
    #: The shape of the last earlier tensor with more than two dimensions, which a dense layer may
    #: take in flattened form.
    unflattened: torch.Size


@dataclass
class _Call:
    """A call of a module or of an activation function. Its tensors are only placeholders."""

    name: str
    #: None for a function.
    module: nn.Module | None
    input: Tensor | None
    #: How many dense layers and convolutions had run when this call began, and when it ended.
    weighted_before: int
    weighted_after: int = 0
    output: Tensor | None = None
    #: The calls that this call made itself.
    inner: list["_Call"] = field(default_factory=list)
    #: Whether another call stands for this one, as `nn.ReLU` does for the `relu` that it calls.
    is_duplicate: bool = False
    is_activation: bool = False

    def ends_in(self, activation: str) -> bool:
        """Return whether the output of this call is that of a function, such as "relu"."""
        function = self.inner[-1] if self.inner else self
        name = function.name.partition("#")[0].rpartition(".")[2]
        return name == f"{activation}()" and function.output is self.output

    def only_activates(self) -> bool:
        """Return whether this module is an activation, such as `relu(x)` or `x * sigmoid(x)`."""
        if not self.inner or any(inner.module is not None for inner in self.inner):
            return False
        if self.input is None or self.output is None or self.weighted_before != self.weighted_after:
            return False
        if self.output is self.inner[-1].output:
            # A block that adds or normalises first, and only ends in an activation, does not count.
            return len(self.inner) == 1 and self.input is self.inner[0].input
        return self.input.shape == self.output.shape


class _Recorder(ForwardHooks):
    """Records the calls of one forward pass on a batch of `rows` rows."""

    def __init__(self, rows: int) -> None:
        super().__init__()
        self.rows = rows
        #: The calls by name, in the order in which they ended.
        self.calls: dict[str, _Call] = {}
        self.weighted: list[_Weighted] = []
        self.last_activation: Tensor | None = None
        self._open_calls: list[_Call] = []
        self._unflattened = torch.Size()
        #: By a tensor's id: a reference that tells whether the id was reused, and the placeholder.
        self._placeholders: dict[int, tuple[weakref.ref[Tensor], Tensor]] = {}

    def enter(self, name: str, tensor: Tensor | None, module: nn.Module | None) -> None:
        call = _Call(name, module, self._placeholder(tensor), len(self.weighted))
        if self._open_calls:
            self._open_calls[-1].inner.append(call)
        self._open_calls.append(call)

    def leave(self, name: str, tensor: Tensor | None) -> None:
        call = self.calls[name] = self._open_calls.pop()
        call.output, call.weighted_after = self._placeholder(tensor), len(self.weighted)
        call.is_activation = call.module is None or call.only_activates()
        if call.is_activation:
            if not self.written & {each.name for each in (call, *call.inner)}:
                self.last_activation = tensor
            for inner in call.inner:
                inner.is_duplicate = True

    def on_function(self, function: str, arguments: Sequence[Any], result: object) -> None:
        if function in _WEIGHTED and len(arguments) > 1 and arguments[1].ndim > 1:
            is_dense = function == "linear"
            inputs = arguments[0].shape[-1 if is_dense else 1]
            self.weighted.append(_Weighted(arguments[1], is_dense, inputs, self._unflattened))
        if isinstance(result, Tensor) and result.ndim > 2:
            self._unflattened = result.shape

    def _placeholder(self, tensor: Tensor | None) -> Tensor | None:
        """Return a tensor of the same shape without values. Each tensor has one such placeholder.

        Keeping the values of every layer could take more memory than the model does.
        """
        if tensor is None:
            return None
        key = id(tensor)
        if key not in self._placeholders or self._placeholders[key][0]() is not tensor:
            self._placeholders[key] = weakref.ref(tensor), torch.empty(tensor.shape, device="meta")
        return self._placeholders[key][1]


def _record(
    target: Executor, inputs: Tensor
) -> tuple[_Recorder, Literal["logits", "probabilities", "softmax"]]:
    """Run a batch, and return its calls and the kind of the model's outputs."""
    recorder = _Recorder(len(inputs))
    try:
        with torch.no_grad():
            decoded = target.forward(inputs, recorder)
    except RunError as error:
        hint = "That was while its layers were being watched. If hooks upset it, pass --black-box."
        raise InputError(error.cause, error.hint or hint) from error
    scores = decoded.scores if decoded.labels is None else decoded.labels

    def is_output(tensor: Tensor | None) -> bool:
        return tensor is not None and torch.equal(tensor.float().flatten(), scores.flatten())

    # The output is a layer too, unless the last activation is that same tensor.
    ends_in_activation = is_output(recorder.last_activation)
    recorder.enter(LOGITS, None, None)
    recorder.leave(LOGITS, scores)
    recorder.calls[LOGITS].is_duplicate = ends_in_activation
    if recorder.softmax and is_output(recorder.softmax[1]):
        return recorder, "softmax"
    return recorder, _kind_of_scores(target, scores)


def _kind_of_scores(target: Executor, scores: Tensor) -> Literal["logits", "probabilities"]:
    has_scores = not target.traits.gives_labels
    return "probabilities" if has_scores and are_probabilities(scores) else "logits"


def _choose_layers(
    module: nn.Module, small: _Recorder, large: _Recorder, globs: Sequence[str] | None
) -> tuple[Layer, ...]:
    """Return the layers that match `globs` or, without those, the activations."""
    calls = large.calls
    found = {name: layer for name in calls if (layer := _as_layer(name, small, large))}
    if globs is None:
        names = [name for name in found if calls[name].is_activation]
    else:
        names = _matching(list(found), globs)
    parameter_names = {id(parameter): name for name, parameter in module.named_parameters()}
    layers = [found[name] for name in names[:1]]
    for before, after in pairwise(names):
        between = large.weighted[calls[before].weighted_after : calls[after].weighted_after]
        layers.append(_with_weights(found[before], found[after], between, parameter_names))
    return tuple(layers)


def _as_layer(name: str, small: _Recorder, large: _Recorder) -> Layer | None:
    """Return a call as a layer, or None unless its output has neurons for each row of a batch."""
    call, small_call = large.calls[name], small.calls.get(name)
    if call.is_duplicate or call.output is None or not small_call or small_call.output is None:
        return None
    shape, small_shape = call.output.shape, small_call.output.shape
    if len(shape) != len(small_shape) or len(shape) < 2:
        return None
    row_axes = [
        axis
        for axis, size in enumerate(shape)
        if size * small.rows == small_shape[axis] * large.rows and size % large.rows == 0
    ]
    if not row_axes or shape[row_axes[0]] == 0:
        return None
    others = [axis for axis in range(len(shape)) if axis != row_axes[0]]
    # Channels come first after a convolution and last after a dense layer, unless they were moved.
    source = large.weighted[call.weighted_after - 1] if call.weighted_after else None
    expects_last = source.is_dense if source else len(shape) < 4
    likely = [others[-1], others[0]] if expects_last else [others[0], others[-1]]
    axis = next((a for a in likely if source and shape[a] == len(source.weights)), likely[0])
    is_activation = call.is_activation and call.input is not None
    is_relu, is_sigmoid = (is_activation and call.ends_in(name) for name in ("relu", "sigmoid"))
    return Layer(
        call.name, shape[axis], row_axes[0], axis, is_activation, is_relu, sigmoid=is_sigmoid
    )


def _matching(names: list[str], globs: Sequence[str]) -> list[str]:
    """Return the names that match some glob. Raise `InputError` for a glob that matches none."""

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


def _with_weights(
    before: Layer, after: Layer, between: list[_Weighted], parameter_names: dict[int, str]
) -> Layer:
    """Return `after` with the name of the weights that lead to it from `before`, if any do.

    `between` holds the dense layers and convolutions that ran between the two layers.
    """
    for weights, is_dense, inputs, unflattened in between:
        is_flattened = is_dense and inputs != before.neurons and unflattened[1:].numel() == inputs
        reads_before = inputs == before.neurons or (is_flattened and inputs % before.neurons == 0)
        if reads_before and len(weights) == after.neurons and id(weights) in parameter_names:
            interleaved = is_flattened and unflattened[1] != before.neurons
            return replace(after, weights=parameter_names[id(weights)], interleaved=interleaved)
    return after
