"""The task `multilabel`: its labels, its rule, and the whole product on a trained tagger."""

import csv
import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import fuzzcore
from fuzzcore.testing import check_task
from support import digits, seeds_from, write

NAMES = ["cat", "dog", "traffic light"]
RNG = np.random.default_rng(0)
#: Tag n is on if value n is above 0.5. Those values are 0.2 from that, or more.
X = RNG.uniform(0.1, 0.9, (60, 6)).astype(np.float32)
Y = RNG.integers(0, 2, (60, 3))
X[:, :3] = np.where(Y, 1, -1) * RNG.uniform(0.2, 0.4, Y.shape) + 0.5
LISTS = [[name for name, has in zip(NAMES, row, strict=True) if has] for row in Y]
SAFE = {"norm": "linf", "radius": 0.1, "rng": 1}
BREAKING = {"norm": "linf", "radius": 0.5, "queries": 1000, "rng": 1}
CLEAR = math.log(0.6 / 0.4)


def tagger(scale=10.0, shift=(0, 0, 0), sigmoid=False):
    layer = nn.Linear(6, 3)
    layer.weight.data = scale * torch.eye(3, 6)
    layer.bias.data = torch.tensor(shift) - scale / 2
    return nn.Sequential(layer, *[nn.Sigmoid()] * sigmoid)


def table(name, **labels):
    columns = {f"v{n}": X[:, n].tolist() for n in range(6)} | labels
    with Path(name).open("w", newline="") as file:
        csv.writer(file).writerows([list(columns), *zip(*columns.values(), strict=True)])
    return name


def findings(corpus="c"):
    found = list(fuzzcore.open(corpus).findings())
    assert found
    return found


def assert_real(finding, logits, seed_logits, truth, levels=0.0):
    """Check a finding against logits that were computed outside fuzzcore."""
    name, is_lost = finding.symptom.partition(" the tag ")[2], finding.kind == "lost"
    tag = NAMES.index(name) if name in NAMES else int(name)
    now, before = ((each - levels)[tag] for each in (logits, seed_logits))
    assert truth[tag] == is_lost == (before > 0)
    assert now < -CLEAR if is_lost else now > CLEAR


# Labels


@pytest.mark.parametrize(
    "cell",
    [
        *(mark.join for mark in (";", "|", ",", ", ", " ; ")),
        lambda tags: " ".join(tag.replace(" ", "_") for tag in tags),
        lambda tags: ";".join(tags).upper(),
        lambda tags: ",".join(str(NAMES.index(tag)) for tag in tags),
        lambda tags: str([NAMES.index(tag) for tag in tags]),
        lambda tags: str(np.array(tags)),
        lambda tags: str(set(tags)),
        lambda tags: str(np.isin(NAMES, tags) * 1.0),
        str,
        json.dumps,
    ],
)
def test_a_cell_lists_tags(cell):
    source = table("s.csv", tags=list(map(cell, LISTS)))
    read = seeds_from(source, task="multilabel", label="tags", classes=NAMES)
    assert np.array_equal(read.labels, Y)


@pytest.mark.parametrize(
    "source",
    [
        (X, Y),
        (X, Y.astype(bool)),
        (X, torch.tensor(Y).float()),
        (X, LISTS),
        (X, list(map(set, LISTS))),
        (X, [np.flatnonzero(row).tolist() for row in Y]),
        (X, list(map(";".join, LISTS))),
        list(zip(X, LISTS, strict=True)),
    ],
)
def test_tags_are_recognised(source):
    read = seeds_from(source, classes=NAMES)
    assert read.task == "multilabel"
    assert np.array_equal(read.labels, Y)


def test_labels_that_were_classes_stay_classes():
    assert seeds_from((X, np.eye(3)[Y.sum(1) % 3])).task == "classification"
    assert seeds_from((X, ["cat;dog", "cat"] * 30)).task == "classification"
    names = ["hot", "dog", "hot dog"]
    assert seeds_from((X, ["hot dog", "dog"] * 30), classes=names).task == "classification"


