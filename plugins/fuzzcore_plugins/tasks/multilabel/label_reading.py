"""Reading tags in their usual forms: rows of 0 and 1, lists, and lists written as text."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import fuzzcore

#: What may stand between the tags in a cell. With the empty text, each cell is one tag.
_SEPARATORS = ("", ";", "|", ",", " ")
_BRACKETED = re.compile(r"\[(.*)\]|\((.*)\)|\{(.*)\}|set\(\)", re.DOTALL)
_QUOTED = re.compile(r"""'((?:[^'\\]|\\.)*)'|"((?:[^"\\]|\\.)*)\"""")
_NUMBER = re.compile(r"\d{1,9}")
_BITS = {"0": 0, "1": 1, "0.": 0, "1.": 1, "0.0": 0, "1.0": 1, "false": 0, "true": 1}
_LISTS = (list, tuple, set, frozenset, np.ndarray)
_NAMES_SHOWN = 30


class Tags(NamedTuple):
    """The seeds' tags, and what an export needs to write them in the same way."""

    #: `[seeds, tags]`: 1 where a seed has a tag, in the order of the model's outputs.
    rows: NDArray[np.uint8]
    #: The keys for `label_form`.
    form: dict[str, Any]


def are_tags(labels: NDArray[Any], classes: fuzzcore.ClassNames) -> bool:
    """Return whether some labels plainly give a seed several tags, and so are no classes."""
    if labels.dtype.kind in "buif":
        return labels.ndim == 2 and _are_bits(labels) and bool((labels.sum(1) > 1).any())
    if labels.size != len(labels):
        return labels.ndim == 2 and labels.dtype.kind == "U"
    cells = labels.ravel().tolist()
    if all(isinstance(cell, _LISTS) for cell in cells):
        return all(np.isscalar(item) for cell in cells for item in cell)
    if not all(isinstance(cell, str) for cell in cells) or not _unknown(cells, classes):
        return False
    if all(_bracketed(cell) is not None for cell in cells):
        return any(cell.startswith("[") for cell in cells) and bool(classes.names or _bits(cells))
    return bool(classes.names) and not _unknown(_items(_split(cells, classes)[0]), classes)


def read_tags(labels: NDArray[Any], classes: fuzzcore.ClassNames, titles: Sequence[str]) -> Tags:
    """Read the user's labels. `titles` are those of their columns, and may become the classes."""
    if labels.dtype.kind == "O" and labels.size != len(labels) and _are_bits(labels):
        labels = labels.astype(np.uint8)  # A data frame with mixed columns holds objects.
    if labels.dtype.kind in "buif":
        return _from_numbers(labels.reshape(len(labels), -1), classes, titles)
    cells = labels.ravel().tolist() if labels.size == len(labels) else labels.tolist()
    if any(isinstance(cell, _LISTS) for cell in cells):
        lists = [list(map(_text, c if isinstance(c, _LISTS) else [c])) for c in cells]
        return Tags(_from_lists(lists, classes), {"separator": None})
    cells = list(map(_text, cells))
    bits = _bits(cells)
    # A cell such as "1" or "0 1" may also list the numbers of tags.
    if bits and (len(bits[0]) > 2 or len(bits[0]) == len(classes.names or bits[0])):
        return Tags(np.array(bits, np.uint8), {})
    lists, separator = _split(cells, classes)
    return Tags(_from_lists(lists, classes), {"separator": separator})


def _are_bits(values: NDArray[Any]) -> bool:
    return bool(((values == 0) | (values == 1)).all())


def _text(cell: object) -> str:
    """Return a cell as text. What a data frame counts as missing is empty."""
    if isinstance(cell, bytes):
        cell = cell.decode(errors="replace")
    return "" if not isinstance(cell, str) and str(cell) in ("None", "nan", "<NA>") else str(cell)


def _from_numbers(
    labels: NDArray[Any], classes: fuzzcore.ClassNames, titles: Sequence[str]
) -> Tags:
    if labels.shape[1] == 1 and len(classes.names or ()) > 1 and not (labels % 1).any():
        lists = [[f"{number:.0f}"] for number in labels[:, 0].tolist()]
        return Tags(_from_lists(lists, classes), {})
    if not _are_bits(labels):
        row, column = np.argwhere((labels != 0) & (labels != 1))[0]
        raise fuzzcore.InputError(
            f"the label of row {row} holds {labels[row, column]:g}, which is neither 0 nor 1.",
            "Give each seed a 0 or a 1 for each tag, or a list of its tags' names with --classes.",
        )
    rows = labels.astype(np.uint8)
    if not titles:
        return Tags(rows, {})
    numbers = _numbers_of_titles(titles, classes)
    return Tags(rows[:, np.argsort(numbers)], {"titles": list(titles), "numbers": numbers})


