"""`findings` and `show`: looking at findings without a browser, a model or torch."""

import csv
import io
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import fuzzcore
from fuzzcore.corpus.schema.header import CLASS_NAMES
from fuzzcore.corpus.state import CorpusState
from fuzzcore.corpus.storage.access import snapshot, writing
from fuzzcore.corpus.storage.records import Record, by_key, encode
from fuzzcore.report.drawing import draw_images, draw_signals
from fuzzcore.report.terminal import PlainConsole
from support import DENSE, LENET, SEEDS, finish, overwrite, process, raw_records

FORMATS = Path(__file__).parents[1] / "formats"
SAMPLES = sorted(
    str(path.relative_to(FORMATS))
    for name in ("corpus", "campaign.pack")
    for path in FORMATS.glob(f"*/*/{name}")
)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    corpus = tmp_path_factory.mktemp("original") / "c"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(corpus.parent))
        mutators = ["gradient", "rotate:low=-90,high=90"]
        fuzzcore.run(LENET, SEEDS, corpus=corpus, radius=6, samples=2500, rng=1, mutator=mutators)
    return corpus


@pytest.fixture
def found(original):
    """Copy a campaign to `c`, and return its findings."""
    return list(fuzzcore.open(shutil.copytree(original, "c")).findings())


def state_of(corpus):
    with snapshot(Path(corpus)) as records:
        return CorpusState.read(records)


def ids(listed):
    return [each["id"] for each in listed]


def terminal(encoding="utf-8", **options):
    options = {"force_terminal": True, "color_system": "truecolor", "_environ": {}} | options
    file = io.TextIOWrapper(io.BytesIO(), encoding)
    return PlainConsole(file=file, width=80, height=24, **options)


def test_the_list_has_every_finding_with_the_attributes_of_a_finding(cli, found, monkeypatch):
    monkeypatch.setattr("fuzzcore.report.findings_table._PART", 7)
    result = cli("findings", "c", "--json")
    assert result.out.isascii()
    assert any("°" in finding.steps for finding in found)
    assert result.json == fuzzcore.findings("c").as_dict()
    for listed, finding in zip(result.json["findings"], found, strict=True):
        expected = vars(finding) | {"against": []}
        assert listed == {key: expected[key] for key in expected.keys() - {"input", "seed"}}
    lines = cli("findings", "c").out.splitlines()[1:]
    by_distance = sorted(found, key=lambda finding: finding.distance)
    assert [line.split()[0] for line in lines] == [finding.id for finding in by_distance]


@pytest.mark.parametrize(
    "flags",
    [
        "--label 3 --label 5",
        "--predicted 8",
        "--mutator rotate --closest 4",
        "--region ball --max-distance 3",
    ],
)
def test_the_filters_select_what_export_writes(cli, found, flags):
    listed = cli("findings", "c", *flags.split(), "--json").json["findings"]
    cli("export", "c", "-o", "out", *flags.split())
    with Path("out/index.csv").open() as index:
        assert ids(listed) == ids(csv.DictReader(index))
    assert 0 < len(listed) < len(found)


def test_a_terminal_gets_one_screen_and_is_told_how_to_get_more(cli, found, monkeypatch):
    for name, value in {
        "FORCE_COLOR": "1",
        "COLUMNS": "80",
        "LINES": "24",
        "TERM": "xterm",
    }.items():
        monkeypatch.setenv(name, value)
    lines = re.sub(r"\x1b\[\d*m", "", cli("findings", "c").out).splitlines()
    assert len(lines) < 24
    assert max(map(len, lines)) <= 80
    assert f"closest of {len(found):,} findings. For more, add --closest N" in lines[-2]
    assert lines[1].startswith(min(found, key=lambda finding: finding.distance).id)
    assert len(cli("findings", "c", "--closest", 40).out.splitlines()) == 42


def test_dismissed_findings_are_listed_on_request_and_always_shown(cli, found):
    fuzzcore.dismiss("c", found[0].id)
    result = cli("findings", "c", "--json")
    assert ids(result.json["findings"]) == [finding.id for finding in found[1:]]
    assert "1 dismissed" in result.err
    assert [each["dismissed"] for each in fuzzcore.findings("c", dismissed=True)[:2]] == [1, 0]
    assert re.search(rf"{found[0].id} .* yes ", cli("findings", "c", "--dismissed").out)
    assert re.search("status +dismissed", cli("show", "c", found[0].id).out)


