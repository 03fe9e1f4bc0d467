"""The shared searches, on linear models, whose least distances a solver or a formula gives."""

import numpy as np
import pytest
import torch
from scipy.optimize import linprog

import fuzzcore
from fuzzcore.inputs.space import UnitSpace

NORMS = ("l2", "linf", "l1", "l0")
SHAPE, ROWS = (1, 12, 12), 8


class Linear:
    """Seeds, each with a linear margin that is below 0 by `gap`."""

    def __init__(self, norm, gap, shape=SHAPE, rows=ROWS):
        rng = torch.Generator().manual_seed(0)
        self.seeds = torch.randint(256, (rows, *shape), generator=rng) / 255
        self.weights, self.gap = torch.randn((rows, *shape), generator=rng), gap
        self.ball = fuzzcore.Ball(UnitSpace(shape, 255), norm, 1000)
        self.valid = fuzzcore.ChangeSpace(self.ball, self.seeds)
        self.corners = (self.weights > 0).float()

    def margins(self, inputs, rows=slice(None)):
        assert (inputs * 255 - (inputs * 255).round()).abs().max() < 1e-4
        assert 0 <= inputs.min() <= inputs.max() <= 1
        return ((inputs - self.seeds[rows]) * self.weights[rows]).flatten(1).sum(1) - self.gap

    def measure(self, inputs):
        return self.margins(inputs) > 0, self.margins(inputs), self.weights.clone()

    def exact(self, row):
        """Return the least distance without a grid."""
        slopes = self.weights[row].flatten().abs().double().numpy()
        room = (self.corners - self.seeds)[row].flatten().abs().double().numpy()
        if self.ball.norm == "l0":
            return 1 + (np.sort(slopes * room)[::-1].cumsum() <= self.gap).sum()
        if self.ball.norm == "l1":
            bounds = [(0, most) for most in room]
            return linprog(np.ones_like(room), [-slopes], [-self.gap], bounds=bounds).fun
        direction = slopes if self.ball.norm == "l2" else np.ones_like(slopes)
        moves = np.minimum(np.geomspace(1e-5, 10, 8000)[:, None] * direction, room)
        move = moves[(moves @ slopes > self.gap).argmax()]
        return np.linalg.norm(move, 2 if self.ball.norm == "l2" else np.inf)


@pytest.mark.parametrize("norm", NORMS)
def test_the_least_distance_is_that_of_a_solver(norm):
    model = Linear(norm, gap=8)
    nearest = fuzzcore.least_distance(model.valid, model.corners, model.measure, 40)
    assert (model.margins(nearest) > 0).all()
    exact = np.array([model.exact(row) for row in range(ROWS)])
    distances = model.valid.distances(nearest)[:, 0].numpy()
    assert (distances > 0.998 * exact).all()
    one_step = model.ball.least_distance if norm in ("linf", "l0") else 0
    assert distances.mean() <= 1.05 * exact.mean() + one_step
    assert (distances <= 1.05 * exact + 2 * one_step).all()


def test_a_change_of_far_less_than_a_level_for_each_value_survives_the_grid():
    model = Linear("l2", gap=3, shape=(3, 224, 224), rows=1)
    change = model.valid.project(model.weights.flatten(1) / 1000, torch.tensor([[0.1]]))
    assert model.valid.inputs(change).equal(model.seeds)
    inputs = model.valid.on_grid(change)
    assert 0.098 < model.valid.distances(inputs) <= 0.1
    # No other 650 moves of one level gain more than those of the steepest values.
    slopes = model.valid.movable(model.weights.flatten(1), change * 0).abs()
    assert model.margins(inputs) + 3 > 0.97 * slopes.topk(650).values.sum() / 255


def test_a_start_that_never_fails_comes_back_unchanged():
    model = Linear("l2", gap=1e6)
    assert fuzzcore.least_distance(model.valid, model.corners, model.measure, 5).equal(
        model.corners
    )


@pytest.mark.parametrize("norm", NORMS)
def test_a_projection_keeps_the_bounds_and_the_radius(norm):
    model, radii = Linear(norm, gap=1), torch.tensor([[0.2] if norm == "linf" else [3.0]] * ROWS)
    change = model.valid.project(model.weights.flatten(1), radii)
    assert model.valid.clip(change).equal(change)
    np.testing.assert_allclose(model.valid.sizes(change), radii, rtol=0.02)
    assert (model.valid.sizes(change) <= radii * (1 + 1e-6)).all()


@pytest.mark.parametrize("norm", ["l2", "linf"])
def test_a_walk_by_verdicts_alone_comes_near_the_least_distance(norm):
    model, calls = Linear(norm, gap=8), []

    def respond(inputs, rows):
        calls.append(len(inputs))
        fails = model.margins(inputs, rows) > 0
        return fails, fails.float()

    noise = torch.rand(model.seeds.shape, generator=torch.Generator().manual_seed(1))
    points = model.valid.of(noise.lerp(model.corners, 0.2))
    walk = fuzzcore.BoundaryWalk(model.valid, points, points * 0, points[:, :1] * 0)
    rng = torch.Generator().manual_seed(0)
    least = torch.stack([walk.advance(respond, rng)[1] for _ in range(100)]).amin(0).numpy()
    ratios = least / [model.exact(row) for row in range(ROWS)]
    assert 0.998 < ratios.min() <= ratios.max() < 1.8
    assert sum(calls) == 100 * ROWS * walk.queries
