"""`verify`, on property files and on the balls around seeds."""

import csv
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import fuzzcore
from fuzzcore.verification.vnnlib import VnnlibParser
from support import DENSE, LENET, SEEDS, assert_real, finish, offering, onnx_scores, process, write

VERIFY = ("verify", DENSE, SEEDS, "--max-seeds", 20, "--time", 0.3)
HEAD = "".join(f"(declare-const {name} Real)\n" for name in ("X_0", "X_1", "Y_0", "Y_1"))
BOX = "".join(f"(assert (>= X_{n} -1))\n(assert (<= X_{n} 1))\n" for n in (0, 1))


def dense(*layers):
    """Return a ReLU network that has these (weights, bias) in its dense layers."""
    modules = []
    for weights, bias in layers:
        modules += [nn.Linear(len(weights[0]), len(weights)), nn.ReLU()]
        modules[-2].weight.data = torch.tensor(weights, dtype=torch.float32)
        modules[-2].bias.data = torch.tensor(bias, dtype=torch.float32)
    return nn.Sequential(*modules[:-1])


def rows(result, verdict):
    return {each["seed"] for each in result["results"] if each["verdict"] == verdict}


@pytest.mark.parametrize(
    ("condition", "verdict"),
    [
        ("(>= Y_0 1.01)", "unsat"),
        ("(>= Y_0 0.99)", "sat"),
        ("(<= Y_0 0)", "sat"),
        ("(< Y_0 0)", "unknown"),  # it misses by nothing
        ("(and (>= Y_0 0.5) (<= Y_1 -0.6))", "unsat"),
        ("(> (+ Y_0 (* 2 Y_1)) (- 5 0.1))", "sat"),
        ("(or (and (<= X_0 0.2) (>= Y_1 1.3)) (and (<= X_1 -0.5) (>= Y_1 0.6)))", "unsat"),
        ("(or (and (<= X_0 0.2) (>= Y_1 1.3)) (and (<= X_1 -0.5) (>= Y_1 0.4)))", "sat"),
    ],
)
def test_a_property_gets_the_verdict_that_can_be_worked_out_by_hand(condition, verdict):
    # Y_0 is relu(X_0), and Y_1 is X_0 + X_1.
    model = dense(([[1, 0], [1, 1]], [0, 2]), ([[1, 0], [0, 1]], [0, -2]))
    result = fuzzcore.verify(model, vnnlib=write("p.vnnlib", f"{HEAD}{BOX}(assert {condition})"))
    assert result.verdict == verdict
    assert (result.counterexample is not None) == (verdict == "sat")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (HEAD + BOX + "(assert (<= Y_0 Y_1)\n(assert (<= Y_0 1))", "line 9 of p.vnnlib opens a"),
        (HEAD + BOX + "(assert (<= Y_0 Y_1)))", "line 9 of p.vnnlib closes a"),
        (HEAD + BOX + "\n(assert (<= Y_7 0))", "line 10 of p.vnnlib has 'Y_7'"),
        (HEAD + BOX + "(assert (<= Y_0 1,5))", "line 9 of p.vnnlib has '1,5'"),
        (HEAD + BOX + "(assert (not (<= Y_0 1)))", "line 9 of p.vnnlib has 'not'"),
        (HEAD + BOX + "(assert (<= X_0 Y_0))", "line 9 of p.vnnlib relates an input"),
        (HEAD + BOX + "(assert (<= (* Y_0 Y_1) 0))", "multiplies two variables"),
        (HEAD + BOX, "no condition on the outputs"),
        (HEAD + "(assert (>= X_0 0))(assert (<= Y_0 0))", "line 1 of p.vnnlib declares X_0, which"),
        (HEAD.replace("X_1", "X_2"), "line 2 of p.vnnlib declares X_2 without X_1"),
        (HEAD + HEAD, "line 5 of p.vnnlib declares X_0 a second time"),
        ("", "no X_0 was declared"),
        (HEAD + BOX + "(assert (<= Y_0 0))", "declares 2 inputs, and the model has 1x28x28"),
    ],
)
def test_a_malformed_property_is_refused_with_its_line(refused, text, words):
    refused(["verify", DENSE, "--vnnlib", write("p.vnnlib", text)], words)


