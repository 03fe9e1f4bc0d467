"""No output of onnxruntime may contradict a proof about a converted file."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import fuzzcore
from support import write
from support_onnx_forms import FORMS, Draw
from support_onnx_nodes import one_node, runtime_outputs

FLOATS = Draw(0).floats


def save(model, inputs, free=(0,)):
    """Save a one-node model as a network of one row, and return it with that row.

    The row holds the node's inputs with the numbers `free`. The node's first output is flattened.
    """
    constants, nodes, start = {"flat": np.int64([1, -1]), "one": np.int64([1])}, [], 0
    for place, value in enumerate(inputs):
        name = model.graph.input[place].name
        if place not in free:
            constants[name] = value
            continue
        ends = {f"{name}_start": [start], f"{name}_end": [start + value.size]}
        constants |= {key: np.int64(end) for key, end in ends.items()}
        constants[f"{name}_shape"], start = np.int64(value.shape), start + value.size
        nodes.append(helper.make_node("Slice", ["x", *ends, "one"], [f"{name}_part"]))
        nodes.append(helper.make_node("Reshape", [f"{name}_part", f"{name}_shape"], [name]))
    nodes += [*model.graph.node, helper.make_node("Reshape", ["y0", "flat"], ["y"])]
    row = np.concatenate([inputs[place].ravel() for place in free])[None]
    kind = helper.np_dtype_to_tensor_dtype(row.dtype)
    graph = helper.make_graph(
        nodes,
        "net",
        [helper.make_tensor_value_info("x", kind, row.shape)],
        [helper.make_tensor_value_info("y", kind, None)],
        [numpy_helper.from_array(value, name) for name, value in constants.items()],
    )
    network = helper.make_model(graph, opset_imports=model.opset_import, ir_version=10)
    onnx.save(network, "m.onnx")
    return network, row


def verdict(row, outputs, conditions):
    """Verify that none of the conditions holds at the one input `row`."""
    lines = [f"(declare-const X_{n} Real)" for n in range(row.size)]
    lines += [f"(declare-const Y_{n} Real)" for n in range(outputs)]
    for n, value in enumerate(row[0].tolist()):
        lines.append(f"(assert (>= X_{n} {value!r})) (assert (<= X_{n} {value!r}))")
    path = write("p.vnnlib", "\n".join([*lines, f"(assert (or {' '.join(conditions)}))"]))
    return fuzzcore.verify("m.onnx", vnnlib=path, time=5).verdict


def assert_proved_within_rounding(network, row, margin=1e-3):
    """Assert that `verify` allows onnxruntime's last output, and rules out any that are far off."""
    answers = runtime_outputs(network, [row])[0][0].tolist()
    for sign in ("<=", ">="):
        reached = f"({sign} Y_{len(answers) - 1} {answers[-1]!r})"
        assert verdict(row, len(answers), [reached]) != "unsat"
    far = [f"(<= Y_{n} {y - margin!r}) (>= Y_{n} {y + margin!r})" for n, y in enumerate(answers)]
    assert verdict(row, len(answers), far) == "unsat"


def assert_refused(network, row):
    with pytest.raises(fuzzcore.InputError, match="which cannot be verified"):
        verdict(row, runtime_outputs(network, [row])[0].size, ["(>= Y_0 100)"])


POOLS = [
    {"auto_pad": "SAME_UPPER"},
    {"auto_pad": "SAME_LOWER", "count_include_pad": 1},
    {"pads": [0, 1, 2, 0]},
    {"pads": [2, 0, 0, 1], "ceil_mode": 1, "count_include_pad": 1},
    {"pads": [1, 0, 0, 1], "ceil_mode": 1, "dilations": [1, 2]},
]


@pytest.mark.parametrize("padding", POOLS)
def test_a_padded_average_pool_is_verified(padding):
    window = {"kernel_shape": [3, 2], "strides": [2, 2]}
    node = one_node("AveragePool", [FLOATS(1, 2, 4, 5)], **window, **padding)
    assert_proved_within_rounding(*save(*node))


