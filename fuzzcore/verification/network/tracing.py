"""Finds a model's layers by following one input through it, call by call.

`trace` runs the model under a `TorchFunctionMode`, which sees each torch call. A call on a tensor
that depends on the input goes to its rule in `operations`. The result is a `Network`.

One run stands for all inputs only if the model takes the same path for each, and does all its work
in calls that the tracer sees. So everything else is refused: functions without a rule, which
include all that could read a value to branch on it; kernels that run without a visible call;
TorchScript; random numbers; and weights that change. As a last guard, the solver compares the
network with the real model before each verdict.
"""

import math
import random
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, NoReturn
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from fuzzcore.errors import InputError
from fuzzcore.target.digests import weights_digest
from fuzzcore.target.executor import Executor
from fuzzcore.target.hooks import LOGITS, ForwardHooks
from fuzzcore.target.model import Model
from fuzzcore.verification.network.affine import TooLarge
from fuzzcore.verification.network.layers import Network
from fuzzcore.verification.network.operations import (
    RULES,
    Call,
    TracedTensor,
    Unsupported,
    leaves,
    map_leaves,
    tracing_work,
)
from fuzzcore.verification.network.rounding import Recorder

#: Functions that read only the shape, type or place of their first argument, and not its values.
_METADATA_FUNCTIONS = {
    *("device", "dim", "dtype", "is_complex", "is_contiguous", "is_cuda", "is_floating_point"),
    *("layout", "len", "ndim", "ndimension", "new_ones", "new_zeros", "numel", "requires_grad"),
    *("shape", "size", "stride", "full_like", "ones_like", "zeros_like", "is_nested", "sym_size"),
}
#: These functions keep the order of the outputs, so the model may end in one of them. The traced
#: network leaves that function out.
_FINAL_ACTIVATIONS = ("softmax", "log_softmax", "sigmoid")
_RANDOM_PREFIXES = ("rand", "normal", "bernoulli", "uniform")
#: The hint for a model that is refused.
SUPPORTED = (
    "verify takes ReLU networks of dense, convolutional, batch-norm, average-pool, max-pool and "
    "residual layers. `fuzzcore sweep` and `fuzzcore run` take any model."
)


class TracedLayer(NamedTuple):
    """Where the tensor of one of the layers that count for coverage lies in a traced network."""

    #: The step of the tape that computes the tensor, for a batch of one row.
    step: int
    shape: torch.Size
    #: How many layers of ReLUs had been traced by then. The tensor depends on no later one.
    depth: int


@dataclass(frozen=True)
class TracedModel:
    """A model as a ReLU network, and the final activation that the network leaves out, if any."""

    network: Network
    #: softmax, log_softmax, sigmoid, or None.
    final_activation: str | None
    #: With `with_layers`: those of the target's `layer_map` that the network holds, by name.
    layers: dict[str, TracedLayer]


