"""The `export` command: filtering findings, and writing them to an .npz file or a folder."""

import json
import math
import os
import zipfile
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fuzzcore.corpus.reader import FindingReader
from fuzzcore.corpus.schema.findings import FindingRecord
from fuzzcore.corpus.schema.header import EXCEPTION, Header, digest
from fuzzcore.corpus.schema.migrations import fully_redacted
from fuzzcore.corpus.storage.access import snapshot
from fuzzcore.errors import InputError, log, suggest
from fuzzcore.metrics import PerceptualMetrics
from fuzzcore.triage.export_folder import write_folder
from fuzzcore.util.files import atomic_write, edited_file_error
from fuzzcore.util.parsing import parse_count, parse_number

#: A path with one of these suffixes was meant as a file, so no folder is made under that name.
_FILE_SUFFIXES = (".csv", ".html", ".jpg", ".json", ".npy", ".pack", ".png", ".pt", ".txt", ".zip")
#: The attributes of a `Finding` that become arrays of the same names, apart from the answers.
_COLUMNS: dict[str, Any] = {
    "id": np.str_,
    "seed_index": np.int64,
    "seed_name": np.str_,
    "outcome": np.int64,
    "symptom": np.str_,
    "steps": np.str_,
    "distance": np.float64,
    "mutator": np.str_,
    "oracle": np.str_,
    "region": np.str_,
    "trigger": np.str_,
}
_MOST_CLASSES_IN_HINT = 30

_Names = str | int | Iterable[str | int] | None


def export(
    corpus: str | os.PathLike[str],
    path: str | os.PathLike[str],
    *,
    label: _Names = None,
    predicted: _Names = None,
    mutator: _Names = None,
    oracle: _Names = None,
    region: _Names = None,
    max_distance: float | str | None = None,
    closest: int | str | None = None,
    dismissed: bool = False,
) -> int:
    """Write the findings that pass every filter to an .npz file or a folder.

    An .npz file has `inputs` and `seeds` as float32 `[findings, *shape]`, and an array with one
    row for each finding for every other field. A folder has an `index.csv`, and a file for each
    image or signal. The first five filters each take one value or several.

    Args:
        corpus: The campaign's folder, or a pack.
        path: A name that ends in .npz, or a folder. An earlier export is replaced, unless it was
            edited.
        label: Keep findings of this true class, given by name or number.
        predicted: Keep findings that the model took for this class.
        mutator: Keep findings that this mutator made.
        oracle: Keep findings that this oracle failed. "exception" means that the model raised.
        region: Keep findings in this region: "ball" or "transform".
        max_distance: Keep findings at most this far from their seeds, such as 2 or "8/255".
        closest: Of the findings that pass the other filters, keep only this many of the closest.
        dismissed: Whether to include dismissed findings.

    Returns:
        The number of findings that were written.

    Raises:
        InputError: If the corpus cannot be read, if a filter names something that the campaign
            does not have, or if `path` exists and is not an unedited export.
        RunError: If the export cannot be written.
    """
    path = Path(path).expanduser()
    if path.suffix.lower() in _FILE_SUFFIXES and not path.is_dir():
        raise InputError(
            f"cannot export to {path}.", "Pass -o a folder, or a name that ends in .npz."
        )
    filters = {
        "label": label,
        "predicted": predicted,
        "mutator": mutator,
        "oracle": oracle,
        "region": region,
    }
    with snapshot(Path(corpus).expanduser()) as stored:
        reader = FindingReader(fully_redacted(stored))
        records = [each for each in reader.findings if dismissed or each not in reader.dismissals]
        if left_out := len(reader.findings) - len(records):
            log.info(f"{left_out:,} dismissed findings are left out. --dismissed includes them.")
        for key, value in filters.items():
            if names := _as_texts(value):
                accepted = _accepted_values(key, names, reader)
                records = [record for record in records if getattr(record, key) in accepted]
        records = _nearest(records, max_distance, closest)
        write = _write_npz if path.suffix.lower() == ".npz" else write_folder
        write(reader, records, path)
    return len(records)


def _as_texts(value: _Names) -> list[str]:
    if isinstance(value, Iterable) and not isinstance(value, str):
        return [str(each) for each in value]
    return [] if value is None else [str(value)]


def _accepted_values(key: str, names: Sequence[str], reader: FindingReader) -> Sequence[object]:
    """Return the values of a finding's attribute `key` that the user's filter accepts."""
    if key in ("label", "predicted"):
        return _class_numbers(key, names, reader)
    components = reader.header.components
    known = {
        "mutator": list(components.mutators),
        "oracle": [*components.oracles, EXCEPTION],
        "region": ["ball", "transform"],
    }[key]
    if unknown := [name for name in names if name not in known]:
        raise InputError(f"the campaign has no {key} '{unknown[0]}'.", suggest(unknown[0], known))
    return names


