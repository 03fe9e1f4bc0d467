"""Merging campaigns whose seeds differ or overlap."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import fuzzcore
from support import DENSE, assert_real, digits, findings_of

X, Y = digits()


def start(corpus, rows, **settings):
    settings = {"radius": 4, "samples": 400, "rng": 1} | settings
    return fuzzcore.run(DENSE, (X[rows], Y[rows]), corpus=corpus, **settings)


def by_content(corpus):
    """Return each finding by its seed's pixels and its outcome, which no merge changes."""
    return {(f.seed.tobytes(), f.outcome): f for f in fuzzcore.open(corpus).findings()}


@pytest.mark.parametrize("rows", [np.arange(10, 25), np.arange(19, 4, -1), np.arange(9, -1, -1)])
def test_the_first_keeps_its_ids_and_the_others_findings_and_dismissals_follow(rows):
    start("a", np.arange(10), samples=30)
    start("b", rows, mutator="+rain", coverage="+tknc")
    ours, theirs = by_content("a"), by_content("b")
    key, finding = next((k, f) for k, f in reversed(theirs.items()) if k not in ours)
    fuzzcore.dismiss("b", finding.id)
    fuzzcore.drop("b", 3)
    merged = fuzzcore.merge(["a", "b"], "m")
    order = list(dict.fromkeys([*range(10), *rows]))
    both = [*fuzzcore.open("m").findings(), *fuzzcore.open("m").findings(uncounted=True)]
    assert {f.id for f in ours.values()} <= {f.id for f in both}
    assert {(f.seed.tobytes(), f.outcome) for f in both} == ours.keys() | theirs.keys()
    assert all(np.array_equal(np.rint(255 * f.seed[0]), X[order[f.seed_index]]) for f in both)
    assert {order[f.seed_index] for f in both if f.uncounted} == {rows[3]}
    assert [(f.seed.tobytes(), f.outcome) for f in both if f.dismissed] == [key]
    assert (merged.samples, merged.seeds + merged.seeds_skipped) == (430, len(order) - 1)
    assert fuzzcore.check("m").whole
    after = fuzzcore.resume("m", samples=800)
    assert after.seeds_broken == after.seeds
    assert after.coverage["margin"]["total"] == 9 * (len(order) - after.seeds_skipped)


def test_work_with_one_rng_on_other_seeds_adds_up_and_counts_once():
    start("a", slice(10))
    start("b", slice(10, 20))
    assert fuzzcore.merge(["a", "b"], "m").samples == 800
    once = findings_of("m")
    for number, sources in enumerate((["m", "b"], ["m", "a", "b"], ["b", "m"], ["a", "m"])):
        assert fuzzcore.merge(sources, f"m{number}").samples == 800
    assert findings_of("m0") == findings_of("m1") == findings_of("m3") == once
    assert_real("m2", DENSE)


def test_a_merged_gate_waits_for_a_transformation_that_some_seeds_never_had():
    options = {"radius": 0.2, "samples": 4000, "fail_above": 0}
    assert start("a", slice(8), mutator="brightness:low=0,high=0.01", **options).gate["passed"]
    assert start("b", slice(8, 16), mutator="contrast:low=0.99,high=1", **options).gate["passed"]
    merged = fuzzcore.merge(["a", "b"], "m", fail_above=0)
    assert "inconclusive" in merged.gate["reason"]
    assert merged.failure_rate is None


def test_proofs_follow_their_seeds():
    fuzzcore.verify(DENSE, (X[:4], Y[:4]), corpus="a", radius=0.004)
    fuzzcore.verify(DENSE, (X[6:1:-1], Y[6:1:-1]), corpus="b", radius=0.004)
    fuzzcore.add("b", (X[7:8], Y[7:8]))
    fuzzcore.merge(["a", "b"], "m")
    seeds = fuzzcore.open("m").claims()[0]["seeds"]
    assert (seeds["proved"], seeds["open"]) == (list(range(7)), [7])


