"""A replay without the mutator's plugin gives the verdicts that the mutator would."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import fuzzcore
from fuzzcore.corpus.state import CorpusState
from fuzzcore.corpus.storage.access import snapshot
from fuzzcore.corpus.storage.records import encoded
from support import DENSE, SEEDS, offering, overwrite, write

#: Seeds have a positive first feature, and their mutants a negative one.
ROWS = np.c_[np.linspace(0.2, 0.9, 6), np.linspace(-0.5, 0.5, 6)].astype("f4")
FEATURES = {name: {"min": -1, "max": 1} for name in "ab"}


def run(model, expect, labels=None, **settings):
    members = {"region": "transform", "mutate": lambda self, parents, step: -parents.inputs}
    if expect:
        members["expect"] = lambda self, answers, notes: expect(answers)
    plugin = offering(mutators={"negate": type("Negate", (fuzzcore.Mutator,), members)})
    seeds = ROWS if labels is None else (ROWS, labels)
    usual = {"features": FEATURES, "mutator": "negate", "samples": 50, "rng": 1, "force": True}
    assert fuzzcore.run(model, seeds, corpus="c", plugin=plugin, **usual | settings).findings >= 6
    return plugin


def failing(model, **settings):
    replay = fuzzcore.replay("c", model=model, **settings)
    return replay.still_failing / replay.findings


def classifier(of_mutants, shift=0):
    """Return a model that gives seeds 3 classes, and mutants a function of their seeds' classes."""

    def model(x):
        classes = (np.digitize(np.abs(x[:, 0]), [0.4, 0.7]) + shift) % 3
        return 4 * np.eye(3)[np.where(x[:, 0] > 0, classes, of_mutants(classes))] - x[:, :1]

    return model


def following(classes):
    return (classes + 1) % 3


def test_the_command_replays_and_minimises_after_the_mutators_file_is_gone(cli):
    plugin = """
        import fuzzcore, torch

        class Snow(fuzzcore.Mutator):
            def mutate(self, parents, step):
                return torch.rand(parents.inputs.shape, generator=step.rng)

        @fuzzcore.hookimpl
        def fuzzcore_mutators():
            return {"snow": Snow}
    """
    flags = "--plugin", write("p.py", plugin), "--mutator", "snow", "--radius", 9, "--rng", 1
    cli("run", DENSE, SEEDS, "-o", "c", *flags, "--samples", 100)
    Path("p.py").unlink()
    assert cli("replay", "c").code == 1
    assert cli("minimize", "c", "--queries", 2000).code == 0


@pytest.mark.parametrize("labels", [np.array([0, 0, 1, 1, 2, 2]), None])
def test_a_new_model_is_judged_on_the_findings_of_a_removed_mutator(labels):
    model = classifier(lambda c: c)
    plugin = run(model, following, labels, task="classification", radius=0.01)
    fuzzcore.resume("c", model=model, plugin=plugin, mutator=["+sphere", "-negate"], samples=1)
    moved = {"new_model": True, "samples": 1}
    assert fuzzcore.resume("c", model=lambda x: 2 * model(x), **moved).findings == 6
    assert failing(classifier(following)) == 0
    after = fuzzcore.resume("c", model=classifier(following), **moved)
    assert (after.findings, after.fixed) == (0, 6)


@pytest.mark.parametrize("labels", [np.array([0, 0, 1, 1, 2, 2]), None])
def test_a_relabelled_finding_keeps_its_label(labels):
    run(classifier(lambda c: c), following, labels, task="classification")
    assert failing(classifier(lambda c: c)) == 1
    assert failing(classifier(following)) == 0


def test_without_labels_the_right_class_follows_the_new_models_answer_for_the_seed():
    run(classifier(lambda c: c), following, task="classification")
    assert failing(classifier(following, shift=1)) == 0
    assert failing(classifier(lambda c: c, shift=1)) == 1


def regressor(of_mutants, bias=0.0):
    """Return a model whose values for mutants are a function of those for their seeds."""

    def model(x):
        values = np.c_[np.abs(x[:, 0]), 2 * np.abs(x[:, 0]) ** 2] + bias
        return np.where(x[:, :1] > 0, values, of_mutants(values))

    return model


