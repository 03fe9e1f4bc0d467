"""The task `embedding`. Findings are checked again in NumPy, and scores against scikit-learn."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.metrics.pairwise import cosine_similarity
from sklearn.neighbors import KNeighborsClassifier, NearestNeighbors

import fuzzcore
from fuzzcore.testing import check_task
from tests.support import LENET, digits, onnx_scores, write

NAMES = np.array(["ann", "bo", "cy", "di", "ed"])
MODELS = """
    import numpy as np
    import torch

    def linear(width, rng):
        net = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, width))
        weight = torch.randn(width, 64, generator=torch.Generator().manual_seed(rng))
        net[1].load_state_dict({"weight": weight, "bias": -weight.sum(1) / 2})
        return net

    def first():
        return linear(24, 0)

    def wider():
        return linear(128, 1)

    def turned():  # The same similarities as `first`, in another space of another width.
        axes = torch.linalg.qr(torch.randn(40, 24, generator=torch.Generator().manual_seed(2))).Q
        last = torch.nn.Linear(24, 40, bias=False)
        last.load_state_dict({"weight": axes})
        return torch.nn.Sequential(first(), last)

    WEIGHT = first()[1].weight.detach().numpy()

    def function(x):
        return (x.reshape(len(x), -1) - 0.5) @ WEIGHT.T

    def unit(x):
        return function(x) / np.linalg.norm(function(x), axis=1, keepdims=True)

    def rectified(x):
        return np.tile(function(x), 2).clip(min=0)

    def dead(x):
        return 1 + 1e-5 * function(x)

    def half_dead(x):
        return np.where(x[:, 0, 0, :1] > 0.5, 1, function(x))

    def blind(x):  # It is steady, but sees nothing of the identities.
        return np.sin(np.arange(1, 25) * 1e3 * np.round(x.mean((1, 2, 3)), 3)[:, None])
"""
RUN = {"task": "embedding", "radius": 1.5, "queries": 1500, "rng": 0}


def faces(count=20, rng=1, people=4):
    """Return 8x8 images, each a noisy copy of one of a few patterns, and their identities."""
    who = np.arange(count) % people
    patterns = np.random.default_rng(0).uniform(60, 195, (len(NAMES), 8, 8))
    x = patterns[who] + np.random.default_rng(rng).normal(0, 12, (count, 8, 8))
    return x.clip(0, 255).astype(np.uint8), NAMES[who]


def strangers(count=12):
    return np.random.default_rng(3).integers(60, 195, (count, 8, 8), np.uint8)


@pytest.fixture(autouse=True)
def embed():
    """Write the models' file, and return `first` as a NumPy function of images."""
    models = {}
    exec(write("models.py", MODELS).read_text(), models)
    return lambda x: models["function"](x / np.float32(255) if x.dtype == np.uint8 else x)


def save(name, x, y=None):
    np.savez(name, x=x, **({} if y is None else {"y": y}))
    return name


def save_folders(x, y):
    for row, (image, name) in enumerate(zip(x, y, strict=True)):
        Path("people", name).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(f"people/{name}/{row:02}.png")
    return "people"


def run(model, seeds, corpus, **settings):
    return fuzzcore.run(model, seeds, corpus=corpus, **settings)


def limits_in(claim):
    """Return the least similarity to the seed, and the greatest lead of another identity."""
    return map(float, re.findall(r"(?:least|over) (-?[\d.e-]+\d)", claim))


def recheck(corpus, embed, x, y=None, dropped=()):
    """Check each finding against the campaign's claim, and return the findings."""
    source = fuzzcore.open(corpus)
    least, lead = limits_in(source.summary().claim)
    identities = np.arange(len(x)).astype(str) if y is None else y
    findings = list(source.findings())
    for finding in findings:
        similar = cosine_similarity(embed(finding.input[None]), embed(x))[0]
        similar[list(dropped)] = -2
        is_own = identities == identities[finding.seed_index]
        assert finding.label == (None if y is None else y[finding.seed_index])
        assert finding.predicted == identities[similar.argmax()]
        if finding.kind == "mismatched":
            assert similar[~is_own].max() > similar[is_own].max() + lead
            assert re.search(rf"mistaken for .*seed {similar.argmax()}\b", finding.symptom)
        else:
            assert finding.kind == "drifted"
            assert similar[finding.seed_index] < least
    return findings


