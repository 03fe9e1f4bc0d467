"""One message that says what to do, exit code 2, and nothing written or lost."""

from pathlib import Path

import numpy as np
import pytest

from support import LENET, RUN, SEEDS, digits, files, write


@pytest.mark.parametrize(
    ("flags", "phrases"),
    [
        ("--mutator spere", ["no mutator called 'spere'", "Did you mean 'sphere'?"]),
        ("--oracle nope", ["adjacency, detection, differential"]),
        ("--scheduler nope", ["uniform"]),
        ("--preset mul", ["Did you mean 'mul2'?"]),
        ("--mutator sphere:sold=true", ["no option 'sold'", "'solid'"]),
        ("--mutator sphere:bounds=wrap", ["clip | reject"]),
        ("--mutator sphere:solid", ["key=value"]),
        ("--mutator sphere --mutator sphere", ["as="]),
        ("--oracle label --oracle adjacency", ["takes the place of 'label'"]),
        ("--radius -1", ["--radius", "greater than 0"]),
        ("--radius nan", ["4/255"]),
        ("--coverage cn", ["no tracker called 'cn'", "kmnc"]),
        ("--coverage nc --coverage none", ["cannot stand beside"]),
        ("--coverage nc --black-box", ["'nc'", "--black-box forbids"]),
        ("--mutator gradient --black-box", ["'gradient'", "--black-box forbids"]),
        ("--coverage nc:threshold=2", ["scale=none"]),
        ("--coverage kmnc:k=0", ["greater than or equal to 1"]),
        ("--coverage kmnc:k=1e9", ["a k of at most"]),
        ("--coverage nc --layers *Relo*", ["names nothing", "relu1"]),
        ("--coverage ss --layers (logits)", ["two adjacent layers"]),
        ("--layers *", ["--layers would have no effect"]),
        (f"--coverage nc --profile {SEEDS}", ["--profile would have no effect"]),
        ("--coverage kmnc --profile nowhere.npz", ["nowhere.npz does not exist"]),
        ("--coverage kmnc --queries 2500", ["leave nothing to fuzz with"]),
        ("--queue-size -1", ["--queue-size"]),
        ("--plateau soon", ["--plateau"]),
        ("--radius 0.001", ["at least 1/255"]),
        ("--norm l3", ["'linf'"]),
        ("--samples 1.5", ["whole number"]),
        ("--time soon", ["10m"]),
        ("--queries 500", ["--max-seeds"]),
        ("--fail-above 5", ["5%"]),
        ("--mean 1,2,3", ["one per channel"]),
        ("--std 0", ["above 0"]),
        ("--device abacus", ["--device cpu"]),
        ("--plugin gone.py", ["gone.py does not exist"]),
        ("--weights gone.pt", ["gone.pt does not exist"]),
    ],
)
def test_flags(refused, flags, phrases):
    refused([*RUN, "--samples", 10, *flags.split()], *phrases)


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        (["run", "gone.onnx", SEEDS, "-o", "c"], "gone.onnx does not exist"),
        (["run", LENET, "gone.npz", "-o", "c"], "gone.npz does not exist"),
        (["run", "gone.py:net", SEEDS, "-o", "c"], "gone.py does not exist"),
        (["run", "gone.toml"], "gone.toml does not exist"),
        (["run", SEEDS, LENET, "-o", "c"], "FILE.py:NAME, or FILE.onnx"),
        (["run", LENET, SEEDS], "-o CORPUS"),
        (["run", LENET, "-o", "c"], "SEEDS"),
        (["resume", "gone"], "does not exist"),
        (["status", "."], "is not a corpus"),
        (["export", "gone", "-o", "f.npz"], "does not exist"),
        (["plugins", "spere"], "Did you mean 'sphere'?"),
    ],
)
def test_arguments(refused, arguments, phrase):
    refused(arguments, phrase)


