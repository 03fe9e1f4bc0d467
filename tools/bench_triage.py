"""`minimize`, the gate of `compare`, `rank`, `adequacy`, and a report of 100,000 findings."""

import argparse
import itertools
import logging
import os
import subprocess
import sys
import tempfile
import time
from contextlib import chdir
from pathlib import Path

import numpy as np

import fuzzcore
from reference import CASES, data_folder

LENET5, LENET1 = CASES["lenet5"], CASES["lenet1"]


def minimize() -> None:
    import onnxruntime

    session = onnxruntime.InferenceSession(LENET5.model)
    flags = {"preset": "mul2", "oracle": "adjacency", "radius": 11, "samples": 200_000, "rng": 1}
    fuzzcore.run(LENET5.model, LENET5.seeds, corpus="found", **flags)
    for black_box in (False, True):
        fuzzcore.merge(["found"], copy := f"black-box-{black_box}")
        result = fuzzcore.minimize(copy, black_box=black_box)
        holding = sum(
            session.run(None, {session.get_inputs()[0].name: f.input[None]})[0].argmax()
            == f.predicted
            != f.label
            for f in fuzzcore.open(copy).findings()
        )
        print(f"{copy}: {result}; {holding} fail under onnxruntime", flush=True)


def gate() -> None:
    for preset, radius in (("guided", 2), ("mul2", 7)):
        flags = {"preset": preset, "radius": radius, "queries": 50_000}
        names = [f"{preset}{rng}" for rng in range(10)]
        for rng, name in enumerate(names):
            fuzzcore.run(LENET5.model, LENET5.seeds, corpus=name, rng=rng, **flags)
        fuzzcore.run(LENET1.model, LENET1.seeds, corpus=preset, rng=0, **flags)
        for title, pairs in (
            ("itself", list(itertools.permutations(names, 2))),
            ("LeNet-1", [(name, preset) for name in names]),
        ):
            gates = [fuzzcore.compare(pair, fail_if_worse=True).gate for pair in pairs]
            failed = sum(not (gate and gate["passed"]) for gate in gates)
            print(f"{preset}, LeNet-5 and {title}: fails in {failed} of {len(pairs)}", flush=True)


def test_sets() -> None:
    images = data_folder() / "mnist/t10k-images-idx3-ubyte.gz"
    wrong = [r["predicted"] != r["label"] for r in fuzzcore.rank(LENET5.model, images).ranking]
    print(f"rank: the top 5% holds {sum(wrong[:500])} of {sum(wrong)} errors")
    for count in (10, 100, 1000, 10_000):
        result = fuzzcore.adequacy(LENET5.model, images, max_seeds=count)
        print(f"adequacy of {count}: {result.score:.1%}, {result.killed} of {result.mutants}")


def report() -> None:
    """A random projection onto 1,000 classes gives many findings soon."""
    weights = np.random.default_rng(0).normal(size=(784, 1000)).astype(np.float32)
    summary = fuzzcore.run(
        lambda x: x.reshape(len(x), -1) @ weights,
        data_folder() / "mnist/train10k.npz",
        corpus="many",
        **{"label": "none", "preset": "mul2", "oracle": "label", "radius": 20, "samples": 200_000},
    )
    started = time.monotonic()
    subprocess.run([sys.executable, "-m", "fuzzcore", "report", "many"], check=True)
    seconds, size = time.monotonic() - started, Path("report.html").stat().st_size
    print(f"report of {summary.findings:,} findings: {seconds:.1f} s, {size / 1e6:.1f} MB")


def main() -> None:
    parts = {part.__name__: part for part in (minimize, gate, test_sets, report)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=", ".join(parts))
    names = parser.parse_args().parts or parts
    logging.getLogger("fuzzcore").setLevel(logging.ERROR)
    os.environ |= {"FUZZCORE_DATA": str(data_folder().resolve()), "ORT_DISABLE_TELEMETRY": "1"}
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        os.environ["XDG_STATE_HOME"] = folder
        for name in names:
            parts[name]()


if __name__ == "__main__":
    main()
