"""`add` and `drop`: seeds come and go, and findings, rates, gates and proofs stay true."""

import json
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch

import fuzzcore
from fuzzcore.campaign.changes import add as adding
from fuzzcore.corpus import state
from support import DENSE, LENET, SEEDS, Around, assert_real, digits, findings_of, write

X, Y = digits()
RELEASED = Path(__file__).parents[1] / "formats" / "1"


def start(rows=slice(20), model=DENSE, corpus="c", **settings):
    settings = {"radius": 5, "samples": 400, "rng": 1} | settings
    return fuzzcore.run(model, (X[rows], Y[rows]), corpus=corpus, **settings)


def ids_of(corpus="c", **which):
    return {f.id: f.seed_index for f in fuzzcore.open(corpus).findings(**which)}


def recomputed(corpus="c"):
    """Return the totals that follow from all of a corpus's records."""
    shutil.rmtree("again", ignore_errors=True)
    return fuzzcore.merge([corpus], "again").as_dict()


def test_added_seeds_take_the_next_rows_and_known_ones_are_left_out(cli):
    start()
    before = findings_of("c")
    np.savez("more.npz", x=X[[15, 30, 31, 30, 32]], y=Y[[15, 30, 31, 30, 32]])
    result = cli("add", "c", "more.npz")
    assert "added 3 seeds, as rows 20 to 22." in result.err
    assert "2 of the seeds are left out" in result.err
    assert findings_of("c") == before
    assert "added" not in cli("add", "c", "more.npz").err
    after = cli("resume", "c", "--samples", 300, "--json").json
    assert [change["samples"] for change in after["changes"]] == [400]
    seeds = {f.seed_index: np.rint(255 * f.seed[0]) for f in fuzzcore.open("c").findings()}
    np.testing.assert_array_equal([seeds[row] for row in (20, 21, 22)], X[30:33])
    assert_real("c", DENSE)


def test_new_rows_follow_the_last_row_that_max_seeds_chose():
    fuzzcore.run(DENSE, SEEDS, corpus="c", max_seeds=10, radius=5, samples=200)
    last = max(ids_of().values())
    summary = fuzzcore.add("c", SEEDS, max_seeds=20)
    assert summary.seeds + summary.seeds_skipped == 20
    assert summary.changes[0]["text"] == f"added 10 seeds, as rows {last + 1} to {last + 10}"


def test_a_large_corpus_gains_seeds_without_reading_findings_and_has_true_totals(monkeypatch):
    start(radius=3, samples=1500, oracle="label")
    fuzzcore.verify(DENSE, (X[:20], Y[:20]), corpus="c", radius=0.004)
    fuzzcore.dismiss("c", [finding for finding, row in ids_of().items() if row < 2])
    with monkeypatch.context() as patch:
        patch.setattr(adding, "_MOST_FINDINGS_TO_READ", 0)
        patch.setattr(state, "read_findings", None)
        summary = fuzzcore.add("c", (X[30:34], np.append(Y[30:33], (Y[33] + 1) % 10)))
    assert (summary.seeds_skipped, summary.claims[0]["open"]) == (1, 3)
    assert summary.median_least_distance
    assert summary.as_dict() == recomputed()


def test_a_gate_waits_for_the_new_seeds_and_then_passes_again():
    assert start(radius=0.2, samples=3000, fail_above=0).gate["passed"]
    gate = fuzzcore.add("c", (X[20:22], Y[20:22])).gated(0).gate
    assert "2 of 22 seeds were never tried" in gate["reason"]
    assert fuzzcore.resume("c", samples=1000, fail_above=0).gate["passed"]


def test_a_new_seed_that_broke_early_in_its_own_search_is_not_late():
    start(radius=5, samples=4000)
    fuzzcore.add("c", (X[20:23], Y[20:23]))
    after = fuzzcore.resume("c", samples=1000)
    assert (after.seeds_broken, after.doubts["late"]) == (after.seeds, 0)


