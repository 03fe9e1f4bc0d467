"""Reading the columns by which the user groups the seeds, such as the camera or the site."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from fuzzcore.errors import InputError, log
from fuzzcore.inputs.arrays import to_numpy
from fuzzcore.inputs.classes import as_name
from fuzzcore.inputs.columns import Columns
from fuzzcore.inputs.reader import SeedData, SeedOptions
from fuzzcore.inputs.text import is_missing
from fuzzcore.util.parsing import shape_text


def column_names(by: Sequence[str] | Mapping[str, Any]) -> tuple[str, ...]:
    """Return the columns to read from SEEDS, each once. A mapping brings its own, so names none."""
    if isinstance(by, Mapping):
        return ()
    names = [by] if isinstance(by, str) else list(by)
    if not all(isinstance(name, str) and name.strip() for name in names):
        raise InputError(
            "--by needs the name of a column.",
            "Pass a title such as camera. In Python, values are passed as by={'camera': values}.",
        )
    return tuple(dict.fromkeys(names))


def asked_columns(data: SeedData, options: SeedOptions, source: object) -> dict[str, Any]:
    """Return the columns of `data` that `options.by` names, each once, under the user's name.

    A column that `source` lacks is an error or, if it is optional, is left out with a warning.
    """
    source = source if isinstance(source, str | os.PathLike) else "SEEDS"
    groups = data.groups or {}
    titles = list(groups)
    columns = Columns(titles, lambda column: groups[titles[column]], source)
    cells = columns.groups(options)
    names: dict[str, str] = {}
    for name in options.by:
        if (column := columns.find(name)) is not None:
            names.setdefault(titles[column], name)
        else:
            log.warning(f"{source} has no column '{name}', so it is left empty for these seeds.")
    return {name: cells[title] for title, name in names.items()}


def checked_columns(columns: Mapping[str, Any], count: int) -> dict[str, Sequence[Any]]:
    """Return the columns in a form that is indexed by row. Raise unless each has `count` rows."""
    checked = {}
    for name, values in columns.items():
        shape: tuple[int, ...] = ()
        if hasattr(values, "__array__"):  # A pandas series would be indexed by its own labels.
            values = to_numpy(values)
            values = values[:, 0] if values.shape == (count, 1) else values
            shape = values.shape
        elif isinstance(values, Sequence) and not isinstance(values, str | bytes):
            shape = (len(values),)
        if shape != (count,):
            found = f"has the shape {shape_text(shape)}" if shape else "is no list of values"
            raise InputError(
                f"there are {count:,} seeds, but the column '{name}' {found}.",
                "Give it one value for each row of x, before --max-seeds chooses among them.",
            )
        checked[str(name)] = values
    return checked


def texts_at(columns: Mapping[str, Sequence[Any]], rows: NDArray[Any]) -> dict[str, list[str]]:
    """Return the cells in these rows of each column, as text."""
    return {name: [_text(cells[row]) for row in rows] for name, cells in columns.items()}


def _text(cell: Any) -> str:
    """Return a cell as the name of a group. A missing value has the empty name."""
    if isinstance(cell, torch.Tensor):
        cell = to_numpy(cell)[()]
    if isinstance(cell, bytes):
        cell = cell.decode(errors="replace")
    if isinstance(cell, np.floating):
        cell = float(str(cell))  # Widening float32 directly would turn 0.1 into 0.10000000149.
    return "" if is_missing(cell) else as_name(cell)
