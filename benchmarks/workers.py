"""Compare two workers with one process, and measure what their reports cost the coordinator.

To keep the ports of --cluster private, run it in a network namespace that has only loopback:
unshare -n sh -c 'ip link set lo up && python -m benchmarks workers --cluster'
"""

import statistics
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import fuzzcore
from benchmarks.support.arguments import make_parser
from benchmarks.support.data import CASES, Case


@contextmanager
def local_cluster(workers: int) -> Iterator[str]:
    """Start a Dask cluster on this machine, and yield its scheduler's address."""
    from distributed import LocalCluster

    with LocalCluster(
        n_workers=workers,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        worker_dashboard_address=None,
    ) as cluster:
        yield cluster.scheduler_address


class CoordinatorClock:
    """A plugin that reads this process's CPU time, from the first samples to the last commit."""

    def __init__(self) -> None:
        self._cpu_seconds: list[float] = []
        self._campaign_seconds: list[float] = []

    @fuzzcore.hookimpl
    def fuzzcore_progress(self, summary: fuzzcore.Summary) -> None:
        if summary.samples:
            self._cpu_seconds.append(time.process_time())
            self._campaign_seconds.append(summary.seconds)

    def milliseconds_per_report(self, workers: int) -> float:
        """Return the CPU time for each report, given that a worker reports once a second."""
        reports = workers * (self._campaign_seconds[-1] - self._campaign_seconds[0])
        return 1000 * (self._cpu_seconds[-1] - self._cpu_seconds[0]) / reports


class Figures(NamedTuple):
    """What is measured of one campaign."""

    samples_per_second: float
    findings: float
    milliseconds_per_report: float


def measure(case: Case, **settings: Any) -> Figures:
    clock = CoordinatorClock()
    run = case.campaign(radius=case.radii["l2"], threads=1, plugin=clock, **settings)
    cost = clock.milliseconds_per_report(run.workers)
    return Figures(run.samples / run.seconds, run.findings, cost)


def compare(case: Case, setups: dict[str, dict[str, Any]], rounds: int, **settings: Any) -> None:
    """Run the setups in turn, and print each one's medians and its speed-up in every round."""
    results: dict[str, list[Figures]] = {name: [] for name in setups}
    for rng in range(rounds):
        for name, setup in setups.items():
            results[name].append(measure(case, rng=rng, **setup, **settings))
    for name, runs in results.items():
        rate, findings, cost = map(statistics.median, zip(*runs, strict=True))
        speedups = ", ".join(
            f"{run.samples_per_second / alone.samples_per_second:.2f}"
            for run, alone in zip(runs, results["one"], strict=True)
        )
        line = f"  {name}: {rate:,.0f} samples/s (x {speedups}), {findings:,.0f} findings"
        if name != "one":
            line += f", {cost:.0f} ms of the coordinator's CPU a report"
        print(line, flush=True)


def main(arguments: list[str]) -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--cluster", action="store_true", help="also run two workers on Dask")
    parser.add_argument("--seconds", type=float, default=10)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args(arguments)
    setups: dict[str, dict[str, Any]] = {"one": {}, "two": {"workers": 2}}
    with ExitStack() as stack:
        if options.cluster:
            setups["a cluster of two"] = {"cluster": stack.enter_context(local_cluster(2))}
        for name, preset in (("lenet5", "mul2"), ("resnet20", "mul2"), ("lenet5", "guided")):
            print(name, preset, flush=True)
            compare(CASES[name], setups, options.rounds, preset=preset, time=options.seconds)
