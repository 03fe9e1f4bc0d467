"""Whatever a mutator returns, the model sees a valid input inside the ball."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fuzzcore.inputs.ball import Ball
from fuzzcore.inputs.features import WHOLE_STEP_TOLERANCE, Feature
from fuzzcore.inputs.space import FeatureSpace, UnitSpace
from support import ORDERS, assert_valid, distances_in_levels

quick = settings(max_examples=60, derandomize=True, deadline=None, database=None)
norms = pytest.mark.parametrize("norm", ORDERS)
cases = {
    "rng": st.integers(0, 2**31),
    "share": st.floats(0.001, 1.2),
    "strength": st.sampled_from([1e-3, 0.02, 0.3, 5, 1e30]),
}


def radius_for(norm, share, size):
    whole = {"l2": size**0.5, "linf": 1, "l1": size, "l0": size}[norm]
    return max(share * whole, 1 if norm == "l0" else 1 / 255)


@norms
@quick
@given(**cases, shape=st.sampled_from([(1,), (7,), (1, 28, 28), (3, 32, 32)]))
def test_confined_images_are_on_the_grid_and_in_the_ball(norm, rng, share, strength, shape):
    random = torch.Generator().manual_seed(rng)
    seeds = torch.randint(-100, 356, (9, *shape), generator=random).clamp(0, 255) / 255
    mutants = seeds + strength * torch.randn(seeds.shape, generator=random)
    ball = Ball(UnitSpace(shape, 255), norm, radius_for(norm, share, seeds[0].numel()))
    inputs, distances = ball.confine(mutants, seeds)
    assert_valid(inputs.numpy(), seeds.numpy(), norm, ball.radius)
    np.testing.assert_allclose(distances, distances_in_levels(inputs, seeds, norm), rtol=1e-5)
    assert ball.contains(inputs, seeds).all()
    assert torch.equal(ball.confine(inputs.clone(), seeds)[0], inputs)


@norms
@quick
@given(**cases)
def test_confined_rows_keep_their_bounds_and_whole_numbers_in_the_ball(norm, rng, share, strength):
    low, high = torch.tensor([-5.0, 0, 1000, 3, 0]), torch.tensor([5.0, 1, 90_000, 3, 1e-3])
    whole = torch.tensor([False, True, True, True, False])
    columns = zip(low.tolist(), high.tolist(), whole.tolist(), strict=True)
    features = [Feature("", "integer" if w else "real", a, b) for a, b, w in columns]
    space, random = FeatureSpace(features), torch.Generator().manual_seed(rng)
    seeds = space.snap(low + (high - low) * torch.rand((9, 5), generator=random))
    mutants = seeds + strength * (1 + high - low) * torch.randn(seeds.shape, generator=random)
    ball = Ball(space, norm, radius_for(norm, share, 5))
    inputs, distances = ball.confine(mutants, seeds)
    assert ((inputs >= low) & (inputs <= high)).all()
    assert torch.equal(inputs[:, whole], inputs[:, whole].round())
    change = (inputs.double() - seeds.double()) / torch.where(high > low, high - low, 1)
    measured = np.linalg.norm(change.numpy(), ORDERS[norm], axis=1)
    # A whole step may exceed the radius by rounding, so that a radius of 0.2 allows 1 in 5.
    assert measured.max() <= ball.radius * (1 + WHOLE_STEP_TOLERANCE)
    np.testing.assert_allclose(distances, measured, rtol=1e-5)


@pytest.mark.parametrize("steps", [1, 3, 8, 16, 200])
def test_a_full_linf_step_is_allowed_at_every_level(steps):
    seeds = (torch.arange(256 - steps) / 255)[:, None]
    ball = Ball(UnitSpace((1,), 255), "linf", steps / 255)
    for reach in (steps, steps + 0.7, 255):
        inputs, _ = ball.confine(seeds + reach / 255, seeds)
        assert ((inputs - seeds) * 255).round().unique().tolist() == [steps]


@pytest.mark.parametrize("radius", [100 / 255, 1, 4])
def test_shrinking_into_the_ball_keeps_most_of_the_radius(radius):
    random = torch.Generator().manual_seed(0)
    seeds = torch.randint(60, 196, (200, 3, 32, 32), generator=random) / 255
    noise = torch.randn(seeds.shape, generator=random)
    noise *= radius / noise.flatten(1).norm(dim=1).view(-1, 1, 1, 1)
    _, distances = Ball(UnitSpace((3, 32, 32), 255), "l2", radius).confine(seeds + noise, seeds)
    assert distances.min() > 0.97 * radius
