"""What a long campaign must survive: kills, outages, a lack of space, and requeued jobs."""

import json
import os
import random
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import fuzzcore
from fuzzcore.corpus.history import History
from fuzzcore.corpus.storage import locks
from fuzzcore.engine import crashes
from support import LENET, RUN, SEEDS, Around, counts_of, digits, findings_of, lenet, offering, tool

SMALL_RUN = {"max_seeds": 40, "radius": 6, "rng": 1, "preset": "mul2"}


def service(fails):
    """Return the settings for a black box that raises whenever `fails(calls, x)` is true.

    Calls are counted, and can fail, only once the campaign's start-up is over.
    """
    model, calls = lenet(), [0]

    class StartCounting:
        @fuzzcore.hookimpl
        def fuzzcore_progress(self):
            calls[0] = calls[0] or 1

    def predict(x):
        if calls[0]:
            calls[0] += 1
            if fails(calls[0], x):
                raise ConnectionError("no answer")
        return model(torch.from_numpy(x)).detach().numpy()

    return {"model": predict, "plugin": StartCounting(), "seeds": SEEDS, "corpus": "c"}


@pytest.fixture(autouse=True)
def _no_waiting(monkeypatch):
    monkeypatch.setattr(crashes, "_RECOVERY_PAUSES", [0] * len(crashes._RECOVERY_PAUSES))


@pytest.mark.slow
def test_kills_lose_nothing_that_was_saved():
    assert "nothing went back" in tool("try_kills.py", "--times", 5)


def test_an_input_that_makes_the_model_raise_is_a_finding():
    def refuse_bright_corners(x):
        if (x[:, 0, 0, 0] > 0.6).any():
            raise ValueError("too bright")
        return x

    model = Around(before=refuse_bright_corners)
    summary = fuzzcore.run(model, SEEDS, corpus="c", samples=3000, **SMALL_RUN)
    raising = [f for f in fuzzcore.open("c").findings() if f.oracle == "exception"]
    assert summary.samples == 3000
    assert 5 < len(raising) < summary.findings
    for finding in raising:
        assert (finding.predicted, finding.symptom) == (
            -1,
            "the model raises ValueError: too bright",
        )
        assert finding.seed[0, 0, 0] <= 0.6 < finding.input[0, 0, 0]
    assert fuzzcore.resume("c", model=Around(), new_model=True, samples=1).fixed > 5


@pytest.mark.parametrize(
    "fails",
    [
        lambda calls, x: 3 < calls < 15,
        lambda calls, x: calls % 2,
        lambda calls, x: calls % 3,
        lambda calls, x: random.Random(calls).random() < 0.5,
        lambda calls, x: len(x) > 1 or calls % 2,
    ],
)
def test_a_short_outage_of_the_model_is_not_a_finding(fails):
    summary = fuzzcore.run(**service(fails), samples=600, batch_size=64, **SMALL_RUN)
    assert summary.samples == 600
    assert "exception" not in {finding.oracle for finding in fuzzcore.open("c").findings()}
    assert summary.failures == sum(cell[2] for cell in summary.confusion)


def test_a_lasting_outage_ends_the_run_and_it_can_resume():
    with pytest.raises(fuzzcore.RunError, match="outage") as stop:
        fuzzcore.run(**service(lambda calls, x: calls > 12), samples=10**5, **SMALL_RUN)
    assert stop.value.summary.samples > 0
    assert "exception" not in {finding.oracle for finding in fuzzcore.open("c").findings()}
    after = fuzzcore.resume("c", model=service(lambda *_: False)["model"], samples=100)
    assert after.samples == stop.value.summary.samples + 100


@pytest.mark.parametrize("preset", ["mul2", "guided"])
def test_a_batch_is_halved_if_the_model_runs_out_of_memory(preset):
    def at_most_20_rows(x):
        torch.empty(2**60 if len(x) > 20 else 0, dtype=torch.uint8)  # torch's own error
        return x

    settings = SMALL_RUN | {"preset": preset, "queries": 3000}
    summary = fuzzcore.run(Around(before=at_most_20_rows), SEEDS, corpus="c", **settings)
    unlimited = fuzzcore.run(Around(), SEEDS, corpus="unlimited", **settings)
    assert (summary.queries, summary.samples) == (unlimited.queries, unlimited.samples)
    assert summary.findings == pytest.approx(unlimited.findings, rel=0.1)


def test_a_batch_is_halved_if_a_mutator_runs_out_of_memory():
    class Greedy(fuzzcore.Mutator):
        def mutate(self, parents, step):
            if len(parents) > 50:
                raise torch.OutOfMemoryError("CUDA out of memory")
            return torch.rand(parents.inputs.shape, generator=step.rng)

    flags = {"plugin": offering(mutators={"greedy": Greedy}), "mutator": "greedy"}
    assert fuzzcore.run(LENET, SEEDS, corpus="c", samples=500, **flags, **SMALL_RUN).samples == 500


