"""A table whose rows are the inputs: features, or the pixels of an image."""

import logging
import math
import re
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

import fuzzcore
from fuzzcore_plugins.readers.tables.labels import LABEL_NAMES, TARGET_NAMES, labels_in
from fuzzcore_plugins.readers.tables.numbers import Mark, is_number, parse
from fuzzcore_plugins.readers.tables.table import Table

_FEWEST_PIXELS = 100
_IF_TEXT = "Mend it. Text needs its feature's `values` in --features, which also picks the columns."

log = logging.getLogger("fuzzcore")


def read_rows(table: Table, options: fuzzcore.SeedOptions) -> fuzzcore.SeedData:
    header = table.header or []
    # A column without a name is the index that pandas writes, or is empty.
    columns = [c for c in range(table.width) if not header or header[c]]
    features = options.features
    is_by_name = bool(features and header and not all(map(is_number, filter(None, header))))
    inputs = [_column_of(table, feature.name) for feature in features or ()] if is_by_name else []
    labels = _label_columns(table, columns, inputs, options)
    target = table.named(*TARGET_NAMES) if labels else None
    targets = [] if target is None or target in (*labels, *inputs) else [target]
    ignored = [*labels, *targets]
    if not options.wants_labels:
        ignored = _label_columns(table, columns, inputs, options, must_be_plain=False)
    if inputs != sorted(inputs):
        log.info(f"the model gets the features in the order of --features, not of {table.path}.")
    inputs = inputs or _without_notes(table, [c for c in columns if c not in ignored], options)
    if not inputs or (features and len(features) != len(inputs)):
        wanted = f", and --features describes {len(features)}" if features else ""
        raise fuzzcore.InputError(
            f"{table.path} has {len(inputs)} columns besides its labels{wanted}.", table.overview()
        )
    x = _values(table, inputs, features)
    names = [table.name(column) for column in inputs] if header else None
    if not features and _are_pixels(x, names):
        names, x = None, x.astype(np.uint8) if x.max() > 1 else x
        log.info(f"each row of {table.path} is read as {x.shape[1]:,} values of an image.")
    elif not features and names and all(map(is_number, names)):
        names = None
    return fuzzcore.SeedData(
        x,
        labels_in(table, labels, inputs) if labels else None,
        targets=labels_in(table, targets, inputs) if targets else None,
        columns=names,
    )


def _without_notes(table: Table, columns: list[int], options: fuzzcore.SeedOptions) -> list[int]:
    """Columns of text are left out, if that leaves as many as the model takes."""
    if options.features or not options.input_size or len(columns) <= options.input_size:
        return columns
    notes = [column for column in columns if not any(map(is_number, table.texts(column)))]
    if len(columns) - len(notes) != options.input_size:
        return columns
    log.info(f"left out as text: the column {', '.join(map(table.name, notes))}.")
    return [column for column in columns if column not in notes]


def _column_of(table: Table, feature: str) -> int:
    if (column := table.named(feature)) is None:
        raise fuzzcore.InputError(
            f"{table.path} has no column '{feature}', which --features names.", table.overview()
        )
    return column


def _label_columns(
    table: Table,
    columns: Sequence[int],
    inputs: Sequence[int],
    options: fuzzcore.SeedOptions,
    must_be_plain: bool = True,
) -> list[int]:
    """`inputs` are the features' columns, if their names tell. Otherwise their number may."""
    if options.label and must_be_plain:
        return table.chosen(options.label) if options.wants_labels else []
    size = len(options.features) if options.features else options.input_size
    if len(columns) == size:
        return []
    names = (table.named(name) for name in LABEL_NAMES)
    if (named := next((c for c in names if c is not None and c not in inputs), None)) is not None:
        return [named]
    spare = [column for column in columns if column not in inputs]
    if inputs and len(spare) == 1:
        return spare
    has_names = table.header and not all(is_number(table.name(column)) for column in columns)
    has_one_more = len(columns) - 1 == size if size else _is_square(len(columns) - 1)
    # Some files of pixels have the label first, and then end in a corner that is always dark.
    if not has_names and has_one_more and not _seems_to_begin_with_labels(table, columns):
        return [columns[-1]]
    if not must_be_plain or (not size and not has_one_more and _is_square(len(columns))):
        return []
    takes = f"The model takes {size:,} values. " if size else ""
    raise fuzzcore.InputError(
        f"it is not plain which column of {table.path} has the labels.",
        f"Name it with --label (a name, a number, first or last), or pass --label none. "
        f"{takes}{table.overview()}",
    )


def _seems_to_begin_with_labels(table: Table, columns: Sequence[int]) -> bool:
    first, second, last = (set(table.texts(columns[place])) for place in (0, 1, -1))
    return len(last) == len(second) == 1 < len(first)


def _is_square(count: int) -> bool:
    sizes = [count // channels for channels in (1, 3) if count % channels == 0]
    return count >= _FEWEST_PIXELS and any(math.isqrt(size) ** 2 == size for size in sizes)


def _are_pixels(x: NDArray[np.float64], names: Sequence[str] | None) -> bool:
    """Names such as pixel17 or 3x12 differ only in their numbers."""
    if not _is_square(x.shape[1]) or len({re.sub(r"\d+", "", name) for name in names or ""}) > 1:
        return False
    top = x.max()
    return bool(x.min() >= 0 and (top <= 1 or (127 < top <= 255 and (x == x.round()).all())))


def _values(
    table: Table, columns: Sequence[int], features: Sequence[fuzzcore.Feature] | None
) -> NDArray[np.float64]:
    if isinstance(table.cells, np.ndarray):
        return table.cells.T[:, columns]
    mark = table.mark(columns)
    x = np.empty((len(table.lines), len(columns)), np.float64)
    for place, column in enumerate(columns):
        if features and features[place].values:
            x[:, place] = _categories(table, column, features[place], mark)
        else:
            x[:, place] = table.numbers(column, mark, _IF_TEXT)
    return x


def _categories(table: Table, column: int, feature: fuzzcore.Feature, mark: Mark) -> list[float]:
    """By their names if every cell is one, and otherwise by their numbers."""
    cells, plain = table.texts(column), fuzzcore.SeedOptions.plain
    exact = {name: (feature.low or 0) + place for place, name in enumerate(feature.values)}
    loose = {plain(name): number for name, number in exact.items()}
    known = {cell: exact.get(cell, loose.get(plain(cell))) for cell in dict.fromkeys(cells)}
    if None in known.values() and all(map(is_number, known)):
        known = {cell: parse(cell, mark) for cell in known}
    codes = {cell: code for cell, code in known.items() if code is not None}
    if odd := sorted(known.keys() - codes.keys(), key=lambda cell: (is_number(cell), cell)):
        values = ", ".join(feature.values[:20])
        hint = f"Give the whole column as its `values` in --features, or as numbers: {values}."
        raise table.fault(column, cells.index(odd[0]), "which is no category", hint)
    return [codes[cell] for cell in cells]
