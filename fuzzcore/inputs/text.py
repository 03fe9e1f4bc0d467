"""Reading the text files that users save, and comparing the names in those files."""

import codecs
import re
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from fuzzcore.errors import InputError, existing_file, log

_MAX_TEXT_BYTES = 2**31
#: The encodings to try unless a byte-order mark names one. Latin-1 decodes any bytes, so
#: `UnicodeDammit` never goes on to an encoding that the text declares or that an optional package
#: such as chardet guesses. A file that only Latin-1 decodes is refused.
_ENCODINGS = ("utf-8", "windows-1252", "latin-1")
#: What editors save for an empty file. `UnicodeDammit` would log a warning, or decode the
#: byte-order mark as text.
_EMPTY_FILES = (b"", codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


def read_text(path: str | Path, role: str) -> str:
    r"""Return the contents of a text file in UTF-8, Windows-1252, or UTF-16 with a byte-order mark.

    A file without a mark that is not valid UTF-8 is read as Windows-1252, and a note says so.

    Args:
        path: The file.
        role: What messages call the file, such as "seeds file".

    Returns:
        The text without a byte-order mark, and with `\n` for every kind of line end.

    Raises:
        InputError: The file is missing, unreadable or larger than 2 GiB, or is not text.
    """
    from bs4 import UnicodeDammit  # Imported here, so commands that read no text start sooner.

    path = existing_file(path, role)
    if (size := path.stat().st_size) > _MAX_TEXT_BYTES:
        raise InputError(
            f"{path} has {size / 2**30:,.1f} GiB, and the limit for text is "
            f"{_MAX_TEXT_BYTES // 2**30}.",
            "Save a part of it, or save the seeds as .npz.",
        )
    try:
        data = path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}.", "Check its rights.") from error
    if data in _EMPTY_FILES:
        return ""
    decoded = UnicodeDammit(data, user_encodings=_ENCODINGS)
    text, encoding = decoded.unicode_markup or "", decoded.original_encoding
    contradicts_mark = decoded.detector.sniffed_encoding not in (None, encoding)
    if encoding == "latin-1" or contradicts_mark or "\0" in text:
        raise InputError(f"the {role} {path} is not text.", "Save it as text, in UTF-8.")
    if encoding == "windows-1252":
        log.info(
            f"{path} is not UTF-8, so it is read as Windows-1252. "
            "If that garbles its names, save it in UTF-8."
        )
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def plain(name: str) -> str:
    """Return the form in which names are compared, so that "Net worth" matches "net_worth".

    Args:
        name: The name of a column, a class or a category.

    Returns:
        The name in lower case, without the spaces, underscores and hyphens between its words.
    """
    name = unicodedata.normalize("NFKC", name).strip()
    return re.sub(r"(?<=\S)[\s_-]+(?=\S)", "", name).casefold()


def positions_of(names: Iterable[str], titles: Sequence[str]) -> list[int | None]:
    """Return the position of each name among `titles`, or None. The exact spelling wins."""
    exact = {title: position for position, title in enumerate(titles)}
    similar = {plain(title): position for title, position in exact.items()}
    return [exact.get(name, similar.get(plain(name))) for name in names]


def is_missing(cell: Any) -> bool:
    """Return whether a cell of a data frame is None, NaN or one of pandas's marks for no value."""
    return not isinstance(cell, str) and str(cell) in ("None", "nan", "<NA>", "NaT")


def as_number(cell: Any) -> float | None:
    """Return a number, or a text that Python reads as one, as a float. Otherwise return None."""
    try:
        return float(cell)
    except (TypeError, ValueError):
        return None
