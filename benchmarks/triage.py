"""Measure `minimize`, the gate of `compare`, `rank`, `adequacy`, and a very large report."""

import itertools
import logging
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np

import fuzzcore
from benchmarks.support.arguments import make_parser
from benchmarks.support.campaigns import COMMAND
from benchmarks.support.data import CASES, data_folder
from benchmarks.support.runtime import onnx_classifier

LENET5, LENET1 = CASES["lenet5"], CASES["lenet1"]


def minimize(folder: Path) -> None:
    """Minimise the same findings with and without gradients, and check them under onnxruntime."""
    classify, original = onnx_classifier(LENET5.model), folder / "original"
    settings = {"preset": "mul2", "oracle": "adjacency", "radius": 11, "samples": 200_000, "rng": 1}
    fuzzcore.run(LENET5.model, LENET5.seeds, corpus=original, **settings)
    for black_box in (False, True):
        copy = folder / f"black-box-{black_box}"
        fuzzcore.merge([original], copy)
        result = fuzzcore.minimize(copy, black_box=black_box)
        failing = sum(
            classify(finding.input[None])[0] == finding.predicted != finding.label
            for finding in fuzzcore.open(copy).findings()
        )
        print(f"{copy.name}: {result}; {failing} fail under onnxruntime", flush=True)


def gate(folder: Path) -> None:
    """Count how often `compare` calls a model worse than itself, and a weaker model worse."""
    for preset, radius in (("guided", 2), ("mul2", 7)):
        settings = {"preset": preset, "radius": radius, "queries": 50_000}
        repeats = [folder / f"{preset}{rng}" for rng in range(10)]
        for rng, corpus in enumerate(repeats):
            fuzzcore.run(LENET5.model, LENET5.seeds, corpus=corpus, rng=rng, **settings)
        weaker = folder / f"{preset}-lenet1"
        fuzzcore.run(LENET1.model, LENET1.seeds, corpus=weaker, rng=0, **settings)
        for title, pairs in (
            ("itself", list(itertools.permutations(repeats, 2))),
            ("LeNet-1", [(corpus, weaker) for corpus in repeats]),
        ):
            verdicts = [fuzzcore.compare(pair, fail_if_worse=True).gate for pair in pairs]
            failed = sum(not (verdict and verdict["passed"]) for verdict in verdicts)
            print(f"{preset}, LeNet-5 and {title}: fails in {failed} of {len(pairs)}", flush=True)


def rank_and_adequacy(_: Path) -> None:
    """Rank MNIST's test images, and score ever larger parts of them as test sets."""
    images = data_folder() / "mnist/t10k-images-idx3-ubyte.gz"
    ranking = fuzzcore.rank(LENET5.model, images).ranking
    wrong = [row["predicted"] != row["label"] for row in ranking]
    print(f"rank: the top 5% holds {sum(wrong[:500])} of {sum(wrong)} errors")
    for count in (10, 100, 1000, 10_000):
        result = fuzzcore.adequacy(LENET5.model, images, max_seeds=count)
        print(f"adequacy of {count}: {result.score:.1%}, {result.killed} of {result.mutants}")


def report(folder: Path) -> None:
    """Time a report of over 100,000 findings, which a random model with 1,000 classes gives."""
    weights = np.random.default_rng(0).normal(size=(784, 1000)).astype(np.float32)
    corpus, page = folder / "many", folder / "report.html"
    summary = fuzzcore.run(
        lambda images: images.reshape(len(images), -1) @ weights,
        data_folder() / "mnist/train10k.npz",
        corpus=corpus,
        label="none",
        preset="mul2",
        oracle="label",
        radius=20,
        samples=200_000,
    )
    started = time.monotonic()
    subprocess.run([*COMMAND, "report", corpus, "-o", page], check=True)
    seconds, size = time.monotonic() - started, page.stat().st_size
    print(f"report of {summary.findings:,} findings: {seconds:.1f} s, {size / 1e6:.1f} MB")


def main(arguments: list[str]) -> None:
    parts = {"minimize": minimize, "gate": gate, "test-sets": rank_and_adequacy, "report": report}
    options = make_parser(__doc__, parts).parse_args(arguments)
    logging.getLogger("fuzzcore").setLevel(logging.ERROR)
    for name in options.parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](Path(folder))
