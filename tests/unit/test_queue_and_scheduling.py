"""The queue, the schedulers and pacing, seen through plugins as their authors would write them."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

import fuzzcore
from fuzzcore_plugins import fuzzcore_schedulers
from support import LENET, digits, setup_for


def run(mutators=None, trackers=None, schedulers=None, corpus="c", **settings):
    """Run a campaign with the given components, which a plugin offers."""

    class Plugin:
        @fuzzcore.hookimpl
        def fuzzcore_mutators(self):
            return mutators or {}

        @fuzzcore.hookimpl
        def fuzzcore_trackers(self):
            return trackers or {}

        @fuzzcore.hookimpl
        def fuzzcore_schedulers(self):
            return schedulers or {}

    named = {"mutator": mutators, "coverage": trackers, "scheduler": schedulers}
    defaults = {key: list(names) for key, names in named.items() if names}
    defaults |= {"radius": 28, "max_seeds": 10, "samples": 2000, "rng": 1, "oracle": "label"}
    return fuzzcore.run(LENET, digits(), corpus=corpus, plugin=Plugin(), **defaults | settings)


class Brighten(fuzzcore.Mutator):
    def mutate(self, parents, step):
        x = parents.inputs
        x[:, 0, 0, 0] += 1 / 255
        return x


class Brightest(fuzzcore.Tracker):
    """Gives a gain to a row whose first pixel is brighter than in any row before."""

    level = 0

    def update(self, trial):
        levels = (trial.inputs[:, 0, 0, 0] * 255).round()
        gains = (torch.arange(len(trial)) == levels.argmax()) & (levels > self.level)
        self.level = max(self.level, int(levels.max()))
        return gains

    def coverage(self):
        return fuzzcore.Coverage(self.level, 255)

    def state_dict(self):
        return {"level": self.level}

    def load_state_dict(self, state):
        self.level = state["level"]


class Idle(fuzzcore.Mutator):
    def mutate(self, parents, step):
        x = parents.seeds
        x[:, 0, 1, 0] += 1 / 255
        return x


def test_rows_with_a_gain_join_the_queue_and_become_parents():
    summary = run({"brighten": Brighten}, {"brightest": Brightest}, samples=64 * 20)
    assert summary.coverage == {"brightest": {"covered": 20, "total": 255}}
    assert summary.queue == 20


def test_a_mutator_may_ask_for_seeds_only():
    class FromSeeds(Brighten):
        from_seeds = True

    assert run({"brighten": FromSeeds}, {"brightest": Brightest}).queue == 1


def test_a_full_queue_drops_old_entries_and_coverage_keeps_growing():
    summary = run({"brighten": Brighten}, {"brightest": Brightest}, queue_size=2, samples=64 * 20)
    assert (summary.queue, summary.coverage["brightest"]["covered"]) == (2, 20)


def test_a_queue_too_small_for_all_cells_still_gives_most_findings():
    roomy, tight = (
        run(corpus=str(size), queue_size=size, radius=4, samples=1500) for size in (1000, 10)
    )
    assert tight.queue == 10 < 90 <= roomy.queue
    assert tight.findings > 0.8 * roomy.findings > 50


def test_a_mutator_that_gains_nothing_keeps_only_a_small_share_of_the_work():
    summary = run({"idle": Idle, "brighten": Brighten}, {"brightest": Brightest}, samples=12_000)
    assert 0.01 < summary.mutators["idle"]["samples"] / summary.samples < 0.06


def test_an_expensive_mutator_gets_the_same_work_in_fewer_rows():
    class Expensive(Idle):
        cost = 100

    yields = run({"cheap": Idle, "expensive": Expensive}, coverage="none", samples=20_000).mutators
    assert yields["cheap"]["samples"] / yields["expensive"]["samples"] == pytest.approx(
        100, rel=0.25
    )


def test_a_mutator_learns_what_each_mutant_gained():
    learnt = []

    class Learner(Brighten):
        def mutate(self, parents, step):
            x = super().mutate(parents, step)
            x[:5] = parents.seeds[:5]  # dropped, so that rows and mutants differ
            return x

        def learn(self, gains):
            learnt.append(gains)

    run({"learner": Learner}, {"brightest": Brightest}, samples=100)
    assert learnt[0].nonzero().tolist() == [[5]]


@pytest.mark.parametrize(
    ("result", "phrase"),
    [
        (lambda rows: 1 / 0, "ZeroDivisionError"),
        (lambda rows: torch.zeros(len(rows) + 1), "shape"),
        (lambda rows: rows * torch.nan, "NaN"),
        (lambda rows: fuzzcore.Cells(rows, rows + 1), "rows outside"),
        (lambda rows: fuzzcore.Cells(rows, rows, rows * 0), "two rows for one cell"),
        (lambda rows: fuzzcore.Cells(rows, rows, rows, goals=rows + 10), "goals outside"),
    ],
)
def test_a_tracker_that_breaks_is_named_and_the_campaign_is_saved(result, phrase):
    class Broken(Brightest):
        def update(self, trial):
            return result(torch.arange(len(trial))) if self.level == 3 else super().update(trial)

    with pytest.raises(fuzzcore.RunError, match=f"the tracker 'mine' .*{phrase}"):
        run({"brighten": Brighten}, {"mine": Broken})
    assert (saved := fuzzcore.open("c").summary()).samples == 3 * 64
    assert saved.stopped == "error"


def test_a_model_that_raises_in_a_gradient_step_gets_a_warning_and_no_finding(caplog):
    class Brittle(torch.nn.Linear):
        def forward(self, x):
            assert len(x) < 4 or not x.requires_grad
            return super().forward(x)

    summary = fuzzcore.run(Brittle(4, 3), torch.rand(20, 4), corpus="c", samples=500)
    assert summary.samples == 500
    assert any(message.startswith("the model raised") for message in caplog.messages)
    assert "exception" not in {finding.oracle for finding in fuzzcore.open("c").findings()}


def shares(name, entries, seeds=2, count=40_000, **columns):
    """Return the share of a scheduler's picks that each queue entry gets."""

    class Queue(SimpleNamespace):
        def __len__(self):
            return entries

    zeros = torch.zeros(entries)
    fields = {"seed_ids": zeros.long(), "radii": zeros + 1, "tried": zeros == 0, "goals": zeros + 1}
    fields |= {"gaps": zeros + 1, "picks": zeros, "efforts": zeros.clone(), "misses": zeros}
    fields |= {"broken": zeros == 0, "new_pairs": zeros > 0}
    fields |= {key: torch.tensor(values) for key, values in columns.items()}
    scheduler = fuzzcore_schedulers()[name](setup_for(np.zeros((2, 4)), [0, 1]))
    queue = Queue(seeds=seeds, cost=1, has_goals=False, **fields)
    picked = scheduler.select(queue, count, torch.Generator())
    return picked.bincount(minlength=entries).numpy() / count


