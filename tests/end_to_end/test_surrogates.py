"""Campaigns with a surrogate."""

import signal
from collections import Counter

import numpy as np
import pytest
import scipy.ndimage
import torch
from torch import nn

import fuzzcore
from fuzzcore_corpora import DIGITS
from support import (
    DENSE,
    LENET,
    Around,
    assert_valid,
    counts_of,
    digits,
    findings_of,
    finish,
    offering,
    onnx_scores,
    process,
    write,
)

STRIDED = DIGITS / "strided.onnx"
X, Y = (part[:50] for part in digits())
SETTINGS = {"preset": "taefuzz", "surrogate": STRIDED, "radius": 0.25, "rng": 1}


def run(model=LENET, seeds=(X, Y), corpus="c", **settings):
    return fuzzcore.run(model, seeds, corpus=corpus, **SETTINGS | settings)


def exported(corpus="c"):
    """Return the findings' inputs, seeds, labels, predictions and seed indices, as arrays."""
    findings = list(fuzzcore.open(corpus).findings())
    assert findings
    names = ("input", "seed", "label", "predicted", "seed_index")
    return (np.array([getattr(f, name) for f in findings]) for name in names)


def test_the_taefuzz_preset_gives_valid_findings_from_the_command_line(cli):
    np.savez("s.npz", x=X, y=Y)
    flags = "--preset", "taefuzz", "--radius", 0.25, "--samples", 5, "--surrogate", STRIDED
    summary = cli("run", LENET, "s.npz", "-o", "c", *flags, "--json").json
    rmi = summary["mutators"]["rmi"]
    assert summary["surrogate_queries"] == 5 * 600
    assert summary["queries"] < 2 * len(X) + 60  # The seeds run twice, and the checks need a few.
    assert rmi["success_rate"] == rmi["seeds_broken"] / 5 > 0
    assert (summary["norm"], rmi["target_rate"]) == ("linf", None)
    inputs, seeds, labels, predicted, _ = exported()
    assert_valid(inputs, seeds, "linf", 0.25)
    assert (onnx_scores(LENET, inputs).argmax(1) == predicted).all()
    assert (predicted != labels).all()


def test_a_target_with_bare_labels_keeps_its_coverage():
    scores = run(mutator="mi", samples=40, corpus="scores")
    bare = run(Around(LENET, after=lambda y: y.argmax(1)), mutator="mi", samples=40)
    assert findings_of("c") == findings_of("scores") != []
    assert 0 < bare.coverage["nc"]["covered"] < bare.coverage["nc"]["total"]
    assert bare.queries > scores.queries + bare.findings - 1  # each was run again


def test_a_bare_label_is_stored_only_if_it_repeats_in_a_batch_of_one():
    def labels(scores):
        return scores.argmax(1) if len(scores) > 1 else torch.tensor([0])

    zeros = digits()[0][digits()[1] == 0][:20], np.zeros(20, int)
    summary = run(Around(LENET, after=labels), zeros, mutator="mi", radius=0.5, samples=20)
    assert summary.failures > 0 == summary.findings


def test_a_bare_label_beyond_those_of_the_seeds_is_a_finding():
    few, bare = (X[Y < 2], Y[Y < 2]), Around(LENET, after=lambda y: y.argmax(1))
    summary = fuzzcore.run(bare, few, corpus="c", radius=11, samples=1500, rng=1)
    inputs, _, _, predicted, _ = exported()
    assert summary.classes > predicted.max() > 1
    assert (onnx_scores(LENET, inputs).argmax(1) == predicted).all()


def test_a_surrogate_has_its_own_preprocessing_and_size(cli):
    write(
        "odd.py",
        f"""
        import torch
        from fuzzcore_plugins.loaders.onnx import OnnxFile

        class Odd(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.inner = OnnxFile().load({str(STRIDED)!r}).module

            def forward(self, x):
                assert x.shape[1:] == (1, 56, 56)
                return self.inner(torch.nn.functional.avg_pool2d(x, 2) * 0.1 + 3).softmax(1)
        """,
    )
    np.savez("s.npz", x=X, y=Y)
    flags = "--preset", "taefuzz", "--mutator", "mi", "--radius", 0.25, "--samples", 40, "--json"
    surrogate = "odd.py:Odd,mean=3,std=0.1,size=56"
    result = cli("run", LENET, "s.npz", "-o", "c", "--surrogate", surrogate, "--black-box", *flags)
    assert "warning" not in result.err
    assert result.json["seeds_broken"] > 15
    assert cli("resume", "c", "--samples", 5, "--json").json["samples"] == 45


