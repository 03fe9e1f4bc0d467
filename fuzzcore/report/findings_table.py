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
from typing import Any, NamedTuple

import msgspec
import numpy as np
from rich.cells import cell_len, set_cell_size
from rich.console import Console

from fuzzcore.corpus.schema.findings import ID_LENGTH, FindingRecord
from fuzzcore.report.format import counted, first_few, printable
from fuzzcore.report.terminal import print_line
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
    header, *lines = _lines(ids, _columns(listing, findings), console)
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


class _Column(NamedTuple):
    """A column of the table. Most values repeat, so each distinct one is formatted only once."""

    values: list[Hashable]
    as_text: Callable[[Any], str] = str


def _columns(listing: Listing, findings: Sequence[FindingRecord]) -> dict[str, _Column]:
    """Return the columns after the ids, by their headings."""
    reader = listing.reader

    def values_of(name: str) -> list[Any]:
        return list(map(attrgetter(name), findings))

    columns = {
        "distance": _Column(
            [f"{each:.4g}" if each < 1000 else f"{each:.0f}" for each in values_of("distance")]
        ),
        "seed": _Column(values_of("seed"), listing.seed_names.__getitem__),
    }
    for name in ("label", "predicted"):
        if reader.header.task.has_classes:
            columns[name] = _Column(values_of(name), reader.class_name)
        elif reader.header.task.has_values:
            columns[name] = _Column(list(map(tuple, values_of(name))), _values_text)
    if any(kinds := values_of("kind")):
        columns["kind"] = _Column(kinds, lambda kind: kind or "-")
        subjects: list[Hashable] = [e.subject if e else None for e in values_of("explanation")]
        if any(subject is not None for subject in subjects):
            # None stands for the heading, so a finding without a class gets "".
            subjects = ["" if subject is None else subject for subject in subjects]
            columns["class"] = _Column(subjects, lambda n: "-" if n == "" else reader.class_name(n))
    columns["mutator"] = _Column(values_of("mutator"))
    if any(triggers := values_of("trigger")):
        columns["trigger"] = _Column(triggers, lambda trigger: trigger or "-")
    if listing.may_have_dismissed:
        marks: list[Hashable] = ["yes" if each in reader.dismissals else "no" for each in findings]
        columns["dismissed"] = _Column(marks)
    if findings[0].uncounted:  # Such findings are never listed with others.
        columns["reason"] = _Column(values_of("uncounted"))
    columns["symptom"] = _Column(values_of("symptom"), listing.shared_text)
    return columns


def _values_text(values: Sequence[float | str]) -> str:
    texts = [f"{float(value):.4g}" for value in values[: _MOST_VALUES + 1]]
    return first_few(texts, _MOST_VALUES, "...")


def _lines(ids: list[str], columns: dict[str, _Column], console: Console) -> list[str]:
    """Return the header and the rows, with the columns lined up and fitted to a terminal."""
    encoding, is_terminal = console.encoding, console.is_terminal
    texts = {
        name: {value: printable(as_text(value), encoding) for value in set(values)} | {None: name}
        for name, (values, as_text) in columns.items()
    }
    widths = {name: min(_MOST_WIDTH, max(map(_width, texts[name].values()))) for name in columns}
    widths["symptom"] = max(map(_width, texts["symptom"].values()))
    if is_terminal:
        _narrow(widths, console.width - ID_LENGTH)
    cells: list[Iterable[str]] = [["id".ljust(ID_LENGTH), *ids]]
    for name, width in widths.items():
        fitted = texts[name]
        if is_terminal:
            fitted = {value: _cut(text, width) for value, text in fitted.items()}
        if name != "symptom":  # The last column needs no padding.
            fitted = {value: text + " " * (width - _width(text)) for value, text in fitted.items()}
        # None stands for the heading.
        cells.append(map(fitted.__getitem__, [None, *columns[name].values]))
    return list(map(_GAP.join, zip(*cells, strict=True)))


def _width(text: str) -> int:
    return len(text) if text.isascii() else cell_len(text)


def _narrow(widths: dict[str, int], most: int) -> None:
    """Narrow the widest columns until they and their gaps fit into `most` characters."""
    while sum(widths.values()) + len(_GAP) * len(widths) > most:
        widest = max(widths, key=widths.__getitem__)
        if widths[widest] <= _LEAST_WIDTH:
            return
        widths[widest] -= 1


def _cut(text: str, width: int) -> str:
    return text if cell_len(text) <= width else set_cell_size(text, width - 2) + ".."
