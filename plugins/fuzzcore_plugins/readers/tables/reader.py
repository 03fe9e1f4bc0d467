"""The reader for CSV files: deciding which columns are inputs, labels and targets.

A table either lists image files, or holds one input in each row: features, or an image's pixels.
"""

import logging
import math
import os
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import fuzzcore
from fuzzcore_plugins.readers.files import files_in, fold, is_image
from fuzzcore_plugins.readers.labels.reader import label_path, with_label_files
from fuzzcore_plugins.readers.tables.layout import read_table
from fuzzcore_plugins.readers.tables.table import DecimalMark, Table, is_number, parse_number

#: The usual titles of the column of files, in order of preference.
FILE_NAMES = ("file", "file name", "path", "file path", "image", "image path", "image id", "img")
_LABEL_NAMES, _TARGET_NAMES = fuzzcore.Columns.LABELS, fuzzcore.Columns.TARGETS
_EXPORT_TITLES = ("seed_index", "seed_name", "symptom")

#: A column without a usual title lists files if one of this many rows at the top names an image.
_ROWS_CHECKED_FOR_FILES = 5
#: How many levels of subfolders are searched for images that are listed by name alone.
_SEARCH_DEPTH = 2
#: A row with fewer values than this is never read as an image's pixels.
_MIN_PIXELS = 100
#: A column without a title that counts up over this many rows is taken to number them.
_ROWS_NUMBERED = 20
_TEXT_HINT = (
    "Fix it. Text needs its feature's `values` in --features, which also picks the columns."
)

log = logging.getLogger("fuzzcore")


class CsvFile(fuzzcore.Reader):
    """Reads a table that lists image files with their labels, or has one input in each row."""

    form = "FILE.csv"

    def accepts(self, source: str) -> bool:
        return source.lower().endswith((".csv", ".tsv", ".txt"))

    def read(self, source: str, options: fuzzcore.SeedOptions) -> fuzzcore.SeedData:
        names = [*FILE_NAMES, *_LABEL_NAMES, *(feature.name for feature in options.features or ())]
        if options.label and options.wants_labels:
            names += options.label.split(",")
        table = read_table(Path(source), options, [*names, *options.by])
        has_features = options.features and len(options.features) <= table.width
        files = None if has_features else file_column(table)
        groups = table.columns.groups(options)
        data = _read_rows(table, options) if files is None else _read_listing(table, files, options)
        return replace(data, groups=groups)


def read_labels(
    table: Table, columns: Sequence[int], inputs: Sequence[int] = (), as_text: bool = False
) -> NDArray[Any]:
    """Return labels as `[rows]` names, or as `[rows, columns]` numbers.

    A single column is read as names unless most of its distinct cells look like numbers. An empty
    cell is an error. With `as_text`, a single column is returned as it is. The numbers in the
    columns `inputs` help to settle the decimal mark.
    """
    texts = table.texts(columns[0])
    if as_text and len(columns) == 1:
        return np.array(texts)
    if "" in texts:
        error = table.cell_error(columns[0], texts.index(""), "", "")
        tags = " If the cells list tags, pass --task multilabel." * (len(columns) == 1)
        raise fuzzcore.InputError(error.cause, error.hint + tags)
    distinct = set(texts)
    if len(columns) == 1 and 2 * sum(map(_looks_numeric, distinct)) <= len(distinct):
        return np.array(texts)
    mark = table.decimal_mark([*columns, *inputs])
    hint = "Give all labels as numbers, or all as names."
    return np.stack([table.numbers(column, mark, hint) for column in columns], 1)


def label_titles(table: Table, columns: Sequence[int]) -> dict[str, Any] | None:
    """Return `SeedData.label_form` for labels in several columns, which their titles may name."""
    has_titles = table.header and len(columns) > 1
    return {"titles": list(map(table.name, columns))} if has_titles else None


def _looks_numeric(cell: str) -> bool:
    """Return whether a cell is a number, perhaps with brackets, a percent sign or a currency sign.

    A label such as (0.5) or 5% is then refused as a bad number, and not taken for a class's name.
    """
    return is_number(cell) or is_number(cell.strip("()%$\N{EURO SIGN}\N{POUND SIGN}- "))


# Tables that list image files


def file_column(table: Table) -> int | None:
    """Return the column that lists image files, or None if the table has none."""
    column = table.columns.find(*FILE_NAMES)
    if column is not None and not all(map(is_number, table.texts(column))):
        return column
    if isinstance(table.cells, np.ndarray):
        return None
    has_images = [any(map(is_image, cells[:_ROWS_CHECKED_FOR_FILES])) for cells in table.cells]
    return has_images.index(True) if any(has_images) else None


