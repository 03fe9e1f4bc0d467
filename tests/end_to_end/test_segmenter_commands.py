"""Every command on a segmenter's campaign: it works, or refuses at once."""

import os

import pytest

import fuzzcore
from support import write
from support_segmenters import write_scenes

MODELS = """
    from support_segmenters import ByColour

    def blind():
        return ByColour(blind=14)

    def perfect():
        return ByColour(after=lambda logits: logits.softmax(1))
"""
MOVES = ("--mutator", "translate:low=-40%,high=40%", "--mutator", "reflect", "--coverage", "none")


@pytest.fixture
def seeds():
    write("m.py", MODELS)
    write_scenes("a", [(40, 64), (60, 44), (45, 50)] * 2)
    return "a/images", "--label", "a/masks"


def test_a_campaign_is_resumed_extended_minimized_replayed_and_compared(cli, seeds):
    search = (*seeds, *MOVES, "--samples", 150, "--rng", 1)
    assert cli("run", "m.py:blind", *search, "-o", "c", "--fail-above", 0).code == 1
    write_scenes("b", [(60, 64), (30, 30)], seed=1)
    assert cli("add", "c", "b/images", "--label", "b/masks", "--json").json["seeds"] == 8
    found = cli("resume", "c", "--samples", 100, "--json").json["findings"]
    assert fuzzcore.minimize("c", queries=300).improved
    assert fuzzcore.replay("c").still_failing == found > 0
    assert fuzzcore.replay("c", model="m.py:perfect").still_failing == 0
    assert cli("run", "m.py:perfect", *search, "-o", "d").code == 0
    for command in (["compare", "c", "d"], ["report", "c", "-o", "r.html"], ["check", "c"]):
        assert cli(*command).code == 0
    assert fuzzcore.resume("c", model="m.py:perfect", new_model=True, samples=20).fixed == found


def test_conditions_has_a_gate_on_the_mean_iou(cli, seeds):
    gate = (*seeds, "--mutator", "translate", "--levels", 1, "--fail-below", "98%")
    assert cli("conditions", "m.py:perfect", *gate).code == 0
    assert cli("conditions", "m.py:blind", *gate).code == 1


def test_commands_for_classifiers_refuse(cli, refused, seeds):
    for command in (["verify", "-o", "v"], ["rank"], ["adequacy"]):
        refused([command[0], "m.py:perfect", *seeds, *command[1:]])
    assert cli("run", "m.py:blind", *seeds, *MOVES, "--samples", 60, "-o", "c").code == 0
    refused(["harden", "c", "-o", "h.pt"], "segmentation")


@pytest.mark.slow
def test_workers_find_what_a_replay_confirms(cli, seeds, monkeypatch, request):
    monkeypatch.setenv("PYTHONPATH", str(request.path.parents[1]), prepend=os.pathsep)
    search = (*seeds, *MOVES, "--samples", 200, "--workers", 2, "--threads", 1, "--json")
    found = cli("run", "m.py:blind", *search, "-o", "c").json["findings"]
    assert fuzzcore.replay("c").still_failing == found > 0
