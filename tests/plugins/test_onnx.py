"""ONNX files that are converted to torch must give the same outputs as onnxruntime."""

from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import nn

import fuzzcore
from fuzzcore_corpora import DIGITS
from fuzzcore_plugins.loaders.onnx import OnnxFile, lifting
from fuzzcore_plugins.loaders.onnx.operators import OPERATORS
from support import LENET, onnx_scores
from support_onnx_files import session

RANDOM = np.random.default_rng(0)


def floats(*shape):
    return RANDOM.normal(size=shape).astype(np.float32)


def ints(*values):
    return np.array(values, np.int64)


def op(kind, *inputs, **attributes):
    """Describe a node. An input is an array, "x", or an earlier node's index; -1 is the default."""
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
        outputs = [f"unused{len(names)}"] * (kind == "Split") + names[-1:]
        protos.append(helper.make_node(kind, sources, outputs, **attributes))
    x = helper.make_tensor_value_info("x", TensorProto.FLOAT, [batch, 4, 9, 8])
    y = helper.make_tensor_value_info(names[-1], TensorProto.FLOAT, None)
    graph = helper.make_graph(protos, "test", [x], [y], weights)
    opsets = [helper.make_opsetid("", opset)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=8), "m.onnx")
    return "m.onnx"


def assert_agrees(path):
    model = OnnxFile().load(str(path))
    assert not model.black_box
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
    "roots": [
        op(k)
        for k in ("Abs", "Exp", "Sqrt", "Log", "Neg", "Cos", "Exp", "Reciprocal", "Sin", "Erf")
    ],
    "steps": [
        op("Floor"),
        op("Ceil", "x"),
        op("Round", "x"),
        op("Sign", "x"),
        op("Sum", 0, 1, 2, 3, "x"),
    ],
    "extremes": [
        op("Max", -1, floats(8)),
        op("Min", -1, floats(9, 1)),
        op("Pow", -1, np.float32(2)),
    ],
    "choices": [
        op("Greater", "x", floats(8)),
        op("Less", "x", floats(8)),
        op("GreaterOrEqual", "x", floats(8)),
        op("LessOrEqual", "x", floats(8)),
        op("And", 0, 1),
        op("Or", 2, -1),
        op("Not", 3),
        op("Equal", -1, -2),
        op("IsNaN", "x"),
        op("Or", -1, -2),
        op("Where", -1, "x", floats(8)),
    ],
    "gates": [
        op("HardSigmoid"),
        op("HardSigmoid", "x", alpha=1 / 6),
        op("HardSwish", "x"),
        op("Sum", 0, 1, 2),
    ],
    "soft curves": [op("Selu"), op("PRelu", -1, floats(4, 1, 1)), op("Softsign"), op("Softplus")],
    "norms": [
        op("LayerNormalization", -1, floats(9, 8), floats(9, 8), axis=-2),
        op("InstanceNormalization", -1, floats(4), floats(4)),
        op("LRN", size=3, alpha=0.5),
    ],
    "reductions": [
        op("ReduceL2", axes=[1]),
        op("ReduceProd", axes=[1]),
        op("ReduceMax", axes=[2]),
        op("ReduceMin", axes=[1]),
        op("ReduceSum", -1, ints(1, 2), keepdims=0),
    ],
    "arg max": [
        op("ArgMax", axis=1),
        op("Mod", -1, ints(3)),
        op("CastLike", -1, "x"),
        op("Mul", -1, "x"),
    ],
    "einsum": [op("Einsum", "x", "x", equation="nchw,ncgw->nhg")],
    "split": [
        op("Split", -1, ints(1, 3), axis=1),
        op("Split", axis=3),
        op("Tile", -1, ints(1, 2, 1, 3)),
    ],
    "scatter": [
        op("ScatterND", floats(9, 8), ints(1, 0)[:, None], floats(2, 8)),
        op("Mul", "x", -1),
    ],
    "backwards": [op("Slice", -1, ints(-2), ints(-(2**62)), ints(3), ints(-2))],
    "mirror": [
        op("Pad", -1, ints(0, 0, 1, 2, 0, 0, 3, 0), mode=mode) for mode in ("reflect", "edge")
    ],
    "resize": [
        op(
            "Resize",
            -1,
            "",
            np.float32([1, 1, 2, 3]),
            mode="nearest",
            coordinate_transformation_mode="asymmetric",
            nearest_mode="floor",
        ),
        op("Resize", -1, "", np.float32([1, 1, 0.5, 0.25]), mode="linear"),
        op(
            "Resize",
            -1,
            "",
            np.float32([1, 1, 2, 2]),
            mode="linear",
            coordinate_transformation_mode="align_corners",
        ),
    ],
    "sizes at run time": [
        op("Shape"),
        op("ConstantOfShape", value=numpy_helper.from_array(np.float32([2]))),
        op("Gather", 0, np.int64(3)),
        op("Range", np.int64(0), -1, np.int64(1)),
        op("Cast", to=TensorProto.FLOAT),
        op("Expand", -1, 0),
        op("Sum", -1, 1, "x"),
    ],
}
NEWER = {"gelu": [op("Gelu"), op("Gelu", approximate="tanh")], "swish": [op("Swish"), op("Mish")]}
OLDER = {
    "softmax": [op("Softmax", axis=2)],
    "attributes": [
        op("Clip", min=0.0),
        op("Pad", pads=[0, 0, 1, 0, 0, 0, 0, 2]),
        op("Unsqueeze", axes=[1]),
    ],
}


