"""Each transformation has findings of its own, whose examples are the mildest that fail."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import fuzzcore
from fuzzcore.corpus.reader import open_findings
from fuzzcore.corpus.schema.dismissals import Dismissals
from fuzzcore.corpus.schema.ranking import best_findings
from fuzzcore.engine.fuzzer import Engine
from support import LENET, SEEDS, offering, onnx_scores

GREY = np.full((1, 8, 8), 100, np.uint8)


def records(corpus):
    with open_findings(Path(corpus)) as reader:
        return reader.findings


def assert_real(corpus):
    found = list(fuzzcore.open(corpus).findings())
    answers = onnx_scores(LENET, np.stack([each.input for each in found])).argmax(1)
    assert answers.tolist() == [each.predicted for each in found]
    assert all(each.predicted != each.label for each in found)


class Stripe(fuzzcore.Transformation):
    """Its first pixel tells the amount. The second makes a milder image the farther one."""

    verb = "stripe"

    def __init__(self, setup):
        super().__init__(setup, -50, 50, grain=1)

    def apply(self, images, parameters):
        images = images.clone()
        images[:, 0, 0, 0] += parameters[:, 0] / 255
        images[:, 0, 0, 1] += (150 - 3 * parameters[:, 0].abs()) / 255
        return images


def failing_at(*amounts):
    def model(images):
        return np.isin((images[:, 0, 0, 0] * 255).round() - 100, amounts).astype(int)

    return model


def run_stripe(model, corpus="c", mutator=Stripe, **settings):
    plugin = offering(mutators={"stripe": mutator})
    settings = {"samples": 1500, "rng": 1, "oracle": "label", "force": True} | settings
    fuzzcore.run(model, GREY, corpus=corpus, mutator="stripe", plugin=plugin, **settings)
    return plugin


@pytest.mark.parametrize(("rng", "per_seed"), [(0, 1), (1, 2), (2, 20)])
def test_each_mutator_keeps_the_mildest_failures_that_were_seen(monkeypatch, rng, per_seed):
    seen, count = [], Engine._count_search
    measures = {
        "rotate": lambda notes: abs(notes[0]),
        "translate": lambda notes: float(np.float32(np.hypot(*notes[:2]))),
        "contrast": lambda notes: abs(notes[0] - 1),
        "chain": lambda notes: 0,
    }

    def record(engine, mutator, part):
        name, results = engine.mutators[mutator].name, part.results
        for row in results.significant[0].nonzero()[0]:
            rank = measures[name](part.samples.notes[row].tolist()), results.distances[row]
            seen.append((rank, name, results.seed_ids[row], results.outcome[0, row]))
        count(engine, mutator, part)

    monkeypatch.setattr(Engine, "_count_search", record)
    specs = ["rotate:low=-90,high=90", "translate:low=-9,high=9", "contrast:low=0,high=2"]
    specs.append("chain:rule=deeptest")
    settings = {"max_seeds": 12, "oracle": "label", "findings_per_seed": per_seed, "rng": rng}
    fuzzcore.run(LENET, SEEDS, corpus="c", mutator=specs, samples=2000, batch_size=64, **settings)
    summary = fuzzcore.resume("c", samples=2000)
    expected, kept = {}, {}
    for rank, name, seed, outcome in sorted(seen):
        if len(expected.setdefault((name, seed), {})) < per_seed:
            expected[name, seed].setdefault(outcome, rank)
    for each in records("c"):
        rank = measures[each.mutator](each.notes), each.distance
        kept.setdefault((each.mutator, each.seed), {})[each.outcome] = rank
        assert each.extent == (None if each.mutator == "chain" else pytest.approx(rank[0]))
    assert kept == expected
    for name, totals in summary.mutators.items():
        seeds = {each["seed_index"] for each in fuzzcore.findings("c", mutator=name)}
        assert len(seeds) == totals["seeds_broken"]
    assert {name for name, _ in kept} >= {"rotate", "translate", "chain"}
    assert_real("c")


def test_the_amount_counts_before_the_distance_in_a_search_and_in_a_merge():
    model = failing_at(7, 20, 45)
    plugin = run_stripe(model)
    assert [each.steps for each in records("c")] == ["stripe 7"]

    class Strong(Stripe):
        def amounts(self, rows, rng):
            return torch.full((rows,), 45.0)

    run_stripe(model, "strong", Strong, rng=2)
    assert records("strong")[0].distance < records("c")[0].distance
    for name, order in {"one": ["c", "strong"], "other": ["strong", "c"]}.items():
        fuzzcore.merge(order, name, model=model, plugin=plugin)
        assert [each.steps for each in records(name)] == ["stripe 7"]


def test_minimize_finds_the_least_amount_beyond_a_gap_and_on_the_other_side():
    model = failing_at(-3, *range(10, 51))
    plugin = run_stripe(model, samples=4, rng=3)
    (old,) = records("c")
    assert old.extent >= 10
    result = fuzzcore.minimize("c", model=model, plugin=plugin)
    (new,) = records("c")
    assert (new.id, new.steps, new.extent) == (old.id, "stripe -3", 3)
    assert new.distance == pytest.approx(np.hypot(3, 141) / 255)
    assert result.after == new.distance > old.distance
    change = {"findings": 1, "milder": 1, "before": old.steps, "after": "stripe -3"}
    assert result.transformations == {"stripe": change}
    assert fuzzcore.minimize("c", model=model, plugin=plugin).improved == 0


def test_minimize_prints_amounts_and_no_distance_for_transformations(cli):
    settings = {"max_seeds": 5, "samples": 60, "rng": 1}
    fuzzcore.run(LENET, SEEDS, corpus="c", mutator="rotate:low=-90,high=90", **settings)
    text = cli("minimize", "c").out
    assert "are milder. The median went from rotate" in text
    assert "distance" not in text
    assert_real("c")


@pytest.mark.parametrize("extent", [20.0, 0.0, -20.0])
def test_a_dismissal_covers_its_own_example_but_none_at_under_half_the_amount(extent):
    run_stripe(failing_at(20))
    judged = replace(records("c")[0], extent=extent)
    dismissals = Dismissals().adding([judged])
    assert judged in dismissals
    assert replace(judged, extent=extent + 1) in dismissals
    assert (replace(judged, extent=extent - 10) in dismissals) == (extent > 0)
    milder = replace(judged, extent=extent - 11, distance=2 * judged.distance)
    assert milder not in dismissals
    both = Dismissals.union([dismissals, Dismissals().adding([milder])])
    assert judged in both
    assert milder in both
    assert both.includes(dismissals)


def test_restoring_a_finding_leaves_another_mutators_dismissal():
    run_stripe(failing_at(20))
    one = records("c")[0]
    other = replace(one, mutator="other")
    assert other not in Dismissals().adding([one])
    dismissals = Dismissals().adding([one, other]).without([one])
    assert (one in dismissals, other in dismissals) == (False, True)


def test_examples_are_compared_by_distance_if_one_has_no_extent():
    run_stripe(failing_at(20))
    new = records("c")[0]
    near, far = (replace(new, extent=None, distance=new.distance * share) for share in (0.5, 2))
    for versions, best in (([near, new], near), ([far, new], new)):
        assert best_findings(versions, 1) == best_findings(versions[::-1], 1) == [best]


def test_an_extent_that_is_no_number_is_blamed_on_its_plugin():
    class Broken(Stripe):
        def extent(self, parameters):
            return parameters[:, 0] * torch.nan

    with pytest.raises(fuzzcore.FuzzcoreError, match=r"stripe.*NaN for extents"):
        run_stripe(failing_at(20), mutator=Broken)
