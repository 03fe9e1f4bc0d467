"""The default search's three aims, its start-up, and its ways round missing gradients."""

import json
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

import fuzzcore
from fuzzcore_plugins import fuzzcore_mutators
from fuzzcore_plugins.loaders.onnx import OnnxFile
from support import LENET, RUN, assert_valid, digits, findings_of, onnx_scores, setup_for, write


class Before(nn.Module):
    """The demo's LeNet after a function of its input. It notes the size of each batch."""

    def __init__(self, before=lambda x: x):
        super().__init__()
        self.network, self.before, self.rows = OnnxFile().load(str(LENET)).module, before, []

    def forward(self, x):
        self.rows.append(len(x))
        return self.network(self.before(x))


def run(model=LENET, corpus="c", **settings):
    defaults = {"radius": 4, "max_seeds": 30, "queries": 2400, "rng": 1}
    return fuzzcore.run(model, digits(), corpus=corpus, **defaults | settings)


def least_distances(corpus, seeds):
    least = {}
    for finding in fuzzcore.open(corpus).findings():
        if finding.region == "ball" and not finding.dismissed:
            least[finding.seed_index] = min(finding.distance, least.get(finding.seed_index, np.inf))
    return [*least.values(), *[np.inf] * (seeds - len(least))]


def test_the_median_least_distance_is_near_that_of_foolbox_ddn_at_equal_queries():
    foolbox = pytest.importorskip("foolbox")
    summary = run(queries=3000)
    x, y = (torch.from_numpy(each) for each in digits())
    rows = sorted({finding.seed_index for finding in fuzzcore.open("c").findings()})
    assert len(rows) == summary.seeds
    x, y = x[rows].view(-1, 1, 28, 28) / 255, y[rows].long()
    attacked = foolbox.attacks.DDNAttack(steps=100).run(
        foolbox.PyTorchModel(Before().eval(), (0, 1), device="cpu"), x, y
    )
    assert summary.median_least_distance < 1.1 * np.median((attacked - x).flatten(1).norm(dim=1))
    assert summary.findings > 1.5 * summary.seeds


def test_the_median_follows_the_findings_through_minimize_and_dismiss(cli):
    def check():
        summary = fuzzcore.open("c").summary()
        expected = np.median(least_distances("c", summary.seeds))
        assert summary.median_least_distance == (None if np.isinf(expected) else expected)
        return summary.median_least_distance

    cli(*RUN, "--radius", 14, "--oracle", "label", "--max-seeds", 10, "--samples", 3000)
    before = check()
    assert f"{before:.4g} (median)" in cli("status", "c").out
    fuzzcore.minimize("c")
    assert check() < before / 2
    fuzzcore.dismiss("c", [f.id for f in fuzzcore.open("c").findings() if f.seed_index < 5])
    assert check() is None


def test_a_seed_that_cannot_break_gets_a_falling_share_and_the_later_aims_go_on():
    class Model(nn.Linear):
        def forward(self, x):
            seen.append(x[:, 0].detach() > 0.5)
            return super().forward(x[:, 1:]) + 1e3 * (x[:, :1] > 0.5) * torch.eye(5)[0]

    torch.manual_seed(0)
    seen, x = [], 0.3 + 0.4 * torch.rand(10, 21)
    x[:, 0] = (torch.arange(10) == 0).float()
    model, settings = Model(20, 5), {"radius": 0.45, "rng": 1, "oracle": "label"}
    model.bias.data = -model.weight.data.sum(1) / 2
    short = fuzzcore.run(model, x, corpus="short", queries=600, **settings)
    assert short.seeds_broken == 9 < short.findings
    seen.clear()
    fuzzcore.run(model, x, corpus="long", queries=40_000, **settings)
    is_resisting = torch.cat(seen).float()
    assert is_resisting[:1000].mean() > 1.3 * is_resisting[-20_000:].mean() > 0


def test_few_queries_break_every_photo_sized_seed_at_a_small_distance():
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 4, 8, 8), nn.ReLU(), nn.Flatten(), nn.Linear(4 * 28 * 28, 100)
    x = np.random.default_rng(0).integers(0, 256, (12, 224, 224, 3), np.uint8)
    summary = fuzzcore.run(nn.Sequential(*layers), x, corpus="c", queries=15 * 12, rng=1)
    assert summary.seeds_broken == 12
    assert summary.median_least_distance < summary.radius / 10


