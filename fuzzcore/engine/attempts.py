"""Turns for the unbroken seeds that have not been tried enough for a gate to pass them.

A search that follows its findings may neglect some seeds. A growing share of the queries goes to
those seeds instead. `corpus/unresolved.py` defines what is enough.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fuzzcore.contracts.setup import Setup
from fuzzcore.corpus.unresolved import LEAST_SAMPLES, broken_lately, shortfalls
from fuzzcore.engine.guards import GuardedMutator, GuardedScheduler
from fuzzcore.engine.mutator_schedule import MutatorSchedule
from fuzzcore.engine.queue import InputQueue

#: Where the search has stalled: the greatest share of the queries that goes to these turns, and
#: the queries for each seed at which that share is reached.
_STALLED_SHARE, _STALLED_AT = 0.75, 70
#: The same where the search is busy, and still breaks seeds.
_BUSY_SHARE, _BUSY_AT = 0.15, 300
#: A search without gradients starts slowly. It does not count as stalled before each seed has had
#: this many queries, times the square root of an input's size.
_SLOW_START = 7
#: The search is busy if the last half of its queries broke this share of the broken seeds, and one
#: more. If it gains less, it can spare the queries.
_BUSY_GAIN = 0.05
#: A seed whose mutants are mostly rejected gets so many, or else its even share of the queries.
_MOST_MUTANTS = 4 * LEAST_SAMPLES
#: Of several local steps from one entry only the best is kept, so more at once would be wasted.
_LOCAL_COPIES = 8


class Gap(NamedTuple):
    """Mutants that some seeds still need from one mutator."""

    mutator: int
    #: `[seeds]`: how many each should get now.
    missing: NDArray[np.int64]


@dataclass(frozen=True)
class Attempts:
    """Plans these turns from what is stored, and never from the gate itself, so that runs repeat."""

    setup: Setup
    queue: InputQueue
    scheduler: GuardedScheduler
    schedule: MutatorSchedule
    mutators: Sequence[GuardedMutator]

    def next_gap(self, queries: int) -> Gap | None:
        """Return what the next turn should make up for, or None if the search is to have it."""
        if not self.scheduler.component.completes_attempts:
            return None
        flags, usable = self.queue.seed_flags, self.queue.usable.cpu().numpy()
        unbroken = usable & ~flags.broken.any(0)
        if not unbroken.any():
            return None
        costs = np.zeros(len(self.mutators))
        for number, mutator in enumerate(self.schedule.mutators):
            # A mutator that goes in rounds visits all seeds alike already.
            costs[number] = 0 if mutator.in_rounds else mutator.cost
        spent = costs * flags.visits[:, usable].sum(1)
        if spent.sum() >= self._allowed_queries(usable, queries):
            return None
        even_share = (queries - int(flags.start[0])) // int(usable.sum())
        for candidates, missing, most in self._needs(even_share):
            candidates = candidates & (costs > 0)
            missing = missing * (unbroken & (flags.visits[candidates].sum(0) < most))
            if candidates.any() and missing.any():
                return Gap(int(np.where(candidates, spent, np.inf).argmin()), missing)
        return None

    def entries_for(self, gap: Gap, rows: int, order: NDArray[np.int64], owner: int) -> Tensor:
        """Return the best queue entry of each seed in the gap, once for each mutant that it needs.

        Seeds are finished one after another in `order`, since a gate with room to spare needs only
        some of them.
        """
        order, device = order[gap.missing[order] > 0][:rows], self.setup.device
        seeds = torch.from_numpy(order.repeat(gap.missing[order])[:rows]).to(device)
        entries = self.queue.open_to(owner, self.mutators[gap.mutator].component.from_seeds)
        if entries is None:
            entries = torch.arange(len(self.queue), device=device)
        entries = entries[self.scheduler.worth(self.queue.view(entries)).argsort(stable=True)]
        ranks = torch.arange(len(entries), device=device)
        best = ranks.new_zeros(len(self.setup.seeds))
        best.scatter_reduce_(0, self.queue.columns["seed_ids"][entries], ranks, "amax")
        return entries[best[seeds]]

    def _allowed_queries(self, usable: NDArray[np.bool_], queries: int) -> float:
        """Return how many of the queries so far may have gone to these turns.

        The share grows with the budget, so that a short search keeps nearly all of its queries.
        """
        flags = self.queue.seed_flags
        late = (broken_lately(flags, queries) & usable).sum()
        broken = (flags.broken.any(0) & usable).sum()
        busy = min(1, late / (_BUSY_GAIN * broken + 1))
        # A gate counts the seeds that broke late twice more, so attempts can settle only the rest.
        open_share = max(0, 1 - (broken + 2 * late) / usable.sum())
        queries -= flags.start[0]
        per_seed = queries / usable.sum()
        slow_start = 0 if flags.steps.any() else _SLOW_START * math.sqrt(self.setup.space.size)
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
        for lack in shortfalls(flags, regions, self.setup.space.size):
            has_gradient = ~flags.flat[lack.gradient_mutators].any(0)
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
