"""Replaying findings as regression tests, and dismissing them."""

import json
import shutil
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import torch

import fuzzcore
from fuzzcore.testing import assert_fixed
from support import (
    DENSE,
    LENET,
    RUN,
    SEEDS,
    Around,
    digits,
    files,
    findings_of,
    offering,
    onnx_scores,
    write,
)

FEW = {"corpus": "c", "max_seeds": 40, "preset": "mul2", "samples": 1000, "rng": 1, "radius": 9}


def found(corpus="c"):
    return list(fuzzcore.open(corpus).findings())


def test_all_findings_still_fail_on_the_same_model_and_replay_writes_nothing(cli):
    count = cli(*RUN, "--samples", 1000, "--json").json["findings"]
    before = files()
    result = cli("replay", "c")
    assert (result.code, f"All {count} findings still fail" in result.out) == (1, True)
    assert ("fresh campaign" in result.out, files() == before) == (False, True)


def test_replay_on_another_model_agrees_with_onnxruntime(cli, data):
    models, seeds = data / "mnist/models", data / "mnist/mul2_inputs1000.npz"
    flags = "--radius", 2, "--queries", 5000, "--max-seeds", 100
    cli("run", models / "deephunter_lenet5.onnx", seeds, "-o", "c", *flags)
    cli("pack", "c", "-o", "p")
    other = models / "deephunter_lenet4.onnx"
    result = cli("replay", "p", "--model", other, "--junit", "out/j.xml", "--json")
    totals = json.loads(result.out)
    answers = onnx_scores(other, np.stack([f.input for f in found()])).argmax(1)
    wrong = [f.id for f, answer in zip(found(), answers, strict=True) if answer != f.label]
    assert (result.code, totals["still_failing"]) == (1, len(wrong))
    assert 0 < totals["not_reproduced"] == totals["findings"] - len(wrong)
    assert "fresh campaign" in totals["note"]
    cases = ElementTree.parse("out/j.xml").findall("testsuite/testcase")
    assert [case.get("name") for case in cases if case.find("failure") is not None] == wrong
    assert len(cases) == totals["findings"]


def knowing(findings):
    """Return the demo's model, fixed for exactly these findings."""
    answers, network = {f.input.tobytes(): f.label for f in findings}, Around()

    def predict(x):
        usual_answers = network(torch.from_numpy(x)).argmax(1).tolist()
        return [
            answers.get(row.tobytes(), usual) for row, usual in zip(x, usual_answers, strict=True)
        ]

    return predict


def test_assert_fixed_passes_only_if_every_finding_is_fixed_or_dismissed():
    fuzzcore.run(LENET, SEEDS, **FEW)
    *others, last = found()
    assert_fixed("c", knowing([*others, last]))
    with pytest.raises(AssertionError, match=rf"1 of \d+ findings(.|\n)*{last.id}"):
        assert_fixed("c", knowing(others))
    fuzzcore.dismiss("c", last.id)
    assert_fixed("c", knowing(others))


def test_nan_and_exceptions_do_not_count_as_fixes():
    count = fuzzcore.run(LENET, SEEDS, **FEW).findings
    network, seeds = Around(), {f.seed.tobytes() for f in found()}

    def nan(x):
        scores = network(torch.from_numpy(x)).detach().numpy()
        return np.where([[row.tobytes() in seeds] for row in x], scores, np.nan)

    def raising(x):
        return np.asarray_chkfinite(nan(x))

    for model, symptom in ((nan, "returns NaN"), (raising, "raises ValueError")):
        results = fuzzcore.replay("c", model=model).results
        assert sum(symptom in result["symptom"] for result in results) == count


def test_replay_includes_the_findings_that_a_new_model_has_fixed():
    count = fuzzcore.run(LENET, SEEDS, **FEW).findings
    fixed = fuzzcore.resume("c", model=DENSE, new_model=True, samples=1).fixed
    assert fuzzcore.replay("c").not_reproduced == fixed > 0
    assert fixed <= fuzzcore.replay("c", model=LENET).still_failing <= count + 1


