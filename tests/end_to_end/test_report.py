"""The report in a real browser, and names that must stay text wherever they go."""

import csv
import os
import pty
import shlex
import shutil
from contextlib import suppress
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
from PIL import Image

import fuzzcore
from benchmarks.support.data import as_batch
from benchmarks.support.planted import Planted
from fuzzcore.report.html import gallery
from support import LENET, RUN, SEEDS, digits, findings_of, lenet, process

FEW = {"corpus": "c", "preset": "mul2", "samples": 500, "rng": 1}


def shown_ids(page):
    return page.locator("article code").all_text_contents()


def test_findings_are_grouped_and_filtered_by_trigger(open_report):
    seeds = tuple(each[:20] for each in digits())
    model = Planted(lenet(), "backdoor", as_batch(seeds[0]), depth=1.1).eval()
    fuzzcore.run(model, seeds, corpus="c", radius=3, queries=6000, rng=0)
    triggered = {each.id for each in fuzzcore.open("c").findings() if each.trigger == model.trigger}
    page = open_report()
    assert page.locator("#triggers h3").first.text_content() == model.trigger
    mean = page.locator("#triggers img").nth(2)
    assert mean.evaluate("i => i.decode().then(() => i.naturalWidth)") == 28
    page.select_option("#trigger", model.trigger)
    assert set(shown_ids(page)) == triggered


def test_the_gallery_can_be_filtered_and_sorted(open_report):
    flags = {"mutator": ["sphere", "rotate"], "coverage": "nc", "samples": 3000, "radius": 9}
    summary = fuzzcore.run(LENET, SEEDS, **FEW | flags)
    found = sorted(fuzzcore.open("c").findings(), key=lambda finding: finding.distance)
    page = open_report()
    assert page.text_content("h1").startswith(f"{summary.seeds_broken} of {summary.seeds} seeds")
    assert f"{summary.failure_rate['low']:.1%} to" in page.text_content("#rate")
    assert "relu2" in page.text_content("#coverage")
    assert shown_ids(page) == [f.id for f in found[:24]]
    assert page.locator("img").first.evaluate("i => i.decode().then(() => i.naturalWidth)") == 28
    page.click("#more")
    assert len(shown_ids(page)) == 72
    page.select_option("#mutator", "rotate")
    assert shown_ids(page) == [f.id for f in found if f.mutator == "rotate"][:24] != []
    page.select_option("#order", "-1")
    cell = page.locator('.heat [data-kind="1 → 8"]')
    assert [1, 8, int(cell.text_content())] in summary.confusion
    cell.click()
    in_cell = [f for f in found if (f.label, f.predicted) == (1, 8)]
    by_id = {f.id: f.distance for f in in_cell}
    assert (
        [by_id[each] for each in shown_ids(page)] == [f.distance for f in in_cell[::-1][:24]] != []
    )


def test_the_reports_command_repeats_the_campaign(open_report, cli):
    x, y = digits()
    np.savez("big.npz", x=x.repeat(2, 1).repeat(2, 2), answers=y)
    flags = "--size 28 --label answers --max-seeds 60 --mean 0.01 --radius 2 --queries 3000"
    cli("run", shutil.copy(LENET, "."), Path("big.npz").resolve(), "-o", "c", *flags.split())
    assert cli(*shlex.split(open_report().text_content("pre"))[1:]).code == 0
    assert findings_of("again") == findings_of("c") != []


def test_the_report_says_when_it_leaves_out_classes_and_findings(open_report, monkeypatch):
    monkeypatch.setattr(gallery, "_MOST_BYTES", 500_000)
    x = np.random.default_rng(0).integers(0, 256, (30, 3, 80, 80), np.uint8)
    summary = fuzzcore.run(lambda x: x.reshape(len(x), -1)[:, :1000], x, radius=30, **FEW)
    page = open_report()
    assert page.locator(".heat th[scope=col]").count() == 16
    assert "more class pairs are left out" in page.text_content("#confusion")
    held = int(page.text_content("#shown").split()[2])
    assert f"{summary.findings - held:,} are left out" in page.text_content("#gallery")
    assert Path("r.html").stat().st_size < 600_000


def test_the_report_shows_errors_and_changed_features_of_a_regression_on_a_table(open_report):
    features = {"age": {"min": 0, "max": 90}, "town": {"values": ["Bern", "Oslo"]}}
    flags = {"task": "regression", "oracle": "metamorphic:tolerance=50", "radius": 1.01}
    fuzzcore.run(lambda x: x[:, 1:] * 100, np.float32([[40, 0]]), features=features, **flags, **FEW)
    page = open_report()
    assert page.locator("#errors td").all_text_contents() == [
        "the output is too high",
        "1",
        "0",
        "100",
        "100",
    ]
    assert "town\tBern\tOslo" in page.inner_text("article")
    assert "error +100" in page.inner_text("article")


