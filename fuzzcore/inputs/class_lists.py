"""Reading `--classes`: a list, a range, JSON, a name on each line, or a table of ids and names."""

import csv
import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from fuzzcore.errors import InputError
from fuzzcore.inputs.classes import CLASSES_HINT, ClassNames
from fuzzcore.inputs.text import plain, read_text

#: The comma is last, because names hold commas.
_SEPARATORS = "\t;|,"
_ID = re.compile(r"\d{1,9}(\.0*)?")
#: The usual titles of the columns of a class list, in the form of `plain`.
_NAME_TITLE = re.compile(r".*names?|class(es)?|labels?|category|categories|description")
_ID_TITLE = re.compile(r"(class|label|category)?(id|index|idx|number|no)")
#: A JSON file may have its classes under one of these keys, as Hugging Face's and COCO's do.
_LIST_KEYS = ("id2label", "categories", "classes", "names", "labels")
#: A table may have a title and a header in this many rows above its classes.
_MOST_ROWS_ABOVE = 5


def read_classes(source: object) -> ClassNames:
    """Return the names of --classes: a file, `a,b,c` or `1..10`, or in Python a list or a dict."""
    if isinstance(source, str) and (ends := re.fullmatch(r"(-?\d{1,18})\.\.(\d{1,18})", source)):
        source = range(int(ends[1]), int(ends[2]) + 1)
    elif isinstance(source, str) and "," in source and not os.path.isfile(source):  # noqa: PTH113
        source = source.split(",")
    elif isinstance(source, str | os.PathLike):
        source = _from_file(Path(source))
    first_id = 0
    if isinstance(source, list) and source and all(isinstance(each, Mapping) for each in source):
        source = _from_records(source)
    if isinstance(source, Mapping):
        first_id, source = _in_order(source)
    items = list(islice(source, ClassNames.MOST + 1)) if isinstance(source, Iterable) else []
    names = list(map(_name_of, items))
    if not 2 <= len(names) <= ClassNames.MOST or not all(names):
        count = "more" if len(names) > ClassNames.MOST else f"{len(names):,} of them"
        raise InputError(
            f"--classes needs 2 to {ClassNames.MOST:,} names, and has "
            f"{count if all(names) else 'an empty name'}.",
            CLASSES_HINT,
        )
    return ClassNames(names, are_given=True, counts_from_one=first_id == 1)


def _name_of(item: object) -> str:
    """Return the name of a class that is given as text, as a list of synonyms, or as a record."""
    if isinstance(item, Mapping):
        titles = [plain(str(key)) for key in item]
        if not any(map(_NAME_TITLE.fullmatch, titles)):
            raise InputError(
                f"a class in --classes has no name, but only {', '.join(titles[:9]) or 'braces'}.",
                'Write each class as {"id": 0, "name": "cat"}.',
            )
        return _name_of(list(item.values())[_name_column(titles, None, "--classes")])
    return (", ".join(map(_name_of, item)) if isinstance(item, list) else str(item)).strip()


def _from_records(records: list[Mapping[Any, Any]]) -> object:
    """Return records such as {"id": 1, "name": "cat"} by their ids, if they have any."""
    keys = [key for key in records[0] if _ID_TITLE.fullmatch(plain(str(key)))]
    keys = keys or [key for key, value in records[0].items() if isinstance(value, int)]
    if not keys:
        return records
    by_id = {
        str(record.get(keys[0])): {key: each for key, each in record.items() if key != keys[0]}
        for record in records
    }
    if len(by_id) < len(records):
        raise InputError(f"--classes has the same {keys[0]} twice.", "Give each class its own id.")
    return by_id


def _in_order(table: Mapping[Any, Any]) -> tuple[int, list[Any]]:
    """Return the first id and the names in order, from names by number or numbers by name."""
    if all(isinstance(value, int) for value in table.values()):
        table = {number: name for name, number in table.items()}
    by_number = {str(number): name for number, name in table.items()}
    first = 0 if "0" in by_number else 1
    ids = list(map(str, range(first, first + len(table))))
    if missing := [number for number in ids if number not in by_number]:
        raise InputError(
            f"the classes are not numbered from 0 or from 1, each once: there is no {missing[0]}.",
            CLASSES_HINT,
        )
    return first, [by_number[number] for number in ids]


