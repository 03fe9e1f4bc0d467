"""A claim states what was searched, and stays true of every finding."""

import shlex
from dataclasses import replace

import numpy as np
import pytest
import torch

import fuzzcore
from fuzzcore import testing
from fuzzcore.corpus.storage.records import encoded
from fuzzcore.inputs.ball import Ball
from fuzzcore.inputs.features import fixed_features
from fuzzcore.inputs.space import FeatureSpace
from fuzzcore.report.html.page import repro_command
from support import findings_of, offering, overwrite, raw_records, write

ROWS = np.array([[20, 1234567, 0, 7], [50, 100.5, 1, 7], [90, 3000, 0, 7], [33, 50, 1, 7]], "f4")
GREY = np.full((2, 4, 4), 100, np.uint8)
QUICK = {"corpus": "c", "preset": "mul2", "oracle": "label", "samples": 300, "rng": 1}


def only_seeds(seeds):
    """Return a model that gives class 0 to these inputs, and class 1 to all others."""

    def model(x):
        is_seed = (x.reshape(len(x), 1, -1) == seeds.reshape(len(seeds), -1)).all(2).any(1)
        return np.c_[is_seed, ~is_seed].astype("f4")

    return model


def bright(x):
    return (x.reshape(len(x), -1).mean(1) > 0.41).astype(int)


def found():
    return list(fuzzcore.open("c").findings())


def test_bounds_and_every_kind_of_frozen_feature_are_stated(caplog):
    features = {"age": {"min": 0}, "pay": {}, "job": {"values": ["a", "b"]}, "site": {}}
    summary = fuzzcore.run(only_seeds(ROWS), ROWS, features=features, radius=0.1, **QUICK)
    assert summary.claim == (
        "Every input within L2 distance 0.1 of a seed keeps the seed's class. "
        "These features are constant among the seeds, and so frozen: site. "
        "These features are frozen in a ball this small: job. "
        "Features keep to bounds from the seeds' range: age 0 to 90 (whole), pay 50 to 1234567. "
        "Features keep to their bounds: job 0 to 1."
    )
    warnings = [record.message for record in caplog.records if record.levelname == "WARNING"]
    assert any('site.\nTo test them, give each a "min"' in text for text in warnings)
    assert any("job.\nTo test them, pass a --radius of at least 1," in text for text in warnings)
    inputs, seeds = (np.stack([getattr(f, name) for f in found()]) for name in ("input", "seed"))
    assert (inputs[:, 2:] == seeds[:, 2:]).all()
    assert ((inputs[:, :2] >= [0, 50]) & (inputs[:, :2] <= [90, 1234567])).all()


def test_features_that_the_user_froze_are_stated_without_a_warning(caplog):
    features = {name: {"min": 0, "max": 2e6} for name in ("age", "pay")}
    features |= {"job": {"frozen": True}, "site": {"min": 7, "max": 7}}
    summary = fuzzcore.run(only_seeds(ROWS), ROWS, features=features, radius=0.1, **QUICK)
    assert summary.claim.endswith(
        "These features are frozen: job, site. "
        "Features keep to their bounds: age 0 to 2000000 (whole), pay 0 to 2000000."
    )
    assert "frozen" not in caplog.text


@pytest.mark.parametrize("norm", ["l2", "linf", "l1", "l0"])
@pytest.mark.parametrize("radius", [0.1, 1 / 7, 0.2, 0.999, 1, 3])
def test_a_feature_is_called_frozen_if_and_only_if_it_cannot_move(norm, radius):
    features = [fuzzcore.Feature(str(top), "integer", 0.0, float(top)) for top in range(1, 12)]
    space = FeatureSpace([*features, fuzzcore.Feature("kind", "categorical", 0.0, 20.0)])
    ball = Ball(space, norm, max(radius, 1) if norm == "l0" else radius)
    moved, distances = ball.confine(torch.eye(12), torch.zeros(12, 12))
    still = [f for f, row in zip(space.features, moved, strict=True) if not row.any()]
    assert still == fixed_features(space.to_json(), norm, ball.radius).unreachable
    assert distances.max() <= ball.radius * (1 + 1e-6)


class Rotate(fuzzcore.Mutator):
    """Move the values of a row round by some places."""

    region, limits, note_size = "transform", "the values moved round", 1

    def mutate(self, parents, step):
        x = parents.inputs
        moves = torch.randint(1, x.shape[1], (len(x), 1), generator=step.rng)
        return fuzzcore.Mutants(x.gather(1, (torch.arange(3) + moves) % 3), notes=moves.float())


class RotateByNotes(Rotate):
    def admits(self, samples):
        return samples.notes[:, 0] <= 2


