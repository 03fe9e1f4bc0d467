"""`sweep`: that its cases are complete, its verdicts right, and its corpus usable."""

import math
from typing import ClassVar

import numpy as np
import pytest
import torch
from scipy import ndimage

import fuzzcore
from support import (
    LENET,
    RUN,
    SEEDS,
    findings_of,
    mutator_for,
    offering,
    onnx_scores,
    setup_for,
)

SWEEP = ("sweep", LENET, SEEDS, "--max-seeds", 20)


class Recorder:
    """A black box that always answers 0, unless `fails` says otherwise."""

    def __init__(self, fails=lambda levels: False):
        self.seen, self.fails = [], fails

    def __call__(self, batch):
        levels = np.rint(batch * 255).astype(np.uint8)
        self.seen += [image.tobytes() for image in levels]
        wrong = np.array([self.fails(image) for image in levels], np.float32)
        return np.stack([1 - wrong, wrong], 1)


def picture(height, width):
    return np.random.default_rng(height).integers(1, 256, (1, height, width), dtype=np.uint8)


def warped(image, matrix, mode="grid-constant"):
    """Warp an image with SciPy. `matrix` takes a pixel's (y, x) from the centre to its source."""
    centre, matrix = (np.array(image.shape[1:]) - 1) / 2, np.array(matrix)
    return ndimage.affine_transform(image[0], matrix, centre - matrix @ centre, order=0, mode=mode)


def rotated(image, degrees, mode="grid-constant"):
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    return warped(image, [[cos, sin], [-sin, cos]], mode)


CONTINUOUS = {
    "rotate:low=-200,high=170,sampling=nearest": rotated,
    "rotate:low=80,high=100,border=mirror,sampling=nearest": lambda image, a: rotated(
        image, a, "reflect"
    ),
    "scale:low=0.3,high=2.5,sampling=nearest": lambda image, a: warped(
        image, [[1 / a, 0], [0, 1 / a]]
    ),
    "shear:low=-1,high=1.2,border=edge,sampling=nearest": lambda image, a: warped(
        image, [[1, 0], [a, 1]], "nearest"
    ),
    "contrast:low=0.2,high=3": lambda image, a: np.rint(image * a).clip(0, 255),
    "brightness:low=-0.31,high=0.123": lambda image, a: np.rint(image + 255 * a).clip(0, 255),
}


def swept(spec, image):
    """Return the images that a sweep runs."""
    model = Recorder()
    (result,) = fuzzcore.sweep(model, (image, [0]), mutator=spec).results
    images = model.seen[-result["cases"] :]
    assert result["verdict"] == "proved"
    assert len(set(images)) == len(images)
    return set(images)


@pytest.mark.parametrize("size", [(6, 6), (5, 8)])
@pytest.mark.parametrize("spec", CONTINUOUS)
def test_no_amount_gives_an_image_that_the_sweep_has_not_run(spec, size):
    image = picture(*size)
    low, high = (float(part.partition("=")[2]) for part in spec.split(",")[:2])
    amounts = np.random.default_rng(0).uniform(low, high, 10_000)
    drawn = {CONTINUOUS[spec](image, amount).astype(np.uint8).tobytes() for amount in amounts}
    images = swept(spec, image)
    assert drawn <= images
    assert len(drawn) > 0.4 * len(images)


@pytest.mark.parametrize(
    "spec",
    [
        *("translate:low=-2,high=3", "reflect:low=0", "occlude:high=3", "blur:high=5", "jpeg"),
        *("median:high=5", "erode:high=4", "dilate:high=4", "motion:high=5", "contrast"),
        *("rotate:low=-2,high=2", "scale", "shear:border=edge"),
        *("fog:mask=1", "rain:mask=2", "shear:sampling=nearest,low=-1,high=1"),
        *("scale:sampling=nearest,low=0.5,high=2", "rotate:sampling=nearest,low=-90,high=90"),
    ],
)
def test_nothing_that_a_campaign_draws_is_missing_from_the_sweep(spec):
    image, rng = picture(6, 7), torch.Generator().manual_seed(0)
    setup = setup_for(image[None], [0])
    mutator = mutator_for(setup, spec)
    parameters = mutator.draw(10_000, rng)
    if "mask" in spec:  # any amount, and not only round ones
        parameters = torch.rand((10_000, 3), generator=rng, dtype=torch.float64) * mutator.high
    results = mutator.apply(setup.seeds.inputs(torch.zeros(10_000, dtype=torch.int64)), parameters)
    drawn = {each.tobytes() for each in setup.space.compact(setup.space.snap(results)).numpy()}
    assert len(drawn) > 1
    assert drawn <= swept(spec, image)