@pytest.mark.parametrize("change", ["add", "drop"])
def test_the_failure_rate_is_of_the_seeds_in_use(change):
    """The model fails near the first seed always, and near the second never."""
    seeds = np.array([[0.5, 0.5], [0.1, 0.1]], np.float32), np.array([0, 0])

    def model(x):
        is_wrong = (x[:, 0] > 0.3) & (x[:, 0] != 0.5)
        return np.stack([1.0 - is_wrong, 0.5 + 0 * is_wrong], 1)

    first = [column[:1] for column in seeds] if change == "add" else seeds
    options = {"preset": "mul2", "oracle": "label", "radius": 0.05, "samples": 4000}
    fuzzcore.run(model, tuple(first), corpus="c", **options)
    summary = fuzzcore.add("c", seeds, model=model) if change == "add" else fuzzcore.drop("c", 0)
    assert summary.failure_rate is None
    rate = fuzzcore.resume("c", model=model, samples=2000).failure_rate["rate"]
    assert rate == pytest.approx(0.5 if change == "add" else 0, abs=0.05)


def test_dropping_and_taking_back_restores_every_total(cli):
    before, ids = start(radius=2.5).as_dict(), ids_of()
    rows = sorted(set(ids.values()))[:3]
    after = cli("drop", "c", *rows, "--json").json
    assert (after["seeds"], after["seeds_dropped"]) == (before["seeds"] - 3, 3)
    assert (after["seeds_broken"], after["seeds_skipped"]) == (before["seeds_broken"] - 3, 0)
    assert ids_of() == {finding: row for finding, row in ids.items() if row not in rows}
    assert ids_of(uncounted=True).keys() == ids.keys() - ids_of().keys()
    hidden = cli("findings", "c", "--uncounted", "--json").json["findings"]
    assert {each["uncounted"] for each in hidden} == {"dropped"}
    assert "does not count: the seed is dropped" in cli("show", "c", hidden[0]["id"]).out
    assert cli("replay", "c", "--json").out.count('"id"') == after["findings"]
    restored = cli("drop", "c", *rows, "--undo", "--json").json
    assert ids_of() == ids
    changed = {key for key in before if before[key] != restored[key]}
    assert changed <= {"changes", "plateau_seconds"}


def test_a_dropped_seed_is_not_searched_until_it_is_taken_back():
    start(samples=1)
    fuzzcore.drop("c", range(10))
    fuzzcore.resume("c", samples=600)
    assert min(ids_of().values()) == 10
    fuzzcore.drop("c", range(10), undo=True)
    assert fuzzcore.resume("c", samples=600).seeds_broken == 20


def test_a_wrong_label_is_corrected_by_drop_and_add(cli):
    labels = Y[:20].copy()
    labels[3] = (labels[3] + 1) % 10
    options = {"radius": 0.2, "samples": 3000, "fail_above": 0}
    assert not fuzzcore.run(DENSE, (X[:20], labels), corpus="c", **options).gate["passed"]
    np.savez("right.npz", x=X[:20], y=Y[:20])
    assert "has other labels for these seeds: 3" in cli("add", "c", "right.npz").err
    assert fuzzcore.drop("c", 3).gated(0).gate["passed"]
    assert fuzzcore.add("c", "right.npz").seeds == 20
    assert fuzzcore.resume("c", samples=500, fail_above=0).gate["passed"]


@pytest.mark.parametrize("is_large", [False, True])
def test_a_new_seed_of_another_class_excuses_a_finding_until_it_is_dropped(monkeypatch, is_large):
    start(rows=slice(3))
    finding = next(fuzzcore.open("c").findings())
    monkeypatch.setattr(adding, "_MOST_FINDINGS_TO_READ", 0 if is_large else 2000)
    fuzzcore.add("c", (finding.input[None], np.array([finding.predicted])))
    if is_large:
        fuzzcore.resume("c", samples=1)
    assert finding.id in ids_of(uncounted=True)
    fuzzcore.drop("c", 3)
    fuzzcore.resume("c", samples=1)
    assert finding.id in ids_of()


def save_folder(folder, rows, names):
    for row in rows:
        file = Path(folder, names[Y[row]], f"{row}.png")
        file.parent.mkdir(parents=True, exist_ok=True)
        cv2.imwrite(str(file), X[row].repeat(2, 0).repeat(2, 1))