def _class_numbers(key: str, names: Sequence[str], reader: FindingReader) -> list[int]:
    """Return the classes with these names or numbers. Several classes may share a name."""
    task = reader.header.task
    if not task.has_classes:
        raise InputError(
            f"--{key} names a class, and the answers of the task '{task.name}' are not classes.",
            "Leave it out.",
        )
    count = max(reader.header.outputs, len(reader.class_names or ()))
    by_name = defaultdict(list)
    for number in range(count):
        by_name[reader.class_name(number).casefold()].append(number)
    known = {str(number): [number] for number in range(count)} | dict(by_name)
    if unknown := [name for name in names if name.casefold() not in known]:
        can_list = count <= _MOST_CLASSES_IN_HINT
        hint = suggest(unknown[0], by_name) if can_list else f"Write a name, or 0 to {count - 1}."
        raise InputError(f"--{key} {unknown[0]} is no class of the model.", hint)
    return [number for name in names for number in known[name.casefold()]]


def _nearest(
    records: list[FindingRecord], max_distance: object, closest: object
) -> list[FindingRecord]:
    """Return the `closest` nearest records that lie within `max_distance`, in their old order."""
    try:
        # Distances are float32, so a distance of 8/255 may be slightly above that number.
        limit = math.inf if max_distance is None else parse_number(max_distance) * (1 + 1e-6)
        count = len(records) if closest is None else parse_count(closest)
        if min(limit, count) < 0:
            raise ValueError("write a number from 0")
    except ValueError as error:
        raise InputError(
            "--max-distance or --closest is wrong.", f"{error}.".capitalize()
        ) from None
    by_distance = sorted(records, key=lambda record: record.distance)
    keys = {record.key for record in by_distance[:count] if record.distance <= limit}
    return [record for record in records if record.key in keys]


def _write_npz(reader: FindingReader, records: Sequence[FindingRecord], path: Path) -> None:
    """Write the findings as arrays that load without pickle."""
    header, findings = reader.header, list(map(reader.finding, records))
    shape = (len(findings), *header.space["shape"])
    arrays: dict[str, Any] = {
        "inputs": np.array([finding.input for finding in findings], np.float32).reshape(shape),
        "seeds": np.array([finding.seed for finding in findings], np.float32).reshape(shape),
    }
    for name, dtype in _COLUMNS.items():
        arrays[name] = np.array([getattr(finding, name) for finding in findings], dtype)
    models = len(header.extra_models["against"])
    arrays |= {
        "label": _answer_array(header, [record.label for record in records]),
        "predicted": _answer_array(header, [record.predicted for record in records]),
    }
    against = _answer_array(header, [answer for record in records for answer in record.against])
    arrays["against"] = against.reshape(len(records), models, *against.shape[1:])
    arrays |= PerceptualMetrics(header.space)(arrays["inputs"], arrays["seeds"])
    if reader.class_names:
        arrays["class_names"] = np.array(reader.class_names, np.str_)
    if path.exists():
        _require_replaceable(path, arrays)
    with atomic_write(path) as file:
        np.savez_compressed(file, **arrays)
        # A checksum in the zip file's comment shows later whether the file was edited. Saving the
        # arrays again drops the comment, and adding an array to the file changes the checksum.
        with zipfile.ZipFile(file, "a") as archive:
            archive.comment = _checksum(archive)


def _answer_array(header: Header, answers: Sequence[Any]) -> NDArray[Any]:
    """Return stored answers as an array with a row for each answer.

    Classes are `[answers]`, and values are `[answers]` or `[answers, outputs]`. The answers of
    any other task are numbers if they form a regular array, and otherwise `[answers]` JSON texts.
    """
    if header.task.has_classes:
        return np.array(answers, np.int64)
    if header.task.has_values:
        values = np.array(answers, np.float32).reshape(-1, header.outputs)
        return values[:, 0] if header.outputs == 1 else values
    with suppress(ValueError):  # NumPy refuses lists of unequal lengths.
        array = np.array(answers)
        if array.dtype.kind in "biuf" and array.tolist() == answers:
            return array
    return np.array([json.dumps(answer) for answer in answers], np.str_)


def _checksum(archive: zipfile.ZipFile) -> bytes:
    members = [(member.filename, member.CRC) for member in archive.infolist()]
    return f"fuzzcore {digest(members)}".encode()


def _require_replaceable(path: Path, arrays: Mapping[str, Any]) -> None:
    """Raise unless `path` is an unedited export, or an export whose arrays `arrays` repeats."""
    lost = None
    with suppress(Exception), np.load(path, allow_pickle=False) as old:
        if old.zip.comment == _checksum(old.zip):
            return
        if {"inputs", "seeds", "id"} <= set(old.files):
            lost = [name for name in old.files if not _is_equal(old[name], arrays.get(name))]
    if lost is None:
        raise InputError(
            f"{path} exists, and is not an earlier export.", "Pass another -o, or delete it first."
        )
    if lost:
        raise edited_file_error(path, f"its array '{lost[0]}' was added or may have been edited")


def _is_equal(old: NDArray[Any], new: NDArray[Any] | None) -> bool:
    if new is None:
        return False
    return np.array_equal(old, new, equal_nan=old.dtype.kind == new.dtype.kind == "f")
