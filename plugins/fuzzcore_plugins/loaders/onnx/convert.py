"""Loading an ONNX file: converted to torch where that is faithful, and otherwise a black box."""

import hashlib
import logging
import re
from pathlib import Path

import onnx
import onnx.inliner
import torch
from torch import nn

import fuzzcore
from fuzzcore_plugins.loaders.batches import (
    are_close,
    random_inputs,
    rows_are_independent,
    tensors_in,
)
from fuzzcore_plugins.loaders.onnx.graph import GraphBuilder
from fuzzcore_plugins.loaders.onnx.node import Unsupported
from fuzzcore_plugins.loaders.onnx.operators import OPERATORS
from fuzzcore_plugins.loaders.onnx.runtime import Runtime

Shape = list[int | None]

_STANDARD_DOMAINS = ("", "ai.onnx")
_QUANTISED = re.compile("[Qq]uantize|QLinear|Integer|NBits")
_DETECTOR_OPERATORS = {"NonMaxSuppression", "RoiAlign"}
#: In older opsets, arithmetic does not broadcast as NumPy's does.
_OLDEST_OPSET = 7


def convert(path: Path) -> fuzzcore.Model:
    """Load an ONNX file as a torch module or, failing that, as a black box in onnxruntime."""
    proto = _read(path)
    # Older files list their weights among the inputs.
    weights = {tensor.name for tensor in proto.graph.initializer}
    inputs = [value for value in proto.graph.input if value.name not in weights]
    if _DETECTOR_OPERATORS & {node.op_type for node in proto.graph.node}:
        raise fuzzcore.InputError(
            f"{path} selects boxes. Detectors and segmenters are not yet supported.",
            "Fuzz a classifier or a regression.",
        )
    if len(inputs) != 1:
        raise fuzzcore.InputError(
            f"{path} has {len(inputs)} inputs: {', '.join(value.name for value in inputs)}.",
            "Export it with one, or run it in a function of one batch, and pass FILE.py:FUNCTION.",
        )
    dimensions = inputs[0].type.tensor_type.shape.dim
    # None stands for a free size. A file that declares no shape has a free batch size too.
    batch, *shape = [d.dim_value if d.dim_value > 0 else None for d in dimensions] or [None]
    # The checks below run two batches of this shape, so refuse one that would fill the memory.
    fuzzcore.SeedOptions.check_size((2 * (batch or 1), *(size or 1 for size in shape)), 4, path)
    try:
        module, repeatable = _to_torch(proto, inputs[0], batch, shape)
        _check_against_runtime(module, path, batch, shape)
    except Unsupported as reason:
        return _as_black_box(proto, path, batch, shape, str(reason))
    return fuzzcore.Model(module, tuple(shape) or None, path, repeatable)


def _read(path: Path) -> onnx.ModelProto:
    """Read the file and its external weights, and inline its local functions."""
    try:
        proto = onnx.load(path, format="protobuf", load_external_data=False)
        if not proto.graph.node:
            raise ValueError("it holds no graph")
        proto = onnx.inliner.inline_local_functions(proto) if proto.functions else proto
    except Exception as error:
        raise fuzzcore.InputError(
            f"{path} is damaged, or is no ONNX file ({error}).", "Export or download it again."
        ) from error
    try:
        onnx.load_external_data_for_model(proto, str(path.resolve().parent))
    except Exception as error:
        raise fuzzcore.InputError(
            f"{path} keeps its weights in another file, which cannot be read: {error}",
            "Put that file, whole and under its own name, in the same folder.",
        ) from error
    return proto


