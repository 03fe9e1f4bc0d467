"""Verification against VNN-COMP's verdicts and on a LeNet, and the speed of a sweep."""

import argparse
import csv
import statistics
import tempfile
from pathlib import Path

import fuzzcore
from bench_speed import best_bare_loop
from fuzzcore.target.allocator import keep_freed_memory
from reference import CASES, data_folder


def competition(suite: str) -> None:
    folder = data_folder() / suite
    with (folder / "expected.csv").open() as file:
        rows = list(csv.DictReader(file))
    seconds, right, wrong = {}, 0, 0
    for row in rows:
        model, claim = folder / row["onnx"], folder / row["vnnlib"]
        result = fuzzcore.verify(model, vnnlib=claim, time=row["timeout_s"])
        seconds[f"{model.stem} {claim.stem}"] = result.seconds
        right += result.verdict == row["verdict"]
        wrong += {result.verdict, row["verdict"]} == {"sat", "unsat"}
    slowest = max(seconds, key=lambda name: seconds[name])
    print(
        f"{suite}: {right} of {len(rows)} right and {wrong} wrong, "
        f"in {sum(seconds.values()):.0f} s; the slowest is {slowest}, {seconds[slowest]:.1f} s",
        flush=True,
    )


def balls(seconds: float) -> None:
    case = CASES["lenet1"]
    for levels in (3, 5):
        with tempfile.TemporaryDirectory() as folder:
            ball, seeds = {"radius": levels / 255, "norm": "linf"}, case.first_seeds(100)
            result = fuzzcore.verify(case.model, seeds, time=seconds, **ball)
            fuzzcore.run(case.model, seeds, corpus=Path(folder, "c"), queries=200_000, **ball)
            broken = {each.seed_index for each in fuzzcore.open(Path(folder, "c")).findings()}
        proved = {each["seed"] for each in result.results if each["verdict"] == "proved"}
        print(
            f"lenet1, {levels}/255: of {result.seeds} seeds {result.proved} are proved and "
            f"{result.refuted} refuted, in {result.seconds:.0f} s. "
            f"A campaign breaks {len(broken)}, of which {len(broken & proved)} were proved",
            flush=True,
        )


def sweeps() -> None:
    case = CASES["resnet20"]
    bare_loop = best_bare_loop(case.module(), (3, 32, 32))
    for spec in ("rotate:low=-5,high=5", "brightness", "contrast", "occlude", "median:high=5"):
        shares = []
        for _ in range(3):
            before, seeds = bare_loop(1), case.first_seeds(1000)
            result = fuzzcore.sweep(case.model, seeds, mutator=spec, time=2, **case.normalisation)
            shares.append(2 * (result.cases or 0) / result.seconds / (before + bare_loop(1)))
        print(f"resnet20, {spec}: {statistics.median(shares):.0%} of the bare loop", flush=True)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["acasxu", "mnistfc", "balls", "sweeps"])
    parser.add_argument("--seconds", type=float, default=2, help="for each seed's ball")
    options = parser.parse_args(arguments)
    keep_freed_memory()  # as the command does
    for part in options.parts:
        if part == "balls":
            balls(options.seconds)
        elif part == "sweeps":
            sweeps()
        else:
            competition(part)


if __name__ == "__main__":
    main()
