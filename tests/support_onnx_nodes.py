"""Runs single ONNX nodes, and the onnx package's own node tests, through the converter."""

import warnings

import numpy as np
import onnx
import onnxruntime
import torch
from onnx import helper, numpy_helper
from onnx.backend.test.case.node import collect_testcases

from fuzzcore_plugins.loaders.onnx.graph import GraphBuilder
from fuzzcore_plugins.loaders.onnx.node import Unsupported, to_tensor
from fuzzcore_plugins.loaders.onnx.operators import OPERATORS


def node_tests():
    """Return the onnx package's node tests that use only operators of the converter."""
    with warnings.catch_warnings(action="ignore"):  # Some of them overflow on purpose.
        cases = collect_testcases(None)
    return [
        case
        for case in cases
        if all(node.op_type in OPERATORS and not node.domain for node in case.model.graph.node)
    ]


def _as_proto(value, name):
    if isinstance(value, onnx.TensorProto):
        proto = onnx.TensorProto()
        proto.CopyFrom(value)
        proto.name = name
        return proto
    if not isinstance(value, np.ndarray | np.generic):
        raise Unsupported("takes a sequence or an optional value")
    return numpy_helper.from_array(np.asarray(value), name)


def build(model, inputs, free=0):
    """Return a model as a torch module, and its argument, which is the input number `free`.

    The other inputs become constants. If `free` is None, all do.
    """
    graph = onnx.GraphProto()
    graph.CopyFrom(model.graph)
    name, argument = "unused", torch.zeros(1)
    for place, (about, value) in enumerate(zip(graph.input, inputs, strict=True)):
        if place == free:
            name, argument = about.name, to_tensor(_as_proto(value, about.name))
        else:
            graph.initializer.append(_as_proto(value, about.name))
    builder = GraphBuilder(graph, model.opset_import[0].version, None)
    return builder.build(name, [output.name for output in graph.output]), argument


def as_list(outputs):
    return list(outputs.values()) if isinstance(outputs, dict) else [outputs]


def assert_gives(model, inputs, expected, free=0, rtol=1e-4, atol=1e-5):
    """Assert the values, shapes and types of a converted model's outputs."""
    module, argument = build(model, inputs, free)
    with torch.no_grad():
        outputs = as_list(module(argument))
    for ours, theirs in zip(outputs, expected, strict=True):
        is_proto = isinstance(theirs, onnx.TensorProto)
        theirs = numpy_helper.to_array(theirs) if is_proto else np.asarray(theirs)
        ours = ours.detach().numpy()
        if theirs.dtype.kind == "f":
            np.testing.assert_allclose(ours, theirs, rtol, atol, strict=True)
        else:
            np.testing.assert_array_equal(ours, theirs, strict=True)


def one_node(kind, inputs, opset=22, outputs=1, **attributes):
    """Return a model of one node, and its inputs. An input or attribute of None is left out."""
    names = ["" if value is None else f"x{place}" for place, value in enumerate(inputs)]
    given = {name: np.asarray(value) for name, value in zip(names, inputs, strict=True) if name}
    while not names[-1]:  # onnxruntime crashes on some nodes that end in an empty name.
        names.pop()
    results = [f"y{place}" for place in range(outputs)]
    graph = helper.make_graph(
        [helper.make_node(kind, names, results, **attributes)],
        kind,
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in given.items()
        ],
        [onnx.ValueInfoProto(name=name) for name in results],
    )
    opsets = [helper.make_opsetid("", opset)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10), list(given.values())


def runtime_outputs(model, inputs):
    """Return onnxruntime's outputs, or None if it does not take the model."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    feed = {about.name: value for about, value in zip(model.graph.input, inputs, strict=True)}
    try:
        return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feed)
    except Exception:  # onnxruntime's errors have no common class.
        return None
