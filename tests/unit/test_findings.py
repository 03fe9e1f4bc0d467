"""A campaign's counts and findings, compared with a record of every sample that was judged."""

from collections import Counter

import pytest
import torch
from scipy import stats
from torch import nn

import fuzzcore
from fuzzcore.corpus.summary import estimate_rate
from support import LENET, SEEDS, Around, assert_real


class Recorder(fuzzcore.Oracle):
    """An oracle that fails nothing, and records every distinct sample."""

    def __init__(self):
        self.rows = {}

    @fuzzcore.hookimpl
    def fuzzcore_oracles(self):
        return {"recorder": lambda setup: self}

    def judge(self, trial):
        margins = trial.scores.amax(1) - trial.scores[torch.arange(len(trial)), trial.labels]
        columns = trial.seed_ids, trial.labels, trial.predicted, trial.distances, margins
        for x, *row in zip(trial.inputs, *(column.tolist() for column in columns), strict=True):
            self.rows.setdefault(x.numpy().tobytes(), row)
        return fuzzcore.Verdict(failed=trial.predicted < 0)


@pytest.mark.parametrize("per_seed", [1, 2, 20])
def test_each_finding_keeps_its_closest_example(per_seed):
    recorder = Recorder()
    settings = {"radius": 12, "max_seeds": 40, "samples": 6000, "findings_per_seed": per_seed}
    oracles = {"oracle": ["label", "recorder"], "plugin": recorder, "mutator": "sphere:solid=true"}
    summary = fuzzcore.run(LENET, SEEDS, corpus="c", rng=0, **settings, **oracles)
    failures = [row for row in recorder.rows.values() if row[1] != row[2]]
    assert (summary.samples, summary.failures) == (len(recorder.rows), len(failures))
    cells = Counter((label, predicted) for _, label, predicted, _, _ in failures)
    assert summary.confusion == sorted([*cell, count] for cell, count in cells.items())
    significant = sorted((row for row in failures if row[4] >= 1e-3), key=lambda row: row[3])
    assert summary.class_pairs == len({(row[1], row[2]) for row in significant})
    closest = {}
    for seed, _, predicted, distance, _ in significant:
        if len(closest.setdefault(seed, {})) < per_seed:
            closest[seed].setdefault(predicted, distance)
    assert summary.seeds_broken == len(closest)
    kept = {}
    for finding in fuzzcore.open("c").findings():
        seed, _, predicted, distance, _ = recorder.rows[finding.input.tobytes()]
        assert (finding.predicted, finding.distance) == (predicted, distance)
        kept.setdefault(seed, {})[predicted] = distance
    assert kept == closest
    assert summary.findings == sum(map(len, kept.values()))


@pytest.mark.parametrize(("failures", "samples"), [(0, 10), (1, 10**9), (272, 200_000), (7, 7)])
def test_the_failure_rate_has_a_wilson_interval(failures, samples):
    ours = estimate_rate("sphere", failures, samples)
    theirs = stats.binomtest(failures, samples).proportion_ci(method="wilson")
    assert (ours["low"], ours["high"]) == pytest.approx(tuple(theirs), rel=1e-6)


def test_counts_and_status_stay_bounded_with_a_thousand_classes(cli):
    torch.manual_seed(0)
    x, model = torch.rand(2000, 32), nn.Linear(32, 1000, bias=False)
    model.weight.data = nn.functional.normalize(model.weight.data - model.weight.mean(1, True))
    summary = fuzzcore.run(
        model, x, corpus="c", radius=0.8, samples=20_000, findings_per_seed=3, preset="mul2"
    )
    assert 1000 < summary.class_pairs <= len(summary.confusion) <= summary.failures
    assert summary.findings <= 3 * 2000
    assert len(cli("status", "c").out.splitlines()) < 25


def test_a_search_in_bfloat16_stores_only_what_fails_in_float32():
    """In bfloat16 this model calls every input a 0."""
    precisions = set()

    def biased_in_bfloat16(scores):
        precisions.add(scores.dtype)
        return scores + 1000 * torch.eye(10)[0] * (scores.dtype == torch.bfloat16)

    options = {"preset": "mul2", "radius": 9, "queries": 8000, "rng": 1}
    summary = fuzzcore.run(
        Around(after=biased_in_bfloat16), SEEDS, corpus="c", bfloat16=True, **options
    )
    assert precisions == {torch.float32, torch.bfloat16}
    assert summary.failures > 2 * summary.findings
    assert (summary.failure_rate, summary.queries <= 8000) == (None, True)
    assert_real("c")
