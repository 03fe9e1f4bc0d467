"""Comparing campaigns, and the gate --fail-if-worse."""

import numpy as np
import pytest
import torch
from scipy.stats import binomtest

import fuzzcore
from fuzzcore.util.statistics import sign_test
from support import RUN, offering

X = np.linspace(0.1, 0.4, 60, dtype=np.float32)[:, None, None] * np.ones((1, 2, 2), np.float32)


def reason(*corpora):
    return fuzzcore.compare(corpora, fail_if_worse=True).gate["reason"]


def campaign(name, edge, x=X, after=lambda scores: scores, labels=0, **settings):
    """Run a campaign on a model that changes class where an input's first value reaches `edge`."""

    def model(x):
        first = x.reshape(len(x), -1)[:, 0]
        return after(np.stack([0 * first, first - edge], 1))

    settings = {"norm": "linf", "radius": 0.25, "samples": 6000, "rng": 1} | settings
    seeds = x if labels is None else (x, np.zeros(len(x), int) + labels)
    fuzzcore.run(model, seeds, corpus=name, preset="mul2", force=True, **settings)
    return model


def test_the_gate_tells_a_weaker_real_model_from_another_random_seed(cli, data):
    models, seeds = data / "mnist/models", data / "mnist/mul2_inputs1000.npz"
    for name, model, rng in (("a", "lenet5", 1), ("b", "lenet5", 2), ("c", "lenet1", 1)):
        flags = "--radius", 1.5, "--queries", 15_000, "--max-seeds", 300, "--rng", rng
        cli("run", models / f"deephunter_{model}.onnx", seeds, "-o", name, *flags)
    assert cli("compare", "a", "b", "--fail-if-worse", "--json").json["warnings"] == []
    result = cli("compare", "a", "b", "c", "--fail-if-worse")
    assert (result.code, "c breaks at smaller distances than a" in result.out) == (1, True)
    assert (
        cli("compare", "c", "a", "--fail-if-worse", "--json").json["pairs"][0]["verdict"]
        == "better"
    )
    assert cli("compare", "a", "c").code == 0


@pytest.mark.parametrize(("heads", "tails"), [(0, 5), (5, 0), (12, 3), (2600, 2400)])
def test_the_sign_test_agrees_with_scipy(heads, tails):
    expected = binomtest(heads, heads + tails, alternative="greater").pvalue
    assert sign_test(heads, tails) == pytest.approx(expected)


def test_smaller_distances_alone_fail_the_gate_whatever_the_seeds_order():
    for name, edge, x in (("old", 0.6, X), ("new", 0.5, X[::-1].copy())):
        model = campaign(name, edge, x, radius=0.6, samples=3000)
        fuzzcore.minimize(name, model=model)
    result = fuzzcore.compare(["old", "new"], fail_if_worse=True)
    (pair,) = result.pairs
    assert (pair["only_here"], pair["closer"], pair["farther"]) == (0, 60, 0)
    assert "at smaller distances" in result.gate["reason"]


def test_skipped_seeds_count_and_dismissed_findings_do_not():
    campaign("narrow", 0.9, radius=0.001)
    campaign("wrong", 0.3, radius=0.001)
    assert "on more seeds" in reason("narrow", "wrong")
    campaign("old", 0.9)
    campaign("new", 0.5)
    assert not fuzzcore.compare(["old", "new"], fail_if_worse=True).gate["passed"]
    fuzzcore.dismiss("new", [finding.id for finding in fuzzcore.open("new").findings()])
    assert fuzzcore.compare(["old", "new"], fail_if_worse=True).gate["passed"]


def test_differences_are_warned_of_and_refused_by_the_gate(cli, refused):
    campaign("old", 0.5)
    campaign("new", 0.5, radius=0.2, samples=5)
    result = cli("compare", "old", "new")
    assert (result.code, "in --radius: 0.25 against 0.2" in result.err) == (0, True)
    assert "in budget" in result.err
    refused(["compare", "old", "new", "--fail-if-worse"], "--radius: 0.25 against 0.2")
    cli(*RUN, "--samples", 10)
    refused(["compare", "old", "c", "--fail-if-worse"], "no seed in common")
    refused(["compare", "old"], "only one")


@pytest.mark.parametrize(
    ("settings", "phrase"),
    [
        ({"norm": "l2"}, "--norm: linf against l2"),
        ({"oracle": "label"}, "--oracle: adjacency:within=radius against label"),
        ({"oracle": "adjacency"}, "--oracle: adjacency:within=radius against adjacency"),
        ({"mutator": ["sphere", "jitter"]}, "--mutator: nothing against jitter"),
        ({"samples": 150}, "under half the budget"),
    ],
)
def test_a_weaker_campaign_cannot_pass_a_worse_model(settings, phrase):
    campaign("old", 0.6, samples=600)
    campaign("new", 0.45, **{"samples": 600} | settings)
    with pytest.raises(fuzzcore.InputError, match=phrase):
        reason("old", "new")


