"""The command that repeats a campaign. Files have their names, without their folders."""

import os
import shlex
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import jinja2

from fuzzcore.campaign.flag_groups import TEST_SET
from fuzzcore.corpus.reader import Corpus, FindingReader
from fuzzcore.corpus.schema.header import COMPONENT, SUMMARY, Header
from fuzzcore.corpus.schema.migrations import fully_redacted
from fuzzcore.corpus.schema.proofs import Claims, ProofSpec
from fuzzcore.corpus.state import State
from fuzzcore.corpus.storage.access import snapshot
from fuzzcore.corpus.summary import Summary
from fuzzcore.errors import escape_controls
from fuzzcore.report import format as words
from fuzzcore.report.html import gallery, sections
from fuzzcore.report.html import sections as plot
from fuzzcore.report.html.gallery import is_exact
from fuzzcore.util.files import atomic_write, require_replaceable, with_checksum
from fuzzcore.util.paths import shown_spec

_USUAL = {"findings_per_seed": 20, "black_box": False, "preset": "guided"}
_REPEATED = ("mutator", "oracle", "coverage", "scheduler")


def flags_of(header: Header, summary: Summary) -> list[tuple[str, str | None]]:
    """Each with its value, if it takes one."""
    settings: dict[str, Any] = {"weights": header.weights, **header.intake, **header.settings}
    settings |= {key: True for key in ("force", "bfloat16") if key in header.intake}
    # Only labels imply a task. Older corpora do not say whether the user named one.
    if header.labelled and settings["task"] == "classification" and "task" not in header.intake:
        settings["task"] = None
    for flag, models in header.others.items():
        settings[flag] = [
            model.name
            + "".join(f",{key}={_text(v, ':')}" for key, v in options.items() if v is not None)
            for model in models
            for options in [{"weights": model.weights, **model.options}]
        ]
    settings |= {"plugin": header.plugins, "coverage": settings["coverage"] or ["none"]}
    if all(scope.region != "ball" for scope in header.components.mutators.values()):
        settings["radius"] = None
    limits: dict[str, Any] = {name: limit for name, limit in summary.limits.items() if limit}
    searching = list(summary.mutators.values())[: header.components.searching]
    settings["mutator"] = settings["mutator"][: len(searching)]
    if summary.stopped not in limits or summary.stopped in ("time", "plateau"):
        limits = {"samples": max(1, sum(mutator["samples"] for mutator in searching))}
    flags: list[tuple[str, str | None]] = []
    for key, value in (settings | limits).items():
        if value is not None and key != "seeds" and value != _USUAL.get(key):
            for each in value if key in (*_REPEATED, *header.others, "plugin") else [value]:
                flags.append(
                    (f"--{key.replace('_', '-')}", None if each is True else _text(each, ","))
                )
    return flags


def command_for(header: Header, summary: Summary, claims: Mapping[str, ProofSpec]) -> str:
    """A line for the search, and one for each claim."""

    def line(command: str, flags: Iterable[tuple[str, str | None]]) -> str:
        start = ["fuzzcore", command, header.model, header.intake.get("seeds", "SEEDS")]
        return shlex.join([*start, "-o", "again", *(w for flag in flags for w in flag if w)])

    flags = flags_of(header, summary)
    lines = [line("run", flags)] if header.components.searching else []
    specs = dict(zip(header.components.mutators, header.settings["mutator"], strict=True))
    shared = [flag for flag in flags if flag[0][2:].replace("-", "_") in (*TEST_SET, "oracle")]
    for name, terms in claims.items():
        if terms.radius:
            lines.append(line("verify", [*shared, ("--radius", repr(terms.radius))]))
        else:
            against = [flag for flag in flags if flag[0] == "--against"]
            lines.append(line("sweep", [*shared, *against, ("--mutator", specs[name])]))
    return "\n".join(lines)


def _text(value: object, joint: str) -> str:
    if isinstance(value, list):
        return joint.join(_text(each, joint) for each in value)
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)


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
        values = _values(FindingReader(fully_redacted(records)), history)
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("fuzzcore.report", "html"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: escape_controls(value) if type(value) is str else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"n": "{:,}".format, "short": plot.short}
    page = environment.get_template("page.html").render(values, words=words, plot=plot, state=state)
    with atomic_write(path) as stream:
        return stream.write(with_checksum(page.encode()))


def _values(listed: FindingReader, history: dict[str, Any]) -> dict[str, Any]:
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
        "is_exact": is_exact(header.space["shape"]),
        "charts": sections.charts(summary, closest, history),
        "layers": layers,
        "omissions": sections.omissions(listed, summary),
        "flags": flags_of(header, summary),
        "command": command_for(header, summary, {n: c.terms for n, c in claims.items()}),
    }
