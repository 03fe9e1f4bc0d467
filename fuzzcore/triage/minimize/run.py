"""Minimising a corpus in place.

Similar findings are searched together in batches. Each batch is committed when it is done, and its
findings are marked as minimised. So a run that is stopped loses little, and the next run continues
with the remaining findings.
"""

import itertools
import math
import statistics
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from fuzzcore.campaign.extents import fill_in_extents
from fuzzcore.corpus.schema.findings import FindingRecord
from fuzzcore.corpus.schema.header import EXCEPTION, SUMMARY
from fuzzcore.corpus.state import CorpusState
from fuzzcore.corpus.storage.access import snapshot, writing
from fuzzcore.corpus.storage.lmdb import Store
from fuzzcore.corpus.storage.records import Record
from fuzzcore.corpus.summary import Stopped, Summary
from fuzzcore.engine.budget import StopStep
from fuzzcore.errors import Interrupted, log
from fuzzcore.settings.parsing import parse_for_command
from fuzzcore.target.process import deferred_signals
from fuzzcore.target.queries import OutOfQueries
from fuzzcore.triage.minimize.best import BestExamples, is_nonfinite
from fuzzcore.triage.minimize.strategies import search, soften
from fuzzcore.triage.stored_findings import Replayer, another_model, open_replayer
from fuzzcore.util.result import Progress, Result, no_progress

#: The assumed cost of one finding. With --queries, it keeps a batch small enough to be finished.
_QUERIES_PER_FINDING = 1000
#: The queries that are set aside to confirm a finding. A crash takes more, as does a finding of a
#: nondeterministic model, since both are run several times.
_CONFIRMATION_QUERIES, _REPEATED_CONFIRMATION_QUERIES = 4, 32
#: If more than this share of a batch does not reproduce, the model is not the corpus's.
_MAX_NOT_REPRODUCED = 0.1


@dataclass(frozen=True)
class Minimization(Result):
    """The result of `minimize`. Each attribute is a key of the JSON output."""

    #: The number of findings that are not dismissed.
    findings: int
    #: How many findings got a better example in this run.
    improved: int
    #: How many findings remain to be minimised, because the run was stopped.
    left: int
    #: The findings' median distance from their seeds before this run, or None without findings.
    before: float | None
    #: The same median after this run. It may be greater, since a milder example may be farther.
    after: float | None
    #: The number of inputs that the model was given.
    queries: int
    #: The time that the search took.
    seconds: float
    #: What stopped the run early: "queries", "time" or "signal". Otherwise None.
    stopped: Stopped | None
    #: For each transformation, its number of `findings` and how many are now `milder`. `before` and
    #: `after` are the steps of its median finding, from the mildest to the strongest.
    transformations: dict[str, dict[str, Any]] = field(default_factory=dict)


def minimize(
    corpus: Path, flags: Mapping[str, Any], progress: Progress = no_progress
) -> Minimization:
    """Minimise a corpus's findings in place, apart from those that are dismissed.

    Findings that are already minimised are skipped, unless all are. After a signal, this saves the
    work and raises `Interrupted` with the result so far.
    """
    options = parse_for_command("minimize", flags)
    with writing(corpus) as store:
        with snapshot(corpus) as records:
            contents = CorpusState.read(records)
        findings = [each for each in contents.findings if each not in contents.dismissals]
        if not findings:
            return Minimization(0, 0, 0, None, None, 0, 0.0, None)
        todo = [finding for finding in findings if not finding.minimized] or findings
        mutators = {finding.mutator for finding in todo if _needs_mutator(finding, contents)}
        # Here --black-box only keeps the search from using gradients. The model is loaded as usual.
        overrides = {key: value for key, value in options.items() if key != "black_box"}
        with (
            open_replayer(contents, overrides, ("minimize", corpus), todo, mutators) as replayer,
            deferred_signals() as signals,
        ):
            completed = fill_in_extents(contents, replayer.mutators.values())
            current = {finding.key: finding for finding in contents.findings}
            findings, todo = ([current[each.key] for each in some] for some in (findings, todo))
            minimizer = _Minimizer(
                replayer, store, contents, options, signals, progress, todo, completed
            )
            stopped = minimizer.run()
    minimized = [minimizer.saved.get(each.key, each) for each in findings]
    result = Minimization(
        findings=len(findings),
        improved=minimizer.improved,
        left=len(todo) - minimizer.done,
        before=statistics.median(each.distance for each in findings),
        after=statistics.median(each.distance for each in minimized),
        queries=minimizer.queries + replayer.harness.target.budget.collect(),
        seconds=time.monotonic() - minimizer.started,
        stopped=stopped,
        transformations=_by_transformation(findings, minimized),
    )
    if stopped == "signal":
        raise Interrupted(signals[0], result)
    return result


