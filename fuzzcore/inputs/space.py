"""Which inputs exist: their shape, bounds and grid."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any, Literal, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fuzzcore.inputs.features import WHOLE_STEP_TOLERANCE, Feature, complete_features
from fuzzcore.util.parsing import shape_text

#: An image is `[channels, height, width]`, and a table's row is `[features]`. A signal is any
#: other array, which reaches the model as it is.
InputKind = Literal["image", "table", "signal"]

EIGHT_BIT = 255
_FEATURES_SHOWN = 40
#: Of a few float32 operations, as a share of the value.
_FLOAT_ERROR = 1e-6


class Space(ABC):
    """The valid inputs. Methods take batches of `[rows, *shape]` and return new tensors."""

    kind: InputKind
    shape: tuple[int, ...]
    #: Least and greatest value: floats, or tensors of `shape` where features differ.
    bounds: tuple[float, float] | tuple[Tensor, Tensor]
    #: Grid steps from bound to bound, if one grid holds for every value.
    levels: int | None = None
    #: bool, of `shape`: the features whose values are categories, if any are.
    categorical: Tensor | None = None
    #: The same for the features that hold only whole numbers, categories included.
    whole: Tensor | None = None

    @property
    def size(self) -> int:
        """The number of values in one input."""
        return math.prod(self.shape)

    @abstractmethod
    def snap(self, inputs: Tensor) -> Tensor:
        """The nearest inputs inside the bounds and on the grid."""

    def hold(self, inputs: Tensor, seeds: Tensor) -> Tensor:
        """Inputs with their seeds' values where those are frozen. May be `inputs` itself."""
        return inputs

    def were_clipped(self, made: Tensor, valid: Tensor) -> Tensor | None:
        """`[rows]` bool: where `snap` and `hold` did more than round `made` to give `valid`.

        For rows of values. None for pixels, where saturating is a part of every transformation.
        """
        return None

    def to_unit(self, inputs: Tensor) -> Tensor:
        """Inputs with each feature's bounds scaled to 0..1. May be `inputs` itself."""
        return inputs

    def scale(self, change: Tensor) -> Tensor:
        """A difference of inputs as a share of each feature's range. May be `change` itself."""
        return change

    def unscale(self, change: Tensor) -> Tensor:
        """The inverse of `scale`."""
        return change

    def measure(self, change: Tensor) -> Tensor:
        """As `scale`, for distances between valid inputs: any change of category counts 1."""
        return change

    def box(self, seeds: Tensor, radius: float) -> tuple[Tensor, Tensor]:
        """The least and the greatest values within an L-infinity radius, the grid aside."""
        return (seeds - radius).clamp_(min=0), (seeds + radius).clamp_(max=1)

    def changes(self, inputs: Tensor, seeds: Tensor) -> list[str]:
        """For each row, the features that differ, in words. Pixels are too many to name."""
        return [""] * len(inputs)

    def compact(self, inputs: Tensor) -> Tensor:
        """Valid inputs in their stored form: uint8 levels on the 8-bit grid, else float32."""
        if self.levels == EIGHT_BIT:
            return (inputs * EIGHT_BIT).round_().short().byte()  # faster than directly
        return inputs.clone()

    @abstractmethod
    def to_json(self) -> dict[str, Any]:
        """JSON from which `space_from_json` rebuilds this space."""


class UnitSpace(Space):
    """Images, and other data whose every value lies in 0..1."""

    def __init__(
        self, shape: tuple[int, ...], levels: int | None, kind: InputKind = "image"
    ) -> None:
        self.shape, self.kind = shape, kind
        self.bounds = (0.0, 1.0)
        self.levels = levels

    def snap(self, inputs: Tensor) -> Tensor:
        snapped = inputs.clamp(0, 1)
        return snapped.mul_(self.levels).round_().div_(self.levels) if self.levels else snapped

    def were_clipped(self, made: Tensor, valid: Tensor) -> Tensor | None:
        if self.levels:
            return None
        return ((made - valid).abs() > _FLOAT_ERROR).any(1)

    def to_json(self) -> dict[str, Any]:
        return {
            "kind": "unit",
            "input": self.kind,
            "shape": list(self.shape),
            "levels": self.levels,
        }

    def __str__(self) -> str:
        grid = "8-bit values divided by 255" if self.levels else "values in 0..1"
        return f"{shape_text(self.shape)}, {grid}"


