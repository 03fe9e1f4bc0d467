"""A corpus of `conditions`: its examples, resuming and changing it, and comparing two."""

import shutil
import signal
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

import fuzzcore
from benchmarks.conditions import tagged_images, weak_classifier
from support import (
    DENSE,
    LENET,
    SEEDS,
    Around,
    digits,
    findings_of,
    finish,
    onnx_scores,
    overwrite,
    process,
    raw_records,
    wait_for_samples,
    write,
)

MUTATORS = ["fog:high=0.9", "rotate:low=-40,high=40"]
FLAGS = [word for spec in MUTATORS for word in ("--mutator", spec)]
COMMAND = ["conditions", LENET, SEEDS, *FLAGS, "--max-seeds", 60]
X, Y = (each[:60] for each in digits())


def score(model=LENET, seeds=(X, Y), corpus="c", **settings):
    return fuzzcore.conditions(model, seeds, corpus=corpus, **{"mutator": MUTATORS} | settings)


def stored(corpus="c"):
    return fuzzcore.open(corpus).conditions()


def test_each_example_is_the_mildest_level_that_fails_so():
    result = score(mutator="brightness:low=0,high=250/255")
    mildest = {}
    for level in range(250, 0, -50):
        inputs = np.clip(X[:, None] + np.float32(level), 0, 255) / np.float32(255)
        for seed, answer in enumerate(onnx_scores(LENET, inputs).argmax(1)):
            mildest[seed, answer] = f"brightness +{level}/255", inputs[seed].tobytes()
    is_right = onnx_scores(LENET, X[:, None] / np.float32(255)).argmax(1) == Y
    expected = {(s, a): v for (s, a), v in mildest.items() if is_right[s] and a != Y[s]}
    findings = fuzzcore.open("c").findings()
    assert {(f.seed_index, f.predicted): (f.steps, f.input.tobytes()) for f in findings} == expected
    assert stored() == result


def test_a_level_outside_the_range_is_scored_but_gives_no_example():
    result = score(mutator="rotate:low=60,high=80", levels=2)
    assert result.conditions["rotate"][0]["score"] < 0.9
    assert {each.steps for each in fuzzcore.open("c").findings()} == {"rotate 80°"}


def test_the_other_commands_work_on_it(cli):
    result = cli(*COMMAND, "-o", "c", "--json").json
    status = cli("status", "c", "--json").json
    assert status["conditions"] == result
    assert "fog 0.9" in cli("status", "c").out
    fogged = status["mutators"]["fog"]["findings"]
    assert fuzzcore.export("c", "fog.npz", mutator="fog") == fogged > 0
    assert fuzzcore.replay("c").still_failing == status["findings"]
    fuzzcore.pack("c", "c.pack")
    assert fuzzcore.check("c.pack").whole
    assert fuzzcore.minimize("c").improved > 0
    assert stored().as_dict() == stored("c.pack").as_dict() == result


def test_stopped_runs_add_up_to_one_whole_run(cli):
    whole = cli(*COMMAND, "-o", "whole", "--json").json
    assert cli(*COMMAND, "-o", "c", "--queries", 200, "--json").json["levels_done"] < 4
    assert "finish the levels" in cli("resume", "c", "--samples", 111).out
    fuzzcore.pack("c", "c.pack")
    assert cli("resume", "c.pack", "-o", "moved", "--json").json["conditions"] == whole
    assert cli(*COMMAND, "-o", "c", "--json").json == whole
    assert findings_of("c") == findings_of("moved") == findings_of("whole")
    queries = fuzzcore.open("c").summary().queries
    assert cli(*COMMAND, "-o", "c", "--fail-below", "99%").code == 1
    assert fuzzcore.open("c").summary().queries == queries


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_a_signal_loses_nothing_that_was_saved(ending):
    command = [*COMMAND, "-o", "c", "--fail-below", 0]
    with process(*command, "--rate", 200) as child:
        wait_for_samples(child, "c")
        child.send_signal(ending)
        result = finish(child)
    assert result.code == (130 if ending == signal.SIGINT else -9)
    assert "Gate passed" not in result.out
    assert 0 < stored().levels_done < 16
    fuzzcore.resume("c", rate=1e6)
    assert stored() == score(seeds=SEEDS, max_seeds=60, corpus="whole")
    assert findings_of("c") == findings_of("whole")


