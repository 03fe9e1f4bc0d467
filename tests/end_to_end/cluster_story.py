"""A campaign on a Dask cluster that gains a worker, loses one, and then loses its scheduler.

test_workers.py runs this script inside a network namespace. It uses the manual's commands.
"""

import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import fuzzcore
from support import LENET, SEEDS, finish, process

LOOPBACK_ONLY = "--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"
RUN = "run", LENET, SEEDS, "-o", "c", "--radius", 2, "--max-seeds", 100, "--json"


def dask(stack, *arguments):
    command = [Path(sys.executable).with_name("dask"), *arguments, *LOOPBACK_ONLY]
    command += ["--scheduler-file", "scheduler.json"]
    child = stack.enter_context(subprocess.Popen(command, stderr=subprocess.DEVNULL))
    stack.callback(child.kill)
    return child


def start_worker(stack):
    return dask(stack, "worker", "--nthreads", "1", "--no-nanny")


def wait_until_busy(campaign, workers):
    """Wait until the campaign has this many workers, and they have made new samples."""
    until, first = time.monotonic() + 120, None
    while time.monotonic() < until and campaign.poll() is None:
        with suppress(fuzzcore.InputError):
            if (now := fuzzcore.open("c").summary()).workers == workers:
                first = first or now
                if now.samples > first.samples:
                    return
        time.sleep(0.1)
    campaign.kill()
    raise AssertionError(f"no samples from {workers} workers: {finish(campaign)}")


with ExitStack() as stack:
    unanswered = stack.enter_context(process(*RUN, "-o", "none", "--cluster", "tcp://127.0.0.1:9"))
    scheduler = dask(stack, "scheduler")
    campaign = stack.enter_context(process(*RUN, "--cluster", "scheduler.json"))
    first = start_worker(stack)
    wait_until_busy(campaign, 1)
    start_worker(stack)
    wait_until_busy(campaign, 2)
    first.kill()
    wait_until_busy(campaign, 1)
    scheduler.kill()
    result, refusal = finish(campaign), finish(unanswered)
    assert (result.code, "has gone away" in result.err) == (3, True), result
    assert "Traceback" not in result.err, result
    assert (refusal.code, "no Dask scheduler answers" in refusal.err) == (2, True), refusal
    assert not Path("none").exists()
