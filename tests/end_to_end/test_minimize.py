"""Minimising findings: they come closer to their seeds, and stay valid."""

import json
import signal
import statistics
import time
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

import fuzzcore
from support import (
    DENSE,
    LENET,
    RUN,
    SEEDS,
    Around,
    assert_real,
    counts_of,
    digits,
    distances_in_levels,
    findings_of,
    finish,
    lenet,
    mutator_for,
    offering,
    onnx_scores,
    process,
    setup_for,
)

FEW = {"corpus": "c", "max_seeds": 20, "preset": "mul2", "samples": 600, "rng": 1}
#: At a large radius, the rule of `mul2` excuses most of what lies close to a seed.
NEAREST = {"oracle": "adjacency"}


def found(corpus="c"):
    return list(fuzzcore.open(corpus).findings())


def shrunk(**settings):
    """Minimise, check that the findings and counts stay, and return the ratio of the medians."""
    before, counts = found(), counts_of("c")
    result = fuzzcore.minimize("c", **settings)
    after = found()
    assert [(f.id, f.outcome) for f in after] == [(f.id, f.outcome) for f in before] != []
    assert all(new.distance <= old.distance for new, old in zip(after, before, strict=True))
    assert (counts_of("c"), fuzzcore.check("c").whole, result.left) == (counts, True, 0)
    assert result.after == statistics.median(f.distance for f in after)
    return result.after / result.before


@pytest.mark.parametrize(("black_box", "most"), [(False, 0.2), (True, 0.35)])
@pytest.mark.slow
def test_minimize_shrinks_the_median_distance_on_lenet5(data, black_box, most):
    model = data / "mnist/models/deephunter_lenet5.onnx"
    fuzzcore.run(
        model, data / "mnist/mul2_inputs1000.npz", **FEW | {"max_seeds": 80}, radius=11, **NEAREST
    )
    assert shrunk(black_box=black_box) <= most
    assert_real("c", model)
    assert fuzzcore.replay("c").not_reproduced == 0


@pytest.mark.parametrize(("norm", "radius"), [("l2", 9), ("linf", 0.7), ("l1", 200), ("l0", 300)])
def test_minimize_shrinks_findings_in_every_norm(norm, radius):
    fuzzcore.run(LENET, SEEDS, norm=norm, radius=radius, **FEW, **NEAREST)
    assert shrunk() < 0.3
    assert_real("c")
    inputs, seeds = (np.stack([getattr(f, name) for f in found()]) for name in ("input", "seed"))
    distances = [f.distance for f in found()]
    np.testing.assert_allclose(distances_in_levels(inputs, seeds, norm), distances, rtol=1e-5)
    shares = torch.from_numpy(onnx_scores(LENET, inputs)).softmax(1).amax(1)
    np.testing.assert_allclose([f.confidence for f in found()], shares, atol=1e-3)


def test_minimize_reaches_the_known_optimum_of_a_linear_model():
    weights = torch.randn(64, generator=torch.Generator().manual_seed(0))
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 2))
    model[1].weight.data = torch.stack([0 * weights, weights / weights.norm()])
    model[1].bias.data = torch.tensor([0.2 + model[1].weight.data[1].sum() / 2, 0])
    fuzzcore.run(model, np.full((1, 8, 8), 0.5, np.float32), radius=2, **FEW)
    shrunk(model=model)
    assert 0.2 < found()[0].distance < 0.204


@pytest.mark.slow
def test_a_model_of_bare_labels_is_minimized_within_the_query_limit():
    network, rows = lenet(), []

    def labels(x):
        rows.append(len(x))
        return network(torch.from_numpy(x)).argmax(1).numpy()

    fuzzcore.run(labels, SEEDS, radius=9, **FEW, **NEAREST)
    rows.clear()
    part = fuzzcore.minimize("c", model=labels, queries=3000)
    assert (part.stopped, part.queries) == ("queries", sum(rows))
    assert 2500 < part.queries <= 3000
    assert 0 < part.left < part.findings
    assert fuzzcore.minimize("c", model=labels).after < 0.4 * part.before
    assert_real("c")
    assert {f.confidence for f in found()} == {None}


def test_another_black_box_is_refused_because_the_findings_do_not_reproduce():
    def labels_of(network):
        return lambda x: network(torch.from_numpy(x)).argmax(1).numpy()

    fuzzcore.run(labels_of(lenet()), SEEDS, radius=9, **FEW | {"max_seeds": 5})
    before = findings_of("c")
    assert all(labels_of(lenet(DENSE))(f.seed[None]) == f.label for f in found())
    with pytest.raises(fuzzcore.InputError, match="not the one"):
        fuzzcore.minimize("c", model=labels_of(lenet(DENSE)))
    assert findings_of("c") == before