@pytest.mark.parametrize(
    ("arrays", "phrase"),
    [
        (lambda x, y: {"x": x[:, :20], "y": y}, "1x28x28, but each seed has the shape 1x20x28"),
        (lambda x, y: {"x": np.stack([x] * 3, -1), "y": y}, "3x28x28"),
        (lambda x, y: {"x": x.reshape(len(x), -1)[:, 1:], "y": y}, "the shape 783"),
        (lambda x, y: {"x": x[:0], "y": y[:0]}, "one seed per row"),
        (lambda x, y: {"x": x, "y": y[1:]}, "one label per row"),
        (lambda x, y: {"x": x, "y": y + 1}, "from 0"),
        (lambda x, y: {"x": x, "y": y + 0.5}, "taken for a regression"),
        (lambda x, y: {"x": x, "y": y - 1}, "no class number"),
        (lambda x, y: {"x": x, "y": np.eye(10)[y] + 2 * np.eye(10)[9 - y]}, "not one-hot"),
        (lambda x, y: {"x": x, "y": np.where(y == 3, np.nan, y)}, "NaN or infinite"),
        (lambda x, y: {"x": x, "y": (y > 4).astype(str)}, "name 2 of the model's 10"),
        (lambda x, y: {"x": x, "y": y.astype(object)}, "plain arrays"),
        (lambda x, y: {"x": x, "labels": y}, "no array 'y'; it holds x, labels"),
        (lambda x, y: {"x": x.astype(float), "y": y}, "divide by 255"),
        (lambda x, y: {"x": x / 127.5 - 1, "y": y}, "--mean and --std"),
        (lambda x, y: {"x": np.where(x == 255, np.nan, x / 255), "y": y}, "NaN"),
    ],
)
def test_seeds(refused, arrays, phrase):
    np.savez("seeds.npz", **arrays(*digits()))
    refused(["run", LENET, "seeds.npz", "-o", "c", "--samples", 10], phrase)


@pytest.mark.parametrize("kept", [0, 100, -100])
def test_files_that_are_cut_short(refused, kept):
    Path("cut.onnx").write_bytes(LENET.read_bytes()[:kept])
    Path("cut.npz").write_bytes(SEEDS.read_bytes()[:kept])
    refused(["run", "cut.onnx", SEEDS, "-o", "c"], "cut.onnx is damaged")
    refused(["run", LENET, "cut.npz", "-o", "c"], "cut.npz is cut short")


@pytest.mark.parametrize(
    ("source", "phrase"),
    [
        ("other = nn.Flatten()", "It defines: other"),
        ("net = 3", "of the type int"),
        ("def net(size, depth): pass", "needs arguments"),
        ("import a_missing_package", "a_missing_package"),
        ("net = nn.Linear(5, 10)", "Each seed reaches it as 1x28x28"),
        ("net = nn.Identity()", "a row for each input"),
    ],
)
def test_models(refused, source, phrase):
    write("net.py", f"from torch import nn\n{source}")
    refused(["run", "net.py:net", SEEDS, "-o", "c", "--samples", 10], phrase)


@pytest.mark.parametrize(
    ("text", "phrase"),
    [("radios = 2", "Did you mean 'radius'?"), ("radius = 4/255", "quotes"), ("rng = -1", "'rng'")],
)
def test_campaign_files(refused, text, phrase):
    refused(["run", write("campaign.toml", text)], "campaign.toml", phrase)


def test_nothing_is_overwritten(cli, refused):
    cli(*RUN, "--samples", 100)
    refused([*RUN, "--samples", 100], "already a corpus", "fuzzcore resume c")
    refused(["demo", "-o", "c"], "already a corpus")
    write("notes/todo.txt", "mine")
    refused([*RUN, "-o", "notes"], "not an empty folder")
    refused([*RUN, "-o", "notes/todo.txt"], "not an empty folder")
    refused([*RUN, "-o", "notes/todo.txt/c"], "cannot create")


def test_a_radius_in_levels_needs_its_norm(refused):
    refused(["run", LENET, SEEDS, "-o", "c", "--radius", "4/255"], "ambiguous", "--norm linf")


def test_a_profile_of_another_shape(refused):
    np.savez("p.npz", x=np.zeros((3, 32, 32), np.uint8))
    refused(["coverage", LENET, SEEDS, "--profile", "p.npz"], "1x32x32", "same form")


def test_an_unknown_flag(cli):
    result = cli(*RUN, "--radios", 2)
    assert (result.code, files()) == (2, {})
    assert "--radius" in result.err


def test_debug_adds_the_traceback(cli):
    assert "Traceback" in cli("status", "gone", "--debug").err
