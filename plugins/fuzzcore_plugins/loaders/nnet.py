"""The NNet format of Reluplex and ACAS Xu: a dense ReLU network as text."""

from collections import OrderedDict
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

import torch
from torch import Tensor, nn

import fuzzcore

_BARE = ":normalised"
#: Writers put the largest float where an input has no bound.
_NO_BOUND = 1e30


class Scaling(nn.Module):
    def __init__(self, scale: Tensor, shift: Tensor) -> None:
        super().__init__()
        self.scale, self.shift = nn.Buffer(scale), nn.Buffer(shift)

    def forward(self, inputs: Tensor) -> Tensor:
        return inputs * self.scale + self.shift


class Clipping(nn.Module):
    """The format's evaluators clip each input to the file's minimum and maximum."""

    def __init__(self, ends: Tensor) -> None:
        super().__init__()
        # A state dict for --weights holds no bounds.
        self.lows, self.highs = (nn.Buffer(end.float(), persistent=False) for end in ends)

    def forward(self, inputs: Tensor) -> Tensor:
        return inputs.clamp(self.lows, self.highs)


def _clipped(network: nn.Sequential, ends: Tensor) -> nn.Sequential:
    return nn.Sequential(OrderedDict([("clip", Clipping(ends)), *network.named_children()]))


class _Lines:
    def __init__(self, path: Path) -> None:
        lines = enumerate(fuzzcore.SeedOptions.read_text(path, "model file").split("\n"), 1)
        self._path, self.number = path, 0
        self._left: Iterator[tuple[int, str]] = (
            (number, line) for number, line in lines if line.strip()[:2] not in ("", "//")
        )

    def fault(self, what: str) -> fuzzcore.InputError:
        return fuzzcore.InputError(
            f"line {self.number} of {self._path} {what}.", "Mend it, or export the network again."
        )

    def numbers(self, count: int, role: str) -> list[float]:
        self.number, line = next(self._left, (self.number, ""))
        if not line:
            raise self.fault(f"is the last, and {role} should follow")
        try:
            values = [float(cell) for cell in line.strip().rstrip(",").split(",")]
        except ValueError as error:
            raise self.fault(f"should hold {role} ({error})") from None
        if len(values) != count or not all(abs(value) <= 3.4e38 for value in values):
            raise self.fault(f"should hold {role}: {count:,} finite numbers")
        return values

    def sizes(self, count: int, role: str) -> list[int]:
        values = self.numbers(count, role)
        if not all(value >= 1 and value.is_integer() for value in values):
            raise self.fault(f"should hold {role}: whole numbers from 1")
        return list(map(int, values))

    def end(self) -> None:
        self.number, line = next(self._left, (0, ""))
        if line:
            raise self.fault("stands after the last layer")


def _bound(value: float) -> float | None:
    return value if abs(value) < _NO_BOUND else None


class NNetFile(fuzzcore.Loader):
    """It takes and returns the file's own units. FILE.nnet:normalised leaves that scaling out.

    Both forms clip their inputs to the file's bounds.
    """

    form = "FILE.nnet"

    def accepts(self, source: str) -> bool:
        return source.lower().removesuffix(_BARE).endswith(".nnet")

    def load(self, source: str) -> fuzzcore.Model:
        lines = _Lines(path := Path(source.removesuffix(_BARE)))
        depth, inputs, outputs, _ = lines.sizes(4, "the numbers of layers, inputs and outputs")
        sizes = lines.sizes(depth + 1, "the layers' sizes")
        if (sizes[0], sizes[-1]) != (inputs, outputs):
            raise lines.fault(f"should begin with {inputs} and end with {outputs}")
        lines.numbers(1, "an unused flag")
        lows, highs = (lines.numbers(inputs, f"the inputs' {end}") for end in ("minima", "maxima"))
        means, ranges = (
            torch.tensor(lines.numbers(inputs + 1, role), device="cpu")
            for role in ("the means", "the ranges")
        )
        if not (ranges.abs() > 1e-38).all():
            raise lines.fault("has a range of 0")
        layers: list[nn.Module] = []
        for before, after in pairwise(sizes):
            weights = [lines.numbers(before, "a neuron's weights") for _ in range(after)]
            biases = [lines.numbers(1, "a neuron's bias")[0] for _ in range(after)]
            layer = nn.Linear(before, after, device="meta")
            layer.weight = nn.Parameter(torch.tensor(weights, device="cpu"))
            layer.bias = nn.Parameter(torch.tensor(biases, device="cpu"))
            layers += [layer, nn.ReLU()]
        lines.end()
        network = nn.Sequential(*layers[:-1])
        ends = torch.tensor([lows, highs], dtype=torch.float64, device="cpu")
        ends = ends.where(ends.abs() < _NO_BOUND, ends.new_tensor([[-torch.inf], [torch.inf]]))
        if source.endswith(_BARE):
            ends = ((ends - means[:-1]) / ranges[:-1]).sort(0).values
            return fuzzcore.Model(_clipped(network, ends), (inputs,), path, repeatable=True)
        network.insert(0, Scaling(1 / ranges[:-1], -means[:-1] / ranges[:-1]))
        network.append(Scaling(ranges[-1:].clone(), means[-1:].clone()))
        features = [
            fuzzcore.Feature(f"x{number}", "real", _bound(low), _bound(high))
            for number, (low, high) in enumerate(zip(lows, highs, strict=True))
        ]
        network = _clipped(network, ends)
        return fuzzcore.Model(network, (inputs,), path, repeatable=True, features=features)
