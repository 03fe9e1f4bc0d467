"""Helpers that several test files share."""

import json
import subprocess
import sys
import textwrap
import time
from contextlib import contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import lmdb
import numpy as np
import pytest
import torch

import fuzzcore
from fuzzcore.campaign.build import ComponentSpecs
from fuzzcore.campaign.seeds import SeedLoader
from fuzzcore.campaign.tasks import make_task
from fuzzcore.engine.queue import seed_parents
from fuzzcore.inputs.ball import Ball
from fuzzcore.inputs.seeds import Seeds
from fuzzcore.inputs.space import UnitSpace
from fuzzcore.registry.discovery import Registry
from fuzzcore.registry.options import parse_spec
from fuzzcore.settings.declarations import Settings
from fuzzcore.settings.parsing import parse_settings
from fuzzcore.target.executor import Executor
from fuzzcore_corpora import DIGITS
from fuzzcore_plugins.loaders.onnx import OnnxFile

LENET, DENSE, SEEDS = (Path(DIGITS, name) for name in ("lenet.onnx", "dense.onnx", "seeds.npz"))
#: The arguments of a campaign that finds plenty at once.
RUN = ("run", LENET, SEEDS, "-o", "c", "--radius", 9, "--rng", 1, "--preset", "mul2")
ORDERS = {"l2": 2, "linf": np.inf, "l1": 1, "l0": 0}
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


class Result(NamedTuple):
    """The exit code and the output of a command."""

    code: int
    out: str
    err: str

    @property
    def json(self):
        assert self.code == 0, self.err
        return json.loads(self.out)


@contextmanager
def process(*arguments, **options):
    """Start a real `fuzzcore` process, and kill it when the block ends."""
    command = [sys.executable, "-m", "fuzzcore", *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes | options) as child:
        try:
            yield child
        finally:
            child.kill()


def finish(child):
    """Wait for a process from `process`, and return its `Result`."""
    out, err = child.communicate(timeout=300)
    return Result(child.returncode, out, err)


def wait_for_samples(child, corpus):
    """Wait until the running `child` commits a sample, and return the campaign's summary."""
    deadline = time.monotonic() + 300
    while child.poll() is None and time.monotonic() < deadline:
        with suppress(fuzzcore.InputError):
            if (summary := fuzzcore.open(corpus).summary()).samples:
                return summary
        time.sleep(0.05)
    child.kill()
    raise AssertionError(f"the campaign committed nothing: {finish(child)}")


def write(name, text):
    """Write `text` to a file without its indentation, and return the path."""
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(text))
    return path


def digits():
    """Return the demo's 8-bit images and their labels."""
    with np.load(SEEDS) as archive:
        return archive["x"], archive["y"]


def findings_of(corpus):
    """Return a corpus's findings with their pixels, as tuples that can be compared."""
    return [
        (f.seed_index, f.oracle, f.outcome, f.distance, f.mutator, f.input.tobytes())
        for f in fuzzcore.open(corpus).findings()
    ]


def counts_of(corpus):
    """Return the totals of a corpus that do not depend on the clock."""
    summary = fuzzcore.open(corpus).summary()
    names = ("samples", "rejected", "failures", "abstained", "seeds_broken", "confusion")
    names += ("queries", "coverage", "queue")
    return {name: getattr(summary, name) for name in names}


def raw_records(corpus):
    """Return a corpus's keys and bytes, as LMDB itself reads them."""
    with lmdb.open(corpus, readonly=True) as environment, environment.begin() as transaction:
        return dict(transaction.cursor())


def overwrite(corpus, key, value):
    """Put raw bytes under a key of a corpus. The value None deletes the key."""
    with lmdb.open(corpus) as environment, environment.begin(write=True) as transaction:
        if value is None:
            transaction.delete(key)
        else:
            transaction.put(key, value)


