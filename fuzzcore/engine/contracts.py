"""What a plugin implements, and what it is given at start-up."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fuzzcore.engine.batches import Mutants, Parents, Samples, Step, Trial, Verdict
from fuzzcore.engine.queue import Queue
from fuzzcore.inputs.ball import Ball, Norm
from fuzzcore.inputs.seeds import Seeds
from fuzzcore.inputs.space import Space


@dataclass(frozen=True)
class Setup:
    """The campaign, as a component's factory sees it."""

    ball: Ball
    seeds: Seeds
    classes: int
    device: torch.device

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

    @abstractmethod
    def mutate(self, parents: Parents, step: Step) -> Tensor | Mutants:
        """One mutant per parent. The engine brings them in bounds, on the grid and in the ball."""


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


class Scheduler(Component, ABC):
    """Picks the queue entries that are mutated next."""

    #: Whether all seeds are picked equally often, whatever was found.
    unguided = False

    @abstractmethod
    def select(self, queue: Queue, count: int, rng: torch.Generator) -> Tensor:
        """`[count]` int64 positions in the queue. They may repeat."""
