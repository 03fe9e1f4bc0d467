"""Finding the class names of a folder of labels, in a classes.txt, an obj.names or a data.yaml."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import yaml

import fuzzcore

_LISTS = re.compile(r"_?classes\.txt|_darknet\.labels|[^.].*\.names", re.IGNORECASE)
_CONFIGURATIONS = re.compile(r"[^.].*\.ya?ml", re.IGNORECASE)
_NUMBERED = re.compile(r"(\d{1,9})\s*[\s:,.]\s*(\D.*)")


class Names(NamedTuple):
    """What a file says about the classes."""

    by_id: dict[int, str]
    path: Path | None = None
    #: Whether it declares that keypoints follow each box.
    has_keypoints: bool = False


def find_names(folder: Path) -> Names:
    """Return the names that are nearest to a folder of labels. Raise if two files disagree."""
    for place in _places(folder):
        files = sorted(place.iterdir()) if os.access(place, os.R_OK) else []
        found = [_from_yaml(file) for file in files if _CONFIGURATIONS.fullmatch(file.name)]
        found += [_from_list(file) for file in files if _LISTS.fullmatch(file.name)]
        if not (found := [names for names in found if names.by_id]):
            continue
        if other := next((names for names in found if names.by_id != found[0].by_id), None):
            raise fuzzcore.InputError(
                f"{found[0].path} and {other.path} name different classes.",
                f"Remove the wrong one, or put the right names into {folder / 'classes.txt'}.",
            )
        fuzzcore.log.info(f"the labels' class names are those in {found[0].path}.")
        return found[0]
    return Names({})


def _places(folder: Path) -> Iterator[Path]:
    """Yield the folder, its parent and, for labels/val or val/labels, the data set's own folder."""
    folder = Path(os.path.abspath(folder))  # noqa: PTH100 (links are not to be followed)
    yield from (folder, folder.parent)
    is_split = (folder.parent / "images").is_dir() and folder.name.lower() == "labels"
    if is_split or folder.parent.name.lower() == "labels":
        yield folder.parent.parent


def _from_list(path: Path) -> Names:
    text = fuzzcore.SeedOptions.read_text(path, "classes file").strip()
    lines = [line.strip() for line in text.split("\n")] if text else []
    if not any(lines[1::2]):  # Line ends that were converted twice leave every other line empty.
        lines = lines[::2]
    if "" in lines:
        raise fuzzcore.InputError(
            f"{path} has an empty line after '{lines[lines.index('') - 1]}', so the numbers of "
            "the later classes are not plain.",
            "Remove that line, or write a name in it.",
        )
    numbered = {int(m[1]): m[2] for m in map(_NUMBERED.fullmatch, lines) if m}
    is_numbered = sorted(numbered) == list(range(len(lines)))
    return Names(numbered if is_numbered else dict(enumerate(lines)), path)


def _from_yaml(path: Path) -> Names:
    text = fuzzcore.SeedOptions.read_text(path, "classes file") if path.is_file() else ""
    if not re.search(r"\bnames\W?\s*:", text):
        return Names({})
    try:
        # This loader makes only text, lists and dicts, so that a class "no" is not read as False.
        content = yaml.load(text, yaml.BaseLoader)
        names = content.get("names", []) if isinstance(content, dict) else []
        pairs = names.items() if isinstance(names, dict) else enumerate(names)
        by_id = {int(number): name.strip() for number, name in pairs}
        if isinstance(names, str):
            raise ValueError("`names` is no list")
    except (yaml.YAMLError, ValueError, AttributeError, RecursionError) as error:
        raise fuzzcore.InputError(
            f"cannot read the class names in {path}: {' '.join(str(error).split())}.",
            "Write them as `names: [cat, dog]`.",
        ) from None
    return Names(by_id, path, bool(by_id) and "kpt_shape" in content)