def test_only_the_same_command_goes_on_with_a_corpus(cli, refused):
    cli(*COMMAND, "-o", "c")
    start = "conditions", LENET, SEEDS, "-o", "c", "--max-seeds", 60
    refused([*start[:-2], *FLAGS], "--max-seeds was 60")
    refused([*start], "its transformations are 'fog")
    refused([*start, "--mutator", MUTATORS[0]], "another campaign")
    refused([*start, *FLAGS, "--levels", 3], "--levels was 5")
    refused([*start, *FLAGS, "--rng", 3], "--rng was 0")
    refused(["conditions", DENSE, SEEDS, "-o", "c", *FLAGS], "compare")
    refused(["sweep", LENET, SEEDS, "-o", "c", "--mutator", "brightness"], "scores")
    refused(["resume", "c", "--mutator", "+rain"], "merge")
    for command in ("status", "resume"):
        refused([command, "c", "--fail-above", "100%"], "Repeat the `conditions` command")
    cli("run", LENET, SEEDS, "-o", "search", "--samples", 10, "--max-seeds", 60)
    refused([*COMMAND, "-o", "search"], "did not make it")
    refused(["merge", "c", "search", "-o", "both"], "only one of them")
    refused(["compare", "c", "search"], "only one of")


@pytest.mark.parametrize(
    "first", [{"mean": 0.1}, {"std": 0.9}, {"levels": 2}, {"rng": 1}, {"task": "regression"}]
)
def test_a_setting_that_is_left_out_does_not_get_the_old_scores(first):
    score(seeds=X, **first)
    with pytest.raises(fuzzcore.InputError, match=f"--{next(iter(first))} was"):
        score(seeds=X, fail_below=0)


def test_a_repeated_command_may_slice_by_a_new_column():
    x, y = tagged_images(400, np.random.default_rng(0))
    run = partial(score, weak_classifier(1), (x, y), mutator="brightness")
    assert {each["by"] for each in run().slices} == {"class"}
    samples, sites = fuzzcore.open("c").summary().samples, np.where(y == 3, "b", "a")
    assert ("site", "b") in {(e["by"], e["value"]) for e in run(by={"site": sites}).slices}
    assert "site" in {each["by"] for each in stored().slices}
    assert fuzzcore.open("c").summary().samples == samples


def test_added_and_dropped_seeds_give_the_scores_of_those_seeds():
    score(seeds=(X[:40], Y[:40]))
    assert fuzzcore.add("c", (X[40:], Y[40:])).conditions["levels_done"] == 0
    fuzzcore.resume("c")
    assert stored() == score(corpus=None)
    fuzzcore.drop("c", range(10))
    assert stored() == score(seeds=(X[10:], Y[10:]), corpus=None)


def test_a_merge_unites_other_seeds_and_other_conditions():
    score(seeds=(X[:40], Y[:40]), corpus="a")
    score(seeds=(X[30:], Y[30:]), corpus="b", mutator=MUTATORS[0])
    assert fuzzcore.merge(["a", "b"], "c").conditions == {"levels": 16, "levels_done": 6}
    fuzzcore.resume("c")
    assert stored() == score(corpus=None)
    score(corpus="d", levels=3)
    with pytest.raises(fuzzcore.InputError, match="--levels"):
        fuzzcore.merge(["c", "d"], "e")


def test_a_pack_with_more_scores_is_not_overwritten():
    score(queries=30)
    shutil.copytree("c", "earlier")
    score(queries=20)
    fuzzcore.pack("c", "c.pack")
    with pytest.raises(fuzzcore.InputError, match="more"):
        fuzzcore.pack("earlier", "c.pack")


def test_a_new_model_is_scored_anew():
    score()
    fuzzcore.resume("c", model=DENSE, new_model=True)
    assert stored() == score(DENSE, corpus=None)


@pytest.mark.parametrize("lost", [b"scores", b"example/"])
def test_a_salvaged_corpus_measures_again_what_it_lost(lost):
    whole = score()
    expected = {(seed, mutator) for seed, *_, mutator, _ in findings_of("c")}
    for key in [key for key in raw_records("c") if key.startswith(lost)]:
        overwrite("c", key, b"damaged")
    assert not fuzzcore.check("c", salvage="saved").whole
    assert stored("saved").levels_done < stored("saved").levels
    fuzzcore.write_report("saved")
    assert score(corpus="saved") == whole
    assert {(seed, mutator) for seed, *_, mutator, _ in findings_of("saved")} == expected


def test_a_gate_measures_a_black_box_again_since_few_answers_may_have_changed():
    def model(x):
        is_hit = Path("broken").exists() & (x.min((1, 2, 3)) > 0) & (x.min((1, 2, 3)) < 0.03)
        return onnx_scores(LENET, x) * np.where(is_hit, -1, 1)[:, None]

    gate = partial(score, model, mutator="brightness:low=0,high=0.1", fail_below="90%")
    assert gate().gate["passed"]
    Path("broken").touch()
    assert not gate().gate["passed"]


def test_a_module_with_a_hidden_setting_is_measured_again_once_that_changes(caplog):
    model = Around(
        before=lambda x: x * (1 - float(Path("broken").exists()) * (x.amin((1, 2, 3), True) > 0))
    )
    gate = partial(score, model, mutator="brightness:low=0,high=0.1", fail_below="90%")
    caplog.set_level("INFO")
    assert [gate().gate["passed"], gate().gate["passed"]] == [True, True]
    assert "360 of 360 samples are stored already" in caplog.text
    Path("broken").touch()
    assert not gate().gate["passed"]