@pytest.mark.parametrize("black_box", [False, True])
def test_the_start_up_runs_each_seed_once(black_box):
    summary = run(model := Before(), max_seeds=100, samples=1, radius=1, black_box=black_box)
    assert summary.queries == sum(model.rows) < 100 + 30


def test_neuron_coverage_takes_in_the_seeds_once_the_search_has_paid_for_that():
    of_seeds = fuzzcore.coverage(LENET, digits(), max_seeds=100, coverage="nc").coverage["nc"]
    settings = {"max_seeds": 100, "radius": 0.01, "queries": None}
    assert run(samples=1, **settings).coverage["nc"]["covered"] < of_seeds["covered"]
    assert fuzzcore.resume("c", queries=4000).coverage["nc"]["covered"] >= of_seeds["covered"]


def quantised(x):
    return (x * 255).round().to(torch.uint8).permute(0, 1, 3, 2).float().mT / 255


@pytest.mark.parametrize(
    "before",
    [
        lambda x: (x * 255).round() / 255,
        lambda x: (x * 255 + 0.5).floor_() / 255,
        lambda x: (x * 255 + 0.5) // 1 / 255,
        lambda x: (x * 255 + 0.5).long() / 255,
        lambda x: ((x * 1020 + 2).int() >> 2) / 255,
        quantised,
        "script",
    ],
)
@pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated")
def test_a_model_that_rounds_to_8_bits_breaks_like_the_same_model_without_that(before):
    if before == "script":
        before = torch.jit.trace(lambda x: (x * 255).round() / 255, torch.rand(2, 1, 28, 28))
    plain, rounding = run(Before(), "plain"), run(Before(before))
    assert rounding.seeds_broken == plain.seeds_broken
    assert rounding.median_least_distance == pytest.approx(plain.median_least_distance, rel=0.03)


@pytest.mark.parametrize(
    "before",
    [
        lambda x: (x > 0.5).float(),
        lambda x: torch.where(x > 0.5, 1.0, 0.0),
        lambda x: ((x - 0.5).sign() + 1) / 2,
        lambda x: x - x % 0.25,
    ],
)
def test_gradients_pass_through_a_threshold_if_there_are_none_otherwise(before):
    summary = run(Before(before), mutator="gradient", norm="l0", radius=30)
    assert summary.seeds_broken > 0.8 * summary.seeds


@pytest.mark.parametrize(
    "before",
    [
        torch.relu,
        torch.abs,
        nn.Hardtanh(0, 1),
        lambda x: x * (x > 0.02),
        lambda x: torch.where(x > 0.02, x, 0),
        lambda x: x.masked_fill(x < 0.02, 0),
        "script",
    ],
)
@pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated")
def test_a_black_background_without_a_gradient_does_not_make_a_model_look_robust(before):
    if before == "script":
        before = torch.jit.trace(nn.ReLU(), torch.rand(2, 1, 28, 28))
    plain, cutting = run(Before(), "plain"), run(Before(before), queries=2700)
    assert cutting.median_least_distance == pytest.approx(plain.median_least_distance, rel=0.04)


def test_a_mask_that_hides_every_black_pixel_is_no_dead_zone():
    x, y = digits()
    x, mask = x.clip(min=1), torch.ones(28, 28)
    x.reshape(-1, 28, 28)[:, :2], mask[:2] = 0, 0
    settings = {"max_seeds": 10, "queries": 400, "mutator": "gradient", "radius": 4, "rng": 1}
    assert fuzzcore.run(Before(lambda x: x * mask), (x, y), corpus="c", **settings).findings
    assert not any(f.input.reshape(28, 28)[:2].any() for f in fuzzcore.open("c").findings())


