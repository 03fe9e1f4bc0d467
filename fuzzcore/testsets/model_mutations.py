"""DeepMutation's eight operators on a trained model. Each makes a mutant for a `with` block."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fuzzcore.errors import InputError, describe
from fuzzcore.target.hooks import is_activation, name_of

_LAYERS = ("linear", "conv1d", "conv2d", "conv3d", "batch_norm", "layer_norm")

#: Given the function that was to be called with an input, and that input.
_Change = Callable[[Callable[[Tensor], Tensor], Tensor], Tensor]
Mutant = AbstractContextManager[object]


class _Calls(TorchFunctionMode):
    """Numbers a pass's activations and layers, modules or not, and changes some."""

    def __init__(self, changes: Mapping[int, _Change]) -> None:
        super().__init__()
        self._changes, self.count = changes, 0
        #: By number: each activation's neurons, and the layers that keep their input's shape.
        self.activations: dict[int, int] = {}
        self.layers: list[int] = []

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs, name = kwargs or {}, name_of(func)
        activates = is_activation(name, args, kwargs)
        if not (args and (activates or name in _LAYERS) and getattr(args[0], "ndim", 0) > 1):
            return func(*args, **kwargs)

        def call(inputs: Tensor) -> Tensor:
            return func(inputs, *args[1:], **kwargs)  # type: ignore[no-any-return]

        number, self.count = self.count, self.count + 1
        result = self._changes[number](call, args[0]) if number in self._changes else call(args[0])
        if activates:
            self.activations[number] = result.shape[_axis(result)]
        elif result.shape == args[0].shape:
            self.layers.append(number)
        return result


class Copy(nn.Module):
    """A model that may be changed."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        try:
            self.inner = copy.deepcopy(module)
        except Exception as error:
            raise InputError(
                f"the model cannot be copied. {describe(error)}",
                "Export it to ONNX, and name that.",
            ) from error
        self.calls = _Calls({})

    def forward(self, inputs: Tensor) -> object:
        self.calls.count = 0
        with self.calls:
            return self.inner(inputs)


def _axis(tensor: Tensor) -> int:
    """A neuron is a channel of an image, or else the last dimension."""
    return 1 if tensor.ndim > 3 else tensor.ndim - 1


def _block(neurons: Tensor, call: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
    return call(inputs).index_fill_(_axis(inputs), neurons.to(inputs.device), 0)


def _invert(neurons: Tensor, call: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
    axis, neurons = _axis(inputs), neurons.to(inputs.device)
    return call(inputs.index_copy(axis, neurons, -inputs.index_select(axis, neurons)))


def _switch(order: Tensor, call: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
    outputs = call(inputs)
    return outputs.copy_(outputs.index_select(_axis(inputs), order.to(inputs.device)))


@dataclass
class Operators:
    """`model` must have run once. Operators on layers give each of their mutants once."""

    model: Copy
    rng: torch.Generator
    #: Of the weights, or of the neurons, that a mutant changes.
    share: float
    _weights: list[Tensor] = field(init=False)

    def __post_init__(self) -> None:
        tensors = self.model.state_dict(keep_vars=True).items()
        self._weights = [
            tensor.data
            for name, tensor in tensors
            if name.endswith("weight")
            and torch.is_tensor(tensor)
            and tensor.ndim > 1
            and tensor.is_floating_point()
        ]
        self._activations, self._layers = self.model.calls.activations, self.model.calls.layers

    def mutants(self, count: int) -> dict[str, list[Callable[[], Mutant]]]:
        """Up to `count` by each."""
        weights, neurons = count * bool(self._weights), count * bool(self._activations)

        def each(places: Sequence[int], change: _Change) -> list[Callable[[], Mutant]]:
            order = torch.randperm(len(places), generator=self.rng)[:count].tolist()
            return [partial(self._changed, {places[n]: change}) for n in order]

        return {
            "gaussian_noise": [self._noisy] * weights,
            "weight_shuffle": [self._shuffled] * weights,
            "neuron_block": [partial(self._on_neurons, _block)] * neurons,
            "neuron_invert": [partial(self._on_neurons, _invert)] * neurons,
            "neuron_switch": [self._switched] * neurons,
            "layer_skip": each(self._layers, lambda call, x: x.clone()),
            "layer_repeat": each(self._layers, lambda call, x: call(call(x))),
            "activation_removal": each(list(self._activations), lambda call, x: x),
        }

    def _some(self, sizes: Sequence[int]) -> list[Tensor]:
        """Positions in each of these, for a share of them all, and at least one."""
        count = max(1, round(self.share * sum(sizes)))
        drawn = torch.randint(sum(sizes), (count,), generator=self.rng).unique()
        starts = torch.tensor([0, *sizes]).cumsum(0)
        parts = drawn.tensor_split(torch.searchsorted(drawn, starts[1:-1]))
        return [part - start for part, start in zip(parts, starts, strict=False)]

    @contextmanager
    def _restoring(self) -> Iterator[None]:
        saved = [weight.clone() for weight in self._weights]
        try:
            yield
        finally:
            for weight, before in zip(self._weights, saved, strict=True):
                weight.copy_(before)

    @contextmanager
    def _noisy(self) -> Iterator[None]:
        with self._restoring():
            chosen = self._some([weight.numel() for weight in self._weights])
            for weight, places in zip(self._weights, chosen, strict=True):
                noise = torch.zeros(weight.numel())
                noise[places] = torch.randn(len(places), generator=self.rng)
                weight += noise.view(weight.shape).to(weight) * weight.std(correction=0)
            yield

    @contextmanager
    def _shuffled(self) -> Iterator[None]:
        with self._restoring():
            chosen = self._some([len(weight) for weight in self._weights])
            for weight, neurons in zip(self._weights, chosen, strict=True):
                for own in (weight[neuron] for neuron in neurons.tolist()):
                    order = torch.randperm(own.numel(), generator=self.rng).to(own.device)
                    own.copy_(own.flatten()[order].view(own.shape))
            yield

    def _neurons(self) -> Iterator[tuple[int, Tensor]]:
        chosen = zip(self._activations, self._some(list(self._activations.values())), strict=True)
        return ((number, neurons) for number, neurons in chosen if len(neurons))

    def _on_neurons(self, change: Callable[..., Tensor]) -> Mutant:
        return self._changed({n: partial(change, neurons) for n, neurons in self._neurons()})

    def _switched(self) -> Mutant:
        changes = {}
        for number, neurons in self._neurons():
            order = torch.arange(size := self._activations[number])
            for one in neurons.tolist():
                other = (
                    one + 1 + int(torch.randint(max(1, size - 1), (), generator=self.rng))
                ) % size
                order[[one, other]] = order[[other, one]]
            changes[number] = partial(_switch, order)
        return self._changed(changes)

    @contextmanager
    def _changed(self, changes: Mapping[int, _Change]) -> Iterator[None]:
        self.model.calls = _Calls(changes)
        try:
            yield
        finally:
            self.model.calls = _Calls({})
