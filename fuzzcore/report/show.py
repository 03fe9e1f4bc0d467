"""The `show` command: one finding, with its seed, its mutant and their difference."""

import os
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from rich.console import Console, ConsoleOptions, RenderResult
from rich.table import Column, Table
from rich.text import Text

from fuzzcore.corpus.overlays.words import box_text
from fuzzcore.corpus.reader import FindingReader, open_findings
from fuzzcore.corpus.schema.findings import (
    UNCOUNTED_BECAUSE,
    Finding,
    FindingRecord,
    with_explanation,
)
from fuzzcore.corpus.schema.header import Header
from fuzzcore.errors import InputError
from fuzzcore.report.drawing import draw_images, draw_signals
from fuzzcore.report.format import first_few, number, printable
from fuzzcore.report.html.gallery import Card, feature_at, new_card
from fuzzcore.report.terminal import PlainConsole, plain_table
from fuzzcore.triage.listing import Listing
from fuzzcore.util.result import Result

_MOST_IDS_IN_HINT = 5
#: What a person is told about a finding that is not the current model's, by its `status`.
_STATUSES = {
    "fixed": "fixed: the current model gets it right. The mutant's answer is an earlier model's",
    "moot": "of an earlier model, and neither a finding now nor shown to be fixed",
}


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ShownFinding(Finding, Result):
    """The result of `fuzzcore.show`, which describes its attributes. Printing it draws it."""

    status: str
    changed: int
    largest_change: float
    changes: list[dict[str, Any]] | None
    #: The finding as `findings` lists it.
    _listed: dict[str, Any]
    _card: Card
    _header: Header

    def as_dict(self) -> dict[str, Any]:
        """Return the result as the command prints it with `--json`."""
        return self._listed | {
            "status": self.status,
            "changed": self.changed,
            "largest_change": self.largest_change,
            "changes": self.changes,
            "seed": self.seed.tolist(),
            "input": self.input.tolist(),
        }

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        def cell(text: str, style: str = "") -> Text:
            return Text(printable(text, options.encoding), style)

        yield cell(f"{self.id}: {self.symptom}", "bold")
        facts = Table.grid(
            Column(style="dim", no_wrap=True), Column(overflow="fold"), padding=(0, 2)
        )
        for name, value in self._facts():
            facts.add_row(name, cell(value))
        yield facts
        seed, mutant = self.seed.astype(float), self.input.astype(float)
        if self._header.input_kind == "image":
            yield from draw_images(seed, mutant, console, self._card.scene)
        elif self.changes is None:
            yield from draw_signals(seed, mutant, console)
        elif self.changes:
            table = plain_table(*(Column(n, overflow="fold") for n in ("column", "seed", "mutant")))
            for change in self.changes:
                feature = feature_at(self._header, change["column"])
                values = (feature.text(x.item(change["column"])) for x in (self.seed, self.input))
                table.add_row(cell(feature.name), *map(cell, values))
            yield Text()
            yield table

    def _facts(self) -> Iterator[tuple[str, str]]:
        """Yield the name and the text of each line above the pictures."""
        if self.status != "current":
            yield "status", _STATUSES.get(self.status, self.status)
        if self.uncounted:
            yield "status", f"does not count: {UNCOUNTED_BECAUSE[self.uncounted]}"
        if self.dismissed:
            yield "status", "dismissed"
        card, row = self._card, str(self.seed_index)
        seed = f"row {row}" if self.seed_name == row else f"{self.seed_name} (row {row})"
        if self.kind:
            yield "kind", card.title if card.title.startswith(self.kind) else self.kind
        if self.box:
            yield "box", f"{box_text(self.box)} (x1, y1, x2, y2 in the mutant)"
        yield "seed", f"{seed}: {card.before}" if card.before else seed
        if card.after:
            yield "mutant", card.after
        yield from (("", remark) for remark in card.remarks if remark != self.symptom)
        steps = "" if self.steps in ("", self.mutator) else f": {self.steps}"
        yield "mutator", self.mutator + steps
        yield "oracle", self.oracle + (f", with the trigger {self.trigger}" if self.trigger else "")
        change = f"{number(self.distance)} in {self._header.settings['norm'].capitalize()}"
        change += f", {self.changed:,} of {self.input.size:,} "
        if self.changes is not None:
            change += "columns changed"
        elif self._header.space.get("levels") == 255:
            change += f"values changed by up to {255 * self.largest_change:.0f}/255"
        else:
            change += f"values changed by up to {number(self.largest_change)}"
        yield "distance", change

    def __repr__(self) -> str:
        """Return the drawing, as suits standard output."""
        console = PlainConsole(highlight=False, markup=False, emoji=False, force_jupyter=False)
        with console.capture() as capture:
            console.print(self)
        return capture.get().rstrip("\n")


def show(corpus: str | os.PathLike[str], finding: str) -> ShownFinding:
    """Read one finding for display. `print` the result to draw it, as the command does.

    This needs neither the model nor torch, and works while the campaign runs.

    Args:
        corpus: The campaign's folder, or a pack.
        finding: The finding's id, or a start of it that no other id has. The finding may be
            dismissed, or belong to an earlier model.

    Returns:
        A `Finding` that also has `as_dict()` and four more attributes. `status` is "current" or,
        for a finding of an earlier model, "fixed" or "moot". `changed` counts the values that
        differ from the seed's, and `largest_change` is the largest absolute difference. For a row
        of a table, `changes` has the `column`, `name`, `old` value and `new` value of each changed
        feature, and otherwise it is None.

    Raises:
        InputError: If the corpus cannot be read, or if the id fits no finding or several.
    """
    path = Path(corpus).expanduser()
    with open_findings(path, with_totals=False) as reader:
        record = _find(reader, finding.strip().lower(), path)
        card = new_card(reader, record)
    (listed,) = Listing(reader, [record], 1).as_json([record])
    found = card.finding
    change = found.input.astype(float) - found.seed
    shown = ShownFinding(
        **vars(found) | {key: listed[key] for key in ("symptom", "steps")},
        status=record.retired_as or "current",
        changed=int(np.count_nonzero(change)),
        largest_change=float(np.abs(change).max()),
        changes=_changes(found, reader.header) if reader.header.input_kind == "table" else None,
        _listed=listed,
        _card=card,
        _header=reader.header,
    )
    return with_explanation(shown, record.explanation, reader.class_names or ())


def _find(reader: FindingReader, start: str, path: Path) -> FindingRecord:
    """Return the one finding whose id begins with `start`, or raise InputError."""
    matches = reader.starting_with(start) if start else []
    if not matches:
        raise InputError(
            f"{path} has no finding '{start}'.",
            f"List the ids with `fuzzcore findings {shlex.quote(str(path))}`.",
        )
    if len(matches) > 1:
        ids = [match.id for match in matches[: _MOST_IDS_IN_HINT + 1]]
        raise InputError(
            f"the ids of {len(matches):,} findings start with '{start}'.",
            f"Write more of the id: {first_few(ids, _MOST_IDS_IN_HINT, '...')}",
        )
    return matches[0]


def _changes(finding: Finding, header: Header) -> list[dict[str, Any]]:
    """Return each changed feature of a row. A value is a category's name, or else a number."""
    changes = []
    for column in np.flatnonzero(finding.input != finding.seed).tolist():
        feature = feature_at(header, column)
        has_names = feature.values and feature.kind != "real"
        texts = (feature.text(row.item(column)) for row in (finding.seed, finding.input))
        old, new = (text if has_names else float(text) for text in texts)
        changes.append({"column": column, "name": feature.name, "old": old, "new": new})
    return changes
