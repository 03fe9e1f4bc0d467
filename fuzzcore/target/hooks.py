"""Hooks that observe one forward pass, and record the values of the model's neurons.

Modules are observed through forward hooks. A functional activation fires no hook, so functions are
observed through a torch function mode. A reused module fires its hook several times, so each call
has a name of its own: `block.relu`, `block.relu#2`, `block.gelu()`.
"""

import sys
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fuzzcore.target.layers import Layer, LayerMap, Reading

#: The name of the last layer. The parentheses prevent a clash with the name of a module.
LOGITS = "(logits)"

_ACTIVATIONS = {
    "celu",
    "elu",
    "erf",  # It is the gate of a GELU that is written out.
    "gelu",
    "hardsigmoid",
    "hardswish",
    "leaky_relu",
    "mish",
    "prelu",
    "relu",
    "relu6",
    "rrelu",
    "selu",
    "sigmoid",
    "silu",
    "softplus",
    "softsign",
    "tanh",
}
_CLAMPS = ("clamp", "clip", "clamp_min", "hardtanh")
_MAXIMA = ("maximum", "max", "fmax")
#: The bounds that make a clamp a ReLU, a ReLU6 or a hard tanh. ONNX writes the last two as Clip.
_ACTIVATION_BOUNDS = ((0, None), (0, 6), (-1, 1))
#: How many of a ReLU's values are searched for a 0 before all of them are.
_VALUES_SEARCHED_FIRST = 256
#: The readings that are taken from an activation's input. For any other layer, they are taken from
#: its output.
_BEFORE_ACTIVATION: tuple[Reading, ...] = ("pre_activations", "peaks")


class ForwardHooks(TorchFunctionMode):
    """Base class that calls `enter` and `leave` around each module and activation function."""

    def __init__(self) -> None:
        super().__init__()
        self._call_counts: Counter[str] = Counter()
        #: The path and the call's name of each running module, with the innermost last.
        self._stack: list[tuple[str, str]] = []
        #: The input and output of the last softmax.
        self.softmax: tuple[Tensor, Tensor] | None = None
        #: The names of the calls for which `_is_written_relu` holds.
        self.written: set[str] = set()

    def enter(self, name: str, tensor: Tensor | None, module: nn.Module | None) -> None:
        """Receive a call's first input, which the call may overwrite. Functions have no module."""

    def leave(self, name: str, tensor: Tensor | None) -> None:
        """Receive a call's first output."""

    def on_function(self, function: str, arguments: Sequence[Any], result: object) -> None:
        """Receive a finished call of a torch function that is not an activation."""

    def only_modules(self) -> Collection[str] | None:
        """Return the paths of the modules to hook, or None to see every module and function.

        Hooking a few modules is faster.
        """
        return None

    @contextmanager
    def attached_to(self, model: nn.Module) -> Iterator[None]:
        """Attach the hooks to `model` for the length of a `with` block."""
        paths = self.only_modules()
        modules = (
            model.named_modules() if paths is None else ((p, model.get_submodule(p)) for p in paths)
        )
        with ExitStack() as stack:
            if "torch._dynamo" in sys.modules:  # Compiled code would skip the hooks.
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            for path, module in modules:
                if path and not isinstance(module, torch.jit.ScriptModule):
                    stack.enter_context(
                        module.register_forward_pre_hook(partial(self._before, path))
                    )
                    stack.enter_context(module.register_forward_hook(self._after))
            if paths is None:
                stack.enter_context(self)
            yield

    def _name_call(self, path: str) -> str:
        """Count a call, and return its name: `path` for the first, and then `path#2` and so on."""
        self._call_counts[path] += 1
        return path if self._call_counts[path] == 1 else f"{path}#{self._call_counts[path]}"

    def _before(self, path: str, module: nn.Module, inputs: object) -> None:
        self._stack.append((path, self._name_call(path)))
        self.enter(self._stack[-1][1], _first_tensor(inputs), module)

    def _after(self, module: nn.Module, inputs: object, output: object) -> None:
        self.leave(self._stack.pop()[1], _first_tensor(output))

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs, function = kwargs or {}, function_name(func)
        is_named = is_activation(function, args, kwargs)
        if is_named or _is_written_relu(function, args, kwargs):
            owner = f"{self._stack[-1][0]}." if self._stack else ""
            name = self._name_call(f"{owner}{function}()")
            if not is_named:
                self.written.add(name)
            is_second = function in _MAXIMA and _is_zero(args[0])
            self.enter(name, _first_tensor([*args[is_second:], *kwargs.values()]), None)
            result = func(*args, **kwargs)
            self.leave(name, _first_tensor(result))
            return result
        result = func(*args, **kwargs)
        if function in ("softmax", "log_softmax") and args:
            self.softmax = args[0], result
        self.on_function(function, args, result)
        return result


def function_name(function: Callable[..., Any]) -> str:
    """Return a torch function's plain name: `relu` for `relu_` and the overload `relu_.default`."""
    return str(getattr(function, "__name__", "")).partition(".")[0].rstrip("_")


