"""Commands, their JSON and their exit codes."""

import json
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import fuzzcore
from support import LENET, RUN, SEEDS, digits, findings_of, finish, process, write

KEYS = {
    *("seeds", "seeds_skipped", "seeds_tried", "radius", "norm", "rng", "samples", "queries"),
    *("surrogate_queries", "rejected", "failures", "abstained", "findings", "seeds_broken"),
    *("class_pairs", "regions", "seconds", "coverage", "mutators", "stopped"),
}
MUTATOR_KEYS = {"samples", "failures", "findings", "seeds_tried", "seeds_broken", "seconds"}
MUTATOR_KEYS |= {"seeds_attempted", "success_rate", "target_rate"}


def test_json_has_the_same_totals_everywhere(cli):
    totals = cli(*RUN, "--samples", 500, "--json").json
    assert totals.keys() >= KEYS
    assert totals["mutators"]["sphere"].keys() == MUTATOR_KEYS
    assert totals["regions"] == {"ball": {k: totals[k] for k in ("findings", "seeds_broken")}}
    assert cli("status", "c", "--json").json == totals
    summary = fuzzcore.open("c").summary()
    assert {key: getattr(summary, key) for key in totals} == totals


def test_the_manual_names_every_json_key_of_run(cli):
    manual = (Path(__file__).parents[2] / "docs/results.md").read_text()
    assert [k for k in cli(*RUN, "--samples", 10, "--json").json if f"`{k}`" not in manual] == []


def test_the_manual_names_every_json_key_of_the_other_commands(cli):
    manual = (Path(__file__).parents[2] / "docs/results.md").read_text()
    cli(*RUN, "--samples", 10)
    few = f"{LENET} {SEEDS} --max-seeds 10"
    for command in (
        *("report c", "export c -o out", "minimize c", "replay c", "compare c c", "prune c"),
        *("pack c -o p", "check c --salvage s", f"rank {few}", f"adequacy {few} --mutants 1"),
    ):
        keys = json.loads(cli(*command.split(), "--json").out)
        assert [key for key in keys if f"`{key}`" not in manual] == []


def test_a_model_that_prints_does_not_spoil_the_json():
    source = """
        import os, torch
        print("loading")
        os.write(1, b"from C")
        net = torch.nn.Flatten()
    """
    np.savez("x.npz", x=digits()[0][:5])
    model = f"{write('net.py', source)}:net"
    with process("run", model, "x.npz", "-o", "c", "--samples", 10, "--json") as child:
        result = finish(child)
    assert result.json["samples"] == 10
    assert "from C" in result.err


def test_the_demo_needs_no_arguments_and_its_suggested_commands_work(cli):
    lines = cli("demo", "--samples", 5000).out.splitlines()
    assert fuzzcore.open("fuzzcore-demo").summary().findings > 0
    advice = [shlex.split(line, comments=True)[1:] for line in lines[lines.index("Next:") + 1 : -1]]
    assert [command[0] for command in advice] == ["report", "export", "resume", "status"]
    for command in advice:
        assert cli(*command, *["--samples", 10] * (command[0] == "resume")).code == 0
    assert cli("demo", "--samples", 10).code == 0
    assert fuzzcore.open("fuzzcore-demo-2").summary().samples == 10


def test_a_campaign_stops_at_its_time_limit(cli):
    totals = cli(*RUN, "--time", "0.2s", "--json").json
    assert totals["stopped"] == "time"
    assert totals["seconds"] >= 0.2


def test_the_gate_counts_broken_and_skipped_seeds(cli):
    gated = cli(*RUN, "--samples", 1000, "--fail-above", 0, "--json")
    totals = json.loads(gated.out)
    assert (gated.code, totals["gate"]["passed"]) == (1, False)
    assert totals["seeds_skipped"] > 0
    bad = totals["seeds_broken"] + totals["seeds_skipped"]
    for limit, is_above in ((f"{bad / 10}%", False), ((bad - 1) / 1000, True)):
        gate = json.loads(cli("status", "c", "--fail-above", limit, "--json").out)["gate"]
        assert gate["reason"].startswith("inconclusive") != is_above