def test_the_headline_when_nothing_was_found_or_everything_was_dismissed(open_report, cli, refused):
    cli(*RUN, "--samples", 10, "--radius", 0.1, "-o", "calm")
    assert "no proof" in open_report("calm").text_content("header")
    cli(*RUN, "--samples", 50)
    fuzzcore.dismiss("c", [finding.id for finding in fuzzcore.open("c").findings()])
    page = open_report()
    assert page.text_content("h1").startswith("None of")
    assert page.locator("article.dismissed").count() == len(shown_ids(page)) > 0
    refused(["report", "c", "-o", shutil.copy(SEEDS, ".")], "not an earlier report")


def test_the_demo_ends_by_writing_a_report(cli):
    assert "fuzzcore-demo/report.html" in cli("demo", "--samples", 2000).out
    assert "seeds broke" in Path("fuzzcore-demo/report.html").read_text()


NAMES = [
    *("<script>alert(1)</script>", '"><img src=x onerror=alert(1)>', "[bold]b[/red]", "=1+1"),
    *("\x1b[31m\x1b]0;title\x07red", "../../up", "/root", "@SUM(A1)", "{{ 7 * 7 }} :smile:", "-2"),
]


def in_a_terminal(*arguments):
    ours, theirs = pty.openpty()
    ends = {
        "stdout": theirs,
        "stderr": theirs,
        "env": os.environ | {"TERM": "xterm", "COLUMNS": "200"},
    }
    with process(*arguments, **ends) as child:
        os.close(theirs)
        output = b""
        with suppress(OSError):
            while more := os.read(ours, 4096):
                output += more
        child.wait()
    os.close(ours)
    return output.decode()


def test_names_are_never_read_as_markup_formulas_paths_or_terminal_commands(open_report, cli):
    x, y = digits()
    Path("in").mkdir()
    for row in range(60):
        Path("in", str(y[row])).mkdir(exist_ok=True)
        name = NAMES[row % 10].replace("/", "|")
        Image.fromarray(x[row]).save(f"in/{y[row]}/{name}{row}.png")
    model = shutil.copy(LENET, "[bold]\x1b[31m<b>.onnx")
    fuzzcore.run(model, "in", classes=NAMES, radius=9, **FEW | {"samples": 3000})
    page = open_report()
    assert page.locator("script").count() == 1
    assert page.locator(".heat th[scope=row]").all_text_contents() == [
        name.replace("\x1b", "\\x1b").replace("\x07", "\\x07") for name in NAMES
    ]
    page.click('.heat .leads[data-kind^="<script>"] >> nth=0')
    assert page.text_content("article h3").startswith(NAMES[0])

    before = set(Path().iterdir())
    cli("export", "c", "-o", "out")
    assert set(Path().iterdir()) - before == {Path("out")}
    cli("rank", model, "in", "-o", "rank.csv")
    for file in ("out/index.csv", "rank.csv"):
        cells = {cell for row in csv.reader(Path(file).read_text().splitlines()) for cell in row}
        assert not any(cell.startswith(("=", "@", "-")) or "\x1b" in cell for cell in cells)
        assert "'=1+1" in cells or file == "rank.csv"
    outputs = [cli("replay", "c", "--junit", "j.xml").out, cli("rank", model, "in").out]
    assert ElementTree.parse("j.xml").find("testsuite").get("name") == "[bold]\\x1b[31m<b>.onnx"
    outputs += [
        cli("status", model).err,
        *(in_a_terminal(*a) for a in (("status", "c"), ("compare", "c", "c"))),
    ]
    for output in outputs:
        assert ("\x1b[31m<b>" in output, "\x1b]" in output) == (False, False)
        assert "[bold]\\x1b[31m<b>.onnx" in output


def test_conditions_get_curves_heat_maps_and_their_mildest_failures(open_report, cli):
    x, y = digits()
    hostile = "<script>alert(1)</script>"
    sites = np.where(y == 1, hostile, "plain")
    np.savez("seeds.npz", x=x, y=y, site=sites)
    mutators = ["rotate:low=-60,high=60", "fog:high=0.9", "jpeg"]
    result = fuzzcore.conditions(LENET, "seeds.npz", mutator=mutators, by="site", corpus="c")
    page = open_report()
    for name, levels in result.conditions.items():
        titles = page.locator(f"#curves [data-condition={name}] title").all_text_contents()
        assert len(titles) == len(levels) + 1
        assert any(
            each.startswith(f"{levels[0]['text']}: {levels[0]['score']:.1%}") for each in titles
        )
    rows = page.locator("[data-by=class] tr")
    assert rows.first.locator("th").all_text_contents() == ["seeds", "clean", *result.conditions]
    worst = next(each for each in result.slices if each["by"] == "class")
    outlined = rows.nth(1 + int(worst["value"])).locator(".named").all_text_contents()
    assert f"{100 * worst['score']:.0f}" in outlined
    assert hostile in page.locator("[data-by=site] th").all_text_contents()
    findings = [each for each in fuzzcore.open("c").findings() if each.mutator == "fog"]
    least = min(float(each.steps.split()[1]) for each in findings)
    assert (
        f"fog {least:g}" in page.locator("#mildest [data-condition=fog] article").first.inner_text()
    )
    shutil.copy(LENET, ".")
    again = cli(*shlex.split(page.locator("#settings pre").inner_text())[1:], "--json").json
    assert again == result.as_dict()
