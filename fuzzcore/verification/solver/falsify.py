"""Looking for an input at which a property fails. It runs the real model, as a campaign does."""

from collections.abc import Callable

import torch
from torch import Tensor

from fuzzcore.target.executor import Executor
from fuzzcore.verification.network.layers import Network
from fuzzcore.verification.solver.problem import Property

_STEPS, _FIRST_STEP, _LAST_STEP = 25, 0.25, 0.004
#: The multiplications for one draw of samples, which bounds their number.
_WORK_PER_DRAW, _MOST_SAMPLES = 2**26, 4096
#: The values of all layers for so many samples stay in the cache.
_SAMPLES_AT_ONCE = 512


class Search:
    def __init__(
        self,
        target: Executor,
        shape: tuple[int, ...],
        network: Network,
        claim: Property,
        tick: Callable[[], None],
    ) -> None:
        self._target, self._shape, self._network = target, shape, network
        self._claim, self._tick = claim, tick
        self._rng = torch.Generator().manual_seed(0)
        self._samples = max(16, min(_MOST_SAMPLES, _WORK_PER_DRAW // max(1, network.weights)))
        self._starts = max(len(claim.clauses), self._samples // 32)
        # The float32 values in the box. Where it has none, its end stands for the nearest.
        lower, upper = _inwards(claim.lower, torch.inf), _inwards(claim.upper, -torch.inf)
        self._lower = lower.where(lower <= upper, claim.lower)
        self._upper = upper.where(lower <= upper, claim.lower)
        self._suspects = claim.lower.new_empty((0, len(claim.lower)))

    def check(self, inputs: Tensor, insist: int = 0) -> Tensor | None:
        """An example near one of these, if one fails or is among the first `insist`.

        The closest calls are kept for `explore`.
        """
        inputs = torch.cat([inputs, self._suspects])
        margins = self._claim.margins(self._network(inputs)).amin(1)
        margins[:insist] = -torch.inf
        margins, order = margins.sort()
        self._suspects = inputs[order[: self._starts]]
        if not (count := int((margins[: self._starts] <= 0).sum())):
            return None
        starts, self._suspects = self._suspects[:count], self._suspects[count:]
        return self._from(starts, self._claim.margins(self._network(starts)).argmin(1), 0.1)

    def explore(self) -> Tensor | None:
        """From the suspects, and for each clause from the best of new samples."""
        shares = torch.rand((self._samples, len(self._lower)), generator=self._rng).double()
        shares[::2] = (3 * shares[::2] - 1).clamp(0, 1)  # extremes often lie on a face
        samples = self._lower.lerp(self._upper, shares)
        outputs = torch.cat([self._network(part) for part in samples.split(_SAMPLES_AT_ONCE)])
        best = self._claim.margins(outputs).argsort(0)
        turns = torch.arange(self._starts)
        goals = turns % best.shape[1]
        starts = samples[best[turns // best.shape[1] % len(best), goals]]
        suspects, self._suspects = self._suspects, self._suspects[:0]
        nearest = self._claim.margins(self._network(suspects)).argmin(1)
        return self._from(torch.cat([starts, suspects]), torch.cat([goals, nearest]), 1)

    def _from(self, starts: Tensor, goals: Tensor, pace: float) -> Tensor | None:
        inputs, margins = self.descend(starts, goals, pace)
        if not margins.min() <= 0:
            return None
        # Deeper in, it fails on other hardware too.
        best = margins.argsort()[:4]
        inputs, margins = self.descend(inputs[best], goals[best], 0.2)
        return next((x for x in inputs[margins.argsort()] if self.fails(x)), None)

    def descend(self, inputs: Tensor, goals: Tensor, pace: float) -> tuple[Tensor, Tensor]:
        """Projected gradient steps towards each one's clause. The best seen, and their margins."""
        claim, widths = self._claim, self._upper - self._lower
        inputs = best = self._inside(inputs)
        lowest, heading = torch.full((len(inputs),), torch.inf).double(), torch.zeros_like(inputs)

        def margins_of(logits: Tensor, rows: slice = slice(None)) -> Tensor:
            return claim.margins(logits).gather(1, goals[rows, None]).squeeze(1)

        for step in range(_STEPS):
            self._tick()
            logits, gradient = self._target.gradient(self._fed(inputs), margins_of)
            margins = margins_of(logits)
            best, lowest = inputs.where((margins < lowest)[:, None], best), lowest.fmin(margins)
            gradient = gradient.flatten(1).cpu() * widths
            heading = heading / 2 + gradient / gradient.abs().sum(1, True).clamp(min=1e-300)
            size = pace * _FIRST_STEP * (_LAST_STEP / _FIRST_STEP) ** (step / _STEPS) ** 2
            inputs = self._inside(inputs - size * widths * heading.sign())
        return best, lowest

    def fails(self, example: Tensor) -> bool:
        """On the real model, alone, and in float64 too: so it is no accident of rounding."""
        answers = self._target.run(self._fed(example[None])).logits, self._network(example[None])
        margin = torch.stack([self._claim.margins(answer).min() for answer in answers]).max()
        return bool(margin < 0 if self._claim.strict else margin <= 0)

    def _inside(self, inputs: Tensor) -> Tensor:
        return inputs.float().double().clamp(self._lower, self._upper)

    def _fed(self, inputs: Tensor) -> Tensor:
        return inputs.to(self._target.feed.device, torch.float32).view(-1, *self._shape)


def _inwards(ends: Tensor, towards: float) -> Tensor:
    rounded = ends.float()
    is_outside = rounded < ends if towards > 0 else rounded > ends
    return rounded.nextafter(torch.tensor(towards)).where(is_outside, rounded).double()
