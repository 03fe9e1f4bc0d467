"""Findings as a file that NumPy loads without pickle."""

import zipfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from fuzzcore.corpus.findings import Entry, Finding
from fuzzcore.corpus.listing import Listing
from fuzzcore.corpus.schema import Header, digest
from fuzzcore.errors import InputError
from fuzzcore.files import edited, replacing
from fuzzcore.quality.gauge import Gauge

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
_ANSWERS = ("label", "predicted", "against")


def write_archive(listed: Listing, entries: Sequence[Entry], path: Path) -> None:
    findings = list(map(listed.finding, entries))
    shape = (len(findings), *listed.header.space["shape"])
    arrays: dict[str, Any] = {
        "inputs": np.array([finding.input for finding in findings], np.float32).reshape(shape),
        "seeds": np.array([finding.seed for finding in findings], np.float32).reshape(shape),
    }
    for name, dtype in _COLUMNS.items():
        arrays[name] = np.array([getattr(finding, name) for finding in findings], dtype)
    arrays |= _answers(listed.header, findings)
    arrays |= Gauge(listed.header.space)(arrays["inputs"], arrays["seeds"])
    if names := listed.class_names:
        arrays["class_names"] = np.array(names, np.str_)
    if path.exists():
        _require_replaceable(path, arrays)
    with replacing(path) as file:
        np.savez_compressed(file, **arrays)
        # Saving the arrays again drops the comment, and adding one to the file outdates it.
        with zipfile.ZipFile(file, "a") as archive:
            archive.comment = _checksum(archive)


def _answers(header: Header, findings: Sequence[Finding]) -> dict[str, Any]:
    """A class or a value for each, or a row of values where a regression has several."""
    is_class = header.settings["task"] == "classification"
    each = () if is_class or header.outputs == 1 else (header.outputs,)
    return {
        name: np.array(
            [getattr(finding, name) for finding in findings], np.int64 if is_class else np.float32
        ).reshape(len(findings), *[len(header.others["against"])] * (name == "against"), *each)
        for name in _ANSWERS
    }


def _checksum(archive: zipfile.ZipFile) -> bytes:
    members = [(member.filename, member.CRC) for member in archive.infolist()]
    return f"fuzzcore {digest(members)}".encode()


def _require_replaceable(path: Path, arrays: Mapping[str, Any]) -> None:
    """An export as it was written is replaced, and so is one with nothing that `arrays` lack."""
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
        raise edited(path, f"its array '{lost[0]}' was added or may have been edited")


def _is_equal(old: Any, new: Any) -> bool:
    is_float = new is not None and old.dtype.kind == new.dtype.kind == "f"
    return new is not None and np.array_equal(old, new, equal_nan=is_float)
