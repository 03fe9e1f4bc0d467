"""`conditions` without a corpus: its scores, intervals, slices and gate."""

import csv
import json
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.stats import binomtest
from sklearn.metrics import f1_score

import fuzzcore
from benchmarks.conditions import interval_coverage, slices_named, tagged_images, weak_classifier
from support import LENET, SEEDS, Around, digits, needs_gpu, onnx_scores, write

BRIGHTER = "brightness:low=0,high=200/255"


def brighter(levels, amount):
    """Return 8-bit images with more light, as float32 in 0..1, without the code under test."""
    pixels = np.clip(np.rint(levels + 255.0 * amount), 0, 255)
    return pixels[:, None].astype(np.float32) / np.float32(255)


def scores_of(result, name):
    return [level["score"] for level in result.conditions[name]]


def mean_light(images):
    return images.mean((1, 2, 3))[:, None]


def test_accuracy_equals_a_recomputation_in_onnxruntime_over_all_seeds():
    x, y = digits()
    y = np.where(np.arange(len(y)) % 10, y, (y + 1) % 10)  # A tenth is wrong without any change.
    result = fuzzcore.conditions(LENET, (x, y), mutator=BRIGHTER)
    levels = [result.clean | {"amount": 0}, *result.conditions["brightness"]]
    assert [255 * level["amount"] for level in levels] == pytest.approx(range(0, 201, 40))
    for level in levels:
        right = (onnx_scores(LENET, brighter(x, level["amount"])).argmax(1) == y).sum()
        interval = binomtest(right, len(y)).proportion_ci(method="wilson")
        assert (level["score"], level["samples"]) == (right / len(y), len(y))
        assert (level["low"], level["high"]) == pytest.approx(tuple(interval))
    assert result.metric == "accuracy"
    assert levels[-1]["score"] < result.clean["score"] < 0.91


def test_dronets_error_equals_a_recomputation_in_onnxruntime(data):
    model, frames = (
        data / "driving/models/dronet_steering.onnx",
        np.load(data / "driving/prepared.npz"),
    )
    x, y = frames["x"][::5], frames["y"][::5]
    mutators = ["brightness:low=-60/255,high=60/255", "reflect:negate=true"]
    result = fuzzcore.conditions(model, (x, y), mutator=mutators, levels=2)
    assert (result.metric, result.is_error) == ("mse", True)
    cases = [(each, brighter(x, each["amount"]), y) for each in result.conditions["brightness"]]
    cases.append((result.conditions["reflect"][0], brighter(x[:, :, ::-1], 0), -y))
    for level, inputs, labels in [(result.clean, brighter(x, 0), y), *cases]:
        error = np.square(onnx_scores(model, inputs).ravel() - labels.ravel()).mean()
        assert level["score"] == pytest.approx(error, rel=1e-4)
        assert 0 <= level["low"] < error < level["high"]


def test_the_json_has_the_promised_keys_and_negative_levels_below_neutral(cli):
    arguments = "--mutator", "brightness", "--mutator", "jpeg", "--max-seeds", 20, "--json"
    result = cli("conditions", LENET, SEEDS, *arguments).json
    assert result.keys() >= {"metric", "clean", "conditions", "slices", "gate"}
    assert result["gate"] is None
    assert result["clean"].keys() >= {"score", "low", "high", "samples"}
    levels = result["conditions"]["brightness"]
    assert [each["level"] for each in levels] == [-5, -4, -3, -2, -1, 1, 2, 3, 4, 5]
    assert levels[5].keys() >= {"amount", "score", "low", "high", "samples"}
    assert (round(levels[5]["amount"], 3), levels[-1]["text"]) == (0.025, "+32/255")
    assert [each["amount"] for each in result["conditions"]["jpeg"]] == [30, 44, 58, 72, 86]
    assert list(Path().iterdir()) == []