def _to_torch(
    proto: onnx.ModelProto, source: onnx.ValueInfoProto, batch: int | None, shape: Shape
) -> tuple[nn.Module, bool]:
    """Return the graph as a torch module, and whether a row's outputs are known to be repeatable.

    They are if a test shows that they do not depend on the other rows of the batch.

    Raises:
        Unsupported: If the graph cannot be converted faithfully.
    """
    graph, kind = proto.graph, source.type.tensor_type.elem_type
    types = {kind, *(tensor.data_type for tensor in graph.initializer)}
    # A model in reduced precision stays in onnxruntime, because torch would round differently.
    if onnx.TensorProto.FLOAT16 in types or any(_QUANTISED.search(n.op_type) for n in graph.node):
        raise Unsupported("it is quantised or in half precision")
    unknown = {
        n.op_type
        for n in graph.node
        if n.op_type not in OPERATORS or n.domain not in _STANDARD_DOMAINS
    }
    if unknown:
        raise Unsupported(f"these operators are not supported: {', '.join(sorted(unknown))}")
    opset = max((o.version for o in proto.opset_import if o.domain in _STANDARD_DOMAINS), default=0)
    if opset < _OLDEST_OPSET:
        raise Unsupported(f"its opset {opset} is older than {_OLDEST_OPSET}")
    if kind != onnx.TensorProto.FLOAT:
        raise Unsupported(f"it takes {onnx.TensorProto.DataType.Name(kind).lower()} values")
    try:
        outputs = [output.name for output in graph.output]
        module = GraphBuilder(graph, opset, batch).build(source.name, outputs)
        # No converted operator is random or has state, so only other rows could affect a row.
        repeatable = bool(shape) and rows_are_independent(module, batch or 1, shape)
    except (RuntimeError, LookupError, TypeError, ValueError) as error:
        raise Unsupported(f"its conversion raises {type(error).__name__}: {error}") from error
    if batch and not repeatable:
        raise Unsupported(f"it works only on batches of {batch}")
    return module, repeatable


@torch.no_grad()
def _check_against_runtime(module: nn.Module, path: Path, batch: int | None, shape: Shape) -> None:
    """Raise `Unsupported` if the module's outputs differ from those of onnxruntime.

    A wrong conversion would give false findings. The check uses one random batch. It is skipped if
    the input's shape is not fully known, or if onnxruntime is missing or cannot run the file.
    """
    if not (shape and all(shape)):
        return
    inputs = random_inputs(batch or 2, shape)
    try:
        expected = tensors_in(Runtime(path, b"", batch)(inputs))
    except Exception:  # onnxruntime is not installed, or does not take the file.
        return
    pairs = zip(tensors_in(module(inputs)), expected, strict=False)
    if not all(are_close(ours.flatten(), theirs.flatten()) for ours, theirs in pairs):
        raise Unsupported("its conversion to torch answers otherwise than onnxruntime")


def _as_black_box(
    proto: onnx.ModelProto, path: Path, batch: int | None, shape: Shape, reason: str
) -> fuzzcore.Model:
    """Return the file as a black box, and warn that it is not converted because of `reason`.

    Raise `InputError` if onnxruntime is missing, or cannot load the file either.
    """
    # Dynamic quantisation takes its scales from the whole batch, so each row must run alone.
    is_dynamic = any("DynamicQuantize" in node.op_type for node in proto.graph.node)
    try:
        module = Runtime(path, _digest(proto), batch or (1 if is_dynamic else None))
    except ImportError:
        raise fuzzcore.InputError(
            f"cannot convert {path} to torch: {reason}.",
            "onnxruntime can run it as a black box. Install that: pip install onnxruntime",
        ) from None
    except Exception as error:
        raise fuzzcore.InputError(
            f"cannot convert {path} to torch: {reason}. Nor does onnxruntime take it: {error}",
            "Export it again, or build it in torch and pass it as FILE.py:NAME with --weights.",
        ) from error
    logging.getLogger("fuzzcore").warning(
        f"{path.name} is not converted to torch: {reason}.\n"
        "It goes on as a black box through onnxruntime, without gradients and without layers."
    )
    return fuzzcore.Model(module, tuple(shape) or None, path, black_box=True)


def _digest(proto: onnx.ModelProto) -> bytes:
    """Hash the nodes and weights one by one, since protobuf cannot write a large graph at once."""
    digest = hashlib.sha256()
    for part in (*proto.graph.node, *proto.graph.initializer):
        digest.update(part.SerializeToString(deterministic=True))
    return digest.digest()
