"""Packing a corpus, and unpacking it."""

import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from fuzzcore.corpus import folder
from fuzzcore.corpus.access import snapshot
from fuzzcore.corpus.pack import write_pack
from fuzzcore.corpus.progress import Progress
from fuzzcore.corpus.schema import (
    CLAIMS,
    CLASS_NAMES,
    DISMISSALS,
    EXAMPLE,
    FINDING,
    HEADER,
    ORIGIN,
    PROGRESS,
    RETIRED,
    SEED_TABLE,
    SUMMARY,
    Header,
)
from fuzzcore.corpus.snapshot import Snapshot, encoded
from fuzzcore.corpus.summary import Summary
from fuzzcore.corpus.tally import Tally
from fuzzcore.corpus.verification import require_whole
from fuzzcore.errors import InputError
from fuzzcore.files import replacing


def pack(corpus: str | os.PathLike[str], file: str | os.PathLike[str]) -> int:
    """Write the corpus's last commit to one portable file, and return its size in bytes.

    Only a pack that this one includes is replaced.
    """
    source, path = Path(corpus).expanduser(), Path(file).expanduser()
    if path.exists() and (not path.is_file() or holds_more(path, source)):
        raise InputError(
            f"{path} exists, and is not an earlier pack of this campaign.",
            "Pass another -o, or delete it first.",
        )
    with snapshot(source) as records:
        require_whole(records)
        write(records, path)
    return path.stat().st_size


def write(records: Snapshot, path: Path) -> None:
    with replacing(path) as file:
        write_pack(file, _portable(records))
    folder.sync_folder(path.parent)


def unpack(file: Path, corpus: Path) -> None:
    with snapshot(file) as records:
        require_whole(records)
        folder.create(corpus, _portable(records))


def holds_more(file: Path, corpus: Path) -> bool:
    """Whether anything would be lost by replacing `file` with a pack of `corpus`."""
    ours = _extents(corpus)
    try:
        theirs = _extents(file)
    except InputError:
        return True
    return any(name not in ours or ours[name] < extent for name, extent in theirs.items())


def _extents(path: Path) -> dict[str, tuple[object, ...]]:
    with snapshot(path) as records:
        header = records.read(HEADER, Header.from_record)
        mutators = len(header.components.mutators)
        return {
            key: records.read(key, lambda r: Tally.from_record(r, mutators, "")).extent
            for key in records.keys(ORIGIN)
        }


def _portable(records: Snapshot) -> Iterator[tuple[str, bytes]]:
    summary = records.read(SUMMARY, Summary.from_record)
    changed = {
        PROGRESS: records.read(PROGRESS, Progress.from_record).elsewhere().record(),
        SUMMARY: replace(summary, stopped=summary.stopped or "signal").record(),
    }
    for key in sorted(records.keys(), key=_urgency):
        yield key, encoded(key, changed[key]) if key in changed else records.raw(key)


def _urgency(key: str) -> tuple[int, str]:
    """A pack that is cut short should still have its seeds, and then whole findings."""
    key = key.replace(EXAMPLE, FINDING, 1) if key.startswith((EXAMPLE, RETIRED + EXAMPLE)) else key
    order = HEADER, SEED_TABLE, CLASS_NAMES, DISMISSALS, CLAIMS, SUMMARY, ORIGIN, FINDING, ""
    return next(place for place, start in enumerate(order) if key.startswith(start)), key
