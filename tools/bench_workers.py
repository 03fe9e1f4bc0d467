"""Samples and findings of two workers against one, and what a stretch costs the writer.

For the cluster's rows it needs a network namespace with loopback alone:
unshare -n sh -c 'ip link set lo up && python tools/bench_workers.py --cluster'
"""

import argparse
import statistics
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import fuzzcore
from reference import CASES, Case


@contextmanager
def cluster_of(workers: int) -> Iterator[str]:
    from distributed import LocalCluster

    quiet = {"host": "127.0.0.1", "dashboard_address": None, "worker_dashboard_address": None}
    with LocalCluster(n_workers=workers, threads_per_worker=1, **quiet) as cluster:
        yield cluster.scheduler_address


class WritersClock:
    """The CPU time of this process, from the first samples to the last commit."""

    def __init__(self) -> None:
        self.readings: list[tuple[float, float]] = []

    @fuzzcore.hookimpl
    def fuzzcore_progress(self, summary: fuzzcore.Summary) -> None:
        if summary.samples:
            self.readings.append((time.process_time(), summary.seconds))

    def milliseconds_per_stretch(self, workers: int) -> float:
        """A stretch takes a second."""
        (used, start), (all_used, end) = self.readings[0], self.readings[-1]
        return 1000 * (all_used - used) / (end - start) / workers


def compare(case: Case, teams: dict[str, dict[str, Any]], rounds: int, **settings: Any) -> None:
    results: dict[str, list[tuple[float, float, float]]] = {name: [] for name in teams}
    for rng in range(rounds):
        for name, team in teams.items():
            clock = WritersClock()
            summary = case.campaign(
                radius=case.radii["l2"], rng=rng, threads=1, plugin=clock, **team, **settings
            )
            cost = clock.milliseconds_per_stretch(summary.workers)
            results[name].append((summary.samples / summary.seconds, summary.findings, cost))
    alone = [rate for rate, _, _ in results["one"]]
    for name, rows in results.items():
        rate, findings, cost = map(statistics.median, zip(*rows, strict=True))
        ratios = [f"{row[0] / base:.2f}" for row, base in zip(rows, alone, strict=True)]
        writer = "" if name == "one" else f", {cost:.0f} ms of the writer's CPU a stretch"
        print(
            f"  {name}: {rate:,.0f} samples/s (x {', '.join(ratios)}), "
            f"{findings:,.0f} findings{writer}",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cluster", action="store_true")
    parser.add_argument("--seconds", type=float, default=10)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    teams: dict[str, dict[str, Any]] = {"one": {}, "two": {"workers": 2}}
    with ExitStack() as stack:
        if options.cluster:
            teams["a cluster of two"] = {"cluster": stack.enter_context(cluster_of(2))}
        for name, preset in (("lenet5", "mul2"), ("resnet20", "mul2"), ("lenet5", "guided")):
            print(name, preset, flush=True)
            compare(CASES[name], teams, options.rounds, preset=preset, time=options.seconds)


if __name__ == "__main__":
    main()
