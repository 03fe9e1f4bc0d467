"""The `export` command: filtering findings, and writing them to an .npz file or a folder."""

import json
import os
import zipfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fuzzcore.corpus.reader import FindingReader
from fuzzcore.corpus.schema.findings import FindingRecord
from fuzzcore.corpus.schema.header import Header, digest
from fuzzcore.corpus.schema.migrations import fully_redacted
from fuzzcore.corpus.storage.access import snapshot
from fuzzcore.errors import InputError
from fuzzcore.metrics import PerceptualMetrics
from fuzzcore.triage.export_folder import write_folder
from fuzzcore.triage.export_tags import tag_rows
from fuzzcore.triage.filters import Filters, Names
from fuzzcore.util.files import atomic_write, edited_file_error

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
    "kind": np.str_,
}


def export(
    corpus: str | os.PathLike[str],
    path: str | os.PathLike[str],
    *,
    label: Names = None,
    predicted: Names = None,
    mutator: Names = None,
    oracle: Names = None,
    region: Names = None,
    max_distance: float | str | None = None,
    closest: int | str | None = None,
    dismissed: bool = False,
) -> int:
    """Write the findings that pass every filter to an .npz file or a folder.

    An .npz file has `inputs` and `seeds` as float32 `[findings, *shape]`, and an array with one
    row for each finding for every other field. A folder has an `index.csv`, and a file for each
    image or signal. Boxes and masks are written in the format in which the seeds' labels came. The
    first five filters each take one value or several.

    Args:
        corpus: The campaign's folder, or a pack.
        path: A name that ends in .npz, or a folder. An earlier export is replaced, unless it was
            edited.
        label: Keep findings of this true class, given by name or number. If an answer has several
            classes, as a detector's has, this is the class that the finding is about.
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
    filters = Filters(label, predicted, mutator, oracle, region, max_distance, closest, dismissed)
    with snapshot(Path(corpus).expanduser(), with_totals=False) as stored:
        reader = FindingReader(fully_redacted(stored))
        records = filters.apply(reader.listed(), reader)
        write = _write_npz if path.suffix.lower() == ".npz" else write_folder
        write(reader, records, path)
    return len(records)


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
    if any(finding.box for finding in findings):
        arrays["box"] = np.array([each.box or 4 * [np.nan] for each in findings], np.float64)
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

    Classes are `[answers]`, and values are `[answers]` or `[answers, outputs]`. Tags are rows of 0
    and 1. Any other answers are numbers if they form a regular array, and otherwise JSON texts.
    Identities that are names stay plain texts.
    """
    if header.task.has_classes:
        return np.array(answers, np.int64)
    if "tags" in header.task.label_form:
        return tag_rows(header.task.label_form, answers)
    if header.task.has_values:
        values = np.array(answers, np.float32).reshape(-1, header.outputs)
        return values[:, 0] if header.outputs == 1 else values
    if header.task.has_gallery and any(isinstance(answer, str) for answer in answers):
        return np.array(["" if answer is None else str(answer) for answer in answers], np.str_)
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
