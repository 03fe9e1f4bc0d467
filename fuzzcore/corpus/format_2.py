"""The migration from format 1.

A record that is damaged is left as it is, for whoever needs it to report, or for a salvage.
"""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from fuzzcore.corpus import schema
from fuzzcore.corpus.claims import Claims
from fuzzcore.corpus.dismissals import Dismissals, Judgement, transformation_of
from fuzzcore.corpus.doubts import doubts
from fuzzcore.corpus.findings import Entry
from fuzzcore.corpus.history import History
from fuzzcore.corpus.records import Flaw, Record
from fuzzcore.corpus.redaction import redacted
from fuzzcore.corpus.schema import FINDING, RETIRED, Count, Header, typed
from fuzzcore.corpus.seeds import StoredSeeds
from fuzzcore.corpus.snapshot import Changes, Snapshot
from fuzzcore.corpus.tally import Marks, Tally
from fuzzcore.corpus.totals import claim_of

_OLD_EXCUSE = "unless it is as near to a seed of another class"


def from_format_1(records: Snapshot) -> Changes:
    changes: dict[str, Record] = {}
    steps = {
        schema.HEADER: _header,
        schema.DISMISSALS: _dismissals,
        schema.MARKS: _marks,
        schema.SUMMARY: _summary,
    }
    for key, step in steps.items():
        so_far = replace(records, changes={**records.changes, **changes})
        with suppress(Flaw):
            changes[key] = records.read(key, lambda old: step(old, so_far))  # noqa: B023
    return changes | redacted(replace(records, changes={**records.changes, **changes}))


def _header(old: Record, records: Snapshot) -> Record:
    """`adjacency` excused all within the radius of another class, and did not say so."""
    settings, components = old.facts["settings"], old.facts["components"]
    specs = [_with_radius(spec) for spec in settings["oracle"]]
    return Record(
        old.facts
        | {"settings": settings | {"oracle": specs}}
        | {"components": components | {"claim": _true_claim(components["claim"], specs)}}
    )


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
            with suppress(Flaw):
                entry = _entry(records, start + key)
                judged[key] = {transformation_of(entry): Judgement(turns, entry.distance)}
    return Dismissals(judged).record()


def _entry(records: Snapshot, key: str) -> Entry:
    return records.read(key, lambda record: typed(Entry, record.facts))


def _marks(old: Record, records: Snapshot) -> Record:
    """Attempts were not counted, so none is assumed. The history tells when seeds broke."""
    marks = replace(Marks.empty(*old.arrays["tried"].shape), **old.arrays)
    history: dict[str, Any] = {}
    with suppress(Flaw):
        history = records.read(schema.HISTORY, History.from_record).columns
    # A new model or a salvage lowers the count, and only what came after that still holds.
    counts = np.minimum.accumulate(np.nan_to_num(history.get("seeds_broken", []))[::-1])[::-1]
    queries = np.append(np.nan_to_num(history.get("queries", [])), 2**60).clip(1)
    broken = np.flatnonzero(marks.broken.any(0))
    marks.broken_at[broken] = queries[np.searchsorted(counts, 1 + np.arange(len(broken)))]
    return marks.record()


def _summary(old: Record, records: Snapshot) -> Record:
    header = records.read(schema.HEADER, Header.from_record)
    table, mutators = StoredSeeds.read(records, header).table, len(header.components.mutators)
    marks = records.read(schema.MARKS, lambda r: Marks.from_record(r, mutators, len(table)))
    dismissals = records.read(schema.DISMISSALS, Dismissals.from_record)
    seeds = {key.split("/")[-2] for key in dismissals.judged}
    keys = [key for key in records.keys(FINDING) if key.split("/")[-2] in seeds] if seeds else []
    dismissed = dismissals.seeds(_entry(records, key) for key in keys)
    tally = replace(Tally.empty(mutators), queries=old.facts["queries"])
    tally.samples[0] = old.facts["samples"]
    claims = Claims.read(records, header, table)
    facts = {
        "claim": claim_of(header),
        "doubts": doubts(header, table, marks, tally, dismissals, dismissed, claims),
    }
    return Record(old.facts | facts, old.arrays)