def test_without_labels_it_scores_agreement_with_the_seeds_own_answers():
    x, _ = digits()
    result = fuzzcore.conditions(LENET, x, mutator=BRIGHTER, levels=1)
    before, after = (onnx_scores(LENET, brighter(x, each)).argmax(1) for each in (0, 200 / 255))
    assert (result.metric, result.clean["score"]) == ("agreement", 1)
    assert scores_of(result, "brightness") == [(before == after).mean()]


@pytest.mark.parametrize("is_labelled", [False, True])
def test_values_are_scored_where_no_oracle_can_judge_them(is_labelled, caplog):
    x = np.random.default_rng(0).integers(50, 150, (20, 8, 8), dtype=np.uint8)
    seeds = (x, x.mean((1, 2)) / 255) if is_labelled else x  # The model fits its labels exactly.
    caplog.set_level("INFO")
    settings = {"task": "regression", "mutator": "brightness:low=0,high=40/255", "corpus": "c"}
    result = fuzzcore.conditions(mean_light, seeds, levels=2, **settings)
    assert scores_of(result, "brightness") == pytest.approx(
        [(20 / 255) ** 2, (40 / 255) ** 2], 1e-4
    )
    assert "--oracle metamorphic:tolerance" in caplog.text
    settings |= {"corpus": "d", "oracle": "metamorphic:tolerance=0.1"}
    fuzzcore.conditions(mean_light, seeds, levels=2, **settings)
    assert {each.steps for each in fuzzcore.open("d").findings()} == {"brightness +40/255"}


def test_the_default_set_suits_the_input(refused):
    x = np.random.default_rng(0).integers(256, size=(4, 16, 16, 3), dtype=np.uint8)

    def names(images, **settings):
        result = fuzzcore.conditions(mean_light, images, task="regression", levels=1, **settings)
        return set(result.conditions)

    assert names(x) - names(x[..., 0]) == {"hue", "saturation", "white_balance"}
    assert names(x) > {"fog", "blur", "rotate", "snow", "glare"}
    assert names(x, mutator=["-fog", "+shear"]) ^ names(x) == {"fog", "shear"}
    np.savez("rows.npz", x=np.random.default_rng(0).normal(size=(9, 3)))
    write("m.py", "def model(x):\n    return x")
    refused(["conditions", "m.py:model", "rows.npz"], "no built-in transformation suits")


class Stripe(fuzzcore.Transformation):
    """Whiten some rows. The position is not in 0..1, and odd positions are not admitted."""

    def __init__(self, setup):
        super().__init__(setup, 0, 8, grain=4)

    def draw(self, rows, rng):
        parameters = super().draw(rows, rng)
        parameters[:, 1] = (20 * parameters[:, 1]).floor()
        return parameters

    def apply(self, images, parameters):
        below = torch.arange(28)[:, None] - parameters[:, 1, None, None, None]
        return images.masked_fill((below >= 0) & (below < parameters[:, 0, None, None, None]), 1)

    def admits(self, samples):
        return samples.notes[:, 1] % 2 == 0


def test_a_third_partys_transformation_keeps_its_grain_its_draws_and_its_limits():
    result = fuzzcore.conditions(LENET, SEEDS, mutator=Stripe, corpus="c")
    (levels,) = result.conditions.values()
    assert [each["amount"] for each in levels] == [4, 8]
    assert 0.3 < levels[0]["samples"] / result.seeds < 0.7
    assert levels[1]["samples"] == levels[0]["samples"]
    assert levels[1]["score"] < levels[0]["score"] < 1
    for finding in fuzzcore.open("c").findings():
        assert (finding.input[0].min(1) == 1).argmax() % 2 == 0


def test_a_seeds_pattern_depends_on_neither_the_other_seeds_nor_the_batches():
    def inputs_seen(x, **settings):
        seen = set()

        def model(images):
            seen.update(each.tobytes() for each in images)
            return mean_light(images)

        fuzzcore.conditions(model, x, task="regression", mutator=["rain", "noise"], **settings)
        return seen

    x = digits()[0][:12]
    assert inputs_seen(x[:5:-1].copy(), batch_size=2) < inputs_seen(x)
    assert len(inputs_seen(x, rng=1) & inputs_seen(x)) < 30