def _numbers_of_titles(titles: Sequence[str], classes: fuzzcore.ClassNames) -> list[int]:
    """Return the model's number for the tag in each column. Without names, the titles name them."""
    names, in_order = classes.names or [], list(range(len(titles)))
    found = list(map(classes.find, titles))
    numbers = [number for number in found if number is not None]
    if not numbers:
        # scikit-learn and Hugging Face number the tags that have no names.
        are_numbered = all(re.fullmatch(r"(LABEL_)?\d+", name) for name in names)
        if are_numbered and not classes.are_given:
            classes.names = list(titles)
        return in_order
    if len(numbers) < len(titles):
        raise fuzzcore.InputError(
            f"the column '{titles[found.index(None)]}' is none of the model's tags.",
            f"Name only these with --label, or rename the columns: {_listed(names)}.",
        )
    if missing := [name for number, name in enumerate(names) if numbers.count(number) != 1]:
        raise fuzzcore.InputError(
            f"the labels need exactly one column for the tag '{missing[0]}'.",
            f"Name one for each tag with --label: {_listed(names)}.",
        )
    return numbers


def _bracketed(cell: str) -> list[str] | None:
    """Return the items of a list as Python, NumPy or JSON writes it, or None for other text."""
    if not (match := _BRACKETED.fullmatch(cell.strip())):
        return None
    inner = "".join(match.groups(""))
    if re.fullmatch(r"[\s,]*", _QUOTED.sub("", inner)):
        return [_unescaped(one or other) for one, other in _QUOTED.findall(inner)]
    return _parts(inner, "," if "," in inner else " ")


def _unescaped(text: str) -> str:
    if "\\" not in text:
        return text
    return text.encode("latin-1", "backslashreplace").decode("unicode_escape", "replace")


def _parts(cell: str, separator: str) -> list[str]:
    parts = cell.split(separator.strip() or None) if separator else [cell]
    return list(filter(None, map(str.strip, parts)))


def _bits(cells: Sequence[str]) -> list[list[int]] | None:
    """Return the rows of 0 and 1 that the cells spell out, or None if they are anything else."""
    rows = [re.findall(r"[^\s,;|\[\]()]+", cell.lower()) for cell in cells]
    if len(set(map(len, rows))) > 1 or not rows[0] or not _items(rows) <= _BITS.keys():
        return None
    return [[_BITS[item] for item in row] for row in rows]


def _split(
    cells: Sequence[str], classes: fuzzcore.ClassNames
) -> tuple[list[list[str]], str | None]:
    """Return each cell's tags, and their separator. That is None for lists in brackets.

    A name may hold a space or a comma, so the separator is the first that leaves only known names.
    """
    lists = [_bracketed(cell) if cell.strip() else [] for cell in cells]
    if None not in lists:
        return [items or [] for items in lists], None
    readings = {mark: [_parts(cell, mark) for cell in cells] for mark in _SEPARATORS}
    best = min(readings, key=lambda mark: len(_unknown(_items(readings[mark]), classes)))
    return readings[best], best or ";"


def _items(lists: Iterable[Iterable[str]]) -> set[str]:
    return {item for items in lists for item in items if item}


def _unknown(items: Iterable[str], classes: fuzzcore.ClassNames) -> list[str]:
    """Return the distinct items that are neither the name nor the number of a tag."""
    return sorted(item for item in classes.unknown(set(items)) if not _NUMBER.fullmatch(item))


def _from_lists(lists: Sequence[Sequence[str]], classes: fuzzcore.ClassNames) -> NDArray[np.uint8]:
    items = sorted(_items(lists))
    unknown = _unknown(items, classes)
    if not classes.names or (unknown and unknown == items and not classes.are_given):
        raise fuzzcore.InputError(
            "the labels list tags, and nothing says which of the model's outputs each one is.",
            "List all of its tags in order with --classes: a,b,c, or 0..9, or a file with one a "
            f"line. The labels have: {_listed(items) or 'none'}.",
        )
    if unknown:  # This raises, and suggests a name.
        replace(classes, are_given=True).numbers(np.array(unknown))
    numbers = dict(zip(items, classes.numbers(np.array(items, str)).tolist(), strict=True))
    fuzzcore.SeedOptions.check_size((len(lists), len(classes.names)), 1, "the labels")
    rows = np.zeros((len(lists), len(classes.names)), np.uint8)
    if max(numbers.values(), default=0) >= rows.shape[1]:
        raise fuzzcore.InputError(
            f"the labels have the tag {max(numbers.values())}, and the model {rows.shape[1]} tags.",
            f"Number them from 0, or pass --classes 1..{rows.shape[1]}.",
        )
    for row, tags in zip(rows, lists, strict=True):
        row[[numbers[tag] for tag in tags if tag]] = 1
    return rows


def _listed(names: Sequence[str]) -> str:
    return ",".join(names[:_NAMES_SHOWN]) + ",..." * (len(names) > _NAMES_SHOWN)
