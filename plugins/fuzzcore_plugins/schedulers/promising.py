"""The scheduler that picks the entries most likely to give a finding.

The method is fuzzcore's own, and its constants were tuned on the benchmarks.
"""

import math

import torch
from torch import Tensor

import fuzzcore

#: The reward for breaking a seed, and for a closer example. Any other finding has a reward of 1.
_UNBROKEN_SEED, _CLOSER_EXAMPLE = 30, 0.05
#: The extra reward for a new class pair. It is multiplied by the queue's entries per class pair,
#: so that a pair counts for more where there are few of them.
_NEW_PAIR = 3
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

    Each untried seed comes first. After that, an entry weighs most if it could break a seed or show
    a new class pair, less for another finding, and least for a closer example.
    """

    completes_attempts = any_task = True

    def __init__(self, setup: fuzzcore.Setup) -> None:
        self._setup = setup

    def select(self, queue: fuzzcore.Queue, count: int, rng: torch.Generator) -> Tensor:
        jitter = torch.rand(len(queue), generator=rng, device=rng.device)
        worth = self.worth(queue).add_(jitter, alpha=_JITTER)
        untried = self._best_of_untried_seeds(queue, worth)[:count]
        # Fill the rest of the batch from a table of `[copies, entries]`, which holds the worth of
        # the first, second and later picks of each of the best entries.
        best_worth, entries = worth.topk(min(count, len(queue)), sorted=False)
        copies = max(_MOST_COPIES, math.ceil(count / len(entries)))
        penalties = _COPY_PENALTY * queue.cost * torch.arange(copies, device=rng.device)
        table = best_worth - penalties[:, None]
        cells = table.flatten().topk(count - len(untried), sorted=False).indices
        return torch.cat([untried, entries[cells % len(entries)]])

    def worth(self, queue: fuzzcore.Queue) -> Tensor:
        """Return `[entries]`: the logarithm of an estimate of what one more query would gain.

        The estimate is likelihood of success * reward * recent progress / queries spent so far.
        """
        has_goal, gaps, efforts = queue.goals >= 0, queue.gaps, queue.efforts
        # An entry with a reduced radius has reached its goal, and looks for a closer example.
        is_reached = has_goal & (queue.radii < min(self._setup.radius, _FAR))
        # Gaps are measured against their mean, so that the scale of the logits does not matter.
        is_open = has_goal & ~is_reached & (gaps < _FAR)
        mean_gap = float((gaps * is_open).sum() / is_open.count_nonzero().clamp(min=1)) or 1.0
        log_likelihoods = (gaps / mean_gap).add_(0.05).log_().mul_(-1.7)
        log_likelihoods.masked_fill_(~has_goal, math.log(_NO_GOAL))
        log_likelihoods[: queue.seeds] = math.log(_SEED)
        log_likelihoods.masked_fill_(is_reached & (gaps < _FAR), math.log(_CLOSER_EXAMPLE))
        class_pairs = max(1, self._setup.outputs * (self._setup.outputs - 1))
        rewards = torch.where(has_goal & ~queue.broken, _UNBROKEN_SEED, 1.0)
        rewards.add_(queue.new_pairs, alpha=_NEW_PAIR * max(1, len(queue) / class_pairs))
        progress = (1 - queue.misses / (efforts + 10)).clamp_(min=1e-6).square_().square_()
        return log_likelihoods.add_(rewards.mul_(progress).div_(efforts.add_(40)).log_())

    def _best_of_untried_seeds(self, queue: fuzzcore.Queue, worth: Tensor) -> Tensor:
        """Return the best entry of each seed that has had no sample, in order of falling worth.

        Entries that were picked `_MOST_COPIES` times are left out, so that a seed whose mutants
        are all dropped does not come first for ever.
        """
        (entries,) = (~queue.tried & (queue.picks < _MOST_COPIES)).nonzero(as_tuple=True)
        if not len(entries):
            return entries
        seed_ids, worth = queue.seed_ids[entries], worth[entries]
        best = worth.new_full((len(self._setup.seeds),), -torch.inf)
        best.scatter_reduce_(0, seed_ids, worth, "amax")
        is_best = worth == best[seed_ids]
        return entries[is_best][worth[is_best].argsort(descending=True, stable=True)]
