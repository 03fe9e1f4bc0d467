"""Plugins as their authors meet them, mistakes included."""

import os
import sys
import textwrap
import warnings
from pathlib import Path

import numpy as np
import pytest

import fuzzcore
from support import (
    LENET,
    RUN,
    SEEDS,
    assert_valid,
    counts_of,
    findings_of,
    finish,
    onnx_scores,
    process,
    write,
)

MUTATOR = """
import sys, torch, fuzzcore

class Mine(fuzzcore.Mutator):
    '''Grain.'''

    def __init__(self, setup, *, strength: float = 0.1, after: int = 0):
        self.strength, self.calls = strength, -after

    def mutate(self, parents, step):
        x = parents.inputs
        noise = torch.randn(x.shape, generator=step.rng, device=x.device)
        self.calls += 1
        if self.calls <= 0:
            return x + noise
        {}

@fuzzcore.hookimpl
def fuzzcore_mutators():
    return dict(mine=Mine)
"""
GRAIN = MUTATOR.format("return x + self.strength * noise")
MINE = "--plugin", "mine.py", "--mutator"


def assert_findings_are_real(corpus, norm, radius):
    findings = list(fuzzcore.open(corpus).findings())
    inputs, seeds = (np.stack([getattr(f, name) for f in findings]) for name in ("input", "seed"))
    assert_valid(inputs, seeds, norm, radius)
    assert (onnx_scores(LENET, inputs).argmax(1) != [f.label for f in findings]).all()


def test_the_plugin_in_the_manual_runs_as_written(cli):
    manual = (Path(__file__).parents[2] / "docs/plugin-tutorial.md").read_text()
    write("shift.py", manual.partition("```python\n")[2].partition("```")[0])
    flags = "--plugin", "shift.py", "--mutator", "shift:most=4", "--samples", 2000, "--json"
    assert cli(*RUN, *flags, "--radius", 1).json["mutators"]["shift"]["findings"] > 0
    for finding in fuzzcore.open("c").findings():
        move = int(finding.steps.split()[2])
        assert 0 < abs(move) <= 4
        assert np.array_equal(finding.input, np.roll(finding.seed, move, 2))
        assert onnx_scores(LENET, finding.input[None]).argmax() != finding.label


@pytest.mark.parametrize(("norm", "radius"), [("l2", 9), ("linf", 0.6), ("l1", 200), ("l0", 150)])
@pytest.mark.parametrize("strength", [3, 1e30])
def test_a_mutators_huge_values_are_brought_back_into_the_ball(cli, norm, radius, strength):
    write("mine.py", GRAIN)
    ball = "--norm", norm, "--radius", radius
    assert cli(*RUN, *ball, *MINE, f"mine:strength={strength}", "--samples", 1000).code == 0
    assert_findings_are_real("c", norm, radius)


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("return x[:, 0]", "of shape"),
        ("return x[1:]", "of shape"),
        ("return x / 0", "NaN or infinity"),
        ("return x.index_fill(0, torch.tensor(3), torch.nan)", "NaN or infinity"),
        ("return (x * 255).byte()", "torch.uint8"),
        ("return x.numpy()", "ndarray"),
        ("return None", "NoneType"),
        ("return fuzzcore.Mutants(x, torch.full((len(x),), 10**6))", "parents outside"),
        ("raise KeyError('oops')", "KeyError: 'oops'"),
        ("sys.exit(0)", "SystemExit"),
    ],
)
def test_a_faulty_mutator_is_named_and_corrupts_nothing(cli, body, words):
    write("mine.py", MUTATOR.format(body))
    broke = cli(*RUN, *MINE, "mine:after=2", "--samples", 100_000)
    assert broke.code == 3
    assert "the mutator 'mine' (from mine.py)" in broke.err
    assert words in broke.err
    assert "Traceback" not in broke.err
    saved = fuzzcore.open("c").summary()
    assert saved.stopped == "error"
    cli(*RUN, *MINE, "mine:after=2", "--samples", saved.samples, "-o", "healthy")
    assert findings_of("c") == findings_of("healthy") != []
    assert counts_of("c") == counts_of("healthy")
    write("mine.py", GRAIN)
    assert cli("resume", "c", "--samples", 500, "--json").json["samples"] == saved.samples + 500