def test_merges_that_would_change_ids_or_labels_are_refused(refused):
    start("a", slice(10))
    start("b", slice(5, 15))
    fuzzcore.run(DENSE, (X[:40], np.append(Y[:39], 9 - Y[39])), corpus="c", radius=4, samples=1)
    start("d", slice(39, 45))
    refused(("merge", "a", "b", "-o", "b"), "other ids", "Name it first")
    refused(("merge", "c", "d", "-o", "m"), "labels of its seed 0", "drop")
    fuzzcore.drop("c", 39)
    assert fuzzcore.merge(["c", "d"], "m").seeds_dropped == 1
    fuzzcore.pack("b", "b.pack")
    fuzzcore.merge(["a", "b"], "a")
    refused(("pack", "a", "-o", "b.pack"), "not an earlier pack")


def test_models_of_other_code_are_not_merged_without_a_shared_seed():
    x = np.random.default_rng(0).random((8, 3), np.float32)
    fuzzcore.run(lambda rows: rows, x[:4], corpus="a", samples=10, task="classification")
    fuzzcore.run(lambda rows: -rows, x[4:], corpus="b", samples=10, task="classification")
    with pytest.raises(fuzzcore.InputError, match="cannot be merged"):
        fuzzcore.merge(["a", "b"], "m", model=lambda rows: rows)


def test_a_black_box_is_run_before_campaigns_without_a_shared_seed_are_merged():
    def served(weights):
        return lambda rows: rows @ weights

    x, eye = np.random.default_rng(0).random((12, 3), np.float32), np.eye(3, dtype=np.float32)
    for name, rows, weights in (("a", x[:4], eye), ("b", x[4:8], eye), ("c", x[8:], eye[::-1])):
        fuzzcore.run(served(weights), rows, corpus=name, samples=10, task="classification")
    with pytest.raises(fuzzcore.InputError, match="--model"):
        fuzzcore.merge(["a", "b"], "m")
    with pytest.raises(fuzzcore.InputError, match=r"c cannot be merged.* answers differently"):
        fuzzcore.merge(["a", "c"], "m", model=served(eye))
    assert fuzzcore.merge(["a", "b"], "m", model=served(eye)).seeds == 8


def test_tables_get_the_bounds_of_all_their_seeds():
    model = torch.nn.Linear(2, 2)
    model.load_state_dict({"weight": torch.eye(2), "bias": torch.zeros(2)})
    a, b = np.array([[10, 12], [20, 15.5], [14, 15]]), np.array([[30, 28], [22, 40], [25, 26]])
    for name, rows in (("a", a), ("b", b)):
        fuzzcore.run(
            model, (rows, rows.argmax(1)), corpus=name, radius=0.4, oracle="label", samples=500
        )
    count = sum(len(fuzzcore.findings(name)) for name in "ab")
    merged = fuzzcore.merge(["a", "b"], "m")
    assert (merged.findings, "x0 10 to 30 (whole), x1 12 to 40" in merged.claim) == (count, True)
    for finding in fuzzcore.open("m").findings():
        distance = np.linalg.norm((finding.input - finding.seed) / [20, 28])
        assert finding.distance == pytest.approx(distance, rel=1e-5)
    assert fuzzcore.resume("m", model=model, samples=500).findings >= count


def test_findings_by_another_limit_count_only_once_they_are_judged_by_the_firsts():
    model, rng = torch.nn.Linear(3, 1), np.random.default_rng(0)
    model.load_state_dict({"weight": torch.ones(1, 3), "bias": torch.zeros(1)})
    x = rng.random((40, 3), np.float32)
    y = x.sum(1) + rng.normal(0, 1, 40) * np.repeat([0.05, 0.01], 20)
    options = {"radius": 0.15, "samples": 2000}
    first = fuzzcore.run(model, (x[:20], y[:20]), corpus="a", **options)
    second = fuzzcore.run(model, (x[20:], y[20:]), corpus="b", **options)
    merged = fuzzcore.merge(["a", "b"], "m", fail_above=0.9)
    assert (merged.claim, merged.findings) == (first.claim, first.findings)
    assert merged.uncounted == second.findings > 0
    assert not merged.gate["passed"]
    after = fuzzcore.resume("m", model=model, samples=2000)
    assert after.claim == first.claim
    assert fuzzcore.replay("m", model=model).still_failing == after.findings > first.findings


