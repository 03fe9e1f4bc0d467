"""The scheduler that picks the entries most likely to give a finding.

It has three *aims*: to break every seed, to bring each seed's closest finding nearer, and to find
other classes and pairs. It first divides a batch among the aims, and then picks the best entries of
each. The method is fuzzcore's own, and its constants were tuned on the benchmarks.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

import fuzzcore


class _Pace(NamedTuple):
    """How the aims advance together.

    They do so by a *level*: the queries that a broken seed has had for other classes.
    """

    #: An unbroken seed is due `patience * level ** power` queries, which is far more at first, and
    #: a falling share.
    patience: float
    power: float
    #: A closest finding is due this multiple of the level until it has had `converged` queries.
    #: From there on it grows by `_CLOSER_LATE` times the level.
    closer: float
    converged: float
    #: What a pick of a closest finding costs, in usual picks, and the most such picks in a batch.
    closer_cost: int
    copies: int


_CLOSER_LATE = 0.1
#: The pace of an expensive mutator, which would only repeat itself on a second pick of a finding.
_WITH_GRADIENTS = _Pace(patience=80, power=0.6, closer=9, converged=90, closer_cost=3, copies=1)
#: A cheap mutator needs more queries for a larger input. Its patience is at least the root of an
#: input's size, and it converges after this many times that root.
_LEAST_PATIENCE, _CONVERGED_PER_ROOT = 30, 40
#: Queries that brought no closer example count this many times more, so that they end sooner.
_MISS_WEIGHT = 2
#: A seed's other findings may still become its closest. Their weight falls with their distance to
#: this power, as every finding's does with the queries spent on it, plus `_CLOSER_START`.
_DISTANCE_POWER, _CLOSER_START = 6, 24

#: The reward for breaking a seed, and for a closer example. Any other finding has a reward of 1.
_UNBROKEN_SEED, _CLOSER_EXAMPLE = 30, 0.05
#: The extra reward for a new class pair. It is multiplied by the queue's entries per class pair,
#: so that a pair counts for more where there are few of them.
_NEW_PAIR = 2
#: The likelihood of success for an entry without a goal that added coverage, and for a seed itself.
#: An entry with a goal has about 1 if its *gap*, the margin that it still lacks, is average.
_NO_GOAL, _SEED = 0.5, 0.07
#: The most picks of one entry in a batch, unless the queue is too short to fill the batch that way.
_MOST_COPIES = 8
#: Only the best mutant of an entry is kept, so each further pick is worth less. The penalty grows
#: with the mutator's cost, because an expensive mutator's results depend less on luck.
_COPY_PENALTY = 0.5
#: The size of the random term that varies the order of similar entries.
_JITTER = 0.3
#: A gap or a radius of this size stands for infinity.
_FAR = 1e30


class Promising(fuzzcore.Scheduler):
    """Pick the entries that are near their goal, and back off from those that make no progress.

    Each untried seed comes first. After that, most picks go to unbroken seeds, then to each seed's
    closest finding, and then to other classes and pairs. Each of the three always gets some.
    """

    completes_attempts = any_task = True

    def __init__(self, setup: fuzzcore.Setup) -> None:
        self._setup, root = setup, math.sqrt(setup.space.size)
        self._cheap_pace = _Pace(
            patience=max(_LEAST_PATIENCE, root),
            power=0.75,
            closer=3,
            converged=_CONVERGED_PER_ROOT * root,
            closer_cost=1,
            copies=_MOST_COPIES,
        )

    def select(self, queue: fuzzcore.Queue, count: int, rng: torch.Generator) -> Tensor:
        jitter = torch.rand(len(queue), generator=rng, device=rng.device)
        worth = self.worth(queue).add_(jitter, alpha=_JITTER)
        untried = self._best_of_untried_seeds(queue, worth)[:count]
        if not (count := count - len(untried)):
            return untried
        broken, all_entries = queue.broken, torch.arange(len(queue), device=rng.device)
        if not queue.has_goals:
            return torch.cat([untried, _best(all_entries, worth, count, queue.cost)])
        closest, closest_worth = self._closest_findings(queue)
        pools = all_entries[~broken], closest, all_entries[broken]
        worths = worth[~broken], closest_worth.add_(jitter[closest], alpha=_JITTER), worth[broken]
        counts = self._divide(queue, closest, count, len(untried))
        picks = (_best(*aim, queue.cost) for aim in zip(pools, worths, counts, strict=True))
        return torch.cat([untried, *picks])

    def worth(self, queue: fuzzcore.Queue) -> Tensor:
        """Return `[entries]`: the logarithm of an estimate of what one more query would gain.

        The estimate is likelihood of success * reward * recent progress / queries spent so far.
        """
        has_goal, gaps, efforts = queue.goals >= 0, queue.gaps, queue.efforts
        is_reached = self._is_reached(queue)
        # Gaps are measured against their mean, so that the scale of the logits does not matter.
        is_open = has_goal & ~is_reached & (gaps < _FAR)
        mean_gap = float((gaps * is_open).sum() / is_open.count_nonzero().clamp(min=1)) or 1.0
        log_likelihoods = (gaps / mean_gap).add_(0.05).log_().mul_(-1.7)
        log_likelihoods.masked_fill_(~has_goal, math.log(_NO_GOAL))
        log_likelihoods[: queue.seeds] = math.log(_SEED)
        log_likelihoods.masked_fill_(is_reached & (gaps < _FAR), math.log(_CLOSER_EXAMPLE))
        class_pairs = max(1, self._setup.outputs * (self._setup.outputs - 1))
        rewards = torch.where(has_goal & ~queue.broken, _UNBROKEN_SEED, 1.0)
        # A pair needs only one of its many entries, so it is worth staying with the nearest.
        new_pairs = queue.new_pairs
        log_likelihoods.mul_(1 + new_pairs)
        rewards.add_(new_pairs, alpha=_NEW_PAIR * max(1, len(queue) / class_pairs))
        progress = (1 - queue.misses / (efforts + 10)).clamp_(min=1e-6).square_().square_()
        return log_likelihoods.add_(rewards.mul_(progress).div_(efforts.add_(40)).log_())

    def _is_reached(self, queue: fuzzcore.Queue) -> Tensor:
        """Return `[entries]` bool: those that have reached their goal, and so a reduced radius."""
        return (queue.goals >= 0) & (queue.radii < min(self._setup.radius, _FAR))

    def _closest_findings(self, queue: fuzzcore.Queue) -> tuple[Tensor, Tensor]:
        """Return the entry that could best lower each seed's least distance, and its worth.

        A seed is left out if it fails after the smallest possible change, or suits another mutator.
        """
        (entries,) = (self._is_reached(queue) & queue.suited).nonzero(as_tuple=True)
        seed_ids, spent = queue.seed_ids[entries], _spent_on_closer(queue)[entries]
        worth = -_DISTANCE_POWER * queue.radii[entries].log() - (spent + _CLOSER_START).log()
        worth.masked_fill_(queue.gaps[entries] >= _FAR, torch.inf)
        is_best = self._is_best_of_seed(seed_ids, worth) & worth.isfinite()
        return entries[is_best], -(spent[is_best] + _CLOSER_START).log()

    def _divide(
        self, queue: fuzzcore.Queue, closest: Tensor, count: int, untried: int
    ) -> list[int]:
        """Return the number of picks for each aim. Each goes to the aim at the lowest level.

        The batch has `untried` picks already, and room for `count` more.
        """
        broken, pace = queue.broken, self._cheap_pace if queue.cost == 1 else _WITH_GRADIENTS
        broken_seeds = int(broken[: queue.seeds].sum())
        unbroken_seeds = queue.seeds - broken_seeds
        # These are each aim's queries for a seed, before each further pick.
        costs = queue.cost * torch.arange(count, device=broken.device)
        breaking = (queue.efforts[~broken].sum() + costs) / unbroken_seeds
        closer = (_spent_on_closer(queue)[closest].sum() + pace.closer_cost * costs) / len(closest)
        others = (queue.later_efforts.index_fill_(0, closest, 0).sum() + costs) / broken_seeds
        if self._setup.task_plugin.has_separate_goals:
            # Closer examples wait until there has been one full try for each goal that is left.
            is_open = broken & (queue.goals >= 0) & ~self._is_reached(queue)
            closer.masked_fill_(others * broken_seeds < queue.cost * is_open.sum(), torch.inf)
        levels = (
            (breaking / pace.patience) ** (1 / pace.power),
            (closer / pace.closer).maximum((closer - pace.converged) / _CLOSER_LATE),
            others,
        )
        table = torch.stack(levels).nan_to_num_(torch.inf, torch.inf)  # An aim may have no seeds.
        table[1, len(closest) * pace.copies :] = torch.inf
        aims = table.flatten().argsort(stable=True)[:count] // count
        # Picks of one batch cannot build on each other, so the batch ends before it repeats seeds.
        size = int(((aims == 0).cumsum(0) <= unbroken_seeds - untried).sum())
        return aims[: max(size, queue.least_picks - untried)].bincount(minlength=3).tolist()

    def _best_of_untried_seeds(self, queue: fuzzcore.Queue, worth: Tensor) -> Tensor:
        """Return the best entry of each seed that has had no sample, in order of falling worth.

        Entries that were picked `_MOST_COPIES` times are left out, so that a seed whose mutants
        are all dropped does not come first for ever.
        """
        (entries,) = (~queue.tried & (queue.picks < _MOST_COPIES)).nonzero(as_tuple=True)
        if not len(entries):
            return entries
        is_best = self._is_best_of_seed(queue.seed_ids[entries], worth[entries])
        return entries[is_best][worth[entries][is_best].argsort(descending=True, stable=True)]

    def _is_best_of_seed(self, seed_ids: Tensor, worth: Tensor) -> Tensor:
        best = worth.new_full((len(self._setup.seeds),), -torch.inf)
        return worth == best.scatter_reduce_(0, seed_ids, worth, "amax")[seed_ids]


def _spent_on_closer(queue: fuzzcore.Queue) -> Tensor:
    """Return `[entries]`: the queries for closer examples. The latest count extra if in vain."""
    spent = queue.later_efforts
    return spent.add_(queue.misses.minimum(spent), alpha=_MISS_WEIGHT)


def _best(entries: Tensor, worth: Tensor, count: int, cost: float) -> Tensor:
    """Return `count` picks among these entries, by their worth. The best may be picked again."""
    if not count:
        return entries[:0]
    # The table is `[copies, entries]`: the worth of the first, second and later picks of each.
    best_worth, best = worth.topk(min(count, len(entries)), sorted=False)
    copies = max(_MOST_COPIES, math.ceil(count / len(best)))
    table = best_worth - _COPY_PENALTY * cost * torch.arange(copies, device=worth.device)[:, None]
    return entries[best[table.flatten().topk(count, sorted=False).indices % len(best)]]
