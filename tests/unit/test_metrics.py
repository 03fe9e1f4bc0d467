"""The metrics of how visible a change is, checked against Sharma's table and their formulas."""

import sys

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from skimage.color import deltaE_ciede2000, rgb2lab

import fuzzcore
from fuzzcore.metrics import ciede2000, mean_ciede2000, ssim
from support import RUN, write


def pairs(*shape):
    random = np.random.default_rng(0)
    first = random.random((3, *shape)).cumsum(2) / shape[1]
    noise = random.normal(0, 0.05, first.shape) * (random.random(first.shape) < 0.3)
    return first.astype(np.float32), (first + noise).clip(0, 1).astype(np.float32)


def test_ciede2000_agrees_with_sharmas_table(data):
    table = np.loadtxt(data / "ciede2000/sharma2005.csv", delimiter=",", skiprows=1)
    assert len(table) == 34
    for first, second in ((table[:, 1:4], table[:, 4:7]), (table[:, 4:7], table[:, 1:4])):
        np.testing.assert_allclose(ciede2000(first, second), table[:, 7], rtol=0, atol=1e-4)


@pytest.mark.parametrize("channels", [1, 3])
def test_skipping_equal_pixels_does_not_change_the_mean_colour_difference(channels):
    images = pairs(channels, 12, 9)
    labs = (rgb2lab(np.moveaxis(x, 1, -1).repeat(3 // channels, -1).astype(float)) for x in images)
    np.testing.assert_allclose(mean_ciede2000(*images), deltaE_ciede2000(*labs).mean((1, 2)), 1e-6)


@pytest.mark.parametrize(("shape", "window"), [((3, 20, 31), 7), ((1, 7, 7), 7), ((1, 4, 9), 3)])
def test_ssim_agrees_with_its_formula_and_fits_its_window_to_the_image(shape, window):
    images = pairs(*shape)
    x, y = (sliding_window_view(each.astype(float), (window, window), (2, 3)) for each in images)
    mean_x, mean_y = x.mean((4, 5)), y.mean((4, 5))
    variances = x.var((4, 5), ddof=1) + y.var((4, 5), ddof=1)
    covariance = ((x * y).mean((4, 5)) - mean_x * mean_y) * window**2 / (window**2 - 1)
    brightness = (2 * mean_x * mean_y + 0.01**2) / (mean_x**2 + mean_y**2 + 0.01**2)
    structure = (2 * covariance + 0.03**2) / (variances + 0.03**2)
    np.testing.assert_allclose(ssim(*images), (brightness * structure).mean((1, 2, 3)), 1e-9)


def test_equal_images_have_no_colour_difference():
    images, _ = pairs(3, 5, 5)
    assert mean_ciede2000(images, images).tolist() == [0, 0, 0]


def test_export_gives_the_metrics_of_each_finding_and_status_gives_their_means(cli):
    cli(*RUN, "--samples", 600, "--max-seeds", 100, "--mutator", "sphere", "--mutator", "fog")
    cli("export", "c", "-o", "f.npz")
    rows, means = np.load("f.npz"), cli("status", "c", "--quality", "--json").json["quality"]
    changes = (rows["inputs"].astype(float) - rows["seeds"]).reshape(len(rows["inputs"]), -1)
    for name, order in (("l0", 0), ("l1", 1), ("l2", 2), ("linf", np.inf)):
        np.testing.assert_allclose(rows[name], np.linalg.norm(changes, order, axis=1))
    np.testing.assert_allclose(rows["ssim"], ssim(rows["inputs"], rows["seeds"]))
    by_sphere = rows["mutator"] == "sphere"
    assert means["sphere"].pop("findings") == by_sphere.sum() > 0
    assert means["sphere"] == pytest.approx(
        {name: rows[name][by_sphere].mean() for name in means["sphere"]}
    )
    assert "ciede2000" in cli("status", "c", "--quality").out


def test_lpips_is_measured_only_if_its_package_loads(cli, monkeypatch, tmp_path):
    """The real package downloads weights, so a stand-in checks the images that it receives."""
    write(
        "site/lpips.py",
        """
        def LPIPS(net, verbose):
            def distance(a, b):
                assert a.shape[1] == 3 and a.shape[2] >= 32 and (b.min(), b.max()) == (-1, 1)
                return (a - b).abs().mean((1, 2, 3), keepdim=True)
            return distance
        """,
    )
    cli(*RUN, "--samples", 300, "--max-seeds", 100)
    assert "lpips" not in fuzzcore.open("c").quality()["sphere"]
    monkeypatch.syspath_prepend(tmp_path / "site")
    means = fuzzcore.open("c").quality()["sphere"]
    assert means["lpips"] == pytest.approx(2 * means["l1"] / 784, rel=1e-4)
    del sys.modules["lpips"]
    write("site/lpips.py", "import torchvision_of_another_torch")
    result = cli("status", "c", "--quality", "--json")
    assert "LPIPS is left out" in result.err
    assert "lpips" not in result.json["quality"]["sphere"]
