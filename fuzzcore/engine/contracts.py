"""What a plugin implements, and what it is given at start-up."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from fuzzcore.engine.batches import Cells, Mutants, Parents, Samples, Step, Trial, Verdict
from fuzzcore.errors import InputError, Unavailable
from fuzzcore.inputs.ball import Ball, Norm
from fuzzcore.inputs.seeds import Seeds
from fuzzcore.inputs.space import Space
from fuzzcore.target.anatomy import Anatomy, Layer, Reading
from fuzzcore.target.survey import Insight

if TYPE_CHECKING:
    from fuzzcore.engine.queue import Queue


@dataclass(frozen=True)
class Setup:
    """The campaign, as a component's factory sees it."""

    ball: Ball
    seeds: Seeds
    classes: int
    device: torch.device
    _insight: Insight | None = None

    @property
    def space(self) -> Space:
        return self.ball.space

    @property
    def shape(self) -> tuple[int, ...]:
        """One input's shape; images are channels first."""
        return self.space.shape

    @property
    def bounds(self) -> tuple[float, float] | tuple[Tensor, Tensor]:
        """The least and greatest value: floats, or tensors of `shape` where features differ."""
        return self.space.bounds

    @property
    def radius(self) -> float:
        return self.ball.radius

    @property
    def norm(self) -> Norm:
        return self.ball.norm

    @property
    def layers(self) -> tuple[Layer, ...]:
        """Those that count for coverage, in the order in which they run. May raise Unavailable."""
        if not (layers := self._anatomy().layers):
            raise Unavailable("it reads the model's layers, which --black-box forbids.")
        return layers

    def strengths(self, before: Layer, after: Layer) -> Tensor | None:
        """`[before.neurons, after.neurons]` absolute weights, if any join these adjacent layers."""
        return self._insight.strengths(before, after) if self._insight else None

    def require_gradients(self) -> None:
        """Raise Unavailable unless `step.gradient` works."""
        if reason := self._anatomy().no_gradients:
            raise Unavailable(f"it needs the model's gradients, but {reason.rstrip('.')}.")

    def _anatomy(self) -> Anatomy:
        return self._insight.anatomy() if self._insight else Anatomy()


class Component:
    """Made by a factory `(setup, **options)`, which is usually the class itself."""

    def __init__(self, setup: Setup | None = None) -> None:
        pass

    def state_dict(self) -> dict[str, Any]:
        """What must survive a resume: tensors, and values that JSON can hold."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back what `state_dict` returned."""


class Mutator(Component, ABC):
    """Makes new inputs from those in the queue."""

    #: Whether every mutant is a fresh draw from one fixed distribution around its seed.
    #: Only such samples estimate a failure rate.
    unguided = False
    #: The most queries that it makes itself for one mutant.
    queries = 0

    @property
    def from_seeds(self) -> bool:
        """Whether its parents are always seeds, and never other entries of the queue."""
        return self.unguided

    @property
    def cost(self) -> float:
        """The work for one sample, in queries. A dear mutator gets small batches."""
        return 1 + self.queries

    @abstractmethod
    def mutate(self, parents: Parents, step: Step) -> Tensor | Mutants:
        """One mutant per parent. The engine brings them in bounds, on the grid and in the ball."""

    def learn(self, gains: Tensor) -> None:
        """`[mutants]`: what the trackers made of those that `mutate` has just returned."""


class Oracle(Component, ABC):
    """Decides which answers of the model are failures."""

    #: What holds for a sample that passes, as the end of "every input near a seed ...".
    claim = ""
    #: Oracles whose work this one includes. Naming both is refused.
    replaces: tuple[str, ...] = ()

    def screen(self, samples: Samples) -> Tensor | None:
        """`[rows]` bool: which samples are worth running. None means all."""
        return None

    @abstractmethod
    def judge(self, trial: Trial) -> Verdict:
        """Which rows fail. Rows that are about to be stored may be judged a second time."""


class Coverage(NamedTuple):
    """How much is covered, and of how much. A criterion without an end has no total."""

    covered: float
    total: int | None


class Tracker(Component, ABC):
    """Measures coverage, and so decides which samples are worth mutating further."""

    #: The attributes of `Trial` with neurons that it needs.
    reads: tuple[Reading, ...] = ()
    #: Whether it needs `Trial.parent`, which costs up to one more query for each sample.
    pairwise = False

    def profile(self, trial: Trial) -> None:
        """If implemented, it is shown all of the profile data before the first `update`."""

    @abstractmethod
    def update(self, trial: Trial) -> Tensor | Cells:
        """`[rows]`: what each adds to the rows before it. Those that add anything are queued."""

    @abstractmethod
    def coverage(self) -> Coverage:
        """So far. It is asked after every batch."""

    def by_layer(self) -> dict[str, Coverage]:
        """The same for each layer, if that has a meaning."""
        return {}

    def evicted(self, cells: Tensor) -> None:
        """The queue has dropped the entries of these cells."""

    def merge(self, state: dict[str, Any]) -> None:
        """Add what another tracker of the same settings covered, given its `state_dict`."""
        raise InputError(
            f"the state of {type(self).__name__} cannot be merged.",
            "Rebuild it by showing one tracker all of the inputs.",
        )


class Scheduler(Component, ABC):
    """Picks the queue entries that are mutated next."""

    #: Whether all seeds are picked equally often, whatever was found.
    unguided = False

    @abstractmethod
    def select(self, queue: "Queue", count: int, rng: torch.Generator) -> Tensor:
        """`[count]` int64 positions in the queue. They may repeat."""

    def worth(self, queue: "Queue") -> Tensor:
        """`[entries]`. A full queue drops the least: by default, those that have long missed."""
        return -queue.misses
