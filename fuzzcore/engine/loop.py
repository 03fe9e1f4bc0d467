"""The fuzzing loop. It passes whole batches between components, and names no technique."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from fuzzcore.corpus.summary import Stopped
from fuzzcore.engine.batches import Samples, Step
from fuzzcore.engine.confirm import Confirmer
from fuzzcore.engine.contracts import Setup
from fuzzcore.engine.examiner import Examiner
from fuzzcore.engine.findings import Findings
from fuzzcore.engine.guards import GuardedMutator, GuardedScheduler
from fuzzcore.engine.limits import Limits, Spent
from fuzzcore.engine.pacing import next_turn
from fuzzcore.engine.queue import Queue
from fuzzcore.engine.tally import Tally
from fuzzcore.errors import RunError

_COMMIT_SECONDS = 1.0
_MOST_EMPTY_STEPS = 200


@dataclass
class Engine:
    setup: Setup
    queue: Queue
    scheduler: GuardedScheduler
    mutators: Sequence[GuardedMutator]
    examiner: Examiner
    confirmer: Confirmer
    findings: Findings
    step_rows: int
    rng: torch.Generator
    #: This origin's counters, and the sum of all earlier origins'.
    tally: Tally
    past: Tally
    limits: Limits

    def fuzz(self, interrupted: Callable[[], bool], commit: Callable[[], object]) -> Stopped:
        """Run until a limit or an interruption. The caller makes the last commit."""
        empty_steps = 0
        clock = committed = time.monotonic()
        while not (stopped := self.limits.reached(self.spent())):
            if interrupted():
                return "signal"
            if clock - committed >= _COMMIT_SECONDS:
                commit()
                committed = time.monotonic()
            empty_steps = 0 if self._step() else empty_steps + 1
            clock, before = time.monotonic(), clock
            self.tally.seconds += clock - before
            if empty_steps == _MOST_EMPTY_STEPS:
                raise self._stalled()
        return stopped

    def spent(self) -> Spent:
        self.tally.queries += self.examiner.target.take_queries()
        return Spent(
            samples=int(self.past.samples.sum() + self.tally.samples.sum()),
            queries=self.past.queries + self.tally.queries,
            time=self.past.seconds + self.tally.seconds,
        )

    def _step(self) -> int:
        """One batch; returns its samples. Nothing is counted until no plugin can raise any more."""
        started = time.monotonic()
        room = self.limits.room(self.spent())
        mutator, rows = next_turn(self.tally, self.step_rows, room)
        samples, rejected = self._draw(self.mutators[mutator], rows)
        if len(samples) > room:
            samples = samples.take(slice(int(room)))
        if len(samples):
            results = self.examiner.examine(samples)
            leads = self.findings.leads(mutator, results)
            queries = self.limits.left("queries", self.spent())
            if leads := self.confirmer.confirm(samples, results, leads, queries):
                inputs = samples.inputs[torch.from_numpy(leads.rows).to(self.setup.device)]
                examples = self.setup.space.compact(inputs).cpu().numpy()
                self.findings.keep(mutator, results, leads, examples, self.spent().time)
            self.tally.count(mutator, results)
        self.tally.steps += 1
        self.tally.rejected[mutator] += rejected
        self.tally.mutator_seconds[mutator] += time.monotonic() - started
        return len(samples)

    def _draw(self, mutator: GuardedMutator, rows: int) -> tuple[Samples, int]:
        """Valid samples from `rows` parents, and the number of mutants that were dropped."""
        entries = self.scheduler.select(self.queue, rows, self.rng)
        mutants, seed_ids = mutator.mutate(self.queue.seed_ids(entries), Step(self.rng))
        inputs, distances = self.setup.ball.confine(mutants, self.setup.seeds.inputs(seed_ids))
        samples = Samples(inputs, seed_ids, distances, self.setup.seeds)
        if not distances.all():  # some equal their seeds
            samples = samples.take(distances > 0)
        samples = self.examiner.screen(samples)
        return samples, max(rows, len(mutants)) - len(samples)

    def _stalled(self) -> RunError:
        names = ", ".join(f"'{mutator.name}'" for mutator in self.mutators)
        return RunError(
            f"for {_MOST_EMPTY_STEPS} batches in a row, every mutant from {names} was rejected "
            "or equal to its seed, so the model is not being tested.",
            "Changes that are too small round away on the grid: raise --radius or the mutator's "
            "strength. If a mutator or an oracle is set to reject samples, set it not to.",
        )
