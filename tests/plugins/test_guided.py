"""The guided search finds real failures, and adapts to what the model offers."""

import numpy as np
import pytest
import torch
from torch import nn

import fuzzcore
from fuzzcore_plugins.loaders.onnx import OnnxFile
from support import LENET, SEEDS, assert_valid, digits, onnx_scores

RADII = {"l2": 1.5, "linf": 30 / 255, "l1": 10, "l0": 10}


def run(model=LENET, corpus="c", **settings):
    defaults = {"radius": 2, "max_seeds": 60, "queries": 9000, "rng": 1}
    return fuzzcore.run(model, digits(), corpus=corpus, **defaults | settings)


class Around(nn.Module):
    def __init__(self, around):
        super().__init__()
        self.network, self.around = OnnxFile().load(str(LENET)).module, around

    def forward(self, x):
        return self.around(self.network, x)


@pytest.mark.parametrize("black_box", [False, True])
@pytest.mark.parametrize("norm", RADII)
def test_the_search_beats_sampling_and_every_finding_holds_in_onnxruntime(norm, black_box):
    ball = {"norm": norm, "radius": RADII[norm]}
    guided, sampled = run(**ball, black_box=black_box), run(corpus="s", preset="mul2", **ball)
    assert guided.seeds_broken > 2 * sampled.seeds_broken + 5
    assert guided.seeds_tried == guided.seeds
    assert (guided.queries, guided.failure_rate) == (9000, None)
    assert ("gradient" in guided.mutators) == ("nc" in guided.coverage) != black_box
    findings = list(fuzzcore.open("c").findings())
    inputs, seeds = (np.stack([getattr(f, name) for f in findings]) for name in ("input", "seed"))
    assert_valid(inputs, seeds, norm, RADII[norm])
    predicted = onnx_scores(LENET, inputs).argmax(1)
    assert all(f.label != f.predicted == now for f, now in zip(findings, predicted, strict=True))


@pytest.mark.parametrize("coverage", [None, "ss", "kmnc"])
@pytest.mark.parametrize("queries", [211, 2777])
def test_gradient_steps_and_parents_are_queries(coverage, queries):
    batches = []
    model = Around(lambda network, x: batches.append(len(x)) or network(x))
    summary = run(model, coverage=coverage, queries=queries, batch_size=20)
    assert summary.queries == sum(batches) == queries
    assert max(batches) == 20


def test_a_budget_that_cannot_pay_for_one_more_mutant_ends_early():
    summary = run(mutator="gradient:steps=50", queries=1000)
    assert summary.stopped == "queries"
    assert 1000 - 51 < summary.queries <= 1000


def test_a_black_box_gets_no_hook_and_no_gradient():
    def around(network, x):
        assert not torch.is_grad_enabled()
        assert not torch.overrides.has_torch_function((x,))
        assert not any(layer._forward_hooks for layer in network.modules())
        return network(x)

    assert run(Around(around), black_box=True, queries=2000).findings > 0


@pytest.mark.parametrize(
    "around",
    [
        lambda network, x: network(x.detach() + 0 * x),
        lambda network, x: network(2 * x.detach() - x),
        lambda network, x: network(x + 1e-4 * torch.sin(1e7 * x + 1e3 * x.roll(1, 3))),
        lambda network, x: network(torch.from_numpy(x.numpy())),
        lambda network, x: network(x.detach()),
    ],
    ids=["zero", "reversed", "shattered", "numpy", "detached"],
)
@pytest.mark.slow
def test_without_useful_gradients_the_search_does_as_well_as_on_a_black_box(around):
    # Single runs differ by a tenth, so three are averaged.
    blind = [run(corpus=f"b{rng}", black_box=True, rng=rng).seeds_broken for rng in (1, 2, 3)]
    own = [run(Around(around), f"c{rng}", rng=rng).seeds_broken for rng in (1, 2, 3)]
    assert np.mean(own) >= 0.8 * np.mean(blind) > 20


def test_missing_gradients_get_a_warning_unless_black_box_was_asked_for(caplog):
    run(corpus="asked", black_box=True, queries=200)
    assert not caplog.text
    run(Around(lambda network, x: network(x.detach())), queries=200)
    assert "needs the gradients of the model" in caplog.text


def test_a_callers_inference_mode_does_not_hide_the_gradients():
    with torch.inference_mode():
        assert run(queries=1000).mutators["gradient"]["findings"] > 0


def test_a_saturated_softmax_does_not_weaken_the_search():
    saturated = run(Around(lambda network, x: (1000 * network(x)).softmax(1)))
    assert saturated.seeds_broken >= run(corpus="plain").seeds_broken - 1 > 50


def test_a_black_box_may_return_probabilities():
    soft = run(Around(lambda network, x: network(x).softmax(1)), black_box=True)
    assert soft.seeds_broken >= 0.8 * run(corpus="plain", black_box=True).seeds_broken > 20


