"""A campaign's disk and peak memory against its length, at a radius where most samples fail."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from reference import CASES, Case


def measure(case: Case, samples: int) -> str:
    with tempfile.TemporaryDirectory() as folder:
        corpus = Path(folder) / "corpus"
        flags = f"--preset mul2 --radius 11 --rng 1 --samples {samples} --json".split()
        with subprocess.Popen(
            [sys.executable, "-m", "fuzzcore", "run", case.model, case.seeds, "-o", corpus, *flags],
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"XDG_STATE_HOME": folder},
        ) as campaign:
            assert campaign.stdout
            totals = json.load(campaign.stdout)
            peak = os.wait4(campaign.pid, 0)[2].ru_maxrss * 1024  # Linux counts in KiB
        disk = sum(file.stat().st_size for file in corpus.iterdir())
    return (
        f"{samples:,} samples: {totals['failures']:,} failures, {totals['findings']:,} findings, "
        f"{disk / 1e6:.1f} MB of disk, {peak / 1e6:.0f} MB of memory"
    )


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    for name in ("lenet1", "lenet5"):
        for samples in (200_000, 2_000_000):
            print(name, measure(CASES[name], samples), flush=True)


if __name__ == "__main__":
    main()
