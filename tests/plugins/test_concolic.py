"""Coverage goals agree with their trackers, and the mutator `concolic` reaches them."""

import numpy as np
import pytest
import torch
from torch import nn

import fuzzcore
from fuzzcore_plugins.mutators.concolic import linear_program
from support import DENSE, LENET, SEEDS, assert_real, digits, offering

CRITERIA = ["nc", "nc:scale=none,threshold=5", "kmnc:k=20", "nbc", "snac", "tknc"]
CRITERIA += ["ss", "ss:tolerance=2,strongest=5", "sv", "ds", "dv:growth=2"]


def covered(spec, corpus="c", model=LENET, seeds=None, **settings):
    seeds = seeds or tuple(each[:30] for each in digits())
    settings = {"mutator": "concolic", "queries": 3000, "radius": 2, "rng": 0} | settings
    summary = fuzzcore.run(model, seeds, corpus=corpus, coverage=spec, **settings)
    return summary.coverage[spec.partition(":")[0]]["covered"]


@pytest.mark.parametrize("spec", CRITERIA)
def test_a_distance_is_below_zero_just_where_the_tracker_gains(spec, monkeypatch):
    """Each batch of a real campaign is measured first, and then shown to the tracker."""
    update, checked = fuzzcore.engine.guards.GuardedTracker.update, []

    def checking(tracker, trial):
        goals = tracker.coverage_goals()
        before = goals.remaining()
        (open_goals,) = before.nonzero(as_tuple=True)
        distances = goals.distances(trial, open_goals.expand(len(trial), -1))
        result = update(tracker, trial)
        has_gained = (goals.remaining() < before)[open_goals]
        is_clear = distances.amin(0).abs() > 1e-4  # A tie may go either way.
        assert (distances < 0).any(0)[is_clear].equal(has_gained[is_clear])
        checked.append(int(has_gained[is_clear].sum()) * bool(trial.distances.all()))
        return result

    monkeypatch.setattr(fuzzcore.engine.guards.GuardedTracker, "update", checking)
    covered(spec, queries=1000)
    assert sum(checked) >= 3


@pytest.mark.parametrize("spec", ["nc", "nbc", "snac", "tknc", "ss", "sv", "dv"])
def test_solving_covers_more_than_the_other_mutators(spec):
    others = ["gradient", "texture", "patch", "splice", "crossover", "sphere"]
    assert covered(spec) > covered(spec, "others", mutator=others)


@pytest.mark.parametrize(("norm", "radius"), [("linf", 0.1), ("l1", 15), ("l0", 15)])
def test_it_solves_in_every_norm(norm, radius):
    ball = {"norm": norm, "radius": radius}
    assert covered("snac", **ball) > covered("snac", "random", mutator="sphere", **ball)


@pytest.mark.parametrize(
    ("spec", "released"),
    [("nc", 215), ("nbc", 250), ("snac", 229), ("tknc", 204), ("ss", 9139), ("sv", 9419)],
)
def test_it_covers_what_the_first_release_did_with_five_times_the_queries(data, spec, released):
    """The figures are the best of five runs of that release, guided by each criterion."""
    model, seeds = data / "mnist/models/deephunter_lenet5.onnx", data / "mnist/mul2_inputs1000.npz"
    assert covered(spec, model=model, seeds=seeds, queries=20_000) >= released


def test_the_preset_covers_most_neurons_from_one_seed_and_its_findings_are_real():
    one = tuple(each[:1] for each in digits())
    first = fuzzcore.coverage(LENET, one, coverage="nc:threshold=0,scale=none").coverage["nc"]
    summary = fuzzcore.run(LENET, one, corpus="c", preset="deepconcolic", queries=3000, rng=0)
    assert (
        first["covered"]
        < 0.8 * first["total"]
        < 0.9 * first["total"]
        < summary.coverage["nc"]["covered"]
    )
    assert fuzzcore.run(
        LENET, SEEDS, corpus="d", preset="deepconcolic", queries=3000, rng=0
    ).findings
    assert_real("d")


class Narrow(nn.Module):
    """Its second layer is on only where 24 slanted conditions, badly scaled, all nearly hold."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(
            nn.Linear(30, 24), nn.ReLU(), nn.Linear(24, 8), nn.ReLU(), nn.Linear(8, 2)
        )
        self.net[0].weight.data += 2 * torch.randn(30)

    def forward(self, x):
        return self.net(x)


def test_a_linear_program_meets_conditions_that_steps_do_not(monkeypatch):
    model, rows = Narrow().eval(), np.random.default_rng(0).uniform(size=(10, 30)).astype("f")
    settings = {"model": model, "seeds": (rows, None), "radius": 1.5}
    with_programs = covered("ss", **settings, queries=1500)
    monkeypatch.setattr(linear_program, "_MOST_WEIGHTS", 0)
    assert with_programs > covered("ss", "steps", **settings, queries=1500)


def test_it_gives_up_on_goals_that_it_cannot_reach_and_leaves_the_queries_to_others():
    def samples(queries):
        summary = fuzzcore.run(
            DENSE, SEEDS, corpus=f"c{queries}", max_seeds=10, radius=0.1, queries=queries, rng=0
        )
        return summary.mutators["concolic"]["samples"]

    assert 0 < samples(12_000) == samples(18_000)


def test_a_short_campaign_spends_nothing_on_it():
    summary = fuzzcore.run(LENET, SEEDS, corpus="c", max_seeds=50, queries=200, rng=0)
    assert summary.mutators["concolic"]["samples"] == 0


class Band(fuzzcore.Tracker, fuzzcore.CoverageGoals):
    """Logits that have been within 0.01 of 0.5."""

    reads = ("values",)

    def __init__(self, setup):
        self.left = torch.ones(10, dtype=torch.int64)

    def distances(self, trial, goals):
        return (trial.values[:, -10:].gather(1, goals) - 0.5).abs() - 0.01

    def update(self, trial):
        is_new = (self.distances(trial, torch.arange(10).expand(len(trial), -1)) < 0) * self.left
        self.left = self.left * ~is_new.any(0)
        return is_new.sum(1)

    def coverage(self):
        return fuzzcore.Coverage(10 - int(self.left.sum()), 10)

    def coverage_goals(self):
        return self

    def remaining(self):
        return self.left


def test_a_plugins_goals_are_solved_for_and_its_faults_are_its_own():
    class Faulty(Band):
        def conditions(self, trial, goals):
            return trial.values[:, 0]

    plugin = offering(trackers={"band": Band, "faulty": Faulty})
    assert covered("band", plugin=plugin, queries=1500) == 10
    with pytest.raises(fuzzcore.RunError, match=r"the tracker 'faulty'.*conditions of shape"):
        covered("faulty", "d", plugin=plugin)


def test_a_black_box_is_refused_with_the_reason(refused):
    command = "run", LENET, SEEDS, "-o", "c", "--preset", "deepconcolic", "--black-box"
    refused(command, "concolic", "gradients")
