"""The task `segmentation`: what it reads, what it refuses, and what counts as a finding."""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.metrics import jaccard_score
from torch.nn.functional import avg_pool2d, interpolate, max_pool2d, pad

import fuzzcore
from fuzzcore.corpus.state import CorpusState
from fuzzcore.corpus.storage.access import snapshot
from fuzzcore.testing import check_task
from support import LENET, SEEDS, onnx_scores, raw_records
from support_segmenters import (
    ByColour,
    assert_clear_change,
    logits_of,
    painted,
    scenes,
    write_scenes,
)

X, Y = scenes()
BINARY = (Y == 1).astype(np.uint8)
DARKER = "brightness:low=-0.6,high=0"
WIDE_BALL = {"norm": "linf", "radius": 0.45}


def run(model=None, seeds=(X, Y), corpus="c", **settings):
    settings = {"task": "segmentation", "rng": 1, "threads": 1} | settings
    return fuzzcore.run(model or ByColour(), seeds, corpus=corpus, **settings)


def score(model, seeds=(X, Y), **settings):
    settings = {"task": "segmentation", "mutator": DARKER, "levels": 1} | settings
    return fuzzcore.conditions(model, seeds, **settings)


def stored(corpus="c"):
    with snapshot(Path(corpus)) as records:
        return CorpusState.read(records)


def mean_iou(truth, predicted):
    return jaccard_score(truth[truth >= 0], predicted[truth >= 0], average="macro")


def floats(images):
    return images.transpose(0, 3, 1, 2) / np.float32(255)


def true_mask(finding):
    """Return a mutant's classes by its own colours, without any label. Blends have none."""
    gaps = np.abs(255 * finding.input.transpose(1, 2, 0) - painted(np.arange(4))[:, None, None])
    gaps = gaps.max(-1)
    return np.where(gaps.min(0) < 90, gaps.argmin(0), -1)


def object_logit(y):
    return y[:, 1:2]