@pytest.mark.parametrize("narrower", [{"min": 0, "max": 0.5}, {"min": 0, "max": 1, "frozen": True}])
def test_narrower_bounds_cannot_pass_a_worse_model(narrower):
    whole, x = {"min": 0, "max": 1}, X[:, 0]
    campaign("old", 0.6, x, features={"a": whole, "b": whole}, samples=600)
    campaign("new", 0.5, x, features={"a": narrower, "b": whole}, samples=600)
    with pytest.raises(fuzzcore.InputError, match="the feature 'a': real from 0 to 1 against"):
        reason("old", "new")


def test_equivalent_campaigns_pass_however_their_settings_were_spelt():
    mutators = ["sphere", "brightness:low=-0.25,high=0.25", "chain:of=contrast"]
    campaign("old", 0.55, mutator=mutators, oracle="adjacency", samples=3000)
    respelt = [
        "chain:depth=12,of=contrast",
        "fuzzcore/brightness:high=1/4, low=-.25",
        "sphere:as=s",
    ]
    settings = {"mutator": respelt, "oracle": "adjacency:reject=none", "radius": "1/4", "rng": 2}
    campaign("new", 0.55, X[::-1].copy(), lambda scores: 1e-5 * scores, samples=3000, **settings)
    assert reason("old", "new") == "nothing is worse than old beyond chance"


def test_a_far_better_model_passes_against_one_that_always_breaks():
    campaign("old", 0.41, radius=0.5, samples=1200)
    campaign("new", 0.88, radius=0.5, samples=1200)
    assert [fuzzcore.open(name).summary().seeds_broken < 8 for name in ("old", "new")] == [0, 1]
    assert reason("old", "new").startswith("nothing is worse")


def test_queries_on_an_earlier_model_do_not_count():
    campaign("old", 0.6)
    campaign("new", 0.6)
    worse = campaign("unused", 0.5, samples=1)
    fuzzcore.resume("new", model=worse, new_model=True, samples=60)
    with pytest.raises(fuzzcore.InputError, match="under half the budget"):
        reason("old", "new")


def test_nan_counts_as_broken():
    campaign("old", 0.6)
    campaign("new", 0.5, after=lambda scores: np.where(scores[:, 1:] > 0, np.nan, scores))
    assert "on more seeds" in reason("old", "new")


def test_a_model_with_one_answer_does_not_pass():
    campaign("old", 0.3, labels=(X[:, 0, 0] > 0.3), samples=600)
    campaign("dead", 9, labels=None, samples=600)
    with pytest.raises(fuzzcore.InputError, match="all 60 seeds one class"):
        fuzzcore.compare(["old", "dead"])
    campaign("alike", 0.6, samples=600)
    assert reason("alike", "dead").startswith("inconclusive: the model of dead gave every input")


def test_labels_of_one_campaign_count_for_the_other():
    campaign("old", 0.9, radius=0.001, samples=600)
    campaign("new", 0.3, radius=0.001, samples=600, labels=None)
    assert "on more seeds" in reason("old", "new")


class Slope(torch.nn.Module):
    """Changes class where an image's mean has risen by `distance` from that of `GREYS`."""

    def __init__(self, distance):
        super().__init__()
        self.edge = GREYS.mean() / 255 + distance

    def forward(self, x):
        lead = 100 * (x.mean((1, 2, 3)) - self.edge)
        return torch.stack([-lead, lead], 1)


GREYS = np.stack([np.random.default_rng(n).permutation(64).reshape(8, 8) for n in range(30)]) + 90


def on_slope(name, distance, **settings):
    settings = {"radius": 2, "queries": 1500, "rng": 1, "force": True, "oracle": "label"} | settings
    summary = fuzzcore.run(Slope(distance), GREYS.astype(np.uint8), corpus=name, **settings)
    assert summary.seeds_broken == 30
    return summary


def test_the_gate_goes_by_least_distances_where_both_models_break_everywhere(cli):
    old, new = on_slope("old", 0.02), on_slope("new", 0.015)
    assert old.median_least_distance == pytest.approx(0.02 * 8, rel=0.07)
    on_slope("same", 0.02, rng=2)
    assert reason("old", "same").startswith("nothing is worse")
    assert reason("old", "new").startswith("new breaks at smaller distances")
    totals = fuzzcore.compare(["old", "new"]).campaigns
    assert totals[1]["median_least_distance"] == new.median_least_distance
    assert [share for _, share in totals[0]["broken_within"]][::-1][0] == 1
    assert (totals[0]["broken_within"][0][1], totals[1]["broken_within"][-2][1]) == (0, 1)
    assert (
        f"broken within {totals[0]['broken_within'][0][0]:.3g}" in cli("compare", "old", "new").out
    )


def test_distances_by_scores_count_only_at_similar_budgets():
    for name, queries in (("short", 2000), ("long", 3800)):
        on_slope(name, 0.02, black_box=True, queries=queries)
    result = fuzzcore.compare(["short", "long"], fail_if_worse=True)
    assert (result.pairs[0]["verdict"], result.pairs[0]["p_closer"] < 0.005) == ("alike", True)
    assert result.gate["reason"].endswith("fuzzcore resume short --queries 1800")
    assert reason("long", "short").startswith("inconclusive: the distances depend on the budgets")


