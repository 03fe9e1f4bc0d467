"""The task detection: its rule, its reading of outputs and labels, and its score."""

import contextlib
import io

import cv2
import numpy as np
import pytest
import torch
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import fuzzcore
from fuzzcore_plugins.tasks.detection import boxes, candidates, layout, precision
from fuzzcore_plugins.tasks.detection.layout import Role

SIZE = 64
CAT, DOG, NOTHING = [8, 8, 24, 28], [36, 30, 60, 56], [40, 4, 56, 20]
TRUTH = {"boxes": [CAT, DOG], "labels": [0, 1]}
RIGHT = [(CAT, 0, 0.9), (DOG, 1, 0.9)]


def images(count=2):
    """Return seeds whose first pixel is 0, and that differ in the rest."""
    levels = np.random.default_rng(0).integers(100, 150, (count, 3, SIZE, SIZE), np.uint8)
    levels[:, 0, 0, 0] = 0
    return levels


def scripted(before, after, form="after"):
    """Return a detector that gives `before` for a seed, and `after` once it is brightened."""

    def detect(batch):
        rows = [after if image[0, 0, 0] else before for image in batch]
        if form == "after":
            keys = "boxes", "labels", "scores"
            return [{k: [each[n] for each in row] for n, k in enumerate(keys)} for row in rows]
        corners, scores = np.zeros((len(rows), 8, 4)), np.zeros((len(rows), 8, 3))
        for row, found in enumerate(rows):
            for place, (box, number, score) in enumerate(found):
                corners[row, place], scores[row, place, number] = box, score
        return {"boxes": corners, "scores": scores}

    return detect


def fuzz(model, truth=TRUTH, **settings):
    seeds = images() if truth is None else (images(), [truth] * 2)
    usual = {"task": "detection", "mutator": "brightness:low=0.1,high=0.2", "samples": 8, "rng": 1}
    return fuzzcore.run(model, seeds, corpus="c", threads=1, **usual | settings)


def failures(before, after, form="after", **settings):
    fuzz(scripted(before, after, form), **settings)
    return {(each.kind, each.box) for each in fuzzcore.open("c").findings()}


@pytest.mark.parametrize("form", ["before", "after"])
@pytest.mark.parametrize("truth", [TRUTH, None])
@pytest.mark.parametrize(
    ("after", "expected"),
    [
        (RIGHT, None),
        ([(CAT, 0, 0.41), RIGHT[1]], None),
        ([(CAT, 0, 0.39), RIGHT[1]], ("vanished", CAT)),
        (RIGHT[:1], ("vanished", DOG)),
        ([(CAT, 2, 0.9), RIGHT[1]], ("relabelled", CAT)),
        ([([14, 8, 30, 28], 0, 0.9), RIGHT[1]], None),  # Its IoU is 0.45.
        ([([17, 8, 33, 28], 0, 0.9), RIGHT[1]], ("moved", CAT)),
        ([*RIGHT, (NOTHING, 2, 0.59)], None),
        ([*RIGHT, (NOTHING, 2, 0.61)], ("appeared", NOTHING)),
        ([*RIGHT, ([40, 34, 50, 44], 1, 0.9)], None),  # It is a part of the dog.
    ],
)
def test_only_a_clear_change_is_a_finding(after, expected, truth, form):
    assert failures(RIGHT, after, form, truth=truth) == (
        {(expected[0], tuple(expected[1]))} if expected else set()
    )


@pytest.mark.parametrize(("truth", "is_found"), [(TRUTH, True), (None, False)])
def test_without_labels_only_a_confident_answer_must_stay(truth, is_found):
    assert bool(failures([(CAT, 0, 0.55), RIGHT[1]], RIGHT[1:], "before", truth=truth)) == is_found


@pytest.mark.parametrize(("weak", "is_found"), [([], False), ([(NOTHING, 2, 0.1)], True)])
def test_a_model_that_drops_weak_boxes_may_have_lost_only_a_hundredth(weak, is_found):
    assert bool(failures([(CAT, 0, 0.51), RIGHT[1], *weak], RIGHT[1:])) == is_found


