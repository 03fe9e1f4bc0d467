"""No command replaces a file that holds something which the new one lacks."""

import csv
import shutil
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

import fuzzcore
from fuzzcore.hardening.harden import Hardening, _warnings
from support import DENSE, LENET, SEEDS, digits, findings_of, write

FEW = {"max_seeds": 20, "preset": "mul2", "samples": 300, "rng": 1, "radius": 9}


def campaign(corpus="c", model=LENET, seeds=SEEDS, **settings):
    return fuzzcore.run(model, seeds, corpus=corpus, **FEW | settings)


def ids(corpus):
    return [finding.id for finding in fuzzcore.open(corpus).findings()]


def assert_kept(file, write_over, match):
    before = Path(file).read_bytes()
    with pytest.raises(fuzzcore.FuzzcoreError, match=match):
        write_over()
    assert Path(file).read_bytes() == before


@pytest.mark.parametrize(
    "change",
    [{"model": DENSE}, {"max_seeds": 30}, {"radius": 10}, {"mean": 0.01, "std": 1}],
    ids=lambda change: next(iter(change)),
)
def test_the_pack_of_another_campaign_with_the_same_rng_is_kept(change):
    campaign("a")
    fuzzcore.pack("a", "p")
    campaign("b", samples=900, **change)
    assert_kept("p", lambda: fuzzcore.pack("b", "p"), "another campaign")
    assert_kept("p", lambda: fuzzcore.resume("b", checkpoint="p", samples=1), "holds work")


def test_a_pack_is_kept_even_if_another_campaign_has_moved_to_its_model():
    campaign("a")
    fuzzcore.pack("a", "p")
    campaign("b", DENSE, samples=900)
    fuzzcore.resume("b", model=LENET, new_model=True, samples=1)
    assert_kept("p", lambda: fuzzcore.pack("b", "p"), "it holds")


@pytest.mark.parametrize(
    ("work", "words"),
    [
        (lambda: fuzzcore.dismiss("theirs", ids("theirs")[1]), "dismissals"),
        (lambda: fuzzcore.dismiss("theirs", ids("theirs")[0], undo=True), "dismissals"),
        (lambda: fuzzcore.minimize("theirs", queries=2000), "closer findings"),
    ],
)
def test_a_pack_with_a_colleagues_triage_is_kept_until_that_is_merged(work, words):
    campaign()
    fuzzcore.dismiss("c", ids("c")[0])
    shutil.copytree("c", "theirs")
    work()
    fuzzcore.pack("theirs", "p")
    assert_kept("p", lambda: fuzzcore.pack("c", "p"), words)
    fuzzcore.resume("c", checkpoint="p")  # it merges a checkpoint that is ahead
    for path in ("c", "p"):
        assert findings_of(path) == findings_of("theirs")
        assert (
            fuzzcore.open(path).summary().dismissed == fuzzcore.open("theirs").summary().dismissed
        )


@pytest.mark.slow
def test_a_corpus_replaces_each_earlier_pack_of_itself():
    campaign(findings_per_seed=2, preset="guided", radius=3, coverage="nc")
    campaign("other", rng=2, samples=1500, preset="guided", radius=3, coverage="nc")
    steps = (
        lambda: fuzzcore.resume("c", samples=600),
        lambda: fuzzcore.dismiss("c", ids("c")[:2]),
        lambda: fuzzcore.minimize("c", queries=2000),
        lambda: fuzzcore.dismiss("c", ids("c")[0], undo=True),
        lambda: fuzzcore.merge(["c", "other"], "c"),
        lambda: fuzzcore.prune("c"),
        lambda: fuzzcore.resume("c", model=DENSE, new_model=True, samples=50),
    )
    for number, step in enumerate(steps):
        fuzzcore.pack("c", f"{number}.pack")
        step()
        for earlier in {0, number}:
            fuzzcore.pack("c", shutil.copy(f"{earlier}.pack", "p"))
        assert findings_of("p") == findings_of("c")


@pytest.mark.parametrize("kind", ["classifier", "regression", "table", "proof"])
def test_a_corpus_replaces_its_pack_from_an_earlier_release(kind):
    shutil.copytree(Path(__file__).parents[1] / "formats/1" / kind, "old")
    for _ in range(2):
        fuzzcore.pack("old/corpus", shutil.copy("old/campaign.pack", "p"))
        assert findings_of("p") == findings_of("old/corpus")
        fuzzcore.resume("old/corpus", samples=50)


