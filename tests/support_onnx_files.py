"""Small ONNX files for tests, written in ONNX's own text format."""

import numpy as np
import onnx
import onnx.parser
from onnx import numpy_helper

from fuzzcore_plugins.loaders.onnx import OnnxFile


def parse(text, opset=17, ir_version=9, **weights):
    """Return the model for a graph such as `(float[N,2] x) => (y) { y = Relu(x) }`."""
    opsets = f'"": {opset}, "ai.onnx.ml": 3, "com.microsoft": 1, "local": 1'
    header = f"<ir_version: {ir_version}, opset_import: [{opsets}]>"
    model = onnx.parser.parse_model(f"{header} net {text}")
    for name, value in weights.items():
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
    return model


def save(text, **options):
    onnx.save(parse(text, **options), "m.onnx")
    return "m.onnx"


def load(text, **options):
    return OnnxFile().load(save(text, **options))


def floats(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def session():
    """Open the saved file in onnxruntime, without any of the code under test."""
    import onnxruntime

    return onnxruntime.InferenceSession("m.onnx", providers=["CPUExecutionProvider"])
