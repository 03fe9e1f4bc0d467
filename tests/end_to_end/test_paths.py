"""No path of the user's machine gets into a corpus, a pack or a report."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import fuzzcore
from fuzzcore.util import paths
from support import LENET, digits, findings_of, write

PLUGIN = """
    import pathlib, fuzzcore, numpy as np, torch

    class Stamp(fuzzcore.Mutator):
        region = "transform"

        def __init__(self, setup, *, file: pathlib.Path, spare: str = __file__):
            self.file, self.stamp = str(file), torch.from_numpy(np.load(file))
            self.limits = f"the stamp in {file}"

        def mutate(self, parents, step):
            return self.stamp * torch.rand(parents.inputs.shape, generator=step.rng)

        def describe(self, notes):
            return f"stamped with {self.file}"

        def state_dict(self):
            return {"files": {self.file: 1}}

        def load_state_dict(self, state):
            pathlib.Path("restored").write_text(*state["files"])

    class Listed(fuzzcore.Oracle):
        claim = f"keeps the rule in {__file__}"

        def judge(self, trial):
            return fuzzcore.Verdict(trial.predicted != trial.labels)

        def describe(self, outcome):
            return r"breaks C:\\Users\\Jane Secret\\rules.txt and ~/secret notes/more.txt"

    @fuzzcore.hookimpl
    def fuzzcore_mutators():
        return {"stamp": Stamp}

    @fuzzcore.hookimpl
    def fuzzcore_oracles():
        return {"listed": Listed}
"""


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("No such file: '/home/Jane Doe/my data/x.bin'", "No such file: 'x.bin'"),
        ("cannot open /srv/a/x.txt at 8/255", "cannot open x.txt at 8/255"),
        (r"C:\Users\Jane Doe\x y.bin is gone", "x y.bin is gone"),
        (r"'D:\\Jane O'Neil\\d\\x.bin'", "'x.bin'"),
        (r"\\server\share\a.txt", "a.txt"),
        ("~/a b/c.txt and ~jane/q/r.txt", "c.txt and r.txt"),
        ("$HOME/a/b, ../../jane/c", "b, c"),
        ("file:///data/run=3/10:00/x", "x"),
        ("not in /home/jane", "not in ~"),
        *(
            (text, text)
            for text in ("8/255 km/h, a / b", "http://host/v2/models/x", "becomes /m/01g317")
        ),
    ],
)
def test_text_loses_its_folders_and_nothing_else(text, expected):
    assert paths.without_folders(text) == expected


def test_the_name_of_an_onnx_layer_is_not_taken_for_a_path():
    spec = "nc:layer=/features/0/Relu,threshold=1/2"
    assert paths.stored_spec(spec) == spec


def test_a_stored_path_option_is_restored_as_it_was_typed(tmp_path):
    first, second = (write(tmp_path / "my secret" / name, name) for name in ("a.npy", "b.npy"))
    for value in (first, f"{first}:{second}", r"C:\secret\a", "~/secret/a", "file:///secret/a"):
        stored = paths.stored_spec(spec := f"mine:files={value},radius=8/255")
        assert "secret" not in stored
        assert (paths.restore_spec(stored), paths.stored_spec(stored)) == (spec, stored)


def assert_no_secret(cli):
    """Check the raw bytes of every file that can be made from the corpus c."""
    for command in ("pack c -o p", "report c", "export c -o out", "export c -o f.npz"):
        assert cli(*command.split()).code == 0
    assert cli("replay", "c", "--junit", "j.xml").code == 1
    assert cli("merge", "p", "-o", "unpacked").code == 0
    made = [Path(name) for name in ("report.html", "j.xml", "out/index.csv")]
    for file in [*made, *Path("c").iterdir(), Path("unpacked/data.mdb")]:
        assert b"secret" not in file.read_bytes().lower(), file
    assert "secret" not in str([array.tolist() for array in np.load("f.npz").values()]).lower()


@pytest.fixture
def stamping(cli):
    """A campaign whose every file is in a folder that must not be named."""
    folder = Path("my secret folder").absolute()
    plugin, (x, y) = write(folder / "mine.py", PLUGIN), digits()
    np.save(folder / "stamp.npy", np.ones((1, 28, 28), np.float32))
    np.save("stamp.npy", np.zeros((1, 28, 28), np.float32))  # another file of the same name
    for row in range(8):
        Image.fromarray(x[row]).save(folder / f"{row}.png")
    seeds = write(folder / "s.csv", "".join(f"{folder}/{n}.png,{y[n]}\n" for n in range(8)))
    command = [
        *("run", shutil.copy(LENET, folder), seeds, "-o", "c", "--plugin", plugin, "--rng", 1),
        *("--mutator", f"stamp:file={folder}/stamp.npy", "--oracle", "listed", "--preset", "mul2"),
        *("--classes", write(folder / "classes.txt", "\n".join("0123456789"))),
    ]
    assert cli(*command, "--samples", 100, "--json").json["findings"]
    return command


def test_neither_a_plugin_nor_a_flag_leaks_a_path(cli, stamping):
    assert_no_secret(cli)
    finding = next(fuzzcore.open("p").findings())
    assert (finding.steps, finding.symptom, finding.seed_name) == (
        "stamped with stamp.npy",
        "breaks rules.txt and more.txt",
        f"{finding.seed_index}.png",
    )
    assert "stamp:file=stamp.npy" in Path("report.html").read_text()


def test_a_campaign_finds_the_file_of_an_option_when_it_resumes(
    cli, stamping, refused, monkeypatch, tmp_path
):
    cli(*stamping, "--samples", 300, "-o", "whole")
    assert cli("resume", "c", "--samples", 100).code == 0
    assert Path("restored").read_text() == str(tmp_path / "my secret folder/stamp.npy")
    assert cli(*stamping, "--samples", 300, "--resume", "--json").json["samples"] == 300
    assert {row[:3] for row in findings_of("c")} >= {row[:3] for row in findings_of("whole")[:1]}

    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another user"))
    monkeypatch.setattr(paths, "_saved_values", {})
    Path("my secret folder").rename("moved")
    Path("moved/stamp.npy").rename("moved/away.npy")
    resume = "resume", "c", "--plugin", "moved/mine.py", "--samples", 50
    refused(resume, "names stamp.npy")
    Path("moved/away.npy").rename("moved/stamp.npy")
    assert cli(*resume, "--json").json["samples"] == 350


def test_each_exception_has_its_own_message_without_folders(cli):
    np.save("x.npy", np.float32([[-1.5, 0.5], [1.5, 0.5], [-1.5, 1.5], [1.5, 1.5]]))
    model = """
        import numpy as np

        def predict(x):
            for a, _ in x:
                if 0 < abs(a) < 1.5:
                    raise OSError("/srv/" + "my secret/" * 99 + ("low" if a < 0 else "high"))
            return np.stack([-x[:, 0], x[:, 0]], 1)
    """
    model = f"{write('m.py', model)}:predict"
    assert cli("run", model, "x.npy", "-o", "c", "--samples", 80, "--rng", 1).code == 0
    findings = list(fuzzcore.open("c").findings())
    expected = [
        f"the model raises OSError: {'low' if f.input[0] < 0 else 'high'}" for f in findings
    ]
    assert len(set(expected)) == 2
    assert [finding.symptom for finding in findings] == expected
    assert [result["symptom"] for result in fuzzcore.replay("c").results] == expected
    assert_no_secret(cli)
