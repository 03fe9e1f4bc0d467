"""The scripts in examples/ run, and what they find is real."""

import re
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest
import torch

from fuzzcore_corpora import DIGITS

EXAMPLES = Path(__file__).parents[2] / "examples"


def run_example(name):
    """Run a script. Return its variables, with the findings' `inputs` and `originals` as arrays."""
    example = SimpleNamespace(**runpy.run_path(str(EXAMPLES / name), run_name="__main__"))
    assert len(example.findings) == example.summary.findings > 0
    example.inputs = np.stack([finding.input for finding in example.findings])
    example.originals = np.stack([finding.seed for finding in example.findings])
    return example


def assert_misclassified(example, classes):
    for finding, predicted in zip(example.findings, classes, strict=True):
        assert predicted == finding.predicted != finding.label


def test_torch_module(capsys):
    example = run_example("torch_module.py")
    assert_misclassified(example, example.model(torch.from_numpy(example.inputs)).argmax(1))
    assert capsys.readouterr().out.count("is taken for a") == 3


def test_black_box():
    example = run_example("black_box.py")
    assert_misclassified(example, example.predict(example.inputs).argmax(1))
    assert example.summary.queries <= 5000


def test_table(capsys):
    example = run_example("table.py")
    names = example.model.predict(example.inputs)
    assert_misclassified(example, [example.classes.index(name) for name in names])
    assert (example.inputs[:, 0] == example.originals[:, 0]).all(), "age is frozen"
    assert re.search(r"is (granted|refused) after income: ", capsys.readouterr().out)


def test_regression(capsys):
    example = run_example("regression.py")
    before = example.model(torch.from_numpy(example.originals))
    after = example.model(torch.from_numpy(example.inputs))
    assert ((after - before).abs() > 5).all()
    assert "rotate broke 0 of 50 seeds" in capsys.readouterr().out


def test_custom_components():
    example = run_example("custom_components.py")
    changed_lines = (example.inputs != example.originals).any(axis=(1, 3))
    assert (changed_lines.sum(1) == 1).all()
    session = onnxruntime.InferenceSession(DIGITS / "lenet.onnx")
    probabilities = torch.from_numpy(session.run(None, {"image": example.inputs})[0]).softmax(1)
    for finding, row in zip(example.findings, probabilities, strict=True):
        assert row[finding.label] < 0.8


@pytest.mark.parametrize(("arguments", "code"), [([], 0), ([str(DIGITS / "strided.onnx")], 1)])
def test_ci_gate(arguments, code, capsys, monkeypatch):
    """The gate passes on the bundled new model, and fails on the model that was fuzzed."""
    monkeypatch.setattr(sys, "argv", ["ci_gate.py", *arguments])
    with pytest.raises(SystemExit) as ending:
        runpy.run_path(str(EXAMPLES / "ci_gate.py"), run_name="__main__")
    assert ending.value.code == code
    output = capsys.readouterr().out
    before, after = re.search(r"went from (\S+) to (\S+)\.", output).groups()
    assert float(after) < float(before)
    failing, findings = re.search(r"(\d+) of (\d+) findings still fail", output).groups()
    assert failing == (findings if code else "0")
    assert f"Exported {findings} findings" in output


@pytest.mark.parametrize("script", sorted(EXAMPLES.glob("*.py")), ids=lambda script: script.name)
def test_each_example_is_listed_and_tested_and_imports_no_private_module(script):
    assert f"({script.name})" in (EXAMPLES / "README.md").read_text("utf-8")
    assert f"test_{script.stem}" in globals()
    private_import = r"^(from|import) (fuzzcore\.(?!testing\b)|fuzzcore_plugins)"
    assert not re.search(private_import, script.read_text("utf-8"), re.MULTILINE)