class Tags(fuzzcore.Task):
    """A task whose score is no mean, and that tests only the tags that the model gets right."""

    score_name = "F1"

    def predict(self, decoded):
        return (decoded.scores > 0).long()

    def reference(self, answer, labels):
        return labels.where(labels == answer.predicted, -1)

    def judge(self, trial):
        return fuzzcore.Verdict(((trial.labels >= 0) & (trial.labels != trial.predicted)).any(1))

    def describe(self, outcome):
        return "a tag flips"

    def score(self, answer, labels):
        hits, total = (answer.predicted * labels).sum(), answer.predicted.sum() + labels.sum()
        return float(2 * hits / total) if total else None


def test_a_plugins_score_is_over_all_seeds_and_their_full_labels_even_after_a_stop():
    x, y = (each[:60] for each in digits())
    tags = np.eye(10, dtype=int)[y]
    score = partial(fuzzcore.conditions, LENET, (x, tags), task=Tags, mutator=BRIGHTER, corpus="c")
    assert score(levels=2, queries=100).levels_done == 1
    result = score(levels=2, fail_below=0.99)
    for level in result.conditions["brightness"]:
        predicted = onnx_scores(LENET, brighter(x, level["amount"])) > 0
        assert level["score"] == pytest.approx(f1_score(tags, predicted, average="micro"))
        assert level["low"] < level["score"] < level["high"] < level["low"] + 0.3
    assert (result.metric, result.gate["passed"]) == ("F1", False)
    fuzzcore.drop("c", [0])
    assert fuzzcore.open("c").conditions().levels_done == 0
    assert score(levels=2).clean["samples"] == 59


class CountedTags(Tags):
    """The same score, from two counts for each row."""

    score = fuzzcore.Task.score

    def row_statistics(self, answer, labels):
        return torch.stack([answer.predicted * labels, answer.predicted + labels], 1).sum(2)

    def score_of(self, statistics):
        hits, total = statistics.sum(0)
        return float(2 * hits / total) if total else None


def test_row_statistics_give_the_same_scores_and_intervals_as_whole_answers():
    x, y = (each[:40] for each in digits())
    seeds = x, np.eye(10, dtype=int)[y]
    whole, counted = (
        fuzzcore.conditions(LENET, seeds, task=task, mutator=BRIGHTER, levels=1, batch_size=16)
        for task in (Tags, CountedTags)
    )
    assert (counted.clean, counted.conditions) == (whole.clean, whole.conditions)
    assert counted.clean["score"] < 1


def test_a_score_that_is_no_mean_has_true_slices_intervals_and_comparisons():
    rng = np.random.default_rng(0)
    x, sites = rng.integers(256, size=(600, 4, 4), dtype=np.uint8), rng.choice(["a", "b", "c"], 600)
    tags = rng.random((600, 1)) < np.where(sites == "a", 0.1, 0.6)[:, None]  # a has few positives.
    x[:, 0, :2] = 255 * np.c_[tags, (sites == "b") & (rng.random(600) < 0.6)]

    x[:, 3, 3] = 0

    def model(weak=0, false=0):
        def scores(x):
            is_bright = x[:, 0].min((1, 2)) > 0.05
            misses = weak & is_bright & (x[:, 0, 0, 1] > 0.5)
            return np.where(
                ((x[:, 0, 0, 0] > 0.5) & ~misses) | (x[:, 0, 1, 0] > 1 - false), 1.0, -1
            )[:, None]

        return scores

    settings = {"task": Tags, "mutator": "brightness:low=0,high=0.2", "levels": 1}
    score = partial(fuzzcore.conditions, **settings)
    perfect = score(model(), (x, 1 * tags), by={"site": sites}, corpus="perfect")
    assert (perfect.slices, perfect.clean["score"]) == ([], 1)
    assert 0.98 < perfect.clean["low"] < 1
    (found,) = score(model(weak=1), (x, 1 * tags), by={"site": sites}, corpus="weak").slices
    predicted = model(weak=1)(brighter(x, 0.2)) > 0
    assert (found["condition"], found["value"]) == ("brightness", "b")
    assert found["score"] == pytest.approx(f1_score(tags[sites == "b"], predicted[sites == "b"]))
    fuzzcore.write_report("weak")
    hasty = score(model(false=0.1), (x[::-1].copy(), 1 * tags[::-1]), corpus="hasty")
    (pair,) = fuzzcore.compare(["perfect", "hasty"]).pairs
    assert (pair["verdict"], pair["clean"]["first"]) == ("worse", 1)
    assert pair["clean"]["score"] == pytest.approx(hasty.clean["score"])
    coverage = interval_coverage(partial(score, model(false=0.1)), (x, 1 * tags), 150, runs=40)
    assert coverage >= 0.875


