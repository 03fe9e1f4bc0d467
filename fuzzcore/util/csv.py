"""CSV files that a spreadsheet reads as text and numbers, and never as formulas."""

import csv
import io
from collections.abc import Iterable, Sequence

import numpy as np

from fuzzcore.errors import escape_controls


def csv_bytes(header: Sequence[str], rows: Iterable[Sequence[object]]) -> bytes:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(_cell, header))
    writer.writerows(map(_cell, row) for row in rows)
    return text.getvalue().encode()


def _cell(value: object) -> object:
    if isinstance(value, np.floating):  # the fewest digits that give it back
        return np.format_float_positional(value, trim="-")
    if not isinstance(value, str):
        return value
    return "'" * value.lstrip().startswith(("=", "+", "-", "@")) + escape_controls(value)
