"""The levels of a transformation: their amounts, and parameters that keep their random choices."""

import numpy as np
import pytest
import torch

import fuzzcore
from support import mutator_for, setup_for


def blank_setup(height=224, width=224):
    return setup_for(np.zeros((1, 3, height, width), np.uint8), [1])


def drawn(mutator, rows=200):
    return mutator.draw(rows, torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    ("spec", "side", "below", "above"),
    [
        ("rotate", 28, [-3, -6, -9, -12, -15], [3, 6, 9, 12, 15]),
        ("rotate:low=8,high=10", 28, [], [2, 4, 6, 8, 10]),
        ("rotate:low=0,high=0", 28, [], []),
        ("scale:low=0.5,high=1.05", 28, [0.9, 0.8, 0.7, 0.6, 0.5], [1.01, 1.02, 1.03, 1.04, 1.05]),
        ("brightness:low=0", 28, [], [step * 32 / 255 / 5 for step in range(1, 6)]),
        ("jpeg", 28, [86, 72, 58, 44, 30], []),
        ("translate", 28, [-1, -2], [1, 2]),
        ("translate:low=0", 224, [], [3, 7, 10, 14, 17]),
        ("motion", 28, [], [3]),
        ("motion", 224, [], [3, 5, 7, 9, 11]),
        ("median:high=8", 28, [], [3, 5, 7]),
        ("blur", 224, [], [3, 5]),
        ("reflect", 28, [], [1]),
    ],
)
def test_levels_are_evenly_spaced_from_neutral_as_far_as_the_amounts_allow(
    spec, side, below, above
):
    by_level = mutator_for(blank_setup(side, side), spec).amounts_by_level(5)
    assert list(by_level) == [*range(-len(below), 0), *range(1, len(above) + 1)]
    assert list(by_level.values()) == pytest.approx([*below[::-1], *above])


class Posterize(fuzzcore.Transformation):
    """A plugin's transformation, with a grain and with an attribute that has a common name."""

    levels = 4

    def apply(self, images, parameters):
        return images


def test_a_plugins_transformation_has_levels_on_its_grain_and_within_its_range():
    mutator = Posterize(blank_setup(), -0.7, 1.9, grain=0.5)
    assert mutator.amounts_by_level(5) == {-1: -0.5, 1: 0.5, 2: 1, 3: 1.5}
    parameters = drawn(mutator)
    changed = mutator.at_amount(parameters, 1.5)
    assert torch.equal(parameters, drawn(mutator))
    assert torch.equal(changed[:, 1:], parameters[:, 1:])
    assert changed[:, 0].unique().tolist() == [1.5]
    with pytest.raises(ValueError, match="at least 1"):
        mutator.amounts_by_level(0)


def test_a_level_of_translate_is_a_shift_of_its_length_along_a_fixed_axis():
    mutator = mutator_for(blank_setup(), "translate")
    parameters = drawn(mutator)
    directions = mutator.at_amount(parameters, 1)[:, :2]
    assert directions.unique(dim=0).tolist() == [[0, 1], [1, 0]]
    for amount in mutator.amounts_by_level(5).values():
        changed = mutator.at_amount(parameters, amount)
        assert torch.equal(changed[:, :2], amount * directions)
        assert mutator.extent(changed).unique().tolist() == [abs(amount)]


def test_the_square_of_each_level_is_whole_and_covers_that_of_the_level_before():
    mutator = mutator_for(blank_setup(20, 30), "occlude:high=15")
    parameters, before = drawn(mutator), torch.ones(200, 1, 20, 30)
    for side in mutator.amounts_by_level(5).values():
        covered = mutator.apply(torch.ones_like(before), mutator.at_amount(parameters, side))
        assert (covered == 0).sum((1, 2, 3)).unique().tolist() == [side**2]
        assert (covered <= before).all()
        before = covered


@pytest.mark.parametrize(
    ("spec", "level", "words"),
    [
        ("brightness", 1, "brightness +6.4/255"),
        ("brightness", -5, "brightness -32/255"),
        ("contrast", -2, "contrast 0.88"),
        ("blur", 2, "box blur 5 px"),
        ("blur:kind=gaussian,high=11", 2, "gaussian blur 5 px"),
    ],
)
def test_a_level_is_described_by_its_own_amount(spec, level, words):
    mutator = mutator_for(blank_setup(), spec)
    parameters = mutator.at_amount(drawn(mutator), mutator.amounts_by_level(5)[level])
    assert {mutator.describe(notes) for notes in parameters.tolist()} == {words}


@pytest.mark.parametrize(
    "spec",
    [
        *(f"{name}:low=11,high=11" for name in ("blur", "median", "erode", "dilate", "motion")),
        *(f"{name}:low=10,high=10" for name in ("translate", "rotate", "occlude", "pixels")),
        *(f"{name}:low=0.4,high=0.4" for name in ("scale", "shear", "brightness", "contrast")),
        *(f"{name}:low=0.5,high=0.5" for name in ("noise", "fog", "rain", "snow", "glare")),
        "blur:kind=gaussian,low=11,high=11",
        "fog:mask=1,low=0.5,high=0.5",
        "jpeg:low=10,high=10",
    ],
)
def test_the_levels_between_neutral_and_the_range_give_different_images(spec):
    mutator = mutator_for(blank_setup(40, 50), spec)
    image = torch.rand((1, 3, 40, 50), generator=torch.Generator().manual_seed(0))
    amounts = mutator.amounts_by_level(5).values()
    results = [mutator.apply(image, mutator.at_amount(drawn(mutator, 1), a)) for a in amounts]
    assert len(torch.cat([image, *results]).unique(dim=0)) == 6
