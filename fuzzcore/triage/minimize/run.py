"""Minimising a corpus in place, a batch of findings to each commit."""

import itertools
import math
import statistics
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from fuzzcore.campaign.flag_groups import MINIMIZE
from fuzzcore.campaign.settings import parse_for_command
from fuzzcore.corpus.schema.findings import FindingRecord
from fuzzcore.corpus.schema.header import SUMMARY
from fuzzcore.corpus.state import CorpusState
from fuzzcore.corpus.storage.access import snapshot
from fuzzcore.corpus.storage.lmdb import Store
from fuzzcore.corpus.storage.lock import writing
from fuzzcore.corpus.storage.records import Record
from fuzzcore.corpus.summary import Stopped, Summary
from fuzzcore.engine.budget import StopStep
from fuzzcore.errors import Interrupted, ModelRaised, log
from fuzzcore.target.process import deferred_signals
from fuzzcore.triage.minimize.best import BestExamples, is_nonfinite
from fuzzcore.triage.minimize.strategies import (
    WITH_GRADIENTS,
    WITH_PROBES,
    Probing,
    approach,
    descend,
    exact,
    revert,
    simplify,
)
from fuzzcore.triage.stored_findings import Replayer, another_model, open_replayer
from fuzzcore.util.result import Progress, Result, no_progress

#: A batch is to fit a limit on queries, if each finding takes so many.
_USUAL_QUERIES = 1000
#: A search that has gained less than this share was misled.
_LEAST_GAIN = 0.01
_MOST_MISSING = 0.1


@dataclass(frozen=True)
class Minimization(Result):
    #: Those that are not dismissed; that now have a better example; that are still to do.
    findings: int
    improved: int
    left: int
    #: The median distances.
    before: float | None
    after: float | None
    queries: int
    seconds: float
    stopped: Stopped | None


@dataclass
class _Job:
    replayer: Replayer
    store: Store
    contents: CorpusState
    given: Mapping[str, Any]
    signals: list[int]
    progress: Progress
    todo: Sequence[FindingRecord]
    #: By key, as they are stored now.
    entries: dict[str, FindingRecord]
    done: int = 0
    improved: int = 0
    queries: int = 0
    started: float = field(default_factory=time.monotonic)
    _reserved: int = 0

    def run(self) -> Stopped | None:
        try:
            for part in self._batches():
                with snapshot(self.store.path) as records:
                    examples = [entry.example(records, self.contents.header) for entry in part]
                self._reserved = 4 * len(part)  # for confirming them
                closest = BestExamples(self.replayer, part, examples, self._tick)
                try:
                    self._search(closest)
                except StopStep:
                    self._save(closest, is_done=False)
                    raise
                self._save(closest, is_done=True)
        except StopStep as halt:
            return halt.stopped
        return None

    def _batches(self) -> Iterator[list[FindingRecord]]:
        rows = min(self.replayer.harness.target.batch_size, self.replayer.harness.target.step_rows)
        rows = int(max(1, min(rows, self.given.get("queries", math.inf) / _USUAL_QUERIES)))

        def kind(entry: FindingRecord) -> tuple[str, str, bool]:
            is_special = entry.mutator in self.replayer.mutators or self._has_limits(entry)
            return entry.oracle, entry.mutator * is_special, is_nonfinite(entry)

        for _, own in itertools.groupby(sorted(self.todo, key=kind), kind):
            while part := list(itertools.islice(own, rows)):
                yield part

    def _has_limits(self, entry: FindingRecord) -> bool:
        return bool(self.contents.header.components.mutators[entry.mutator].limits)

    def _tick(self, coming: int) -> None:
        self.queries += self.replayer.harness.target.budget.collect()
        self.progress(f"Minimising, after {self.queries:,} queries", self.done, len(self.todo))
        if self.signals:
            raise StopStep("signal")
        if time.monotonic() - self.started > self.given.get("time", math.inf):
            raise StopStep("time")
        if self.queries + coming + self._reserved > self.given.get("queries", math.inf):
            raise StopStep("queries")

    def _search(self, closest: BestExamples) -> None:
        if missing := len(closest.entries) - len(closest.rows):
            # Two good classifiers label the seeds alike, but not each other's findings.
            if (
                missing > _MOST_MISSING * len(closest.entries)
                and not closest.target.traits.nondeterministic
            ):
                raise another_model(self.contents.header)
            log.warning(f"{missing:,} findings do not reproduce here, and are left as they are.")
        first = closest.entries[0]
        mutator = self.replayer.mutators.get(first.mutator)
        if mutator and first.region == "transform":
            simplify(closest, mutator)
            return
        # Only its mutator knows how far a relabelled example may move and keep that label.
        if not len(closest.rows) or any(map(self.contents.is_relabelled, closest.entries)):
            return
        approach(closest)
        # Without `admits` to check a mutator's limits, each value may only move back to the seed.
        if not self._has_limits(first) or (mutator and mutator.implements("admits")):
            self._descend(closest)
        revert(closest)
        approach(closest)

    def _descend(self, closest: BestExamples) -> None:
        rows = closest.rows
        before = closest.distances.clone()
        if closest.margin and not self.given.get("black_box") and self.replayer.has_gradients():
            with suppress(ModelRaised):
                descend(closest, rows, exact, WITH_GRADIENTS)
        elif closest.margin:
            descend(closest, rows, Probing(by_margin=True), WITH_PROBES)
        # A margin that is not exact may mislead, since a plugin oracle's outcome may be anything.
        is_misled = (closest.distances[rows] > (1 - _LEAST_GAIN) * before[rows]).all()
        if not closest.margin or (is_misled and not closest.margin.is_exact):
            descend(closest, rows, Probing(by_margin=False), WITH_PROBES)

    def _save(self, closest: BestExamples, is_done: bool) -> None:
        # A milder transformation may be one that was dismissed, and must not hide this one.
        confirmed, dismissals = closest.confirmed().items(), self.contents.dismissals
        better = {row: found for row, found in confirmed if found[0] not in dismissals}
        changes = dict[str, Record]()
        for row, old in enumerate(closest.entries):
            entry, example = better.get(row, (old, None))
            self.entries[entry.key] = entry = replace(entry, minimized=is_done)
            changes |= entry.records(example)
        self.store.commit(changes | {SUMMARY: self._summary().record()})
        self.done += is_done * len(closest.entries)
        self.improved += len(better)

    def _summary(self) -> Summary:
        """A closer example may break a claim of `verify`."""
        contents = self.contents
        entries = [self.entries.get(entry.key, entry) for entry in contents.entries]
        with snapshot(self.store.path) as records:
            summary = records.read(SUMMARY, Summary.from_record)
        now = replace(contents, entries=entries).summary()
        return replace(summary, claims=now.claims, doubts=now.doubts)


