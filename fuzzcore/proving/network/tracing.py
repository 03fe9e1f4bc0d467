"""Following one input through the model, call by call. What is not understood is refused."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fuzzcore.errors import InputError
from fuzzcore.proving.network.affine import Circuit, TooLarge
from fuzzcore.proving.network.layers import Network
from fuzzcore.proving.network.operations import RULES, Call, Unsupported, Value, leaves, replaced
from fuzzcore.target.target import Target

#: They tell of a tensor's form, and nothing of its values.
_FORMS = {
    *("device", "dim", "dtype", "is_complex", "is_contiguous", "is_cuda", "is_floating_point"),
    *("layout", "len", "ndim", "ndimension", "new_ones", "new_zeros", "numel", "requires_grad"),
    *("shape", "size", "stride", "full_like", "ones_like", "zeros_like", "is_nested", "sym_size"),
}
#: They keep the order of the outputs, so they may come last.
_ENDINGS = ("softmax", "log_softmax", "sigmoid")
_RANDOM = ("rand", "normal", "bernoulli", "uniform")
_SUPPORTED = (
    "verify takes ReLU networks of dense, convolutional, batch-norm, average-pool, max-pool and "
    "residual layers. `fuzzcore sweep` and `fuzzcore run` take any model."
)


@dataclass(frozen=True)
class Traced:
    network: Network
    #: The softmax, log_softmax or sigmoid that follows it in the model, if any.
    ending: str | None


class _Tracer(TorchFunctionMode):
    def __init__(self, inputs: Tensor) -> None:
        super().__init__()
        self.circuit = Circuit(inputs.numel())
        self.layers: list[str] = []
        #: The model may catch an error and go on, so the first is kept here.
        self.refusal: InputError | None = None
        self.endings: dict[Value, str] = {}
        # By their memory: the tensors are kept alive, so that no other takes their place.
        self._known: dict[int, dict[int, Value]] = {}
        self._alive: list[Tensor] = []
        self._bind(inputs, Value(inputs.shape, self.circuit.inputs))

    def value_of(self, leaf: Any) -> Any:
        if not isinstance(leaf, Tensor) or not leaf.numel():
            return leaf
        if leaf.is_quantized or (leaf.is_floating_point() and leaf.itemsize < 4):
            raise Unsupported("in reduced precision")
        sharing = self._known.get(leaf.untyped_storage().data_ptr())
        if sharing is None and leaf.grad_fn is None:
            plain = leaf.detach().cpu()
            return plain.double() if leaf.is_floating_point() else plain
        if id(leaf) not in (sharing or {}):
            raise Unsupported("on a value that was changed out of sight, as in TorchScript")
        return (sharing or {})[id(leaf)]

    def __torch_function__(
        self, function: Any, types: Any, arguments: Sequence[Any] = (), keywords: Any = None
    ) -> Any:
        keywords, full_name = keywords or {}, _name_of(function)
        name = full_name.strip("_")
        if name in _FORMS or self.refusal:
            return function(*arguments, **keywords)
        try:
            if name.startswith(_RANDOM):
                raise Unsupported
            given = replaced([arguments, keywords], self.value_of)
            if not any(isinstance(leaf, Value) for leaf in leaves(given)):
                return function(*arguments, **keywords)
            if name not in (*RULES, *_ENDINGS) or "out" in keywords:
                raise Unsupported
            result = function(*arguments, **keywords)
            call = Call(self.circuit, function, given[0], given[1], torch.Size(), None)
            is_in_place = full_name.startswith("__i") or full_name == f"{name}_"
            self._record(name, call, result, is_in_place or keywords.get("inplace", False))
            return result
        except Unsupported as use:
            place = f"the layer {self.layers[-1]}" if self.layers else "the model"
            what = f"{name} {use}".strip()
            self.refusal = InputError(f"{place} uses {what}, which cannot be verified.", _SUPPORTED)
        except TooLarge:
            self.refusal = _too_large()
        raise self.refusal

    def _record(self, name: str, call: Call, result: Any, is_in_place: bool) -> None:
        is_single = isinstance(result, Tensor)
        for place, tensor in enumerate([result] if is_single else result):
            if not (isinstance(tensor, Tensor) and tensor.dtype in (torch.float32, torch.float64)):
                raise Unsupported("with a result that is neither float32 nor float64")
            value = self._value(
                name, replace(call, shape=tensor.shape, part=None if is_single else place)
            )
            if is_in_place:  # its views are no longer what they were
                self._known[tensor.untyped_storage().data_ptr()] = {}
            self._bind(tensor, value)

    def _value(self, name: str, call: Call) -> Value:
        first = call.values[0]
        ending = next((self.endings[value] for value in call.values if value in self.endings), None)
        if ending and RULES.get(name) is not RULES["view"]:
            raise Unsupported(f"after {ending}")
        if name in _ENDINGS:
            axis = call.get(1, "dim")
            if name != "sigmoid" and call.shape[-1 if axis is None else axis] != call.shape.numel():
                raise Unsupported("over a part of the values")
            affine, ending = first.affine, name
        else:
            affine = RULES[name](call)
        value = Value(call.shape, affine)
        if ending:
            self.endings[value] = ending
        return value

    def _bind(self, tensor: Tensor, value: Value) -> None:
        self._known.setdefault(tensor.untyped_storage().data_ptr(), {})[id(tensor)] = value
        self._alive.append(tensor)


def _name_of(function: Any) -> str:
    name = str(getattr(function, "__name__", function))
    if name == "__get__":  # a property
        return str(getattr(function.__self__, "__name__", name))
    return name.partition(".")[0]  # the overloads of an exported program


def _too_large() -> InputError:
    return InputError(
        "the model is too large to verify: its layers have tens of millions of connections.",
        "`fuzzcore sweep` and `fuzzcore run` take any model.",
    )


@contextmanager
def _naming_layers(module: nn.Module, stack: list[str]) -> Iterator[None]:
    def entering(name: str) -> Callable[..., None]:
        return lambda layer, _: stack.append(f"'{name}' ({type(layer).__name__})")

    def leave(*_: object) -> None:
        stack.pop()

    hooks = []
    for name, layer in module.named_modules():
        if name:
            hooks.append(layer.register_forward_pre_hook(entering(name)))
            hooks.append(layer.register_forward_hook(leave))
    try:
        yield
    finally:
        for hook in hooks:
            hook.remove()


def trace(target: Target, examples: Tensor) -> Traced:
    """From inputs, before their normalisation, to what the model returns.

    The first of the `examples` is followed, and all of them check the result.
    """
    if target.black_box:
        raise InputError(f"{target.role} is a black box, so its layers are hidden.", _SUPPORTED)
    if any(isinstance(layer, torch.jit.ScriptModule) for layer in target.module.modules()):
        raise InputError("TorchScript hides the model's layers.", "Export it to ONNX or .pt2.")
    inputs = examples[:1].clone().requires_grad_()  # what is computed out of sight then shows
    tracer, cut = _Tracer(inputs), target.outputs.cut
    try:
        target.outputs.cut = None
        with _naming_layers(target.module, tracer.layers), torch.enable_grad(), tracer:
            scores = target.forward(inputs)
        value = tracer.value_of(scores)
        if not isinstance(value, Value):
            raise InputError("the model's outputs do not follow from its input.", _SUPPORTED)
        traced = Traced(Network.of(tracer.circuit, value.affine), tracer.endings.get(value))
        expected = target(examples).cpu().double()
    except TooLarge:
        raise _too_large() from None
    except Unsupported as use:
        raise InputError(f"the model's answer rests {use}.", _SUPPORTED) from None
    finally:
        target.outputs.cut = cut
        if tracer.refusal:
            raise tracer.refusal from None
    _require_faithful(traced, examples, expected)
    return traced


def _require_faithful(traced: Traced, examples: Tensor, expected: Tensor) -> None:
    maps = (layer.affine for layer in traced.network.layers)
    if not all(np.isfinite(a.bias).all() and np.isfinite(a.matrix.data).all() for a in maps):
        raise InputError("the model's weights hold NaN or infinity.", "Load other weights.")
    outputs = traced.network(examples.flatten(1).cpu().double())
    allowance = 1e-4 * max(1, float(outputs.abs().max()))
    if traced.ending:
        outputs = getattr(outputs, traced.ending)(*([] if traced.ending == "sigmoid" else [1]))
    if outputs.shape != expected.shape or not outputs.allclose(expected, 0, allowance):
        raise InputError(
            "the model answers otherwise than the layers that were seen in it, so a proof about "
            "those would not cover it.",
            "It may be random, depend on its batch, or compute outside torch. " + _SUPPORTED,
        )