TOLERANCE = {"task": "regression", "oracle": "metamorphic:tolerance=0.01"}


@pytest.mark.parametrize("labels", [None, np.zeros((6, 2), "f4")])
@pytest.mark.parametrize("expect", [None, lambda v: -v, lambda v: 1 - 3 * v[:, [1, 0]]])
def test_expected_values_follow_the_new_models_values_for_the_seed(expect, labels):
    right = expect or (lambda v: v)
    run(regressor(lambda v: right(v) + 5), expect, labels, **TOLERANCE)
    assert failing(regressor(lambda v: right(v) + 5)) == 1
    assert failing(regressor(right)) == failing(regressor(right, bias=0.3)) == 0
    assert failing(regressor(lambda v: right(v - 0.3), bias=0.3)) == 1


def test_a_change_that_is_not_affine_needs_its_mutator_only_for_other_values():
    def cube(values):
        return values**3

    plugin = run(regressor(lambda v: v + 9), cube, **TOLERANCE)
    assert (failing(regressor(lambda v: v + 9)), failing(regressor(cube))) == (1, 0)
    with pytest.raises(fuzzcore.InputError, match="only the mutator 'negate' can tell"):
        failing(regressor(cube, bias=0.3))
    assert failing(regressor(cube, bias=0.3), plugin=plugin) == 0


def test_an_old_finding_that_may_hide_a_change_gets_no_verdict():
    plugin = run(regressor(lambda v: v), lambda v: -v, np.zeros((6, 2), "f4"), **TOLERANCE)
    with snapshot(Path("c")) as records:
        state = CorpusState.read(records)
    old = replace(state.header, components=replace(state.header.components, declared={})).records()
    for finding in state.findings:
        old |= replace(finding, relabelling=None).records(None)
    for key, record in old.items():
        overwrite("c", key.encode(), encoded(key, record))
    with pytest.raises(fuzzcore.InputError, match="only the mutator"):
        failing(regressor(lambda v: v))
    assert failing(regressor(lambda v: v), plugin=plugin) == 1


class Spot(fuzzcore.Task):
    """The label is the column of an image's bright spot, and moves with the image."""

    def decode(self, output):
        return fuzzcore.Decoded(output.scores())

    def read_labels(self, labels):
        return labels.reshape(-1, 1).astype("f4")

    def predict(self, decoded):
        return decoded.scores

    def reference(self, answer, labels):
        return answer.scores if labels is None else labels

    def judge(self, trial):
        is_far = (trial.predicted - trial.labels).abs()[:, 0] > 0.5
        return fuzzcore.Verdict(is_far, outcome=torch.zeros_like(trial.seed_ids))

    def describe(self, outcome):
        return "the spot is missed"

    def move(self, labels, matrices):
        return labels * matrices[:, 0, :1] + matrices[:, 0, 2:]


class Roll(fuzzcore.Mutator):
    region, any_task = "transform", True

    def mutate(self, parents, step):
        return parents.inputs.roll(4, 3)

    def matrices(self, notes):
        return torch.tensor([[1.0, 0, 4], [0, 1, 0]]).expand(len(notes), 2, 3)


@pytest.mark.parametrize("labels", [np.arange(3.0), None])
def test_a_label_moves_as_it_did_with_the_mutator(labels):
    def right(x):
        return x.sum((1, 2)).argmax(1)[:, None].astype("f4")

    images, task = np.zeros((3, 8, 8), np.uint8), offering(tasks={"spot": Spot})
    images[range(3), 0, range(3)] = 255
    seeds, plugins = (
        images if labels is None else (images, labels),
        [task, offering(mutators={"roll": Roll})],
    )
    settings = {"task": "spot", "mutator": "roll", "plugin": plugins, "samples": 20}
    assert fuzzcore.run(lambda x: right(x) % 4, seeds, corpus="c", **settings).findings == 3
    assert failing(lambda x: right(x) % 4, plugin=task) == 1
    assert failing(right, plugin=task) == 0
    if labels is None:
        assert failing(lambda x: right(x) + 1, plugin=task) == 0
