"""Finding the table in a text file: its separator, its header, and any title above the header.

The `csv` module splits the lines, but its `Sniffer` does not choose the separator or the header.
The sniffer fails on a title above a short table and on rows that omit an empty last cell.
CleverCSV takes the comma in `a.png;tench, Tinca tinca` for the separator. Neither finds a header
below a title.
"""

import contextlib
import csv
import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

import fuzzcore
from fuzzcore_plugins.readers.files import is_image
from fuzzcore_plugins.readers.tables.table import Table, is_number, parse_number

#: The earlier separator wins a tie. The comma is last, because numbers and names hold commas.
_SEPARATORS = "\t;|,"
#: The separator and the header are chosen from this many rows at the top.
_TOP_ROWS = 40
#: A table of plain numbers with at least this many columns is parsed by NumPy, for speed. Narrower
#: tables are quick enough cell by cell.
_WIDE = 64
#: A cell is referred to by its row and by its column, and is then a number.
_BYTES_PER_CELL = 24
#: Evenly rising whole numbers between these two are taken for years.
_FIRST_YEAR, _LAST_YEAR = 1800, 2200
#: With fewer rows than this below it, a row may be unlike them by chance.
_ROWS_TO_COMPARE = 5


class _Row(NamedTuple):
    """A row that is not blank."""

    #: The line of the file on which the row starts, counted from 1.
    line: int
    #: The row's cells, without the empty ones at its end.
    cells: list[str]


def read_table(path: Path, options: fuzzcore.SeedOptions, names: Collection[str]) -> Table:
    """Return the table in a text file. `names` are the titles by which a header is recognised."""
    lines = options.read_text(path, "seeds file").split("\n")
    # Markdown's code fences and Excel's `sep=` line are not part of the table. They are blanked and
    # not removed, so that the other lines keep their numbers.
    lines = ["" if line.startswith("```") else line for line in lines]
    declaration = re.fullmatch(r'"?sep=(.)"?\1*', lines[0].strip(" "), re.IGNORECASE)
    if declaration:
        lines[0] = ""
    separator = declaration[1] if declaration else _choose_separator(lines)
    try:
        top = list(itertools.islice(_split_rows(lines, separator), _TOP_ROWS))
        header, start = _find_header(top, {options.plain(name) for name in names})
        if start >= len(top):
            raise fuzzcore.InputError(f"{path} has no rows of data.", "Save the seeds again.")
        width = len(header) if header else _usual_width(top)
        first_line = top[start].line
        body = lines[first_line - 1 :]
        count = len(body) - body.count("")
        options.check_size((count, width), 8, path)
        # Short rows are filled up to the width of the header.
        options.check_expansion(_BYTES_PER_CELL * count * width, path, "Fill in all its rows.")
        # A column that groups the seeds must keep its text, in which 007 is not 7.
        may_parse = width >= _WIDE and separator in ", " and not options.by
        values = _plain_numbers(body, separator) if may_parse else None
        if values is not None and len(values) == width:
            return Table(path, separator, header, values, range(first_line, len(lines) + 1))
        rows = list(_split_rows(body, separator, first_line))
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
    columns = list(zip(*(row.cells for row in rows), strict=True))
    return Table(path, separator, header, columns, [row.line for row in rows])


