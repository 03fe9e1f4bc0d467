"""The `export` command: filtering findings, and writing them to an .npz file or a folder.

The folder can serve as seeds or as training data. Its file names are built from ids and class
numbers only, so no name from the user's data can lead a path out of it.
"""

import hashlib
import io
import json
import math
import os
import shutil
import zipfile
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fuzzcore.corpus.reader import FindingReader
from fuzzcore.corpus.schema.findings import FindingRecord
from fuzzcore.corpus.schema.header import EXCEPTION, Header, digest
from fuzzcore.corpus.schema.migrations import fully_redacted
from fuzzcore.corpus.storage.access import snapshot
from fuzzcore.inputs.features import features_file
from fuzzcore.errors import InputError, log, suggest
from fuzzcore.inputs.frame import Frame
from fuzzcore.inputs.reader import check_size
from fuzzcore.metrics import PerceptualMetrics
from fuzzcore.util.csv import csv_bytes
from fuzzcore.util.files import atomic_write, edited_file_error, writing_to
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
        write = _write_npz if path.suffix.lower() == ".npz" else _write_folder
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


_INDEX, _ROWS, _FEATURES = "index.csv", "rows.csv", "features.json"
_PARTIAL, _CHECKSUMS = ".partial", ".checksums"
#: The attributes of a finding that follow the answers in the index.
_DETAILS = ("confidence", "distance", "symptom", "steps", "mutator", "oracle", "region")

#: The values of each column of a CSV file, by the column's name.
_Columns = dict[str, Any]


def _write_folder(reader: FindingReader, records: Sequence[FindingRecord], path: Path) -> None:
    """Write the findings into the folder `path`.

    An earlier export is removed only when the new export is complete, and only if the user has
    added or edited nothing in it.
    """
    if path.exists() and not _is_empty_or_export(path):
        raise InputError(
            f"{path} exists, and is not an empty folder or an unchanged earlier export.",
            "Pass another -o, or delete it first.",
        )
    # The new export is built inside the folder, because the folder may be a mount point.
    partial = path / _PARTIAL
    try:
        with writing_to(path):
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir(parents=True)
            _write_findings(partial, reader, records)
            lines = [_checksum_line(partial, name) for name in _file_names(partial)]
            (partial / _CHECKSUMS).write_text("".join(lines))
            _require_unedited(path, partial)
            _replace_contents(path, partial)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _replace_contents(folder: Path, partial: Path) -> None:
    """Delete the old export in `folder`, and move the new export there from `partial`.

    The checksums and the index are deleted last and moved first. So a process that is killed here
    leaves part of a single export, which the next export can recognise and replace.
    """

    def importance(item: Path) -> tuple[bool, bool]:
        return item.name == _CHECKSUMS, item.name == _INDEX

    for old in sorted(set(folder.iterdir()) - {partial}, key=importance):
        if old.is_dir():
            shutil.rmtree(old)
        else:
            old.unlink()
    for new in sorted(partial.iterdir(), key=importance, reverse=True):
        new.replace(folder / new.name)


def _file_names(folder: Path) -> list[str]:
    """Return the relative paths of a folder's files and links, without .checksums and .partial."""
    files = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    names = (file.relative_to(folder).as_posix() for file in files)
    return sorted(name for name in names if name != _CHECKSUMS and name.split("/")[0] != _PARTIAL)


def _checksum_line(folder: Path, name: str) -> str:
    """Return a file's checksum in the format of `sha256sum`."""
    return f"{hashlib.sha256((folder / name).read_bytes()).hexdigest()}  {name}\n"


def _is_empty_or_export(path: Path) -> bool:
    if not path.is_dir():
        return False
    is_empty = {item.name for item in path.iterdir()} <= {_PARTIAL}
    return is_empty or (path / _CHECKSUMS).is_file() or (path / _INDEX).is_file()


def _require_unedited(old: Path, new: Path) -> None:
    """Raise unless each file in the folder `old` has its recorded checksum, or `new` repeats it."""
    checksums = set()
    if (old / _CHECKSUMS).is_file():
        checksums = set((old / _CHECKSUMS).read_text(errors="replace").splitlines(keepends=True))
    for name in _file_names(old):
        is_safe_to_delete = (old / name).is_file() and (
            _checksum_line(old, name) in checksums or _is_contained(old / name, new / name)
        )
        if not is_safe_to_delete:
            verb = "was" if checksums else "may have been"
            raise edited_file_error(old, f"{name} in it {verb} added or edited")


def _is_contained(old: Path, new: Path) -> bool:
    """Return whether `new` equals the file `old` or, for CSV files, has all of its lines."""
    if not new.is_file():
        return False
    before, after = old.read_bytes(), new.read_bytes()
    is_csv = old.suffix == ".csv"
    return set(before.splitlines()) <= set(after.splitlines()) if is_csv else before == after


