"""No input of the real model, run in float32, may contradict a proof."""

import json
import random
import threading
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper
from torch import nn
from torch.nn import functional

import fuzzcore
from fuzzcore.verification.network.tracing import trace
from fuzzcore.verification.solver.bounds import METHODS
from fuzzcore.verification.solver.problem import Boxes, Problem, Property
from support import executor_for, onnx_scores, write


class Lambda(nn.Module):
    """A layer that calls a function."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def identity(size=2):
    layer = nn.Linear(size, size)
    layer.weight.data, layer.bias.data = torch.eye(size), torch.zeros(size)
    return layer


def verdict_of(model, lower, upper, outputs, condition, **options):
    """Write a VNN-LIB file in which `condition` is unsafe in the box, and verify it."""
    lines = [f"(declare-const X_{n} Real)" for n in range(len(lower))]
    lines += [f"(declare-const Y_{n} Real)" for n in range(outputs)]
    for n, ends in enumerate(zip(lower, upper, strict=True)):
        lines.append(
            "(assert (>= X_{0} {1!r}))(assert (<= X_{0} {2!r}))".format(n, *map(float, ends))
        )
    path = write("p.vnnlib", "\n".join([*lines, f"(assert {condition})"]))
    return fuzzcore.verify(model, vnnlib=path, **{"time": 20} | options).verdict


def cancelling_batch_norm(width):
    """Return a batch-norm whose mean and shift are large, and cancel."""
    layer = nn.BatchNorm1d(width)
    layer.running_mean.normal_(0, 300)
    layer.bias.data = layer.running_mean + torch.randn(width)
    return layer


def as_image(function):
    return Lambda(lambda x: function(x.view(len(x), 1, 2, -1)).flatten(1))


#: Each makes a layer that maps 6 values to 6, and rounds in its own way.
LAYERS = {
    "relu": lambda: nn.ReLU(inplace=True),
    "leaky": lambda: nn.LeakyReLU(0.1),
    "abs": lambda: Lambda(torch.abs),
    "clamp": lambda: Lambda(lambda x: x.clamp(-0.3, 0.7)),
    "one-sided clamp": lambda: Lambda(lambda x: x.clamp(-torch.inf, 0.1)),
    "relu6": lambda: nn.ReLU6(),
    "cancelling": lambda: Lambda(lambda x: (x + 1000.1) - 1000),
    "scaled": lambda: Lambda(lambda x: (x * 1e4 / 3).relu() * 3e-4),
    "residual": lambda: Lambda(lambda x: torch.add(x, x.roll(1, 1).relu(), alpha=-0.7)),
    "extremes": lambda: Lambda(lambda x: torch.minimum(x / 7, x.flip(1) + 0.1)),
    "in place": lambda: Lambda(lambda x: x.clone().mul_(1.1).add_(50).sub_(50).relu_()),
    "in double": lambda: Lambda(lambda x: (x.double() / 3 + 100).float() - 100),
    "centred": lambda: Lambda(lambda x: x - x.mean(1, keepdim=True)),
    "product": lambda: Lambda(partial(torch.addmm, torch.ones(1), mat2=torch.randn(6, 6))),
    "padded": lambda: Lambda(lambda x: functional.pad(x[:, 1:], (1, 0), value=0.1)),
    "batch-norm": lambda: cancelling_batch_norm(6),
    "max-pool": lambda: as_image(lambda x: functional.max_pool2d(x / 3, 3, 1, 1)),
    "relu and max-pool": lambda: as_image(lambda x: functional.max_pool2d(x.relu(), 3, 1, 1)),
    "average": lambda: as_image(lambda x: functional.avg_pool2d(x, 3, 1, 1)),
    "convolution": lambda: as_image(nn.Conv2d(1, 1, 3, padding=1).requires_grad_(False)),
    "resized": lambda: as_image(
        lambda x: functional.interpolate(x, (3, 7), mode="bilinear")[:, :, 1:, 2:5]
    ),
}


def random_network(number, inputs, outputs):
    """Return a network with two of `LAYERS`. Counting up, each of them comes first in turn."""
    torch.manual_seed(number)
    names = [list(LAYERS)[number % len(LAYERS)], random.Random(number).choice([*LAYERS])]
    first, second = (LAYERS[name]() for name in names)
    layers = nn.Linear(inputs, 6), first, nn.Linear(6, 6), second, nn.Linear(6, outputs)
    return nn.Sequential(*layers).eval().requires_grad_(False)


def dense_sample(lower, upper, count=3000):
    shares = torch.rand((count, len(lower)))
    shares[::3].round_()
    return lower.lerp(upper, shares).clamp(lower, upper)


@pytest.mark.parametrize("number", range(2 * len(LAYERS)))
def test_verify_never_rules_out_an_output_that_the_model_gives(number):
    """In a box of a few floats the bounds are tight, so only rounding separates the verdicts."""
    inputs = (3, 20)[number // len(LAYERS)]  # The solver splits inputs, or ReLUs.
    model = random_network(number, inputs, 1)
    bounds = ("backward", "relaxed", "interval")[number % 3]
    lower = torch.randn(inputs)
    upper = lower + 1e-6
    outputs = model(dense_sample(lower, upper))
    least, most = float(outputs.min()), float(outputs.max())
    for reached in (f"(<= Y_0 {least!r})", f"(>= Y_0 {most!r})"):
        assert verdict_of(model, lower, upper, 1, reached, time=0.15, bounds=bounds) != "unsat"
    # The model's own rounding is 1e-4 at worst, so the allowance must not be far larger.
    clear = f"(or (<= Y_0 {least - 0.02!r}) (>= Y_0 {most + 0.02!r}))"
    assert verdict_of(model, lower, upper, 1, clear, bounds=bounds) == "unsat"


@pytest.mark.parametrize("number", range(len(LAYERS)))
def test_bounds_at_a_single_point_enclose_the_float32_output(number):
    model, points = random_network(number, 4, 2), (10 * torch.randn(200, 4)).double()
    target = executor_for(model, (4,), mean=[0.3], std=[7])
    rows = torch.cat([torch.eye(2), -torch.eye(2)]).double()
    prop = Property(points.amin(0), points.amax(0), rows, 0 * rows[:, 0], torch.tensor([[0]]))
    problem = Problem.of(trace(target, points.float()).network, prop, lambda: None)
    answers = target.run(points.float()).scores.double() @ rows.T
    assert (answers < problem.network(points) - problem.constraint_slack).any()
    for name, method in METHODS.items():
        linear = method(problem, Boxes.of(points, points, problem.network))
        assert (linear.minimum(points[:, None], points[:, None]) <= answers).all(), name


@pytest.mark.slow
def test_no_sample_of_a_proved_ball_gets_another_class():
    counts = {"proved": 0, "refuted": 0, "unknown": 0}
    for number in range(12):
        model = random_network(number, 3, 3)
        seeds = torch.rand(6, 3)
        # Centred logits give several classes. The largest scale saturates the activations.
        scale, centre = (1e-5, 30, 3000)[number % 3], model(seeds).mean(0)
        model.append(Lambda(lambda y, scale=scale, centre=centre: (y - centre) * scale))
        model.append((nn.Identity(), nn.Sigmoid(), nn.Softmax(1), nn.LogSoftmax(1))[number % 4])
        features = {name: {"min": 0, "max": 1} for name in "abc"}
        settings = {"features": features, "task": "classification"}  # Sigmoids could be tags.
        result = fuzzcore.verify(model, seeds, radius=0.05, time=0.1, **settings)
        for each in result.results:
            counts[each["verdict"]] += 1
            seed = seeds[each["seed"]]
            if each["verdict"] == "proved":
                points = dense_sample((seed - 0.05).clamp(min=0), (seed + 0.05).clamp(max=1))
                assert (model(points).argmax(1) == model(seed[None]).argmax()).all(), number
    assert counts["proved"] > 15
    assert counts["refuted"] > 5


@pytest.mark.parametrize(
    ("activation", "logits", "is_tied"),
    [
        (nn.Sigmoid(), [20, 22, 0], True),
        (nn.Sigmoid(), [-122, -120, 0], True),
        (nn.Sigmoid(), [9, 9.0001, 0], True),
        (nn.Sigmoid(), [5, 40, 0], False),
        (nn.Sigmoid(), [-0.001, 0.001, 0], False),
        (nn.Softmax(1), [-130, -120, 0], True),
        (nn.Softmax(1), [0, 1e-9, 0], True),
        (nn.Softmax(1), [-30, -20, 0], False),
        (nn.Softmax(1), [-300, 200, 0], False),
        (nn.LogSoftmax(1), [0, 0.01, 1e6], True),
    ],
)
def test_verify_does_not_rule_out_a_tie_from_a_final_sigmoid_or_softmax(
    activation, logits, is_tied
):
    model = nn.Sequential(identity(3), activation)
    first, second, _ = model(torch.tensor([logits], dtype=torch.float32))[0]
    assert (first == second) == is_tied
    assert (verdict_of(model, logits, logits, 3, "(>= Y_0 Y_1)") == "unsat") != is_tied


def test_a_probability_that_rounds_to_its_threshold_is_not_proved():
    model = nn.Sequential(identity(1), Lambda(lambda x: (1e-6 * (x - 0.5)).sigmoid()))
    seeds = np.float32([[0.7], [0], [1]])
    assert model(torch.tensor([[0.7], [0.52]])).gt(0.5).flatten().tolist() == [True, False]
    result = fuzzcore.verify(model, seeds, task="classification", radius=0.18, time=1)
    assert result.results[0]["verdict"] != "proved"


def test_verify_proves_nothing_where_the_model_overflows():
    model = nn.Sequential(identity(), Lambda(lambda x: x * 1e30 * 1e10 / 1e30 / 1e10))
    assert model(torch.ones(1, 2)).isinf().all()
    assert verdict_of(model, [0, 0], [1, 1], 2, "(and (>= Y_0 5) (>= Y_1 5))", time=2) != "unsat"
    assert verdict_of(model, [0, 0], [1e-3, 1e-3], 2, "(>= Y_0 5)") == "unsat"


def test_a_proof_covers_the_float32_value_that_an_input_bound_rounds_to():
    model = nn.Sequential(identity(1).double())
    assert np.float32(16777219) == 16777220
    assert verdict_of(model, [16777217], [16777219], 1, "(>= Y_0 16777220)") != "unsat"


def test_a_proof_covers_the_rounding_of_a_batch_norm_folded_into_a_convolution():
    rng = np.random.default_rng(0)
    mean, scale, variance = np.float32(np.add([[100], [1], [1]], rng.random((3, 8))))
    shift = np.float32(mean * scale / np.sqrt(variance))
    constants = {
        "w": np.ones((8, 1, 1), np.float32),
        "s": scale,
        "b": shift,
        "m": mean,
        "v": variance,
    }
    nodes = [
        helper.make_node("Conv", ["x", "w"], ["c"]),
        helper.make_node("BatchNormalization", [*"csbmv"], ["n"], epsilon=0.0),
        helper.make_node("Flatten", ["n"], ["y"]),
    ]
    ends = (
        [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)]
        for name, shape in (("x", [1, 1, 1]), ("y", [1, 8]))
    )
    weights = [numpy_helper.from_array(array, name) for name, array in constants.items()]
    graph = helper.make_graph(nodes, "folded", *ends, weights)
    opsets = [helper.make_opsetid("", 15)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=8), "m.onnx")
    answers = onnx_scores(Path("m.onnx"), np.ones((1, 1, 1), np.float32))[0]
    exact = (1 - np.float64(mean)) * scale / np.sqrt(np.float64(variance)) + shift
    for place, values in enumerate(zip(answers.tolist(), exact.tolist(), strict=True)):
        for sign, value in (("<=", min(values)), (">=", max(values))):
            assert verdict_of("m.onnx", [1], [1], 8, f"({sign} Y_{place} {value!r})") != "unsat"
    assert verdict_of("m.onnx", [1], [1], 8, "(>= Y_0 3)") == "unsat"


def jumps(x):
    """Return `x`, except in a part of the unit square that is too small for samples to hit."""
    if bool(((x - 0.3137).abs() < 1e-4).all()):
        return x + 10
    return x


def jumps_by_a_list(x):
    rows: list[list[float]] = x.tolist()
    if abs(rows[0][0] - 0.3137) < 1e-6:
        return x + 10
    return x


def scripted(function):
    with warnings.catch_warnings(action="ignore"):  # TorchScript is deprecated.
        return torch.jit.script(function)


class Jumping(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        return jumps(x).clone()


def unwatched(x):
    with torch._C.DisableTorchFunction():
        return jumps(x)


def in_a_thread(x):
    results = []
    thread = threading.Thread(target=lambda: results.append(jumps(x) * 1))
    thread.start()
    thread.join()
    return x + results[0] * 1e-12


def written_through_a_view(x):
    x[:, :1].clamp_(min=1e-7)
    return x


def hooked():
    layer = nn.Identity()
    layer.register_forward_hook(lambda _, __, output: jumps(output))
    return layer


class Drifting(nn.Module):
    def __init__(self):
        super().__init__()
        self.offset = nn.Buffer(torch.zeros(1))

    def forward(self, x):
        return x + self.offset.add_(1e-12)


@torch.library.custom_op("other::relu", mutates_args=())
def other_relu(x: torch.Tensor) -> torch.Tensor:
    return jumps(x).clone()


#: Layers that could hide a branch from the tracer, each with words that its refusal must have.
HIDDEN = {
    "script": (lambda: Lambda(scripted(jumps)), "TorchScript"),
    "script with a list": (lambda: Lambda(scripted(jumps_by_a_list)), "TorchScript"),
    "list": (lambda: Lambda(jumps_by_a_list), "uses tolist"),
    "item": (lambda: Lambda(lambda x: x + 0 * x[0, 0].item()), "uses item"),
    "data": (lambda: Lambda(lambda x: jumps(x.data)), "uses data"),
    "fill": (
        lambda: Lambda(lambda x: x + 1e-9 * torch.full_like(x, x.detach()[0, 0])),
        "full_like",
    ),
    "factor": (lambda: Lambda(lambda x: torch.add(x, x, alpha=x.detach()[0, 0])), "a factor"),
    "autograd": (lambda: Lambda(Jumping.apply), "uses lt"),
    "hook": (hooked, "uses lt"),
    "unwatched": (lambda: Lambda(unwatched), "out of sight"),
    "thread": (lambda: Lambda(in_a_thread), "out of sight"),
    "view": (lambda: Lambda(written_through_a_view), "out of sight"),
    "no gradients": (lambda: Lambda(lambda x: x if x.requires_grad else jumps(x)), "uses lt"),
    "batch": (lambda: Lambda(lambda x: x if len(x) == 1 else jumps(x)), "uses lt"),
    "custom operator": (lambda: Lambda(torch.ops.other.relu), "other::relu"),
    "bfloat16": (lambda: Lambda(lambda x: x.to(torch.bfloat16).float()), "neither float32"),
    "Python's random": (lambda: Lambda(lambda x: x + (random.random() < 1e-9)), "random numbers"),
    "NumPy's random": (lambda: Lambda(lambda x: x + (np.random.rand() < 1e-9)), "random numbers"),
    "dropout": (lambda: Lambda(lambda x: x * functional.dropout(torch.ones(2), 1e-9)), "random"),
    "state": (Drifting, "change when it runs"),
    "batch-mates": (lambda: Lambda(lambda x: x + 1e-5 * x.roll(1, 0)), "answers otherwise"),
}


@pytest.mark.parametrize("name", HIDDEN)
def test_verify_refuses_a_model_that_hides_work_from_the_tracer(name):
    make, words = HIDDEN[name]
    with pytest.raises(fuzzcore.InputError, match=words):
        verdict_of(nn.Sequential(identity(), make()), [0, 0], [1, 1], 2, "(>= Y_0 5)")


def test_verify_compares_the_traced_network_with_the_model_in_every_ball():
    """Rows affect each other only far from the first seeds."""
    model = nn.Sequential(identity(), Lambda(lambda x: x + 1e-3 * (x.roll(1, 0) - 0.9).relu()))
    seeds = np.float32([[0, 0.3], [0.3, 0]] * 3 + [[0.9, 0]])
    features = {name: {"min": 0, "max": 1} for name in "ab"}
    assert fuzzcore.verify(model, seeds[:-1], radius=0.05, features=features).proved == 6
    with pytest.raises(fuzzcore.InputError, match="answers otherwise"):
        fuzzcore.verify(model, seeds, radius=0.05, features=features)


def test_verify_proves_nothing_for_a_box_with_no_other_input_than_its_seed():
    seeds = np.float32([[0, 3], [3, 0], [1, 2]])
    features = {"a": {"type": "integer"}, "b": {"type": "integer"}}
    with pytest.raises(fuzzcore.InputError, match="no seed has another input"):
        fuzzcore.verify(identity(), seeds, radius=0.3, features=features, corpus="c")
    assert not Path("c").exists()
    with pytest.raises(fuzzcore.InputError, match="nothing to prove"):
        verdict_of(identity(), [1, 0], [0, 1], 2, "(>= Y_0 5)")

    # Near 3, neighbouring floats are further apart than this radius.
    features = {"a": {"type": "real"}, "b": {"frozen": True}}
    result = fuzzcore.verify(identity(), seeds[:2], radius=1e-8, features=features, fail_above=0)
    assert [each["verdict"] for each in result.results] == ["proved", "unknown"]
    assert not result.gate["passed"]
    assert "frozen: b." in result.claim
    assert "a 0 to 3" in result.claim


@pytest.mark.parametrize("form", ["net.nnet", "net.nnet:normalised"])
def test_verify_and_run_clip_inputs_to_the_bounds_in_a_nnet_file(form):
    """The output is the sum of the inputs, of which the second has no bounds."""
    lines = "1,2,1,2", "2,1", "0", "1,-3.4e38", "5,3.4e38", "1,0,0", "2,1,1", "1,1", "0"
    write("net.nnet", "".join(f"{line},\n" for line in lines))
    assert verdict_of(form, [-9, 0], [9, 1], 1, "(or (>= Y_0 3.01) (<= Y_0 -0.01))") == "unsat"
    assert verdict_of(form, [-9, 0], [9, 1], 1, "(>= Y_0 2.99)") == "sat"
    features = {"x0": {"min": 0, "max": 9}, "x1": {"frozen": True}}
    options = {"task": "regression", "oracle": "metamorphic:tolerance=0.01", "features": features}
    seeds = np.float32([[8, 0], [1.5, 0]])
    fuzzcore.run(form, seeds, corpus="c", norm="linf", radius=0.1, samples=300, **options)
    assert {finding.seed_index for finding in fuzzcore.open("c").findings()} == {1}


@pytest.mark.parametrize("scale", [1e-5, 1, 1e5])
def test_verdicts_do_not_depend_on_the_scale_of_the_scores(scale):
    model = nn.Sequential(nn.Flatten(), identity(), Lambda(lambda x: x * scale))
    seeds = np.uint8([[100, 104], [100, 111], [200, 20]]).reshape(3, 1, 2)
    result = fuzzcore.verify(model, seeds, radius="5/255", fail_above=0.4)
    assert result.results == [
        {"seed": 0, "verdict": "refuted", "off_grid": False},
        {"seed": 1, "verdict": "proved"},
        {"seed": 2, "verdict": "proved"},
    ]
    assert result.gate["passed"]
    result = fuzzcore.sweep(model, seeds, mutator="occlude:high=1,fill=0.45")
    assert [each.get("off_grid") for each in result.results] == [False, False, None]


@pytest.mark.parametrize(
    "command", [("verify", "--radius", "2/255"), ("sweep", "--mutator", "brightness")]
)
def test_a_proof_gate_is_inconclusive_until_some_input_gets_another_class(cli, command):
    write("net.py", "import torch\nnet = torch.nn.Flatten()\n")
    seeds = np.uint8([[150, 50], [140, 60], [50, 150]]).reshape(3, 1, 2)
    for count, code in ((2, 1), (3, 0)):
        np.savez("seeds.npz", x=seeds[:count])
        done = cli(command[0], "net.py:net", "seeds.npz", *command[1:], "--fail-above", 0, "--json")
        result = json.loads(done.out)
        assert (done.code, result["proved"]) == (code, count)
        assert result["gate"]["reason"].startswith("inconclusive") == bool(code)
