"""A merge is a union: in any order, repeatable, and with shared history counted once."""

import itertools
import shutil
import tempfile
from contextlib import chdir
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import fuzzcore
from fuzzcore.corpus.state import CorpusState
from fuzzcore.corpus.storage.access import snapshot
from support import DENSE, LENET, RUN, SEEDS, assert_real, findings_of

SMALL = {"radius": 5, "max_seeds": 30, "samples": 300}


def contents(corpus):
    with snapshot(Path(corpus)) as records:
        return CorpusState.read(records)


def bitmaps(corpus):
    states = contents(corpus).states.items()
    return {key: state.arrays["covered"] for key, state in states if "covered" in state.arrays}


def queue_of(corpus):
    queue = contents(corpus).queue
    columns = (queue.columns[name].tolist() for name in ("seed_ids", "keys", "slots"))
    return [(s, k, n >= 0 and queue.inputs[n].tobytes()) for s, k, n in zip(*columns, strict=True)]


def everything(corpus):
    maps = {key: bits.tobytes() for key, bits in bitmaps(corpus).items()}
    totals = fuzzcore.open(corpus).summary().as_dict()
    for name in ("last_finding_seconds", "plateau_seconds"):
        totals[name] = round(totals[name] or 0, 6)
    return findings_of(corpus), totals, maps, queue_of(corpus)


