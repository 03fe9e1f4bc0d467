"""The fuzzing loop. It passes whole batches between components, which supply every technique.

Each step calls `_select`, `_mutate` and `_judge_and_keep`. Findings and the queue stay in memory
until the next commit, which `campaign/session.py` makes.
"""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from fuzzcore.contracts.batches import Samples
from fuzzcore.contracts.mutation import Step
from fuzzcore.contracts.setup import Setup
from fuzzcore.corpus.schema.counters import PAIR_BASE, Counters, SeedFlags, add_to
from fuzzcore.corpus.schema.findings import FindingRecord
from fuzzcore.corpus.schema.queue import NONE
from fuzzcore.corpus.summary import Stopped
from fuzzcore.engine.budget import CommitTimer, Limits, StopStep, Usage
from fuzzcore.engine.coverage import CoverageFeedback
from fuzzcore.engine.evaluator import Candidates, Evaluated, Evaluator, Results
from fuzzcore.engine.finding_index import FindingIndex
from fuzzcore.engine.guards import GuardedScheduler
from fuzzcore.engine.mutation import ModelAccess, constrain
from fuzzcore.engine.mutator_guard import CheckedMutants, GuardedMutator
from fuzzcore.engine.mutator_schedule import (
    Attempts,
    MutatorSchedule,
    RoundRobin,
    Turn,
    gradient_seeds,
)
from fuzzcore.engine.projection import ProjectionCheck
from fuzzcore.engine.queue import InputQueue
from fuzzcore.engine.triggers import with_triggers
from fuzzcore.errors import ModelRaised, OutOfMemory, RunError, log
from fuzzcore.target.executor import Executor
from fuzzcore.target.queries import OutOfQueries

_MOST_EMPTY_STEPS = 200
#: `Queue.least_picks` is this share of a full step, whose size follows the model's cost.
_LEAST_SHARE_OF_STEP = 1 / 8
#: If a tracker needs each parent to be run too, this many cheap mutants share one parent.
_MUTANTS_PER_PAIRED_PARENT = 4
#: Scales the noise of random rounding to under half a grid step, so a value on the grid is kept.
_ROUNDING_NOISE = 0.99
#: Seeds are run again for a trigger only once the search has made this many queries for each.
_WORK_PER_SEED_READ = 2
#: A step that waits for the model is not stopped before this time, since that wastes its queries.
_PATIENCE_SECONDS = 3.0