def line(weights, bias):
    model = torch.nn.Linear(2, len(bias))
    model.load_state_dict({"weight": torch.tensor(weights), "bias": torch.tensor(bias)})
    return model


#: The class is 1 if the first feature is above 0.5. The fourth row excuses the third's failures.
HALVES = line([[0.0, 0], [20, 0]], [0.0, -10])
ROWS = np.array([[0, 0], [1, 1], [0.42, 0.5], [0.52, 0.5]], np.float32)


def on_halves(corpus, rows):
    seeds = ROWS[rows], (ROWS[rows, 0] > 0.5).astype(int)
    return fuzzcore.run(HALVES, seeds, corpus=corpus, radius=0.1, queries=6000, rng=1)


def test_a_gate_needs_new_attempts_near_a_seed_that_another_source_has_dropped():
    on_halves("a", [0, 1, 2, 3])
    assert {finding.seed_index for finding in fuzzcore.open("a").findings()} <= {3}
    shutil.copytree("a", "b")
    fuzzcore.drop("b", 3)
    assert "inconclusive" in fuzzcore.merge(["a", "b"], "m", fail_above=0).gate["reason"]
    assert fuzzcore.resume("m", model=HALVES, queries=3000).seeds_broken == 1


def test_a_finding_that_a_merged_seed_excuses_does_not_count(cli):
    assert on_halves("a", [0, 1, 2]).findings == on_halves("b", [0, 1, 3]).findings == 1
    assert fuzzcore.merge(["a", "b"], "m").findings == 1
    assert "unconfirmed" in cli("findings", "m", "--uncounted").out
    assert [each["seed_index"] for each in fuzzcore.replay("m", model=HALVES).results] == [3]
    assert fuzzcore.resume("m", model=HALVES, samples=1).findings == 1


@pytest.mark.parametrize("most_read", [0, 2000])
def test_replay_fails_on_a_finding_that_is_no_longer_excused(monkeypatch, most_read):
    monkeypatch.setattr("fuzzcore.campaign.changes.add._MOST_FINDINGS_TO_READ", most_read)
    on_halves("c", [0, 1, 2])
    assert fuzzcore.add("c", (ROWS[3:], np.array([1])), model=HALVES).findings == 0
    fuzzcore.drop("c", 3)
    assert fuzzcore.replay("c", model=HALVES).still_failing == 1
    assert fuzzcore.resume("c", model=HALVES, samples=1).findings == 1
    assert fuzzcore.drop("c", 3, undo=True).findings == 0


@pytest.mark.parametrize(("sources", "skipped"), [("ab", 2), ("bc", 0)])
def test_merged_seeds_are_skipped_by_the_limit_that_holds_now(sources, skipped):
    model = line([[1.0, 0]], [0.0])
    errors = {"a": [0.045] * 6, "b": [0.01] * 4 + [0.15] * 2, "c": [0.001] * 8 + [0.02]}
    for number, name in enumerate(sources):
        a = np.linspace(0.001, 2, len(errors[name]), dtype=np.float32)
        x = np.stack([a, np.roll(a, number)], 1)
        fuzzcore.run(model, (x, a + errors[name]), corpus=name, radius=0.001, samples=500)
    fuzzcore.merge(list(sources), "m")
    after = fuzzcore.resume("m", model=model, samples=1000)
    assert (after.seeds_skipped, after.findings) == (skipped, 0)


def test_tables_that_cannot_be_merged_are_told_apart_by_column(refused):
    for name, header in (("a", "p,q"), ("b", "q,p")):
        Path(f"{name}.csv").write_text(f"{header},label\n0.1,0.2,0\n0.9,0.8,1\n")
        fuzzcore.run(HALVES, f"{name}.csv", corpus=name, samples=10)
    refused(("merge", "a", "b", "-o", "m"), "column 0 is 'p' in one and 'q'", "fuzzcore add")