def trace(
    target: Executor, examples: Tensor, with_layers: bool = False, most_work: float = math.inf
) -> TracedModel:
    """Return the model as a ReLU network that includes the normalisation of its inputs.

    The network maps a flat input to the model's outputs, before any final activation or threshold.
    `examples` is a batch of inputs on the model's device. Raises `InputError`, with the reason, if
    the model cannot be verified, or has more connections than about `most_work`.
    """
    if target.traits.black_box:
        raise InputError(
            f"{target.traits.role} is a black box, so its layers are hidden.", SUPPORTED
        )
    if target.preprocess.takes_integers:
        raise InputError(
            "the model takes whole numbers, and proofs are about real ones.",
            "Export it with an input of floats.",
        )
    if any(isinstance(layer, torch.jit.ScriptModule) for layer in target.module.modules()):
        raise InputError("TorchScript hides the model's layers.", "Export it to ONNX or .pt2.")
    weights = weights_digest(Model(target.module))
    with raw_outputs(target):
        if most_work < math.inf:  # A run that records nothing is quick.
            _run_traced(target, _Tracer(examples[:1].clone(), False, most_work))
        tracer = _Tracer(examples[:1].clone(), is_recording=True)
        finder = _LayerFinder(tracer, target) if with_layers else None
        outputs = _run_traced(target, tracer, finder)
        # The model may take another path in a batch, or with gradients, so such a run is checked
        # too. With gradients, a tensor that another thread has computed from the input has a
        # `grad_fn`, by which the tracer refuses it.
        batch = examples[: min(2, target.batch_size)].clone().requires_grad_()
        _run_traced(target, _Tracer(batch, is_recording=False))
    if weights_digest(Model(target.module)) != weights:
        tracer.refuse("weights or buffers that change when it runs")
    recorder = tracer.recorder
    maps = [*recorder.builder.layers, outputs.values.affine]
    if not all(np.isfinite(a.bias).all() and np.isfinite(a.matrix.data).all() for a in maps):
        raise InputError("the model's weights hold NaN or infinity.", "Load other weights.")
    network = Network.of(recorder.builder, maps[-1], recorder.tape(outputs.values))
    return TracedModel(
        network, tracer.final_activations.get(outputs), finder.found if finder else {}
    )


@contextmanager
def raw_outputs(target: Executor) -> Iterator[None]:
    """Turn off the task's threshold in this block, so that a single output stays one value."""
    cut, target.task.threshold = target.task.threshold, None
    try:
        yield
    finally:
        target.task.threshold = cut


def as_model_inputs(target: Executor, shape: tuple[int, ...], points: Tensor) -> Tensor:
    """Turn the network's `[count, inputs]` points into a float32 `[count, *shape]` batch."""
    return points.to(target.preprocess.device, torch.float32).view(-1, *shape)