def test_columns_are_matched_by_their_titles():
    source = table("s.csv", Dog=Y[:, 1], traffic_light=Y[:, 2], cat=Y[:, 0])
    label = "dog,traffic light,cat"
    assert np.array_equal(seeds_from(source, label=label, classes=NAMES).labels, Y)
    assert seeds_from(source, label=label).classes.names == ["Dog", "traffic_light", "cat"]
    with pytest.raises(fuzzcore.InputError, match=r"(?s)another order.*cat as its output 0"):
        fuzzcore.run(tagger(), source, label=label, corpus="c", **BREAKING)


@pytest.mark.parametrize(
    ("labels", "settings", "message"),
    [
        (LISTS, {}, "nothing says which"),
        (LISTS, {"classes": ["cat", "dogs", "traffic light"]}, "Did you mean 'dogs'"),
        (LISTS, {"classes": [*NAMES, "bird"]}, "4 names, and the model 3"),
        (["1 3"] * 60, {"classes": NAMES}, "the tag 3"),
        (Y[:, :2], {}, "2 tags, and the model 3"),
        (2 * Y - 1, {}, "neither 0 nor 1"),
        (1 - Y, {}, "no better than chance"),
        (Y, {"task": "multilabel:returns=probabilities"}, "are no probabilities"),
        (Y, {"threshold": 0}, "is a probability"),
        (Y, {"threshold": "0.5,0.5"}, "2 values, and the model 3"),
        (Y[:, 0], {"threshold": [0.5, 0.5], "task": "classification"}, "Give one value"),
        (Y, {"mean": 0.65, "std": 0.5}, "--mean 0 --std 1: then its F1"),
    ],
)
def test_what_does_not_fit_is_refused(labels, settings, message):
    with pytest.raises(fuzzcore.InputError, match=message):
        fuzzcore.run(tagger(), (X, labels), **{"task": "multilabel", **BREAKING, **settings})


# The rule


@pytest.mark.parametrize("sigmoid", [False, True])
def test_each_tag_has_its_threshold_which_is_a_probability(sigmoid):
    thresholds = torch.tensor([0.2, 0.5, 0.8])
    model = tagger(sigmoid=sigmoid)
    fuzzcore.run(model, (X, Y), corpus="c", threshold="0.2,0.5,0.8", classes=NAMES, **BREAKING)
    fuzzcore.minimize("c", model=model, queries=500)
    assert {each.kind for each in findings()} == {"lost", "gained"}
    for each in findings():
        now, before = (10 * (torch.tensor(x[:3]) - 0.5) for x in (each.input, each.seed))
        assert_real(each, now, before, Y[each.seed_index], thresholds.logit())
        assert each.label == LISTS[each.seed_index]
        assert each.predicted == np.array(NAMES)[(now.sigmoid() > thresholds).numpy()].tolist()


def test_a_score_that_barely_crosses_is_no_finding():
    # No logit can get further than 0.35 to the wrong side.
    summary = fuzzcore.run(tagger(0.7), (X, Y), corpus="c", fail_above=0.5, **BREAKING)
    assert summary.failures == 0
    assert "60 more are partly wrong" in summary.gate["reason"]
    assert fuzzcore.run(tagger(0.7), (X, Y), task="multilabel:margin=0.01", **BREAKING).findings


def test_an_unsure_tag_that_becomes_clearly_wrong_is_a_finding():
    x = X.copy()
    x[:, 0] = 0.5 + (X[:, 0] - 0.5) / 20
    fuzzcore.run(tagger(), (x, Y), corpus="c", queries=1000, **SAFE)
    assert {each.symptom for each in findings()} == {"loses the tag 0", "gains the tag 0"}


def test_a_sure_tag_that_barely_crosses_is_counted_but_not_stored():
    # Every logit is beyond the margin on its seed, and can get at most 0.3 to the wrong side.
    x, y = np.where(X[:12] > 0.5, 0.7, 0.3), Y[:12]
    ball = {"norm": "linf", "radius": 0.23}
    summary = fuzzcore.run(tagger(), (x, y), queries=2000, fail_above=0, rng=1, **ball)
    assert summary.failures > summary.findings == 0
    assert summary.gate["reason"].startswith("inconclusive")
    for number, model in enumerate([tagger(), tagger(0.1)]):
        proof = fuzzcore.verify(model, (x, y), corpus=f"c{number}", **ball)
        assert proof.unknown == 12