def test_images_are_read_with_the_size_and_the_classes_of_the_first_seeds(cli, refused):
    names = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
    save_folder("monday", range(20), names)
    new = [row for row in range(20, 80) if Y[row] == 7]
    save_folder("tuesday", new, names)
    options = {"classes": names, "size": X.shape[1], "radius": 5, "samples": 100}
    fuzzcore.run(DENSE, "monday", corpus="c", **options)
    assert cli("add", "c", "tuesday", "--json").json["seeds"] == 20 + len(new)
    fuzzcore.resume("c", samples=300)
    assert {f.label for f in fuzzcore.open("c").findings() if f.seed_index >= 20} == {7}
    assert fuzzcore.drop("c", f"seven/{new[0]}.png").seeds_dropped == 1
    refused(("drop", "c", "seven/nothing.png"), "no seed 'seven/nothing.png'")
    save_folder("wednesday", [99], ["ten"] * 10)
    refused(("add", "c", "wednesday"), "ten")


def test_bad_changes_are_refused_and_change_nothing(cli, refused):
    start()
    fuzzcore.drop("c", 19)
    fuzzcore.pack("c", "c.pack")
    np.savez("unlabelled.npz", x=X[20:25])
    np.savez("small.npz", x=X[20:25, :8, :8], y=Y[20:25])
    np.savez("inverted.npz", x=X[20:80], y=(Y[20:80] + 1) % 10)
    np.savez("blurred.npz", x=X[20:25] / np.float32(256), y=Y[20:25])
    np.savez("good.npz", x=X[20:25], y=Y[20:25])
    refused(("add", "c", "unlabelled.npz"), "no labels")
    refused(("add", "c", "small.npz"), "each new seed is 1x8x8")
    refused(("add", "c", "inverted.npz"), "--force")
    refused(("add", "c", "blurred.npz"), "8-bit")
    refused(("add", "c", "good.npz", "--model", LENET), "weights are not those")
    refused(("add", "c.pack", "good.npz"), "is a pack", "merge")
    refused(("drop", "c", 3, 20), "no seed '20'", "from 0 to 19")
    refused(("drop", "c", *range(19)), "no seed left")


def test_a_text_that_is_a_row_and_another_seeds_name_is_refused():
    write("named.py", """
        import fuzzcore, numpy as np
        class Reader(fuzzcore.Reader):
            def accepts(self, source):
                return source == "named"
            def read(self, source, options):
                data = np.load("x.npz")
                return fuzzcore.SeedData(data["x"], data["y"], names=["2", "7", "0"])
        @fuzzcore.hookimpl
        def fuzzcore_readers():
            return {"named": Reader()}
    """)  # fmt: skip
    np.savez("x.npz", x=X[:3], y=Y[:3])
    fuzzcore.run(DENSE, "named", corpus="c", plugin="named.py", samples=1)
    with pytest.raises(fuzzcore.InputError, match="row=0 or row=2"):
        fuzzcore.drop("c", "2")
    assert fuzzcore.drop("c", ["name=2", "7"]).changes[0]["text"].endswith("rows 0, 1")


def linear(x):
    lead = x[:, :1] + x[:, 1:2] / 100 - 1
    return np.hstack([-lead, lead])


def table(rows, name):
    rows = np.array(rows, np.float32)
    lines = [f"{b:g},{linear(row[None]).argmax()},{a:g}" for row in rows for a, b in [row]]
    return write(name, "\n".join(["hours,risk,share", *lines]))


