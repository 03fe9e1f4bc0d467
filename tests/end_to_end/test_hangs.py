"""A model that exits or hangs never gives exit code 0, and a slow model does not count as hung."""

import json
import logging
import os
import signal
import subprocess
import sys
import time
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch

import fuzzcore
from fuzzcore.settings.declarations import Settings
from fuzzcore.target import calls
from fuzzcore.workers.pool import open_pool
from support import LENET, SEEDS, finish, process, write

MODEL = """
    import ctypes, os, pathlib, sys, time
    import numpy as np
    import fuzzcore

    def swallow():
        while True:
            try:
                time.sleep(1)
            except BaseException:
                pass

    def fault():
        pathlib.Path("reached").touch()
        {fault}

    {on_import}
    calls = []

    def predict(x):
        calls.append(len(x))
        if len(calls) == {call} and not pathlib.Path("fixed").exists():
            fault()
        return np.stack([5 - x[:, 0], x[:, 0] - 5], 1)
"""
#: The command with shorter timeouts for a hang, so that the tests need not wait for the real ones.
IMPATIENT = """
    from fuzzcore.cli.main import main
    from fuzzcore.target import calls

    calls._SECONDS_AT_START, calls._SECONDS_LATER = {patience}
    main()
"""
RUN = "run", "model.py:predict", "seeds.npz", "-o", "c", "--rng", "1", "--json"
ROWS = np.random.default_rng(0).uniform(0, 10, (40, 4)).astype(np.float32)
LABELS = (ROWS[:, 0] > 5).astype(int)
HOLDS_THE_GIL = (
    "lock = ctypes.create_string_buffer(64); "
    "[ctypes.PyDLL(None).pthread_mutex_lock(lock) for _ in range(2)]"
)


def save(fault, call=25, on_import=""):
    np.savez("seeds.npz", x=ROWS, y=LABELS)
    write("model.py", MODEL.format(fault=fault, call=call, on_import=on_import))


def impatient(*arguments, patience=(20, 1)):
    script = write("bin/fuzzcore", IMPATIENT.format(patience=patience))
    command = [sys.executable, script, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=60)


def wait_for_fault(child):
    while not Path("reached").exists():
        assert child.poll() is None, finish(child)
        time.sleep(0.05)


def assert_ended_with_error(out):
    """Assert that the printed JSON is complete and agrees with the corpus, which is undamaged."""
    totals, stored = json.loads(out), fuzzcore.open("c").summary()
    assert (totals["stopped"], stored.stopped) == ("error", "error")
    assert totals["samples"] == stored.samples
    assert fuzzcore.check("c").whole


@pytest.mark.parametrize("call", [1, 2, 3, 4, 5, 25])
def test_one_exit_at_any_call_ends_the_run(cli, call):
    save("sys.exit(0)", call)
    result = cli(*RUN, "--samples", 100_000)
    assert (result.code, "the model called sys.exit(0)" in result.err) == (3, True)


def test_an_exit_on_some_inputs_is_no_finding_and_the_work_is_kept():
    seen = []

    def predict(x):
        seen.append(len(x))
        if len(seen) > 20 and (np.abs(x[:, 0] - 5) < 0.05).any():
            sys.exit(0)
        return np.stack([5 - x[:, 0], x[:, 0] - 5], 1)

    with pytest.raises(fuzzcore.RunError, match=r"sys.exit\(0\)") as raised:
        fuzzcore.run(predict, (ROWS, LABELS), corpus="c", samples=100_000, rng=1)
    stored = fuzzcore.open("c").summary()
    assert (stored.stopped, stored.samples) == ("error", raised.value.summary.samples)
    assert stored.samples > 0
    assert "exception" not in {finding.oracle for finding in fuzzcore.open("c").findings()}


def test_an_exit_in_a_factory_or_a_gradient_does_not_end_the_caller():
    with pytest.raises(fuzzcore.RunError, match=r"sys.exit\(0\)"):
        fuzzcore.run(lambda: sys.exit(0), (ROWS, LABELS), corpus="c", samples=100)

    class ExitsInBackward(torch.nn.Module):
        def forward(self, x):
            scores = torch.stack([5 - x[:, 0], x[:, 0] - 5], 1)
            if scores.requires_grad:
                scores.register_hook(lambda gradient: sys.exit(0))
            return scores

    with pytest.raises(fuzzcore.RunError, match=r"sys.exit\(0\)"):
        fuzzcore.run(ExitsInBackward(), (ROWS, LABELS), corpus="c", samples=100)


