"""The criteria that look at each neuron's value.

DeepXplore's `nc` and DeepGauge's `tknc` count active neurons. DeepGauge's `kmnc`, `nbc` and `snac`
compare a neuron's value with its range.
"""

from typing import Annotated, Any, Literal

import torch
from pydantic import Field
from torch import Tensor

import fuzzcore
from fuzzcore_plugins.trackers.bitmap import Bitmap, neurons_by_layer

_MOST_BITS = 2**29


class NeuronCoverage(Bitmap):
    """Neurons whose value has been above a threshold (DeepXplore).

    threshold: the value above which a neuron is covered.
    scale: with layer, each layer's values for an input are first scaled to 0..1. With none, the
      raw values are used.
    """

    can_wait = True

    def __init__(
        self,
        setup: fuzzcore.Setup,
        *,
        threshold: float = 0.2,
        scale: Literal["layer", "none"] = "layer",
    ) -> None:
        if scale == "layer" and not 0 <= threshold < 1:
            raise ValueError(
                f"scaled values lie in 0..1, so threshold={threshold} needs scale=none"
            )
        super().__init__(setup, neurons_by_layer(setup))
        self.reads = ("scaled_values" if scale == "layer" else "values",)
        self._threshold = threshold

    def update(self, trial: fuzzcore.Trial) -> Tensor:
        return self.cover_mask(getattr(trial, self.reads[0]) > self._threshold)

    def uncovered(self) -> Tensor:
        return ~self.covered


class TopNeurons(Bitmap):
    """Neurons that have been among the k highest of their layer (DeepGauge)."""

    reads = ("values",)

    def __init__(self, setup: fuzzcore.Setup, *, k: Annotated[int, Field(ge=1)] = 3) -> None:
        super().__init__(setup, neurons_by_layer(setup))
        self._k = k

    def update(self, trial: fuzzcore.Trial) -> Tensor:
        is_top = torch.zeros_like(trial.values, dtype=torch.bool)
        for span in self.spans.values():
            # With a stable sort, the first neuron wins a tie on every machine. Dead neurons tie.
            order = trial.values[:, span].argsort(dim=1, descending=True, stable=True)
            is_top[:, span].scatter_(1, order[:, : self._k], True)
        return self.cover_mask(is_top & ~trial.values.isnan())

    def uncovered(self) -> Tensor:
        return ~self.covered


class Ranged(Bitmap):
    """A criterion that learns each neuron's range from the profile data."""

    reads = ("values",)

    def __init__(self, setup: fuzzcore.Setup, bits_per_neuron: int) -> None:
        neurons = sum(layer.neurons for layer in setup.layers)
        if neurons * bits_per_neuron > _MOST_BITS:
            raise ValueError(f"{neurons:,} neurons allow a k of at most {_MOST_BITS // neurons:,}")
        super().__init__(setup, neurons_by_layer(setup, times=bits_per_neuron))
        #: `[neurons]`: the least and the greatest finite value on the profile data.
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
        # The ranges need not be exactly equal, because another machine rounds differently.
        for ours, theirs in ((self.low, state["low"]), (self.high, state["high"])):
            if ours.shape != theirs.shape or not ours.allclose(theirs, rtol=1e-3, atol=1e-4):
                raise fuzzcore.InputError(
                    "the two coverages rest on different ranges.", "Use the same --profile."
                )
        super().merge(state)


class Sections(Ranged):
    """Which of the k equal sections of its usual range each neuron has been in (DeepGauge)."""

    def __init__(self, setup: fuzzcore.Setup, *, k: Annotated[int, Field(ge=1)] = 100) -> None:
        super().__init__(setup, k)
        self._k = k
        self._first_bits = k * torch.arange(len(self.low), device=setup.device)

    def update(self, trial: fuzzcore.Trial) -> Tensor:
        values = trial.values
        # The top of a range belongs to its last section, even if the range is a single point.
        share = ((values - self.low) / (self.high - self.low)).nan_to_num_(1).clamp_(0, 1)
        bits = share.mul_(self._k).long().clamp_(max=self._k - 1).add_(self._first_bits)
        is_new = (values >= self.low) & (values <= self.high) & ~self.covered[bits]
        rows, neurons = is_new.nonzero(as_tuple=True)
        return self.cover(rows, bits[rows, neurons], len(trial))


class Boundaries(Ranged):
    """Which ends of its usual range each neuron has gone beyond (DeepGauge)."""

    def __init__(self, setup: fuzzcore.Setup) -> None:
        super().__init__(setup, bits_per_neuron=2)

    def update(self, trial: fuzzcore.Trial) -> Tensor:
        beyond = torch.stack([trial.values < self.low, trial.values > self.high], 2)
        return self.cover_mask(beyond.flatten(1))


class StrongActivations(Ranged):
    """Neurons that have gone above their usual range (DeepGauge)."""

    def __init__(self, setup: fuzzcore.Setup) -> None:
        super().__init__(setup, bits_per_neuron=1)

    def update(self, trial: fuzzcore.Trial) -> Tensor:
        return self.cover_mask(trial.values > self.high)

    def uncovered(self) -> Tensor:
        return ~self.covered