def test_fixed_findings_are_listed_on_request_and_always_shown(cli, found):
    fuzzcore.resume("c", model=DENSE, new_model=True, samples=1, force=True)
    fixed = [finding.id for finding in fuzzcore.open("c").findings(fixed=True)]
    assert ids(cli("findings", "c", "--fixed", "--json").json["findings"]) == fixed
    assert fixed[0] not in ids(fuzzcore.findings("c"))
    assert cli("show", "c", fixed[0], "--json").json["status"] == "fixed"
    assert "the current model gets it right" in cli("show", "c", fixed[0][:9]).out


def test_show_takes_a_unique_start_of_an_id_and_refuses_others(cli, refused, found):
    shown = cli("show", "c", found[3].id[:9].upper(), "--json").json
    assert shown == fuzzcore.show("c", found[3].id).as_dict()
    np.testing.assert_array_equal(shown["input"], found[3].input)
    assert shown["changed"] == (found[3].input != found[3].seed).sum()
    refused(["show", "c", "f"], f"{len(found):,} findings", found[0].id)
    for unknown in ("f000000000000", "cat", ""):
        refused(["show", "c", unknown], "has no finding", "fuzzcore findings c")
    refused(["findings", "c", "--mutator", "rotat"], "Did you mean 'rotate'?")


@pytest.mark.parametrize("sample", SAMPLES)
def test_both_commands_read_every_stored_format(cli, sample):
    (shutil.copytree if sample.endswith("corpus") else shutil.copy)(FORMATS / sample, "c")
    stored = list(fuzzcore.open("c").findings())
    listed = cli("findings", "c", "--dismissed", "--json").json["findings"]
    assert [(each["id"], each["dismissed"]) for each in listed] == [
        (finding.id, finding.dismissed) for finding in stored
    ]
    assert stored[-1].id in cli("findings", "c", "--dismissed").out
    assert stored[-1].symptom in cli("show", "c", stored[-1].id).out
    assert cli("status", "c", "--watch", "--json").json == cli("status", "c", "--json").json


def test_a_row_is_shown_by_its_changed_columns_with_the_names_of_categories(cli):
    Path("t.csv").write_text("age,job,label\n30,cook,0\n40,pilot,1\n")
    features = {"age": {"min": 0, "max": 99, "frozen": True}, "job": {"values": ["cook", "pilot"]}}

    def model(rows):
        return np.stack([1 - rows[:, 1], rows[:, 1]], 1)

    fuzzcore.run(
        model, "t.csv", corpus="c", features=features, radius=1, samples=300, oracle="label"
    )
    first = fuzzcore.findings("c")[0]["id"]
    changes = cli("show", "c", first, "--json").json["changes"]
    assert changes == [{"column": 1, "name": "job", "old": "cook", "new": "pilot"}]
    text = cli("show", "c", first).out
    assert re.search("job +cook +pilot", text)
    assert not re.search(r"\bage\b", text)


def test_one_value_is_listed_as_a_number(cli):
    seeds = np.random.default_rng(0).random((6, 3), np.float32)
    model = torch.nn.Linear(3, 1)
    torch.nn.init.constant_(model.weight, 5)
    options = {"task": "regression", "oracle": "metamorphic:tolerance=0.1", "radius": 0.3}
    fuzzcore.run(model, seeds, corpus="c", samples=300, rng=1, **options)
    first = next(fuzzcore.open("c").findings())
    assert fuzzcore.findings("c")[0]["predicted"] == first.predicted
    assert f"{first.predicted:.4g}" in cli("findings", "c").out


def test_names_stay_text(cli, found):
    name, record = "[red]\x1b[2J\n:cat:猫\udcff", state_of("c").findings[0]
    with writing(Path("c")) as store:
        names = Record({"names": [name.removesuffix("\udcff")] * 10})
        store.commit({CLASS_NAMES: names} | replace(record, symptom=name).records(None))
    for arguments in (["findings", "c"], ["show", "c", record.id]):
        text = cli(*arguments).out
        assert r"[red]\x1b[2J\n:cat:猫\udcff" in text
        assert "\x1b" not in text
    listed = cli("findings", "c", "--json").json["findings"][0]
    assert (listed["symptom"], listed["label_name"]) == (name, name[:-1])


