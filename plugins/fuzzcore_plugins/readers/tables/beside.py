"""Tables that describe seeds which are read from elsewhere: from a folder, or from an array."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import fuzzcore
from fuzzcore_plugins.readers.tables.layout import read_table
from fuzzcore_plugins.readers.tables.reader import (
    FILE_NAMES,
    file_column,
    find_images,
    label_candidates,
    label_titles,
    read_labels,
)


def groups_of_images(
    path: Path, files: Sequence[str], options: fuzzcore.SeedOptions
) -> dict[str, Sequence[Any]]:
    """Return `SeedData.groups` for the image `files`, from a table that lists them in any order."""
    table = read_table(path, options, [*FILE_NAMES, *options.by])
    column = file_column(table)
    if column is None:
        raise fuzzcore.InputError(
            f"{path} has no column that names the image files.",
            f"Add one with the title file_name. {table.columns.overview()}",
        )
    groups = table.columns.groups(options)
    asked = {title: cells for title, cells in groups.items() if cells}
    names = [cell.replace("\\", "/") for cell in table.texts(column)]
    row_of: dict[str, int] = {}
    for row, image in enumerate(find_images(table, column, names)):
        first = row_of.setdefault(os.path.normpath(image), row)
        if any(cells[first] != cells[row] for cells in asked.values()):
            problem = f"to which line {table.lines[first]} gives other values"
            raise table.cell_error(column, row, problem, "List each image once.")
    rows = [row_of.get(os.path.normpath(file)) for file in files]
    if asked and None in rows:
        fuzzcore.log.warning(
            f"{path} does not list {rows.count(None):,} of the images, such as "
            f"{files[rows.index(None)]}, so their columns are left empty."
        )
    if options.wants_labels and table.columns.find(*fuzzcore.Columns.LABELS) is not None:
        fuzzcore.log.warning(f"the labels in {path} are not used. To use them, pass it as SEEDS.")
    for title, cells in asked.items():
        groups[title] = ["" if row is None else cells[row] for row in rows]
    return groups


def with_labels_table(x: Any, path: Path, options: fuzzcore.SeedOptions) -> fuzzcore.SeedData:
    """Return an array of inputs with the labels and groups in a table that has a row for each."""
    fuzzcore.existing_file(path, "labels file")
    table = read_table(path, options, [*fuzzcore.Columns.LABELS, *options.by])
    if x.shape[:1] != (len(table.lines),):
        raise fuzzcore.InputError(
            f"{path} has {len(table.lines):,} rows, which is not the number of seeds.",
            "Give it a header, and then one row for each seed, in the seeds' order.",
        )
    groups = table.columns.groups(options)
    named = table.columns.find(*fuzzcore.Columns.LABELS)
    labels = label_candidates(table, None, options) if named is None else [named]
    # A task that takes lists also takes a column for each item.
    if len(labels) > 1 and not options.wants_text:
        raise fuzzcore.InputError(
            f"it is not plain which column of {path} has the labels.",
            "Give that column the title label or, if each is a tag, pass --task multilabel. "
            + table.columns.overview(),
        )
    y = read_labels(table, labels, as_text=options.wants_text) if labels else None
    return fuzzcore.SeedData(x, y, groups=groups, label_form=label_titles(table, labels))
