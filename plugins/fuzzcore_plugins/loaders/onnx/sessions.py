"""Opening an ONNX model in onnxruntime, also if the model is newer than onnxruntime."""

import os
import re
from pathlib import Path
from typing import Any

import onnx
import onnx.version_converter

_NO_TELEMETRY = "ORT_DISABLE_TELEMETRY"
#: Every release of onnxruntime that fuzzcore works with reads this IR version and this opset.
KNOWN_IR_VERSION, KNOWN_OPSET = 10, 21
STANDARD_DOMAINS = ("", "ai.onnx")


def opset_of(proto: onnx.ModelProto) -> int:
    """Return the version of the standard operators that a model uses."""
    return max((o.version for o in proto.opset_import if o.domain in STANDARD_DOMAINS), default=0)


def open_session(model: Path | bytes, threads: int, optimise: bool = True) -> Any:
    """Return an onnxruntime session on the CPU. By default it sends no telemetry.

    A model whose IR version or opset is too new for onnxruntime is rewritten for older ones.
    """
    model = _without_empty_last_inputs(model)
    try:
        return _start(model, threads, optimise)
    except Exception as error:  # onnxruntime's errors have no common base class.
        if not re.search("IR version|[Oo]pset", str(error)):
            raise
        try:
            return _start_as_older(_parse(model), threads, optimise)
        except Exception:
            raise error from None


def _parse(model: Path | bytes, with_weights: bool = True) -> onnx.ModelProto:
    if isinstance(model, Path):
        return onnx.load(model, "protobuf", load_external_data=with_weights)
    return onnx.load_from_string(model)


def _without_empty_last_inputs(model: Path | bytes) -> Path | bytes:
    """Remove the empty name of a LayerNormalization's absent bias, which crashes onnxruntime."""

    def affected(proto: onnx.ModelProto) -> list[onnx.NodeProto]:
        return [n for n in proto.graph.node if "LayerNorm" in n.op_type and n.input[-1:] == [""]]

    if not affected(_parse(model, with_weights=False)):
        return model
    proto = _parse(model)
    for node in affected(proto):
        del node.input[-1]
    return bytes(proto.SerializeToString())


def _start_as_older(proto: onnx.ModelProto, threads: int, optimise: bool) -> Any:
    """Start a session with an older IR version and, if that is not enough, an older opset."""
    proto.ir_version = min(proto.ir_version, KNOWN_IR_VERSION)
    try:
        return _start(proto.SerializeToString(), threads, optimise)
    except Exception:
        if opset_of(proto) <= KNOWN_OPSET:
            raise
    older = onnx.version_converter.convert_version(proto, KNOWN_OPSET)
    return _start(older.SerializeToString(), threads, optimise)


def _start(model: Path | bytes, threads: int, optimise: bool) -> Any:
    # onnxruntime reads this variable once, as it starts, so it need not stay set.
    was_set = _NO_TELEMETRY in os.environ
    os.environ.setdefault(_NO_TELEMETRY, "1")
    try:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4  # Errors are raised, so they need not be logged too.
        # onnxruntime's idle threads would spin, and take the cores from torch's threads.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        options.intra_op_num_threads = threads
        if not optimise:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    finally:
        if not was_set:
            os.environ.pop(_NO_TELEMETRY, None)