def test_falling_picks_an_entry_less_often_the_more_picks_it_has_had():
    got = shares("falling", 5, picks=[0.0, 1, 2, 3, 50])
    np.testing.assert_allclose(got, np.array([0.8, 0.6, 0.4, 0.2, 0.2]) / 2.2, atol=0.01)


def test_recent_picks_among_the_five_newest_entries_and_one_other():
    np.testing.assert_allclose(shares("recent", 10), np.repeat([1, 11], 5) / 60, atol=0.01)
    np.testing.assert_allclose(shares("recent", 2), 0.5, atol=0.01)


def test_uniform_picks_seeds_and_later_entries_equally_often():
    np.testing.assert_allclose(shares("uniform", 10), 0.1, atol=0.01)


@pytest.mark.parametrize(
    "favour",
    [
        {"broken": [True, False]},
        {"new_pairs": [False, True]},
        {"gaps": [2.0, 1.0]},
        {"efforts": [200.0, 10.0]},
        {"efforts": [50.0, 50.0], "misses": [40.0, 0.0]},
        {"radii": [0.5, 1.0]},
        {"tried": [True, False], "gaps": [1.0, 99.0], "seed_ids": [0, 1]},
    ],
)
def test_promising_picks_the_entry_that_is_better_in_one_respect(favour):
    assert shares("promising", 2, seeds=0, count=1, **favour).tolist() == [0, 1]
