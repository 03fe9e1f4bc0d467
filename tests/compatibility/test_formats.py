"""A corpus and a pack of every released format must open undamaged, and resume."""

import json
import re
import shutil
from itertools import product
from pathlib import Path

import numpy as np
import pytest

import fuzzcore
from fuzzcore.corpus.schema.header import FORMAT
from fuzzcore.corpus.storage.records import Record, decode, encode
from support import DENSE, RUN, files, onnx_scores, overwrite, raw_records

SAMPLES = Path(__file__).parents[1] / "formats"


KINDS = ("classifier", "regression", "table", "proof")
FIELDS = ("id", "seed_index", "oracle", "region", "predicted", "distance", "steps", "dismissed")


@pytest.mark.parametrize("name", ["corpus", "campaign.pack"])
def test_the_oldest_sample_of_format_1_opens_and_resumes(cli, name):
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


@pytest.mark.parametrize(
    ("version", "kind"), [*product(range(1, FORMAT + 1), KINDS), (2, "detector")]
)
def test_a_sample_of_each_format_opens_merges_and_resumes(cli, version, kind):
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
    assert decode(b"header", raw_records("corpus")[b"header"]).meta["format"] == FORMAT
    assert cli("check", "corpus").code == 0
    assert cli("pack", "corpus", "-o", "campaign.pack").code == 0


def test_a_campaign_of_format_1_keeps_its_adjacency_rule_and_states_it(cli):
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
    overwrite("c", b"header", encode(b"header", Record({"format": FORMAT + 1})))
    assert "Upgrade fuzzcore" in cli("status", "c").err


#: The keys of format 2. A change here is a change of the format, which needs a migration.
HEADER_KEYS = """format id revision settings components task space outputs labelled profiled model
    weights plugins intake model_id weights_digest definition_digest fingerprint others habits
    anatomy versions frame changes first_seeds levels"""
SUMMARY_KEYS = """model against surrogates task claim seeds seeds_skipped seeds_tried classes radius
    norm rng samples queries surrogate_queries rejected failures abstained findings seeds_broken
    median_least_distance triggers kinds seeds_dropped uncounted changes conditions
    class_pairs fixed dismissed seeds_dismissed failure_rate regions seconds last_finding_seconds
    plateau_seconds coverage queue mutators claims limits stopped doubts workers gate quality"""
FINDING_KEYS = """oracle region seed outcome symptom label predicted against confidence distance
    mutator steps notes checksum model fate minimized relabelled trigger uncounted unconfirmed"""
FLAG_KEYS = """attempted tried broken on_target failed flat judged steps crowded visits random
    broken_at nearness random_nearness random_slack start code other_class seeds_shown pairs
    neurons seeds_read delays added_at"""
COUNTER_KEYS = """samples rejected failures abstained aimed unguided_samples unguided_failures
    mutator_seconds confusion"""
HISTORY_KEYS = "seconds samples queries failures findings seeds_broken class_pairs time coverage/nc"
PROOF_KEYS = """brightness/standing brightness/done brightness/cursor brightness/checksum
    brightness/cases brightness/seconds brightness/parameters"""
QUEUE_KEYS = "seed_ids slots keys goals owners radii gaps marks picks efforts later_efforts misses"
#: By a pattern for a record's key: the keys of its JSON, and of its arrays. A component names its
#: own arrays.
RECORD_KEYS = {
    "(spare/)?header": (HEADER_KEYS, ""),
    "(spare/)?seeds": ("names per_block model", "rows labels scores usable"),
    r"seeds/\d+": ("", "x"),
    "classes": ("names", ""),
    "summary": (SUMMARY_KEYS, "confusion least"),
    "progress": ("origin limits last_finding last_news fixed inventory outdated", "rng pacing"),
    "history": ("", HISTORY_KEYS),
    r"origin/\w+": ("queries surrogate_queries seconds model", COUNTER_KEYS),
    "marks": ("", FLAG_KEYS),
    "dismissals": ("judged", ""),
    "claims": ("model claims", PROOF_KEYS),
    r"component/(scheduler|(mutator|oracle|tracker)/\w+)": ("state coverage layers", None),
    "queue/main": ("seeds per_block", QUEUE_KEYS),
    r"queue/main/\d+": ("", "x notes"),
    r"finding/\w+/ball/\d+/\d+": (FINDING_KEYS, ""),
    r"finding/\w+/transform/\d+/\d+/by-\w{16}": (f"{FINDING_KEYS} extent own_id", ""),
    r"example/\w+/(ball/\d+/\d+|transform/\d+/\d+/by-\w{16})": ("", "x"),
}
#: By the path to an object within a record's JSON: the object's keys.
NESTED_KEYS = {
    "header components": "mutators oracles trackers ball claim declared compares_seeds",
    "header components mutators sphere": """region limits additive idle uses_generator
        needs_review excluded removals spec""",
    "header components declared mutator/sphere": "options claim context admits",
    "header task": """name spec answer_kind state code label_form gallery score_name score_is_error
        tests_enough""",
    "header fingerprint": "sha256 size",
    "header others": "against surrogate generator",
    "header others against 0": "name weights digest fingerprint options sample",
    "summary doubts": """untried unsearched delayed label_only partly_wrong unconfirmed unjudged
        late within_reach excluded one_class no_skill queries""",
    "progress origin": "id place shuffle",
    "progress limits": "samples queries time plateau",
    "progress inventory": "origins queues findings retired uncounted",
    "claims claims brightness": "text definition radius time bounds answers basis",
    "component/tracker/nc coverage": "covered total",
}


