"""Taking paths out of the records of a format that could hold them."""

from dataclasses import replace
from typing import Any

from fuzzcore.corpus import schema
from fuzzcore.corpus.dismissals import Dismissals, transformation_of
from fuzzcore.corpus.findings import Entry
from fuzzcore.corpus.records import Flaw, Record, making_sense
from fuzzcore.corpus.snapshot import Snapshot
from fuzzcore.paths import short_names, stored_json, stored_spec, without_folders

_SPECS = ("mutator", "oracle", "coverage", "scheduler")
#: The keys under which a record has text that a model or a plugin wrote.
_TEXTS = ("claim", "limits", "text", "symptom", "steps")


def redacted(records: Snapshot, every_finding: bool = False) -> dict[str, Record]:
    """The records that change. A damaged one is left for `check` to report.

    A reader migrates at each look, so by default only the findings of exceptions are read.
    """
    kind = "" if every_finding else f"{schema.EXCEPTION}/"
    keys = [schema.HEADER, schema.SEED_TABLE]
    keys += [*(schema.SPARE + key for key in keys), schema.SUMMARY, schema.CLAIMS]
    for start in (schema.COMPONENT, schema.FINDING + kind, schema.RETIRED + schema.FINDING + kind):
        keys += records.keys(start)
    changes = {}
    for key in keys:
        try:
            record = records.get(key)
            with making_sense(key):
                facts = _facts(key.removeprefix(schema.SPARE), record.facts)
        except Flaw:
            continue
        if facts != record.facts:
            changes[key] = replace(record, facts=facts)
    return changes | (_dismissals(records, changes) if every_finding else {})


def fully_redacted(records: Snapshot) -> Snapshot:
    """For whatever copies findings out of an old corpus, or migrates it for good."""
    if not records.changes:
        return records
    return replace(records, changes={**records.changes, **redacted(records, every_finding=True)})


def _dismissals(records: Snapshot, changes: dict[str, Record]) -> dict[str, Record]:
    """A dismissal names its example's steps, so it changes with them."""
    judged = records.read(schema.DISMISSALS, Dismissals.from_record).judged
    for key in changes:
        if key.removeprefix(schema.RETIRED).startswith(schema.FINDING):
            old, new = (schema.typed(Entry, r.facts) for r in (records.get(key), changes[key]))
            if transformation_of(old) in (own := judged.get(old.key, {})):
                own[transformation_of(new)] = own.pop(transformation_of(old))
    return {schema.DISMISSALS: Dismissals(judged).record()}


def _facts(key: str, facts: dict[str, Any]) -> dict[str, Any]:
    if key == schema.SEED_TABLE:
        return facts | {"names": facts["names"] and short_names(facts["names"])}
    if key.startswith(schema.COMPONENT):
        return facts | {"state": facts["state"] and stored_json(facts["state"])}
    if key == schema.HEADER:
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
