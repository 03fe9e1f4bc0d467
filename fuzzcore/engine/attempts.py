"""Giving every unbroken seed the real attempt that a gate needs, and counting gradient steps."""

import math
from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fuzzcore.corpus.schema.counters import SeedFlags, add_to
from fuzzcore.corpus.unresolved import LEAST_SAMPLES, broken_lately, shortfalls
from fuzzcore.target.executor import Answer, Executor, JointObjective, Objective
from fuzzcore.target.layers import Reading

if TYPE_CHECKING:
    from fuzzcore.engine.fuzzer import Engine

#: The most of the queries that go to this work, and the queries a seed at which it gets there:
#: where the search has stalled, and where that still breaks seeds.
_STALLED_SHARE, _STALLED_AT = 0.75, 70
_BUSY_SHARE, _BUSY_AT = 0.15, 300
#: A search without gradients starts slowly: it gets this many times the root of an input's size.
_SLOW_START = 7
#: The search is busy if the last half of the queries broke this share of the broken seeds, and one
#: more. If it gains less, it can spare the queries.
_BUSY_GAIN = 0.05
#: A seed whose mutants are mostly rejected gets so many, or else its even share of the queries.
_MOST_OFFERS = 4 * LEAST_SAMPLES
#: Of several local steps from one entry only the best is kept, so more at once would be wasted.
_LOCAL_COPIES = 8


class Gap(NamedTuple):
    mutator: int
    #: `[seeds]`: how many mutants each should get from it now.
    wanted: NDArray[np.int64]


