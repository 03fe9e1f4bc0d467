"""Choosing findings, and writing them out."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from fuzzcore.corpus.access import snapshot
from fuzzcore.corpus.findings import Entry
from fuzzcore.corpus.listing import Listing
from fuzzcore.corpus.redaction import fully_redacted
from fuzzcore.errors import InputError, log, suggest
from fuzzcore.triage.archive import write_archive
from fuzzcore.triage.folder import write_folder
from fuzzcore.units import parse_count, parse_number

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
        listed = Listing(fully_redacted(records))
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


def _classes(key: str, names: Sequence[str], listed: Listing) -> Sequence[object]:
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
        cure = suggest(unknown[0], some) if some else f"Write a name, or 0 to {count - 1}."
        raise InputError(f"--{key} {unknown[0]} is no class of the model.", cure)
    return [number for name in names for number in known[name.casefold()]]


def _nearest(entries: list[Entry], max_distance: object, closest: object) -> list[Entry]:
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