def test_a_model_that_is_only_less_sure_has_fixed_nothing():
    for name, scale in ("c", 10), ("weak", 0.1):
        fuzzcore.run(tagger(scale), (X, Y), corpus=name, **BREAKING)
    results = fuzzcore.replay("c", model=tagger(0.1)).results
    assert {each["status"] for each in results} == {"still_failing"}
    assert not fuzzcore.compare(["c", "weak"], fail_if_worse=True).gate["passed"]


def test_without_labels_only_the_confident_tags_must_stay():
    x = X.copy()
    x[:, 0] = 0.5 + (X[:, 0] - 0.5) / 20
    settings = {"task": "multilabel", "queries": 3000, **SAFE}
    assert not fuzzcore.run(tagger(), x, **settings).failures
    assert fuzzcore.run(tagger(), (x, Y), **settings).findings


def test_outputs_that_are_neither_logits_nor_probabilities_are_refused():
    with pytest.raises(fuzzcore.InputError, match=r"Scale them to 0\.\.1"):
        fuzzcore.run(lambda x: 100 * x[:, :3], X, task="multilabel", **BREAKING)


def test_logits_that_lie_in_0_to_1_for_one_seed_are_found_out():
    x = np.array([[0.58, 0.57, 0.59, 0.1, 0.9, 0.3]], np.float32)
    fuzzcore.run(tagger(), x, corpus="c", task="multilabel", **BREAKING)
    assert fuzzcore.open("c").header.task.state == {"are_probabilities": False}


@pytest.mark.parametrize("form", ["one_vs_rest", "multi_output", "predict", "svm"])
def test_scikit_learns_forms(form):
    pytest.importorskip("sklearn")
    from sklearn.linear_model import LogisticRegression
    from sklearn.multiclass import OneVsRestClassifier
    from sklearn.multioutput import MultiOutputClassifier
    from sklearn.svm import LinearSVC

    wrapper = OneVsRestClassifier if form in ("one_vs_rest", "svm") else MultiOutputClassifier
    fitted = wrapper(LinearSVC() if form == "svm" else LogisticRegression(C=100)).fit(X, Y)
    model = fitted.predict if form == "predict" else fitted
    fuzzcore.run(model, (X, Y), corpus="c", **BREAKING)
    for each in findings():
        tags = np.flatnonzero(fitted.predict(each.input[None])).tolist()
        assert list(map(int, each.predicted)) == tags
        assert each.predicted != each.label


@pytest.mark.parametrize("wrapper", ["MultiOutputClassifier", "ClassifierChain"])
def test_an_estimator_with_its_own_threshold_needs_that_threshold(wrapper):
    multioutput = pytest.importorskip("sklearn.multioutput")
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import FixedThresholdClassifier

    tuned = FixedThresholdClassifier(LogisticRegression(C=10), threshold=0.75)
    fitted = getattr(multioutput, wrapper)(tuned).fit(X, Y)
    with pytest.raises(fuzzcore.RunError, match="--threshold"):
        fuzzcore.run(fitted, (X, Y), **BREAKING)
    fuzzcore.run(fitted, (X, Y), corpus="c", threshold=0.75, **BREAKING)
    for each in findings():
        tags = np.flatnonzero(fitted.predict(each.input[None])).tolist()
        assert list(map(int, each.predicted)) == tags
    assert fuzzcore.replay("c", model=fitted).still_failing == len(findings())


