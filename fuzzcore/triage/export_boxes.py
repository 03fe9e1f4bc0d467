"""Writing the boxes of exported images as a COCO file, as YOLO files or as Pascal VOC files."""

import json
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

import globox
import yaml

from fuzzcore.corpus.reader import FindingReader
from fuzzcore.corpus.schema.explanations import Box
from fuzzcore.errors import escape_controls
from fuzzcore.inputs.classes import ClassNames
from fuzzcore.inputs.exports import IMAGES, LABELS
from fuzzcore.inputs.frame import Frame

#: YOLO's shares are rounded to this many decimals, which is finer than any pixel.
_DECIMALS = 6
#: A list of names has a line for each id up to the highest, so it is not written beyond this.
_MOST_LINES = ClassNames.MOST


class _Categories(NamedTuple):
    """The classes as the user's files number and name them."""

    #: The id for each of the model's class numbers.
    ids: dict[int, int]
    #: The name of each id, as far as names are known.
    names: dict[int, str]

    def name(self, number: int) -> str:
        return self.names.get(self.ids[number], str(self.ids[number]))


def write_boxes(
    folder: Path,
    reader: FindingReader,
    images: Mapping[str, Sequence[Box]],
    frames: Mapping[str, Frame],
) -> None:
    """Write boxes in the format in which the seeds' labels came, or else as COCO.

    Args:
        folder: The export.
        reader: The corpus.
        images: The boxes for each file in the export's folder of images, by the file's name.
        frames: Where the model's input lies in each file.
    """
    form = reader.header.task.label_form
    used = {box.label for boxes in images.values() for box in boxes}
    categories = _categories(form, reader.class_names or [], used)
    if form.get("format") == "yolo":
        _write_yolo(folder, images, frames, categories)
    elif form.get("format") == "voc":
        _write_voc(folder, images, frames, categories, reader.header.space["shape"][0])
    else:
        _write_coco(folder, images, frames, categories)


def in_file(corners: Sequence[float], frame: Frame) -> list[float]:
    """Return a box of the model's input in the pixels of the exported file."""
    offsets = 2 * (frame.left, frame.top)
    return [round(value + offset, 2) for value, offset in zip(corners, offsets, strict=True)]


def _categories(form: Mapping[str, Any], classes: list[str], used: Collection[int]) -> _Categories:
    """Return the user's own ids and names. A class that the first seeds lacked gets a new id."""
    own = {number: classes[number] if number < len(classes) else str(number) for number in used}
    names = {int(id): str(name) for id, name in form.get("categories", ())}
    if not names and all(name.isdecimal() for name in own.values()):
        # Categories without names are named by their ids.
        return _Categories({number: int(name) for number, name in own.items()}, {})
    if not names:
        return _Categories({number: number for number in used}, dict(enumerate(classes)))
    # Of two categories with one name, the first is usually a tool's placeholder for their group.
    known = ClassNames(classes)
    ids = {n: id for id, name in names.items() if (n := known.find(name)) is not None}
    if not form.get("has_ids", True):  # The ids were made up, and the model's serve better.
        spelt = {number: names[id] for number, id in ids.items()}
        return _Categories({number: number for number in used}, dict(enumerate(classes)) | spelt)
    for number in sorted(own.keys() - ids.keys()):
        ids[number] = max(names) + 1
        names[ids[number]] = own[number]
    return _Categories(ids, names)


def _annotation(
    name: str, boxes: Sequence[Box], frame: Frame, categories: _Categories
) -> globox.Annotation:
    """Return an image's boxes in its file's pixels, each labelled with its id."""
    return globox.Annotation(
        name,
        (frame.width, frame.height),
        [
            globox.BoundingBox.create(
                label=str(categories.ids[box.label]), coords=in_file(box.corners, frame)
            )
            for box in boxes
        ],
    )


