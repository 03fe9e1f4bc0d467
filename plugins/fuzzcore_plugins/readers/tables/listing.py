"""A table that lists image files."""

import unicodedata
from collections import defaultdict
from functools import cached_property
from pathlib import Path, PurePosixPath

import fuzzcore
from fuzzcore_plugins.readers.folder import files_in, is_image
from fuzzcore_plugins.readers.tables.labels import LABEL_NAMES, TARGET_NAMES, labels_in
from fuzzcore_plugins.readers.tables.numbers import is_number
from fuzzcore_plugins.readers.tables.table import Table

FILE_NAMES = ("file", "file name", "path", "file path", "image", "image path", "image id", "img")

_ROWS_LOOKED_AT = 5
_FOLDERS_DEEP = 2


def file_column(table: Table) -> int | None:
    """Where the files are, if the table lists any."""
    named = table.named(*FILE_NAMES)
    if named is not None and not all(map(is_number, table.texts(named))):
        return named
    if not isinstance(table.cells, list):
        return None
    columns = enumerate(table.cells)
    return next((c for c, cells in columns if any(map(is_image, cells[:_ROWS_LOOKED_AT]))), None)


class _Files:
    """Finds what a cell names: beside the table or, failing that, as it may have been meant."""

    def __init__(self, table: Table, column: int) -> None:
        self._table, self._column, self._folder = table, column, table.path.parent

    def find(self, row: int, cell: str) -> Path:
        name = cell.replace("\\", "/")
        try:
            if name and (self._folder / name).is_file():
                return self._folder / name
        except OSError:  # too long for a name
            pass
        fits = self._by_ending.get(_loosely(name).removeprefix("./"), [])
        if len(fits) == 1:
            return self._folder / fits[0]
        what = f"which fits both {fits[0]} and {fits[1]}" if fits else "which is no file"
        hint = f"Write each image's path from {self._folder.resolve()}, the table's folder."
        raise self._table.fault(self._column, row, what, hint)

    @cached_property
    def _by_ending(self) -> dict[str, list[str]]:
        """In any letter case, and without their first folders or their extension."""
        endings = defaultdict(list)
        for name in filter(is_image, files_in(self._folder, _FOLDERS_DEEP)):
            parts = PurePosixPath(_loosely(name)).parts
            for ending in ("/".join(parts[start:]) for start in range(len(parts))):
                endings[ending].append(name)
                endings[ending.rpartition(".")[0]].append(name)
        return endings


def _loosely(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def read_listing(table: Table, files: int, options: fuzzcore.SeedOptions) -> fuzzcore.SeedData:
    names, finder = table.texts(files), _Files(table, files)
    labels = _label_columns(table, files, options)
    target = table.named(*TARGET_NAMES)
    has_targets = target is not None and target not in labels and any(table.texts(target))
    return fuzzcore.SeedData(
        [finder.find(row, name) for row, name in enumerate(names)],
        labels_in(table, labels) if labels else None,
        [name.replace("\\", "/") for name in names],
        labels_in(table, [target]) if target is not None and has_targets else None,
    )


def _label_columns(table: Table, files: int, options: fuzzcore.SeedOptions) -> list[int]:
    if options.label:
        return table.chosen(options.label) if options.wants_labels else []
    if (named := table.named(*LABEL_NAMES)) is not None:
        return [named]
    others = [c for c in range(table.width) if c != files and (table.header or ["-"] * (c + 1))[c]]
    if len(others) > 1:
        raise fuzzcore.InputError(
            f"it is not plain which column of {table.path} has the labels.",
            f"Name it with --label, or pass --label none. {table.overview()}",
        )
    return others
