"""Printing the list of `findings`, as a table or as JSON.

There may be 100,000 rows, for which rich's tables and the standard `json` would take seconds.
"""

import codecs
import heapq
import json
import shlex
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from operator import attrgetter
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from rich.cells import cell_len, set_cell_size
from rich.console import Console

from fuzzcore.corpus.schema.findings import ID_LENGTH, FindingRecord
from fuzzcore.report.dashboard import print_line
from fuzzcore.report.format import counted, first_few, number, printable
from fuzzcore.triage.listing import Listing

#: Output is made and written in parts of this many findings, so that little memory is needed.
_PART = 1000
#: Lines for the table's header, the lines below the table, a note and the prompt.
_OTHER_LINES, _LEAST_ROWS = 6, 5
#: A terminal cuts a longer cell. In a pipe it stays whole, but does not widen its column.
_MOST_WIDTH, _LEAST_WIDTH = 40, 9
_GAP, _MOST_VALUES = "  ", 2


def _escape_as_json(error: Any) -> tuple[str, int]:
    return json.dumps(error.object[error.start : error.end])[1:-1], error.end


codecs.register_error("fuzzcore.json", _escape_as_json)


def print_findings_json(listing: Listing, console: Console) -> None:
    """Print every finding in one JSON object, which is ASCII like that of the other commands."""

    def texts() -> Iterator[str]:
        yield '{"findings":['
        for start in range(0, len(listing.findings), _PART):
            items = listing.as_json(listing.findings[start : start + _PART])
            try:
                text = msgspec.json.encode(items).decode()
            except UnicodeEncodeError:  # A file's name may hold bytes that are not Unicode.
                text = json.dumps(items)
            if not text.isascii():
                text = text.encode("ascii", "fuzzcore.json").decode()
            yield f",{text[1:-1]}" if start else text[1:-1]
        yield "]}\n"

    _write(texts(), console)


def print_findings(listing: Listing, console: Console, corpus: Path, may_cut: bool) -> None:
    """Print a line for each finding, the closest first.

    If `may_cut`, a terminal gets only as many lines as fit on its screen.
    """
    findings = listing.findings
    if not findings:
        left_out = f" All {listing.total:,} are left out by the filters." if listing.total else ""
        print_line(console, f"No findings.{left_out}")
        return
    if console.is_terminal and may_cut:
        rows = max(_LEAST_ROWS, console.height - _OTHER_LINES)
        findings = heapq.nsmallest(rows, findings, key=attrgetter("distance"))
    # The lines are sorted last, since going through the findings out of order takes twice as long.
    ids = [finding.id for finding in findings]
    header, *lines = _lines(ids, _columns(listing, findings, console.encoding), console)
    order = np.argsort([finding.distance for finding in findings], kind="stable").tolist()
    print_line(console, header, "dim")
    parts = (order[start : start + _PART] for start in range(0, len(order), _PART))
    _write(("\n".join(map(lines.__getitem__, part)) + "\n" for part in parts), console)
    if console.is_terminal:
        if len(findings) < len(listing.findings):
            shown = f"The {len(findings):,} closest of {counted(len(listing.findings), 'finding')}."
            print_line(console, f"{shown} For more, add --closest N or | less.", "dim")
        command = f"fuzzcore show {shlex.quote(str(corpus))} {ids[order[0]]}"
        print_line(console, f"To see one: {command}", "dim")


def _write(texts: Iterable[str], console: Console) -> None:
    """Write texts as they are, and stop quietly if the reader of a pipe has gone."""
    try:
        for text in texts:
            console.file.write(text)
        console.file.flush()
    except BrokenPipeError:
        console.on_broken_pipe()


def _columns(
    listing: Listing, findings: Sequence[FindingRecord], encoding: str
) -> dict[str, list[str]]:
    """Return the text of each cell, by the heading of its column. The ids are not among them."""
    reader = listing.reader

    def texts(values: Iterable[Hashable], as_text: Callable[[Any], str] = str) -> list[str]:
        # Most values repeat, so each distinct one is formatted only once.
        values = list(values)
        known = {value: printable(as_text(value), encoding) for value in set(values)}
        return list(map(known.__getitem__, values))

    def values_of(name: str) -> Iterator[Any]:
        return map(attrgetter(name), findings)

    columns = {
        "distance": list(map(number, values_of("distance"))),
        "seed": texts(values_of("seed"), listing.seed_names.__getitem__),
    }
    for name in ("label", "predicted"):
        if reader.header.task.has_classes:
            columns[name] = texts(values_of(name), reader.class_name)
        elif reader.header.task.has_values:
            columns[name] = list(map(_values_text, values_of(name)))
    columns["mutator"] = texts(values_of("mutator"))
    if any(values_of("trigger")):
        columns["trigger"] = texts(values_of("trigger"), lambda trigger: trigger or "-")
    if reader.dismissals.judged:
        marks = ["yes" if finding in reader.dismissals else "no" for finding in findings]
        if "yes" in marks:
            columns["dismissed"] = marks
    columns["symptom"] = texts(values_of("symptom"), listing.shared_text)
    return columns


def _values_text(values: list[float | str]) -> str:
    texts = [f"{float(value):.4g}" for value in values[: _MOST_VALUES + 1]]
    return first_few(texts, _MOST_VALUES, "...")


def _lines(ids: list[str], columns: dict[str, list[str]], console: Console) -> list[str]:
    """Return the header and the rows, with the columns lined up and fitted to a terminal."""
    distinct = {name: {name, *texts} for name, texts in columns.items()}
    widths = {name: min(_MOST_WIDTH, max(map(cell_len, distinct[name]))) for name in columns}
    widths["symptom"] = max(map(cell_len, distinct["symptom"]))
    if console.is_terminal:
        _narrow(widths, console.width - ID_LENGTH)
    cells: list[Iterable[str]] = [["id".ljust(ID_LENGTH), *ids]]
    for name, width in widths.items():
        fitted = {text: text for text in distinct[name]}
        if console.is_terminal:
            fitted = {text: _cut(text, width) for text in fitted}
        if name != "symptom":  # The last column needs no padding.
            fitted = {text: cut + " " * (width - cell_len(cut)) for text, cut in fitted.items()}
        cells.append(map(fitted.__getitem__, [name, *columns[name]]))
    return list(map(_GAP.join, zip(*cells, strict=True)))


def _narrow(widths: dict[str, int], most: int) -> None:
    """Narrow the widest columns until they and their gaps fit into `most` characters."""
    while sum(widths.values()) + len(_GAP) * len(widths) > most:
        widest = max(widths, key=widths.__getitem__)
        if widths[widest] <= _LEAST_WIDTH:
            return
        widths[widest] -= 1


def _cut(text: str, width: int) -> str:
    return text if cell_len(text) <= width else set_cell_size(text, width - 2) + ".."
