"""The properties that all corruptions share, on images of every size and number of channels."""

import numpy as np
import pytest
import skimage.data
import torch
from PIL import Image
from torch.nn.functional import adaptive_avg_pool2d

import fuzzcore
from fuzzcore.inputs.ball import Ball
from fuzzcore.inputs.seeds import Seeds
from fuzzcore.inputs.space import UnitSpace
from support import LENET, SEEDS, mutator_for, setup_for, setup_on

COLOUR = ("saturation", "hue", "white_balance")
FOR_ANY_IMAGE = ("gamma", "shadow", "glare", "snow", "frost", "shot_noise", "impulse_noise")
FOR_ANY_IMAGE += ("defocus", "glass", "zoom_blur", "pixelate", "elastic")
ALL = (*COLOUR, *FOR_ANY_IMAGE)


def photo(height, width):
    """Return a `[1, 3, height, width]` 8-bit photo."""
    resized = Image.fromarray(skimage.data.astronaut()).resize((width, height))
    return np.array(resized).transpose(2, 0, 1)[None].copy()


def at_levels(name, levels, count=5):
    """Return the 8-bit results by level, with the same random choices at each."""
    mutator = mutator_for(setup_for(levels, [1] * len(levels)), name)
    drawn = mutator.draw(len(levels), torch.Generator().manual_seed(0))
    images = torch.from_numpy(levels) / 255
    return {
        level: (255 * mutator.apply(images, mutator.at_amount(drawn, amount))).round()
        for level, amount in mutator.amounts_by_level(count).items()
    }


@pytest.mark.parametrize("name", ALL)
@pytest.mark.parametrize("size", ["digits", (32, 32), (224, 224), (120, 330)], ids=str)
def test_each_level_changes_the_image_more_than_the_level_before(name, size):
    if size != "digits":
        levels = photo(*size)
    else:
        levels = (
            photo(28, 28) if name in COLOUR else np.load(SEEDS)["x"][:20].reshape(-1, 1, 28, 28)
        )
    results = at_levels(name, levels)
    assert len(results) in (5, 10)
    seeds = results[0] = torch.from_numpy(levels).float()
    for level in results.keys() - {0}:
        ours, milder = results[level], results[level - np.sign(level)]
        assert (ours != milder).flatten(1).any(1).all()
        assert (ours - seeds).norm() > (milder - seeds).norm()


@pytest.mark.parametrize("name", ALL)
def test_a_small_step_of_the_amount_is_a_small_step_of_the_image(name):
    levels = photo(128, 128)
    results = at_levels(name, levels, count=300)
    series = torch.cat([torch.from_numpy(levels), *(results[level] for level in range(1, 301))])
    steps = series.diff(dim=0).abs().mean((1, 2, 3))
    assert steps.max() < 0.15 * (series[-1] - series[0]).abs().mean()


@pytest.mark.parametrize("name", ALL)
def test_a_row_is_exactly_the_same_in_any_batch_and_with_any_number_of_threads(name):
    shapes = [(3, 1, 1), (3, 2, 5), (3, 27, 29), (3, 201, 211), (3, 331, 400)]
    if name not in COLOUR:
        shapes += [(1, 1, 1), (1, 28, 28), (2, 5, 2), (4, 33, 70), (7, 1, 9)]
    threads = torch.get_num_threads()
    for shape in shapes:
        images = torch.rand((5, *shape), generator=torch.Generator().manual_seed(0))
        seeds, before = Seeds(images, torch.zeros(5).long()), images.clone()
        mutator = mutator_for(setup_on(Ball(UnitSpace(shape, None), "l2", 1), seeds, 2), name)
        parameters = mutator.draw(5, torch.Generator().manual_seed(1))
        parameters[0, 0], parameters[1:3, 0] = mutator.neutral, mutator.high
        alone = torch.cat([mutator.apply(images[[row]], parameters[[row]]) for row in range(5)])
        torch.set_num_threads(3)
        try:
            together = mutator.apply(images, parameters)
        finally:
            torch.set_num_threads(threads)
        assert torch.equal(together, alone), shape
        assert torch.equal(together[0], images[0])
        assert torch.equal(images, before)
        assert 0 <= together.min() <= together.max() <= 1


@pytest.mark.parametrize("name", ALL)
def test_both_ends_of_the_possible_amounts_give_images(name):
    for levels in (photo(1, 1), photo(40, 30)):
        setup = setup_for(levels, [1])
        for end in mutator_for(setup, name).possible:
            mutator = mutator_for(setup, f"{name}:low={end},high={end}")
            parameters = mutator.draw(1, torch.Generator().manual_seed(0))
            assert mutator.apply(torch.from_numpy(levels) / 255, parameters).isfinite().all()


@pytest.mark.parametrize("name", ["shadow", "glare", "snow", "frost", "zoom_blur", "defocus"])
def test_an_amount_looks_alike_at_every_size(name):
    changes = []
    for side in (128, 256, 1024):
        levels = photo(side, side)
        change = at_levels(name, levels, count=1)[1] - torch.from_numpy(levels)
        changes.append(adaptive_avg_pool2d(change, 16))
    for change in changes[:2]:
        assert (change - changes[2]).norm() < 0.3 * changes[2].norm()


@pytest.mark.parametrize("name", COLOUR)
def test_a_change_of_colours_is_refused_without_three_channels(name, refused):
    refused(["run", LENET, SEEDS, "-o", "c", "--mutator", name], "the seeds are grey")
    with pytest.raises(fuzzcore.NotApplicable, match="have 4 channels"):
        mutator_for(setup_for(np.zeros((1, 4, 8, 8), np.uint8), [1]), name)


@pytest.mark.parametrize("name", ["gamma", "defocus", "zoom_blur", "pixelate"])
def test_a_sweep_of_a_corruption_says_which_amounts_it_covers(name, cli):
    result = cli("sweep", LENET, SEEDS, "-o", "c", "--mutator", name, "--max-seeds", 2, "--json")
    assert "The amounts are those that a campaign draws" in result.out


def test_a_chain_takes_corruptions_only_if_they_are_named():
    setup = setup_for(photo(28, 28), [1])
    assert "snow" not in mutator_for(setup, "chain").limits
    spec = "chain:rule=deeptest,of=snow:glare:zoom_blur,zoom_blur=0:0.1,snow=0.9:1"
    summary = fuzzcore.run(LENET, SEEDS, corpus="c", mutator=spec, samples=1000, rng=1)
    steps = " ".join(finding.steps for finding in summary.corpus.findings())
    assert all(words in steps for words in ("snow", "glare", "zoom blur", ", then "))
