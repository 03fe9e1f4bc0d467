"""Taking paths out of the records of a format that could hold them."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from fuzzcore.corpus.schema.counters import Counters, SeedFlags
from fuzzcore.corpus.schema.findings import Dismissals, FindingRecord, Judgement, transformation_of
from fuzzcore.corpus.schema.header import (
    CLAIMS,
    COMPONENT,
    DISMISSALS,
    EXCEPTION,
    FINDING,
    FORMAT,
    HEADER,
    HISTORY,
    MARKS,
    RETIRED,
    SEED_TABLE,
    SPARE,
    SUMMARY,
    Count,
    Header,
    typed,
)
from fuzzcore.corpus.schema.history import History
from fuzzcore.corpus.schema.proofs import Claims
from fuzzcore.corpus.schema.seeds import StoredSeeds
from fuzzcore.corpus.storage.records import CorruptRecord, Record, expect, parsing
from fuzzcore.corpus.storage.snapshot import Changes, Snapshot
from fuzzcore.corpus.summary import claim_of
from fuzzcore.corpus.unresolved import doubts
from fuzzcore.errors import InputError
from fuzzcore.util.paths import short_names, stored_json, stored_spec, without_folders

_SPECS = ("mutator", "oracle", "coverage", "scheduler")
#: The keys under which a record has text that a model or a plugin wrote.
_TEXTS = ("claim", "limits", "text", "symptom", "steps")


def redacted(records: Snapshot, every_finding: bool = False) -> dict[str, Record]:
    """The records that change. A damaged one is left for `check` to report.

    A reader migrates at each look, so by default only the findings of exceptions are read.
    """
    kind = "" if every_finding else f"{EXCEPTION}/"
    keys = [HEADER, SEED_TABLE]
    keys += [*(SPARE + key for key in keys), SUMMARY, CLAIMS]
    for start in (COMPONENT, FINDING + kind, RETIRED + FINDING + kind):
        keys += records.keys(start)
    changes = {}
    for key in keys:
        try:
            record = records.get(key)
            with parsing(key):
                facts = _facts(key.removeprefix(SPARE), record.facts)
        except CorruptRecord:
            continue
        if facts != record.facts:
            changes[key] = replace(record, facts=facts)
    return changes | (_redacted_dismissals(records, changes) if every_finding else {})


def fully_redacted(records: Snapshot) -> Snapshot:
    """For whatever copies findings out of an old corpus, or migrates it for good."""
    if not records.changes:
        return records
    return replace(records, changes={**records.changes, **redacted(records, every_finding=True)})


def _redacted_dismissals(records: Snapshot, changes: dict[str, Record]) -> dict[str, Record]:
    """A dismissal names its example's steps, so it changes with them."""
    judged = records.read(DISMISSALS, Dismissals.from_record).judged
    for key in changes:
        if key.removeprefix(RETIRED).startswith(FINDING):
            old, new = (typed(FindingRecord, r.facts) for r in (records.get(key), changes[key]))
            if transformation_of(old) in (own := judged.get(old.key, {})):
                own[transformation_of(new)] = own.pop(transformation_of(old))
    return {DISMISSALS: Dismissals(judged).record()}


def _facts(key: str, facts: dict[str, Any]) -> dict[str, Any]:
    if key == SEED_TABLE:
        return facts | {"names": facts["names"] and short_names(facts["names"])}
    if key.startswith(COMPONENT):
        return facts | {"state": facts["state"] and stored_json(facts["state"])}
    if key == HEADER:
        specs = {kind: list(map(stored_spec, facts["settings"][kind])) for kind in _SPECS}
        facts = facts | {"settings": facts["settings"] | specs}
    return _texts(facts)


def _texts(facts: dict[str, Any]) -> dict[str, Any]:
    def changed(key: str, value: Any) -> Any:
        if isinstance(value, list):
            return [changed(key, item) for item in value]
        if isinstance(value, dict):
            return _texts(value)
        return without_folders(value) if key in _TEXTS and isinstance(value, str) else value

    return {key: changed(key, value) for key, value in facts.items()}


_OLD_EXCUSE = "unless it is as near to a seed of another class"


def from_format_1(records: Snapshot) -> Changes:
    changes: dict[str, Record] = {}
    steps = {
        HEADER: _header,
        DISMISSALS: _dismissals,
        MARKS: _marks,
        SUMMARY: _summary,
    }
    for key, step in steps.items():
        so_far = replace(records, changes={**records.changes, **changes})
        with suppress(CorruptRecord):
            changes[key] = records.read(key, lambda old: step(old, so_far))  # noqa: B023
    return changes | redacted(replace(records, changes={**records.changes, **changes}))


def _header(old: Record, records: Snapshot) -> Record:
    """`adjacency` excused all within the radius of another class, and did not say so."""
    settings, components = old.facts["settings"], old.facts["components"]
    specs = [_with_radius(spec) for spec in settings["oracle"]]
    return Record(
        old.facts
        | _task_and_input(old.facts)
        | {"settings": settings | {"oracle": specs}}
        | {"components": components | {"claim": _true_claim(components["claim"], specs)}}
    )


