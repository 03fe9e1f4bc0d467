"""Reading the neurons during a forward pass. Each tensor is reduced at once, inside its hook."""

from collections.abc import Collection

import torch
from torch import Tensor, nn

from fuzzcore.target.anatomy import Anatomy, Reading, extremes, means, nonfinite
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
        self._extremes: dict[str, tuple[Tensor, Tensor]] = {}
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
        if "scaled_values" in self._read:
            self._extremes[name] = extremes(arranged, layer.rectified)
        for reading, by_layer in self._read.items():
            if reading != "pre_activations" or not layer.activation:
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
            self._extremes[name] = blank[:, 0], blank[:, 0]
            for by_layer in self._read.values():
                by_layer[name] = blank
            if self._nonfinite is not None:
                self._nonfinite[name] = torch.zeros_like(blank[:, :1], dtype=torch.bool)
        if self._nonfinite is not None:
            self._read["nonfinite"] = self._nonfinite
        read = {
            reading: torch.cat([by_layer[name] for name in self._layers], 1)
            for reading, by_layer in self._read.items()
        }
        if "scaled_values" in read:
            read["scaled_values"] = self._scaled(read["scaled_values"].detach())
        return read, silent

    def _scaled(self, values: Tensor) -> Tensor:
        """As if each row's whole layer had been scaled to 0..1. A constant one gives 0."""
        ends = zip(*map(self._extremes.__getitem__, self._layers), strict=True)
        low, high = (torch.stack(end, 1) for end in ends)
        neurons = torch.tensor(
            [layer.neurons for layer in self._layers.values()], device=low.device
        )
        layers = torch.repeat_interleave(neurons, output_size=values.shape[1]).expand_as(values)
        spans = (high - low).masked_fill_(high == low, torch.inf)
        return (values - low.gather(1, layers)).div_(spans.gather(1, layers))