@pytest.mark.parametrize("black_box", [False, True])
@pytest.mark.slow
def test_examples_approach_the_nearest_point_of_the_boundary(black_box):
    """The model is linear, so the distance to its boundary has a formula."""
    torch.manual_seed(0)
    model, x = nn.Linear(6, 2), 0.4 + 0.2 * torch.rand(10, 6)
    model.bias.data = -model.weight.data.sum(1) / 2 + torch.tensor([0.15, 0])
    with torch.no_grad():
        leads = model(x).diff().abs()[:, 0]
        exact = (leads + leads.median() / 8000) / model.weight.diff(dim=0).norm()
    settings = {"corpus": "c", "radius": 1, "rng": 1, "black_box": black_box, "oracle": "label"}
    fuzzcore.run(model, x, queries=30_000, **settings)
    distances = [finding.distance for finding in fuzzcore.open("c").findings()]
    assert (0.999 * exact.numpy() < distances).all()
    np.testing.assert_allclose(distances, exact, rtol=0.05)


def test_the_search_breaks_every_seed_of_a_model_with_a_thousand_classes():
    torch.manual_seed(0)
    x, model = torch.rand(50, 64), nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 1000))
    summary = fuzzcore.run(model, x, corpus="c", radius=0.7, queries=15_000, rng=1)
    assert summary.seeds_broken == 50
    assert summary.coverage["margin"]["total"] == 50 * 20
    assert summary.findings > 300


def test_the_search_works_on_features_in_their_own_units_in_every_norm():
    torch.manual_seed(0)
    x, model = (
        torch.randint(0, 50, (40, 5)).float() * torch.tensor([1, 1, 9, 9, 0.1]),
        nn.Linear(5, 3),
    )
    model.weight.data /= x.std(0)
    model.bias.data = -model.weight.data @ x.mean(0)
    for norm, radius in (("l2", 0.3), ("linf", 0.2), ("l1", 0.5), ("l0", 1)):
        settings = {"norm": norm, "radius": radius, "queries": 3000, "oracle": "label", "rng": 1}
        assert fuzzcore.run(model, x, corpus=norm, **settings).seeds_broken > 15
        inputs = np.stack([finding.input for finding in fuzzcore.open(norm).findings()])
        np.testing.assert_array_equal(inputs[:, :4], inputs[:, :4].round())


@pytest.mark.parametrize("criterion", ["kmnc", "nbc", "snac", "tknc", "sv", "nearest"])
@pytest.mark.slow
def test_a_search_guided_by_a_criterion_covers_more_of_it_than_sampling(criterion):
    guided, sampled = (
        run(corpus=preset, preset=preset, coverage=criterion).coverage[criterion]["covered"]
        for preset in ("guided", "mul2")
    )
    assert guided > sampled


def test_a_campaign_starts_from_its_seeds_coverage_and_keeps_it(cli):
    flags = "--coverage", "kmnc", "--coverage", "nlc", "--max-seeds", 50
    alone = cli("coverage", LENET, SEEDS, *flags, "--json").json["coverage"]
    first = cli("run", LENET, SEEDS, "-o", "c", *flags, "--samples", 1, "--json").json["coverage"]
    assert 0 <= first["kmnc"]["covered"] - alone["kmnc"]["covered"] < alone["kmnc"]["total"] / 100
    later = cli("resume", "c", "--samples", 500, "--json").json["coverage"]
    assert later["kmnc"]["covered"] > first["kmnc"]["covered"]
    assert later["nlc"]["covered"] >= first["nlc"]["covered"] > 0
    assert f"{later['kmnc']['covered']:,} of" in cli("status", "c").out


def test_a_plateau_ends_a_campaign_that_finds_nothing_new(cli):
    summary = run(radius=0.1, max_seeds=10, queries=None, plateau=0.3)
    assert summary.stopped == "plateau"
    assert summary.seconds >= summary.plateau_seconds >= 0.3
    assert "limit on plateau" in cli("resume", "c").err
    again = fuzzcore.resume("c", plateau=0.2)
    assert again.stopped == "plateau"
    assert again.seconds >= summary.seconds + 0.2


def test_a_new_finding_restarts_the_plateau():
    seen = []

    class Listener:
        @fuzzcore.hookimpl
        def fuzzcore_progress(self, summary):
            seen.append(summary)

    summary = run(plateau="1h", plugin=Listener(), queries=3000)
    assert seen[0].plateau_seconds == 0 < summary.last_finding_seconds
    assert summary.plateau_seconds <= summary.seconds - summary.last_finding_seconds


@pytest.mark.parametrize(
    ("black_box", "least"),
    [(False, (965, 90, 5000)), (True, (700, 88, 800))],
    ids=["white", "black"],
)
@pytest.mark.slow
def test_the_search_reaches_its_expected_figures_on_lenet5(data, black_box, least):
    files = data / "mnist/models/deephunter_lenet5.onnx", data / "mnist/mul2_inputs1000.npz"
    s = fuzzcore.run(*files, corpus="c", radius=2, queries=370_000, black_box=black_box, rng=1)
    assert (np.array([s.seeds_broken, s.class_pairs, s.findings]) >= least).all(), s
