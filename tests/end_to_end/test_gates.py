"""A gate passes only if the campaign has enough evidence that the model is robust."""

import json
import re
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from planted_faults import RADIUS, Planted, as_function, gate, robust_model, rows
from torch import nn

import fuzzcore
from fuzzcore.corpus.storage.records import encode
from support import LENET, SEEDS, digits, findings_of, overwrite, write

BUDGETS = (3, 12, 40, 70, 150, 400)


@pytest.mark.parametrize("case", range(10))
def test_a_model_with_too_many_weak_seeds_never_passes(case):
    random = np.random.default_rng(case)
    fault = ["nan", "infinity", "no score", "thin", "wrong"][case % 5]
    place, norm = ["edge", "slab", "core"][case % 3], random.choice(["l2", "linf"])
    count, allowed = 20, random.integers(0, 5)
    seeds, labels = rows(random, count, random.integers(2, 7))
    bad = random.choice(count, allowed + 1, replace=False)
    model = Planted(seeds, bad, fault, random.choice([1e-5, 1, 1e3]), place, norm, random)
    model = as_function(model) if random.random() < 0.5 else model
    settings = {"norm": norm, "fail_above": allowed / count, "rng": case}
    for budget in BUDGETS:
        verdict = gate(
            model, (seeds, labels), f"c{budget}", queries=(budget + 2) * count, **settings
        )
        assert not verdict["passed"], (budget, verdict)
    assert verdict["reason"].startswith("inconclusive") == (fault == "thin")


@pytest.mark.parametrize("scale", [1e-5, 1])
@pytest.mark.parametrize("is_function", [False, True])
def test_a_robust_model_passes_only_once_the_budget_is_large_enough(is_function, scale):
    model, seeds = robust_model(scale=scale)
    model = as_function(model) if is_function else model
    short = gate(model, seeds, "short", queries=400)
    assert short["reason"].startswith("inconclusive")
    assert gate(model, seeds, "fair", queries=2000)["passed"]
    more, anew = map(int, re.findall(r"--queries (\d+)", short["reason"]))
    assert fuzzcore.resume("short", model=model, queries=more, fail_above=0).gate["passed"]
    assert gate(model, seeds, "anew", queries=anew)["passed"]


@pytest.mark.parametrize(
    "settings",
    [
        {"preset": "mul2"},
        {"mutator": "gradient"},
        {"mutator": "patch"},
        {"mutator": "foolbox:attack=L2PGD,steps=10"},
    ],
)
def test_a_robust_model_passes_under_other_presets_and_mutators(settings):
    model, seeds = robust_model()
    assert gate(model, seeds, queries=3000, **settings)["passed"]


@pytest.mark.slow
def test_workers_that_share_seeds_add_up_their_attempts():
    model, seeds = robust_model()
    assert gate(model, seeds, samples=20 * 60, preset="mul2", workers=2)["passed"]


def test_a_gate_does_not_change_the_findings():
    settings = {"radius": 1, "queries": 5000, "max_seeds": 50, "rng": 1}
    fuzzcore.run(LENET, SEEDS, corpus="gated", fail_above=0, **settings)
    fuzzcore.run(LENET, SEEDS, corpus="plain", **settings)
    assert findings_of("gated") == findings_of("plain") != []


def test_each_region_needs_its_own_attempts():
    x, y = (array[:4] for array in digits())
    mutators = ["sphere", "brightness:low=1/255,high=2/255"]
    settings = {"mutator": mutators, "radius": 0.1, "scheduler": "uniform"}
    assert not gate(LENET, (x, y), "short", samples=4 * 70, **settings)["passed"]
    assert gate(LENET, (x, y), "long", samples=20_000, **settings)["passed"]


def test_each_seed_that_broke_late_counts_as_three_against_the_gate():
    model, (seeds, labels) = robust_model()
    answered = []

    def decays(x):
        """Two seeds turn weak after 3,000 queries."""
        answered.append(len(x))
        sizes = np.abs(x[:, None] - seeds[:2]).max(2)
        is_weak = ((sizes > 0) & (sizes <= RADIUS)).any(1) & (sum(answered) > 3000)
        return as_function(model)(x) * np.where(is_weak, -1, 1)[:, None]

    settings = {"preset": "mul2", "batch_size": 16}
    gate(decays, (seeds, labels), queries=2900, **settings)
    late = fuzzcore.resume("c", queries=2000, model=decays)
    assert (late.seeds_broken, late.doubts["late"]) == (2, 2)
    assert late.gated(5 / 20).gate["reason"].startswith("inconclusive")
    assert late.gated(6 / 20).gate["passed"]
    assert fuzzcore.resume("c", queries=5000, model=decays, fail_above=2 / 20).gate["passed"]