def test_a_sweep_finds_a_failure_that_spans_a_hundredth_of_a_degree():
    image = picture(28, 28)
    images = [rotated(image, angle).tobytes() for angle in np.arange(7, 9, 0.005)]
    planted = {next(each for each in images[1:-1] if images.count(each) == 1)}
    model = Recorder(lambda levels: levels.tobytes() in planted)
    (result,) = fuzzcore.sweep(
        model, (image, [0]), mutator="rotate:sampling=nearest", corpus="c"
    ).results
    assert result["verdict"] == "refuted"
    assert rotated(image, result["parameter"]).tobytes() in planted
    (finding,) = fuzzcore.open("c").findings()
    assert finding.steps == result["steps"] == f"rotate {result['parameter']}°"


def test_a_sweep_gives_the_verdicts_and_smallest_amounts_of_brute_force(cli):
    result = cli(*SWEEP, "--mutator", "brightness:low=-200/255,high=120/255", "--json").json
    with np.load(SEEDS) as archive:
        x, y = archive["x"], archive["y"]
    steps = np.array(sorted(range(-200, 121), key=abs))
    for each in result["results"]:
        images = (x[each["seed"]] + steps[:, None, None, None]).clip(0, 255) / np.float32(255)
        wrong = steps[onnx_scores(LENET, images.astype(np.float32)).argmax(1) != y[each["seed"]]]
        assert each["verdict"] == ("refuted" if len(wrong) else "proved")
        assert not len(wrong) or round(each["parameter"] * 255) == wrong[0]
    assert result["proved"] > 0 < result["refuted"]


def test_a_sweep_that_a_limit_stopped_resumes_to_the_same_verdicts(cli):
    sweep = *SWEEP, "--mutator", "rotate:low=-25,high=25,sampling=nearest", "--json"
    whole = cli(*sweep)
    assert "cases to run" in whole.err
    part = cli(*sweep, "-o", "c", "--samples", 100).json
    assert (part["cases"], part["stopped"], part["proved"]) == (100, "samples", 0)
    assert cli(*sweep, "-o", "c", "--queries", 3000).json["unknown"] > 0
    assert cli("resume", "c", "--json").json["claims"][0]["open"] == 0

    def verdicts(result):
        return [(each["verdict"], each.get("parameter")) for each in result.json["results"]]

    assert verdicts(cli(*sweep, "-o", "c")) == verdicts(whole)
    assert cli("replay", "c", "--json").code == 1
    assert cli("minimize", "c").code == 0


def test_a_campaign_goes_on_after_a_sweep_as_if_there_had_been_none(cli):
    for corpus in "cd":
        cli(*RUN, "--max-seeds", 20, "--samples", 500, "-o", corpus)
    for spec in ("erode:high=3", "erode:high=4", "erode:high=3"):
        assert cli("sweep", LENET, SEEDS, "--mutator", spec, "-o", "c", "--json").json["refuted"]
    assert cli("resume", "d", "--samples", 500).code == 0
    summary = cli("resume", "c", "--samples", 500, "--json").json
    assert [claim["mutator"] for claim in summary["claims"]] == ["erode", "erode-2"]
    assert [each for each in findings_of("c") if each[4] == "sphere"] == findings_of("d")
    assert (
        cli("resume", "c", "--samples", 300, "--workers", 2, "--json").json["claims"]
        == summary["claims"]
    )
    assert cli("check", "c", "--salvage", "s").code == 0
    assert fuzzcore.open("s").claims() == fuzzcore.open("c").claims()
    assert cli("report", "c").code == 0


def test_a_regression_is_swept_and_an_abstention_is_no_proof():
    x = np.uint8([100, 250]).repeat(16).reshape(2, 4, 4)
    options = {"mutator": "brightness:low=0,high=20/255", "oracle": "metamorphic:tolerance=0.05"}
    result = fuzzcore.sweep(lambda x: x.mean((1, 2, 3)), x, task="regression", **options)
    assert [(r["verdict"], r.get("steps")) for r in result.results] == [
        ("refuted", "brightness +13/255"),
        ("proved", None),
    ]

    def unsure(x):
        return np.where(x.max((1, 2, 3))[:, None] == 1, np.nan, [1.0, 0.0])

    result = fuzzcore.sweep(unsure, (x, [0, 0]), mutator=options["mutator"])
    assert [each["verdict"] for each in result.results] == ["proved", "refuted"]

    class Abstaining(fuzzcore.Oracle):
        def __init__(self, setup):
            pass

        def judge(self, trial):
            unsure = trial.inputs.flatten(1).amax(1) == 1
            return fuzzcore.Verdict(torch.zeros_like(unsure), abstained=unsure)

    options |= {"oracle": "abstaining", "plugin": offering(oracles={"abstaining": Abstaining})}
    result = fuzzcore.sweep(Recorder(), (x, [0, 0]), **options)
    assert [each["verdict"] for each in result.results] == ["proved", "unknown"]


