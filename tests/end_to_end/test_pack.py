"""Moving a campaign to another machine, and to another model."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import fuzzcore
from fuzzcore.corpus.storage.records import Record, decode, encode
from support import (
    DENSE,
    LENET,
    RUN,
    SEEDS,
    assert_real,
    digits,
    findings_of,
    finish,
    lenet,
    offering,
    onnx_scores,
    overwrite,
    process,
    raw_records,
    write,
)


@pytest.mark.slow
def test_another_user_needs_only_the_pack_and_the_model(cli, tmp_path_factory):
    for file in (LENET, SEEDS):
        shutil.copy(file, ".")
    before = cli(
        "run", "lenet.onnx", "seeds.npz", "-o", "c", "--radius", 3, "--samples", 2000, "--json"
    ).json
    home, found = tmp_path_factory.mktemp("home"), findings_of("c")
    size = cli("pack", "c", "-o", home / "job.pack", "--json").json["bytes"]
    assert size < Path("c/data.mdb").stat().st_size / 2
    (home / "models").mkdir()
    shutil.move("lenet.onnx", home / "models/renamed.onnx")
    shutil.copy(DENSE, home / "lenet.onnx")  # the name says nothing
    shutil.rmtree("c")
    Path("seeds.npz").unlink()
    assert findings_of(home / "job.pack") == found
    theirs = {k: v for k, v in os.environ.items() if k != "XDG_STATE_HOME"} | {"HOME": str(home)}
    flags = "-o", "mine", "--threads", 1, "--samples", 1000, "--json"
    with process("resume", "job.pack", *flags, cwd=home, env=theirs) as child:
        after = finish(child).json
    assert (after["samples"], after["findings"] > before["findings"]) == (3000, True)
    closest = {row[:3]: row[3] for row in findings_of(home / "mine")}
    assert all(closest[row[:3]] <= row[3] for row in found)
    assert_real(home / "mine")


def test_a_pack_never_runs_code_unasked(cli, refused, monkeypatch, tmp_path):
    mark = "import pathlib; pathlib.Path('ran').touch()\n"
    write("net.py", mark + "import torch\nnet = torch.nn.Flatten()\n")
    write(
        "mine.py", mark + "import fuzzcore\n@fuzzcore.hookimpl\ndef fuzzcore_oracles(): return {}"
    )
    np.save("x.npy", digits()[0][:20])
    cli("run", "net.py:net", "x.npy", "-o", "c", "--plugin", "mine.py", "--samples", 100)
    header = decode(b"header", raw_records("c")[b"header"]).meta
    header["settings"] |= {"model": "net.py:net", "plugin": ["mine.py"], "log": "ran"}
    overwrite("c", b"header", encode(b"header", Record(header)))
    cli("pack", "c", "-o", "p")
    Path("ran").unlink()
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another user"))
    command = "fuzzcore resume p -o d --model net.py:net --plugin mine.py"
    refused(["resume", "p", "-o", "d"], command)
    for reading_command in ("status p", "check p", "merge p c -o m", "export p -o f.npz"):
        assert cli(*reading_command.split()).code == 0
    assert not Path("ran").exists()
    assert cli(*command.split()[1:], "--samples", 50, "--json").json["samples"] == 150


def test_each_resume_of_one_pack_draws_other_samples(cli):
    seen = []

    class Diary(fuzzcore.Oracle):
        def judge(self, trial):
            seen.extend(row.numpy().tobytes() for row in trial.inputs)
            return fuzzcore.Verdict(trial.predicted < 0)

    plugin = offering(oracles={"diary": Diary})
    fuzzcore.run(
        LENET, SEEDS, corpus="c", preset="mul2", oracle="diary", plugin=plugin, samples=500
    )
    fuzzcore.pack("c", "p")
    for _ in range(3):  # even at the very same path
        shutil.rmtree("c")
        fuzzcore.resume("p", "c", plugin=plugin, samples=500)
    assert len(set(seen)) == len(seen) == 2000


def test_a_pack_replaces_only_an_earlier_pack_of_its_campaign(cli, refused):
    cli(*RUN, "--samples", 100)
    cli(*RUN, "--samples", 100, "-o", "other", "--rng", 2)
    # With the same --rng and more samples, its counters look like a later state of the campaign.
    cli("run", DENSE, *RUN[2:], "--samples", 500, "-o", "same-rng")
    shutil.copytree("c", "behind")
    assert cli("pack", "c", "-o", "p").code == 0
    cli("resume", "c", "--samples", 100)
    assert cli("pack", "c", "-o", "p").code == 0
    for source, file in (("other", "p"), ("behind", "p"), ("c", shutil.copy(SEEDS, "."))):
        refused(["pack", source, "-o", file], "is not an earlier pack")
    refused(["pack", "same-rng", "-o", "p"], "is not an earlier pack", "another campaign")
    refused(["resume", "p"], "is a pack", "-o")
    refused(["resume", "p", "-o", "c"], "already a corpus")


def test_a_new_model_replays_and_marks_what_is_fixed(cli, refused):
    cli("run", LENET, SEEDS, "-o", "c", "--radius", 3, "--max-seeds", 100, "--samples", 2000)
    old = list(fuzzcore.open("c").findings())
    refused(["resume", "c", "--model", DENSE], "weights are not those", "--new-model")
    after = cli("resume", "c", "--model", DENSE, "--new-model", "--samples", 1, "--json").json
    on_input, on_seed = (
        onnx_scores(DENSE, np.stack([getattr(f, name) for f in old])).argmax(1)
        for name in ("input", "seed")
    )
    labels = np.array([finding.label for finding in old])
    is_fixed = (on_input == labels) & (on_seed == labels)
    fixed = [finding.input.tobytes() for finding in fuzzcore.open("c").findings(fixed=True)]
    assert fixed == [f.input.tobytes() for f, yes in zip(old, is_fixed, strict=True) if yes] != []
    assert (after["fixed"], after["samples"], after["model"]) == (len(fixed), 2001, "dense.onnx")
    assert after["failures"] <= 1
    assert_real("c", DENSE)
    assert cli("resume", "c", "--samples", 1000, "--json").json["findings"] > after["findings"]
    assert_real("c", DENSE)
    cli("resume", "c", "--model", LENET, "--new-model", "--samples", 1)
    again = {(f.seed_index, f.predicted) for f in fuzzcore.open("c").findings()}
    assert {
        (f.seed_index, f.predicted) for f, yes in zip(old, is_fixed, strict=True) if yes
    } <= again
    assert_real("c")
    assert cli("check", "c").code == 0


@pytest.mark.parametrize("preset", ["mul2", "deeptest", "deephunter"])
def test_nearly_equal_weights_keep_every_finding(preset):
    model, settings = lenet(), {"preset": preset, "max_seeds": 400, "samples": 4000, "rng": 0}
    if preset == "mul2":
        settings["radius"] = 9
    before = fuzzcore.run(model, SEEDS, corpus="c", **settings)
    found = findings_of("c")
    with torch.no_grad():
        next(model.parameters()).mul_(1 + 1e-6)
    after = fuzzcore.resume("c", model=model, new_model=True, samples=1)
    # The one new sample is random, and may be a closer example of a finding.
    now = findings_of("c")
    assert len(gone := set(found) - set(now)) <= 1
    assert all(any(new[:3] == old[:3] and new[3] < old[3] for new in now) for old in gone)
    assert (after.fixed, before.findings > 0) == (0, True)
    assert after.queue >= before.queue
    # The earlier model's verdicts are forgotten, so only the one new sample counts.
    assert before.failures > 1 >= after.failures
    if preset == "mul2":
        width = after.failure_rate["high"] - after.failure_rate["low"]
        assert width == pytest.approx(0.79, abs=0.01)  # Wilson's interval for one sample
    assert fuzzcore.check("c").whole