def test_what_the_model_gets_wrong_on_the_seed_is_no_finding_but_holds_a_gate_back():
    before = [RIGHT[0], (NOTHING, 2, 0.8)]
    totals = fuzz(scripted(before, [RIGHT[0], (NOTHING, 2, 0.99)]), samples=400)
    assert (totals.findings, totals.seeds, totals.doubts["partly_wrong"]) == (0, 2, 2)


@pytest.mark.parametrize("flag", ["iscrowd", "difficult"])
@pytest.mark.parametrize("answers", [(RIGHT, RIGHT[:1]), (RIGHT[:1], RIGHT)])
def test_a_crowd_or_a_difficult_object_may_come_and_go(flag, answers):
    totals = fuzz(scripted(*answers), TRUTH | {flag: [0, 1]})
    assert (totals.findings, totals.doubts["partly_wrong"]) == (0, 0)


def test_a_box_that_nms_drops_has_not_appeared():
    """The weak box is far from the label, but a better box overlaps both."""
    truth, found = {"boxes": [[0, 0, 30, 30]], "labels": [0]}, ([9, 0, 39, 30], 0, 0.9)
    assert not failures([found], [found, ([19, 0, 49, 30], 1, 0.8)], "before", truth=truth)


def test_another_threshold_moves_the_band():
    before = [(CAT, 0, 0.3), (DOG, 1, 0.3)]
    assert failures(before, [(CAT, 0, 0.2), (DOG, 1, 0.17)], "before", threshold=0.25) == {
        ("vanished", tuple(DOG))
    }


@pytest.mark.parametrize("numbers", [(0, 1), (1, 2), (17, 40)])
def test_the_models_numbers_for_the_categories_are_found(numbers):
    """Models count the categories from 0 or from 1, or use their ids."""

    class Labelled(fuzzcore.Reader):
        form = ""

        def accepts(self, source):
            return source == "pets:"

        def read(self, source, options):
            y = np.array([TRUTH | {"labels": [17, 40]}] * 2)
            form = {"format": "coco", "categories": [[17, "cat"], [40, "dog"]]}
            return fuzzcore.SeedData(images(), y, label_form=form)

    class Plugin:
        @fuzzcore.hookimpl
        def fuzzcore_readers(self):
            return {"pets": Labelled()}

    before = [(CAT, numbers[0], 0.9), (DOG, numbers[1], 0.9)]
    settings = {"mutator": "brightness:low=0.1,high=0.2", "samples": 8, "plugin": Plugin()}
    totals = fuzzcore.run(scripted(before, before[:1]), "pets:", corpus="c", rng=1, **settings)
    assert totals.doubts["partly_wrong"] == 0
    symptoms = {each.symptom for each in fuzzcore.open("c").findings()}
    assert symptoms == {f"object 2, of class {numbers[1]} (dog), vanishes"}


@pytest.mark.parametrize(
    ("found", "phrase"),
    [
        ([(CAT, 1, 0.9), (DOG, 0, 0.9)], "numbered its classes in another way"),
        ([(NOTHING, 0, 0.9)], "finds none of the 4 labelled objects"),
        ([(CAT, 0, 3.2)], "no probabilities"),
        ([([0.1, 0.1, 0.4, 0.4], 0, 0.9)], "shares of the image"),
        ([([36, 30, 24, 26], 1, 0.9)], "a width and a height"),
        ([(CAT, "cat", 0.9)], "no arrays of numbers"),
        ([(CAT, 0.5, 0.9)], "no class numbers"),
    ],
)
def test_a_detector_that_is_wrongly_wired_is_refused(found, phrase):
    with pytest.raises(fuzzcore.InputError, match=phrase):
        fuzz(scripted(found, found))