def test_an_edited_transformation_is_measured_again(cli):
    text = """
        import fuzzcore

        class Dim(fuzzcore.Transformation):
            def __init__(self, setup):
                super().__init__(setup, 0, 1)

            def apply(self, images, parameters):
                return images * (1 - {} * parameters[:, 0, None, None, None])

        @fuzzcore.hookimpl
        def fuzzcore_mutators():
            return {{"dim": Dim}}
    """
    command = "conditions", LENET, SEEDS, "--plugin", "dim.py", "--mutator", "dim", "-o", "c"
    codes = []
    for factor in ("0.1", "1"):
        write("dim.py", text.format(factor))
        with process(*command, "--fail-below", "80%") as child:
            codes.append(finish(child).code)
    assert codes == [0, 1]


def compared(old, new, seeds, **settings):
    score(old, seeds, "old", **settings)
    score(new, seeds, "new", **settings)
    return fuzzcore.compare(["old", "new"], fail_if_worse=True)


def test_compare_pairs_seeds_in_any_order_and_finds_the_condition(cli):
    x, y = tagged_images(400, np.random.default_rng(0))
    mutators = ["contrast", "brightness"]
    old = score(weak_classifier(0), (x, y), "old", mutator=mutators)
    new = score(weak_classifier(1), (x[::-1].copy(), y[::-1].copy()), "new", mutator=mutators)
    comparison = fuzzcore.compare(["old", "new"], fail_if_worse=True)
    (pair,) = comparison.pairs
    verdicts = {name: each["verdict"] for name, each in pair["conditions"].items()}
    assert verdicts == {"contrast": "alike", "brightness": "worse"}
    before, after = (each.conditions["brightness"] for each in (old, new))
    for level, first, here in zip(
        pair["conditions"]["brightness"]["levels"], before, after, strict=True
    ):
        assert (level["first"], level["score"]) == pytest.approx((first["score"], here["score"]))
        assert (level["worse"], level["better"]) == (
            round(400 * (first["score"] - here["score"])),
            0,
        )
    assert "brightness" in comparison.gate["reason"]
    assert cli("compare", "old", "new", "--fail-if-worse").code == 1
    better = cli("compare", "new", "old", "--fail-if-worse")
    assert (better.code, "400 seeds: better" in better.out) == (0, True)


def test_equally_good_models_pass_and_a_few_huge_errors_do_not():
    rng = np.random.default_rng(0)
    x = rng.integers(60, 160, (200, 4, 4), dtype=np.uint8)
    seeds = x, (x[:, 0, 0] - x[:, 0, 1].astype(float)) / 255

    def noisy(phase, outliers=0):
        def model(images):
            truth = images[:, 0, 0, 0] - images[:, 0, 0, 1]
            is_far = images.min((1, 2, 3)) > 0.43
            error = 0.05 * np.sin(999 * images.sum((1, 2, 3)) * phase)
            return (truth + error + outliers * is_far)[:, None]

        return model

    assert compared(noisy(1), noisy(2), seeds, mutator="brightness").gate["passed"]
    score(noisy(1, outliers=5), seeds, "outliers", mutator="brightness")
    comparison = fuzzcore.compare(["old", "outliers"], fail_if_worse=True)
    assert 0 < comparison.pairs[0]["overall"]["worse"] < 10
    assert not comparison.gate["passed"]


@pytest.mark.parametrize(
    ("settings", "phrase"),
    [({"queries": 300}, "not done"), ({"seeds": (X[:20], Y[:20])}, "only 20 of the 60")],
)
def test_a_comparison_with_too_little_evidence_is_inconclusive(settings, phrase):
    score(corpus="old")
    score(corpus="new", **settings)
    reason = fuzzcore.compare(["old", "new"], fail_if_worse=True).gate["reason"]
    assert reason.startswith("inconclusive")
    assert phrase in reason


def test_a_model_that_newly_returns_nan_does_not_pass():
    def before(x):
        is_bad = (x.amin((1, 2, 3)) > 0.1) & (x.sum((1, 2, 3)) > 250)
        return x.where(~is_bad[:, None, None, None], torch.nan)

    comparison = compared(Around(), Around(before=before), (X, Y), mutator="brightness")
    assert comparison.pairs[0]["verdict"] == "alike"
    assert "NaN" in comparison.gate["reason"]


@pytest.mark.parametrize(
    "settings",
    [{"levels": 3}, {"mutator": MUTATORS[0]}, {"mutator": ["fog", MUTATORS[1]]}, {"seeds": X}],
)
def test_corpora_that_measured_other_things_cannot_be_gated(settings):
    score(corpus="old")
    score(corpus="new", **settings)
    with pytest.raises(fuzzcore.InputError, match=r"differ in|measures"):
        fuzzcore.compare(["old", "new"], fail_if_worse=True)
