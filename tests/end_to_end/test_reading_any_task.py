"""Reading a third party's task, or a campaign on signals, from the stored records alone.

Each test runs an ordinary campaign and rewrites its records, so no plugin exists for the task.
"""

import csv
import html
import json
import re
import shlex
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import fuzzcore
from fuzzcore.corpus.reader import open_findings
from fuzzcore.corpus.schema.header import SUMMARY, TaskInfo
from fuzzcore.corpus.storage.access import writing

IMAGES = np.linspace(25, 100, 60).astype(np.uint8)[:, None, None, None].repeat(4, 2).repeat(4, 3)
ROWS = IMAGES[:, 0, 0] / np.float32(255)
SPEC = "acme/boxes:iou=0.5"


def run(corpus="c", edge=0.5, seeds=IMAGES, labelled=True, samples=1200):
    """Run a campaign on a model that changes class where an input's first value reaches `edge`."""

    def model(x):
        first = x.reshape(len(x), -1)[:, 0]
        return np.stack([0 * first, first - edge], 1)

    seeds = (seeds, np.zeros(len(seeds), int)) if labelled else seeds
    settings = {"norm": "linf", "radius": 0.25, "preset": "mul2", "force": True, "rng": 1}
    fuzzcore.run(model, seeds, corpus=corpus, samples=samples, **settings)


def ragged(record):
    """Answers that make no regular array. For odd seeds the model raised."""
    boxes = [[1, 2, 3, 4]] * (record.seed % 3)
    return {"boxes": boxes}, None if record.seed % 2 else boxes


def as_other_task(corpus="c", answers=ragged, spec=SPEC):
    """Rewrite a corpus as a third party's task stores it. `answers` gives label and prediction."""
    summary = replace(
        fuzzcore.open(corpus).summary(), task="boxes", classes=None, class_pairs=None, confusion=[]
    )
    with open_findings(Path(corpus)) as reader:
        header = replace(
            reader.header,
            task=TaskInfo("boxes", spec, "other", {}),
            settings=reader.header.settings | {"task": "boxes"},
            seed_arguments=reader.header.seed_arguments | {"task": "boxes:iou=1/2"},
        )
        padded_boxes = np.full((len(reader.table), 3, 4), np.nan, np.float32)
        table = replace(reader.table, labels=padded_boxes)
        records = header.records() | table.records(header, reader.seeds.per_block)
        for record in reader.findings:
            label, predicted = answers(record)
            changes = {"confidence": None, "symptom": "a box is lost"}
            records |= replace(record, label=label, predicted=predicted, **changes).records(None)
    with writing(Path(corpus)) as store:
        store.commit(records | {SUMMARY: summary.record()})


def as_signal(corpus="c"):
    header = fuzzcore.open(corpus).header
    with writing(Path(corpus)) as store:
        store.commit(replace(header, space=header.space | {"input": "signal"}).records())


def report():
    """Return the body of the report on the corpus "c"."""
    fuzzcore.write_report("c")
    return html.unescape(Path("report.html").read_text().partition("<body>")[2])


