"""Boxes and masks in the report, the terminal and notebooks, from a task that only explains."""

import copy
import io
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from bs4 import BeautifulSoup
from PIL import Image

import fuzzcore
from fuzzcore import Box, Explanation, Overlay
from fuzzcore.corpus.state import require_undamaged
from fuzzcore.corpus.storage.access import create, snapshot
from fuzzcore.report.html import gallery
from fuzzcore.report.terminal import PlainConsole

NAMES = ["grass", "cat", "dog", "</text></svg><img src=x onerror=alert(1)>\x1b[31m[bold]"]
SIZE = 200, 300
#: Each seed is black, with a green rectangle here.
PLACE = [180.0, 40.0, 260.0, 110.0]
YELLOW, MAGENTA = (255, 225, 0), (255, 60, 190)
OTHERS = [
    Box([x, y, x + 70, y + 45], 2, role)
    for x in range(0, 240, 48)
    for y, role in zip((0, 50, 100, 150), ("tested", "untested", "crowd", "difficult"), strict=True)
]


def vanished(place=PLACE, label=1):
    labels = Overlay([*OTHERS, Box(place, label, "tested", is_subject=True)])
    found = Overlay([replace(each, role="found", score=0.75) for each in OTHERS])
    return Explanation("vanished", label, place, labels, labels, found)


def cat_at(x1, y1, x2, y2):
    mask = np.zeros(SIZE, int)
    mask[int(y1) : int(y2), int(x1) : int(x2)] = 1
    return Overlay.of_mask(mask)


class Explaining(fuzzcore.Task):
    """The brightness must stay."""

    explanation = None
    score_name = "accuracy"

    def predict(self, decoded):
        return decoded.scores

    def judge(self, trial):
        return fuzzcore.Verdict((trial.predicted - trial.labels).abs()[:, 0] > 0.001)

    def row_scores(self, answer, labels):
        return ((answer.predicted - labels).abs()[:, 0] <= 0.001).float()

    def describe(self, outcome):
        return "something is lost"

    def explain(self, outcome, seed_label, label, predicted):
        return self.explanation

    def predictions_to_json(self, predicted):
        return [{"tags": ["cat", "dog"], "vector": [0.5] * 50}] * len(predicted)


@pytest.fixture
def campaign(monkeypatch):
    def run(explanation, command=fuzzcore.run, seeds=2, **settings):
        monkeypatch.setattr(Explaining, "explanation", explanation)
        x = np.zeros((seeds, 3, *SIZE), np.uint8)
        x[:, 1, 40:110, 180:260] = 255
        x[:, 2] = np.arange(seeds)[:, None, None]
        if command is fuzzcore.run:
            settings |= {"samples": 6 * seeds, "coverage": "none"}
        settings |= {"mutator": "brightness:low=0,high=0.04", "corpus": "c", "rng": 0}
        return command(lambda x: x.mean((2, 3)), x, task=Explaining, classes=NAMES, **settings)

    return run


def photo(element):
    return np.asarray(Image.open(io.BytesIO(element.screenshot())).convert("RGB"), int)


def extent(pixels, colour, tolerance=30):
    """Return x1, y1, x2, y2 of the pixels that have a colour, or None."""
    rows, columns = (np.abs(pixels - colour).max(2) < tolerance).nonzero()
    return [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1] if len(rows) else None


def overlap(a, b):
    return all(
        a[k] < b[k] + b[n] and b[k] < a[k] + a[n] for k, n in (("x", "width"), ("y", "height"))
    )


@pytest.mark.parametrize("width", [pytest.param(380, marks=pytest.mark.slow), 1280])
def test_a_box_lies_on_its_object_until_overlays_are_switched_off(campaign, open_report, width):
    campaign(vanished())
    page = open_report()
    page.set_viewport_size({"width": width, "height": 2000})
    page.add_style_tag(content=".caption { display: none }")
    pictures = page.locator(".drawn").all()[:2]
    frames = [extent(photo(each), YELLOW) for each in pictures]
    page.uncheck(".key input")
    for frame, picture in zip(frames, map(photo, pictures), strict=True):
        assert picture.shape[1] > 320
        assert frame == pytest.approx(extent(picture, (0, 255, 0), 90), abs=4)
        assert extent(picture, YELLOW) is None


