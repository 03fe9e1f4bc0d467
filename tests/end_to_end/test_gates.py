"""A gate passes only on evidence."""

import json
import re
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

import fuzzcore
from fuzzcore.corpus.storage.records import encode
from support import LENET, SEEDS, Around, digits, findings_of, overwrite, write

RADIUS = 0.04
BUDGETS = (3, 12, 40, 70, 150, 400)


class Planted(nn.Module):
    """The sign of the first value, but for a fault in a tenth of the balls of some seeds."""

    def __init__(self, seeds, bad, fault, scale, place, norm, random):
        super().__init__()
        self.layer, self.fault, self.scale, self.place = nn.ReLU(), fault, scale, place
        self.centres, self.order = torch.tensor(seeds[bad]), {"l2": 2, "linf": torch.inf}[norm]
        self.direction = torch.tensor(random.normal(size=seeds.shape[1]), dtype=torch.float32)
        points = torch.tensor(random.uniform(-1, 1, (200_000, seeds.shape[1]))).float()
        self.level = self.height(points[points.norm(self.order, 1) <= 1]).quantile(0.9)

    def height(self, offsets):
        along = offsets @ self.direction
        heights = {"edge": along, "slab": -along.abs(), "core": -offsets.norm(self.order, -1)}
        return heights[self.place]

    def forward(self, x):
        lead = 40 * (self.layer(x[:, :1]) - 0.5)
        scores = torch.cat([-lead, lead], 1)
        offsets = (x[:, None] - self.centres) / RADIUS
        sizes = offsets.norm(self.order, -1)
        is_bad = (sizes > 0) & (sizes < 1.01) & (self.height(offsets) >= self.level)
        faults = {
            "nan": torch.full_like(scores, torch.nan),
            "infinity": scores.where(scores < 0, torch.inf),
            "no score": torch.full_like(scores, -torch.inf),
            "thin": -1e-7 * scores,
            "wrong": -scores,
        }
        return self.scale * faults[self.fault].where(is_bad.any(1, keepdim=True), scores)


def rows(random, count, size):
    """Far from the boundary, from the bounds and from each other."""
    seeds = random.uniform(0.1, 0.9, (count, size)).astype(np.float32)
    labels = np.arange(count) % 2
    seeds[:, 0] = np.where(labels, 0.75, 0.25)
    seeds[:, 1] = np.linspace(0.05, 0.95, count)
    return seeds, labels


def as_function(module):
    return lambda x: module(torch.from_numpy(x)).detach().numpy()


def gate(model, seeds, name="c", **settings):
    settings = {"radius": RADIUS, "rng": 0, "fail_above": 0, **settings}
    summary = fuzzcore.run(model, seeds, corpus=name, **settings)
    assert fuzzcore.open(name).summary().gated(settings["fail_above"]).gate == summary.gate
    return summary.gate


def sound(count=20, size=4, scale=1.0):
    random = np.random.default_rng(0)
    seeds, labels = rows(random, count, size)
    return Planted(seeds, [], "nan", scale, "edge", "l2", random), (seeds, labels)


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
def test_a_robust_model_passes_with_a_fair_budget_and_not_before(is_function, scale):
    model, seeds = sound(scale=scale)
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
def test_other_searches_give_evidence_too(settings):
    model, seeds = sound()
    assert gate(model, seeds, queries=3000, **settings)["passed"]


@pytest.mark.slow
def test_workers_that_share_seeds_add_up_their_attempts():
    model, seeds = sound()
    assert gate(model, seeds, samples=20 * 60, preset="mul2", workers=2)["passed"]


def test_the_gate_does_not_steer_the_search():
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


def test_seeds_that_broke_late_count_twice_more():
    model, (seeds, labels) = sound()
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


