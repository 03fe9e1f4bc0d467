"""Findings as a folder that can serve as seeds or as training data. No name in it is a user's."""

import hashlib
import io
import json
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fuzzcore.corpus.reader import FindingReader
from fuzzcore.corpus.schema.findings import FindingRecord
from fuzzcore.errors import InputError, log
from fuzzcore.util.csv import csv_bytes
from fuzzcore.util.files import edited, writing_to

_INDEX, _ROWS, _FEATURES = "index.csv", "rows.csv", "features.json"
_PARTIAL, _CHECKSUMS = ".partial", ".checksums"
_LAST = ("confidence", "distance", "symptom", "steps", "mutator", "oracle", "region")


def write_folder(listed: FindingReader, entries: Sequence[FindingRecord], path: Path) -> None:
    """An earlier export goes only once the new one is whole, and only if nothing is lost."""
    if path.exists() and not _is_export(path):
        raise InputError(
            f"{path} exists, and is not an empty folder or an unchanged earlier export.",
            "Pass another -o, or delete it first.",
        )
    partial = path / _PARTIAL  # inside, since the folder may be a mount point
    try:
        with writing_to(path):
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir(parents=True)
            _fill(partial, listed, entries)
            lines = [_checksum_line(partial, name) for name in _files(partial)]
            (partial / _CHECKSUMS).write_text("".join(lines))
            _require_unedited(path, partial)
            # In these orders, a kill leaves a part of one export with its index and checksums.
            for old in sorted(set(path.iterdir()) - {partial}, key=_importance):
                shutil.rmtree(old) if old.is_dir() else old.unlink()
            for new in sorted(partial.iterdir(), key=_importance, reverse=True):
                new.replace(path / new.name)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _importance(item: Path) -> tuple[bool, bool]:
    return item.name == _CHECKSUMS, item.name == _INDEX


def _files(folder: Path) -> list[str]:
    files = (f.relative_to(folder) for f in folder.rglob("*") if f.is_symlink() or not f.is_dir())
    names = (file.as_posix() for file in files if file.parts[0] != _PARTIAL)
    return sorted(name for name in names if name != _CHECKSUMS)


def _checksum_line(folder: Path, name: str) -> str:
    """As `sha256sum` writes it."""
    return f"{hashlib.sha256((folder / name).read_bytes()).hexdigest()}  {name}\n"


def _is_export(path: Path) -> bool:
    if not path.is_dir():
        return False
    is_empty = {item.name for item in path.iterdir()} <= {_PARTIAL}
    return is_empty or (path / _CHECKSUMS).is_file() or (path / _INDEX).is_file()


def _require_unedited(old: Path, new: Path) -> None:
    """Each old file is as it was written, or else the new export has all that is in it."""
    written = set()
    if (old / _CHECKSUMS).is_file():
        written = set((old / _CHECKSUMS).read_text(errors="replace").splitlines(True))
    for name in _files(old):
        is_file = (old / name).is_file()
        if is_file and (_checksum_line(old, name) in written or _is_in(old / name, new / name)):
            continue
        raise edited(old, f"{name} in it {'was' if written else 'may have been'} added or edited")


def _is_in(old: Path, new: Path) -> bool:
    if not new.is_file():
        return False
    before, after = old.read_bytes(), new.read_bytes()
    is_table = old.suffix == ".csv"
    return set(before.splitlines()) <= set(after.splitlines()) if is_table else before == after


def _fill(folder: Path, listed: FindingReader, entries: Sequence[FindingRecord]) -> None:
    space, columns = listed.header.space, _columns(listed, entries)
    if len(space["shape"]) > 1:
        files = [_write_input(folder, listed, entry) for entry in entries]
        if files and not files[0].endswith(".png"):
            log.info("no image format holds these inputs exactly, so each is a NumPy file.")
        columns = {"file": files} | columns
    else:
        names = [f["name"] for f in space.get("features", ())]
        values = np.array([listed.example(entry) for entry in entries]).reshape(-1, *space["shape"])
        features = dict(
            zip(names or map("x{}".format, range(values.shape[1])), values.T, strict=True)
        )
        labels = {key: column for key, column in columns.items() if _is_label(key)}
        _write_table(folder / _ROWS, _joined(labels, features, are_first=True))
        if names:
            (folder / _FEATURES).write_text(json.dumps(_described(space["features"]), indent=2))
        columns = _joined(columns, features, are_first=False)
    _write_table(folder / _INDEX, columns)


def _is_label(key: str) -> bool:
    return key.rstrip("0123456789").rstrip("_") == "label"


def _columns(listed: FindingReader, entries: Sequence[FindingRecord]) -> dict[str, Any]:
    table, outputs = listed.table, listed.header.outputs
    columns: dict[str, Any] = {
        "id": [entry.id for entry in entries],
        "seed_index": [int(table.rows[entry.seed]) for entry in entries],
        "seed_name": [table.name(entry.seed) for entry in entries],
    }
    for key in ("label", "predicted"):
        answers = [getattr(entry, key) for entry in entries]
        if listed.header.settings["task"] == "classification":
            columns[key] = answers
            if listed.class_names:
                columns[f"{key}_name"] = list(map(listed.class_name, answers))
        else:
            names = [key] if outputs == 1 else [f"{key}_{n}" for n in range(outputs)]
            columns |= zip(names, np.array(answers, np.float32).reshape(-1, outputs).T, strict=True)
    return columns | {key: [getattr(entry, key) for entry in entries] for key in _LAST}


def _joined(ours: dict[str, Any], features: dict[str, Any], are_first: bool) -> dict[str, Any]:
    features = {f"feature_{name}" if name in ours else name: v for name, v in features.items()}
    return features | ours if are_first else ours | features


def _write_table(path: Path, columns: dict[str, Any]) -> None:
    path.write_bytes(csv_bytes(list(columns), zip(*columns.values(), strict=True)))


def _described(features: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """As --features takes them."""
    return {
        f["name"]: {"type": f["kind"], "min": f["low"], "max": f["high"], "frozen": f["frozen"]}
        | ({"values": f["values"]} if f["values"] else {})
        for f in features
    }


def _write_input(folder: Path, listed: FindingReader, entry: FindingRecord) -> str:
    # Padded, so that the folders' text order is the classes' order.
    digits, example = len(str(listed.header.outputs - 1)), listed.example(entry)
    group = f"{entry.label:0{digits}}" if isinstance(entry.label, int) else "inputs"
    (folder / group).mkdir(exist_ok=True)
    name = f"{group}/{entry.id}.{'png' if _fits_png(example) else 'npy'}"
    data = io.BytesIO()  # NumPy does not say why a write to a file failed
    if _fits_png(example):
        pixels = example[0] if len(example) == 1 else example.transpose(1, 2, 0)
        Image.fromarray(pixels).save(data, "PNG")
    else:
        np.save(data, listed.finding(entry).input)
    (folder / name).write_bytes(data.getbuffer())
    return name


def _fits_png(example: NDArray[Any]) -> bool:
    return example.dtype == np.uint8 and example.ndim == 3 and len(example) in (1, 3)
