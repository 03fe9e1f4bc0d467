"""Putting the page together."""

import os
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

import jinja2

from fuzzcore.corpus.access import snapshot
from fuzzcore.corpus.claims import Claims
from fuzzcore.corpus.contents import State
from fuzzcore.corpus.listing import Listing
from fuzzcore.corpus.reader import Corpus
from fuzzcore.corpus.redaction import fully_redacted
from fuzzcore.corpus.schema import COMPONENT, SUMMARY
from fuzzcore.corpus.summary import Summary
from fuzzcore.errors import harmless
from fuzzcore.files import replacing, require_replaceable, with_checksum
from fuzzcore.paths import shown_spec
from fuzzcore.report import words
from fuzzcore.report.page import charts, command, gallery, pictures, sections

_START = b"<!DOCTYPE html>\n<!-- fuzzcore report -->"
_SPECS = ("mutator", "oracle", "coverage", "scheduler")


def write_report(
    corpus: str | os.PathLike[str], file: str | os.PathLike[str] = "report.html"
) -> int:
    """Write the page, and return its size in bytes. Only an unedited report is replaced."""
    opened, path = Corpus(corpus), Path(file).expanduser()
    require_replaceable(path, _START, "report")
    state, history = words.state(opened.summary()), opened.history()
    with snapshot(opened.path) as records:
        values = _values(Listing(fully_redacted(records)), history)
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("fuzzcore.report", "page"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: harmless(value) if type(value) is str else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"n": "{:,}".format, "short": charts.short}
    page = environment.get_template("page.html").render(
        values, words=words, plot=charts, state=state
    )
    with replacing(path) as stream:
        return stream.write(with_checksum(page.encode()))


def _values(listed: Listing, history: dict[str, Any]) -> dict[str, Any]:
    header, summary = listed.header, listed.records.read(SUMMARY, Summary.from_record)
    entries = [entry for entry in listed.entries if entry not in listed.dismissals]
    closest, cards = sections.closest_by_region(entries), gallery.cards(listed)
    claims = Claims.read(listed.records, header, listed.table).all
    layers = {
        name: listed.records.read(f"{COMPONENT}tracker/{name}", State.from_record).layers or {}
        for name in header.components.trackers
    }
    specs = {kind: list(map(shown_spec, header.settings[kind])) for kind in _SPECS}
    header = replace(header, settings=header.settings | specs)
    return {
        "s": summary,
        "header": header,
        "answer": sections.answer(summary, closest),
        "claims": listed.claims(),
        "could_be_closer": any(not entry.minimized for entry in entries),
        "heat_map": sections.heat_map(listed, summary),
        "errors": sections.errors(listed, entries),
        "features": sections.changed_features(listed, entries),
        "cards": cards,
        "kinds": sorted(Counter(card.kind for card in cards).items()),
        "mutators": sorted(Counter(card.finding.mutator for card in cards).items()),
        "is_exact": pictures.is_exact(header.space["shape"]),
        "charts": sections.charts(summary, closest, history),
        "layers": layers,
        "omissions": sections.omissions(listed, summary),
        "flags": command.flags_of(header, summary),
        "command": command.command_for(header, summary, {n: c.terms for n, c in claims.items()}),
    }
