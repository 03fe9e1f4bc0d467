"""Listing the files in a folder, and comparing their names."""

import os
import unicodedata
from collections.abc import Iterator
from pathlib import Path

IMAGE_SUFFIXES = (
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
_SYSTEM_FILES = ("__macosx", "thumbs.db", "desktop.ini", "@eadir")


def is_image(name: str) -> bool:
    """Return whether a file's name ends in the extension of an image."""
    return name.lower().endswith(IMAGE_SUFFIXES)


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


def printable(name: str) -> str:
    """Return a file's name with any bytes that are not UTF-8 written as backslash escapes."""
    return os.fsencode(name).decode(errors="backslashreplace")


def fold(name: str) -> str:
    """Return the form in which paths are compared: case-folded, with accents composed (NFC)."""
    return unicodedata.normalize("NFC", name).casefold()
