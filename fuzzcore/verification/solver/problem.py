"""The data that the solver's modules exchange.

A caller states a `Property`. A `Problem` joins the property to a network. The methods in `bounds`
take a batch of `Boxes` and return `LinearBounds`, and each round of branching ends in a `Round`.
All float tensors are float64, and are on the CPU.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self, TypeVar

import torch
from torch import Tensor

from fuzzcore.verification.network.layers import Network

#: Every bound is widened by this share of its terms' summed magnitudes: 1,024 float64 roundings.
_RELATIVE_SLACK = 2.0**-43

_Row = TypeVar("_Row", bound=Hashable)


@dataclass(frozen=True)
class Property:
    """A failure to look for: an input in the box at which all rows of a clause are at most 0."""

    #: `[inputs]` each: the box.
    lower: Tensor
    upper: Tensor
    #: `[rows, outputs]` and `[rows]`: the rows' values are `weights @ outputs + offsets`.
    weights: Tensor
    offsets: Tensor
    #: `[clauses, width]`: the numbers of each clause's rows. A short clause repeats its rows.
    clauses: Tensor
    #: Whether a counterexample needs its rows to be below 0. A proof always rules out 0 as well.
    strict: bool = False
    #: A proof covers this much beyond the box, for inputs that float32 rounding has moved.
    padding: Tensor | float = 0.0

    @property
    def covered_box(self) -> tuple[Tensor, Tensor]:
        """The box that a proof covers. It also holds each input after its rounding to float32."""
        lower, upper = self.lower - self.padding, self.upper + self.padding
        return lower.minimum(lower.float()), upper.maximum(upper.float())

    @property
    def compares_only(self) -> bool:
        """Whether each row only compares two outputs, so that nothing but their order matters."""
        are_pairs = (self.weights.count_nonzero(1) == 2) & (self.weights.sum(1) == 0)
        return bool(are_pairs.all() and not self.offsets.any())

    def margins(self, outputs: Tensor) -> Tensor:
        """Return each clause's largest row, as `[batch, clauses]`, for `[batch, outputs]`.

        A clause holds where its margin is at most 0.
        """
        rows = outputs.cpu().double() @ self.weights.T + self.offsets
        return rows[:, self.clauses].amax(2)


def number_rows(clauses: Sequence[Sequence[_Row]]) -> tuple[list[_Row], Tensor]:
    """Return the distinct rows of some clauses, and the table for `Property.clauses`."""
    rows = list(dict.fromkeys(row for clause in clauses for row in clause))
    numbers, width = {row: number for number, row in enumerate(rows)}, max(map(len, clauses))
    table = [[numbers[clause[n % len(clause)]] for n in range(width)] for clause in clauses]
    return rows, torch.tensor(table)


@dataclass(frozen=True)
class Problem:
    """A network together with a property's rows and clauses."""

    #: The outputs of this network are the property's rows.
    network: Network
    #: `[clauses, width]`, as in `Property`.
    clauses: Tensor
    #: `[neurons + rows]`: how much each bound is widened to allow for the solver's own rounding.
    slack: Tensor
    #: `[neurons]` bool: the neurons of pooling layers, which only pass on a maximum.
    is_maximum: Tensor
    #: Called often. It raises when the time is up.
    tick: Callable[[], None]

    @classmethod
    def of(cls, network: Network, prop: Property, tick: Callable[[], None]) -> Self:
        """Append the property's rows to the network, and size the slack for the property's box."""
        network = network.followed_by(prop.weights, prop.offsets)
        slack = _RELATIVE_SLACK * network.magnitudes(prop.lower.abs().maximum(prop.upper.abs()))
        is_maximum = torch.zeros(network.neuron_count, dtype=torch.bool)
        for number in network.pools:
            is_maximum[network.spans[number]] = True
        return cls(network, prop.clauses, slack, is_maximum, tick)

    @property
    def row_slack(self) -> Tensor:
        """`[rows]`: the slack of the property's rows."""
        return self.slack[self.network.neuron_count :]


