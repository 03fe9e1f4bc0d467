"""ONNX files take any number of rows of floats, whatever batch and type they declare."""

import copy

import numpy as np
import onnx
import pytest
import torch

import fuzzcore
from fuzzcore_plugins.loaders.onnx import OnnxFile
from support import DENSE, LENET, SEEDS, onnx_scores, write
from support_onnx_files import floats, load, parse, save, session

WEIGHTS = {"w": floats(6, 6), "v": floats(6, 3), "k": floats(6, 3, 3, 3), "b": floats(6)}
PIXELS = np.random.default_rng(0).integers(0, 256, (8, 8, 8, 3), np.uint8)


def row_by_row(inputs, batch, dtype=np.float32):
    """Return onnxruntime's output for each row, in a batch of copies or without a batch axis."""
    run = session().run
    if batch is None:
        return np.stack([run(None, {"x": row.astype(dtype)})[0].ravel() for row in inputs])
    outputs = [run(None, {"x": np.stack([row] * batch).astype(dtype)})[0] for row in inputs]
    return np.stack([output.reshape(batch, -1)[0] for output in outputs])


def assert_takes_any_rows(model, shape, batch):
    """Check a conversion and its reference, and that a row's gradient is in that row alone."""
    assert not model.black_box
    assert model.repeatable
    for rows in (1, 2, 3, 7):
        inputs = torch.from_numpy(floats(rows, *shape)).requires_grad_()
        outputs, expected = model.module(inputs), row_by_row(inputs.detach().numpy(), batch)
        np.testing.assert_allclose(outputs.detach().reshape(rows, -1), expected, 1e-4, 1e-4)
        torch.testing.assert_close(model.reference(inputs), outputs, rtol=1e-4, atol=1e-4)
        (gradient,) = torch.autograd.grad(outputs[-1].square().sum(), inputs)
        assert gradient[-1].any()
        assert not gradient[:-1].any()


#: Graphs from `[batch, 4, 6]` whose batch size is written into their constants.
FIXED = {
    "rows behind tokens": "t = Transpose<perm=[1,0,2]>(x) m = MatMul(t, w) r = Relu(m) "
    "f = Reshape(r, flat) h = MatMul(f, w) g = Reshape(h, tokens) "
    "y = ReduceMean<axes=[0], keepdims=0>(g)",
    "a constant for each row": "e = Expand(b, whole) s = Concat<axis=1>(x, e) m = MatMul(s, w) "
    "r = Relu(m) c = Slice(r, zero, batch, zero) y = Flatten(c)",
    "split and normalised": "p, q = Split<axis=1>(x) n = LayerNormalization<axis=1>(p, scale) "
    "o = LayerNormalization(q, b) a = Mul(n, o) s = Softmax<axis=1>(a) r = Tanh(s) "
    "c = Slice(r, zero, batch, zero) y = Flatten(c)",
    "squeezed": "m = MatMul(x, w) r = Relu(m) s = ReduceSum(r, both) y = Squeeze(s)",
    "flattened": "m = MatMul(x, w) r = Relu(m) y = Reshape(r, line)",
    "indexed by its values": "i = ArgMax<axis=2>(x) g = GatherElements<axis=2>(x, i) "
    "c = Slice(g, zero, batch, zero) y = Flatten(c)",
}


def fixed(name, batch):
    shapes = {"flat": [4 * batch, 6], "tokens": [4, batch, 6], "whole": [batch, 4, 6]}
    others = {"zero": [0], "batch": [batch], "both": [1, 2], "line": [24 * batch]}
    graph = f"(float[{batch},4,6] x) => (y) {{ {FIXED[name]} }}"
    return load(graph, **WEIGHTS, **shapes, **others, scale=floats(2, 6))


@pytest.mark.parametrize("batch", [1, 2, 4])
@pytest.mark.parametrize("name", FIXED)
def test_a_fixed_batch_is_lifted_wherever_the_graph_keeps_its_rows(name, batch):
    assert_takes_any_rows(fixed(name, batch), (4, 6), batch)


