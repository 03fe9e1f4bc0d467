"""Short campaigns whose exact results are recorded in `recorded_campaigns.json`.

`tools/record_campaigns.py` runs this file as `recorded_campaigns.py OUTPUT [NAME...]`, in a process
whose kernels are pinned. Each campaign starts in an empty folder and yields lines of text.

The campaigns use public names only, so that they survive any change to the inside. None has a
time limit, because the results would then depend on the machine.
"""

import contextlib
import hashlib
import json
import runpy
import sys
import tempfile
import warnings
from pathlib import Path

import cv2
import numpy as np
import torch
from torch import nn

import fuzzcore

DIGITS = Path(__file__).resolve().parents[2] / "corpora/fuzzcore_corpora/digits"
LENET, DENSE, STRIDED = (str(DIGITS / f"{name}.onnx") for name in ("lenet", "dense", "strided"))

#: Without a rate, fuzzcore times a black box to choose its steps. This rate never makes it wait.
UNTIMED = {"rate": "10000000/s"}
FEATURES = {
    "age": {"type": "integer", "min": 18, "max": 70},
    "income": {"type": "real", "min": 0, "max": 10},
    "debt": {"type": "real", "min": 0, "max": 5},
    "region": {"type": "categorical", "values": ["north", "south", "west"]},
    "member": {"type": "integer", "min": 0, "max": 1, "frozen": True},
}
TOTALS = (
    "task claim seeds seeds_skipped seeds_tried seeds_broken samples queries surrogate_queries "
    "rejected failures abstained findings class_pairs fixed coverage queue confusion stopped"
)
CAMPAIGNS = {}


# What is recorded


def sha256(array):
    return hashlib.sha256(np.ascontiguousarray(array).tobytes()).hexdigest()


def attributes(result, names):
    """Yield a line for each of the attributes that `names` lists."""
    for name in names.split():
        yield f"{name} {json.dumps(getattr(result, name), sort_keys=True)}"


def contents(corpus="corpus"):
    """Yield a line for each counter, each mutator and each finding of a corpus."""
    opened = fuzzcore.open(corpus)
    summary = opened.summary()
    yield from attributes(summary, TOTALS)
    for name, counts in summary.mutators.items():
        yield f"mutator {name} samples={counts['samples']} failures={counts['failures']}"
    for finding in opened.findings():
        yield (
            f"{finding.id} seed={finding.seed_index} label={finding.label} "
            f"predicted={finding.predicted} distance={finding.distance} {finding.mutator} "
            f"({finding.steps}) {sha256(finding.input)}"
        )


def run(model, seeds, **settings):
    """Run a campaign into the folder `corpus`, and return the lines that describe it."""
    fuzzcore.run(model, seeds, corpus="corpus", rng=1, threads=1, **settings)
    return list(contents())


def command(*arguments):
    """Run the `fuzzcore` command in this process, where the kernels are pinned."""
    sys.argv = ["fuzzcore", *arguments]
    try:
        runpy.run_module("fuzzcore", run_name="__main__")
    except SystemExit as ending:
        if ending.code:
            raise


def campaign(function):
    CAMPAIGNS[function.__name__] = function
    return function


# Seeds and models


def digits(count):
    """Return the first `count` of the demo's digits, which take the classes in turn."""
    with np.load(DIGITS / "seeds.npz") as arrays:
        return arrays["x"][:count], arrays["y"][:count]


def as_batch(images):
    return torch.from_numpy(images).float().div(255).unsqueeze(1)


def mean_digits():
    """Return the mean image of each class, as `[10, 784]` values in 0..1."""
    images, labels = digits(1000)
    means = [images[labels == label].mean(0).ravel() / 255 for label in range(10)]
    return np.array(means, np.float32)


class NearestMean:
    """A NumPy classifier, which scores each class by the distance to its mean image."""

    def __init__(self):
        self.means = mean_digits()

    def scores(self, images):
        return images.reshape(len(images), -1) @ self.means.T - (self.means**2).sum(1) / 2

    def labels(self, images):
        return self.scores(images).argmax(1)


