"""Input spaces, which say which inputs are valid: their shape, their bounds and their grid.

The *grid* is the set of values that can be stored, such as the 256 levels of an 8-bit pixel, or the
whole numbers. A `UnitSpace` holds images, and other data whose values all lie in 0..1. A
`FeatureSpace` holds the rows of a table, in which each feature has its own bounds and units.

Distances are measured in shares of each value's range, so one radius suits all features. `to_unit`,
`scale` and `unscale` convert between those shares and an input's own units.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fuzzcore.inputs.features import WHOLE_STEP_TOLERANCE, Feature, complete_features, join_first
from fuzzcore.inputs.frame import PADDING_LEVEL
from fuzzcore.util.parsing import shape_text

#: An image is `[channels, height, width]`, and a table's row is `[features]`. A signal is any
#: other array, which reaches the model as it is.
InputKind = Literal["image", "table", "signal"]

#: The number of steps from the lowest 8-bit level to the highest.
EIGHT_BIT = 255
_FEATURES_SHOWN = 40
#: The error of a few float32 operations, as a share of the value.
_FLOAT_ERROR = 1e-6


def from_levels(values: Tensor, levels: int) -> Tensor:
    """Divide float values by `levels` in place, and return them. Every device rounds this alike.

    The divisor is a tensor, because a GPU would multiply by a number's rounded reciprocal.
    """
    return values.div_(values.new_full((), levels))


class Space(ABC):
    """The valid inputs of a campaign, as `setup.space`.

    No method changes its arguments. Where a method has nothing to do, as `scale` for an image, it
    may return the argument itself, so copy a result before changing it in place.
    """

    #: "image" for `[channels, height, width]`, "table" for `[features]`, or "signal" for any other
    #: array, which reaches the model as it is.
    kind: InputKind
    #: The shape of one input.
    shape: tuple[int, ...]
    #: The least and the greatest value. They are floats, or tensors of `shape` if each feature has
    #: its own bounds.
    bounds: tuple[float, float] | tuple[Tensor, Tensor]
    #: The number of grid steps from the lower bound to the upper one, which is 255 for 8-bit data.
    #: None unless one grid holds for every value.
    levels: int | None = None
    #: A table's features, in the order of its columns, with every kind and bound filled in. None
    #: for images, and for other data whose values all lie in 0..1.
    features: Sequence[Feature] | None = None
    #: A bool mask of `shape` for the features whose values are categories. None if there are none.
    categorical: Tensor | None = None
    #: A bool mask of `shape` for the features that hold only whole numbers, categories included.
    #: None if there are none. Such a feature with `Feature.numbers` holds just those, whole or not.
    whole: Tensor | None = None
    #: Whether some seeds are images with padding, which no mutant may change.
    is_padded = False
    #: Whether the model cuts that padding off, at the bottom and the right.
    _is_trimmed = False

    @property
    def size(self) -> int:
        """The number of values in one input."""
        return math.prod(self.shape)

    @abstractmethod
    def snap(self, inputs: Tensor) -> Tensor:
        """Clip inputs to the bounds, and round them to the grid.

        Args:
            inputs: `[rows, *shape]`.

        Returns:
            A new `[rows, *shape]` tensor of the nearest valid inputs.
        """

    def content(self, seeds: Tensor) -> Tensor:
        """Return the part of each image that is not padding.

        Args:
            seeds: `[rows, channels, height, width]`.

        Returns:
            `[rows, 4]` int64: x1, y1, x2, y2. It is the whole image unless `is_padded`.
        """
        _, height, width = self.shape
        if not self.is_padded:
            return torch.tensor([0, 0, width, height], device=seeds.device).repeat(len(seeds), 1)
        # The grey is that of a float32, also in the float64 copies that proofs use. One channel is
        # enough, since `mark_edges` has seen to it.
        changes = (seeds[:, 0].float() - PADDING_LEVEL / EIGHT_BIT).abs_()
        columns, rows = ((changes.amax(axis) > 0).byte() for axis in (1, 2))
        ends = width - columns.flip(1).argmax(1), height - rows.flip(1).argmax(1)
        return torch.stack([columns.argmax(1), rows.argmax(1), *ends], 1)

    def hold(self, inputs: Tensor, seeds: Tensor) -> Tensor:
        """Return the inputs with any change to a frozen feature or to padding undone.

        Args:
            inputs: `[rows, *shape]`.
            seeds: `[rows, *shape]`: the seed of each input.

        Returns:
            `[rows, *shape]`: the inputs, with their seeds' values in those places.
        """
        if not self.is_padded:
            return inputs
        inputs, seeds = torch.broadcast_tensors(inputs, seeds)
        content, held = self.content(seeds), inputs.clone(memory_format=torch.contiguous_format)
        # Copying the four strips is several times as fast as a mask over the whole batch.
        for row, (x1, y1, x2, y2) in enumerate(content.tolist()):
            image, seed = held[row], seeds[row]
            image[:, :y1], image[:, y2:] = seed[:, :y1], seed[:, y2:]
            image[..., :x1], image[..., x2:] = seed[..., :x1], seed[..., x2:]
        if self._is_trimmed:
            # Such a model would also cut off grey that has moved into the image, unless the last
            # pixel has another colour.
            rows = torch.arange(len(seeds), device=seeds.device)
            last = rows, slice(None), content[:, 3] - 1, content[:, 2] - 1
            is_grey = ((held[last] * EIGHT_BIT).round() == PADDING_LEVEL).all(1, keepdim=True)
            held[last] = held[last].masked_fill(is_grey, (PADDING_LEVEL + 1) / EIGHT_BIT)
        return held

    @abstractmethod
    def were_clipped(self, raw: Tensor, valid: Tensor) -> Tensor | None:
        """Return which rows `snap` and `hold` have changed by more than rounding.

        Args:
            raw: `[rows, features]`: the inputs as a mutator returned them.
            valid: `[rows, features]`: the same inputs after `snap` and `hold`.

        Returns:
            `[rows]` bool. None for 8-bit data, where any transformation may clip its result.
        """

    def to_unit(self, inputs: Tensor) -> Tensor:
        """Scale inputs so that each feature's bounds become 0 and 1.

        Args:
            inputs: `[rows, *shape]`, in their own units.

        Returns:
            `[rows, *shape]`, which lies in 0..1 for valid inputs.
        """
        return inputs

    def scale(self, change: Tensor) -> Tensor:
        """Express a difference between inputs in shares of each feature's range.

        Args:
            change: `[rows, *shape]`, in the inputs' own units.

        Returns:
            `[rows, *shape]`, where 1 is the distance from a feature's lower bound to its upper one.
        """
        return change

    def unscale(self, change: Tensor) -> Tensor:
        """Express a change in the inputs' own units. This is the inverse of `scale`.

        Args:
            change: `[rows, *shape]`, in shares of each feature's range.

        Returns:
            `[rows, *shape]`, which can be added to inputs.
        """
        return change

    def measure(self, change: Tensor) -> Tensor:
        """Return a difference between valid inputs in the form that distances are computed from.

        Args:
            change: `[rows, *shape]`, in the inputs' own units.

        Returns:
            `[rows, *shape]` as from `scale`, except that any change of a category is 1 or -1.
        """
        return change

    def box(self, seeds: Tensor, radius: float) -> tuple[Tensor, Tensor]:
        """Return the range of each value within an L-infinity distance of its seed.

        The ranges stay within the bounds, and a frozen feature's range is its seed's value. The
        ends are whole for features of whole numbers, but they are not rounded to the 8-bit grid.

        Args:
            seeds: `[rows, *shape]`.
            radius: The distance, as a share of each feature's range.

        Returns:
            The least and the greatest values, each `[rows, *shape]`.
        """
        low, high = (seeds - radius).clamp_(min=0), (seeds + radius).clamp_(max=1)
        return self.hold(low, seeds), self.hold(high, seeds)

    def changes(self, inputs: Tensor, seeds: Tensor) -> list[str]:
        """Describe in words how each input differs from its seed.

        Args:
            inputs: `[rows, *shape]`.
            seeds: `[rows, *shape]`: the seed of each input.

        Returns:
            A text for each row, such as "age: 30 to 31; hours: 40 to 45". The texts are empty if
            the space has no `features`, since pixels are too many to name.
        """
        return [""] * len(inputs)

    def compact(self, inputs: Tensor) -> Tensor:
        """Return valid inputs in the form in which they are stored.

        Args:
            inputs: `[rows, *shape]`, within the bounds and on the grid.

        Returns:
            A new `[rows, *shape]` tensor: uint8 levels for 8-bit data, and otherwise float32.
        """
        if self.levels == EIGHT_BIT:
            # Converting through int16 is faster than converting directly.
            return (inputs * EIGHT_BIT).round_().short().byte()
        return inputs.clone()

    @abstractmethod
    def to_json(self) -> dict[str, Any]:
        """Return the description of this space that a corpus stores."""


class UnitSpace(Space):
    """Images, and other data whose every value lies in 0..1."""

    def __init__(
        self,
        shape: tuple[int, ...],
        levels: int | None,
        kind: InputKind = "image",
        is_padded: bool = False,
        is_trimmed: bool = False,
    ) -> None:
        self.shape, self.levels, self.kind, self.is_padded = shape, levels, kind, is_padded
        self.bounds, self._is_trimmed = (0.0, 1.0), is_trimmed

    def snap(self, inputs: Tensor) -> Tensor:
        snapped = inputs.clamp(0, 1)
        if not self.levels:
            return snapped
        return from_levels(snapped.mul_(self.levels).round_(), self.levels)

    def were_clipped(self, raw: Tensor, valid: Tensor) -> Tensor | None:
        if self.levels:
            return None
        return ((raw - valid).abs() > _FLOAT_ERROR).any(1)

    def to_json(self) -> dict[str, Any]:
        return {
            "kind": "unit",
            "input": self.kind,
            "shape": list(self.shape),
            "levels": self.levels,
        } | ({"padded": True, "trimmed": self._is_trimmed} if self.is_padded else {})

    def __str__(self) -> str:
        grid = "8-bit values divided by 255" if self.levels else "values in 0..1"
        return f"{shape_text(self.shape)}, {grid}"


class FeatureSpace(Space):
    """The rows of a table, unscaled. Each feature has bounds and a kind, and may be frozen."""

    kind = "table"
    features: Sequence[Feature]

    def __init__(
        self,
        features: Sequence[Feature],
        device: torch.device | None = None,
        inferred: Sequence[int] = (),
        given: Mapping[str, Sequence[str]] | None = None,
    ) -> None:
        """Every feature must have its kind and both bounds.

        `inferred` lists the columns for which a bound was taken from the seeds. For those, by their
        numbers as text, `given` says which of "kind", "low" and "high" were not.
        """

        def column(value: Callable[[Feature], object]) -> Tensor:
            return torch.tensor([value(feature) for feature in features], device=device)

        self.features, self.shape = features, (len(features),)
        self._inferred, self._given = list(inferred), given
        self.bounds = self._low, self._high = column(lambda f: f.low), column(lambda f: f.high)
        self._whole = column(lambda f: f.kind != "real")
        self._frozen = column(lambda f: f.frozen)
        self.whole = self._whole if self._whole.any() else None
        if any(feature.kind == "categorical" for feature in features):
            self.categorical = column(lambda f: f.kind == "categorical")
        self._span = self._high - self._low
        #: What `scale` divides by. A feature whose bounds are equal has a span of 0.
        self._divisor = torch.where(self._span > 0, self._span, 1)
        #: For each column that has `Feature.numbers`: those, and the midpoints between them.
        self._listed: dict[int, tuple[Tensor, Tensor]] = {}
        #: How far rounding to a valid value can move each feature. It is 0 for real numbers.
        self._rounding = 0.5 * self._whole
        for position, feature in enumerate(features):
            if feature.numbers:
                numbers = torch.tensor(feature.numbers, device=device)
                self._listed[position] = numbers, numbers[:-1] + numbers.diff() / 2
                self._rounding[position] = max(numbers.diff().tolist(), default=0) / 2
        self._is_listed = column(lambda f: bool(f.numbers))

    @classmethod
    def of_rows(cls, features: Sequence[Feature], rows: NDArray[np.float32]) -> Self:
        """Return the space of a table. A kind or a bound that is missing is taken from `rows`."""
        inferred = [n for n, feature in enumerate(features) if None in (feature.low, feature.high)]
        given = {
            str(n): [
                key for key in ("kind", "low", "high") if getattr(features[n], key) is not None
            ]
            for n in inferred
        }
        given = {column: keys for column, keys in given.items() if keys}
        return cls(complete_features(features, rows), inferred=inferred, given=given)

    def snap(self, inputs: Tensor) -> Tensor:
        snapped = torch.where(self._whole, inputs.round(), inputs).clamp_(self._low, self._high)
        for column, (numbers, midpoints) in self._listed.items():
            nearest = torch.bucketize(inputs[..., column].contiguous(), midpoints)
            snapped[..., column] = numbers[nearest]
        return snapped

    def hold(self, inputs: Tensor, seeds: Tensor) -> Tensor:
        return torch.where(self._frozen, seeds, inputs)

    def were_clipped(self, raw: Tensor, valid: Tensor) -> Tensor:
        float_error = _FLOAT_ERROR * valid.abs().maximum(self._span)
        rounding = torch.where(self._rounding > 0, self._rounding, float_error)
        return ((raw - valid).abs() > rounding).any(1)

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
        reach = (radius * self._span.to(seeds.dtype)).masked_fill(self._frozen, 0)
        widened = reach * (1 + WHOLE_STEP_TOLERANCE)
        reach = torch.where(self._is_listed, widened, reach.where(~self._whole, widened.floor()))
        if self.categorical is not None and radius < 1:
            reach = reach.masked_fill(self.categorical, 0)  # Any change is a distance of 1.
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
        """Return the names and the bounds of the first features, for a message."""
        shown = [
            f"{f.name} {f.low:g} to {f.high:g}" + (" (whole)" if f.kind == "integer" else "")
            for f in self.features
        ]
        return join_first(shown, _FEATURES_SHOWN)

    def to_json(self) -> dict[str, Any]:
        return {
            "kind": "features",
            "input": self.kind,
            "shape": list(self.shape),
            "features": [
                {
                    "name": feature.name,
                    "kind": feature.kind,
                    "low": feature.low,
                    "high": feature.high,
                    "values": feature.values,
                    "frozen": feature.frozen,
                }
                | ({"numbers": feature.numbers} if feature.numbers else {})
                for feature in self.features
            ],
            "inferred": self._inferred,
        } | ({"given": self._given} if self._given else {})

    def __str__(self) -> str:
        return f"{self.size} features in their own units, unscaled"


def space_from_json(stored: dict[str, Any], device: torch.device) -> Space:
    """Rebuild a space from the result of its `to_json`."""
    if stored["kind"] == "unit":
        padding = bool(stored.get("padded")), bool(stored.get("trimmed"))
        return UnitSpace(tuple(stored["shape"]), stored["levels"], stored["input"], *padding)
    features = [Feature(**feature) for feature in stored["features"]]
    return FeatureSpace(features, device, stored.get("inferred", ()), stored.get("given"))
