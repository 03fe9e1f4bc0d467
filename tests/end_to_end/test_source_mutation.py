"""`adequacy --train`: faults in the training data and in the network that is trained."""

import copy
import random
import signal
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import fuzzcore
from fuzzcore.inputs.space import UnitSpace
from fuzzcore.testsets.data_faults import DATA_OPERATORS, DataFault
from fuzzcore.testsets.network_faults import NetworkSurvey
from fuzzcore.util.files import state_folder
from support import DENSE, digits, finish, process, write

X, Y = digits()
TRAINING, TEST = (X[:300], Y[:300]), (X[300:], Y[300:])
ONE_BROKEN = {"score": None, "mutants": 0, "killed": 0, "broken": 1}
TRAINING_FILE = """
    import os
    from pathlib import Path

    import torch
    from torch import nn

    def fit(x, y, edit):
        with open("calls", "a") as calls:
            calls.write(".")
        if os.environ.get("STOP_AT") == str(len(Path("calls").read_text())):
            os.kill(os.getpid(), int(os.environ["SIGNAL"]))
        print("training")
        net = edit(nn.Sequential(nn.Flatten(), nn.Linear(784, 10)))
        optimiser = torch.optim.SGD(net.parameters(), 0.5)
        for _ in range(20):
            optimiser.zero_grad()
            nn.functional.cross_entropy(net(x), y).backward()
            optimiser.step()
        return net
"""
COMMAND = "adequacy", DENSE, "test.npz", "--train", "train.py:fit", "--profile", "train.npz"


def fit(x, y, edit, steps=25):
    layers = nn.Flatten(), nn.Linear(784, 24), nn.ReLU(), nn.Linear(24, 24), nn.ReLU()
    net = edit(nn.Sequential(*layers, nn.Linear(24, 10)))
    optimiser = torch.optim.Adam(net.parameters(), 0.01)
    for _ in range(steps):
        optimiser.zero_grad()
        nn.functional.cross_entropy(net(x), y).backward()
        optimiser.step()
    return net


def score(train=fit, test=TEST, **settings):
    return fuzzcore.adequacy(
        DENSE, test, train=train, **{"profile": TRAINING, "mutants": 1} | settings
    )


def recording(calls, train=fit):
    """Return a training function that appends its data to `calls`."""

    def record(x, y, edit):
        calls.append((x.clone(), y.clone()))
        return train(x, y, edit)

    return record


def test_two_closures_of_one_function_do_not_share_results():
    def keeping(most):
        return lambda x, y, edit: fit(x[:most], y[:most], edit)

    rows = len(TRAINING[1])
    assert score(keeping(2 * rows)).operators["data_repetition"]["mutants"] == 1
    assert score(keeping(rows)).operators["data_repetition"]["mutants"] == 0


@pytest.fixture
def project():
    write("train.py", TRAINING_FILE)
    for name, (x, y) in {"train": TRAINING, "test": TEST}.items():
        np.savez(name, x=x, y=y)


def test_a_test_set_that_lacks_a_class_gets_a_lower_source_level_score():
    x, y = TEST
    whole, lacking = (score(test=test, mutants=3) for test in (TEST, (x[y != 8], y[y != 8])))
    assert 0 < lacking.score < whole.score < 1
    assert (whole.classes, lacking.classes) == (10, 10)
    made = [each["mutants"] + each["broken"] for each in whole.operators.values()]
    assert made == [3, 3, 3, 3, 3, 3, 1, 2]


def test_a_program_that_ignores_every_fault_has_no_mutants_despite_its_randomness(caplog):
    x, y = torch.from_numpy(TRAINING[0][:, None]) / 255, torch.from_numpy(TRAINING[1]).long()

    def ignores(*_):
        noise = random.random() + np.random.rand() + torch.rand_like(x)
        return fit(x + noise / 30, y, lambda net: net)

    states = random.getstate(), torch.get_rng_state()
    result = score(ignores)
    assert (result.score, result.mutants, result.broken, len(result.notes)) == (None, 0, 0, 8)
    assert "did not change" in result.notes["label_error"]
    assert "never calls `edit`" in result.notes["layer_addition"]
    assert "never calls `edit`" in caplog.text
    assert states[0] == random.getstate()
    assert states[1].equal(torch.get_rng_state())