@pytest.mark.parametrize("place", [[296, 196, 300, 200], [0, 0, 200, 200]])
def test_captions_stay_in_the_picture_and_off_the_subject(campaign, open_report, place):
    campaign(vanished(place))
    page = open_report()
    for picture in page.locator(".drawn").all()[:2]:
        frame = picture.bounding_box()
        scale, corner = frame["width"] / SIZE[1], np.array([frame["x"], frame["y"]])
        start, end = np.reshape(place, (2, 2)) * scale + corner
        subject = dict(zip(("x", "y", "width", "height"), (*start, *end - start), strict=True))
        captions = picture.locator(".caption").evaluate_all(
            "all => all.map(each => each.firstChild.getBoundingClientRect().toJSON())"
        )
        assert picture.locator(".caption").first.text_content() in ("cat", "cat expected")
        for number, caption in enumerate(captions):
            assert (
                frame["x"] - 1 < caption["x"] < caption["right"] < frame["x"] + frame["width"] + 1
            )
            assert (
                frame["y"] - 1 < caption["y"] < caption["bottom"] < frame["y"] + frame["height"] + 1
            )
            assert not any(overlap(caption, other) for other in [subject, *captions[:number]])
    assert page.get_by_alt_text("close-up").count() == 2 * (place[2] - place[0] < 50)


def test_cards_the_legend_and_the_summary_read_well(campaign, open_report):
    assert campaign(vanished()).kinds == {"vanished": 2}
    page = open_report()
    card = page.locator("article").first.inner_text()
    assert card.startswith("vanished: cat")
    assert all(text in card for text in ("something is lost", "cat; also dog (20)", "dog 0.75"))
    assert "vector" not in card
    assert all(word in page.inner_text(".key") for word in ("crowd", "difficult", "not tested"))
    dashes = page.locator("g[data-role] > :last-child").evaluate_all(
        "all => all.map(e => getComputedStyle(e)).map(each => [each.stroke, each.strokeDasharray])"
    )
    assert len(set(map(tuple, dashes))) == 7
    assert page.inner_text("#kinds table").split() == ["vanished", "cat", "2"]
    page.click("#kinds .leads")
    assert page.input_value("#kind") == "vanished: cat"


@pytest.mark.parametrize(
    ("kind", "colour"), [("shrank", YELLOW), pytest.param("grew", MAGENTA, marks=pytest.mark.slow)]
)
def test_only_the_area_of_the_finding_is_marked(campaign, open_report, cli, kind, colour):
    masks = [cat_at(20, 40, 260, 110), cat_at(60, 40, 180, 110)]
    expected, predicted = masks if kind == "shrank" else masks[::-1]
    area = Overlay.of_mask(cat_at(*PLACE).read_mask(SIZE) - 1)
    campaign(Explanation(kind, 1, None, expected, expected, predicted, area=area))
    page = open_report()
    mutant = page.locator(".drawn").nth(1)
    marked = photo(mutant)
    page.uncheck(".key input")
    plain = photo(mutant)
    assert extent(marked, colour, 60) == pytest.approx(extent(plain, (0, 255, 0), 90), abs=2)
    # The cat is tinted, and the background is not.
    scale = plain.shape[1] / SIZE[1]
    is_changed = np.abs(marked - plain).max(2) > 30
    assert is_changed[int(100 * scale), int(70 * scale)]
    assert not is_changed[int(190 * scale), int(10 * scale)]
    shown = cli("show", "c", fuzzcore.findings("c")[0]["id"]).out
    assert f"pixels of cat: 5,600 {'lost' if kind == 'shrank' else 'gained'}" in shown
    assert ("OOOO" if kind == "shrank" else "XXXX") in shown


def test_conditions_draw_overlays_too(campaign, open_report):
    campaign(vanished(), fuzzcore.conditions, levels=2)
    page = open_report()
    assert page.locator("#mildest .overlay:visible").count() == 4
    page.uncheck("#mildest .key input")
    assert page.locator("#mildest .overlay:visible").count() == 0


def test_a_finding_with_only_a_kind_has_an_ordinary_card(campaign, open_report):
    campaign(Explanation("lost", 2))
    page = open_report()
    card = page.locator("article").first.inner_text()
    assert card.startswith("lost: dog")
    assert "tags cat, dog" in card
    assert not set(card) & set('[{"')
    assert page.locator(".key, .overlay").count() == 0