def _by_transformation(
    before: Sequence[FindingRecord], after: Sequence[FindingRecord]
) -> dict[str, dict[str, Any]]:
    """Return `Minimization.transformations`, from the same findings before and after the run."""
    pairs = defaultdict(list)
    for old, new in zip(before, after, strict=True):
        if old.extent is not None:
            pairs[old.mutator].append((old, new))

    def median_steps(findings: Iterable[FindingRecord]) -> str:
        ordered = sorted(findings, key=lambda finding: finding.sort_key)
        return ordered[(len(ordered) - 1) // 2].steps

    return {
        name: {
            "findings": len(own),
            "milder": sum(new.rank[0] < old.rank[0] for old, new in own),
            "before": median_steps(old for old, _ in own),
            "after": median_steps(new for _, new in own),
        }
        for name, own in sorted(pairs.items())
    }


def _needs_mutator(finding: FindingRecord, contents: CorpusState) -> bool:
    """Return whether the finding's mutator is needed to make, admit or label a new example."""
    declared = contents.header.components.declared.get(f"mutator/{finding.mutator}")
    has_admits = declared is not None and declared.admits
    return finding.region == "transform" or has_admits or contents.is_relabelled(finding)


@dataclass
class _Minimizer:
    """One run of `minimize`, with its limits and its counts."""

    replayer: Replayer
    store: Store
    contents: CorpusState
    options: Mapping[str, Any]
    #: The signals that have arrived, such as that of Ctrl-C.
    signals: list[int]
    progress: Progress
    todo: Sequence[FindingRecord]
    #: The records that have been given their extents, and are to be written with the next batch.
    completed: dict[str, Record]
    #: The findings that this run has written, by key.
    saved: dict[str, FindingRecord] = field(default_factory=dict)
    done: int = 0
    improved: int = 0
    queries: int = 0
    started: float = field(default_factory=time.monotonic)

    def run(self) -> Stopped | None:
        """Search and save each batch. Return the reason if a limit or a signal stops that."""
        try:
            for batch in self._batches():
                with snapshot(self.store.path) as records:
                    examples = [each.example(records, self.contents.header) for each in batch]
                is_crash = batch[0].oracle == EXCEPTION
                is_repeated = is_crash or self.replayer.harness.target.traits.nondeterministic
                cost = _REPEATED_CONFIRMATION_QUERIES if is_repeated else _CONFIRMATION_QUERIES
                self._limit_queries(reserve=cost * len(batch))
                best = BestExamples(self.replayer, batch, examples, self._report_and_check)
                try:
                    self._search(best)
                except (StopStep, OutOfQueries):
                    self._save(best, is_done=False)
                    raise
                self._save(best, is_done=True)
        except (StopStep, OutOfQueries) as stop:
            return stop.stopped if isinstance(stop, StopStep) else "queries"
        return None

    def _batches(self) -> Iterator[list[FindingRecord]]:
        """Yield the findings in batches with one oracle and, where that matters, one mutator.

        Findings without a finite answer, and those that are relabelled, get batches of their own.
        """
        target = self.replayer.harness.target
        affordable = self.options.get("queries", math.inf) / _QUERIES_PER_FINDING
        size = int(max(1, min(target.batch_size, target.step_rows, affordable)))

        def kind(finding: FindingRecord) -> tuple[str, str, bool, bool]:
            mutator_matters = finding.mutator in self.replayer.mutators or self._has_limits(finding)
            return (
                finding.oracle,
                finding.mutator if mutator_matters else "",
                is_nonfinite(finding),
                self.contents.is_relabelled(finding),
            )

        for _, group in itertools.groupby(sorted(self.todo, key=kind), kind):
            while batch := list(itertools.islice(group, size)):
                yield batch

    def _has_limits(self, finding: FindingRecord) -> bool:
        return bool(self.contents.header.components.mutators[finding.mutator].limits)

    def _limit_queries(self, reserve: int) -> None:
        """Make the executor raise `OutOfQueries` rather than leave less than `reserve` unspent."""
        budget = self.replayer.harness.target.budget
        self.queries += budget.collect()
        budget.left = self.options.get("queries", math.inf) - self.queries - reserve

    def _report_and_check(self) -> None:
        """Report the progress. Raise `StopStep` after a signal, or once --time is over."""
        self.queries += self.replayer.harness.target.budget.collect()
        self.progress(f"Minimising, after {self.queries:,} queries", self.done, len(self.todo))
        if self.signals or time.monotonic() - self.started > self.options.get("time", math.inf):
            raise StopStep("signal" if self.signals else "time")

    def _search(self, best: BestExamples) -> None:
        """Search for better examples of a batch, with the strategies that suit its findings.

        Raise `InputError` if so many stored examples pass that the model cannot be the corpus's.
        """
        if missing := len(best.findings) - len(best.rows):
            # Another good classifier may answer the seeds alike, and show only by passing examples.
            is_many = missing > _MAX_NOT_REPRODUCED * len(best.findings)
            if is_many and not best.target.traits.nondeterministic:
                raise another_model(self.contents.header)
            log.warning(f"{missing:,} findings do not reproduce here, and are left as they are.")
        if best.mutator and best.findings[0].region == "transform":
            soften(best, best.mutator)
        # If a mutator changed an example's label, the batch is not searched, since only that
        # mutator knows where the new label holds.
        elif len(best.rows) and not any(map(self.contents.is_relabelled, best.findings)):
            # A new direction might break a mutator's limits, unless `admits` can check them.
            has_admits = best.mutator is not None and best.mutator.implements("admits")
            search(
                best,
                may_turn=has_admits or not self._has_limits(best.findings[0]),
                has_gradients=lambda: (
                    not self.options.get("black_box") and self.replayer.has_gradients()
                ),
            )

    def _save(self, best: BestExamples, is_done: bool) -> None:
        """Confirm a batch's better examples, and commit the batch with the corpus's summary.

        The findings are marked as minimised only if `is_done`.
        """
        self._limit_queries(reserve=0)
        # A better example that a dismissal covers is dropped, since it would hide this finding.
        # That can happen with a milder transformation.
        better = {
            row: (finding, example)
            for row, (finding, example) in best.confirmed().items()
            if finding not in self.contents.dismissals
        }
        changes, self.completed = self.completed, {}
        for row, old in enumerate(best.findings):
            finding, example = better.get(row, (old, None))
            self.saved[finding.key] = replace(finding, minimized=is_done)
            changes.update(self.saved[finding.key].records(example))
        self.store.commit(changes | {SUMMARY: self._summary().record()})
        self.done += len(best.findings) if is_done else 0
        self.improved += len(better)

    def _summary(self) -> Summary:
        """Return the stored summary with new distances and claims, which closer examples change."""
        with snapshot(self.store.path) as records:
            stored = records.read(SUMMARY, Summary.from_record)
        findings = [self.saved.get(each.key, each) for each in self.contents.findings]
        current = replace(self.contents, findings=findings).summary()
        names = ["claims", "doubts", "median_least_distance", "_least"]
        names += "dismissed", "seeds_dismissed", "triggers"  # An extent may reopen a finding.
        return replace(stored, **{name: getattr(current, name) for name in names})
