"""Runs repeat, also across an interruption. Signals go to real processes."""

import json
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest

import fuzzcore
from support import (
    DENSE,
    LENET,
    RUN,
    SEEDS,
    counts_of,
    digits,
    findings_of,
    finish,
    process,
    wait_for_samples,
    write,
)

TOTAL = 30_000

# Slows a campaign while a file exists, so that no machine finishes before the signal comes.
BRAKE = """
    import pathlib, time, fuzzcore

    class Slow(fuzzcore.Oracle):
        def judge(self, trial):
            time.sleep(0.5 if pathlib.Path("slow").exists() else 0)
            return fuzzcore.Verdict(failed=trial.predicted < 0)

    @fuzzcore.hookimpl
    def fuzzcore_oracles():
        return {"slow": Slow}
"""


def test_the_same_rng_gives_the_same_findings():
    for corpus, rng in (("a", 7), ("b", 7), ("other", 8), ("high", 7 + 2**32)):
        fuzzcore.run(LENET, SEEDS, corpus=corpus, radius=9, rng=rng, samples=3000)
    assert findings_of("a") == findings_of("b") != []
    assert counts_of("a") == counts_of("b")
    assert findings_of("other") != findings_of("a") != findings_of("high")


def test_a_drawn_rng_is_reported_and_repeats():
    drawn = fuzzcore.run(LENET, SEEDS, corpus="a", radius=9, samples=2000).rng
    fuzzcore.run(LENET, SEEDS, corpus="b", radius=9, samples=2000, rng=drawn)
    assert findings_of("a") == findings_of("b") != []


@pytest.mark.parametrize(
    ("stop", "code", "stopped"),
    [
        (signal.SIGINT, 130, "signal"),
        (signal.SIGTERM, 143, "signal"),
        (signal.SIGHUP, 129, "signal"),
        (signal.SIGKILL, -9, "error"),
    ],
)
@pytest.mark.parametrize("budget", ["mul2 --samples", "guided --queries"])
@pytest.mark.slow
def test_a_stopped_run_resumes_to_the_same_findings(cli, stop, code, stopped, budget):
    plugin, (preset, limit) = write("slow.py", BRAKE), budget.split()
    flags = "--plugin", plugin, "--oracle", "adjacency", "--oracle", "slow"
    flags += "--preset", preset, limit, TOTAL
    cli(*RUN, *flags, "-o", "whole")
    Path("slow").touch()
    with process(*RUN, *flags, "--json") as child:
        running = wait_for_samples(child, "c")
        assert running.stopped is None
        child.send_signal(stop)
        result = finish(child)
    Path("slow").unlink()
    saved = cli("status", "c", "--json").json
    assert (result.code, saved["stopped"]) == (code, stopped)
    assert running.samples <= saved["samples"] < TOTAL
    assert "Traceback" not in result.err
    if stopped == "signal":
        assert json.loads(result.out) == saved
    assert cli("resume", "c", "--json").json["stopped"] == limit.strip("-")
    assert findings_of("c") == findings_of("whole") != []
    assert counts_of("c") == counts_of("whole")


@pytest.mark.slow
def test_a_second_writer_is_refused_and_readers_are_not(cli):
    with process(*RUN, "--threads", 1) as child:
        wait_for_samples(child, "c")
        second = cli("resume", "c", "--samples", 10)
        assert second.code == 2
        assert f"another campaign is running in c, as process {child.pid} " in second.err
        assert cli("check", "c").code == cli("pack", "c", "-o", "live.pack").code == 0
        assert cli("status", "live.pack", "--json").json["findings"] > 0
        assert cli("status", "c", "--json").json["stopped"] is None
        assert cli("export", "c", "-o", "f.npz", "--json").json["findings"] > 0
        child.send_signal(signal.SIGINT)
        assert finish(child).code == 130


def test_limits_count_from_now(cli):
    cli(*RUN, "--samples", 1000)
    assert cli("resume", "c", "--samples", 234, "--json").json["samples"] == 1234
    spent = cli("resume", "c", "--json")
    assert spent.json["samples"] == 1234
    assert "pass --samples" in spent.err


def test_copies_do_not_repeat_each_other(cli):
    cli(*RUN, "--samples", 1024)
    shutil.copytree("c", "copy")
    for corpus in ("c", "copy"):
        assert cli("resume", corpus, "--samples", 2000, "--json").json["samples"] == 3024
    assert findings_of("c") != findings_of("copy")


def test_someone_elses_corpus_needs_its_model_named_but_not_its_seeds(cli, monkeypatch, tmp_path):
    shutil.copy(SEEDS, "seeds.npz")
    cli("run", LENET, "seeds.npz", "-o", "c", "--samples", 100)
    Path("seeds.npz").unlink()
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another user"))
    refused = cli("resume", "c", "--samples", 100)
    assert refused.code == 2
    assert "fuzzcore resume c --model lenet.onnx" in refused.err
    assert cli("resume", "c", "--model", LENET, "--samples", 100, "--json").json["samples"] == 200


def test_other_weights_are_refused(cli):
    cli(*RUN, "--samples", 500)
    before = Path("c/data.mdb").read_bytes()
    refused = cli("resume", "c", "--model", DENSE, "--samples", 100)
    assert refused.code == 2
    assert "weights are not those" in refused.err
    assert Path("c/data.mdb").read_bytes() == before


def test_the_same_weights_in_other_code_are_refused(cli):
    source = """
        import torch

        class Net(torch.nn.Module):
            def forward(self, x):
                return x.flatten(1)[:, 400:403] * {}
    """
    write("net.py", source.format("1"))
    np.savez("x.npz", x=digits()[0])
    cli("run", "net.py:Net", "x.npz", "-o", "c", "--samples", 100)
    write("net.py", source.format("1  # the same"))
    assert cli("resume", "c", "--samples", 100).code == 0
    write("net.py", source.format("-1"))
    refused = cli("resume", "c", "--samples", 100)
    assert refused.code == 2
    assert "answers differently" in refused.err
