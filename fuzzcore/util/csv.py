"""Writing CSV files in which a spreadsheet finds text and numbers, and never a formula."""

import csv
import io
from collections.abc import Iterable, Sequence

import numpy as np

from fuzzcore.errors import escape_controls


def csv_bytes(header: Sequence[str], rows: Iterable[Sequence[object]]) -> bytes:
    """Return a table as the bytes of a CSV file in UTF-8."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(_cell, header))
    writer.writerows(map(_cell, row) for row in rows)
    return text.getvalue().encode()


def without_escape(cell: str) -> str:
    """Return the text that `csv_bytes` has written as this cell."""
    return cell[1:] if cell.startswith("'") and _is_formula(cell[1:]) else cell


def _is_formula(text: str) -> bool:
    return text.lstrip().startswith(("=", "+", "-", "@"))


def _cell(value: object) -> object:
    """Return a value as it is written. Text that looks like a formula gets a leading apostrophe."""
    if isinstance(value, np.floating):  # Write the fewest digits that read back exactly.
        return np.format_float_positional(value, trim="-")
    if not isinstance(value, str):
        return value
    return escape_controls(f"'{value}" if _is_formula(value) else value)