@pytest.mark.parametrize(
    ("truth", "phrase"),
    [
        ({"boxes": [[30, 30, 10, 10]], "labels": [0]}, "does not lie in that image"),
        ({"boxes": [[200, 10, 300, 30]], "labels": [0]}, "does not lie in that image"),
        ({"boxes": [[0.1, 0.1, 0.4, 0.4]], "labels": [0]}, "finds none"),
        ({"boxes": [CAT], "labels": [0, 1]}, "four numbers and a class"),
        (TRUTH | {"size": (128, 64)}, "was made for 128x64"),
        ({"boxes": [CAT] * 201, "labels": [0] * 201}, "objects=402"),
    ],
)
def test_labels_that_do_not_fit_are_refused(truth, phrase):
    with pytest.raises(fuzzcore.InputError, match=phrase):
        fuzz(scripted(RIGHT, RIGHT), truth)


def test_scores_that_never_change_cannot_pass_a_gate_on_the_ball():
    totals = fuzz(scripted(RIGHT, RIGHT), mutator=None, samples=400)
    assert (totals.findings, totals.doubts["label_only"]) == (0, 2)


@pytest.mark.parametrize(("on_mutant", "fixed"), [(0.1, 0), (0.55, 2)])
def test_a_finding_is_not_fixed_by_a_model_that_is_unsure_of_its_object_on_the_seed(
    on_mutant, fixed
):
    fuzz(scripted(RIGHT, RIGHT[1:], "before"), None)
    before, after = ([(CAT, 0, score), RIGHT[1]] for score in (0.55, on_mutant))
    new = {"model": scripted(before, after, "before"), "new_model": True, "samples": 8}
    assert fuzzcore.resume("c", **new).fixed == fixed


def gate_of(before, after, truth):
    """Return the totals for two seeds. The second is padded, and lacks the dog."""
    seeds = [Image.fromarray(each.transpose(1, 2, 0)) for each in images()]
    seeds[1] = seeds[1].crop((0, 0, SIZE, SIZE - 1))
    model = scripted(before, after, "before")

    def detect(batch):
        output = model(batch)
        output["scores"][(batch[:, :, -1] == np.float32(114 / 255)).all((1, 2)), 1] = 0
        return output

    seeds = (seeds, [TRUTH, {"boxes": [CAT], "labels": [0]}]) if truth else seeds
    settings = {"mutator": "brightness:low=0.1,high=0.2", "samples": 300, "fail_above": 0}
    return fuzzcore.run(detect, seeds, task="detection", rng=1, **settings)


@pytest.mark.parametrize("truth", [True, False])
@pytest.mark.parametrize(
    ("before", "after", "passes"),
    [(0.9, 0.55, True), (0.9, 0.45, False), (0.55, 0.55, False), (0.55, 0.45, False)],
)
def test_a_gate_needs_sure_answers_that_keep_their_side(before, after, passes, truth):
    totals = gate_of(*([(CAT, 0, score), (DOG, 1, score)] for score in (before, after)), truth)
    assert (totals.findings, totals.gate["passed"]) == (0, passes)


def test_a_detector_that_finds_nothing_in_padded_seeds_passes_no_gate():
    assert "dead model" in gate_of([], [], False).gate["reason"]


def test_missing_the_object_on_an_unlabelled_seed_too_is_no_fix():
    fuzz(scripted(RIGHT, RIGHT[1:]), None)
    results = (fuzzcore.replay("c", model=scripted(each, each)) for each in (RIGHT[1:], RIGHT))
    assert [each.still_failing for each in results] == [2, 0]


def test_a_score_of_nan_is_a_finding():
    fuzz(scripted(RIGHT, [(CAT, 0, np.nan), RIGHT[1]]))
    assert {"NaN" in each.symptom for each in fuzzcore.open("c").findings()} == {True}


def test_detections_beyond_the_room_for_them_give_no_false_finding():
    many = [([4 * n, 0, 4 * n + 3, 3], 0, 0.9 - n / 100) for n in range(12)]
    swapped = [(box, 0, 0.7 + n / 100) for n, (box, *_) in enumerate(many)]
    assert not failures(many, swapped, truth=None, task="detection:objects=4")


