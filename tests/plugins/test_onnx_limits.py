"""A small ONNX file that expands is refused before torch or onnxruntime gets it."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import fuzzcore
from fuzzcore_plugins.loaders.onnx import OnnxFile, convert
from support_onnx_files import floats, load, parse

MILLION = 10**6
CONSTANTS = {
    "one": np.float32([[1]]),
    "huge": [MILLION, MILLION],
    "column": [50_000, 1],
    "row": [1, 50_000],
    "medium": [4000, 4000],
    "modest": [1000, 1000],
    "cube": [10] * 8,
    "pads": [0, 0, MILLION, MILLION],
    "scales": np.float32([MILLION, MILLION]),
    "zero": 0,
    "step": 1,
    "many": MILLION**2,
    "some": 1000,
    "pair": [2],
    "levels": np.float32([0, 1]),
    "yes": True,
}
LINES = "a = ConstantOfShape(column) b = ConstantOfShape(row) "
BRANCH = "() => (float[?,?] t) { t = ConstantOfShape(huge) }"
BODY = "(int64 i, bool go, float[?,?] v) => (bool again, float[?,?] w"


def doubling(first, times):
    steps = (f"c{n + 1} = Concat<axis=0>(c{n}, c{n})" for n in range(times))
    return f"c0 = Identity({first}) {' '.join(steps)} c = Identity(c{times})"


#: Each of these computes a `c` that is far too large.
EXPANSIONS = {
    "ConstantOfShape": "c = ConstantOfShape(huge)",
    "Expand": "c = Expand(one, huge)",
    "Tile": "c = Tile(one, huge)",
    "Range": "r = Range(zero, many, step) c = Cast<to=1>(r)",
    "Pad": "c = Pad(one, pads)",
    "Resize": "c = Resize(one, , scales)",
    "OneHot": "c = OneHot(pair, many, levels)",
    "broadcasting": LINES + "c = Add(a, b)",
    "MatMul": LINES + "c = MatMul(a, b)",
    "doubling": doubling("one", 40),
    "many medium constants": " ".join(f"m{n} = ConstantOfShape(medium)" for n in range(100))
    + f" c = Sum({', '.join(f'm{n}' for n in range(100))})",
    "a computed shape": "n = Mul(some, some) s = Expand(n, pair) c = ConstantOfShape(s)",
    "a shape from a sum": "a = Expand(step, column) n = ReduceSum<keepdims=0>(a) "
    "s = Expand(n, pair) c = ConstantOfShape(s)",
    "a shape from the input's shape": "n = Shape(x) s = Mul(n, huge) c = ConstantOfShape(s)",
    "a shape from the input's values": "e = Exp(x) m = ReduceMax<keepdims=0>(e) "
    "n = Cast<to=7>(m) s = Mul(n, huge) c = ConstantOfShape(s)",
    "a shape after NonZero": "a = Expand(step, column) z = NonZero(a) t = Transpose(z) "
    "p = MatMul(t, z) c = Cast<to=1>(p)",
    "a long string": f't = Constant<value = string[1,1] {{"{"1" * 50_000}"}}>() '
    "s = Tile(t, column) c = Cast<to=1>(s)",
    "NonZero": "a = Expand(yes, cube) z = NonZero(a) c = Cast<to=1>(z)",
    "the input tiled": "c = Tile(x, huge)",
    "the input doubled": doubling("x", 40),
    "after an unsupported operator": "h = Hardmax(x) c = Tile(h, huge)",
    "after an operator of onnxruntime": "h = com.microsoft.Gelu(x) c = Tile(h, huge)",
    "an operator of onnxruntime": LINES + "c = com.microsoft.FusedMatMul(a, b)",
    "in a branch": f"c = If(yes) <then_branch = a {BRANCH}, else_branch = b {BRANCH}>",
    "in a loop": f"c = Loop(step, yes, one) <body = b {BODY}) "
    "{ again = Identity(go) w = ConstantOfShape(huge) }>",
    "a loop that doubles": f"c = Loop(some, yes, one) <body = b {BODY}) "
    "{ again = Identity(go) w = Concat<axis=0>(v, v) }>",
    "a loop that appends": f"c = Loop(many, yes, one) <body = b {BODY}) "
    "{ again = Identity(go) w = Concat<axis=0>(v, one) }>",
    "a loop that collects": f"last, c = Loop(many, yes, one) <body = b {BODY}, float[?,?] s) "
    "{ again = Identity(go) w = Identity(v) s = Identity(v) }>",
}


def using(nodes, functions=""):
    """Return a model that scales its input by the mean of `c`, which `nodes` compute."""
    ending = "mean = ReduceMean<keepdims=0>(c) y = Mul(x, mean)"
    return parse(
        f"(float[N,4] x) => (float[N,4] y) {{ {nodes} {ending} }} {functions}", **CONSTANTS
    )


def nested_functions(depth, innermost="y = Relu(x)"):
    header = '<domain: "local", opset_import: ["": 17, "local": 1]>'
    bodies = [innermost] + [f"h = local.f{n}(x) y = local.f{n}(h)" for n in range(depth)]
    functions = (f"{header} f{n} (x) => (y) {{ {body} }}" for n, body in enumerate(bodies))
    return using(f"c = local.f{depth}(x)", " ".join(functions))


def large_constant_in_functions():
    model = nested_functions(12, "k = Constant<value = float {1}>() y = Add(x, k)")
    model.functions[0].node[0].attribute[0].t.CopyFrom(numpy_helper.from_array(floats(10**5, 1, 1)))
    return model


def declared_dimensions():
    model = using("")
    model.graph.initializer.add(name="c", data_type=1, dims=[MILLION, MILLION], float_data=[1])
    return model


def sparse_initializer():
    model = using("")
    parts = numpy_helper.from_array(floats(1), "c"), numpy_helper.from_array(np.int64([0]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [MILLION, MILLION]))
    return model


def shared_external_weights():
    model = using("c = Identity(w0)")
    Path("m.data").write_bytes(bytes(4 * MILLION))
    for n in range(2000):
        tensor = model.graph.initializer.add(name=f"w{n}", data_type=1, dims=[MILLION])
        tensor.data_location = tensor.EXTERNAL
        tensor.external_data.add(key="location", value="m.data")
    return model


MODELS = {name: (lambda nodes=nodes: using(nodes)) for name, nodes in EXPANSIONS.items()} | {
    "nested functions": lambda: nested_functions(40),
    "a large constant in functions": large_constant_in_functions,
    "declared dimensions": declared_dimensions,
    "a sparse initializer": sparse_initializer,
    "shared external weights": shared_external_weights,
    "a large batch": lambda: parse("(float[2000,3,224,224] x) => (y) { y = Relu(x) }"),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_file_that_expands_is_refused_with_its_limit(name, monkeypatch):
    for step in ("build_module", "Runtime"):  # Either would fill the memory.
        monkeypatch.setattr(convert, step, lambda *_, **__: pytest.fail("the file was run"))
    Path("m.onnx").write_bytes(MODELS[name]().SerializeToString())
    with pytest.raises(fuzzcore.InputError, match=r"m\.onnx .* the limit for a file .* is \d"):
        OnnxFile().load("m.onnx")


HARMLESS = {
    "a constant of 64 MB": "c = ConstantOfShape(medium)",
    "large tensors, one after the other": "m = ReduceMean(x) c0 = Expand(m, modest) "
    + " ".join(f"c{n + 1} = Neg(c{n})" for n in range(4))
    + " c = Neg(c4)",
    "a loop that stops by its condition": f"c = Loop(many, yes, one) <body = b {BODY}) "
    "{ again = Less(i, some) w = Concat<axis=0>(v, one) }>",
    "a short loop that doubles": f"c = Loop(step, yes, one) <body = b {BODY}) "
    "{ again = Identity(go) w = Concat<axis=0>(v, v) }>",
}


@pytest.mark.parametrize("name", HARMLESS)
def test_a_file_within_the_limits_is_loaded(name):
    onnx.save(using(HARMLESS[name]), "m.onnx")
    assert OnnxFile().load("m.onnx").input_shape == (4,)


def test_local_functions_are_inlined_and_converted():
    onnx.save(nested_functions(3), "m.onnx")
    assert len(list(OnnxFile().load("m.onnx").module.children())) == 2**3 + 2


@pytest.mark.parametrize(("shape", "weights"), [((1, 3, 224, 224), 1), ((1, 4), 2 * MILLION)])
def test_the_limit_grows_with_the_input_and_with_the_file(shape, weights):
    def expanding(shape, weights):
        nodes = "m = ReduceMean<keepdims=0>(x) c = Expand(m, size) y = Size(c)"
        graph = f"(float{list(shape)} x) => (y) {{ {nodes} }}"
        return load(graph, size=[100 * MILLION], unused=floats(weights))

    assert expanding(shape, weights).input_shape == shape[1:]
    with pytest.raises(fuzzcore.InputError, match=r"needs 381 MiB .* is 256 MiB"):
        expanding((1, 4), 1)


@pytest.mark.parametrize(
    "nodes",
    [
        'y = AveragePool<kernel_shape=[40001,40001], auto_pad="SAME_UPPER">(x)',
        "t = Tile(x, many) y = ReduceMax(t)",
        "y = LRN<size=20000001>(x)",
        "y = ConvTranspose<strides=[2000,2000], pads=[26990,26990,26990,26990]>(x, small)",
        "k = ConstantOfShape(wide) y = Conv<pads=[500,500,500,500]>(x, k)",
        "t = Tile(x, times) q = Reshape(t, tokens) y = Attention(q, q, q)",
        't = Tile(x, times) a = Flatten(t) y = Einsum<equation="ni,nj,ni,nj->n">(a, a, a, a)',
    ],
)
def test_a_graph_whose_work_dwarfs_its_result_is_refused(nodes):
    sizes = {"wide": [1, 1, 500, 500], "times": [1, 1, 10, 10], "tokens": [0, 1, -1, 1]}
    sizes["many"] = [1, 1, 250, 250]
    with pytest.raises(fuzzcore.InputError, match=r"expands too far.*the limit"):
        load(
            f"(float[N,1,28,28] x) => (y) {{ {nodes} }}",
            opset=23,
            small=floats(1, 1, 3, 3),
            **sizes,
        )
