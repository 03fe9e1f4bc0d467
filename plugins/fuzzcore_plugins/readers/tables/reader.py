"""The reader for both kinds of table."""

from pathlib import Path

import fuzzcore
from fuzzcore_plugins.readers.tables.labels import LABEL_NAMES
from fuzzcore_plugins.readers.tables.layout import read_table
from fuzzcore_plugins.readers.tables.listing import FILE_NAMES, file_column, read_listing
from fuzzcore_plugins.readers.tables.rows import read_rows


class CsvFile(fuzzcore.Reader):
    """A list of image files with their labels, or one input in each row."""

    form = "FILE.csv"

    def accepts(self, source: str) -> bool:
        return source.lower().endswith((".csv", ".tsv", ".txt"))

    def read(self, source: str, options: fuzzcore.SeedOptions) -> fuzzcore.SeedData:
        names = [*FILE_NAMES, *LABEL_NAMES, *(feature.name for feature in options.features or ())]
        names += options.label.split(",") if options.label and options.wants_labels else []
        table = read_table(Path(source), options, names)
        files = None if options.features else file_column(table)
        return read_rows(table, options) if files is None else read_listing(table, files, options)
