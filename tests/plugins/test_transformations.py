"""Each transformation against OpenCV, SciPy or NumPy, one image at a time."""

import re

import cv2
import numpy as np
import pytest
import torch
from scipy import ndimage

import fuzzcore
from fuzzcore.inputs.ball import Ball
from fuzzcore.inputs.seeds import Seeds
from fuzzcore.inputs.space import UnitSpace
from fuzzcore_plugins import fuzzcore_mutators
from support import LENET, SEEDS, mutator_for, onnx_scores, setup_for, setup_on

NEUTRAL = dict.fromkeys(("translate", "shear", "rotate", "reflect", "brightness"), 0)
NEUTRAL |= dict.fromkeys(("occlude", "noise", "pixels", "fog", "rain"), 0)
NEUTRAL |= dict.fromkeys(("scale", "contrast", "blur", "median", "erode", "dilate", "motion"), 1)
NEUTRAL |= dict.fromkeys(("shadow", "glare", "snow", "frost", "shot_noise", "impulse_noise"), 0)
NEUTRAL |= dict.fromkeys(("defocus", "glass", "zoom_blur", "pixelate", "elastic"), 0)
NEUTRAL |= {"jpeg": 100, "gamma": 1}
#: These need three channels, and `test_corruptions.py` tests them.
COLOUR = ("saturation", "hue", "white_balance")
#: Small images are warped by torch, and large ones by OpenCV.
SHAPES = [(1, 28, 28), (3, 33, 47), (1, 90, 70), (3, 64, 100)]


def pictures(shape, count=12):
    """Smooth shapes with sharp edges in them."""
    rng = np.random.default_rng(0)
    smooth = ndimage.gaussian_filter(rng.normal(size=(count, *shape)), (0, 0, 2, 2))
    smooth /= smooth.std()
    return (100 + 40 * smooth + 50 * (smooth > 0.5)).clip(0, 255).astype(np.uint8)


def transformed(spec, levels):
    """Transform the images. Return the parameters that were drawn, and the results in levels."""
    setup = setup_for(levels, [1] * len(levels))
    mutator = mutator_for(setup, spec)
    parameters = mutator.draw(len(levels), torch.Generator().manual_seed(0))
    result = mutator.apply(setup.seeds.inputs(slice(None)), parameters)
    return parameters.tolist(), (result * 255).round().numpy()


def matrix_of(name, amount, second, centre):
    """Return the matrix that takes a source pixel to its place, as OpenCV takes it."""
    if name in ("rotate", "scale"):
        return cv2.getRotationMatrix2D(centre, *((amount, 1) if name == "rotate" else (0, amount)))
    if name == "shear":
        return np.array([[1, -amount, amount * centre[1]], [0, 1, 0]])
    return np.array([[1, 0, amount], [0, 1, second]], float)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("name", ["translate", "scale", "shear", "rotate"])
def test_affine_warps_agree_with_opencv_and_scipy(name, shape):
    borders = {
        "black": (cv2.BORDER_CONSTANT, "grid-constant"),
        "edge": (cv2.BORDER_REPLICATE, "nearest"),
        "mirror": (cv2.BORDER_REFLECT, "reflect"),
    }
    levels, size = pictures(shape), shape[:0:-1]
    for border, (in_opencv, in_scipy) in borders.items():
        parameters, results = transformed(f"{name}:border={border}", levels)
        assert len({row[0] for row in parameters}) > 2
        for (amount, second, _), image, ours in zip(parameters, levels, results, strict=True):
            matrix = matrix_of(name, amount, second, ((size[0] - 1) / 2, (size[1] - 1) / 2))
            back = cv2.invertAffineTransform(matrix)[::-1, [1, 0, 2]]
            for plane, our_plane in zip(image, ours, strict=True):
                theirs = cv2.warpAffine(plane, matrix, size, borderMode=in_opencv)
                assert np.abs(our_plane - theirs).max() <= 1
                theirs = ndimage.affine_transform(plane * 1.0, back, order=1, mode=in_scipy)
                assert np.abs(our_plane - theirs).max() <= 1


def occluded(image, side, left, top):
    image[top : top + side, left : left + side] = 0
    return image