def tool(name, *arguments):
    """Run a script of tests/stress, and return what it prints. It must succeed."""
    command = [sys.executable, Path(__file__).parent / "stress" / name, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def assert_real(corpus, model=LENET):
    """Assert that each finding of a classifier is in its ball, and fails in onnxruntime too."""
    summary, findings = fuzzcore.open(corpus).summary(), list(fuzzcore.open(corpus).findings())
    assert len(findings) == summary.findings > 0
    inputs, seeds = (np.stack([getattr(f, name) for f in findings]) for name in ("input", "seed"))
    assert_valid(inputs, seeds, summary.norm, summary.radius)
    assert onnx_scores(model, inputs).argmax(1).tolist() == [f.predicted for f in findings]
    assert onnx_scores(model, seeds).argmax(1).tolist() == [f.label for f in findings]
    assert all(finding.predicted != finding.label for finding in findings)


def onnx_scores(model, inputs):
    """Return onnxruntime's scores. Rows run one at a time, since some files take no batch."""
    import onnxruntime

    source = model if isinstance(model, bytes) else str(model)
    session = onnxruntime.InferenceSession(source, providers=["CPUExecutionProvider"])
    name = session.get_inputs()[0].name
    return np.concatenate([session.run(None, {name: row[None]})[0] for row in inputs])


def distances_in_levels(inputs, seeds, norm):
    """Return distances from whole 8-bit levels, computed without the code under test."""
    change = np.rint(np.asarray(inputs) * 255.0) - np.rint(np.asarray(seeds) * 255.0)
    change = change.reshape(len(change), -1).astype(np.float64)
    return np.linalg.norm(change, ORDERS[norm], axis=1) / (1 if norm == "l0" else 255)


def assert_valid(inputs, seeds, norm, radius):
    """Assert that the inputs lie in 0..1, on the 8-bit grid, and in their seeds' balls."""
    assert inputs.dtype == np.float32
    assert inputs.min() >= 0
    assert inputs.max() <= 1
    through_png = np.rint(inputs * 255).astype(np.uint8).astype(np.float32) / np.float32(255)
    np.testing.assert_array_equal(inputs, through_png)
    assert distances_in_levels(inputs, seeds, norm).max() <= radius * (1 + 1e-12)


def setup_for(levels, labels, norm="l2", radius=1.0, outputs=None):
    """Return a classifier's `Setup` for 8-bit seeds."""
    levels, labels = torch.as_tensor(levels, dtype=torch.uint8), torch.as_tensor(labels)
    ball = Ball(
        UnitSpace(tuple(levels.shape[1:]), 255, "image" if levels.ndim == 4 else "table"),
        norm,
        radius,
    )
    outputs = outputs or int(labels.max()) + 1
    scores = 8 * torch.nn.functional.one_hot(labels, outputs).float()
    return setup_on(ball, Seeds(levels, labels, scores), outputs)


def task_named(name="classification"):
    """Return a new instance of a built-in task."""
    return make_task(parse_spec(_registry(), "task", name), fuzzcore.TaskOptions())


def setup_on(ball, seeds, outputs, task="classification", **more):
    """Return a `Setup` for a given ball and `Seeds`."""
    task = task_named(task)
    task.setup = fuzzcore.Setup(ball, seeds, outputs, torch.device("cpu"), task, **more)
    return task.setup


def mutator_for(setup, spec):
    """Return a built-in mutator, made as a campaign makes it."""
    ComponentSpecs(_registry(), {"mutator": []}, frozenset(), True).make_mutators(setup)
    return setup.mutator(spec)


@cache
def _registry():
    return Registry([])


def executor_for(module, shape, **options):
    """Return the executor of a classifier that takes inputs of this shape."""
    space = UnitSpace(shape, None, "image" if len(shape) == 3 else "table")
    model = module if isinstance(module, fuzzcore.Model) else fuzzcore.Model(module)
    return Executor(model, task_named(), space, torch.device("cpu"), **options)


def parents_for(setup, seed_ids):
    """Return some seeds as the `Parents` of a mutator."""
    return seed_parents(setup, seed_ids)


def offering(**factories):
    """Return a plugin that offers these factories, as in `offering(mutators={name: factory})`."""
    hooks = {
        f"fuzzcore_{kind}": staticmethod(fuzzcore.hookimpl(lambda *, offers=offers: offers))
        for kind, offers in factories.items()
    }
    return type("Mine", (), hooks)()


def quantised(model, kind, levels):
    """Write an 8-bit copy of an ONNX file, calibrated on the digits `levels`. Return its name."""
    from onnxruntime import InferenceSession, quantization

    if kind == "dynamic":
        quantization.quantize_dynamic(model, "q.onnx", weight_type=quantization.QuantType.QUInt8)
        return "q.onnx"
    name = InferenceSession(model).get_inputs()[0].name
    feeds = iter([{name: levels[:, None] / np.float32(255)}])
    quantization.quantize_static(
        model, "q.onnx", SimpleNamespace(get_next=partial(next, feeds, None))
    )
    return "q.onnx"


def files():
    """Return the contents of the current folder, to show that a command changed nothing."""
    # Readers write the first, and a refused edit may have made the second.
    paths = (path for path in Path().rglob("*") if path.name not in ("lock.mdb", "edit.lock"))
    return {path: path.is_file() and path.read_bytes() for path in paths}


def seeds_from(source, model=None, by=(), **settings):
    """Read SEEDS as a campaign on `model` would read them."""
    model = fuzzcore.Model(torch.nn.Identity()) if model is None else model
    loaded = SeedLoader(
        _registry(), Settings(seeds=source, **parse_settings(settings)), model
    ).seeds(by)
    return SimpleNamespace(
        **vars(loaded.inputs),
        task=loaded.task.name,
        classes=loaded.task.options.classes,
        labels=loaded.labels,
        targets=loaded.targets,
        groups=loaded.groups,
    )


def lenet(path=LENET):
    """Return one of the demo's networks as a torch module."""
    return OnnxFile().load(str(path)).module


class Around(torch.nn.Module):
    """One of the demo's networks, with a function on its inputs and another on its outputs."""

    def __init__(self, path=LENET, before=lambda x: x, after=lambda y: y):
        super().__init__()
        self.inner, self.before, self.after = lenet(path), before, after

    def forward(self, x):
        return self.after(self.inner(self.before(x)))
