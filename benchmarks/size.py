"""Measure how a campaign's disk space and peak memory grow with its length.

The radius is so large that a great many samples fail.
"""

import os
import subprocess

import fuzzcore
from benchmarks.support.arguments import make_parser
from benchmarks.support.campaigns import COMMAND, megabytes, temporary_corpus
from benchmarks.support.data import CASES, Case


def measure(case: Case, samples: int) -> str:
    """Run the command in a process of its own, and return its figures as a line of text."""
    with temporary_corpus() as corpus:
        flags = f"--preset mul2 --radius 11 --rng 1 --samples {samples}".split()
        with subprocess.Popen(
            [*COMMAND, "run", case.model, case.seeds, "-o", corpus, *flags],
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        ) as campaign:
            _, _, usage = os.wait4(campaign.pid, 0)
        totals = fuzzcore.open(corpus).summary()
        disk = sum(file.stat().st_size for file in corpus.iterdir())
    return (
        f"{totals.samples:,} samples: {totals.failures:,} failures, {totals.findings:,} findings, "
        f"{disk / 1e6:.1f} MB of disk, {megabytes(usage.ru_maxrss):.0f} MB of memory"
    )


def main(arguments: list[str]) -> None:
    parser = make_parser(__doc__, ["lenet1", "lenet5"])
    parser.add_argument("--samples", type=int, nargs="+", default=[200_000, 2_000_000])
    options = parser.parse_args(arguments)
    for name in options.parts:
        for samples in options.samples:
            print(name, measure(CASES[name], samples), flush=True)
