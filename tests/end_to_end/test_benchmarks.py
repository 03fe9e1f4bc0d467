"""The benchmarks start, and their timing works. Their figures need data and an idle machine."""

import importlib
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from benchmarks.__main__ import summaries
from benchmarks.speed import share_of_bare_loop
from benchmarks.support.data import converted_module, stock_module
from fuzzcore_corpora import DIGITS

ROOT = Path(__file__).parents[2]


def benchmarks(*arguments):
    command = [sys.executable, "-m", "benchmarks", *arguments]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


def test_the_entry_point_lists_the_benchmarks_and_refuses_other_names():
    assert "speed      Measure a whole campaign's speed" in benchmarks().stdout
    refusal = benchmarks("support")
    assert refusal.returncode == 1
    assert "Choose from: concolic, " in refusal.stderr


@pytest.mark.parametrize("name", summaries())
def test_each_benchmark_has_help_and_is_in_the_manual(name, capsys):
    with pytest.raises(SystemExit):
        importlib.import_module(f"benchmarks.{name}").main(["--help"])
    assert summaries()[name] in capsys.readouterr().out
    assert f"python -m benchmarks {name}" in (ROOT / "docs/benchmarks.md").read_text("utf-8")


def test_the_stock_module_has_only_torchs_pooling_and_gives_the_same_scores():
    stock, converted = stock_module(DIGITS / "lenet.onnx"), converted_module(DIGITS / "lenet.onnx")
    pools = [type(layer) for layer in stock.modules() if isinstance(layer, nn.MaxPool2d)]
    assert pools == [nn.MaxPool2d] * 2
    images = torch.rand(4, 1, 28, 28)
    torch.testing.assert_close(stock(images), converted(images))


def test_a_campaigns_share_is_its_rate_over_that_of_the_bare_loop():
    settings = {"model": DIGITS / "dense.onnx", "seeds": DIGITS / "seeds.npz", "preset": "mul2"}
    # The campaign runs somewhere between ten and ten million rows a second.
    share = share_of_bare_loop(lambda seconds: 1e7, settings | {"samples": 2000})
    assert 1e-6 < share < 1
