"""Follow a long campaign's speed, memory and disk space, minute by minute. It needs Linux."""

import statistics
import subprocess
import time
from pathlib import Path

import torch

import fuzzcore
from benchmarks.support.arguments import make_parser
from benchmarks.support.campaigns import COMMAND, temporary_corpus
from benchmarks.support.data import CASES, converted_module


def resident_megabytes(process: int) -> tuple[float, float]:
    """Return a process's own memory, and that plus the pages of files, which Linux can reclaim."""
    lines = Path(f"/proc/{process}/status").read_text().splitlines()
    status = dict(line.split(":", 1) for line in lines)
    anonymous, total = (int(status[name].split()[0]) / 1000 for name in ("RssAnon", "VmRSS"))
    return anonymous, total


@torch.no_grad()
def bare_rate(model: torch.nn.Module, seconds: float) -> float:
    """Return the model's rows for a second of CPU time, which shows how the machine drifts."""
    inputs, rows, started = torch.rand(512, 1, 28, 28), 0, time.process_time()
    while time.process_time() - started < seconds:
        rows += len(model(inputs))
    return rows / (time.process_time() - started)


def watch(campaign: "subprocess.Popen[bytes]", corpus: Path) -> None:
    """Print a line for each minute of the campaign, until it ends."""
    print("minute  samples/s  queries/s  bare rows/s  findings  own MB  all MB  disk MB")
    torch.set_num_threads(1)
    model, database = converted_module(CASES["lenet5"].model), corpus / "data.mdb"
    seconds, samples, queries = 0.0, 0, 0
    minute, bare_rates = 1, []
    while campaign.poll() is None:
        time.sleep(0.8)
        bare_rates.append(bare_rate(model, 0.2))
        if not database.exists():
            continue
        totals = fuzzcore.open(corpus).summary()
        if totals.seconds >= 60 * minute and campaign.poll() is None:
            anonymous, total = resident_megabytes(campaign.pid)
            elapsed = totals.seconds - seconds
            print(
                f"{minute:6} {(totals.samples - samples) / elapsed:10,.0f} "
                f"{(totals.queries - queries) / elapsed:10,.0f} "
                f"{statistics.mean(bare_rates):12,.0f} {totals.findings:9,} "
                f"{anonymous:7.0f} {total:7.0f} {database.stat().st_size / 1e6:8.1f}",
                flush=True,
            )
            seconds, samples, queries = totals.seconds, totals.samples, totals.queries
            minute, bare_rates = minute + 1, []


def main(arguments: list[str]) -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--minutes", type=int, default=30)
    parser.add_argument("--threads", default="1")
    options = parser.parse_args(arguments)
    case = CASES["lenet5"]
    flags = f"--radius 2 --rng 1 --time {60 * options.minutes + 5} --threads {options.threads}"
    with temporary_corpus() as corpus:
        with subprocess.Popen(
            [*COMMAND, "run", case.model, case.seeds, "-o", corpus, *flags.split()],
            stdout=subprocess.DEVNULL,
        ) as campaign:
            watch(campaign, corpus)
        started = time.monotonic()
        subprocess.run([*COMMAND, "status", corpus], stdout=subprocess.DEVNULL, check=True)
        print(f"status: {time.monotonic() - started:.2f} s; {fuzzcore.check(corpus)}")
