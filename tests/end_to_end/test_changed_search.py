"""`resume` with another radius or other components, and `run` with + and -."""

from pathlib import Path

import numpy as np
import pytest

import fuzzcore
from support import DENSE, LENET, assert_real, digits, findings_of, write

X, Y = (array[:20] for array in digits())
LIFT = """
    import fuzzcore
    class Lift(fuzzcore.Transformation):
        "Add to every value."
        def __init__(self, setup, *, low: float = 0, high: float = 0.9):
            super().__init__(setup, low, high)
        def apply(self, images, parameters):
            return images + parameters[:, 0, None, None, None]
    @fuzzcore.hookimpl
    def fuzzcore_mutators():
        return {"lift": Lift}
"""


def start(corpus="c", **settings):
    settings = {"radius": 4, "samples": 500, "rng": 1} | settings
    return fuzzcore.run(DENSE, (X, Y), corpus=corpus, **settings)


def found(**which):
    return {finding.id: finding for finding in fuzzcore.open("c").findings(**which)}


def test_a_narrower_ball_counts_only_what_it_holds_and_a_wider_one_counts_the_rest_again(cli):
    start()
    before, everything = found(), findings_of("c")
    radius = float(np.median([finding.distance for finding in before.values()]))
    inside = {name: f for name, f in before.items() if f.distance <= radius}
    after = cli("resume", "c", "--radius", radius, "--json").json
    assert found().keys() == inside.keys()
    assert {f.uncounted for f in found(uncounted=True).values()} == {"radius"}
    assert (after["findings"], after["uncounted"]) == (len(inside), len(before) - len(inside))
    assert after["seeds_broken"] == len({f.seed_index for f in inside.values()})
    assert after["class_pairs"] == len({(f.label, f.predicted) for f in inside.values()})
    assert f"distance {radius:g} of" in after["claim"]
    assert fuzzcore.export("c", "out.npz") == len(inside)
    assert fuzzcore.resume("c", radius=4).uncounted == 0
    assert findings_of("c") == everything