def next_gap(engine: "Engine", queries: int) -> Gap | None:
    """What the next turn should make up for, unless the search itself is to have that turn.

    It depends only on what is stored, and never on whether there is a gate, so runs repeat.
    """
    if not engine.scheduler.component.completes_attempts:
        return None
    marks, mutators = engine.marks, engine.pacing.mutators
    usable = engine.pool.usable.cpu().numpy()
    if not (unbroken := usable & ~marks.broken.any(0)).any():
        return None
    # A mutator that goes in rounds visits all seeds alike already.
    costs = np.zeros(len(engine.mutators))
    costs[: len(mutators)] = [0 if mutator.in_rounds else mutator.cost for mutator in mutators]
    spent = costs * marks.visits[:, usable].sum(1)
    if spent.sum() >= _allowance(marks, usable, queries, engine.setup.space.size):
        return None
    for able, wanted, most in _needs(engine, (queries - int(marks.start[0])) // int(usable.sum())):
        if (able := able & (costs > 0)).any():
            wanted = wanted * (unbroken & (marks.visits[able].sum(0) < most))
            if wanted.any():
                return Gap(int(np.where(able, spent, np.inf).argmin()), wanted)
    return None


def _allowance(marks: SeedFlags, usable: NDArray[np.bool_], queries: int, values: int) -> float:
    """The queries that may have gone to this work so far. A short search keeps nearly all."""
    late = (broken_lately(marks, queries) & usable).sum()
    broken = (marks.broken.any(0) & usable).sum()
    busy = min(1, late / (_BUSY_GAIN * broken + 1))
    # A gate counts the late seeds twice more, so attempts can settle only the rest.
    room = max(0, 1 - (broken + 2 * late) / usable.sum())
    queries -= marks.start[0]
    each = queries / usable.sum()
    stalled_at = max(_STALLED_AT, 0 if marks.steps.any() else _SLOW_START * math.sqrt(values))
    if_stalled = _STALLED_SHARE * min(1, each / stalled_at) ** 2
    if_busy = _BUSY_SHARE * room * min(1, each / _BUSY_AT) ** 2
    return float(queries * max(if_busy, if_stalled * (1 - busy)))


def _needs(
    engine: "Engine", share: int
) -> Iterator[tuple[NDArray[np.bool_], NDArray[np.int64], int]]:
    """The most useful first: mutators, the mutants that each seed wants of them, and the most."""
    marks, searching = engine.marks, len(engine.pacing.mutators)
    regions = [m.component.region if n < searching else None for n, m in enumerate(engine.mutators)]
    for lack in shortfalls(marks, regions, engine.setup.space.size):
        has_slope = ~marks.flat[lack.climbers].any(0)
        yield lack.climbers, ((lack.steps > 0) & has_slope).astype(np.int64), _LOCAL_COPIES
        random = lack.mutators & marks.random
        yield random, -(lack.random // -max(1, random.sum())), max(_MOST_OFFERS, share)
        if random.any():  # a search of other mutators alone may be busy with its coverage
            others = lack.mutators & ~lack.climbers
            yield others, lack.samples.clip(max=_LOCAL_COPIES), 10 * _MOST_OFFERS


def entries_for(engine: "Engine", gap: Gap, rows: int) -> Tensor:
    """Places in the queue: the best entry of each seed that wants mutants, as often as it does.

    Seeds are finished in turn, since a gate with room to spare needs only some of them.
    """
    pool, mutator = engine.pool, engine.mutators[gap.mutator].component
    order = engine.rounds.seed_ids
    order = order[gap.wanted[order] > 0][:rows]
    seeds = torch.from_numpy(order.repeat(gap.wanted[order])[:rows]).to(engine.setup.device)
    entries = torch.arange(pool.seeds if mutator.from_seeds else len(pool), device=seeds.device)
    if not mutator.from_seeds and (own := pool.open_to(engine.owner(gap.mutator))) is not None:
        entries = own
    entries = entries[engine.scheduler.worth(pool.queue(entries)).argsort(stable=True)]
    ranks = torch.arange(len(entries), device=seeds.device)
    best = ranks.new_zeros(len(engine.setup.seeds))
    return entries[best.scatter_reduce_(0, pool.columns["seed_ids"][entries], ranks, "amax")[seeds]]


class GradientCounter:
    """The target's gradients for one step. It notes which of them show a direction."""

    def __init__(self, target: Executor) -> None:
        self._target = target
        #: `[rows]` bool for each call.
        self._calls: list[Tensor] = []

    def gradient(self, inputs: Tensor, objective: Objective) -> tuple[Tensor, Tensor]:
        logits, gradient = self._target.gradient(inputs, objective)
        self._note(gradient)
        return logits, gradient

    def joint_gradient(
        self, inputs: Tensor, objective: JointObjective, readings: Collection[Reading] = ()
    ) -> tuple[list[Answer], Tensor]:
        answers, gradient = self._target.joint_gradient(inputs, objective, readings)
        self._note(gradient)
        return answers, gradient

    def logits(self, inputs: Tensor) -> Tensor:
        if inputs.requires_grad and torch.is_grad_enabled():
            inputs = inputs.view_as(inputs)  # the caller's tensor must not collect hooks
            inputs.register_hook(self._note)
        return self._target.logits(inputs)

    def _note(self, gradient: Tensor) -> None:
        values = gradient.detach().flatten(1)
        self._calls.append((values.amax(1) > 0) | (values.amin(1) < 0))

    def mark(
        self, marks: SeedFlags, mutator: int, parents: NDArray[np.int64], made: NDArray[np.int64]
    ) -> None:
        """Share the steps among the seeds of `parents` that were `made` a mutant of.

        A call for all parents says which of them have a slope. Later calls may be for fewer.
        """
        if not self._calls:
            return
        calls = [call.cpu().numpy() for call in self._calls]
        whole = [call for call in calls if len(call) == len(parents)]
        steps = sum(int(call.sum()) for call in calls)
        has_slope = np.any(whole, 0) if whole else np.full(len(parents), steps > 0)
        marks.flat[mutator, parents[~has_slope]] = True
        if len(sloped := parents[has_slope & np.isin(parents, made)]):
            each = min(len(calls), round(steps / has_slope.sum()))
            add_to(marks.steps[mutator], sloped.repeat(each))
