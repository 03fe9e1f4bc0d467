"""Learning, while the campaign runs, which options gain the most."""

from collections.abc import Sequence

import torch
from torch import Tensor

#: The share of draws that is spread evenly, so that no option is given up for good.
_EXPLORATION = 0.1
#: In draws: what a context remembers, what it borrows from the one before it, and how long an
#: option is taken to be average.
_MEMORY, _BORROWED, _PRIOR = 20_000, 200, 10


class Bandit:
    """Makes several choices for each row, each favouring what has gained most in its context."""

    def __init__(self, contexts: int, options: Sequence[int], device: torch.device) -> None:
        counts = torch.tensor(options, device=device)[:, None, None]
        #: `[choices, 1, options]`: equal chances, and none for the padding of a shorter choice.
        self._even = (torch.arange(max(options), device=device) < counts) / counts
        self._last = counts[:, 0] - 1
        self._starts = contexts * torch.arange(len(options), device=device)[:, None]
        #: `[2, choices, contexts, options]`: the draws, and their gains.
        self.state = torch.zeros((2, len(options), contexts, max(options)), device=device)
        self._drawn = self._starts

    def draw(self, contexts: Tensor, rng: torch.Generator) -> Tensor:
        """`[choices, rows]`."""
        ends = self._chances().cumsum(2)
        tables = self._starts + contexts
        lots = torch.rand((tables.numel(), 1), generator=rng, device=rng.device)
        chosen = torch.searchsorted(ends.flatten(0, 1).index_select(0, tables.flatten()), lots)
        chosen = chosen.view(tables.shape).minimum(self._last)  # the chances may round to under 1
        self._drawn = tables * ends.shape[2] + chosen
        return chosen

    def learn(self, gains: Tensor) -> None:
        """From the gains of the rows of the last draw."""
        drawn, gains = self._drawn.flatten(), gains.repeat(len(self._drawn))
        self.state[0].view(-1).index_add_(0, drawn, torch.ones_like(gains))
        self.state[1].view(-1).index_add_(0, drawn, gains)
        self.state *= (_MEMORY / self.state[0].sum(2, keepdim=True)).clamp_(max=1)

    def _chances(self) -> Tensor:
        earlier = torch.cat([self.state[:, :, :1], self.state[:, :, :-1]], 2)
        weight = _BORROWED / earlier[0].sum(2, keepdim=True).clamp(min=_BORROWED)
        draws, gains = self.state.addcmul(earlier, weight)
        usual = gains.sum(2, keepdim=True) / (draws.sum(2, keepdim=True) + 1) + 1e-12
        weights: Tensor = ((gains / usual + _PRIOR) / (draws + _PRIOR)) ** 3 * self._even
        return (weights / weights.sum(2, keepdim=True)).lerp_(self._even, _EXPLORATION)