def _task_and_input(header: dict[str, Any]) -> dict[str, Any]:
    """Format 1 had two tasks, and told images from tables by their rank."""
    name, space, habits = header["settings"]["task"], header["space"], dict(header["habits"])
    state = {key: habits.pop(key) for key in ("classes", "cut", "are_whole")}
    task = {
        "name": name,
        "spec": f"fuzzcore/{name}",
        "answer_kind": {"classification": "class", "regression": "values"}[name],
        "state": state if name == "classification" else {},
    }
    kind = "image" if len(space["shape"]) == 3 else "table"
    return {"task": task, "habits": habits, "space": space | {"input": kind}}


def _with_radius(spec: str) -> str:
    name, _, options = spec.partition(":")
    if name != "fuzzcore/adjacency":
        return spec
    return f"{name}:within=radius" + (f",{options}" if options else "")


def _true_claim(claim: str, specs: list[str]) -> str:
    for spec in (spec.replace(" ", "") for spec in specs if spec.startswith("fuzzcore/adjacency:")):
        is_any = "reject=same" in spec or "reject=all" in spec
        whose = "another seed" if is_any else "a seed of another class"
        claim = claim.replace(_OLD_EXCUSE, f"unless it is within the radius of {whose}", 1)
    return claim


def _dismissals(old: Record, records: Snapshot) -> Record:
    """The example that was judged is not known, so the one that is stored stands in for it."""
    judged = {}
    for key, turns in typed(dict[str, Count], old.facts["turns"]).items():
        for start in (RETIRED + FINDING, FINDING):
            with suppress(CorruptRecord):
                entry = _entry(records, start + key)
                judged[key] = {transformation_of(entry): Judgement(turns, entry.distance)}
    return Dismissals(judged).record()


def _entry(records: Snapshot, key: str) -> FindingRecord:
    return records.read(key, lambda record: typed(FindingRecord, record.facts))


def _marks(old: Record, records: Snapshot) -> Record:
    """Attempts were not counted, so none is assumed. The history tells when seeds broke."""
    marks = replace(SeedFlags.empty(*old.arrays["tried"].shape), **old.arrays)
    history: dict[str, Any] = {}
    with suppress(CorruptRecord):
        history = records.read(HISTORY, History.from_record).columns
    # A new model or a salvage lowers the count, and only what came after that still holds.
    counts = np.minimum.accumulate(np.nan_to_num(history.get("seeds_broken", []))[::-1])[::-1]
    queries = np.append(np.nan_to_num(history.get("queries", [])), 2**60).clip(1)
    broken = np.flatnonzero(marks.broken.any(0))
    marks.broken_at[broken] = queries[np.searchsorted(counts, 1 + np.arange(len(broken)))]
    return marks.record()


def _summary(old: Record, records: Snapshot) -> Record:
    header = records.read(HEADER, Header.from_record)
    table, mutators = StoredSeeds.read(records, header).table, len(header.components.mutators)
    marks = records.read(MARKS, lambda r: SeedFlags.from_record(r, mutators, len(table)))
    dismissals = records.read(DISMISSALS, Dismissals.from_record)
    seeds = {key.split("/")[-2] for key in dismissals.judged}
    keys = [key for key in records.keys(FINDING) if key.split("/")[-2] in seeds] if seeds else []
    dismissed = dismissals.seeds(_entry(records, key) for key in keys)
    tally = replace(Counters.empty(mutators), queries=old.facts["queries"])
    tally.samples[0] = old.facts["samples"]
    claims = Claims.read(records, header, table)
    facts = {
        "claim": claim_of(header),
        "doubts": doubts(header, table, marks, tally, dismissals, dismissed, claims),
    }
    return Record(old.facts | facts, old.arrays)


#: By the format that each starts from: the records to replace, add or delete for the next.
#: Readers lay them over the file, which only a writer changes. The version is raised for them.
MIGRATIONS: dict[int, Callable[[Snapshot], Changes]] = {1: from_format_1}


def current(records: Snapshot) -> Snapshot:
    """The same corpus in today's format."""
    if HEADER not in records:
        raise CorruptRecord("it has no header, so it is empty or another program's")
    version = records.read(HEADER, _version)
    if version > FORMAT:
        raise InputError(
            f"{records.path} has format {version}, and this fuzzcore reads up to {FORMAT}.",
            "Upgrade fuzzcore.",
        )
    for old in range(version, FORMAT):
        records = replace(records, changes={**records.changes, **MIGRATIONS[old](records)})
        header = records.get(HEADER)
        header = replace(header, facts=header.facts | {"format": old + 1})
        records = replace(
            records, changes={**records.changes, HEADER: header, SPARE + HEADER: header}
        )
    return records


def _version(header: Record) -> int:
    expect(isinstance(version := header.facts["format"], int) and version >= 1)
    return int(version)
