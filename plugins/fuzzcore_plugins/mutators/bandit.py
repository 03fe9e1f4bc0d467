"""A contextual multi-armed bandit, which learns during a campaign which options gain the most."""

from collections.abc import Sequence

import torch
from torch import Tensor

#: The share of draws that is spread evenly over the options, so that each is still tried.
_EXPLORATION = 0.1
#: A context remembers about this many draws. Older ones fade.
_MEMORY = 20_000
#: Context n also counts up to this many draws of context n - 1, so that it starts with some data.
_BORROWED = 200
#: Every option starts as if it had had this many draws with an average gain.
_PRIOR = 10


class Bandit:
    """Makes several independent *choices* for each row, such as a shape and a strength.

    `options` gives the number of options of each choice. Each row has a *context*, a number below
    `contexts`. A choice favours the options that have gained the most in that context.
    """

    def __init__(self, contexts: int, options: Sequence[int], device: torch.device) -> None:
        counts = torch.tensor(options, device=device)[:, None, None]
        #: `[choices, 1, options]`: equal probabilities, and 0 for the padding of a shorter choice.
        self._uniform = (torch.arange(max(options), device=device) < counts) / counts
        self._last_options = counts[:, 0] - 1
        #: Each pair of a choice and a context has a numbered *table* of its options' probabilities.
        #: `[choices, 1]`: the number of each choice's table for context 0.
        self._first_tables = contexts * torch.arange(len(options), device=device)[:, None]
        #: `[2, choices, contexts, options]`: the number of draws, and the sum of their gains.
        self.state = torch.zeros((2, len(options), contexts, max(options)), device=device)
        #: `[choices, rows]`: the options of the latest draw, as flat indices into `state[0]`.
        self._drawn = self._first_tables

    def draw(self, contexts: Tensor, rng: torch.Generator) -> Tensor:
        """Draw `[choices, rows]` options for `[rows]` contexts, and remember them for `learn`."""
        cumulative = self._probabilities().cumsum(2).flatten(0, 1)
        tables = self._first_tables + contexts
        uniform = torch.rand((tables.numel(), 1), generator=rng, device=rng.device)
        chosen = torch.searchsorted(cumulative.index_select(0, tables.flatten()), uniform)
        # After rounding, the probabilities may add up to a little less than 1.
        chosen = chosen.view(tables.shape).minimum(self._last_options)
        self._drawn = tables * cumulative.shape[1] + chosen
        return chosen

    def learn(self, gains: Tensor) -> None:
        """Credit the options of the latest draw with the `[rows]` gains, and let old draws fade."""
        drawn, gains = self._drawn.flatten(), gains.repeat(len(self._drawn))
        self.state[0].view(-1).index_add_(0, drawn, torch.ones_like(gains))
        self.state[1].view(-1).index_add_(0, drawn, gains)
        self.state *= (_MEMORY / self.state[0].sum(2, keepdim=True)).clamp_(max=1)

    def _probabilities(self) -> Tensor:
        """Return the `[choices, contexts, options]` probabilities of drawing each option.

        Apart from the share for exploration, they grow as the cube of an option's mean gain.
        """
        previous = torch.cat([self.state[:, :, :1], self.state[:, :, :-1]], 2)
        borrowed_share = _BORROWED / previous[0].sum(2, keepdim=True).clamp(min=_BORROWED)
        draws, gains = self.state.addcmul(previous, borrowed_share)
        mean_gain = gains.sum(2, keepdim=True) / (draws.sum(2, keepdim=True) + 1) + 1e-12
        weights: Tensor = ((gains / mean_gain + _PRIOR) / (draws + _PRIOR)) ** 3 * self._uniform
        return (weights / weights.sum(2, keepdim=True)).lerp_(self._uniform, _EXPLORATION)
