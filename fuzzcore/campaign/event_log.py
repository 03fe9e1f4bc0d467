"""The log of --log: a JSON object on each line."""

import json
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, BinaryIO

from fuzzcore.corpus.schema.findings import Finding
from fuzzcore.corpus.summary import Summary
from fuzzcore.errors import InputError, log
from fuzzcore.registry.hooks import hookimpl
from fuzzcore.util.files import describe_os_error

_START = b'{"event":'
_TOTALS = (
    *("seconds", "samples", "queries", "failures", "findings", "seeds_broken", "class_pairs"),
    *("coverage", "queue", "workers", "stopped"),
)
_OF_A_FINDING = (
    *("seed_index", "seed_name", "oracle", "region", "outcome", "symptom", "distance"),
    *("mutator", "steps"),
)


class LogFile:
    """A listener. It appends, so that a resumed campaign has one log."""

    def __init__(self, path: Path) -> None:
        self._path, self._unwritten, self._is_failing = path, bytearray(), False
        self._file: BinaryIO | None = None
        if path.is_file() and path.stat().st_size:
            with path.open("rb") as file:
                if not _START.startswith(file.read(len(_START))):
                    raise InputError(
                        f"--log {path} exists, and is no log of fuzzcore's.", "Name another file."
                    )
                file.seek(-1, 2)
                self._unwritten += b"\n" * (file.read() != b"\n")  # a kill may cut a line

    @hookimpl
    def fuzzcore_progress(self, summary: Summary) -> None:
        self._write("progress", [{name: getattr(summary, name) for name in _TOTALS}])

    @hookimpl
    def fuzzcore_findings(self, findings: Sequence[Finding]) -> None:
        self._write(
            "finding", ({name: getattr(f, name) for name in _OF_A_FINDING} for f in findings)
        )

    def _write(self, event: str, facts: Iterable[dict[str, Any]]) -> None:
        lines = (json.dumps({"event": event, "time": time.time()} | each) + "\n" for each in facts)
        self._unwritten += "".join(lines).encode()
        try:
            if self._file is None:
                self._path.parent.mkdir(parents=True, exist_ok=True)
                self._file = self._path.open("ab", buffering=0)
            while self._unwritten:  # a disk that fills up takes only a part
                del self._unwritten[: self._file.write(self._unwritten)]
        except OSError as error:
            if not self._is_failing:
                log.warning(
                    f"cannot write the log {self._path}: {describe_os_error(error)}.\n"
                    "The campaign goes on, and will write the missing lines if it can."
                )
        self._is_failing = bool(self._unwritten)

    def close(self) -> None:
        if self._file:
            self._file.close()