def test_a_graph_that_would_mix_rows_runs_each_batch_of_one_apart():
    nodes = "m = ReduceMean<axes=[0]>(x) s = Add(x, m) y = MatMul(s, v)"
    assert_takes_any_rows(load(f"(float[1,6] x) => (y) {{ {nodes} }}", **WEIGHTS), (6,), 1)


def test_a_mix_up_that_random_rows_hardly_show_is_not_taken_for_a_lifted_batch():
    nodes = "m = ReduceMean<axes=[0]>(x) s = Sub(m, two) y = Relu(s) z = Mul(x, y)"
    model = load(f"(float[1,6] x) => (z) {{ {nodes} }}", two=np.float32(2))
    assert model.module(torch.tensor([[3.0] * 6, [5.0] * 6]))[:, 0].tolist() == [3, 15]


@pytest.mark.parametrize("batch", [1, 2, 4])
def test_layers_of_a_lifted_batch_cover_what_they_cover_with_a_free_batch(batch):
    def coverage(batch, ending):
        nodes = "c = Conv(x, k) r = Relu(c) t = Transpose<perm=[0,2,3,1]>(r) m = MatMul(t, w) "
        nodes += f"e = Erf(m) p = ReduceMean<axes=[1,2], keepdims=0>(e) y = {ending}"
        graph = f"(float[{batch},3,8,8] x) => (y) {{ {nodes} }}"
        path = save(graph, **WEIGHTS, zero=[0], rows=[0 if batch == "N" else batch])
        return fuzzcore.coverage(path, PIXELS[:7], coverage="nc").layers["nc"]

    lifted, free = coverage(batch, "Slice(p, zero, rows, zero)"), coverage("N", "Identity(p)")
    assert len(lifted) == 3
    assert lifted == free


def test_a_copy_of_a_lifted_module_has_its_own_layers():
    module, inputs = fixed("a constant for each row", 2).module, torch.ones(3, 4, 6)
    twin = copy.deepcopy(module)
    twin.get_submodule("MatMul").weight.data.zero_()
    assert module(inputs).any()
    assert not twin(inputs).any()


POOLED = (
    "c = Conv(x, k) r = Relu(c) p = GlobalAveragePool(r) f = Reshape(p, shape) y = MatMul(f, v)"
)


@pytest.mark.parametrize("batch", [1, 2])
def test_a_fixed_batch_with_a_free_size_takes_any_rows_of_any_size(batch):
    model = load(f"(float[{batch},3,H,W] x) => (y) {{ {POOLED} }}", **WEIGHTS, shape=[batch, 6])
    assert model.input_shape == (3, None, None)
    for size in ((5, 9), (12, 4)):
        assert_takes_any_rows(model, (3, *size), batch)


def test_a_free_size_that_the_graph_does_not_take_in_a_trial_is_still_converted():
    graph = "(float[1,H,W] x) => (y) { f = Reshape(x, shape) y = MatMul(f, v) }"
    assert_takes_any_rows(load(graph, **WEIGHTS, shape=[1, 6]), (2, 3), 1)


IMAGE = (
    "u = Unsqueeze(i, zero) c = Conv(u, k) r = Relu(c) p = ReduceMean<axes=[2,3], keepdims=0>(r)"
)
SCORES = "m = MatMul(p, v) h = Squeeze(m)"
LAST = "i = Transpose<perm=[2,0,1]>(x)"
#: The declared shape, the shape of a row, and the nodes that compute `h`.
UNBATCHED = {
    "vector": ("6", (6,), "m = MatMul(w, x) a = Add(m, b) r = Relu(a) h = MatMul(r, v)"),
    "free vector": ("L", (6,), "m = MatMul(x, w) r = Relu(m) h = MatMul(r, v)"),
    "column": ("6,1", (6, 1), "m = MatMul(w, x) h = Relu(m)"),
    "grey image": ("4,6", (4, 6), "m = MatMul(x, v) r = Relu(m) h = ReduceSum(r, zero)"),
    "channels first": ("3,8,8", (3, 8, 8), f"i = Identity(x) {IMAGE} {SCORES}"),
    "channels first, free": ("3,H,W", (3, 8, 8), f"i = Identity(x) {IMAGE} {SCORES}"),
    "channels last": ("8,8,3", (8, 8, 3), f"{LAST} {IMAGE} h = MatMul(p, v)"),
    "channels last, free": ("H,W,3", (8, 8, 3), f"{LAST} {IMAGE} {SCORES}"),
}


