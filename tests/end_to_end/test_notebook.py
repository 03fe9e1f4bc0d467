"""Progress and results in a notebook."""

import base64
import io
import re
import subprocess
import sys
import textwrap
from dataclasses import replace

import nbclient
import nbformat
import numpy as np
from bs4 import BeautifulSoup
from PIL import Image

import fuzzcore
from support import LENET, SEEDS

SMALL = {"max_seeds": 20, "radius": 9, "rng": 1, "samples": 500, "mutator": "sphere"}
ARGUMENTS = f"{str(LENET)!r}, {str(SEEDS)!r}, max_seeds=20, radius=9"


def page(value):
    return BeautifulSoup(value._repr_html_(), "html.parser")


def test_a_real_kernel_shows_one_line_of_progress_and_the_results(monkeypatch, tmp_path):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    cells = [
        """
        import os, signal, torch, fuzzcore

        class Grain(fuzzcore.Mutator):
            def mutate(self, parents, step):
                return parents.inputs + torch.randn(parents.inputs.shape, generator=step.rng)

        class Interrupting(Grain):
            def mutate(self, parents, step):
                os.kill(os.getpid(), signal.SIGINT)
                return super().mutate(parents, step)
        """,
        f"summary = fuzzcore.run({ARGUMENTS}, mutator=Grain, samples=1000)\nsummary",
        "next(summary.corpus.findings())",
        "fuzzcore.resume(summary.corpus, mutator=Grain(), samples=500, workers=2).workers",
        f"""
        try:
            fuzzcore.run({ARGUMENTS}, mutator=Interrupting, corpus="c")
        except KeyboardInterrupt:
            pass
        """,
    ]
    sources = [nbformat.v4.new_code_cell(textwrap.dedent(cell).strip()) for cell in cells]
    notebook = nbclient.NotebookClient(nbformat.v4.new_notebook(cells=sources)).execute()
    _, ran, finding, resumed, interrupted = (
        [output.data for output in cell.outputs if "data" in output] for cell in notebook.cells
    )
    progress, summary = ran
    assert "1,000 samples" in progress["text/plain"]
    assert '<progress value="1.000">' in progress["text/html"]
    assert "seeds broken" in summary["text/html"]
    assert finding[0]["text/html"].count("<img") == 3
    progress, workers = resumed
    assert ("1,500 samples" in progress["text/plain"], workers["text/plain"]) == (True, "2")
    (progress,) = interrupted
    assert progress["text/plain"].endswith("interrupted, and saved")


def test_ipython_in_a_terminal_shows_no_progress():
    code = f"import fuzzcore; print(fuzzcore.run({ARGUMENTS}, samples=300).samples)"
    command = [sys.executable, "-m", "IPython", "--ipython-dir=.", "-c", code]
    assert subprocess.run(command, capture_output=True, text=True).stdout == "300\n"


def test_a_finding_shows_its_seed_its_mutant_and_their_difference():
    finding = next(fuzzcore.run(LENET, SEEDS, **SMALL).corpus.findings())
    urls = (image["src"].partition(",")[2] for image in page(finding).find_all("img"))
    seed, mutant, change = (np.array(Image.open(io.BytesIO(base64.b64decode(u)))) for u in urls)
    assert np.array_equal(seed, np.rint(255 * finding.seed[0]))
    assert np.array_equal(mutant, np.rint(255 * finding.input[0]))
    assert (change[mutant > seed] >= 128).all()
    assert (change[mutant < seed] <= 128).all()
    row = replace(finding, input=np.ones(2), seed=np.zeros(2), steps="age: 25 to 28")
    assert (page(row).find("img"), "age: 25 to 28" in page(row).text) == (None, True)


def test_the_users_text_is_shown_as_text():
    text = "<script>alert(1)</script>"
    summary = fuzzcore.run(LENET, SEEDS, **SMALL)
    finding = next(summary.corpus.findings())
    names = "seed_name", "symptom", "steps", "mutator", "oracle", "trigger", "label", "predicted"
    named = {
        "mutators": {text: summary.mutators["sphere"]},
        "coverage": {text: {"covered": 1, "total": None}},
        "gate": {"passed": False, "reason": text},
    }
    for value, count in (
        (replace(finding, **dict.fromkeys(names, text)), len(names)),
        (replace(summary, model=text, claim=text, **named), 5),
    ):
        assert (page(value).find("script"), page(value).text.count(text)) == (None, count)


def test_a_corpus_shows_its_closest_findings_without_torch_or_ipython():
    findings = fuzzcore.run(LENET, SEEDS, corpus="c", **SMALL).corpus.findings()
    code = """if True:
        import sys, fuzzcore
        print(fuzzcore.open("c")._repr_html_().encode("ascii", "replace"))
        assert not {"torch", "IPython"} & sys.modules.keys()
    """
    shown = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    closest = sorted(findings, key=lambda finding: finding.distance)[:5]
    assert re.findall(r">(f[0-9a-f]{12})<", shown.stdout) == [finding.id for finding in closest]