@pytest.mark.parametrize("name", GRAPHS)
def test_converted_operators_agree_with_onnxruntime(name):
    assert_agrees(save(GRAPHS[name]))


@pytest.mark.parametrize("name", GRAPHS)
def test_operators_agree_with_onnxruntime_when_batches_of_one_are_stacked(name, monkeypatch):
    monkeypatch.setattr(lifting, "_keeps_rows_apart", lambda *_: False)
    assert_agrees(save(GRAPHS[name], batch=1))


@pytest.mark.parametrize("name", NEWER)
def test_operators_of_newer_opsets_agree_with_onnxruntime(name):
    assert_agrees(save(NEWER[name], opset=24))


@pytest.mark.parametrize("name", OLDER)
def test_operators_of_an_older_opset_agree_with_onnxruntime(name):
    assert_agrees(save(OLDER[name], opset=9))


def test_a_file_with_a_fixed_batch_size_takes_any_batch():
    assert_agrees(save([CONV, op("Reshape", -1, ints(1, -1))], batch=1))


@pytest.mark.parametrize(
    ("nodes", "phrase"),
    [
        ([op("Hardmax")], "not supported: Hardmax"),
        ([op("Dropout", -1, np.float32(0), np.bool_(True))], "as in training"),
        ([op("Softmax", axis=0)], "rows of its batch of 2 affect each other"),
    ],
)
def test_a_graph_that_cannot_be_converted_runs_in_onnxruntime(nodes, phrase, caplog):
    model, inputs = OnnxFile().load(save(nodes, batch=2)), floats(4, 4, 9, 8)
    assert model.black_box
    assert phrase in caplog.text
    (scores,) = model.module(torch.tensor(inputs)).values()
    expected = [session().run(None, {"x": pair})[0] for pair in np.split(inputs, 2)]
    np.testing.assert_array_equal(scores, np.concatenate(expected))


def test_an_unknown_attribute_is_refused():
    with pytest.raises(fuzzcore.InputError, match="has the attribute novelty"):
        OnnxFile().load(save([op("Relu", novelty=1)]))


def test_a_conversion_that_disagrees_with_onnxruntime_is_not_used(monkeypatch, caplog):
    monkeypatch.setitem(OPERATORS, "Tanh", lambda node: nn.Sigmoid())
    path = save([op("Tanh"), op("Flatten"), op("MatMul", -1, floats(288, 3))])
    summary = fuzzcore.run(path, floats(8, 4, 9, 8).clip(0, 1), corpus="c", samples=10)
    assert "gradient" not in summary.mutators
    assert "answers otherwise" in caplog.text


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.patches, self.token = nn.Conv2d(3, 12, 4, 4), nn.Parameter(torch.randn(1, 1, 12))
        self.block = nn.TransformerEncoderLayer(12, 3, 20, activation="gelu", batch_first=True)
        self.head = nn.Linear(12, 5)

    def forward(self, x):
        tokens = self.patches(x).flatten(2).transpose(1, 2)
        tokens = torch.cat([self.token.expand(x.shape[0], -1, -1), tokens], 1)
        return self.head(self.block(tokens)[:, 0])


