"""The criteria that look at each neuron's value.

DeepXplore's `nc` and DeepGauge's `tknc` count active neurons. DeepGauge's `kmnc`, `nbc` and `snac`
compare a neuron's value with its range.
"""

from abc import ABC, abstractmethod
from typing import Annotated, Any, Literal

import torch
from pydantic import Field
from torch import Tensor

import fuzzcore
from fuzzcore_plugins.trackers.bitmap import Bitmap, neurons_by_layer

_MOST_BITS = 2**29
#: Ruling out sections is slow for a tracker with more of them than this.
_MOST_BITS_TO_RULE_OUT = 2**22
#: More than the share by which rounding can raise a scaled value, or lower the threshold.
_SCALING_ERROR = 2.0**-20


class NeuronCriterion(Bitmap, ABC):
    """A criterion whose goals depend on the neurons' values alone. By default, each bit is one."""

    def __init__(self, setup: fuzzcore.Setup, bits_per_neuron: int = 1) -> None:
        super().__init__(setup, neurons_by_layer(setup, times=bits_per_neuron))
        flags = [layer.rectified for layer in setup.layers for _ in range(layer.neurons)]
        #: `[neurons]` bool: those that are never below 0.
        self.is_rectified = torch.tensor(flags, device=setup.device)

    def remaining(self) -> Tensor:
        """Return `[goals]`: what each goal has left to cover, as a count or as a bool."""
        return ~self.covered

    @abstractmethod
    def distances(self, values: Tensor, goals: Tensor) -> Tensor:
        """Return how far `[rows, neurons]` values are from `[rows, count]` goals."""

    def uncovered_neurons(self) -> Tensor:
        return ~self.covered.view(len(self.is_rectified), -1).all(1)

    def coverage_goals(self) -> fuzzcore.CoverageGoals:
        return _NeuronGoals(self)


class _NeuronGoals(fuzzcore.CoverageGoals):
    def __init__(self, criterion: NeuronCriterion) -> None:
        self._criterion, self.reads = criterion, (*criterion.reads, "peaks")

    def remaining(self) -> Tensor:
        return self._criterion.remaining().long()

    def distances(self, trial: fuzzcore.Trial, goals: Tensor) -> Tensor:
        # The value of a ReLU that is off has no gradient, but its peak has.
        is_off = self._criterion.is_rectified & (trial.peaks <= 0)
        values = trial.peaks.where(is_off, getattr(trial, self.reads[0]))
        return self._criterion.distances(values, goals)


class NeuronCoverage(NeuronCriterion):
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
        super().__init__(setup)
        self.reads = ("scaled_values" if scale == "layer" else "values",)
        self._threshold = threshold

    def update(self, trial: fuzzcore.Trial) -> Tensor:
        return self.cover_mask(getattr(trial, self.reads[0]) > self._threshold)

    def distances(self, values: Tensor, goals: Tensor) -> Tensor:
        return self._threshold - values.gather(1, goals)

    def rules_out(self, bounds: fuzzcore.LayerBounds, neurons: slice) -> Tensor:
        """The value never exceeds the threshold."""
        if self.reads == ("values",):
            return bounds.upper <= min(
                self._threshold, torch.tensor(self._threshold).float().item()
            )
        # A scaled value only falls if the layer's least or greatest number rises.
        threshold = max(0, self._threshold * (1 - _SCALING_ERROR) - torch.finfo(torch.float32).tiny)
        return bounds.upper - bounds.least <= threshold * (bounds.greatest - bounds.least)

    def uncovered(self) -> Tensor:
        return ~self.covered


class TopNeurons(NeuronCriterion):
    """Neurons that have been among the k highest of their layer (DeepGauge)."""

    reads = ("values",)

    def __init__(self, setup: fuzzcore.Setup, *, k: Annotated[int, Field(ge=1)] = 3) -> None:
        super().__init__(setup)
        self._k = k

    def update(self, trial: fuzzcore.Trial) -> Tensor:
        is_top = torch.zeros_like(trial.values, dtype=torch.bool)
        for span in self.spans.values():
            # With a stable sort, the first neuron wins a tie on every machine. Dead neurons tie.
            order = trial.values[:, span].argsort(dim=1, descending=True, stable=True)
            is_top[:, span].scatter_(1, order[:, : self._k], True)
        return self.cover_mask(is_top & ~trial.values.isnan())

    def distances(self, values: Tensor, goals: Tensor) -> Tensor:
        """A neuron outside the top must pass the k-th value, and one inside stay above the next."""
        distances = []
        for span in self.spans.values():
            layer = values[:, span]
            padded = torch.nn.functional.pad(layer, (0, self._k), value=-torch.inf)
            last, following = padded.topk(self._k + 1).values[:, -2:].split(1, 1)
            distances.append(last.where(layer < last, following) - layer)
        return torch.cat(distances, 1).gather(1, goals)

    def rules_out(self, bounds: fuzzcore.LayerBounds, neurons: slice) -> Tensor:
        """There are always k neurons that are higher, or that tie and come first."""
        floors, neurons_in_order = bounds.lower.sort(dim=1, descending=True, stable=True)
        last = min(self._k, floors.shape[1]) - 1
        floor, kth_neuron = floors[:, last, None], neurons_in_order[:, last, None]
        comes_later = torch.arange(floors.shape[1]) > kth_neuron
        return (bounds.upper < floor) | ((bounds.upper == floor) & comes_later)

    def uncovered(self) -> Tensor:
        return ~self.covered