def test_every_record_has_the_keys_of_format_2(cli):
    mutators = "--mutator", "sphere", "--mutator", "chain"
    flags = "--against", DENSE, "--coverage", "nc", "--preset", "guided", "--max-seeds", 8
    assert cli(*RUN, *mutators, *flags, "--samples", 300).code == 0
    fuzzcore.sweep(RUN[1], RUN[2], corpus="c", mutator="brightness", max_seeds=8, against=DENSE)
    finding = next(f for f in fuzzcore.open("c").findings() if f.region == "ball")
    fuzzcore.dismiss("c", finding.id)
    records = {key.decode(): decode(key, data) for key, data in raw_records("c").items()}

    seen = set()
    for key, record in records.items():
        (pattern,) = (pattern for pattern in RECORD_KEYS if re.fullmatch(pattern, key))
        json_keys, array_keys = RECORD_KEYS[pattern]
        assert record.meta.keys() == set(json_keys.split()), key
        assert array_keys is None or record.arrays.keys() == set(array_keys.split()), key
        seen.add(pattern)
    assert seen == RECORD_KEYS.keys()
    for path, keys in NESTED_KEYS.items():
        key, *steps = path.split()
        value = records[key].meta
        for step in steps:
            value = value[int(step) if step.isdigit() else step]
        assert value.keys() == set(keys.split()), path
    assert list(records["dismissals"].meta["judged"].values()) == [{"": [1, finding.distance]}]


def test_a_change_has_the_keys_of_format_2():
    shutil.copytree(SAMPLES / "2" / "classifier", ".", dirs_exist_ok=True)
    fuzzcore.drop("corpus", next(fuzzcore.open("corpus").findings()).seed_index)
    records = {key.decode(): decode(key, data) for key, data in raw_records("corpus").items()}
    assert records["seeds"].arrays.keys() >= {"drops", "passes"}
    assert records["header"].meta["changes"][0].keys() == {"time", "samples", "text"}
    assert records["progress"].meta["outdated"].keys() == {"seeds", "goals", "verdicts", "passing"}
    kinds = {key.split("/")[1] for key in records if key.startswith("uncounted/")}
    assert kinds == {"finding", "example"}


def test_the_optional_arrays_of_the_seed_table_have_the_keys_of_format_2():
    shutil.copytree(SAMPLES / "2" / "classifier", ".", dirs_exist_ok=True)
    old = decode(b"seeds", raw_records("corpus")[b"seeds"])
    optional = {"targets": np.ones(12, np.int64), "lost": np.arange(12) == 0}
    overwrite("corpus", b"seeds", encode(b"seeds", Record(old.meta, old.arrays | optional)))
    fuzzcore.merge(["corpus"], "rewritten")
    new = decode(b"seeds", raw_records("rewritten")[b"seeds"])
    assert new.arrays.keys() == {"rows", "labels", "scores", "usable", "targets", "lost"}


def test_the_scores_of_format_2_open_resume_and_have_their_keys():
    shutil.copytree(SAMPLES / "2" / "conditions", ".", dirs_exist_ok=True)
    expected = json.loads(Path("expected.json").read_text())
    scores = expected.pop("scores")
    for name in ("corpus", "campaign.pack"):
        assert contents_of(name, expected["totals"]) == expected
        levels = fuzzcore.open(name).conditions().conditions
        assert {key: [each["score"] for each in levels[key]] for key in levels} == scores
    assert fuzzcore.resume("corpus").samples == expected["totals"]["samples"]
    record = decode(b"scores", raw_records("corpus")[b"scores"])
    assert record.meta.keys() == {"model", "identity", "metric", "levels", "bases"}
    assert record.meta["metric"].keys() == {"name", "is_error", "is_mean"}
    assert record.meta["levels"][1].keys() == {"condition", "level", "amount", "text", "code"}
    assert record.arrays.keys() == {"statuses", "values"}