class _Tracer(TorchFunctionMode):
    """Sees each torch call, and knows which tensors depend on the input."""

    def __init__(self, inputs: Tensor, is_recording: bool, most_work: float = math.inf) -> None:
        """A tracer that is not recording only checks that the model calls nothing unknown."""
        super().__init__()
        self.inputs, self._work_left = inputs, most_work
        self.recorder, self._is_recording = Recorder(inputs.numel()), is_recording
        #: The modules that are running, with their names. The innermost is last.
        self.module_stack: list[tuple[str, nn.Module]] = []
        #: The model may catch an error and go on, so the first refusal is kept here.
        self.refusal: InputError | None = None
        #: The tensors that come after a final activation, with the activation's name.
        self.final_activations: dict[TracedTensor, str] = {}
        #: Whether a call that the tracer has seen is running. The calls inside it are not traced.
        self.is_in_call = False
        #: The tensors that depend on the input, by the address of their storage and then by `id`.
        self._traced: dict[int, dict[int, TracedTensor]] = {}
        #: Those tensors are kept alive, so that no other tensor gets their address or their `id`.
        self._alive: list[Tensor] = []
        self._bind(inputs, TracedTensor(inputs.shape, inputs.dtype, self.recorder.inputs))

    def depends_on_input(self, leaf: Any) -> bool:
        """Return whether an argument shares its storage with a traced tensor."""
        return isinstance(leaf, Tensor) and leaf.numel() > 0 and _address(leaf) in self._traced

    def convert(self, leaf: Any) -> Any:
        """Return an argument's `TracedTensor` if it depends on the input, or else its value.

        Constant float tensors become float64. Raise `Unsupported` for what cannot be traced.
        """
        if isinstance(leaf, torch.Generator):
            raise Unsupported("at random")
        if not isinstance(leaf, Tensor) or not leaf.numel():
            return leaf
        if leaf.is_quantized or (leaf.is_floating_point() and leaf.itemsize < 4):
            raise Unsupported("in reduced precision")
        if type(leaf) not in (Tensor, nn.Parameter):
            raise Unsupported(f"on a {type(leaf).__name__}")
        views = self._traced.get(_address(leaf))
        if views is None and leaf.grad_fn is None:
            constant = leaf.detach().cpu()
            return constant.double() if leaf.is_floating_point() else constant
        if views is None or id(leaf) not in views:
            raise Unsupported("on a value that was changed out of sight, as through another view")
        return views[id(leaf)]

    def refuse(self, what: str) -> NoReturn:
        """Raise `InputError`, saying that the running layer uses `what`.

        If the model was refused before, that first error is raised again instead.
        """
        place = "the model"
        if self.module_stack:
            name, layer = self.module_stack[-1]
            place = f"the layer '{name}' ({type(layer).__name__})"
        self._fail(f"{place} uses {what}, which cannot be verified.", SUPPORTED)

    def _fail(self, cause: str, hint: str) -> NoReturn:
        self.refusal = self.refusal or InputError(cause, hint)
        raise self.refusal from None

    def __torch_function__(
        self, function: Any, types: Any, arguments: Sequence[Any] = (), keywords: Any = None
    ) -> Any:
        keywords = keywords or {}
        if self.refusal or self.is_in_call:
            return function(*arguments, **keywords)
        full_name, self.is_in_call = _name_of(function), True
        try:
            return self._call(full_name, function, arguments, keywords)
        except Unsupported as use:
            self.refuse(f"{full_name.strip('_')} {use}".strip())
        except TooLarge:
            self._fail(
                "the model is too large to verify: its layers have tens of millions of "
                "connections.",
                "`fuzzcore sweep` and `fuzzcore run` take any model.",
            )
        finally:
            self.is_in_call = False

    def _call(
        self, full_name: str, function: Any, arguments: Sequence[Any], keywords: dict[str, Any]
    ) -> Any:
        """Run one of the model's calls, and trace its results if they depend on the input."""
        name = full_name.strip("_")
        others = leaves([arguments[1:], [v for key, v in keywords.items() if key != "input"]])
        if name in _METADATA_FUNCTIONS and not any(map(self.depends_on_input, others)):
            return function(*arguments, **keywords)
        if name.startswith(_RANDOM_PREFIXES):
            raise Unsupported
        converted = map_leaves([arguments, keywords], self.convert)
        operands = [leaf for leaf in leaves(converted) if isinstance(leaf, TracedTensor)]
        if not operands:
            return function(*arguments, **keywords)
        if name not in (*RULES, *_FINAL_ACTIVATIONS) or keywords.get("out") is not None:
            raise Unsupported
        if _has_low_precision_products(self._alive[0].device):
            self._fail(
                "torch is set to multiply matrices in less than float32, which no proof covers.",
                "Call torch.set_float32_matmul_precision('highest').",
            )
        result = function(*arguments, **keywords)
        layer = self.module_stack[-1][1] if self.module_stack else None
        folded = getattr(layer, "folded_sizes", None), getattr(layer, "folded_gain", None)
        call_for = partial(Call, self.recorder, function, converted[0], converted[1], *folded)
        is_in_place = full_name.startswith("__i") or full_name == f"{name}_"
        for index, tensor in _float_results(result):
            self._work_left -= tracing_work(name, converted, tensor.numel())
            if self._work_left < 0:
                self._fail("the model is so large that bounds would take long.", "")
            # When nothing is recorded, any operand will do to mark the result as traced.
            traced = operands[0]
            if self._is_recording:
                traced = self._record(name, call_for(tensor.shape, tensor.dtype, index))
            if is_in_place or keywords.get("inplace"):
                # Other views of this storage have changed too, so any later use is refused.
                self._traced[_address(tensor)] = {}
            self._bind(tensor, traced)
        return result

    def _record(self, name: str, call: Call) -> TracedTensor:
        """Record a call by its rule, and return its traced result.

        A final activation is only noted, and nothing but reshapes and casts may follow it.
        """
        activation = next(filter(None, map(self.final_activations.get, call.traced)), None)
        if activation and RULES.get(name) is not RULES["view"]:
            raise Unsupported(f"after {activation}")
        if name in _FINAL_ACTIVATIONS:
            axis = call.get(1, "dim")
            if name != "sigmoid" and call.shape[-1 if axis is None else axis] != call.shape.numel():
                raise Unsupported("over a part of the values")
            values, activation = call.cast(call.traced[0]), name
        else:
            values = RULES[name](call)
        result = TracedTensor(call.shape, call.dtype, values)
        if activation:
            self.final_activations[result] = activation
        return result

    def _bind(self, tensor: Tensor, traced: TracedTensor) -> None:
        """Note that `tensor` depends on the input, and that `traced` stands for it."""
        self._traced.setdefault(_address(tensor), {})[id(tensor)] = traced
        self._alive.append(tensor)


