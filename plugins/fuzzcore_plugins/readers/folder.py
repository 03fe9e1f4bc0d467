"""The reader for a folder of images."""

import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import fuzzcore

_SUFFIXES = (
    ".png",
    ".jpg",
    ".jpeg",
    ".jfif",
    ".bmp",
    ".gif",
    ".tif",
    ".tiff",
    ".webp",
    ".avif",
    ".ppm",
    ".pgm",
    ".pbm",
)
#: Tables that list a folder's seeds, in order of preference. An export of tabular findings has both
#: rows.csv, which holds the inputs, and index.csv.
_TABLE_NAMES = ("rows.csv", "labels.csv", "index.csv")
#: This table only adds columns to the images, so that --by never changes which the seeds are.
_METADATA = "metadata.csv"
_SYSTEM_FILES = ("__macosx", "thumbs.db", "desktop.ini", "@eadir")

#: Returns the columns that a table has for some image files.
GroupReader = Callable[[Path, Sequence[str], fuzzcore.SeedOptions], Mapping[str, Sequence[Any]]]

log = logging.getLogger("fuzzcore")


def is_image(name: str) -> bool:
    """Return whether a file's name ends in the extension of an image."""
    return name.lower().endswith(_SUFFIXES)


def files_in(
    folder: Path, depth: int = 64, ancestors: frozenset[str] = frozenset()
) -> Iterator[str]:
    """Yield the relative path of each file, with `/`, down to `depth` levels of subfolders.

    Hidden files and those that operating systems add are left out. `ancestors` are the real paths
    of the folders above `folder`. A link back to one of them is skipped, so that the walk ends.
    """
    real = os.path.realpath(folder)
    if real in ancestors:
        return
    for entry in os.scandir(folder):
        if entry.name.startswith(".") or entry.name.lower() in _SYSTEM_FILES:
            continue
        if not entry.is_dir():
            yield entry.name
        elif depth:
            inner = files_in(Path(entry), depth - 1, ancestors | {real})
            yield from (f"{entry.name}/{name}" for name in inner)


def _printable(name: str) -> str:
    """Return a file's name with any bytes that are not UTF-8 written as backslash escapes."""
    return os.fsencode(name).decode(errors="backslashreplace")


class Folder(fuzzcore.Reader):
    """Reads images from one subfolder for each class, or from a flat folder without labels.

    If the folder has a rows.csv, a labels.csv or an index.csv, that table is read instead.
    Otherwise, the columns that group the seeds come from its metadata.csv.
    """

    form = "a folder of images"

    def __init__(self, table_reader: fuzzcore.Reader, read_groups: GroupReader) -> None:
        self._table_reader, self._read_groups = table_reader, read_groups

    def accepts(self, source: str) -> bool:
        return Path(source).is_dir()

    def read(self, source: str, options: fuzzcore.SeedOptions) -> fuzzcore.SeedData:
        folder = Path(source)
        all_names = sorted(files_in(folder))
        tables = (name for table in _TABLE_NAMES for name in all_names if name.lower() == table)
        if listed := next(tables, None):
            log.info(f"the seeds are those that {folder / listed} lists.")
            return self._table_reader.read(str(folder / listed), options)
        if options.label and options.wants_labels:
            raise fuzzcore.InputError(
                f"--label {options.label} has no meaning for a folder.",
                "To take labels from a CSV that lists the images, name that file as SEEDS.",
            )
        names = list(filter(is_image, all_names))
        if not names:
            raise fuzzcore.InputError(
                f"the folder {folder} holds no images.",
                f"Name a folder with {' '.join(_SUFFIXES)} files, or a file of seeds.",
            )
        metadata = next((n for n in all_names if options.by and n.lower() == _METADATA), None)
        if others := [name for name in all_names if not is_image(name) and name != metadata]:
            log.info(f"left out as no images: {_printable(others[0])} ({len(others):,} in all).")
        top_level = [name for name in names if "/" not in name]
        labels = None
        if options.wants_labels and len(top_level) < len(names):
            if top_level:
                raise fuzzcore.InputError(
                    f"{folder / _printable(top_level[0])} is in no class's folder, and others are.",
                    "Move it into one, or pass --label none to take the model's own answers.",
                )
            labels = np.array([_printable(name.partition("/")[0]) for name in names])
        # There may be millions of files, and `Path` objects are slow to make.
        files = [os.path.join(folder, name) for name in names]  # noqa: PTH118
        groups = self._read_groups(folder / metadata, files, options) if metadata else None
        return fuzzcore.SeedData(files, labels, list(map(_printable, names)), groups=groups)
