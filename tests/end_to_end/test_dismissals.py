"""A dismissal covers the example that was judged, and hides nothing else."""

from dataclasses import replace

import numpy as np
import pytest

import fuzzcore
from fuzzcore.corpus.reader import open_findings
from fuzzcore.corpus.schema.dismissals import Dismissals
from support import LENET, SEEDS

IMAGES = np.array([127, 128, 127, 250], np.uint8).reshape(4, 1, 1).repeat(8, 1).repeat(8, 2)
LABELS = np.array([0, 0, 0, 1])
SEEDS_IN_GREY = IMAGES, LABELS


def by_brightness(images):
    margin = (images.mean((1, 2, 3)) - 0.52) * 100
    return np.c_[-margin, margin]


def run(name, **settings):
    settings = {"samples": 1000, "rng": 1, **settings}
    return fuzzcore.run(by_brightness, SEEDS_IN_GREY, corpus=name, **settings)


def found(name):
    return list(fuzzcore.open(name).findings())


def dismiss_all(name):
    return fuzzcore.dismiss(name, [finding.id for finding in found(name)])


@pytest.mark.parametrize(("low", "counts"), [(20, False), (8, True)])
def test_a_dismissal_does_not_cover_an_example_at_under_half_the_distance(low, counts):
    run("a", mutator="brightness:low=30/255,high=30/255")
    dismiss_all("a")
    with open_findings(fuzzcore.open("a").path) as reader:
        entry, dismissals = reader.findings[0], reader.dismissals
    closer = replace(entry, distance=entry.distance * low / 30, steps=f"brightness +{low}/255")
    assert entry in dismissals
    assert (closer not in dismissals) == counts


def test_a_search_reopens_a_finding_when_it_comes_much_closer():
    settings = {"max_seeds": 20, "radius": 8, "rng": 1}
    fuzzcore.run(LENET, SEEDS, corpus="c", mutator="gradient:steps=1", samples=20, **settings)
    judged = {f.id: f.distance for f in found("c")}
    dismiss_all("c")
    after = fuzzcore.resume("c", samples=6000)
    states = {f.dismissed for f in found("c") if f.id in judged}
    assert False in states
    for finding in found("c"):
        assert finding.dismissed == (finding.distance >= judged.get(finding.id, np.inf) / 2)
    assert after.dismissed == sum(finding.dismissed for finding in found("c"))
    assert dismiss_all("c").dismissed == after.findings


@pytest.mark.parametrize("dismissed", ["occlude", "brightness"])
def test_a_dismissal_does_not_cover_another_transformation_at_any_distance(dismissed):
    specs = {"occlude": "occlude:low=7,high=8,fill=1", "brightness": "brightness"}
    for name, spec in specs.items():
        run(name, mutator=spec)
    assert dismiss_all(dismissed).gated(0.25).gate["passed"]
    merged = fuzzcore.merge(list(specs), "both")
    weak = [f for f in found("both") if f.seed_index < 3]
    assert len(weak) == 6
    assert all(f.dismissed == (f.mutator == dismissed) for f in weak)
    assert not merged.gated(0.25).gate["passed"]
    assert dismiss_all("both").gated(0.25).gate["passed"]


def test_a_gate_fails_until_the_findings_of_every_transformation_are_dismissed():
    run("c", mutator=["occlude:low=7,high=8,fill=1", "brightness"])
    closer = [finding.id for finding in found("c") if finding.mutator == "brightness"]
    assert fuzzcore.dismiss("c", closer).seeds_dismissed == 0
    after = fuzzcore.resume("c", samples=1000, model=by_brightness, fail_above=0)
    assert not after.gate["passed"]
    states = {(f.mutator, f.dismissed) for f in found("c")}
    assert states == {("occlude", False), ("brightness", True)}
    dismiss_all("c")
    assert fuzzcore.resume("c", samples=1000, model=by_brightness, fail_above=0).gate["passed"]


def test_a_chain_of_other_steps_is_another_transformation():
    run("c", mutator="chain:of=brightness:contrast")
    with open_findings(fuzzcore.open("c").path) as reader:
        entry = replace(reader.findings[0], steps="translate 2 px left and 1 px up, then fog 0.3")
    dismissals = Dismissals().adding([entry])
    assert replace(entry, steps="translate 1 px right and 0 px up, then fog 0.25") in dismissals
    assert replace(entry, steps="translate 2 px left and 1 px up, then rain 0.3") not in dismissals


def test_a_dismissed_finding_takes_no_slot():
    settings = {"max_seeds": 10, "radius": 4, "rng": 1, "findings_per_seed": 1}
    first = fuzzcore.run(LENET, SEEDS, corpus="c", samples=2000, **settings)
    ids = {finding.id for finding in found("c")}
    assert first.findings == first.seeds == 10
    assert dismiss_all("c").gated(0).gate["reason"].startswith("inconclusive")
    fuzzcore.pack("c", "before.pack")
    assert fuzzcore.resume("c", samples=2000).seeds_dismissed == 0
    fuzzcore.merge(["c", "before.pack"], "merged")
    for name in ("c", "merged"):
        assert ids <= {finding.id for finding in found(name)}
        assert {f.seed_index for f in found(name) if not f.dismissed} == {
            f.seed_index for f in found("before.pack")
        }
    # Taking the dismissals back loses nothing, although the seeds then have more than their slots.
    before = fuzzcore.dismiss("c", ids, undo=True).findings
    assert fuzzcore.resume("c", samples=500).findings == before > 10
    assert fuzzcore.check("c").whole
