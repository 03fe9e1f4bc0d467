"""Numbers in a table: with a decimal point or a decimal comma, and with or without thousands."""

import re
from collections.abc import Iterable
from typing import Literal

Mark = Literal[".", ","]

_BLANKS = re.compile(r"(?<=\d)[\s'\u2019](?=\d{3}(?!\d))")
_WITH = {
    mark: re.compile(
        rf"[+-]?((\d+|[1-9]\d{{0,2}}(\{other}\d{{3}})+)(\{mark}\d*)?|\{mark}\d+)(e[+-]?\d+)?",
        re.IGNORECASE,
    )
    for mark, other in (".,", ",.")
}
_TRUTHS = {"true": 1.0, "false": 0.0}


def _tidy(cell: str) -> str:
    return _BLANKS.sub("", cell).replace("\u2212", "-")


def parse(cell: str, mark: Mark) -> float | None:
    """None for what is no number, with `mark` as the decimal mark."""
    if cell.isdecimal():
        return float(cell)
    if not _WITH[mark].fullmatch(cell := _tidy(cell)):
        return _TRUTHS.get(cell.lower())
    return float(cell.replace("," if mark == "." else ".", "").replace(",", "."))


def is_number(cell: str) -> bool:
    return parse(cell, ".") is not None or parse(cell, ",") is not None


def marks_in(cells: Iterable[str]) -> tuple[set[Mark], str | None]:
    """The decimal marks that some cell proves, and a cell that could be read both ways."""
    proven: set[Mark] = set()
    doubtful = None
    for cell in cells:
        if "," in cell or "." in cell:
            point, comma = parse(cell, "."), parse(cell, ",")
            if point is not None and comma is not None:
                doubtful = doubtful if doubtful and "," in doubtful else cell
            elif point is not None or comma is not None:
                proven.add("," if point is None else ".")
    return proven, doubtful
