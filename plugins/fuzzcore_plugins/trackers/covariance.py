"""Neural coverage (NLC), after Yuan, Pang and Wang."""

from dataclasses import dataclass
from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor

import fuzzcore
from fuzzcore_plugins.trackers.bitmap import neuron_spans

_MOST_VALUES = 2**26
#: For doubling the figure. As with the other criteria, a gain of 1 is then a small part of it all.
_GAIN = 10_000


@dataclass(frozen=True)
class _Spread:
    """Of one layer's values, over the rows that were kept."""

    rows: int
    mean: Tensor
    covariance: Tensor
    #: The mean absolute covariance.
    size: float

    def joined(self, values: Tensor) -> "_Spread":
        """Chan's update, which never subtracts two large sums."""
        rows, mean = self.rows + len(values), values.mean(0)
        old, new, shift = self.rows / rows, len(values) / rows, mean - self.mean
        parts = torch.cat([(values - mean) / rows**0.5, (old * new) ** 0.5 * shift[None]])
        covariance = torch.addmm(self.covariance, parts.T, parts, beta=old)
        return _Spread(rows, self.mean + new * shift, covariance, float(covariance.abs().mean()))


class Covariance(fuzzcore.Tracker):
    """The mean absolute covariance of each layer's neurons, summed over layers (NLC).

    A layer keeps a group of rows if that raises its figure. So the result depends on the order of
    the inputs, and two results cannot be merged.

    group: the rows that are kept or dropped together.
    """

    reads = ("values",)

    def __init__(self, setup: fuzzcore.Setup, *, group: Annotated[int, Field(ge=2)] = 32) -> None:
        if (values := sum(layer.neurons**2 for layer in setup.layers)) > _MOST_VALUES:
            raise ValueError(f"its matrices would take {4 * values / 1e9:.1f} GB. Use --layers.")
        self._spans, self._group = neuron_spans(setup), group
        self._spreads = {}
        for layer in setup.layers:
            mean = torch.zeros(layer.neurons, device=setup.device)
            self._spreads[layer.name] = _Spread(0, mean, mean.outer(mean), 0.0)

    def update(self, trial: fuzzcore.Trial) -> Tensor:
        gains = torch.zeros_like(trial.distances)
        for values, gain in zip(
            trial.values.split(self._group), gains.split(self._group), strict=True
        ):
            total = self.coverage().covered or 1.0
            for name, span in self._spans.items():
                old = self._spreads[name]
                new = old.joined(values[:, span])
                if old.size < new.size < torch.inf:  # false for NaN
                    self._spreads[name] = new
                    # The credit goes to the rows that lie further out than is usual.
                    squares = (values[:, span] - new.mean).square().sum(1)
                    credit = (squares - squares.mean()).clamp(min=0) + 1e-30 * (
                        squares == squares.max()
                    )
                    gain += _GAIN * (new.size - old.size) / total * credit / credit.sum()
        return gains

    def coverage(self) -> fuzzcore.Coverage:
        return fuzzcore.Coverage(sum(spread.size for spread in self._spreads.values()), None)

    def by_layer(self) -> dict[str, fuzzcore.Coverage]:
        return {name: fuzzcore.Coverage(s.size, None) for name, s in self._spreads.items()}

    def state_dict(self) -> dict[str, Any]:
        return {
            f"{number}/{key}": value
            for number, spread in enumerate(self._spreads.values())
            for key, value in vars(spread).items()
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for number, (name, spread) in enumerate(self._spreads.items()):
            self._spreads[name] = _Spread(*(state[f"{number}/{key}"] for key in vars(spread)))
