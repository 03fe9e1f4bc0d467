"""Measure how the start-up time and the memory grow with the number of seeds.

`photos` downloads its model, and needs `pip install transformers`.
"""

import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import fuzzcore
from benchmarks.support.arguments import make_parser
from benchmarks.support.campaigns import temporary_corpus, with_peak_memory
from benchmarks.support.data import CASES, data_folder


def seconds_outside_loop(settings: dict[str, Any]) -> float:
    """Run a campaign, and return the time that it spent on anything but imports and the search."""
    run = fuzzcore.run  # the name is imported lazily, so look it up before the clock starts
    with temporary_corpus() as corpus:
        started = time.perf_counter()
        summary = run(corpus=corpus, rng=1, **settings)
        return time.perf_counter() - started - summary.seconds


def repeated_digits(folder: Path, count: int) -> Path:
    """Write `count` digits to an .npz file in `folder`, and return its path."""
    file = folder / f"{count}.npz"
    with np.load(data_folder() / "mnist/train10k.npz") as archive:
        rows = np.arange(count) % len(archive["y"])
        np.savez(file, x=archive["x"][rows], y=archive["y"][rows])
    return file


def repeated_photos(folder: Path, count: int) -> Path:
    """Write a list of `count` photos. Repeated ones take as much memory as distinct ones."""
    file = folder / f"{count}.csv"
    images = sorted((data_folder() / "imagenet/images").iterdir())
    file.write_text("".join(f"{images[row % len(images)]}\n" for row in range(count)))
    return file


def measure(**settings: Any) -> None:
    seconds, peak = with_peak_memory(partial(seconds_outside_loop, settings))
    print(f"{settings['seeds'].stem} seeds: {seconds:.1f} s, {peak:,.0f} MB", flush=True)


def main(arguments: list[str]) -> None:
    parser = make_parser(__doc__, ["digits", "photos"])
    parser.add_argument("--model", default="hf:microsoft/resnet-50", help="for the photos")
    parser.add_argument("--samples", type=int, default=200)
    options = parser.parse_args(arguments)
    with tempfile.TemporaryDirectory() as folder:
        if "digits" in options.parts:
            for count in (6_000, 60_000):
                seeds = repeated_digits(Path(folder), count)
                measure(model=CASES["lenet5"].model, seeds=seeds, samples=options.samples)
        if "photos" in options.parts:
            for count in (8, 2000):
                seeds = repeated_photos(Path(folder), count)
                measure(model=options.model, seeds=seeds, size=224, samples=options.samples)