def test_the_terminal_and_a_notebook_show_the_kind_and_the_box(campaign, cli):
    summary = campaign(vanished())
    finding = next(summary.corpus.findings())
    assert "2 vanished" in cli("status", "c").out
    header, row, _ = map(str.split, cli("findings", "c").out.splitlines())
    assert (header[3:5], row[3:5]) == (["kind", "class"], ["vanished", "cat"])
    lines = cli("show", "c", finding.id).out.splitlines()
    assert "vanished: cat" in lines[1]
    assert "180, 40, 260, 110" in lines[2]
    # The green rectangle is the only bright part, and the frame goes right around it.
    inside = [line.split("O")[1] for line in lines if line.count("O") in (2, 4)]
    assert len(inside) > 2
    assert all(part[1:-1].strip() == part[1:-1] != "" for part in inside)
    console = PlainConsole(file=io.StringIO(), force_terminal=True, color_system="truecolor")
    console.no_color = False
    console.print(fuzzcore.show("c", finding.id))
    assert "2;255;225;0" in console.file.getvalue()
    for each in (finding, fuzzcore.show("c", finding.id)):
        html = BeautifulSoup(each._repr_html_(), "html.parser")
        assert len(html.select("[data-role=subject], [data-role=expected]")) == 2
        assert "vanished: cat" in html.text
        assert "vector" not in html.text
    assert "180, 40, 260, 110" in copy.deepcopy(finding)._repr_html_()
    script = (
        "import fuzzcore, sys; fuzzcore.write_report('c'); fuzzcore.open('c')._repr_html_();"
        f"str(fuzzcore.show('c', '{finding.id}')); sys.exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_class_names_stay_text(campaign, open_report, cli):
    finding = next(campaign(replace(vanished(label=3), kind="<b>\x1b]0;")).corpus.findings())
    page = open_report()
    assert page.locator("img[onerror], h3 b").count() == 0
    assert page.locator("[data-role=subject] title").first.text_content().startswith("</text>")
    assert not BeautifulSoup(finding._repr_html_(), "html.parser").select("img[onerror]")
    for command in (("show", "c", finding.id), ("findings", "c"), ("status", "c")):
        assert "\x1b" not in cli(*command).out


def test_the_page_keeps_to_its_size(campaign, monkeypatch):
    monkeypatch.setattr(gallery, "_MOST_BYTES", 100_000)
    campaign(vanished(), seeds=8)
    assert fuzzcore.write_report("c") < 130_000


def rewritten(explanation):
    """Copy the corpus "c" to "odd", with another explanation for its first finding."""
    with snapshot(Path("c")) as records:
        state = require_undamaged(records)
        examples = {each.key: each.example(records, state.header) for each in state.findings}
    state.findings[0] = replace(state.findings[0], explanation=explanation)
    create(Path("odd"), state.records(lambda each: examples[each.key]))
    return state.findings[0].id


ODD_BOXES = [
    Box(corners, label, "found", score, is_subject)
    for corners in ([-1e308, -1e308, 1e308, 1e308], [90, 90, 10, 10], [5, 5, 5, 5], [1e9] * 4)
    for label, score, is_subject in ((10**30, 1e300, True), (-7, -1.0, False))
]
ODD_MASK = Overlay.of_mask(np.arange(-30_000, 30_000).reshape(SIZE))
ODD = {
    "boxes": Explanation("odd", 10**30, [-1e308, 0, 1e308, 0], *[Overlay(ODD_BOXES)] * 3),
    "classes": Explanation("odd", 10**30, [0, 0, 1e308, 9], ODD_MASK, ODD_MASK, cat_at(*PLACE)),
    "no class": Explanation("", None, None, Overlay.of_mask(np.full(SIZE, -1)), None, Overlay()),
    "bad text": Explanation("odd", 1, PLACE, Overlay(mask="é!"), cat_at(*PLACE), Overlay(mask="")),
    "bad size": Explanation("odd", 1, area=Overlay.of_mask(np.zeros((300, 300)))),
}


@pytest.mark.parametrize("name", ODD)
def test_an_odd_explanation_crashes_nothing_and_check_finds_a_bad_mask(campaign, cli, name):
    campaign(vanished())
    finding = rewritten(ODD[name])
    results = [
        cli(*each) for each in (("report", "odd"), ("findings", "odd"), ("show", "odd", finding))
    ]
    assert [each.code for each in results] == [0, 0, 0]
    is_bad = name.startswith("bad")
    for text in (
        Path("report.html").read_text(),
        results[2].out,
        fuzzcore.open("odd")._repr_html_(),
    ):
        assert ("a mask cannot be read" in text) == is_bad
    checked = fuzzcore.check("odd", salvage="saved")
    assert [finding in each for each in checked.damage] == [True] * is_bad
    assert checked.salvaged["findings"] == 2 - is_bad
    assert fuzzcore.check("saved").whole


def test_a_box_without_four_numbers_is_damage(campaign, refused):
    campaign(vanished())
    explanation = vanished()
    object.__setattr__(explanation, "box", [1.0, 2.0])
    rewritten(explanation)
    refused(["report", "odd"], "damaged")
    assert not fuzzcore.check("odd").whole


def test_a_task_cannot_store_a_mask_of_the_wrong_size(campaign):
    with pytest.raises(fuzzcore.RunError, match="mask of the wrong size"):
        campaign(Explanation("odd", predicted=Overlay.of_mask(np.zeros((4, 4)))))
