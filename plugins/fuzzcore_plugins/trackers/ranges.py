"""DeepGauge's criteria on each neuron's value against its range on the profile data."""

from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor

import fuzzcore
from fuzzcore_plugins.trackers.bitmap import Bitmap

_MOST_GOALS = 2**29


class Ranged(Bitmap):
    reads = ("values",)

    def __init__(self, setup: fuzzcore.Setup, goals_per_neuron: int) -> None:
        neurons = sum(layer.neurons for layer in setup.layers)
        if neurons * goals_per_neuron > _MOST_GOALS:
            raise ValueError(f"{neurons:,} neurons allow a k of at most {_MOST_GOALS // neurons:,}")
        goals = {layer.name: layer.neurons * goals_per_neuron for layer in setup.layers}
        super().__init__(setup, goals)
        self.low = torch.full((neurons,), torch.inf, device=setup.device)
        self.high = -self.low

    def profile(self, trial: fuzzcore.Trial) -> None:
        is_finite = trial.values.isfinite()
        self.low = self.low.minimum(trial.values.where(is_finite, torch.inf).amin(0))
        self.high = self.high.maximum(trial.values.where(is_finite, -torch.inf).amax(0))

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"low": self.low, "high": self.high}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.low, self.high = state["low"], state["high"]

    def merge(self, state: dict[str, Any]) -> None:
        # Not exactly equal: another machine rounds otherwise.
        for mine, theirs in ((self.low, state["low"]), (self.high, state["high"])):
            if mine.shape != theirs.shape or not mine.allclose(theirs, rtol=1e-3, atol=1e-4):
                raise fuzzcore.InputError(
                    "the two coverages rest on different ranges.", "Use the same --profile."
                )
        super().merge(state)


class Sections(Ranged):
    """The k equal sections of each neuron's usual range that it has been in (DeepGauge)."""

    def __init__(self, setup: fuzzcore.Setup, *, k: Annotated[int, Field(ge=1)] = 100) -> None:
        super().__init__(setup, k)
        self._k = k
        self._first_goals = k * torch.arange(len(self.low), device=setup.device)

    def update(self, trial: fuzzcore.Trial) -> Tensor:
        values = trial.values
        # The top of a range is in its last section, also where the range is one point.
        share = ((values - self.low) / (self.high - self.low)).nan_to_num_(1).clamp_(0, 1)
        goals = share.mul_(self._k).long().clamp_(max=self._k - 1).add_(self._first_goals)
        is_new = (values >= self.low) & (values <= self.high) & ~self.covered[goals]
        rows, neurons = is_new.nonzero(as_tuple=True)
        return self.claim(rows, goals[rows, neurons], len(trial))


class Boundaries(Ranged):
    """The ends of its usual range that each neuron has gone beyond (DeepGauge)."""

    def __init__(self, setup: fuzzcore.Setup) -> None:
        super().__init__(setup, 2)

    def update(self, trial: fuzzcore.Trial) -> Tensor:
        beyond = torch.stack([trial.values < self.low, trial.values > self.high], 2)
        return self.claim_all(beyond.flatten(1))


class StrongActivations(Ranged):
    """Neurons that have gone above their usual range (DeepGauge)."""

    def __init__(self, setup: fuzzcore.Setup) -> None:
        super().__init__(setup, 1)

    def update(self, trial: fuzzcore.Trial) -> Tensor:
        return self.claim_all(trial.values > self.high)

    def uncovered(self) -> Tensor:
        return ~self.covered