@pytest.mark.parametrize("command", ["coverage", "rank", "replay", "minimize", "prune", "resume"])
def test_every_command_fails_on_an_exit(cli, command):
    save("sys.exit(0)", call=0)
    assert cli(*RUN, "--samples", 2000, "--coverage", "nearest").json["findings"]
    save("sys.exit(0)", call=1)
    arguments = RUN[1:3] if command in ("coverage", "rank") else ["c"]
    more = {"coverage": ["--black-box"], "resume": ["--samples", 100]}.get(command, [])
    result = cli(command, *arguments, *more)
    assert (result.code, "sys.exit(0)" in result.err) == (3, True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "flags"),
    [
        ("os._exit(0)", []),
        pytest.param(
            "ctypes.CDLL(None).exit(0)",
            [],
            marks=pytest.mark.skipif(sys.platform != "linux", reason="needs glibc"),
        ),
        ("pathlib.Path('fixed').touch(); os._exit(0)", ["--workers", 2]),
    ],
)
def test_an_exit_that_raises_no_exception_still_fails_the_run(fault, flags):
    save(fault)
    with process(*RUN, "--samples", 1_000_000, *flags) as child:
        result = finish(child)
    assert (result.code, "exit(0)" in result.err) == (3, True)
    assert_ended_with_error(result.out)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "flags", "code"),
    [
        ("swallow()", [], 3),
        (HOLDS_THE_GIL, [], -signal.SIGKILL),
        (HOLDS_THE_GIL, ["--workers", 2], 3),
    ],
)
def test_a_hang_ends_after_the_time_limit(cli, fault, flags, code):
    save(fault)
    done = impatient(*RUN, "--time", "3s", "--batch-size", 16, "--checkpoint", "c.pack", *flags)
    assert (done.returncode, "seems to hang" in done.stderr) == (code, True)
    assert_ended_with_error(done.stdout)
    assert fuzzcore.open("c.pack").summary().samples == fuzzcore.open("c").summary().samples
    assert cli("status", "c", "--fail-above", "100%").code == 1
    Path("fixed").touch()
    assert cli("resume", "c", "--samples", 50, "--workers", 1).code == 0


@pytest.mark.slow
def test_a_hang_while_the_model_is_imported_ends_after_the_time_limit():
    save("time.sleep(1e6)", on_import="fault()")
    done = impatient(*RUN, "--time", "1s", patience=(1, 1))
    assert (done.returncode, "loading model.py:predict seems to hang" in done.stderr) == (3, True)
    assert not Path("c").exists()


@pytest.mark.slow
def test_a_second_sigterm_ends_a_call_that_swallows_exceptions():
    save("swallow()")
    with process(*RUN) as child:
        wait_for_fault(child)
        while child.poll() is None:
            child.terminate()
            time.sleep(0.2)
        result = finish(child)
    assert result.code == 128 + signal.SIGTERM
    assert_ended_with_error(result.out)


def test_a_second_sigterm_raises_in_the_library(monkeypatch):
    monkeypatch.setattr("fuzzcore.target.process.GRACE_SECONDS", 0.1)

    def predict(x):
        while Path("c").exists():
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(0.05)
        return np.stack([5 - x[:, 0], x[:, 0] - 5], 1)

    with pytest.raises(fuzzcore.RunError, match="had not returned after a signal"):
        fuzzcore.run(predict, (ROWS, LABELS), corpus="c")
    assert fuzzcore.open("c").summary().stopped == "error"


@pytest.mark.slow
def test_waiting_for_a_retry_is_no_hang():
    save("raise fuzzcore.Retry(1e6)")
    done = impatient(*RUN, "--time", "1s")
    assert (done.returncode, json.loads(done.stdout)["stopped"]) == (0, "time")


@pytest.mark.parametrize(
    ("longest", "has_begun", "patience"), [(0, False, 30), (0, True, 15), (10, True, 50)]
)
def test_the_timeout_for_a_hang_grows_with_the_slowest_call(
    monkeypatch, longest, has_begun, patience
):
    clock, activity = [0.0], [1, calls.RUNNING, 0, has_begun]
    monkeypatch.setattr(calls, "time", type("Clock", (), {"monotonic": lambda: clock[0]}))
    watch = calls.HangDetector()

    def wait(seconds, step=1):
        for _ in range(seconds):
            clock[0] += step
            watch.poll(activity)

    wait(1 + longest)
    activity[calls.EVENTS] += 2
    wait(1 + patience - 1)
    wait(1, step=3600)  # the job was suspended
    assert not watch.is_hang
    wait(1)
    assert watch.is_hang


def test_the_library_leaves_the_allocator_and_the_loggers_alone(monkeypatch):
    def fail(*arguments, **options):
        raise OSError("refused")

    distributed = pytest.importorskip("distributed")
    monkeypatch.setattr(distributed, "Client", fail)
    before = logging.getLogger("distributed").level, list(warnings.filters)
    with pytest.raises(fuzzcore.InputError, match="refused"), open_pool(Settings(cluster="unused")):
        pass
    assert (logging.getLogger("distributed").level, warnings.filters) == before
    monkeypatch.setattr("ctypes.CDLL", fail)
    assert fuzzcore.run(LENET, SEEDS, corpus="c", samples=10, max_seeds=10).samples == 10
