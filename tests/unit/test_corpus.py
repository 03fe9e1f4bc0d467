"""The corpus on disk, seen through LMDB itself."""

import resource
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import fuzzcore
from fuzzcore.corpus.storage.records import (
    CorruptRecord,
    Record,
    decode,
    encode,
    from_json,
    stored_as,
    stored_dataclass,
)
from support import LENET, RUN, SEEDS, findings_of, finish, overwrite, process, raw_records


def test_a_record_comes_back_whatever_its_strides_and_byte_order():
    values = np.arange(12, dtype=">f4").reshape(3, 4)
    arrays = {"turned": values.T, "spaced": values[:, ::2], "none": values[:0]}
    back = decode(b"key", encode(b"key", Record({"name": "größe"}, arrays)))
    assert back.meta == {"name": "größe"}
    for name, array in arrays.items():
        np.testing.assert_array_equal(back.arrays[name], array)


def test_a_record_with_a_flipped_bit_a_cut_or_a_wrong_key_is_refused():
    data = encode(b"key", Record({"a": 1}, {"x": np.arange(4)}))
    flipped = [
        data[:at] + bytes([data[at] ^ 1 << bit]) + data[at + 1 :]
        for at in range(len(data))
        for bit in range(8)
    ]
    for damaged in (*flipped, *(data[:end] for end in range(len(data))), encode(b"kez", Record())):
        with pytest.raises(CorruptRecord):
            decode(b"key", damaged)


def test_a_field_is_stored_under_its_key_and_not_its_name():
    @stored_dataclass(frozen=True)
    class Inner:
        renamed: int = stored_as("old")

    @stored_dataclass(frozen=True)
    class Outer:
        parts: list[Inner] = stored_as("items")

    stored = decode(b"key", encode(b"key", Record({"value": Outer([Inner(1)])}))).meta["value"]
    assert stored == {"items": [{"old": 1}]}
    assert from_json(Outer, stored) == Outer([Inner(1)])
    with pytest.raises(ValueError, match="old"):
        from_json(Inner, {"renamed": 1})


def test_a_stored_field_without_a_key_of_its_own_is_an_error():
    with pytest.raises(TypeError, match=r"Keyless\.size needs a key"):

        @stored_dataclass()
        class Keyless:
            size: int

    with pytest.raises(TypeError, match=r"Twice\.second needs a key"):

        @stored_dataclass()
        class Twice:
            first: int = stored_as("size")
            second: int = stored_as("size")


def test_damage_to_any_record_is_reported(cli):
    cli(*RUN, "--max-seeds", 20, "--samples", 200, "--coverage", "margin")
    records = raw_records("c")
    kinds = {(key.partition(b"/")[0], key.count(b"/")): key for key in records}
    assert len(kinds) == 18
    for key in kinds.values():
        for damaged in (records[key][:-1] + bytes([records[key][-1] ^ 1]), None):
            overwrite("c", key, damaged)
            exported = cli("export", "c", "-o", "f.npz")
            result = exported if exported.code else cli("resume", "c")
            if damaged or not key.startswith(b"spare/"):
                assert result.code == 2, key
                assert "is damaged" in result.err
                assert cli("check", "c").code == 1
        overwrite("c", key, records[key])


def test_a_corpus_holds_no_path(cli, tmp_path):
    for source in (LENET, SEEDS):
        shutil.copy(source, tmp_path)
    cli("run", tmp_path / LENET.name, tmp_path / SEEDS.name, "-o", tmp_path / "c", "--samples", 10)
    assert tmp_path.name.encode() not in Path("c/data.mdb").read_bytes()


def test_a_corpus_outgrows_its_first_lmdb_map(cli, monkeypatch):
    cli(*RUN, "--samples", 3000, "-o", "roomy")
    monkeypatch.setattr("fuzzcore.corpus.storage.lmdb._FIRST_MAP_SIZE", 2**16)
    cli(*RUN, "--samples", 3000)
    assert findings_of("c") == findings_of("roomy") != []


def test_a_full_disk_loses_nothing_that_was_saved(cli):
    cli(*RUN, "--samples", 500)
    before, size = findings_of("c"), Path("c/data.mdb").stat().st_size

    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))

    with process("resume", "c", "--samples", 5000, preexec_fn=limit) as child:
        result = finish(child)
    assert result.code == 3
    assert "cannot write to the corpus" in result.err
    assert findings_of("c") == before
    assert cli("resume", "c", "--samples", 100, "--json").json["samples"] == 600


def test_a_corpus_grows_with_its_findings_and_not_with_its_samples():
    settings = {"radius": 11, "max_seeds": 30, "findings_per_seed": 2, "rng": 0, "preset": "mul2"}
    short = fuzzcore.run(LENET, SEEDS, corpus="c", samples=5000, **settings)
    records = len(raw_records("c"))
    long = fuzzcore.resume("c", samples=45_000)
    assert long.failures > 8 * short.failures > 8000
    assert long.findings <= 60
    assert len(raw_records("c")) - records == 2 * (long.findings - short.findings)


@pytest.mark.parametrize(
    "arguments",
    [
        "--help",
        "run --help",
        "status c",
        "export c -o f.npz",
        "check c",
        "pack c -o p",
        "report c",
        "compare c c",
    ],
)
def test_reading_does_not_import_torch(cli, arguments):
    cli(*RUN, "--samples", 100)
    command = [sys.executable, "-X", "importtime", "-m", "fuzzcore", *arguments.split()]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert " typer\n" in imports
    assert " torch\n" not in imports


def test_a_reader_sees_no_damage_in_the_midst_of_commits():
    fuzzcore.run(LENET, SEEDS, corpus="c", samples=10, max_seeds=20)
    script = """if True:
        from pathlib import Path
        from fuzzcore.corpus.storage import access, records
        with access.writing(Path("c")) as store:
            for number in range(500):
                store.commit({"trial": records.Record({"number": number})})
    """
    with subprocess.Popen([sys.executable, "-c", script]) as writer:
        while writer.poll() is None:
            assert fuzzcore.open("c").summary().samples == 10
    assert writer.returncode == 0


def test_a_commit_that_is_not_yet_in_lmdbs_lock_file_can_be_read():
    """This happens if the writer is killed while it syncs, and a reader keeps the lock file."""
    fuzzcore.run(LENET, SEEDS, corpus="c", samples=10, max_seeds=20)
    hold = "import lmdb; e = lmdb.open('c', readonly=True); print(e.info()['last_txnid']); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-uc", hold], **pipes) as other:
        last = int(other.stdout.readline())
        with Path("c/lock.mdb").open("r+b", 0) as lock:
            lock.seek(lock.read(128).index(last.to_bytes(8, sys.byteorder)))
            lock.write((last - 1).to_bytes(8, sys.byteorder))
        assert fuzzcore.open("c").summary().samples == 10
        other.communicate("\n")
