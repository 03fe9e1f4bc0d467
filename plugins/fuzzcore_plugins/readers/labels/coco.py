"""Reading boxes from a COCO file.

globox's own reader drops `iscrowd`, and takes neither a byte-order mark nor ids that are text. So
msgspec reads the records, and globox converts the boxes.
"""

import math
from collections import Counter, defaultdict
from pathlib import Path
from typing import Annotated, Any

import globox
import msgspec
import numpy as np

import fuzzcore
from fuzzcore_plugins.readers.labels.boxes import (
    Labels,
    declared_size,
    image_boxes,
    label_form,
    require_plausible,
)
from fuzzcore_plugins.readers.labels.matching import Images, match

_FORM = "[left, top, width, height], in pixels"
_HINT = 'A COCO file has "images", "annotations" with a "bbox" each, and "categories".'
_ClassId = Annotated[int, msgspec.Meta(ge=0, lt=2**62)]


class _Image(msgspec.Struct):
    id: int | float | str
    file_name: str
    width: float | None = None
    height: float | None = None


class _Annotation(msgspec.Struct):
    image_id: int | float | str
    category_id: _ClassId
    bbox: Annotated[list[float], msgspec.Meta(min_length=4, max_length=4)]
    iscrowd: bool | float | None = None
    ignore: bool | float | None = None
    score: float | None = None


class _Category(msgspec.Struct):
    id: _ClassId
    name: str | int


class _File(msgspec.Struct):
    images: list[_Image]
    annotations: list[_Annotation]
    categories: list[_Category] | None = None


def read(path: Path, images: Images) -> Labels:
    """Return the boxes of those images that the file lists."""
    file = _decode(path)
    names = {each.id: str(each.name).strip() or str(each.id) for each in file.categories or ()}
    _require_distinct([each.id for each in file.categories or ()], "category", path)
    _require_distinct([_key(image.id) for image in file.images], "image", path)
    by_id = defaultdict(list)
    for annotation in file.annotations:
        _check(annotation, names, path)
        by_id[_key(annotation.image_id)].append(annotation)
    listed = {_key(image.id) for image in file.images}
    # A file that was cut down to some images may keep the others' objects. But if an image has none
    # while objects have no image, the ids may have been garbled.
    if (stray := by_id.keys() - listed) and listed - by_id.keys():
        raise fuzzcore.InputError(
            f"{path} has objects with the image_id {min(stray)}, and no image with that id.",
            "Correct the id, or remove those objects.",
        )
    found = match(images, [image.file_name.strip() for image in file.images], path)
    entries = {number: file.images[entry] for number, entry in found.items()}
    labels = {number: _boxes(each, by_id[_key(each.id)]) for number, each in entries.items()}
    require_plausible(labels.values(), path, _FORM)
    return Labels(labels, label_form("coco", names))


def _decode(path: Path) -> _File:
    text = fuzzcore.SeedOptions.read_text(path, "labels file")
    if text.lstrip().startswith("["):
        raise fuzzcore.InputError(
            f"{path} is a list, as a model's results are, and no COCO file of labels.", _HINT
        )
    try:
        return msgspec.json.decode(text, type=_File, strict=False)
    except msgspec.ValidationError as error:
        raise fuzzcore.InputError(f"{path} is no COCO file of boxes: {error}.", _HINT) from None
    except (msgspec.DecodeError, RecursionError) as error:
        raise fuzzcore.InputError(f"{path} is not valid JSON: {error}.", "Save it again.") from None


def _key(image_id: float | str) -> str:
    """Return an id as text, so that 7, 7.0 and "7" are one image."""
    return str(image_id).strip().removesuffix(".0")


def _require_distinct(ids: list[Any], what: str, path: Path) -> None:
    if repeated := [each for each, count in Counter(ids).items() if count > 1]:
        raise fuzzcore.InputError(
            f"{path} has the {what} id {repeated[0]} twice.", f"Give each {what} its own id."
        )


def _check(annotation: _Annotation, names: dict[int, str], path: Path) -> None:
    if annotation.score is not None and 0 < annotation.score < 1:
        problem = f"the score {annotation.score:g}, as a model's answers have"
        hint = "Name the true labels. To use these as true, remove their scores."
    elif names and annotation.category_id not in names:
        problem = f"the category_id {annotation.category_id}, which is not among its categories"
        hint = "Add that category, or correct the id."
    elif not (min(annotation.bbox[2:]) >= 0 and math.isfinite(sum(annotation.bbox))):
        problem, hint = f"the bbox {annotation.bbox}", f"Write each box as {_FORM}."
    else:
        return
    raise fuzzcore.InputError(
        f"in {path}, an object of the image {annotation.image_id} has {problem}.", hint
    )


def _boxes(image: _Image, annotations: list[_Annotation]) -> dict[str, Any]:
    boxes = [
        globox.BoundingBox.create(label="", coords=each.bbox, box_format=globox.BoxFormat.LTWH)
        for each in annotations
    ]
    return image_boxes(
        boxes,
        (each.category_id for each in annotations),
        iscrowd=np.array([bool(each.iscrowd or each.ignore) for each in annotations], bool),
        size=declared_size(image.height, image.width),
    )
