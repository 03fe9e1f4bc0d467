"""`--weights` finds a model's tensors in checkpoints as training scripts save them."""

import argparse
import collections
import re
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import fuzzcore
from fuzzcore.campaign.loading import load_model
from fuzzcore.registry.discovery import Registry
from support import write

SOURCE = """from torch import nn
def net():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 3))
"""
Point = collections.namedtuple("Point", "x y")


class Config(dict):
    pass


class History(list):
    pass


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


def net(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 3))


def under(prefix, state):
    return {f"{prefix}.{key}": value for key, value in state.items()}


def loaded(weights="w.pt", module=None, is_normalised=False):
    module = net(9) if module is None else module
    return load_model(Registry(()), module, Path(weights), (), is_normalised).module.state_dict()


def adam_state():
    module = net()
    optimizer = torch.optim.Adam(module.parameters())
    module(torch.randn(5, 4)).sum().backward()
    optimizer.step()
    return optimizer.state_dict()


STATE, OTHER = net().state_dict(), net(1).state_dict()
SCALING = {"normalize.mean": torch.tensor([0.5, 0.25, 1, 2]), "normalize.std": torch.tensor([2.0])}
CHECKPOINTS = {
    "net": lambda: {"net": STATE, "acc": np.float64(93.5), "optimizer": adam_state()},
    "nested": lambda: {"run": {"best": {"model_state": under("module", STATE)}}},
    "tuple": lambda: (7, STATE, adam_state()),
    "beside numbers": lambda: {**STATE, "epoch": 3, "optimizer": adam_state()},
    "lightning": lambda: {
        "state_dict": under("model", STATE)
        | {"loss.weight": torch.ones(3), "acc.tp": torch.ones(1)}
    },
    "compiled": lambda: {"weights": under("module._orig_mod", STATE)},
    "parallel part": lambda: {key.replace(".", ".module."): value for key, value in STATE.items()},
    "equal copies": lambda: {"last": STATE, "best": net().state_dict()},
    "another size": lambda: {"student": STATE, "teacher": OTHER | {"3.bias": torch.zeros(5)}},
    "more layers": lambda: {"student": STATE, "teacher": OTHER | {"5.bias": torch.zeros(3)}},
    "old batch norm": lambda: {"net": {k: v for k, v in STATE.items() if "batches" not in k}},
    "dict subclass": lambda: Config(net=Config(STATE), empty=Config()),
    "objects": lambda: {
        "net": STATE,
        "args": argparse.Namespace(rate=0.1, folder=Path("runs"), size=Point(1, 2)),
        "losses": [collections.deque([0.5], 9), collections.deque([1, 2]), History([1.0])],
        "counts": collections.defaultdict(list, a=[1]),
        "rng": np.random.RandomState(0).get_state(),
        "trap": Trap(),
    },
}


@pytest.mark.parametrize("is_zipped", [True, False])
@pytest.mark.parametrize("form", CHECKPOINTS)
def test_the_one_set_of_weights_that_fits_is_loaded_and_no_code_runs(form, is_zipped):
    torch.save(CHECKPOINTS[form](), "w.pt", _use_new_zipfile_serialization=is_zipped)
    torch.testing.assert_close(loaded(), STATE)
    assert not Path("ran").exists()


def test_tensors_beside_the_weights_are_named_in_a_note(caplog):
    safetensors.torch.save_file(under("net", STATE) | {"loss.w": torch.ones(3)}, "w.safetensors")
    with caplog.at_level("INFO", "fuzzcore"):
        torch.testing.assert_close(loaded("w.safetensors"), STATE)
    assert "left out: loss.w" in caplog.text


def test_a_usual_key_wins_with_a_note_that_names_the_other(caplog):
    torch.save({"ema": OTHER, "model": STATE}, "w.pt")
    with caplog.at_level("INFO", "fuzzcore"):
        torch.testing.assert_close(loaded(), STATE)
    assert "--weights w.pt:ema" in caplog.text
    torch.testing.assert_close(loaded("w.pt:ema"), OTHER)


