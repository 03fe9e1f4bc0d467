"""Check `verify` against VNN-COMP's verdicts and against a campaign, and time `sweep`."""

import csv
import statistics

import fuzzcore
from benchmarks.support.arguments import make_parser
from benchmarks.support.campaigns import temporary_corpus
from benchmarks.support.data import CASES, data_folder, stock_module
from benchmarks.support.timing import forward_loop
from fuzzcore.target.process import keep_freed_memory


def competition(suite: str) -> None:
    """Verify each instance of a VNN-COMP suite, and compare with the competition's verdicts."""
    folder = data_folder() / suite
    with (folder / "expected.csv").open() as file:
        rows = list(csv.DictReader(file))
    seconds, right, wrong = {}, 0, 0
    for row in rows:
        model, vnnlib = folder / row["onnx"], folder / row["vnnlib"]
        result = fuzzcore.verify(model, vnnlib=vnnlib, time=row["timeout_s"])
        seconds[f"{model.stem} {vnnlib.stem}"] = result.seconds
        if result.verdict == row["verdict"]:
            right += 1
        elif {result.verdict, row["verdict"]} == {"sat", "unsat"}:
            wrong += 1
    slowest = max(seconds, key=lambda name: seconds[name])
    print(
        f"{suite}: {right} of {len(rows)} right and {wrong} wrong, "
        f"in {sum(seconds.values()):.0f} s; the slowest is {slowest}, {seconds[slowest]:.1f} s",
        flush=True,
    )


def balls(seconds: float) -> None:
    """Verify the balls around 100 seeds, and see whether a campaign breaks any that was proved."""
    case = CASES["lenet1"]
    seeds = case.first_seeds(100)
    for levels in (3, 5):
        ball = {"radius": levels / 255, "norm": "linf"}
        result = fuzzcore.verify(case.model, seeds, time=seconds, **ball)
        proved = {row["seed"] for row in result.results if row["verdict"] == "proved"}
        with temporary_corpus() as corpus:
            fuzzcore.run(case.model, seeds, corpus=corpus, queries=200_000, **ball)
            broken = {finding.seed_index for finding in fuzzcore.open(corpus).findings()}
        print(
            f"lenet1, {levels}/255: of {result.seeds} seeds {result.proved} are proved and "
            f"{result.refuted} refuted, in {result.seconds:.0f} s. "
            f"A campaign breaks {len(broken)}, of which {len(broken & proved)} were proved",
            flush=True,
        )


def sweeps() -> None:
    """Compare each sweep's cases a second with the bare loop, timed just before and after it."""
    case = CASES["resnet20"]
    seeds = case.first_seeds(1000)
    bare_loop = forward_loop(stock_module(case.model), (3, 32, 32))
    for spec in ("rotate:low=-5,high=5", "brightness", "contrast", "occlude", "median:high=5"):
        shares = []
        for _ in range(3):
            before = bare_loop(1)
            result = fuzzcore.sweep(case.model, seeds, mutator=spec, time=2, **case.normalisation)
            bare_rate = (before + bare_loop(1)) / 2
            shares.append((result.cases or 0) / result.seconds / bare_rate)
        print(f"resnet20, {spec}: {statistics.median(shares):.0%} of the bare loop", flush=True)


def main(arguments: list[str]) -> None:
    parser = make_parser(__doc__, ["acasxu", "mnistfc", "balls", "sweeps"])
    parser.add_argument("--seconds", type=float, default=2, help="for each seed's ball")
    options = parser.parse_args(arguments)
    keep_freed_memory()  # the command does this too
    for part in options.parts:
        if part == "balls":
            balls(options.seconds)
        elif part == "sweeps":
            sweeps()
        else:
            competition(part)