def unbatched(name, ending="y = Identity(h)"):
    declared, _, nodes = UNBATCHED[name]
    return load(f"(float[{declared}] x) => (y) {{ {nodes} {ending} }}", **WEIGHTS, zero=[0])


@pytest.mark.parametrize("name", UNBATCHED)
def test_a_file_without_a_batch_axis_is_converted(name):
    assert_takes_any_rows(unbatched(name), UNBATCHED[name][1], None)


@pytest.mark.parametrize("name", UNBATCHED)
def test_a_file_without_a_batch_axis_runs_as_a_black_box(name):
    model, inputs = unbatched(name, "y = Shrink(h)"), floats(5, *UNBATCHED[name][1])
    assert model.black_box
    np.testing.assert_array_equal(model.module(torch.tensor(inputs))["y"], row_by_row(inputs, None))


@pytest.mark.parametrize("name", ["channels first", "channels last, free"])
def test_an_image_without_a_batch_axis_is_fuzzed_with_gradients(name):
    unbatched(name, "y = Softmax(h)")
    summary = fuzzcore.run("m.onnx", PIXELS, corpus="c", samples=50, mutator=["gradient"])
    assert summary.samples == 50


@pytest.mark.parametrize(
    "name", ["vector", "column", "grey image", "channels first", "channels last"]
)
def test_a_file_without_a_batch_axis_is_verified(name):
    unbatched(name)
    point = floats(1, *UNBATCHED[name][1])
    outputs = row_by_row(point, None)[0]
    lines = [f"(declare-const X_{n} Real)" for n in range(point.size)]
    lines += [f"(declare-const Y_{n} Real)" for n in range(len(outputs))]
    for n, value in enumerate(point.ravel()):
        lines.append(f"(assert (>= X_{n} {value - 1e-3:f})) (assert (<= X_{n} {value + 1e-3:f}))")
    for change, verdict in ((-0.5, "sat"), (0.5, "unsat")):
        write("p.vnnlib", "\n".join([*lines, f"(assert (>= Y_0 {outputs[0] + change:f}))"]))
        assert fuzzcore.verify("m.onnx", vnnlib="p.vnnlib", time=60).verdict == verdict


@pytest.mark.parametrize("declared", ["3,8,6", "N,L,3"])
def test_a_batch_whose_shape_looks_like_an_image_stays_a_batch(declared):
    model = load(f"(float[{declared}] x) => (y) {{ y = ReduceMean<axes=[1], keepdims=0>(x) }}")
    assert len(model.input_shape) == 2


def test_a_shape_that_fits_an_image_and_a_batch_is_refused():
    with pytest.raises(fuzzcore.InputError, match=r"(?s)one image with 3 scores.*batch axis"):
        load("(float[3,8,8] x) => (y) { y = ReduceMean<axes=[1,2], keepdims=0>(x) }")


@pytest.mark.parametrize("batch", ["N", 1])
@pytest.mark.parametrize(
    ("kind", "bounds"),
    [
        ("uint8", (0, 255)),
        ("int8", (-128, 127)),
        ("int64", (-(2**63), 2**63 - 1)),
        ("bool", (0, 1)),
    ],
)
def test_whole_numbers_that_are_cast_to_floats_keep_their_gradient(kind, bounds, batch):
    nodes = "t = Flatten(x) f = Cast<to=1>(t) y = MatMul(f, v)"
    model = load(f"({kind}[{batch},2,3] x) => (y) {{ {nodes} }}", **WEIGHTS)
    assert model.integer_range == bounds
    inputs = np.random.default_rng(0).integers(0, min(100, bounds[1]) + 1, (5, 2, 3))
    x = torch.tensor(inputs, dtype=torch.float32, requires_grad=True)
    for module in (model.reference, model.module):
        np.testing.assert_allclose(module(x).detach(), row_by_row(inputs, 1, kind), 1e-4, 1e-4)
    assert torch.autograd.grad(model.module(x).sum(), x)[0].all()