class Flat(nn.Module):
    """A classifier whose gradients are all zero."""

    def __init__(self, size):
        super().__init__()
        self.weights, self.layer = torch.ones(size) / size, nn.ReLU()

    def forward(self, x):
        lead = self.layer(x.detach() + 0 * x).flatten(1) @ self.weights - 0.5
        return torch.stack([-lead, lead], 1)


def test_steps_along_a_gradient_of_zero_are_no_attempt():
    labels = np.arange(4) % 2
    images = np.where(labels, 200, 50).astype(np.uint8).reshape(4, 1, 1).repeat(16, 1).repeat(16, 2)
    short = gate(Flat(256), (images, labels), "short", queries=4 * 200)
    assert "4 had no real attempt" in short["reason"]
    assert gate(Flat(256), (images, labels), "long", queries=4 * 600)["passed"]


@pytest.mark.parametrize("force", [False, True])
@pytest.mark.parametrize("count", [2, 100])
def test_a_constant_model_is_refused(force, count):
    seeds, labels = rows(np.random.default_rng(0), count, 3)[0], np.arange(count) == 1
    model = nn.Linear(3, 2)
    model.bias.data[0] = 100
    for command in (partial(fuzzcore.verify, radius=0.01), partial(gate, queries=5000)):
        with pytest.raises(fuzzcore.InputError, match=f"all {count} seeds one class"):
            command(model, (seeds, labels.astype(int)), force=force)


@pytest.mark.parametrize("labelled", [False, True])
def test_seeds_of_one_class_are_inconclusive_until_an_input_gets_another(labelled):
    model, (seeds, labels) = robust_model()
    seeds, labels = seeds[labels == 0], labels[labels == 0]

    def verdict(name):
        given = (seeds, labels) if labelled else seeds
        return gate(model, given, name, queries=4000, fail_above=0.5)

    assert re.match("inconclusive.*every input the same class", verdict("far")["reason"])
    seeds[0, 0] = 0.49
    assert verdict("near")["passed"]


ANSWERS = {
    "scores": lambda lead: np.stack([-lead, lead], 1),
    "labels": lambda lead: (lead > 0).astype(int),
    "one-hot": lambda lead: np.eye(2, dtype=np.float32)[(lead > 0).astype(int)],
    "percentages": lambda lead: 100 * ANSWERS["one-hot"](lead),
    "smoothed": lambda lead: np.log(0.9 * ANSWERS["one-hot"](lead) + 0.05),
}


def at_a_distance(distance, size, answer):
    """Return a linear model, and seeds that all lie about `distance` from its boundary."""
    random, labels = np.random.default_rng(0), np.arange(40) % 2
    normal = random.choice([-1, 1], size) / size**0.5
    offsets = random.uniform(-0.2, 0.2, (40, size))
    distances = distance * random.uniform(0.9, 1.1, 40)
    offsets += np.outer(distances * (2 * labels - 1) - offsets @ normal, normal)
    seeds = (0.5 + offsets).astype(np.float32).reshape(40, 1, 2, -1)
    return lambda x: ANSWERS[answer]((x.reshape(len(x), -1) - 0.5) @ normal), (seeds, labels)


@pytest.mark.parametrize("answer", ["labels", "one-hot", "percentages", "smoothed"])
def test_labels_alone_are_no_evidence_in_a_large_ball(answer):
    model, seeds = at_a_distance(0.06, 400, answer)  # every seed can be broken
    for name in "ab":
        summary = fuzzcore.run(
            model, seeds, corpus=name, radius=0.1, queries=12_000, rng=1, fail_above=0.2
        )
        assert re.match("inconclusive.* get only a class.*logits", summary.gate["reason"])
    reason = fuzzcore.compare("ab", fail_if_worse=True).gate["reason"]
    assert re.match("inconclusive.*only a class", reason)


@pytest.mark.parametrize(
    ("size", "answer", "settings"),
    [
        (400, "scores", {"radius": 0.1}),
        (8, "labels", {"radius": 0.1}),
        (400, "labels", {"mutator": "brightness"}),
    ],
)
def test_a_gate_can_pass_with_scores_in_a_small_ball_or_on_a_transformation(size, answer, settings):
    model, seeds = at_a_distance(0.4, size, answer)
    summary = fuzzcore.run(model, seeds, corpus="c", queries=12_000, fail_above=0.2, **settings)
    assert summary.gate["passed"]


