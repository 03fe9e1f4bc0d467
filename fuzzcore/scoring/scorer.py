"""Runs every seed at every level in a campaign's session, in place of the fuzzing loop.

The campaign's own evaluator judges each sample, so a failure is stored like any other finding.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fuzzcore.campaign.session import Session
from fuzzcore.contracts.batches import Samples, seed_samples, with_answers
from fuzzcore.corpus.schema.conditions import (
    CLEAN,
    Level,
    LevelScores,
    Status,
    StoredScores,
    digest_of_seeds,
    scored_seeds,
)
from fuzzcore.corpus.scores.slices import groupings
from fuzzcore.corpus.summary import Stopped
from fuzzcore.engine.budget import CommitTimer, Limits, StopStep
from fuzzcore.engine.evaluator import Evaluated
from fuzzcore.engine.task_scores import (
    Answered,
    SetScorer,
    Summarised,
    answer_of,
    metric_of,
    seed_scores,
    summarised,
)
from fuzzcore.errors import ModelError, log
from fuzzcore.scoring.condition import Condition, draw_numbers
from fuzzcore.target.queries import OutOfQueries
from fuzzcore.util.result import Progress

#: For each condition, this many stored results are measured again to see if they still hold.
_RECHECKED_SEEDS = 8
#: Two results are the same if they differ by less than this share of the level's mean.
_ROUNDING = 1e-3


class Scorer:
    """Measures the levels that are not done. Its `drive` is the session's driver.

    The constructor raises `InputError` if the task has no score, or a mutator has no levels.
    `definition` is the digest of the model's code. With `keeps_examples`, failures become findings.
    """

    def __init__(
        self,
        session: Session,
        definition: str,
        limits: Limits,
        progress: Progress,
        keeps_examples: bool = True,
    ) -> None:
        self._session, self._engine, self._progress = session, session.engine, progress
        self._setup, self._keeps_examples = session.engine.setup, keeps_examples
        header, table = session.header, session.table
        self.metric = metric_of(self._setup)
        self._conditions = {
            mutator.name: Condition(number, mutator, header.levels or 1, header.settings["rng"])
            for number, mutator in enumerate(self._engine.mutators)
        }
        self._draws = draw_numbers(self._setup.seeds.compact)
        self._labels = torch.tensor(table.given_labels, device=self._setup.device)
        self._engine.target.budget.left = math.inf
        self._take_over(session.scores, (definition, session.proofs.answers or ""))
        self._limits = limits.after(self._engine.usage())
        #: For showing progress: the samples of all levels, and how many have yet to be run.
        self._total = self._left = 0

    def _take_over(self, stored: StoredScores, identity: tuple[str, str]) -> None:
        """Give the session all levels, with those of the stored results that still hold."""
        session = self._session
        levels = [CLEAN, *(level for each in self._conditions.values() for level in each.levels)]
        is_same = (stored.metric, stored.model_identity) == (self.metric, identity)
        kept = {level: stored.levels[level] for level in levels if level in stored.levels}
        if not (is_same and self._still_hold(kept)):
            kept = {}
        session.scores = StoredScores(
            self.metric,
            identity,
            {level: kept.get(level) or LevelScores.new(len(session.table)) for level in levels},
        )
        if lost := stored.work - session.scores.work:
            log.info(
                f"the model or a transformation has changed, so {lost:,} samples are run again."
            )
        session.pending |= session.scores.records(session.header)

    def reopen_for_gate(self) -> None:
        """Forget a finished measurement if the model may have changed without a trace.

        A black box may be a service, which can get worse on a few images alone. So a gate must
        not just repeat its earlier verdict.
        """
        session, traits = self._session, self._engine.target.traits
        is_checked = self.metric.is_mean and not (traits.opaque or traits.nondeterministic)
        is_finished = all(
            session.scores.is_done(each, session.table) for each in session.scores.levels
        )
        if is_finished and not (is_checked or self._engine.evaluator.is_repeatable):
            log.info("nothing shows that the model is unchanged, so the gate measures it again.")
            session.scores = session.scores.reopened()

    def _still_hold(self, stored: dict[Level, LevelScores]) -> bool:
        """Return whether a few results at each condition's last level come out the same again.

        A setting or a server may change a model, although its code and its answers for the seeds
        stay the same.
        """
        target = self._engine.target
        is_repeatable = self._engine.evaluator.is_repeatable
        if is_repeatable or target.traits.nondeterministic or not self.metric.is_mean:
            return True
        last = {level.condition: level for level in sorted(stored, key=lambda e: abs(e.number))}
        for level in last.values():
            old, new = stored[level], LevelScores.new(len(self._session.table))
            ids = np.flatnonzero(
                (old.statuses == Status.SCORED) & scored_seeds(self._session.table)
            )
            ids = ids[:: max(1, math.ceil(len(ids) / _RECHECKED_SEEDS))]
            if not len(ids):
                continue
            self._measure(level, ids, self._parameters(level), new)
            margin = _ROUNDING * np.nan_to_num(np.abs(old.values[ids])).mean()
            if not np.allclose(new.values[ids], old.values[ids], _ROUNDING, margin, equal_nan=True):
                return False
        return True

    def drive(self, interrupted: Callable[[], bool], commit: Callable[[], float]) -> Stopped:
        """Measure the levels, each condition's mildest first, until a limit or a signal."""
        session, table = self._session, self._session.table

        def save() -> float:
            session.pending |= session.scores.records(session.header)
            return commit()

        timer = CommitTimer(self._engine.counters, interrupted, save)
        order = list(dict.fromkeys(level.condition for level in session.scores.levels))
        waiting = [
            each for each in session.scores.levels if not session.scores.is_done(each, table)
        ]
        waiting.sort(key=lambda level: (order.index(level.condition), abs(level.number)))
        if not self.metric.is_mean:  # The answers of an unfinished level were not stored.
            session.scores.levels |= {level: LevelScores.new(len(table)) for level in waiting}
        self._total = len(session.scores.levels) * int(scored_seeds(table).sum())
        self._left = sum(len(self._open_seeds(level)) for level in waiting)
        if self._left < self._total:
            log.info(f"{self._total - self._left:,} of {self._total:,} samples are stored already.")
        try:
            for level in waiting:
                self._run_level(level, timer)
        except StopStep as stop:
            return stop.stopped
        except OutOfQueries:
            return "queries"
        finally:
            session.pending |= session.scores.records(session.header)
        return "done"

    def _run_level(self, level: Level, timer: CommitTimer) -> None:
        """Run the open seeds of one level. Raise `StopStep` at a limit or a signal."""
        condition = self._conditions.get(level.condition)
        scores, parameters = self._session.scores.levels[level], self._parameters(level)

        def tick() -> None:
            timer.add_elapsed(condition.number if condition else None)
            self._progress("Scoring", self._total - self._left, self._total)
            if timer.interrupted():
                raise StopStep("signal")
            if timer.is_due:
                timer.save()

        self._engine.target.budget.on_wait = tick
        answered: list[Answered | Summarised] = []
        for ids in self._batches(self._open_seeds(level)):
            tick()
            # A batch that is cut short stays open, so that its failures are not lost.
            new = LevelScores(scores.statuses.copy(), scores.values)
            parts, answers = self._measure(level, ids, parameters, new)
            if condition and self._session.table.usable[ids[0]]:
                self._count_and_keep(condition, level, parts)
            scores.statuses[ids] = new.statuses[ids]
            if not self.metric.is_mean:
                answered += [summarised(self._setup.task_plugin, each) for each in answers]
            self._left -= len(ids)
        if not self.metric.is_mean:
            self._divide_score(scores, answered, tick)
        timer.add_elapsed(condition.number if condition else None)

    def _divide_score(
        self, scores: LevelScores, answered: list[Answered | Summarised], tick: Callable[[], None]
    ) -> None:
        """Store each seed's part in a score that is no mean: of all seeds, and of its groups."""
        table = self._session.table
        divisions = [np.zeros(len(table), np.intp)]
        divisions += [each.numbers for each in groupings(self._session.header, table, ())]
        parts = np.full((len(divisions), len(table)), np.nan, np.float32)
        if answered and not (scores.statuses == Status.INVALID).any():
            # The draws put the seeds in a random order that is the same for another model.
            scorer, order = (
                SetScorer(self._setup.task_plugin, answered, tick),
                self._draws.cpu().numpy(),
            )
            parts = np.stack([scorer.parts(groups, order) for groups in divisions])
        scores.values, scores.grouped, scores.basis = parts[0], parts[1:], digest_of_seeds(table)

    def _open_seeds(self, level: Level) -> NDArray[np.intp]:
        is_open = self._session.scores.levels[level].statuses == Status.OPEN
        return np.flatnonzero(is_open & scored_seeds(self._session.table))

    def _batches(self, ids: NDArray[np.intp]) -> Iterator[NDArray[np.intp]]:
        """Yield seeds in batches that the limits allow. Raise `StopStep` at a limit.

        Seeds that already fail have no findings, so they get batches of their own.
        """
        is_usable, target = self._session.table.usable[ids], self._engine.target
        for waiting in (ids[is_usable], ids[~is_usable]):
            while len(waiting):
                usage = self._engine.usage()
                if stopped := self._limits.reached(usage):
                    raise StopStep(stopped)
                target.budget.left = self._limits.left("queries", usage)
                # Each sample must be able to pay for its confirmation, or its example is lost.
                affordable = self._limits.max_samples(usage, 1 + self._keeps_examples, 0)
                if not (rows := int(min(target.step_rows, affordable))):
                    raise StopStep("queries")
                yield waiting[:rows]
                waiting = waiting[rows:]

    def _parameters(self, level: Level) -> Tensor | None:
        condition = self._conditions.get(level.condition)
        return condition.parameters(level, self._draws) if condition else None

    def _measure(
        self, level: Level, ids: NDArray[np.intp], parameters: Tensor | None, scores: LevelScores
    ) -> tuple[list[Evaluated], list[Answered]]:
        """Run some seeds at a level, and write their results into `scores`."""
        evaluator, condition = self._engine.evaluator, self._conditions.get(level.condition)
        seed_ids = torch.from_numpy(ids).to(self._setup.device)
        if condition and parameters is not None:
            samples = condition.samples(seed_ids, parameters[seed_ids])
        else:
            samples = seed_samples(self._setup.seeds, seed_ids)
        with evaluator.target.on_reference():  # A score is that of the model as its user runs it.
            is_alone = evaluator.target.traits.nondeterministic
            parts = evaluator.evaluate(samples, alone=is_alone) if samples else []
        if sum(len(part.samples) for part in parts) < len(samples):
            error = evaluator.crashes.last_error
            cause = error.cause if error else "the model raised."
            raise ModelError(cause, "It does so only at times. Try again when it is steady.")
        scores.statuses[ids], answers = Status.REJECTED, []
        for part in parts:
            rows = part.results.seed_ids
            scores.statuses[rows] = Status.INVALID
            if part.trial is not None:
                answer, labels = answer_of(part.trial), self._full_labels(part.samples, condition)
                if self.metric.is_mean:
                    scores.values[rows] = seed_scores(self._setup.task_plugin, answer, labels)
                scores.statuses[rows[evaluator.is_finite(answer).cpu().numpy()]] = Status.SCORED
                answers.append(Answered(rows, answer, labels))
        return parts, answers

    def _full_labels(self, samples: Samples, condition: Condition | None) -> Tensor:
        """Return the right answers, also with the parts that the model gets wrong on the seed."""
        if self._session.table.full_labels is None:
            return samples.labels
        full = with_answers(samples, self._labels[samples.seed_ids], samples.seed_scores)
        return (condition.mutator.expected(full) if condition else full).labels

    def _count_and_keep(self, condition: Condition, level: Level, parts: list[Evaluated]) -> None:
        """Count the samples of seeds that pass unchanged, and keep their confirmed failures."""
        engine, number, found = self._engine, condition.number, []
        for part in parts if self._keeps_examples and condition.is_in_range(level) else ():
            candidates = engine.candidates(number, part)
            if candidates:
                rows = torch.arange(len(part.samples), device=self._setup.device)
                admitted = engine.evaluator.admit(replace(part.samples, mutant_rows=rows))
                changed = admitted.mutant_rows[admitted.distances > 0].cpu().numpy()
                candidates = candidates.take(np.isin(candidates.rows, changed))
            found.append((part, engine.evaluator.confirm(part, candidates)))
        for part in parts:
            results = part.results
            engine.count(number, results)
            engine.seed_flags.attempted[number, results.seed_ids] = True
            engine.seed_flags.failed[number, results.seed_ids[results.failed.any(0)]] = True
        for part, confirmed in found:
            engine.keep(number, part, confirmed)