def steering(count):
    """Return a random convolutional regressor with two outputs, and seeds with noisy labels."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(1, 4, 5, 2), nn.ReLU(), nn.Flatten(), nn.Linear(576, 2))
    images, _ = digits(count)
    with torch.no_grad():
        labels = model(as_batch(images)) + 0.01 * torch.randn(count, 2)
    return model, (images, labels.numpy())


def loans(count):
    """Return a random ReLU classifier of a table, and seeds that are labelled as it answers."""
    Path("features.json").write_text(json.dumps(FEATURES))
    rows = np.random.default_rng(0).uniform([18, 0, 0, 0, 0], [70, 10, 5, 3, 2], (count, 5))
    rows[:, [0, 3, 4]] = np.floor(rows[:, [0, 3, 4]])
    rows = torch.from_numpy(rows).float()
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(5, 12), nn.ReLU(), nn.Linear(12, 3))
    with torch.no_grad():
        # Scale the features and centre the scores, so that every class occurs.
        model[0].weight /= rows.std(0)
        model[0].bias -= model[0].weight @ rows.mean(0)
        model[2].bias -= model(rows).mean(0)
        return model, (rows.numpy(), model(rows).argmax(1).numpy())


# Searches


@campaign
def guided():
    seeds = str(DIGITS / "seeds.npz")
    flags = "-o corpus --max-seeds 30 --radius 2 --samples 4000 --rng 1 --threads 1 --json"
    command("run", LENET, seeds, *flags.split())
    return contents()


@campaign
def mul2():
    return run(DENSE, digits(60), preset="mul2", radius=9, samples=3000)


@campaign
def deeptest():
    return run(LENET, digits(20), preset="deeptest", samples=600)


@campaign
def deephunter():
    return run(STRIDED, digits(30), preset="deephunter", samples=1000)


@campaign
def deepxplore():
    return run(STRIDED, digits(20), preset="deepxplore", against=[DENSE], samples=120)


@campaign
def taefuzz():
    settings = {"preset": "taefuzz", "surrogate": [STRIDED], "radius": "40/255"}
    return run(LENET, digits(20), samples=20, **settings)


@campaign
def target_class():
    settings = {"mutator": "mi:target=3", "surrogate": [DENSE], "norm": "linf", "radius": 0.2}
    return run(STRIDED, digits(20), samples=40, **settings)


@campaign
def black_box_flag():
    return run(STRIDED, digits(20), black_box=True, radius=3, samples=3000)


@campaign
def black_box_scores():
    return run(NearestMean().scores, digits(20), radius=3, samples=3000, **UNTIMED)


@campaign
def bare_labels():
    return run(NearestMean().labels, digits(30), radius=5, samples=3000, **UNTIMED)


@campaign
def single_logit():
    threes, eights = torch.from_numpy(mean_digits()[[3, 8]])
    model = nn.Sequential(nn.Flatten(), nn.Linear(784, 1))
    with torch.no_grad():
        model[1].weight[0] = eights - threes
        model[1].bias[0] = (threes @ threes - eights @ eights) / 2
    images, labels = digits(150)
    chosen = (labels == 3) | (labels == 8)
    return run(model, (images[chosen], (labels[chosen] == 8).astype(int)), radius=2, samples=1000)


@campaign
def regression():
    return run(*steering(12), radius=0.3, samples=1500)


@campaign
def regression_transformed():
    return run(*steering(12), mutator=["rotate", "brightness"], samples=400)


@campaign
def table():
    return run(*loans(40), features="features.json", radius=0.2, samples=2000)


# Commands that go on from a corpus


@campaign
def resume():
    run(STRIDED, digits(20), radius=2, samples=700)
    fuzzcore.resume("corpus", samples=900, threads=1)
    return contents()


@campaign
def new_model():
    run(STRIDED, digits(20), radius=2, samples=800)
    # A search on a new model draws random numbers that --rng does not fix. So the budget stays
    # spent, and the record holds the replay of the findings and the rebuilt coverage.
    fuzzcore.resume("corpus", "new", model=DENSE, new_model=True, threads=1)
    yield from contents("new")
    for finding in fuzzcore.open("new").findings(fixed=True):
        yield f"fixed {finding.id}"


@campaign
def minimize():
    run(STRIDED, digits(10), radius=2.5, samples=600, findings_per_seed=2)
    result = fuzzcore.minimize("corpus", threads=1)
    yield from attributes(result, "findings improved left before after queries stopped")
    yield from contents()


@campaign
def minimize_regression():
    model, seeds = steering(6)
    run(model, seeds, mutator=["gradient", "rotate"], radius=0.5, samples=200)
    result = fuzzcore.minimize("corpus", model=model, threads=1)
    yield from attributes(result, "findings improved left before after queries stopped")
    yield from contents()


@campaign
def replay():
    run(STRIDED, digits(20), radius=2.5, samples=800)
    for model in (STRIDED, DENSE):
        result = fuzzcore.replay("corpus", model=model, threads=1)
        yield from attributes(result, "findings still_failing not_reproduced")
    for finding in result.results:
        yield f"{finding['id']} {finding['status']} ({finding['symptom']})"


@campaign
def prune():
    run(STRIDED, digits(20), mutator="jitter", coverage="kmnc:k=10", radius=4, samples=1000)
    yield from attributes(fuzzcore.prune("corpus", threads=1), "queue_before queue")
    # The search goes on from the entries that were kept, so its results show which those are.
    fuzzcore.resume("corpus", samples=500, threads=1)
    yield from contents()


# Proofs


def verdicts(proofs):
    yield from attributes(proofs, "claim proved refuted unknown off_grid cases")
    for result in proofs.results:
        yield json.dumps(result, sort_keys=True)
    yield from contents()


@campaign
def sweep():
    mutator = "rotate:low=-40,high=40"
    return verdicts(fuzzcore.sweep(DENSE, digits(10), mutator=mutator, corpus="corpus", threads=1))


@campaign
def verify():
    # The network is so small that every seed is decided long before the solver's time limit.
    settings = {"features": "features.json", "radius": 0.08, "corpus": "corpus", "threads": 1}
    return verdicts(fuzzcore.verify(*loans(16), **settings))


# Arithmetic


def use_numpy_for(library, operator, function):
    """Make torch compute one of its element-wise operators on the CPU with a NumPy function."""

    def compute(tensor):
        values = tensor.detach()
        if not values.is_floating_point():
            values = values.float()
        with np.errstate(all="ignore"):
            return torch.as_tensor(function(values.numpy()))

    library.impl(operator, compute, "CPU")
    library.impl(f"{operator}_", lambda tensor: tensor.copy_(compute(tensor)), "CPU")
    library.impl(
        f"{operator}.out", lambda tensor, out: out.resize_as_(tensor).copy_(compute(tensor)), "CPU"
    )


def use_sqrt_for_powers(library, operator, sqrt):
    """Make the power 0.5 go through the replaced square root. torch would call MKL's directly."""
    original = torch.library.get_kernel(f"aten::{operator}", "CPU")

    def power(keys, tensor, exponent):
        return sqrt(tensor) if exponent == 0.5 else original.call_boxed(keys, tensor, exponent)

    library.impl(operator, power, "CPU", with_keyset=True)


