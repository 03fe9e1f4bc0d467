"""How start-up time grows with the number of seeds, and the memory for many large ones.

The second part downloads its model: pip install transformers
"""

import argparse
import os
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np

import fuzzcore
from reference import CASES, data_folder


def campaign(**settings: Any) -> tuple[float, float]:
    """In a process of its own: the seconds outside the loop, imports aside, and the peak in MB."""
    run = fuzzcore.run
    with tempfile.TemporaryDirectory() as folder:
        os.environ["XDG_STATE_HOME"], started = folder, time.perf_counter()
        summary = run(corpus=Path(folder, "c"), rng=1, **settings)
        seconds = time.perf_counter() - started - summary.seconds
    unit = 1 if sys.platform == "darwin" else 1024
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6


def digits(folder: Path, count: int) -> Path:
    with np.load(data_folder() / "mnist/train10k.npz") as archive:
        rows = np.arange(count) % len(archive["y"])
        np.savez(path := folder / f"{count}.npz", x=archive["x"][rows], y=archive["y"][rows])
    return path


def photos(folder: Path, count: int) -> Path:
    """The same files over and over, which take as much memory as distinct ones."""
    files = sorted((data_folder() / "imagenet/images").iterdir())
    (path := folder / f"{count}.csv").write_text(
        "".join(f"{files[row % len(files)]}\n" for row in range(count))
    )
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["time", "memory"])
    parser.add_argument("--model", default="hf:microsoft/resnet-50")
    parser.add_argument("--samples", type=int, default=200)
    options = parser.parse_args()
    fresh = ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1)
    with fresh, tempfile.TemporaryDirectory() as name:
        runs: list[dict[str, Any]] = []
        if "time" in options.parts:
            model = CASES["lenet5"].model
            runs += [{"model": model, "seeds": digits(Path(name), n)} for n in (6_000, 60_000)]
        if "memory" in options.parts:
            lists = (photos(Path(name), count) for count in (8, 2000))
            runs += [{"model": options.model, "seeds": seeds, "size": 224} for seeds in lists]
        for settings in runs:
            seconds, peak = fresh.submit(campaign, samples=options.samples, **settings).result()
            print(f"{settings['seeds'].stem} seeds: {seconds:.1f} s, {peak:,.0f} MB", flush=True)


if __name__ == "__main__":
    main()