class Rounding(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.weights, self.layer = torch.ones(size) / size, nn.ReLU()

    def forward(self, x):
        lead = self.layer((x * 255).round() / 255).flatten(1) @ self.weights - 0.5
        return torch.stack([-lead, lead], 1)


def test_steps_along_a_gradient_of_zero_are_no_attempt():
    labels = np.arange(4) % 2
    images = np.where(labels, 200, 50).astype(np.uint8).reshape(4, 1, 1).repeat(16, 1).repeat(16, 2)
    short = gate(Rounding(256), (images, labels), "short", queries=4 * 200)
    assert "4 had no real attempt" in short["reason"]
    assert gate(Rounding(256), (images, labels), "long", queries=4 * 600)["passed"]


def test_the_scale_of_the_scores_changes_no_finding():
    def found(scale, after=lambda y: y, **settings):
        model, name = Around(after=lambda y: scale * after(y)), f"c{len(tried)}"
        tried.append(name)
        settings = {"radius": 2, "queries": 3000, "max_seeds": 30, "rng": 1, **settings}
        summary = fuzzcore.run(model, SEEDS, corpus=name, **settings)
        assert summary.seeds_broken > 10
        return [(f.seed_index, f.outcome) for f in fuzzcore.open(name).findings()]

    tried = []
    # Powers of two round alike, so even the search's path must be the same.
    assert found(2.0**-17) == found(1) == found(2.0**17)
    shares = {"after": lambda y: y.softmax(1), "black_box": True, "radius": 4}
    assert len(found(2.0**-17, **shares)) == pytest.approx(len(found(1, **shares)), rel=0.2)


@pytest.mark.parametrize("scale", [1e-5, 1, 1e5])
def test_nor_in_a_regression_or_between_models(scale):
    model, (seeds, labels) = sound()
    values = {"task": "regression", "oracle": f"metamorphic:tolerance={0.035 * scale}"}
    summary = fuzzcore.run(
        lambda x: scale * x[:, 1:2], seeds, corpus="a", radius=RADIUS, samples=2000, rng=0, **values
    )
    assert summary.seeds_broken == 20

    def shifted(x):
        return scale * as_function(model)(x + np.float32([0.23, 0, 0, 0]))

    settings = {"radius": RADIUS, "samples": 2000, "rng": 0, "against": shifted}
    assert fuzzcore.run(model, (seeds, labels), corpus="b", **settings).seeds_broken == 10


@pytest.mark.parametrize("oracle", ["adjacency", "label", "metamorphic:tolerance=100"])
def test_nan_is_a_finding_whatever_the_oracle(cli, oracle):
    _, (seeds, labels) = sound()
    model = Planted(seeds, [3, 4], "nan", 1, "edge", "l2", np.random.default_rng(0))
    gate(model, (seeds, labels), queries=3000, oracle=oracle)
    findings = list(fuzzcore.open("c").findings())
    assert [(f.seed_index, f.predicted) for f in findings] == [(3, -1), (4, -1)]
    assert {f.symptom for f in findings} == {"the model returns NaN or infinity"}
    assert model(torch.tensor(np.stack([f.input for f in findings]))).isnan().all()
    assert fuzzcore.replay("c", model=model).still_failing == 2
    assert cli("report", "c", "-o", "r.html").code == cli("export", "c", "-o", "f").code == 0


def test_so_is_nan_in_a_regression_and_in_a_model_that_is_compared():
    good, (seeds, labels) = sound()
    bad = Planted(seeds, [3], "nan", 1, "edge", "l2", np.random.default_rng(0))
    values = {"task": "regression", "oracle": "metamorphic:tolerance=100"}
    assert "1 of 20 seeds" in gate(bad, seeds, "a", queries=3000, **values)["reason"]
    assert "1 of 20 seeds" in gate(good, (seeds, labels), "b", queries=3000, against=bad)["reason"]
    assert "--against returns NaN" in next(fuzzcore.open("b").findings()).symptom


@pytest.mark.parametrize("is_function", [False, True])
def test_minus_infinity_in_a_losing_class_is_no_finding(is_function):
    inner, seeds = sound()

    class Masked(nn.Module):
        def forward(self, x):
            return nn.functional.pad(inner(x), (0, 1), value=-torch.inf)

    assert gate(as_function(Masked()) if is_function else Masked(), seeds, queries=2000)["passed"]


def test_a_seed_with_an_infinite_score_is_skipped():
    model, (seeds, labels) = sound()

    def overflows(x):
        return np.where((x == seeds[0]).all(1)[:, None], [np.inf, 0], as_function(model)(x))

    assert fuzzcore.run(overflows, (seeds, labels), corpus="c", samples=10).seeds_skipped == 1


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
    model, (seeds, labels) = sound()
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
    """A linear model, and seeds that all lie about so far from its boundary."""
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
def test_scores_a_small_ball_or_a_transformation_can_pass(size, answer, settings):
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
    model, seeds = sound()
    assert gate(model, seeds, queries=2000)["passed"]
    running = replace(fuzzcore.open("c").summary(), stopped=None)
    overwrite("c", b"summary", encode(b"summary", running.record()))
    fuzzcore.pack("c", "c.pack")
    for name in ("c", "c.pack"):
        assert "was killed" in fuzzcore.open(name).summary().gated(0).gate["reason"]
    assert fuzzcore.resume("c", model=model, queries=100, fail_above=0).gate["passed"]


def test_the_command_exits_with_1_and_status_agrees(cli):
    np.savez("seeds.npz", **dict(zip("xy", sound()[1], strict=True)))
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
def test_one_useless_output_is_enough_however_few_the_seeds(count):
    seeds = rows(np.random.default_rng(0), count, 3)[0]
    labels = 10 * seeds[:, 1:] + np.random.default_rng(1).choice([-0.1, 0.1], (count, 2))
    settings = {"task": "regression", "queries": 5000, "radius": 1e-4}
    verdict = gate(lambda x: 10 * x[:, 1:] + [0, 500], (seeds, labels), **settings)
    assert "no better than a constant" in verdict["reason"]


def test_a_looser_limit_fixes_no_finding():
    seeds = rows(np.random.default_rng(0), 40, 3)[0]
    labelled = seeds, 10 * seeds[:, 1] + 0.05 * np.random.default_rng(1).normal(size=40)
    settings = {"task": "regression", "radius": RADIUS, "samples": 2000, "rng": 0}
    assert fuzzcore.run(lambda x: 10 * x[:, 1:2], labelled, corpus="c", **settings).findings > 30
    worse = fuzzcore.resume("c", model=lambda x: 10 * x[:, 1:2] + 2, new_model=True, samples=40)
    assert worse.fixed == 0


@pytest.mark.parametrize("limit", ["queries", "samples"])
def test_a_finished_campaign_gives_no_verdict_on_another_model(limit):
    model, seeds = sound()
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


def test_attempts_on_other_code_are_no_evidence():
    def edit(name, extra):
        source = f"def predict(x):\n    return (x[:, :1] - 0.5) * [-40, 40] {extra}\n"
        return f"{write(name, source)}:predict"

    seeds, settings = sound()[1], {"samples": 2000, "resume": True}
    assert gate(edit("a.py", ""), seeds, **settings)["passed"]
    fuzzcore.pack("c", "before.pack")
    assert not gate(edit("b.py", "# a comment"), seeds, **settings)["passed"]
    assert fuzzcore.resume("c", samples=2000, fail_above=0).gate["passed"]
    faulty = edit("c.py", "* (1 - 2 * (abs(x[:, :1] - 0.72) < 0.02))")
    assert not fuzzcore.resume("c", model=faulty, samples=20, fail_above=0).gate["passed"]
    assert not fuzzcore.merge(["before.pack", "c"], "both").gated(0).gate["passed"]
    assert fuzzcore.resume("c", samples=2000).seeds_broken == 10


def test_a_radius_that_rounds_random_mutants_away_can_still_pass():
    labels = np.arange(4) % 2
    images = np.where(labels, 200, 50).astype(np.uint8).reshape(4, 1, 1).repeat(32, 1).repeat(32, 2)
    model = as_function(Rounding(1024))
    assert gate(model, (images, labels), radius=3 / 255, queries=4 * 400)["passed"]


def test_a_scheduler_that_neglects_seeds_is_named():
    model, seeds = sound()
    summary = fuzzcore.run(model, seeds, corpus="c", radius=RADIUS, samples=100)
    assert "--scheduler" not in summary.gated(0).gate["reason"]
    assert "--scheduler promising" in replace(summary, samples=10**6).gated(0).gate["reason"]
