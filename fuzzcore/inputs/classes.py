"""Class names: turning labels that are names into class numbers.

Names come from `--classes`, or else from the model, or else from the labels themselves. A label
need not be spelled exactly as its class is. For the class "tench, Tinca tinca", the labels "Tench"
and "tinca_tinca" both match.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from fuzzcore.errors import InputError, log
from fuzzcore.inputs.text import plain

CLASSES_HINT = (
    "List the model's classes in its order with --classes: a,b,c, or a file with one a line."
)


def short_name(names: Sequence[str], number: int) -> str:
    """Return a class's name up to the first comma, or else its number. -1 is "no class"."""
    if number < 0:
        return "no class"
    return names[number].partition(",")[0] if number < len(names) else str(number)


@dataclass
class ClassNames:
    """The names of a classifier's classes, as far as they are known.

    A task gets this as `TaskOptions.classes`, and uses it to turn labels into class numbers.
    """

    #: The most classes that a model may have.
    MOST: ClassVar[int] = 2**16

    #: The names in the order of the model's outputs, or None if classes are known only by number.
    names: list[str] | None = None
    #: Whether the user gave the names with `--classes`.
    are_given: bool = False
    #: Whether `numbers` took the names from the labels, sorted as text. Such names may lack a class
    #: of the model, or be in another order than its outputs.
    are_guessed: bool = False
    #: Whether the file of `--classes` numbers the classes from 1, as the labels then may.
    counts_from_one: bool = False
    #: Whether the labels come from an export. They are then class numbers, and never names.
    are_exported: bool = False
    #: Whether a label has shown that the labels count from 1 too.
    _has_last_id: bool = field(default=False, repr=False)

    def numbers(self, labels: NDArray[Any]) -> NDArray[Any]:
        """Replace each name among some labels by its class number.

        If no names are known, the distinct labels become `names`, sorted as text. Text labels that
        are all digits, and are not all names, are read as class numbers.

        Args:
            labels: `[seeds]` or `[seeds, 1]` names or numbers. Numbers count as names if each is
                the name of a class.

        Returns:
            The class numbers. Labels of any other shape, and numbers that are not names, are
            returned as they are.

        Raises:
            InputError: A name is unknown, or fits several classes.
        """
        is_text = labels.dtype.kind in "USO"
        if labels.size != len(labels) or not (is_text or self.names):
            return labels
        if self.are_exported and not is_text:
            return labels
        distinct, inverse = np.unique(
            labels.astype(str, copy=False) if is_text else labels, return_inverse=True
        )
        texts = [as_name(label) for label in distinct.tolist()]
        matches = self._matches(texts)
        if all(matches):
            return np.array(list(map(_only_match, texts, matches)))[inverse]
        are_numbers = all(re.fullmatch(r"\d{1,9}", text) for text in texts)
        if are_numbers and (is_text or self.counts_from_one):
            return self._from_zero(np.array(list(map(int, texts))))[inverse]
        if not is_text:
            return labels
        if not self.names:
            self.names, self.are_guessed = texts, True
        elif self.are_given or any(matches) or len(self.names) != len(texts):
            raise self._refusal([t for t, found in zip(texts, matches, strict=True) if not found])
        else:
            log.info("no label is one of the model's class names, so they count in text order.")
        return inverse

    def find(self, name: str) -> int | None:
        """Return the number of the class that has this name.

        Args:
            name: A class's whole name, or one of the synonyms between its commas. Letter case does
                not count, nor do spaces, underscores and hyphens between words.

        Returns:
            The number of the first class that matches best, or None if no class matches.
        """
        return next(iter(self._matches([name])[0]), None)

    def unknown(self, names: Iterable[str]) -> list[str]:
        """Return the names for which `find` knows no class. It is quick for many names."""
        names = list(names)
        return [name for name, found in zip(names, self._matches(names), strict=True) if not found]

    def _from_zero(self, numbers: NDArray[np.int64]) -> NDArray[np.int64]:
        """Return labels that are numbers as class numbers, which count from 0."""
        if not self.counts_from_one:
            return numbers
        if numbers.min() == 0:
            self.counts_from_one = False  # The targets count as the labels do.
            return numbers
        self._has_last_id |= numbers.max() >= len(self.names or ())
        if not self._has_last_id:
            raise InputError(
                f"--classes counts from 1, and labels from {numbers.min()} to {numbers.max()} do "
                "not show whether they count from 1 or from 0.",
                "Label the seeds by name, or count from 0 in both.",
            )
        return numbers - 1

    def _matches(self, labels: Sequence[str]) -> list[list[int]]:
        """Return, for each label, the numbers of the classes that match it best.

        The best match is the exact name. Then come the whole name, its first synonym, and any
        synonym, each compared without case and separators. A label without a match gets an empty
        list.
        """
        # Each key is the rank of a kind of match, where 0 is best, and a spelling.
        index: defaultdict[tuple[int, str], list[int]] = defaultdict(list)
        for number, name in enumerate(self.names or ()):
            # ImageNet's lists may begin each line with the name of the class's folder.
            synonyms = [plain(part) for part in re.split(r",|(?<=^n\d{8}) ", name)]
            for key in {(0, name), (1, plain(name)), (2, synonyms[0]), *((3, s) for s in synonyms)}:
                index[key].append(number)
        return [
            index.get((0, label)) or index.get((1, key)) or index.get((2, key)) or index[3, key]
            for label, key in zip(labels, map(plain, labels), strict=True)
        ]

    def _refusal(self, labels: list[str]) -> InputError:
        """Return the error for labels that match no class."""
        names = self.names or []
        close = get_close_matches(labels[0], [name.partition(",")[0] for name in names], n=1)
        whose = "those of --classes" if self.are_given else "the model's class names"
        more = f", nor are {len(labels) - 1:,} more" if len(labels) > 1 else ""
        guess = f"Did you mean '{close[0]}'?" if close else f"They begin: {'; '.join(names[:3])}."
        return InputError(
            f"the label '{labels[0]}' is not among {whose}{more}.",
            f"{guess} {CLASSES_HINT} To take the model's own answers as labels, pass --label none.",
        )


