"""Converted networks, against onnxruntime."""

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import nn

import fuzzcore
from fuzzcore_corpora import DIGITS
from fuzzcore_plugins.loaders.onnx import OnnxFile
from fuzzcore_plugins.loaders.onnx.operators import OPERATORS
from support import LENET, onnx_scores

RANDOM = np.random.default_rng(0)


def floats(*shape):
    return RANDOM.normal(size=shape).astype(np.float32)


def ints(*values):
    return np.array(values, np.int64)


def op(kind, *inputs, **attributes):
    """A node. An input is an array, "x", or an earlier node's position; by default the last."""
    return kind, inputs or (-1,), attributes


def save(nodes, opset=17, batch="N"):
    protos, weights, names = [], [], ["x"]
    for kind, inputs, attributes in nodes:
        sources = []
        for value in inputs if kind != "Constant" else ():
            if isinstance(value, np.ndarray | np.generic):
                weights.append(numpy_helper.from_array(np.asarray(value), f"w{len(weights)}"))
                value = weights[-1].name
            sources.append(value if isinstance(value, str) else names[value + (value >= 0)])
        names.append(f"v{len(names)}")
        protos.append(helper.make_node(kind, sources, names[-1:], **attributes))
    x = helper.make_tensor_value_info("x", TensorProto.FLOAT, [batch, 4, 9, 8])
    y = helper.make_tensor_value_info(names[-1], TensorProto.FLOAT, None)
    graph = helper.make_graph(protos, "test", [x], [y], weights)
    opsets = [helper.make_opsetid("", opset)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=8), "m.onnx")
    return "m.onnx"


def assert_agrees(path):
    model = OnnxFile().load(str(path))
    inputs = np.random.default_rng(1).normal(size=(5, *model.input_shape)).astype(np.float32)
    expected = onnx_scores(path, inputs)
    for needs_gradient in (False, True):
        x = torch.from_numpy(inputs.copy()).requires_grad_(needs_gradient)
        with torch.set_grad_enabled(needs_gradient):
            scores = model.module(x)
        np.testing.assert_allclose(scores.detach(), expected, 1e-4, 1e-5 * np.abs(expected).max())
        np.testing.assert_array_equal(x.detach(), inputs)
    scores.sum().backward()
    assert x.grad.isfinite().all()


CONV = op("Conv", -1, floats(4, 4, 3, 3), floats(4), pads=[1, 1, 1, 1])
NORM = op("BatchNormalization", -1, floats(4), floats(4), floats(4), 0.1 + floats(4) ** 2)
WINDOW = {"kernel_shape": [3, 2], "strides": [2, 2]}
GRAPHS = {
    "conv": [op("Conv", -1, floats(6, 2, 3, 2), group=2, strides=[2, 1], dilations=[1, 2])],
    "conv, uneven": [op("Conv", -1, floats(3, 4, 3, 3), floats(3), pads=[0, 1, 2, 0])],
    "conv, upper": [op("Conv", -1, floats(3, 4, 2, 3), auto_pad="SAME_UPPER", strides=[2, 2])],
    "conv, lower": [op("Conv", -1, floats(3, 4, 2, 3), auto_pad="SAME_LOWER", strides=[2, 2])],
    "conv, 1d": [op("Reshape", -1, ints(0, 4, -1)), op("Conv", -1, floats(2, 4, 5))],
    "norm": [NORM, op("Relu")],
    "residual": [CONV, NORM, op("Relu"), CONV, NORM, op("Add", -1, "x"), op("Relu")],
    "conv used twice": [CONV, NORM, op("Relu", 0), op("Add", 1, 2), op("Add", 0, -1)],
    "sum that grows": [CONV, op("GlobalAveragePool"), op("Add", -1, "x"), op("Relu")],
    "relu on the input": [op("Relu"), op("Add", -1, "x")],
    "max, halving": [op("MaxPool", kernel_shape=[2, 2], strides=[2, 2])],
    "max, overlapping": [op("MaxPool", kernel_shape=[3, 3], strides=[2, 2])],
    "max, ceil": [op("MaxPool", **WINDOW, ceil_mode=1, pads=[1, 0, 1, 0])],
    "max, uneven": [op("MaxPool", **WINDOW, pads=[0, 0, 1, 1])],
    "average": [op("AveragePool", **WINDOW, pads=[1, 1, 1, 1])],
    "average of pads": [op("AveragePool", **WINDOW, pads=[0, 1, 1, 0], count_include_pad=1)],
    "global": [
        op("GlobalMaxPool"),
        op("Squeeze", -1, ints(2, 3)),
        op("Unsqueeze", -1, ints(-1, 1)),
    ],
    "gemm": [
        op("Flatten"),
        op("Gemm", -1, floats(5, 288), floats(5), transB=1, alpha=2.0, beta=0.5),
    ],
    "dense": [op("MatMul", -1, floats(8, 3)), op("Add", -1, floats(3)), op("Relu")],
    "product": [op("Transpose", perm=[0, 1, 3, 2]), op("MatMul", "x", -1)],
    "arithmetic": [op("Sub", floats(8), -1), op("Mul", -1, "x"), op("Div", -1, floats(9, 1))],
    "curves": [op("Elu", alpha=0.5), op("LeakyRelu", alpha=0.3), op("Tanh"), op("Sigmoid")],
    "swish": [CONV, op("Sigmoid"), op("Mul", -1, 0)],
    "gate used twice": [op("Sigmoid"), op("Mul", "x", -1), op("Add", 0, 1)],
    "softmax": [op("Softmax", axis=1), op("LogSoftmax"), op("Dropout"), op("Identity")],
    "clip": [op("Clip", -1, np.float32(-0.5), np.float32(0.7)), op("ReduceMean", axes=[1, -1])],
    "cut": [
        op("Slice", -1, ints(1, -7), ints(2**62, -1), ints(2, 3), ints(2, 1)),
        op("Pad", -1, ints(0, 1, 0, 2, 0, 0, 3, 0), np.float32(2)),
        op("Gather", -1, ints(3, -1), axis=1),
    ],
    "view": [
        op("Shape", end=1),
        op("Constant", value_ints=[-1]),
        op("Concat", 0, 1, axis=0),
        op("Cast", to=TensorProto.INT64),
        op("Reshape", "x", -1),
    ],
}
NEWER = {"gelu": [op("Gelu"), op("Gelu", approximate="tanh")], "swish": [op("Swish")]}
OLDER = {
    "softmax": [op("Softmax", axis=2)],
    "attributes": [
        op("Clip", min=0.0),
        op("Pad", pads=[0, 0, 1, 0, 0, 0, 0, 2]),
        op("Unsqueeze", axes=[1]),
    ],
}


