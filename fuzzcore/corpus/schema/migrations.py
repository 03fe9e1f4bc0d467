"""The migrations that lead from each format to the next.

A reader applies them in memory, and only a writer changes the file. A damaged record is left as it
is, so that `check` can report it and a salvage can work around it.
"""

import re
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from fuzzcore.corpus.history import History
from fuzzcore.corpus.schema.counters import Counters, SeedFlags
from fuzzcore.corpus.schema.dismissals import Dismissals, Judgement, transformation_of
from fuzzcore.corpus.schema.findings import FindingRecord, list_findings
from fuzzcore.corpus.schema.header import (
    COMPONENT,
    DISMISSALS,
    EXCEPTION,
    FINDING,
    FORMAT,
    HEADER,
    HISTORY,
    PROOFS,
    RETIRED,
    SEED_FLAGS,
    SEED_TABLE,
    SPARE,
    SPEC_SETTINGS,
    SUMMARY,
    Count,
    Header,
)
from fuzzcore.corpus.schema.proofs import StoredProofs
from fuzzcore.corpus.schema.seeds import StoredSeeds
from fuzzcore.corpus.storage.records import (
    CorruptRecord,
    Record,
    Snapshot,
    by_name,
    expect,
    from_json,
    parsing,
)
from fuzzcore.corpus.summary import claim_of, least_distances, median_distance
from fuzzcore.corpus.unresolved import count_unresolved
from fuzzcore.errors import InputError
from fuzzcore.inputs.frame import Frame
from fuzzcore.util.parsing import as_sides
from fuzzcore.util.paths import short_names, stored_json, stored_spec, without_folders

#: The keys under which a record has text that a model or a plugin wrote, which may hold a path.
_TEXT_KEYS = ("claim", "limits", "text", "symptom", "steps")
#: How format 1 worded the `adjacency` oracle's exception.
_OLD_ADJACENCY_CLAIM = "unless it is as near to a seed of another class"


def migrated(records: Snapshot, with_totals: bool = True) -> Snapshot:
    """Return a view of the corpus in the current format. Raise InputError for a newer format.

    Migrating the totals reads every finding. Unless `with_totals`, the view may lack them.
    """
    if HEADER not in records:
        raise CorruptRecord("it has no header, so it is empty or another program's")
    version = records.read(HEADER, _version)
    if version > FORMAT:
        raise InputError(
            f"{records.path} has format {version}, and this fuzzcore reads up to {FORMAT}.",
            "Upgrade fuzzcore.",
        )
    if version < FORMAT and not with_totals:
        records = records.with_changes({SUMMARY: None})
    for old in range(version, FORMAT):
        records = MIGRATIONS[old](records)
        header = records.get(HEADER)
        header = replace(header, meta=header.meta | {"format": old + 1})
        records = records.with_changes({HEADER: header, SPARE + HEADER: header})
    return records


def _version(header: Record) -> int:
    version = header.meta["format"]
    expect(isinstance(version, int) and version >= 1)
    return int(version)


def _from_format_1(records: Snapshot) -> Snapshot:
    """Migrate from format 1. Each step sees the records that the steps before it have made."""
    steps = {HEADER: _header, DISMISSALS: _dismissals, SEED_FLAGS: _seed_flags, SUMMARY: _summary}
    for key, step in steps.items():
        with suppress(CorruptRecord):
            records = records.with_changes({key: records.read(key, step, records)})
    # This runs for every snapshot, so it removes paths only from findings that quote an exception.
    return records.with_changes(_redacted(records, f"{FINDING}{EXCEPTION}/"))


#: By the format that each migration starts from. `migrated` updates the header's format number.
MIGRATIONS: dict[int, Callable[[Snapshot], Snapshot]] = {1: _from_format_1}


def _header(old: Record, records: Snapshot) -> Record:
    """Add the task and the kind of input, and spell out the rule that `adjacency` followed.

    In format 1 that oracle excused every sample within the radius of another class's seed, and
    neither its spec nor its claim said so.
    """
    settings, components = old.meta["settings"], old.meta["components"]
    specs = [_with_radius_rule(spec) for spec in settings["oracle"]]
    claim = _corrected_claim(components["claim"], specs)
    has_adjacency = any(spec.startswith("fuzzcore/adjacency:") for spec in specs)
    return Record(
        old.meta
        | _task_and_input(old.meta)
        | {"frame": _frame(old.meta)}
        | {"settings": settings | {"oracle": specs, "bgr": False}}
        | {"components": components | {"claim": claim, "compares_seeds": has_adjacency}}
    )