def index():
    with Path("out/index.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def gate(*corpora):
    return fuzzcore.compare(corpora, fail_if_worse=True).gate


@pytest.mark.parametrize("seeds", [IMAGES, ROWS], ids=["image", "table"])
def test_status_and_report_show_another_task_without_classes_or_errors(cli, seeds):
    run(seeds=seeds)
    as_other_task(answers=lambda record: (1, None if record.seed % 2 else 0))
    status = cli("status", "c", "--quality")
    assert (status.code, "class pairs" in status.out) == (0, False)
    page = report()
    assert set(re.findall(r"<article.*\n *<h3>(.*)</h3>", page)) == {"a box is lost"}
    assert "no answer" in page
    assert "<p>label 1</p>" in page
    assert not re.search('→|id="confusion"|id="errors"|Class pair', page)
    command = shlex.split(re.search("<pre>(.*)</pre>", page)[1])
    assert command[command.index("--task") + 1] == "boxes:iou=1/2"


def test_the_report_cuts_a_long_answer():
    run()
    as_other_task(answers=lambda record: ("cat", list(range(1000))))
    page = report()
    assert '<p>label "cat"</p>' in page
    assert re.search(r"mutant</i>\[0, 1, 2, [\d, ]{150,200}…<", page)


@pytest.mark.parametrize(
    "answers",
    [
        ragged,
        lambda record: ([1] * (record.seed % 2), [1.5, "nan"]),
        lambda record: ("=cat", -1 if record.seed % 2 else None),
    ],
)
@pytest.mark.parametrize("seeds", [IMAGES, ROWS], ids=["image", "table"])
def test_irregular_answers_are_exported_as_json_text(answers, seeds):
    run(seeds=seeds)
    as_other_task(answers=answers)
    findings = list(fuzzcore.open("c").findings())
    assert fuzzcore.export("c", "out.npz") == fuzzcore.export("c", "out") == len(findings) > 5
    arrays = dict(np.load("out.npz", allow_pickle=False))
    for name in ("label", "predicted"):
        expected = [getattr(finding, name) for finding in findings]
        assert [json.loads(text) for text in arrays[name]] == expected
        assert [json.loads(row[name]) for row in index()] == expected
    assert arrays["against"].shape == (len(findings), 0)


def test_regular_answers_are_exported_as_numbers_and_never_as_classes(refused):
    run()
    as_other_task(answers=lambda record: (1, [[0.5, record.seed]] * 3))
    count = fuzzcore.export("c", "out.npz")
    arrays = np.load("out.npz", allow_pickle=False)
    assert arrays["label"].tolist() == [1] * count
    assert arrays["predicted"].tolist() == [[[0.5, seed]] * 3 for seed in arrays["seed_index"]]
    fuzzcore.export("c", "out")
    assert {Path(row["file"]).parent.name for row in index()} == {"inputs"}
    assert fuzzcore.export("c", "none.npz", closest=0) == 0
    refused(["export", "c", "-o", "x", "--label", 1], "the task 'boxes' are not classes")


def test_the_gate_fails_a_worse_model_of_another_task_and_passes_only_the_same_answers():
    for corpus, edge in (("old", 0.55), ("same", 0.55), ("worse", 0.42), ("changed", 0.58)):
        run(corpus, edge)
        as_other_task(corpus)
    assert gate("old", "same")["passed"]
    assert "on more seeds" in gate("old", "worse")["reason"]
    assert not gate("old", "changed")["passed"]
    assert "only the task 'boxes' could say which is better" in gate("old", "changed")["reason"]
    run("unlabelled", 0.55, labelled=False)
    as_other_task("unlabelled")
    assert "only one of old and unlabelled has labels" in gate("old", "unlabelled")["reason"]


def test_campaigns_whose_tasks_or_task_options_differ_cannot_be_gated():
    for corpus in ("plain", "old", "new"):
        run(corpus, labelled=False, samples=100)
    as_other_task("old")
    as_other_task("new", spec="acme/boxes:iou=0.1")
    with pytest.raises(fuzzcore.InputError, match=r"--task: boxes:iou=0.5 against boxes:iou=0.1"):
        gate("old", "new")
    (warning,) = fuzzcore.compare(["plain", "old"]).warnings
    assert "--task: classification against boxes:iou=0.5" in warning


@pytest.mark.parametrize(
    ("seeds", "lines"),
    [(IMAGES, 3), (ROWS, 1), (ROWS[:, :1].repeat(1000, 1), 1)],
    ids=["like an image", "like a row", "long"],
)
def test_a_signal_is_plotted_and_exported_as_numpy_files(seeds, lines):
    run(seeds=seeds)
    as_signal()
    cards = re.findall("<article.*?</article>", report(), re.DOTALL)
    findings = list(fuzzcore.open("c").findings())
    assert len(cards) == len(findings) > 5
    for card in cards:
        assert not re.search("<img|<table", card)
        assert card.count("<polyline") == 3 * lines
        points = np.float32(re.findall(r"(-?[\d.]+),(-?[\d.]+)", card))
        assert len(points) <= 600 * lines
        assert (points.min(), points[:, 0].max(), points[:, 1].max()) == (0, 100, 60)
    fuzzcore.export("c", "out")
    for row, finding in zip(index(), findings, strict=True):
        np.testing.assert_array_equal(np.load(Path("out", row["file"])), finding.input)
    assert fuzzcore.open("c").quality()["sphere"].keys() == {"findings", "l0", "l1", "l2", "linf"}


def test_findings_and_show_read_another_task_on_signals(cli):
    run(seeds=ROWS)
    as_other_task()
    as_signal()
    listed = cli("findings", "c", "--json").json["findings"]
    assert [each["label"] for each in listed] == [f.label for f in fuzzcore.open("c").findings()]
    assert "a box is lost" in cli("findings", "c").out
    text = cli("show", "c", listed[0]["id"]).out
    assert f"label {json.dumps(listed[0]['label'])}" in text
    assert "difference, -" in text
