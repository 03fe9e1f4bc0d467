"""From an ONNX file to a model, or to the reason why not."""

import re
from pathlib import Path

import onnx
import torch
from torch import nn

import fuzzcore
from fuzzcore_plugins.loaders.onnx.graph import GraphBuilder
from fuzzcore_plugins.loaders.onnx.node import Unsupported
from fuzzcore_plugins.loaders.onnx.operators import OPERATORS
from fuzzcore_plugins.loaders.onnx.runtime import Runtime

_STANDARD = ("", "ai.onnx")
_QUANTISED = re.compile("[Qq]uantize|QLinear|Integer|NBits")
_OLDEST_OPSET = 7  # before it, arithmetic did not broadcast as NumPy's does


def convert(path: Path) -> fuzzcore.Model:
    try:
        proto = onnx.load(path, format="protobuf")
        if not proto.graph.node:
            raise ValueError("it holds no graph")
    except Exception as error:
        raise fuzzcore.InputError(
            f"{path} is damaged, or is no ONNX file ({error}).", "Export or download it again."
        ) from error
    try:
        return _model(proto, path)
    except Unsupported as error:
        raise fuzzcore.InputError(
            f"cannot convert {path}: {error}.",
            "Build the network in torch instead, and pass it as FILE.py:NAME with --weights.",
        ) from None


def _model(proto: onnx.ModelProto, path: Path) -> fuzzcore.Model:
    graph = proto.graph
    weights = {tensor.name for tensor in graph.initializer}  # older files list them as inputs too
    inputs = [value for value in graph.input if value.name not in weights]
    if len(inputs) != 1 or len(graph.output) != 1:
        raise Unsupported(
            f"it has {len(inputs)} inputs and {len(graph.output)} outputs, not 1 and 1"
        )
    declared = inputs[0].type.tensor_type
    batch, *shape = [d.dim_value if d.dim_value > 0 else None for d in declared.shape.dim] or [None]
    operators = {node.op_type for node in graph.node}
    types = {declared.elem_type, *(tensor.data_type for tensor in graph.initializer)}
    if onnx.TensorProto.FLOAT16 in types or any(map(_QUANTISED.search, operators)):
        return _in_runtime(proto, path, batch, shape)
    unknown = {
        n.op_type for n in graph.node if n.op_type not in OPERATORS or n.domain not in _STANDARD
    }
    if unknown:
        raise Unsupported(f"these operators are not supported: {', '.join(sorted(unknown))}")
    opset = max((o.version for o in proto.opset_import if o.domain in _STANDARD), default=0)
    if opset < _OLDEST_OPSET:
        raise Unsupported(f"its opset {opset} is older than {_OLDEST_OPSET}")
    if declared.elem_type != onnx.TensorProto.FLOAT:
        kind = onnx.TensorProto.DataType.Name(declared.elem_type).lower()
        raise Unsupported(f"it takes {kind} values, not float32")
    module = GraphBuilder(graph, opset, batch).build(inputs[0].name, graph.output[0].name)
    # No operator that converts has chance or state, which leaves only the other rows of a batch.
    repeatable = False
    if shape and all(shape):
        repeatable = _keeps_rows_apart(module, batch or 1, [size or 1 for size in shape])
        if batch and not repeatable:
            raise Unsupported(
                f"it works only on batches of {batch}; export it with a free batch size"
            )
    return fuzzcore.Model(module, tuple(shape) or None, path, repeatable)


def _in_runtime(
    proto: onnx.ModelProto, path: Path, batch: int | None, shape: list[int | None]
) -> fuzzcore.Model:
    """What matters in reduced precision is the rounding of the kernels that will be deployed."""
    try:
        module = Runtime(proto)
    except ImportError:
        raise fuzzcore.InputError(
            f"{path} is quantised or in half precision, so onnxruntime must run it.",
            "Install that: pip install onnxruntime",
        ) from None
    # Dynamic quantisation takes its scales from the whole batch.
    is_dynamic = any("DynamicQuantize" in node.op_type for node in proto.graph.node)
    module.rows = batch or (1 if is_dynamic else None)
    return fuzzcore.Model(module, tuple(shape) or None, path)


def _keeps_rows_apart(module: nn.Module, batch: int, shape: list[int]) -> bool:
    """Whether two batches give the same scores together as they do one after the other."""
    inputs = torch.rand((2 * batch, *shape), generator=torch.Generator(), device="cpu")
    with torch.no_grad():
        apart = torch.cat([module(part) for part in inputs.split(batch)])
        try:
            together = module(inputs)
        except RuntimeError:
            together = None
    if together is None or together.shape != apart.shape:
        return False
    allowance = 1e-4 * max(1, apart.abs().max().item())
    return torch.allclose(together, apart, rtol=1e-3, atol=allowance, equal_nan=True)