def test_a_regression_that_ignores_its_input_never_passes():
    seeds = rows(np.random.default_rng(0), 40, 3)[0]
    settings = {"task": "regression", "queries": 5000, "fail_above": 0.2}
    flat = gate(
        lambda x: 0 * x[:, :1] + 3, seeds, "a", oracle="metamorphic:tolerance=1", **settings
    )
    assert "every input the same output" in flat["reason"]
    labelled = seeds, 10 * seeds[:, 1] + np.random.default_rng(1).normal(size=40)
    useless = gate(lambda x: 5 + 1e-3 * x[:, 2:], labelled, "b", **settings)
    assert "no better than a constant" in useless["reason"]
    assert gate(lambda x: 10 * x[:, 1:2], labelled, "c", **settings)["passed"]


def test_a_killed_campaign_and_its_pack_are_inconclusive_until_it_is_resumed():
    model, seeds = robust_model()
    assert gate(model, seeds, queries=2000)["passed"]
    running = replace(fuzzcore.open("c").summary(), stopped=None)
    overwrite("c", b"summary", encode(b"summary", running.record()))
    fuzzcore.pack("c", "c.pack")
    for name in ("c", "c.pack"):
        assert "was killed" in fuzzcore.open(name).summary().gated(0).gate["reason"]
    assert fuzzcore.resume("c", model=model, queries=100, fail_above=0).gate["passed"]


def test_an_inconclusive_gate_exits_with_1_from_both_run_and_status(cli):
    np.savez("seeds.npz", **dict(zip("xy", robust_model()[1], strict=True)))
    write("net.py", "def predict(x):\n    return (x[:, :1] - 0.5) * [-40, 40]\n")
    flags = "--fail-above", "10%", "--json"
    ran = cli("run", "net.py:predict", "seeds.npz", "-o", "c", "--samples", 200, *flags)
    status = cli("status", "c", *flags)
    assert (ran.code, status.code) == (1, 1)
    assert json.loads(ran.out)["gate"] == json.loads(status.out)["gate"]
    assert json.loads(ran.out)["gate"]["reason"].startswith("inconclusive")
    assert cli("resume", "c", "--samples", 2000, *flags).code == 0
    assert cli("status", "c", *flags).code == 0


@pytest.mark.parametrize("count", [1, 5, 40])
def test_one_output_no_better_than_a_constant_keeps_a_gate_from_passing(count):
    seeds = rows(np.random.default_rng(0), count, 3)[0]
    labels = 10 * seeds[:, 1:] + np.random.default_rng(1).choice([-0.1, 0.1], (count, 2))
    settings = {"task": "regression", "queries": 5000, "radius": 1e-4}
    verdict = gate(lambda x: 10 * x[:, 1:] + [0, 500], (seeds, labels), **settings)
    assert "no better than a constant" in verdict["reason"]


def test_a_new_model_with_larger_errors_fixes_no_finding_by_its_looser_limit():
    seeds = rows(np.random.default_rng(0), 40, 3)[0]
    labelled = seeds, 10 * seeds[:, 1] + 0.05 * np.random.default_rng(1).normal(size=40)
    settings = {"task": "regression", "radius": RADIUS, "samples": 2000, "rng": 0}
    assert fuzzcore.run(lambda x: 10 * x[:, 1:2], labelled, corpus="c", **settings).findings > 30
    worse = fuzzcore.resume("c", model=lambda x: 10 * x[:, 1:2] + 2, new_model=True, samples=40)
    assert worse.fixed == 0


@pytest.mark.parametrize("limit", ["queries", "samples"])
def test_a_finished_campaign_gives_no_verdict_on_another_model(limit):
    model, seeds = robust_model()
    function, settings = as_function(model), {limit: 2000, "resume": True}
    assert gate(function, seeds, **settings)["passed"]
    queries = fuzzcore.open("c").summary().queries
    assert gate(function, seeds, **settings)["passed"]
    assert fuzzcore.open("c").summary().queries == queries
    model.scale = 0.5
    with pytest.raises(fuzzcore.InputError, match="answers differently"):
        gate(function, seeds, **settings)
    if limit == "queries":
        with pytest.raises(fuzzcore.InputError, match="none are left for the new model"):
            gate(function, seeds, new_model=True, **settings)
    else:
        assert "never tried" in gate(function, seeds, new_model=True, **settings)["reason"]


