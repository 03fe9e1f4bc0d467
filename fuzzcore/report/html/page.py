"""Writing the report from its template, with the command that repeats the campaign."""

import os
import shlex
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import jinja2

from fuzzcore.corpus.reader import Corpus, FindingReader
from fuzzcore.corpus.schema.counters import LIMITS
from fuzzcore.corpus.schema.header import COMPONENT, SUMMARY, Header, OtherModel
from fuzzcore.corpus.schema.migrations import fully_redacted
from fuzzcore.corpus.schema.proofs import ProofSpec, StoredProofs
from fuzzcore.corpus.state import ComponentState
from fuzzcore.corpus.storage.access import snapshot
from fuzzcore.corpus.summary import Summary
from fuzzcore.errors import escape_controls
from fuzzcore.report.conditions import (
    estimate_text,
    interval_text,
    metric_name,
    no_slice_text,
    slice_name,
)
from fuzzcore.report.format import (
    STATES,
    covered,
    duration,
    percent,
    proof_counts,
    ranges,
    share_covered,
    success_rate,
)
from fuzzcore.report.html import conditions, gallery, sections, triggers
from fuzzcore.settings.declarations import KINDS, SETTINGS, Trait, flag_name, settings_of
from fuzzcore.triage.differences import short_spec
from fuzzcore.util.files import atomic_write, require_replaceable, with_checksum
from fuzzcore.util.parsing import score_text
from fuzzcore.util.paths import shown_spec

#: The first bytes of every report.
_SIGNATURE = b"<!DOCTYPE html>\n<!-- fuzzcore report -->"
_FILTERS = {
    "commas": "{:,}".format,
    "covered": covered,
    "duration": duration,
    "estimate_text": estimate_text,
    "interval_text": interval_text,
    "legend_of": gallery.legend_of,
    "metric_name": metric_name,
    "no_slice_text": no_slice_text,
    "percent": percent,
    "proof_counts": proof_counts,
    "ranges": ranges,
    "score_text": score_text,
    "slice_name": slice_name,
    "share_covered": share_covered,
    "short": sections.short_number,
    "success_rate": success_rate,
}

#: A flag with its value, or with None if it takes no value.
Flag = tuple[str, str | None]


