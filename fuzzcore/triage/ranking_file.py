"""A ranking as a CSV file. People type labels into it, so only an unedited one is replaced."""

import csv
import hashlib
import io
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from fuzzcore.errors import InputError, RunError
from fuzzcore.files import edited, replacing, state_folder
from fuzzcore.triage.tables import csv_bytes

COLUMNS = ("seed_index", "seed_name", "gini", "predicted", "label")

_Rows = Sequence[Sequence[object]]


def require_ranking(path: Path) -> list[list[str]]:
    """The rows of an earlier ranking, if there is one."""
    if not path.exists():
        return []
    with suppress(OSError, ValueError, csv.Error):
        if path.is_file():
            header, *rows = _parsed(path.read_bytes()) or [list(COLUMNS)]
            if tuple(header) == COLUMNS:
                return rows
    raise InputError(
        f"{path} exists, and is not an earlier ranking as fuzzcore wrote it.",
        "Name another, or delete it first.",
    )


def write_ranking(path: Path, rows: _Rows, count: int) -> None:
    """Write the first `count` of `rows`, which are those of all inputs."""
    old, note = require_ranking(path), _note_of(path)
    written = note.read_bytes() if os.path.isfile(note) else None  # noqa: PTH113 (it never raises)
    if old and written != _checksum(path.read_bytes()):
        present = {row[0]: row for row in _parsed(csv_bytes(COLUMNS, rows))}
        for row in old:
            if not _holds_no_more(row, present.get(row[0]), is_edited=written is not None):
                raise edited(path, f"its row '{','.join(row)}' has a label or a change of yours")
    data = csv_bytes(COLUMNS, rows[:count])
    with replacing(path) as file:
        file.write(data)
    with suppress(RunError), replacing(note) as file:
        file.write(_checksum(data))


def _parsed(data: bytes) -> list[list[str]]:
    return list(filter(any, csv.reader(io.StringIO(data.decode("utf-8-sig"), newline=""))))


def _note_of(path: Path) -> Path:
    """A CSV has no place for its checksum, and a typed label looks like one of the seeds'."""
    return state_folder() / "rankings" / _checksum(bytes(path.resolve())).decode()


def _checksum(data: bytes) -> bytes:
    return hashlib.sha256(data).hexdigest().encode()


def _holds_no_more(old: list[str], new: list[str] | None, is_edited: bool) -> bool:
    """`new` is the same input's row now. Another model gives another `gini` and `predicted`."""
    try:
        index, name, gini, predicted, label = old
        int(index), float(gini), int(predicted)
    except ValueError:
        return False
    if label and (new is None or [name, label] != [new[1], new[4]]):
        return False
    if is_edited or (new is not None and gini == new[2]):
        return new is not None and old[:4] == new[:4]
    return True
