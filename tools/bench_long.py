"""A long campaign of the default preset: its speed, memory and disk, minute by minute."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

import fuzzcore
from fuzzcore_plugins.loaders.onnx import OnnxFile
from reference import CASES

_COMMAND = [sys.executable, "-m", "fuzzcore"]


def resident_megabytes(process: int) -> tuple[float, float]:
    """The process's own memory, and all of it with the pages of files, which Linux can reclaim."""
    lines = dict(
        line.split(":") for line in Path(f"/proc/{process}/status").read_text().splitlines()
    )
    own, total = (int(lines[name].split()[0]) / 1000 for name in ("RssAnon", "VmRSS"))
    return own, total


def yardstick(model: torch.nn.Module, seconds: float) -> float:
    """The bare model's rows a second, now. The machine's own speed drifts."""
    inputs, rows, started = torch.rand(512, 1, 28, 28), 0, time.process_time()
    with torch.no_grad():
        while time.process_time() - started < seconds:
            rows += len(model(inputs))
    return rows / (time.process_time() - started)


def watch(campaign: "subprocess.Popen[bytes]", corpus: Path) -> None:
    print(
        "minute  samples/s  queries/s  bare rows/s  findings  own MB  all MB  disk MB", flush=True
    )
    torch.set_num_threads(1)
    model = OnnxFile().load(str(CASES["lenet5"].model)).module.eval()
    last, minute, speeds = (0.0, 0, 0), 1, []
    while campaign.poll() is None:
        time.sleep(0.8)
        speeds.append(yardstick(model, 0.2))
        if (corpus / "data.mdb").exists():
            now = fuzzcore.open(corpus).summary()
            if now.seconds >= 60 * minute and campaign.poll() is None:
                own, total = resident_megabytes(campaign.pid)
                seconds, disk = now.seconds - last[0], (corpus / "data.mdb").stat().st_size / 1e6
                print(
                    f"{minute:6} {(now.samples - last[1]) / seconds:10,.0f} "
                    f"{(now.queries - last[2]) / seconds:10,.0f} "
                    f"{statistics.mean(speeds):12,.0f} {now.findings:9,} "
                    f"{own:7.0f} {total:7.0f} {disk:8.1f}",
                    flush=True,
                )
                last, minute, speeds = (now.seconds, now.samples, now.queries), minute + 1, []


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