@pytest.mark.parametrize("name", GRAPHS)
def test_operators(name):
    assert_agrees(save(GRAPHS[name]))


@pytest.mark.parametrize("name", NEWER)
def test_operators_of_newer_opsets(name):
    assert_agrees(save(NEWER[name], opset=24))


@pytest.mark.parametrize("name", OLDER)
def test_an_older_opset(name):
    assert_agrees(save(OLDER[name], opset=9))


def test_every_operator_is_compared():
    assert {kind for nodes in [*GRAPHS.values(), *NEWER.values()] for kind, _, _ in nodes} == set(
        OPERATORS
    )


def test_a_graph_that_mixes_its_rows_is_not_taken_as_repeatable():
    assert OnnxFile().load(save([CONV, op("Softmax", axis=1)])).repeatable
    assert not OnnxFile().load(save([CONV, op("Softmax", axis=0)])).repeatable


def test_a_fixed_batch_is_freed():
    assert_agrees(save([CONV, op("Reshape", -1, ints(1, -1))], batch=1))


@pytest.mark.parametrize(
    ("nodes", "phrase"),
    [
        ([op("Hardmax")], "not supported: Hardmax"),
        ([op("Pad", -1, ints(*[0] * 8), mode="reflect")], "mode=reflect"),
        ([op("Relu", novelty=1)], "has the attribute novelty"),
        ([op("Softmax", axis=0)], "only on batches of 1"),
    ],
)
def test_what_would_be_misread_is_refused(nodes, phrase):
    with pytest.raises(fuzzcore.InputError, match=phrase):
        OnnxFile().load(save(nodes, batch=1))


@pytest.mark.parametrize("name", ["lenet", "strided", "dense"])
def test_the_demos_networks(name):
    assert_agrees(DIGITS / f"{name}.onnx")


def test_other_peoples_networks(data):
    paths = [path for set_ in ("mnist", "cifar10") for path in data.glob(f"{set_}/models/*.onnx")]
    assert len(paths) >= 9
    for path in paths:
        assert_agrees(path)


def test_layers_are_real_modules_that_hooks_see():
    module, fired = OnnxFile().load(str(LENET)).module, []
    for layer in module.modules():
        layer.register_forward_hook(lambda layer, inputs, output: fired.append(layer))
    module(torch.zeros(1, 1, 28, 28))
    for kind in (nn.Conv2d, nn.ReLU, nn.MaxPool2d, nn.Linear):
        assert sum(isinstance(layer, kind) for layer in fired) >= 2