def is_activation(function: str, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> bool:
    """Return whether this call of a torch function is an activation. A clamp's bounds decide."""
    if function not in _CLAMPS:
        return function in _ACTIVATIONS
    bounds = _bounds(function, arguments, keywords)
    return not any(map(torch.is_tensor, bounds)) and tuple(bounds) in _ACTIVATION_BOUNDS


def _is_written_relu(function: str, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> bool:
    """Return whether a call is a ReLU by other means, such as `clamp(x, 0, 1)` or `maximum(x, 0)`.

    A fault can hide behind it just as well.
    """
    if function in _CLAMPS:
        return _is_zero(_bounds(function, arguments, keywords)[0])
    if function in _MAXIMA and len(arguments) == 2 and all(map(torch.is_tensor, arguments)):
        return _is_zero(arguments[0]) != _is_zero(arguments[1])
    if function in ("threshold", "_threshold") and len(arguments) >= 3:
        return _is_zero(arguments[1]) and _is_zero(arguments[2])
    if function == "where" and len(arguments) == 3 and _is_zero(arguments[2]):
        # The method takes the values first, and the function the condition.
        values, condition = sorted(arguments[:2], key=lambda x: _first_tensor(x) is None)
        if _first_tensor(values) is not None and torch.is_tensor(condition):
            return bool(condition.equal(values > 0) or condition.equal(values >= 0))
    return False


def _is_zero(value: Any) -> bool:
    """Return whether a number is 0, or a tensor is 0 throughout and needs no gradient."""
    return not (value.requires_grad or value.any()) if torch.is_tensor(value) else value == 0


def _bounds(function: str, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> list[Any]:
    """Return the lower and the upper bound of a clamp. Each may be None."""
    bounds: list[Any] = [-1, 1] if function == "hardtanh" else [None, None]
    for index, key in enumerate(("min", "max")):
        positional = arguments[index + 1] if len(arguments) > index + 1 else bounds[index]
        bounds[index] = keywords.get(key, keywords.get(f"{key}_val", positional))
    return bounds


def _first_tensor(value: object) -> Tensor | None:
    """Return the first floating-point tensor in `value`, or None.

    Attention returns a tuple, and a Hugging Face block returns a mapping.
    """
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return next((item for item in map(_first_tensor, value) if item is not None), None)
    return value if isinstance(value, Tensor) and value.is_floating_point() else None


class ActivationRecorder(ForwardHooks):
    """Takes the readings that components ask for, from one forward pass of `rows` rows.

    With `held`, which is `[rows, neurons]`, it also overwrites each neuron's output with its value
    there, unless that is NaN.
    """

    def __init__(
        self,
        layer_map: LayerMap,
        readings: Collection[Reading],
        rows: int,
        held: Tensor | None = None,
    ) -> None:
        super().__init__()
        is_needed = readings or held is not None
        self._layers = {layer.name: layer for layer in layer_map.layers} if is_needed else {}
        self._held: dict[str, Tensor] = {}
        if held is not None:
            parts = zip(
                self._layers, held.split([e.neurons for e in layer_map.layers], 1), strict=True
            )
            self._held = {name: part for name, part in parts if not part.isnan().all()}
        self._rows, self._needs_softmax = rows, layer_map.outputs == "softmax"
        #: For each reading except "nonfinite", the `[rows, neurons]` values of each layer.
        self._values: dict[Reading, dict[str, Tensor]] = {reading: {} for reading in readings}
        #: The `[rows, 1]` flags of each layer, or None if nothing asks for them.
        self._nonfinite = self._values.pop("nonfinite", None)
        self._extremes: dict[str, tuple[Tensor, Tensor]] = {}
        self._layers_run: set[str] = set()

    def only_modules(self) -> Collection[str] | None:
        paths = {name.partition("#")[0] for name in self._layers} - {LOGITS}
        return None if self._needs_softmax or any(path.endswith("()") for path in paths) else paths

    def enter(self, name: str, tensor: Tensor | None, module: nn.Module | None) -> None:
        layer = self._layers.get(name)
        readings = [reading for reading in self._values if reading in _BEFORE_ACTIVATION]
        if not ((readings or self._nonfinite is not None) and layer and layer.activation):
            return
        if (tensor := _by_neuron(tensor, layer, self._rows)) is not None:
            self._record_nonfinite(name, tensor)  # A sigmoid's output would hide an overflow.
            self._record(name, tensor, readings)

    def leave(self, name: str, tensor: Tensor | None) -> None:
        layer = self._layers.get(name)
        if not layer or (tensor := _by_neuron(tensor, layer, self._rows)) is None:
            return
        self._layers_run.add(name)
        if name in self._held:
            held = self._held[name].view(*tensor.shape[:2], *[1] * (tensor.ndim - 2))
            tensor.copy_(tensor.where(held.isnan(), held))
        self._record_nonfinite(name, tensor)
        if "scaled_values" in self._values:
            self._extremes[name] = _row_extremes(tensor, layer.rectified)
        readings = [r for r in self._values if r not in _BEFORE_ACTIVATION or not layer.activation]
        self._record(name, tensor, readings)

    def _record(self, name: str, tensor: Tensor, readings: Sequence[Reading]) -> None:
        """Take these readings from a layer's `[rows, neurons, ...]` tensor."""
        means = _neuron_means(tensor) if set(readings) - {"peaks"} else tensor
        for reading in readings:
            self._values[reading][name] = _neuron_peaks(tensor) if reading == "peaks" else means

    def _record_nonfinite(self, name: str, tensor: Tensor) -> None:
        """Flag the rows in which the layer's tensor holds NaN or infinity."""
        if self._nonfinite is None:
            return
        # A finite sum quickly clears every row. The sum of finite values can overflow, though.
        if tensor.sum(dtype=torch.float32).isfinite():
            flags = tensor.new_zeros((len(tensor), 1), dtype=torch.bool)
        else:
            flags = ~tensor.isfinite().flatten(1).all(1, keepdim=True)
        self._nonfinite[name] = flags | self._nonfinite.get(name, False)

    def finish(self, logits: Tensor) -> tuple[dict[Reading, Tensor], set[str]]:
        """Return the readings, and the names of the layers that did not run.

        A reading is `[rows, neurons of all layers]`, with NaN for a layer that did not run.
        "nonfinite" is `[rows, layers]`.
        """
        self.leave(LOGITS, logits)
        skipped = self._layers.keys() - self._layers_run.intersection(*self._values.values())
        for name in skipped:
            blank = logits.new_full((self._rows, self._layers[name].neurons), torch.nan)
            self._extremes[name] = blank[:, 0], blank[:, 0]
            for by_layer in self._values.values():
                by_layer[name] = blank
            if self._nonfinite is not None:
                self._nonfinite[name] = torch.zeros_like(blank[:, :1], dtype=torch.bool)
        if self._nonfinite is not None:
            self._values["nonfinite"] = self._nonfinite
        readings = {
            reading: torch.cat([by_layer[name] for name in self._layers], 1)
            for reading, by_layer in self._values.items()
        }
        if "scaled_values" in readings:
            readings["scaled_values"] = self._scale(readings["scaled_values"])
        return readings, skipped

    def _scale(self, values: Tensor) -> Tensor:
        """Return the values as if each row of each layer had been scaled to 0..1.

        A row in which a layer is constant gives 0.
        """
        low = torch.stack([self._extremes[name][0] for name in self._layers], 1)
        high = torch.stack([self._extremes[name][1] for name in self._layers], 1)
        sizes = torch.tensor([layer.neurons for layer in self._layers.values()], device=low.device)
        layer_index = torch.repeat_interleave(sizes, output_size=values.shape[1]).expand_as(values)
        spans = (high - low).masked_fill_(high == low, torch.inf)
        return (values - low.gather(1, layer_index)) / spans.gather(1, layer_index)


def _by_neuron(tensor: Tensor | None, layer: Layer, rows: int) -> Tensor | None:
    """Return a view of a layer's tensor as `[rows, neurons, ...]`, or None if it does not fit."""
    axes = layer.row_axis, layer.neuron_axis
    if tensor is None or tensor.ndim <= max(axes):
        return None
    if axes != (0, 1):
        tensor = tensor.movedim(axes, (0, 1))
    if tensor.shape[1] != layer.neurons or len(tensor) % rows or not tensor.numel():
        return None
    if len(tensor) > rows:  # The model folded each row's windows or tokens into the batch.
        tensor = tensor.unflatten(0, (rows, -1)).transpose(1, 2)
    return tensor


def _neuron_means(tensor: Tensor) -> Tensor:
    """Return `[rows, neurons]` means. They are a copy, since the model may overwrite its tensor."""
    tensor = tensor.float()
    return tensor.mean(tuple(range(2, tensor.ndim))) if tensor.ndim > 2 else tensor.clone()


def _neuron_peaks(tensor: Tensor) -> Tensor:
    """Return `[rows, neurons]`: a copy of each neuron's greatest value at any position."""
    if tensor.ndim == 2:
        return tensor.to(torch.float32, copy=True)
    if tensor.requires_grad:  # `amax` would spread the gradient over all equal positions.
        return tensor.flatten(2).max(2).values.float()
    return tensor.amax(tuple(range(2, tensor.ndim))).float()


def _row_extremes(tensor: Tensor, is_relu: bool) -> tuple[Tensor, Tensor]:
    """Return the least and the greatest value of each row, as `[rows]` each."""
    # Flatten in memory order, which spares a channels-last tensor a slow copy.
    order = sorted(range(1, tensor.ndim), key=tensor.stride, reverse=True)
    flat = tensor.permute(0, *order).flatten(1).float()
    if flat.requires_grad:  # The model may overwrite the values that the gradient needs.
        flat = flat.clone()
    if is_relu:
        # Any 0 is a ReLU's least value, and there is usually one near the start of a row.
        low = flat[:, :_VALUES_SEARCHED_FIRST].amin(1)
        if not low.any():
            return low, flat.amax(1)
    return flat.amin(1), flat.amax(1)