def test_a_pack_with_a_proof_is_kept_until_the_models_code_changes():
    net = "import torch\ntorch.manual_seed(0)\nnet = torch.nn.Linear(2, 2)\n"
    code = net + "class Net(torch.nn.Sequential):\n  def forward(self, x): return self[0](x) + {}\n"
    write("net.py", code.format("0") + "model = Net(net)")
    x, flags = np.float32([[0.5, 9.5], [9.5, 0.5]]), {"radius": 0.01, "norm": "linf"}
    campaign("c", "net.py:model", x, oracle="label", **flags)
    shutil.copytree("c", "unproved")
    fuzzcore.verify("net.py:model", x, corpus="c", **flags)
    fuzzcore.pack("c", "p")
    assert fuzzcore.open("p").claims()[0]["proved"] == 2
    assert_kept("p", lambda: fuzzcore.pack("unproved", "p"), "it holds")
    write("net.py", code.format("0 * 1.0") + "model = Net(net)")
    fuzzcore.resume("c", samples=10, checkpoint="p")
    assert fuzzcore.open("p").claims()[0]["proved"] == 0


def test_a_checkpoint_that_another_job_writes_meanwhile_is_kept():
    campaign("other", DENSE)

    class OtherJob:
        @fuzzcore.hookimpl
        def fuzzcore_progress(self, summary):
            if summary.stopped:
                Path("p").unlink()
                fuzzcore.pack("other", "p")

    with pytest.raises(fuzzcore.RunError, match="holds another campaign"):
        campaign(checkpoint="p", plugin=OtherJob())
    assert findings_of("p") == findings_of("other")
    assert fuzzcore.open("c").summary().samples == 300


def resave(path, change=lambda rows: rows, encoding="utf-8", **dialect):
    with Path(path).open(newline="") as file:
        rows = change(list(csv.reader(file)))
    with Path(path).open("w", newline="", encoding=encoding) as file:
        csv.writer(file, **dialect).writerows(rows)


def typing(column, text):
    def change(rows):
        rows[-1][rows[0].index(column)] = text
        return rows

    return change


def adding_a_column(rows):
    return [[*row, "seen"] for row in rows]


SPREADSHEETS = (
    {"lineterminator": "\n"},
    {"encoding": "utf-8-sig"},
    {"delimiter": ";"},
    {"quoting": csv.QUOTE_ALL},
    {"encoding": "utf-16", "delimiter": "\t"},
)


@pytest.mark.parametrize("is_known", [True, False])
def test_what_was_typed_into_a_ranking_is_kept(cli, refused, is_known):
    rank = "rank", LENET, SEEDS, "--max-seeds", 20
    for labels in ((), ("--label", "none")):
        cli(*rank, *labels, "--top", 5, "-o", "first.csv")
        edits = typing("label", "11"), typing("predicted", "11"), adding_a_column
        for change, saving in [(edits[0], s) for s in SPREADSHEETS] + [(e, {}) for e in edits]:
            name = shutil.copy("first.csv", "copy.csv")
            if is_known:
                cli(*rank, *labels, "--top", 5, "-o", name)
            resave(name, change, **saving)
            refused([*rank, *labels, "--top", 2, "-o", name], name)


def test_an_unedited_ranking_is_replaced(cli):
    x, y = digits()
    np.savez("a.npz", x=x[:20], y=y[:20])
    np.savez("b.npz", x=x[:-21:-1], y=y[:-21:-1])
    for model, seeds, top in ((LENET, "a.npz", 9), (DENSE, "b.npz", 4), (LENET, "b.npz", 7)):
        assert cli("rank", model, seeds, "--top", top, "-o", "r.csv").code == 0
        assert len(Path("r.csv").read_text().splitlines()) == top + 1
    resave(shutil.copy("r.csv", "theirs.csv"), encoding="utf-8-sig")
    assert cli("rank", DENSE, "b.npz", "--top", 2, "-o", "theirs.csv").code == 0


def test_an_edited_export_is_kept(refused):
    campaign()
    edits = [lambda s=s: resave("out/index.csv", typing("label", "11"), **s) for s in SPREADSHEETS]
    edits += [
        lambda: resave("out/index.csv", adding_a_column),
        lambda: next(Path("out").rglob("*.png")).write_bytes(b"painted over"),
        lambda: next(Path("out").rglob("*.png")).rename("out/relabelled.png"),
    ]
    for edit in edits:
        for has_checksums in (True, False):
            shutil.rmtree("out", ignore_errors=True)
            fuzzcore.export("c", "out")
            edit()
            if not has_checksums:
                Path("out/.checksums").unlink()
            refused(["export", "c", "-o", "out"], "added or edited")