def test_nan_findings_of_a_guided_search_come_closer_and_still_give_nan():
    model = Around(after=lambda y: y + (8 - y[:, 8:9]).log())
    flags = {"oracle": ["nonfinite", "label"], "preset": "guided", "radius": 4, "max_seeds": 10}
    fuzzcore.run(model, SEEDS, **FEW | flags)
    before = [f.distance for f in found() if f.oracle == "nonfinite"]
    shrunk(model=model)
    after = [f for f in found() if f.oracle == "nonfinite"]
    assert sum(f.distance for f in after) < 0.9 * sum(before)
    inputs = torch.tensor(np.stack([f.input for f in after]))
    assert not model(inputs).isfinite().any()
    assert Around()(inputs)[:, 8].median() > 8.01  # They fail by more than a rounding error.


def test_two_models_still_disagree_on_minimized_examples():
    fuzzcore.run(LENET, SEEDS, against=DENSE, radius=9, **FEW)
    assert shrunk() < 0.3
    inputs = np.stack([f.input for f in found()])
    assert (onnx_scores(LENET, inputs).argmax(1) != onnx_scores(DENSE, inputs).argmax(1)).all()


def test_table_rows_keep_their_feature_types_and_lose_needless_changes():
    features = {
        "age": {"type": "integer", "min": 0, "max": 100},
        "pay": {"type": "real", "min": 0, "max": 1000},
        "town": {"values": ["a", "b", "c"]},
        "sex": {"values": ["f", "m"], "frozen": True},
    }

    def price(x):
        return x[:, :1] + 100 * x[:, 3:]

    x = np.array([[40, 500, 1, 0], [50, 20, 2, 1]], np.float32)
    flags = {"task": "regression", "oracle": "metamorphic:tolerance=10.5", "radius": 1.2}
    fuzzcore.run(price, x, features=features, **flags, **FEW)
    shrunk(model=price)
    steps = {f"age: {age} to {age + move}" for age in (40, 50) for move in (-11, 11)}
    assert {f.steps for f in found()} == steps


def test_an_input_that_makes_the_model_raise_comes_closer():
    def refuse_bright_corners(x):
        if (x[:, 0, 0, 0] > 0.6).any():
            raise ValueError("too bright")
        return x

    model = Around(before=refuse_bright_corners)
    fuzzcore.run(model, SEEDS, **FEW | {"max_seeds": 1}, radius=6)
    shrunk(model=model)
    (raising,) = (f for f in found() if f.oracle == "exception")
    assert raising.input[0, 0, 0] > 0.6 > raising.distance / 2


def bright(x):
    return (x.reshape(len(x), -1).mean(1) > 0.56).astype(int)


@pytest.mark.parametrize(
    ("mutator", "steps"),
    [
        ("brightness", "brightness +15/255"),
        ("contrast", "contrast 1.114"),
        ("brightness:low=20/255,high=30/255", "brightness +20/255"),
        ("chain:rule=deeptest,of=blur:brightness:jpeg", "brightness +15/255"),
    ],
)
def test_a_transformation_becomes_the_mildest_that_fails(mutator, steps):
    x = np.full((1, 8, 8), 128, np.uint8)
    fuzzcore.run(bright, x, mutator=mutator, **FEW | {"samples": 12})
    shrunk(model=bright)
    (finding,) = found()
    assert finding.steps == steps
    assert (finding.input * 255).round().min() == (148 if "20" in steps else 143)


@pytest.mark.parametrize("spec", ["chain", "blur:high=9", "median:high=9", "translate", "jpeg"])
def test_milder_variants_keep_to_their_mutators_limits(spec):
    x, y = digits()
    setup = setup_for(x[:60, None], y[:60])
    mutator, rng = mutator_for(setup, spec), torch.Generator().manual_seed(0)
    seeds = setup.seeds.inputs(slice(None))
    if spec == "chain":
        steps = torch.zeros(60, 12, 4)
        for _ in range(3):
            mutator._add_step(seeds.clone(), None, steps, torch.ones(60, 18), rng)
        variants = mutator.simplify(seeds, steps.flatten(1))
        kinds = variants.notes.view(-1, 12, 4)[:, :, 0]
        assert set(kinds.count_nonzero(1).tolist()) == {2, 3}
        assert (kinds[:, :2] > 0).all()
    else:
        amounts = mutator.simplify(seeds, mutator.draw(60, rng)).notes[:, 0]
        assert mutator.low <= amounts.min() < amounts.max() <= mutator.high
        assert "median" not in spec or (amounts % 2 == 1).all()