def test_in_l1_the_values_with_the_most_gain_for_their_way_cross_a_step():
    """SciPy's integer program gives each seed's exact least distance."""
    optimize = pytest.importorskip("scipy.optimize")
    rng = np.random.default_rng(0)
    x, weights = rng.integers(0, 256, (15, 256)).astype(np.uint8), rng.normal(size=256)

    class Binary(nn.Module):
        def forward(self, x):
            lead = x.flatten(1).round() @ torch.tensor(weights).float() - weights.sum() / 2 - 30
            return torch.stack([-lead, lead], 1)

    exact = []
    for seed in x.astype(int):
        is_on = seed > 127
        gap = weights.sum() / 2 + 30 - is_on @ weights
        gains = optimize.LinearConstraint(np.where(is_on, -weights, weights), gap)
        ways = np.where(is_on, seed - 127, 128 - seed) / 255
        exact.append(optimize.milp(ways, constraints=gains, integrality=1, bounds=(0, 1)).fun)
    settings = {"norm": "l1", "radius": 12, "queries": 2000, "rng": 1, "force": True}
    summary = fuzzcore.run(Binary(), x.reshape(-1, 16, 16), corpus="c", **settings)
    assert 0.999 < summary.median_least_distance / np.median(exact) < 1.1


def test_values_only_just_cross_the_steps_of_a_coarse_model():
    """Each value that crosses gains the same, so the best are those that are nearest to a step."""

    class Count(nn.Module):
        def forward(self, x):
            lead = (x > 0.5).float().flatten(1).sum(1) - 127.5 - 12
            return torch.stack([-lead, lead], 1)

    x = np.stack([np.random.default_rng(n).permutation(256) for n in range(10)]).astype(np.uint8)
    settings = {"corpus": "c", "radius": 2, "queries": 2000, "rng": 1, "force": True}
    summary = fuzzcore.run(Count(), x.reshape(-1, 16, 16), **settings)
    exact = np.linalg.norm(np.arange(1, 13)) / 255
    assert summary.median_least_distance == pytest.approx(exact, rel=0.05)


@pytest.mark.parametrize(
    "after",
    [lambda y: (20 * y).softmax(1).clamp(0.01, 0.99), lambda y: y.argsort().argsort().float()],
    ids=["clipped", "ranks"],
)
def test_scores_that_say_no_more_than_a_class_count_as_bare_labels(after):
    summary = run(lambda x: after(torch.from_numpy(onnx_scores(LENET, x))).numpy(), radius=0.5)
    assert "boundary" in summary.mutators
    assert summary.doubts["label_only"] > 20


def test_a_radius_that_allows_a_change_of_category_still_finds_small_changes():
    torch.manual_seed(0)
    x, model = torch.randint(0, 50, (40, 6)).float(), nn.Linear(6, 2)
    x[:, :3] %= 5
    model.bias.data = -model.weight.data @ x.mean(0)
    features = {f"x{n}": {"type": "categorical", "values": list("abcde")} for n in range(3)}
    features |= {f"x{n}": {"type": "integer", "min": 0, "max": 49} for n in range(3, 6)}
    settings = {
        "norm": "linf",
        "queries": 4000,
        "rng": 1,
        "features": write("f.json", json.dumps(features)),
    }
    narrow, wide = (fuzzcore.run(model, x, corpus=str(r), radius=r, **settings) for r in (0.99, 1))
    assert wide.seeds_broken >= narrow.seeds_broken > 30
    assert wide.median_least_distance == pytest.approx(narrow.median_least_distance, rel=0.15)


def test_a_comparison_within_a_smooth_function_keeps_its_true_gradient():
    run(Before(lambda x: x.clamp(min=-1)), "plain"), run(Before(lambda x: x * (x > -1)))
    assert findings_of("c") == findings_of("plain")


def test_steps_along_a_gradient_that_misleads_are_no_attempt_for_a_gate():
    settings = {"radius": 0.2, "max_seeds": 10, "queries": 1500, "fail_above": 0.0}
    assert run(Before(), "plain", **settings).gate["passed"]
    reason = run(Before(lambda x: 2 * x.detach() - x), **settings).gate["reason"]
    assert "had no real attempt" in reason


def rough(x):
    ripples = torch.randn(784, 784, generator=torch.Generator().manual_seed(0))
    return x + 1e-3 * (300 * x.flatten(1) @ ripples).sin().view_as(x)


