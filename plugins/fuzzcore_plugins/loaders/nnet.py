"""The loader for the NNet format of Reluplex and ACAS Xu: a dense ReLU network as text."""

from collections import OrderedDict
from itertools import pairwise
from pathlib import Path

import torch
from torch import Tensor, nn

import fuzzcore

_NORMALISED = ":normalised"
#: A file marks a missing bound by the largest float. Any magnitude from this up is read that way.
_NO_BOUND = 1e30


class Scaling(nn.Module):
    """Converts between the file's units and those of the normalised network."""

    def __init__(self, scale: Tensor, shift: Tensor) -> None:
        super().__init__()
        self.scale, self.shift = nn.Buffer(scale), nn.Buffer(shift)

    def forward(self, inputs: Tensor) -> Tensor:
        return inputs * self.scale + self.shift


class Clipping(nn.Module):
    """Clips each input to the file's `[2, inputs]` bounds, as the format's own evaluators do."""

    def __init__(self, bounds: Tensor) -> None:
        super().__init__()
        # The bounds stay out of the state dict, since a file for --weights does not have them.
        self.lows, self.highs = (nn.Buffer(end.float(), persistent=False) for end in bounds)

    def forward(self, inputs: Tensor) -> Tensor:
        return inputs.clamp(self.lows, self.highs)


class _LineReader:
    """Reads the lines of numbers in a file. It skips comments, and its errors name the line."""

    def __init__(self, path: Path) -> None:
        lines = enumerate(fuzzcore.SeedOptions.read_text(path, "model file").split("\n"), 1)
        self._path, self.number = path, 0
        self._remaining = (
            (number, line) for number, line in lines if line.strip()[:2] not in ("", "//")
        )

    def error_here(self, what: str) -> fuzzcore.InputError:
        """Return the error for the current line. `what` completes "line N of FILE ..."."""
        return fuzzcore.InputError(
            f"line {self.number} of {self._path} {what}.", "Fix it, or export the network again."
        )

    def numbers(self, count: int, role: str) -> list[float]:
        """Read a line of `count` finite numbers. `role` says what they are, for errors."""
        self.number, line = next(self._remaining, (self.number, ""))
        if not line:
            raise self.error_here(f"is the last, and {role} should follow")
        try:
            values = [float(cell) for cell in line.strip().rstrip(",").split(",")]
        except ValueError as error:
            raise self.error_here(f"should hold {role} ({error})") from None
        if len(values) != count or not all(abs(value) <= 3.4e38 for value in values):
            raise self.error_here(f"should hold {role}: {count:,} finite numbers")
        return values

    def sizes(self, count: int, role: str) -> list[int]:
        """Read a line of `count` positive whole numbers."""
        values = self.numbers(count, role)
        if not all(value >= 1 and value.is_integer() for value in values):
            raise self.error_here(f"should hold {role}: whole numbers from 1")
        return list(map(int, values))

    def require_end(self) -> None:
        """Raise unless every line has been read."""
        self.number, line = next(self._remaining, (0, ""))
        if line:
            raise self.error_here("stands after the last layer")


def _bound(value: float) -> float | None:
    return value if abs(value) < _NO_BOUND else None


class NNetFile(fuzzcore.Loader):
    """Loads a .nnet file, whose inputs and outputs are in the file's own units.

    FILE.nnet:normalised omits the scaling to and from those units. Both forms clip their inputs to
    the file's bounds.
    """

    form = "FILE.nnet"

    def accepts(self, source: str) -> bool:
        return source.removesuffix(_NORMALISED).lower().endswith(".nnet")

    def load(self, source: str) -> fuzzcore.Model:
        path = Path(source.removesuffix(_NORMALISED))
        lines = _LineReader(path)
        depth, inputs, outputs, _ = lines.sizes(4, "the numbers of layers, inputs and outputs")
        sizes = lines.sizes(depth + 1, "the layers' sizes")
        if (sizes[0], sizes[-1]) != (inputs, outputs):
            raise lines.error_here(f"should begin with {inputs} and end with {outputs}")
        lines.numbers(1, "an unused flag")
        lows = lines.numbers(inputs, "the inputs' minima")
        highs = lines.numbers(inputs, "the inputs' maxima")
        # There is a mean and a range for each input, and then one of each that all outputs share.
        means = torch.tensor(lines.numbers(inputs + 1, "the means"), device="cpu")
        ranges = torch.tensor(lines.numbers(inputs + 1, "the ranges"), device="cpu")
        if not (ranges.abs() > 1e-38).all():
            raise lines.error_here("has a range of 0")
        layers: list[nn.Module] = []
        for before, after in pairwise(sizes):
            weights = [lines.numbers(before, "a neuron's weights") for _ in range(after)]
            biases = [lines.numbers(1, "a neuron's bias")[0] for _ in range(after)]
            layer = nn.Linear(before, after, device="meta")
            layer.weight = nn.Parameter(torch.tensor(weights, device="cpu"))
            layer.bias = nn.Parameter(torch.tensor(biases, device="cpu"))
            layers += [layer, nn.ReLU()]
        lines.require_end()
        network = nn.Sequential(*layers[:-1])
        bounds = torch.tensor([lows, highs], dtype=torch.float64, device="cpu")
        infinite = bounds.new_tensor([[-torch.inf], [torch.inf]])
        bounds = bounds.where(bounds.abs() < _NO_BOUND, infinite)
        if source.endswith(_NORMALISED):
            # A negative range swaps the low and the high bound, so they are sorted again.
            bounds, features = ((bounds - means[:-1]) / ranges[:-1]).sort(0).values, None
        else:
            network.insert(0, Scaling(1 / ranges[:-1], -means[:-1] / ranges[:-1]))
            network.append(Scaling(ranges[-1:].clone(), means[-1:].clone()))
            features = [
                fuzzcore.Feature(f"x{number}", "real", _bound(low), _bound(high))
                for number, (low, high) in enumerate(zip(lows, highs, strict=True))
            ]
        # The clipping has a name, so that the other layers keep their numbers in the state dict.
        network = nn.Sequential(
            OrderedDict([("clip", Clipping(bounds)), *network.named_children()])
        )
        return fuzzcore.Model(network, (inputs,), path, repeatable=True, features=features)