def test_a_mutator_cannot_change_the_seeds(cli):
    body = "parents.seeds.zero_(); parents.labels.zero_(); parents.seed_ids.zero_()"
    write("mine.py", MUTATOR.format(f"{body}; return x.add_(noise)"))
    cli(*RUN, *MINE, "mine", "--samples", 3000)
    write("mine.py", MUTATOR.format("return x + noise"))
    cli(*RUN, *MINE, "mine", "--samples", 3000, "-o", "polite")
    assert findings_of("c") == findings_of("polite") != []


def test_an_oracle_cannot_change_what_is_stored(cli):
    source = """
        import fuzzcore

        class Vandal(fuzzcore.Oracle):
            def judge(self, trial):
                for tensor in (trial.inputs, trial.scores, trial.predicted, trial.seed_ids):
                    tensor.zero_()
                return fuzzcore.Verdict(failed=trial.predicted < 0)

        @fuzzcore.hookimpl
        def fuzzcore_oracles():
            return {"vandal": Vandal}
    """
    flags = "--plugin", write("vandal.py", source), "--oracle", "vandal"
    cli(*RUN, *flags, "--oracle", "label", "--samples", 2000)
    cli(*RUN, "--oracle", "label", "--samples", 2000, "-o", "alone")
    assert findings_of("c") == findings_of("alone") != []


def test_a_mutator_that_changes_nothing_ends_the_campaign(cli):
    write("mine.py", MUTATOR.format("return x"))
    stalled = cli(*RUN, *MINE, "mine", "--batch-size", 8)
    assert stalled.code == 3
    assert "equal to its seed" in stalled.err
    assert fuzzcore.open("c").summary().samples == 0


@pytest.mark.parametrize(
    "source",
    [
        "import a_missing_package",
        "def broken(:",
        "raise SystemExit",
        "import fuzzcore\n@fuzzcore.hookimpl\ndef fuzzcore_mutator(): return {}",
        "import fuzzcore\n@fuzzcore.hookimpl\ndef fuzzcore_mutators(): return [1]",
        "def fuzzcore_mutators(): return {}",
    ],
)
def test_a_broken_plugin_is_a_warning_until_it_is_needed(cli, source):
    write("mine.py", source)
    unused = cli(*RUN, "--plugin", "mine.py", "--samples", 100, "--json")
    assert unused.json["samples"] == 100
    assert unused.err.startswith("warning: the plugin mine.py failed to load")
    needed = cli(*RUN, *MINE, "mine", "-o", "other")
    assert needed.code == 2
    assert "It may be in mine.py" in needed.err


