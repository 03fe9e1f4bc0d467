"""Reading an export as SEEDS.

An export stores each class and each category as a number, which counts in the order of the model
that it was made with. Its index.csv and its features.json say what those numbers mean.
"""

import csv
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from fuzzcore.errors import InputError
from fuzzcore.inputs.features import Feature, join_first, read_features
from fuzzcore.inputs.reader import Array, SeedData
from fuzzcore.inputs.text import as_number, positions_of, read_text

INDEX, ROWS, FEATURES = "index.csv", "rows.csv", "features.json"
#: The folder of an export's images that have boxes or masks, and where each format has those.
IMAGES = "images"
LABELS = {"coco": "annotations.json", "yolo": "labels", "voc": "annotations", "masks": "masks"}
#: The group in each of these headers is the separator, which a spreadsheet may have changed.
_INDEX_HEADER = re.compile(r"id([,;\t])seed_index\1seed_name\1")
_NAMED_HEADER = re.compile(r"(?:^|[,;\t])label([,;\t])label_name$")
_EXPORTED_IMAGE = re.compile(r"\d+/f[0-9a-f]{12}\.png")
_MAX_HEADER_BYTES = 2**24


@dataclass(frozen=True)
class Export:
    """What the numbers in an export mean."""

    #: The name of each label, if the campaign's classes had names.
    names: dict[int, str] = field(default_factory=dict)
    features: Sequence[Feature] = ()
    #: False for a table that only has the columns `label` and `label_name`, as a copy of rows.csv.
    is_certain: bool = True
    #: The file or the folder that has its boxes or masks, if it has any.
    labels: Path | None = None

    def features_for(self, known: Sequence[Feature]) -> list[Feature]:
        """Return the export's features, without the categories of those that a model knows."""
        names = [feature.name for feature in known if feature.values or feature.numbers]
        positions = positions_of([feature.name for feature in self.features], names)
        return [
            feature if position is None else Feature(feature.name, frozen=feature.frozen)
            for feature, position in zip(self.features, positions, strict=True)
        ]

    def to_read(self, wanted: Sequence[Feature]) -> list[Feature]:
        """Return the features `wanted`, with their categories numbered as in the export."""
        features = []
        for feature, own in zip(wanted, self._own(wanted), strict=True):
            if not own.values:
                features.append(feature)
            elif any(as_number(name) is not None for name in own.values):
                features.append(Feature(feature.name))  # A number must not be taken for a name.
            else:
                features.append(replace(own, name=feature.name))
        return features

    def renumbered(self, data: SeedData, wanted: Sequence[Feature]) -> SeedData:
        """Return the export's rows with the number that `wanted` gives to each category's text."""
        x = np.array(data.x, np.float64)
        for column, (feature, own) in enumerate(zip(wanted, self._own(wanted), strict=True)):
            if own.values and (feature.values or feature.numbers):
                x[:, column] = _renumbered(x[:, column], own, feature)
        return replace(data, x=x)

    def _own(self, wanted: Sequence[Feature]) -> list[Feature]:
        """Return the export's own description of each of these features."""
        names = [feature.name for feature in self.features]
        positions = positions_of([feature.name for feature in wanted], names)
        return [Feature("") if at is None else self.features[at] for at in positions]


def _renumbered(column: Array, own: Feature, wanted: Feature) -> list[float]:
    texts = dict(enumerate(own.values, int(own.low or 0)))
    numbers = {}
    for old in np.unique(column).tolist():
        text = texts.get(old, f"{old:g}")
        (position,) = positions_of([text], wanted.values)
        new = as_number(text) if wanted.numbers else None
        if position is not None:
            new = (wanted.low or 0) + position
        if new is None or old not in texts:
            raise InputError(
                f"the export has '{text}' in column {own.name}, which is not among its categories: "
                f"{join_first(wanted.values or list(map(str, wanted.numbers)), 20)}.",
                f"Remove those rows, or pass the export's {FEATURES} as --features.",
            )
        numbers[old] = new
    return [numbers[old] for old in column.tolist()]


def find_export(source: object) -> Export | None:
    """Return what is known of SEEDS if they are an exported folder or one of its tables."""
    if not isinstance(source, str | os.PathLike):
        return None
    path = Path(source).expanduser()
    if os.path.isdir(path):  # noqa: PTH112
        path /= ROWS if _header(path / ROWS) else INDEX
    header, folder = _header(path), path.parent
    index = folder / INDEX if header and header == _header(folder / ROWS) else path
    if found := _INDEX_HEADER.search(_header(index)):
        has_features = _header(folder / ROWS) and (folder / FEATURES).is_file()
        features = read_features(folder / FEATURES) if has_features else ()
        places = [folder / name for name in LABELS.values() if (folder / IMAGES).is_dir()]
        if labels := next(filter(Path.exists, places), None):
            return Export(labels=labels)
        return Export(_label_names(index, found[1]), features)
    if found := _NAMED_HEADER.search(header):
        return Export(_label_names(path, found[1]), is_certain=False)
    return None


def are_exported_images(data: SeedData) -> bool:
    """Return whether the seeds are the class folders of an export, even without its index."""
    return data.names is not None and all(_EXPORTED_IMAGE.fullmatch(str(n)) for n in data.names)


def _header(path: Path) -> str:
    """Return the first line of a CSV file without quotes, or "" if there is no such file."""
    if path.suffix.lower() not in (".csv", ".tsv") or not os.access(path, os.R_OK):
        return ""
    if not path.is_file():
        return ""
    with path.open("rb") as file:
        line = file.readline(_MAX_HEADER_BYTES)
    return line.decode("utf-8-sig", "replace").replace('"', "").strip()


def _label_names(path: Path, separator: str) -> dict[int, str]:
    """Return the `label_name` that a table has for each `label`."""
    names: dict[int, str] = {}
    lines = read_text(path, "seeds file").split("\n")
    try:
        pairs = [
            (as_number(row.get("label")), row.get("label_name"))
            for row in csv.DictReader(lines, delimiter=separator)
        ]
    except csv.Error as error:
        raise InputError(
            f"{path} is no table that can be read: {error}.", "Export again."
        ) from None
    for label, cell in pairs:
        if label is None or not label.is_integer() or not cell:
            continue
        name = re.sub(r"^'(?=\s*[=+@-])", "", cell)  # An export escapes what looks like a formula.
        if names.setdefault(int(label), name) != name:
            raise InputError(
                f"{path} calls the label {label:g} both '{names[int(label)]}' and '{name}'.",
                "Make its columns label and label_name agree, or rename label_name.",
            )
    return names
