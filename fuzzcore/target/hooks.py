"""Watching one forward pass: modules through their hooks, functions through a torch mode.

A functional activation fires no hook, and a reused module fires its hook several times. So every
call has a name of its own: `block.relu`, `block.relu#2`, `block.gelu()`.
"""

import sys
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fuzzcore.target.layers import LayerMap, Reading, extremes, means, nonfinite

_ACTIVATIONS = frozenset(
    (
        *("relu", "relu6", "leaky_relu", "prelu", "rrelu", "elu", "selu", "celu", "gelu", "silu"),
        *("mish", "softplus", "softsign", "sigmoid", "tanh", "hardsigmoid", "hardswish"),
        "erf",  # the gate of a GELU that is written out
    )
)
# ReLU, ReLU6 and hard tanh, by their bounds: in ONNX the last two are a plain Clip.
_CLAMPS = ("clamp", "clip", "clamp_min", "hardtanh")
_ACTIVATING_BOUNDS = ((0, None), (0, 6), (-1, 1))
_SOFTMAXES = ("softmax", "log_softmax")


class ForwardHooks(TorchFunctionMode):
    """Calls `enter` and `leave` around each module and each activation function."""

    def __init__(self) -> None:
        super().__init__()
        self._calls: Counter[str] = Counter()
        #: The running modules, innermost last: each one's path, and the name of this call.
        self._stack: list[tuple[str, str]] = []
        #: The input and output of the last softmax.
        self.softmax: tuple[Tensor, Tensor] | None = None

    def enter(self, name: str, tensor: Tensor | None, module: nn.Module | None) -> None:
        """With the first input, which may be about to be overwritten."""

    def leave(self, name: str, tensor: Tensor | None) -> None:
        """With the first output."""

    def saw(self, function: str, arguments: Sequence[Any], result: object) -> None:
        """After any other torch function."""

    def only_modules(self) -> Collection[str] | None:
        """The paths of the modules to hook, if nothing else need be seen. That is faster."""
        return None

    def name_call(self, path: str) -> str:
        self._calls[path] += 1
        return path if self._calls[path] == 1 else f"{path}#{self._calls[path]}"

    @contextmanager
    def watching(self, model: nn.Module) -> Iterator[None]:
        paths = self.only_modules()
        modules = (
            model.named_modules() if paths is None else ((p, model.get_submodule(p)) for p in paths)
        )
        with ExitStack() as stack:
            if "torch._dynamo" in sys.modules:  # compiled code would skip the hooks
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            for path, module in modules:
                if path and not isinstance(module, torch.jit.ScriptModule):
                    before = module.register_forward_pre_hook(partial(self._before, path))
                    stack.callback(before.remove)
                    stack.callback(module.register_forward_hook(self._after).remove)
            with self if paths is None else nullcontext():
                yield

    def _before(self, path: str, module: nn.Module, inputs: object) -> None:
        self._stack.append((path, self.name_call(path)))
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
        kwargs, function = kwargs or {}, name_of(func)
        if is_activation(function, args, kwargs):
            owner = f"{self._stack[-1][0]}." if self._stack else ""
            name = self.name_call(f"{owner}{function}()")
            self.enter(name, _first_tensor([*args, *kwargs.values()]), None)
            result = func(*args, **kwargs)
            self.leave(name, _first_tensor(result))
            return result
        result = func(*args, **kwargs)
        if function in _SOFTMAXES and args:
            self.softmax = args[0], result
        self.saw(function, args, result)
        return result


def name_of(function: Callable[..., Any]) -> str:
    """An exported program calls overloads, such as relu_.default."""
    return str(getattr(function, "__name__", "")).partition(".")[0].rstrip("_")


