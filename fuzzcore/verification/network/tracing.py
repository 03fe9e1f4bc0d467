"""Following one input through the model, call by call. What is not understood is refused."""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NoReturn
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from fuzzcore.errors import InputError
from fuzzcore.target.executor import Executor
from fuzzcore.target.model import Model, weights_digest
from fuzzcore.verification.network.affine import TooLarge
from fuzzcore.verification.network.layers import Network
from fuzzcore.verification.network.operations import (
    RULES,
    Call,
    Unsupported,
    Value,
    leaves,
    replaced,
)
from fuzzcore.verification.network.rounding import Recording

#: They tell of a tensor's form, and nothing of its values.
_FORMS = {
    *("device", "dim", "dtype", "is_complex", "is_contiguous", "is_cuda", "is_floating_point"),
    *("layout", "len", "ndim", "ndimension", "new_ones", "new_zeros", "numel", "requires_grad"),
    *("shape", "size", "stride", "full_like", "ones_like", "zeros_like", "is_nested", "sym_size"),
}
#: They keep the order of the outputs, so they may come last.
_ENDINGS = ("softmax", "log_softmax", "sigmoid")
_RANDOM = ("rand", "normal", "bernoulli", "uniform")
SUPPORTED = (
    "verify takes ReLU networks of dense, convolutional, batch-norm, average-pool, max-pool and "
    "residual layers. `fuzzcore sweep` and `fuzzcore run` take any model."
)


@dataclass(frozen=True)
class Traced:
    network: Network
    #: The softmax, log_softmax or sigmoid that follows it in the model, if any.
    ending: str | None