def test_a_tagging_estimator_is_told_its_task():
    pytest.importorskip("sklearn")
    from sklearn.linear_model import LogisticRegression
    from sklearn.multiclass import OneVsRestClassifier
    from sklearn.multioutput import MultiOutputClassifier

    base, has_one = LogisticRegression(C=100), Y.sum(1) == 1
    with pytest.raises(fuzzcore.InputError, match="--task multilabel"):
        fuzzcore.run(MultiOutputClassifier(base).fit(X, Y), X, samples=50, rng=1)
    tagger, seeds = OneVsRestClassifier(base).fit(X, Y), (X[has_one], Y[has_one])
    with pytest.raises(fuzzcore.FuzzcoreError, match="fitted on rows of tags"):
        fuzzcore.run(tagger, seeds, samples=50, rng=1)
    assert fuzzcore.run(tagger, seeds, task="classification", samples=50, rng=1).samples == 50


def test_the_task_keeps_its_contract():
    check_task("multilabel", label="none")


# Sigmoids are not one class among many


def softmax(x):
    return torch.tensor(x @ np.random.default_rng(0).normal(0, 1, (6, 40))).softmax(1).numpy()


@pytest.mark.parametrize("settings", [{}, {"classes": NAMES}])
def test_sigmoids_are_refused_as_classes(settings):
    for model in tagger(sigmoid=True), lambda x: (x[:, :3] > 0.5) * 1.0:
        with pytest.raises(fuzzcore.InputError, match="--task multilabel"):
            fuzzcore.run(model, X, **BREAKING, **settings)


def test_the_highest_sigmoid_counts_if_something_says_so():
    model, settings = tagger(sigmoid=True), {"samples": 50, "rng": 1}
    assert fuzzcore.run(model, X, task="classification", **settings).classes
    assert fuzzcore.run(model, (X, X[:, :3].argmax(1)), **settings).classes


@pytest.mark.parametrize(
    "rounded",
    [
        lambda p: p.round(1),
        lambda p: p.round(2),
        lambda p: np.floor(p * 256) / 256,
        lambda p: np.round(p / 0.0031) * 0.0031,
        lambda p: torch.tensor(p).bfloat16().float(),
    ],
)
def test_a_rounded_softmax_is_still_one_class(rounded):
    assert fuzzcore.run(lambda x: rounded(softmax(x)), X, samples=50, rng=1).classes


# Gates, scores and proofs


def test_a_good_model_passes_the_gate_and_a_dead_or_bad_one_cannot():
    gate = {"queries": 12000, "fail_above": 0, "task": "multilabel", **SAFE}
    x, y = X[:12], Y[:12]
    assert fuzzcore.run(tagger(), (x, y), **gate).gate["passed"]
    assert fuzzcore.run(tagger(sigmoid=True), x, **gate).gate["passed"]
    gate["queries"] = 2000
    one_dead_tag, dead = tagger(shift=(0, 0, -99)), tagger(shift=(-99, -99, -99))
    assert "partly wrong" in fuzzcore.run(one_dead_tag, (x, y), **gate).gate["reason"]
    with pytest.raises(fuzzcore.InputError, match="all 12 seeds no tag"):
        fuzzcore.run(dead, (x, y), force=True, **gate)
    # Its first tag hovers around 0.4, and it never gives any.
    for model in dead, tagger(0.5, (-0.4, -9, -9)):
        assert not fuzzcore.run(model, x, **gate).gate["passed"]


def test_verify_proves_and_refutes_exactly():
    reach = np.abs(X[:12, :3] - 0.5).min(1) + CLEAR / 10
    fuzzcore.verify(tagger(), (X[:12], Y[:12]), corpus="c", norm="linf", radius=0.29)
    assert {each.seed_index for each in findings()} == set(np.flatnonzero(reach < 0.29))
    with pytest.raises(fuzzcore.InputError, match="ends in sigmoid"):
        fuzzcore.verify(tagger(sigmoid=True), (X, Y), corpus="d", norm="linf", radius=0.1)