def hugging_face(kind, **sizes):
    import transformers

    config = getattr(transformers, f"{kind}Config")(**sizes)
    return getattr(transformers, f"{kind}ForImageClassification")(config)


SMALL = {
    "hidden_size": 12,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
    "intermediate_size": 8,
}
NETWORKS = {
    "transformer": Transformer,
    "vit": lambda: hugging_face("ViT", image_size=16, patch_size=4, initializer_range=0.3, **SMALL),
    "convnext": lambda: hugging_face(
        "ConvNext", hidden_sizes=[4, 8], depths=[1, 1], num_stages=2, initializer_range=0.3
    ),
}


@pytest.mark.parametrize("name", NETWORKS)
@pytest.mark.parametrize(("batch", "opset"), [(None, 14), (1, 17)])
@pytest.mark.filterwarnings("ignore")
def test_networks_that_torch_exports_are_converted_with_their_layers(name, batch, opset):
    torch.manual_seed(0)
    axes = None if batch else {"x": [0]}
    example = (torch.zeros(batch or 2, 3, 16, 16),)
    options = {"input_names": ["x"], "dynamic_axes": axes, "opset_version": opset, "dynamo": False}
    torch.onnx.export(NETWORKS[name]().eval(), example, "m.onnx", **options)
    assert_agrees("m.onnx")
    seeds = np.random.default_rng(0).integers(0, 256, (4, 16, 16, 3), np.uint8)
    assert len(fuzzcore.coverage("m.onnx", seeds, coverage="nc").layers["nc"]) > 1


def test_a_channels_last_file_with_two_outputs_and_external_weights_is_fuzzed(data, refused):
    proto = onnx.load(data / "cifar10/models/deephunter_resnet20.onnx")
    graph, inner = proto.graph, proto.graph.input[0].name
    graph.node.insert(0, helper.make_node("Transpose", ["nhwc"], [inner], perm=[0, 3, 1, 2]))
    graph.node.append(helper.make_node("ArgMax", [graph.output[0].name], ["label"], axis=1))
    graph.input[0].CopyFrom(
        helper.make_tensor_value_info("nhwc", TensorProto.FLOAT, ["N", 32, 32, 3])
    )
    graph.output.insert(0, helper.make_tensor_value_info("label", TensorProto.INT64, ["N", 1]))
    onnx.save(proto, "m.onnx", save_as_external_data=True, location="m.data")
    seeds, normalisation = data / "cifar10/test1000.npz", {"mean": [0.49, 0.48, 0.45], "std": 0.25}
    summary = fuzzcore.run("m.onnx", seeds, corpus="c", max_seeds=20, samples=5, **normalisation)
    assert summary.seeds >= 16
    assert summary.mutators["gradient"]["findings"] > 0
    Path("m.data").unlink()
    refused(["run", "m.onnx", seeds, "-o", "d"], "m.data", "same folder")


@pytest.mark.parametrize("name", ["lenet", "strided", "dense"])
def test_the_demo_networks_agree_with_onnxruntime(name):
    assert_agrees(DIGITS / f"{name}.onnx")


def test_published_networks_agree_with_onnxruntime(data):
    # fuzzcore takes no detectors or segmenters yet.
    paths = sorted(set(data.rglob("*.onnx")) - set(data.glob("detectors/*.onnx")))
    assert len(paths) >= 59
    for path in paths:
        assert_agrees(path)


def test_converted_layers_are_torch_modules_that_fire_hooks():
    module, fired = OnnxFile().load(str(LENET)).module, []
    for layer in module.modules():
        layer.register_forward_hook(lambda layer, inputs, output: fired.append(layer))
    module(torch.zeros(1, 1, 28, 28))
    for kind in (nn.Conv2d, nn.ReLU, nn.MaxPool2d, nn.Linear):
        assert sum(isinstance(layer, kind) for layer in fired) >= 2