class _Tracer(TorchFunctionMode):
    def __init__(self, inputs: Tensor, is_recording: bool) -> None:
        """Without recording, it only checks that the model calls nothing unknown."""
        super().__init__()
        self.recording, self._is_recording = Recording(inputs.numel()), is_recording
        self.layers: list[tuple[str, nn.Module]] = []
        #: The model may catch an error and go on, so the first is kept here.
        self.refusal: InputError | None = None
        self.endings: dict[Value, str] = {}
        #: Whether torch is at work on a call that the tracer has seen.
        self.is_in_call = False
        # By their memory: the tensors are kept alive, so that no other takes their place.
        self._known: dict[int, dict[int, Value]] = {}
        self._alive: list[Tensor] = []
        self._bind(inputs, Value(inputs.shape, inputs.dtype, self.recording.inputs))

    def depends_on_input(self, leaf: Any) -> bool:
        return isinstance(leaf, Tensor) and bool(leaf.numel()) and _memory_of(leaf) in self._known

    def value_of(self, leaf: Any) -> Any:
        if isinstance(leaf, torch.Generator):
            raise Unsupported("at random")
        if not isinstance(leaf, Tensor) or not leaf.numel():
            return leaf
        if leaf.is_quantized or (leaf.is_floating_point() and leaf.itemsize < 4):
            raise Unsupported("in reduced precision")
        if type(leaf) not in (Tensor, nn.Parameter):
            raise Unsupported(f"on a {type(leaf).__name__}")
        sharing = self._known.get(_memory_of(leaf))
        if sharing is None and leaf.grad_fn is None:
            plain = leaf.detach().cpu()
            return plain.double() if leaf.is_floating_point() else plain
        if id(leaf) not in (sharing or {}):
            raise Unsupported("on a value that was changed out of sight, as through another view")
        return (sharing or {})[id(leaf)]

    def refuse(self, what: str) -> NoReturn:
        place = "the model"
        if self.layers:
            name, layer = self.layers[-1]
            place = f"the layer '{name}' ({type(layer).__name__})"
        refusal = InputError(f"{place} uses {what}, which cannot be verified.", SUPPORTED)
        self.refusal = self.refusal or refusal
        raise self.refusal

    def __torch_function__(
        self, function: Any, types: Any, arguments: Sequence[Any] = (), keywords: Any = None
    ) -> Any:
        if self.refusal or self.is_in_call:
            return function(*arguments, **keywords or {})
        full_name, self.is_in_call = _name_of(function), True
        try:
            return self._follow(full_name, function, arguments, keywords or {})
        except Unsupported as use:
            self.refuse(f"{full_name.strip('_')} {use}".strip())
        except TooLarge:
            self.refusal = _too_large()
            raise self.refusal from None
        finally:
            self.is_in_call = False

    def _follow(
        self, full_name: str, function: Any, arguments: Sequence[Any], keywords: dict[str, Any]
    ) -> Any:
        name = full_name.strip("_")
        others = leaves([arguments[1:], [v for key, v in keywords.items() if key != "input"]])
        if name in _FORMS and not any(map(self.depends_on_input, others)):
            return function(*arguments, **keywords)
        if name.startswith(_RANDOM):
            raise Unsupported
        given = replaced([arguments, keywords], self.value_of)
        if not any(isinstance(leaf, Value) for leaf in leaves(given)):
            return function(*arguments, **keywords)
        if name not in (*RULES, *_ENDINGS) or keywords.get("out") is not None:
            raise Unsupported
        if _rounds_products(self._alive[0].device):
            self.refusal = InputError(
                "torch is set to multiply matrices in less than float32, which no proof covers.",
                "Call torch.set_float32_matmul_precision('highest').",
            )
            raise self.refusal
        result = function(*arguments, **keywords)
        folded = getattr(self.layers[-1][1], "folded_sizes", None) if self.layers else None
        call = Call(
            self.recording, function, given[0], given[1], torch.Size(), torch.float32, None, folded
        )
        is_in_place = full_name.startswith("__i") or full_name == f"{name}_"
        self._record(name, call, result, is_in_place or keywords.get("inplace", False))
        return result

    def _record(self, name: str, call: Call, result: Any, is_in_place: bool) -> None:
        is_single = not isinstance(result, list | tuple)
        for place, tensor in enumerate([result] if is_single else result):
            if not (isinstance(tensor, Tensor) and tensor.dtype in (torch.float32, torch.float64)):
                raise Unsupported("with a result that is neither float32 nor float64")
            part = None if is_single else place
            if not tensor.numel():
                continue
            value = call.values[0]
            if self._is_recording:
                own = replace(call, shape=tensor.shape, dtype=tensor.dtype, part=part)
                value = self._value(name, own)
            if is_in_place:  # its views are no longer what they were
                self._known[_memory_of(tensor)] = {}
            self._bind(tensor, value)

    def _value(self, name: str, call: Call) -> Value:
        ending = next((self.endings[value] for value in call.values if value in self.endings), None)
        if ending and RULES.get(name) is not RULES["view"]:
            raise Unsupported(f"after {ending}")
        if name in _ENDINGS:
            axis = call.get(1, "dim")
            if name != "sigmoid" and call.shape[-1 if axis is None else axis] != call.shape.numel():
                raise Unsupported("over a part of the values")
            computed, ending = call.cast(call.values[0]), name
        else:
            computed = RULES[name](call)
        value = Value(call.shape, call.dtype, computed)
        if ending:
            self.endings[value] = ending
        return value

    def _bind(self, tensor: Tensor, value: Value) -> None:
        self._known.setdefault(_memory_of(tensor), {})[id(tensor)] = value
        self._alive.append(tensor)


class _Unseen(TorchDispatchMode):
    """Refuses the kernels that run on the input without a call that the tracer has seen."""

    def __init__(self, tracer: _Tracer) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._tracer = tracer

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise torch imports its compiler, which takes seconds.

    def __torch_dispatch__(
        self, function: Any, types: Any, arguments: Sequence[Any] = (), keywords: Any = None
    ) -> Any:
        tracer = self._tracer
        if tracer.is_in_call or tracer.refusal:
            return function(*arguments, **keywords or {})
        tracer.is_in_call = True
        try:
            if any(map(tracer.depends_on_input, leaves([arguments, keywords]))):
                tracer.refuse(f"{_name_of(function).strip('_')} out of sight, as in compiled code")
            return function(*arguments, **keywords or {})
        finally:
            tracer.is_in_call = False


def _memory_of(tensor: Tensor) -> int:
    try:
        return tensor.untyped_storage().data_ptr()
    except RuntimeError:
        raise Unsupported("on a tensor that is sparse, or inside a function transform") from None


def _rounds_products(device: torch.device) -> bool:
    backends: Any = torch.backends
    if device.type == "cuda":
        return bool(backends.cuda.matmul.fp32_precision == "tf32")
    return "bf16" in (backends.mkldnn.matmul.fp32_precision, backends.mkldnn.conv.fp32_precision)


