"""Foolbox's and ART's attacks as mutators."""

import random
import sys

import numpy as np
import pytest
import torch

import fuzzcore
from fuzzcore_plugins.loaders.onnx import OnnxFile
from support import DENSE, LENET, Around, assert_valid, digits, findings_of, onnx_scores

SEEDS = tuple(part[::83] for part in digits())
CARLINI = "steps=40,binary_search_steps=2,initial_const=3,stepsize=0.2"


def run(spec, model=DENSE, corpus="c", **settings):
    settings = {
        "radius": 4,
        "samples": 4,
        "rng": 1,
        "coverage": "none",
        "oracle": "label",
    } | settings
    return fuzzcore.run(model, SEEDS, corpus=corpus, mutator=spec, **settings)


@pytest.mark.parametrize(
    ("spec", "settings"),
    [
        ("foolbox:attack=L2DeepFoolAttack", {}),
        (f"foolbox:attack=L2CarliniWagnerAttack,{CARLINI}", {}),
        ("foolbox:attack=linfpgd,steps=5,rel_stepsize=0.3", {"norm": "linf", "radius": 0.2}),
        ("art:attack=DeepFool,max_iter=10", {}),
        ("art:attack=CarliniL2Method,binary_search_steps=2,initial_const=9,learning_rate=0.3", {}),
        ("art:attack=SaliencyMapMethod", {"norm": "l0", "radius": 80}),
        (
            "art:attack=PixelAttack,max_iter=3",
            {"norm": "l0", "radius": 100, "samples": 1, "black_box": True},
        ),
        ("art:attack=UniversalPerturbation,max_iter=1,attacker_params.max_iter=5", {"samples": 12}),
    ],
)
def test_an_attack_finds_real_failures_and_pays_for_its_queries(spec, settings):
    model, rows = OnnxFile().load(str(DENSE)).module, []
    model.register_forward_hook(lambda module, inputs, output: rows.append(len(output)))
    summary = run(spec, model, **settings)
    assert summary.queries == sum(rows) > len(SEEDS[0]) + 5 * summary.samples
    assert summary.seeds_broken >= summary.samples / 4
    findings = list(fuzzcore.open("c").findings())
    inputs, seeds = (np.stack([getattr(f, name) for f in findings]) for name in ("input", "seed"))
    assert_valid(inputs, seeds, summary.norm, summary.radius)
    assert (onnx_scores(DENSE, inputs).argmax(1) != [f.label for f in findings]).all()


@pytest.mark.parametrize("confidence", [1, 30])
def test_simba_breaks_seeds_however_confident_the_model_is(confidence):
    model = Around(DENSE, after=lambda logits: confidence * logits)
    spec = "art:attack=SimBA,max_iter=150,epsilon=0.5,rows=4"
    assert run(spec, model, radius=8, black_box=True).seeds_broken >= 3


@pytest.mark.parametrize("returns_probabilities", [False, True])
@pytest.mark.parametrize(
    ("attack", "takes_probabilities"),
    [
        ("SimBA,max_iter=2", True),
        ("NewtonFool,max_iter=2", True),
        ("VirtualAdversarialMethod,max_iter=1", True),
        ("UniversalPerturbation,max_iter=1,attacker=simba,attacker_params.max_iter=2", True),
        ("DeepFool,max_iter=2", False),
        ("AutoProjectedGradientDescent,max_iter=2", False),
        ("ShadowAttack,nb_steps=2", False),
        (
            "Wasserstein,max_iter=1,conjugate_sinkhorn_max_iter=2,projected_sinkhorn_max_iter=2",
            False,
        ),
    ],
)
def test_an_attack_of_art_gets_the_kind_of_output_that_it_needs(
    attack, takes_probabilities, returns_probabilities, monkeypatch
):
    from art.estimators.classification import PyTorchClassifier

    torch.manual_seed(0)
    network = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(48, 3))
    model = torch.nn.Sequential(network, torch.nn.Softmax(1)) if returns_probabilities else network
    calls, predict = [], PyTorchClassifier.predict

    def record(self, x, *arguments, **options):
        calls.append((torch.tensor(x).float(), predict(self, x, *arguments, **options)))
        return calls[-1][1]

    monkeypatch.setattr(PyTorchClassifier, "predict", record)
    seeds = np.random.default_rng(0).integers(0, 256, (3, 4, 4, 3), np.uint8)
    spec = f"art:attack={attack},rows=3"
    assert fuzzcore.run(model, seeds, corpus="c", mutator=spec, radius=2, samples=2, rng=1).samples
    inputs, outputs = calls[-1]
    logits = network(inputs).detach()
    expected = logits.softmax(1) if takes_probabilities else logits
    np.testing.assert_allclose(outputs, expected, atol=1e-5)


