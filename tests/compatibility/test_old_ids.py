"""Findings of format 1 keep their ids, although each transformation now has findings of its own.

Release 0.1.0 made the packs, with the model, the seeds and the mutators below. `dismissed` is
`first` with every finding dismissed. So is `crowded`, which had one slot for each seed.
"""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest

import fuzzcore
from fuzzcore.corpus.packing import unpack
from fuzzcore.corpus.reader import open_findings

SAMPLE = Path(__file__).parents[1] / "formats" / "1" / "transformations"
MUTATORS = ["rotate:low=-60,high=60", "brightness:low=-0.6,high=0.6", "noise:low=0.01,high=0.4"]
#: For each pack, the seed, the outcome and the mutator of each id, as that release gave them.
OLD = {
    name: {id_: tuple(what) for id_, what in ids.items()}
    for name, ids in json.loads((SAMPLE / "ids.json").read_text()).items()
}


@pytest.fixture(autouse=True)
def _sample(tmp_path):
    shutil.copytree(SAMPLE, tmp_path, dirs_exist_ok=True)
    for name in ("first", "second", "dismissed", "crowded"):
        unpack(tmp_path / f"{name}.pack", tmp_path / name)


def records(corpus):
    with open_findings(Path(corpus)) as reader:
        return {record.id: record for record in reader.findings}


def ids(corpus):
    """Return what each id stands for, after checking that the corpus has no duplicates."""
    found = list(fuzzcore.open(corpus).findings())
    by_id = {each.id: (each.seed_index, each.outcome, each.mutator) for each in found}
    assert len(found) == len(by_id) == len(set(by_id.values()))
    assert fuzzcore.check(corpus).whole
    return by_id


def amount(record):
    return abs(record.notes[0])


def resume(corpus, samples=3000, **settings):
    return fuzzcore.resume(corpus, model="model.onnx", samples=samples, **settings)


def run(corpus):
    settings = {"mutator": MUTATORS, "oracle": "adjacency:within=radius", "rng": 7}
    fuzzcore.run("model.onnx", "seeds.npy", corpus=corpus, samples=3000, **settings)


@pytest.mark.parametrize("settings", [{}, pytest.param({"workers": 2}, marks=pytest.mark.slow)])
def test_a_milder_example_replaces_the_one_under_the_old_id(cli, settings):
    before = records("first")
    assert ids("first.pack") == OLD["first"]
    resume("first", **settings)
    after = records("first")
    assert OLD["first"].items() < ids("first").items()
    assert all(amount(after[id_]) <= amount(old) for id_, old in before.items())
    assert sum(amount(after[id_]) < amount(old) for id_, old in before.items()) > 8
    assert all(record.extent == amount(record) for record in after.values())
    # The corpus has all that the older pack has.
    assert cli("pack", "first", "-o", "first.pack").code == 0
    assert cli("check", "first", "--salvage", "saved").code == 0
    assert ids("saved") == ids("first.pack") == ids("first")
    assert all(cli("show", "first", id_).code == 0 for id_ in list(after)[:4])


def test_an_old_example_is_not_replaced_by_a_stronger_one():
    before = records("first")
    resume("first", samples=30)
    after = records("first")
    assert all(after[id_].extent <= amount(old) for id_, old in before.items())


def test_a_new_finding_has_the_same_id_in_any_campaign():
    resume("first")
    run("new")
    fresh = {what: id_ for id_, what in ids("new").items()}
    added = {id_: what for id_, what in ids("first").items() if id_ not in OLD["first"]}
    shared = {id_: what for id_, what in added.items() if what in fresh}
    assert len(shared) > 10
    assert all(fresh[what] == id_ for id_, what in shared.items())
    assert not ids("new").keys() & OLD["first"].keys()


def test_minimize_lowers_the_amounts_under_the_old_ids():
    before = records("first")
    result = fuzzcore.minimize("first", model="model.onnx")
    after = records("first")
    assert ids("first") == OLD["first"]
    assert all(after[id_].extent <= amount(old) for id_, old in before.items())
    milder = sum(after[id_].extent < amount(old) for id_, old in before.items())
    assert milder == sum(each["milder"] for each in result.transformations.values()) > 8


def test_old_ids_outlast_a_drop_and_a_new_model():
    fuzzcore.drop("first", 0)
    resume("first", samples=500)
    fuzzcore.drop("first", 0, undo=True)
    assert OLD["first"].items() < ids("first").items()
    before = ids("first")
    fuzzcore.resume("first", model=scaled_model(2), new_model=True, samples=500)
    assert before.items() <= ids("first").items()