def test_a_training_that_does_not_repeat_is_refused():
    def unseeded(x, y, edit):
        return fit(x + np.random.default_rng().random() / 10, y, edit)

    with pytest.raises(fuzzcore.InputError, match="two different networks"):
        score(unseeded)


def test_training_and_testing_get_the_same_normalised_inputs():
    calls, tested = [], []

    def watched(x, y, edit):
        net = fit(x, y, edit)
        net.register_forward_pre_hook(lambda net, inputs: tested.append((net.training, *inputs)))
        x.zero_()  # This must not reach a later training.
        return net

    with torch.inference_mode():
        score(recording(calls, watched), TRAINING, mean=0.1, std=0.5)
    (x, y), expected = calls[1], (torch.from_numpy(TRAINING[0][:, None]) / 255 - 0.1) / 0.5
    assert (x.dtype, y.dtype, y.tolist()) == (torch.float32, torch.int64, TRAINING[1].tolist())
    torch.testing.assert_close(x, expected)
    assert not tested[0][0]
    assert tested[0][1].equal(x)


def test_only_an_unchanged_run_uses_saved_results():
    calls = []
    train, first = recording(calls), score(recording(calls))

    def trainings(train=train, **changes):
        calls.clear()
        result = score(train, **changes)
        return len(calls), result == first

    assert trainings() == (1, True)  # The original is always trained.
    assert trainings(mutants=2) == (1 + 7, False)
    changes = [
        {"train": recording(calls, partial(fit, steps=24))},
        {"test": (TEST[0][1:], TEST[1][1:])},
        {"profile": (TRAINING[0][1:], TRAINING[1][1:])},
        *({"share": "5%"}, {"rng": 1}, {"std": 0.9}),
    ]
    assert [trainings(**each)[0] for each in changes] == [2 + 8] * len(changes)
    next(iter(state_folder().glob("adequacy/*/label_error-1.json"))).write_text("{")
    assert trainings(mutants=2)[0] == 2
    assert trainings() == (1, True)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_a_stopped_command_goes_on_until_its_file_changes(cli, project, monkeypatch, number):
    command, calls = (*COMMAND, "--mutants", 1, "--json"), Path("calls")
    with monkeypatch.context() as patch:
        patch.setenv("STOP_AT", "6")
        patch.setenv("SIGNAL", str(int(number)))
        # A test that runs in the background would inherit an ignored Ctrl-C.
        with process(
            *command, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
        ) as child:
            stopped = finish(child)
    assert (stopped.code in (-number, 128 + number), stopped.out) == (True, "")
    assert "Training without a fault: 0 of 2" in stopped.err
    assert "Traceback" not in stopped.err
    calls.unlink()
    resumed = cli(*command)
    assert "3 of 6 mutants are finished" in resumed.err
    assert len(calls.read_text()) == 1 + 3
    calls.unlink()
    write("train.py", TRAINING_FILE + "    # An edit.")
    assert cli(*command).json == resumed.json
    assert len(calls.read_text()) == 2 + 6


def test_the_command_says_what_it_left_out_and_warns_without_training_data(cli, project):
    result = cli(*COMMAND[:-2], "--mutants", 1)
    assert "Source-level mutation score" in result.out
    assert "activation removal: It does not apply" in result.out
    assert "trained on the test set itself" in result.err


def test_an_untrained_model_will_do_with_force(project):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(784, 10))
    settings = {"train": "train.py:fit", "profile": "train.npz", "mutants": 1}
    with pytest.raises(fuzzcore.InputError, match="--force"):
        fuzzcore.adequacy(model, TEST, **settings)
    untrained = fuzzcore.adequacy(model, TEST, force=True, **settings)
    assert untrained.operators == fuzzcore.adequacy(DENSE, TEST, **settings).operators