def test_edited_rows_and_features_of_an_exported_table_are_kept(refused):
    x, features = np.float32([[-0.3], [0.4]]), {"a": {"min": -5, "max": 5}}
    campaign("c", lambda x: (x[:, 0] > 0).astype(int), x, features=features, oracle="label")
    for name in ("rows.csv", "features.json"):
        fuzzcore.export("c", out := Path(name).stem)
        with Path(out, name).open("a") as file:
            file.write("1,1\n")
        refused(["export", "c", "-o", out], f"{name} in it")


def test_an_edited_archive_is_kept(refused):
    campaign()
    fuzzcore.export("c", "a.npz")
    arrays = dict(np.load("a.npz"))
    np.savez("b.npz", **arrays | {"label": arrays["predicted"]})
    with zipfile.ZipFile("a.npz", "a") as archive, archive.open("mine.npy", "w") as file:
        np.save(file, np.ones(1))
    refused(["export", "c", "-o", "a.npz"], "'mine'")
    refused(["export", "c", "-o", "b.npz"], "'label'")
    np.savez("b.npz", **arrays)
    assert fuzzcore.export("c", "b.npz") == len(arrays["id"])


def test_an_unedited_export_of_any_campaign_is_replaced():
    campaign()
    count = campaign("d", DENSE).findings
    for path in ("out", "out.npz"):
        fuzzcore.export("c", path)
        assert fuzzcore.export("d", path) == count
    assert len(list(Path("out").rglob("*.png"))) == len(np.load("out.npz")["id"]) == count
    Path("out/.checksums").unlink()
    assert fuzzcore.export("d", "out") == count


def test_an_edited_report_or_junit_file_is_kept(cli, refused):
    campaign()
    for command, code in ((["report", "c", "-o", "f"], 0), (["replay", "c", "--junit", "f"], 1)):
        cli(*command)
        Path("f").write_bytes(Path("f").read_bytes().replace(b"\n", b"\r\n"))
        assert cli(*command).code == code
        text = Path("f").read_text()
        for edited in (text + "a note", text.replace(ids("c")[0], "is no bug")):
            Path("f").write_text(edited)
            refused(command, "it was edited")
        Path("f").unlink()


def test_harden_learns_new_findings_and_keeps_other_models(monkeypatch):
    monkeypatch.setattr("fuzzcore.hardening.evaluate._MAX_SEEDS", 5)
    torch.manual_seed(0)
    model, x = torch.nn.Linear(4, 2), torch.randn(200, 4)
    flags = {"max_seeds": 200, "radius": 0.4, "oracle": "label", "samples": 600}

    def harden(corpus):
        fuzzcore.harden(corpus, "h.onnx", model=model, method="finetune", steps=5)
        return Path("h.safetensors").read_bytes()

    campaign("c", model, x, **flags)
    first = harden("c")
    assert harden("c") == first
    fuzzcore.resume("c", model=model, samples=2000)
    assert harden("c") != first
    Path("h.checkpoint").unlink()
    campaign("d", model, x, **flags)
    assert_kept("h.onnx", lambda: harden("d"), "another campaign")
    mine = onnx.load("h.onnx")
    mine.graph.doc_string = "approved"
    onnx.save(mine, "h.onnx")
    assert_kept("h.onnx", lambda: harden("c"), "it was edited")


def test_harden_takes_an_error_of_nan_for_the_worst_score():
    scores, search = {"before": 0.1, "after": None}, {"broken_before": 5, "broken_after": 0}
    result = Hardening("", "", "finetune", True, 1, 1.0, {}, {}, "mse", scores, scores, search, [])
    text = " ".join(_warnings(result, is_accuracy=False))
    for words in ("NaN", "worse on clean inputs", "the original model does better"):
        assert words in text


def test_a_requeued_job_runs_its_models_file_once(cli):
    write("net.py", "import torch\nopen('runs', 'a').write('x')\nnet = torch.nn.Flatten()\n")
    np.save("x.npy", digits()[0][:20])
    for samples in (10, 20):
        cli("run", "net.py:net", "x.npy", "-o", "c", "--resume", "--samples", samples)
    assert (Path("runs").read_text(), fuzzcore.open("c").summary().samples) == ("xx", 20)