def test_it_conforms():
    seeds = save("s.npz", *faces())
    check_task("embedding", model="models.py:first", seeds=seeds, radius=1.5)


@pytest.mark.parametrize("model", ["first", "function"])
@pytest.mark.parametrize("labelled", [True, False])
def test_findings_are_true_and_replay(embed, model, labelled):
    x, y = faces() if labelled else (strangers(), None)
    queries = {"first": 1500, "function": 8000}[model]
    run(f"models.py:{model}", save("s.npz", x, y), "c", **RUN | {"queries": queries})
    findings = recheck("c", embed, x, y)
    assert {finding.kind for finding in findings} == {"mismatched", "drifted"}
    assert len({finding.seed_index for finding in findings}) > len(x) / 2
    assert fuzzcore.replay("c").still_failing == len(findings)


def test_the_limits_follow_the_spread_unless_a_threshold_is_given(embed):
    x = strangers()
    spread = np.median(1 - cosine_similarity(embed(x))[np.triu_indices(len(x), 1)])
    claim = run("models.py:first", save("s.npz", x), "a", **RUN | {"queries": 99}).claim
    least, lead = limits_in(claim)
    assert (1 - least, lead) == pytest.approx((spread / 2, spread / 10), rel=0.02)
    summary = run("models.py:first", "s.npz", "b", threshold=0.99, **RUN | {"radius": 0.2})
    assert "at least 0.99 " in summary.claim
    assert {finding.kind for finding in recheck("b", embed, x)} == {"drifted"}


def test_max_seeds_takes_from_every_identity():
    run("models.py:first", save_folders(*faces(40)), "c", max_seeds=8, **RUN | {"queries": 300})
    assert {each.label for each in fuzzcore.open("c").findings()} == set(NAMES[:4])


def test_duplicates_are_never_mistaken_for_each_other(embed):
    originals = np.repeat(np.arange(6), [14, 2, 2, 2, 1, 1])  # Most pairs are duplicates.
    noise = np.random.default_rng(0).integers(-2, 3, (len(originals), 8, 8))
    x = (strangers()[originals] + noise * (np.arange(len(originals)) > 1)[:, None, None]).astype(
        np.uint8
    )
    summary = run("models.py:first", save("s.npz", x), "c", **RUN)
    mismatches = [each for each in recheck("c", embed, x) if each.kind == "mismatched"]
    assert mismatches
    assert not summary.seeds_skipped
    assert all(originals[int(e.predicted)] != originals[e.seed_index] for e in mismatches)


def test_minimize_keeps_each_kind_and_comes_closer(embed):
    x, y = faces(8)
    run("models.py:first", save("s.npz", x, y), "c", **RUN | {"queries": 300})
    before = {each.id: each for each in recheck("c", embed, x, y)}
    fuzzcore.minimize("c", queries=3000)
    after = {each.id: each for each in recheck("c", embed, x, y)}
    assert all(after[key].kind == each.kind for key, each in before.items())
    assert sum(after[key].distance for key in before) < sum(e.distance for e in before.values())


def test_the_gallery_follows_add_and_drop(embed):
    x, y = faces(25, people=5)
    x, y = x[order := np.argsort(y == "ed", kind="stable")], y[order]
    claim = run("models.py:first", save("s.npz", x[:12], y[:12]), "c", **RUN).claim
    summary = fuzzcore.add("c", save("more.npz", x[12:], y[12:]))
    assert summary.claim == claim
    assert recheck("c", embed, x, y)
    fuzzcore.resume("c", queries=2000)
    findings = recheck("c", embed, x, y)
    assert "ed" in {each.predicted for each in findings} & {each.label for each in findings}
    gone = np.flatnonzero(y == "bo").tolist()
    fuzzcore.drop("c", gone)
    kept = {each.id for each in findings if "bo" not in (each.label, each.predicted)}
    assert {each.id for each in recheck("c", embed, x, y, gone)} == kept
    assert fuzzcore.resume("c", queries=1000).claim == claim
    assert fuzzcore.replay("c").still_failing == len(recheck("c", embed, x, y, gone))
    fuzzcore.drop("c", gone, undo=True)
    assert fuzzcore.resume("c", queries=1000).seeds == len(x)
    assert recheck("c", embed, x, y)