def test_a_task_without_a_score_is_refused():
    scoreless = type("Scoreless", (Tags,), {"score": fuzzcore.Task.score})
    with pytest.raises(fuzzcore.InputError, match="has no score"):
        fuzzcore.conditions(
            LENET, (digits()[0], np.eye(10)[digits()[1]]), task=scoreless, corpus="c"
        )
    assert not Path("c").exists()


def test_intervals_hold_the_true_accuracy_about_as_often_as_they_claim():
    score = partial(fuzzcore.conditions, weak_classifier(0), mutator="contrast", levels=3)
    share = interval_coverage(score, tagged_images(5000, np.random.default_rng(0)), 80, runs=60)
    assert 0.9 <= share <= 0.99


def test_a_planted_weakness_is_named_first_and_chance_is_not():
    assert slices_named(0.6, 600, run=0) == [("brightness", "class", "3")]
    assert sum(bool(slices_named(0, 400, run)) for run in range(20)) <= 1


def test_a_group_that_is_weak_without_any_change_is_named_once():
    rng = np.random.default_rng(0)
    x, y = tagged_images(600, rng)
    sites = rng.choice(["north", "south", "west"], 600)
    y = np.where((sites == "west") & (rng.random(600) < 0.4), (y + 5) % 10, y)
    mutators = ["contrast", "brightness"]
    result = fuzzcore.conditions(weak_classifier(0), (x, y), mutator=mutators, by={"site": sites})
    (found,) = result.slices
    assert (found["condition"], found["by"], found["value"]) == ("clean", "site", "west")
    assert found["samples"] == (sites == "west").sum()
    assert found["low"] < found["score"] < found["high"] < found["others"]


