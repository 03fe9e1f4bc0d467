"""Measure `conditions`: its time in the model, its memory, its intervals and its slices.

speed      The share of the whole call that ResNet-18 takes, on the 150 photos.
memory     The peak memory for few and for many levels and conditions.
intervals  How often the intervals for a random sample of seeds hold the score of all seeds.
slices     How often a planted weakness is named first, and how often one is named without any.
"""

import shutil
import time
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import fuzzcore
from benchmarks.support.arguments import make_parser
from benchmarks.support.campaigns import temporary_corpus, with_peak_memory
from benchmarks.support.data import CASES, IMAGENET_NORMALISATION, photos
from benchmarks.support.networks import resnet18
from benchmarks.support.runtime import export_onnx
from benchmarks.support.timing import timing_calls

_PHOTOS = 150


def speed(levels: int, threads: int | None, picture: Path | None) -> None:
    import onnxruntime

    module = resnet18()
    settings: dict[str, Any] = {"levels": levels, "threads": threads}
    settings |= photos(_PHOTOS) | IMAGENET_NORMALISATION
    for form in ("torch", "ONNX"):
        timed = (
            (type(module), "forward") if form == "torch" else (onnxruntime.InferenceSession, "run")
        )
        with temporary_corpus() as corpus:
            file = corpus.with_name("resnet18.onnx")
            export_onnx(module, (3, 224, 224), file)
            with timing_calls(*timed) as calls:
                started = time.perf_counter()
                model = module if form == "torch" else file
                result = fuzzcore.conditions(model, corpus=corpus, **settings)
                seconds = time.perf_counter() - started
            findings = fuzzcore.open(corpus).summary().findings
            megabytes = (corpus / "data.mdb").stat().st_blocks * 512 / 1e6
            print(
                f"{form}: {sum(calls) / seconds:.0%} of {seconds:.0f} s in the model, for "
                f"{result.levels} levels. The corpus has {findings:,} examples in "
                f"{megabytes:,.0f} MB.",
                flush=True,
            )
            if picture and form == "ONNX":
                draw_curves(corpus, picture)


def draw_curves(corpus: Path, picture: Path) -> None:
    """Save the first two rows of the report's curves, as a browser draws them."""
    from playwright.sync_api import sync_playwright

    report = corpus.with_name("report.html")
    fuzzcore.write_report(corpus, report)
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.goto(report.as_uri())
        page.add_style_tag(content=".curves figure:nth-child(n + 9) { display: none; }")
        page.locator(".curves").screenshot(path=picture)


def _score_photos(mutators: list[str] | None, levels: int) -> int:
    """Score ResNet-18 on some photos, and return the number of levels."""
    settings: dict[str, Any] = photos(32) | IMAGENET_NORMALISATION
    with temporary_corpus() as corpus:
        return fuzzcore.conditions(
            resnet18(), corpus=corpus, mutator=mutators, levels=levels, **settings
        ).levels


def memory() -> None:
    copies = [f"fog:as=fog{number}" for number in range(26)]
    cases = [("fog", ["fog"], 2), ("fog", ["fog"], 100), ("26 copies of fog", copies, 1)]
    for name, mutators, levels in [*cases, ("all", None, 1), ("all", None, 5)]:
        count, peak = with_peak_memory(partial(_score_photos, mutators, levels))
        print(f"{name}, {count} levels: {peak:,.0f} MB", flush=True)


def interval_coverage(
    score: Callable[..., Any], seeds: tuple[NDArray[Any], NDArray[Any]], size: int, runs: int
) -> float:
    """Return the share of the intervals for samples of `size` seeds that hold all seeds' score."""

    def levels(rows: Any) -> list[dict[str, Any]]:
        result = score((seeds[0][rows], seeds[1][rows]))
        return [level for each in result.conditions.values() for level in each]

    truths, rng, held = (
        [each["score"] for each in levels(slice(None))],
        np.random.default_rng(0),
        [],
    )
    for _ in range(runs):
        sampled = zip(levels(rng.integers(len(seeds[0]), size=size)), truths, strict=True)
        held += [level["low"] <= truth <= level["high"] for level, truth in sampled]
    return float(np.mean(held))


