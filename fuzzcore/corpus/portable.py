"""Packing a corpus, and unpacking it."""

import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from fuzzcore.corpus import folder
from fuzzcore.corpus.access import snapshot
from fuzzcore.corpus.contents import Contents
from fuzzcore.corpus.inclusion import lacking
from fuzzcore.corpus.pack import write_pack
from fuzzcore.corpus.progress import Progress
from fuzzcore.corpus.reader import Corpus
from fuzzcore.corpus.redaction import fully_redacted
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
)
from fuzzcore.corpus.snapshot import Snapshot, encoded
from fuzzcore.corpus.summary import Summary
from fuzzcore.corpus.verification import require_whole
from fuzzcore.errors import InputError, RunError
from fuzzcore.files import replacing


def pack(corpus: str | os.PathLike[str], file: str | os.PathLike[str]) -> int:
    """Write the corpus's last commit to one portable file, and return its size in bytes.

    Only a pack that this one includes is replaced.
    """
    source, path = Path(corpus).expanduser(), Path(file).expanduser()
    was_killed = Corpus(source).summary().stopped == "error"
    with snapshot(source) as records:
        records = (
            _ended_in_error(fully_redacted(records)) if was_killed else fully_redacted(records)
        )
        contents, stamp = require_whole(records), _stamp(path)
        if stamp and (lost := _lost(path, contents)):
            raise InputError(
                f"{path} exists, and is not an earlier pack of this campaign: {lost}.",
                "Pass another -o, or delete it first. `fuzzcore merge` unites two copies.",
            )
        write(records, path, stamp)
    return path.stat().st_size


def _ended_in_error(records: Snapshot) -> Snapshot:
    """A killed campaign could not say so itself, and its pack must not pass a gate."""
    summary = replace(records.read(SUMMARY, Summary.from_record), stopped="error")
    return replace(records, changes={**records.changes, SUMMARY: summary.record()})


def write(records: Snapshot, path: Path, known: object = None) -> object:
    """Returns a stamp of the new file. Pass it as `known` next time, to save reading that file."""
    with replacing(path) as file:
        write_pack(file, _portable(records))
        file.flush()
        # As late as can be, since another job may write to the same path.
        if _stamp(path) not in (None, known) and (lost := _lost(path, Contents.read(records))):
            raise RunError(
                f"{path} is not replaced: {lost}.",
                "Give each campaign a file of its own. The corpus itself is saved.",
            )
        stamp = _stamp(file.fileno())
    folder.sync_folder(path.parent)
    return stamp


def unpack(file: Path, corpus: Path) -> None:
    with snapshot(file) as records:
        require_whole(records)
        folder.create(corpus, _portable(records))


def holds_more(file: Path, corpus: Path) -> bool:
    """Whether anything would be lost by replacing `file` with a pack of `corpus`."""
    with snapshot(corpus) as records:
        contents = Contents.read(fully_redacted(records))
    return _lost(file, contents) is not None


def _lost(file: Path, contents: Contents) -> str | None:
    """Why `file` must not be replaced by a pack of `contents`."""
    if not file.is_file():
        return "it is no pack"
    try:
        with snapshot(file) as records:
            what = lacking(contents, Contents.read(fully_redacted(records)))
    except InputError:
        return "it is no pack that can be read"
    return what and f"it holds {what}"


def _stamp(file: Path | int) -> object:
    """It changes whenever the file does. None if there is no file."""
    try:
        status = os.stat(file)  # noqa: PTH116 (it may be a descriptor)
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns, status.st_size


def _portable(records: Snapshot) -> Iterator[tuple[str, bytes]]:
    records = fully_redacted(records)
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
