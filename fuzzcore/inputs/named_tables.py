"""Reading data frames and structured arrays, and putting named columns in a model's order."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fuzzcore.errors import InputError
from fuzzcore.inputs.classes import as_name
from fuzzcore.inputs.columns import Columns
from fuzzcore.inputs.features import Feature
from fuzzcore.inputs.reader import Array, SeedData, SeedOptions
from fuzzcore.inputs.text import as_number, is_missing, plain, positions_of

_SOURCE = "the table"


def has_titles(columns: Sequence[str] | None) -> bool:
    """Return whether the names of columns are more than their numbers."""
    return None in map(as_number, columns or ())


def split_table(data: SeedData, options: SeedOptions, label_name: object = None) -> SeedData:
    """Return the features and the labels in a data frame or a structured array, without any IDs.

    `data.x` is a structured array, or has the titles `data.columns`. `label_name` is the title that
    `data.y` came with, if any. Any other data is returned as it is.
    """
    x = data.x
    if not isinstance(x, np.ndarray):
        return data
    if x.dtype.names and x.ndim == 1 and all(x[name].ndim == 1 for name in x.dtype.names):
        titles, cells = list(x.dtype.names), [x[name] for name in x.dtype.names]
    elif x.ndim == 2 and data.columns and has_titles(data.columns):
        titles, cells = list(data.columns), list(x.T)
    else:
        return data
    columns = Columns(titles, lambda column: cells[column].tolist(), _SOURCE)
    groups = _groups(data, titles, cells, options)
    y, targets = data.y, data.targets
    labels = _label_columns(columns, cells, options, y, label_name)
    if labels and y is None:
        y = np.column_stack([_label_values(cells[column], options) for column in labels])
        if len(labels) > 1:
            data = replace(data, label_form={"titles": [titles[column] for column in labels]})
    target = columns.find(*Columns.TARGETS)
    if target is not None and target not in (*labels, *columns.described(options)):
        if labels and data.y is None and targets is None and options.wants_labels:
            targets = _plain_values(cells[target])
        labels.append(target)
    inputs = columns.inputs(options, labels)
    if not inputs:
        raise InputError(f"{_SOURCE} has no columns besides its labels.", columns.overview())
    features = options.features or [Feature(titles[column]) for column in inputs]
    numbers = [_numbers(cells[n], feature) for n, feature in zip(inputs, features, strict=True)]
    names = [feature.name for feature in features]
    x = np.column_stack(numbers)
    return replace(data, x=x, y=y, targets=targets, columns=names, groups=groups)


def _groups(
    data: SeedData, titles: Sequence[str], cells: Sequence[Any], options: SeedOptions
) -> dict[str, Sequence[Any]]:
    """Return the table's columns for `SeedData.groups`, with any that came beside it."""
    if data.groups:
        options = replace(options, is_by_optional=True)
    # The cells keep their types, because `tolist` would turn a date into a number.
    return {**Columns(titles, cells.__getitem__, _SOURCE).groups(options), **(data.groups or {})}


def _label_columns(
    columns: Columns, cells: Sequence[Array], options: SeedOptions, y: Array | None, name: object
) -> list[int]:
    """Return the columns that hold the labels, or that repeat the labels `y`."""
    if options.label and options.wants_labels and y is None:
        return columns.select(options.label)
    usual = columns.label(options)
    if y is None:
        return [] if usual is None else [usual]
    named = [columns.find(str(title)) for title in (name, options.label) if title is not None]
    return [n for n in {usual, *named} if n is not None and _repeats(cells[n], y)]


def _repeats(column: Array, y: Array) -> bool:
    """Return whether a column holds the labels `y`, perhaps under other names for the classes."""
    if y.size != len(column):
        return False
    cells, labels = column.tolist(), y.ravel().tolist()
    pairs = len(set(zip(cells, labels, strict=True)))
    return cells == labels or len(set(cells)) == len(set(labels)) == pairs < len(cells)


def _plain_values(column: Array) -> Array:
    """Return a column as numbers or as text. A frame with mixed columns holds Python objects."""
    return np.array(column.tolist()) if column.dtype.kind == "O" else column


def _label_values(column: Array, options: SeedOptions) -> Array:
    """Return a column of labels. Lists, and text in which some cells are missing, stay objects."""
    has_lists = any(isinstance(cell, list | tuple | set | np.ndarray) for cell in column[:1])
    has_gaps = options.wants_text and any(isinstance(cell, str) for cell in column)
    return column if has_lists or has_gaps else _plain_values(column)


def _text(cell: object) -> str:
    """Return a cell as the name of a category. A missing value has the empty name."""
    if isinstance(cell, bytes):
        return cell.decode(errors="replace")
    if isinstance(cell, str):
        return cell
    return "" if is_missing(cell) else as_name(int(cell) if isinstance(cell, bool) else cell)


def _numbers(column: Array, feature: Feature) -> Array:
    """Return a feature's column as numbers, with each category as its number."""
    values = _plain_values(column)
    if values.dtype.kind in "buif" and not feature.values:
        return values
    cells = list(map(_text, column.tolist()))
    by_name = {name: (feature.low or 0) + index for index, name in enumerate(feature.values)}
    by_name = {plain(name): number for name, number in by_name.items()} | by_name
    numbers = {cell: by_name.get(cell, by_name.get(plain(cell))) for cell in set(cells)}
    if None in numbers.values() and None not in map(as_number, numbers):
        numbers = {cell: as_number(cell) for cell in numbers}
    if unknown := [cell for cell, number in numbers.items() if number is None]:
        shown = min(unknown, key=lambda cell: (as_number(cell) is not None, cell))
        if not shown:
            raise InputError(
                f"row {cells.index(shown)} of {_SOURCE} has no value in column {feature.name}.",
                "Fill in the value, or remove the row.",
            )
        raise InputError(
            f"row {cells.index(shown)} of {_SOURCE} has '{shown[:80]}', which is no "
            f"{'category' if feature.values else 'number'}, in column {feature.name}.",
            "Fix it. Text needs its feature's `values` in --features, which also picks the "
            "columns.",
        )
    return np.array([numbers[cell] for cell in cells], np.float64)


def in_order(data: SeedData, names: Sequence[str]) -> SeedData:
    """Return a table with only the columns `names`, in that order, if it has all of them."""
    x: Any = data.x
    positions = positions_of(names, data.columns or ())
    if not names or None in positions or positions == list(range(len(data.columns or ()))):
        return data
    return replace(data, x=x[:, positions], columns=names)
