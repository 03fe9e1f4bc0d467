"""Reading boxes from YOLO's text files. A polygon becomes its box, and keypoints are left out."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import globox
import numpy as np

import fuzzcore
from fuzzcore_plugins.readers.labels.boxes import Labels, image_boxes, label_form, require_plausible
from fuzzcore_plugins.readers.labels.class_names import find_names
from fuzzcore_plugins.readers.labels.matching import Images

_FORM = "a class number, and then the centre's x and y, the width and the height, from 0 to 1"
_HINT = f"Write each box as {_FORM}."
#: The values in a row for a box, with its class.
_BOX_VALUES = 5
#: A value above this is no share of the image, even for a box that reaches out of it.
_LARGEST_SHARE = 2
#: If a smaller share of the images has a file, the rest are not taken to be empty.
_LEAST_WITH_FILES = 0.1
#: Keypoints span at least this share of their box, and the points of a polygon do not.
_KEYPOINT_OVERLAP = 0.4


class _Row(NamedTuple):
    values: list[float]
    #: What messages call the row.
    place: str


def read(folder: Path, paths: Mapping[int, Path], images: Images) -> Labels:
    """Return the boxes of every image. An image without a file has no objects."""
    _require_files(folder, paths, images)
    names = find_names(folder)
    rows = {image: _rows(path) for image, path in paths.items()}
    every_row = [row for each in rows.values() for row in each]
    has_keypoints = names.has_keypoints or _have_keypoints([row.values for row in every_row])
    for row in every_row if names.by_id else ():
        if row.values[0] not in names.by_id:
            raise fuzzcore.InputError(
                f"{row.place} has the class {row.values[0]:g}, which {names.path} does not name.",
                "List every class there. The first has the number 0.",
            )
    labels = {
        image: image_boxes(
            [_box(row, has_keypoints) for row in rows.get(image, ())],
            (int(row.values[0]) for row in rows.get(image, ())),
            is_relative=True,
        )
        for image in range(len(images.files))
    }
    require_plausible(labels.values(), folder, _FORM)
    return Labels(labels, label_form("yolo", names.by_id))


def _require_files(folder: Path, paths: Mapping[int, Path], images: Images) -> None:
    """Raise if so many images lack a file that their labels are more likely to be elsewhere."""
    missing = [name for image, name in enumerate(images.names) if image not in paths]
    if not missing:
        return
    labelled_folders = {images.names[image].rpartition("/")[0] for image in paths}
    apart = [name for name in missing if name.rpartition("/")[0] not in labelled_folders]
    if apart or len(paths) < _LEAST_WITH_FILES * len(images.names):
        raise fuzzcore.InputError(
            f"{folder} has no file for {len(missing):,} of the {len(images.names):,} images, such "
            f"as {(apart or missing)[0]}.",
            "Name the folder that has their labels, or leave them out. If they show no objects, "
            "give each an empty .txt file.",
        )
    fuzzcore.log.info(
        f"taken to show no objects, as {folder} has no file for it: {missing[0]} "
        f"({len(missing):,} in all)."
    )


def _rows(path: Path) -> list[_Row]:
    rows = []
    for number, line in enumerate(fuzzcore.SeedOptions.read_text(path, "labels file").split("\n")):
        if not (cells := line.split()):
            continue
        place = f"line {number + 1} of {path}"
        try:
            values = list(map(float, cells))
        except ValueError:
            values = []
        is_class = values and re.fullmatch(r"\d{1,9}", f"{values[0]:.10g}")
        if len(values) < _BOX_VALUES or not is_class or not np.isfinite(values).all():
            raise fuzzcore.InputError(f"{place} is no YOLO box: '{line.strip()[:60]}'.", _HINT)
        rows.append(_Row(values, place))
    return rows


def _have_keypoints(rows: Sequence[list[float]]) -> bool:
    """Return whether each row is a box and then keypoints, and not a polygon."""
    if len(set(map(len, rows))) != 1 or len(rows[0]) < _BOX_VALUES + 3:
        return False
    table = np.array(rows)
    boxes, rest = table[:, 1:_BOX_VALUES], table[:, _BOX_VALUES:]
    if rest.shape[1] % 3 == 0 and np.isin(rest[:, 2::3], (0, 1, 2)).all():
        return True  # Each point has a flag that says whether it is visible.
    if rest.shape[1] % 2:
        return False
    points = np.ma.masked_equal(rest.reshape(len(rows), -1, 2), 0)  # Hidden points are at 0.
    low, high = boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2
    first, last = points.min(1), points.max(1)
    shared = (np.minimum(high, last) - np.maximum(low, first)).clip(0).prod(1)
    spanned = (np.maximum(high, last) - np.minimum(low, first)).prod(1)
    return bool(np.median(np.ma.filled(shared / spanned, 0)) > _KEYPOINT_OVERLAP)


def _box(row: _Row, has_keypoints: bool) -> globox.BoundingBox:
    values = row.values[:_BOX_VALUES] if has_keypoints else row.values
    if len(values) % 2 == 0:
        raise fuzzcore.InputError(
            f"{row.place} has {len(values)} values, as a model's answers with their scores have.",
            f"Name the true labels, or remove the scores. {_HINT}",
        )
    if max(values[1:]) > _LARGEST_SHARE:
        raise fuzzcore.InputError(f"{row.place} has {max(values[1:]):g}, as if in pixels.", _HINT)
    if len(values) == _BOX_VALUES and min(values[3:]) < 0:
        raise fuzzcore.InputError(f"{row.place} has a negative width or height.", _HINT)
    box = globox.BoundingBox
    parse = box.from_yolo_darknet if len(values) == _BOX_VALUES else box.from_yolo_seg
    return parse(" ".join(map(str, values)), image_size=(1, 1))
