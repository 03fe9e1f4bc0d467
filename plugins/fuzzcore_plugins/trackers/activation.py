"""The criteria that count active neurons: DeepXplore's `nc` and DeepGauge's `tknc`."""

from typing import Annotated, Literal

import torch
from pydantic import Field
from torch import Tensor

import fuzzcore
from fuzzcore_plugins.trackers.bitmap import Bitmap, neurons_by_layer


class NeuronCoverage(Bitmap):
    """Neurons whose value has been above a threshold (DeepXplore).

    threshold: the value above which a neuron is covered.
    scale: layer first scales a layer's values for each input to 0..1, and none does not.
    """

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
