"""Neural coverage (NLC), after Yuan, Pang and Wang."""

from dataclasses import dataclass
from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor

import fuzzcore
from fuzzcore_plugins.trackers.bitmap import neurons_by_layer, spans

_MOST_VALUES = 2**26
#: The gain for doubling the coverage. A gain of 1 is then a small step, as in the other criteria.
_DOUBLING_GAIN = 10_000


@dataclass(frozen=True)
class _Statistics:
    """One layer's statistics over the rows that it has kept.

    Do not rename the fields: a corpus stores each under its name.
    """

    rows: int
    #: `[neurons]` and `[neurons, neurons]`.
    mean: Tensor
    covariance: Tensor
    #: The mean absolute covariance, which is the layer's coverage.
    size: float

    def updated(self, values: Tensor) -> "_Statistics":
        """Return new statistics that also include the `[rows, neurons]` `values`.

        This is Chan's update, which stays accurate because it never subtracts two large sums.
        """
        rows, mean = self.rows + len(values), values.mean(0)
        old_share, new_share, shift = self.rows / rows, len(values) / rows, mean - self.mean
        deviations = torch.cat(
            [(values - mean) / rows**0.5, (old_share * new_share) ** 0.5 * shift[None]]
        )
        covariance = torch.addmm(self.covariance, deviations.T, deviations, beta=old_share)
        size = float(covariance.abs().mean())
        return _Statistics(rows, self.mean + new_share * shift, covariance, size)


class Covariance(fuzzcore.Tracker):
    """The mean absolute covariance of each layer's neurons, summed over layers (NLC).

    A layer keeps a group of rows if that raises the layer's coverage. So the result depends on the
    order of the inputs, and two results cannot be merged.

    group: the number of rows that are kept or dropped together.
    """

    reads = ("values",)

    def __init__(self, setup: fuzzcore.Setup, *, group: Annotated[int, Field(ge=2)] = 32) -> None:
        if (values := sum(layer.neurons**2 for layer in setup.layers)) > _MOST_VALUES:
            raise ValueError(f"its matrices would take {4 * values / 1e9:.1f} GB. Use --layers.")
        self._spans, self._group = spans(neurons_by_layer(setup)), group
        self._statistics = {}
        for layer in setup.layers:
            mean = torch.zeros(layer.neurons, device=setup.device)
            self._statistics[layer.name] = _Statistics(0, mean, mean.outer(mean), 0.0)

    def update(self, trial: fuzzcore.Trial) -> Tensor:
        gains = torch.zeros_like(trial.distances)
        groups = zip(trial.values.split(self._group), gains.split(self._group), strict=True)
        for values, group_gains in groups:
            total = self.coverage().covered or 1.0
            for name, span in self._spans.items():
                old = self._statistics[name]
                new = old.updated(values[:, span])
                if old.size < new.size < torch.inf:  # This is false for NaN.
                    self._statistics[name] = new
                    # The gain is shared among the rows that lie further from the mean than
                    # is usual. If none does, the tiny term gives it to the furthest rows.
                    squares = (values[:, span] - new.mean).square().sum(1)
                    credit = (squares - squares.mean()).clamp(min=0)
                    credit[squares == squares.max()] += 1e-30
                    gain = _DOUBLING_GAIN * (new.size - old.size) / total
                    group_gains += gain * credit / credit.sum()
        return gains

    def coverage(self) -> fuzzcore.Coverage:
        return fuzzcore.Coverage(sum(layer.size for layer in self._statistics.values()), None)

    def by_layer(self) -> dict[str, fuzzcore.Coverage]:
        return {name: fuzzcore.Coverage(s.size, None) for name, s in self._statistics.items()}

    def state_dict(self) -> dict[str, Any]:
        return {
            f"{number}/{key}": value
            for number, layer in enumerate(self._statistics.values())
            for key, value in vars(layer).items()
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for number, (name, layer) in enumerate(self._statistics.items()):
            self._statistics[name] = _Statistics(*(state[f"{number}/{key}"] for key in vars(layer)))
