"""A property, and the same together with its network."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from fuzzcore.verification.network.layers import Network

#: Every bound is widened by this share of the sum of its terms' sizes: 1,024 float64 roundings.
ROUNDING = 2.0**-43


@dataclass(frozen=True)
class Property:
    """It fails at an input in the box where, for some clause, all of its rows are at most 0."""

    #: `[inputs]`, in float64 as are the rest.
    lower: Tensor
    upper: Tensor
    #: `[rows, outputs]` and `[rows]`: a row is `weights @ outputs + offsets`.
    weights: Tensor
    offsets: Tensor
    #: `[clauses, width]` row numbers. A short clause repeats one.
    clauses: Tensor
    #: Whether an example needs its rows below 0.
    strict: bool = False
    #: A proof covers this much beyond the box, for inputs that float32 has moved.
    hair: Tensor | float = 0.0

    @property
    def covered(self) -> tuple[Tensor, Tensor]:
        """The box that a proof covers. It holds what float32 makes of each input of the box."""
        lower, upper = self.lower - self.hair, self.upper + self.hair
        return lower.minimum(lower.float()), upper.maximum(upper.float())

    @property
    def compares_only(self) -> bool:
        """Whether it asks for nothing but the order of the outputs."""
        are_pairs = (self.weights.count_nonzero(1) == 2) & (self.weights.sum(1) == 0)
        return bool(are_pairs.all() and not self.offsets.any())

    def margins(self, outputs: Tensor) -> Tensor:
        """`[inputs, clauses]`: each is at most 0 where its clause holds."""
        rows = outputs.cpu().double() @ self.weights.T + self.offsets
        return rows[:, self.clauses].amax(2)


@dataclass(frozen=True)
class Problem:
    #: Its outputs are the property's rows.
    network: Network
    clauses: Tensor
    #: `[neurons + rows]`: the allowance for the solver's own rounding.
    slack: Tensor
    #: `[neurons]` bool: those that only pass on a maximum.
    maxima: Tensor
    #: Called often. It raises when the time is up.
    tick: Callable[[], None] = lambda: None

    @classmethod
    def of(cls, network: Network, claim: Property, tick: Callable[[], None]) -> Self:
        network = network.followed_by(claim.weights, claim.offsets)
        slack = ROUNDING * network.magnitudes(claim.lower.abs().maximum(claim.upper.abs()))
        maxima = torch.zeros(network.neurons, dtype=torch.bool)
        for number in network.pools:
            maxima[network.spans[number]] = True
        return cls(network, claim.clauses, slack, maxima, tick)

    @property
    def row_slack(self) -> Tensor:
        return self.slack[self.network.neurons :]


@dataclass(frozen=True)
class Batch:
    """Tensors that have a row for each of several things."""

    def __len__(self) -> int:
        return len(next(iter(vars(self).values())))

    def take(self, rows: Tensor | slice) -> Self:
        return self.map(lambda tensor: tensor[rows])

    def map(self, change: Callable[[Tensor], Tensor]) -> Self:
        return replace(self, **{name: change(tensor) for name, tensor in vars(self).items()})

    @classmethod
    def joined(cls, parts: list[Self]) -> Self:
        names = vars(parts[0])
        columns: dict[str, Any] = {n: torch.cat([getattr(p, n) for p in parts]) for n in names}
        return cls(**columns)

    @classmethod
    def popped(cls, stack: list[Self], count: int) -> Self:
        """Up to so many rows from the end of the stack."""
        parts = []
        while stack and count > 0:
            if len(part := stack.pop()) > count:
                stack.append(part.take(slice(-count)))
                part = part.take(slice(-count, None))
            parts.append(part)
            count -= len(part)
        return cls.joined(parts)


@dataclass(frozen=True)
class Boxes(Batch):
    #: `[boxes, inputs]`.
    lower: Tensor
    upper: Tensor
    #: `[boxes, neurons]`: what is known of the values that enter the ReLUs. Bounds tighten them.
    lows: Tensor
    highs: Tensor
    #: `[boxes, neurons]` bool: the maxima that are best bounded from above by their highs alone.
    caps: Tensor
    #: `[boxes, neurons + rows]`: how far the model's rounding may move each value in its layer.
    errors: Tensor

    @classmethod
    def around(cls, lower: Tensor, upper: Tensor, network: Network) -> "Boxes":
        unknown = lower.new_full((len(lower), network.neurons), torch.inf)
        errors = lower.new_zeros((len(lower), network.span(-1).stop))
        return Boxes(lower, upper, -unknown, unknown, unknown < 0, errors)

    @property
    def are_empty(self) -> Tensor:
        """Never by way of NaN, which must not count as a proof."""
        return (self.lower > self.upper).any(1)

    @property
    def unstable(self) -> Tensor:
        return (self.lows < 0) & (self.highs > 0)


@dataclass(frozen=True)
class Planes(Batch):
    """Affine functions of the input that lie below others."""

    #: `[..., inputs]` and `[...]`.
    slopes: Tensor
    heights: Tensor

    def least(self, lower: Tensor, upper: Tensor) -> Tensor:
        return (self.slopes * lower).minimum(self.slopes * upper).sum(-1) + self.heights

    def lowest_corner(self, lower: Tensor, upper: Tensor) -> Tensor:
        return torch.where(self.slopes > 0, lower, upper)


class Suspects(NamedTuple):
    """What a round of branching leaves for the search."""

    #: `[count, inputs]`, where the bounds are lowest.
    inputs: Tensor
    #: So many of the first stand for leaves that could not be ruled out.
    unsettled: int
    #: The regions that the round bounded.
    regions: int