def _read_listing(table: Table, files: int, options: fuzzcore.SeedOptions) -> fuzzcore.SeedData:
    """Return the images in the column `files`, with their labels and targets."""
    names = [cell.replace("\\", "/") for cell in table.texts(files)]
    label_files = label_path(options)
    if label_files and table.columns.find(options.label or "") is None:
        data = fuzzcore.SeedData(find_images(table, files, names), names=names)
        return with_label_files(data, label_files, are_listed=True)
    labels = _listing_label_columns(table, files, options)
    target = table.columns.find(*_TARGET_NAMES)
    has_targets = target is not None and target not in labels and any(table.texts(target))
    return fuzzcore.SeedData(
        find_images(table, files, names),
        read_labels(table, labels, as_text=options.wants_text) if labels else None,
        names,
        read_labels(table, [target]) if target is not None and has_targets else None,
        label_form=label_titles(table, labels),
    )


def _listing_label_columns(table: Table, files: int, options: fuzzcore.SeedOptions) -> list[int]:
    """Return the label columns of a table whose column `files` lists images, or an empty list.

    They are those that `--label` names, or else one with a usual title, or else the only column
    besides `files` and `options.by`. Raise if several columns could be meant.
    """
    if options.label:
        return table.columns.select(options.label) if options.wants_labels else []
    if (named := table.columns.find(*_LABEL_NAMES)) is not None:
        return [named]
    if all(table.columns.find(title) is not None for title in _EXPORT_TITLES):
        return []  # An export calls its labels `label`, so this one has none.
    others = label_candidates(table, files, options)
    if len(others) > 1:
        raise fuzzcore.InputError(
            f"it is not plain which column of {table.path} has the labels.",
            "Name it with --label, or several as --label a,b,c, or pass --label none. "
            + table.columns.overview(),
        )
    return others


def label_candidates(table: Table, files: int | None, options: fuzzcore.SeedOptions) -> list[int]:
    """Return the columns that may hold the labels, in a table that has no usual title for those."""
    columns = [column for column in _data_columns(table) if column != files]
    asked = set(map(table.columns.find, options.by))
    others = [column for column in columns if column not in asked]
    if columns and not others:
        _tell_of_no_labels(table)
    return others


def _tell_of_no_labels(table: Table) -> None:
    """Say that a column is not guessed to hold the labels, as it would be without --by."""
    log.info(
        f"{table.path} has no labels, since a column that groups the seeds is not taken for them.\n"
        "If it holds the labels too, give it the title label."
    )


def find_images(table: Table, column: int, names: Sequence[str]) -> list[Path]:
    """Return the file for each name, which is a path from the table's folder in any letter case.

    Many public data sets list only an id, without the folder or the extension. So if no name is a
    path, each is searched for in the subfolders. If some are paths, the others are missing files,
    and a file of the same name from another folder must not take their place.
    """
    folder = table.path.parent
    paths = [folder / name for name in names]
    # Unlike `Path.is_file`, this does not raise for a cell that is too long to be a name.
    missing = [row for row, path in enumerate(paths) if not os.path.isfile(path)]  # noqa: PTH113
    if not missing:
        return paths
    are_ids = len(missing) == len(names)
    index = _index_images(folder, are_ids)
    for row in missing:
        matches = index.get(fold(names[row]).removeprefix("./"), [])
        if len(matches) != 1:
            problem = f"fits both {matches[0]} and {matches[1]}" if matches else "is no file"
            hint = f"Write each image's path from {folder.resolve()}, the table's folder."
            raise table.cell_error(column, row, f"which {problem}", hint)
        paths[row] = folder / matches[0]
    if are_ids:
        log.info(f"the images in {table.path} are found by name: '{names[0]}' is {paths[0]}.")
    return paths


def _index_images(folder: Path, by_id: bool) -> dict[str, list[str]]:
    """Map each way in which a cell may name an image in `folder` to the images that it fits.

    With `by_id`, a name may leave out the first folders of the path, and the extension.
    """
    index = defaultdict(list)
    for name in filter(is_image, files_in(folder, _SEARCH_DEPTH)):
        keys = [fold(name)]
        if by_id:
            parts = fold(name).split("/")
            keys = ["/".join(parts[start:]) for start in range(len(parts))]
            keys += [key.rpartition(".")[0] for key in keys]
        for key in keys:
            index[key].append(name)
    return index


# Tables whose rows are the inputs


