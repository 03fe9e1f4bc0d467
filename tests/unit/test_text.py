"""Turning the bytes of a user's file into text."""

import codecs
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import bs4.dammit
import pytest

import fuzzcore

ENCODINGS = {
    "utf-8": str.encode,
    "utf-8 with a mark": lambda text: text.encode("utf-8-sig"),
    "utf-16 little-endian": lambda text: codecs.BOM_UTF16_LE + text.encode("utf-16-le"),
    "utf-16 big-endian": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "windows-1252": lambda text: text.encode("windows-1252"),
}
TEXTS = {
    "empty": "",
    "one letter": "a",
    "one accent": "\u00e9",
    "one word": "caf\u00e9",
    "smart quotes": "\u201cdog\u2019s\u201d \u2013 5 \u20ac\n",
    "html": '<meta charset="koi8-r"><b>caf\u00e9</b>&nbsp;&amp;',
    "xml": '<?xml version="1.0" encoding="koi8-r"?>caf\u00e9',
}


@pytest.fixture(autouse=True)
def _no_guessing(monkeypatch):
    """Fail if the library asks chardet or a package like it, which only some users have."""
    detector = SimpleNamespace(detect=lambda data: pytest.fail("an optional package was asked"))
    monkeypatch.setattr(bs4.dammit, "chardet_module", detector)


def read(data):
    Path("t.txt").write_bytes(data)
    return fuzzcore.SeedOptions.read_text("t.txt", "file")


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("name", TEXTS)
def test_text_reads_back_exactly_and_without_a_warning(name, encoding, caplog):
    with caplog.at_level("WARNING", "fuzzcore"):
        assert read(ENCODINGS[encoding](TEXTS[name])) == TEXTS[name]
    assert not caplog.records


def test_every_kind_of_line_end_becomes_a_newline():
    assert read(b"a\r\nb\rc\n") == "a\nb\nc\n"


@pytest.mark.parametrize(
    "data",
    [
        pytest.param(b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", id="an image"),
        pytest.param("cat".encode("utf-16-le"), id="utf-16 without a mark"),
        pytest.param("\u732b\u3001\u72ac".encode("shift-jis"), id="bytes that windows-1252 lacks"),
        pytest.param(b'<?xml version="1.0" encoding="koi8-r"?>\x81', id="a declared encoding"),
        pytest.param("caf\u00e9".encode("utf-8-sig") + b"\xe9", id="a stray byte after a mark"),
        pytest.param("\u732b\u72ac".encode("utf-16")[:-1], id="truncated utf-16"),
    ],
)
def test_a_file_in_none_of_the_encodings_is_refused(data, caplog):
    with pytest.raises(fuzzcore.InputError, match=r"the file t\.txt is not text"):
        read(data)
    assert not caplog.records


@pytest.mark.parametrize(
    ("data", "has_note"),
    [
        pytest.param("caf\u00e9".encode(), False, id="utf-8"),
        pytest.param("caf\u00e9".encode() + b"\xe9", True, id="utf-8 with a stray byte"),
        pytest.param("\u043a\u043e\u0442".encode("windows-1251"), True, id="windows-1251"),
    ],
)
def test_a_note_says_when_a_file_is_taken_for_windows_1252(data, has_note, caplog):
    with caplog.at_level("INFO", "fuzzcore"):
        read(data)
    assert ("read as Windows-1252" in caplog.text) == has_note


def test_the_first_read_leaves_the_hosts_logging_and_warning_filters_alone():
    """This needs a new process, because the first read imports the library."""
    Path("t.txt").write_bytes(b"caf\xe9")
    script = """
import logging, warnings
from fuzzcore.inputs.text import read_text

def state():
    loggers = logging.getLogger(), logging.getLogger("fuzzcore")
    return list(warnings.filters), [(log.level, log.propagate, *log.handlers) for log in loggers]

before = state()
read_text("t.txt", "file")
print(state() == before)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.stdout, result.stderr) == ("True\n", "")
