"""Text as people save and spell it."""

import re
import unicodedata
from pathlib import Path

from charset_normalizer import from_bytes

from fuzzcore.errors import InputError, existing_file

MOST_TEXT_BYTES = 2**31


def check_text_size(path: Path) -> None:
    if (size := path.stat().st_size) > MOST_TEXT_BYTES:
        raise InputError(
            f"{path} has {size / 2**30:,.1f} GiB, and the limit for text is "
            f"{MOST_TEXT_BYTES // 2**30}.",
            "Save a part of it, or save the seeds as .npz.",
        )


def read_text(path: str | Path, role: str) -> str:
    """From UTF-8, UTF-16 or Windows-1252, with line ends as `\\n`."""
    path = existing_file(path, role)
    check_text_size(path)
    try:
        data = path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}.", "Check its rights.") from error
    encodings = ["utf_8", "utf_16", "cp1252"]
    found = from_bytes(data, cp_isolation=encodings, threshold=1e9, preemptive_behaviour=False)
    # Its own ranking is by language, and takes short UTF-8 for Windows-1252 at times.
    best = min(found, key=lambda match: "utf_8" not in match.could_be_from_charset, default=None)
    if best is None or "\0" in (text := str(best)):
        raise InputError(f"the {role} {path} is not text.", "Save it as text, in UTF-8.")
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def plain(name: str) -> str:
    """A name without its letter case, and without what stands between its words."""
    return re.sub(
        r"(?<=\S)[\s_-]+(?=\S)", "", unicodedata.normalize("NFKC", name).strip()
    ).casefold()
