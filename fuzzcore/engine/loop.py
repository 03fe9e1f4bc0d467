"""The fuzzing loop. It passes whole batches between components, and names no technique."""

import math
import time
from collections.abc import Callable
from functools import partial

import numpy as np
from torch import Tensor

from fuzzcore.corpus.summary import Stopped
from fuzzcore.engine import stages
from fuzzcore.engine.attempts import GradientCounter
from fuzzcore.engine.engine import Engine
from fuzzcore.engine.mutation import Step
from fuzzcore.engine.pacing import Turn
from fuzzcore.engine.pulse import Halt, Pulse
from fuzzcore.errors import ModelRaised, OutOfMemory, RunError, log
from fuzzcore.target.target import OutOfQueries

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
    pulse, achieved = Pulse(engine.tally, interrupted, commit), engine.achieved()
    engine.marks.random[:] = [mutator.component.unguided for mutator in engine.mutators]
    pause_at = engine.tally.seconds + seconds
    while not (stopped := _stopped(engine, pulse)) and engine.tally.seconds < pause_at:
        if pulse.is_due:
            pulse.save()
        try:
            turn, picked = stages.next_turn(engine)
            samples = _step(engine, turn, picked, pulse)
        except OutOfQueries:
            return "queries"
        except Halt as halt:
            if halt.__cause__:
                raise halt.__cause__ from halt.__cause__.__cause__
            return halt.stopped
        if achieved != (achieved := engine.achieved()):
            engine.last_news = engine.spent().time
        if samples or picked is None:  # seeds that lack an attempt may be those that never move
            _require_progress(engine, samples)
    return stopped


def _step(engine: Engine, turn: Turn, chosen: Tensor | None, pulse: Pulse) -> int:
    """One batch, from the `chosen` entries or else the scheduler's. Returns its samples."""
    number, mutator = turn.mutator, engine.mutators[turn.mutator]
    gradients = GradientCounter(engine.examiner.target)
    step, before = _means_for(engine, number, gradients, pulse), int(engine.tally.samples[number])
    picked, rounds = stages.pick(engine, number, turn.rows) if chosen is None else (chosen, None)
    seed_ids, yielded = engine.pool.columns["seed_ids"], 0.0
    visited = seed_ids[picked].cpu().numpy()
    try:
        drawn, entries = stages.draw(engine, mutator, picked, rounds, step, chosen is not None)
        attempted = seed_ids[entries].cpu().numpy()
        engine.pool.charge(picked, mutator.component.cost)
        if samples := drawn.first(turn.room):
            yielded = stages.test(engine, number, samples, entries)
        engine.marks.attempted[number, attempted] = True
        gradients.mark(engine.marks, number, visited, attempted)
        engine.tally.rejected[number] += max(turn.rows, len(entries)) - len(drawn)
    except ModelRaised as error:
        if isinstance(error, OutOfMemory) and turn.rows > 1:
            log.info(f"{turn.rows} mutants at a time do not fit in memory. Trying half.")
            engine.pacing.halve(turn)
            return 0
        engine.isolator.forgive(error, engine.pool.parents(picked[:1]).seeds)
    if chosen is None:
        engine.pacing.settle(turn, yielded)
    if rounds is not None or chosen is not None:
        np.add.at(engine.marks.visits[number], visited, 1)
    pulse.book(number)
    return int(engine.tally.samples[number]) - before


def _means_for(engine: Engine, mutator: int, gradients: GradientCounter, pulse: Pulse) -> Step:
    target = engine.examiner.target
    tick = partial(_tick, engine, pulse, mutator, engine.rng.get_state())
    target.tick = partial(pulse.when_late, tick, time.monotonic())
    models = gradients.logits, [surrogate.logits for surrogate in target.surrogates]
    return Step(engine.rng, gradients.gradient, gradients.joint_gradient, *models, tick)


def _stopped(engine: Engine, pulse: Pulse) -> Stopped | None:
    return engine.limits.reached(engine.spent()) or ("signal" if pulse.interrupted() else None)


def _tick(engine: Engine, pulse: Pulse, mutator: int, rng_before: Tensor) -> None:
    """Within a step. What is saved lies before it, so that a resume makes the step anew."""
    pulse.book(mutator)
    # The step was planned within the limit on queries, and may end exactly on it.
    if (stopped := _stopped(engine, pulse)) and stopped != "queries":
        engine.rng.set_state(rng_before)
        raise Halt(stopped)
    if pulse.is_due:
        rng_now = engine.rng.get_state()
        engine.rng.set_state(rng_before)
        try:
            pulse.save()
        except RunError as error:
            raise Halt("error") from error  # or the mutator would be blamed
        engine.rng.set_state(rng_now)


def _require_progress(engine: Engine, samples: int) -> None:
    engine.empty_steps = 0 if samples else engine.empty_steps + 1
    if samples:
        engine.isolator.excuse = None
    elif engine.empty_steps >= _MOST_EMPTY_STEPS:
        raise _stalled(engine)


def _stalled(engine: Engine) -> RunError:
    if excuse := engine.isolator.excuse:
        return RunError(
            f"{_MOST_EMPTY_STEPS} batches in a row gave no sample: {excuse.cause}",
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
