"""A campaign's components and state, on which the loop works."""

import math
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from fuzzcore.contracts.batches import Samples, Trial
from fuzzcore.contracts.mutation import Step
from fuzzcore.contracts.setup import Setup
from fuzzcore.corpus.schema.counters import Counters, SeedFlags, add_to
from fuzzcore.corpus.schema.queue import NONE
from fuzzcore.corpus.summary import Stopped
from fuzzcore.engine import attempts
from fuzzcore.engine.attempts import GradientCounter
from fuzzcore.engine.budget import CommitTimer, Limits, StopStep, Usage
from fuzzcore.engine.coverage import CoverageFeedback, readings_for
from fuzzcore.engine.crashes import CrashIsolator
from fuzzcore.engine.evaluator import Confirmer, Evaluator, Judge, evidence_for
from fuzzcore.engine.finding_index import Candidates, FindingIndex
from fuzzcore.engine.guards import GuardedMutator, GuardedScheduler
from fuzzcore.engine.mutator_schedule import MutatorSchedule, RoundRobin, Turn
from fuzzcore.engine.queue import InputQueue
from fuzzcore.engine.results import Results
from fuzzcore.errors import ModelRaised, OutOfMemory, RunError, log
from fuzzcore.target.executor import OutOfQueries


@dataclass
class Engine:
    setup: Setup
    pool: InputQueue
    scheduler: GuardedScheduler
    mutators: Sequence[GuardedMutator]
    pacing: MutatorSchedule
    rounds: RoundRobin
    evaluator: Evaluator
    isolator: CrashIsolator
    confirmer: Confirmer
    feedback: CoverageFeedback
    findings: FindingIndex
    rng: torch.Generator
    #: This origin's counters, and the sum of all earlier origins'.
    tally: Counters
    past: Counters
    limits: Limits
    model_id: str
    #: The campaign's time at the last new finding or coverage.
    last_news: float = 0.0
    #: The steps in a row that gave no sample.
    empty_steps: int = 0

    @property
    def marks(self) -> SeedFlags:
        return self.findings.marks

    def spent(self) -> Usage:
        target = self.evaluator.target
        self.tally.queries += target.take_queries()
        self.tally.surrogate_queries += sum(model.take_queries() for model in target.surrogates)
        seconds = self.past.seconds + self.tally.seconds
        return Usage(
            samples=int(self.past.samples.sum() + self.tally.samples.sum()),
            queries=self.past.queries + self.tally.queries,
            time=seconds,
            plateau=seconds - self.last_news,
        )

    def owner(self, mutator: int) -> int:
        return NONE if self.mutators[mutator].component.region == "ball" else mutator

    def keep(self, mutator: int, samples: Samples, results: Results, leads: Candidates) -> int:
        """Store confirmed leads. Returns the number of new findings."""
        judges: list[Judge] = [*self.evaluator.oracles, self.isolator]
        evidence = evidence_for(
            leads, samples, results, self.mutators[mutator], judges, self.model_id
        )
        if evidence:
            self.findings.add_pairs(results.pairs[leads.rows])
        return self.findings.keep(evidence, self.spent()) if evidence else 0

    def achieved(self) -> object:
        """Changes with each new finding, and whenever coverage grows."""
        return self.findings.last_new_seconds, self.feedback.coverage()


_MUTANTS_PER_PAIRED_PARENT = 4
#: A value that lies on the grid must stay where it is.
_ALMOST_ONE = 0.99


