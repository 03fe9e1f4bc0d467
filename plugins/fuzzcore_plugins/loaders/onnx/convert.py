"""Loading an ONNX file: converted to torch where that is faithful, and otherwise a black box."""

import hashlib
import logging
import re
from dataclasses import replace
from pathlib import Path

import onnx
from torch import nn

import fuzzcore
from fuzzcore_plugins.loaders.onnx.batch_axis import may_lack_batch_axis, settle_batch_axis
from fuzzcore_plugins.loaders.onnx.inputs import Input
from fuzzcore_plugins.loaders.onnx.labels import Labels, find_labels, with_column_numbers
from fuzzcore_plugins.loaders.onnx.lifting import TORCH_ERRORS, Conversion, build_module
from fuzzcore_plugins.loaders.onnx.metadata import with_metadata
from fuzzcore_plugins.loaders.onnx.node import Unsupported
from fuzzcore_plugins.loaders.onnx.operators import OPERATORS
from fuzzcore_plugins.loaders.onnx.reading import read_model
from fuzzcore_plugins.loaders.onnx.runtime import Runtime
from fuzzcore_plugins.loaders.onnx.sessions import STANDARD_DOMAINS, opset_of
from fuzzcore_plugins.loaders.onnx.sizes import check_sizes

_QUANTISED = re.compile("[Qq]uantize|QLinear|Integer|NBits")
#: In older opsets, arithmetic does not broadcast as NumPy's does.
_OLDEST_OPSET = 7


def convert(path: Path) -> fuzzcore.Model:
    """Load an ONNX file as a torch module or, failing that, as a black box in onnxruntime."""
    proto, limits = read_model(path)
    if any("NonMaxSuppression" in n.op_type or "NMS" in n.op_type for n in proto.graph.node):
        raise fuzzcore.InputError(
            f"{path} selects its boxes itself, so its outputs have no row for each input.",
            "Export it without non-maximum suppression, and pass --head if it is a YOLO. Or run "
            "it in a function that returns each input's boxes, labels and scores, and pass "
            "FILE.py:NAME with --task detection.",
        )
    source = Input.of(proto.graph, path)
    # No seeds could have a shape beyond their own limits.
    fuzzcore.SeedOptions.check_size((2 * (source.batch or 1), *source.trial_shape), 4, path)
    # `settle_batch_axis` runs the file, with a usual size even on a free first axis.
    largest = source.without_batch_axis() if may_lack_batch_axis(source) else source
    check_sizes(proto, largest, limits)
    source, labels = settle_batch_axis(source, path), find_labels(proto.graph)
    model = fuzzcore.Model(
        nn.Module(),
        source.shape or None,
        path,
        classes=labels.names if labels else None,
        columns=source.columns,
        integer_range=source.integer_range,
    )
    model = with_metadata(model, proto)
    try:
        module, repeatable, batch = _to_torch(proto, source, labels)
    except Unsupported as reason:
        runtime = _black_box(proto, path, source, labels, str(reason))
        return replace(model, module=runtime, black_box=True)
    reference = Runtime(path, _digest(proto), batch, source, labels, is_reference=True)
    return replace(model, module=module, repeatable=repeatable, reference=reference)


def _to_torch(proto: onnx.ModelProto, source: Input, labels: Labels | None) -> Conversion:
    """Return the graph as a torch module.

    Raises:
        Unsupported: If the graph cannot be converted faithfully.
    """
    graph = (labels and with_column_numbers(proto.graph, labels)) or proto.graph
    types = {value.type.tensor_type.elem_type for value in graph.input}
    types |= {tensor.data_type for tensor in graph.initializer}
    # A model in reduced precision stays in onnxruntime, because torch would round differently.
    if onnx.TensorProto.FLOAT16 in types or any(_QUANTISED.search(n.op_type) for n in graph.node):
        raise Unsupported("it is quantised or in half precision")
    unknown = {
        n.op_type
        for n in graph.node
        if n.op_type not in OPERATORS or n.domain not in STANDARD_DOMAINS
    }
    if unknown:
        raise Unsupported(f"these operators are not supported: {', '.join(sorted(unknown))}")
    if (opset := opset_of(proto)) < _OLDEST_OPSET:
        raise Unsupported(f"its opset {opset} is older than {_OLDEST_OPSET}")
    if labels and graph is proto.graph:
        raise Unsupported("its label is not simply the class with the highest score")
    if source.columns:
        raise Unsupported("it takes each column as an input of its own")
    try:
        return build_module(graph, opset, source)
    except TORCH_ERRORS as error:
        raise Unsupported(f"its conversion raises {type(error).__name__}: {error}") from error


def _black_box(
    proto: onnx.ModelProto, path: Path, source: Input, labels: Labels | None, reason: str
) -> Runtime:
    """Open the file in onnxruntime, and warn that it is not converted because of `reason`.

    Raise `InputError` if onnxruntime cannot load the file either.
    """
    # Dynamic quantisation takes its scales from the whole batch, so each row must run alone.
    is_dynamic = any("DynamicQuantize" in node.op_type for node in proto.graph.node)
    rows = source.batch or (1 if is_dynamic else None)
    try:
        module = Runtime(path, _digest(proto), rows, source, labels)
    except Exception as error:
        raise fuzzcore.InputError(
            f"cannot convert {path} to torch: {reason}. Nor does onnxruntime take it: {error}",
            "Export it again, or build it in torch and pass it as FILE.py:NAME with --weights.",
        ) from error
    logging.getLogger("fuzzcore").warning(
        f"{path.name} is not converted to torch: {reason}.\n"
        "It goes on as a black box through onnxruntime, without gradients and without layers."
    )
    return module


def _digest(proto: onnx.ModelProto) -> bytes:
    """Hash the nodes and weights one by one, since protobuf cannot write a large graph at once."""
    digest = hashlib.sha256()
    for part in (*proto.graph.node, *proto.graph.initializer):
        digest.update(part.SerializeToString(deterministic=True))
    return digest.digest()