@settings(max_examples=8, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(
    preset=st.sampled_from(["guided", "mul2", "deephunter"]),
    shared=st.sampled_from([0, 150]),
    more=st.tuples(st.sampled_from([0, 200]), st.integers(1, 400)),
    per_seed=st.sampled_from([2, 20]),
)
def test_the_order_and_repeats_of_sources_do_not_change_a_merge(preset, shared, more, per_seed):
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        coverage = ["nc", "kmnc:k=20", "ss:tolerance=3"]
        if preset == "guided":
            coverage.append("margin")
        common = SMALL | {"preset": preset, "coverage": coverage, "findings_per_seed": per_seed}
        fuzzcore.run(LENET, SEEDS, corpus="a", **common | {"samples": shared or 100, "rng": 1})
        if shared:
            fuzzcore.pack("a", "p")
            fuzzcore.resume("p", "b", samples=more[1])
        else:
            fuzzcore.run(LENET, SEEDS, corpus="b", **common | {"samples": more[1], "rng": 2})
        if more[0]:
            fuzzcore.resume("a", samples=more[0])
        fuzzcore.pack("b", "b.pack")
        merged = fuzzcore.merge(["a", "b"], "ab")
        for number, sources in enumerate([["b", "a"], ["a", "b", "b.pack"], ["b", "ab", "a"]]):
            fuzzcore.merge(sources, f"m{number}")
            ours, theirs = everything("ab"), everything(f"m{number}")
            assert ours[:3] == theirs[:3]
            assert set(ours[3]) == set(theirs[3])
        assert merged.samples == (shared or 100) + sum(more)
        for key, bits in bitmaps("ab").items():
            np.testing.assert_array_equal(bits, bitmaps("a")[key] | bitmaps("b")[key])
        best = {}
        for row in sorted(findings_of("a") + findings_of("b"), key=lambda row: row[3]):
            best.setdefault(row[0], {}).setdefault(row[2], row[3])
        kept = {seed: sorted(found.values())[:per_seed] for seed, found in best.items()}
        by_seed = itertools.groupby(findings_of("ab"), lambda row: row[0])
        assert {seed: sorted(row[3] for row in rows) for seed, rows in by_seed} == kept
        loose = [{entry for entry in queue_of(c) if entry[1] < 0} for c in ("a", "b", "ab")]
        assert loose[0] | loose[1] == loose[2]
        assert len(set(queue_of("ab"))) == len(queue_of("ab"))
        assert fuzzcore.resume("ab", samples=100).samples == merged.samples + 100


def test_campaigns_with_the_same_rng_count_their_samples_once(cli):
    cli(*RUN, "--samples", 1000)
    cli(*RUN, "--samples", 1000, "-o", "twin")
    assert cli("merge", "c", "twin", "-o", "m", "--json").json["samples"] == 1000


def test_other_mutators_join_and_only_unguided_samples_estimate_a_rate():
    random = {"preset": "mul2", "oracle": "adjacency", "samples": 900}
    unguided = fuzzcore.run(LENET, SEEDS, corpus="a", **SMALL | random)
    guided = fuzzcore.run(LENET, SEEDS, corpus="b", **SMALL)
    mixed = {"mutator": ["chain", "gradient"], "coverage": ["kmnc", "nc"]}
    fuzzcore.run(LENET, SEEDS, corpus="c", **SMALL, **mixed)
    merged = fuzzcore.merge(["a", "b", "c"], "m")
    assert merged.failure_rate == unguided.failure_rate
    assert merged.mutators["sphere"]["samples"] == 900 + guided.mutators["sphere"]["samples"]
    assert merged.coverage.keys() == {"margin", "nc", "kmnc"}
    after = fuzzcore.resume("m", samples=1500)
    assert all(after.mutators[n]["samples"] > merged.mutators[n]["samples"] for n in after.mutators)
    assert fuzzcore.check("m").whole


def test_a_tracker_that_cannot_merge_is_rebuilt_by_replay(cli):
    for name, rng in (("a", 1), ("b", 2)):
        fuzzcore.run(
            LENET, SEEDS, corpus=name, coverage=["nlc", "ss:strongest=3"], rng=rng, **SMALL
        )
    merged = cli("merge", "a", "b", "-o", "a", "--json")
    assert "'nlc' does not merge" in merged.err
    resumed = cli("resume", "a", "--samples", 1, "--json")
    assert "rebuilding nlc by replay" in resumed.err
    assert resumed.json["queries"] > merged.json["queries"] + merged.json["queue"]
    assert resumed.json["coverage"]["nlc"]["covered"] > 0
    assert resumed.json["coverage"]["ss"]["total"] == merged.json["coverage"]["ss"]["total"]
    assert "rebuilding" not in cli("resume", "a", "--samples", 1).err
    assert_real("a")


@pytest.mark.parametrize(
    ("change", "phrase"),
    [
        ({"model": DENSE}, "other models or weights"),
        ({"radius": 4}, "--radius is"),
        ({"oracle": "label"}, "oracles differ"),
        ({"mutator": "sphere:solid=true"}, "'sphere' is"),
    ],
)
def test_campaigns_that_differ_in_their_definition_are_not_merged(refused, change, phrase):
    usual = {"model": LENET, "seeds": SEEDS, "preset": "mul2", **SMALL}
    fuzzcore.run(corpus="a", **usual)
    fuzzcore.run(corpus="b", **usual | change)
    refused(["merge", "a", "b", "-o", "m"], phrase)
    refused(["merge", "a", "-o", "b"], "not among those to merge")


def test_pruning_a_merged_queue_keeps_its_coverage(cli):
    flags = {"coverage": "tknc:k=2", "mutator": "patch", "radius": 8, "max_seeds": 10}
    for rng in range(3):
        fuzzcore.run(LENET, SEEDS, corpus=f"c{rng}", rng=rng, samples=1500, **flags)
    merged = fuzzcore.merge(["c0", "c1", "c2"], "m")
    shutil.copytree("m", "whole")
    pruned = cli("prune", "m", "--json").json
    assert 0 < pruned["queue"] < pruned["queue_before"] == merged.queue
    assert findings_of("m") == findings_of("whole")
    after = fuzzcore.open("m").summary()
    assert (after.coverage, after.limits) == (merged.coverage, merged.limits)
    left = contents("m")
    inputs = np.concatenate([left.seeds, left.queue.inputs])
    assert fuzzcore.coverage(LENET, inputs, coverage="tknc:k=2").coverage == merged.coverage
    assert fuzzcore.resume("m", samples=100).samples == merged.samples + 100


def test_a_merge_in_python_applies_its_gate():
    fuzzcore.run(LENET, SEEDS, corpus="a", max_seeds=10, radius=6, queries=500, rng=1)
    assert fuzzcore.merge(["a"], "m", fail_above=0).gate["passed"] is False