def _read_rows(table: Table, options: fuzzcore.SeedOptions) -> fuzzcore.SeedData:
    """Return the rows as features or as pixels, with their labels and targets."""
    features, has_titles = options.features, _has_titles(table)
    # Look for the labels even with `--label none`, so that their column does not become an input.
    labels = _row_label_columns(table, options)
    described = table.columns.described(options) if has_titles else []
    target = table.columns.find(*_TARGET_NAMES) if labels else None
    targets = [] if target is None or target in (*labels, *described) else [target]
    if has_titles:
        inputs = table.columns.inputs(options, [*labels, *targets])
    else:
        inputs = [column for column in _data_columns(table) if column not in labels]
        inputs = _without_row_numbers(table, _without_text_columns(table, inputs, options), options)
    size = options.input_size if options.is_size_declared else None
    size = len(features) if features else size
    if not inputs or size not in (None, len(inputs)):
        takes = f", and the model takes {size:,}" if size else ""
        raise fuzzcore.InputError(
            f"{table.path} has {len(inputs)} columns besides its labels{takes}.",
            "Name the labels' column with --label. To leave others out, give the table a header, "
            f"and list the model's columns with --features. {table.columns.overview()}",
        )
    x = _values(table, inputs, features)
    names = [table.name(column) for column in inputs] if table.header else None
    if features:
        names = [feature.name for feature in features]
    elif _are_pixels(x, names):
        names = None
        x = x.astype(np.uint8) if x.max() > 1 else x
        log.info(f"each row of {table.path} is read as {x.shape[1]:,} values of an image.")
    elif names and all(map(is_number, names)):
        names = None
    labels = labels if options.wants_labels else []
    return fuzzcore.SeedData(
        x,
        read_labels(table, labels, inputs, options.wants_text) if labels else None,
        targets=read_labels(table, targets, inputs) if targets and options.wants_labels else None,
        columns=names,
        label_form=label_titles(table, labels),
    )


def _data_columns(table: Table) -> list[int]:
    """Return the columns that have a title, or all columns if there is no header.

    A column without a title is taken to be empty or a pandas index.
    """
    return [column for column in range(table.width) if not table.header or table.header[column]]


def _has_titles(table: Table) -> bool:
    """Return whether the table has a header with more in it than the columns' numbers."""
    return any(title and not is_number(title) for title in table.header or ())


def _without_text_columns(
    table: Table, columns: list[int], options: fuzzcore.SeedOptions
) -> list[int]:
    """Return `columns` without those that hold no number, if the rest fit the model's input size.

    Otherwise, and always with `--features`, return `columns` unchanged.
    """
    if options.features or not options.input_size or len(columns) <= options.input_size:
        return columns
    text = [column for column in columns if not any(map(is_number, table.texts(column)))]
    if len(columns) - len(text) != options.input_size:
        return columns
    log.info(f"left out as text: the column {', '.join(map(table.name, text))}.")
    return [column for column in columns if column not in text]


def _without_row_numbers(
    table: Table, columns: list[int], options: fuzzcore.SeedOptions
) -> list[int]:
    """Return untitled `columns` without a first one that numbers the rows, if the rest then fit.

    Raise if they do not, since that column may be an ID or a feature.
    """
    if options.features or columns[:1] != [0] or len(cells := table.texts(0)) < _ROWS_NUMBERED:
        return columns
    if not any(all(cell == str(n) for n, cell in enumerate(cells, first)) for first in (0, 1)):
        return columns
    if len(columns) - 1 != options.input_size:
        raise fuzzcore.InputError(
            f"column 1 of {table.path} numbers the rows, so it may be an ID and not a feature.",
            "Remove it, or give the table a header. If it is a feature, list it with --features.",
        )
    log.info(f"left out as an ID: column 1 of {table.path}, which numbers the rows.")
    return columns[1:]


