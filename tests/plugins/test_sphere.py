"""The sampler's distribution, against SciPy's."""

import numpy as np
import pytest
import torch
from scipy import stats

import fuzzcore
from fuzzcore_plugins.mutators.sampling import Sphere
from support import ORDERS, parents_for, setup_for

ROWS = 20_000


def changes(seed, norm="l2", radius=0.25, **options):
    setup = setup_for([seed], [0], norm, radius)
    parents = parents_for(setup, torch.zeros(ROWS, dtype=torch.int64))
    step = fuzzcore.Step(torch.Generator().manual_seed(0), *[None] * 6)
    mutants = Sphere(setup, **options).mutate(parents, step)
    return getattr(mutants, "inputs", mutants).numpy() - np.float32(seed) / np.float32(255)


@pytest.mark.parametrize(
    ("norm", "radius"), [("l2", 0.25), ("linf", 0.25), ("l1", 0.25), ("l0", 3)]
)
def test_samples_lie_at_the_radius(norm, radius):
    change = changes([0, 255, 128, 7, 200, 0], norm, radius)
    np.testing.assert_allclose(np.linalg.norm(change, ORDERS[norm], axis=1), radius, rtol=1e-4)


@pytest.mark.parametrize("size", [3, 50])
def test_directions_are_uniform(size):
    """On a sphere, the square of any one coordinate follows a beta distribution."""
    directions = changes([128] * size) / 0.25
    turned = directions @ stats.ortho_group.rvs(size, random_state=0)
    for values in (directions[:, 0], directions[:, -1], turned[:, 0]):
        assert stats.kstest(values**2, stats.beta(0.5, (size - 1) / 2).cdf).pvalue > 0.001
        assert stats.binomtest(int((values > 0).sum()), ROWS).pvalue > 0.001
    assert abs(np.mean(directions[1:] * directions[:-1])) < 0.01 / size**0.5


def test_the_solid_ball_is_filled_evenly():
    radii = np.linalg.norm(changes([128] * 4, solid=True), axis=1) / 0.25
    assert stats.kstest(radii**4, "uniform").pvalue > 0.001


def test_only_values_on_a_bound_are_turned_inwards():
    change = changes([0, 255, 1, 254])
    assert (change[:, 0] >= 0).all()
    assert (change[:, 1] <= 0).all()
    assert (change[:, 2:] > 0).mean(0) == pytest.approx([0.5, 0.5], abs=0.02)


def test_rejection_keeps_exactly_the_samples_in_bounds():
    seed = [20, 128, 250]
    drawn = changes(seed)
    unclipped = drawn + np.float32(seed) / np.float32(255)
    inside = ((unclipped >= 0) & (unclipped <= 1)).all(1)
    assert 0 < inside.mean() < 1
    np.testing.assert_array_equal(changes(seed, bounds="reject"), drawn[inside])
