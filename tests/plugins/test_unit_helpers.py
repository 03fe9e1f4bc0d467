"""The helpers with which a plugin's own unit tests call a component."""

from pathlib import Path

import numpy as np
import pytest
import torch

import fuzzcore
from fuzzcore.testing import make_mutants, make_setup, make_trial
from support import LENET, SEEDS, findings_of


class Gamma(fuzzcore.Transformation):
    def __init__(self, setup):
        super().__init__(setup, 0.01, 30)

    def apply(self, images, parameters):
        assert self.setup.radius == 3
        return images ** parameters[:, 0, None, None, None]


def test_the_default_setup_has_the_demos_digits_and_writes_nothing():
    setup = make_setup(radius="8/255", norm="linf")
    assert (len(setup.seeds), setup.shape, setup.classes) == (20, (1, 28, 28), 10)
    assert (setup.radius, setup.norm, setup.regions) == (8 / 255, "linf", {"ball"})
    assert setup.mutator("rotate").region == "transform"
    assert make_setup(mutator="rotate").regions == {"transform"}
    assert list(Path().iterdir()) == []


def test_the_users_model_is_left_as_it_was_found():
    layers = torch.nn.Linear(4, 8), torch.nn.BatchNorm1d(8), torch.nn.ReLU(), torch.nn.Linear(8, 3)
    model = torch.nn.Sequential(*layers)
    rows = np.random.default_rng(0).normal(size=(30, 4)).astype(np.float32)
    setup = make_setup(model, rows, task="regression")
    setup.require_gradients()
    assert ([layer.neurons for layer in setup.layers], setup.space.kind) == ([8, 3], "table")
    assert (model.training, int(layers[1].num_batches_tracked)) == (True, 0)


def test_mutants_repeat_with_their_rng():
    setup = make_setup(radius=3)
    first, again, other = (make_mutants(setup, Gamma(setup), rng) for rng in (1, 1, 2))
    assert first.shape == (20, 1, 28, 28)
    assert (first.equal(again), first.equal(other)) == (True, False)
    with pytest.raises(fuzzcore.RunError, match="check_mutator"):
        make_mutants(setup, setup.mutator("gradient"))


def test_a_trial_has_the_answers_that_follow_from_its_scores():
    setup = make_setup()
    assert make_trial(setup).scores.equal(setup.seeds.scores)
    inputs = setup.seeds.inputs(slice(None))
    inputs[:, 0, 0, :4] += 1
    trial = make_trial(setup, torch.eye(10)[[7] * 20], inputs)
    assert (trial.predicted.tolist(), trial.distances.tolist()) == ([7] * 20, [2] * 20)
    assert trial.labels.equal(setup.seeds.labels)
    with pytest.raises(fuzzcore.InputError, match="20x10"):
        make_trial(setup, torch.eye(10))


def test_an_object_that_was_made_with_a_test_setup_runs_with_the_campaigns():
    settings = {"max_seeds": 50, "radius": 3, "rng": 1, "samples": 1000}
    fuzzcore.run(LENET, SEEDS, corpus="object", mutator=Gamma(make_setup(radius=1)), **settings)
    fuzzcore.run(LENET, SEEDS, corpus="class", mutator=Gamma, **settings)
    assert findings_of("object") == findings_of("class") != []