def test_attempts_made_before_the_model_was_edited_do_not_count():
    def edit(name, extra):
        source = f"def predict(x):\n    return (x[:, :1] - 0.5) * [-40, 40] {extra}\n"
        return f"{write(name, source)}:predict"

    seeds, settings = robust_model()[1], {"samples": 2000, "resume": True}
    assert gate(edit("a.py", ""), seeds, **settings)["passed"]
    fuzzcore.pack("c", "before.pack")
    assert not gate(edit("b.py", "# a comment"), seeds, **settings)["passed"]
    assert fuzzcore.resume("c", samples=2000, fail_above=0).gate["passed"]
    faulty = edit("c.py", "* (1 - 2 * (abs(x[:, :1] - 0.72) < 0.02))")
    assert not fuzzcore.resume("c", model=faulty, samples=20, fail_above=0).gate["passed"]
    assert not fuzzcore.merge(["before.pack", "c"], "both").gated(0).gate["passed"]
    assert fuzzcore.resume("c", samples=2000).seeds_broken == 10


def test_a_gate_can_pass_where_random_mutants_round_back_to_their_seeds():
    labels = np.arange(4) % 2
    images = np.where(labels, 200, 50).astype(np.uint8).reshape(4, 1, 1).repeat(32, 1).repeat(32, 2)
    model = as_function(Flat(1024))
    assert gate(model, (images, labels), radius=3 / 255, queries=4 * 400)["passed"]


def test_the_gate_suggests_a_scheduler_if_a_long_campaign_left_seeds_untried():
    model, seeds = robust_model()
    summary = fuzzcore.run(model, seeds, corpus="c", radius=RADIUS, samples=100)
    assert "--scheduler" not in summary.gated(0).gate["reason"]
    assert "--scheduler promising" in replace(summary, samples=10**6).gated(0).gate["reason"]


def linear_model(size, least_distance):
    """Return a linear model of 8-bit inputs, with 20 seeds this far from failing in L2."""
    rng, model = np.random.default_rng(0), nn.Sequential(nn.Flatten(), nn.Linear(size**2, 2))
    weights, labels = rng.choice([-1, 1], size**2) / size, np.arange(20) % 2
    model[1].weight.data = torch.tensor(np.stack([-weights, weights]), dtype=torch.float32)
    model[1].bias.data = -model[1].weight.data.sum(1) / 2
    x = rng.uniform(0.3, 0.7, (20, size**2))
    x += np.outer((2 * labels - 1) * least_distance - (x - 0.5) @ weights, weights)
    return model, ((x * 255).round().astype(np.uint8).reshape(-1, size, size), labels)


@pytest.mark.parametrize("task", ["classification", "regression"])
@pytest.mark.parametrize(("norm", "radius"), [("l2", 1), ("linf", 1 / 40)])
def test_a_search_by_scores_that_is_only_slow_passes_no_gate(norm, radius, task):
    settings = {"norm": norm, "radius": radius, "queries": 4000, "black_box": True, "rng": 1}
    for least_distance, passes in ((0.8, False), (4, True)):
        model, seeds = linear_model(40, least_distance)
        if task == "regression":
            settings |= {"task": task, "oracle": f"metamorphic:tolerance={least_distance}"}
            seeds = seeds[0]
        summary = fuzzcore.run(model, seeds, corpus=str(passes), fail_above=0.5, **settings)
        assert summary.seeds_broken == summary.doubts["unsearched"] == 0
        assert summary.gate["passed"] == passes
        assert fuzzcore.open(str(passes)).summary().doubts == summary.doubts


class WithHiddenPart(nn.Module):
    def __init__(self, model, combine):
        super().__init__()
        self.model, self.combine = model, combine

    def forward(self, x):
        return self.combine(self.model(x), x.flatten(1)[:, :2])


@pytest.mark.parametrize(
    "combine",
    [
        lambda y, junk: y.detach() + junk / 10,
        lambda y, junk: torch.from_numpy(y.detach().numpy()) + junk / 10,
        lambda y, junk: 10 * nn.functional.one_hot(y.argmax(1), 2) + junk,
        lambda y, junk: 10 * nn.functional.one_hot(y.argmax(1), 2) + junk.detach(),
    ],
)
def test_scores_or_gradients_that_hide_the_deciding_part_pass_no_gate(combine):
    model, seeds = linear_model(24, 0.7)
    settings = {"radius": 1, "rng": 1, "fail_above": 0.5}
    for queries in (3000, 16_000):
        hiding = WithHiddenPart(model, combine)
        summary = fuzzcore.run(hiding, seeds, corpus=str(queries), queries=queries, **settings)
        assert not summary.gate["passed"]