def _name_of(function: Any) -> str:
    name = str(getattr(function, "__name__", function))
    module = getattr(function, "__module__", None) or "torch"
    is_custom = module.startswith("torch._ops.") and not module.endswith(".aten")
    if is_custom or module.partition(".")[0] != "torch":  # It may share its name with torch's own.
        return f"{module.removeprefix('torch._ops.')}::{name}"
    if name == "__get__":  # a property
        return str(getattr(function.__self__, "__name__", name))
    return name.partition(".")[0]  # the overloads of an exported program


def _too_large() -> InputError:
    return InputError(
        "the model is too large to verify: its layers have tens of millions of connections.",
        "`fuzzcore sweep` and `fuzzcore run` take any model.",
    )


@contextmanager
def _naming_layers(module: nn.Module, stack: list[tuple[str, nn.Module]]) -> Iterator[None]:
    def entering(name: str) -> Callable[..., None]:
        return lambda layer, _: stack.append((name, layer))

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


@contextmanager
def _refusing_torchscript(tracer: _Tracer) -> Iterator[None]:
    """TorchScript can read a tensor, and branch on it, without any kernel that could be seen."""

    def called(*_: object, **__: object) -> NoReturn:
        tracer.refuse("a function in TorchScript")

    with (
        patch.object(torch.ScriptFunction, "__call__", called),
        patch.object(torch.ScriptMethod, "__call__", called),
    ):
        yield


def _random_states(device: torch.device) -> list[Any]:
    numpy_state: Any = np.random.get_state()
    states = [torch.get_rng_state()]
    if device.type != "cpu":
        states.append(torch.get_device_module(device).get_rng_state(device))
    tensors = (state.numpy().tobytes() for state in states)
    return [random.getstate(), numpy_state[1].tobytes(), numpy_state[2:], *tensors]


def _followed(target: Executor, inputs: Tensor, is_recording: bool) -> tuple[_Tracer, Value]:
    tracer, before = _Tracer(inputs, is_recording), _random_states(inputs.device)
    try:
        with (
            _naming_layers(target.module, tracer.layers),
            _refusing_torchscript(tracer),
            torch.set_grad_enabled(inputs.requires_grad),
            _Unseen(tracer),
            tracer,
        ):
            scores = target.forward(inputs)
        value = tracer.value_of(scores)
    except Unsupported as use:
        raise InputError(f"the model's answer rests {use}.", SUPPORTED) from None
    finally:
        if tracer.refusal:
            raise tracer.refusal from None
    if _random_states(inputs.device) != before:
        tracer.refuse("random numbers")
    if not isinstance(value, Value):
        raise InputError("the model's outputs do not follow from its input.", SUPPORTED)
    return tracer, value


@contextmanager
def uncut(target: Executor) -> Iterator[None]:
    """A single output is returned as it is, and not as two logits."""
    cut, target.outputs.cut = target.outputs.cut, None
    try:
        yield
    finally:
        target.outputs.cut = cut


def trace(target: Executor, examples: Tensor) -> Traced:
    """From inputs, before their normalisation, to what the model returns for one row."""
    if target.black_box:
        raise InputError(f"{target.role} is a black box, so its layers are hidden.", SUPPORTED)
    if any(isinstance(layer, torch.jit.ScriptModule) for layer in target.module.modules()):
        raise InputError("TorchScript hides the model's layers.", "Export it to ONNX or .pt2.")
    weights = weights_digest(Model(target.module))
    with uncut(target):
        tracer, value = _followed(target, examples[:1].clone(), is_recording=True)
        # The model may take another path in a batch, or with gradients. Gradients also mark what
        # another thread has computed from the input.
        batch = examples[: min(2, target.batch_size)].clone().requires_grad_()
        _followed(target, batch, is_recording=False)
    if weights_digest(Model(target.module)) != weights:
        tracer.refuse("weights or buffers that change when it runs")
    recording = tracer.recording
    maps = [*recording.circuit.layers, value.computed.affine]
    if not all(np.isfinite(a.bias).all() and np.isfinite(a.matrix.data).all() for a in maps):
        raise InputError("the model's weights hold NaN or infinity.", "Load other weights.")
    network = Network.of(recording.circuit, maps[-1], recording.tape(value.computed))
    return Traced(network, tracer.endings.get(value))
