"""Foolbox's and ART's attacks as mutators."""

import random
import sys

import numpy as np
import pytest
import torch

import fuzzcore
from fuzzcore_plugins.loaders.onnx import OnnxFile
from support import DENSE, LENET, assert_valid, digits, findings_of, onnx_scores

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