def test_mistakes_in_the_command_are_refused_with_their_cure(refused, project):
    write("bad.py", "def two(x, y): ...\ndef none(x, y, edit): ...\ndef raises(x, y, edit): 1 / 0")
    np.savez("unlabelled", x=X)
    start, data = COMMAND[:3], COMMAND[-2:]
    refused([*start, *data], "Add --train")
    refused([*start, "--train", "train.npz"], "--profile")
    refused([*start, "--train", "train.py"], "It defines: fit.")
    refused([*start, "--train", "bad.py:two"], "does not take (x, y, edit)")
    refused(["adequacy", "train.npz", *COMMAND[2:5]], "--profile TRAINING_SET")
    refused([*COMMAND[:-1], "unlabelled.npz"], "no class labels")
    refused([*start, "--train", "bad.py:none", *data], "returned None")
    refused([*start, "--train", "bad.py:raises", *data], "ZeroDivisionError", "300x1x28x28")


def test_a_network_that_does_not_take_x_is_refused():
    def flattens(x, y, edit):
        return nn.Linear(784, 10)

    with pytest.raises(fuzzcore.InputError, match="fails on the test set"):
        score(flattens)


def test_an_error_breaks_a_changed_network_but_ends_the_run_on_changed_data():
    def needs_its_layers(x, y, edit):
        net = fit(x, y, edit)
        assert [type(layer) for layer in net[1::2]] == [nn.Linear] * 3, "a layer is gone"
        return net

    result = score(needs_its_layers)
    assert result.operators["layer_removal"] == ONE_BROKEN
    assert "a layer is gone" in result.notes["layer_removal"]
    with pytest.raises(fuzzcore.RunError, match="303 rows with the fault data_repetition"):
        score(lambda x, y, edit: fit(x.view(300, -1), y, edit))


def test_mutants_with_too_many_errors_are_left_out():
    operators = score(share="90%").operators
    assert operators["label_error"] == ONE_BROKEN


@pytest.mark.parametrize("is_local", [False, True])
def test_each_data_operator_makes_its_own_kind_of_fault(is_local):
    x, y = torch.arange(200.0)[:, None].expand(-1, 9) / 255, torch.arange(200) % 4
    fault = DataFault(x, y, UnitSpace((9,), 255), 4, 0.1, is_local, torch.manual_seed(0))
    data = {name: operator(fault) for name, operator in DATA_OPERATORS.items()}
    rows = {name: (inputs[:, 0] * 255).round().long() for name, (inputs, _) in data.items()}
    changed = {
        "data_repetition": rows["data_repetition"].bincount() == 2,
        "data_missing": rows["data_missing"].bincount(minlength=200) == 0,
        "label_error": data["label_error"][1] != y,
        "data_noise": (data["data_noise"][0] != x).any(1),
        "data_shuffle": rows["data_shuffle"] != torch.arange(200),
    }
    for name, mask in changed.items():
        assert mask.sum() > 40 if name == "data_shuffle" else mask.sum() == 20
        assert len(y[mask].unique()) == (1 if is_local else 4)
    for name in ("data_repetition", "data_missing", "data_shuffle"):
        assert data[name][1].equal(y[rows[name]])
    assert rows["data_shuffle"].bincount().eq(1).all()
    assert data["data_noise"][0].min() >= 0


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.square, self.relu, self.last = nn.Linear(6, 6), nn.ReLU(), nn.Linear(6, 3)

    def forward(self, x):
        return self.last(self.relu(self.square(torch.tanh(x))))


def test_each_network_operator_makes_its_own_kind_of_fault():
    net, x, survey = Mixed(), torch.randn(20, 6), NetworkSurvey()
    assert copy.deepcopy(survey(copy.deepcopy(net)))(x).equal(net(x))
    inner = net.square(x.tanh())
    expected = {
        "layer_addition": [
            *(net.last(inner.tanh().relu()), net.last(inner.sigmoid())),
            *(net(x).tanh(), net(x).sigmoid()),
        ],
        "layer_removal": [net.last(x.tanh().relu())],
        "activation_removal": [net.last(inner), net.last(net.square(x).relu())],
    }
    for name, edits in survey.edits().items():
        for edit, output in zip(edits, expected[name], strict=True):
            assert copy.deepcopy(edit(copy.deepcopy(net)))(x).equal(output)
