"""Every command on a detector, and campaigns on real ones."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import fuzzcore
from benchmarks.support.detectors import fastestdet, is_confirmed, yolox
from fuzzcore.testing import check_task
from support import finish, process, write

#: The box of each colour is that of its bright pixels, and its score rises with their brightness.
MODEL = """
import torch

class Colours(torch.nn.Module):
    def __init__(self, level=0.6, slope=40.0):
        super().__init__()
        self.level, self.slope = torch.nn.Parameter(torch.tensor(level)), slope

    def forward(self, images):
        is_on = (images > 0.4) & (images != 114 / 255)
        columns, rows = is_on.any(2).byte(), is_on.any(3).byte()
        ends = [each.shape[2] - each.flip(2).argmax(2) for each in (columns, rows)]
        boxes = torch.stack([columns.argmax(2), rows.argmax(2), *ends], 2)
        brightness = (images * is_on).sum((2, 3)) / is_on.sum((2, 3)).clamp(min=1)
        scores = (self.slope * (brightness - self.level)).sigmoid()
        return {"boxes": boxes.float(), "scores": torch.diag_embed(scores)}

weak, strong, blind = Colours(), Colours(0.1, 10), Colours(0.9)
"""
BALL = "--norm", "linf", "--radius", "24/255", "--rng", 1, "--threads", 1


def save_scenes(folder, count, start=0):
    """Save images in two proportions, with a box of two of the colours each, and YOLO labels."""
    for part in ("images", "labels"):
        Path(folder, part).mkdir(parents=True)
    write(f"{folder}/labels/classes.txt", "red\ngreen\nblue\n")
    for number in range(start, start + count):
        rng, (height, width) = np.random.default_rng(number), [(40, 48), (48, 40)][number % 2]
        image, lines = rng.integers(0, 40, (height, width, 3), np.uint8), []
        for place, colour in enumerate(rng.permutation(3)[:2]):
            x, y, side = 4 + 20 * place, int(rng.integers(4, 22)), 12
            image[y : y + side, x : x + side, colour] = 165
            sizes = (x + side / 2) / width, (y + side / 2) / height, side / width, side / height
            lines.append(" ".join(map(str, (colour, *sizes))))
        Image.fromarray(image).save(f"{folder}/images/{number}.png")
        write(f"{folder}/labels/{number}.txt", "\n".join(lines))


@pytest.fixture
def run(cli):
    """Return a function that runs a command on one of the models, with six labelled scenes."""
    write("model.py", MODEL)
    save_scenes(".", 6)

    def call(name, *more, command="run"):
        return cli(command, f"model.py:{name}", "images", "--label", "labels", *more)

    return call


@pytest.mark.parametrize("access", [(), ("--black-box",)])
def test_each_object_gets_a_finding_that_survives_triage(run, cli, access):
    assert run("weak", "-o", "c", *BALL, "--queries", 700, *access).code == 0
    assert cli("minimize", "c", "--queries", 300).code == 0
    findings = list(fuzzcore.open("c").findings())
    assert len({(each.seed_index, each.box) for each in findings if each.kind == "vanished"}) == 12
    for finding in findings:
        is_padding = (finding.seed == np.float32(114 / 255)).all(0)
        assert is_padding.sum() == 8 * 48
        assert (finding.input[:, is_padding] == finding.seed[:, is_padding]).all()
        x1, y1, x2, y2 = map(round, finding.box)
        before, after = (
            image[:, y1:y2, x1:x2].mean((1, 2)) for image in (finding.seed, finding.input)
        )
        assert before.max() > 0.64
        assert after.max() < 0.59
    assert json.loads(cli("replay", "c", "--json").out)["still_failing"] == len(findings)
    assert cli("replay", "c", "--model", "model.py:strong", "--json").json["still_failing"] == 0
    assert cli("check", "c").code == cli("show", "c", findings[0].id).code == 0


def test_a_gate_passes_only_a_detector_that_is_right_and_robust(run):
    gate = "--mutator", "brightness:low=-0.1,high=0", "--queries", 600, "--fail-above", 0.1
    codes = {
        name: run(name, "-o", name, "--rng", 1, *gate).code for name in ("strong", "weak", "blind")
    }
    assert codes == {"strong": 0, "weak": 1, "blind": 2}


def test_conditions_give_the_map_and_gate_on_it(run):
    flags = "--mutator", "reflect", "--mutator", "brightness:low=-0.2,high=0", "--levels", 2
    result = run("weak", *flags, "--fail-below", 0.5, "--rng", 1, "--json", command="conditions")
    scores = json.loads(result.out)
    assert (result.code, scores["clean"]["score"]) == (1, 1)
    lowest = {n: min(e["score"] for e in c) for n, c in scores["conditions"].items()}
    assert lowest == {"reflect": 1, "brightness": 0}


def test_seeds_are_added_and_campaigns_merged_and_moved_to_a_new_model(run, cli):
    save_scenes("more", 2, start=7)
    for corpus in ("a", "b"):
        assert run("weak", "-o", corpus, *BALL, "--queries", 200).code == 0
    assert cli("add", "a", "more/images", "--label", "more/labels").code == 0
    assert cli("resume", "a", "--queries", 400, "--json").json["seeds_broken"] == 8
    assert cli("merge", "a", "b", "-o", "both").code == 0
    new = "--model", "model.py:strong", "--new-model", "--queries", 200, "--json"
    assert cli("resume", "a", *new).json["findings"] == 0


@pytest.mark.parametrize("command", ["verify", "rank", "adequacy"])
def test_what_needs_classes_is_refused_at_once(run, command):
    result = run(
        "weak", *(("-o", "c", "--radius", "1/255") if command == "verify" else ()), command=command
    )
    assert result.code == 2
    assert "detection" in result.err


def test_the_task_keeps_its_contract(run):
    check_task("detection", model="model.py:weak", seeds="images", label="labels")


@pytest.mark.slow
def test_workers_find_the_objects_too(run):
    flags = "--label", "labels", "-o", "c", *BALL, "--queries", 1500, "--workers", 2, "--json"
    with process("run", "model.py:weak", "images", *flags) as child:
        result = finish(child)
    assert json.loads(result.out)["seeds_broken"] == 6
    assert {each.kind for each in fuzzcore.open("c").findings()} == {"vanished"}


def photos(data, **settings):
    return {"seeds": data / "coco/images", "label": str(data / "coco/instances.json")} | settings


@pytest.mark.slow
def test_yolox_has_its_published_map_and_loses_objects(data):
    model = {"model": data / "detectors/yolox_nano.onnx", "head": "yolox", "rng": 1}
    scores = fuzzcore.conditions(**photos(data, **model), mutator="reflect")
    assert scores.clean["score"] == pytest.approx(0.3211, abs=0.005)
    ball = {"norm": "linf", "radius": "2/255", "queries": 120, "max_seeds": 6}
    fuzzcore.run(corpus="c", **photos(data, **model, **ball))
    findings, detector = list(fuzzcore.open("c").findings()), yolox(model["model"])
    assert sum(each.kind == "vanished" for each in findings) >= 5
    assert all(is_confirmed(detector, each) for each in findings)


@pytest.mark.slow
def test_fastestdet_is_fuzzed_through_a_function(data):
    detector = fastestdet(data / "detectors/fastestdet.onnx")
    fuzzcore.run(detector, corpus="c", **photos(data, size=352, queries=400, rng=1))
    findings = list(fuzzcore.open("c").findings())
    assert len(findings) >= 10
    assert all(is_confirmed(detector, each) for each in findings)
