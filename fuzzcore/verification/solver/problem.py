"""The data that the solver's modules exchange.

A caller states a `Property`. A `Problem` joins the property to a network. The methods in `bounds`
take a batch of `Boxes` and return `LinearBounds`, and each round of branching ends in a `Round`.
A *row* is one linear constraint on the outputs, and a *clause* is a set of rows that together mean
a failure. All float tensors are float64, and are on the CPU.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self, TypeVar

import torch
from torch import Tensor

from fuzzcore.verification.network.layers import Network

#: To allow for the solver's own rounding, every bound is widened by this share of its terms' summed
#: magnitudes. That covers 1,024 roundings in float64.
_RELATIVE_SLACK = 2.0**-43

_Row = TypeVar("_Row", bound=Hashable)


@dataclass(frozen=True)
class Property:
    """A failure to look for: an input in a box whose outputs meet all constraints of some clause.

    Each row of `weights`, with its offset, is one constraint: `row @ outputs + offset <= 0`.
    """

    #: `[inputs]` each: the least and the greatest value of each input, which make the box.
    lower: Tensor
    upper: Tensor
    #: `[rows, outputs]` and `[rows]`: the rows' values are `weights @ outputs + offsets`.
    weights: Tensor
    offsets: Tensor
    #: `[clauses, width]`: each clause's indices into `weights`. A clause with fewer than `width`
    #: constraints repeats them.
    clauses: Tensor
    #: Whether a counterexample must meet each constraint with `< 0`, and not just `<= 0`. A proof
    #: rules out 0 in either case.
    strict: bool = False
    #: How far a proof reaches beyond each side of the box, to cover inputs that float32 rounding
    #: has moved.
    padding: Tensor | float = 0.0

    @property
    def covered_box(self) -> tuple[Tensor, Tensor]:
        """The box that a proof covers: with `padding`, and with its inputs' float32 roundings."""
        lower, upper = self.lower - self.padding, self.upper + self.padding
        return lower.minimum(lower.float()), upper.maximum(upper.float())

    @property
    def compares_only(self) -> bool:
        """Whether each constraint only compares two outputs, so that only their order matters."""
        are_pairs = (self.weights.count_nonzero(1) == 2) & (self.weights.sum(1) == 0)
        return bool(are_pairs.all() and not self.offsets.any())

    def clause_values(self, outputs: Tensor) -> Tensor:
        """Return `[batch, clauses]`: how far `[batch, outputs]` are from meeting each clause.

        A margin is the largest value among the clause's constraints, so the model fails where a
        margin is at most 0. That is the opposite sign to a goal's margin in a campaign.
        """
        rows = outputs.cpu().double() @ self.weights.T + self.offsets
        return rows[:, self.clauses].amax(2)


def index_constraints(clauses: Sequence[Sequence[_Row]]) -> tuple[list[_Row], Tensor]:
    """Return the distinct constraints of some clauses, and each clause's indices into that list.

    The indices are `[clauses, width]`, as `Property.clauses` holds them.
    """
    rows = list(dict.fromkeys(row for clause in clauses for row in clause))
    numbers, width = {row: number for number, row in enumerate(rows)}, max(map(len, clauses))
    table = [[numbers[clause[n % len(clause)]] for n in range(width)] for clause in clauses]
    return rows, torch.tensor(table)


@dataclass(frozen=True)
class Problem:
    """A network joined to a property's linear constraints, which become the network's outputs."""

    #: The traced network, extended to give one output for each of the property's constraints.
    network: Network
    #: `[clauses, width]`: each clause's constraints, as indices into the outputs of `network`.
    clauses: Tensor
    #: `[neurons + rows]`: how much the bounds on each neuron, and then on each constraint, are
    #: widened to allow for the solver's own rounding.
    slack: Tensor
    #: `[neurons]` bool: the neurons of pooling layers, which only pass on a maximum.
    is_maximum: Tensor
    #: Called often. It raises when the time is up.
    tick: Callable[[], None]

    @classmethod
    def of(cls, network: Network, prop: Property, tick: Callable[[], None]) -> Self:
        """Return the problem for a property, with allowances for rounding that suit its box."""
        network = network.followed_by(prop.weights, prop.offsets)
        slack = _RELATIVE_SLACK * network.magnitudes(prop.lower.abs().maximum(prop.upper.abs()))
        is_maximum = torch.zeros(network.neuron_count, dtype=torch.bool)
        for number in network.pools:
            is_maximum[network.spans[number]] = True
        return cls(network, prop.clauses, slack, is_maximum, tick)

    @property
    def constraint_slack(self) -> Tensor:
        """`[rows]`: how much each constraint's bound is lowered for the solver's own rounding."""
        return self.slack[self.network.neuron_count :]


@dataclass(frozen=True)
class TensorBatch:
    """The base of dataclasses whose fields are all tensors with the same first axis."""

    def __len__(self) -> int:
        return len(next(iter(vars(self).values())))

    def take(self, index: Tensor | slice | tuple[Tensor, Tensor]) -> Self:
        """Return the batch at `index`. A slice gives views, and a tensor gives copies."""
        return self.map(lambda tensor: tensor[index])

    def map(self, change: Callable[[Tensor], Tensor]) -> Self:
        """Return a new batch with `change` applied to every field."""
        return replace(self, **{name: change(tensor) for name, tensor in vars(self).items()})

    @classmethod
    def concatenate(cls, parts: list[Self]) -> Self:
        """Join batches along their first axis."""
        names = vars(parts[0])
        fields: dict[str, Any] = {n: torch.cat([getattr(p, n) for p in parts]) for n in names}
        return cls(**fields)

    @classmethod
    def pop_from(cls, stack: list[Self], count: int) -> Self:
        """Remove up to `count` items from the end of a stack of batches. Return them as a batch."""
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
    """Boxes of inputs, with bounds on the neurons in each, which `bounds` updates in place."""

    #: `[boxes, inputs]` each.
    lower: Tensor
    upper: Tensor
    #: `[boxes, neurons]` each: bounds on the pre-activations.
    pre_lower: Tensor
    pre_upper: Tensor
    #: `[boxes, neurons]` bool: the max-pool neurons for which the constant `pre_upper` is a better
    #: upper bound than the linear one.
    is_capped: Tensor
    #: `[boxes, neurons + rows]`: how far the model's rounding within one layer may move each
    #: pre-activation, and then each constraint's value.
    errors: Tensor
    #: Whether only a ball within each box counts. Such a subclass overrides `least`.
    hold_balls: ClassVar[bool] = False

    @classmethod
    def of(cls, lower: Tensor, upper: Tensor, network: Network) -> "Boxes":
        """Return boxes with these `[boxes, inputs]` bounds, in which no neuron is bounded yet."""
        infinite = lower.new_full((len(lower), network.neuron_count), torch.inf)
        is_capped = torch.zeros_like(infinite, dtype=torch.bool)
        errors = lower.new_zeros((len(lower), network.span(-1).stop))
        return Boxes(lower, upper, -infinite, infinite, is_capped, errors)

    def least(self, bounds: "LinearBounds", box_ids: Tensor) -> Tensor:
        """Return `[count]`: the least value of bound i over the inputs of box `box_ids[i]`."""
        return bounds.minimum(self.lower[box_ids], self.upper[box_ids])

    @property
    def is_empty(self) -> Tensor:
        """`[boxes]` bool: whether a box holds no input. NaN gives false, so it proves nothing."""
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
    #: The number of regions that could be neither split nor ruled out. The first `undecided`
    #: candidates come from those regions.
    undecided: int
    #: The number of regions that the round bounded.
    regions: int
