"""`status --watch`: the live view of a campaign that runs in another process."""

import io
import json
import os
import pty
import signal
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import pytest
from rich.console import Console
from rich.live import Live

import fuzzcore
from fuzzcore.corpus.storage.access import writing
from fuzzcore.corpus.watch import watch
from fuzzcore.report.dashboard import LiveView, LogView
from support import LENET, RUN, SEEDS, finish, process, wait_for_samples


@pytest.fixture
def summary():
    return fuzzcore.run(LENET, SEEDS, corpus="c", radius=11, samples=500, rng=1)


def test_watchers_follow_a_campaign_and_each_ends_in_its_own_way():
    ours, theirs = pty.openpty()
    terminal = {"stdout": theirs, "stderr": theirs, "env": os.environ | {"TERM": "xterm"}}
    with process(*RUN, "--time", "5m") as campaign, io.FileIO(ours) as screen:
        wait_for_samples(campaign, "c")
        with process("status", "c", "--watch", **terminal) as watcher:
            os.close(theirs)
            seen = b""
            while seen.count(b"Ctrl-C stops watching") < 2:
                seen += screen.read(4096)
            watcher.send_signal(signal.SIGINT)
            with suppress(OSError):  # Linux ends a terminal's output with an error.
                while more := screen.read(4096):
                    seen += more
            assert watcher.wait(60) == 130
        assert seen.rindex(b"\x1b[?25h") > seen.rindex(b"\x1b[?25l")

        with process("status", "c", "--watch") as piped:
            assert piped.stdout.readline().startswith("Fuzzing")
            piped.stdout.close()
            assert (piped.stderr.read(), piped.wait(60)) == ("", 0)
        assert campaign.poll() is None

        with process("status", "c", "--watch", "--json", "--fail-above", "0%") as gate:
            assert any("seeds broken" in line for line in gate.stderr)
            campaign.kill()
            result = finish(gate)
    totals = json.loads(result.out)
    assert (result.code, totals["stopped"], totals["gate"]["passed"]) == (1, "error", False)


def test_watching_goes_on_while_a_writer_holds_the_lock_whatever_the_totals_say(summary):
    with writing(Path("c")):
        totals = watch(Path("c"), lambda: False)
        assert next(totals).stopped == next(totals).stopped == "samples"
    assert list(totals) == []


def test_a_missing_corpus_is_refused(refused):
    refused(["status", "nowhere", "--watch"], "does not exist")


def test_the_views_go_on_when_the_totals_go_down(summary):
    def after(samples, seconds):
        return replace(summary, samples=samples, seconds=seconds, stopped=None)

    console = Console(file=io.StringIO(), width=100)
    live = Live(console=console)
    views = LiveView(Path("c"), live, is_watching=True), LogView(console)
    for totals in (after(9000, 100), after(9900, 101), after(100, 10), after(1100, 15)):
        for view in views:
            view.fuzzcore_progress(totals)
    assert "1,100 samples" in console.file.getvalue()
    console.print(live.renderable)
    assert " 200/s" in console.file.getvalue()
