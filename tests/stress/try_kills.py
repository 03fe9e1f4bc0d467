"""Kill one campaign, or its workers, at random moments, and resume it each time. It needs Linux.

After each kill the corpus must be whole, no count may have fallen, and no finding may be lost.
"""

import argparse
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import fuzzcore
from fuzzcore_corpora import DIGITS

_COUNTS = ("samples", "queries", "failures", "findings", "seeds_broken", "class_pairs", "seconds")
_PATIENCE_SECONDS = 120


class Progress(NamedTuple):
    """What a corpus held when it was last read: its counts, and each finding's distance."""

    counts: dict[str, float]
    distances: dict[object, float]


def checked_progress(corpus: Path, before: Progress) -> Progress:
    """Read the corpus, and assert that it has lost nothing since `before`."""
    if not (corpus / "data.mdb").exists():
        assert not before.counts, "the corpus is gone"
        return before
    summary = fuzzcore.open(corpus).summary()
    counts = {name: getattr(summary, name) for name in _COUNTS}
    counts |= {name: part["covered"] for name, part in summary.coverage.items()}
    distances: dict[object, float] = {
        (f.seed_index, f.outcome): f.distance for f in fuzzcore.open(corpus).findings()
    }
    for name, count in before.counts.items():
        assert counts[name] >= count, f"{name} went back from {count} to {counts[name]}"
    for key, distance in before.distances.items():
        assert distances.get(key, float("inf")) <= distance, f"the finding {key} went back"
    return Progress(counts, distances)


def wait_for_more(corpus: Path, seen: Progress, campaign: "subprocess.Popen[bytes]") -> None:
    """Wait until the campaign has saved more samples than `seen` counts."""
    until = time.monotonic() + _PATIENCE_SECONDS
    while time.monotonic() < until and campaign.poll() is None:
        exists = (corpus / "data.mdb").exists()
        if exists and fuzzcore.open(corpus).summary().samples > seen.counts.get("samples", 0):
            return
        time.sleep(0.1)
    raise AssertionError(f"the campaign did not go on (exit code {campaign.poll()})")


def workers_of(campaign: int) -> list[int]:
    lists = Path(f"/proc/{campaign}/task").glob("*/children")
    return [int(child) for file in lists for child in file.read_text().split()]


def is_alive(process: int) -> bool:
    with suppress(OSError):
        return Path(f"/proc/{process}/stat").read_text().rpartition(") ")[2][0] != "Z"
    return False


def run_and_kill(corpus: Path, seen: Progress, victim: str, rng: random.Random) -> Progress:
    """Start or resume the campaign, kill `victim`, and check what is left."""
    workers = 1 if victim == "a lone campaign" else 2
    if victim == "a start":
        workers = rng.choice([1, 2])
    flags = f"--radius 1.5 --rng 1 --resume --threads 1 --workers {workers}".split()
    files = str(DIGITS / "lenet.onnx"), str(DIGITS / "seeds.npz")
    command = [sys.executable, "-m", "fuzzcore", "run", *files, "-o", str(corpus), *flags]
    quiet = subprocess.DEVNULL
    with subprocess.Popen(command, stdout=quiet, stderr=quiet, process_group=0) as campaign:
        try:
            if victim == "a start":
                time.sleep(rng.uniform(1.5, 5))
            else:
                wait_for_more(corpus, seen, campaign)
                seen = checked_progress(corpus, seen)
                time.sleep(rng.uniform(0, 1.2))
            children = workers_of(campaign.pid)
            if victim == "a worker, and then all":
                os.kill(rng.choice(children), signal.SIGKILL)
                seen = checked_progress(corpus, seen)
                wait_for_more(corpus, seen, campaign)
                time.sleep(rng.uniform(0, 4))
            assert campaign.poll() is None, f"it ended by itself, with {campaign.returncode}"
            if victim == "the writer":
                campaign.kill()
                until = time.monotonic() + _PATIENCE_SECONDS
                while any(map(is_alive, children)):
                    assert time.monotonic() < until, "a worker outlived its writer"
                    time.sleep(0.1)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(campaign.pid, signal.SIGKILL)
    if (corpus / "data.mdb").exists():
        result = fuzzcore.check(corpus)
        assert result.whole, result.damage
    return checked_progress(corpus, seen)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--times", type=int, default=100)
    parser.add_argument("--rng", type=int, default=0)
    options = parser.parse_args()
    victims = "a start", "a lone campaign", "the writer", "a worker, and then all", "all"
    rng, seen, counts = random.Random(options.rng), Progress({}, {}), Counter[str]()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["XDG_STATE_HOME"] = folder
        for attempt in range(options.times):
            victim = victims[attempt % len(victims)]
            counts[victim] += 1
            seen = run_and_kill(Path(folder, "corpus"), seen, victim, rng)
            print(f"{attempt + 1}: killed {victim}; {seen.counts}", flush=True)
    print(f"Whole after every kill, and nothing went back: {dict(counts)}")


if __name__ == "__main__":
    main()