def test_a_robust_model_with_a_detached_part_passes_once_samples_have_searched_it():
    model, seeds = linear_model(12, 2)
    model = WithHiddenPart(model, lambda y, junk: y.detach() + junk / 10)
    settings = {"radius": 0.5, "rng": 1, "fail_above": 0}
    short = fuzzcore.run(model, seeds, corpus="c", queries=2500, **settings)
    assert "had no real attempt" in short.gate["reason"]
    assert fuzzcore.resume("c", model=model, queries=8000, fail_above=0).gate["passed"]


def test_an_edit_that_detaches_a_branch_is_noticed_on_resuming():
    source = """import torch
class Net(torch.nn.Module):
    def forward(self, x):
        lead = 10 * (x.flatten(1).mean(1) - 0.5).clone() + x[:, 0, 0, 0] / 100
        return torch.stack([-lead, lead], 1)
"""
    images = np.array([60, 90, 170, 200], np.uint8).reshape(4, 1, 1).repeat(24, 1).repeat(24, 2)
    np.save("x.npy", images)
    write("net.py", source)
    settings = {"queries": 600, "fail_above": 0}
    assert fuzzcore.run("net.py:Net", "x.npy", corpus="c", radius=0.3, **settings).gate["passed"]
    write("net.py", source.replace("clone", "detach"))
    assert "had no real attempt" in fuzzcore.resume("c", **settings).gate["reason"]


def test_a_seed_whose_failures_are_all_excused_is_not_within_reach():
    model, x = nn.Linear(1, 2), np.array([[0.4], [0.61]], np.float32)
    model.weight.data, model.bias.data = torch.tensor([[-1.0], [1]]), torch.tensor([0.505, -0.505])
    summary = fuzzcore.run(model, x, corpus="c", radius=0.2, queries=600, rng=1, fail_above=0)
    assert summary.abstained > 0
    assert summary.gate["passed"]


def with_steep_output(outputs):
    """Return a linear model and its seeds. Its last output is low, but the nearest in distance."""
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Flatten(), nn.Linear(400, outputs)), 0.4 + torch.rand(30, 400) / 5
    weights = torch.randn(outputs, 400) / 20
    # The seeds do not vary in this direction. It is dense, so the bounds do not cut a step short.
    steep = torch.randn(370) @ torch.linalg.svd(x - 0.5).Vh[30:]
    weights[-1] = 40 * steep / steep.norm()
    model[1].weight.data, model[1].bias.data = weights, -weights.sum(1) / 2
    model[1].bias.data[0] += 4
    model[1].bias.data[-1] -= 20
    return model, x.view(-1, 1, 20, 20)


@pytest.mark.parametrize("classes", [3, 40])
def test_a_class_that_is_far_in_score_and_near_in_distance_is_searched(classes):
    model, x = with_steep_output(classes)
    settings = {"radius": 1, "queries": 4500, "rng": 1, "task": "classification"}
    summary = fuzzcore.run(model, x, corpus="c", **settings)
    assert summary.median_least_distance == pytest.approx(24 / 40, rel=0.05)
    by_scores = fuzzcore.run(model, x, corpus="scores", black_box=True, **settings)
    assert by_scores.seeds_broken + by_scores.doubts["within_reach"] > 25


def test_a_steep_output_becomes_a_goal_of_every_seed():
    model, x = with_steep_output(30)
    settings = {"task": "regression", "oracle": "metamorphic:tolerance=6", "radius": 0.2, "rng": 1}
    assert fuzzcore.run(model, x, corpus="c", queries=6000, **settings).seeds_broken == 30


def test_in_l0_a_search_by_scores_passes_no_gate_before_it_could_try_each_value():
    model, seeds = linear_model(24, 2)
    settings = {"norm": "l0", "radius": 1, "black_box": True, "rng": 1, "fail_above": 0.5}
    assert not fuzzcore.run(model, seeds, corpus="c", queries=6000, **settings).gate["passed"]
    assert fuzzcore.resume("c", model=model, queries=40_000, fail_above=0.5).gate["passed"]