@pytest.mark.parametrize("before", [lambda x: 2 * x.detach() - x, rough], ids=["reversed", "rough"])
def test_bad_gradients_neither_pass_a_comparison_nor_fail_the_other_model(before):
    run(Before(), "plain"), run(Before(before), "bad")
    for corpora in (["plain", "bad"], ["bad", "plain"]):
        comparison = fuzzcore.compare(corpora, fail_if_worse=True)
        assert "model of bad are zero, partial or misleading" in comparison.warnings[0]
        assert comparison.pairs[0]["verdict"] != "better"
        assert not comparison.gate["passed"]
        if comparison.pairs[0]["only_here"] < 8:
            assert "run both with --black-box" in comparison.gate["reason"]


def test_scores_that_lead_away_from_the_boundary_do_not_pass_a_comparison():
    def plain(x):
        return torch.from_numpy(onnx_scores(LENET, x))

    def defended(x):
        """The classes stay, and the lead falls wherever it would rise, as in the AAA defence."""
        scores = plain(x)
        lead = -scores.topk(2).values.diff()
        middle = (lead // 4 + 0.5) * 4
        return scores.scatter_add(1, scores.argmax(1, keepdim=True), 1.7 * (middle - lead))

    for corpus, model, rng in (("plain", plain, 1), ("again", plain, 2), ("defended", defended, 1)):
        run(model, corpus, radius=6, queries=9000, rng=rng)
    assert fuzzcore.compare(["plain", "again"], fail_if_worse=True).gate["passed"]
    comparison = fuzzcore.compare(["plain", "defended"], fail_if_worse=True)
    assert "scores may have misled the search" in comparison.gate["reason"]
    assert comparison.pairs[0]["verdict"] == "alike"


def bare_labels(x):
    return onnx_scores(LENET, x).argmax(1)


@pytest.mark.parametrize(("norm", "radius"), [("l2", 3), ("linf", 0.2), ("l1", 25)])
def test_bare_labels_break_seeds_and_no_point_outside_the_ball_is_a_finding(norm, radius):
    ball = {"norm": norm, "radius": radius, "queries": 15_000}
    walked, blind = run(bare_labels, **ball), run(bare_labels, "blind", mutator="patch", **ball)
    assert walked.seeds_broken >= max(5, blind.seeds_broken)
    findings = list(fuzzcore.open("c").findings())
    inputs, seeds = (np.stack([getattr(f, name) for f in findings]) for name in ("input", "seed"))
    assert_valid(inputs, seeds, norm, radius)
    assert (bare_labels(inputs) != [finding.label for finding in findings]).all()


def test_a_walk_needs_no_seed_of_another_class():
    x, y = digits()
    one = x[:1], y[:1]
    assert fuzzcore.run(bare_labels, one, corpus="c", radius=4, queries=3000, rng=1).findings


def test_only_a_preset_leaves_the_walk_out_where_there_are_scores():
    assert "boundary" not in run(black_box=True, queries=100).mutators
    assert "boundary" in run(bare_labels, "labels", queries=500).mutators
    scores = partial(onnx_scores, LENET)
    assert fuzzcore.resume("labels", model=scores, new_model=True, queries=2000).findings


def test_workers_keep_the_walks_of_all_their_seeds():
    setup = setup_for(np.zeros((2, 4)), [0, 1])
    ours, theirs = (fuzzcore_mutators()["boundary"](setup) for _ in range(2))
    for seed, mutator in enumerate((ours, theirs)):
        walk = {"seeds": [seed], "walks": torch.full((1, 2, 4), 1.0 + seed)}
        mutator.load_state_dict(mutator.state_dict() | walk | {"turns": torch.eye(2)[seed]})
    ours.merge_state(theirs.state_dict())
    assert ours.state_dict()["walks"][:, 0, 0].tolist() == [1, 2]


def test_textures_beat_patches_on_a_model_that_reacts_to_stripes():
    class Stripes(nn.Module):
        def forward(self, x):
            lead = 100 * x.mean(1).mean(1).diff().abs().mean(1) - 1.8
            return torch.stack([-lead, lead], 1)

    x = np.arange(100, 120, dtype=np.uint8).reshape(-1, 1, 1, 1) * np.ones((96, 96, 3), np.uint8)
    settings = {"norm": "linf", "queries": 120, "rng": 1, "black_box": True, "force": True}
    textures, patches = (
        fuzzcore.run(Stripes(), x, corpus=name, mutator=name, **settings).seeds_broken
        for name in ("texture", "patch")
    )
    assert textures > 1.5 * patches