def test_zoo_runs_on_a_table():
    torch.manual_seed(0)
    rows = np.random.default_rng(0).random((4, 6), np.float32)
    spec = "art:attack=ZooAttack,max_iter=3,nb_parallel=3,rows=3"
    settings = {"task": "classification", "radius": 2, "samples": 3, "rng": 1}
    assert fuzzcore.run(torch.nn.Linear(6, 3), rows, corpus="c", mutator=spec, **settings).samples


def test_a_minimal_change_still_fails_on_the_grid():
    summary = run("foolbox:attack=L2DeepFoolAttack,overshoot=0.0001", samples=12)
    assert summary.mutators["foolbox"]["success_rate"] == 1


def test_an_attack_that_gives_up_counts_against_its_success_rate():
    summary = run("art:attack=PixelAttack,max_iter=1,rows=1", norm="l0", radius=1, queries=3000)
    counts = summary.mutators["art"]
    assert counts["seeds_attempted"] > counts["seeds_tried"]
    assert counts["success_rate"] < 0.5
    assert (summary.stopped, summary.queries <= 3000) == ("queries", True)


def test_a_targeted_attack_on_a_surrogate_reaches_its_class():
    spec = "art:attack=ProjectedGradientDescent,max_iter=10,target=3,on=surrogate"
    summary = run(spec, LENET, surrogate=LENET, black_box=True, radius=6, samples=8)
    assert summary.mutators["art"]["target_rate"] > 0.5
    assert summary.queries < 100 < summary.surrogate_queries


def test_random_attacks_repeat_and_leave_the_global_generators_alone():
    def states():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    for corpus in "ab":
        np.random.seed(ord(corpus))
        before = states()
        run(
            ["art:attack=SaliencyMapMethod", "foolbox:attack=L2PGD,steps=9,rel_stepsize=0.3"],
            corpus=corpus,
            radius=6,
        )
        assert states() == before
    assert findings_of("a") == findings_of("b") != []


def test_an_endless_attack_stops_at_the_time_limit():
    spec = "foolbox:attack=L2CarliniWagnerAttack,steps=1e9,abort_early=false"
    summary = run(spec, time=0.3)
    assert (summary.stopped, summary.samples) == ("time", 0)


@pytest.mark.parametrize(
    ("spec", "settings", "phrase"),
    [
        ("art:attack=Deep", {}, "Did you mean DeepFool"),
        ("foolbox:attack=L2DeepFoolAttack,step=3", {}, "Did you mean steps"),
        ("art:attack=DeepFool,max_iter=-1", {}, "must be a positive integer"),
        ("art:attack=DeepFool,target=1", {}, "cannot aim"),
        ("foolbox:attack=LinfPGD", {}, "Pass --norm linf"),
        ("art:attack=DeepFool", {"black_box": True}, "--black-box forbids"),
        ("foolbox:attack=L2PGD,on=surrogate", {}, "--surrogate"),
    ],
)
def test_a_bad_attack_or_option_is_refused(spec, settings, phrase):
    with pytest.raises(fuzzcore.InputError, match=phrase):
        run(spec, **settings)


def test_a_missing_library_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "art", None)
    with pytest.raises(fuzzcore.InputError, match="pip install adversarial-robustness-toolbox"):
        run("art:attack=DeepFool")