def sweep_with_screen(highest_level):
    """Brighten seeds of the levels 100 and 200 by 1 to 20, for a model that fails above 210."""

    class Screen(fuzzcore.Oracle):
        def __init__(self, setup):
            pass

        def screen(self, samples):
            return (samples.inputs * 255).round().flatten(1).amax(1) <= highest_level

        def judge(self, trial):
            return fuzzcore.Verdict(trial.predicted != trial.labels)

    seeds = np.uint8([100, 200]).repeat(16).reshape(2, 4, 4), [0, 0]
    return fuzzcore.sweep(
        Recorder(lambda levels: levels.max() > 210),
        seeds,
        mutator="brightness:low=1/255,high=20/255",
        oracle="screen",
        plugin=offering(oracles={"screen": Screen}),
        corpus="c",
    ).results


@pytest.mark.parametrize(("highest_level", "cases", "findings"), [(211, 11, 1), (210, 10, 0)])
def test_a_sweep_neither_runs_nor_stores_a_screened_out_case(highest_level, cases, findings):
    assert sweep_with_screen(highest_level)[1]["cases"] == cases
    assert fuzzcore.open("c").summary().findings == findings


def test_a_seed_whose_failing_cases_are_screened_out_is_not_proved():
    assert [each["verdict"] for each in sweep_with_screen(210)] == ["proved", "unknown"]


def test_a_seed_whose_cases_are_all_screened_out_is_not_proved():
    assert sweep_with_screen(200) == [
        {"seed": 0, "verdict": "proved", "cases": 20},
        {"seed": 1, "verdict": "unknown", "cases": 0},
    ]
    assert fuzzcore.open("c").claims()[0]["proved"] == 1


def test_a_plugin_that_lists_its_amounts_can_be_swept():
    class Roll(fuzzcore.Transformation):
        def __init__(self, setup):
            super().__init__(setup, -3, 3, grain=1)

        def critical(self, image):
            return self.every_amount()

        def apply(self, images, parameters):
            shifts = parameters[:, 0].int().tolist()
            return torch.stack([x.roll(n, 2) for x, n in zip(images, shifts, strict=True)])

    image = picture(4, 9)
    model = Recorder(lambda levels: levels[0, 0, 0] in image[0, 0, 2:4])
    plugin = offering(mutators={"roll": Roll})
    (result,) = fuzzcore.sweep(model, (image, [0]), mutator="roll", plugin=plugin).results
    assert (result["steps"], result["cases"]) == ("roll -2", 7)


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        ("fog", "fog:mask=1"),
        ("noise", "does not list its critical parameters"),
        ("sphere", "no transformation"),
    ],
)
def test_a_mutator_without_a_finite_list_of_cases_cannot_be_swept(refused, spec, words):
    refused([*SWEEP, "--mutator", spec, "-o", "c"], words)


def test_a_sweep_into_a_corpus_of_other_seeds_is_refused(cli, refused):
    cli(*RUN, "--max-seeds", 30, "--samples", 10)
    refused([*SWEEP, "--mutator", "erode", "-o", "c"], "another campaign")


def test_a_refusal_names_the_options_that_a_sweep_needs():
    class Lift(fuzzcore.Transformation):
        """Add to every value."""

        sweep_options: ClassVar = {"exact": "true"}

        def __init__(self, setup, *, exact: bool = False):
            super().__init__(setup, 0, 2 / 255, 1 / 255)
            self.exact = exact

        def apply(self, images, parameters):
            return images + parameters[:, 0, None, None, None]

        def critical(self, image):
            return self.every_amount() if self.exact else super().critical(image)

    settings = {"plugin": offering(mutators={"lift": Lift}), "max_seeds": 3}
    with pytest.raises(fuzzcore.InputError, match="options exact=true"):
        fuzzcore.sweep(LENET, SEEDS, mutator="lift", **settings)
    assert fuzzcore.sweep(LENET, SEEDS, mutator="lift:exact=true", **settings).proved == 3