def test_verify_refuses_bad_usage_and_writes_nothing(refused):
    refused([*VERIFY, "-o", "c"], "no property")
    refused([*VERIFY, "--radius", 1, "--norm", "l2"], "only --norm linf")
    refused([*VERIFY, "--radius", 1, "--bounds", "crown"], "backward")
    refused([*VERIFY, "--vnnlib", "p.vnnlib"], "does not go with --vnnlib")
    refused([*VERIFY, "--radius", 0.1, "-o", "c", "--oracle", "nonfinite"], "not linear")


@pytest.mark.parametrize(
    ("suite", "names"),
    [
        (
            "acasxu",
            ["1_1_batch_2000.onnx:prop_3.", "1_9_batch_2000.onnx:prop_7.", "prop_8.", "prop_10."],
        ),
        ("mnistfc", ["prop_5_0.03", "prop_14_0.03"]),
    ],
)
def test_published_instances_get_their_published_verdicts(cli, data, suite, names):
    with (data / suite / "expected.csv").open() as file:
        table = [
            r
            for r in csv.DictReader(file)
            if any(n in f"{r['onnx']}:{Path(r['vnnlib']).name}" for n in names)
        ]
    assert len(table) == len(names)
    for row in table:
        model, path = data / suite / row["onnx"], data / suite / row["vnnlib"]
        result = cli("verify", model, "--vnnlib", path, "--time", 116, "--json").json
        assert result["verdict"] == row["verdict"]
        if row["verdict"] == "sat":
            _, _, (prop,) = VnnlibParser(path).parse()
            x = np.float32(result["counterexample"])
            assert ((prop.lower.numpy() <= x) & (x <= prop.upper.numpy())).all()
            outputs = onnx_scores(model, x.reshape((1, 1, 1, 5) if len(x) == 5 else (1, 784, 1)))
            assert prop.clause_values(torch.from_numpy(outputs)).min() <= 0


def test_a_nnet_file_is_read_in_the_units_of_the_property(cli, data):
    model = data / "acasxu/nnet/ACASXU_run2a_1_9_batch_2000.nnet"
    result = cli("verify", model, "--vnnlib", data / "acasxu/vnnlib/prop_3.vnnlib", "--json")
    assert result.json["verdict"] == "sat"
    assert "normalised units" in result.err


def test_a_campaign_breaks_no_proved_seed_and_verify_skips_the_broken_seeds(cli):
    ball = "--radius", "8/255", "--norm", "linf"
    alone = cli(*VERIFY, *ball, "-o", "v", "--json").json
    assert rows(alone, "proved")
    assert_real("v", DENSE)
    findings = {finding.seed_index for finding in fuzzcore.open("v").findings()}
    assert findings == rows(alone, "refuted") - {
        r["seed"] for r in alone["results"] if r.get("off_grid")
    }

    run = "run", DENSE, SEEDS, "--max-seeds", 20, *ball, "--queries", 20_000, "-o", "c", "--rng", 1
    before = cli(*run, "--json").json
    broken = {finding.seed_index for finding in fuzzcore.open("c").findings()}
    assert broken
    assert not broken & rows(alone, "proved")
    after = cli("verify", DENSE, SEEDS, "--time", 0.3, "-o", "c", "--json").json
    status = cli("status", "c", "--json").json
    assert status["mutators"]["verify"]["seeds_tried"] == before["seeds"] - len(broken)
    (claim,) = status["claims"]
    assert broken <= set(claim["seeds"]["broken"])
    assert set(claim["seeds"]["proved"]) == rows(after, "proved")
    assert claim["broken"] + claim["proved"] + claim["open"] == before["seeds"]
    assert cli("check", "c").code == 0


def test_a_counterexample_between_two_levels_refutes_its_seed_without_a_finding():
    # Class 1 wins only within 0.1 levels of 100.5.
    model = dense(([[255], [-255]], [-100.5, 100.5]), ([[1, 1], [0, 0]], [0, 0.1]))
    model.insert(0, nn.Flatten())
    seeds = np.uint8([99, 10]).reshape(2, 1, 1), np.zeros(2, int)
    result = fuzzcore.verify(model, seeds, radius="3/255", corpus="c")
    assert result.results == [
        {"seed": 0, "verdict": "refuted", "off_grid": True},
        {"seed": 1, "verdict": "proved"},
    ]
    summary = fuzzcore.open("c").summary()
    assert summary.findings == 0
    assert [summary.claims[0][key] for key in ("broken", "proved", "open", "off_grid")] == [
        0,
        1,
        1,
        1,
    ]