@pytest.mark.parametrize("seed", range(12))
def test_any_gemm_with_a_constant_matrix_is_verified(seed):
    model, inputs = FORMS["gemm"](Draw(seed))
    free = [place for place in [(0,), (1,), (0, 2)][seed % 3] if place < len(inputs)]
    assert_proved_within_rounding(*save(model, inputs, free))


def test_a_gemm_in_float64_is_verified():
    inputs = [FLOATS(*shape).astype(np.float64) for shape in ((1, 4), (4, 3), (3,))]
    assert_proved_within_rounding(*save(*one_node("Gemm", inputs, alpha=0.3)), margin=1e-5)


@pytest.mark.parametrize("free", [0, 1])
def test_a_gemm_that_may_overflow_before_alpha_scales_it_is_not_proved(free):
    inputs = [np.full((2, 2), 1e19, np.float32)] * 2
    _, row = save(*one_node("Gemm", inputs, alpha=1e-30), free=(free,))
    assert verdict(row, 4, ["(>= Y_0 1e20)"]) == "unknown"
    assert verdict(row / 1e10, 4, ["(>= Y_0 1e20)"]) == "unsat"


IMAGE, STEPS, TWICE = FLOATS(1, 4, 3, 3), FLOATS(3, 1, 2), np.float32([1, 1, 2, 2])
LINEAR = {
    "transposed": one_node(
        "ConvTranspose", [IMAGE, FLOATS(4, 1, 2, 2), FLOATS(1)], pads=[0, 1] * 2
    ),
    "cropped": one_node("ConvTranspose", [IMAGE, FLOATS(4, 1, 2, 2)], auto_pad="SAME_UPPER"),
    "depth": one_node("DepthToSpace", [IMAGE], blocksize=2),
    "tuples": one_node("GatherND", [IMAGE, np.int64([[0, -1], [0, 2]])]),
    "wrapped": one_node("Pad", [IMAGE, np.int64([0, 0, 1, -1, 0, 0, 0, 1])], mode="wrap"),
    "nearest": one_node("Resize", [IMAGE, None, np.float32([1, 1, 1.5, 0.7])]),
    "magnitudes": one_node("ReduceL1", [IMAGE, np.int64([1])]),
    "maximum": one_node("MaxPool", [IMAGE], kernel_shape=[2, 2], pads=[0, 1, 0, 0], ceil_mode=1),
}


@pytest.mark.parametrize("name", LINEAR)
def test_an_operator_that_is_piecewise_linear_is_verified(name):
    assert_proved_within_rounding(*save(*LINEAR[name]))


WEIGHTS = abs(FLOATS(2, 1, 2, 2))
OTHERS = {
    "cubic": one_node("Resize", [IMAGE, None, TWICE], mode="cubic"),
    "antialias": one_node("Resize", [IMAGE, None, 1 / TWICE], mode="linear", antialias=1),
    "sums": one_node("CumSum", [IMAGE, np.int64(1)]),
    "groups": one_node("GroupNormalization", [IMAGE, FLOATS(4), FLOATS(4)], num_groups=2),
    "grid": one_node("GridSample", [IMAGE, FLOATS(1, 2, 2, 2)]),
    "top": one_node("TopK", [IMAGE, np.int64([2])], outputs=2),
    "layer": one_node("RNN", [STEPS, *WEIGHTS], hidden_size=2, activations=["Relu"]),
    "steps": one_node("RNN", [STEPS, *WEIGHTS], hidden_size=2, activations=["Relu"], clip=9.0),
    "memory": one_node("LSTM", [STEPS, FLOATS(1, 8, 2), FLOATS(1, 8, 2)], hidden_size=2),
    "queries": one_node("Attention", [IMAGE] * 3, 23),
}


@pytest.mark.parametrize("name", OTHERS)
def test_an_operator_whose_rounding_has_no_bound_is_refused(name):
    assert_refused(*save(*OTHERS[name]))


@pytest.mark.parametrize(
    ("node", "free"),
    [(one_node("Gemm", [FLOATS(2, 2)] * 2), (0, 1)), (OTHERS["queries"], (2,))],
)
def test_weights_that_are_computed_at_run_time_are_refused(node, free):
    assert_refused(*save(*node, free))