class Ranged(NeuronCriterion, ABC):
    """A criterion that learns each neuron's range from the profile data."""

    reads = ("values",)

    def __init__(self, setup: fuzzcore.Setup, bits_per_neuron: int) -> None:
        neurons = sum(layer.neurons for layer in setup.layers)
        if neurons * bits_per_neuron > _MOST_BITS:
            raise ValueError(f"{neurons:,} neurons allow a k of at most {_MOST_BITS // neurons:,}")
        super().__init__(setup, bits_per_neuron)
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
        bits = self._sections(values, self.low, self.high).add_(self._first_bits)
        is_new = (values >= self.low) & (values <= self.high) & ~self.covered[bits]
        rows, neurons = is_new.nonzero(as_tuple=True)
        return self.cover(rows, bits[rows, neurons], len(trial))

    def remaining(self) -> Tensor:
        """Each neuron is one goal: to be in any section that is not covered yet."""
        uncovered = ~self.covered.view(-1, self._k)
        return uncovered.sum(1).where(self.high > self.low, 0)

    def distances(self, values: Tensor, goals: Tensor) -> Tensor:
        neurons, places = goals.unique(return_inverse=True)
        is_covered = self.covered.view(-1, self._k)[neurons]
        centres = torch.arange(self._k, device=goals.device) + 0.5
        # For each section: the centres of the nearest uncovered ones, at or below and at or above.
        below = centres.masked_fill(is_covered, -torch.inf).cummax(1).values
        above = centres.masked_fill(is_covered, torch.inf).flip(1).cummin(1).values.flip(1)
        low, widths = self.low[goals], (self.high - self.low)[goals] / self._k
        positions = (values.gather(1, goals) - low) / widths
        at = places, positions.detach().nan_to_num().clamp(0, self._k - 1).long()
        return (positions - below[at]).abs().minimum((positions - above[at]).abs()) - 0.5

    def rules_out(self, bounds: fuzzcore.LayerBounds, neurons: slice) -> Tensor | None:
        """Every section between those of the two bounds is covered already."""
        if len(self.covered) > _MOST_BITS_TO_RULE_OUT:
            return None
        low, high = self.low[neurons].cpu(), self.high[neurons].cpu()
        first, last = (
            self._sections(each.float().clamp(low, high), low, high).T
            for each in (bounds.lower, bounds.upper)
        )
        # `open_before[n, s]` counts the uncovered sections of neuron n that come before section s.
        is_open = ~self.covered.view(-1, self._k)[neurons].cpu()
        open_before = torch.nn.functional.pad(is_open.cumsum(1), (1, 0))
        has_none = (open_before.gather(1, last + 1) == open_before.gather(1, first)).T
        is_known = (high - low).isfinite() & (bounds.lower <= bounds.upper)
        return (has_none & is_known) | (bounds.upper < low) | (bounds.lower > high)

    def _sections(self, values: Tensor, low: Tensor, high: Tensor) -> Tensor:
        """Return each value's section, which never falls as the value rises."""
        # The top of a range belongs to its last section, even if the range is a single point.
        share = ((values - low) / (high - low)).nan_to_num_(1).clamp_(0, 1)
        return share.mul_(self._k).long().clamp_(max=self._k - 1)


class Boundaries(Ranged):
    """Which ends of its usual range each neuron has gone beyond (DeepGauge)."""

    def __init__(self, setup: fuzzcore.Setup) -> None:
        super().__init__(setup, bits_per_neuron=2)

    def update(self, trial: fuzzcore.Trial) -> Tensor:
        beyond = torch.stack([trial.values < self.low, trial.values > self.high], 2)
        return self.cover_mask(beyond.flatten(1))

    def remaining(self) -> Tensor:
        can_fall = ~self.is_rectified | (self.low > 0)
        return ~self.covered & torch.stack([can_fall, torch.ones_like(can_fall)], 1).flatten()

    def distances(self, values: Tensor, goals: Tensor) -> Tensor:
        return torch.stack([values - self.low, self.high - values], 2).flatten(1).gather(1, goals)

    def rules_out(self, bounds: fuzzcore.LayerBounds, neurons: slice) -> Tensor:
        """The value never goes beyond an end of its range that is still uncovered."""
        below, above = self.covered.view(-1, 2)[neurons].cpu().T
        low, high = self.low[neurons].cpu(), self.high[neurons].cpu()
        return torch.logical_and(below | (bounds.lower >= low), above | (bounds.upper <= high))


class StrongActivations(Ranged):
    """Neurons that have gone above their usual range (DeepGauge)."""

    def __init__(self, setup: fuzzcore.Setup) -> None:
        super().__init__(setup, bits_per_neuron=1)

    def update(self, trial: fuzzcore.Trial) -> Tensor:
        return self.cover_mask(trial.values > self.high)

    def distances(self, values: Tensor, goals: Tensor) -> Tensor:
        return (self.high - values).gather(1, goals)

    def rules_out(self, bounds: fuzzcore.LayerBounds, neurons: slice) -> Tensor:
        return bounds.upper <= self.high[neurons].cpu()

    def uncovered(self) -> Tensor:
        return ~self.covered