def test_a_seed_that_is_added_beside_a_mismatch_excuses_it():
    x, y = faces(8)
    run("models.py:first", save("s.npz", x, y), "c", **RUN | {"queries": 500})
    finding = next(each for each in fuzzcore.open("c").findings() if each.kind == "mismatched")
    example = np.round(finding.input * 255).astype(np.uint8)
    summary = fuzzcore.add("c", save("more.npz", example, [finding.label]))
    assert finding.id not in {each.id for each in fuzzcore.open("c").findings()}
    assert summary.seeds_skipped  # The new seed's nearest neighbour has another identity.


def test_a_new_model_has_not_fixed_what_added_seeds_excuse(caplog):
    x, y = faces(8)
    run("models.py:first", save("s.npz", x, y), "c", **RUN | {"queries": 500})
    fuzzcore.add("c", save("more.npz", *faces(40, rng=2)))
    with caplog.at_level("INFO", "fuzzcore"):
        fuzzcore.resume("c", model="models.py:turned", new_model=True, queries=500)
    assert ", 0 are fixed" in caplog.text


@pytest.mark.parametrize("rows", [np.arange(4, 12), np.arange(8)[::-1]])
def test_merged_findings_are_true_in_the_united_gallery(embed, rows):
    x = strangers()
    run("models.py:first", save("a.npz", x[:8]), "a", **RUN | {"queries": 500})
    run("models.py:first", save("b.npz", x[rows]), "b", **RUN | {"queries": 500})
    fuzzcore.merge(["a", "b"], "c")
    x = x[: rows.max() + 1]
    recheck("c", embed, x)
    fuzzcore.resume("c", queries=500)
    assert fuzzcore.replay("c").still_failing == len(recheck("c", embed, x)) > 8


def test_another_model_is_judged_in_its_own_space(embed, cli):
    x, y = faces()
    found = run("models.py:first", save("s.npz", x, y), "c", **RUN).findings
    assert fuzzcore.replay("c", model="models.py:turned").still_failing == found
    assert fuzzcore.replay("c", model="models.py:wider").still_failing < found / 2
    blind = fuzzcore.replay("c", model="models.py:blind")
    assert any("without any change" in (each["symptom"] or "") for each in blind.results)
    assert "same vector" in cli("replay", "c", "--model", "models.py:dead").err
    summary = fuzzcore.resume("c", model="models.py:turned", new_model=True, queries=1000)
    assert len(recheck("c", embed, x, y)) == summary.findings >= found
    assert cli("check", "c").code == 0


def test_gates_pass_only_a_good_model(cli):
    gate = "--task", "embedding", "--rng", 0, "--fail-above", "10%", "--queries", 6000
    save("s.npz", *faces()), save("u.npz", strangers())
    for seeds in ("s.npz", "u.npz"):
        good = cli("run", "models.py:first", seeds, "-o", seeds[0], "--radius", 0.05, *gate)
        assert good.code == 0, good
    assert cli("run", "models.py:first", "s.npz", "-o", "a", "--radius", 1.5, *gate).code == 1
    assert cli("run", "models.py:blind", "s.npz", "-o", "b", "--radius", 0.01, *gate).code == 1
    half_dead = cli("run", "models.py:half_dead", "u.npz", "-o", "c", "--radius", 0.01, *gate)
    assert half_dead.code == 1
    fuzzcore.add("s", save("more.npz", *faces(1, rng=2)))  # Each seed has a new way to fail.
    assert cli("status", "s", "--fail-above", "10%").code == 1


def test_compare_needs_one_gallery(cli):
    x, y = faces(24)
    for corpus, model in (("a", "first"), ("b", "turned")):
        run(f"models.py:{model}", save("s.npz", x, y), corpus, **RUN | {"queries": 3000})
    assert fuzzcore.compare(["a", "b"], fail_if_worse=True).gate["passed"]
    run("models.py:blind", "s.npz", "c", **RUN | {"queries": 3000})
    assert fuzzcore.compare(["a", "c"]).pairs[0]["verdict"] == "worse"
    fuzzcore.drop("b", 0)
    assert "galleries" in cli("compare", "a", "b", "--fail-if-worse").err