def _from_file(path: Path) -> object:
    """Return the list or the dict of names in a file. A Hugging Face config.json will do."""
    text = read_text(path, "classes file").strip("\n")
    if path.suffix.lower() == ".json":
        try:
            parsed = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path} is not valid JSON: {error}.", CLASSES_HINT) from None
        lists = map(parsed.get, _LIST_KEYS) if isinstance(parsed, dict) else ()
        return next((each for each in lists if isinstance(each, dict | list)), parsed)
    lines = [line for line in text.split("\n") if line.strip(f" {_SEPARATORS}")]
    lines = [line for line in lines if not line.startswith(("```", "sep="))]
    is_table = path.suffix.lower() in (".csv", ".tsv")
    # pandas gives a column without a name the title 0.
    has_numerals = any(map(_ID.fullmatch, lines[1:]))
    if lines and re.fullmatch(
        r"[\t;|,]0" if has_numerals or not is_table else r"[\t;|,]?0", lines[0]
    ):
        del lines[0]
    if len(lines) < 2:
        names = lines[0].split(",") if lines else []
        is_header = is_table and any(_ID_TITLE.fullmatch(plain(name)) for name in names)
        return [] if is_header and any(_NAME_TITLE.fullmatch(plain(n)) for n in names) else names
    try:
        for separator in _SEPARATORS:
            if by_id := _by_id(_split(lines, separator), separator, path):
                return by_id
        return _without_ids(lines, path) if is_table else lines
    except csv.Error as error:
        raise InputError(f"{path} is no table that can be read: {error}.", CLASSES_HINT) from None


def _split(lines: Sequence[str], separator: str) -> list[list[str]]:
    """Return the cells of each line, without the empty ones at its end."""
    trimmed = (line.rstrip(f" {separator}") + "\n" for line in lines)
    rows = csv.reader(trimmed, delimiter=separator, skipinitialspace=True)
    return [[cell.strip() for cell in row] for row in rows]


def _by_id(rows: list[list[str]], separator: str, path: Path) -> dict[int, str] | None:
    """Return the names by id, or None unless the rows are a table with a column of ids."""
    has_id = [len(row) > 1 and any(map(_ID.fullmatch, row)) for row in rows]
    start = has_id.index(True) if any(has_id) else len(rows)
    header, body = rows[start - 1] if start else [], rows[start:]
    if start > _MOST_ROWS_ABOVE or len(body) < 2 or 2 * sum(has_id) < len(rows):
        return None
    titles = [plain(title) for title in header] if len(header) > 1 else []
    titled = [column for column, title in enumerate(titles) if _ID_TITLE.fullmatch(title)]
    # The id of a row whose name holds separators is still its first cell, or its last.
    places = [-1 if column == len(titles) - 1 else column for column in titled] + [0, -1, 1]
    numeric = [at for at in places if all(_ID.fullmatch(_cell(row, at)) for row in body)]
    if not numeric:
        if all(has_id[start:]) or not titled:
            return None
        raise InputError(
            f"'{separator.join(rows[has_id.index(False, start)])[:80]}' in {path} is not an id "
            "with a name.",
            "Fill in the value, or remove the row.",
        )
    at = next((at for at in numeric if min(float(row[at]) for row in body) <= 1), numeric[0])
    names: dict[int, str] = {}
    for row in body:
        number = int(float(row[at]))
        if number in names:
            raise InputError(f"{path} has the id {number} twice.", "Give each class its own id.")
        if len(titles) > 2:
            names[number] = _cell(row, _name_column(titles, at % len(titles), path))
        else:
            names[number] = ", ".join(filter(None, row[: at % len(row)] + row[at % len(row) + 1 :]))
    return names


def _cell(row: Sequence[str], column: int) -> str:
    return row[column] if column < len(row) else ""


def _name_column(titles: Sequence[str], ids: int | None, path: Path | str) -> int:
    """Return the column of names, in a table that has these titles and its ids in column `ids`."""
    others = [column for column, title in enumerate(titles) if title and column != ids]
    named = [column for column in others if _NAME_TITLE.fullmatch(titles[column])]
    exact = [column for column in named if titles[column] in ("name", "classname")]
    if len(candidates := exact or named or others) != 1:
        raise InputError(
            f"it is not plain which column of {path} has the names: {', '.join(titles)}.",
            "Call that column 'name'.",
        )
    return candidates[0]


def _without_ids(lines: Sequence[str], path: Path) -> list[str]:
    """Return the names in a CSV file without ids. Without a header, a row's cells are synonyms."""
    separator = next((each for each in _SEPARATORS if each in lines[0]), ",")
    header, *body = _split(lines, separator)
    titles = [plain(title) for title in header]
    is_numbered = all(row and _ID.fullmatch(row[0]) for row in body)
    has_id_title = is_numbered and _ID_TITLE.fullmatch(titles[0])
    has_header = has_id_title or any(map(_NAME_TITLE.fullmatch, titles))
    if has_header and len(titles) > 1:
        return [_cell(row, _name_column(titles, None, path)) for row in body]
    return [", ".join(row) for row in (body if has_header else [header, *body])]