@dataclass
class Engine:
    """A campaign's components and their state. `fuzz` runs the loop on them."""

    setup: Setup
    queue: InputQueue
    scheduler: GuardedScheduler
    #: All mutators. Those that are marked `proof_only` come last, and are never scheduled.
    mutators: Sequence[GuardedMutator]
    schedule: MutatorSchedule
    round_robin: RoundRobin
    evaluator: Evaluator
    coverage: CoverageFeedback
    findings: FindingIndex
    rng: torch.Generator
    #: `counters` is what this random stream has counted, and `earlier` the sum of earlier streams.
    counters: Counters
    earlier: Counters
    limits: Limits
    model_id: str
    #: The campaign's time at the last new finding or coverage.
    last_progress: float = 0.0
    #: The number of consecutive steps that gave no sample.
    _empty_steps: int = field(default=0, init=False)
    _projection_checks: dict[GuardedMutator, ProjectionCheck] = field(init=False)

    def __post_init__(self) -> None:
        self._projection_checks = {m: ProjectionCheck(self.setup, m) for m in self.mutators}

    @property
    def target(self) -> Executor:
        return self.evaluator.target

    @property
    def seed_flags(self) -> SeedFlags:
        return self.findings.seed_flags

    @property
    def _extra_queries(self) -> int:
        """A sample may also take a query for its confirmation, and one for its parent."""
        return 2 if self.coverage.pairwise else 1

    def usage(self) -> Usage:
        """Add the latest queries to the counters, and return what the campaign has spent."""
        counters, earlier = self.counters, self.earlier
        counters.queries += self.target.budget.collect()
        counters.surrogate_queries += sum(m.budget.collect() for m in self.target.surrogates)
        seconds = earlier.seconds + counters.seconds
        return Usage(
            samples=int(earlier.samples.sum() + counters.samples.sum()),
            queries=earlier.queries + counters.queries,
            time=seconds,
            plateau=seconds - self.last_progress,
        )

    def seconds_left(self) -> float:
        """Return the time until --time or --plateau is reached."""
        return min(self.limits.left(name, self.usage()) for name in ("time", "plateau"))

    def reason_to_stop(self, timer: CommitTimer) -> Stopped | None:
        """Return the limit that is reached, or "signal" after a signal to stop, or else None."""
        return self.limits.reached(self.usage()) or ("signal" if timer.interrupted() else None)

    def progress_key(self) -> object:
        """Return a value that changes with each new finding, and whenever coverage grows."""
        return self.findings.last_new_seconds, self.coverage.totals()

    def owner(self, mutator: int) -> int:
        """Return which mutator may use this mutator's mutants as parents.

        Outside the ball, only the mutator itself may. In the ball any may, and the result is NONE.
        """
        return NONE if self.mutators[mutator].component.region == "ball" else mutator

    def fuzz(
        self,
        interrupted: Callable[[], bool],
        commit: Callable[[], float],
        seconds: float = math.inf,
    ) -> Stopped | None:
        """Run until a limit or an interruption, and return which it was.

        Args:
            interrupted: Returns whether a signal has come.
            commit: Saves, and returns the seconds that this took. It is not called at the end.
            seconds: After this time the loop pauses, and returns None.
        """
        timer, progress = CommitTimer(self.counters, interrupted, commit), self.progress_key()
        self.seed_flags.random[:] = [mutator.component.unguided for mutator in self.mutators]
        pause_at = self.counters.seconds + seconds
        self._note_delays()
        while not (stopped := self.reason_to_stop(timer)) and self.counters.seconds < pause_at:
            if timer.is_due:
                timer.save()
            queries_before = self.usage().queries
            try:
                turn, for_gate = self._next_turn()
                is_for_gate = (
                    for_gate is not None or self.mutators[turn.mutator].component.delays_gate
                )
                samples = self._step(turn, for_gate, timer)
            except OutOfQueries:
                return "queries"
            except StopStep as stop:
                self.seed_flags.disregard(self.usage().queries - queries_before)
                if stop.__cause__:
                    raise stop.__cause__ from stop.__cause__.__cause__
                return stop.stopped
            self._note_delays()
            before, progress = progress, self.progress_key()
            if progress != before:
                self.last_progress = self.usage().time
            # A turn for a gate may be empty without harm: its seeds may have no valid mutants, and
            # its goals may be out of reach.
            if samples or not is_for_gate:
                self._require_samples(samples)
        return stopped

    def keep(
        self,
        mutator: int,
        part: Evaluated,
        confirmed: Candidates,
        stored: Sequence[FindingRecord] = (),
    ) -> int:
        """Add confirmed failures to the findings, and return how many findings are new.

        If the mutator was removed, `stored` has each failure's old finding, which describes it.
        """
        if not confirmed:
            return 0
        evidence = self.evaluator.evidence(part, confirmed, self.mutators[mutator], self.model_id)
        for place, old in enumerate(stored):
            new, example = evidence[place]
            evidence[place] = new.described_like(old), example
        self.findings.add_pairs(part.results.pairs[confirmed.rows])
        return self.findings.keep(evidence, self.usage())

    def with_triggers(self, part: Evaluated) -> Evaluated:
        """Return a batch, which has `coverage.readings`, with the triggers of its failures."""
        inactive = self.coverage.inactive
        if inactive is None or self.coverage.is_too_early_for_triggers(self._work()):
            return part

        def read_seeds(count: int) -> None:
            if count - inactive.seeds_read > self._work() / _WORK_PER_SEED_READ:
                raise OutOfQueries
            self.coverage.read_seeds(count)

        return with_triggers(part, self.evaluator, inactive, read_seeds)

    def count(self, mutator: int, results: Results, is_unguided: bool = False) -> None:
        """Add a judged batch to the counters. Unguided samples also estimate a failure rate."""
        counters, failed = self.counters, results.failed.any(0)
        counters.samples[mutator] += failed.size
        counters.failures[mutator] += failed.sum()
        counters.abstained[mutator] += (results.abstained.any(0) & ~failed).sum()
        if is_unguided:
            counters.unguided_samples[mutator] += failed.size
            counters.unguided_failures[mutator] += failed.sum()
        pairs, counts = np.unique(results.pairs[failed & (results.pairs >= 0)], return_counts=True)
        for pair, count in zip(pairs.tolist(), counts.tolist(), strict=True):
            counters.confusion[divmod(pair, PAIR_BASE)] += count
        self.seed_flags.tried[mutator, results.seed_ids] = True
        self.note_other_answers(results)

    def note_other_answers(self, results: Results) -> None:
        """Set `answer_changed` if the model's answer for a sample differs from that for its seed.

        A gate needs this to notice a model that gives every input the same answer.
        """
        if self.seed_flags.answer_changed[0]:
            return
        before = self.setup.seeds.scores[torch.from_numpy(results.seed_ids)].cpu().numpy()
        if self.setup.task_plugin.has_classes:
            differs = ((results.predicted >= 0) & (results.predicted != before.argmax(1))).any()
        else:
            differs = not np.allclose(results.scores, before, rtol=1e-5, atol=0)
        self.seed_flags.answer_changed[0] = differs

    def _note_delays(self) -> None:
        """Record for the gate whether a mutator has yet to try something that may hide a fault."""
        is_delayed = any(mutator.delays_gate for mutator in self.schedule.mutators)
        delays = self.seed_flags.delays
        seeds = self.round_robin.seed_ids
        delays[seeds] += delays[seeds] % 2 != is_delayed

    def _next_turn(self) -> tuple[Turn, Tensor | None]:
        """Choose the next mutator and its batch size.

        If the turn is for seeds that lack a real attempt, the parents' queue positions are returned
        too, and otherwise None. Raise `OutOfQueries` if no mutator can afford a sample.
        """
        usage = self.usage()
        self.target.budget.left = self.limits.left("queries", usage)
        affordable = [
            self.limits.max_samples(usage, 1 + mutator.queries, self._extra_queries)
            for mutator in self.schedule.mutators
        ]
        too_early = (
            self.coverage.solvers if self.coverage.is_too_early_to_solve(self._work()) else ()
        )
        self.schedule.set_idle([m.component.is_idle or m in too_early for m in self.mutators])
        samples = self.earlier.samples + self.counters.samples
        rejected = self.earlier.rejected + self.counters.rejected
        attempts = Attempts(self.target, self.queue, self.scheduler, self.schedule, self.mutators)
        if self.schedule.has_tried_all and (need := attempts.next_need(usage.queries)):
            only = [most if n == need.mutator else 0 for n, most in enumerate(affordable)]
            if turn := self.schedule.next_turn(samples, rejected, only):
                entries = attempts.entries_for(
                    need, turn.rows, self.round_robin.seed_ids, self.owner(need.mutator)
                )
                return turn._replace(rows=len(entries)), entries
        first_choice = affordable if self._empty_steps else attempts.for_first_visits(affordable)
        for allowed in (first_choice, affordable):
            if turn := self.schedule.next_turn(samples, rejected, allowed):
                return turn, None
        raise OutOfQueries

    def _step(self, turn: Turn, for_gate: Tensor | None, timer: CommitTimer) -> int:
        """Run one batch, and return its number of samples.

        `for_gate` holds the queue positions of the parents that `Attempts` chose. If it is None,
        `_select` picks the parents.
        """
        number, mutator = turn.mutator, self.mutators[turn.mutator]
        access, tick = ModelAccess(self.evaluator), self._make_tick(number, timer)
        picked, rounds = self._select(number, turn.rows) if for_gate is None else (for_gate, None)
        spare = self.target.budget.left - len(picked) * (1 + self._extra_queries)
        step = access.make_step(self.rng, tick, max(spare, len(picked) * mutator.component.queries))
        costs = torch.full_like(picked, mutator.component.cost, dtype=torch.float32)
        seed_ids = self.queue.columns["seed_ids"]
        visited = seed_ids[picked].cpu().numpy()
        samples_before, yielded, for_closer = int(self.counters.samples[number]), 0.0, 0.0
        try:
            samples, mutants = self._mutate(mutator, picked, rounds, step, for_gate is not None)
            entries, yielded = picked[mutants.parents], mutants.gain
            if len(entries) and not (check := self._projection_checks[mutator]).is_done:
                check.observe(self.queue.parents(entries), mutants.inputs, access.took_gradients)
            attempted = seed_ids[entries].cpu().numpy()
            costs = costs if mutants.costs is None else mutants.costs
            for_closer = self.queue.charge(picked, costs)
            rejected = max(len(picked), len(entries)) - len(samples)
            if len(samples) > turn.max_samples:
                samples = samples.take(slice(int(turn.max_samples)))
            if samples:
                yielded += self._judge_and_keep(number, samples, entries)
            self.seed_flags.attempted[number, attempted] = True
            access.count_gradient_steps(self.seed_flags, number, visited, mutants)
            self.counters.rejected[number] += rejected
            self.coverage.show_more_seeds(self._work())
        except ModelRaised as error:
            if isinstance(error, OutOfMemory) and turn.rows > 1:
                log.info(f"{turn.rows} mutants at a time do not fit in memory. Trying half.")
                self.schedule.halve(turn)
                return 0
            self.evaluator.crashes.drop_batch(error, self.queue.parents(picked[:1]).seeds)
        if for_gate is None:
            self.schedule.record_yield(number, float(costs.sum()), for_closer, yielded)
        if rounds is not None or for_gate is not None:
            np.add.at(self.seed_flags.visits[number], visited, 1)
        timer.add_elapsed(number)
        return int(self.counters.samples[number]) - samples_before

    def _work(self) -> float:
        """Return what the samples have cost, as declared. A resume's checks add nothing."""
        costs = [mutator.component.cost for mutator in self.mutators]
        return float((self.earlier.samples + self.counters.samples) @ costs)

    def _select(self, mutator: int, rows: int) -> tuple[Tensor, Tensor | None]:
        """Return the parents' queue positions and, if the mutator goes in rounds, their rounds."""
        component = self.mutators[mutator].component
        if component.in_rounds:
            return self.round_robin.following(self.seed_flags.visits[mutator], rows)
        entries = self.queue.open_to(self.owner(mutator), component.from_seeds)
        is_suited = gradient_seeds(self.seed_flags, self.mutators) == component.chooses_distance
        suited = torch.from_numpy(is_suited).to(self.setup.device)
        least = math.ceil(_LEAST_SHARE_OF_STEP * self.target.step_rows / component.cost)
        view = replace(self.queue.view(entries, component.cost), _suited=suited, least_picks=least)
        if self.mutators[mutator].is_owner:  # Other mutators' samples fill none of its cells.
            view = replace(view, _tried=torch.from_numpy(self.seed_flags.tried[mutator]).to(suited))
        copies = math.ceil(_MUTANTS_PER_PAIRED_PARENT / view.cost) if self.coverage.pairwise else 1
        picked = self.mutators[mutator].pick_parents(view, math.ceil(rows / copies), self.rng)
        if picked is None:
            picked = self.scheduler.select(view, math.ceil(rows / copies), self.rng)
        picked = picked.repeat(copies)[:rows]
        return picked if entries is None else entries[picked], None

    def _mutate(
        self,
        mutator: GuardedMutator,
        picked: Tensor,
        rounds: Tensor | None,
        step: Step,
        is_for_gate: bool,
    ) -> tuple[Samples, CheckedMutants]:
        """Mutate the `picked` queue entries, and return the mutants that are admitted.

        Also return all mutants, admitted or not, which `mutant_rows` indexes.
        """
        component, space = mutator.component, self.setup.space
        parents = self.queue.parents(picked, component.note_size, rounds)
        # Random samples count for a gate. Beside a guided search, that is all that they are for.
        is_for_gate |= self.scheduler.component.completes_attempts and not all(
            each.from_seeds for each in self.schedule.mutators
        )
        fills_ball = is_for_gate and component.unguided and component.region == "ball"
        if fills_ball:
            # Samples on spheres of these radii fill the ball evenly, and so miss no inner part.
            draws = torch.rand(len(picked), generator=self.rng, device=self.setup.device)
            parents.radii = parents.radii * draws ** (1 / space.size)
        with self.target.low_precision():
            made = mutator.mutate(parents, step)
        mutants = made.inputs
        if fills_ball and space.levels:
            # Without random rounding, changes of under half a grid step would all round to zero.
            noise = torch.rand(mutants.shape, generator=self.rng, device=mutants.device)
            mutants = mutants + noise.sub_(0.5).mul_(_ROUNDING_NOISE / space.levels)
        # The mutator was free to change its parents, so they are read again.
        parents = self.queue.parents(picked[made.parents])
        keeps_radii = not component.chooses_distance
        samples = constrain(self.setup, parents, mutants, made.notes, component.region, keeps_radii)
        return self.evaluator.admit(samples, mutator), made

    def _judge_and_keep(self, mutator: int, batch: Samples, entries: Tensor) -> float:
        """Judge a batch, confirm and keep its findings, and queue the rows that gain coverage.

        Returns the batch's yield, which is its number of new findings plus its gain in coverage.
        Nothing is kept until every component has answered, since any of them may raise.
        """
        guarded, gains = self.mutators[mutator], torch.zeros_like(entries, dtype=torch.float32)
        with self.target.low_precision():
            parts = self.evaluator.evaluate(batch, self.coverage.readings)
        judged = []
        for part in parts:
            found, gaining, rows = self._confirm(mutator, part), [], part.samples.mutant_rows
            if part.trial is not None:
                gaining = self.coverage.update(part.trial, entries[rows])
            for cells in gaining:
                gains.index_add_(0, rows, cells.gains)
            judged.append((part, found, gaining))
        guarded.learn(gains)
        self.queue.reward(entries[gains > 0])
        # No other mutator may build on a transformation, so it is queued only for its own mutator.
        is_queued = batch.region == "ball" or not guarded.component.from_seeds
        new_findings = 0
        for part, found, gaining in judged:
            self._count_search(mutator, part)
            new_findings += sum(self.keep(mutator, exact, confirmed) for exact, confirmed in found)
            if part.trial is not None and is_queued:
                self.coverage.enqueue(part.trial, gaining, self.owner(mutator))
            if part.trial is not None:
                self.coverage.show_solvers(part.trial, guarded)
        return new_findings + float(gains.sum())

    def _confirm(self, mutator: int, part: Evaluated) -> list[tuple[Evaluated, Candidates]]:
        """Return the failures that would add to the findings, and that happen again.

        With --bfloat16, the first answers only choose the rows that are run in full precision.
        """
        parts, inactive = [part], self.coverage.inactive
        if self.target.bfloat16:
            rows = np.unique(self.candidates(mutator, part).rows)
            if inactive and inactive.mask.any():
                is_suspect = inactive.suspects(part).any(1).cpu().numpy()
                rows = np.union1d(rows, (is_suspect & part.results.significant.any(0)).nonzero())
            rows = rows[: int(min(len(rows), self.target.budget.left))]
            again = part.samples.take(torch.from_numpy(rows).to(self.setup.device))
            parts = self.evaluator.evaluate(again, self.coverage.readings) if again else []
        return [
            (each, self.evaluator.confirm(each, self.candidates(mutator, each)))
            for each in map(self.with_triggers, parts)
        ]

    def candidates(self, mutator: int, part: Evaluated) -> Candidates:
        """Return the failures of a batch that would add to the findings, if they are confirmed."""
        guarded, extents = self.mutators[mutator], None
        if guarded.has_amount and part.results.failed.any():
            extents = guarded.extents(part.samples.notes).cpu().numpy()
        return self.findings.candidates(mutator, part.results, extents)

    def _count_search(self, mutator: int, part: Evaluated) -> None:
        """Like `count`, but also record for each seed what gates and targeted attacks need."""
        guarded, results, flags = self.mutators[mutator], part.results, self.seed_flags
        aims = guarded.aims(part.samples.notes)
        if aims is not None and self.setup.task_plugin.has_classes:
            self.counters.aimed[mutator] += len(aims)
            hits = results.significant.any(0) & (results.predicted == aims)
            flags.on_target[mutator, results.seed_ids[hits]] = True
        is_unguided = guarded.component.unguided and self.scheduler.component.unguided
        self.count(mutator, results, is_unguided and not self.target.bfloat16)
        flags.failed[mutator, results.seed_ids[results.failed.any(0)]] = True
        add_to(flags.judged[mutator], results.seed_ids[~results.abstained.any(0)])
        if part.samples.region == "ball" and self.schedule.is_guided_in_ball:
            flags.add_slacks(mutator, results.seed_ids, results.slacks)
        self.queue.tried[part.samples.seed_ids] = True

    def _make_tick(self, mutator: int, timer: CommitTimer) -> Callable[[], None]:
        """Return `Step.tick` for the coming step, and have the budget call it during long waits."""
        tick, started = partial(self._tick, mutator, timer, self.rng.get_state()), time.monotonic()

        def tick_if_late() -> None:
            if time.monotonic() - started > _PATIENCE_SECONDS:
                tick()

        self.target.budget.on_wait = tick_if_late
        return tick

    def _tick(self, mutator: int, timer: CommitTimer, rng_before: Tensor) -> None:
        """In the middle of a step, raise `StopStep` at a limit or a signal, or commit if it is due.

        The generator is saved as it was before the step, so that a resume repeats the whole step.
        """
        timer.add_elapsed(mutator)
        stopped = self.reason_to_stop(timer)
        # The step was planned within the limit on queries, and may end exactly on it.
        if stopped and stopped != "queries":
            self.rng.set_state(rng_before)
            raise StopStep(stopped)
        if timer.is_due:
            rng_now = self.rng.get_state()
            self.rng.set_state(rng_before)
            try:
                timer.save()
            except RunError as error:  # As a RunError it would be blamed on the mutator.
                raise StopStep("error") from error
            self.rng.set_state(rng_now)

    def _require_samples(self, samples: int) -> None:
        """Count the consecutive steps without `samples`, and raise `RunError` after too many."""
        crashes = self.evaluator.crashes
        self._empty_steps = 0 if samples else self._empty_steps + 1
        if samples:
            crashes.last_error = None
        if self._empty_steps < _MOST_EMPTY_STEPS:
            return
        if crashes.last_error:
            raise RunError(
                f"{_MOST_EMPTY_STEPS} batches in a row gave no sample: {crashes.last_error.cause}",
                "The model raises for all inputs but the seeds. Fix it, or use other mutators.",
            )
        names = ", ".join(f"'{mutator.name}'" for mutator in self.mutators)
        raise RunError(
            f"for {_MOST_EMPTY_STEPS} batches in a row, every mutant from {names} was rejected "
            "or equal to its seed, or its batch was dropped, so the model is not being tested.",
            "Changes that are too small round away on the grid: raise --radius or the mutator's "
            "strength or range. If a mutator or an oracle is set to reject samples, set it not to. "
            "If a mutator follows gradients and they are zero or mislead, add one that does not. "
            "Outside the ball, a row is rejected if it leaves its bounds or changes a frozen "
            "feature: widen those with --features or, if the changes are noise, declare "
            "additive = True.",
        )