@pytest.mark.parametrize("factory", [Rotate, RotateByNotes])
@pytest.mark.parametrize("last", [{}, {"min": 0, "max": 9, "frozen": True}])
def test_a_transformed_row_out_of_bounds_is_rejected_and_not_clipped(factory, last, caplog):
    x = np.array([[1, 2, 2], [2, 9, 1], [3, 1, 3], [1, 3, 3]], "f4")
    plugin, features = offering(mutators={"rotate3": factory}), {"a": {}, "b": {}, "c": last}
    summary = fuzzcore.run(
        only_seeds(x), x, features=features, plugin=plugin, mutator="rotate3", **QUICK
    )
    assert {finding.seed_index for finding in found()} == ({0} if last else {0, 2, 3})
    assert all(sorted(finding.input) == sorted(finding.seed) for finding in found())
    assert summary.rejected > 0
    assert "leave the bounds or change a frozen feature" in caplog.text


class Grow(fuzzcore.Mutator):
    """Raise every value by a tenth."""

    region, limits = "transform", "raised by up to 10%"

    def mutate(self, parents, step):
        return parents.inputs * 1.1


@pytest.mark.parametrize(
    "members",
    [{"additive": True}, {"admits": lambda self, s: (s.inputs <= s.seeds * 1.101).all(1)}],
)
def test_clipped_rows_are_kept_if_the_mutator_is_additive_or_admits_them(members):
    x = np.array([[1.5, 4.5], [2.5, 4.5], [2.6, 4.5]], "f4")
    plugin = offering(mutators={"grow": type("Keeping", (Grow,), members)})
    fuzzcore.run(only_seeds(x[:2]), x, max_seeds=2, plugin=plugin, mutator="grow", **QUICK)
    np.testing.assert_allclose(found()[0].input, [1.65, 4.5])


class Lighten(fuzzcore.Mutator):
    """Add one level."""

    region, limits = "transform", "lighter by one level"

    def mutate(self, parents, step):
        return parents.inputs + 1 / 255


class Counting(Lighten):
    """Add one level, and count."""

    note_size = 1

    def mutate(self, parents, step):
        return fuzzcore.Mutants(parents.inputs + 1 / 255, notes=parents.notes + 1)


class KeepAll(fuzzcore.Tracker):
    def update(self, trial):
        return torch.ones(len(trial))

    def coverage(self):
        return fuzzcore.Coverage(0, None)


@pytest.mark.parametrize("factory", [Lighten, Counting])
def test_a_transformation_without_admits_gets_only_seeds_as_parents(factory, caplog):
    plugin, seen = offering(mutators={"lighten": factory}, trackers={"all": KeepAll}), set()

    def model(x):
        seen.update(np.rint(x * 255).astype(int).ravel().tolist())
        return bright(x)

    chosen = {"plugin": plugin, "mutator": "lighten", "coverage": "all", "samples": 6000}
    fuzzcore.run(model, GREY, **QUICK | chosen)
    assert seen == {100, 101}
    assert ("give it an `admits`" in caplog.text) == (factory is Counting)


def test_a_transformation_that_builds_on_its_mutants_without_admits_is_refused():
    eager = type("Eager", (Lighten,), {"from_seeds": False})
    plugin = offering(mutators={"eager": eager, "counting": Counting})
    with pytest.raises(fuzzcore.InputError, match="no `admits`"):
        fuzzcore.run(bright, GREY, plugin=plugin, mutator="eager", **QUICK)
    with pytest.raises(AssertionError, match="Give it an `admits`"):
        testing.check_mutator("counting", plugin=plugin, samples=50)


@pytest.mark.parametrize("method", ["draw", "milder"])
def test_check_mutator_catches_amounts_out_of_range(method):
    class Add(fuzzcore.Transformation):
        """Add."""

        def __init__(self, setup):
            super().__init__(setup, 0.1, 0.2)

        def apply(self, images, parameters):
            return images + parameters[:, :1, None, None]

    setattr(Add, method, lambda *a: getattr(fuzzcore.Transformation, method)(*a) / 2)
    with pytest.raises(AssertionError, match=f"`{method}` gives an amount outside 0.1 to 0.2"):
        testing.check_mutator("add", plugin=offering(mutators={"add": Add}), samples=50)


def plugin_with(high=0.1, region="transform", claim="stays dark", above=0, hidden=1, cost=1):
    """Return a plugin with a mutator and an oracle, whose declarations the arguments set."""

    class Add(fuzzcore.Mutator):
        unguided, limits = True, f"lighter by up to {high}"

        def __init__(self, setup, *, factor: float = hidden):
            self.most = high * factor

        def mutate(self, parents, step):
            return parents.inputs + self.most * torch.rand(
                (len(parents), 1, 1, 1), generator=step.rng
            )

    class Dark(fuzzcore.Oracle):
        def __init__(self, setup, *, above: int = above):
            self.above, self.claim = above, claim

        def judge(self, trial):
            return fuzzcore.Verdict(trial.predicted > self.above)

    Add.region, Add.cost = region, cost
    return offering(mutators={"add": Add}, oracles={"dark": Dark})


