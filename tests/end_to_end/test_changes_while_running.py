"""`add`, `drop` and `dismiss` while the campaign runs in another process or thread."""

import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import fuzzcore
from fuzzcore.corpus.state import CorpusState
from fuzzcore.corpus.storage.access import editing, snapshot, writing
from support import DENSE, assert_real, digits, finish, process, wait_for_samples

X, Y = digits()
RUN = "run", DENSE, "seeds.npz", "-o", "c", "--radius", 5, "--threads", 1, "--json"


@pytest.fixture(autouse=True)
def _seeds():
    np.savez("seeds.npz", x=X[:10], y=Y[:10])


def wait_until(condition):
    deadline = time.monotonic() + 200
    while not condition(summary := fuzzcore.open("c").summary()):
        assert summary.stopped is None
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return summary


@pytest.mark.parametrize("workers", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_running_campaign_takes_in_each_change(workers):
    with process(*RUN, "--workers", workers, "--checkpoint", "job.pack") as child:
        wait_for_samples(child, "c")
        wait_until(lambda summary: summary.seeds_broken == 10)
        dismissed = [each["id"] for each in fuzzcore.findings("c") if each["seed_index"] == 1]
        assert fuzzcore.dismiss("c", dismissed).stopped is None
        assert fuzzcore.drop("c", 0).seeds == 9
        left_out = {f.id: f.distance for f in fuzzcore.open("c").findings(uncounted=True)}
        assert fuzzcore.add("c", (X[10:15], Y[10:15])).seeds == 14
        wait_until(lambda summary: summary.seeds_broken == 14)
        child.send_signal(signal.SIGINT)
        result = finish(child)
    assert (result.code, "error" in result.err) == (130, False)
    corpus = fuzzcore.open("job.pack")
    assert corpus.summary().seeds_dropped == 1
    # The search may since have found much closer examples, which count again.
    with snapshot(corpus.path) as records:
        assert len(CorpusState.read(records).dismissals.judged) == len(dismissed) > 0
    assert {f.id: f.distance for f in corpus.findings(uncounted=True)} == left_out
    assert_real("c", DENSE)
    assert fuzzcore.check("c").whole


@pytest.mark.slow
def test_workers_take_in_a_change_at_the_start():
    fuzzcore.run(DENSE, "seeds.npz", corpus="c", radius=5, samples=600, workers=2)
    fuzzcore.add("c", (X[10:15], Y[10:15]))
    fuzzcore.drop("c", 0)
    after = fuzzcore.resume("c", radius=3, mutator=["+rain", "-patch"], samples=3000)
    assert (after.workers, after.seeds_broken, after.samples) == (2, 14, 3600)
    assert after.mutators["rain"]["samples"] > 0


def test_a_campaign_keeps_its_limit_across_pauses():
    has_begun, may_go_on = threading.Event(), threading.Event()

    class Waiting:
        @fuzzcore.hookimpl
        def fuzzcore_progress(self, summary):
            has_begun.set()
            may_go_on.wait(60)

    settings = {"corpus": "c", "radius": 5, "samples": 3000, "plugin": Waiting()}
    with ThreadPoolExecutor(3) as pool:
        campaign = pool.submit(fuzzcore.run, DENSE, "seeds.npz", **settings)
        assert has_begun.wait(60)
        drops = [pool.submit(fuzzcore.drop, "c", row) for row in (0, 1)]
        time.sleep(0.5)
        may_go_on.set()
        assert sorted(len(each.result().changes) for each in drops)[-1] == 2
        summary = campaign.result()
    assert (summary.samples, summary.stopped, summary.seeds) == (3000, "samples", 8)


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGTERM])
def test_a_campaign_that_is_ended_during_a_pause_loses_nothing(ending):
    with process(*RUN) as child:
        wait_for_samples(child, "c")
        with editing(Path("c")):
            paused = fuzzcore.open("c").summary()
            child.send_signal(ending)
            time.sleep(0.3)
        code = finish(child).code
    after = fuzzcore.open("c").summary()
    assert (paused.stopped, after.samples) == (None, paused.samples)
    assert (code, after.stopped) == ((-9, "error") if ending == signal.SIGKILL else (143, "signal"))
    assert fuzzcore.drop("c", 0).seeds == 9


def test_a_command_that_does_not_pause_is_not_waited_for():
    fuzzcore.run(DENSE, "seeds.npz", corpus="c", samples=10)
    with ThreadPoolExecutor(1) as pool, writing(Path("c")):
        error = pool.submit(fuzzcore.drop, "c", 0).exception()
    assert "another campaign is running" in str(error)


def test_a_hook_that_would_wait_for_its_own_campaign_is_refused(caplog):
    class Dropping:
        @fuzzcore.hookimpl
        def fuzzcore_progress(self):
            fuzzcore.drop("c", 0)

    assert fuzzcore.run(DENSE, "seeds.npz", corpus="c", samples=10, plugin=Dropping()).seeds == 10
    assert "from within its own campaign" in caplog.text