def test_recall_is_that_of_scikit_learn(cli):

    x, y = (each[:150] for each in digits())
    flags = "--task", "embedding", "--mutator", "reflect", "--json"
    vectors, mirrored = (
        onnx_scores(LENET, each.reshape(-1, 1, 28, 28) / np.float32(255))
        for each in (x, x[..., ::-1])
    )

    def recall(queries, rows):
        knn = KNeighborsClassifier(1, metric="cosine")
        others = (rows[rows != row] for row in rows)
        fitted = (knn.fit(vectors[each], y[each]) for each in others)
        return np.mean([e.predict(queries[[r]]) == y[r] for e, r in zip(fitted, rows, strict=True)])

    def scores(result):
        return result["clean"]["score"], result["conditions"]["reflect"][0]["score"]

    command, rows = ("conditions", LENET, save("s.npz", x, y), *flags), np.arange(len(x))
    result = cli(*command, "-o", "c").json
    assert result["metric"] == "recall@1"
    assert scores(result) == pytest.approx((recall(vectors, rows), recall(mirrored, rows)))
    gates = [cli(*command, "-o", "c", "--fail-below", least).code for least in ("10%", "90%")]
    assert gates == [0, 1]
    fuzzcore.drop("c", range(100, 150))
    after = cli("resume", "c", "--json").json["conditions"]
    assert scores(after)[1] == pytest.approx(recall(mirrored, rows[:100]))
    found = NearestNeighbors(n_neighbors=1, metric="cosine").fit(vectors).kneighbors(mirrored)[1]
    clean, changed = scores(cli(*command, "--label", "none").json)
    assert clean == 1
    assert np.mean(found[:, 0] == rows) <= changed < 1  # Near-duplicates count as one identity.


def test_compare_needs_several_seeds_of_an_identity():
    save("s.npz", strangers(), np.arange(12))
    for corpus, model in (("a", "first"), ("b", "wider")):
        run(f"models.py:{model}", "s.npz", corpus, **RUN | {"radius": 0.05, "queries": 300})
    assert "only 0 seeds share" in fuzzcore.compare(["a", "b"], fail_if_worse=True).gate["reason"]


@pytest.mark.parametrize("form", ["folders", "numbers", "none", "table", "bare table"])
def test_an_export_is_seeds_again(form):
    x, y = faces(12) if form in ("folders", "numbers", "table") else (strangers(), None)
    if form == "numbers":
        y = np.unique(y, return_inverse=True)[1] * 1000 + 7
    if form == "folders":
        y = np.char.replace(y, "bo", "007")
    x = x.reshape(len(x), -1) / np.float32(255) if "table" in form else x
    seeds = save_folders(x, y) if form == "folders" else save("s.npz", x, y)
    radius = {"radius": 5} if "table" in form else {}
    run("models.py:first", seeds, "c", **RUN | radius)
    labels = [each.label for each in fuzzcore.open("c").findings()]
    fuzzcore.export("c", "out"), fuzzcore.export("c", "out.npz")
    if form in ("folders", "numbers"):
        assert {each.name for each in Path("out").iterdir() if each.is_dir()} == set(map(str, y))
        assert np.load("out.npz")["label"].tolist() == labels
    run("models.py:wider", "out", "d", **RUN | radius | {"force": True})
    again = list(fuzzcore.open("d").findings())
    assert again
    assert all(each.label == labels[each.seed_index] for each in again)


def test_findings_are_filtered_by_identity():
    run("models.py:first", save("s.npz", *faces(8)), "c", **RUN | {"queries": 500})
    found = list(fuzzcore.open("c").findings())
    for key in ("label", "predicted"):
        fuzzcore.export("c", f"{key}.npz", **{key: "bo"})
        expected = ["bo"] * sum(getattr(each, key) == "bo" for each in found)
        assert np.load(f"{key}.npz")[key].tolist() == expected != []


@pytest.mark.parametrize("names", [["-1", "0", "1", "2"], ["=1", "-a", "@b", "+c"]])
def test_an_identity_may_look_like_a_formula(names):
    run("models.py:first", save("s.npz", faces(8)[0], names * 2), "c", **RUN | {"queries": 500})
    fuzzcore.export("c", "out")
    labels = [each.label for each in fuzzcore.open("c").findings()]
    run("models.py:wider", "out", "d", **RUN | {"queries": 500, "force": True})
    again = list(fuzzcore.open("d").findings())
    assert again
    assert all(each.label == labels[each.seed_index] for each in again)