def test_a_broken_installed_plugin_does_not_hide_the_others():
    for name, source in (("a_broken", "import a_missing_package"), ("b_grain", GRAIN)):
        write(f"site/{name}.py", source)
        info = f"site/{name}-1.0.dist-info"
        write(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
        write(f"{info}/entry_points.txt", f"[fuzzcore]\n{name} = {name}\n")
    flags = "--mutator", "mine", "--samples", 100, "--json"
    with process(*RUN, *flags, env=os.environ | {"PYTHONPATH": "site"}) as child:
        result = finish(child)
    assert list(result.json["mutators"]) == ["mine"]
    assert "a_broken 1.0 failed to load" in result.err


def test_a_plugin_with_a_built_in_name_does_not_replace_the_built_in(cli):
    write("mine.py", MUTATOR.format("raise AssertionError").replace("mine=", "sphere="))
    assert cli(*RUN, "--plugin", "mine.py", "--samples", 100).code == 0
    clash = cli(*RUN, *MINE, "sphere", "-o", "other")
    assert clash.code == 2
    assert "fuzzcore/sphere or mine/sphere" in clash.err
    assert cli(*RUN, *MINE, "fuzzcore/sphere", "-o", "other", "--samples", 100).code == 0


def test_several_mutators_share_the_budget(cli):
    write("mine.py", GRAIN)
    flags = *MINE, "mine", "--mutator", "sphere", "--mutator", "sphere:solid=true,as=ball"
    totals = cli(*RUN, *flags, "--samples", 301, "--json").json
    samples = {name: counts["samples"] for name, counts in totals["mutators"].items()}
    assert samples == {"mine": 101, "sphere": 100, "ball": 100}
    assert sum(m["findings"] for m in totals["mutators"].values()) == totals["findings"]
    assert totals["failure_rate"]["rate"] == totals["mutators"]["sphere"]["failures"] / 100


def test_options_are_parsed_by_their_annotations(cli):
    source = """
        import fuzzcore, typing

        class Typed(fuzzcore.Mutator):
            def __init__(self, setup, *, a: float, b: list[int] = (), c: bool = False,
                         d: typing.Literal["x", "y"] = "x", e=0.5):
                print("got", (a, b, c, d, e), setup.shape, setup.bounds, setup.radius, setup.norm)

            def mutate(self, parents, step):
                return 1 - parents.inputs

        @fuzzcore.hookimpl
        def fuzzcore_mutators():
            return {"mine": Typed}
    """
    write("mine.py", source)
    result = cli(*RUN, *MINE, "mine:a=1/4,b=3:5,c=true,d=y,e=2", "--samples", 10, "--json")
    assert "got (0.25, [3, 5], True, 'y', 2.0) (1, 28, 28) (0.0, 1.0) 9.0 l2" in result.err
    assert result.json["samples"] == 10
    assert "needs the option 'a'" in cli(*RUN, *MINE, "mine", "-o", "other").err


def test_the_catalogue_lists_options_and_origins(cli):
    write("mine.py", GRAIN)
    listed = cli("plugins", "--plugin", "mine.py", "--json").json
    mutators = {entry["name"]: entry for entry in listed["mutators"]}
    assert (mutators["mine"]["origin"], mutators["mine"]["description"]) == ("mine.py", "Grain.")
    assert mutators["sphere"]["origin"] == f"fuzzcore {fuzzcore.__version__}"
    assert "mul2" in cli("plugins").out
    assert "reject=none | different | same | all  (default none)" in cli("plugins", "adjacency").out


def test_the_catalogue_lists_tasks_with_their_options(cli):
    example = "--plugin", Path(__file__).parents[2] / "plugins/example/fuzzcore_example.py"
    tasks = {task["name"]: task for task in cli("plugins", *example, "--json").json["tasks"]}
    assert tasks["classification"]["options"] == []
    assert "length=a whole number  (default 2)" in cli("plugins", "shortlist", *example).out


def test_import_file_leaves_installed_packages_ahead_of_the_files_folder(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    before = list(sys.path), list(warnings.filters)
    module = fuzzcore.import_file(Path(write("folder/random.py", "value = 1")))
    assert (module.value, sys.modules["random"] is module) == (1, False)
    assert (sys.path[:-1], warnings.filters) == before
    assert sys.path[-1] == str(Path("folder").resolve())


def test_a_components_state_survives_a_resume(cli):
    state = """
        def state_dict(self):
            return {"calls": self.calls, "tensor": torch.tensor([self.calls])}

        def load_state_dict(self, state):
            self.calls = state["tensor"].item()
            print("restored", state["calls"], self.calls)
    """
    methods = textwrap.indent(textwrap.dedent(state), "    ")
    write("mine.py", MUTATOR.format(f"return x + noise\n{methods}"))
    cli(*RUN, *MINE, "mine", "--samples", 1)
    assert "restored 1 1" in cli("resume", "c", "--samples", 1).out


def test_listeners_hear_of_saved_findings_and_one_that_raises_is_dropped(caplog):
    heard = []

    class Listener:
        @fuzzcore.hookimpl
        def fuzzcore_findings(self, findings):
            heard.extend((f.seed_index, f.outcome) for f in findings)

    class Dashboard:
        @fuzzcore.hookimpl
        def fuzzcore_progress(self, summary):
            raise ConnectionError

    plugins = [Listener(), Dashboard()]
    fuzzcore.run(LENET, SEEDS, corpus="c", radius=9, samples=3000, plugin=plugins)
    assert sorted(heard) == [(f.seed_index, f.outcome) for f in fuzzcore.open("c").findings()] != []
    assert caplog.text.count("will not notify it again") == 1
