"""The oracle `nonfinite`, on models that give NaN or infinity only away from the seeds."""

import json

import numpy as np
import pytest
import torch
from torch import nn

import fuzzcore
from fuzzcore_plugins.loaders.onnx import OnnxFile
from support import LENET, SEEDS, digits


class Planted(nn.Module):
    """LeNet with an extra layer, whose input is `fault` of 0.17 minus the corner's brightness.

    Every digit is black in its corner, so `fault` gets a positive number for every seed.
    """

    def __init__(self, fault, shows=True):
        super().__init__()
        self.net, self.gate = OnnxFile().load(str(LENET)).module, nn.Sigmoid()
        self.fault, self.shows = fault, shows

    def forward(self, x):
        gate = self.gate(self.fault(0.17 - x[:, 0, :2, 0].mean(1, keepdim=True)))
        return self.net(x) + (gate if self.shows else gate.nan_to_num())


def overflow(room):
    return 1 / room.clamp(min=0)


def run(model, seeds=SEEDS, **settings):
    settings = {"preset": "tensorfuzz", "samples": 4000, "rng": 1, **settings}
    summary = fuzzcore.run(model, seeds, corpus="c", **settings)
    return summary, list(fuzzcore.open("c").findings())


@pytest.mark.parametrize("black_box", [False, True])
def test_tensorfuzz_finds_a_planted_nan(cli, black_box):
    model = Planted(torch.sqrt)
    assert model(torch.tensor(digits()[0])[:, None] / 255).isfinite().all()
    summary, found = run(model, black_box=black_box)
    assert 0 < len(found) <= summary.failures < summary.samples / 5
    assert (summary.class_pairs, summary.confusion) == (0, [])
    for finding in found:
        assert model(torch.from_numpy(finding.input[None])).isnan().all()
        assert finding.predicted == -1
        assert finding.symptom.endswith("the outputs" if black_box else "the layer gate")
        assert np.abs(finding.input - finding.seed).max() <= 0.2 + 1e-6
    assert cli("export", "c", "-o", "f.npz").code == 0


@pytest.mark.parametrize(("fault", "shows"), [(torch.sqrt, False), (overflow, True)])
def test_a_nonfinite_value_that_never_reaches_the_outputs_is_found(fault, shows):
    model = Planted(fault, shows)
    _, found = run(model, layers="gate")
    inputs = torch.from_numpy(np.stack([finding.input for finding in found]))
    assert model(inputs).isfinite().all()
    assert (inputs[:, 0, :2, 0].mean(1) >= 0.17).all()


def test_huge_values_and_a_layer_that_skips_batches_are_no_findings():
    class Odd(Planted):
        def forward(self, x):
            if x[:, 0, 0, 0].max() == 0:
                self.gate(x)
            return self.net(x) + 0 * torch.relu(torch.full_like(x, 3e38))[:, 0, 0, :10]

    assert run(Odd(None), samples=500)[0].failures == 0


def test_a_seed_that_already_gives_nan_in_a_layer_is_skipped():
    x, y = digits()
    x = x.copy()
    x[:7, :2, 0] = 255
    usual = fuzzcore.run(LENET, (x[7:], y[7:]), corpus="plain", samples=1).seeds_skipped
    summary, _ = run(Planted(torch.sqrt, shows=False), (x, y), samples=10)
    assert summary.seeds_skipped == usual + 7


def test_a_finding_in_a_regression_stores_nan_as_its_prediction(cli):
    class Root(nn.Module):
        def forward(self, x):
            return torch.cat([(x.sum(1, keepdim=True) - 1.4).sqrt(), x[:, :1]], 1)

    rows = np.random.default_rng(0).uniform(0.5, 0.6, (20, 3))
    _, found = run(Root(), rows, task="regression", samples=500)
    assert found
    assert all(np.isnan(f.predicted[0]) and f.predicted[1] == f.input[0] for f in found)
    assert json.loads(cli("status", "c", "--json").out)["findings"] == len(found)
    assert cli("export", "c", "-o", "f.npz").code == 0
    assert np.isnan(np.load("f.npz")["predicted"][:, 0]).all()
