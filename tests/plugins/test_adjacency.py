"""The adjacency oracle, against distances from SciPy to every seed."""

import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist

import fuzzcore
from fuzzcore.contracts.batches import make_trial
from fuzzcore.target.outputs import Answer
from fuzzcore_plugins.oracles import adjacency
from fuzzcore_plugins.oracles.adjacency import Adjacency
from support import LENET, SEEDS, digits, setup_for

# Few levels and few values, so that many samples lie exactly on another seed's sphere.
BALLS = {
    "l2": ("sqeuclidean", 3 / 255, 9),
    "linf": ("chebyshev", 2 / 255, 2),
    "l1": ("cityblock", 5 / 255, 5),
    "l0": ("hamming", 2, 2.5 / 5),
}


@pytest.fixture(params=[(norm, pooled) for norm in BALLS for pooled in (False, True)])
def world(request, monkeypatch):
    """A setup, samples, and which seeds of a different and of the same class each is near."""
    monkeypatch.setattr(adjacency, "_BLOCK_VALUES", 5000)
    norm, pooled = request.param
    metric, radius, limit = BALLS[norm]
    random = np.random.default_rng(0)
    levels, labels = random.integers(200, 212, (120, 5)), random.integers(0, 3, 120)
    if pooled:  # as large images are, here 3 by 3 in squares of 2
        monkeypatch.setattr(adjacency, "_LARGE_IMAGE", 0)
        monkeypatch.setattr(adjacency, "_USUAL_ROWS", 2)
        levels = np.pad(levels, ((0, 0), (2, 2)))
        limit = limit * 5 / 9 if norm == "l0" else limit
    setup = setup_for(levels.reshape(120, *((1, 3, 3) if pooled else (5,))), labels, norm, radius)
    ids = torch.from_numpy(random.integers(0, 120, 600))
    seeds = setup.seeds.inputs(ids)
    noise = torch.from_numpy(random.normal(0, 2 / 255, seeds.shape)).float() * (seeds > 0)
    inputs, distances = setup.ball.confine(seeds + noise, seeds)
    apart = cdist(np.rint(inputs.flatten(1).numpy() * 255), levels, metric)
    near, to_own_seed = apart <= limit, apart[np.arange(len(ids)), ids, None]
    near[np.arange(len(ids)), ids] = False
    same_class = labels[ids.numpy(), None] == labels
    truth = {"different": (near & ~same_class).any(1), "same": (near & same_class).any(1)}
    truth["all"] = near.any(1)
    truth["as near"] = ((apart <= to_own_seed) & ~same_class).any(1)
    assert all(0 < rows.mean() < 1 for rows in truth.values())
    return setup, fuzzcore.Samples(inputs, ids, distances, setup.seeds), truth


@pytest.mark.parametrize(("within", "excused"), [("distance", "as near"), ("radius", "different")])
def test_adjacency_abstains_on_failures_near_another_class(world, within, excused):
    setup, samples, truth = world
    scores = torch.rand((len(samples), 3), generator=torch.Generator())
    trial = make_trial(samples, Answer(scores, scores, {}, predicted=scores.argmax(1)))
    oracle, wrong = Adjacency(setup, within=within), (trial.predicted != trial.labels).numpy()
    assert oracle.screen(samples) is None
    for _ in range(2):  # The second call uses the oracle's cache.
        verdict = oracle.judge(trial)
        np.testing.assert_array_equal(verdict.abstained, wrong & truth[excused])
        np.testing.assert_array_equal(verdict.failed, wrong)


@pytest.mark.parametrize("strategy", ["different", "same", "all"])
def test_reject_drops_samples_near_another_seed_before_they_run(world, strategy):
    setup, samples, truth = world
    np.testing.assert_array_equal(
        ~Adjacency(setup, reject=strategy).screen(samples), truth[strategy]
    )


@pytest.mark.parametrize("strategy", ["none", "different", "same", "all"])
def test_no_finding_lies_near_another_class(strategy):
    settings = {"preset": "mul2", "oracle": f"adjacency:within=radius,reject={strategy}"}
    summary = fuzzcore.run(LENET, SEEDS, corpus="c", radius=11, samples=3000, rng=0, **settings)
    assert summary.samples == 3000
    assert (summary.rejected > 0) == (strategy != "none")
    assert (summary.abstained > 0) == (strategy in ("none", "same"))
    findings, (x, y) = list(fuzzcore.open("c").findings()), digits()
    distances = cdist([f.input.ravel() for f in findings], x.reshape(len(x), -1) / 255)
    assert distances[np.array([[f.label] for f in findings]) != y].min() > 11


def test_the_default_excuses_only_what_its_claim_does():
    """The model fails on the side of seed 0 that faces away from seed 1, of another class."""
    x = np.float32([[50, 50], [51, 50], [0, 0], [100, 100]]) + np.float32(0.5)

    def predict(rows):
        is_one = (rows[:, 0] > 51) | ((rows[:, 0] > 40) & (rows[:, 0] < 50))
        return np.stack([~is_one, is_one], 1) * 5.0

    def run(name, **settings):
        seeds = x, np.array([0, 1, 0, 1])
        summary = fuzzcore.run(predict, seeds, corpus=name, samples=2000, rng=0, **settings)
        return summary.claim, list(fuzzcore.open(name).findings())

    claim, (finding,) = run("default", radius=0.02)
    assert "unless it is as near to a seed of another class" in claim
    assert (finding.seed_index, finding.input[0] < 50) == (0, True)
    claim, findings = run("paper", radius=0.02, preset="mul2")
    assert "unless it is within the radius of a seed of another class" in claim
    assert all(np.linalg.norm(f.input - x[1 - f.seed_index]) > 2 for f in findings)
