"""`rank` and `adequacy`."""

import csv
import gzip
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import fuzzcore
from fuzzcore.target.digests import weights_digest
from fuzzcore.testsets.mutation_score import MutableModel, MutationOperators
from support import LENET, SEEDS, Around, digits, onnx_scores

X, Y = digits()


def test_the_top_of_a_ranking_holds_most_errors_of_lenet5(cli, data):
    model, images = (
        data / "mnist/models/deephunter_lenet5.onnx",
        data / "mnist/t10k-images-idx3-ubyte.gz",
    )
    top = cli("rank", model, images, "--label", "none", "--top", "5%", "--json").json["ranking"]
    x = np.frombuffer(gzip.decompress(images.read_bytes()), np.uint8, offset=16)
    y = gzip.decompress((data / "mnist/t10k-labels-idx1-ubyte.gz").read_bytes())[8:]
    is_wrong = onnx_scores(model, x.reshape(-1, 1, 28, 28) / np.float32(255)).argmax(1) != list(y)
    assert len(top) == 500
    assert is_wrong[[row["seed_index"] for row in top]].sum() >= 0.85 * is_wrong.sum()


@pytest.mark.parametrize("after", [lambda y: y, lambda y: y.softmax(1), lambda y: y.log_softmax(1)])
def test_rank_orders_by_the_gini_impurity_of_onnxruntimes_answers(after):
    shares = torch.from_numpy(onnx_scores(LENET, X[:, None] / np.float32(255))).double().softmax(1)
    classes, ginis = shares.argmax(1).numpy(), 1 - shares.square().sum(1).numpy()
    ranking = fuzzcore.rank(Around(after=after), X).ranking
    rows = [row["seed_index"] for row in ranking]
    assert (sorted(rows), rows[:20]) == (list(range(len(X))), np.argsort(-ginis)[:20].tolist())
    np.testing.assert_allclose([row["gini"] for row in ranking], ginis[rows], rtol=1e-3)
    assert [row["predicted"] for row in ranking] == classes[rows].tolist()


def test_rank_writes_a_csv_file_and_refuses_bad_input(cli, refused):
    assert len(cli("rank", LENET, SEEDS).out.splitlines()) == 23
    for top in (9, 7):
        cli("rank", LENET, SEEDS, "--top", top, "-o", "r.csv")
    rows = list(csv.DictReader(Path("r.csv").read_text().splitlines()))
    assert [int(row["label"]) for row in rows] == [Y[int(row["seed_index"])] for row in rows]
    assert len(rows) == 7
    refused(["rank", LENET, SEEDS, "--top", "0"], "5%")
    refused(["rank", LENET, SEEDS, "-o", shutil.copy(SEEDS, ".")], "not an earlier ranking")
    with pytest.raises(fuzzcore.InputError, match="bare labels"):
        fuzzcore.rank(Around(after=lambda y: y.argmax(1)), X)


def test_more_inputs_get_a_higher_mutation_score(cli):
    many, few = (cli("adequacy", LENET, SEEDS, "--max-seeds", n, "--json").json for n in (1000, 10))
    assert 1 > many["score"] > 3 * few["score"]
    assert many["killed"] > few["killed"]
    assert (len(many["operators"]), many["mutants"] + many["broken"]) == (8, 103)
    assert "Mutation score of 10 inputs" in cli("adequacy", LENET, SEEDS, "--max-seeds", 10).out


def test_adequacy_warns_of_a_share_that_breaks_most_mutants(cli):
    result = cli("adequacy", LENET, SEEDS, "--share", "90%", "--mutants", 4, "--json")
    assert result.json["broken"] > result.json["mutants"]
    assert "--share 9%" in result.err


def test_adequacy_leaves_the_model_unchanged_and_refuses_black_boxes():
    model = Around().train()
    before = weights_digest(fuzzcore.Model(model))
    first, again, other = (fuzzcore.adequacy(model, SEEDS, mutants=2, rng=n) for n in (1, 1, 2))
    assert first == again
    assert first.operators != other.operators
    assert (weights_digest(fuzzcore.Model(model)), model.training) == (before, True)
    with pytest.raises(fuzzcore.InputError, match="black box"):
        fuzzcore.adequacy(lambda x: x.reshape(len(x), -1)[:, 300:310], X)


class Small(nn.Module):
    def __init__(self):
        super().__init__()
        self.square, self.last = nn.Linear(6, 6), nn.Linear(6, 3)

    def forward(self, x):
        return self.last(torch.tanh(self.square(x)))


@torch.no_grad()
def test_each_mutation_operator_makes_its_own_kind_of_fault():
    torch.manual_seed(0)
    net, x, one = Small(), torch.randn(50, 6), torch.eye(6)
    model, inner = MutableModel(net), net.square(x)
    hidden = inner.tanh()
    model(x)
    swaps = (
        [b if n == a else a if n == b else n for n in range(6)] for a in range(6) for b in range(a)
    )
    possible = {
        "neuron_block": [hidden * (1 - row) for row in one],
        "neuron_invert": [(inner * (1 - 2 * row)).tanh() for row in one],
        "neuron_switch": [hidden[:, order] for order in swaps],
        "layer_skip": [x.tanh()],
        "layer_repeat": [net.square(inner).tanh()],
        "activation_removal": [inner],
    }
    by_operator = MutationOperators(model, torch.Generator().manual_seed(0), 0.01).mutations(5)
    assert [len(mutations) for mutations in by_operator.values()] == [5, 5, 5, 5, 5, 1, 1, 1]
    for name, mutations in by_operator.items():
        for mutation in mutations:
            with model.mutated(mutation):
                old, new = (torch.cat([m.square.weight, m.last.weight]) for m in (net, model.inner))
                if name in possible:
                    assert any(
                        torch.allclose(model(x), net.last(h), atol=1e-6) for h in possible[name]
                    )
                elif name == "gaussian_noise":
                    assert (old != new).sum() == 1
                else:
                    assert (old != new).any(1).sum() == 1
                    assert old.sort().values.equal(new.sort().values)
            assert model(x).equal(net(x))


def test_broken_mutants_are_left_out_of_the_score():
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.ReLU())
    model[0].weight.data = torch.eye(2)
    x = np.float32([[2, 5], [5, 2]] * 10)
    operators = fuzzcore.adequacy(model, x).operators
    assert operators["neuron_switch"] == {"score": None, "mutants": 0, "killed": 0, "broken": 20}
    assert operators["activation_removal"] == {"score": 0, "mutants": 1, "killed": 0, "broken": 0}


@pytest.mark.parametrize("command", [fuzzcore.rank, fuzzcore.adequacy, fuzzcore.coverage])
def test_rank_adequacy_and_coverage_refuse_a_constant_model(command):
    constant = Around(after=lambda y: 0 * y + torch.arange(10.0))
    with pytest.raises(fuzzcore.InputError, match="one class"):
        command(constant, SEEDS, max_seeds=20, force=True)
