"""Class names: reading `--classes`, and turning labels that are names into class numbers."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from fuzzcore.errors import InputError, log
from fuzzcore.inputs.text import plain, read_text

MOST_CLASSES = 2**16

_HOW = "List the model's classes in its order with --classes: a,b,c, or a file with one a line."


def read_classes(source: object) -> list[str]:
    """Read --classes: a file, `a,b,c` or `1..10`, or a list or a table in Python."""
    if isinstance(source, str) and (ends := re.fullmatch(r"(-?\d{1,9})\.\.(\d{1,9})", source)):
        source = range(int(ends[1]), int(ends[2]) + 1)[: MOST_CLASSES + 1]
    elif isinstance(source, str) and "," in source and not os.path.isfile(source):  # noqa: PTH113
        source = source.split(",")
    elif isinstance(source, str | os.PathLike):
        source = _from_file(Path(source))
    if isinstance(source, Mapping):
        source = _in_order(source)
    items = list(source) if isinstance(source, Iterable) else []
    names = [(", ".join(map(str, n)) if isinstance(n, list) else str(n)).strip() for n in items]
    if not 2 <= len(names) <= MOST_CLASSES or not all(names):
        problem = "an empty name" if not all(names) else f"{len(names):,} of them"
        raise InputError(f"--classes needs 2 to {MOST_CLASSES:,} names, and has {problem}.", _HOW)
    return names


def _from_file(path: Path) -> object:
    text = read_text(path, "classes file").strip()
    if path.suffix.lower() != ".json":
        lines = [line for line in text.split("\n") if line.strip()]
        return lines[0].split(",") if len(lines) == 1 else lines
    try:
        written = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}.", _HOW) from None
    return written.get("id2label", written) if isinstance(written, dict) else written


def _in_order(table: Mapping[Any, Any]) -> list[Any]:
    """Return the names in order, from a table of names by number or of numbers by name."""
    if all(isinstance(value, int) for value in table.values()):
        table = {number: name for name, number in table.items()}
    by_number = {str(number): name for number, name in table.items()}
    if by_number.keys() != set(map(str, range(len(table)))):
        raise InputError("the classes are not numbered from 0, each once.", _HOW)
    return [by_number[str(number)] for number in range(len(table))]


def as_name(label: object) -> str:
    """Return a label as text, so that 3, 3.0 and "3" are one class."""
    return f"{label:.0f}" if isinstance(label, float) and label.is_integer() else str(label).strip()


class _NameIndex:
    """Finds a class by its name or, less exactly, by one of the synonyms between its commas."""

    def __init__(self, names: Sequence[str]) -> None:
        self._tiers: list[dict[str, list[int]]] = [defaultdict(list) for _ in range(4)]
        for number, name in enumerate(names):
            # ImageNet's lists may begin each line with the name of the class's folder.
            synonyms = [plain(part) for part in re.split(r",|(?<=^n\d{8}) ", name)]
            keys = [name], [plain(name)], synonyms[:1], set(synonyms)
            for tier, own in zip(self._tiers, keys, strict=True):
                for key in own:
                    tier[key].append(number)

    def find(self, name: str) -> list[int]:
        """Return the classes that fit a name best."""
        keys = name, *[plain(name)] * 3
        return next((tier[k] for tier, k in zip(self._tiers, keys, strict=True) if k in tier), [])


@dataclass
class ClassNames:
    """What is known of the classes' names. Labels that are names may add to it."""

    #: The most classes that a model may have.
    MOST: ClassVar[int] = MOST_CLASSES

    #: In the order of the model's outputs, or None if classes are known only by number.
    names: list[str] | None = None
    #: Whether they are those of --classes, and not the model's own.
    are_given: bool = False
    #: Whether they are only the labels that occur, in text order.
    are_guessed: bool = False

    def numbers(self, labels: NDArray[Any]) -> NDArray[Any]:
        """Replace each name among some labels by its class number.

        If no names are known, the distinct labels become the names, in text order.

        Args:
            labels: `[seeds]` names or numbers. Any other shape is returned as it is.

        Raises:
            InputError: A name is unknown, or fits several classes.
        """
        is_text = labels.dtype.kind in "USO"
        if labels.size != len(labels) or not (is_text or self.names):
            return labels
        distinct, places = np.unique(labels.astype(str) if is_text else labels, return_inverse=True)
        texts = [as_name(label) for label in distinct.tolist()]
        index = _NameIndex(self.names or ())
        found = [index.find(text) for text in texts]
        if all(found):
            return np.array(list(map(self._only, texts, found)))[places]
        if not is_text:
            return labels
        if all(re.fullmatch(r"\d{1,9}", text) for text in texts):
            return np.array(list(map(int, texts)))[places]
        has_as_many = self.names and len(self.names) == len(texts)
        if self.names and (self.are_given or any(found) or not has_as_many):
            raise self._unknown([text for text, fits in zip(texts, found, strict=True) if not fits])
        if self.names:
            log.info("no label is one of the model's class names, so they count in text order.")
        else:
            self.names, self.are_guessed = texts, True
        return places

    def find(self, name: str) -> int | None:
        """Return the number of the class with this name, or with it as a synonym, if there is one.

        Letter case, and what stands between words, do not count.
        """
        return next(iter(_NameIndex(self.names or ()).find(name)), None)

    def _only(self, text: str, fits: list[int]) -> int:
        if len(fits) > 1:
            raise InputError(
                f"the label '{text}' fits several classes: {', '.join(map(str, fits[:5]))}.",
                "Use the class's number or its whole name, or give --classes with distinct names.",
            )
        return fits[0]

    def _unknown(self, texts: list[str]) -> InputError:
        names = self.names or []
        close = get_close_matches(texts[0], [name.partition(",")[0] for name in names], n=1)
        whose = "those of --classes" if self.are_given else "the model's class names"
        more = f", nor are {len(texts) - 1:,} more" if len(texts) > 1 else ""
        guess = f"Did you mean '{close[0]}'?" if close else f"They begin: {'; '.join(names[:3])}."
        return InputError(
            f"the label '{texts[0]}' is not among {whose}{more}.",
            f"{guess} {_HOW} To take the model's own answers as labels, pass --label none.",
        )
