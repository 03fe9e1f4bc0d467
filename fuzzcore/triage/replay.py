"""Which findings still fail, on the campaign's model or on another."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from fuzzcore.campaign.groups import REPLAY
from fuzzcore.campaign.settings import only
from fuzzcore.campaign.sources import model_name
from fuzzcore.corpus.access import snapshot
from fuzzcore.corpus.contents import Contents
from fuzzcore.corpus.findings import Entry
from fuzzcore.corpus.snapshot import Snapshot
from fuzzcore.engine.results import Results
from fuzzcore.errors import log
from fuzzcore.inputs.gather import Progress, silently
from fuzzcore.result import Result
from fuzzcore.triage.rig import Rig, code_without_search, rigged

_NOTE = (
    "These examples lie close to the old model's boundary, so almost any other model gets many "
    "of them right. Only a fresh campaign measures a new model."
)


@dataclass(frozen=True)
class Replay(Result):
    model: str
    #: Those that were replayed, which dismissed ones are not.
    findings: int
    still_failing: int
    not_reproduced: int
    dismissed: int
    #: For a model that is not the campaign's, what the result does not mean.
    note: str | None
    #: For each: `id`, `seed_index`, `seed_name`, `status`, and `symptom` as it is now.
    results: list[dict[str, Any]] = field(repr=False)


def replay(corpus: Path, flags: Mapping[str, Any], progress: Progress = silently) -> Replay:
    given = only("replay", REPLAY, flags)
    with snapshot(corpus) as records:
        contents = Contents.read(records)
        header, table = contents.header, contents.table
        # What an earlier model got wrong must not come back either.
        listed = [*contents.entries, *(e for e in contents.retired if e.fate == "fixed")]
        entries = [entry for entry in listed if entry not in contents.dismissals]
        expecting = {entry.mutator for entry in entries if _may_expect(entry, contents)}
        given["new_model"] = True
        settings, code = code_without_search(header, given, corpus, "replay", expecting)
        symptoms, is_same = dict[int, str | None](), True
        if entries:
            with rigged(contents, settings, code, entries, bool(expecting)) as rig:
                _warn_of_wrong_seeds(rig, entries)
                is_same = rig.is_same
                for entry, symptom in _judged(rig, entries, records, contents):
                    symptoms[id(entry)] = symptom
                    progress("Replaying", len(symptoms), len(entries))
        else:
            log.warning(f"{corpus} has no finding to replay, so this tests nothing.")
    failing = sum(symptom is not None for symptom in symptoms.values())
    results = [
        {
            "id": entry.id,
            "seed_index": int(table.rows[entry.seed]),
            "seed_name": table.name(entry.seed),
            "status": _status(symptoms, id(entry)),
            "symptom": symptoms.get(id(entry)),
        }
        for entry in listed
    ]
    counts = len(entries), failing, len(entries) - failing, len(listed) - len(entries)
    return Replay(model_name(settings.model), *counts, None if is_same else _NOTE, results)


def _status(symptoms: Mapping[int, str | None], key: int) -> str:
    if key not in symptoms:
        return "dismissed"
    return "not_reproduced" if symptoms[key] is None else "still_failing"


def _may_expect(entry: Entry, contents: Contents) -> bool:
    """Whether its mutator may have changed the right answer."""
    is_class = contents.header.settings["task"] == "classification"
    return contents.is_relabelled(entry) or (entry.region == "transform" and not is_class)


def _warn_of_wrong_seeds(rig: Rig, entries: Sequence[Entry]) -> None:
    ids = sorted({entry.seed for entry in entries})
    if rig.setup.task == "classification":
        wrong = int((rig.seeds.scores[ids].argmax(1) != rig.seeds.labels[ids]).sum())
        if 2 * wrong > len(ids):
            log.warning(
                f"the model gets {wrong:,} of these findings' {len(ids):,} seeds wrong.\n"
                "Check its --weights, --mean and --std. The last two are the campaign's by default."
            )


def _judged(
    rig: Rig, entries: Sequence[Entry], records: Snapshot, contents: Contents
) -> Iterator[tuple[Entry, str | None]]:
    by_mutator = itertools.groupby(sorted(entries, key=lambda e: e.mutator), lambda e: e.mutator)
    for mutator, own in by_mutator:
        while part := list(itertools.islice(own, rig.target.step_rows)):
            examples = [entry.example(records, contents.header) for entry in part]
            results = rig.judge_firmly(rig.samples(part, examples), mutator)
            yield from ((entry, _symptom(rig, results, row)) for row, entry in enumerate(part))


def _symptom(rig: Rig, results: Results, row: int) -> str | None:
    """Any oracle will do, and any outcome. An answer of NaN is no cure."""
    for number, judge in enumerate(rig.judges):
        if results.failed[number, row]:
            return str(judge.describe(int(results.outcome[number, row])))
    answer = results.predicted[row]
    is_nan = np.isnan(answer).any() if answer.ndim else answer < 0
    return "the model returns NaN" if is_nan else None