def _task_and_input(header: dict[str, Any]) -> dict[str, Any]:
    """Return the items that format 2 adds or changes. In format 1, three axes meant an image."""
    name, space, traits = header["settings"]["task"], header["space"], dict(header["habits"])
    state = {key: traits.pop(key) for key in ("classes", "cut", "are_whole")}
    task = {
        "name": name,
        "spec": f"fuzzcore/{name}",
        "answer_kind": {"classification": "class", "regression": "values"}[name],
        "state": state if name == "classification" else {},
    }
    kind = "image" if len(space["shape"]) == 3 else "table"
    return {"task": task, "habits": traits, "space": space | {"input": kind}}


def _frame(header: dict[str, Any]) -> Frame | None:
    """Return the frame that the typed flags imply, or None if only the model can tell."""
    shape, typed, name = header["space"]["shape"], header["intake"], header["model"]
    if len(shape) != 3:
        return None
    has_flags = typed.keys() & {"size", "resize", "crop"}
    is_plain_file = re.search(r"\.(onnx|pt2?|nnet|py)(:|$)", name, re.IGNORECASE)
    # A model that brings its own geometry also brings a normalisation, which was stored.
    if header["settings"]["mean"] and not (has_flags or is_plain_file):
        return None
    size = as_sides(typed["size"]) if "size" in typed else None
    return Frame.of((shape[1], shape[2]), size, int(typed.get("resize", 0)))


def _with_radius_rule(spec: str) -> str:
    name, _, options = spec.partition(":")
    if name != "fuzzcore/adjacency":
        return spec
    return f"{name}:within=radius" + (f",{options}" if options else "")


def _corrected_claim(claim: str, specs: list[str]) -> str:
    for spec in (spec.replace(" ", "") for spec in specs if spec.startswith("fuzzcore/adjacency:")):
        is_any = "reject=same" in spec or "reject=all" in spec
        whose = "another seed" if is_any else "a seed of another class"
        claim = claim.replace(_OLD_ADJACENCY_CLAIM, f"unless it is within the radius of {whose}", 1)
    return claim


def _dismissals(old: Record, records: Snapshot) -> Record:
    """Tie each dismissal to the stored example, since format 1 did not say which was dismissed."""
    judged = {}
    for key, toggles in from_json(dict[str, Count], old.meta["turns"]).items():
        for prefix in (RETIRED + FINDING, FINDING):
            with suppress(CorruptRecord):
                finding = records.read(prefix + key, _unchecked_finding)
                judged[key] = {transformation_of(finding): Judgement.of(finding, toggles)}
    return Dismissals(judged).record()


def _unchecked_finding(record: Record) -> FindingRecord:
    """Parse a finding without the header and the seed table, which may be damaged."""
    return from_json(FindingRecord, record.meta)


def _seed_flags(old: Record, records: Snapshot) -> Record:
    """Add the flags that format 1 lacked.

    Format 1 did not count judged samples or gradient steps, so those start at 0. `broken_at` is
    estimated from the history.
    """
    flags = replace(SeedFlags.empty(*old.arrays["tried"].shape), **by_name(SeedFlags, old.arrays))
    flags.seeds_shown[0] = len(flags.broken_at)
    history: dict[str, Any] = {}
    with suppress(CorruptRecord):
        history = records.read(HISTORY, History.from_record).columns
    # A new model or a salvage lowers the count of broken seeds, and only what came after that still
    # holds. So each point takes the least count from there on.
    counts = np.minimum.accumulate(np.nan_to_num(history.get("seeds_broken", []))[::-1])[::-1]
    # A break that the history does not show counts as later than any query.
    queries = np.append(np.nan_to_num(history.get("queries", [])), 2**60).clip(1)
    broken = np.flatnonzero(flags.broken.any(0))
    flags.broken_at[broken] = queries[np.searchsorted(counts, 1 + np.arange(len(broken)))]
    with suppress(CorruptRecord):
        _count_slots_by_mutator(flags, records)
    return flags.record()


def _count_slots_by_mutator(flags: SeedFlags, records: Snapshot) -> None:
    """Restate `findings_when_full` outside the ball, where all mutators shared a seed's slots.

    A gate waits until a mutator has more findings than that number, which it might never have.
    """
    mutators = records.read(HEADER, Header.from_record).components.mutators
    names, full = list(mutators), flags.findings_when_full
    expect(len(full) == len(names))
    is_outside = np.array([each.region != "ball" for each in mutators.values()])
    cells = np.argwhere((full > 0) & is_outside[:, None]).tolist()
    if not cells:
        return
    outside = [each for each in _readable_findings(records) if each.region != "ball"]
    shared = Counter(each.seed for each in outside)
    own = Counter((each.seed, each.mutator) for each in outside)
    for number, seed in cells:
        is_waiting = full[number, seed] >= shared[seed]
        full[number, seed] = own[seed, names[number]] if is_waiting else 0


