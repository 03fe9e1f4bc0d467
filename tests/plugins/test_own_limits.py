"""`margin` guides a mutator that keeps its own limits, as it guides one in the ball."""

import numpy as np
import pytest
import torch

import fuzzcore
from fuzzcore import testing
from fuzzcore.corpus.state import CorpusState
from fuzzcore.corpus.storage.access import snapshot
from support import LENET, digits, offering, write

ROWS = np.zeros((8, 40), "f4")
FEATURES = {f"f{i}": {"type": "integer", "min": 0, "max": 1} for i in range(40)}


class Add(fuzzcore.Mutator):
    """Switch one feature on."""

    first, count = 0, 40

    def mutate(self, parents, step):
        x = parents.inputs.flatten(1)
        places = self.first + torch.randint(self.count, (len(x), 1), generator=step.rng)
        return x.scatter(1, places, 1.0).view(parents.inputs.shape)


class Within(Add):
    """Switch up to five features on."""

    limits, most = "adds a few features", 5

    def admits(self, samples):
        return (samples.inputs != samples.seeds).flatten(1).sum(1) <= self.most


class Left(Within):
    """Switch on up to five of the first 20 features, and refuse another mutator's work."""

    count = 20

    def mutate(self, parents, step):
        ours = parents.inputs[:, self.first : self.first + self.count]
        assert parents.inputs.sum() == ours.sum()
        return super().mutate(parents, step)


class Right(Left):
    first = 20


class InBall(Add):
    def mutate(self, parents, step):
        assert parents.inputs.sum(1).max() <= 1
        return super().mutate(parents, step)


class Swapping(Within):
    def expect(self, answers, notes):
        return 1 - answers


PLUGIN = offering(
    mutators={"add": Add, "within": Within, "left": Left, "right": Right}
    | {"ball": InBall, "swapping": Swapping}
)


def five_of_ten(rows):
    """Fail only if all five changes are among ten features, which chance does once in 2,600."""
    lead = 4.5 - rows[:, :10].sum(1)
    return np.c_[-lead, lead]


def five_on_one_side(rows):
    lead = 4.5 - np.maximum(rows[:, :6].sum(1), rows[:, 20:26].sum(1))
    return np.c_[-lead, lead]


def run(mutator, model=five_of_ten, corpus="c", labels=None, **settings):
    usual = {"features": FEATURES, "norm": "l0", "plugin": PLUGIN, "samples": 2000, "rng": 1}
    seeds = ROWS, np.ones(len(ROWS), int) if labels is None else labels
    return fuzzcore.run(model, seeds, corpus=corpus, mutator=mutator, **usual | settings)


def state_of(corpus):
    with snapshot(fuzzcore.open(corpus).path) as records:
        return CorpusState.read(records)


def test_the_default_search_adds_changes_up_to_the_limit():
    guided = run("within")
    assert guided.seeds_broken == len(ROWS)
    assert guided.coverage == {"margin": {"covered": len(ROWS), "total": len(ROWS)}}
    assert {finding.input.sum() for finding in fuzzcore.open("c").findings()} == {5}
    assert run("within", corpus="unguided", coverage="none").seeds_broken == 0


def test_a_search_at_its_limit_goes_back_and_replaces_weak_changes():
    weights = np.r_[np.ones(10), np.linspace(0.01, 0.1, 30)]

    def model(rows):
        return np.c_[rows @ weights - 4.5, 4.5 - rows @ weights]

    assert run("within", model, samples=4000).seeds_broken == len(ROWS)


def test_each_mutator_is_guided_and_builds_only_on_its_own_mutants():
    run(["ball", "left", "right"], five_on_one_side, radius=1, samples=8000)
    broken = state_of("c").seed_flags.broken
    assert broken.sum(1).tolist() == [0, len(ROWS), len(ROWS)]


def test_a_mutator_that_relabels_is_led_away_from_its_new_label():
    def model(rows):
        """Give a seed class 1, and a mutant class 0 unless it has five of ten features."""
        return np.where(rows.any(1, keepdims=True), -five_of_ten(rows), [-1, 1])

    assert run("swapping", model).seeds_broken == len(ROWS)
    assert {(f.label, f.predicted) for f in fuzzcore.open("c").findings()} == {(0, 1)}


def test_a_regression_is_guided():
    settings = {"task": "regression", "oracle": "metamorphic:tolerance=4.5", "samples": 4000}
    summary = run("within", lambda x: x[:, :10].sum(1), labels=np.zeros(8, "f4"), **settings)
    assert summary.seeds_broken == len(ROWS)


def test_images_break_about_as_often_as_in_a_ball_with_the_same_limit():
    in_ball = type("Pixels", (Add,), {"count": 784})
    own = type("Pixels", (Within,), {"count": 784, "most": 25})
    plugin, seeds = offering(mutators={"ball": in_ball, "own": own}), [p[::83] for p in digits()]
    settings = {"plugin": plugin, "norm": "l0", "radius": 25, "samples": 4000, "rng": 1}
    broken = {
        name: fuzzcore.run(LENET, tuple(seeds), corpus=name, mutator=name, **settings).seeds_broken
        for name in ("ball", "own")
    }
    assert broken["own"] >= 0.7 * broken["ball"] > 3


def test_a_guided_mutator_resumes_exactly():
    settings = {"features": FEATURES, "task": "classification", "plugin": PLUGIN}
    testing.check_tracker("margin", mutator="within", model=five_of_ten, seeds=ROWS, **settings)


def test_a_merge_keeps_each_mutators_cells_although_their_numbers_change():
    run(["left", "right"], five_on_one_side, "a", samples=200)
    run(["right", "ball"], five_on_one_side, "b", samples=300, rng=2)
    fuzzcore.merge(["a", "b"], "c", plugin=PLUGIN)

    def cells(corpus):
        state = state_of(corpus)
        names, columns = [*state.header.components.mutators, "none"], state.queue.columns
        return {(names[o], key) for o, key in zip(columns["owners"], columns["keys"], strict=True)}

    assert cells("c") == cells("a") | cells("b")
    fuzzcore.resume("c", model=five_on_one_side, plugin=PLUGIN, samples=8000)
    summary = fuzzcore.open("c").summary()
    assert summary.coverage["margin"] == {"covered": 2 * len(ROWS), "total": 3 * len(ROWS)}


def test_guidance_is_rebuilt_for_a_new_model():
    assert run("within", lambda x: five_of_ten(x) + np.array([0, 9]), samples=300).findings == 0
    summary = fuzzcore.resume("c", model=five_of_ten, plugin=PLUGIN, new_model=True, samples=2000)
    assert summary.seeds_broken == len(ROWS)


def test_a_full_queue_does_not_end_the_guidance():
    assert run("within", queue_size=12, samples=6000).seeds_broken == len(ROWS)


@pytest.mark.slow
def test_workers_are_guided_and_their_progress_is_kept():
    source = """
        import torch, fuzzcore

        class Within(fuzzcore.Mutator):
            def mutate(self, parents, step):
                places = torch.randint(40, (len(parents), 1), generator=step.rng)
                return parents.inputs.scatter(1, places, 1.0)

            def admits(self, samples):
                return samples.inputs.sum(1) <= 5

        def model(rows):
            lead = 4.5 - rows[:, :10].sum(1)
            return lead[:, None] * [-1, 1]

        @fuzzcore.hookimpl
        def fuzzcore_mutators():
            return {"within": Within}
    """
    summary = run("within", "p.py:model", plugin=write("p.py", source), workers=2, samples=4000)
    assert summary.coverage == {"margin": {"covered": len(ROWS), "total": len(ROWS)}}
