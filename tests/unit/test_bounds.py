"""The verifier's bounds and verdicts agree with sampling and brute force, on random networks."""

import copy
from itertools import product

import numpy as np
import pytest
import torch
from scipy.optimize import linprog
from torch import nn
from torch.nn import functional

import fuzzcore
from fuzzcore.verification.network.tracing import trace
from fuzzcore.verification.solver.bounds import METHODS
from fuzzcore.verification.solver.dual import Subproblems, optimise_bounds
from fuzzcore.verification.solver.falsify import Falsifier
from fuzzcore.verification.solver.problem import Boxes, Problem, Property
from fuzzcore.verification.solver.solver import Solver
from support import executor_for

SHAPE = (2, 6, 6)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Conv2d(2, 2, 3, padding=1)
        self.inner = nn.Sequential(nn.Conv2d(2, 4, 3, 2, 1), nn.BatchNorm2d(4), nn.ReLU(True))
        self.last = nn.Conv2d(4, 4, 1)

    def forward(self, x):
        x = self.first(x).relu()
        out = self.last(self.inner(x))
        out += functional.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, 1, 1))
        return functional.relu(out).mean((2, 3))


class Lambda(nn.Module):
    """A layer that calls a function."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


#: The first layers of a network for inputs of `SHAPE`, for each kind of layer.
BODIES = {
    "dense": lambda: [nn.Flatten(), nn.Linear(72, 9), nn.BatchNorm1d(9), nn.ReLU(), nn.Dropout()],
    "conv": lambda: [nn.Conv2d(2, 4, 3, 2, 2, 2, 2), nn.ReLU(), nn.Conv2d(4, 2, 3, padding="same")],
    "average": lambda: [
        *(nn.Conv2d(2, 3, 2), nn.ReLU(), nn.AvgPool2d(3, 2, 1, count_include_pad=False)),
        nn.AdaptiveAvgPool2d(2),
    ],
    "max": lambda: [
        nn.Conv2d(2, 3, 2),
        nn.ReLU(),
        nn.MaxPool2d(2, ceil_mode=True),
        nn.MaxPool2d(2),
    ],
    "max first": lambda: [nn.Conv2d(2, 2, 1), nn.MaxPool2d(3, 2, 1), nn.BatchNorm2d(2), nn.ReLU()],
    "global max": lambda: [nn.Conv2d(2, 2, 1), nn.ReLU(), nn.AdaptiveMaxPool2d((1, 2))],
    "residual": lambda: [Residual()],
    "piecewise": lambda: [
        *(nn.Conv2d(2, 2, 3), nn.LeakyReLU(0.2), nn.Hardtanh(-0.3, 0.4)),
        Lambda(lambda x: torch.cat([(1 - x / 2).abs(), x.permute(0, 1, 3, 2) * 3], 1).amax(2)),
    ],
    "linear": lambda: [nn.Flatten(2), nn.Conv1d(2, 1, 5, 3)],
}


def random_network(kind, number):
    torch.manual_seed(number)
    body = nn.Sequential(*BODIES[kind](), nn.Flatten()).eval()
    for layer in body.modules():
        if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d):
            for tensor in (layer.running_mean, layer.weight.data, layer.bias.data):
                tensor.normal_(0, 0.5)
            layer.running_var.uniform_(0.2, 2)
    head = [nn.Linear(body(torch.zeros(1, *SHAPE)).shape[1], 6), nn.ReLU(), nn.Linear(6, 3)]
    return body.extend(head[:1] if kind == "linear" else head).eval()


def target_of(module, shape):
    return executor_for(module.requires_grad_(False), shape)


@pytest.mark.parametrize("kind", BODIES)
def test_every_bounds_method_encloses_sampled_outputs(kind):
    for number, radius in enumerate((1e-3, 0.05, 0.5)):
        module = random_network(kind, number)
        centre = torch.rand(72, dtype=torch.float64)
        lower, upper = centre - radius * torch.rand(72), centre + radius * torch.rand(72)
        network = trace(target_of(module, SHAPE), centre.float().view(1, *SHAPE)).network
        exact = copy.deepcopy(module).double()
        shares = torch.rand((600, 72), dtype=torch.float64)
        points = lower.lerp(upper, torch.cat([shares, shares.round()]))
        outputs = exact(points.view(-1, *SHAPE))
        torch.testing.assert_close(network(points), outputs, rtol=0, atol=1e-11)

        count = outputs.shape[1]
        both = torch.cat([torch.eye(count), -torch.eye(count)]).double()
        rows, sampled = torch.arange(2 * count), (outputs @ both.T).amin(0)
        prop = Property(lower, upper, both, 0 * both[:, 0], rows[:, None])
        problem, least = Problem.of(network, prop, lambda: None), {}
        for name, method in METHODS.items():
            boxes = Boxes.of(lower[None], upper[None], problem.network)
            linear = method(problem, boxes).map(lambda tensor: tensor[0])
            assert (points @ linear.slopes.T + linear.offsets <= outputs @ both.T).all(), name
            least[name] = linear.minimum(lower, upper)
        boxes = boxes.take(0 * rows)
        dual = optimise_bounds(problem, boxes, Subproblems.initial(problem, boxes, rows), 10)
        # Random points lie far inside, so the bounds' own corners are tried too.
        corners = dual.linear.lowest_corner(lower, upper).view(-1, *SHAPE)
        assert (dual.minima <= sampled.minimum((exact(corners) @ both.T).amin(0))).all()
        if number == 0:  # In a small box, the bounds must also be tight.
            assert least["interval"].sum() <= least["symbolic"].sum() + 1e-9
            assert least["symbolic"].sum() <= least["backward"].sum() + 1e-9
            assert (sampled - dual.minima).max() < 0.02


def least_by_brute_force(module, prop):
    """Return the least margin, by one linear program for each clause and each pattern of signs."""
    layers = [(m.weight.double().numpy(), m.bias.double().numpy()) for m in module[::2]]
    inputs, least = len(prop.lower), np.inf
    box = [*zip(prop.lower.tolist(), prop.upper.tolist(), strict=True), (None, None)]
    for pattern in product(*(product((0, 1), repeat=len(bias)) for _, bias in layers[:-1])):
        affine, limits = np.eye(inputs, inputs + 1), []
        for (weight, bias), signs in zip(layers, [*pattern, None], strict=True):
            affine = weight @ affine + np.outer(bias, np.eye(inputs + 1)[-1])
            if signs:
                limits.append(affine * (1 - 2 * np.array(signs))[:, None])
                affine = affine * np.array(signs)[:, None]
        for clause in prop.clauses:
            rows = np.vstack([*limits, prop.weights[clause].numpy() @ affine])
            margin = -1.0 * (np.arange(len(rows)) >= len(rows) - len(clause))
            matrix = np.column_stack([rows[:, :-1], margin])
            result = linprog(np.eye(inputs + 1)[-1], matrix, -rows[:, -1], bounds=box)
            least = min(least, result.fun if result.success else np.inf)
    return least


@pytest.mark.parametrize("number", range(4))
@pytest.mark.parametrize("split_on", ["inputs", "relus"])
def test_solver_verdict_on_a_tiny_network_matches_brute_force(number, split_on, monkeypatch):
    """The limit lies just below or above the true minimum. Only branching may find an example."""
    torch.manual_seed(number)
    layers = nn.Linear(2, 3), nn.ReLU(), nn.Linear(3, 3), nn.ReLU(), nn.Linear(3, 2)
    module = nn.Sequential(*layers).requires_grad_(False)
    for parameter in module.parameters():
        parameter.normal_()
    ends, weights = torch.full((2,), 2.0).double(), torch.randn(3, 2).double()
    prop = Property(-ends, ends, weights, torch.zeros(3).double(), torch.tensor([[0, 1], [2, 1]]))
    least = least_by_brute_force(module, prop)
    limit = 2 if split_on == "inputs" else 0
    monkeypatch.setattr("fuzzcore.verification.solver.solver._MAX_INPUTS_TO_SPLIT", limit)
    monkeypatch.setattr(Falsifier, "explore", lambda self: None)
    for method, (gap, verdict) in product(METHODS, ((0.01, "unsat"), (-0.01, "sat"))):
        shifted = Property(**vars(prop) | {"offsets": prop.offsets + gap - least})
        solver = Solver.of(target_of(module, (2,)), (2,), [shifted], method)
        decision = solver.decide([shifted], 120)
        assert decision.verdict == verdict, method
        if verdict == "sat":
            assert shifted.clause_values(module(decision.example.float()[None])).min() <= 0
            assert (decision.example.abs() <= 2).all()


def stale_view(x):
    """Return a view whose values were changed through the tensor that it views."""
    part = x[:, :1]
    x.mul_(2)
    return part


@pytest.mark.parametrize(
    ("layer", "words"),
    [
        (nn.Tanh(), "the layer '1' (Tanh) uses tanh"),
        (nn.GELU(), "uses gelu"),
        (nn.LayerNorm(4), "uses layer_norm"),
        (nn.Sigmoid(), "uses linear after sigmoid"),
        (Lambda(lambda x: x * x), "uses mul of two values"),
        (Lambda(lambda x: x if x.sum() > 0 else -x), "uses gt"),
        (Lambda(lambda x: x + 1e-9 * torch.randn(4)), "uses randn"),
        (Lambda(lambda x: x.half().float()), "uses half"),
        (Lambda(lambda x: x + torch.from_numpy(x.detach().numpy())), "uses numpy"),
        (Lambda(lambda x: x + stale_view(x)), "changed out of sight"),
        (Lambda(lambda x: x - x.mean(0)), "answers otherwise"),
    ],
)
def test_solver_refuses_an_unsupported_operation_and_names_it(layer, words):
    module = nn.Sequential(nn.Linear(4, 4), layer, nn.Linear(4, 2))
    ends, rows = torch.ones(4).double(), torch.eye(2).double()
    prop = Property(0 * ends, ends, rows, rows[0], torch.tensor([[0]]))
    with pytest.raises(fuzzcore.InputError) as refusal:
        Solver.of(target_of(module, (4,)), (4,), [prop], None).check(prop)
    assert words in str(refusal.value)