@dataclass(frozen=True)
class TensorBatch:
    """The base of dataclasses whose fields are all tensors with the same first axis."""

    def __len__(self) -> int:
        return len(next(iter(vars(self).values())))

    def take(self, index: Tensor | slice | tuple[Tensor, Tensor]) -> Self:
        """Index every field. A slice gives views, and a tensor gives copies."""
        return self.map(lambda tensor: tensor[index])

    def map(self, change: Callable[[Tensor], Tensor]) -> Self:
        """Apply `change` to every field."""
        return replace(self, **{name: change(tensor) for name, tensor in vars(self).items()})

    @classmethod
    def concatenate(cls, parts: list[Self]) -> Self:
        """Join batches along their first axis."""
        names = vars(parts[0])
        fields: dict[str, Any] = {n: torch.cat([getattr(p, n) for p in parts]) for n in names}
        return cls(**fields)

    @classmethod
    def pop_from(cls, stack: list[Self], count: int) -> Self:
        """Remove up to `count` items from the end of a stack of batches, and return them as one."""
        parts = []
        while stack and count > 0:
            if len(part := stack.pop()) > count:
                stack.append(part.take(slice(-count)))
                part = part.take(slice(-count, None))
            parts.append(part)
            count -= len(part)
        return cls.concatenate(parts)


@dataclass(frozen=True)
class Boxes(TensorBatch):
    """Boxes of inputs, and what is known of the neurons in each. Bounding updates them in place."""

    #: `[boxes, inputs]` each.
    lower: Tensor
    upper: Tensor
    #: `[boxes, neurons]` each: bounds on the pre-activations.
    pre_lower: Tensor
    pre_upper: Tensor
    #: `[boxes, neurons]` bool: the maxima that are best bounded above by the constant `pre_upper`.
    is_capped: Tensor
    #: `[boxes, neurons + rows]`: how far the model's rounding may move each value in its layer.
    errors: Tensor

    @classmethod
    def of(cls, lower: Tensor, upper: Tensor, network: Network) -> "Boxes":
        """Return boxes with these `[boxes, inputs]` bounds, in which no neuron is bounded yet."""
        infinite = lower.new_full((len(lower), network.neuron_count), torch.inf)
        is_capped = torch.zeros_like(infinite, dtype=torch.bool)
        errors = lower.new_zeros((len(lower), network.span(-1).stop))
        return Boxes(lower, upper, -infinite, infinite, is_capped, errors)

    @property
    def is_empty(self) -> Tensor:
        """`[boxes]` bool. It is false for NaN, which must not count as a proof."""
        return (self.lower > self.upper).any(1)

    @property
    def is_unstable(self) -> Tensor:
        """`[boxes, neurons]` bool: whether the pre-activation may have either sign."""
        return (self.pre_lower < 0) & (self.pre_upper > 0)


@dataclass(frozen=True)
class LinearBounds(TensorBatch):
    """Lower bounds of the form `slopes @ input + offsets`, each of which holds in some box."""

    #: `[..., inputs]`.
    slopes: Tensor
    #: `[...]`.
    offsets: Tensor

    def minimum(self, lower: Tensor, upper: Tensor) -> Tensor:
        """Return each bound's least value in a box, as `[...]`. The box broadcasts to `slopes`."""
        return (self.slopes * lower).minimum(self.slopes * upper).sum(-1) + self.offsets

    def lowest_corner(self, lower: Tensor, upper: Tensor) -> Tensor:
        """Return the corner of the box at which each bound is least, as `[..., inputs]`."""
        return torch.where(self.slopes > 0, lower, upper)


class Round(NamedTuple):
    """The outcome of one round of branch and bound."""

    #: `[count, inputs]`: where the bounds are lowest, so where a counterexample is most likely.
    candidates: Tensor
    #: The number of leaves that could not be ruled out. The first candidates are theirs.
    undecided: int
    #: The number of regions that the round bounded.
    regions: int