def test_rows_beyond_the_first_seeds_range_widen_the_bounds_and_keep_the_findings(caplog):
    features = {"share": {"min": 0}, "hours": {}}
    first = table([[0.2, 40], [0.9, 50], [0.45, 50], [0.6, 20], [0.55, 50]], "a.csv")
    options = {"features": features, "label": "risk", "radius": 0.3, "samples": 2000}
    fuzzcore.run(linear, first, corpus="c", oracle="label", **options)
    ids = ids_of()
    with pytest.raises(fuzzcore.InputError, match="'share' is -1"):
        fuzzcore.add("c", table([[-1, 40]], "b.csv"), model=linear)
    summary = fuzzcore.add("c", table([[0.1, 80.5], [0.3, 30]], "b.csv"), model=linear)
    assert "hours 20 to 80.5" in caplog.text
    assert "hours 20 to 80.5" in summary.claim
    assert ids_of() == ids
    assert summary.doubts["untried"] == summary.seeds - summary.seeds_broken
    fuzzcore.resume("c", model=linear, samples=1000)
    for finding in fuzzcore.open("c").findings():
        distance = np.linalg.norm((finding.input - finding.seed) / [0.9, 60.5])
        assert finding.distance == pytest.approx(distance, rel=1e-4)
        assert distance <= 0.3


def test_a_regressions_limit_stays_what_the_first_seeds_gave():
    model, rng = torch.nn.Linear(3, 1), np.random.default_rng(0)
    x = rng.random((40, 3), np.float32)
    y = model(torch.from_numpy(x)).detach().numpy() + rng.normal(0, 0.01, (40, 1))
    y[20:30] += 1
    before = fuzzcore.run(model, (x[:20], y[:20]), corpus="c", radius=0.3, samples=300)
    ids = ids_of()
    assert fuzzcore.add("c", (x[20:], y[20:]), model=model).seeds_skipped >= 10
    after = fuzzcore.resume("c", model=model, samples=300)
    assert after.claim == before.claim
    assert ids.keys() <= ids_of().keys()
    assert fuzzcore.replay("c", model=model).still_failing == after.findings > 0


def test_an_oracle_whose_claim_follows_the_seeds_judges_its_findings_again():
    class Confident(fuzzcore.Oracle):
        def __init__(self, setup):
            self.least = float(setup.seeds.scores.amax(1).min())
            self.claim = f"has a best score of {self.least:.3f} or more"

        def judge(self, trial):
            return fuzzcore.Verdict(trial.scores.amax(1) < self.least - 0.01)

    best = Around(DENSE)(torch.tensor(X[:, None] / 255).float()).amax(1).detach().numpy()
    order = np.argsort(-best)
    before = start(order[:10], oracle=Confident, mutator="sphere")
    after = fuzzcore.add("c", (X[order[-3:]], Y[order[-3:]]), oracle=Confident)
    assert after.claim != before.claim
    assert after.findings < before.findings == after.findings + after.uncounted
    after = fuzzcore.resume("c", oracle=Confident, samples=100)
    assert fuzzcore.replay("c", oracle=Confident).still_failing == after.findings


@pytest.mark.parametrize("form", ["tensor", "list", "lazy", "flat"])
def test_a_plugins_state_for_each_seed_grows_or_starts_again(form):
    class Counting(fuzzcore.Mutator):
        def __init__(self, setup):
            self.seeds = count = len(setup.seeds)
            forms = {
                "tensor": torch.zeros(count),
                "list": [0] * count,
                "flat": torch.zeros(2 * count),
            }
            self.counts = forms.get(form)

        def mutate(self, parents, step):
            self.counts = torch.zeros(self.seeds) if self.counts is None else self.counts
            for seed in parents.seed_ids.tolist():
                self.counts[2 * seed if form == "flat" else seed] += 1
            total.append(int(sum(self.counts)))
            return parents.inputs + torch.randn(parents.inputs.shape, generator=step.rng) / 9

        def state_dict(self):
            return {"inner": {"counts": self.counts}}

        def load_state_dict(self, state):
            self.counts = state["inner"]["counts"]

    total = []
    start(mutator=Counting, samples=200)
    fuzzcore.add("c", (X[20:30], Y[20:30]), mutator=Counting)
    after = fuzzcore.resume("c", mutator=Counting, samples=300)
    assert after.seeds_tried == after.seeds
    assert total[-1] == (500 if form in ("tensor", "list") else 300)


