import json

import numpy as np
import pytest
from scipy.stats import binomtest

import fuzzcore
from fuzzcore.triage.compare import _chance
from support import RUN

X = np.linspace(0.1, 0.4, 60, dtype=np.float32)[:, None, None] * np.ones((1, 2, 2), np.float32)


def campaign(name, edge, x=X, **settings):
    """A seed breaks where its first value reaches `edge`."""

    def model(x):
        return np.stack([0 * x[:, 0, 0, 0], x[:, 0, 0, 0] - edge], 1)

    settings = {"norm": "linf", "radius": 0.25, "samples": 6000, "rng": 1} | settings
    seeds = x, np.zeros(len(x), int)
    fuzzcore.run(model, seeds, corpus=name, preset="mul2", force=True, **settings)
    return model


def test_the_gate_on_real_models(cli, data):
    models, seeds = data / "mnist/models", data / "mnist/mul2_inputs1000.npz"
    for name, model, rng in (("a", "lenet5", 1), ("b", "lenet5", 2), ("c", "lenet1", 1)):
        flags = "--radius", 1.5, "--queries", 15_000, "--max-seeds", 300, "--rng", rng
        cli("run", models / f"deephunter_{model}.onnx", seeds, "-o", name, *flags)
    assert cli("compare", "a", "b", "--fail-if-worse", "--json").json["warnings"] == []
    result = cli("compare", "a", "b", "c", "--fail-if-worse")
    assert (result.code, "c breaks on more seeds than a" in result.out) == (1, True)
    assert (
        cli("compare", "c", "a", "--fail-if-worse", "--json").json["pairs"][0]["verdict"]
        == "better"
    )
    assert cli("compare", "a", "c").code == 0


@pytest.mark.parametrize(("heads", "tails"), [(0, 5), (5, 0), (12, 3), (2600, 2400)])
def test_its_test_is_scipys(heads, tails):
    expected = binomtest(heads, heads + tails, alternative="greater").pvalue
    assert _chance(heads, tails) == pytest.approx(expected)


def test_smaller_distances_alone_fail_it_whatever_the_seeds_order():
    for name, edge, x in (("old", 0.6, X), ("new", 0.5, X[::-1].copy())):
        model = campaign(name, edge, x, radius=0.6, samples=3000)
        fuzzcore.minimize(name, model=model)
    result = fuzzcore.compare(["old", "new"], fail_if_worse=True)
    (pair,) = result.pairs
    assert (pair["only_here"], pair["closer"], pair["farther"]) == (0, 60, 0)
    assert "at smaller distances" in result.gate["reason"]


def test_skipped_seeds_count_and_dismissed_findings_do_not():
    campaign("old", 0.9)
    campaign("wrong", 0.3, radius=0.001)
    assert not fuzzcore.compare(["old", "wrong"], fail_if_worse=True).gate["passed"]
    campaign("new", 0.5)
    assert not fuzzcore.compare(["old", "new"], fail_if_worse=True).gate["passed"]
    fuzzcore.dismiss("new", [finding.id for finding in fuzzcore.open("new").findings()])
    assert fuzzcore.compare(["old", "new"], fail_if_worse=True).gate["passed"]


def test_differences_are_warned_of_and_a_lazy_campaign_fails(cli, refused):
    campaign("old", 0.5)
    campaign("new", 0.5, radius=0.2, samples=5)
    result = cli("compare", "old", "new", "--fail-if-worse", "--json")
    assert "in --radius: 0.25 against 0.2" in result.err
    assert "in budget" in result.err
    assert (result.code, "larger budget" in json.loads(result.out)["gate"]["reason"]) == (1, True)
    cli(*RUN, "--samples", 10)
    refused(["compare", "old", "c", "--fail-if-worse"], "no seed in common")
    refused(["compare", "old"], "only one")
