"""The labels in a table."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fuzzcore_plugins.readers.tables.numbers import is_number
from fuzzcore_plugins.readers.tables.table import Table

#: What a column of labels is called, the likeliest first.
LABEL_NAMES = ("label", "labels", "class", "true label", "class name", "class id", "y", "target")
TARGET_NAMES = ("target", "target class", "target label")


def _is_meant_as_number(cell: str) -> bool:
    """Also as accountants write them, which is to be refused, and not taken for a name."""
    return is_number(cell) or is_number(cell.strip("()%$\u20ac\u00a3- "))


def labels_in(table: Table, columns: Sequence[int], others: Sequence[int] = ()) -> NDArray[Any]:
    """Numbers or names. `others` are numeric columns, which may show the decimal mark."""
    texts = table.texts(columns[0])
    if "" in texts:
        raise table.fault(columns[0], texts.index(""), "", "")
    distinct = set(texts)
    if len(columns) == 1 and 2 * sum(map(_is_meant_as_number, distinct)) <= len(distinct):
        return np.array(texts)
    mark, hint = table.mark([*columns, *others]), "Give all labels as numbers, or all as names."
    return np.stack([table.numbers(column, mark, hint) for column in columns], 1)
