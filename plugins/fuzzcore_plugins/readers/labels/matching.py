"""Finding the entry that belongs to each image, among label files or the images of a COCO file."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import fuzzcore
from fuzzcore_plugins.readers.files import fold, is_image

#: The most parts of a path, counted from its end, that are compared to tell namesakes apart.
_MOST_PARTS = 4


class Images(NamedTuple):
    """The image files that are to get labels."""

    files: Sequence[str]
    #: Each one's path from the folder or the table that lists it, with `/`.
    names: Sequence[str]


def without_extension(name: str) -> str:
    """Return a name without the extension of an image, if it has one."""
    return name.rpartition(".")[0] if is_image(name) else name


def match(images: Images, entries: Sequence[str], source: object) -> dict[int, int]:
    """Return the number of the entry for each image that has one, in the images' order.

    The whole relative path decides first, and then ever shorter ends of the path. A key counts only
    if one image and one entry have it, so that no image gets the labels of its namesake.

    Args:
        images: The images.
        entries: The path of the image that each entry describes. It may lack the extension.
        source: What messages call the labels.

    Raises:
        InputError: An image is left without an entry, although a spare one has its name.
    """
    entries = [entry.replace("\\", "/").removeprefix("./") for entry in entries]
    found: dict[int, int] = {}
    taken: set[int] = set()
    for own_keys, their_keys, is_by_name in _keys(images, entries):
        # If the entries' folders are those of the images, an entry in another folder is a namesake.
        has_folders = is_by_name and any(
            _end(entries[entry], 2).rpartition("/")[0] == _folder_name(images.files[image])
            for image, entry in found.items()
        )
        theirs = _positions(their_keys)
        for key, (image, *namesakes) in _positions(own_keys).items():
            if namesakes or image in found or len(theirs.get(key, ())) != 1:
                continue
            (entry,) = theirs[key]
            if entry not in taken and not (has_folders and "/" in entries[entry]):
                found[image] = entry
                taken.add(entry)
        if len(found) == len(images.names) or len(taken) == len(entries):
            break
    spare = {_stem(entry): entry for number, entry in enumerate(entries) if number not in taken}
    for image, name in enumerate(images.names):
        if image not in found and _stem(name) in spare:
            raise fuzzcore.InputError(
                f"it is not plain whether '{spare[_stem(name)]}' in {source} describes "
                f"{images.files[image]}, since that name is used more than once, or in another "
                "folder.",
                "Give the images distinct names, or give their labels the same subfolders.",
            )
    return dict(sorted(found.items()))


def _keys(images: Images, entries: Sequence[str]) -> Iterator[tuple[list[str], list[str], bool]]:
    """Yield keys for the images and the entries, the strictest first, and whether they are bare."""
    yield list(images.names), list(entries), False
    yield list(map(without_extension, images.names)), list(map(without_extension, entries)), False
    own = [fold(os.path.abspath(file).replace(os.sep, "/")) for file in images.files]  # noqa: PTH100
    theirs = list(map(fold, entries))
    for parts in range(_MOST_PARTS, 0, -1):
        ends = [_end(path, parts) for path in own], [_end(path, parts) for path in theirs]
        yield *ends, parts == 1
        yield [*map(without_extension, ends[0])], [*map(without_extension, ends[1])], parts == 1


def _end(path: str, parts: int) -> str:
    return "/".join(path.split("/")[-parts:])


def _stem(path: str) -> str:
    return fold(without_extension(_end(path, 1)))


def _folder_name(file: str) -> str:
    return os.path.basename(os.path.dirname(os.path.abspath(file)))  # noqa: PTH100, PTH119, PTH120


def _positions(keys: Sequence[str]) -> dict[str, list[int]]:
    positions = defaultdict(list)
    for position, key in enumerate(keys):
        positions[key].append(position)
    return positions
