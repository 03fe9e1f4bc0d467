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


class Watcher(TorchFunctionMode):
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
