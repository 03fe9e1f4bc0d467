"""The fuzzing loop. It passes whole batches between components, and names no technique."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from fuzzcore.corpus.queue import NONE
from fuzzcore.corpus.summary import Stopped
from fuzzcore.corpus.tally import Marks, Tally
from fuzzcore.engine.batches import Samples
from fuzzcore.engine.confirm import Confirmer
from fuzzcore.engine.evidence import Judge, evidence_for
from fuzzcore.engine.examiner import Examiner
from fuzzcore.engine.feedback import Feedback, readings_for
from fuzzcore.engine.findings import Findings, Leads
from fuzzcore.engine.guards import GuardedMutator, GuardedScheduler
from fuzzcore.engine.isolation import Isolator
from fuzzcore.engine.limits import Limits, Spent
from fuzzcore.engine.mutation import Step
from fuzzcore.engine.pacing import Pacing, Turn
from fuzzcore.engine.pool import Pool
from fuzzcore.engine.pulse import Halt, Pulse
from fuzzcore.engine.results import Results
from fuzzcore.engine.rounds import Rounds
from fuzzcore.engine.setup import Setup
from fuzzcore.errors import ModelRaised, OutOfMemory, RunError, log
from fuzzcore.target.target import OutOfQueries

_MOST_EMPTY_STEPS = 200
_MUTANTS_PER_PAIRED_PARENT = 4


@dataclass
class Engine:
    setup: Setup
    pool: Pool
    scheduler: GuardedScheduler
    mutators: Sequence[GuardedMutator]
    pacing: Pacing
    rounds: Rounds
    examiner: Examiner
    isolator: Isolator
    confirmer: Confirmer
    feedback: Feedback
    findings: Findings
    rng: torch.Generator
    #: This origin's counters, and the sum of all earlier origins'.
    tally: Tally
    past: Tally
    limits: Limits
    model_id: str
    #: The campaign's time at the last new finding or coverage.
    last_news: float = 0.0
    _empty_steps: int = 0

    @property
    def marks(self) -> Marks:
        return self.findings.marks

    def fuzz(
        self,
        interrupted: Callable[[], bool],
        commit: Callable[[], float],
        seconds: float = math.inf,
    ) -> Stopped | None:
        """Run until a limit or an interruption. After `seconds` it pauses, and returns None.

        `commit` returns the seconds that saving took. The caller makes the last one.
        """
        pulse, achieved = Pulse(self.tally, interrupted, commit), self.achieved()
        pause_at = self.tally.seconds + seconds
        while not (stopped := self._stopped(pulse)) and self.tally.seconds < pause_at:
            if pulse.is_due:
                pulse.save()
            try:
                samples = self._step(self._next_turn(), pulse)
            except OutOfQueries:
                return "queries"
            except Halt as halt:
                if halt.__cause__:
                    raise halt.__cause__ from halt.__cause__.__cause__
                return halt.stopped
            if achieved != (achieved := self.achieved()):
                self.last_news = self.spent().time
            self._empty_steps = 0 if samples else self._empty_steps + 1
            if samples:
                self.isolator.excuse = None
            elif self._empty_steps >= _MOST_EMPTY_STEPS:
                raise self._stalled()
        return stopped

    def _stopped(self, pulse: Pulse) -> Stopped | None:
        return self.limits.reached(self.spent()) or ("signal" if pulse.interrupted() else None)

    def _tick(self, pulse: Pulse, mutator: int, rng_before: Tensor) -> None:
        """Within a step. What is saved lies before it, so that a resume makes the step anew."""
        pulse.book(mutator)
        # The step was planned within the limit on queries, and may end exactly on it.
        if (stopped := self._stopped(pulse)) and stopped != "queries":
            self.rng.set_state(rng_before)
            raise Halt(stopped)
        if pulse.is_due:
            rng_now = self.rng.get_state()
            self.rng.set_state(rng_before)
            try:
                pulse.save()
            except RunError as error:
                raise Halt("error") from error  # or the mutator would be blamed
            self.rng.set_state(rng_now)

    def spent(self) -> Spent:
        target = self.examiner.target
        self.tally.queries += target.take_queries()
        self.tally.surrogate_queries += sum(model.take_queries() for model in target.surrogates)
        seconds = self.past.seconds + self.tally.seconds
        return Spent(
            samples=int(self.past.samples.sum() + self.tally.samples.sum()),
            queries=self.past.queries + self.tally.queries,
            time=seconds,
            plateau=seconds - self.last_news,
        )

    def _next_turn(self) -> Turn:
        spent = self.spent()
        self.examiner.target.allowance = self.limits.left("queries", spent)
        possible = 1 + self.feedback.pairwise  # a confirmation, and a parent
        room = [self.limits.room(spent, 1 + m.queries, possible) for m in self.pacing.mutators]
        so_far = self.past.samples + self.tally.samples, self.past.rejected + self.tally.rejected
        if turn := self.pacing.next_turn(*so_far, room):
            return turn
        raise OutOfQueries

    def _step(self, turn: Turn, pulse: Pulse) -> int:
        """One batch; returns its samples."""
        number, target = turn.mutator, self.examiner.target
        tick = partial(self._tick, pulse, number, self.rng.get_state())
        target.tick = partial(pulse.when_late, tick, time.monotonic())
        models = target.logits, [surrogate.logits for surrogate in target.surrogates]
        step = Step(self.rng, target.gradient, target.joint_gradient, *models, tick)
        picked, rounds = self._pick(number, turn.rows)
        seed_ids, before = self.pool.columns["seed_ids"], int(self.tally.samples[number])
        visited, yielded = seed_ids[picked].cpu().numpy(), 0.0
        try:
            drawn, entries = self._draw(self.mutators[number], picked, rounds, step)
            attempted = seed_ids[entries].cpu().numpy()
            self.pool.charge(picked, self.mutators[number].component.cost)
            if samples := drawn.first(turn.room):
                yielded = self._test(number, samples, entries)
            self.marks.attempted[number, attempted] = True
            self.tally.rejected[number] += max(turn.rows, len(entries)) - len(drawn)
        except ModelRaised as error:
            if isinstance(error, OutOfMemory) and turn.rows > 1:
                log.info(f"{turn.rows} mutants at a time do not fit in memory. Trying half.")
                self.pacing.halve(turn)
                return 0
            self.isolator.forgive(error, self.pool.parents(picked[:1]).seeds)
        self.pacing.settle(turn, yielded)
        if rounds is not None:
            np.add.at(self.marks.visits[number], visited, 1)
        pulse.book(number)
        return int(self.tally.samples[number]) - before

    def _test(self, mutator: int, batch: Samples, entries: Tensor) -> float:
        """Returns the batch's yield. Nothing is kept until every component has had its say."""
        gains, judged = torch.zeros_like(entries, dtype=torch.float32), []
        readings = readings_for(self.feedback.trackers)
        for samples, trial, results in list(self.isolator.examine(batch, readings)):
            leads, answers = self.findings.leads(mutator, results), []
            if trial is not None:
                leads = self.confirmer.confirm(samples, results, leads)
                answers = self.feedback.score(trial, entries[samples.mutant_rows])
            for answer in answers:
                gains.index_add_(0, samples.mutant_rows, answer.gains)
            judged.append((samples, trial, results, leads, answers))
        self.mutators[mutator].learn(gains)
        self.pool.reward(entries[gains > 0])
        # No other mutator may build on a transformation, so it is queued only for its own.
        is_queued = batch.region == "ball" or not self.mutators[mutator].component.from_seeds
        new_findings = 0
        for samples, trial, results, leads, answers in judged:
            self._count(mutator, samples, results)
            new_findings += self.keep(mutator, samples, results, leads)
            if trial is not None and is_queued:
                self.feedback.admit(trial, answers, self.owner(mutator))
        return new_findings + float(gains.sum())

    def owner(self, mutator: int) -> int:
        return NONE if self.mutators[mutator].component.region == "ball" else mutator

    def _pick(self, mutator: int, rows: int) -> tuple[Tensor, Tensor | None]:
        """Places in the queue and, for a mutator that goes in rounds, the round of each."""
        component = self.mutators[mutator].component
        if component.in_rounds:
            return self.rounds.following(self.marks.visits[mutator], rows)
        seeds = torch.arange(self.pool.seeds, device=self.setup.device)
        entries = seeds if component.from_seeds else self.pool.open_to(self.owner(mutator))
        queue = self.pool.queue(entries, component.cost)
        # Where each parent must be run too, a few cheap mutants share that query.
        copies = math.ceil(_MUTANTS_PER_PAIRED_PARENT / queue.cost) if self.feedback.pairwise else 1
        picked = self.scheduler.select(queue, -(rows // -copies), self.rng).repeat(copies)[:rows]
        return picked if entries is None else entries[picked], None

    def _draw(
        self, mutator: GuardedMutator, picked: Tensor, rounds: Tensor | None, step: Step
    ) -> tuple[Samples, Tensor]:
        """The mutants that are worth running, and the queue entry of every mutant."""
        component = mutator.component
        mutants, rows, notes = mutator.mutate(
            self.pool.parents(picked, component.note_size, rounds), step
        )
        parents = self.pool.parents(picked[rows])
        samples = parents.bear(mutants, notes, component.region, self.setup.ball)
        return self.examiner.screen(mutator.admitted(samples)), picked[rows]

    def _count(self, mutator: int, samples: Samples, results: Results) -> None:
        guarded = self.mutators[mutator]
        if (aims := guarded.aims(samples.notes)) is not None:
            results.count_aims(self.tally, self.marks, mutator, aims)
        is_unguided = guarded.component.unguided and self.scheduler.component.unguided
        results.count(self.tally, mutator, is_unguided)
        self.marks.tried[mutator, results.seed_ids] = True
        self.pool.tried[samples.seed_ids] = True

    def keep(self, mutator: int, samples: Samples, results: Results, leads: Leads) -> int:
        """Store confirmed leads. Returns the number of new findings."""
        judges: list[Judge] = [*self.examiner.oracles, self.isolator]
        evidence = evidence_for(
            leads, samples, results, self.mutators[mutator], judges, self.model_id
        )
        if evidence:
            self.findings.add_pairs(results.pairs[leads.rows])
        return self.findings.keep(evidence, self.spent().time) if evidence else 0

    def achieved(self) -> object:
        """Changes with each new finding, and whenever coverage grows."""
        return self.findings.last_new_seconds, self.feedback.coverage()

    def _stalled(self) -> RunError:
        if excuse := self.isolator.excuse:
            return RunError(
                f"{_MOST_EMPTY_STEPS} batches in a row gave no sample: {excuse.cause}",
                "It answers for seeds only. Mend that, or use mutators that do not call it so.",
            )
        names = ", ".join(f"'{mutator.name}'" for mutator in self.mutators)
        return RunError(
            f"for {_MOST_EMPTY_STEPS} batches in a row, every mutant from {names} was rejected "
            "or equal to its seed, or its batch was dropped, so the model is not being tested.",
            "Changes that are too small round away on the grid: raise --radius or the mutator's "
            "strength or range. If a mutator or an oracle is set to reject samples, set it not to. "
            "If a mutator follows gradients and they are all zero, add one that does not.",
        )
