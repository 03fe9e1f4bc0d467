"""Damage is either reported or harmless, and a salvage saves the undamaged records."""

import random
import shutil
import struct
from pathlib import Path

import lmdb
import numpy as np
import pytest

import fuzzcore
from fuzzcore.corpus.storage import access
from fuzzcore.corpus.storage.access import snapshot
from fuzzcore.corpus.storage.records import Record, decode, encode
from support import DENSE, LENET, RUN, SEEDS, assert_real, findings_of, overwrite, raw_records, tool


@pytest.fixture
def corpus():
    settings = {"radius": 4, "max_seeds": 60, "rng": 1, "queue_size": 200}
    fuzzcore.run(LENET, SEEDS, corpus="c", samples=500, **settings)
    fuzzcore.resume("c", samples=500)
    return findings_of("c")


def flip_within(path, needle):
    """Flip a bit in every copy of `needle`, since LMDB leaves old copies in the file."""
    data = Path(path).read_bytes()
    assert needle in data
    Path(path).write_bytes(data.replace(needle, bytes([needle[0] ^ 1]) + needle[1:]))


@pytest.mark.parametrize("source", ["c", "p"])
@pytest.mark.slow
def test_random_cuts_and_flipped_bits_are_reported_or_harmless(corpus, source):
    fuzzcore.pack("c", "p")
    assert "reported, and salvaged" in tool("try_damage.py", source, "--times", 30)


def test_the_page_reader_agrees_with_lmdb_after_any_history(corpus):
    rng = random.Random(0)
    with access.writing(Path("c")) as store:
        for _ in range(60):
            keys = {f"x/{rng.randrange(3000)}" + "y" * rng.choice([0, 200]) for _ in range(300)}
            sizes = [None, None, 1, 100, 2000, 30_000]
            chosen = {key: rng.choice(sizes) for key in keys}
            store.commit({key: Record({"v": n * "z"}) if n else None for key, n in chosen.items()})
            with snapshot(Path("c")) as records:
                records.source.verify()
    with lmdb.open("c", readonly=True) as environment:
        Path("compact").mkdir()
        environment.copy("compact", compact=True)
    for name in ("c", "compact"):
        with snapshot(Path(name)) as records:
            ours = {key.encode(): records.raw(key) for key in records.keys()}  # noqa: SIM118
        assert ours == raw_records(name)
        assert fuzzcore.check(name).whole


def test_no_flip_in_the_first_pages_brings_back_an_older_commit(corpus):
    data, summary = Path("c/data.mdb").read_bytes(), fuzzcore.open("c").summary()
    size = struct.unpack_from("I", data, 40)[0]
    with Path("c/data.mdb").open("r+b", buffering=0) as file:
        for place in (page * size + at for page in (0, 1) for at in (80, 128, 136, 144)):
            for bit in range(8):
                file.seek(place)
                file.write(bytes([data[place] ^ 1 << bit]))
                try:
                    assert fuzzcore.open("c").summary() == summary
                except fuzzcore.InputError as error:
                    assert "is damaged" in str(error)  # noqa: PT017
            file.seek(place)
            file.write(data[place : place + 1])


@pytest.mark.parametrize("size", [0, 100, 8192, 100_000])
def test_no_command_dies_on_a_cut_file(cli, refused, corpus, size):
    Path("c/data.mdb").write_bytes(Path("c/data.mdb").read_bytes()[:size])
    assert cli("check", "c").code == 1
    for command in ("export c -o f.npz", "resume c", "pack c -o p", "merge c -o m", "prune c"):
        refused(command.split(), "is damaged", "fuzzcore check c --salvage")


def test_one_bad_example_costs_one_finding(cli, corpus):
    key, record = next(item for item in raw_records("c").items() if item[0].startswith(b"example"))
    flip_within("c/data.mdb", record[:40])
    result = cli("check", "c", "--salvage", "new")
    assert result.code == 1
    assert key.decode() in result.out
    assert len(set(corpus) - set(findings_of("new"))) == 1
    assert cli("resume", "new", "--samples", 200, "--json").json["samples"] == 1200
    assert_real("new")