def _readable_findings(records: Snapshot) -> list[FindingRecord]:
    """Return the current findings, without those that are damaged."""
    with suppress(CorruptRecord):
        header = records.read(HEADER, Header.from_record)
        return [*list_findings(records, header, StoredSeeds.read(records, header).table, None)]
    findings = []
    for key in records.keys(FINDING):
        with suppress(CorruptRecord):
            findings.append(records.read(key, _unchecked_finding))
    return findings


def _summary(old: Record, records: Snapshot) -> Record:
    """Reword the claim, and add the median least distance and the counts that a gate needs."""
    header = records.read(HEADER, Header.from_record)
    table = StoredSeeds.read(records, header).table
    flags = records.read(SEED_FLAGS, SeedFlags.from_record, header, len(table))
    dismissals = records.read(DISMISSALS, Dismissals.from_record)
    findings = _readable_findings(records)
    dismissed = dismissals.dismissed_seeds(findings)
    least = least_distances(table, findings, dismissals)
    median = median_distance(least)
    counters = replace(Counters.empty(1), queries=old.meta["queries"])
    counters.samples[0] = old.meta["samples"]
    proofs = StoredProofs.read(records, header, table)
    unresolved = count_unresolved(header, table, flags, counters, dismissed, proofs)
    added = {"claim": claim_of(header), "doubts": unresolved, "median_least_distance": median}
    return Record(old.meta | added, old.arrays | {"least": least})


def fully_redacted(records: Snapshot) -> Snapshot:
    """Return a view of a migrated corpus in which no finding holds a path.

    `migrated` skips this step, because it reads every finding. Call it before findings are copied
    out of a corpus, or before the migration is saved. A corpus in the current format is unchanged.
    """
    if not records.changes:
        return records
    changes = _redacted(records, FINDING)
    # A dismissal names its example's steps, so it must change with them.
    judged = records.read(DISMISSALS, Dismissals.from_record).judged
    for key in changes:
        if key.removeprefix(RETIRED).startswith(FINDING):
            old, new = _unchecked_finding(records.get(key)), _unchecked_finding(changes[key])
            kinds = judged.get(old.shared_key, {})
            if transformation_of(old) in kinds:
                kinds[transformation_of(new)] = kinds.pop(transformation_of(old))
    return records.with_changes(changes | {DISMISSALS: Dismissals(judged).record()})


def _redacted(records: Snapshot, finding_prefix: str) -> dict[str, Record]:
    """Return the records of format 1 that hold paths, with the paths taken out.

    Among the findings, only those whose keys start with `finding_prefix` are read.
    """
    keys = [HEADER, SEED_TABLE, SPARE + HEADER, SPARE + SEED_TABLE, SUMMARY, PROOFS]
    for prefix in (COMPONENT, finding_prefix, RETIRED + finding_prefix):
        keys += records.keys(prefix)
    changes = {}
    for key in keys:
        with suppress(CorruptRecord), parsing(key):
            record = records.get(key)
            meta = _without_paths(key.removeprefix(SPARE), record.meta)
            if meta != record.meta:
                changes[key] = replace(record, meta=meta)
    return changes


def _without_paths(key: str, meta: dict[str, Any]) -> Any:
    """Return the JSON of the record `key` without paths."""
    if key == SEED_TABLE:
        return meta | {"names": meta["names"] and short_names(meta["names"])}
    if key.startswith(COMPONENT):
        return meta | {"state": meta["state"] and stored_json(meta["state"])}
    if key == HEADER:
        specs = {kind: list(map(stored_spec, meta["settings"][kind])) for kind in SPEC_SETTINGS}
        meta = meta | {"settings": meta["settings"] | specs}
    return _without_paths_in_texts("", meta)


def _without_paths_in_texts(key: str, value: Any) -> Any:
    """Return the JSON `value`, which is stored under `key`, with no folders under `_TEXT_KEYS`."""
    if isinstance(value, list):
        return [_without_paths_in_texts(key, item) for item in value]
    if isinstance(value, dict):
        return {name: _without_paths_in_texts(name, item) for name, item in value.items()}
    return without_folders(value) if key in _TEXT_KEYS and isinstance(value, str) else value