def test_compare_weighs_a_retrained_tagger():
    def gate(name, model):
        fuzzcore.run(model, (X, Y), corpus=name, **BREAKING | {"queries": 4000})
        return fuzzcore.compare(["old", name], fail_if_worse=True)

    gate("old", tagger())
    alike = gate("alike", tagger(10.5, (0.05, -0.05, 0.02)))
    assert alike.gate["passed"]
    assert alike.pairs[0]["clean"]["score"] == 1
    # It is right on every seed, but nearer to being wrong.
    assert "smaller distances" in gate("brittle", tagger(shift=(1.55, -1.55, 1.55))).gate["reason"]
    # Nothing can change its last tag, so it looks more robust.
    blind = gate("blind", tagger(shift=(0, 0, -99)))
    assert "takes the micro-F1 on the unchanged seeds from 100.0%" in blind.gate["reason"]
    few = gate("few", tagger(shift=(0, 0, -2.3)))
    assert 0.9 < few.pairs[0]["clean"]["score"] < 0.98
    assert not few.gate["passed"]


def test_a_model_that_never_gives_a_tag_has_not_fixed_its_loss():
    fuzzcore.run(tagger(), (X, Y), corpus="c", **BREAKING)
    lost = {each.id for each in findings() if each.symptom == "loses the tag 2"}
    results = fuzzcore.replay("c", model=tagger(shift=(0, 0, -99))).results
    assert {each["status"] for each in results if each["id"] in lost} == {"still_failing"}
    with pytest.raises(fuzzcore.InputError, match="no tag"):
        fuzzcore.replay("c", model=tagger(shift=(-99, -99, -99)))


# Exports


@pytest.mark.parametrize("form", ["rows", "columns", "cells", "lists"])
def test_an_export_has_all_true_tags_and_serves_as_seeds(form):
    y = Y.copy()
    y[::5, 2] ^= 1  # The model gets these wrong.
    lists = [np.array(NAMES)[row == 1].tolist() for row in y]
    source, flags = {
        "rows": ((X, y), {}),
        "lists": ((X, lists), {"classes": NAMES}),
        "cells": (
            table("a.csv", label=list(map(";".join, lists))),
            {"classes": NAMES, "task": "multilabel"},
        ),
        "columns": (
            table("b.csv", **dict(zip(NAMES[::-1], y.T[::-1], strict=True))),
            {"classes": NAMES, "label": NAMES[::-1]},
        ),
    }[form]
    fuzzcore.run(tagger(), source, corpus="c", **flags, **BREAKING)
    fuzzcore.export("c", "out")
    fuzzcore.export("c", "out.npz")
    with np.load("out.npz") as arrays:
        rows = arrays["seed_index"]
        assert (rows % 5 == 0).any()
        assert np.array_equal(arrays["label"], y[rows])
        assert np.array_equal(arrays["predicted"], arrays["inputs"][:, :3] > 0.5)
    assert np.array_equal(seeds_from("out", **flags).labels, y[rows])
    if form == "cells":
        assert "cat;dog" in Path("out/rows.csv").read_text()


# A trained tagger


@pytest.fixture(scope="module")
def trained():
    """Return a network that names the digits in an image of two, with 40 new images and tags."""
    (x, y), rng = digits(), np.random.default_rng(0)
    pairs = rng.integers(0, len(x), (2, 2040))
    images = np.concatenate(x.reshape(-1, 28, 28)[pairs][..., ::2, ::2], 2)
    tags = np.eye(10, dtype=np.float32)[y[pairs]].max(0)
    net = nn.Sequential(
        nn.Conv2d(1, 32, 14, 14),
        nn.ReLU(),
        nn.Conv2d(32, 10, 1),
        nn.MaxPool2d((1, 2)),
        nn.Flatten(),
    )
    optimiser = torch.optim.Adam(net.parameters(), 0.02)
    inputs, truth = torch.tensor(images[40:, None]) / 255, torch.tensor(tags[40:])
    for rows in torch.randint(2000, (150, 128)):
        optimiser.zero_grad()
        nn.functional.binary_cross_entropy_with_logits(net(inputs[rows]), truth[rows]).backward()
        optimiser.step()
    return net.eval().requires_grad_(False), images[:40], tags[:40]


def assert_all_real(corpus, trained):
    net, images, tags = trained
    for each in findings(corpus):
        assert np.array_equal(np.round(each.seed[0] * 255), images[each.seed_index])
        now, before = net(torch.tensor(np.stack([each.input, each.seed])))
        assert_real(each, now, before, tags[each.seed_index])


