"""The scheduler that spends where findings are likeliest. Its figures were set by measurement."""

import math

import torch
from torch import Tensor

import fuzzcore

#: What success is worth, where one more finding is worth 1.
_UNBROKEN_SEED, _CLOSER_EXAMPLE = 30, 0.05
#: An unseen class pair is worth this for each entry that an average pair has: the fewer pairs
#: there are, the more each one counts.
_UNSEEN_PAIR = 3
#: Chances without a goal, where an entry with the usual gap has 1: of one that added coverage,
#: and of a seed itself.
_NOVEL, _BARE_SEED = 0.5, 0.07
#: Of two mutants of one entry only the better is kept, so each further one is worth less;
#: much less from a dear mutator, whose mutants are less a matter of luck.
_MOST_COPIES, _COPY_PENALTY = 8, 0.5
_JITTER = 0.3
_FAR = 1e30


class Promising(fuzzcore.Scheduler):
    """Spend on what is near its goal, and back off where nothing moves.

    Unbroken seeds and unseen class pairs come first, then other findings, then closer examples.
    """

    completes_attempts = True

    def __init__(self, setup: fuzzcore.Setup) -> None:
        self._setup = setup

    def select(self, queue: fuzzcore.Queue, count: int, rng: torch.Generator) -> Tensor:
        jitter = torch.rand(len(queue), generator=rng, device=rng.device)
        worth = self.worth(queue).add_(jitter, alpha=_JITTER)
        first = self._untried(queue, worth)[:count]
        top, entries = worth.topk(min(count, len(queue)), sorted=False)
        copies = max(_MOST_COPIES, -(count // -len(entries)))
        penalties = _COPY_PENALTY * queue.cost * torch.arange(copies, device=rng.device)
        places = (top - penalties[:, None]).flatten().topk(count - len(first), sorted=False).indices
        return torch.cat([first, entries[places % len(entries)]])

    def worth(self, queue: fuzzcore.Queue) -> Tensor:
        """The logarithm of a guess at what one more query would bring."""
        is_aimed, gaps, efforts = queue.goals >= 0, queue.gaps, queue.efforts
        is_closer = is_aimed & (queue.radii < min(self._setup.radius, _FAR))
        # Gaps count against the usual one, so that the scale of a model's logits does not matter.
        is_open = is_aimed & ~is_closer & (gaps < _FAR)
        usual = float((gaps * is_open).sum() / is_open.count_nonzero().clamp(min=1)) or 1.0
        chances = (gaps / usual).add_(0.05).log_().mul_(-1.7)
        chances.masked_fill_(~is_aimed, math.log(_NOVEL))
        chances[: queue.seeds] = math.log(_BARE_SEED)
        chances.masked_fill_(is_closer & (gaps < _FAR), math.log(_CLOSER_EXAMPLE))
        pairs = max(1, self._setup.outputs * (self._setup.outputs - 1))
        prizes = torch.where(is_aimed & ~queue.broken, _UNBROKEN_SEED, 1.0)
        prizes.add_(queue.new_pairs, alpha=_UNSEEN_PAIR * max(1, len(queue) / pairs))
        moving = (1 - queue.misses / (efforts + 10)).clamp_(min=1e-6).square_().square_()
        return chances.add_(prizes.mul_(moving).div_(efforts.add_(40)).log_())

    def _untried(self, queue: fuzzcore.Queue, worth: Tensor) -> Tensor:
        """The best entry of each seed that has had no sample, the best of those first."""
        (entries,) = (~queue.tried & (queue.picks < _MOST_COPIES)).nonzero(as_tuple=True)
        if not len(entries):
            return entries
        seed_ids, worth = queue.seed_ids[entries], worth[entries]
        best = worth.new_full((len(self._setup.seeds),), -torch.inf)
        best.scatter_reduce_(0, seed_ids, worth, "amax")
        is_best = worth == best[seed_ids]
        return entries[is_best][worth[is_best].argsort(descending=True, stable=True)]