def test_searches_that_stay_at_the_radius_cannot_pass_the_gate():
    for name, distance in (("old", 0.004), ("new", 0.002)):
        on_slope(name, distance, preset="mul2")
    assert reason("old", "new").startswith("inconclusive: only 0 seeds could show")


def test_models_that_fail_after_one_level_cannot_pass_the_gate():
    for name, distance in (("old", 0.003), ("new", 0.001)):
        on_slope(name, distance, norm="linf", radius=8 / 255)
    assert reason("old", "new").endswith("so use --norm l2")


def test_too_few_seeds_are_inconclusive():
    campaign("old", 0.6, samples=600)
    campaign("part", 0.6, X[::3].copy(), samples=200)
    assert "has only 20 of the 60 seeds" in reason("old", "part")
    campaign("few", 0.6, X[-6:].copy(), samples=200)
    campaign("worse", 0.41, X[-6:].copy(), samples=200)
    assert reason("few", "worse").startswith("inconclusive: only 0 seeds could show")


def test_a_campaign_that_ended_in_an_error_is_inconclusive():
    class Fragile(fuzzcore.Tracker):
        seen = 0

        def update(self, trial):
            self.seen += len(trial)
            assert self.seen < 5000
            return torch.zeros(len(trial))

        def coverage(self):
            return fuzzcore.Coverage(0, None)

    campaign("old", 0.6, samples=3000)
    with pytest.raises(fuzzcore.RunError):
        campaign("new", 0.6, coverage="fragile", plugin=offering(trackers={"fragile": Fragile}))
    assert reason("old", "new").startswith("inconclusive: new ended in an error")


def test_gradients_of_zero_do_not_make_a_model_look_better():
    class Edge(torch.nn.Module):
        def __init__(self, is_flat):
            super().__init__()
            self.is_flat = is_flat

        def forward(self, x):
            x = x.detach() + 0 * x if self.is_flat else x
            margin = x.mean((1, 2, 3)) - 0.5
            return torch.stack([0 * margin, 20 * margin], 1)

    x = np.linspace(0.3, 0.7, 40, dtype=np.float32)[:, None, None] * np.ones((16, 16), np.float32)
    for name in ("old", "new"):
        settings = {"norm": "linf", "radius": 0.08, "queries": 4000, "rng": 1, "oracle": "label"}
        fuzzcore.run(
            Edge(name == "new"), x, corpus=name, mutator=["gradient", "sphere"], **settings
        )
    assert "unsettled seeds" in reason("old", "new")


def test_a_regression_cannot_pass_by_a_looser_limit():
    rng = np.random.default_rng(0)
    x = rng.random((100, 3), np.float32)
    y = x.sum(1) + 0.1 * rng.standard_normal(100)
    for name, offset in (("old", 0), ("like", 0.02), ("worse", 0.5)):

        def model(x, offset=offset):
            return x.sum(1, keepdims=True) + offset

        fuzzcore.run(model, (x, y), corpus=name, preset="mul2", radius=0.1, samples=3000, rng=1)
    assert fuzzcore.open("worse").summary().findings == 0
    assert "times the error of old" in reason("old", "worse")
    assert reason("old", "like").startswith("nothing is worse")


def test_a_dismissal_does_not_cover_a_much_closer_example():
    x = X[30:].copy()
    for name, edge in (("old", 0.9), ("new", 0.45)):
        model = campaign(name, edge, x, radius=0.7, samples=3000)
        fuzzcore.minimize(name, model=model)
    fuzzcore.dismiss("old", [finding.id for finding in fuzzcore.open("old").findings()])
    assert "on more seeds" in reason("old", "new")


def test_lower_accuracy_is_worse_although_all_seeds_break_further_away():
    old = campaign("old", 0.41, radius=0.6, samples=1200)

    def new(x):
        first = x.reshape(len(x), -1)[:, :1]
        return old(x) + np.where(np.isin(first, X[:12]), 1, -0.2) * [0, 1]

    settings = {"norm": "linf", "radius": 0.6, "samples": 1200, "rng": 1, "force": True}
    fuzzcore.run(new, (X, np.zeros(60, int)), corpus="new", preset="mul2", **settings)
    fuzzcore.minimize("old", model=old)
    fuzzcore.minimize("new", model=new)
    assert reason("old", "new") == "the model of new is wrong on 12 seeds, against 0 in old"


def test_nan_is_worse_than_a_wrong_class_at_the_same_distance():
    def spoilt(beyond):
        return lambda scores: np.where(scores[:, 1:] > beyond, np.nan, scores)

    settings = {"radius": 0.5, "samples": 3000}
    campaign("old", 0.45, **settings)
    campaign("often", 0.45, after=spoilt(0.2), **settings)
    campaign("rarely", 0.45, after=spoilt(0.43), **settings)
    assert reason("old", "often").startswith("the model of often raises, or returns NaN")
    assert reason("old", "rarely").startswith("inconclusive: the model of rarely raises")
    assert fuzzcore.compare(["often", "old"]).pairs[0]["verdict"] == "alike"
