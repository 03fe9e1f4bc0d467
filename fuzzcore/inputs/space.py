"""Which inputs exist: their shape, bounds and grid."""

import math
from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor

from fuzzcore.units import shape_text

EIGHT_BIT = 255


class Space(ABC):
    """The valid inputs. Methods take batches of `[rows, *shape]` and return new tensors."""

    shape: tuple[int, ...]
    #: Least and greatest value: floats, or tensors of `shape` where features differ.
    bounds: tuple[float, float] | tuple[Tensor, Tensor]
    #: Grid steps from bound to bound, if one grid holds for every value.
    levels: int | None = None

    @property
    def size(self) -> int:
        """The number of values in one input."""
        return math.prod(self.shape)

    @abstractmethod
    def snap(self, inputs: Tensor) -> Tensor:
        """The nearest inputs inside the bounds and on the grid."""

    def to_unit(self, inputs: Tensor) -> Tensor:
        """Inputs with each feature's bounds scaled to 0..1. May be `inputs` itself."""
        return inputs

    def scale(self, change: Tensor) -> Tensor:
        """A difference of inputs as a share of each feature's range. May be `change` itself."""
        return change

    def unscale(self, change: Tensor) -> Tensor:
        """The inverse of `scale`."""
        return change

    def compact(self, inputs: Tensor) -> Tensor:
        """Valid inputs in their stored form: uint8 levels on the 8-bit grid, else float32."""
        if self.levels == EIGHT_BIT:
            return (inputs * EIGHT_BIT).round_().short().byte()  # faster than directly
        return inputs.clone()

    @abstractmethod
    def facts(self) -> dict[str, Any]:
        """JSON from which `space_from_facts` rebuilds this space."""


class UnitSpace(Space):
    """Images, and other data whose every value lies in 0..1."""

    def __init__(self, shape: tuple[int, ...], levels: int | None) -> None:
        self.shape = shape
        self.bounds = (0.0, 1.0)
        self.levels = levels

    def snap(self, inputs: Tensor) -> Tensor:
        snapped = inputs.clamp(0, 1)
        return snapped.mul_(self.levels).round_().div_(self.levels) if self.levels else snapped

    def facts(self) -> dict[str, Any]:
        return {"kind": "unit", "shape": list(self.shape), "levels": self.levels}

    def __str__(self) -> str:
        grid = "8-bit values divided by 255" if self.levels else "values in 0..1"
        return f"{shape_text(self.shape)}, {grid}"


class FeatureSpace(Space):
    """Rows in their own units. Each feature has its bounds, and may take whole numbers only."""

    def __init__(self, low: Tensor, high: Tensor, whole: Tensor) -> None:
        self.shape = tuple(low.shape)
        self.bounds = self._low, self._high = low, high
        self._whole = whole
        self._span = high - low
        self._divisor = torch.where(self._span > 0, self._span, 1)

    def snap(self, inputs: Tensor) -> Tensor:
        return torch.where(self._whole, inputs.round(), inputs).clamp_(self._low, self._high)

    def to_unit(self, inputs: Tensor) -> Tensor:
        return self.scale(inputs - self._low)

    def scale(self, change: Tensor) -> Tensor:
        return change / self._divisor

    def unscale(self, change: Tensor) -> Tensor:
        return change * self._span

    def facts(self) -> dict[str, Any]:
        tensors = {"low": self._low, "high": self._high, "whole": self._whole}
        lists = {name: tensor.tolist() for name, tensor in tensors.items()}
        return {"kind": "features", "shape": list(self.shape)} | lists

    def __str__(self) -> str:
        return (
            f"{self.size} features in their own units, {int(self._whole.sum())} of them whole "
            "numbers, each bounded by the seeds' range"
        )


def space_from_facts(facts: dict[str, Any], device: torch.device) -> Space:
    if facts["kind"] == "unit":
        return UnitSpace(tuple(facts["shape"]), facts["levels"])
    low, high = (
        torch.tensor(facts[end], dtype=torch.float32, device=device) for end in ("low", "high")
    )
    return FeatureSpace(low, high, torch.tensor(facts["whole"], device=device))
