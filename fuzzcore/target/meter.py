"""Reading the neurons during a forward pass. Each tensor is reduced at once, inside its hook."""

from collections.abc import Collection

import torch
from torch import Tensor, nn

from fuzzcore.target.anatomy import Anatomy, Reading, means, nonfinite, scaled_means
from fuzzcore.target.taps import Watcher

#: The last layer. No attribute has such a name.
LOGITS = "(logits)"


class Meter(Watcher):
    def __init__(self, anatomy: Anatomy, readings: Collection[Reading], rows: int) -> None:
        super().__init__()
        self._layers = {layer.name: layer for layer in anatomy.layers if readings}
        self._rows, self._needs_softmax = rows, anatomy.outputs == "softmax"
        self._read: dict[Reading, dict[str, Tensor]] = {reading: {} for reading in readings}
        self._nonfinite = self._read.pop("nonfinite", None)
        self._wants_values = bool(self._read.keys() - {"pre_activations"})
        self._ran: set[str] = set()

    def only_modules(self) -> Collection[str] | None:
        paths = {name.partition("#")[0] for name in self._layers} - {LOGITS}
        return None if self._needs_softmax or any(path.endswith("()") for path in paths) else paths

    def enter(self, name: str, tensor: Tensor | None, module: nn.Module | None) -> None:
        layer = self._layers.get(name)
        wanted = "pre_activations" in self._read or self._nonfinite is not None
        if not (wanted and layer and layer.activation and tensor is not None):
            return
        if (arranged := layer.arranged(tensor, self._rows)) is not None:
            self._check(name, arranged)  # a sigmoid would hide an overflow
            if "pre_activations" in self._read:
                self._read["pre_activations"][name] = means(arranged)

    def leave(self, name: str, tensor: Tensor | None) -> None:
        layer = self._layers.get(name)
        if not layer or tensor is None or (arranged := layer.arranged(tensor, self._rows)) is None:
            return
        self._ran.add(name)
        self._check(name, arranged)
        if not (self._wants_values if layer.activation else self._read):
            return
        values = means(arranged)
        for reading, by_layer in self._read.items():
            if reading == "scaled_values":
                by_layer[name] = scaled_means(arranged, values, layer.rectified)
            elif reading == "values" or not layer.activation:
                by_layer[name] = values

    def _check(self, name: str, arranged: Tensor) -> None:
        if self._nonfinite is not None:
            self._nonfinite[name] = nonfinite(arranged) | self._nonfinite.get(name, False)

    def finish(self, logits: Tensor) -> tuple[dict[Reading, Tensor], set[str]]:
        """The readings, and the layers that did not run. Their neurons read NaN."""
        self.leave(LOGITS, logits)
        silent = self._layers.keys() - self._ran
        silent |= {name for read in self._read.values() for name in self._layers.keys() - read}
        for name in silent:
            blank = logits.new_full((self._rows, self._layers[name].neurons), torch.nan)
            for by_layer in self._read.values():
                by_layer[name] = blank
            if self._nonfinite is not None:
                self._nonfinite[name] = torch.zeros_like(blank[:, :1], dtype=torch.bool)
        if self._nonfinite is not None:
            self._read["nonfinite"] = self._nonfinite
        return {
            reading: torch.cat([by_layer[name] for name in self._layers], 1)
            for reading, by_layer in self._read.items()
        }, silent