def _needs_mutator(entry: FindingRecord, contents: CorpusState) -> bool:
    declared = contents.header.components.declared.get(f"mutator/{entry.mutator}")
    has_admits = declared is not None and declared.admits
    return entry.region == "transform" or has_admits or contents.is_relabelled(entry)


def minimize(
    corpus: Path, flags: Mapping[str, Any], progress: Progress = no_progress
) -> Minimization:
    """It goes on with those that are still to do or, if there are none, with all again."""
    given = parse_for_command("minimize", MINIMIZE, flags)
    with writing(corpus) as store:
        with snapshot(corpus) as records:
            contents = CorpusState.read(records)
        entries = [entry for entry in contents.entries if entry not in contents.dismissals]
        if not entries:
            return Minimization(0, 0, 0, None, None, 0, 0.0, None)
        todo = [entry for entry in entries if not entry.minimized] or entries
        own = {entry.mutator for entry in todo if _needs_mutator(entry, contents)}
        loading = {key: value for key, value in given.items() if key != "black_box"}
        with (
            open_replayer(contents, loading, ("minimize", corpus), todo, own) as replayer,
            deferred_signals() as signals,
        ):
            if not replayer.is_same:
                raise another_model(contents.header)
            replayer.harness.target.budget.left = math.inf
            by_key = {entry.key: entry for entry in entries}
            job = _Job(replayer, store, contents, given, signals, progress, todo, by_key)
            stopped = job.run()
    result = Minimization(
        findings=len(entries),
        improved=job.improved,
        left=len(todo) - job.done,
        before=statistics.median(entry.distance for entry in entries),
        after=statistics.median(entry.distance for entry in job.entries.values()),
        queries=job.queries + replayer.harness.target.budget.collect(),
        seconds=time.monotonic() - job.started,
        stopped=stopped,
    )
    if stopped == "signal":
        raise Interrupted(signals[0], result)
    return result