def _row_label_columns(table: Table, options: fuzzcore.SeedOptions) -> list[int]:
    """Return the columns that hold labels. Raise if that is ambiguous and labels are wanted."""
    if options.label and options.wants_labels:
        return table.columns.select(options.label)
    columns, has_titles = _data_columns(table), _has_titles(table)
    size = len(options.features) if options.features else options.input_size
    if has_titles and (named := table.columns.label(options)) is not None:
        return [named]
    if len(columns) == size:
        return []
    if has_titles:
        columns = table.columns.spare(options)
        if options.features and len(columns) <= 1:
            if (
                options.wants_labels
                and not columns
                and table.columns.spare(replace(options, by=()))
            ):
                _tell_of_no_labels(table)
            return columns
        if not options.features and len(columns) == size:
            return []
    has_one_more = len(columns) - 1 == size if size else _fits_square_image(len(columns) - 1)
    if has_one_more and not has_titles and not _labels_seem_first(table, columns):
        return [columns[-1]]
    are_all_pixels = not size and not has_one_more and _fits_square_image(len(columns))
    if are_all_pixels or not options.wants_labels:
        return []
    takes = f"The model takes {size:,} values. " if size else ""
    raise fuzzcore.InputError(
        f"it is not plain which column of {table.path} has the labels.",
        f"Name it with --label (a name, a number, first or last), or pass --label none. "
        f"{takes}{table.columns.overview()}",
    )


def _labels_seem_first(table: Table, columns: Sequence[int]) -> bool:
    """Return whether the first column varies while the second and the last are constant.

    Copies of MNIST have the label first, and corner pixels that are always dark. Taking the last
    column as the labels would misread them silently.
    """
    first, second, last = (set(table.texts(columns[index])) for index in (0, 1, -1))
    return len(first) > 1 and len(second) == 1 and len(last) == 1


def _fits_square_image(count: int) -> bool:
    """Return whether `count` values make a square grey or colour image, and are not too few."""
    sizes = [count // channels for channels in (1, 3) if count % channels == 0]
    return count >= _MIN_PIXELS and any(math.isqrt(size) ** 2 == size for size in sizes)


def _are_pixels(x: NDArray[np.float64], names: Sequence[str] | None) -> bool:
    """Return whether rows look like square images, with values in 0..1 or in 0..255."""
    # The titles of pixels, such as pixel17 or 3x12, differ only in their numbers.
    patterns = {re.sub(r"\d+", "", name) for name in names or ()}
    if not _fits_square_image(x.shape[1]) or len(patterns) > 1 or x.min() < 0:
        return False
    # Dark images look like counts, unless their titles say what they are.
    least_top = 0 if any("pix" in pattern.lower() for pattern in patterns) else 127
    return bool(x.max() <= 1 or (least_top < x.max() <= 255 and (x == x.round()).all()))


def _values(
    table: Table, columns: Sequence[int], features: Sequence[fuzzcore.Feature] | None
) -> NDArray[np.float64]:
    """Return the inputs as `[rows, columns]`, with each category as its number."""
    if isinstance(table.cells, np.ndarray) and not any(each.values for each in features or ()):
        return table.cells.T[:, columns]
    mark = table.decimal_mark(columns)
    x = np.empty((len(table.cells[0]), len(columns)), np.float64)
    for index, column in enumerate(columns):
        if features and features[index].values:
            x[:, index] = _categories(table, column, features[index], mark)
        else:
            x[:, index] = table.numbers(column, mark, _TEXT_HINT)
    return x


def _categories(
    table: Table, column: int, feature: fuzzcore.Feature, mark: DecimalMark
) -> list[float]:
    """Return the number of each cell's category, or raise for a cell that names none.

    If not all cells are the feature's category names but all are numbers, return those numbers.
    """
    cells, plain = table.texts(column), fuzzcore.SeedOptions.plain
    # Cells have lost the spaces around them, so names must do without theirs.
    names = [name.strip() for name in feature.values]
    if alike := {name for name, count in Counter(names).items() if count > 1} & set(cells):
        hint = "Pass the seeds as a data frame, or give the column as numbers from 0, in the order "
        hint += f"{', '.join(map(repr, feature.values[:20]))}."
        problem = "which fits several categories that differ only in spaces"
        raise table.cell_error(column, cells.index(min(alike)), problem, hint)
    by_name = {name: (feature.low or 0) + index for index, name in enumerate(names)}
    by_plain_name = {plain(name): number for name, number in by_name.items()}
    parsed = {cell: by_name.get(cell, by_plain_name.get(plain(cell))) for cell in set(cells)}
    if None in parsed.values() and all(map(is_number, parsed)):
        parsed = {cell: parse_number(cell, mark) for cell in parsed}
    numbers = {cell: number for cell, number in parsed.items() if number is not None}
    if unknown := parsed.keys() - numbers.keys():
        # Show an unknown name rather than a number, as the name is the likelier mistake.
        shown = min(unknown, key=lambda cell: (is_number(cell), cell))
        values = ", ".join(feature.values[:20])
        hint = f"Give the whole column as its `values` in --features, or as numbers: {values}."
        raise table.cell_error(column, cells.index(shown), "which is no category", hint)
    return [numbers[cell] for cell in cells]