def smeared(image, length, turn):
    """The mean of shifted copies."""
    down, across = -np.sin(turn * np.pi / 12), np.cos(turn * np.pi / 12)
    shifts = [(k * down, k * across, 0) for k in range(-(length // 2), length // 2 + 1)]
    return np.mean([ndimage.shift(image * 1.0, s, order=1, mode="mirror") for s in shifts], 0)


def through_jpeg(image, quality):
    file = cv2.imencode(".jpg", image[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, quality])[1]
    return cv2.imdecode(file, cv2.IMREAD_UNCHANGED).reshape(image.shape)[..., ::-1]


REFERENCES = [
    ("reflect", lambda x, *_: x[:, ::-1]),
    ("reflect:axis=vertical", lambda x, *_: cv2.flip(x, 0)),
    ("brightness", lambda x, amount, *_: (x + 255.0 * amount).clip(0, 255)),
    ("contrast", lambda x, amount, *_: cv2.convertScaleAbs(x, alpha=amount)),
    ("occlude", lambda x, *parameters: occluded(x, *map(int, parameters))),
    ("blur:kind=box,high=9", lambda x, k, *_: cv2.blur(x, (int(k),) * 2)),
    (
        "blur:kind=box,high=9",
        lambda x, k, *_: ndimage.uniform_filter(x * 1.0, (k, k, 1), mode="mirror"),
    ),
    ("blur:kind=gaussian,high=9", lambda x, k, *_: cv2.GaussianBlur(x, (int(k),) * 2, 0)),
    ("blur:kind=bilateral,high=9", lambda x, k, *_: cv2.bilateralFilter(x, int(k), 75, 75)),
    (
        "median:high=9",
        lambda x, k, *_: ndimage.median_filter(x, (int(k), int(k), 1), mode="nearest"),
    ),
    ("erode:high=6", lambda x, k, *_: cv2.erode(x, np.ones((int(k),) * 2))),
    ("erode:high=6", lambda x, k, *_: ndimage.minimum_filter(x, (k, k, 1))),
    ("dilate:high=6", lambda x, k, *_: cv2.dilate(x, np.ones((int(k),) * 2))),
    ("motion:high=9", lambda x, k, turn, _: smeared(x, int(k), turn)),
    ("jpeg", lambda x, quality, *_: through_jpeg(x, int(quality))),
]


@pytest.mark.parametrize("shape", SHAPES[:2])
@pytest.mark.parametrize(("spec", "reference"), REFERENCES, ids=[spec for spec, _ in REFERENCES])
def test_a_transformation_agrees_with_its_reference_at_every_pixel(spec, reference, shape):
    levels = pictures(shape)
    for parameters, ours, image in zip(*transformed(spec, levels), levels, strict=True):
        theirs = reference(image.transpose(1, 2, 0).copy(), *parameters)
        assert np.abs(ours.transpose(1, 2, 0) - theirs.reshape(*shape[1:], -1)).max() <= 1
        assert parameters[0] in (0, 1) or np.abs(ours - image).max() > 0


def test_noise_is_gaussian_and_pixels_are_counted():
    grey = np.full((8, 3, 64, 64), 128, np.uint8)
    parameters, results = transformed("noise:low=0.02,high=0.1", grey)
    standard = (results - 128).reshape(8, -1) / 255 / np.array(parameters)[:, :1]
    np.testing.assert_allclose(standard.std(1), 1, atol=0.03)
    np.testing.assert_allclose((np.abs(standard) > 2).mean(), 0.0455, atol=0.01)
    assert np.abs(np.corrcoef(standard) - np.eye(8)).max() < 0.05
    parameters, results = transformed("pixels:high=40", grey)
    counts = (results != 128).reshape(8, -1).sum(1) - np.array(parameters)[:, 0]
    assert set(counts) <= {0, -1, -2}


def test_fog_is_a_smooth_veil_that_thickens_upwards():
    scenes = [np.full((60, 3, 80, 100), value, np.uint8) for value in (0, 100)]
    over_black, over_grey = (transformed("fog:low=0.3,high=0.3", x)[1] for x in scenes)
    veil = over_black / (0.85 * 255)
    np.testing.assert_allclose(over_grey, 100 * (1 - veil) + over_black, atol=1.5)
    assert veil.mean() == pytest.approx(0.3, abs=0.03)
    assert veil[:, :, :20].mean() > 1.3 * veil[:, :, -20:].mean()
    assert np.abs(np.diff(veil)).mean() < 0.01 < veil.std(3).mean() / 2


@pytest.mark.parametrize("side", [100, 400])
def test_rain_falls_in_streaks(side):
    black = np.zeros((6, 1, side, side), np.uint8)
    light, heavy = (transformed(f"rain:low={a},high={a}", black)[1] for a in (0.2, 0.8))
    assert np.abs(np.diff(heavy, axis=3)).mean() > 2 * np.abs(np.diff(heavy, axis=2)).mean()
    assert 0.3 > (heavy > 50).mean() > 3 * (light > 50).mean() > 0


def test_every_built_in_transformation_has_a_neutral_amount_in_this_file():
    factories = fuzzcore_mutators().items()
    assert {
        name for name, f in factories if fuzzcore.Transformation in getattr(f, "__mro__", ())
    } == {*NEUTRAL, *COLOUR}


@pytest.mark.parametrize("name", NEUTRAL)
@pytest.mark.parametrize("shape", SHAPES)
def test_the_neutral_amount_changes_nothing(name, shape):
    levels = pictures(shape, 3)
    _, results = transformed(f"{name}:low={NEUTRAL[name]},high={NEUTRAL[name]}", levels)
    np.testing.assert_array_equal(results, levels)


@pytest.mark.parametrize("name", NEUTRAL)
def test_rows_are_independent_on_any_shape_with_or_without_a_grid(name):
    for shape in [(1, 5, 4), (2, 9, 16), (3, 20, 12), (5, 70, 70)]:
        images = torch.from_numpy(pictures(shape, 8)) / 256
        for levels in (255, None):
            space, seeds = UnitSpace(shape, levels), Seeds(images, torch.zeros(8).long())
            setup = setup_on(Ball(space, "l2", 1), seeds, 2)
            mutator, inputs = mutator_for(setup, name), space.snap(images)
            parameters = mutator.draw(8, torch.Generator().manual_seed(1))
            together = mutator.apply(inputs, parameters)
            alone = [mutator.apply(inputs[[row]], parameters[[row]]) for row in range(8)]
            assert torch.equal(inputs, space.snap(images))
            torch.testing.assert_close(together, torch.cat(alone), atol=1.001 / 255, rtol=0)
            assert -1e-5 <= together.min() <= together.max() <= 1 + 1e-5
            assert not torch.equal(together, inputs)


@pytest.mark.parametrize(
    ("spec", "least", "most"),
    [
        ("rotate:low=-5,high=2.5", -5, 2.5),
        ("rotate:low=3.001,high=3.002", 3.001, 3.002),
        ("rotate:low=-7.25,high=-7.25", -7.25, -7.25),
        ("translate:low=-10%,high=0.1", -4, 4),
        ("translate:low=-3,high=5px", -3, 5),
        ("scale:low=90%,high=110%", 0.9, 1.1),
        ("brightness:low=-20/255,high=20/255", -20 / 255, 20 / 255),
        ("median:low=2,high=8", 3, 7),
        ("blur:high=15%", 2, 6),
        ("occlude:low=0.25,high=0.5", 11, 22),
    ],
)
def test_amounts_fill_their_range(spec, least, most):
    mutator = mutator_for(setup_for(pictures((1, 45, 60)), [1] * 12), spec)
    amounts = mutator.draw(20_000, torch.Generator().manual_seed(0))[:, 0]
    assert [amounts.min(), amounts.max()] == pytest.approx([least, most])


def test_a_rotation_can_be_repeated_from_a_findings_description(cli):
    spec = "rotate:low=-40,high=40"
    summary = cli(
        "run", LENET, SEEDS, "-o", "c", "--mutator", spec, "--samples", 2000, "--json"
    ).json
    assert summary["regions"]["ball"]["findings"] == 0
    assert summary["regions"]["transform"]["findings"] == summary["findings"] > 50
    assert "rotate -40° to 40°" in summary["claim"]
    assert cli("export", "c", "-o", "f.npz").code == 0
    found = np.load("f.npz")
    assert set(found["region"]) == {"transform"}
    assert found["distance"].max() > 2 * summary["radius"]
    np.testing.assert_array_equal(onnx_scores(LENET, found["inputs"]).argmax(1), found["predicted"])
    for words, seed, ours in zip(found["steps"], found["seeds"], found["inputs"], strict=True):
        angle = float(re.fullmatch(r"rotate (\S+)°", words)[1])
        theirs = cv2.warpAffine(seed[0], cv2.getRotationMatrix2D((13.5, 13.5), angle, 1), (28, 28))
        assert np.abs(theirs - ours).max() < 1 / 255


def test_the_radius_does_not_limit_a_transformation(caplog):
    summaries = [
        fuzzcore.run(LENET, SEEDS, corpus=f"c{r}", mutator="occlude", radius=r, samples=2000, rng=1)
        for r in (0.1, 20)
    ]
    assert summaries[0].confusion == summaries[1].confusion != []
    assert "--radius has no effect" in caplog.text


@pytest.mark.parametrize(
    ("spec", "phrase"),
    [
        ("rotate:low=20", "above high=15"),
        ("brightness:low=-20,high=20", "20/255"),
        ("translate:high=29", "up to 28 whole pixels"),
        ("translate:high=100%", "below 100%"),
        ("blur:high=2.5", "whole pixels"),
        ("median:low=4,high=4", "must be odd"),
        ("scale:low=0", "must lie in"),
        ("fog:high=30", "0 to 1"),
        ("jpeg:low=0", "1 to 100"),
        ("reflect:negate=true", "is for regression"),
        ("reflect:swap=6:6", "distinct classes"),
        ("chain:of=rotate:sphere", "cannot be a link"),
        ("chain:of=rotat", "Did you mean 'rotate'"),
        ("chain:dept=3", "no option"),
        ("chain:rotate=5", "LOW:HIGH"),
        ("chain:blur.kind=round", "gaussian"),
        ("deepxplore", "--against"),
    ],
)
def test_a_bad_option_is_refused(refused, spec, phrase):
    refused(["run", LENET, SEEDS, "-o", "c", "--samples", 10, "--mutator", spec], phrase)


def test_transformations_are_refused_on_tabular_seeds():
    model, rows = torch.nn.Linear(5, 2), np.random.default_rng(0).normal(size=(30, 5))
    named = [{"mutator": name} for name in (*NEUTRAL, *COLOUR, "chain", "deepxplore")]
    for settings in (*named, {"preset": "deeptest"}, {"preset": "deephunter"}):
        with pytest.raises(fuzzcore.InputError, match="for images, and each seed is 5 features"):
            fuzzcore.run(model, rows, corpus="c", samples=10, **settings)
