"""A replay as JUnit XML, which CI servers show as tests."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from fuzzcore.errors import harmless
from fuzzcore.files import replacing, require_replaceable, with_checksum
from fuzzcore.inputs.gather import Progress, silently
from fuzzcore.triage.replay import Replay, replay

_START = b'<?xml version="1.0" encoding="utf-8"?>\n<testsuites name="fuzzcore"'
_KIND = "JUnit file of fuzzcore's"


def replay_into(
    file: Path | None, corpus: Path, flags: Mapping[str, Any], progress: Progress = silently
) -> Replay:
    if file:
        require_replaceable(file, _START, _KIND)
    result = replay(corpus, flags, progress)
    if file:
        require_replaceable(file, _START, _KIND)  # again, since a replay may take long
        _write(result, file)
    return result


def _write(replay: Replay, path: Path) -> None:
    counts = {
        "tests": str(len(replay.results)),
        "failures": str(replay.still_failing),
        "errors": "0",
        "skipped": str(replay.dismissed),
    }
    root, name = ElementTree.Element("testsuites", {"name": "fuzzcore"} | counts), replay.model
    suite = ElementTree.SubElement(root, "testsuite", counts, name=harmless(name))
    for result in replay.results:
        seed = harmless(f"seed {result['seed_name']}")
        case = ElementTree.SubElement(suite, "testcase", classname=seed, name=result["id"])
        if result["status"] == "dismissed":
            ElementTree.SubElement(case, "skipped", message="dismissed")
        elif result["status"] == "still_failing":
            ElementTree.SubElement(case, "failure", message=harmless(result["symptom"]))
    ElementTree.indent(root)
    markup = _START.splitlines(True)[0] + ElementTree.tostring(root, "unicode").encode() + b"\n"
    with replacing(path) as file:
        file.write(with_checksum(markup))