def test_a_column_of_the_csv_slices_an_error_and_stays_text(cli, refused):
    rng, rows = np.random.default_rng(0), [["file", "label", "Camera"]]
    for number in range(60):
        is_bright = number % 4 == 0
        pixels = rng.integers(0, 20, (8, 8), dtype=np.uint8) + (230 if is_bright else 100)
        Image.fromarray(pixels).save(f"{number}.png")
        camera = "[red]\x1b[2J" if is_bright else "ab"[number % 2]
        rows.append([f"{number}.png", pixels.std() / 25 + rng.normal(0, 0.01), camera])
    with Path("seeds.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    write("m.py", "def model(x):\n    return x.std((1, 2, 3))[:, None] * 255 / 25")
    command = "conditions", "m.py:model", "seeds.csv", "--mutator", "brightness", "--by"
    (found,) = cli(*command, "camera", "--json").json["slices"]
    assert (found["condition"], found["by"], found["samples"]) == ("brightness", "camera", 150)
    text = cli(*command, "camera").out
    assert "camera [red]" in text
    assert "\x1b" not in text
    refused([*command, "camra"], "Camera")
    refused([*command, "class"], "class")


def test_the_gate_fails_just_below_the_worst_level(cli):
    command = "conditions", LENET, SEEDS, "--mutator", "rotate:low=-40,high=10", "--by", "class"
    levels = cli(*command, "--json").json["conditions"]["rotate"]
    worst = min(each["score"] for each in levels)
    assert cli(*command, "--fail-below", worst).code == 0
    failed = cli(*command, "--fail-below", f"{100 * worst + 0.01}%", "--json")
    assert failed.code == 1
    assert "at rotate -40°" in json.loads(failed.out)["gate"]["reason"]


def test_an_errors_gate_is_above_and_fails_on_nan():
    x = digits()[0][:20]
    gate = partial(fuzzcore.conditions, seeds=x, task="regression", mutator=BRIGHTER)
    assert gate(mean_light, fail_above=2).gate["passed"]
    assert not gate(mean_light, fail_above=0.1).gate["passed"]
    result = gate(lambda x: np.where(mean_light(x) > 0.7, np.nan, mean_light(x)), fail_above=2)
    assert result.conditions["brightness"][-1]["score"] is None
    assert "answers are invalid" in result.gate["reason"]
    assert not result.gate["passed"]
    json.dumps(result.as_dict(), allow_nan=False)
    with pytest.raises(fuzzcore.InputError, match="lower is better"):
        gate(mean_light, fail_below=0.5)


@pytest.mark.parametrize("fault", ["raise", "nan"])
def test_an_invalid_answer_counts_as_wrong(fault):
    def before(x):
        if fault == "raise" and x.min() > 0.7:
            raise ValueError("too bright")
        return x.where(x.amin((1, 2, 3), keepdim=True) <= 0.7, torch.nan)

    seeds = tuple(each[:8] for each in digits())
    result = fuzzcore.conditions(Around(before=before), seeds, mutator=BRIGHTER, levels=1)
    (level,) = result.conditions["brightness"]
    assert (level["score"], level["samples"], level["invalid"]) == (0, 8, 8)


def test_a_gate_passes_neither_an_unfinished_run_nor_a_constant_model():
    unfinished = fuzzcore.conditions(LENET, SEEDS, mutator="fog", queries=700, fail_below=0)
    assert unfinished.gate["reason"].startswith("inconclusive: only")
    constant = Around(after=lambda y: 0 * y + torch.arange(10))
    result = fuzzcore.conditions(constant, digits()[0], mutator="fog", fail_below="90%")
    assert scores_of(result, "fog") == [1] * 5
    assert "constant model" in result.gate["reason"]
    assert [each.gate["passed"] for each in (unfinished, result)] == [False, False]


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        (["--mutator", "sphere"], "no transformation"),
        (["--mutator", "chain"], "no transformation"),
        (["--mutator", "rotate:low=0,high=0"], "no level"),
        (["--mutator", "hue"], "colour"),
        (["--levels", 0], "from 1"),
        (["--fail-below", 80], "percentage"),
        (["--fail-above", "5%"], "--fail-below"),
        (["--by", "camera"], "camera"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(arguments, phrase, refused):
    refused(["conditions", LENET, SEEDS, "-o", "c", *arguments], phrase)


@pytest.mark.parametrize(("width", "columns"), [(80, 5), (50, 3)])
def test_the_table_fits_the_terminal_and_keeps_the_last_level(width, columns, cli, monkeypatch):
    monkeypatch.setenv("COLUMNS", str(width))
    command = "conditions", LENET, SEEDS, "--mutator", "fog:high=0.9"
    last = cli(*command, "--json").json["conditions"]["fog"][-1]
    (row,) = (line for line in cli(*command).out.splitlines() if line.startswith("fog 0.9"))
    *scores, interval = row.split()[2:]
    assert len(row) <= width
    assert (len(scores), scores[-1]) == (columns, f"{last['score']:.1%}")
    assert interval == f"{100 * last['low']:.1f}-{last['high']:.1%}"


@needs_gpu
def test_the_scores_on_a_gpu_are_those_on_the_cpu():
    score = partial(fuzzcore.conditions, Around(), SEEDS, mutator=[BRIGHTER, "rotate"])
    on_gpu, on_cpu = score(device="cuda", corpus="c"), score()
    for name in ("brightness", "rotate"):
        assert scores_of(on_gpu, name) == pytest.approx(scores_of(on_cpu, name), abs=0.01)
