"""Every built-in passes the checks that plugin authors are given, and those checks can fail."""

import random

import pytest
import torch

import fuzzcore
from fuzzcore import testing
from fuzzcore.registry.discovery import Registry
from fuzzcore_plugins.mutators.transfer.methods import METHODS
from support import DENSE, offering

CHECKS = {
    kind: getattr(testing, f"check_{kind}")
    for kind in ("mutator", "oracle", "tracker", "scheduler")
}
BUILT_IN = [(k, o.name) for k in CHECKS for o in Registry().offers(k) if o.package == "fuzzcore"]
OPTIONS = {
    "box": "radius=0.1",
    "metamorphic": "tolerance=1",
    "foolbox": "attack=L2BasicIterativeAttack,steps=2",
    "art": "attack=FastGradientMethod",
}


@pytest.mark.parametrize(("kind", "name"), BUILT_IN)
def test_a_built_in_conforms(kind, name):
    settings = {}
    if name in ("deepxplore", "differential"):
        settings = {"against": DENSE, "samples": 20}
    elif name == "crossover":  # it recombines what others have made
        settings = {"mutator": "patch"}
    elif name in ("transfer", *METHODS):
        settings = {"surrogate": DENSE, "samples": 4}
    CHECKS[kind](f"{name}:{OPTIONS[name]}" if name in OPTIONS else name, **settings)


@pytest.mark.parametrize("spec", ["rotate:sampling=nearest", "rain:mask=1,high=0.1"])
def test_so_does_one_that_is_set_up_for_a_sweep(spec):
    testing.check_mutator(spec)


class Global(fuzzcore.Mutator):
    """."""

    def mutate(self, parents, step):
        return parents.inputs + random.random()


class Forgetful(fuzzcore.Mutator):
    """."""

    calls = 0

    def mutate(self, parents, step):
        self.calls += 1
        return parents.inputs + self.calls / 100


class Incomplete(fuzzcore.Transformation):
    """."""

    def __init__(self, setup):
        super().__init__(setup, 0.1, 0.3)

    def apply(self, images, parameters):
        return images + parameters[:, 0, None, None, None]

    def critical(self, image):
        return torch.tensor([0.1, 0.3])


class Relative(fuzzcore.Oracle):
    """."""

    def judge(self, trial):
        return fuzzcore.Verdict(trial.distances >= trial.distances.median())


class Boastful(fuzzcore.Oracle):
    """."""

    def judge(self, trial):
        return fuzzcore.Verdict(trial.predicted != trial.labels)

    def conditions(self, samples):
        return torch.eye(11)[-1].expand(len(samples), 1, 11)


class Doubling(fuzzcore.Tracker):
    """."""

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
        ("mutator", Global, "two runs with one --rng differ"),
        ("mutator", Forgetful, "a resumed run differs"),
        ("mutator", Incomplete, "`critical` does not give"),
        ("oracle", Relative, "depends on the other rows"),
        ("oracle", Boastful, "meets its `conditions`"),
        ("tracker", Doubling, "merging its state"),
    ],
)
def test_a_faulty_component_is_told_its_fault(kind, component, words):
    with pytest.raises(AssertionError, match=words):
        CHECKS[kind]("mine", plugin=offering(**{f"{kind}s": {"mine": component}}))