@pytest.mark.parametrize(
    ("checkpoint", "first", "second"),
    [
        ({"student": STATE, "teacher": under("module", OTHER)}, "student", "teacher"),
        ([STATE, OTHER], "0", "1"),
        ({**STATE, "ema": OTHER}, ".", "ema"),
        (
            {"state_dict": under("model", STATE) | under("model_ema", OTHER)},
            "state_dict.model",
            "state_dict.model_ema",
        ),
    ],
)
def test_different_weights_that_fit_are_refused_until_one_is_named(checkpoint, first, second):
    torch.save(checkpoint, "w.pt")
    with pytest.raises(fuzzcore.InputError, match=f"several sets.*\n.*--weights w.pt:{second}"):
        loaded()
    torch.testing.assert_close(loaded(f"w.pt:{first}"), STATE)
    torch.testing.assert_close(loaded(f"w.pt:{second}"), OTHER)
    with pytest.raises(fuzzcore.InputError, match="nothing under 'best'"):
        loaded("w.pt:best")


def test_a_normaliser_is_not_dropped_unless_the_user_normalises():
    copies = under("model", STATE) | under("attacker.model", STATE)
    torch.save({"model": under("module", copies | SCALING)}, "w.pt")
    with pytest.raises(fuzzcore.InputError, match=r"--mean 0.5,0.25,1.0,2.0 --std 2.0"):
        loaded()
    torch.testing.assert_close(loaded(is_normalised=True), STATE)
    torch.save(under("model", STATE) | {"mean": torch.zeros(4), "std": torch.ones(4)}, "w.pt")
    torch.testing.assert_close(loaded(), STATE)


def test_a_part_of_a_network_is_not_taken_for_the_whole():
    torch.save(under("backbone", STATE) | under("head", nn.Linear(3, 3).state_dict()), "w.pt")
    with pytest.raises(fuzzcore.InputError, match=r"only a part of a network.*head.weight"):
        loaded()
    torch.testing.assert_close(loaded("w.pt:backbone"), STATE)


def test_a_loader_that_sizes_its_model_gets_the_weights_that_fit():
    class Sized(fuzzcore.Loader):
        form = "sized:"

        def accepts(self, source):
            return source == self.form

        def load(self, source):
            return self.load_for(source, {})

        def load_for(self, source, weights):
            outputs = len(weights.get("head.bias", range(1000)))
            return fuzzcore.Model(nn.ModuleDict({"head": nn.Linear(4, outputs)}))

    class Plugin:
        @fuzzcore.hookimpl
        def fuzzcore_loaders(self):
            return {"sized": Sized()}

    head = under("head", nn.Linear(4, 7).state_dict())
    torch.save({"critic": STATE, "net": under("module", head)}, "w.pt")
    model = load_model(Registry([Plugin()]), "sized:", Path("w.pt"))
    torch.testing.assert_close(model.module.state_dict(), head)


def test_a_campaign_resumes_with_the_place_and_the_normalisation_that_it_began_with(cli):
    write("net.py", SOURCE)
    torch.save({"net": OTHER, "ema": under("model", STATE) | SCALING}, "w.pt")
    x = np.random.default_rng(0).normal(size=(40, 4)).astype(np.float32) * 9
    np.savez("s.npz", x=x, y=net().eval()(torch.from_numpy(x - 1) / 2).argmax(1))
    flags = "--weights", "w.pt:ema", "--mean", 1, "--std", 2, "--samples", 50, "--json"
    assert cli("run", "net.py:net", "s.npz", "-o", "c", *flags).json["seeds"] == 40
    assert cli("resume", "c", "--samples", 50, "--json").json["samples"] == 100


def test_a_tensor_that_repeats_one_value_meets_the_limit():
    torch.save(STATE | {"3.weight": torch.zeros(1).expand(10**9, 8)}, "w.pt")
    with pytest.raises(fuzzcore.InputError, match=r"would expand to 29.80 GiB"):
        loaded()


