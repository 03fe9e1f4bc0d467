"""What a person sees: in a terminal, and in a log."""

import dataclasses
import io
import os
import pty
import re
import signal
from pathlib import Path

import pytest
from rich.console import Console

import fuzzcore
from fuzzcore.report.dashboard import dashboard
from support import LENET, RUN, SEEDS, process


@pytest.fixture
def summary():
    return fuzzcore.run(LENET, SEEDS, corpus="c", radius=11, samples=1000, rng=1)


def screen(summary, width, height=24):
    console = Console(file=io.StringIO(), width=width, height=height)
    console.print(dashboard(summary, Path("[red]c"), console, "1/s"))
    return console.file.getvalue()


def test_a_long_claim_is_cut_and_regions_are_told_apart():
    mutators = ["chain:rule=deeptest", "sphere", "fog", "rain"]
    summary = fuzzcore.run(LENET, SEEDS, corpus="c", mutator=mutators, radius=11, samples=3000)
    text = screen(dataclasses.replace(summary, stopped=None), 80)
    assert len(text.splitlines()) < 24
    for region, counts in summary.regions.items():
        assert re.search(
            rf"{region} +{counts['findings']:,} on {counts['seeds_broken']} seeds", text
        )


@pytest.mark.parametrize("width", [80, 140])
@pytest.mark.parametrize("classes", [10, 1000])
def test_the_dashboard_of_a_days_long_campaign_fits_with_nothing_cut(summary, width, classes):
    late = dataclasses.replace(
        summary,
        classes=classes,
        samples=9 * 10**9,
        seconds=3e5,
        rejected=10**10,
        confusion=[[n, (7 * n + 1) % classes, 10**9 // (n + 1)] for n in range(classes)],
        limits={"samples": 10**10},
        stopped=None,
    )
    text = screen(late, width)
    assert len(text.splitlines()) < 24
    assert "…" not in text
    for phrase in (
        "90%",
        "9,000,000,000 in 3d 11h",
        "1/s",
        "[red]c",
        "gradient",
        "last finding",
        "margin",
    ):
        assert phrase in text
    assert f"{summary.seeds_broken} of {summary.seeds}" in text


def test_the_heat_map_puts_true_classes_in_rows(summary):
    one = dataclasses.replace(summary, classes=3, confusion=[[2, 0, 4321]])
    rows = [line.split()[-5:-1] for line in screen(one, 140).splitlines()]
    assert any(row[-3:] == ["2", "4321", "."] for row in rows)


def test_piped_output_is_plain_lines(cli):
    text = cli(*RUN, "--samples", 100).out
    assert text.isascii()
    assert "\x1b" not in text
    assert "Claim: Every input within L2 distance 9 of a seed" in text


def test_a_terminal_gets_the_live_view_and_its_cursor_back():
    ours, theirs = pty.openpty()
    terminal = {"stdout": theirs, "stderr": theirs, "env": os.environ | {"TERM": "xterm"}}
    with process(*RUN, "--time", "5m", **terminal) as child, io.FileIO(ours) as screen:
        os.close(theirs)
        seen = b""
        while seen.count(b"Ctrl-C saves and stops") < 2:
            seen += screen.read(4096)
        child.send_signal(signal.SIGINT)
        while b"for scripts" not in seen:
            seen += screen.read(4096)
        assert child.wait(60) == 130
    assert b"interrupted, and saved" in seen
    assert seen.rindex(b"\x1b[?25h") > seen.rindex(b"\x1b[?25l")
