"""A long campaign of the default preset: its speed, memory and disk, minute by minute."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import fuzzcore
from reference import CASES

_COMMAND = [sys.executable, "-m", "fuzzcore"]


def resident_megabytes(process: int) -> tuple[float, float]:
    """The process's own memory, and all of it with the pages of files, which Linux can reclaim."""
    lines = dict(
        line.split(":") for line in Path(f"/proc/{process}/status").read_text().splitlines()
    )
    own, total = (int(lines[name].split()[0]) / 1000 for name in ("RssAnon", "VmRSS"))
    return own, total


def watch(campaign: "subprocess.Popen[bytes]", corpus: Path) -> None:
    print("minute  samples/s  queries/s  findings  own MB  all MB  disk MB", flush=True)
    last, minute = (0.0, 0, 0), 1
    while campaign.poll() is None:
        time.sleep(1)
        if (corpus / "data.mdb").exists():
            now = fuzzcore.open(corpus).summary()
            if now.seconds >= 60 * minute and campaign.poll() is None:
                own, total = resident_megabytes(campaign.pid)
                seconds, disk = now.seconds - last[0], (corpus / "data.mdb").stat().st_size / 1e6
                print(
                    f"{minute:6} {(now.samples - last[1]) / seconds:10,.0f} "
                    f"{(now.queries - last[2]) / seconds:10,.0f} {now.findings:9,} "
                    f"{own:7.0f} {total:7.0f} {disk:8.1f}",
                    flush=True,
                )
                last, minute = (now.seconds, now.samples, now.queries), minute + 1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=int, default=30)
    parser.add_argument("--threads", default="1")
    options, case = parser.parse_args(), CASES["lenet5"]
    with tempfile.TemporaryDirectory() as folder:
        corpus, os.environ["XDG_STATE_HOME"] = Path(folder, "corpus"), folder
        flags = f"--radius 2 --rng 1 --time {60 * options.minutes + 5} --threads {options.threads}"
        run = [
            *_COMMAND,
            "run",
            str(case.model),
            str(case.seeds),
            "-o",
            str(corpus),
            *flags.split(),
        ]
        with subprocess.Popen(run, stdout=subprocess.DEVNULL) as campaign:
            watch(campaign, corpus)
        started = time.monotonic()
        subprocess.run([*_COMMAND, "status", str(corpus)], stdout=subprocess.DEVNULL, check=True)
        print(f"status: {time.monotonic() - started:.2f} s; {fuzzcore.check(corpus)}")


if __name__ == "__main__":
    main()