def test_faulty_variants_raise_an_error_that_names_their_plugin():
    class Faulty(fuzzcore.Transformation):
        def __init__(self, setup):
            super().__init__(setup, 0, 0.3)

        def apply(self, images, parameters):
            return images + parameters[:, :1, None, None]

        def milder(self, parameters):
            return super().milder(parameters) * torch.nan

    flags = {"model": bright, "plugin": offering(mutators={"faulty": Faulty})}
    fuzzcore.run(seeds=np.full((1, 8, 8), 128, np.uint8), mutator="faulty", **flags, **FEW)
    before = findings_of("c")
    with pytest.raises(fuzzcore.RunError, match=r"'faulty'.*NaN"):
        fuzzcore.minimize("c", **flags)
    assert findings_of("c") == before


@pytest.mark.slow
def test_ctrl_c_saves_the_examples_that_were_minimized_so_far(cli):
    cli(*RUN, "--samples", 3000)
    before = findings_of("c")
    with process("minimize", "c", "--black-box", "--batch-size", 8, "--json") as child:
        while findings_of("c") == before and child.poll() is None:
            time.sleep(0.1)
        child.send_signal(signal.SIGINT)
        result = finish(child)
    part = json.loads(result.out)
    assert (result.code, part["stopped"], part["findings"]) == (130, "signal", len(before))
    assert 0 < part["improved"] == len(set(findings_of("c")) - set(before))
    assert_real("c")
    assert cli("minimize", "c", "--json").json["improved"] == part["left"]
    closest = {f.id: f.distance for f in found()}
    cli("resume", "c", "--samples", 1000)
    assert all(f.distance <= closest.get(f.id, 9) for f in found())


def test_minimize_refuses_a_pack_and_another_model(cli, refused):
    cli(*RUN, "--samples", 300)
    cli("pack", "c", "-o", "p")
    refused(["minimize", "p"], "never written to")
    Path("c/run.lock").touch()
    refused(["minimize", "c", "--model", DENSE], "not the one that this corpus tests")


def ramp(x):
    """Class 1 once the first two values outweigh the last by enough."""
    x = x.reshape(len(x), -1)
    return np.stack([0 * x[:, 0], 2 * x[:, 0] + x[:, 1] - x[:, -1] - 1.3], 1)


HALF = np.full((1, 2, 2), 0.5, np.float32)


def none_falls(self, samples):
    return (samples.inputs >= samples.seeds).flatten(1).all(1)


@pytest.mark.parametrize("keeper", ["screen", "admits", "limits"])
def test_examples_keep_to_a_screen_and_to_their_mutator(keeper):
    class Raise(fuzzcore.Mutator):
        region, limits = "ball", "no value falls" * (keeper == "limits")

        def mutate(self, parents, step):
            return parents.inputs + 0.3 * torch.rand(parents.inputs.shape, generator=step.rng)

    class Class(fuzzcore.Oracle):
        def judge(self, trial):
            return fuzzcore.Verdict(trial.predicted != trial.labels)

    if keeper != "limits":
        setattr(Class if keeper == "screen" else Raise, keeper, none_falls)
    plugin = offering(mutators={"raise": Raise}, oracles={"class": Class})
    fuzzcore.run(ramp, HALF, plugin=plugin, mutator="raise", oracle="class", radius=1, **FEW)
    assert shrunk(model=ramp, plugin=plugin) < 1
    fuzzcore.minimize("c", model=ramp, plugin=plugin)
    (finding,) = found()
    assert (finding.input >= finding.seed).all()
    assert finding.steps == "raise, then minimised"


def test_no_example_moves_to_where_its_claim_excuses_it():
    def two_sides(x):
        x = x.reshape(len(x), -1)
        return np.stack([0 * x[:, 0], np.maximum(x[:, 0] - 0.6, 0.3 - x[:, 1])], 1)

    x = np.array([[[0.5, 0.5]], [[0.62, 0.15]]], np.float32)
    fuzzcore.run(two_sides, x, radius=0.4, **FEW)
    shrunk(model=two_sides)
    assert all(np.linalg.norm(f.input - x[1 - f.seed_index]) > 0.4 for f in found())