@pytest.mark.slow
def test_a_full_disk_ends_the_run_and_it_can_resume():
    if subprocess.run(
        ["sh", "-c", "unshare -m mount -t tmpfs none ."], capture_output=True
    ).returncode:
        pytest.skip("needs the right to mount a small file system")
    run = f"{sys.executable} -m fuzzcore"
    script = f"""
        mkdir disk && mount -t tmpfs -o size=3m none disk
        {run} run {LENET} {SEEDS} -o disk/c --preset mul2 --radius 12 --samples 40000 2> error
        echo $? > code
        cat /dev/zero > disk/filler
        {run} status disk/c --json > before && {run} check disk/c || exit 1
        {run} resume disk/c 2> again
        mount -o remount,size=200m disk && {run} resume disk/c --json > after
    """
    subprocess.run(["unshare", "-m", "sh", "-c", script], check=True, capture_output=True)
    assert Path("code").read_text() == "3\n"
    for name in ("error", "again"):
        assert "the disk is full" in Path(name).read_text()
    before, after = (json.loads(Path(name).read_text()) for name in ("before", "after"))
    assert before["samples"] < after["samples"] == 40_000


def test_a_requeued_job_finishes_one_budget(cli, refused):
    job = *RUN, "--resume", "--checkpoint", "home/job.pack", "--json"
    assert cli(*job, "--samples", 500, "-o", "node1").json["samples"] == 500
    assert cli(*job, "--samples", 900, "-o", "node2").json["samples"] == 900
    back = cli(*job, "--samples", 1000, "-o", "node1")
    assert (back.json["samples"], "is ahead of node1" in back.err) == (1000, True)
    assert cli(*job, "--samples", 1000, "-o", "node1").json["samples"] == 1000
    assert findings_of("home/job.pack") == findings_of("node1")
    assert counts_of("home/job.pack") == counts_of("node1")
    refused([*RUN, "--checkpoint", "home/job.pack"], "never overwrites", "--resume")
    np.savez("few.npz", x=digits()[0][:50], y=digits()[1][:50])
    for change, phrase in (
        ([*job, "--radius", 3], "--radius was 9"),
        ([*job, "--mutator", "patch"], "--mutator was"),
        ([*job[:2], "few.npz", *job[3:]], "seeds or labels were others"),
    ):
        refused([*change, "-o", "node1"], "holds another campaign", phrase)
    cli(*RUN, "--samples", 10, "--rng", 5)
    refused(["resume", "c", "--checkpoint", "home/job.pack"], "holds work that c lacks")


def test_a_run_starts_over_the_remains_of_a_killed_start(cli):
    Path("c").mkdir()
    Path("c/unfinished.mdb").write_bytes(os.urandom(5000))
    assert cli(*RUN, "--samples", 100, "--resume", "--json").json["samples"] == 100


def test_the_log_and_the_history_agree_with_the_totals(cli, refused):
    cli(*RUN, "--samples", 1000, "--log", "logs/c.jsonl")
    with Path("logs/c.jsonl").open("a") as file:
        file.write('{"event": "cut by a ki')
    totals = cli("resume", "c", "--samples", 500, "--log", "logs/c.jsonl", "--json").json
    lines = [
        json.loads(x) for x in Path("logs/c.jsonl").read_text().splitlines() if "cut by" not in x
    ]
    assert sum(line["event"] == "finding" for line in lines) == totals["findings"]
    assert all(totals[key] == lines[-1][key] for key in lines[-1].keys() - {"event", "time"})
    history = fuzzcore.open("c").history()
    assert {0, 1000, 1500} <= set(history["samples"])
    assert history["findings"][-1] == totals["findings"]
    refused(["resume", "c", "--log", shutil.copy(SEEDS, ".")], "is no log")


def test_the_history_keeps_fewer_old_points_than_recent_ones():
    summary, history = fuzzcore.run(LENET, SEEDS, corpus="c", samples=10, **SMALL_RUN), History()
    for second in range(5000):
        history.add(replace(summary, seconds=second))
    seconds = history.columns["seconds"]
    gaps = np.diff(seconds)
    assert (len(seconds), seconds[0], seconds[-1]) == (400, 0, 4999)
    assert gaps[-20:].max() <= 2 < np.median(gaps[seconds[1:] < 2500]) < gaps.max() < 150


def test_a_corpus_on_a_network_file_system_gets_a_warning(caplog, tmp_path):
    Path("mounts").write_text(
        f"/dev/a / ext4 rw 0 0\nserver:/x {tmp_path}/my\\040home nfs4 rw 0 0\n"
    )
    locks._warn_if_networked(Path("local"), Path("mounts"))
    assert not caplog.messages
    locks._warn_if_networked(Path("my home/c"), Path("mounts"))
    assert "network file system (nfs4)" in caplog.text