def intervals(runs: int) -> None:
    mutators = ["fog", "defocus", "shot_noise", "rotate"]
    for name, sizes in (("resnet20", (30, 150)), ("dronet", (30, 100))):
        case = CASES[name]
        settings: dict[str, Any] = case.normalisation | {"mutator": mutators, "levels": 1}
        score = partial(fuzzcore.conditions, case.model, **settings)
        for size in sizes:
            share = interval_coverage(score, case.first_seeds(1000), size, runs)
            print(f"{name}, {size} seeds: {share:.1%} of the 95% intervals hold", flush=True)


def weak_classifier(weakness: float) -> Callable[[NDArray[Any]], NDArray[Any]]:
    """Return a model of the images of `tagged_images`, which errs at random in all classes alike.

    Each seed has its own tolerance to changes, so its levels are far from independent. This share
    of the seeds of class 3 also fails as soon as the image gets brighter.
    """

    def model(images: NDArray[Any]) -> NDArray[Any]:
        values = images.reshape(len(images), -1)
        bits = (values[:, :-2] > 0.5) @ 2 ** np.arange(values.shape[1] - 2)
        luck = np.array([zlib.crc32(each.tobytes()) for each in bits])
        classes, tolerance, draw = bits % 16, luck % 1000 / 1000, luck // 1000 % 1000 / 1000
        change = np.abs(values[:, -1] - 128 / 255)
        is_wrong = (tolerance < 0.05 + 2 * change) | (
            (classes == 3) & (values[:, -2] > 0.01) & (draw < weakness)
        )
        return np.asarray(np.eye(10)[(classes + is_wrong) % 10])

    return model


def tagged_images(count: int, rng: np.random.Generator) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return images whose pixels spell a class and a serial number, then black and mid-grey."""
    labels = rng.integers(10, size=count)
    numbers = labels + 16 * rng.integers(2**30, size=count)
    bits = 255 * (numbers[:, None] >> np.arange(34) & 1)
    return np.c_[bits, np.tile([0, 128], (count, 1))].astype(np.uint8).reshape(-1, 6, 6), labels


def slices_named(weakness: float, seeds: int, run: int) -> list[tuple[str, str, str]]:
    """Return the slices that one run on a `weak_classifier` names."""
    rng = np.random.default_rng(run)
    result = fuzzcore.conditions(
        weak_classifier(weakness),
        tagged_images(seeds, rng),
        mutator=["contrast", "brightness", "gamma"],
        by={"site": rng.integers(30, size=seeds), "camera": rng.random(seeds) < 0.1},
    )
    return [(each["condition"], each["by"], each["value"]) for each in result.slices]


def slices(runs: int) -> None:
    for seeds in (200, 1000):
        count = sum(bool(slices_named(0, seeds, run)) for run in range(runs))
        print(f"{seeds} seeds, no weakness: {count} of {runs} runs name a slice", flush=True)
        for weakness in (0.5, 1):
            firsts = (slices_named(weakness, seeds, run)[:1] for run in range(runs))
            count = sum(first == [("brightness", "class", "3")] for first in firsts)
            print(f"{seeds} seeds, {weakness:.0%} of a class fail: first in {count} of {runs}")


def main(arguments: list[str]) -> None:
    parser = make_parser(__doc__, ("speed", "memory", "intervals", "slices"))
    parser.add_argument("--levels", type=int, default=5, help="for speed")
    parser.add_argument("--threads", type=int, help="for speed")
    parser.add_argument("--picture", type=Path, help="for speed: save the curves in this PNG file")
    parser.add_argument("--runs", type=int, default=100, help="for intervals and slices")
    options = parser.parse_args(arguments)
    parts: dict[str, Callable[[], None]] = {
        "memory": memory,  # It comes first, since a process inherits its parent's peak.
        "speed": partial(speed, options.levels, options.threads, options.picture),
        "intervals": partial(intervals, options.runs),
        "slices": partial(slices, options.runs),
    }
    for name, part in parts.items():
        if name in options.parts:
            part()