def next_turn(engine: Engine) -> tuple[Turn, Tensor | None]:
    """With its places in the queue, if the turn is for seeds that lack a real attempt."""
    spent = engine.spent()
    engine.evaluator.target.queries_left = engine.limits.left("queries", spent)
    possible = 1 + engine.feedback.pairwise  # a confirmation, and a parent
    room = [engine.limits.room(spent, 1 + m.queries, possible) for m in engine.pacing.mutators]
    so_far = (
        engine.past.samples + engine.tally.samples,
        engine.past.rejected + engine.tally.rejected,
    )
    if engine.pacing.has_tried_all and (gap := attempts.next_gap(engine, spent.queries)):
        only = [most if number == gap.mutator else 0 for number, most in enumerate(room)]
        if turn := engine.pacing.next_turn(*so_far, only):
            entries = attempts.entries_for(engine, gap, turn.rows)
            return turn._replace(rows=len(entries)), entries
    if turn := engine.pacing.next_turn(*so_far, room):
        return turn, None
    raise OutOfQueries


def pick(engine: Engine, mutator: int, rows: int) -> tuple[Tensor, Tensor | None]:
    """Places in the queue and, for a mutator that goes in rounds, the round of each."""
    component = engine.mutators[mutator].component
    if component.in_rounds:
        return engine.rounds.following(engine.marks.visits[mutator], rows)
    seeds = torch.arange(engine.pool.seeds, device=engine.setup.device)
    entries = seeds if component.from_seeds else engine.pool.open_to(engine.owner(mutator))
    queue = engine.pool.queue(entries, component.cost)
    # Where each parent must be run too, a few cheap mutants share that query.
    copies = math.ceil(_MUTANTS_PER_PAIRED_PARENT / queue.cost) if engine.feedback.pairwise else 1
    picked = engine.scheduler.select(queue, -(rows // -copies), engine.rng).repeat(copies)[:rows]
    return picked if entries is None else entries[picked], None


def draw(
    engine: Engine,
    mutator: GuardedMutator,
    picked: Tensor,
    rounds: Tensor | None,
    step: Step,
    is_for_attempts: bool,
) -> tuple[Samples, Tensor]:
    """The mutants that are worth running, and the queue entry of every mutant."""
    component = mutator.component
    parents = engine.pool.parents(picked, component.note_size, rounds)
    space = engine.setup.space
    fills_ball = is_for_attempts and component.unguided and component.region == "ball"
    if fills_ball:
        # Samples on spheres of these radii fill the ball evenly, and so miss no inner part.
        lots = torch.rand(len(picked), generator=engine.rng, device=engine.setup.device)
        parents.radii = parents.radii * lots ** (1 / space.size)
    with engine.evaluator.target.low_precision():
        mutants, rows, notes = mutator.mutate(parents, step)
    if fills_ball and space.levels:
        # Rounding at random keeps a change alive that is spread too thinly for the grid.
        noise = torch.rand(mutants.shape, generator=engine.rng, device=mutants.device)
        mutants = mutants + noise.sub_(0.5).mul_(_ALMOST_ONE / space.levels)
    parents = engine.pool.parents(picked[rows])
    samples = parents.bear(mutants, notes, component.region, engine.setup.ball)
    return engine.evaluator.screen(mutator.admitted(samples)), picked[rows]


def test(engine: Engine, mutator: int, batch: Samples, entries: Tensor) -> float:
    """Returns the batch's yield. Nothing is kept until every component has had its say."""
    gains, judged = torch.zeros_like(entries, dtype=torch.float32), []
    with engine.evaluator.target.low_precision():
        examined = list(engine.isolator.examine(batch, readings_for(engine.feedback.trackers)))
    for samples, trial, results in examined:
        found = _confirmed(engine, mutator, samples, trial, results)
        answers = (
            [] if trial is None else engine.feedback.score(trial, entries[samples.mutant_rows])
        )
        for answer in answers:
            gains.index_add_(0, samples.mutant_rows, answer.gains)
        judged.append((samples, trial, results, found, answers))
    engine.mutators[mutator].learn(gains)
    engine.pool.reward(entries[gains > 0])
    # No other mutator may build on a transformation, so it is queued only for its own.
    is_queued = batch.region == "ball" or not engine.mutators[mutator].component.from_seeds
    new_findings = 0
    for samples, trial, results, found, answers in judged:
        _count(engine, mutator, samples, results)
        new_findings += sum(engine.keep(mutator, *each) for each in found)
        if trial is not None and is_queued:
            engine.feedback.admit(trial, answers, engine.owner(mutator))
    return new_findings + float(gains.sum())


def _confirmed(
    engine: Engine, mutator: int, samples: Samples, trial: Trial | None, results: Results
) -> list[tuple[Samples, Results, Candidates]]:
    """What is news, and sure. Rough answers only say which rows to run in full precision."""
    target, found = engine.evaluator.target, []
    examined: Iterable[tuple[Samples, Trial | None, Results]] = [(samples, trial, results)]
    if target.bfloat16:
        rows = torch.from_numpy(np.unique(engine.findings.leads(mutator, results).rows))
        again = samples.take(rows.to(engine.setup.device)).first(target.queries_left)
        examined = engine.isolator.examine(again) if again else []
    for part, answered, judged in examined:
        leads = engine.findings.leads(mutator, judged)
        if answered is not None:
            leads = engine.confirmer.confirm(part, judged, leads)
        found.append((part, judged, leads))
    return found


def _count(engine: Engine, mutator: int, samples: Samples, results: Results) -> None:
    guarded = engine.mutators[mutator]
    if (aims := guarded.aims(samples.notes)) is not None:
        results.count_aims(engine.tally, engine.marks, mutator, aims)
    is_unguided = guarded.component.unguided and engine.scheduler.component.unguided
    results.count(engine.tally, mutator, is_unguided and not engine.evaluator.target.bfloat16)
    marks, seeds = engine.marks, results.seed_ids
    marks.tried[mutator, seeds] = True
    marks.failed[mutator, seeds[results.failed.any(0)]] = True
    add_to(marks.judged[mutator], seeds[~results.abstained.any(0)])
    if not marks.other_class[0]:
        before, now = engine.setup.seeds.scores[samples.seed_ids].cpu().numpy(), results.predicted
        if now.ndim == 1:
            marks.other_class[0] = ((now >= 0) & (now != before.argmax(1))).any()
        else:
            marks.other_class[0] = not np.allclose(now, before, rtol=1e-5, atol=0)
    engine.pool.tried[samples.seed_ids] = True


_MOST_EMPTY_STEPS = 200


def fuzz(
    engine: Engine,
    interrupted: Callable[[], bool],
    commit: Callable[[], float],
    seconds: float = math.inf,
) -> Stopped | None:
    """Run until a limit or an interruption. After `seconds` it pauses, and returns None.

    `commit` returns the seconds that saving took. The caller makes the last one.
    """
    pulse, achieved = CommitTimer(engine.tally, interrupted, commit), engine.achieved()
    engine.marks.random[:] = [mutator.component.unguided for mutator in engine.mutators]
    pause_at = engine.tally.seconds + seconds
    while not (stopped := _stopped(engine, pulse)) and engine.tally.seconds < pause_at:
        if pulse.is_due:
            pulse.save()
        try:
            turn, picked = next_turn(engine)
            samples = _step(engine, turn, picked, pulse)
        except OutOfQueries:
            return "queries"
        except StopStep as halt:
            if halt.__cause__:
                raise halt.__cause__ from halt.__cause__.__cause__
            return halt.stopped
        if achieved != (achieved := engine.achieved()):
            engine.last_news = engine.spent().time
        if samples or picked is None:  # seeds that lack an attempt may be those that never move
            _require_progress(engine, samples)
    return stopped


def _step(engine: Engine, turn: Turn, chosen: Tensor | None, pulse: CommitTimer) -> int:
    """One batch, from the `chosen` entries or else the scheduler's. Returns its samples."""
    number, mutator = turn.mutator, engine.mutators[turn.mutator]
    gradients = GradientCounter(engine.evaluator.target)
    step, before = _means_for(engine, number, gradients, pulse), int(engine.tally.samples[number])
    picked, rounds = pick(engine, number, turn.rows) if chosen is None else (chosen, None)
    seed_ids, yielded = engine.pool.columns["seed_ids"], 0.0
    visited = seed_ids[picked].cpu().numpy()
    try:
        drawn, entries = draw(engine, mutator, picked, rounds, step, chosen is not None)
        attempted = seed_ids[entries].cpu().numpy()
        engine.pool.charge(picked, mutator.component.cost)
        if samples := drawn.first(turn.room):
            yielded = test(engine, number, samples, entries)
        engine.marks.attempted[number, attempted] = True
        gradients.mark(engine.marks, number, visited, attempted)
        engine.tally.rejected[number] += max(turn.rows, len(entries)) - len(drawn)
    except ModelRaised as error:
        if isinstance(error, OutOfMemory) and turn.rows > 1:
            log.info(f"{turn.rows} mutants at a time do not fit in memory. Trying half.")
            engine.pacing.halve(turn)
            return 0
        engine.isolator.drop_batch(error, engine.pool.parents(picked[:1]).seeds)
    if chosen is None:
        engine.pacing.settle(turn, yielded)
    if rounds is not None or chosen is not None:
        np.add.at(engine.marks.visits[number], visited, 1)
    pulse.book(number)
    return int(engine.tally.samples[number]) - before


def _means_for(
    engine: Engine, mutator: int, gradients: GradientCounter, pulse: CommitTimer
) -> Step:
    target = engine.evaluator.target
    tick = partial(_tick, engine, pulse, mutator, engine.rng.get_state())
    target.tick = partial(pulse.when_late, tick, time.monotonic())
    models = gradients.logits, [surrogate.logits for surrogate in target.surrogates]
    return Step(engine.rng, gradients.gradient, gradients.joint_gradient, *models, tick)


def _stopped(engine: Engine, pulse: CommitTimer) -> Stopped | None:
    return engine.limits.reached(engine.spent()) or ("signal" if pulse.interrupted() else None)


def _tick(engine: Engine, pulse: CommitTimer, mutator: int, rng_before: Tensor) -> None:
    """Within a step. What is saved lies before it, so that a resume makes the step anew."""
    pulse.book(mutator)
    # The step was planned within the limit on queries, and may end exactly on it.
    if (stopped := _stopped(engine, pulse)) and stopped != "queries":
        engine.rng.set_state(rng_before)
        raise StopStep(stopped)
    if pulse.is_due:
        rng_now = engine.rng.get_state()
        engine.rng.set_state(rng_before)
        try:
            pulse.save()
        except RunError as error:
            raise StopStep("error") from error  # or the mutator would be blamed
        engine.rng.set_state(rng_now)


def _require_progress(engine: Engine, samples: int) -> None:
    engine.empty_steps = 0 if samples else engine.empty_steps + 1
    if samples:
        engine.isolator.last_error = None
    elif engine.empty_steps >= _MOST_EMPTY_STEPS:
        raise _stalled(engine)


def _stalled(engine: Engine) -> RunError:
    if last_error := engine.isolator.last_error:
        return RunError(
            f"{_MOST_EMPTY_STEPS} batches in a row gave no sample: {last_error.cause}",
            "It answers for seeds only. Mend that, or use mutators that do not call it so.",
        )
    names = ", ".join(f"'{mutator.name}'" for mutator in engine.mutators)
    return RunError(
        f"for {_MOST_EMPTY_STEPS} batches in a row, every mutant from {names} was rejected "
        "or equal to its seed, or its batch was dropped, so the model is not being tested.",
        "Changes that are too small round away on the grid: raise --radius or the mutator's "
        "strength or range. If a mutator or an oracle is set to reject samples, set it not to. "
        "If a mutator follows gradients and they are all zero, add one that does not. "
        "Outside the ball, a row is rejected if it leaves its bounds or changes a frozen feature: "
        "widen those with --features or, if the changes are noise, declare additive = True.",
    )
