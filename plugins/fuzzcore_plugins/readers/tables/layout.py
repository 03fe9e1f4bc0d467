"""Finding the table in a text file: its separator, its header, and what stands above that."""

import contextlib
import csv
import itertools
import re
import warnings
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

import numpy as np

import fuzzcore
from fuzzcore_plugins.readers.folder import is_image
from fuzzcore_plugins.readers.tables.numbers import is_number
from fuzzcore_plugins.readers.tables.table import Table

#: A line's number, and its cells without the empty ones at its end.
Row = tuple[int, list[str]]

#: In the order in which they win a tie: commas may also stand within numbers.
_SEPARATORS = "\t;|,"
_ROWS_LOOKED_AT = 40
#: Narrower tables are quick enough cell by cell.
_WIDE = 64


def read_table(path: Path, options: fuzzcore.SeedOptions, names: Collection[str]) -> Table:
    """`names` are those that a header may be expected to have."""
    lines = options.read_text(path, "seeds file").split("\n")
    lines = ["" if line.startswith("```") else line for line in lines]
    if told := re.fullmatch(r'"?sep=(.)"?\1*', lines[0].strip(" "), re.IGNORECASE):
        lines[0] = ""
    try:
        separator = told[1] if told else _separator(lines)
        top = list(itertools.islice(_rows(lines, separator), _ROWS_LOOKED_AT))
        header, start = _header(top, {options.plain(name) for name in names})
        if start >= len(top):
            raise fuzzcore.InputError(f"{path} has no rows of data.", "Save the seeds again.")
        width = len(header) if header else _usual_width(top)
        first_line = top[start][0]
        body = lines[first_line - 1 :]
        options.check_size((len(body) - body.count(""), width), 8, path)
        values = _plain(body, separator) if width >= _WIDE and separator in ", " else None
        if values is not None and len(values) == width:
            return Table(path, separator, header, values, range(first_line, len(lines) + 1))
        rows = list(_rows(body, separator, first_line))
    except csv.Error as error:
        raise fuzzcore.InputError(
            f"{path} is no table that can be read: {error}.", "Check its quotation marks."
        ) from None
    for line, cells in rows:
        if len(cells) > width:
            raise fuzzcore.InputError(
                f"line {line} of {path} has {len(cells)} values, and the table {width} columns.",
                f"Put quotes around values that hold a '{separator}', and name every column.",
            )
        cells.extend([""] * (width - len(cells)))
    columns = list(zip(*(cells for _, cells in rows), strict=True))
    return Table(path, separator, header, columns, [line for line, _ in rows])


def _rows(lines: Sequence[str], separator: str, first_line: int = 1) -> Iterator[Row]:
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    start = first_line
    for row in reader:
        cells = [cell.strip() for cell in row]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            yield start, cells
        start = first_line + reader.line_num


def _usual_width(rows: Sequence[Row]) -> int:
    """The commonest of more than one cell; of equals, the greatest."""
    widths = Counter(len(cells) for _, cells in rows if len(cells) > 1)
    return max(widths, key=lambda width: (widths[width], width), default=1)


def _separator(lines: Sequence[str]) -> str:
    top = list(itertools.islice(filter(str.strip, lines), _ROWS_LOOKED_AT))

    def evenness(separator: str) -> int:
        with contextlib.suppress(csv.Error):
            widths = Counter(map(len, csv.reader(top, delimiter=separator, skipinitialspace=True)))
            return max((count for width, count in widths.items() if width > 1), default=0)
        return 0

    best = max(_SEPARATORS, key=evenness)
    if 2 * evenness(best) >= len(top) or not top:
        return best
    last = top[-1].split()
    return " " if len(last) > 1 and is_number(last[-1]) else best


def _header(top: Sequence[Row], names: Collection[str]) -> tuple[list[str] | None, int]:
    """The header, if there is one, and the place of the first row of data."""
    rows = [[cells[0].removeprefix("#").strip(), *cells[1:]] for _, cells in top]
    width, plain = _usual_width(top), fuzzcore.SeedOptions.plain

    def has_data(cells: Sequence[str]) -> bool:
        return any(map(is_image, cells)) or 2 * sum(map(is_number, cells)) >= len(cells)

    def is_full(cells: Sequence[str]) -> bool:
        return len(cells) >= width and cells[:width].count("") <= (cells[0] == "")

    start = next((place for place, cells in enumerate(rows) if is_full(cells)), 0)
    data = (place for place, cells in enumerate(rows) if is_full(cells) and has_data(cells))
    # A narrow table cannot be told from the notes above it by width, but it can by its names.
    known = [sum(plain(cell) in names for cell in cells) * is_full(cells) for cells in rows]
    if any(known) and not has_data(rows[best := known.index(max(known))]):
        first_data = next(data, len(rows))
        if best < first_data or not any(map(is_image, rows[first_data])):
            return rows[best], best + 1
    if not rows:
        return None, 0
    first, below = rows[start], rows[start + 1 : start + 2] or [[]]
    is_numbered = len(first) > 2 and first[-1] == str(len(first) - 1 - (first[0] == ""))
    if is_numbered and all(cell == str(n) for n, cell in enumerate(filter(None, first))):
        return first, start + 1  # as pandas names columns that have no names
    numeric = [cell for cell, under in zip(first, below[0], strict=False) if is_number(under)]
    if not any(map(is_image, first)) and 2 * sum(map(is_number, numeric or first)) < len(
        numeric or first
    ):
        return first, start + 1
    # Without a header, a short row of numbers is no title, and must not pass unseen.
    return None, next((place for place in range(start) if has_data(rows[place])), start)


def _plain(lines: Sequence[str], separator: str) -> np.ndarray | None:
    """`[columns, rows]`, if every cell is a finite number."""
    with contextlib.suppress(ValueError), warnings.catch_warnings(action="ignore"):
        values = np.loadtxt(lines, np.float64, None, separator.strip() or None, ndmin=2)
        return values.T if np.isfinite(values).all() else None
    return None
