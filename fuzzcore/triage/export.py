"""Choosing findings, and writing them out."""

import os
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from fuzzcore.corpus.reader import FindingReader
from fuzzcore.corpus.schema.findings import Finding, FindingRecord
from fuzzcore.corpus.schema.header import Header, digest
from fuzzcore.corpus.schema.migrations import fully_redacted
from fuzzcore.corpus.storage.access import snapshot
from fuzzcore.errors import InputError, log, suggest
from fuzzcore.metrics import PerceptualMetrics
from fuzzcore.triage.export_folder import write_folder
from fuzzcore.util.files import atomic_write, edited
from fuzzcore.util.parsing import parse_count, parse_number

#: Who types one of these means a file.
_OTHER_FILES = (".csv", ".html", ".jpg", ".json", ".npy", ".pack", ".png", ".pt", ".txt", ".zip")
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
    """Write the findings that pass every filter to an .npz file or a folder. Returns how many."""
    path = Path(path).expanduser()
    if path.suffix.lower() in _OTHER_FILES and not path.is_dir():
        raise InputError(
            f"cannot export to {path}.", "Pass -o a folder, or a name that ends in .npz."
        )
    with snapshot(Path(corpus).expanduser()) as records:
        listed = FindingReader(fully_redacted(records))
        entries = [e for e in listed.entries if dismissed or e not in listed.dismissals]
        if left_out := len(listed.entries) - len(entries):
            log.info(f"{left_out:,} dismissed findings are left out. --dismissed includes them.")
        parts = listed.header.components
        known = {
            "mutator": list(parts.mutators),
            "oracle": [*parts.oracles, "exception"],
            "region": ["ball", "transform"],
        }
        filters = zip(
            ("label", "predicted", *known), (label, predicted, mutator, oracle, region), strict=True
        )
        for key, value in filters:
            if names := _texts(value):
                wanted = (
                    _among(key, names, known[key]) if key in known else _classes(key, names, listed)
                )
                entries = [entry for entry in entries if getattr(entry, key) in wanted]
        entries = _nearest(entries, max_distance, closest)
        (write_archive if path.suffix.lower() == ".npz" else write_folder)(listed, entries, path)
    return len(entries)


def _texts(value: _Names) -> list[str]:
    if value is None:
        return []
    is_many = isinstance(value, Iterable) and not isinstance(value, str)
    return [str(each) for each in value] if is_many else [str(value)]  # type: ignore[union-attr]


def _among(key: str, names: Sequence[str], known: Sequence[str]) -> Sequence[object]:
    for name in set(names).difference(known):
        raise InputError(f"the campaign has no {key} '{name}'.", suggest(name, known))
    return names


def _classes(key: str, names: Sequence[str], listed: FindingReader) -> Sequence[object]:
    if listed.header.settings["task"] != "classification":
        raise InputError(f"--{key} names a class, and this is a regression.", "Leave it out.")
    count = max(listed.header.outputs, len(listed.class_names or ()))
    numbers = {str(number): [number] for number in range(count)}
    named: dict[str, list[int]] = {}
    for number in range(count):
        named.setdefault(listed.class_name(number).casefold(), []).append(number)
    known = numbers | named
    if unknown := [name for name in names if name.casefold() not in known]:
        some = list(named) if count <= 30 else []
        hint = suggest(unknown[0], some) if some else f"Write a name, or 0 to {count - 1}."
        raise InputError(f"--{key} {unknown[0]} is no class of the model.", hint)
    return [number for name in names for number in known[name.casefold()]]


def _nearest(
    entries: list[FindingRecord], max_distance: object, closest: object
) -> list[FindingRecord]:
    try:
        # Distances are float32, so one of 8/255 may lie a hair above that.
        most = float("inf") if max_distance is None else parse_number(max_distance) * (1 + 1e-6)
        count = len(entries) if closest is None else parse_count(closest)
        if min(most, count) < 0:
            raise ValueError("write a number from 0")
    except ValueError as error:
        raise InputError(
            "--max-distance or --closest is wrong.", f"{error}.".capitalize()
        ) from None
    near = sorted((e for e in entries if e.distance <= most), key=lambda e: e.distance)[:count]
    keys = {entry.key for entry in near}
    return [entry for entry in entries if entry.key in keys]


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


def write_archive(listed: FindingReader, entries: Sequence[FindingRecord], path: Path) -> None:
    findings = list(map(listed.finding, entries))
    shape = (len(findings), *listed.header.space["shape"])
    arrays: dict[str, Any] = {
        "inputs": np.array([finding.input for finding in findings], np.float32).reshape(shape),
        "seeds": np.array([finding.seed for finding in findings], np.float32).reshape(shape),
    }
    for name, dtype in _COLUMNS.items():
        arrays[name] = np.array([getattr(finding, name) for finding in findings], dtype)
    arrays |= _answers(listed.header, findings)
    arrays |= PerceptualMetrics(listed.header.space)(arrays["inputs"], arrays["seeds"])
    if names := listed.class_names:
        arrays["class_names"] = np.array(names, np.str_)
    if path.exists():
        _require_replaceable(path, arrays)
    with atomic_write(path) as file:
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