@pytest.mark.parametrize("norm", ["linf", "l1", "l0"])
def test_a_finding_on_the_surface_of_the_narrower_ball_counts(norm):
    start(norm=norm, radius={"linf": 80 / 255, "l1": 40, "l0": 40}[norm], samples=800)
    distances = np.array([finding.distance for finding in found().values()])
    unit = 1 if norm == "l0" else 255
    steps = np.rint(distances * unit)
    radius = np.sort(steps)[len(steps) // 2]
    assert fuzzcore.resume("c", radius=radius / unit).findings == (steps <= radius).sum()
    fuzzcore.resume("c", samples=300)
    assert_real("c", DENSE)


def test_a_changed_ball_is_searched_as_well_as_by_a_new_campaign():
    start(radius=0.5)
    wider = fuzzcore.resume("c", radius=2, samples=1500)
    assert wider.findings >= 0.9 * start("fresh", radius=2, samples=1500).findings > 0
    assert_real("c", DENSE)


@pytest.mark.parametrize(
    "change", [{"radius": 0.21}, {"mutator": "+contrast:low=0.99,high=1"}, {"oracle": "+nonfinite"}]
)
def test_a_gate_needs_new_attempts_for_a_wider_claim(change):
    assert start(
        radius=0.2, mutator="+brightness:low=0,high=0.01", samples=6000, fail_above=0
    ).gate["passed"]
    assert "inconclusive" in fuzzcore.resume("c", **change, samples=30, fail_above=0).gate["reason"]
    assert fuzzcore.resume("c", samples=8000, fail_above=0).gate["passed"]


def test_a_seed_that_broke_only_outside_the_narrower_ball_is_searched_again():
    start(samples=60)
    assert "inconclusive" in fuzzcore.resume("c", radius=0.1, fail_above=0).gate["reason"]
    assert fuzzcore.resume("c", samples=3000, fail_above=0).gate["passed"]


def test_the_failure_rate_is_of_the_current_ball():
    start(preset="mul2", radius=14, samples=5000)
    assert fuzzcore.resume("c", radius=9).failure_rate is None
    rate = fuzzcore.resume("c", samples=20_000).failure_rate
    fresh = start("fresh", preset="mul2", radius=9, samples=20_000).failure_rate
    assert rate["low"] < fresh["high"]
    assert fresh["low"] < rate["high"]


def test_a_mutator_comes_with_its_plugin_and_goes_without_it(cli):
    start()
    write("lift.py", LIFT)
    after = cli(
        "resume", "c", "--plugin", "lift.py", "--mutator", "+lift", "--samples", 900, "--json"
    )
    lifted = {name for name, finding in found().items() if finding.mutator == "lift"}
    assert lifted
    assert "Transformations: " in after.json["claim"]
    assert len(fuzzcore.resume("c", mutator="+lift", samples=10).changes) == 1
    samples = fuzzcore.open("c").summary().mutators["lift"]["samples"]
    Path("lift.py").rename("away")
    after = cli("resume", "c", "--mutator=-lift", "--samples", 300, "--json").json
    assert after["mutators"]["lift"]["samples"] == samples
    assert "Transformations" not in after["claim"]
    assert "'lift' is removed, but its findings still count" in after["claim"]
    assert lifted <= found().keys()
    assert fuzzcore.resume("c", samples=100).stopped == "samples"
    assert fuzzcore.sweep(DENSE, (X, Y), corpus="c", mutator="brightness:low=0,high=0.01").proved
    fuzzcore.resume("c", model=LENET, new_model=True, samples=100)
    assert fuzzcore.replay("c").still_failing == len(found())
    Path("away").rename("lift.py")
    again = fuzzcore.resume("c", plugin="lift.py", mutator="+lift", samples=900)
    assert again.mutators["lift"]["samples"] > samples
    assert fuzzcore.check("c").whole


def test_a_mutator_in_the_ball_takes_other_options_and_a_transformation_another_name(refused):
    start(mutator=["jitter", "rotate:low=-60,high=60"])
    fuzzcore.resume("c", mutator="+jitter:sigma=0.5", samples=50)
    assert fuzzcore.open("c").header.settings["mutator"][0] == "fuzzcore/jitter:sigma=0.5"
    refused(("resume", "c", "--mutator", "+rotate:low=-5,high=5"), "as=rotate2", "=-rotate")
    after = fuzzcore.resume("c", mutator=["+rotate:low=-5,high=5,as=tilt", "-rotate"], samples=200)
    assert after.mutators["tilt"]["samples"] > 0


def test_a_class_is_added_from_python():
    class Darker(fuzzcore.Mutator):
        def mutate(self, parents, step):
            return parents.inputs * 0.97

    start()
    assert fuzzcore.resume("c", mutator=Darker, samples=500).mutators["Darker"]["samples"] > 0


def test_a_surrogate_comes_with_the_mutator_that_uses_it(refused):
    start(black_box=True)
    refused(("resume", "c", "--surrogate", LENET, "--mutator", "+jitter"), "no effect")
    fuzzcore.resume("c", samples=10)
    assert fuzzcore.resume("c", surrogate=LENET, mutator="+rmi", samples=200).surrogate_queries
    assert fuzzcore.resume("c", mutator="-rmi", samples=10).surrogates == ["lenet.onnx"]


def test_another_oracle_takes_over_the_examples_and_the_old_one_gets_its_findings_back():
    start(oracle="label", radius=2.5)
    before = found()
    after = fuzzcore.resume("c", oracle="+adjacency")
    assert (after.findings, after.uncounted) == (len(before), len(before))
    assert {finding.oracle for finding in found().values()} == {"adjacency"}
    assert len(fuzzcore.findings("c", uncounted=True, oracle="label")) == len(before)
    fuzzcore.resume("c", oracle=["-adjacency", "+label"])
    assert found().keys() == before.keys()
    assert_real("c", DENSE)


def test_an_oracle_with_other_options_keeps_only_what_still_fails_it():
    before = start(oracle="metamorphic:tolerance=1", mutator="jitter")
    after = fuzzcore.resume("c", oracle="+metamorphic:tolerance=4")
    assert 0 < after.findings < before.findings == after.findings + after.uncounted
    assert fuzzcore.replay("c").still_failing == after.findings


def test_an_oracle_that_fails_seeds_skips_them_until_it_is_removed():
    class NoSevens(fuzzcore.Oracle):
        checks_seeds = True

        def judge(self, trial):
            return fuzzcore.Verdict(trial.labels == 7)

    before = start()
    after = fuzzcore.resume("c", oracle=NoSevens, samples=50)
    assert after.seeds_skipped == before.seeds_skipped + (Y == 7).sum() > 0
    assert {f.uncounted for f in found(uncounted=True).values()} == {"skipped"}
    after = fuzzcore.resume("c", oracle="-NoSevens", samples=50)
    assert (after.seeds, after.uncounted) == (before.seeds, 0)


def test_a_new_criterion_counts_what_was_found_before_it(cli):
    start(coverage="margin")
    after = cli("resume", "c", "--coverage", "+kmnc:k=50", "--coverage=-margin", "--json").json
    of_seeds = fuzzcore.coverage(DENSE, (X, Y), coverage="kmnc:k=50").coverage["kmnc"]
    assert after["coverage"].keys() == {"kmnc"}
    assert after["coverage"]["kmnc"]["covered"] > of_seeds["covered"]
    assert fuzzcore.resume("c", coverage="none", samples=50).coverage == {}


@pytest.mark.parametrize("radius", [0.5, 20])
def test_proofs_outlast_a_radius_but_not_an_oracle(radius):
    start(oracle="label", radius=3)
    fuzzcore.verify(DENSE, (X, Y), corpus="c", radius=0.03, time=1)
    fuzzcore.verify(DENSE, (X, Y), corpus="c", radius=0.3, time=1)
    before = fuzzcore.open("c").claims()
    assert before[0]["proved"] > 0 < before[1]["broken"]
    fuzzcore.resume("c", radius=radius)
    assert fuzzcore.open("c").claims() == before
    fuzzcore.resume("c", samples=100)
    assert all(f.distance <= radius for f in found().values() if f.region == "ball")
    claim = fuzzcore.resume("c", oracle="+metamorphic:tolerance=0.01").claims[0]
    assert claim["proved"] == 0
    assert "within 0.01" in claim["claim"]


def test_bad_changes_are_refused_and_change_nothing(refused):
    start(mutator="sphere", black_box=True)
    refused(("resume", "c", "--mutator", "rain"), "--mutator +rain")
    refused(("resume", "c", "--mutator=-rain"), "no mutator called 'rain'", "It has: sphere")
    refused(("resume", "c", "--mutator=-sphere"), "without any mutator")
    refused(("resume", "c", "--mutator", "+rian"), "rain")
    refused(("resume", "c", "--mutator", "+gradient"), "gradients")
    refused(("resume", "c", "--oracle", "+label"), "takes the place of")
    refused(("resume", "c", "--radius", "0.001"), "smallest possible change")
    refused(("resume", "c", "--radius", "8/255"), "ambiguous")
    refused(("resume", "c", "--radius", 2, "--new-model"), "at once")
    refused(("resume", "c", "--oracle", "+nonfinite", "--queries", 3), "too few")
    fuzzcore.verify(DENSE, (X[:2], Y[:2]), corpus="proof", radius=0.004)
    refused(("resume", "proof", "--radius", 1), "no search to change")


def test_run_adds_to_and_removes_from_its_preset(cli, refused):
    usual = start("usual", samples=1).mutators.keys()
    np.savez("seeds.npz", x=X, y=Y)
    run = "run", DENSE, "seeds.npz", "-o", "c", "--samples", 50, "--resume"
    signs = "--mutator", "+rain", "--mutator=-patch", "--coverage=-nc", "--oracle", "+nonfinite"
    refused((*run, "--mutator=-rain"), "no mutator called 'rain'")
    refused((*run, "--black-box", "--mutator", "+gradient"), "gradients")
    for _ in range(2):
        summary = cli(*run, *signs, "--json").json
        assert summary["mutators"].keys() == usual - {"patch"} | {"rain"}
        assert summary["coverage"].keys() == {"margin"}
    assert fuzzcore.open("c").header.components.oracles == ["adjacency", "nonfinite"]
    refused((*run, "--mutator", "+fog"), "another campaign")
    fuzzcore.resume("c", radius=2)
    refused((*run, "--radius", 3), "another campaign", "changed the radius")


def test_an_added_oracle_stands_beside_the_tasks_own():
    x = np.random.default_rng(0).random((20, 3), np.float32)
    seeds, model = (x, x.sum(1) + x[:, 0] / 50), lambda rows: rows.sum(1, keepdims=True)
    corpus = fuzzcore.run(model, seeds, oracle="+nonfinite", samples=10).corpus
    assert corpus.header.components.oracles == ["metamorphic", "nonfinite"]


def test_a_checkpoint_that_is_ahead_brings_its_changes_to_an_old_corpus():
    start(checkpoint="job.pack")
    fuzzcore.resume(
        "job.pack", "elsewhere", radius=2, mutator="-patch", samples=100, checkpoint="job.pack"
    )
    fuzzcore.add("elsewhere", tuple(array[20:25] for array in digits()))
    ahead = fuzzcore.resume("elsewhere", samples=100, checkpoint="job.pack")
    back = fuzzcore.resume("c", checkpoint="job.pack", samples=100)
    assert (back.radius, back.seeds, back.samples) == (2, ahead.seeds, 800)
    assert back.mutators["patch"]["samples"] == ahead.mutators["patch"]["samples"]
    assert_real("c", DENSE)


def test_a_salvage_revives_nothing_that_a_change_left_out():
    start()
    fuzzcore.drop("c", range(4))
    before = fuzzcore.resume("c", radius=2, samples=100)
    fuzzcore.check("c", salvage="saved")
    after = fuzzcore.open("saved").summary()
    assert (after.findings, after.uncounted) == (before.findings, before.uncounted)
    assert findings_of("saved") == findings_of("c")
    assert fuzzcore.resume("saved", samples=100).seeds == before.seeds
