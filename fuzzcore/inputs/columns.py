"""Telling a table's features from its labels and its IDs, by the titles of its columns."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from difflib import get_close_matches
from itertools import pairwise
from typing import Any, ClassVar

from fuzzcore.errors import InputError, log, suggest
from fuzzcore.inputs.features import join_first
from fuzzcore.inputs.reader import SeedOptions
from fuzzcore.inputs.text import as_number, plain

#: Titles, in the form of `plain`, that no feature has. A feature may be called "class" or "y".
_ONLY_LABELS = re.compile(r"(true)?labels?(\d+|name|id)?|class(name|id|label)|target(class|label)")
_ONLY_IDS = re.compile(r"id|uu?id|row(id|number|index)|unnamed:\d+(\.\d+)?")
#: Titles such as "index", "user_id" or "PassengerId". They may also be those of a category.
_MAYBE_ID = re.compile(r"(?i:^(index|idx|row|key|identifier)$|^id[\W_]|[\W_]id$)|[a-z](Id|ID)$")
#: Such a column is an ID if at least this share of its values are distinct.
_DISTINCT_SHARE = 0.9
#: Titles such as "userid" or "No." are those of an ID only if the column counts up.
_COUNTER_TITLE = re.compile(r"(id|no|nr|num|number|record|sample|serial|#)\.?$", re.IGNORECASE)
#: Fewer rows than this may be distinct, or count up, by chance.
_ROWS_OF_AN_ID = 5
#: This many titles that differ only in their numbers are taken for those of an image's pixels.
_MIN_PIXELS = 100
_TITLES_SHOWN = 30
_NO_GROUPS_HINT = (
    "List the images in a CSV with a header, such as file,label,{name}, and pass that as SEEDS. "
    "Or add an array of that name to a .npz file. In Python, pass by={{'{name}': values}}. "
    "A plugin's reader must return the column in SeedData.groups."
)


class Columns:
    """The titled columns of a table. A `Reader` uses this class to find inputs and labels.

    Columns count from 0. Titles are compared as by `SeedOptions.plain`.

    Args:
        titles: Each column's title. A column whose title is empty is never an input.
        cells: Returns the cells of the column with a given number, as text or as numbers.
        source: What messages call the table, such as its path.
    """

    #: The usual titles of a column of labels, in order of preference.
    LABELS: ClassVar[Sequence[str]] = (
        *("label", "labels", "class", "true label", "class name", "class id", "y", "target"),
    )
    #: The usual titles of a column with the classes that a targeted attack is to reach.
    TARGETS: ClassVar[Sequence[str]] = ("target", "target class", "target label")

    def __init__(
        self, titles: Sequence[str], cells: Callable[[int], Sequence[Any]], source: object
    ) -> None:
        self._titles, self._cells, self._source = titles, cells, source
        self._by_title: defaultdict[str, list[int]] = defaultdict(list)
        for column, title in enumerate(titles):
            self._by_title[plain(title)].append(column)

    def find(self, *names: str) -> int | None:
        """Return the column that has the first of some names to occur among the titles, or None.

        Args:
            names: The titles to look for. If several columns match one of them, the column that is
                spelt exactly like it wins.

        Raises:
            InputError: Several columns match a name equally well.
        """
        for name in names:
            matches = self._by_title.get(plain(name), [])
            matches = [column for column in matches if self._titles[column] == name] or matches
            if len(matches) > 1:
                raise InputError(
                    f"{self._source} has {len(matches)} columns called '{name}'.",
                    "Rename all but one.",
                )
            if matches:
                return matches[0]
        return None

    def select(self, label: str) -> list[int]:
        """Return the columns that the user has named as the labels.

        Args:
            label: The value of `--label`: titles, numbers from 1, `first` or `last`, with commas
                between them.

        Raises:
            InputError: The table has no such column.
        """
        if (column := self.find(label)) is not None:  # A single name may hold a comma.
            return [column]
        positions = {str(number + 1): number for number in range(len(self._titles))}
        positions |= {"first": 0, "last": len(self._titles) - 1}
        columns = []
        for part in map(str.strip, label.split(",")):
            column = self.find(part) if part else None
            if column is None:
                column = positions.get(part.lower())
            if column is None:
                raise InputError(
                    f"{self._source} has no column '{part}'.",
                    f"Give --label a column's name, its number from 1, or none. {self.overview()}",
                )
            columns.append(column)
        return columns

    def overview(self) -> str:
        """Return a sentence that lists the columns, for a hint."""
        if not any(self._titles):
            return f"It has {len(self._titles):,} columns, and no header."
        names = [title or str(column + 1) for column, title in enumerate(self._titles)]
        return f"It has: {join_first(names, _TITLES_SHOWN)}."

    def described(self, options: SeedOptions) -> list[int]:
        """Return the column of each of `options.features`, or an empty list if there are none.

        Args:
            options: The user's settings for the seeds.

        Raises:
            InputError: A feature has no column.
        """
        found = dict.fromkeys(feature.name for feature in options.features or ())
        for name in found:
            # An export renames a feature that has the title of one of its own columns, and escapes
            # a title that looks like a formula.
            is_export = name.startswith("label") or "seedindex" in self._by_title
            renamed = [f"feature_{name}"] if is_export and f"feature_{name}" not in found else []
            found[name] = self.find(*renamed, name, f"'{name}")
        if missing := [f"'{name}'" for name, column in found.items() if column is None]:
            raise InputError(
                f"{self._source} has no column {join_first(missing, _TITLES_SHOWN)}, which the "
                "model takes.",
                f"Its titles must be those of --features, or the model's own. {self.overview()}",
            )
        return [column for column in found.values() if column is not None]

    def groups(self, options: SeedOptions) -> dict[str, Sequence[Any]]:
        """Return the value for `SeedData.groups`: all titles, with the cells of `options.by`.

        Call this before looking for labels and inputs, so that a mistyped name is reported first.

        Args:
            options: The user's settings for the seeds.

        Raises:
            InputError: A name in `options.by` fits several columns, or none and is not optional.
        """
        for name in options.by:
            if self.find(name) is None and not options.is_by_optional:
                raise InputError(f"{self._source} has no column '{name}'.", self._group_hint(name))
        groups: dict[str, Sequence[Any]] = dict.fromkeys(filter(None, self._titles), ())
        return groups | {self._titles[n]: self._cells(n) for n in self._asked(options)}

    def spare(self, options: SeedOptions) -> list[int]:
        """Return the columns that are no IDs, and not in `options.features` or `options.dropped`.

        A column in `options.by` is left out too, unless it may be a feature.

        Args:
            options: The user's settings for the seeds.

        Raises:
            InputError: A feature has no column.
        """
        described = {*self.described(options), *map(self.find, options.dropped)}
        described.update(self._only_groups(options))
        return [
            column
            for column, title in enumerate(self._titles)
            if title and column not in described and not self._is_id(column)
        ]

    def label(self, options: SeedOptions) -> int | None:
        """Return the column that has a usual title for labels and is no feature, or None.

        Args:
            options: The user's settings for the seeds.

        Raises:
            InputError: A feature has no column, or several columns have one title.
        """
        described = self.described(options)
        fits_with_y = len(self.spare(options)) == options.input_size
        has_point = "x" in self._by_title and ("z" in self._by_title or fits_with_y)
        for name in self.LABELS:
            column = self.find(name)
            is_coordinate = name == "y" and has_point and not described
            if column is not None and column not in described and not is_coordinate:
                return column
        return None

    def inputs(self, options: SeedOptions, labels: Collection[int]) -> list[int]:
        """Return the columns that the model gets, in its order. A note names any that are left out.

        Args:
            options: The user's settings for the seeds.
            labels: The columns of labels and targets.

        Raises:
            InputError: A feature has no column, or the model takes another number of columns.
        """
        if described := self.described(options):
            if described != sorted(described):
                log.info(f"the columns of {self._source} are put in the order of the features.")
            return described
        others = [n for n, title in enumerate(self._titles) if title and n not in labels]
        asked, only_groups = self._asked(options), self._only_groups(options)
        kept = [n for n in others if not (n in only_groups or self._is_id(n) or self._is_label(n))]
        kept = self._narrowed(kept, options.input_size, asked)
        left_out = sorted(set(others) - set(kept))
        if options.is_size_declared and len(kept) != options.input_size:
            unused = sorted({*labels, *left_out})
            raise InputError(
                f"the model takes {options.input_size:,} values, but {self._source} has "
                f"{len(kept):,} columns of features: {self._names(kept) or 'none'}."
                + (f" Taken for labels or IDs: {self._names(unused)}." if unused else ""),
                "List the model's columns with --features, or name the labels' with --label.",
            )
        for column in left_out:
            self._refuse_totals(column)
        reasons = {
            "as an ID, a label or text": [n for n in left_out if n not in asked],
            "as it only groups the seeds": [n for n in left_out if n in asked],
        }
        for reason, columns in reasons.items():
            if columns:
                log.info(
                    f"left out {reason}: the column {self._names(columns)}.\n"
                    "To give it to the model, list it with --features."
                )
        return kept

    def _group_hint(self, name: str) -> str:
        """Return the hint for a name in `options.by` that no column has."""
        titles = list(filter(None, self._titles))
        if set(titles) <= set(self.LABELS):  # A .npz file with `x` and `y` has nothing else.
            overview = f"{self.overview()} " if self._titles else ""
            return overview + _NO_GROUPS_HINT.format(name=name)
        if len(titles) <= _TITLES_SHOWN:
            return suggest(name, titles)
        # The titles of pixels hold numbers, and would hide the few that the user may have meant.
        shown = sorted(titles, key=lambda title: any(map(str.isdigit, title)))[:_TITLES_SHOWN]
        shown += get_close_matches(name, [title for title in titles if title not in shown], n=1)
        return f"{suggest(name, shown)} It has {len(titles):,} columns in all."

    def _asked(self, options: SeedOptions) -> list[int]:
        """Return the columns that `options.by` names."""
        return [column for column in map(self.find, options.by) if column is not None]

    def _only_groups(self, options: SeedOptions) -> list[int]:
        """Return the columns in `options.by` that are plainly no features.

        Those are the ones that are not described, that hold text, or that stand beside pixels.
        """
        asked = self._asked(options)
        if not asked:
            return []
        if described := self.described(options):
            return [column for column in asked if column not in described]
        # The titles of pixels, such as pixel17 or 3x12, differ only in their numbers.
        patterns = [re.sub(r"\d+", "#", title) for title in self._titles]
        usual, count = Counter(patterns).most_common(1)[0]
        has_pixels = count == options.input_size if options.input_size else count >= _MIN_PIXELS
        has_pixels = has_pixels and "#" in usual
        return [n for n in asked if self._is_text(n) or (has_pixels and patterns[n] != usual)]

    def _narrowed(self, columns: list[int], size: int | None, asked: Collection[int]) -> list[int]:
        """Return `columns` without the doubtful ones, if the model then gets its `size` exactly.

        The columns `asked` group the seeds. They go last, because they may be features as well.
        """
        rest = columns
        for is_doubtful in (self._is_text, self._may_be_id, self._may_be_label, asked.__contains__):
            if not size or len(rest) <= size:
                break
            rest = [column for column in rest if not is_doubtful(column)]
        return rest if len(rest) == size else columns

    def _refuse_totals(self, column: int) -> None:
        """Raise if a column that is left out shows that the last row is a sum, and no seed."""
        last = str(self._cells(column)[-1])
        if plain(last).rstrip(":") in ("total", "totals", "grandtotal", "sum", "mean", "average"):
            raise InputError(
                f"the last row of {self._source} has '{last}' in column {self._titles[column]}.",
                "Remove that row if it is no seed, or else list the features with --features.",
            )

    def _is_id(self, column: int) -> bool:
        title = self._titles[column]
        is_certain = bool(_ONLY_IDS.fullmatch(plain(title)))
        if not (is_certain or _MAYBE_ID.search(title)) or self._is_label(column):
            return bool(_COUNTER_TITLE.search(title)) and self._counts_up(column)
        cells = self._cells(column)
        if any(number < 0 or number % 1 > 0 for number in filter(None, map(as_number, cells))):
            return False
        are_distinct = len(set(cells)) >= max(_ROWS_OF_AN_ID, _DISTINCT_SHARE * len(cells))
        return is_certain or are_distinct

    def _may_be_id(self, column: int) -> bool:
        return bool(_MAYBE_ID.search(self._titles[column])) or self._counts_up(column)

    def _counts_up(self, column: int) -> bool:
        cells = self._cells(column)
        numbers = (as_number(cell) or 0 for cell in cells)
        return len(cells) >= _ROWS_OF_AN_ID and all(b == a + 1 for a, b in pairwise(numbers))

    def _is_label(self, column: int) -> bool:
        return bool(_ONLY_LABELS.fullmatch(plain(self._titles[column])))

    def _may_be_label(self, column: int) -> bool:
        return plain(self._titles[column]) in self.LABELS

    def _is_text(self, column: int) -> bool:
        """Return whether no cell looks like a number in any dialect, or like a truth value."""
        number = re.compile(r"[\d\W]*\d[\d\W]*(e\W?\d+)?|true|false", re.IGNORECASE)
        return not any(number.fullmatch(str(cell)) for cell in self._cells(column))

    def _names(self, columns: Sequence[int]) -> str:
        return join_first([self._titles[column] for column in columns], _TITLES_SHOWN)