EMBEDDING = "d = Div(x, two) g = Gather(w, d) m = ReduceMean<axes=[1], keepdims=0>(g) r = Relu(m)"


def test_whole_numbers_are_divided_and_looked_up_exactly():
    model = load(f"(int64[N,4] x) => (y) {{ {EMBEDDING} y = MatMul(r, v) }}", **WEIGHTS, two=2)
    inputs = np.random.default_rng(0).integers(0, 12, (40, 4))
    outputs = model.module(torch.tensor(inputs, dtype=torch.float32)).detach()
    np.testing.assert_allclose(outputs, row_by_row(inputs, 1, np.int64), 1e-4, 1e-5)
    summary = fuzzcore.run("m.onnx", inputs, corpus="c", samples=50, coverage=["nc"], radius=0.3)
    assert summary.samples == 50
    assert "gradient" not in summary.mutators


@pytest.mark.parametrize("ending", ["Identity", "Shrink"])
def test_an_eight_bit_file_gets_the_levels_of_its_images(ending):
    nodes = "f = Cast<to=1>(x) m = ReduceMean<axes=[1,2], keepdims=0>(f) s = Sub(m, middle) "
    nodes += f"d = MatMul(s, signs) y = {ending}(d)"
    weights = {"middle": np.float32(128), "signs": np.float32([[-1, 1]] * 3)}
    path, labels = save(f"(uint8[N,8,8,3] x) => (y) {{ {nodes} }}", **weights), np.arange(8) % 2
    images = np.full_like(PIXELS, 127) + np.uint8(2 * labels)[:, None, None, None]
    assert fuzzcore.run(path, (images, labels), corpus="c", samples=1).seeds == 8


def test_a_float64_file_without_weights_computes_in_float64():
    graph = "(double[N,2] x) => (y) { s = Mul(x, x) p = Add(s, x) y = Sub(p, s) }"
    model, inputs = load(graph), torch.tensor([[1e9, 3.0]])
    for module in (model.module, model.reference):
        assert module(inputs).tolist() == [[1e9, 3.0]]
    assert {buffer.dtype for buffer in model.module.buffers()} == {torch.float64}
    assert not model.module.state_dict()


def test_a_file_with_an_input_for_each_column_names_its_columns():
    nodes = "f = Cast<to=1>(age) y = Concat<axis=1>(f, pay)"
    model = load(f"(float[N,1] pay, int64[N,1] age) => (y) {{ {nodes} }}")
    assert (model.columns, model.input_shape) == (["pay", "age"], (2,))
    assert model.module(torch.tensor([[0.5, 30]]))["y"].tolist() == [[30, 0.5]]


@pytest.mark.parametrize(
    ("inputs", "phrase"),
    [
        ("float[N,2] x, float[N,2] z", "has 2 inputs: x, z"),
        ("string[N,1] x", "not a tensor of num"),
    ],
)
def test_a_file_that_takes_no_batch_of_numbers_is_refused(inputs, phrase):
    with pytest.raises(fuzzcore.InputError, match=phrase):
        load(f"({inputs}) => (y) {{ y = Identity(x) }}")


def test_the_reference_returns_several_outputs_as_the_conversion_does():
    graph = "(float[2,6] x) => (y, i) { y = MatMul(x, v) i = ArgMax<axis=1, keepdims=0>(y) }"
    model, inputs = load(graph, **WEIGHTS), torch.from_numpy(floats(5, 6))
    assert list(model.reference(inputs)) == ["y", "i"]
    torch.testing.assert_close(model.reference(inputs), model.module(inputs))
    assert model.reference not in list(model.module.modules())


