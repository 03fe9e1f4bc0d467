"""Reading the neurons during a forward pass. Each tensor is reduced at once, inside its hook."""

from collections.abc import Collection

import torch
from torch import Tensor, nn

from fuzzcore.target.anatomy import Anatomy, Reading, means, scaled_means
from fuzzcore.target.taps import Watcher

#: The last layer. No attribute has such a name.
LOGITS = "(logits)"


class Meter(Watcher):
    def __init__(self, anatomy: Anatomy, readings: Collection[Reading], rows: int) -> None:
        super().__init__()
        self._layers = {layer.name: layer for layer in anatomy.layers if readings}
        self._rows, self._needs_softmax = rows, anatomy.outputs == "softmax"
        self._read: dict[Reading, dict[str, Tensor]] = {reading: {} for reading in readings}
        self._wants_values = bool(self._read.keys() - {"pre_activations"})

    def only_modules(self) -> Collection[str] | None:
        paths = {name.partition("#")[0] for name in self._layers} - {LOGITS}
        return None if self._needs_softmax or any(path.endswith("()") for path in paths) else paths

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
                by_layer[name] = scaled_means(arranged, values, layer.rectified)
            elif reading == "values" or not layer.activation:
                by_layer[name] = values

    def finish(self, logits: Tensor) -> tuple[dict[Reading, Tensor], set[str]]:
        """Each reading as `[rows, neurons]`, and the layers that did not run. Those read NaN."""
        self.leave(LOGITS, logits)
        silent = {name for read in self._read.values() for name in self._layers.keys() - read}
        for name in silent:
            blank = logits.new_full((self._rows, self._layers[name].neurons), torch.nan)
            for by_layer in self._read.values():
                by_layer[name] = blank
        return {
            reading: torch.cat([by_layer[name] for name in self._layers], 1)
            for reading, by_layer in self._read.items()
        }, silent