def is_activation(function: str, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> bool:
    if function not in _CLAMPS:
        return function in _ACTIVATIONS
    bounds: list[Any] = [-1, 1] if function == "hardtanh" else [None, None]
    for place, key in enumerate(("min", "max")):
        given = arguments[place + 1] if len(arguments) > place + 1 else bounds[place]
        bounds[place] = keywords.get(key, keywords.get(f"{key}_val", given))
    return not any(map(torch.is_tensor, bounds)) and tuple(bounds) in _ACTIVATING_BOUNDS


def _first_tensor(value: object) -> Tensor | None:
    """Attention returns a tuple, and a Hugging Face block a mapping."""
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return next((item for item in map(_first_tensor, value) if item is not None), None)
    return value if isinstance(value, Tensor) and value.is_floating_point() else None


#: The last layer. No attribute has such a name.
LOGITS = "(logits)"


class ActivationRecorder(ForwardHooks):
    def __init__(self, anatomy: LayerMap, readings: Collection[Reading], rows: int) -> None:
        super().__init__()
        self._layers = {layer.name: layer for layer in anatomy.layers if readings}
        self._rows, self._needs_softmax = rows, anatomy.outputs == "softmax"
        self._read: dict[Reading, dict[str, Tensor]] = {reading: {} for reading in readings}
        self._nonfinite = self._read.pop("nonfinite", None)
        self._wants_values = bool(self._read.keys() - {"pre_activations"})
        self._extremes: dict[str, tuple[Tensor, Tensor]] = {}
        self._ran: set[str] = set()

    def only_modules(self) -> Collection[str] | None:
        paths = {name.partition("#")[0] for name in self._layers} - {LOGITS}
        return None if self._needs_softmax or any(path.endswith("()") for path in paths) else paths

    def enter(self, name: str, tensor: Tensor | None, module: nn.Module | None) -> None:
        layer = self._layers.get(name)
        wanted = "pre_activations" in self._read or self._nonfinite is not None
        if not (wanted and layer and layer.activation and tensor is not None):
            return
        if (arranged := layer.arranged(tensor, self._rows)) is not None:
            self._check(name, arranged)  # a sigmoid would hide an overflow
            if "pre_activations" in self._read:
                self._read["pre_activations"][name] = means(arranged)

    def leave(self, name: str, tensor: Tensor | None) -> None:
        layer = self._layers.get(name)
        if not layer or tensor is None or (arranged := layer.arranged(tensor, self._rows)) is None:
            return
        self._ran.add(name)
        self._check(name, arranged)
        if not (self._wants_values if layer.activation else self._read):
            return
        values = means(arranged)
        if "scaled_values" in self._read:
            self._extremes[name] = extremes(arranged, layer.rectified)
        for reading, by_layer in self._read.items():
            if reading != "pre_activations" or not layer.activation:
                by_layer[name] = values

    def _check(self, name: str, arranged: Tensor) -> None:
        if self._nonfinite is not None:
            self._nonfinite[name] = nonfinite(arranged) | self._nonfinite.get(name, False)

    def finish(self, logits: Tensor) -> tuple[dict[Reading, Tensor], set[str]]:
        """The readings, and the layers that did not run. Their neurons read NaN."""
        self.leave(LOGITS, logits)
        silent = self._layers.keys() - self._ran
        silent |= {name for read in self._read.values() for name in self._layers.keys() - read}
        for name in silent:
            blank = logits.new_full((self._rows, self._layers[name].neurons), torch.nan)
            self._extremes[name] = blank[:, 0], blank[:, 0]
            for by_layer in self._read.values():
                by_layer[name] = blank
            if self._nonfinite is not None:
                self._nonfinite[name] = torch.zeros_like(blank[:, :1], dtype=torch.bool)
        if self._nonfinite is not None:
            self._read["nonfinite"] = self._nonfinite
        read = {
            reading: torch.cat([by_layer[name] for name in self._layers], 1)
            for reading, by_layer in self._read.items()
        }
        if "scaled_values" in read:
            read["scaled_values"] = self._scaled(read["scaled_values"].detach())
        return read, silent

    def _scaled(self, values: Tensor) -> Tensor:
        """As if each row's whole layer had been scaled to 0..1. A constant one gives 0."""
        ends = zip(*map(self._extremes.__getitem__, self._layers), strict=True)
        low, high = (torch.stack(end, 1) for end in ends)
        neurons = torch.tensor(
            [layer.neurons for layer in self._layers.values()], device=low.device
        )
        layers = torch.repeat_interleave(neurons, output_size=values.shape[1]).expand_as(values)
        spans = (high - low).masked_fill_(high == low, torch.inf)
        return (values - low.gather(1, layers)).div_(spans.gather(1, layers))