@pytest.mark.parametrize("black_box", [False, True])
def test_findings_on_a_trained_tagger_are_real(trained, black_box):
    net, images, tags = trained
    model = (lambda x: net(torch.tensor(x)).sigmoid().numpy()) if black_box else net
    summary = fuzzcore.run(model, (images, tags), corpus="c", radius=1, queries=6000, rng=1)
    assert summary.seeds_broken >= 20
    assert all(np.linalg.norm(each.input - each.seed) <= 1 + 1e-5 for each in findings())
    assert_all_real("c", trained)


def test_the_score_is_scikit_learns_micro_f1(trained):
    metrics = pytest.importorskip("sklearn.metrics")
    net, images, tags = trained
    answers = net(torch.tensor(images[:, None]) / 255).sigmoid() > 0.9
    settings = {"threshold": 0.9, "mutator": "noise", "levels": 2, "corpus": "c", "rng": 1}
    result = fuzzcore.conditions(net, (images, tags), fail_below=0.1, **settings)
    expected = metrics.f1_score(tags, answers, average="micro")
    assert result.clean["score"] == pytest.approx(expected, abs=1e-6)
    assert expected < 1
    assert result.gate["passed"]
    assert not fuzzcore.conditions(net, (images, tags), fail_below=0.999, **settings).gate["passed"]


@pytest.mark.slow
def test_every_command_works_or_refuses_at_once(trained, cli):
    net, images, tags = trained
    torch.save(net.state_dict(), "w.pt")
    write(
        "m.py",
        """
        from torch import nn

        def net():
            first = nn.Conv2d(1, 32, 14, 14), nn.ReLU(), nn.Conv2d(32, 10, 1)
            return nn.Sequential(*first, nn.MaxPool2d((1, 2)), nn.Flatten())
        """,
    )
    lines = []
    for number, (image, row) in enumerate(zip(images, tags, strict=True)):
        Image.fromarray(image).save(f"{number}.png")
        lines.append(f"{number}.png,{' '.join(map(str, np.flatnonzero(row)))}\n")
    write("a.csv", "file,tags\n" + "".join(lines[:30]))
    write("b.csv", "file,tags\n" + "".join(lines[30:]))
    model, flags = ("m.py:net", "--weights", "w.pt"), ("--task", "multilabel", "--classes", "0..9")
    search = (*flags, "--radius", 1, "--queries", 1500, "--rng", 1)

    def works(*arguments):
        result = cli(*arguments)
        assert result.code == 0, result.err
        return result.out

    works("run", *model, "a.csv", "-o", "c", *search, "--workers", 2)
    works("add", "c", "b.csv")
    works("resume", "c", "--queries", 1500)
    before = np.mean([each.distance for each in findings()])
    works("minimize", "c", "--queries", 2000)
    assert np.mean([each.distance for each in findings()]) < before
    assert_all_real("c", trained)
    assert not json.loads(cli("replay", "c", "--json").out)["not_reproduced"]
    assert "the tag" in works("show", "c", findings()[0].id)
    works("report", "c")
    works("check", "c")
    assert "micro-F1 on the unchanged seeds" in works("compare", "c", "c")
    works("export", "c", "-o", "out")
    works("run", *model, "out", "-o", "again", *search)
    against = ("--against", "m.py:net,weights=w.pt", "--oracle", "differential:tolerance=1")
    surrogate = ("--mutator", "rmi", "--surrogate", "m.py:net,weights=w.pt")
    for arguments in (
        ("run", *model, "a.csv", "-o", "d", *search, *surrogate),
        ("run", *model, "a.csv", "-o", "d", *search, *against),
        ("rank", *model, "a.csv", *flags),
        ("adequacy", *model, "a.csv", *flags),
        ("harden", "c", "-o", "hard.onnx"),
    ):
        result = cli(*arguments)
        assert (result.code, result.out) == (2, "")
        assert "multilabel" in result.err.partition("error: ")[2]
