"""Seeds from a folder of images."""

import logging
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import fuzzcore

SUFFIXES = (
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
#: An export of tabular findings has the first beside the last.
_LISTS = ("rows.csv", "labels.csv", "index.csv")
_OF_SYSTEMS = ("__macosx", "thumbs.db", "desktop.ini", "@eadir")

log = logging.getLogger("fuzzcore")


def is_image(name: str) -> bool:
    return name.lower().endswith(SUFFIXES)


def files_in(folder: Path, depth: int = 64, _above: frozenset[str] = frozenset()) -> Iterator[str]:
    """Relative paths, with `/`. What is hidden, or is a system's own, is left out."""
    if (real := os.path.realpath(folder)) in _above:  # a link to a folder above
        return
    for entry in os.scandir(folder):
        if entry.name.startswith(".") or entry.name.lower() in _OF_SYSTEMS:
            continue
        if not entry.is_dir():
            yield entry.name
        elif depth:
            inner = files_in(Path(entry), depth - 1, _above | {real})
            yield from (f"{entry.name}/{name}" for name in inner)


def printable(name: str) -> str:
    """A file's name may be any bytes."""
    return os.fsencode(name).decode(errors="backslashreplace")


class Folder(fuzzcore.Reader):
    """Images in a folder for each class, or side by side and without labels."""

    form = "a folder of images"

    def __init__(self, lists: fuzzcore.Reader) -> None:
        self._lists = lists

    def accepts(self, source: str) -> bool:
        return Path(source).is_dir()

    def read(self, source: str, options: fuzzcore.SeedOptions) -> fuzzcore.SeedData:
        folder = Path(source)
        everything = sorted(files_in(folder))
        lists = (name for wanted in _LISTS for name in everything if name.lower() == wanted)
        if listed := next(lists, None):
            log.info(f"the seeds are those that {folder / listed} lists.")
            return self._lists.read(str(folder / listed), options)
        if options.label and options.wants_labels:
            raise fuzzcore.InputError(
                f"--label {options.label} has no meaning for a folder.",
                "To take labels from a CSV that lists the images, name that file as SEEDS.",
            )
        names = list(filter(is_image, everything))
        if not names:
            raise fuzzcore.InputError(
                f"the folder {folder} holds no images.",
                f"Name a folder with {' '.join(SUFFIXES)} files, or a file of seeds.",
            )
        if others := [name for name in everything if not is_image(name)]:
            log.info(f"left out as no images: {printable(others[0])} ({len(others):,} in all).")
        loose, labels = [name for name in names if "/" not in name], None
        if options.wants_labels and len(loose) < len(names):
            if loose:
                raise fuzzcore.InputError(
                    f"{folder / printable(loose[0])} is in no class's folder, and others are.",
                    "Move it into one, or pass --label none to take the model's own answers.",
                )
            labels = np.array([printable(name.partition("/")[0]) for name in names])
        files = [os.path.join(folder, name) for name in names]  # noqa: PTH118 (millions, quickly)
        return fuzzcore.SeedData(files, labels, list(map(printable, names)))