@pytest.mark.parametrize("scale", [1e-6, 1, 1e6])
@pytest.mark.parametrize("masked", [False, True])
def test_minimize_reaches_the_optimum_at_any_scale_of_the_scores(scale, masked):
    def model(x):
        return scale * np.c_[ramp(x), np.full(len(x), -np.inf if masked else -1)]

    fuzzcore.run(model, HALF, radius=0.5, **FEW)
    shrunk(model=model)
    assert 1 < found()[0].distance / (0.3 / 6**0.5) < 1.05


def test_nan_findings_and_wrong_classes_of_one_seed_both_come_closer():
    def model(x):
        return np.where(x[:, 0, 1, :1] > 0.7, np.nan, ramp(x))

    fuzzcore.run(model, HALF, radius=0.5, **FEW)
    shrunk(model=model)
    by_answer = {finding.predicted: finding for finding in found()}
    assert 0.2 < by_answer[-1].distance < 0.22
    assert by_answer[-1].confidence is None
    assert 1 < by_answer[1].distance / (0.3 / 6**0.5) < 1.05


def test_a_minimized_crash_has_the_message_of_its_new_example():
    def model(x):
        if (top := x[:, 0, 0, 0].max()) > 0.6:
            raise ValueError(f"{top:.3f} is too bright")
        return ramp(0 * x)

    fuzzcore.run(model, HALF, radius=0.5, **FEW | {"samples": 30})
    assert shrunk(model=model) < 0.5
    (finding,) = found()
    assert finding.symptom.endswith(f"{finding.input[0, 0, 0]:.3f} is too bright")


def test_a_closer_example_that_breaks_a_claim_updates_the_summary():
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(4, 2))
    model[1].weight.data = torch.tensor([[0.0, 0, 0, 0], [2, 1, 0, -1]])
    model[1].bias.data = torch.tensor([0, -1.3])
    fuzzcore.run(model, HALF, radius=0.5, **FEW)
    fuzzcore.verify(model, HALF, corpus="c", radius=0.15, time=1e-9)
    assert fuzzcore.open("c").summary().claims[0]["broken"] == 0
    fuzzcore.minimize("c", model=model)
    assert fuzzcore.open("c").summary().claims[0]["broken"] == 1


@pytest.mark.parametrize("labels", [[0, 0, 1], None])
def test_replay_minimize_and_resume_refuse_a_model_that_gives_one_class(labels):
    x = np.concatenate([HALF, 0.9 * HALF, np.array([[[1, 1], [0, 0]]], np.float32)])
    fuzzcore.run(ramp, x if labels is None else (x, labels), radius=0.3, **FEW)
    assert {finding.label for finding in found()} == {0}
    before, dead = findings_of("c"), {"model": lambda x: ramp(0 * x)}
    for command in (fuzzcore.replay, fuzzcore.minimize, partial(fuzzcore.resume, new_model=True)):
        with pytest.raises(fuzzcore.InputError, match="all 3 seeds one class"):
            command("c", **dead)
    assert findings_of("c") == before


def test_an_example_does_not_become_one_that_was_dismissed():
    x = np.full((1, 8, 8), 128, np.uint8)
    flags = {"mutator": "chain:rule=deeptest,of=blur:brightness:jpeg", "samples": 12}
    for corpus in ("c", "mild"):
        fuzzcore.run(bright, x, **FEW | flags | {"corpus": corpus})
    fuzzcore.minimize("mild", model=bright)
    fuzzcore.dismiss("mild", found("mild")[0].id)
    fuzzcore.merge(["c", "mild"], "c")
    before = findings_of("c")
    assert ", then " in found()[0].steps
    fuzzcore.minimize("c", model=bright)
    assert (findings_of("c"), found()[0].dismissed) == (before, False)


@pytest.mark.parametrize("queries", [100, 205, 310])
def test_a_crash_is_minimized_within_the_query_limit(queries):
    rows = []

    def model(x):
        rows.append(len(x))
        if x[:, 0, 0, 0].max() > 0.6:
            raise ValueError("too bright")
        return ramp(0 * x)

    fuzzcore.run(model, HALF, radius=0.5, **FEW | {"samples": 30})
    rows.clear()
    result = fuzzcore.minimize("c", model=model, queries=queries)
    assert (result.stopped, result.improved) == ("queries", 1)
    assert result.queries == sum(rows) <= queries
