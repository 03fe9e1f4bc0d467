"""The reader for a folder of images."""

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

import fuzzcore
from fuzzcore_plugins.readers.files import IMAGE_SUFFIXES, files_in, is_image, printable
from fuzzcore_plugins.readers.labels.reader import label_path, with_label_files

#: Tables that list a folder's seeds, in order of preference. An export of tabular findings has both
#: rows.csv, which holds the inputs, and index.csv.
_TABLE_NAMES = ("rows.csv", "labels.csv", "index.csv")
#: This table only adds columns to the images, so that --by never changes which the seeds are.
_METADATA = "metadata.csv"

#: Returns the columns that a table has for some image files.
GroupReader = Callable[[Path, Sequence[str], fuzzcore.SeedOptions], Mapping[str, Sequence[Any]]]

log = logging.getLogger("fuzzcore")


class Folder(fuzzcore.Reader):
    """Reads images from one subfolder for each class, or from a flat folder without labels.

    If the folder has a rows.csv, a labels.csv or an index.csv, that table is read instead.
    Otherwise, the columns that group the seeds come from its metadata.csv. If `--label` names
    files of boxes or masks, subfolders are no classes.
    """

    form = "a folder of images"

    def __init__(self, table_reader: fuzzcore.Reader, read_groups: GroupReader) -> None:
        self._table_reader, self._read_groups = table_reader, read_groups

    def accepts(self, source: str) -> bool:
        return Path(source).is_dir()

    def read(self, source: str, options: fuzzcore.SeedOptions) -> fuzzcore.SeedData:
        folder = Path(source)
        all_names = sorted(files_in(folder))
        tables = (name for table in _TABLE_NAMES for name in all_names if name.lower() == table)
        if listed := next(tables, None):
            log.info(f"the seeds are those that {folder / listed} lists.")
            return self._table_reader.read(str(folder / listed), options)
        label_files = label_path(options)
        if options.label and options.wants_labels and not label_files:
            raise fuzzcore.InputError(
                f"--label {options.label} has no meaning for a folder.",
                "Name a COCO .json file, or a folder of YOLO files, VOC files or masks, that "
                "exists. To take labels from a CSV that lists the images, name that file as SEEDS.",
            )
        names = list(filter(is_image, all_names))
        if not names:
            raise fuzzcore.InputError(
                f"the folder {folder} holds no images.",
                f"Name a folder with {' '.join(IMAGE_SUFFIXES)} files, or a file of seeds.",
            )
        metadata = next((n for n in all_names if options.by and n.lower() == _METADATA), None)
        others = [name for name in all_names if not is_image(name) and name != metadata]
        if others and not label_files:
            log.info(f"left out as no images: {printable(others[0])} ({len(others):,} in all).")
        top_level = [name for name in names if "/" not in name]
        labels = None
        if options.wants_labels and not label_files and len(top_level) < len(names):
            if top_level:
                raise fuzzcore.InputError(
                    f"{folder / printable(top_level[0])} is in no class's folder, and others are.",
                    "Move it into one, or pass --label none to take the model's own answers.",
                )
            labels = np.array([printable(name.partition("/")[0]) for name in names])
        # There may be millions of files, and `Path` objects are slow to make.
        files = [os.path.join(folder, name) for name in names]  # noqa: PTH118
        data = fuzzcore.SeedData(files, labels, list(map(printable, names)))
        if label_files:
            data = with_label_files(data, label_files, are_listed=False)
        groups = self._read_groups(folder / metadata, list(data.x), options) if metadata else None
        return replace(data, groups=groups)