@pytest.mark.parametrize(
    "key", [b"header", b"seeds", b"queue/main", b"marks", b"progress", b"summary"]
)
def test_findings_outlive_any_other_record(cli, corpus, key):
    flip_within("c/data.mdb", raw_records("c")[key][:12])
    assert cli("check", "c", "--salvage", "new").code == 1
    assert findings_of("new") == corpus
    before = fuzzcore.open("new").summary()
    after = fuzzcore.resume("new", samples=200)
    assert (after.samples, after.queue > 0) == (1200, True)
    assert after.seeds_broken >= before.seeds_broken == len({row[0] for row in corpus})
    assert_real("new")


def test_lost_seeds_are_skipped_until_a_merge_brings_them_back(cli, corpus):
    fuzzcore.pack("c", "backup")
    flip_within("c/data.mdb", raw_records("c")[b"seeds/1"][:12])
    kept = fuzzcore.check("c", "new").salvaged
    assert (kept["seeds_lost"], kept["findings"] + kept["findings_lost"]) == (19, len(corpus))
    assert fuzzcore.resume("new", samples=300).seeds_skipped >= 19
    assert_real("new")
    merged = fuzzcore.merge(["new", "backup"], "new")
    assert merged.seeds == fuzzcore.open("backup").summary().seeds
    fuzzcore.resume("new", samples=300)
    assert_real("new")


def test_a_salvage_never_brings_back_an_earlier_models_findings(corpus):
    fuzzcore.resume("c", model=DENSE, new_model=True, samples=1)
    flip_within("c/data.mdb", raw_records("c")[b"marks"][:12])
    fuzzcore.check("c", "new")
    assert_real("new", DENSE)


def test_an_invalid_record_with_a_right_checksum_counts_as_damage(cli, corpus):
    records = raw_records("c")
    finding = next(key for key in records if key.startswith(b"finding/"))
    for key, meta, arrays in [
        (b"header", {"settings": []}, {}),
        (b"header", {"outputs": "ten"}, {}),
        (b"summary", {"samples": None}, {}),
        (b"seeds", {"per_block": 0}, {}),
        (b"seeds", {}, {"labels": np.full(60, 99)}),
        (b"seeds/0", {}, {"x": np.zeros((41, 3), np.uint8)}),
        (b"marks", {}, {"tried": np.zeros(3, bool)}),
        (
            b"queue/main",
            {},
            {"seed_ids": decode(b"queue/main", records[b"queue/main"]).arrays["seed_ids"] + 60},
        ),
        (finding, {"seed": 10**6}, {}),
        (finding, {"mutator": "other"}, {}),
        (finding, {"checksum": 1}, {}),
    ]:
        old = decode(key, records[key])
        overwrite("c", key, encode(key, Record(old.meta | meta, old.arrays | arrays)))
        assert cli("check", "c").code == 1, (key, meta)
        assert "makes no sense" in cli("resume", "c").err
        overwrite("c", key, records[key])


def test_a_path_that_is_no_corpus_is_not_reported_as_damaged(cli, refused, corpus):
    refused(["check", SEEDS], "is not a corpus")
    refused(["check", "nothing"], "does not exist")
    shutil.copytree("c", "other")
    assert "already a corpus" in cli("check", "c", "--salvage", "other").err


def test_findings_are_salvaged_from_half_a_pack(cli):
    cli(*RUN, "--samples", 6000)
    cli("pack", "c", "-o", "p")
    Path("half").write_bytes(Path("p").read_bytes()[: Path("p").stat().st_size // 2])
    salvaged = fuzzcore.check("half", "saved").salvaged
    assert salvaged["seeds_lost"] == 0 < salvaged["findings_lost"] < 3 * salvaged["findings"]
    assert set(findings_of("saved")) < set(findings_of("c"))