@pytest.mark.parametrize(
    "change",
    [
        {"seed": 10**6},
        {"outcome": 77},
        {"distance": -1.0},
        {"mutator": "unknown"},
        {"model": "other"},
        {"label": "3"},
        {"fate": "fixed"},
        "checksum",
        "missing",
    ],
    ids=str,
)
def test_a_damaged_finding_is_reported_and_never_left_out(refused, found, change):
    record = state_of("c").findings[5]
    key = record.keys[0].encode()
    if change == "checksum":
        overwrite("c", key, raw_records("c")[key].replace(b'"symptom":"', b'"symptom": '))
    elif change == "missing":
        overwrite("c", key, None)
    else:
        overwrite("c", key, encode(key, Record(by_key(record) | change)))
    for arguments in (["findings", "c", "--closest", 1], ["show", "c", record.id]):
        refused(arguments, "is damaged", "of its" if change == "missing" else key.decode())


def test_a_finding_that_differs_only_from_its_checksum_is_reported(refused, found):
    key = state_of("c").findings[5].keys[0].encode()
    overwrite("c", key, raw_records("c")[key].replace(b"becomes", b"Becomes"))
    refused(["findings", "c"], "fails its checksum")


def test_the_commands_import_no_torch(found):
    for arguments in (["findings"], ["show", found[0].id], ["status", "--watch"]):
        command = [sys.executable, "-X", "importtime", "-m", "fuzzcore", arguments[0], "c"]
        done = subprocess.run(
            [*command, *arguments[1:]], capture_output=True, text=True, check=True
        )
        assert "numpy" in done.stderr
        assert not re.search(r"\| +torch$", done.stderr, re.MULTILINE)


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_a_closed_pipe_ends_the_list_quietly(found, flags):
    with process("findings", "c", *flags) as child:
        child.stdout.close()
        assert (child.stderr.read(), child.wait(60)) == ("", 0)


def test_an_ascii_terminal_gets_no_other_characters(found, monkeypatch):
    for name, value in {"PYTHONIOENCODING": "ascii", "FORCE_COLOR": "1"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("TERM", "xterm-256color")
    with process("show", "c", found[0].id) as child:
        result = finish(child)
    assert "\x1b[48;5;" in result.out
    assert "\\u" not in result.out
    assert result.code == 0


def cells_of(lines, console):
    """Return each character that is drawn, with its colours among the terminal's own."""
    return [
        (character, segment.style.render("x", color_system=console._color_system))
        if segment.style
        else (character, "")
        for line in lines
        for segment in line.render(console)
        for character in segment.text
    ]


@pytest.mark.parametrize(
    "shape", [(1, 28, 28), (3, 224, 224), (3, 31, 500), (1, 500, 9), (5, 7, 7), (1, 1, 1)], ids=str
)
@pytest.mark.parametrize(
    "options",
    [{}, {"color_system": "256"}, {"no_color": True}, {"encoding": "ascii"}],
    ids=str,
)
def test_pictures_fit_the_terminal_and_keep_a_change_of_one_level_in_one_pixel(shape, options):
    console, seed = terminal(**options), np.zeros(shape)
    large, both = seed.copy(), seed.copy()
    if seed.size > 1:  # The tiny change must show even beside a large one.
        large[0, 0, 0] = both[0, 0, 0] = 1
    both[-1, -1, -1] = 1 / 255
    without, with_tiny = (list(draw_images(seed, mutant, console)) for mutant in (large, both))
    assert max(line.cell_len for line in with_tiny) <= 80
    assert len(with_tiny) < 70
    # The last line of the pictures ends in the difference's last pixel.
    last = -3 if "Reduced" in with_tiny[-1].plain else -2
    assert cells_of([without[last]], console)[-1] != cells_of([with_tiny[last]], console)[-1]


def test_a_picture_has_the_images_colours_and_says_how_much_the_difference_is_amplified():
    seed = np.zeros((3, 26, 26))
    seed[0, 0, 0] = seed[2, 1, 0] = 1
    mutant = seed + (seed == 0) * 2 / 255
    _, first, *_, legend = draw_images(seed, mutant, terminal())
    style = first.spans[0].style
    assert (first.plain[0], style.color.name, style.bgcolor.name) == ("▀", "#ff0000", "#0000ff")
    assert "amplified 128 times" in legend.plain


def test_a_plot_keeps_one_changed_sample_of_a_long_signal():
    seed = np.sin(np.arange(2 * 16_000) / 900).reshape(2, -1)
    mutant = seed.copy()
    mutant[1, 8000] += 1e-3
    lines = [line.plain for line in draw_signals(seed, mutant, terminal("ascii"))]
    assert lines[10].startswith("difference in channel 1, -0.001 to 0.001, amplified 1,000")
    assert lines[11] == " " * 40 + "|" + " " * 39
    assert max(map(len, lines)) <= 80
