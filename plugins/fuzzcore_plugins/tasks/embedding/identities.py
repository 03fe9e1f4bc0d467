"""Identities as labels. Each is stored as the bytes of its name.

A number for each name would depend on which other names there are. These labels mean the same in
every campaign, so `add` and `merge` can bring in new identities.
"""

import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

import fuzzcore

#: The bytes in one label. A name is padded with zeros, and a seed without a label has only zeros.
LABEL_BYTES = 128
_HINT = "Give each seed one name or whole number as its identity, or pass --label none."
_NUMBER = re.compile(r"-?[0-9]{1,18}")


def encode(labels: NDArray[Any]) -> NDArray[np.uint8]:
    """Return `[seeds, LABEL_BYTES]` for the user's labels, or raise `InputError`."""
    if labels.size != len(labels):
        raise fuzzcore.InputError(
            f"each label has {labels.size // len(labels):,} values, so it is no identity.", _HINT
        )
    names = [_as_bytes(label, row) for row, label in enumerate(labels.ravel().tolist())]
    return np.array(names, f"S{LABEL_BYTES}").view(np.uint8).reshape(-1, LABEL_BYTES)


def decode(labels: NDArray[np.uint8]) -> list[str | int | None]:
    """Return each label's identity: a number if it was written as one, or None without a label."""
    return [
        int(name) if _NUMBER.fullmatch(name) and name == str(int(name)) else name or None
        for name in _names(labels)
    ]


def numbers(labels: NDArray[np.uint8]) -> NDArray[np.intp]:
    """Return `[seeds]` numbers that are equal where the identities are.

    "007" and 7 are one identity, since a table does not tell them apart.
    """
    names = [str(int(name)) if _NUMBER.fullmatch(name) else name for name in _names(labels)]
    return np.unique(names, return_inverse=True)[1]


def _names(labels: NDArray[np.uint8]) -> list[str]:
    return [row.tobytes().rstrip(b"\0").decode(errors="replace") for row in labels]


def _as_bytes(label: Any, row: int) -> bytes:
    # A larger float may have been rounded, so that two identities have become one.
    is_whole = isinstance(label, float) and label.is_integer() and abs(label) < 2**53
    if is_whole or isinstance(label, bool):
        label = int(label)
    if isinstance(label, bytes):
        label = label.decode(errors="backslashreplace")
    if not isinstance(label, int | str) or not str(label).strip():
        raise fuzzcore.InputError(
            f"the label of row {row} is {label!r}, which is no identity.", _HINT
        )
    name = str(label).strip().encode(errors="backslashreplace")
    if len(name) > LABEL_BYTES:
        raise fuzzcore.InputError(
            f"the label of row {row} is longer than {LABEL_BYTES} bytes.", "Use shorter names."
        )
    return name