def _write_findings(folder: Path, reader: FindingReader, records: Sequence[FindingRecord]) -> None:
    """Write the index and the inputs: a table's rows as columns, and other inputs as files."""
    index = {
        "id": [record.id for record in records],
        "seed_index": [int(reader.table.rows[record.seed]) for record in records],
        "seed_name": [reader.table.name(record.seed) for record in records],
        **_answer_columns(reader, "label", [record.label for record in records]),
        **_answer_columns(reader, "predicted", [record.predicted for record in records]),
        **{key: [getattr(record, key) for record in records] for key in _DETAILS},
    }
    write_inputs = _write_rows if reader.header.input_kind == "table" else _write_files
    _write_csv(folder / _INDEX, write_inputs(folder, reader, records, index))


def _answer_columns(reader: FindingReader, name: str, answers: list[Any]) -> _Columns:
    """Return CSV columns, named after `name`, for answers that are classes, values or JSON."""
    task, outputs = reader.header.task, reader.header.outputs
    if task.has_classes and reader.class_names:
        return {name: answers, f"{name}_name": list(map(reader.class_name, answers))}
    if task.has_classes:
        return {name: answers}
    if task.has_values:
        names = [name] if outputs == 1 else [f"{name}_{output}" for output in range(outputs)]
        return dict(zip(names, np.array(answers, np.float32).reshape(-1, outputs).T, strict=True))
    # A number stays a number. As text, a negative one would be escaped as a spreadsheet formula.
    return {name: [each if type(each) in (int, float) else json.dumps(each) for each in answers]}


def _write_rows(
    folder: Path, reader: FindingReader, records: Sequence[FindingRecord], index: _Columns
) -> _Columns:
    """Write a table's examples to rows.csv, and return the index with a column for each feature.

    rows.csv also has the labels, so that it can serve as SEEDS. Stored features go to
    features.json.
    """
    (width,), features = reader.header.space["shape"], reader.header.space.get("features", ())
    names = [feature["name"] for feature in features] or [f"x{column}" for column in range(width)]
    rows = np.array([reader.example(record) for record in records]).reshape(-1, width)
    columns = dict(zip(names, rows.T, strict=True))
    # Labels are in "label", or in "label_0", "label_1" and so on, but not in "label_name".
    labels = {name: index[name] for name in index if name.rstrip("_0123456789") == "label"}
    _write_csv(folder / _ROWS, _without_clashes(columns, labels) | labels)
    if features:
        (folder / _FEATURES).write_text(json.dumps(features_file(features), indent=2))
    return index | _without_clashes(columns, index)


def _without_clashes(features: _Columns, taken: _Columns) -> _Columns:
    """Return the features' columns, with "feature_" before each name that is also in `taken`."""
    return {f"feature_{name}" if name in taken else name: features[name] for name in features}


def _write_files(
    folder: Path, reader: FindingReader, records: Sequence[FindingRecord], index: _Columns
) -> _Columns:
    """Write each image or signal to a file, and return the index with the files' paths added."""
    header, names = reader.header, []
    is_image = header.input_kind == "image"
    frame = _png_frame(header) if records and is_image else None
    # Class numbers are padded with zeros, so that the folders sort in the order of the classes.
    digits = len(str(header.outputs - 1))
    for record in records:
        subfolder = f"{record.label:0{digits}}" if header.task.has_classes else "inputs"
        names.append(f"{subfolder}/{record.id}.{'png' if frame else 'npy'}")
        # The file is encoded in memory, because NumPy does not say why a write to disk failed.
        data = io.BytesIO()
        if frame:
            _in_frame(reader.example(record), frame).save(data, "PNG")
        else:
            np.save(data, reader.finding(record).input)
        (folder / subfolder).mkdir(exist_ok=True)
        (folder / names[-1]).write_bytes(data.getbuffer())
    return {"file": names} | index


def _png_frame(header: Header) -> Frame | None:
    """Return the frame in which a PNG gives an image back exactly, or say why there is none."""
    channels, height, width = header.space["shape"]
    frame = header.frame or Frame(height, width)
    if header.space.get("levels") != 255 or channels not in (1, 3):
        log.info("no image format holds these inputs exactly, so each is a NumPy file.")
        return None
    if not frame.holds((height, width)):
        log.info(
            "the model's preprocessing pads or changes every image, so no image file can give it "
            "these inputs. Each is a NumPy file, which the model must get after that step."
        )
        return None
    check_size((1, channels, frame.height, frame.width), 1, "the export")
    if not header.frame:
        log.warning(
            "this corpus is from a release that did not store how the model crops images. If it "
            "crops them, these files will not reproduce their findings.\n"
            "Run `fuzzcore resume CORPUS --samples 1` to store that, and export again."
        )
    return frame


def _in_frame(image: NDArray[np.uint8], frame: Frame) -> Image.Image:
    """Return a `[channels, height, width]` image in its frame. Its edges fill the border."""
    below, right = frame.height - image.shape[1], frame.width - image.shape[2]
    border = (frame.top, below - frame.top), (frame.left, right - frame.left), (0, 0)
    pixels = np.pad(image.transpose(1, 2, 0), border, "edge")
    return Image.fromarray(pixels[..., 0] if len(image) == 1 else pixels)


def _write_csv(path: Path, columns: _Columns) -> None:
    path.write_bytes(csv_bytes(list(columns), zip(*columns.values(), strict=True)))
