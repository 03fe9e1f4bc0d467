"""A table whose layout is known: its columns as numbers or as text."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import fuzzcore
from fuzzcore_plugins.readers.tables.numbers import Mark, marks_in, parse

_plain = fuzzcore.SeedOptions.plain
_NAMES_SHOWN = 30


@dataclass(frozen=True)
class Table:
    path: Path
    separator: str
    header: list[str] | None
    #: The columns. A file of plain numbers has them as one array, which takes far less memory.
    cells: Sequence[Sequence[str]] | NDArray[np.float64]
    #: Each row's line in the file.
    lines: Sequence[int]

    @property
    def width(self) -> int:
        return len(self.cells)

    def name(self, column: int) -> str:
        return self.header[column] if self.header and self.header[column] else str(column + 1)

    def named(self, *names: str) -> int | None:
        """The column with the first of these names that any has."""
        for name in names:
            fits = [c for c, own in enumerate(self.header or ()) if _plain(own) == _plain(name)]
            fits = [column for column in fits if self.name(column) == name] or fits
            if len(fits) > 1:
                raise fuzzcore.InputError(
                    f"{self.path} has {len(fits)} columns called '{name}'.", "Rename all but one."
                )
            if fits:
                return fits[0]
        return None

    def chosen(self, label: str) -> list[int]:
        """The columns of --label: by name, by number from 1, or `first` or `last`."""
        if (whole := self.named(label)) is not None:
            return [whole]
        places = {"first": 0, "last": self.width - 1} | {f"{c + 1}": c for c in range(self.width)}
        columns = []
        for part in map(str.strip, label.split(",")):
            column = self.named(part)
            if (column := places.get(part.lower()) if column is None else column) is None:
                raise fuzzcore.InputError(
                    f"{self.path} has no column '{part}'.",
                    f"Give --label a column's name, its number from 1, or none. {self.overview()}",
                )
            columns.append(column)
        return columns

    def overview(self) -> str:
        if not self.header:
            return f"It has {self.width:,} columns, and no header."
        more = ", ..." if self.width > _NAMES_SHOWN else ""
        return f"It has: {', '.join(map(self.name, range(self.width)[:_NAMES_SHOWN]))}{more}."

    def texts(self, column: int) -> Sequence[str]:
        cells = self.cells[column]
        return [f"{value:.15g}" for value in cells] if isinstance(cells, np.ndarray) else cells

    def mark(self, columns: Sequence[int]) -> Mark:
        """The decimal mark of these columns."""
        if isinstance(self.cells, np.ndarray):
            return "."
        distinct = (dict.fromkeys(self.cells[column]) for column in columns)
        proven, doubtful = marks_in(cell for cells in distinct for cell in cells)
        if len(proven) > 1:
            raise fuzzcore.InputError(
                f"{self.path} has numbers with a decimal point, and others with a decimal comma.",
                "Save it with one kind, and without marks for thousands.",
            )
        # Semicolons are the sign of a country where 1.234 may be a thousand and more.
        if not proven and doubtful and ("," in doubtful or self.separator == ";"):
            column = next(c for c in columns if doubtful in self.cells[c])
            raise self.fault(
                column,
                self.cells[column].index(doubtful),
                "which may have a decimal mark or a mark for thousands",
                "Save it without marks for thousands, and with more or fewer than 3 decimals.",
            )
        return proven.pop() if proven else "."

    def numbers(self, column: int, mark: Mark, hint: str) -> NDArray[np.float64]:
        cells = self.cells[column]
        if isinstance(cells, np.ndarray):
            return cells.astype(np.float64)
        known = {cell: parse(cell, mark) for cell in dict.fromkeys(cells)}
        for cell, value in known.items():
            if value is None:
                raise self.fault(column, cells.index(cell), "which is no number", hint)
            if abs(value) > float(np.finfo(np.float32).max):
                scale = "Scale that column, and undo that inside the model."
                raise self.fault(column, cells.index(cell), "which float32 cannot hold", scale)
        return np.array([known[cell] for cell in cells], np.float64)

    def fault(self, column: int, row: int, what: str, hint: str) -> fuzzcore.InputError:
        cell = self.texts(column)[row]
        found = f"'{cell[:80]}', {what}" if cell else "nothing"
        return fuzzcore.InputError(
            f"line {self.lines[row]} of {self.path} has {found}, in column {self.name(column)}.",
            hint if cell else "Fill in the value, or remove the row.",
        )
