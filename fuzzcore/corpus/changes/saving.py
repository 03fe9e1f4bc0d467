"""Saving a change to a campaign in one commit, with a line in the campaign's list of changes."""

import time
from collections import Counter
from dataclasses import astuple, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fuzzcore.corpus.changes.seeds import ExampleReader
from fuzzcore.corpus.schema.counters import Counters, RecordCounts
from fuzzcore.corpus.schema.findings import UNCOUNTED_BECAUSE, FindingRecord
from fuzzcore.corpus.schema.header import COMPONENT, QUEUE, SUMMARY, Edit
from fuzzcore.corpus.schema.queue import MAIN
from fuzzcore.corpus.schema.seeds import seed_records
from fuzzcore.corpus.state import CorpusState
from fuzzcore.corpus.storage.records import Changes, Record, Snapshot
from fuzzcore.corpus.summary import Summary, median_distance
from fuzzcore.errors import log


def with_edit(state: CorpusState, text: str) -> CorpusState:
    """Return the state with this change recorded. For --plateau, it counts as progress."""
    header, counters = state.header, state.counters
    edit = Edit(time.time(), int(counters.samples.sum()), text)
    return replace(
        state,
        header=replace(header, revision=header.revision + 1, edits=[*header.edits, edit]),
        resume_state=replace(state.resume_state, last_progress=counters.seconds),
    )


def with_queries(state: CorpusState, queries: int) -> CorpusState:
    """Return the state with the queries that a change has made, which are no part of the search."""
    streams, own = dict(state.counters_by_stream), state.resume_state.stream.id
    counters = streams.get(own) or Counters.empty(len(state.header.components.mutators))
    streams[own] = replace(counters, queries=counters.queries + queries)
    flags = state.seed_flags.placed(np.arange(len(state.table)), len(state.table))
    flags.disregard(queries)
    return replace(state, counters_by_stream=streams, seed_flags=flags)


def examples_of(state: CorpusState, records: Snapshot) -> ExampleReader:
    """Return a reader for the examples of a stored state, which a change may give other keys."""
    stored = {(each.seed, each.checksum): each for each in state.every_finding}

    def example_of(finding: FindingRecord) -> NDArray[Any]:
        return stored[finding.seed, finding.checksum].example(records, state.header)

    return example_of


def totals_of(state: CorpusState, records: Snapshot) -> Summary:
    """Return the totals of a changed state that has its findings."""
    return replace(state.summary(), workers=records.read(SUMMARY, Summary.from_record).workers)


def tell_of_findings(old: CorpusState, new: CorpusState) -> None:
    """Log how many findings a change has made stop counting, and how many count again."""
    before, after = ({each.key for each in state.findings} for state in (old, new))
    reasons = Counter(each.uncounted for each in new.uncounted if each.key in before)
    for reason, count in reasons.items():
        log.info(
            f"{count:,} findings are kept, but do not count: {UNCOUNTED_BECAUSE[str(reason)]}."
        )
    if back := len((after - before).intersection(each.key for each in old.uncounted)):
        log.info(f"{back:,} findings count again.")
    if waiting := len(new.waiting_findings):
        log.info(f"{waiting:,} findings do not count until the next resume has judged them again.")


def changes_between(
    records: Snapshot, old: CorpusState, new: CorpusState, summary: Summary
) -> Changes:
    """Return the commit that turns `records`, from which `old` was read, into `new`.

    If `old` was read without its findings and its queue, those stay as they are.
    """
    changes: dict[str, Record | None] = {COMPONENT + key: None for key in old.states}
    stored, before, after = old.resume_state.record_counts, old.record_counts, new.record_counts
    counts = RecordCounts(*(np.add(astuple(stored), astuple(after)) - astuple(before)).tolist())
    if new.queue is not old.queue and new.queue is not None:
        changes |= dict.fromkeys(records.keys(QUEUE)) | dict(new.queue.records(MAIN))
        counts = replace(counts, queues=1)
    was, now = ({each.keys: each for each in state.every_finding} for state in (old, new))
    changes |= {key: None for keys in was.keys() - now.keys() for key in keys}
    example_of = examples_of(old, records)
    for keys, finding in now.items():
        if finding is not (earlier := was.get(keys)):
            is_in_place = earlier is not None and earlier.checksum == finding.checksum
            changes |= finding.records(None if is_in_place else example_of(finding))
    changes |= seed_records(new.header, new.table, new.seeds, saved=len(old.table))
    return changes | dict(new.small_records(summary, counts))


def summary_after_adding(stored: Summary, old: CorpusState, new: CorpusState) -> Summary:
    """Return the totals after seeds were added, given both states without their findings.

    The new seeds have no findings, so the totals change just as they would without any.
    """
    before, after = old.summary(), new.summary()

    def shifted(total: Any, was: Any, now: Any) -> Any:
        return now if isinstance(now, bool) else total + now - was

    added = after.seeds - before.seeds
    least = np.append(stored._least, np.full(added, np.inf))
    doubts = {k: shifted(v, before.doubts[k], after.doubts[k]) for k, v in stored.doubts.items()}
    names = (
        "seeds",
        "seeds_skipped",
        "claim",
        "queries",
        "failure_rate",
        "plateau_seconds",
        "changes",
        "conditions",
    )
    return replace(
        stored,
        **{name: getattr(after, name) for name in names},
        median_least_distance=median_distance(least),
        claims=[claim | {"open": claim["open"] + added} for claim in stored.claims],
        doubts=doubts | {"queries": after.doubts["queries"]},
        _least=least,
    )