def _split_rows(lines: Sequence[str], separator: str, first_line: int = 1) -> Iterator[_Row]:
    """Yield the rows that are not blank. `first_line` is the number of the first of `lines`."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    line = first_line
    for row in reader:
        cells = [cell.strip() for cell in row]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            yield _Row(line, cells)
        line = first_line + reader.line_num


def _usual_width(rows: Sequence[_Row]) -> int:
    """Return the commonest number of cells among rows with several, or 1 if no row has several.

    The greater number wins a tie.
    """
    widths = Counter(len(row.cells) for row in rows if len(row.cells) > 1)
    return max(widths, key=lambda width: (widths[width], width), default=1)


def _choose_separator(lines: Sequence[str]) -> str:
    """Return the separator that splits the most of the top lines into the same number of cells.

    If none does so for half of those lines, and they seem to end in a number, return a space.
    """
    top = list(itertools.islice(filter(str.strip, lines), _TOP_ROWS))

    def rows_of_equal_width(separator: str) -> int:
        with contextlib.suppress(csv.Error):
            widths = Counter(map(len, csv.reader(top, delimiter=separator, skipinitialspace=True)))
            return max((count for width, count in widths.items() if width > 1), default=0)
        return 0

    best = max(_SEPARATORS, key=rows_of_equal_width)
    if 2 * rows_of_equal_width(best) >= len(top):
        return best
    # `numpy.savetxt` and lists such as ImageNet's use spaces. Their rows end in a number, whereas a
    # single column of file names with spaces does not.
    words = top[-1].split()
    return " " if len(words) > 1 and is_number(words[-1]) else best


def _find_header(top: Sequence[_Row], names: Collection[str]) -> tuple[list[str] | None, int]:
    """Return the header, or None, and the index in `top` of the first row of data.

    `names` are column names that mark a row as the header, in the form of `SeedOptions.plain`.
    """
    if not top:
        return None, 0
    # `numpy.savetxt` writes its header as a comment.
    rows = [[row.cells[0].removeprefix("#").strip(), *row.cells[1:]] for row in top]
    width = _usual_width(top)
    # A header fills every column, and a title above the table usually does not. A header's first
    # cell may be empty, as above a pandas index.
    full = [i for i, cells in enumerate(rows) if len(cells) >= width and all(cells[1:width])]

    # In a narrow table a title may fill every column too, so look for the expected names first.
    def known_names(index: int) -> int:
        return sum(fuzzcore.SeedOptions.plain(cell) in names for cell in rows[index])

    best = max(full, key=known_names, default=None)
    if best is not None and known_names(best) and not _is_data(rows[best]):
        # Below a row that names an image, a cell such as "class" is a label.
        first_data = next((index for index in full if _is_data(rows[index])), len(rows))
        if best < first_data or not any(map(is_image, rows[first_data])):
            return rows[best], best + 1
    start = full[0] if full else 0
    next_row = rows[start + 1] if start + 1 < len(rows) else []
    if _is_numbered(rows[start]) or _is_text_above_numbers(rows[start], next_row):
        return rows[start], start + 1
    if next_row and _has_numbers_as_titles(rows[start], rows[start + 1 :], names):
        fuzzcore.log.info(f"line {top[start].line} is taken for the table's header.")
        return rows[start], start + 1
    # There is no header. Skip titles above the first full row, but not a short row that is data.
    return None, next((index for index in range(start) if _is_data(rows[index])), start)


def _is_mostly_numbers(cells: Sequence[str]) -> bool:
    return 2 * sum(map(is_number, cells)) >= len(cells)


def _is_data(cells: Sequence[str]) -> bool:
    return any(map(is_image, cells)) or _is_mostly_numbers(cells)


def _is_numbered(cells: list[str]) -> bool:
    """Return whether a row is 0, 1, 2 and so on, which pandas writes for columns without names."""
    titles = cells if cells[0] else cells[1:]
    return len(cells) > 2 and titles == [str(number) for number in range(len(titles))]


def _has_numbers_as_titles(
    cells: Sequence[str], below: Sequence[Sequence[str]], names: Collection[str]
) -> bool:
    """Return whether a row that is mostly numbers is a header, as 0,1,2,label or 2019,2020 is."""
    words = [column for column, cell in enumerate(cells) if cell and not is_number(cell)]
    is_known = any(fuzzcore.SeedOptions.plain(cells[column]) in names for column in words)
    is_above_numbers = bool(words) and all(
        column < len(row) and is_number(row[column]) for row in below for column in words
    )
    if is_known and is_above_numbers:
        return True
    columns = [column for column, cell in enumerate(cells) if is_number(cell)]
    rows = [[_value(row, column) for column in columns] for row in (cells, *below)]
    titles, body = np.array(rows[0]), np.array(rows[1:])
    if len(titles) < 2 or not _rises_evenly(titles) or any(map(is_image, cells)):
        return False
    if words:
        return is_above_numbers or (is_known and (titles[0] == 0 or titles[0] >= _FIRST_YEAR))
    is_apart = ((titles < body.min(0)) | (titles > body.max(0))).all()
    are_whole = not (titles % 1).any()
    are_years = are_whole and titles[0] >= _FIRST_YEAR and titles[-1] <= _LAST_YEAR
    if len(titles) == 2:
        return bool(are_years and is_apart)
    if 2 * sum(map(_rises_evenly, body)) >= len(body):
        return False
    is_unlike_data = is_apart or (are_whole and (body % 1).any(1).all())
    return bool(are_years or (is_unlike_data and len(body) >= _ROWS_TO_COMPARE))


def _value(cells: Sequence[str], column: int) -> float:
    """Return the number in a cell with either decimal mark, or NaN."""
    cell = cells[column] if column < len(cells) else ""
    numbers = (parse_number(cell, "."), parse_number(cell, ","))
    return next((number for number in numbers if number is not None), np.nan)


def _rises_evenly(values: np.ndarray) -> bool:
    steps = np.diff(values)
    return bool(steps[0] > 0 and np.allclose(steps, steps[0]))


def _is_text_above_numbers(cells: Sequence[str], next_row: Sequence[str]) -> bool:
    """Return whether a row names no image, and is mostly text where the next row has numbers."""
    above_numbers = [cell for cell, below in zip(cells, next_row, strict=False) if is_number(below)]
    return not any(map(is_image, cells)) and not _is_mostly_numbers(above_numbers or cells)


def _plain_numbers(lines: Sequence[str], separator: str) -> np.ndarray | None:
    """Return the lines as a `[columns, rows]` array, or None if a cell is not a finite number."""
    with contextlib.suppress(ValueError):
        values = np.loadtxt(lines, comments=None, delimiter=separator.strip() or None, ndmin=2)
        return values.T if np.isfinite(values).all() else None
    return None
