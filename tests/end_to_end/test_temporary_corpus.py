"""A campaign in Python without `corpus=`."""

import copy
import dataclasses
import gc
import json
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch

import fuzzcore
from support import LENET, SEEDS, findings_of, offering, write

SMALL = {"max_seeds": 20, "radius": 9, "rng": 1, "samples": 500, "mutator": "sphere"}


@pytest.fixture
def folders(tmp_path_factory, monkeypatch):
    """Return a function that lists the temporary corpora."""
    folder = tmp_path_factory.mktemp("temporary")
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    monkeypatch.setenv("TMPDIR", str(folder))

    def corpora():
        gc.collect()
        return list(folder.glob("fuzzcore-*"))

    return corpora


def run(**settings):
    return fuzzcore.run(LENET, SEEDS, **SMALL | settings)


def state_files():
    return [path for path in Path(os.environ["XDG_STATE_HOME"]).rglob("*") if path.is_file()]


class Stopping(fuzzcore.Mutator):
    def __init__(self, stop, at):
        self.stop, self.calls_left = stop, at

    def mutate(self, parents, step):
        self.calls_left -= 1
        if not self.calls_left:
            self.stop()
        return parents.inputs + torch.randn(parents.inputs.shape, generator=step.rng)


def test_the_folder_lasts_just_as_long_as_anything_reads_it(folders):
    summary = run()
    reader = fuzzcore.open(str(summary.corpus.path))
    count = summary.findings
    del summary
    assert len(folders()) == 1
    findings = reader.summary().gated(0.5).corpus.findings()
    del reader
    assert len(folders()) == 1
    assert len(list(findings)) == count > 0
    assert folders() == list(Path().iterdir()) == []


def test_every_function_takes_the_corpus_and_the_state_folder_stays_empty(folders):
    def from_file(setup, *, file: str):
        return setup.mutator("sphere")

    spec = f"mine:file={Path(write('options.txt', 'x')).resolve()}"
    plugin = offering(mutators={"mine": from_file})
    corpus = run(mutator=spec, plugin=plugin).corpus
    assert fuzzcore.resume(corpus, samples=100, plugin=plugin).corpus.path == corpus.path
    assert fuzzcore.replay(corpus, plugin=plugin).still_failing > 0
    assert fuzzcore.minimize(corpus, queries=300, plugin=plugin).improved > 0
    fuzzcore.sweep(LENET, SEEDS, corpus=corpus, max_seeds=20, mutator="reflect", plugin=plugin)
    fuzzcore.write_report(run().corpus, "report.html")
    fuzzcore.export(run().corpus, "findings.npz")
    fuzzcore.pack(corpus, "kept.pack")
    assert findings_of("kept.pack") == findings_of(corpus)
    assert state_files() == []


def test_a_merge_makes_an_ordinary_corpus_of_a_temporary_one(folders, cli):
    count = fuzzcore.merge([run().corpus], "kept").findings
    assert (folders(), len(state_files())) == ([], 1)
    assert cli("replay", "kept", "--json").code == 1
    assert len(findings_of("kept")) == count > 0


def test_the_corpus_is_no_part_of_the_totals(folders):
    summary = run()
    fields = {field.name for field in dataclasses.fields(summary)}
    assert json.loads(json.dumps(summary.as_dict())).keys() == fields - {"_least"}
    assert vars(summary).keys() == fields
    assert "corpus" not in fields
    assert pickle.loads(pickle.dumps(summary)) == copy.deepcopy(summary) == summary
    assert run(corpus="c").corpus.path == Path("c").absolute()


@pytest.mark.parametrize(
    ("stop", "error"),
    [
        (lambda: signal.raise_signal(signal.SIGINT), KeyboardInterrupt),
        (lambda: 1 / 0, fuzzcore.RunError),
    ],
)
def test_work_is_kept_after_ctrl_c_or_an_error(folders, caplog, stop, error):
    with pytest.raises(error) as raised:
        run(mutator=Stopping(stop, at=3), samples=100_000)
    path, count = raised.value.summary.corpus.path, raised.value.summary.findings
    assert str(path) in raised.value.__notes__[0]
    assert str(path) in caplog.text
    del raised
    caplog.clear()
    assert folders() == [path.parent]
    assert len(findings_of(path)) == count > 0
    assert state_files() == []


def test_a_script_leaves_no_folder_unless_work_would_be_lost(folders):
    script = f"""
        import fuzzcore

        class Broken(fuzzcore.Mutator):
            def mutate(self, parents, step):
                raise KeyError

        arguments = {str(LENET)!r}, {str(SEEDS)!r}
        summary = fuzzcore.run(*arguments, **{SMALL})
        print(summary.samples)
        fuzzcore.run(*arguments, max_seeds=20, mutator=Broken)
    """
    done = subprocess.run([sys.executable, write("s.py", script)], capture_output=True, text=True)
    assert (done.stdout, "raised KeyError" in done.stderr) == ("500\n", True)
    assert folders() == []


def test_a_refused_call_leaves_no_folder(folders):
    for settings in ({"mutator": "none-such"}, {"resume": True}):
        with pytest.raises(fuzzcore.InputError):
            run(**settings)
    assert folders() == []