def run_with(plugin, corpus="c", rng=1):
    chosen = {"mutator": "add", "oracle": "dark", "corpus": corpus, "rng": rng}
    return fuzzcore.run(bright, GREY, plugin=plugin, **QUICK | chosen)


@pytest.mark.parametrize(
    ("change", "phrase"),
    [
        ({"high": 0.5}, "the limits of the mutator 'add'.*up to 0.5"),
        ({"region": "ball"}, "the limits of the mutator 'add'.* in the ball"),
        ({"hidden": 3}, "the option 'factor' of the mutator 'add'.* 3"),
        ({"above": 1}, "the option 'above' of the oracle 'dark'.* 1"),
        ({"claim": "stays"}, "the claim of the oracle 'dark'.*stays dark"),
    ],
)
def test_a_plugin_with_changed_limits_options_or_claim_is_refused(change, phrase):
    run_with(plugin_with())
    run_with(changed := plugin_with(**change), "d")
    before, given = raw_records("c"), {"model": bright, "plugin": changed}
    commands = [
        lambda: fuzzcore.resume("c", samples=10, **given),
        lambda: fuzzcore.minimize("c", **given),
        lambda: fuzzcore.merge(["c", "d"], "c"),
    ]
    if "oracle" in phrase:
        commands.append(lambda: fuzzcore.replay("c", **given))
    if "claim" not in change:
        commands.append(lambda: fuzzcore.resume("c", samples=10, new_model=True, **given))
    for command in commands:
        with pytest.raises(fuzzcore.InputError, match=phrase):
            command()
    with pytest.raises(fuzzcore.InputError, match="cannot be gated"):
        fuzzcore.compare(["c", "d"], fail_if_worse=True)
    assert raw_records("c") == before


def test_a_plugin_whose_cost_has_changed_still_resumes_and_merges():
    run_with(plugin_with())
    run_with(plugin_with(cost=2), "d", rng=2)
    fuzzcore.resume("c", samples=10, model=bright, plugin=plugin_with(cost=2))
    assert fuzzcore.merge(["c", "d"], "both").samples == 610


def forget_declarations(corpus):
    """Remove the components' declarations from a header, as if the corpus had format 1."""
    header = fuzzcore.open(corpus).header
    header = replace(header, components=replace(header.components, declared={}))
    for key, record in header.records().items():
        overwrite(corpus, key.encode(), encoded(key, record))


def test_without_declarations_the_stored_limits_and_claim_are_still_checked():
    for corpus, claim in (("c", "stays dark"), ("reworded", "stays")):
        run_with(plugin_with(claim=claim), corpus)
        forget_declarations(corpus)
    with pytest.raises(fuzzcore.InputError, match="the claim of the oracle 'dark'"):
        fuzzcore.merge(["c", "reworded"], "both")
    with pytest.raises(fuzzcore.InputError, match="the claim of the oracle 'dark'"):
        fuzzcore.compare(["c", "reworded"], fail_if_worse=True)
    for change in ({"high": 0.5}, {"claim": "stays"}):
        with pytest.raises(fuzzcore.InputError, match="a plugin has changed"):
            fuzzcore.resume("c", samples=10, model=bright, plugin=plugin_with(**change))
    assert fuzzcore.resume("c", samples=10, model=bright, plugin=plugin_with()).samples == 310
    run_with(plugin_with(), "d", rng=2)
    assert fuzzcore.compare(["c", "d"]).warnings == []
    assert fuzzcore.merge(["c", "d"], "both").samples == 610


def test_the_command_to_repeat_a_campaign_has_task_and_force(cli):
    write(
        "net.py",
        """
        def model(x):
            return x.mean((1, 2, 3))[:, None] - 0.5
        """,
    )
    np.save("x.npy", np.arange(110, 150, dtype=np.uint8)[:, None, None].repeat(2, 1).repeat(2, 2))
    flags = (
        "--task",
        "classification",
        "--force",
        "--radius",
        0.5,
        "--samples",
        200,
        "--oracle",
        "label",
        "--preset",
        "mul2",
    )
    assert cli("run", "net.py:model", "x.npy", "-o", "c", *flags).code == 0
    corpus = fuzzcore.open("c")
    words = shlex.split(repro_command(corpus.header, corpus.summary(), {}))
    assert "--force" in words
    assert cli(*words[1:]).code == 0
    assert findings_of("again") == findings_of("c") != []