def _write_coco(
    folder: Path,
    images: Mapping[str, Sequence[Box]],
    frames: Mapping[str, Frame],
    categories: _Categories,
) -> None:
    names = {id: str(id) for id in categories.ids.values()} | categories.names
    content = globox.AnnotationSet(
        _annotation(name, boxes, frames[name], categories) for name, boxes in images.items()
    ).to_coco(
        label_to_id={str(id): id for id in names},
        imageid_to_id={name: number for number, name in enumerate(images, 1)},
    )
    every_box = (box for boxes in images.values() for box in boxes)
    # pycocotools takes an object with the id 0 for one that was not found.
    for number, (each, box) in enumerate(zip(content["annotations"], every_box, strict=True), 1):
        each["id"], each["area"] = number, round(each["area"], 2)
        each["bbox"] = [round(value, 2) for value in each["bbox"]]
        each["iscrowd"], each["ignore"] = int(box.role == "crowd"), int(box.role == "difficult")
    content["categories"] = [{"id": id, "name": name} for id, name in sorted(names.items())]
    info = {"description": "Findings of fuzzcore"}
    (folder / LABELS["coco"]).write_text(json.dumps({"info": info, **content}))


def _write_yolo(
    folder: Path,
    images: Mapping[str, Sequence[Box]],
    frames: Mapping[str, Frame],
    categories: _Categories,
) -> None:
    (labels := folder / LABELS["yolo"]).mkdir()
    for name, boxes in images.items():
        rows = map(
            str.split, _annotation(name, boxes, frames[name], categories).to_yolo_v5().splitlines()
        )
        lines = [[id, *(f"{float(v):.{_DECIMALS}f}" for v in values)] for id, *values in rows]
        (labels / name).with_suffix(".txt").write_text("".join(" ".join(x) + "\n" for x in lines))
    names = _write_names(folder, categories)
    count = len(names) or max(categories.ids.values(), default=0) + 1
    data = {"train": IMAGES, "val": IMAGES, "nc": count} | ({"names": names} if names else {})
    (folder / "data.yaml").write_text(yaml.safe_dump(data, sort_keys=False))


def _write_voc(
    folder: Path,
    images: Mapping[str, Sequence[Box]],
    frames: Mapping[str, Frame],
    categories: _Categories,
    channels: int,
) -> None:
    (labels := folder / LABELS["voc"]).mkdir()
    for name, boxes in images.items():
        frame = frames[name]
        annotation = globox.Annotation(name, (frame.width, frame.height))
        for box in boxes:
            # Most programs that read VOC files take only whole numbers.
            x1, y1, x2, y2 = map(round, in_file(box.corners, frame))
            x1, y1 = min(x1, frame.width - 1), min(y1, frame.height - 1)
            corners = x1, y1, max(x2, x1 + 1), max(y2, y1 + 1)
            label = _one_line(categories.name(box.label))
            annotation.add(globox.BoundingBox.create(label=label, coords=corners))
        root = annotation.to_xml()
        ElementTree.SubElement(root.find("size"), "depth").text = str(channels)
        for node, box in zip(root.iter("object"), boxes, strict=True):
            is_difficult = box.role in ("difficult", "crowd")
            ElementTree.SubElement(node, "difficult").text = str(int(is_difficult))
        ElementTree.indent(root)
        (labels / name).with_suffix(".xml").write_bytes(ElementTree.tostring(root) + b"\n")
    _write_names(folder, categories)


def _write_names(folder: Path, categories: _Categories) -> list[str]:
    """Write classes.txt, if names are known, and return its lines."""
    count = max(categories.names, default=-1) + 1
    if not 0 < count <= _MOST_LINES:
        return []
    names = [_one_line(categories.names.get(id, "")) or str(id) for id in range(count)]
    (folder / "classes.txt").write_text("".join(f"{name}\n" for name in names), "utf-8")
    return names


def _one_line(name: str) -> str:
    """Return a name without line breaks, and without the characters that XML cannot hold."""
    return escape_controls(" ".join(name.split()))
