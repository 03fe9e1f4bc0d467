"""A corpus and a pack of every released format must open whole, and go on."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import fuzzcore
from fuzzcore.corpus import formats, schema
from fuzzcore.corpus.records import Record, decode, encode
from support import RUN, findings_of, onnx_scores, overwrite, raw_records

SAMPLES = Path(__file__).parent / "formats"


@pytest.mark.parametrize("version", range(1, schema.FORMAT + 1))
@pytest.mark.parametrize("name", ["corpus", "campaign.pack"])
def test_a_sample_opens_and_resumes(cli, version, name):
    shutil.copytree(SAMPLES / str(version), ".", dirs_exist_ok=True)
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


def test_a_newer_format_is_refused(cli):
    cli(*RUN, "--samples", 10)
    overwrite("c", b"header", encode(b"header", Record({"format": schema.FORMAT + 1})))
    assert "Upgrade fuzzcore" in cli("status", "c").err


def test_readers_migrate_in_memory_and_writers_on_disk(cli, monkeypatch):
    cli(*RUN, "--samples", 500)
    cli("pack", "c", "-o", "old.pack")
    found, data = findings_of("c"), Path("c/data.mdb").read_bytes()

    def renaming(records):
        return {"summary": None, "totals": records.get("summary")}

    for module in (schema, formats):
        monkeypatch.setattr(module, "FORMAT", 2)
    monkeypatch.setitem(formats.MIGRATIONS, 1, renaming)
    monkeypatch.setattr(schema, "SUMMARY", "totals")
    for old in ("c", "old.pack"):
        assert cli("status", old, "--json").json["samples"] == 500
        assert findings_of(old) == found
    assert cli("check", "c", "--salvage", "saved").code == 0
    assert Path("c/data.mdb").read_bytes() == data
    assert cli("resume", "c", "--samples", 100, "--json").json["samples"] == 600
    for new in ("c", "saved"):
        records = raw_records(new)
        assert decode(b"header", records[b"header"]).facts["format"] == 2
        assert (b"summary" in records, b"totals" in records) == (False, True)