class _LayerFinder(ForwardHooks):
    """Finds the traced tensor of each layer, by the same hooks and names that coverage uses."""

    def __init__(self, tracer: _Tracer, target: Executor) -> None:
        super().__init__()
        self._tracer, self._layer_map = tracer, target.layer_map
        self._layers = {layer.name: layer for layer in target.layer_map.layers}
        self.found: dict[str, TracedLayer] = {}

    def leave(self, name: str, tensor: Tensor | None) -> None:
        tracer, layer = self._tracer, self._layers.get(name)
        if layer is None or tensor is None or tracer.refusal:
            return
        was_in_call, tracer.is_in_call = tracer.is_in_call, True
        try:
            traced = tracer.convert(tensor)
        except Unsupported:
            return
        finally:
            tracer.is_in_call = was_in_call
        # The network leaves a final activation out, so it has other values than such a layer.
        if isinstance(traced, TracedTensor) and traced not in tracer.final_activations:
            shape, depth = traced.shape, len(tracer.recorder.builder.layers)
            if shape[layer.neuron_axis :][:1] == (layer.neurons,):
                self.found[name] = TracedLayer(traced.values.step, shape, depth)

    def finish(self, scores: Tensor) -> None:
        """Find the logits, if they are values that the model itself computes."""
        if self._layer_map.outputs == "logits":
            self.leave(LOGITS, scores)
        elif self._layer_map.outputs == "softmax" and self.softmax:
            logits = self.softmax[0]
            self.leave(LOGITS, logits if logits.shape == scores.shape else None)


class _KernelGuard(TorchDispatchMode):
    """Refuses a kernel that runs on the input outside any call that the tracer has seen."""

    def __init__(self, tracer: _Tracer) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._tracer = tracer

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise torch imports its compiler, which takes seconds.

    def __torch_dispatch__(
        self, function: Any, types: Any, arguments: Sequence[Any] = (), keywords: Any = None
    ) -> Any:
        tracer, keywords = self._tracer, keywords or {}
        if tracer.is_in_call or tracer.refusal:
            return function(*arguments, **keywords)
        tracer.is_in_call = True
        try:
            if any(map(tracer.depends_on_input, leaves([arguments, keywords]))):
                tracer.refuse(f"{_name_of(function).strip('_')} out of sight, as in compiled code")
            return function(*arguments, **keywords)
        finally:
            tracer.is_in_call = False