@pytest.mark.parametrize("version", [{"ir_version": 99}, {"opset": onnx.defs.onnx_opset_version()}])
def test_a_file_that_is_too_new_for_onnxruntime_still_runs_in_it(version):
    model = load("(float[N,2] x) => (y) { y = Relu(x) }", **version)
    assert model.reference(torch.tensor([[-1.0, 2]])).tolist() == [[0, 2]]
    assert model.reference.name == "onnxruntime"


def test_a_file_for_which_onnxruntime_has_no_kernel_is_compared_with_the_reference_evaluator():
    graph = "(double[N,3,8,8] x) => (y) { c = Conv(x, k) e = Elu(c) y = Flatten(e) }"
    model = load(graph, k=WEIGHTS["k"].astype(np.float64))
    inputs = torch.from_numpy(floats(2, 3, 8, 8)).double()
    torch.testing.assert_close(model.reference(inputs), model.module(inputs))
    assert "evaluator" in model.reference.name


def test_a_free_height_and_width_without_channels_take_grey_images():
    text = "(float[N,H,W] x) => (y) { m = ReduceMean<axes=[1], keepdims=0>(x) y = Relu(m) }"
    summary = fuzzcore.run(save(text), PIXELS[..., 0], corpus="c", samples=50, rng=1)
    assert (summary.classes, summary.samples) == (8, 50)


def test_a_layer_norm_with_an_empty_bias_name_runs_on_onnxruntime():
    model = parse("(float[N,6] x) => (y) { y = LayerNormalization(x, b) }", b=WEIGHTS["b"])
    model.graph.node[0].input.append("")
    onnx.save(model, "m.onnx")
    loaded, inputs = OnnxFile().load("m.onnx"), torch.from_numpy(floats(3, 6))
    torch.testing.assert_close(loaded.reference(inputs), loaded.module(inputs))
    assert loaded.reference.name == "onnxruntime"


@pytest.mark.parametrize("flag", ["model", "against"])
def test_a_campaign_that_began_on_a_black_box_goes_on_once_the_file_converts(flag, monkeypatch):
    models = {"model": DENSE} if flag == "model" else {"model": LENET, "against": DENSE}
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr("fuzzcore_plugins.loaders.onnx.convert._OLDEST_OPSET", 99)
        fuzzcore.run(seeds=SEEDS, corpus="c", samples=2000, radius=6, rng=1, **models)
    before = fuzzcore.open("c").summary()
    after = fuzzcore.resume("c", samples=500)
    assert (after.samples, list(after.mutators)) == (2500, list(before.mutators))
    assert fuzzcore.replay("c").still_failing == after.findings > 0


def test_harden_writes_a_model_whose_batch_size_is_built_in():
    text = """(float[1,3,8,8] x) => (y) { f = Reshape(x, tokens) j = Concat<axis=1>(token, f)
        r = Relu(j) g = Flatten(r) y = MatMul(g, v) }"""
    constants = {"tokens": np.int64([1, 32, 6]), "token": np.full((1, 1, 6), 0.5, np.float32)}
    path = save(text, v=floats(198, 3) - floats(198, 3).mean(0), **constants)
    seeds = np.random.default_rng(0).integers(0, 256, (30, 8, 8, 3), np.uint8)
    fuzzcore.run(path, seeds, corpus="c", samples=2000, radius=6, rng=1)
    assert fuzzcore.harden("c", "h.onnx", steps=2).includes_model
    assert onnx_scores("h.onnx", floats(2, 3, 8, 8)).shape == (2, 3)


def test_rows_that_affect_each_other_in_a_free_batch_are_each_run_alone():
    text = "(float[N,6] x) => (y) { m = ReduceMax(x) d = Div(x, m) r = Relu(d) y = MatMul(r, v) }"
    assert_takes_any_rows(load(text, v=WEIGHTS["v"]), (6,), 1)
