"""The stages of one step, in the order in which the loop takes them."""

import math
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from fuzzcore.corpus.tally import add_to
from fuzzcore.engine import attempts
from fuzzcore.engine.batches import Samples, Trial
from fuzzcore.engine.engine import Engine
from fuzzcore.engine.feedback import readings_for
from fuzzcore.engine.findings import Leads
from fuzzcore.engine.guards import GuardedMutator
from fuzzcore.engine.mutation import Step
from fuzzcore.engine.pacing import Turn
from fuzzcore.engine.results import Results
from fuzzcore.target.target import OutOfQueries

_MUTANTS_PER_PAIRED_PARENT = 4
#: A value that lies on the grid must stay where it is.
_ALMOST_ONE = 0.99


def next_turn(engine: Engine) -> tuple[Turn, Tensor | None]:
    """With its places in the queue, if the turn is for seeds that lack a real attempt."""
    spent = engine.spent()
    engine.examiner.target.allowance = engine.limits.left("queries", spent)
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
    with engine.examiner.target.roughly():
        mutants, rows, notes = mutator.mutate(parents, step)
    if fills_ball and space.levels:
        # Rounding at random keeps a change alive that is spread too thinly for the grid.
        noise = torch.rand(mutants.shape, generator=engine.rng, device=mutants.device)
        mutants = mutants + noise.sub_(0.5).mul_(_ALMOST_ONE / space.levels)
    parents = engine.pool.parents(picked[rows])
    samples = parents.bear(mutants, notes, component.region, engine.setup.ball)
    return engine.examiner.screen(mutator.admitted(samples)), picked[rows]


def test(engine: Engine, mutator: int, batch: Samples, entries: Tensor) -> float:
    """Returns the batch's yield. Nothing is kept until every component has had its say."""
    gains, judged = torch.zeros_like(entries, dtype=torch.float32), []
    with engine.examiner.target.roughly():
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
) -> list[tuple[Samples, Results, Leads]]:
    """What is news, and sure. Rough answers only say which rows to run in full precision."""
    target, found = engine.examiner.target, []
    examined: Iterable[tuple[Samples, Trial | None, Results]] = [(samples, trial, results)]
    if target.may_be_rough:
        rows = torch.from_numpy(np.unique(engine.findings.leads(mutator, results).rows))
        again = samples.take(rows.to(engine.setup.device)).first(target.allowance)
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
    results.count(engine.tally, mutator, is_unguided and not engine.examiner.target.may_be_rough)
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