def test_an_identity_cannot_lead_an_export_out_of_its_folder():
    x, y = faces(8)
    y = np.array(["../up", "index.csv", ".hidden", "a/b"] * 2)
    run("models.py:first", save("s.npz", x, y), "c", **RUN | {"queries": 500})
    fuzzcore.export("c", "out")
    folders = {each.name for each in Path("out").iterdir() if each.is_dir()}
    assert folders == {"%2E.%2Fup", "index%2Ecsv", "%2Ehidden", "a%2Fb"}


def test_the_other_commands_work_or_refuse(cli, refused):
    seeds = save_folders(*faces(8))
    run("models.py:first", seeds, "c", **RUN | {"queries": 500})
    finding = next(each for each in fuzzcore.open("c").findings() if each.kind == "mismatched")
    assert re.fullmatch(r"is mistaken for (\w+) \(seed \1/\d+\.png\)", finding.symptom)
    assert finding.symptom in " ".join(cli("show", "c", finding.id).out.split())
    assert cli("report", "c", "-o", "r.html").code == 0
    assert finding.symptom in Path("r.html").read_text()
    refused(("harden", "c", "-o", "h.pt"), "embedding")
    same = "models.py:first", seeds, "--task", "embedding"
    for command in (("verify", "--radius", 0.01), ("rank",), ("adequacy",)):
        refused((*command, *same), "embedding")
    for flag in ("--against", "--surrogate"):
        refused(("run", *same, "-o", "d", flag, "models.py:turned"), "space of their own")


def test_bad_galleries_and_models_are_refused(refused):
    (x, y), rest = faces(40), ("-o", "c", "--task", "embedding", "--queries", 500)
    for model, seeds, flags, phrase in [
        ("first", (x[:3], y[:3]), (), "too small"),
        ("first", (x[:1],), (), "too small"),
        ("first", (x[[0, 1, 2] * 4],), (), "too small"),
        ("first", (x[::4], y[::4]), (), "--label none"),
        ("first", (x, np.linspace(0, 1, 40)), (), "no identity"),
        ("first", (x, np.eye(40)), (), "no identity"),
        ("first", (x, np.sort(y)), (), "--force"),
        ("first", (x, y), ("--threshold", 80), "-1 and 1"),
        ("dead", (x, y), (), "same vector"),
        ("dead", (x,), (), "same vector"),
    ]:
        refused(("run", f"models.py:{model}", save("s.npz", *seeds), *rest, *flags), phrase)


@pytest.mark.parametrize("model", ["unit", "wider", "rectified"])
def test_an_embedding_is_not_fuzzed_as_a_classifier(refused, model):
    x, y = faces(8)
    numbers = np.unique(y, return_inverse=True)[1]
    for seeds in (save("a.npz", x), save_folders(x, y), save("b.npz", x, numbers)):
        refused(
            ("run", f"models.py:{model}", seeds, "-o", "c", "--queries", 99), "--task embedding"
        )


@pytest.mark.slow
def test_workers_share_the_gallery(embed):
    x, y = faces()
    run("models.py:first", save("s.npz", x, y), "c", workers=2, **RUN)
    assert recheck("c", embed, x, y)


@pytest.mark.slow
def test_findings_on_dinov2_hold_in_transformers(data):
    transformers, name = pytest.importorskip("transformers"), "facebook/dinov2-small"
    photos = sorted((data / "coco" / "images").iterdir())[:4]
    Path("photos").mkdir()
    for photo in photos:
        Path("photos", photo.name).write_bytes(photo.read_bytes())
    settings = {"norm": "linf", "radius": "8/255", "mutator": "gradient", "coverage": "margin"}
    summary = run(f"hf:{name}", "photos", "c", queries=50, rng=0, **settings)
    least, lead = limits_in(summary.claim)
    fuzzcore.export("c", "out")
    processor = transformers.AutoImageProcessor.from_pretrained(name)
    model = transformers.AutoModel.from_pretrained(name).eval()

    @torch.no_grad()
    def embed(files):
        images = [Image.open(file).convert("RGB") for file in files]
        return model(**processor(images, return_tensors="pt")).pooler_output.numpy()

    gallery, findings = embed(photos), list(fuzzcore.open("c").findings())
    assert findings
    for finding in findings:
        similar = cosine_similarity(embed([f"out/inputs/{finding.id}.png"]), gallery)[0]
        assert finding.predicted == photos[similar.argmax()].name
        bound = least if finding.kind == "drifted" else similar.max() - lead
        assert similar[finding.seed_index] < bound
