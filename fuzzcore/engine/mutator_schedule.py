"""Which mutator runs next, and on how many parents. It never reads the clock, so runs repeat.

`MutatorSchedule` divides the turns by what each mutator yields in findings and coverage. Such a
search may neglect some seeds, and a gate passes no seed without a real attempt, as
`corpus/unresolved.py` defines it. So `Attempts` takes a growing share of the turns for those seeds.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fuzzcore.contracts.components import Mutator
from fuzzcore.corpus.schema.counters import SeedFlags
from fuzzcore.corpus.unresolved import LEAST_SAMPLES, broken_lately, shortfalls
from fuzzcore.engine.guards import GuardedScheduler
from fuzzcore.engine.mutator_guard import GuardedMutator
from fuzzcore.engine.queue import InputQueue
from fuzzcore.target.executor import Executor

#: The share of the work that a mutator keeps while it yields nothing, since that may change.
_LEAST_SHARE = 0.02
#: The further share that a mutator gets while a gate must wait for it.
_DELAYING_SHARE = 0.2
#: It also counts as having this yield for a query, so a search that has stalled makes way for it.
_DELAYING_RATE = 0.01
#: If all mutators start from seeds, each is a test of its own. This share of the work is then
#: divided evenly among them, whatever they yield.
_EVEN_SHARE = 0.6
#: Each turn of a mutator multiplies its earlier yield and cost by this factor, if it costs at
#: least this many queries.
_DECAY, _TELLING_COST = 0.75, 32
#: This is added to each yield for a query, so that yields of nearly nothing share the work evenly.
_NEGLIGIBLE_RATE = 1e-5
#: The share of its queries for closer examples that a mutator is charged.
_CLOSER_CHARGE = 0.1
#: If mutants are mutated further, steps stay small: at most the largest of `_FIRST_STEP_ROWS`, the
#: number of seeds, and the samples so far divided by `_STEPS_BEFORE_GROWTH`.
_FIRST_STEP_ROWS, _STEPS_BEFORE_GROWTH = 64, 256
#: In such a search, each mutator after the first begins with this share of a usual turn.
_TRIAL_SHARE = 0.25


class Turn(NamedTuple):
    """The number of the mutator for one step, and the size of its batch."""

    mutator: int
    #: The number of parents to pick.
    rows: int
    #: The most samples that the budget allows in this step.
    max_samples: float


class MutatorSchedule:
    """Shares the work among the mutators by what each has lately yielded for its cost.

    After each turn, its cost is handed out as credit by those shares, and charged to the mutator
    that had the turn. The mutator with the most credit goes next.
    """

    def __init__(self, mutators: Sequence[Mutator], step_rows: int, seeds: int) -> None:
        self.mutators, self._step_rows, self._seeds = mutators, step_rows, seeds
        self._is_search = not all(mutator.from_seeds for mutator in mutators)
        self.is_guided_in_ball = any(m.region == "ball" and not m.unguided for m in mutators)
        self._most_rows = [math.inf] * len(mutators)
        self._is_idle = np.zeros(len(mutators), np.bool_)
        #: `[3, mutators]`: each one's recent yield, the cost of that yield, and its credit.
        self.state = np.zeros((3, len(mutators)))

    @property
    def has_tried_all(self) -> bool:
        """Whether each mutator has had a turn, apart from idle ones and those that need credit."""
        busy = np.flatnonzero(~self._is_idle).tolist()
        return all(self.state[1, index] or self._credit_needed(index) for index in busy)

    def set_idle(self, is_idle: Sequence[bool]) -> None:
        """Leave these mutators without turns and credit for now, unless that would leave none."""
        self._is_idle[:] = is_idle[: len(self.mutators)]
        self._is_idle &= not self._is_idle.all()

    def next_turn(
        self, samples: NDArray[np.int64], rejected: NDArray[np.int64], affordable: Sequence[float]
    ) -> Turn | None:
        """Return the next turn, or None if the budget allows no mutator a sample.

        Args:
            samples: `[mutators]`: the number of samples that each has made.
            rejected: `[mutators]`: how many of its mutants were dropped before the model ran.
            affordable: For each mutator that has turns, the most samples that it may make now.
        """
        _, costs, credit = self.state
        allowed = [i for i, most in enumerate(affordable) if most >= 1 and not self._is_idle[i]]
        if not allowed:
            return None
        # Every mutator gets a first turn. Near a limit, those that still wait share what is left.
        waiting = [index for index in allowed if not costs[index]]
        is_near_limit = max(affordable) <= self._step_rows
        due = [i for i in waiting if is_near_limit or credit[i] >= self._credit_needed(i)]
        if due:
            index = min(due, key=self._credit_needed)
        else:
            index = max(allowed, key=lambda i: credit[i] - self._credit_needed(i))
        mutator, most = self.mutators[index], affordable[index] / max(1, len(waiting))
        if not (mutator.queries or mutator.in_rounds):  # Its rejected mutants cost nothing.
            most *= 1 + rejected[index] / (samples[index] + 1)
        rows = self._step_rows / mutator.cost
        if self._is_search:
            # A search learns between steps, not within one, so a short search needs small steps.
            so_far = samples[: len(affordable)].sum()
            rows = min(rows, max(_FIRST_STEP_ROWS, self._seeds, so_far / _STEPS_BEFORE_GROWTH))
            if costs.any() and not costs[index]:
                rows *= _TRIAL_SHARE
        rows = max(rows, min(mutator.least_rows, self._seeds))
        return Turn(index, math.ceil(min(most, rows, self._most_rows[index])), affordable[index])

    def halve(self, turn: Turn) -> None:
        """Give this turn's mutator half as many rows from now on. They did not fit in memory."""
        self._most_rows[turn.mutator] = turn.rows // 2

    def record_yield(self, mutator: int, cost: float, for_closer: float, yielded: float) -> None:
        """Update the shares after a turn. A new finding yields 1, as does a tracker's gain of 1.

        The part `for_closer` of the cost went to closer examples, which are worth little in that
        unit. The scheduler has asked for them, so they hardly count against the mutator.
        """
        yields, costs, credit = self.state
        is_busy = ~self._is_idle
        if (delays := is_busy & [each.delays_gate for each in self.mutators]).any():
            credit[delays] += _DELAYING_SHARE * cost / delays.sum()
            credit[mutator] -= _DELAYING_SHARE * cost
        cost -= (1 - _CLOSER_CHARGE) * for_closer
        # A few queries say little, so a small turn forgets less, and a short record counts less.
        decay = _DECAY ** min(1, cost / _TELLING_COST)
        yields[mutator] = decay * yields[mutator] + yielded
        costs[mutator] = decay * costs[mutator] + cost
        rates = yields / np.maximum(costs, _TELLING_COST) + _NEGLIGIBLE_RATE
        rates += _DELAYING_RATE * delays
        weights = (rates / rates[is_busy].max()) ** 2
        # A mutator that is still collecting credit for its first turn gets the best one's weight.
        untried = [i for i in range(len(costs)) if not costs[i] and self._credit_needed(i)]
        weights[untried] = 1
        weights, count = weights * is_busy, is_busy.sum()
        least = min(_LEAST_SHARE, 1 / count) if self._is_search else _EVEN_SHARE / count
        shares = least * is_busy + (1 - least * count) * weights / weights.sum()
        credit += cost * shares
        credit[mutator] -= cost

    def _credit_needed(self, index: int) -> float:
        """Return the credit that a mutator needs before it runs. It is 0 for most mutators.

        It is above 0 if the mutator's smallest batch costs more than a usual step. The cheap
        mutators then get some of their share first, in case a limit ends the campaign in that
        batch.
        """
        mutator = self.mutators[index]
        return max(0, min(mutator.least_rows, self._seeds) * mutator.cost - self._step_rows) / 2