class FeatureSpace(Space):
    """Rows in their own units. Each feature has its bounds and its kind, and may be frozen."""

    kind = "table"

    def __init__(
        self,
        features: Sequence[Feature],
        device: torch.device | None = None,
        inferred: Sequence[int] = (),
    ) -> None:
        """`inferred` are the columns that took a bound from the seeds."""

        def column(value: Callable[[Feature], object]) -> Tensor:
            return torch.tensor([value(feature) for feature in features], device=device)

        self.features, self.shape = features, (len(features),)
        self._inferred = list(inferred)
        self.bounds = self._low, self._high = column(lambda f: f.low), column(lambda f: f.high)
        self._whole = column(lambda f: f.kind != "real")
        self._frozen = column(lambda f: f.frozen)
        if any(feature.kind != "real" for feature in features):
            self.whole = self._whole
        if any(feature.kind == "categorical" for feature in features):
            self.categorical = column(lambda f: f.kind == "categorical")
        self._span = self._high - self._low
        self._divisor = torch.where(self._span > 0, self._span, 1)

    @classmethod
    def of_rows(cls, features: Sequence[Feature], rows: NDArray[np.float32]) -> Self:
        """What `features` leave open is taken from `rows`."""
        inferred = [n for n, feature in enumerate(features) if None in (feature.low, feature.high)]
        return cls(complete_features(features, rows), inferred=inferred)

    def snap(self, inputs: Tensor) -> Tensor:
        return torch.where(self._whole, inputs.round(), inputs).clamp_(self._low, self._high)

    def hold(self, inputs: Tensor, seeds: Tensor) -> Tensor:
        return torch.where(self._frozen, seeds, inputs)

    def were_clipped(self, made: Tensor, valid: Tensor) -> Tensor:
        rounding = torch.where(self._whole, 0.5, _FLOAT_ERROR * valid.abs().maximum(self._span))
        return ((made - valid).abs() > rounding).any(1)

    def to_unit(self, inputs: Tensor) -> Tensor:
        return self.scale(inputs - self._low)

    def scale(self, change: Tensor) -> Tensor:
        return change / self._divisor

    def unscale(self, change: Tensor) -> Tensor:
        return change * self._span

    def measure(self, change: Tensor) -> Tensor:
        if self.categorical is None:
            return self.scale(change)
        return torch.where(self.categorical, change.sign(), self.scale(change))

    def box(self, seeds: Tensor, radius: float) -> tuple[Tensor, Tensor]:
        reach = radius * self._span.to(seeds.dtype) * ~self._frozen
        reach = reach.where(~self._whole, (reach * (1 + WHOLE_STEP_TOLERANCE)).floor())
        if self.categorical is not None and radius < 1:
            reach = reach * ~self.categorical
        return (seeds - reach).maximum(self._low), (seeds + reach).minimum(self._high)

    def changes(self, inputs: Tensor, seeds: Tensor) -> list[str]:
        return [
            "; ".join(
                f"{feature.name}: {feature.text(old)} to {feature.text(new)}"
                for feature, old, new in zip(self.features, seed, row, strict=True)
                if old != new
            )
            for row, seed in zip(inputs.tolist(), seeds.tolist(), strict=True)
        ]

    def overview(self) -> str:
        shown = [
            f"{f.name} {f.low:g} to {f.high:g}" + (" (whole)" if f.kind == "integer" else "")
            for f in self.features[:_FEATURES_SHOWN]
        ]
        more = self.size - len(shown)
        return ", ".join(shown) + (f", and {more:,} more" if more else "")

    def to_json(self) -> dict[str, Any]:
        features = [asdict(feature) for feature in self.features]
        facts = {
            "kind": "features",
            "input": self.kind,
            "shape": list(self.shape),
            "features": features,
        }
        return facts | {"inferred": self._inferred}

    def __str__(self) -> str:
        return f"{self.size} features in their own units, unscaled"


def space_from_json(facts: dict[str, Any], device: torch.device) -> Space:
    if facts["kind"] == "unit":
        return UnitSpace(tuple(facts["shape"]), facts["levels"], facts["input"])
    features = [Feature(**feature) for feature in facts["features"]]
    return FeatureSpace(features, device, facts.get("inferred", ()))
