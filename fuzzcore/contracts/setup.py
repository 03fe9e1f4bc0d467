"""What a component is given at start-up."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from fuzzcore.corpus.schema.header import Region
from fuzzcore.errors import NotApplicable, Unavailable
from fuzzcore.inputs.ball import Ball, Norm
from fuzzcore.inputs.labels import Task
from fuzzcore.inputs.seeds import Seeds
from fuzzcore.inputs.space import Space
from fuzzcore.target.layer_discovery import ModelInfo
from fuzzcore.target.layers import Layer

if TYPE_CHECKING:
    from fuzzcore.contracts.components import Mutator


@dataclass
class Peers:
    """What components may learn of each other. It is filled in as they are made, mutators first."""

    make_mutator: Callable[[str], "Mutator"] | None = None
    regions: frozenset[Region] = frozenset({"ball"})
    uncovered: Callable[[], Tensor | None] = lambda: None


@dataclass(frozen=True)
class Setup:
    """The campaign, as a component's factory sees it."""

    ball: Ball
    seeds: Seeds
    #: The columns of the model's scores.
    outputs: int
    device: torch.device
    _insight: ModelInfo | None = None
    #: The models of --against. Each has a `name`, `layers` and `require_gradients()`.
    against: tuple[ModelInfo, ...] = ()
    #: Those of --surrogate. Each has a `name`, a `batch_size` and the `cost` of a row, in queries.
    surrogates: tuple[ModelInfo, ...] = ()
    peers: Peers = field(default_factory=Peers, repr=False)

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
    def task(self) -> Task:
        return self.seeds.task

    @property
    def classes(self) -> int:
        """In regression it raises Unavailable, and so refuses a component that counts on them."""
        self.require_classes()
        return self.outputs

    def class_name(self, number: int) -> str:
        """For people: "class 9" or, where its name is known, "class 9 (truck)"."""
        names = self._insight.class_names if self._insight else ()
        name = names[number].partition(",")[0] if number < len(names) else str(number)
        return f"class {number}" + ("" if name == str(number) else f" ({name})")

    @property
    def regions(self) -> frozenset[Region]:
        """Those that the campaign's mutators sample. Mutators themselves are made too early."""
        return self.peers.regions

    @property
    def layers(self) -> tuple[Layer, ...]:
        """Those that count for coverage, in the order in which they run. May raise Unavailable."""
        return self._model().layers

    def strengths(self, before: Layer, after: Layer) -> Tensor | None:
        """`[before.neurons, after.neurons]` absolute weights, if any join these adjacent layers."""
        return self._model().strengths(before, after)

    def uncovered(self) -> Tensor | None:
        """While the campaign runs: `[neurons]` bool, from the first tracker that names them."""
        return self.peers.uncovered()

    def mutator(self, spec: str) -> "Mutator":
        """A new mutator from `NAME:key=value,...`, for use as a part of another."""
        if self.peers.make_mutator is None:
            raise Unavailable("it is made of other mutators, and no plugins are loaded.")
        return self.peers.make_mutator(spec)

    def require_gradients(self) -> None:
        """Raise Unavailable unless `step.gradient` works."""
        self._model().require_gradients()

    def require_classes(self) -> None:
        if self.task != "classification":
            raise NotApplicable("it is for classifiers, and this is a regression.")

    def require_against(self) -> None:
        if not self.against:
            raise NotApplicable(
                "it compares models, and there is only one. Name another with --against."
            )

    def require_surrogates(self) -> None:
        if not self.surrogates:
            raise NotApplicable(
                "it takes its gradients from a surrogate, and there is none. Name a model with the "
                "same classes with --surrogate: the target itself, for a white-box attack."
            )

    def require_ball(self) -> None:
        if "ball" not in self.regions:
            raise NotApplicable(
                "it works within the ball, and every mutator here is a transformation."
            )

    def require_images(self) -> None:
        if len(self.shape) != 3:
            raise Unavailable(
                f"it is for images, and each seed is {self.space}. "
                "If they are flattened images, save them as NxHxW or NxHxWxC."
            )

    def _model(self) -> ModelInfo:
        if self._insight is None:
            raise Unavailable("it looks into the model, and there is none.")
        return self._insight
