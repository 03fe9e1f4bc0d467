"""Run these after `pip install .`: the package is found by its entry point."""

import torch
from fuzzcore_example import Confident, Podium, Scanlines

import fuzzcore
from fuzzcore import testing
from fuzzcore_corpora import DEMO_CAMPAIGN


def test_each_component_conforms():
    testing.check_mutator("scanlines")
    testing.check_oracle("confident:above=0.6")
    testing.check_tracker("podium")
    testing.check_task("shortlist:length=3")


def test_scanlines_change_some_lines_within_the_ball():
    setup = testing.make_setup(radius=2)
    seeds = setup.seeds.inputs(slice(None))
    mutants = testing.make_mutants(setup, Scanlines(setup, share=0.2))
    changed_lines = (mutants != seeds).any(3)
    assert 0 < changed_lines.float().mean() < 0.3
    assert setup.ball.contains(mutants, seeds).all()


def test_only_a_confident_mistake_fails():
    setup = testing.make_setup()
    oracle, sevens = Confident(setup), torch.eye(10)[7].expand(len(setup.seeds), 10)
    sure, unsure = (testing.make_trial(setup, scores=lead * sevens) for lead in (10, 1))
    assert oracle.judge(sure).failed.equal(sure.labels != 7)
    assert not oracle.judge(unsure).failed.any()


def test_a_pair_of_classes_is_new_only_once():
    setup = testing.make_setup()
    tracker, trial = Podium(setup), testing.make_trial(setup)
    assert tracker.update(trial).sum() == tracker.coverage().covered >= 10
    assert not tracker.update(trial).any()


def test_together_they_find_confident_mistakes():
    parts = {"mutator": "scanlines", "oracle": "confident", "coverage": "podium"}
    summary = fuzzcore.run(DEMO_CAMPAIGN, radius=6, samples=5000, rng=1, **parts)
    findings = list(summary.corpus.findings())
    assert findings
    assert all(each.predicted != each.label and each.confidence > 0.9 for each in findings)
    assert summary.queue > 0