def random_boxes(rng, count):
    corners = rng.uniform(0, 60, (count, 2))
    return np.c_[corners, corners + rng.uniform(10, 40, (count, 2))].astype(np.float32)


def test_nms_keeps_what_opencv_keeps():
    rng = np.random.default_rng(0)
    corners, classes = random_boxes(rng, 600).reshape(6, 100, 4), rng.integers(3, size=(6, 100))
    kept = boxes.survivors(torch.tensor(corners), torch.tensor(classes), 0.45)
    for row, own in enumerate(corners):
        sized, scores = np.c_[own[:, :2], own[:, 2:] - own[:, :2]], np.linspace(0.9, 0.1, 100)
        expected = cv2.dnn.NMSBoxesBatched(sized.tolist(), scores, classes[row], 0, 0.45)
        assert kept[row].nonzero()[:, 0].tolist() == sorted(expected)


@pytest.mark.parametrize("seed", range(3))
def test_the_map_is_that_of_pycocotools(seed):
    rng, statistics, annotations, results = np.random.default_rng(seed), [], [], []

    def record(image, box, number):
        x, y, width, height = map(float, (*box[:2], *box[2:] - box[:2]))
        return {"image_id": image, "category_id": int(number), "bbox": [x, y, width, height]}

    for image in range(12):
        truths, classes = random_boxes(rng, 8), rng.integers(4, size=8)
        is_crowd, copied = rng.random(8) < 0.15, rng.integers(8, size=20)
        corners = truths[copied] + rng.normal(0, 2, (20, 4)).astype(np.float32)
        guesses = np.where(rng.random(20) < 0.8, classes[copied], rng.integers(5, size=20))
        logits = -np.sort(rng.normal(size=20))
        found = torch.tensor(np.c_[corners, logits, guesses], dtype=torch.float32)
        roles = torch.tensor(np.where(is_crowd, Role.CROWD, Role.TESTED))
        slots = layout.slots_of(torch.tensor(truths), torch.tensor(classes), roles)
        statistics.append(
            precision.image_statistics(found, slots, torch.tensor([0, 0, 100, 100.0]))
        )
        for box, number, flag in zip(truths, classes, is_crowd, strict=True):
            more = {"id": len(annotations) + 1, "iscrowd": int(flag), "area": 1}
            annotations.append(record(image, box, number) | more)
        rows = zip(corners, guesses, found[:, candidates.LOGIT].tolist(), strict=True)
        results += [record(image, box, number) | {"score": score} for box, number, score in rows]
    with contextlib.redirect_stdout(io.StringIO()):
        truth = COCO()
        truth.dataset = {"info": {}, "annotations": annotations}
        truth.dataset |= {k: [{"id": n} for n in range(12)] for k in ("images", "categories")}
        truth.createIndex()
        evaluation = COCOeval(truth, truth.loadRes(results), "bbox")
        evaluation.evaluate(), evaluation.accumulate(), evaluation.summarize()
    assert 0.1 < evaluation.stats[0] < 0.6
    assert precision.mean_average_precision(torch.stack(statistics)) == pytest.approx(
        evaluation.stats[0], abs=1e-6
    )


def test_the_box_of_any_rotated_shape_fits_its_moved_label():
    rng, canvas = np.random.default_rng(0), torch.tensor([0, 0, 200, 200.0])
    for angle in range(5, 180, 5):
        points = torch.tensor(rng.uniform(70, 130, (3, 2)), dtype=torch.float32)
        matrix = torch.tensor(cv2.getRotationMatrix2D((100, 100), angle, 1), dtype=torch.float32)
        turned = points @ matrix[:, :2].T + matrix[:, 2]
        before, after = (torch.cat(each.aminmax(dim=0)) for each in (points, turned))
        labels = torch.zeros(1, 4, layout.COLUMNS)
        labels[0, 0] = layout.slots_of(before, torch.tensor(0), torch.tensor(Role.TESTED))
        extent = layout.extents(layout.moved(labels, matrix[None], canvas)[0, 0])
        assert extent.ious(after) == pytest.approx(1)
        assert extent.ious(after + 80) < 0.1