def test_replay_of_a_regression_keeps_its_tolerance_and_its_mirrored_labels():
    x = digits()[0][:40]

    def lean(images, error=0.0):
        left, right = np.split(images.reshape(-1, 28, 28), 2, 2)
        return (left.mean((1, 2)) - right.mean((1, 2)) + error)[:, None]

    y = lean(x / 255) + np.random.default_rng(0).normal(0, 0.03, (40, 1))

    def biased(images):
        return lean(images, 0.06)

    y += 0.06
    flags = FEW | {"mutator": "reflect:negate=true", "radius": None}
    count = fuzzcore.run(biased, (x, y), **flags).findings
    assert fuzzcore.replay("c", model=biased).still_failing == count > 10
    assert fuzzcore.replay("c", model=lambda x: lean(x, -0.06)).still_failing == 0
    assert fuzzcore.replay("c", model=lambda x: lean(x, 5)).still_failing == count


def test_replay_needs_neither_surrogates_nor_mutator_plugins(cli, monkeypatch, tmp_path):
    plugin = """
        import fuzzcore, torch

        class Snow(fuzzcore.Mutator):
            def mutate(self, parents, step):
                return torch.rand(parents.inputs.shape, generator=step.rng)

        @fuzzcore.hookimpl
        def fuzzcore_mutators():
            return {"snow": Snow}
    """
    flags = "--plugin", write("p.py", plugin), "--mutator", "snow", "--mutator", "mi"
    cli(*RUN, *flags, "--surrogate", DENSE, "--samples", 500)
    Path("p.py").unlink()
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "other"))
    assert "Say where its files are" in cli("replay", "c").err
    shutil.copy(LENET, "found.onnx")
    assert "All " in cli("replay", "c").out


def test_replay_and_dismiss_refuse_bad_input(cli, refused):
    cli(*RUN, "--samples", 300)
    model = write(
        "five.py",
        "import torch\nnet = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(784, 5))",
    )
    assert "has 5 outputs" in cli("replay", "c", "--model", f"{model}:net").err
    refused(["replay", "c", "--junit", shutil.copy(SEEDS, ".")], "is not an earlier JUnit file")
    refused(["replay", "nothing"], "does not exist")
    Path("c/run.lock").touch()
    refused(["dismiss", "c", found()[0].id, "f123"], "no finding f123", "nothing was changed")


def test_dismissed_findings_stay_and_fail_no_gate(cli):
    x, y = digits()
    right = np.flatnonzero(onnx_scores(LENET, x[:20, None] / np.float32(255)).argmax(1) == y[:20])
    totals = fuzzcore.run(LENET, (x[right], y[right]), **FEW)
    before, (*ids, last) = findings_of("c"), [f.id for f in found()]
    gates = ("status", "c", "--fail-above", 0), ("replay", "c")
    assert cli("dismiss", "c", *ids, "--json").json["dismissed"] == len(ids)
    assert [cli(*gate).code for gate in gates] == [1, 1]
    assert (
        cli("dismiss", "c", last.upper(), "--json").json["seeds_dismissed"] == totals.seeds_broken
    )
    assert [cli(*gate).code for gate in gates] == [0, 0]
    assert (findings_of("c"), fuzzcore.export("c", "none")) == (before, 0)
    assert fuzzcore.export("c", "all", dismissed=True) == totals.findings
    later = fuzzcore.resume("c", samples=3000, fail_above=0)
    assert (later.dismissed, later.gate["passed"]) == (totals.findings, False)


def test_dismissals_and_their_undoing_outlast_merges_and_salvage():
    fuzzcore.run(LENET, SEEDS, **FEW)
    first, second, third, *_ = (f.id for f in found())
    fuzzcore.dismiss("c", [first, second])
    fuzzcore.pack("c", "old.pack")
    fuzzcore.resume("old.pack", corpus="b", samples=2000)
    fuzzcore.dismiss("b", third)
    fuzzcore.dismiss("c", [first, third], undo=True)
    for name, sources in (("one", ["c", "b", "old.pack"]), ("two", ["old.pack", "b", "c"])):
        assert fuzzcore.merge(sources, name).dismissed == 2
    fuzzcore.check("two", "saved")
    for name in ("one", "two", "saved"):
        assert {f.id for f in found(name) if f.dismissed} == {second, third}