FORMS = {
    "probabilities": (lambda y: y.softmax(1), Y),
    "channels last": (lambda y: y.permute(0, 2, 3, 1), Y),
    "torchvision": (lambda y: {"aux": -y, "out": y}, Y),
    "transformers": (lambda y: {"hidden": -y, "logits": y}, Y),
    "many classes": (lambda y: pad(y, (0, 0, 0, 0, 0, 146), value=-9.0), Y),
    "one logit": (object_logit, BINARY),
    "one probability": (lambda y: {"mask": y[:, 1].sigmoid()}, 255 * BINARY),
    "bare mask": (lambda y: y.argmax(1), Y),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_output_is_read_alike(form):
    after, labels = FORMS[form]
    truth, plain = (BINARY, True) if form.startswith("one") else (Y, False)
    result = score(ByColour(12, after), (X, labels), corpus="c")
    darker = np.rint((floats(X) - 0.6).clip(0) * 255) / 255
    for inputs, level in ((floats(X), result.clean), (darker, result.conditions["brightness"][0])):
        logits = logits_of(ByColour(12), inputs)
        predicted = 1 * (logits[:, 1] > 0) if plain else logits.argmax(1)
        assert level["score"] == pytest.approx(mean_iou(truth, predicted), abs=1e-6)
    assert (result.metric, result.clean["score"] < 1) == ("mIoU", True)
    assert {finding.kind for finding in fuzzcore.open("c").findings()} == {"shrank"}


def test_a_small_output_is_resized_and_the_threshold_and_output_are_followed():
    small = torch.from_numpy(logits_of(ByColour(after=lambda y: avg_pool2d(y, 4)), floats(X)))
    predicted = interpolate(small, (48, 48), mode="bilinear").argmax(1).numpy()
    result = score(ByColour(after=lambda y: (-y, avg_pool2d(y, 4))), output="1")
    assert result.clean["score"] == pytest.approx(mean_iou(Y, predicted))
    blurred = ByColour(after=lambda y: avg_pool2d(object_logit(y).sigmoid(), 5, 1, 2))
    predicted = 1 * (logits_of(blurred, floats(X))[:, 0] > 0.9)
    result = score(blurred, (X, BINARY), threshold=0.9)
    assert result.clean["score"] == pytest.approx(mean_iou(BINARY, predicted))


def test_an_output_that_only_later_shows_itself_to_be_logits_is_read_anew():
    def model(x):  # Its first answers lie from 0 to 1.
        return np.where(x[:, 0] > 0.5, 0.45, np.where(x[:, 2] > 0.5, -3.0, 0.45))

    images = painted(np.stack([np.zeros_like(Y[0])] * 2 + [Y[0]]))
    run(model, images, batch_size=1, mutator=DARKER, samples=3)
    assert (stored().table.labels[0] == 1).all()


@pytest.mark.parametrize(
    ("after", "labels", "settings", "phrase"),
    [
        (lambda y: y.sigmoid(), Y, {}, "do not add up to 1"),
        (lambda y: y.argmax(1).float(), Y, {}, "neither probabilities nor logits"),
        (lambda y: 255 * (y[:, 1] > 0), BINARY, {}, "the value 255"),
        (lambda y: y[:, :, 4:-4, 4:-4], Y, {}, "4x40x40 values"),
        (lambda y: y.mean((2, 3)), Y, {}, "height, width"),
        (lambda y: pad(y, (0, 0, 0, 0, 0, 44)), Y, {}, "channels=first"),
        (lambda y: (y, y), Y, {}, "--output"),
        (lambda y: y, Y, {"threshold": 0.5}, "4 channels"),
        (lambda y: y, Y[:, 1:], {}, "is 47x48, and the image is 48x48"),
        (lambda y: y, Y / 2, {}, "no class numbers"),
        (lambda y: y, Y + 1, {}, "first=1"),
        (lambda y: y, 255 * BINARY, {}, "only 0 and 255"),
        (lambda y: y, np.array([0, 2, 3, 1])[Y], {}, "--force"),
        (object_logit, 1 - BINARY, {}, "--force"),
        (object_logit, BINARY * np.array([1, 255] * 3)[:, None, None], {}, "--ignore 255"),
        (lambda y: pad(y, (0, 0, 0, 0, 0, 300), value=-9.0), Y, {}, "may be one of them"),
        (lambda y: y, Y, {"classes": "a,b,c"}, "names for 3"),
        (lambda y: y, Y, {"label": "none", "ignore": 7}, "the seeds have none"),
    ],
)
def test_what_is_ambiguous_or_does_not_fit_is_refused(after, labels, settings, phrase):
    labels = np.where(Y == 3, 255, Y) if phrase == "may be one of them" else labels
    with pytest.raises(fuzzcore.InputError) as error:
        run(ByColour(after=after), (X, labels), samples=1, **settings)
    assert phrase in f"{error.value.cause} {error.value.hint}"
    assert not Path("c").exists()


def test_other_tasks_refuse_ignore(refused):
    refused(
        ["run", LENET, SEEDS, "-o", "c", "--ignore", 255], "--ignore is for labels that are masks"
    )


@pytest.mark.parametrize(
    ("values", "settings", "form"),
    [
        ([0, 1, 2, 255], {}, {"values": [0, 1, 2, 3], "ignore": 255}),
        ([0, 1, 2, -100], {"ignore": -1}, {"values": [0, 1, 2, 3], "ignore": None}),
        ([0, 1, 2, 9], {"ignore": 9}, {"values": [0, 1, 2, 3], "ignore": 9}),
        ([1, 2, 3, 0], {"ignore": 0, "task": "segmentation:first=1"}, {"values": [1, 2, 3, 4]}),
    ],
)
def test_ignored_pixels_have_no_class(values, settings, form):
    run(seeds=(X, np.array(values)[Y]), mutator=DARKER, samples=1, **settings)
    np.testing.assert_array_equal(stored().table.labels, np.array([0, 1, 2, -1])[Y])
    assert form.items() <= stored().header.task.label_form.items()


def test_added_masks_are_read_as_the_first_were():
    run(seeds=(X, np.where(Y == 3, 9, Y)), ignore=9, mutator=DARKER, samples=1)
    x, y = scenes(2, seed=1)
    fuzzcore.add("c", (x, np.where(y == 3, 9, y)), model=ByColour())
    np.testing.assert_array_equal(stored().table.labels[6:], np.array([0, 1, 2, -1])[y])
    with pytest.raises(fuzzcore.InputError, match="the value 4"):
        fuzzcore.add("c", (x[:, ::-1], y[:, ::-1] + 1), model=ByColour())
    # Alone, masks of just 0 and 255 would be binary.
    run(seeds=(X, np.where(Y == 3, 255, Y)), corpus="d", mutator=DARKER, samples=1)
    fuzzcore.add("d", (x, np.where(y > 0, 255, 0)), model=ByColour())
    np.testing.assert_array_equal(stored("d").table.labels[6:], np.where(y > 0, -1, 0))


MIXED = [(40, 64), (60, 36), (45, 50)]
MOVES = [
    *(
        f"{name}border={border}"
        for name in ("translate:low=-40%,high=40%,", "scale:low=0.4,high=2.5,", "shear:", "rotate:")
        for border in ("black", "edge", "mirror")
    ),
    "rotate:low=-180,high=180,sampling=nearest",
    "reflect",
    "elastic",
    "occlude",
    "chain:of=translate:scale:shear:rotate:reflect:elastic:occlude,rule=deeptest",
]


@pytest.mark.parametrize(
    ("sizes", "labelled"), [([(40, 56)] * 3, True), (MIXED, True), (MIXED, False)]
)
def test_a_perfect_segmenter_gets_no_finding_under_any_move(sizes, labelled):
    given = write_scenes("a", sizes) | ({} if labelled else {"label": "none"})
    mutators = [f"{spec}{',' if ':' in spec else ':'}as=m{n}" for n, spec in enumerate(MOVES)]
    result = run(**given, mutator=mutators, coverage="none", samples=500, batch_size=8)
    assert all(each["samples"] for each in result.mutators.values())
    assert (result.failures, result.seeds, stored().table.full_labels) == (0, 3, None)
    areas = [int((mask != -1).sum()) for mask in stored().table.labels]
    assert areas == [height * width for height, width in sizes]


def test_a_blind_spot_gives_only_true_findings():
    model, given = ByColour(blind=14), write_scenes("a", [(40, 64), (60, 44), (45, 50)] * 2)
    moves = ["translate:low=-40%,high=40%", "rotate:low=-90,high=90", "reflect", "scale:high=2"]
    run(model, **given, task=None, mutator=moves, coverage="none", samples=400, batch_size=8)
    findings = list(fuzzcore.open("c").findings())
    assert len({finding.mutator for finding in findings}) >= 3
    for finding in findings:
        assert (finding.kind, finding.outcome // 2, finding.box[2] <= 14) == ("shrank", 1, True)
        assert_clear_change(finding, logits_of(model, finding.input[None])[0], true_mask(finding))


@pytest.mark.parametrize(
    ("rows", "columns", "number", "logit", "outcome"),
    [
        ((10, 40), (10, 20), 0, 8.5, 2),  # A third of the object is lost.
        ((10, 40), (10, 20), 0, 8.3, None),  # The same, but not by the margin.
        ((20, 28), (20, 28), 0, 20, None),  # It is less than a tenth.
        ((9, 41), (9, 41), 1, 20, None),  # Only the edge moves.
        ((10, 40), (40, 48), 1, 20, 3),
        ((50, 55), (20, 25), 2, 20, 5),  # A new class needs only the fewest pixels.
        ((50, 53), (20, 23), 2, 20, None),
        ((50, 54), (50, 54), 0, 20, 2),  # A small object is lost entirely.
        ((50, 54), (50, 52), 0, 20, None),
        ((60, 62), (0, 30), 0, 20, None),
        ((0, 2), (0, 64), 0, 20, 2),  # A large part that is all edge counts.
    ],
)
def test_only_a_clear_change_is_a_finding(rows, columns, number, logit, outcome):
    mask = np.zeros((64, 64), np.uint8)
    mask[10:40, 10:40] = mask[50:54, 50:54] = mask[1] = 1
    logits = 8 * np.eye(3, dtype=np.float32)[mask].transpose(2, 0, 1)
    changed = logits.copy()
    changed[number, slice(*rows), slice(*columns)] = logit

    def model(x):
        return np.where(x.max((1, 2, 3), keepdims=True) < 0.7, changed, logits)

    run(
        model, (painted(mask)[None], mask[None]), mutator="brightness:low=-0.4,high=-0.3", samples=1
    )
    assert [each.outcome for each in fuzzcore.open("c").findings()] == [outcome] * bool(outcome)


def test_errors_at_edges_pass_a_gate_and_other_errors_do_not():
    gate = {"mutator": "translate", "coverage": "none", "samples": 600, "fail_above": 0}
    bolder = ByColour(after=lambda y: torch.cat([y[:, :1], max_pool2d(y[:, 1:], 3, 1, 1)], 1))
    seeds = (X[:3], Y[:3])
    assert run(bolder, seeds, **gate).gate["passed"]
    blind = run(ByColour(blind=48), seeds, "d", **gate)
    assert (blind.findings, blind.gate["passed"]) == (0, False)
    assert "partly wrong" in blind.gate["reason"]


@pytest.mark.slow
def test_a_gate_on_a_ball_passes_only_where_scores_show_that_failures_are_far():
    gate = {"seeds": (X[:2], Y[:2]), "norm": "linf", "queries": 500, "fail_above": 0}
    assert run(radius=0.01, **gate).gate["passed"]
    near = run(corpus="near", black_box=True, **gate | {"norm": "l2", "radius": 1.5})
    assert (near.findings, near.gate["passed"]) == (0, False)
    bare = run(
        ByColour(after=lambda y: y.argmax(1)), corpus="bare", radius=0.01, **gate | {"queries": 60}
    )
    assert "only a class" in bare.gate["reason"]
    unsure = run(
        ByColour(after=lambda y: y / 100), corpus="unsure", **gate | WIDE_BALL | {"queries": 60}
    )
    assert (unsure.findings, unsure.gate["passed"]) == (0, False)


@pytest.mark.parametrize("form", ["probabilities", "many classes"])
def test_gradients_find_true_changes_that_minimize_brings_closer(form):
    model = ByColour(after=FORMS[form][0])
    assert run(model, (X[:1], Y[:1]), queries=40, radius=6, findings_per_seed=1).seeds_broken
    result = fuzzcore.minimize("c", model=model)
    assert result.after < 0.6 * result.before
    for finding in fuzzcore.open("c").findings():
        logits = logits_of(ByColour(), finding.input[None])[0]
        if finding.outcome < 8:
            assert_clear_change(finding, logits, Y[finding.seed_index].astype(int))


@pytest.mark.slow
def test_the_task_conforms():
    check_task("segmentation", model=ByColour(), seeds=(X, Y), samples=40, **WIDE_BALL)


def test_the_seed_table_stays_small():
    run(seeds=scenes(100), mutator=DARKER, samples=1)
    assert len(raw_records("c")[b"seeds"]) < 100 * 48 * 48 * 2 / 8
    assert fuzzcore.check("c").whole


@pytest.mark.slow
def test_findings_on_a_real_segmenter_hold_on_onnxruntime(data):
    model, coco = data / "detectors/selfie_segmentation.onnx", data / "coco"
    given = {"task": None, "label": coco / "person_masks", "size": 256, "max_seeds": 5}
    result = run(model, coco / "images", norm="linf", radius="2/255", queries=90, **given)
    assert result.seeds_broken >= 2
    for finding in fuzzcore.open("c").findings():
        mask = Image.open(coco / "person_masks" / f"{Path(finding.seed_name).stem}.png")
        truth = np.array(mask.resize((256, 256), Image.NEAREST), int)
        inputs = np.stack([finding.seed, finding.input]).transpose(0, 2, 3, 1)
        before, after = onnx_scores(model, inputs)[..., 0].clip(1e-7, 1 - 1e-7)
        logits = np.log([1 - after, after])
        assert_clear_change(finding, logits, truth, (before > 0.5) == truth, edge=2, pixels=66)
