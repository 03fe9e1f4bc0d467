"""One campaign in several real processes, on this machine and on a real Dask cluster."""

import json
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import fuzzcore
from support import LENET, RUN, SEEDS, Around, assert_real, finish, process, wait_for_samples, write

# Notes each process's samples in a file of its own.
DIARY = """
    import hashlib, os, fuzzcore

    class Diary(fuzzcore.Oracle):
        def judge(self, trial):
            with open(f"{os.getpid()}.diary", "a") as file:
                for seed, x in zip(trial.seed_ids.tolist(), trial.inputs.numpy()):
                    print(seed, hashlib.sha1(x.tobytes()).hexdigest(), file=file)
            return fuzzcore.Verdict(trial.predicted < 0)

    @fuzzcore.hookimpl
    def fuzzcore_oracles():
        return {"diary": Diary}
"""


def diaries():
    return [
        [line.split() for line in path.read_text().splitlines()] for path in Path().glob("*.diary")
    ]


def test_the_budget_is_met_exactly_and_no_sample_repeats(cli):
    flags = "--plugin", write("diary.py", DIARY), "--oracle", "label", "--oracle", "diary"
    totals = cli(*RUN, *flags, "--workers", 2, "--samples", 5001, "--json").json
    first, second = diaries()
    assert (totals["samples"], totals["workers"], totals["stopped"]) == (5001, 2, "samples")
    assert len({digest for _, digest in first + second}) == 5001
    assert totals["failure_rate"]["rate"] == totals["failures"] / 5001
    assert_real("c")


@pytest.mark.slow
def test_a_search_divides_the_seeds_and_goes_on_alone():
    flags = {"plugin": write("diary.py", DIARY), "oracle": ["label", "diary"], "max_seeds": 100}
    flags |= {"coverage": ["margin", "nc", "nlc", "nearest"], "radius": 2}
    together = fuzzcore.run(LENET, SEEDS, corpus="c", queries=30_000, workers=2, **flags)
    first, second = ({seed for seed, _ in diary} for diary in diaries())
    assert (first & second, len(first | second)) == (set(), together.seeds)
    assert 29_900 < together.queries <= 30_000
    assert together.coverage["margin"]["covered"] == together.findings
    alone = fuzzcore.resume("c", samples=1, workers=1)
    # Two workers may have filled one cell of `nearest`.
    assert min(alone.queue, together.queue) >= max(0.99 * together.queue, 9 * together.seeds)
    for name, part in together.coverage.items():
        assert alone.coverage[name]["covered"] >= part["covered"] > 0
    assert fuzzcore.check("c").whole
    assert_real("c")


@pytest.mark.slow
def test_rounds_are_shared_out_and_remembered():
    model = Around()  # an object, which must travel
    flags = {"surrogate": LENET, "mutator": "mi", "norm": "linf", "radius": 0.2, "max_seeds": 40}
    half = fuzzcore.run(model, SEEDS, corpus="c", samples=20, workers=2, **flags)
    whole = fuzzcore.resume("c", model=model, samples=half.seeds - 20, workers=1)
    assert (half.seeds_tried, whole.seeds_tried) == (20, half.seeds)


def test_more_workers_than_seeds_and_new_class_names():
    def name(x):
        return [f"brightness {row.mean():.2f}" for row in x]

    x = np.full((1, 4, 4), 128, np.uint8)
    summary = fuzzcore.run(name, x, corpus="c", radius=1, samples=600, workers=2, preset="mul2")
    corpus = fuzzcore.open("c")
    assert (summary.samples, summary.findings > 5) == (600, True)
    for finding in corpus.findings():
        assert [corpus.class_names()[finding.predicted]] == name(finding.input[None])


@pytest.mark.slow
def test_ctrl_c_reaches_all_and_saves():
    with process(*RUN, "--workers", 2, "--json", process_group=0) as child:
        running = wait_for_samples(child, "c")
        os.killpg(child.pid, signal.SIGINT)
        result = finish(child)
    assert (result.code, "Traceback" in result.err, "lost" in result.err) == (130, False, False)
    assert json.loads(result.out)["samples"] >= running.samples
    with pytest.raises(ProcessLookupError):
        os.killpg(child.pid, 0)


FAULTY = """
    import os, pathlib, fuzzcore

    class Faulty(fuzzcore.Oracle):
        calls = 0
        def judge(self, trial):
            self.calls += 1
            if self.calls == 2 and not pathlib.Path("done").exists():
                {}
            return fuzzcore.Verdict(trial.predicted < 0)

    @fuzzcore.hookimpl
    def fuzzcore_oracles():
        return dict(faulty=Faulty)
"""


@pytest.mark.parametrize(
    ("fault", "code", "phrase"),
    [
        ("pathlib.Path('done').touch(); os.kill(os.getpid(), 9)", 0, "ended by SIGKILL"),
        ("1 / 0", 3, "the oracle 'faulty' (from faulty.py) raised ZeroDivisionError"),
        ("os._exit(7)", 3, "died 2 times in a row"),
    ],
)
@pytest.mark.slow
def test_a_worker_that_breaks(cli, monkeypatch, fault, code, phrase):
    monkeypatch.setattr("fuzzcore.workers.coordinator._MOST_DEATHS", 2)
    flags = "--plugin", write("faulty.py", FAULTY.format(fault)), "--oracle", "faulty"
    result = cli(*RUN, *flags, "--workers", 2, "--samples", 10_000, "--json")
    assert (result.code, phrase in result.err) == (code, True)
    Path("done").touch()
    assert cli("resume", "c", "--workers", 1, "--json").json["samples"] == 10_000


def test_what_cannot_travel_is_refused_at_once():
    model = Around()
    model.lock = threading.Lock()
    with pytest.raises(fuzzcore.InputError, match="cannot be sent to workers"):
        fuzzcore.run(model, SEEDS, corpus="c", workers=2)
    assert not Path("c").exists()


@pytest.mark.slow
def test_a_cluster_that_grows_loses_a_worker_and_goes_away():
    alone = "unshare", "-n", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"
    if subprocess.run(["sh", "-c", '"$@" true', "sh", *alone], capture_output=True).returncode:
        pytest.skip("needs a network namespace with loopback alone")
    story = [*alone, sys.executable, Path(__file__).with_name("cluster_story.py")]
    done = subprocess.run(story, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    assert fuzzcore.check("c").whole
    before = fuzzcore.open("c").summary()
    assert fuzzcore.resume("c", samples=100).samples == before.samples + 100
    assert_real("c")