@pytest.mark.parametrize("spec", ["mi:npc=true", "rmi:neighbours=1,steps=4,npc=true,target=3"])
@pytest.mark.parametrize(("norm", "radius"), [("linf", 0.6), ("l2", 6)])
def test_npc_keeps_every_pixel_within_the_range_of_its_neighbours(spec, norm, radius):
    seen = []

    class Spy(fuzzcore.Oracle):
        def judge(self, trial):
            seen.append(torch.stack([trial.inputs, trial.seeds]))
            return fuzzcore.Verdict(trial.distances < 0)

    plugin = offering(oracles={"spy": Spy})
    run(mutator=spec, norm=norm, radius=radius, oracle="spy", plugin=plugin, samples=70)
    inputs, seeds = (torch.cat(seen, 1) * 255).round().numpy()
    assert (inputs >= scipy.ndimage.minimum_filter(seeds, (1, 1, 3, 3), mode="nearest")).all()
    assert (inputs <= scipy.ndimage.maximum_filter(seeds, (1, 1, 3, 3), mode="nearest")).all()
    assert (inputs != seeds).mean() > 0.15


def test_each_seed_is_aimed_at_its_own_target():
    np.savez("s.npz", x=X, y=Y, target=(Y + 3) % 10)
    settings = {"mutator": "mi:target=own", "surrogate": LENET, "radius": 0.3}
    run(seeds="s.npz", samples=20, **settings)
    summary = fuzzcore.resume("c", samples=fuzzcore.open("c").summary().seeds - 20)
    _, _, labels, predicted, _ = exported()
    hits = (predicted == (labels + 3) % 10).sum()
    assert summary.mutators["mi"]["target_rate"] == hits / summary.seeds > 0.5
    assert all(
        f.steps == f"aimed at class {(f.label + 3) % 10}" for f in fuzzcore.open("c").findings()
    )


def test_seeds_that_already_have_the_target_class_are_not_tried():
    summary = run(mutator="mi:target=4,steps=3", samples=100)
    assert summary.seeds_tried == summary.seeds - (Y == 4).sum()


@pytest.mark.parametrize("scheduler", ["uniform", "promising"])
def test_every_seed_is_visited_once_before_any_twice(scheduler):
    visits = {"fgsm": [], "rmi": []}

    class Spy(fuzzcore.Oracle):
        def judge(self, trial):
            if trial.notes.shape[1]:
                visits["rmi"] += trial.seed_ids.tolist()
            else:
                visits["fgsm"] += trial.seed_ids.tolist()
            return fuzzcore.Verdict(trial.distances < 0)

    plugin, mutators = (
        offering(oracles={"spy": Spy}),
        ["fgsm", "rmi:steps=1,neighbours=1,target=random"],
    )
    settings = {"mutator": mutators, "oracle": "spy", "plugin": plugin, "scheduler": scheduler}
    seeds = run(samples=23, coverage="margin", **settings).seeds
    for _ in range(3):
        fuzzcore.resume("c", samples=431, plugin=plugin)
    for order in visits.values():
        assert len(order) > 2 * seeds
        for end in range(1, len(order)):
            counts = Counter(order[:end])
            assert max(counts.values()) <= 1 + (end - 1) // seeds


def test_a_later_round_does_not_repeat_the_first():
    first = run(mutator="mi", samples=49, corpus="first")
    assert run(mutator="mi", samples=10 * 49).findings > first.findings


def test_a_surrogate_adds_transfer_to_the_guided_search_and_breaks_more_seeds():
    settings = {"corpus": "alone", "black_box": True, "radius": 3, "queries": 1500, "rng": 1}
    alone = fuzzcore.run(LENET, (X, Y), **settings)
    helped = fuzzcore.run(LENET, (X, Y), surrogate=STRIDED, **settings | {"corpus": "c"})
    assert helped.mutators.keys() - alone.mutators.keys() == {"transfer"}
    assert helped.seeds_broken > 1.5 * alone.seeds_broken


def test_a_transfer_attack_moves_the_output_of_a_regression_up_and_down():
    model = nn.Linear(4, 1)
    x = np.random.default_rng(0).uniform(0, 9, (6, 4))
    oracle, settings = "metamorphic:tolerance=0.01", {"task": "regression", "samples": 12}
    assert run(model, x, surrogate=model, mutator="mi", oracle=oracle, **settings).findings == 12


def test_cheap_mutators_get_turns_before_an_expensive_sample():
    order = []
    slow = Around(STRIDED, before=lambda x: order.append("surrogate") or x)
    target = Around(LENET, before=lambda x: order.extend(["target"] * len(x)) or x)
    summary = run(target, surrogate=slow, mutator=["rmi:neighbours=60", "sphere"], samples=15_000)
    assert summary.mutators["rmi"]["samples"] > 0
    last_check = len(order) - 1 - order[::-1].index("surrogate")
    assert order[:last_check].count("target") > 2000