def test_a_finding_that_was_fixed_gets_its_old_id_when_it_fails_again():
    fuzzcore.resume("first", model=scaled_model([1, 1, 0.2]), new_model=True, samples=1)
    fixed = {
        each["id"]: OLD["first"][each["id"]] for each in fuzzcore.findings("first", fixed=True)
    }
    assert fixed
    resume("first", new_model=True)
    assert fixed.items() < ids("first").items()


def test_old_ids_outlast_another_oracle_and_added_seeds():
    resume("first", oracle=["-adjacency", "+label"], samples=500)
    assert len(ids("first")) > len(OLD["first"])
    fuzzcore.add("first", 255 - np.load("seeds.npy"), model="model.onnx")
    resume("first", oracle=["-label", "+adjacency:within=radius"])
    assert OLD["first"].items() < ids("first").items()


def scaled_model(factors):
    """Return the file of a model whose scores are the sample's times these factors."""
    model = onnx.load("model.onnx")
    last = model.graph.initializer[-1]
    weights = np.float32(factors) * onnx.numpy_helper.to_array(last)
    last.CopyFrom(onnx.numpy_helper.from_array(weights, last.name))
    onnx.save(model, "scaled.onnx")
    return "scaled.onnx"


@pytest.mark.parametrize("order", [["first", "second"], ["second", "first"]])
def test_two_old_campaigns_that_give_one_id_to_two_mutators_lose_no_finding(order):
    assert any(OLD["second"].get(id_, what) != what for id_, what in OLD["first"].items())
    fuzzcore.merge(order, "both")
    assert OLD[order[0]].items() < ids("both").items()
    assert set(ids("both").values()) == {*OLD["first"].values(), *OLD["second"].values()}
    before = ids("both")
    resume("both")
    assert before.items() <= ids("both").items()


@pytest.mark.parametrize("order", [["first", "new"], ["new", "first"]])
def test_an_old_and_a_new_campaign_merge_under_the_ids_of_the_first(order):
    run("new")
    sources = {name: ids(name) for name in order}
    assert set(sources["first"].values()) & set(sources["new"].values())
    fuzzcore.merge(order, "both")
    assert sources[order[0]].items() <= ids("both").items()
    assert set(ids("both").values()) == {*sources["first"].values(), *sources["new"].values()}
    # A corpus that is merged in place keeps its ids, even if it is named last.
    fuzzcore.merge(order, order[1])
    assert sources[order[1]].items() <= ids(order[1]).items()


def test_old_dismissals_hold_until_an_example_is_much_milder_or_much_closer():
    judged = records("dismissed")
    assert fuzzcore.open("dismissed").summary().dismissed == len(judged)
    for _ in range(6):  # Small steps must not wear a dismissal down.
        resume("dismissed", samples=300)
    after, states = records("dismissed"), set()
    for finding in fuzzcore.open("dismissed").findings():
        old, new = judged.get(finding.id), after[finding.id]
        is_covered = old and 2 * amount(new) >= amount(old) and 2 * new.distance >= old.distance
        assert finding.dismissed == bool(is_covered)
        states.add((bool(old), finding.dismissed))
    assert states == {(True, True), (True, False), (False, False)}


def test_an_old_dismissal_hides_no_much_milder_example_before_its_mutator_is_loaded():
    with open_findings(Path("dismissed")) as reader:
        old, dismissals = reader.findings[0], reader.dismissals
    assert (old.steps, old.extent) == ("rotate 32°", None)
    new = replace(old, distance=0.9 * old.distance, has_own_id=True)
    assert replace(new, notes=[20.0, 0, 0], extent=20.0) in dismissals
    assert replace(new, notes=[10.0, 0, 0], extent=10.0) not in dismissals


@pytest.mark.parametrize("name", ["dismissed", "crowded"])
def test_a_gate_waits_for_the_failures_that_old_examples_hid(name):
    stored = fuzzcore.open(name).summary()
    assert stored.dismissed == stored.findings
    assert stored.doubts["unjudged"] > 0
    assert not stored.gated(0).gate["passed"]
    # One hidden failure is so rare that several searches in a row may miss it.
    for _ in range(50):
        resume(name)
        summary = fuzzcore.dismiss(name, ids(name))
        if summary.doubts["unjudged"] == 0:
            break
        assert not summary.gated(0).gate["passed"]
    assert summary.doubts["unjudged"] == 0
    assert summary.findings > stored.findings
