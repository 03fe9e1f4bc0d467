"""A table that was found in a file, and its cells as text or as numbers.

A number may have a decimal point or a decimal comma, and marks for thousands. The `locale` module
cannot parse these: it needs the locale installed, and changes it for the whole process.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray

import fuzzcore

DecimalMark = Literal[".", ","]

#: The form of a number for each decimal mark. The other mark may separate the thousands.
_NUMBER = {
    mark: re.compile(
        rf"[+-]?((\d+|[1-9]\d{{0,2}}(\{other}\d{{3}})+)(\{mark}\d*)?|\{mark}\d+)(e[+-]?\d+)?",
        re.IGNORECASE,
    )
    for mark, other in [(".", ","), (",", ".")]
}
#: A space or an apostrophe between thousands, as in 1 234 or 1'234.
_THOUSANDS_GAP = re.compile(r"(?<=\d)[\s'\u2019](?=\d{3}(?!\d))")
_BOOLEANS = {"true": 1.0, "false": 0.0}


def parse_number(cell: str, mark: DecimalMark) -> float | None:
    """Return the number in a cell whose decimal mark is `mark`, or None if it holds no number."""
    if cell.isdecimal():
        return float(cell)
    cell = _THOUSANDS_GAP.sub("", cell).replace("\N{MINUS SIGN}", "-")
    if not _NUMBER[mark].fullmatch(cell):
        return _BOOLEANS.get(cell.lower())
    return float(cell.replace("," if mark == "." else ".", "").replace(",", "."))


def is_number(cell: str) -> bool:
    """Return whether a cell is a number with either decimal mark."""
    return parse_number(cell, ".") is not None or parse_number(cell, ",") is not None


def _proves_mark(cell: str, mark: DecimalMark) -> bool:
    """Return whether a cell is a number with this decimal mark, but not with the other."""
    other: DecimalMark = "," if mark == "." else "."
    return parse_number(cell, mark) is not None and parse_number(cell, other) is None


@dataclass(frozen=True)
class Table:
    """The columns of a CSV file. Methods count columns and rows from 0."""

    path: Path
    separator: str
    header: list[str] | None
    #: The cells of each column. A wide file of plain numbers is one `[columns, rows]` array, which
    #: takes far less memory.
    cells: Sequence[Sequence[str]] | NDArray[np.float64]
    #: Each row's line in the file.
    lines: Sequence[int]

    @property
    def width(self) -> int:
        return len(self.cells)

    def name(self, column: int) -> str:
        """Return what messages call a column: its title, or else its number from 1."""
        return self.header[column] if self.header and self.header[column] else str(column + 1)

    @cached_property
    def columns(self) -> fuzzcore.Columns:
        """The columns by their titles. Without a header, all titles are empty."""
        return fuzzcore.Columns(self.header or [""] * self.width, self.texts, self.path)

    def texts(self, column: int) -> Sequence[str]:
        """Return the cells of a column as text."""
        cells = self.cells[column]
        return [f"{value:.15g}" for value in cells] if isinstance(cells, np.ndarray) else cells

    def decimal_mark(self, columns: Sequence[int]) -> DecimalMark:
        """Return the decimal mark that these columns share, or raise if it is ambiguous."""
        if isinstance(self.cells, np.ndarray):
            return "."
        distinct = (cell for column in columns for cell in set(self.cells[column]))
        marked = [cell for cell in distinct if "," in cell or "." in cell]
        with_point = any(_proves_mark(cell, ".") for cell in marked)
        with_comma = any(_proves_mark(cell, ",") for cell in marked)
        if with_point and with_comma:
            raise fuzzcore.InputError(
                f"{self.path} has numbers with a decimal point, and others with a decimal comma.",
                "Save it with one kind, and without marks for thousands.",
            )
        if with_point or with_comma:
            return "." if with_point else ","
        # Every number with a mark can be read both ways. 1.234 is taken as a decimal, except
        # between semicolons, which are used in countries that mark thousands with a point.
        ambiguous = {cell for cell in marked if "," in cell or self.separator == ";"}
        for column in columns:
            for row, cell in enumerate(self.cells[column]):
                if cell in ambiguous and is_number(cell):
                    raise self.cell_error(
                        column,
                        row,
                        "which may have a decimal mark or a mark for thousands",
                        "Save it without marks for thousands, "
                        "and with more or fewer than 3 decimals.",
                    )
        return "."

    def numbers(self, column: int, mark: DecimalMark, hint: str) -> NDArray[np.float64]:
        """Return a column as numbers. `hint` is for the error if a cell is not a number."""
        cells = self.cells[column]
        if isinstance(cells, np.ndarray):
            return cells.astype(np.float64)
        values = {cell: parse_number(cell, mark) for cell in dict.fromkeys(cells)}
        for cell, value in values.items():
            if value is None:
                raise self.cell_error(column, cells.index(cell), "which is no number", hint)
            if abs(value) > float(np.finfo(np.float32).max):
                scale = "Scale that column, and undo that inside the model."
                raise self.cell_error(column, cells.index(cell), "which float32 cannot hold", scale)
        return np.array([values[cell] for cell in cells], np.float64)

    def cell_error(self, column: int, row: int, problem: str, hint: str) -> fuzzcore.InputError:
        """Return the error for one cell, with its line in the file.

        `problem` is a clause such as "which is no number". An empty cell gets a standard message,
        without `problem` or `hint`.
        """
        cell = self.texts(column)[row]
        found = f"'{cell[:80]}', {problem}" if cell else "nothing"
        return fuzzcore.InputError(
            f"line {self.lines[row]} of {self.path} has {found}, in column {self.name(column)}.",
            hint if cell else "Fill in the value, or remove the row.",
        )