SLOW = f"""
import time, pathlib, torch
from fuzzcore_plugins.loaders.onnx import OnnxFile

class Slow(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = OnnxFile().load({str(STRIDED)!r}).module

    def forward(self, x):
        time.sleep(0.02 * pathlib.Path("slow").exists())
        return self.inner(x)
"""


@pytest.mark.slow
def test_a_slow_sample_shows_progress_stops_on_ctrl_c_and_is_redone_on_resume():
    write("slow.py", SLOW)
    np.savez("s.npz", x=X[:4], y=Y[:4])
    settings = {
        "seeds": "s.npz",
        "surrogate": "slow.py:Slow",
        "batch_size": 1,
        "mutator": "rmi:steps=5",
    }
    run(corpus="whole", samples=2, **settings)
    write("slow", "")
    flags = "--preset", "taefuzz", "--radius", 0.25, "--rng", 1, "--batch-size", 1, "--samples", 2
    flags += "--surrogate", "slow.py:Slow", "--mutator", "rmi:steps=5"
    with process("run", LENET, "s.npz", "-o", "c", *flags) as child:
        while child.poll() is None:
            line = child.stdout.readline()
            if "passes on surrogates" in line:
                break
        assert "0 samples" in line
        child.send_signal(signal.SIGINT)
        assert finish(child).code == 130
    stopped = fuzzcore.open("c").summary()
    assert stopped.samples == 0 < stopped.surrogate_queries < 300
    write("slow", "").unlink()
    fuzzcore.resume("c")
    assert (findings_of("c"), counts_of("c")) == (findings_of("whole"), counts_of("whole"))
    assert findings_of("c")


def test_a_slow_sample_stops_at_the_time_limit(cli):
    write("slow.py", SLOW)
    write("slow", "")
    summary = run(seeds=(X[:2], Y[:2]), surrogate="slow.py:Slow", batch_size=1, time=0.1)
    assert (summary.stopped, summary.samples) == ("time", 0)
    assert 0 < summary.surrogate_queries <= 6
    assert "No sample was finished" in cli("status", "c").out


@pytest.mark.parametrize(
    ("surrogate", "phrase"),
    [
        (lambda: Around(STRIDED, after=lambda y: y[:, :7]), "has 7 classes, and the target 10"),
        (lambda: Around(STRIDED, before=lambda x: x.detach() + 0 * x), "are zero on all 8"),
        (lambda: Around(STRIDED, after=lambda y: y + (0 * y).sqrt()), "are NaN or infinite"),
        (lambda: Around(STRIDED, after=lambda y: y * torch.nan), "are NaN or infinite"),
        (lambda: Around(STRIDED, after=lambda y: y.detach()), "gives no gradients"),
        (lambda: Around(STRIDED, after=lambda y: y.argmax(1)), "it returns bare labels"),
        (lambda: lambda x: np.ones((len(x), 10)), "it is a black box"),
    ],
)
def test_a_surrogate_with_other_classes_or_no_usable_gradients_is_refused(
    surrogate, phrase, tmp_path
):
    with pytest.raises(fuzzcore.InputError, match=phrase):
        run(surrogate=surrogate(), samples=1)
    assert not (tmp_path / "c").exists()


def test_a_surrogate_with_its_classes_in_another_order_gets_a_warning(caplog):
    run(surrogate=Around(STRIDED, after=lambda y: y.roll(1, 1)), mutator="fgsm", samples=1)
    assert "classes must be the target's, in the same order" in caplog.text


def test_gradients_that_are_nan_for_some_seeds_never_reach_the_corpus(caplog):
    def poisoned(x):
        is_dim = x.flatten(1).mean(1).view(-1, 1, 1, 1) < 0.13
        return x + 0 * (x - x.detach() + ~is_dim).sqrt()

    summary = run(surrogate=Around(STRIDED, before=poisoned), mutator="mi", samples=100)
    assert summary.rejected > 0
    assert caplog.text.count("are NaN or infinite") == 1
    inputs, seeds, *_ = exported()
    assert_valid(inputs, seeds, "linf", 0.25)


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        (("--preset", "taefuzz"), "Name a model with the same classes with --surrogate"),
        (("--preset", "mul2", "--surrogate", DENSE), "--surrogate would have no effect"),
        (("--mutator", "mi:target=10", "--surrogate", DENSE), "the last is 9"),
        (("--mutator", "mi:target=own", "--surrogate", DENSE), "Add a column 'target'"),
        (("--mutator", "mi:patch=true", "--surrogate", DENSE), "--norm linf"),
        (("--mutator", "mi:tmi=4", "--surrogate", DENSE), "odd number"),
    ],
)
def test_wrong_flags_for_a_transfer_attack_are_refused(refused, flags, phrase):
    np.savez("s.npz", x=X, y=Y)
    refused(["run", LENET, "s.npz", "-o", "c", *flags], phrase)