def test_a_change_waits_for_queries_and_is_then_taken_in():
    start(samples=None, queries=3000)
    fuzzcore.add("c", (X[20:30], Y[20:30]))
    spent = fuzzcore.open("c").summary().queries
    assert fuzzcore.resume("c").queries == spent
    assert fuzzcore.resume("c", queries=5).queries <= spent + 5
    after = fuzzcore.resume("c", queries=3000)
    assert after.seeds_broken == after.seeds
    assert after.coverage["margin"]["total"] == 9 * after.seeds


def test_the_command_that_began_a_campaign_still_resumes_and_proves_it():
    start(radius=0.3, oracle="label")
    fuzzcore.add("c", (X[30:35], Y[30:35]))
    fuzzcore.drop("c", 0)
    assert start(radius=0.3, oracle="label", samples=600, resume=True).samples == 600
    proofs = fuzzcore.verify(DENSE, (X[:20], Y[:20]), corpus="c", radius=0.004, fail_above=0)
    assert (proofs.proved, proofs.seeds_skipped, proofs.gate["passed"]) == (24, 0, True)


def test_a_proof_leaves_new_seeds_open_until_it_is_resumed():
    fuzzcore.verify(DENSE, (X[:5], Y[:5]), corpus="c", radius=0.004)
    summary = fuzzcore.add("c", (X[5:8], Y[5:8]))
    assert (summary.claims[0]["proved"], summary.claims[0]["open"]) == (5, 3)
    assert not summary.gated(0).gate["passed"]
    assert fuzzcore.resume("c", fail_above=0).gate["passed"]


def test_findings_that_wait_for_their_seed_are_judged_on_a_new_model_first():
    start()
    fuzzcore.drop("c", range(5))
    waiting = ids_of(uncounted=True)
    fuzzcore.resume("c", model=LENET, new_model=True, samples=1)
    assert ids_of(uncounted=True) == waiting
    assert fuzzcore.drop("c", range(5), undo=True).uncounted == len(waiting)
    fuzzcore.resume("c", samples=1)
    assert_real("c", LENET)
    assert all(f.uncounted == "unconfirmed" for f in fuzzcore.open("c").findings(uncounted=True))
    fuzzcore.resume("c", samples=2000)
    assert min(ids_of().values()) < 5
    assert_real("c", LENET)


def test_a_comparison_and_a_report_leave_out_dropped_seeds():
    start(corpus="a")
    start(corpus="b")
    fuzzcore.drop("b", range(8))
    (pair,) = fuzzcore.compare(["a", "b"]).as_dict()["pairs"]
    assert (pair["seeds"], pair["only_in_first"]) == (12, 0)
    fuzzcore.write_report("b", "b.html")
    assert "dropped the seeds in rows 0, 1, 2" in Path("b.html").read_text()


@pytest.mark.parametrize("source", ["corpus", "campaign.pack"])
@pytest.mark.parametrize("kind", ["classifier", "table", "regression"])
def test_a_released_campaign_takes_every_change(cli, kind, source):
    shutil.copytree(RELEASED / kind, ".", dirs_exist_ok=True)
    found = list(fuzzcore.open(source).findings())
    corpus = "corpus" if source == "corpus" else "unpacked"
    stored = fuzzcore.open(source).summary()
    wider = cli("resume", source, "-o", corpus, "--radius", 2 * stored.radius, "--samples", 50)
    assert wider.code == 0, wider.err
    known = list(fuzzcore.open(corpus).findings())
    labels = np.array([finding.predicted for finding in known[:3]])
    np.savez("more.npz", x=np.stack([finding.input for finding in known[:3]]), y=labels)
    added = cli("add", corpus, "more.npz", "--json").json
    assert added["seeds"] + added["seeds_skipped"] == stored.seeds + stored.seeds_skipped + 3
    cli("drop", corpus, found[0].seed_index)
    last = cli("resume", corpus, "--mutator", "+jitter", "--samples", 200, "--json").json
    assert len(last["changes"]) == 4
    assert {f.id for f in found} <= ids_of(corpus).keys() | ids_of(corpus, uncounted=True).keys()
    assert json.loads(cli("replay", corpus, "--json").out)["not_reproduced"] == 0
    assert cli("check", corpus).code == cli("pack", corpus, "-o", "campaign.pack").code == 0