def exported_classes(
    classes: ClassNames, labels: NDArray[Any], names: Mapping[int, str]
) -> NDArray[Any]:
    """Return the class numbers for an export's `[seeds]` labels, which had these `names`.

    The names decide if the model knows them. Otherwise the labels are positions among its outputs.
    """
    distinct, inverse = np.unique(labels, return_inverse=True)
    own, positions = classes.names or [], distinct.tolist()
    texts = [names.get(position, as_name(position)) for position in positions]
    matches = classes._matches(texts)
    has_names = all(position in names for position in positions)
    if not any(matches) or (not has_names and (classes.are_given or not all(matches))):
        return labels
    if not all(matches):
        raise classes._refusal([t for t, found in zip(texts, matches, strict=True) if not found])
    # An export has only the first of a class's synonyms, which another class may share.
    numbers = [
        position
        if 0 <= position < len(own) and own[position].partition(",")[0] == text
        else _only_match(text, found)
        for position, text, found in zip(positions, texts, matches, strict=True)
    ]
    is_numbered = own == list(map(str, range(len(own))))
    if numbers != positions and not classes.are_given and (is_numbered or not has_names):
        old, new = next(pair for pair in zip(positions, numbers, strict=True) if pair[0] != pair[1])
        raise InputError(
            f"the export's label {old} may mean the model's class '{own[new]}', or its output "
            f"{old}, counted from 0.",
            "List the model's classes with --classes, under the names in the column label_name of "
            "the export's index.csv. Without that column, the labels then count the outputs.",
        )
    return np.array(numbers)[inverse]


def _only_match(label: str, matches: list[int]) -> int:
    """Return the class that a label matches. Raise `InputError` if it matches several."""
    if len(matches) > 1:
        raise InputError(
            f"the label '{label}' fits several classes: {', '.join(map(str, matches[:5]))}.",
            "Use the class's number or its whole name, or give --classes with distinct names.",
        )
    return matches[0]


def as_name(label: object) -> str:
    """Return a label as text, so that 3, 3.0 and "3" are one class."""
    return f"{label:.0f}" if isinstance(label, float) and label.is_integer() else str(label).strip()
