"""DeepMutation's three source-level operators on the network that is about to be trained.

The `edit` of the unmutated training is a `NetworkSurvey`. It watches the network's first forward
pass, and so finds the places for faults. The `edit` of a mutant changes one such place. No edit
draws a random number, so a mutant starts from the same weights as the original.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fuzzcore.testsets.mutation_score import Interceptor

Edit = Callable[[nn.Module], nn.Module]

#: The added layers keep any shape and take any batch size. A ReLU would often change nothing.
_ADDED_LAYERS = (nn.Tanh, nn.Sigmoid)
#: What each operator needs, for the note that says why it does not apply.
NETWORK_OPERATORS = {
    "layer_addition": "dense, convolutional or normalisation layer",
    "layer_removal": "dense, convolutional or normalisation layer that keeps its input's shape",
    "activation_removal": "activation function",
}
_LAYERS = (
    *(nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d),
    *(nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.LayerNorm, nn.GroupNorm),
)
#: Each of these modules makes one call that the `Interceptor` counts as an activation.
_ACTIVATIONS = (
    *(nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.PReLU, nn.ELU, nn.SELU, nn.GELU, nn.SiLU, nn.Mish),
    *(nn.Hardswish, nn.Softplus, nn.Sigmoid, nn.Tanh),
)


class NetworkSurvey:
    """An `edit` that changes nothing, and finds the edits that would apply to the network."""

    def __init__(self) -> None:
        self._is_called = self._has_run = self._is_hidden = False
        self._hooks, self._calls = ExitStack(), _CallHooks(Interceptor({}))
        #: For each layer that ran, by its path: whether it always kept its input's shape.
        self._layers: dict[str, bool] = {}
        #: The path of the module that made a call of an activation, by the call's number.
        self._activation_modules: dict[int, str] = {}

    def __call__(self, network: nn.Module) -> nn.Module:
        if not isinstance(network, nn.Module):
            raise TypeError(f"edit takes a torch.nn.Module, and got a {type(network).__name__}")
        if self._is_called:
            raise ValueError("edit must be called only once, with the whole network")
        self._is_called = True
        self._is_hidden = any(isinstance(m, torch.jit.ScriptModule) for m in network.modules())
        if not self._is_hidden:
            for path, module in network.named_modules():
                self._hooks.enter_context(module.register_forward_hook(partial(self._note, path)))
            self._hooks.enter_context(self._calls.attach_to(network))
            self._hooks.enter_context(network.register_forward_hook(self._finish))
        return network

    def __deepcopy__(self, memo: object) -> "NetworkSurvey":
        return self  # A copy of the network must report to this survey too.

    def _note(self, path: str, module: nn.Module, inputs: tuple[object, ...], output: Any) -> None:
        if self._has_run or not inputs or not isinstance(inputs[0], Tensor):
            return
        if isinstance(module, _LAYERS):
            keeps_shape = getattr(output, "shape", None) == inputs[0].shape
            self._layers[path] = self._layers.get(path, True) and keeps_shape
        elif isinstance(module, _ACTIVATIONS) and inputs[0].ndim > 1:
            self._activation_modules[self._calls.interceptor.call_count - 1] = path

    def _finish(self, *_: object) -> None:
        """End the survey after the first forward pass, so that the training is not slowed."""
        self._has_run = True
        self._hooks.close()

    def edits(self) -> dict[str, list[Edit]]:
        """Return, by operator, every edit that applies to the network."""
        modules = dict.fromkeys(self._activation_modules.values())
        functions = self._calls.interceptor.activations.keys() - self._activation_modules.keys()
        return {
            "layer_addition": [
                partial(_add_layer, path, kind) for path in self._layers for kind in _ADDED_LAYERS
            ],
            "layer_removal": [
                partial(_remove, path) for path, keeps in self._layers.items() if keeps and path
            ],
            "activation_removal": [
                *(partial(_remove, path) for path in modules),
                *(partial(_skip_call, number) for number in sorted(functions)),
            ],
        }

    def why_no_edit(self, operator: str) -> str:
        """Return why an operator has no edit, as a part of a sentence."""
        if not self._is_called:
            return "the training function never calls `edit`"
        if self._is_hidden:
            return "TorchScript hides the network's layers"
        if not self._has_run:
            return "the network that `edit` returned was never called"
        return f"the network has no {NETWORK_OPERATORS[operator]}"


class _CallHooks:
    """Hooks that run each forward pass of a network under an `Interceptor`."""

    def __init__(self, interceptor: Interceptor) -> None:
        self.interceptor = interceptor

    def attach_to(self, network: nn.Module) -> ExitStack:
        """Register the hooks. Closing the result removes them."""
        hooks = ExitStack()
        hooks.enter_context(network.register_forward_pre_hook(self._enter))
        hooks.enter_context(network.register_forward_hook(self._leave, always_call=True))
        return hooks

    def __deepcopy__(self, memo: object) -> "_CallHooks":
        return self

    def _enter(self, *_: object) -> None:
        self.interceptor.call_count = 0
        self.interceptor.__enter__()  # type: ignore[no-untyped-call]

    def _leave(self, *_: object) -> None:
        self.interceptor.__exit__(None, None, None)  # type: ignore[no-untyped-call]


def _add_layer(path: str, kind: type[nn.Module], network: nn.Module) -> nn.Module:
    return _replace(network, path, nn.Sequential(network.get_submodule(path), kind()))


def _remove(path: str, network: nn.Module) -> nn.Module:
    return _replace(network, path, nn.Identity())


def _replace(network: nn.Module, path: str, new: nn.Module) -> nn.Module:
    """Put `new` in every place of the module at `path`, which may be the network itself."""
    old = network.get_submodule(path)
    if old is network:
        return new
    for place, module in list(network.named_modules(remove_duplicate=False)):
        if module is old:
            network.set_submodule(place, new)
    return network


def _skip_call(number: int, network: nn.Module) -> nn.Module:
    """Remove an activation that is a function, and so has no module to replace."""
    _CallHooks(Interceptor({number: _unchanged})).attach_to(network)
    return network


def _unchanged(activation: object, inputs: Tensor) -> Tensor:
    return inputs