def gradient_seeds(flags: SeedFlags, mutators: Sequence[GuardedMutator]) -> NDArray[np.bool_]:
    """Return a mask of the seeds whose gradients work. One without evidence goes with most."""
    choosing = [mutator.component.chooses_distance for mutator in mutators]
    works = flags.steps[choosing].any(0)
    fails = flags.zero_gradient[choosing].any(0) & ~works
    return np.asarray(~fails if works.sum() > fails.sum() else works)


class RoundRobin:
    """Picks parents for mutators that visit every seed once before any seed twice.

    All mutators use one order, so that their results can be compared even within a round. The
    order is shuffled, so that the first part of a round is a fair sample of the seeds.
    """

    def __init__(self, seed_ids: Tensor, rng: torch.Generator) -> None:
        """`seed_ids` are the seeds in the queue, which are its first entries."""
        self._order = torch.randperm(len(seed_ids), generator=rng, device=rng.device).numpy()
        #: The seeds in that order.
        self.seed_ids = seed_ids.cpu().numpy()[self._order]
        self._device = seed_ids.device

    def following(self, visits: NDArray[np.int32], count: int) -> tuple[Tensor, Tensor]:
        """Return the queue positions of the next `count` seeds, and the round that each is in.

        `visits` is `[seeds]`: how often the mutator has had each seed.
        """
        laps = np.arange(1 + math.ceil(count / len(self._order)))
        rounds = (visits[self.seed_ids, None] + laps).ravel()
        chosen = rounds.argsort(kind="stable")[:count]
        places = torch.from_numpy(self._order[chosen // len(laps)])
        return places.to(self._device), torch.from_numpy(rounds[chosen]).to(self._device)


#: If the search has stalled: the greatest share of the queries that `Attempts` takes, and the
#: number of queries per seed at which that share is reached.
_STALLED_SHARE, _STALLED_AT = 0.75, 70
#: The same two numbers if the search is busy, which means that it still breaks new seeds.
_BUSY_SHARE, _BUSY_AT = 0.15, 300
#: A search without gradients starts slowly. It does not count as stalled before each seed has had
#: this many queries, times the square root of an input's size.
_SLOW_START = 7
#: The search is fully busy if the seeds that broke in the last half of its queries number this
#: share of all broken seeds, plus one. If fewer did, it can spare queries for `Attempts`.
_BUSY_GAIN = 0.05
#: `Attempts` gives up on a seed after this many random mutants, or after the seed's even share of
#: the queries if that is more. Only a seed whose mutants are mostly rejected gets that far.
_MOST_MUTANTS = 4 * LEAST_SAMPLES
#: The most local steps that `Attempts` takes from a seed at once, as only the best is kept. It is
#: also the number of visits after which `Attempts` gives up on a seed's gradient steps.
_LOCAL_COPIES = 8


class Need(NamedTuple):
    """Mutants that some seeds still need from one mutator."""

    mutator: int
    #: `[seeds]`: how many each should get now.
    missing: NDArray[np.int64]


@dataclass(frozen=True)
class Attempts:
    """Plans turns for unbroken seeds that lack a real attempt, whether or not there is a gate."""

    target: Executor
    queue: InputQueue
    scheduler: GuardedScheduler
    schedule: MutatorSchedule
    mutators: Sequence[GuardedMutator]

    def for_first_visits(self, affordable: list[float]) -> list[float]:
        """Return `affordable`, with 0 for the mutators that must leave new seeds to the gradient.

        A seed that noise breaks first gets a far class at the full radius, and so a poor start.
        """
        flags, is_near_limit = self.queue.seed_flags, max(affordable) <= self.target.step_rows
        if is_near_limit or not self.scheduler.component.completes_attempts:
            return affordable
        new = self.queue.usable.cpu().numpy() & ~flags.attempted.any(0)
        if not (new.any() and (new & gradient_seeds(flags, self.mutators)).any()):
            return affordable
        waits = (m.region == "ball" and not m.chooses_distance for m in self.schedule.mutators)
        return [0 if wait else most for wait, most in zip(waits, affordable, strict=True)]

    def next_need(self, queries: int) -> Need | None:
        """Return the mutants that the next turn should make, or None to leave it to the search.

        `queries` is the campaign's total so far.
        """
        if not self.scheduler.component.completes_attempts:
            return None
        flags, usable = self.queue.seed_flags, self.queue.usable.cpu().numpy()
        unbroken = usable & ~flags.broken.any(0)
        if not unbroken.any():
            return None
        costs = np.zeros(len(self.mutators))
        for number, mutator in enumerate(self.schedule.mutators):
            # A mutator that goes in rounds, or picks its own parents, is left to its own order.
            has_own_order = mutator.in_rounds or self.mutators[number].implements("pick_parents")
            costs[number] = 0 if has_own_order else mutator.cost
        spent = costs * flags.visits[:, usable].sum(1)
        if spent.sum() >= self._allowed_queries(usable, queries):
            return None
        even_share = (queries - int(flags.start[0])) // int(usable.sum())
        for candidates, missing, most in self._needs(even_share):
            candidates = candidates & (costs > 0)
            missing = missing * (unbroken & (flags.visits[candidates].sum(0) < most))
            if candidates.any() and missing.any():
                return Need(int(np.where(candidates, spent, np.inf).argmin()), missing)
        return None

    def entries_for(self, need: Need, rows: int, order: NDArray[np.int64], owner: int) -> Tensor:
        """Return the best queue entry of each seed in `need`, once for each mutant that it lacks.

        At most `rows` entries are returned. Seeds are finished one after another in `order`, since
        a gate that allows some unresolved seeds needs only part of them.
        """
        order, device = order[need.missing[order] > 0][:rows], self.queue.tried.device
        seeds = torch.from_numpy(order.repeat(need.missing[order])[:rows]).to(device)
        entries = self.queue.open_to(owner, self.mutators[need.mutator].component.from_seeds)
        if entries is None:
            entries = torch.arange(len(self.queue), device=device)
        entries = entries[self.scheduler.worth(self.queue.view(entries)).argsort(stable=True)]
        ranks = torch.arange(len(entries), device=device)
        best = ranks.new_zeros(len(self.queue.tried))
        best.scatter_reduce_(0, self.queue.columns["seed_ids"][entries], ranks, "amax")
        return entries[best[seeds]]

    def _allowed_queries(self, usable: NDArray[np.bool_], queries: int) -> float:
        """Return how many of the `queries` so far may have gone to the turns that this class plans.

        The share grows with the budget, so that a short search keeps nearly all of its queries.
        """
        flags = self.queue.seed_flags
        late = (broken_lately(flags, queries) & usable).sum()
        broken = (flags.broken.any(0) & usable).sum()
        busy = min(1, late / (_BUSY_GAIN * broken + 1))
        # A gate expects twice as many more seeds to break as have broken lately, so attempts can
        # settle only the rest.
        open_share = max(0, 1 - (broken + 2 * late) / usable.sum())
        queries -= flags.start[0]
        per_seed = queries / usable.sum()
        slow_start = 0 if flags.steps.any() else _SLOW_START * math.sqrt(self.target.space.size)
        if_stalled = _STALLED_SHARE * min(1, per_seed / max(_STALLED_AT, slow_start)) ** 2
        if_busy = _BUSY_SHARE * open_share * min(1, per_seed / _BUSY_AT) ** 2
        return float(queries * max(if_busy, if_stalled * (1 - busy)))

    def _needs(self, even_share: int) -> Iterator[tuple[NDArray[np.bool_], NDArray[np.int64], int]]:
        """Yield what the seeds lack, the most useful first.

        Each need is: the mutators that could meet it, the mutants that each seed lacks, and the
        number of visits after which a seed is given up.
        """
        flags, searching = self.queue.seed_flags, len(self.schedule.mutators)
        regions = [
            m.component.region if n < searching else None for n, m in enumerate(self.mutators)
        ]
        size, is_partial = self.target.space.size, self.target.layer_map.partial_gradient
        for lack in shortfalls(flags, regions, size, is_partial):
            has_gradient = ~flags.zero_gradient[lack.gradient_mutators].any(0)
            yield (
                lack.gradient_mutators,
                ((lack.steps > 0) & has_gradient).astype(np.int64),
                _LOCAL_COPIES,
            )
            random = lack.mutators & flags.random
            per_mutator = np.ceil(lack.random / max(1, random.sum())).astype(np.int64)
            yield random, per_mutator, max(_MOST_MUTANTS, even_share)
            if random.any():  # Without a random mutator, the others may be busy with coverage.
                others = lack.mutators & ~lack.gradient_mutators
                yield others, lack.samples.clip(max=_LOCAL_COPIES), 10 * _MOST_MUTANTS
