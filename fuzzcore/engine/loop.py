"""The fuzzing loop. It passes whole batches between components, and names no technique."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from fuzzcore.corpus.summary import Stopped
from fuzzcore.engine.batches import Samples
from fuzzcore.engine.confirm import Confirmer
from fuzzcore.engine.evidence import entries_for
from fuzzcore.engine.examiner import Examiner
from fuzzcore.engine.feedback import Feedback, readings_for
from fuzzcore.engine.findings import Findings, Leads
from fuzzcore.engine.guards import GuardedMutator, GuardedScheduler
from fuzzcore.engine.limits import Limits, Spent
from fuzzcore.engine.mutation import Step
from fuzzcore.engine.pacing import Pacing, Turn
from fuzzcore.engine.pool import NONE, Pool
from fuzzcore.engine.pulse import Halt, Pulse
from fuzzcore.engine.results import Results
from fuzzcore.engine.rounds import Rounds
from fuzzcore.engine.setup import Setup
from fuzzcore.engine.tally import Tally
from fuzzcore.errors import RunError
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
    confirmer: Confirmer
    feedback: Feedback
    findings: Findings
    rng: torch.Generator
    #: This origin's counters, and the sum of all earlier origins'.
    tally: Tally
    past: Tally
    limits: Limits
    #: The campaign's time at the last new finding or coverage.
    last_news: float = 0.0

    def fuzz(self, interrupted: Callable[[], bool], commit: Callable[[], float]) -> Stopped:
        """Run until a limit or an interruption. The caller makes the last commit.

        `commit` returns the seconds that saving took.
        """
        pulse, empty_steps, achieved = Pulse(self.tally, interrupted, commit), 0, self._achieved()
        while not (stopped := self._stopped(pulse)):
            if pulse.is_due:
                pulse.save()
            try:
                empty_steps = 0 if self._step(self._next_turn(), pulse) else empty_steps + 1
            except OutOfQueries:
                return "queries"
            except Halt as halt:
                if halt.__cause__:
                    raise halt.__cause__ from halt.__cause__.__cause__
                return halt.stopped
            if achieved != (achieved := self._achieved()):
                self.last_news = self.spent().time
            if empty_steps == _MOST_EMPTY_STEPS:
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
        room = [self.limits.room(spent, 1 + m.component.queries, possible) for m in self.mutators]
        if turn := self.pacing.next_turn(self.tally, room):
            return turn
        raise OutOfQueries

    def _step(self, turn: Turn, pulse: Pulse) -> int:
        """One batch; returns its samples."""
        mutator, target = self.mutators[turn.mutator], self.examiner.target
        tick = partial(self._tick, pulse, turn.mutator, self.rng.get_state())
        target.tick = partial(pulse.when_late, tick, time.monotonic())
        models = target.logits, [surrogate.logits for surrogate in target.surrogates]
        step = Step(self.rng, target.gradient, target.joint_gradient, *models, tick)
        picked, rounds = self._pick(turn.mutator, turn.rows)
        drawn, entries = self._draw(mutator, picked, rounds, step)
        attempted = self.pool.columns["seed_ids"][entries]
        self.pool.charge(picked, mutator.component.cost)
        samples = drawn.first(turn.room)
        self.pacing.settle(turn, self._test(turn.mutator, samples, entries) if samples else 0)
        self.tally.attempted[turn.mutator, attempted.cpu().numpy()] = True
        self.tally.visits[turn.mutator] += turn.rows
        self.tally.rejected[turn.mutator] += max(turn.rows, len(entries)) - len(drawn)
        pulse.book(turn.mutator)
        return len(samples)

    def _test(self, mutator: int, samples: Samples, entries: Tensor) -> float:
        """Returns the batch's yield. Nothing is kept until every component has had its say."""
        trial, results = self.examiner.examine(samples, readings_for(self.feedback.trackers))
        leads = self.confirmer.confirm(samples, results, self.findings.leads(mutator, results))
        answers = self.feedback.score(trial, entries[samples.mutant_rows])
        gains = torch.zeros_like(entries, dtype=torch.float32)
        for answer in answers:
            gains.index_add_(0, samples.mutant_rows, answer.gains)
        self.mutators[mutator].learn(gains)
        new_findings = self._keep(mutator, samples, results, leads)
        self.pool.reward(entries[gains > 0])
        self.pool.tried[samples.seed_ids] = True
        # No other mutator may build on a transformation, so it is queued only for its own.
        if samples.region == "ball" or not self.mutators[mutator].component.from_seeds:
            self.feedback.admit(trial, answers, self._owner(mutator))
        return new_findings + float(gains.sum())

    def _owner(self, mutator: int) -> int:
        return NONE if self.mutators[mutator].component.region == "ball" else mutator

    def _pick(self, mutator: int, rows: int) -> tuple[Tensor, Tensor | None]:
        """Places in the queue and, for a mutator that goes in rounds, the round of each."""
        component = self.mutators[mutator].component
        if component.in_rounds:
            return self.rounds.following(
                int(self.past.visits[mutator] + self.tally.visits[mutator]), rows
            )
        seeds = torch.arange(self.pool.seeds, device=self.setup.device)
        entries = seeds if component.from_seeds else self.pool.open_to(self._owner(mutator))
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

    def _keep(self, mutator: int, samples: Samples, results: Results, leads: Leads) -> int:
        """Count the batch and store its leads. Returns the number of new findings."""
        entries = entries_for(
            leads, samples, results, self.mutators[mutator], self.examiner.oracles
        )
        self.tally.count(mutator, results, self.mutators[mutator].aims(samples.notes))
        if not leads:
            return 0
        inputs = samples.inputs[torch.from_numpy(leads.rows).to(self.setup.device)]
        examples = self.setup.space.compact(inputs).cpu().numpy()
        pairs = results.pairs[leads.rows]
        return self.findings.keep(mutator, entries, examples, pairs, self.spent().time)

    def _achieved(self) -> object:
        """Changes with each new finding, and whenever coverage grows."""
        return self.findings.last_new_seconds, self.feedback.coverage()

    def _stalled(self) -> RunError:
        names = ", ".join(f"'{mutator.name}'" for mutator in self.mutators)
        return RunError(
            f"for {_MOST_EMPTY_STEPS} batches in a row, every mutant from {names} was rejected "
            "or equal to its seed, so the model is not being tested.",
            "Changes that are too small round away on the grid: raise --radius or the mutator's "
            "strength or range. If a mutator or an oracle is set to reject samples, set it not to. "
            "If a mutator follows gradients and they are all zero, add one that does not.",
        )