def pin_kernels(library):
    """Pin the kernels that no environment variable pins. `library` holds the replaced operators."""
    # oneDNN and NNPACK choose their kernels by the processor and its caches. Without them,
    # convolutions go through MKL, which the environment pins.
    torch.backends.mkldnn.enabled = False
    torch.backends.nnpack.set_flags(False)
    cv2.setUseOptimized(False)
    # MKL starts these functions from approximate instructions, whose last bits differ between
    # makes of processor even with MKL_CBWR.
    with warnings.catch_warnings(action="ignore"):  # torch warns of each kernel that is replaced
        for operator in ("sqrt", "log", "tan", "asin", "acos", "atan"):
            use_numpy_for(library, operator, getattr(np, operator))
        use_sqrt_for_powers(library, "pow.Tensor_Scalar", torch.sqrt)
        use_sqrt_for_powers(library, "pow_.Scalar", torch.sqrt_)


def arithmetic():
    """Return checksums of what the libraries compute on this machine, without any of fuzzcore."""
    generator = torch.Generator().manual_seed(0)
    images = torch.rand(32, 3, 28, 28, generator=generator, requires_grad=True)
    kernels = torch.randn(8, 3, 5, 5, generator=generator)
    weights = torch.randn(8 * 24 * 24, 10, generator=generator)
    maps = nn.functional.conv2d(images, kernels)
    logits = maps.relu().flatten(1) @ weights / 100
    (gradient,) = torch.autograd.grad(logits.logsumexp(1).sum(), images)
    values = np.random.default_rng(0).normal(size=(64, 64)).astype(np.float32)
    rotation = cv2.getRotationMatrix2D((32, 32), 17, 1.1)
    results = {
        "torch random numbers": torch.cat([images.flatten(), kernels.flatten()]),
        "torch convolution": maps,
        "torch matmul": logits,
        "torch softmax": logits.softmax(1),
        "torch gradient": gradient,
        "torch functions": torch.stack([maps.exp(), maps.sin(), maps.tanh()]),
        "torch roots and logs": torch.stack([images.sqrt(), images**0.5, images.double().log()]),
        "torch norm": maps.flatten(1).norm(dim=1),
        "numpy random numbers": values,
        "numpy matmul": values @ values,
        "numpy functions": np.stack([np.exp(values), np.sin(values), np.log(np.abs(values))]),
        "opencv warp": cv2.warpAffine(values, rotation, (64, 64)),
        "opencv blur": cv2.bilateralFilter(cv2.GaussianBlur(values, (5, 5), 0), 5, 1, 1),
    }
    return {name: sha256(torch.as_tensor(array).detach()) for name, array in results.items()}


def main(output, *names):
    if unknown := set(names) - set(CAMPAIGNS):
        sys.exit(f"No campaign is called {min(unknown)}. There are: {', '.join(CAMPAIGNS)}.")
    library = torch.library.Library("aten", "IMPL")
    pin_kernels(library)
    # The arithmetic comes first, so that nothing in fuzzcore can change it and cause a skip.
    results = {"arithmetic": arithmetic(), "campaigns": {}}
    for name in names or CAMPAIGNS:
        print(f"campaign {name}", file=sys.stderr)
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            results["campaigns"][name] = list(CAMPAIGNS[name]())
    Path(output).write_text(json.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