@pytest.mark.parametrize(("screens", "verdict"), [(False, "refuted"), (True, "unknown")])
def test_a_screened_out_counterexample_is_neither_a_finding_nor_a_proof(screens, verdict):
    class Screen(fuzzcore.Oracle):
        def __init__(self, setup):
            pass

        def screen(self, samples):
            return samples.inputs.flatten() < 100.5 / 255 if screens else None

        def judge(self, trial):
            return fuzzcore.Verdict(trial.predicted != trial.labels)

        def conditions(self, samples):
            return torch.tensor([1.0, -1.0, 0.0], dtype=torch.float64).expand(len(samples), 1, 3)

    # Class 1 wins above the level 100.5.
    model = dense(([[0], [255]], [0, -100.5])).insert(0, nn.Flatten())
    seeds = np.uint8([99, 10]).reshape(2, 1, 1), np.zeros(2, int)
    options = {"oracle": "screen", "plugin": offering(oracles={"screen": Screen})}
    result = fuzzcore.verify(model, seeds, radius="3/255", corpus="c", **options)
    assert [each["verdict"] for each in result.results] == [verdict, "proved"]
    assert fuzzcore.open("c").summary().findings == (0 if screens else 1)


@pytest.mark.parametrize("ending", [nn.Identity(), nn.Sigmoid()])
def test_verify_keeps_to_the_bounds_and_frozen_features_of_a_table(ending):
    """Class 1 if the sum is above 10.5. The second feature is frozen."""
    model = dense(([[1, 1]], [-10.5])).append(ending)
    x = np.float32([[4, 4], [5, 4], [7, 6], [6, 6], [0, 0]])
    features = {n: {"type": "integer", "min": 0, "max": 10, "frozen": n == "b"} for n in "ab"}
    result = fuzzcore.verify(model, (x, (x.sum(1) > 10) * 1), radius=0.25, features=features)
    verdicts = [each["verdict"] for each in result.results]
    assert verdicts == ["proved", "refuted", "proved", "refuted", "proved"]
    assert result.off_grid == 0


def test_a_regression_is_verified_against_its_tolerance():
    model = dense(([[1.0]], [-0.5]), ([[10.0]], [0])).insert(0, nn.Flatten())
    x = np.uint8([20, 128, 200]).reshape(3, 1, 1)
    options = {"task": "regression", "radius": "10/255"}
    for tolerance, proved in ((0.3, 1), (0.45, 3)):  # ten levels move it by 0.39
        oracle = f"metamorphic:tolerance={tolerance}"
        assert fuzzcore.verify(model, x, oracle=oracle, **options).proved == proved


@pytest.mark.slow
def test_a_stopped_verification_resumes_from_a_pack_and_reopens_for_a_new_model(cli):
    with process("verify", LENET, SEEDS, "--radius", "2/255", "-o", "c", "--json") as child:
        while "Verifying" not in child.stderr.readline() and child.poll() is None:
            pass
        child.send_signal(signal.SIGINT)
        assert finish(child).code == 130
    first = cli("status", "c", "--json").json["claims"][0]
    assert first["open"] > 0

    few = "verify", DENSE, SEEDS, "--max-seeds", 10, "--radius", "2/255", "-o", "d", "--json"
    assert cli(*few, "--time", 1e-6).json["unknown"] > 5
    assert cli(*few, "--time", 1e-6, "--fail-above", "10%").code == 1
    cli("pack", "d", "-o", "d.pack")
    (claim,) = cli("resume", "d.pack", "-o", "e", "--time", 5, "--json").json["claims"]
    assert claim["proved"] > 5
    assert cli("merge", "d", "e", "-o", "f", "--json").json["claims"] == [claim]
    other = cli("resume", "e", "--model", LENET, "--new-model", "--time", 1e-6, "--json").json
    assert other["claims"][0]["proved"] == 0
