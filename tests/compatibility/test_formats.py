"""A corpus and a pack of every released format must open whole, and go on."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import fuzzcore
from fuzzcore.corpus.schema import header as schema
from fuzzcore.corpus.storage.records import Record, decode, encode
from support import RUN, files, onnx_scores, overwrite, raw_records

SAMPLES = Path(__file__).parents[1] / "formats"


KINDS = ("classifier", "regression", "table", "proof")
FIELDS = ("id", "seed_index", "oracle", "region", "predicted", "distance", "steps", "dismissed")


@pytest.mark.parametrize("name", ["corpus", "campaign.pack"])
def test_the_first_sample_opens_and_resumes(cli, name):
    shutil.copytree(SAMPLES / "1", ".", dirs_exist_ok=True)
    assert cli("check", name).code == 0
    found = list(fuzzcore.open(name).findings())
    lines = [f"{f.seed_index} {f.region} {f.predicted} {f.distance}" for f in found]
    assert lines == Path("findings.txt").read_text().splitlines()
    answers = onnx_scores("model.onnx", np.stack([finding.input for finding in found]))
    assert answers.argmax(1).tolist() == [finding.predicted for finding in found]
    after = cli(
        "resume", name, "-o", "corpus" if name == "corpus" else "new", "--samples", 500, "--json"
    )
    assert after.json["samples"] == 3500
    assert after.json["findings"] >= len(found) > 10


def contents_of(name, totals):
    opened = fuzzcore.open(name)
    contents = {
        "totals": {key: getattr(opened.summary(), key) for key in totals},
        "proofs": {claim["mutator"]: claim["seeds"] for claim in opened.claims()},
        "findings": [[getattr(f, key) for key in FIELDS] for f in opened.findings()],
    }
    return json.loads(json.dumps(contents))


@pytest.mark.parametrize("version", range(1, schema.FORMAT + 1))
@pytest.mark.parametrize("kind", KINDS)
def test_a_sample_opens_whole_and_goes_on(cli, version, kind):
    shutil.copytree(SAMPLES / str(version) / kind, ".", dirs_exist_ok=True)
    expected, before = json.loads(Path("expected.json").read_text()), files()
    for name in ("corpus", "campaign.pack"):
        assert cli("check", name, "--salvage", f"saved-{name}").code == 0
        assert contents_of(name, expected["totals"]) == expected
        assert contents_of(f"saved-{name}", expected["totals"]) == expected
    assert before.items() <= files().items()  # readers migrate in memory
    merged = fuzzcore.merge(["corpus", "campaign.pack"], "merged")
    assert contents_of("merged", expected["totals"]) == expected
    stored = fuzzcore.open("corpus").summary()
    assert (merged.claim, merged.doubts) == (stored.claim, stored.doubts)
    assert cli("replay", "corpus").code == 1

    more = () if kind == "proof" else ("--samples", 300)
    after = cli("resume", "corpus", *more, "--json").json
    assert after["samples"] >= expected["totals"]["samples"] + (300 if more else 0)
    assert after["findings"] >= expected["totals"]["findings"]
    assert decode(b"header", raw_records("corpus")[b"header"]).facts["format"] == schema.FORMAT
    assert cli("check", "corpus").code == 0
    assert cli("pack", "corpus", "-o", "campaign.pack").code == 0


def test_a_campaign_of_format_1_keeps_its_rule_and_says_which(cli):
    shutil.copytree(SAMPLES / "1" / "table", ".", dirs_exist_ok=True)
    after = fuzzcore.resume("corpus", samples=3000)
    assert "unless it is within the radius of a seed of another class" in after.claim
    assert fuzzcore.open("corpus").header.settings["oracle"] == ["fuzzcore/adjacency:within=radius"]
    assert after.abstained > 0


def test_a_gate_assumes_no_attempts_that_format_1_did_not_count():
    shutil.copytree(SAMPLES / "1" / "table", ".", dirs_exist_ok=True)
    stored = fuzzcore.open("corpus").summary()
    assert stored.doubts["unsearched"] == stored.seeds - stored.seeds_broken == 10
    assert stored.gated(0.7).gate["reason"].startswith("inconclusive")
    assert fuzzcore.resume("corpus", samples=5000, fail_above=0.7).gate["passed"]


def test_a_gate_counts_proofs_of_format_1_once_they_are_made_again():
    shutil.copytree(SAMPLES / "1" / "proof", ".", dirs_exist_ok=True)
    assert fuzzcore.open("corpus").summary().gated(0.5).gate["reason"].startswith("inconclusive")
    fuzzcore.resume("corpus")
    assert fuzzcore.open("corpus").summary().gated(0.5).gate["passed"]


def test_an_undoing_of_format_1_outlasts_an_older_dismissal():
    shutil.copytree(SAMPLES / "1" / "classifier", ".", dirs_exist_ok=True)
    first = next(f.id for f in fuzzcore.open("corpus").findings() if f.dismissed)
    fuzzcore.dismiss("corpus", first, undo=True)
    assert fuzzcore.merge(["campaign.pack", "corpus"], "merged").dismissed == 2


def test_a_newer_format_is_refused(cli):
    cli(*RUN, "--samples", 10)
    overwrite("c", b"header", encode(b"header", Record({"format": schema.FORMAT + 1})))
    assert "Upgrade fuzzcore" in cli("status", "c").err