@pytest.mark.parametrize(("record", "mebibytes"), [("data/0", 1100), ("data.pkl", 50)])
def test_an_archive_that_expands_is_refused(record, mebibytes):
    with (
        zipfile.ZipFile("w.pt", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
        archive.open(f"w/{record}", "w") as file,
    ):
        for _ in range(mebibytes):
            file.write(bytes(2**20))
    with pytest.raises(fuzzcore.InputError, match="limit"):
        loaded()


def test_a_pickle_cannot_ask_for_empty_bytes():
    class Empty:
        def __reduce__(self):
            return bytearray, (10**6,)

    torch.save({"net": STATE, "bytes": bytearray(b"real")}, "w.pt")
    torch.testing.assert_close(loaded(), STATE)
    torch.save({"net": STATE, "bytes": Empty()}, "w.pt")
    with pytest.raises(fuzzcore.InputError, match="more than plain tensors"):
        loaded()


def test_containers_that_hold_each_other_many_times_are_opened_once():
    nest = [STATE]
    for _ in range(5):
        nest = [nest] * 1000
    nest.append(nest)
    torch.save(nest, "w.pt")
    torch.testing.assert_close(loaded(), STATE)


MEAN, STD = torch.tensor([-1.0, 2, 3, 4]), torch.tensor([2.0, 2, 4, 8])
WRAPPED = under("model", STATE)
NORMALISERS = {
    "tensors": {"state_dict": STATE, "mean": MEAN, "std": STD},
    "lists": {"state_dict": STATE, "mean": MEAN.tolist(), "std": list(STD.numpy())},
    "arrays": {"state_dict": STATE, "mean": MEAN.numpy(), "std": STD.numpy().astype(">f8")},
    "nested": {"net": STATE, "stats": {"mu": MEAN, "sigma": STD}},
    "object": {"net": STATE, "scaler": argparse.Namespace(mean_=MEAN.numpy(), scale_=STD.numpy())},
    "scale": WRAPPED | {"x_mean": MEAN, "x_scale": STD},
    "scaler": WRAPPED | {"scaler.mean_": MEAN, "scaler.scale_": STD, "scaler.var_": STD**2},
    "range": WRAPPED | {"x_min": MEAN, "x_max": MEAN + STD},
    "batch norm": WRAPPED | {"norm.running_mean": MEAN, "norm.running_var": STD**2 - 1e-5},
    "affine": WRAPPED
    | under("bn", {"running_mean": MEAN + STD, "running_var": 4 * STD**2})
    | under("bn", {"weight": torch.full([4], 2.0), "bias": torch.ones(4)}),
}


@pytest.mark.parametrize("form", NORMALISERS)
def test_a_normaliser_in_any_form_is_refused_with_its_own_values(form):
    torch.save(NORMALISERS[form], "w.pt")
    with pytest.raises(fuzzcore.InputError, match="normaliser") as refusal:
        loaded()
    flags = re.match(r"Pass --mean=(\S+) --std (\S+),", refusal.value.hint).groups()
    values = [list(map(float, flag.split(","))) for flag in flags]
    np.testing.assert_allclose(values, [MEAN, STD], rtol=1e-5)
    torch.testing.assert_close(loaded(is_normalised=True), STATE)


@pytest.mark.parametrize(
    "extra",
    [
        {"mean_loss": 0.3, "mean_acc": torch.tensor(0.9), "std_acc": np.float64(0.1)},
        {"mean_iou": torch.tensor(0.7), "std_iou": torch.tensor(0.1), "y_mean": MEAN, "y_std": STD},
        {"scaler": {"scale": 65536.0, "growth_factor": 2.0}},
        {"args": argparse.Namespace(mean=None, std=None, m=0.5, s=30, mu=0.1, sigma=0.2)},
        {"critic": under("norm", nn.BatchNorm1d(4).state_dict() | {"running_mean": MEAN})},
    ],
)
def test_metrics_and_settings_are_not_taken_for_a_normaliser(extra):
    torch.save({"state_dict": STATE, **extra}, "w.pt")
    torch.testing.assert_close(loaded(), STATE)


@pytest.mark.parametrize("key", ["state_dict", "student"])
@pytest.mark.parametrize(
    "main",
    [
        STATE | {"3.bias": torch.zeros(5)},
        {key: value for key, value in STATE.items() if key != "3.bias"},
        net(),
    ],
)
def test_a_teacher_does_not_stand_in_for_main_weights_that_do_not_fit(key, main):
    torch.save({key: main, "teacher": OTHER}, "w.pt")
    with pytest.raises(fuzzcore.InputError, match=rf"'{key}.*\n.*--weights w.pt:teacher"):
        loaded()
    torch.testing.assert_close(loaded("w.pt:teacher"), OTHER)


@pytest.mark.parametrize("is_zipped", [True, False])
@pytest.mark.parametrize("protocol", [3, 4, 5])
def test_a_pickle_protocol_that_torch_cannot_read_safely_is_named(protocol, is_zipped):
    checkpoint = {"net": STATE, "array": np.arange(3), "trap": Trap()}
    form = {"pickle_protocol": protocol, "_use_new_zipfile_serialization": is_zipped}
    torch.save(checkpoint, "w.pt", **form)
    with pytest.raises(fuzzcore.InputError, match=f"protocol {protocol}.*\n.*pickle_protocol=2"):
        loaded()
    assert not Path("ran").exists()