def _run_traced(
    target: Executor, tracer: _Tracer, finder: _LayerFinder | None = None
) -> TracedTensor:
    """Run the model once on the tracer's inputs, and return the traced outputs.

    Raise `InputError` if the model does anything that cannot be verified.
    """
    inputs = tracer.inputs
    random_states = _random_states(inputs.device)

    def refuse_torchscript(*_: object, **__: object) -> NoReturn:
        # TorchScript can read a tensor, and branch on it, without any kernel that could be seen.
        tracer.refuse("a function in TorchScript")

    try:
        with (
            _tracking_modules(target.module, tracer.module_stack),
            patch.object(torch.ScriptFunction, "__call__", refuse_torchscript),
            patch.object(torch.ScriptMethod, "__call__", refuse_torchscript),
            torch.set_grad_enabled(inputs.requires_grad),
            _KernelGuard(tracer),
            tracer,
        ):
            scores = target.forward(inputs, finder).scores
        outputs = tracer.convert(scores)
    except Unsupported as use:
        raise InputError(f"the model's answer rests {use}.", SUPPORTED) from None
    finally:
        if tracer.refusal:
            raise tracer.refusal from None
    if _random_states(inputs.device) != random_states:
        tracer.refuse("random numbers")
    if not isinstance(outputs, TracedTensor):
        raise InputError("the model's outputs do not follow from its input.", SUPPORTED)
    if finder:
        finder.finish(scores)
    return outputs


@contextmanager
def _tracking_modules(model: nn.Module, stack: list[tuple[str, nn.Module]]) -> Iterator[None]:
    """Keep the submodules that are running, with their names, on `stack`."""

    def enter(name: str, layer: nn.Module, _: object) -> None:
        stack.append((name, layer))

    def leave(*_: object) -> None:
        stack.pop()

    with ExitStack() as hooks:
        for name, layer in model.named_modules():
            if name:
                hooks.enter_context(layer.register_forward_pre_hook(partial(enter, name)))
                hooks.enter_context(layer.register_forward_hook(leave))
        yield


def _float_results(result: Any) -> Iterator[tuple[int | None, Tensor]]:
    """Yield each nonempty tensor that a call returned, with its index if there are several.

    Raise `Unsupported` for a result that is not a float32 or float64 tensor.
    """
    results = enumerate(result) if isinstance(result, list | tuple) else [(None, result)]
    for index, tensor in results:
        if not (isinstance(tensor, Tensor) and tensor.dtype in (torch.float32, torch.float64)):
            raise Unsupported("with a result that is neither float32 nor float64")
        if tensor.numel():
            yield index, tensor


def _address(tensor: Tensor) -> int:
    """Return the address of a tensor's storage, which all its views share."""
    try:
        return tensor.untyped_storage().data_ptr()
    except RuntimeError:
        raise Unsupported("on a tensor that is sparse, or inside a function transform") from None


def _has_low_precision_products(device: torch.device) -> bool:
    """Return whether torch is set to multiply float32 matrices in TF32 or bfloat16."""
    backends: Any = torch.backends
    if device.type == "cuda":
        return bool(backends.cuda.matmul.fp32_precision == "tf32")
    return "bf16" in (backends.mkldnn.matmul.fp32_precision, backends.mkldnn.conv.fp32_precision)


def _name_of(function: Any) -> str:
    """Return the name by which a function is looked up and reported."""
    name = str(getattr(function, "__name__", function))
    module = getattr(function, "__module__", None) or "torch"
    is_custom = module.startswith("torch._ops.") and not module.endswith(".aten")
    if is_custom or module.partition(".")[0] != "torch":
        # The prefix keeps it from matching the rule for a torch function of the same name.
        return f"{module.removeprefix('torch._ops.')}::{name}"
    if name == "__get__":  # A property, such as `shape`, is being read.
        return str(getattr(function.__self__, "__name__", name))
    return name.partition(".")[0]  # An exported program calls overloads, such as `add.Tensor`.


def _random_states(device: torch.device) -> list[Any]:
    """Return the states of Python's, NumPy's and torch's generators, in a form that compares."""
    numpy_state: Any = np.random.get_state()
    states = [torch.get_rng_state()]
    if device.type != "cpu":
        states.append(torch.get_device_module(device).get_rng_state(device))
    torch_states = (state.numpy().tobytes() for state in states)
    return [random.getstate(), numpy_state[1].tobytes(), numpy_state[2:], *torch_states]