def write_report(
    corpus: str | os.PathLike[str], file: str | os.PathLike[str] = "report.html"
) -> int:
    """Write a campaign's report as one HTML page that works offline.

    The report needs neither the model nor any plugin, and the campaign may still be running.

    Args:
        corpus: The campaign's folder, or a pack.
        file: The page to write. An earlier report is replaced, unless it was edited.

    Returns:
        The size of the page in bytes.

    Raises:
        InputError: If the corpus cannot be read, or if `file` exists and is not an unedited report.
        RunError: If the page cannot be written.
    """
    campaign, path = Corpus(corpus), Path(file).expanduser()
    require_replaceable(path, _SIGNATURE, "report")
    state, history = STATES[campaign.summary().stopped], campaign.history()
    with snapshot(campaign.path) as records:
        values = _template_values(FindingReader(fully_redacted(records)), history)
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("fuzzcore.report", "html"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        # A macro returns a subclass of str that holds markup, whose line breaks must stay.
        finalize=lambda value: escape_controls(value) if type(value) is str else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= _FILTERS
    page = environment.get_template("page.html").render(values, state=state)
    with atomic_write(path) as stream:
        return stream.write(with_checksum(page.encode()))


def _template_values(reader: FindingReader, history: dict[str, Any]) -> dict[str, Any]:
    """Return everything that page.html shows, read from one snapshot of the corpus."""
    summary = reader.records.read(SUMMARY, Summary.from_record)
    specs = {key: list(map(shown_spec, reader.header.settings[key])) for key in KINDS}
    header = replace(reader.header, settings=reader.header.settings | specs)
    not_dismissed = [record for record in reader.findings if record not in reader.dismissals]
    distances, cards = sections.distances_by_region(reader), gallery.make_cards(reader)
    proofs = StoredProofs.read(reader.records, header, reader.table).all
    layers = {
        name: reader.records.read(f"{COMPONENT}tracker/{name}", ComponentState.from_record).layers
        or {}
        for name in header.components.trackers
    }
    values: dict[str, Any] = {
        "summary": summary,
        "conditions": None,
        "headline": sections.headline(summary),
        "overview": sections.overview(summary, distances),
        "could_be_closer": any(not record.minimized for record in not_dismissed),
        "has_search": bool(header.components.searching),
        "claims": reader.claims(),
        "heat_map": sections.heat_map(reader, summary),
        "kind_map": sections.kind_map(reader, not_dismissed),
        "errors": sections.error_rows(reader, not_dismissed),
        "features": sections.changed_features(reader, not_dismissed),
        "triggers": triggers.trigger_groups(reader, not_dismissed),
        "cards": cards,
        "card_triggers": sorted(Counter(filter(None, (c.finding.trigger for c in cards))).items()),
        "titles": sorted(Counter(card.title for card in cards).items()),
        "mutators": sorted(Counter(card.finding.mutator for card in cards).items()),
        "input_kind": header.input_kind,
        "is_exact": header.input_kind == "image" and gallery.has_exact_pictures(header),
        "charts": sections.charts(summary, distances, history),
        "layers": layers,
        "omissions": sections.omissions(reader, summary),
        "versions": header.versions,
        "changes": summary.changes,
        "flags": _run_flags(header, summary),
        "command": repro_command(
            header, summary, {name: c.proof_spec for name, c in proofs.items()}
        ),
    }
    if result := reader.conditions():
        flags = _condition_flags(header, summary, list(reader.table.groups))
        values |= {
            "conditions": result.as_dict(),
            "headline": conditions.headline(result),
            "curves": conditions.curves(result),
            "group_maps": conditions.group_maps(reader, result),
            "mildest": conditions.mildest_failures(reader, not_dismissed),
            "flags": flags,
            "command": _command_line(header, "conditions", flags),
        }
    return values


def _command_line(header: Header, command: str, flags: Iterable[Flag]) -> str:
    start = ["fuzzcore", command, header.model, header.seed_arguments.get("seeds", "SEEDS")]
    words = [word for flag in flags for word in flag if word]
    return shlex.join([*start, "-o", "again", *words])


def _condition_flags(header: Header, summary: Summary, columns: Iterable[str]) -> list[Flag]:
    """Return the flags with which `fuzzcore conditions` repeats its measurement."""
    taken = set(map(flag_name, set(settings_of("conditions")).difference(LIMITS)))
    return [
        *(flag for flag in _run_flags(header, summary) if flag[0] in taken),
        *_flags_for("mutator", header.settings["mutator"]),
        ("--levels", str(header.levels)),
        *(("--by", column) for column in columns),
    ]


def repro_command(header: Header, summary: Summary, proofs: Mapping[str, ProofSpec]) -> str:
    """Return the commands that repeat a campaign: a line for the search, and one for each proof.

    Files appear by their names alone, because a corpus stores no folders.
    """
    line, flags = partial(_command_line, header), _run_flags(header, summary)
    lines = [line("run", flags)] if header.components.searching else []
    of_proofs = set(settings_of("sweep")).intersection(settings_of("verify")).difference(LIMITS)
    shared = [flag for flag in flags if flag[0] in map(flag_name, of_proofs)]
    against = [flag for flag in flags if flag[0] == "--against"]
    for name, proof in proofs.items():
        if proof.radius:
            lines.append(line("verify", [*shared, ("--radius", repr(proof.radius))]))
        else:
            lines.append(
                line(
                    "sweep",
                    [*shared, *against, ("--mutator", header.specs_by_name("mutator")[name])],
                )
            )
    return "\n".join(lines)


def _run_flags(header: Header, summary: Summary) -> list[Flag]:
    """Return the flags with which `fuzzcore run` repeats the campaign's search."""
    settings: dict[str, Any] = {
        "weights": header.weights,
        **header.seed_arguments,
        **header.settings,
    }
    settings |= {key: list(map(_model_spec, models)) for key, models in header.extra_models.items()}
    settings |= {
        "task": _task_flag(header),
        "plugin": header.plugins,
        "coverage": settings["coverage"] or ["none"],
        # The mutators after the search's belong to proofs, which get commands of their own.
        "mutator": settings["mutator"][: header.components.searching],
    }
    if all(mutator.region != "ball" for mutator in header.components.mutators.values()):
        settings["radius"] = None
    settings |= _repeatable_limits(header, summary)
    return [flag for key in settings if key in SETTINGS for flag in _flags_for(key, settings[key])]


def _flags_for(key: str, value: Any) -> list[Flag]:
    """Return the flags that give the setting `key` this value.

    There are none for None, for a switch that is off, for a setting that has no flag, or for the
    default of a setting with `OMITTED_IF_DEFAULT`.
    """
    declared = SETTINGS[key]
    is_implied = Trait.OMITTED_IF_DEFAULT in declared.traits and value == declared.default
    if value is None or is_implied or declared.flag is None:
        return []
    if not declared.flag.metavar:  # A switch is stored as a boolean, or as "" if it was typed.
        return [] if value is False else [(flag_name(key), None)]
    # A flag such as --layers GLOB,... takes all of its items at once.
    is_repeated = declared.flag.is_repeatable and "," not in declared.flag.metavar
    return [(flag_name(key), _text(item)) for item in (value if is_repeated else [value])]


def _task_flag(header: Header) -> str | None:
    """Return the value of --task, or None if the labels imply the task."""
    if "task" in header.seed_arguments:
        return header.seed_arguments["task"]
    # Older corpora do not record whether the user named the task. Only labelled classes are sure
    # to give the same task again without the flag.
    return None if header.labelled and header.task.has_classes else short_spec(header.task.spec)


def _repeatable_limits(header: Header, summary: Summary) -> dict[str, float]:
    """Return limits that stop a new run at the sample where this campaign stopped.

    They are the campaign's own if it stopped at its limit on samples or queries. Any other stop
    would not repeat, so the search's number of samples becomes the limit.
    """
    limits = {name: limit for name, limit in summary.limits.items() if limit}
    if summary.stopped in limits and summary.stopped not in ("time", "plateau"):
        return limits
    searching = list(summary.mutators.values())[: header.components.searching]
    return {"samples": max(1, sum(counts["samples"] for counts in searching))}


def _model_spec(model: OtherModel) -> str:
    """Return a model as --against and --surrogate take it, such as "b.onnx,mean=0.5:0.4:0.4"."""
    options = {"weights": model.weights, **model.options}
    texts = (f"{key}={_text(value, ':')}" for key, value in options.items() if value is not None)
    return ",".join([model.name, *texts])


def _text(value: object, separator: str = ",") -> str:
    """Return a setting's value as a user would type it."""
    if isinstance(value, list):
        return separator.join(_text(item, separator) for item in value)
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)
