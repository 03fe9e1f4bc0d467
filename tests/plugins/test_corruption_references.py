"""Each corruption against another library, or against what physics says of it."""

import colorsys

import numpy as np
import pytest
import torch
from PIL import Image, ImageEnhance
from scipy import ndimage, stats
from skimage import exposure, morphology

from support import mutator_for, setup_for

NOISE = np.random.default_rng(0).integers(0, 256, (1, 3, 40, 48), np.uint8)


def corrupted(name, amount, levels):
    """Return the results for 8-bit images, on the scale 0..255 and not rounded."""
    setup = setup_for(levels, [1] * len(levels))
    mutator = mutator_for(setup, f"{name}:low={amount},high={amount}")
    parameters = mutator.draw(len(levels), torch.Generator().manual_seed(0))
    return 255 * mutator.apply(torch.from_numpy(levels) / 255, parameters).double().numpy()


def plain(value, rows=1, shape=(1, 100, 150)):
    return np.full((rows, *shape), value, np.uint8)


def through_pillow(change):
    return np.array(change(Image.fromarray(NOISE[0].transpose(1, 2, 0)))).transpose(2, 0, 1)[None]


@pytest.mark.parametrize("power", [0.1, 0.4, 2.2, 10])
def test_gamma_agrees_with_scikit_image(power):
    theirs = 255 * exposure.adjust_gamma(NOISE / 255, power)
    np.testing.assert_allclose(corrupted("gamma", power, NOISE), theirs, atol=1e-3)


@pytest.mark.parametrize("factor", [0, 0.3, 2])
def test_saturation_agrees_with_pillow(factor):
    theirs = through_pillow(lambda image: ImageEnhance.Color(image).enhance(factor))
    np.testing.assert_allclose(corrupted("saturation", factor, NOISE), theirs, atol=1.5)


@pytest.mark.parametrize("angle", [-180, -30, -0.1, 12, 170])
def test_hue_agrees_with_colorsys(angle):
    pixels = [colorsys.rgb_to_hsv(*pixel) for pixel in NOISE.reshape(3, -1).T.tolist()]
    theirs = np.array([colorsys.hsv_to_rgb((h + angle / 360) % 1, s, v) for h, s, v in pixels])
    np.testing.assert_allclose(corrupted("hue", angle, NOISE).reshape(3, -1).T, theirs, atol=0.01)


def test_a_positive_white_balance_is_warmer():
    result = corrupted("white_balance", 0.2, plain(100, shape=(3, 1, 1)))
    assert result.ravel() == pytest.approx([120, 100, 80])


@pytest.mark.parametrize("radius", [3, 8])
def test_defocus_agrees_with_a_convolution_by_a_disc(radius):
    smooth = ndimage.gaussian_filter(NOISE * 1.0, (0, 0, 1.5, 1.5))
    levels = exposure.rescale_intensity(smooth, out_range=np.uint8)
    disc = morphology.disk(radius)[None, None]
    theirs = ndimage.convolve(levels * 1.0, disc / disc.sum(), mode="mirror")
    errors = corrupted("defocus", radius / 40, levels) - theirs
    assert np.abs(errors).mean() < 0.06 * np.abs(theirs - levels).mean()


def test_pixelate_agrees_with_pillow():
    theirs = through_pillow(lambda image: image.reduce(4).resize(image.size, Image.NEAREST))
    np.testing.assert_allclose(corrupted("pixelate", 3 / 40, NOISE), theirs, atol=0.51)


def test_zoom_blur_agrees_with_the_mean_of_many_zooms():
    image = np.zeros((1, 1, 200, 260), np.uint8)
    image[..., 30:60, 180:230] = image[..., 120:170, 40:50] = 255
    centre = (np.array(image.shape[2:]) - 1) / 2
    zooms = [
        ndimage.affine_transform(image[0, 0] * 1.0, z * np.eye(2), centre * (1 - z), order=1)
        for z in np.exp(np.linspace(-0.1, 0.1, 60))
    ]
    theirs = np.mean(zooms, 0)
    errors = corrupted("zoom_blur", 0.2, image) - theirs
    assert np.abs(errors).mean() < 0.06 * np.abs(theirs - image).mean()


@pytest.mark.parametrize("value", [26, 51, 102])
def test_shot_noise_has_the_mean_the_variance_and_the_skew_of_a_poisson_count(value):
    photons = 64
    counts = corrupted("shot_noise", photons**-0.5, plain(value, 20)).ravel() * photons / 255
    mean, variance, skew = stats.poisson(value / 255 * photons).stats("mvs")
    assert counts.mean() == pytest.approx(mean, rel=0.01)
    assert counts.var() == pytest.approx(variance, rel=0.03)
    assert stats.skew(counts) == pytest.approx(skew, abs=0.03)


def test_shot_noise_leaves_black_alone():
    assert corrupted("shot_noise", 0.5, plain(0)).max() < 1e-3


def test_impulse_noise_sets_its_share_of_the_values_to_black_or_white():
    values, counts = np.unique(corrupted("impulse_noise", 0.1, plain(99, 9)), return_counts=True)
    assert values == pytest.approx([0, 99, 255])
    assert counts / counts.sum() == pytest.approx([0.05, 0.9, 0.05], abs=0.003)


@pytest.mark.parametrize(("name", "moves_objects"), [("glass", False), ("elastic", True)])
@pytest.mark.parametrize("size", [(64, 64), (100, 250)])
def test_a_distortion_displaces_by_its_amount_and_says_whether_objects_move(
    name, moves_objects, size
):
    # Each pixel's value is its position, so the result says where the pixel came from.
    positions = np.indices(size, np.uint8)[None].repeat(30, 0)
    shifts = (corrupted(name, 0.02, positions) - positions)[..., 8:-8, 8:-8] / min(size)
    assert np.sqrt((shifts**2).mean((0, 2, 3))) == pytest.approx([0.02 * 0.5**0.5] * 2, rel=0.12)
    moves = shifts[..., : min(size) // 8, : min(size) // 8].mean((2, 3))
    assert (moves.std() > 0.005) == moves_objects
    mutator = mutator_for(setup_for(positions, [1] * 30), name)
    assert (
        mutator.geometric == moves_objects == (mutator.displacement(torch.zeros(1, 3)) is not None)
    )


def test_a_shadow_takes_its_share_of_the_light_from_a_part_of_the_image():
    light = corrupted("shadow", 0.6, plain(200, 50)).reshape(50, -1)
    np.testing.assert_allclose([light.min(1), light.max(1)], [[80] * 50, [200] * 50], atol=0.01)
    shaded = (light < 140).mean(1)
    assert 0.15 < shaded.min() < shaded.max() < 0.75


def test_glare_has_a_white_core_that_spares_the_middle_of_the_image():
    light = corrupted("glare", 0.6, plain(0, 50))
    assert light.max((1, 2, 3)).min() > 245
    assert light[..., 40:60, 60:90].mean((1, 2, 3)).max() < 150


@pytest.mark.parametrize("name", ["snow", "frost"])
def test_snow_and_frost_grow_at_every_pixel_and_differ_between_mutants(name):
    masks = np.stack([corrupted(name, amount / 10, plain(0, 4)) for amount in range(11)])
    assert np.diff(masks, axis=0).min() > -1e-3
    assert np.abs(np.corrcoef(masks[6].reshape(4, -1)) - np.eye(4)).max() < 0.4
