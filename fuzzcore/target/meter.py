"""Reading the neurons during a forward pass. Each tensor is reduced at once, inside its hook."""

from collections.abc import Collection, Mapping

import torch
from torch import Tensor, nn

from fuzzcore.target.anatomy import Layer, Reading, means, scaled_means
from fuzzcore.target.taps import Watcher

LOGITS = "logits"


class Meter(Watcher):
    def __init__(self, layers: Mapping[str, Layer], readings: Collection[Reading], rows: int):
        super().__init__()
        self._layers, self._rows = layers if readings else {}, rows
        self._read: dict[Reading, dict[str, Tensor]] = {reading: {} for reading in readings}
        self._wants_values = bool(self._read.keys() - {"pre_activations"})

    def enter(self, name: str, tensor: Tensor | None, module: nn.Module | None) -> None:
        layer = self._layers.get(name)
        if layer and layer.activation and "pre_activations" in self._read and tensor is not None:
            arranged = layer.arranged(tensor, self._rows)
            if arranged is not None:
                self._read["pre_activations"][name] = means(arranged)

    def leave(self, name: str, tensor: Tensor | None) -> None:
        layer = self._layers.get(name)
        if not layer or tensor is None or (layer.activation and not self._wants_values):
            return
        if (arranged := layer.arranged(tensor, self._rows)) is None:
            return
        values = means(arranged)
        for reading, by_layer in self._read.items():
            if reading == "scaled_values":
                by_layer[name] = scaled_means(arranged, values)
            elif reading == "values" or not layer.activation:
                by_layer[name] = values

    def finish(self, logits: Tensor) -> tuple[dict[Reading, Tensor], set[str]]:
        """Each reading as `[rows, neurons]`, and the layers that did not run. Those read NaN."""
        self.leave(self.name_call(LOGITS), logits)
        silent = {name for read in self._read.values() for name in self._layers.keys() - read}
        for name in silent:
            blank = logits.new_full((self._rows, self._layers[name].neurons), torch.nan)
            for by_layer in self._read.values():
                by_layer[name] = blank
        return {
            reading: torch.cat([by_layer[name] for name in self._layers], 1)
            for reading, by_layer in self._read.items()
        }, silent
