"""Reading boxes from Pascal VOC files. globox reads each box, but would drop `difficult`."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import globox
import numpy as np

import fuzzcore
from fuzzcore_plugins.readers.labels.boxes import (
    Labels,
    declared_size,
    image_boxes,
    label_form,
    require_plausible,
)
from fuzzcore_plugins.readers.labels.class_names import find_names

_FORM = "xmin, ymin, xmax and ymax, in pixels"
_FLAGS = {"": False, "0": False, "false": False, "unspecified": False, "1": True, "true": True}


class _File(NamedTuple):
    boxes: list[globox.BoundingBox]
    difficult: list[bool]
    size: tuple[int, int] | None


def read(folder: Path, paths: Mapping[int, Path]) -> Labels:
    """Return the boxes in each image's file.

    VOC has no ids. Names that are all numbers are taken as ids, and a list of the classes in or
    beside the folder gives ids too. Otherwise the names are numbered in their sorted order, and the
    form has `"has_ids": False`.
    """
    files = {image: _read_file(path) for image, path in paths.items()}
    names = sorted({box.label for file in files.values() for box in file.boxes})
    are_ids = all(re.fullmatch(r"\d{1,9}", name) for name in names)
    listed = {} if are_ids else find_names(folder).by_id
    is_listed = set(names) <= set(listed.values())
    categories = listed if is_listed or are_ids else dict(enumerate(names))
    ids = {n: int(n) for n in names} if are_ids else {n: id for id, n in categories.items()}
    labels = {
        image: image_boxes(
            file.boxes,
            (ids[box.label] for box in file.boxes),
            difficult=np.array(file.difficult, bool),
            size=file.size,
        )
        for image, file in files.items()
    }
    require_plausible(labels.values(), folder, _FORM)
    return Labels(labels, label_form("voc", categories) | {"has_ids": are_ids or is_listed})


def _read_file(path: Path) -> _File:
    text = fuzzcore.SeedOptions.read_text(path, "labels file")
    try:
        root = ElementTree.fromstring(text.strip())
    except ElementTree.ParseError as error:
        raise fuzzcore.InputError(f"{path} is not valid XML: {error}.", "Save it again.") from None
    for node in root.iter():
        node.tag = node.tag.rpartition("}")[2].lower()  # A namespace comes before the brace.
    if root.tag != "annotation":
        raise fuzzcore.InputError(
            f"{path} is no Pascal VOC file: it holds <{root.tag}>, and not <annotation>.",
            "Export the labels as Pascal VOC, YOLO or COCO.",
        )
    boxes, difficult = [], []
    for number, node in enumerate(root.iter("object"), 1):
        try:
            box = globox.BoundingBox.from_xml(node)
            box.label = box.label.strip()
            difficult.append(_FLAGS[node.findtext("difficult", "").strip().lower()])
            if not box.label:
                raise ValueError("it has no name")
        except (globox.ParsingError, ValueError, KeyError, AssertionError):
            raise fuzzcore.InputError(
                f"object {number} in {path} lacks a name or a box, or has a wrong value.",
                f"Give it a <name>, and a <bndbox> with {_FORM}, where no minimum is above its "
                "maximum. <difficult> is 0 or 1.",
            ) from None
        boxes.append(box)
    try:
        size = declared_size(*(float(root.findtext(f"size/{s}", "")) for s in ("height", "width")))
    except ValueError:
        size = None
    return _File(boxes, difficult, size)
