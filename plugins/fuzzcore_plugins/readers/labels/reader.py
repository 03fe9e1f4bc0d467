"""Telling which format `--label` names, and giving each image its labels."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

import fuzzcore
from fuzzcore_plugins.readers.files import files_in, is_image, printable
from fuzzcore_plugins.readers.labels import masks
from fuzzcore_plugins.readers.labels.boxes import Labels
from fuzzcore_plugins.readers.labels.matching import Images, match, without_extension

#: What the name of a mask may have after that of its image.
_MASK_ENDING = re.compile(r"[_.-](mask|seg|segmentation|label|gt)$", re.IGNORECASE)
_JPEG = (".jpg", ".jpeg", ".jfif")
_FORMS = "a COCO .json file, or a folder of YOLO .txt files, Pascal VOC .xml files or masks"


def label_path(options: fuzzcore.SeedOptions) -> Path | None:
    """Return the folder or the JSON file that `--label` names, or None if it names neither."""
    if not options.label or not options.wants_labels:
        return None
    path = os.path.expanduser(options.label)  # noqa: PTH111
    is_named = os.path.isdir(path) or path.lower().endswith(".json")  # noqa: PTH112
    return Path(path) if is_named else None


def with_label_files(data: fuzzcore.SeedData, path: Path, are_listed: bool) -> fuzzcore.SeedData:
    """Return some image files with the labels in `path`.

    An image for which there are none is left out, unless the user has listed the images in a table.
    That is an error.
    """
    images = Images(list(map(os.fspath, data.x)), data.names or ())
    if path.is_dir():
        images = images if are_listed else _without_masks(images, path)
        labels = _from_folder(path, images)
    else:
        from fuzzcore_plugins.readers.labels import coco  # globox is slow to import.

        labels = coco.read(path, images)
    missing = [name for number, name in enumerate(images.names) if number not in labels.by_image]
    if not labels.by_image or (missing and are_listed):
        raise fuzzcore.InputError(
            f"{path} has no labels for {len(missing):,} of the {len(images.names):,} images, such "
            f"as {missing[0]}.",
            f"Name their labels, or leave them out. --label takes {_FORMS}.",
        )
    if missing:
        fuzzcore.log.warning(
            f"{len(missing):,} of the {len(images.names):,} images are left out, since {path} has "
            f"no labels for them. The first is {missing[0]}."
        )
    return fuzzcore.SeedData(
        [images.files[number] for number in labels.by_image],
        np.fromiter(labels.by_image.values(), object),
        [images.names[number] for number in labels.by_image],
        label_form=labels.form,
    )


def _without_masks(images: Images, folder: Path) -> Images:
    """Return the files of a folder of images, without those that are masks in `folder`."""
    root = os.path.join(os.path.realpath(folder), "")  # noqa: PTH118
    real = _real_paths(images.files)
    are_masks = [path.startswith(root) for path in real]
    if all(are_masks):  # The masks, if there are any, lie among the images.
        stems = list(map(without_extension, real))
        every = set(stems)
        photos = {stem for stem, path in zip(stems, real, strict=True) if _is_jpeg(path)}
        are_masks = [
            (stem in photos and not _is_jpeg(path))
            or (bool(_MASK_ENDING.search(stem)) and _MASK_ENDING.sub("", stem) in every)
            for stem, path in zip(stems, real, strict=True)
        ]
    kept = [number for number, is_mask in enumerate(are_masks) if not is_mask]
    return Images([images.files[n] for n in kept], [images.names[n] for n in kept])


def _is_jpeg(path: str) -> bool:
    return path.lower().endswith(_JPEG)


def _real_paths(files: Sequence[str]) -> list[str]:
    """Return the files' paths with any links in their folders resolved, each folder once."""
    parts = list(map(os.path.split, files))
    folders = {folder: os.path.realpath(folder) for folder in {folder for folder, _ in parts}}
    return [os.path.join(folders[folder], name) for folder, name in parts]  # noqa: PTH118


def _from_folder(folder: Path, images: Images) -> Labels:
    """Return the labels in the one kind of file that has the images' names."""
    from fuzzcore_plugins.readers.labels import voc, yolo  # globox is slow to import.

    names, seeds = sorted(files_in(folder)), set(_real_paths(images.files))
    real = _real_paths([os.path.join(folder, name) for name in names])  # noqa: PTH118
    names = [name for name, path in zip(names, real, strict=True) if path not in seeds]
    kinds = {
        "YOLO files": [name for name in names if name.lower().endswith(".txt")],
        "Pascal VOC files": [name for name in names if name.lower().endswith(".xml")],
        "masks": list(filter(is_image, names)),
    }
    found = {kind: _files(folder, each, images) for kind, each in kinds.items() if each}
    found = {kind: paths for kind, paths in found.items() if paths}
    if len(found) > 1:
        raise fuzzcore.InputError(
            f"{folder} has {' and '.join(found)} for the images.",
            "Name a folder that has only one kind of labels.",
        )
    if paths := found.get("YOLO files"):
        return yolo.read(folder, paths, images)
    if paths := found.get("Pascal VOC files"):
        return voc.read(folder, paths)
    return masks.read(found["masks"], images) if found else Labels({}, {})


def _files(folder: Path, names: Sequence[str], images: Images) -> dict[int, Path]:
    """Return the file for each image that has one among `names`, which are of one kind."""
    entries = [printable(name).rpartition(".")[0] for name in names]
    found = match(images, entries, folder)
    if not found and is_image(names[0]):
        found = match(images, [_MASK_ENDING.sub("", entry) for entry in entries], folder)
    return {image: folder / names[entry] for image, entry in found.items()}