def answering(change):
    """Return the demo's model, whose scores for the findings are `change(right scores, labels)`."""
    labels, network = {f.input.tobytes(): f.label for f in found()}, Around()

    def predict(x):
        scores = network(torch.from_numpy(x)).detach().numpy()
        for row, image in zip(scores, x, strict=True):
            if (label := labels.get(image.tobytes())) is not None:
                row[:] = change(np.eye(10)[label], label)
        return scores

    return predict


@pytest.mark.parametrize(
    ("change", "symptom"),
    [
        (lambda right, label: right * 1e-9, None),
        (lambda right, label: np.where(right, 1, -np.inf), None),
        (lambda right, label: np.where(right, np.inf, 0), "infinity"),
        (lambda right, label: right - np.inf, ""),
        (lambda right, label: np.arange(10) >= label, "tie"),
        (lambda right, label: right + (1 + 1e-6) * np.roll(right, 1), "becomes"),
    ],
)
def test_a_finding_is_fixed_only_on_evidence(change, symptom):
    fuzzcore.run(LENET, SEEDS, **FEW | {"max_seeds": 20, "samples": 200})
    fuzzcore.dismiss("c", [f.id for f in found() if f.label == 9])  # no later class can tie
    result = fuzzcore.replay("c", model=answering(change))
    assert result.findings > 0
    assert result.still_failing == (0 if symptom is None else result.findings)
    assert all(symptom in each["symptom"] for each in result.results if each["symptom"])


def test_a_finding_that_its_oracle_cannot_judge_is_not_fixed():
    class Unsure(fuzzcore.Oracle):
        def judge(self, trial):
            return fuzzcore.Verdict(trial.predicted != trial.labels, trial.scores.sum(1) == 1)

    plugin = offering(oracles={"unsure": Unsure})
    count = fuzzcore.run(LENET, SEEDS, oracle="unsure", plugin=plugin, **FEW).findings
    with pytest.raises(AssertionError, match=rf"All {count} findings(.|\n)*cannot judge"):
        assert_fixed("c", answering(lambda right, label: right), plugin=plugin)


def test_a_new_model_that_gets_the_seeds_wrong_too_has_not_fixed_their_findings():
    fuzzcore.run(LENET, SEEDS, **FEW)
    label, network = found()[0].label, Around()
    ids = {finding.id for finding in found() if finding.label == label}
    worse = Around(after=lambda y: y - 1e3 * (torch.arange(10) == label))
    fuzzcore.resume("c", model=worse, new_model=True, samples=1)
    assert not ids & {finding.id for finding in found()}
    for model in (worse, network):
        results = fuzzcore.replay("c", model=model).results
        assert ids <= {each["id"] for each in results if each["status"] == "still_failing"}
    fuzzcore.dismiss("c", ids)
    assert not ids & {each["id"] for each in fuzzcore.replay("c", model=worse).results}


@pytest.mark.parametrize("radius", [9, 0.1])
@pytest.mark.parametrize("is_labelled", [True, False])
def test_a_constant_or_broken_model_is_refused_even_without_findings(radius, is_labelled):
    x, y = (array[:40] for array in digits())
    seeds = (x, y) if is_labelled else x
    assert bool(fuzzcore.run(LENET, seeds, **FEW | {"radius": radius}).findings) == (radius == 9)
    for scores, words in ((torch.arange(10.0), "one class"), (torch.nan, "NaN")):
        with pytest.raises((fuzzcore.InputError, AssertionError), match=words):
            assert_fixed("c", Around(after=lambda y, scores=scores: 0 * y + scores))
