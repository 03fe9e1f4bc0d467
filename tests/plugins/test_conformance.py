"""Every built-in passes the checks that plugin authors are given, and those checks can fail."""

import random

import numpy as np
import pytest
import torch

import fuzzcore
from fuzzcore import testing
from fuzzcore.registry.discovery import Registry
from fuzzcore_plugins.mutators.transfer.mutator import METHODS
from support import DENSE, offering
from support_generators import linear_decoder
from support_shapes import detecting, scenes

CHECKS = {
    kind: getattr(testing, f"check_{kind}")
    for kind in ("mutator", "oracle", "tracker", "scheduler")
}
BUILT_IN = [
    (kind, entry.name)
    for kind in CHECKS
    for entry in Registry().entries(kind)
    if entry.package == "fuzzcore"
]
OPTIONS = {
    "box": "radius=0.1",
    "metamorphic": "tolerance=1",
    "foolbox": "attack=L2BasicIterativeAttack,steps=2",
    "art": "attack=FastGradientMethod",
}


@pytest.mark.parametrize(("kind", "name"), BUILT_IN)
def test_each_built_in_component_conforms(kind, name):
    settings = {}
    if name in ("deepxplore", "differential"):
        settings = {"against": DENSE, "samples": 20}
    elif name == "crossover":  # it recombines what others have made
        settings = {"mutator": "patch"}
    elif name in ("transfer", *METHODS):
        settings = {"surrogate": DENSE, "samples": 4}
    elif name in ("multilabel", "embedding"):
        settings = {"task": name, "label": "none", "samples": 50}
    elif name == "segmentation":
        seeds = np.random.default_rng(0).integers(0, 2, (4, 3, 2, 2), np.uint8) * 255
        seeds = seeds.repeat(16, 2).repeat(16, 3)
        settings = {
            "model": lambda x: 9 * x[:, :1] - 4,
            "seeds": seeds,
            "task": name,
            "samples": 50,
        }
    elif name in ("paste", "detection"):
        settings = {"seeds": scenes(), "samples": 50, **detecting()}
    elif name == "latent":
        settings = {"generator": linear_decoder()}
    elif name in ("saturation", "hue", "white_balance"):
        model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 8 * 8, 3, bias=False))
        rng = torch.Generator().manual_seed(0)
        weights = torch.randn(3, 3 * 8 * 8, generator=rng)
        model[1].weight.data = weights - weights.mean(1, keepdim=True)
        seeds = torch.randint(256, (20, 3, 8, 8), generator=rng, dtype=torch.uint8)
        settings = {"model": model, "seeds": seeds.numpy()}
    CHECKS[kind](f"{name}:{OPTIONS[name]}" if name in OPTIONS else name, **settings)


@pytest.mark.parametrize("spec", ["rotate:sampling=nearest", "rain:mask=1,high=0.1"])
def test_a_transformation_that_is_set_up_for_a_sweep_conforms(spec):
    testing.check_mutator(spec)


class GlobalRandomness(fuzzcore.Mutator):
    """Draws from a global generator."""

    def mutate(self, parents, step):
        return parents.inputs + random.random()


class UnsavedState(fuzzcore.Mutator):
    """Has state, but no `state_dict`."""

    calls = 0

    def mutate(self, parents, step):
        self.calls += 1
        return parents.inputs + self.calls / 100


class IncompleteCases(fuzzcore.Transformation):
    """Lists only two of its distinct results."""

    def __init__(self, setup):
        super().__init__(setup, 0.1, 0.3)

    def apply(self, images, parameters):
        return images + parameters[:, 0, None, None, None]

    def critical(self, image):
        return torch.tensor([0.1, 0.3])


class BatchDependent(fuzzcore.Oracle):
    """Judges a row by the other rows of its batch."""

    def judge(self, trial):
        return fuzzcore.Verdict(trial.distances >= trial.distances.median())


class FalseConditions(fuzzcore.Oracle):
    """Gives conditions that every row meets."""

    def judge(self, trial):
        return fuzzcore.Verdict(trial.predicted != trial.labels)

    def conditions(self, samples):
        return torch.eye(11)[-1].expand(len(samples), 1, 11)


class DoubleCounting(fuzzcore.Tracker):
    """Counts a state again each time it is merged."""

    rows = 0

    def update(self, trial):
        self.rows += len(trial)
        return torch.zeros(len(trial))

    def coverage(self):
        return fuzzcore.Coverage(self.rows, None)

    def state_dict(self):
        return {"rows": self.rows}

    def load_state_dict(self, state):
        self.rows = state["rows"]

    def merge(self, state):
        self.rows += state["rows"]


@pytest.mark.parametrize(
    ("kind", "component", "words"),
    [
        ("mutator", GlobalRandomness, "two runs with one --rng differ"),
        ("mutator", UnsavedState, "a resumed run differs"),
        ("mutator", IncompleteCases, "`critical` does not give"),
        ("oracle", BatchDependent, "depends on the other rows"),
        ("oracle", FalseConditions, "meets its `conditions`"),
        ("tracker", DoubleCounting, "merging its state"),
    ],
)
def test_a_faulty_component_fails_its_check_with_the_reason(kind, component, words):
    with pytest.raises(AssertionError, match=words):
        CHECKS[kind]("mine", plugin=offering(**{f"{kind}s": {"mine": component}}))