def test_the_gate_fails_if_a_seed_was_never_tried(cli):
    gated = cli(*RUN, "--samples", 900, "--fail-above", "100%")
    assert gated.code == 1
    assert "never tried" in gated.out


def test_a_campaign_file_equals_its_flags_and_flags_override_it(cli):
    text = """
        model = "lenet.onnx"
        seeds = "seeds.npz"
        corpus = "out"
        radius = "18/2"
        preset = "mul2"
        oracle = ["label"]
        rng = 1
        samples = 1e6
    """
    campaign = write("project/campaign.toml", text)
    for source in (LENET, SEEDS):
        shutil.copy(source, "project")
    assert cli("run", campaign, "--samples", 500, "--json").json["samples"] == 500
    cli(*RUN, "--oracle", "label", "--samples", 500)
    fuzzcore.run(campaign, corpus="python", samples=500)
    assert findings_of("project/out") == findings_of("c") == findings_of("python") != []


def test_flags_override_a_plugins_preset(cli):
    source = """
        import fuzzcore, pathlib

        @fuzzcore.hookimpl
        def fuzzcore_presets():
            return {"mine": pathlib.Path("mine.toml")}
    """
    write("mine.toml", 'norm = "linf"\nradius = "8/255"\nsamples = 50')
    flags = "--plugin", write("mine.py", source), "--preset", "mine", "--samples", 20, "--json"
    totals = cli("run", LENET, SEEDS, "-o", "c", *flags).json
    assert (totals["norm"], totals["radius"], totals["samples"]) == ("linf", 8 / 255, 20)
    assert "L-infinity distance 8/255" in totals["claim"]


def test_python_refuses_an_unknown_keyword():
    with pytest.raises(fuzzcore.InputError, match="Did you mean 'radius'"):
        fuzzcore.run(LENET, SEEDS, corpus="c", radios=2)


def test_main_leaves_the_allocator_alone_when_another_program_calls_it(cli, monkeypatch):
    def fail(*arguments, **options):
        raise OSError("refused")

    monkeypatch.setattr("ctypes.CDLL", fail)
    assert cli(*RUN, "--samples", 10, "--max-seeds", 10).code == 0


def test_reading_a_corpus_imports_no_torch_and_leaves_loggers_and_warning_filters_alone(cli):
    cli(*RUN, "--samples", 200, "--max-seeds", 20)
    source = """
        import logging, sys, warnings
        import numpy  # Importing NumPy adds filters of its own.
        import fuzzcore

        def host_state():
            loggers = logging.getLogger(), logging.getLogger("fuzzcore")
            settings = [(each.level, each.propagate, list(each.handlers)) for each in loggers]
            return list(warnings.filters), settings

        before = host_state()
        fuzzcore.open("c").summary()
        fuzzcore.write_report("c")
        fuzzcore.compare(["c", "c"])
        fuzzcore.export("c", "out")
        assert not {"skimage", "scipy"} & sys.modules.keys()
        assert fuzzcore.export("c", "out.npz") > 0
        fuzzcore.dismiss("c", next(fuzzcore.open("c").findings()).id)
        assert "skimage" in sys.modules and "torch" not in sys.modules
        assert host_state() == before
    """
    subprocess.run([sys.executable, write("host.py", source)], check=True)


def test_a_closed_pipe_changes_neither_the_work_nor_the_exit_code():
    command = [sys.executable, "-m", "fuzzcore", "run", LENET, SEEDS, "-o", "c", "--samples", "50"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as child:
        child.stdout.close()
        assert (child.stderr.read(), child.wait()) == (b"", 0)
    assert fuzzcore.open("c").summary().samples == 50
