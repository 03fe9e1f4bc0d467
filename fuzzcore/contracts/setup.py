"""What a component is given at start-up."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from fuzzcore.contracts.task import Task
from fuzzcore.corpus.schema.header import Region
from fuzzcore.errors import NotApplicable, Unavailable
from fuzzcore.inputs.ball import Ball, Norm
from fuzzcore.inputs.seeds import Seeds
from fuzzcore.inputs.space import Space
from fuzzcore.search.changes import ChangeSpace
from fuzzcore.target.generator import Generator
from fuzzcore.target.layer_discovery import ModelInfo
from fuzzcore.target.layers import Layer

if TYPE_CHECKING:
    from fuzzcore.contracts.components import Mutator


@dataclass
class Peers:
    """What components may learn of each other. It is filled in as they are made, mutators first."""

    make_mutator: Callable[[str], "Mutator"] | None = None
    regions: frozenset[Region] = frozenset({"ball"})
    owners: tuple[str, ...] = ()
    uncovered: Callable[[], Tensor | None] = lambda: None


@dataclass(frozen=True)
class Setup:
    """The campaign, as a component's factory sees it.

    The `require_...` methods raise `Unavailable`. If a preset chose the component, the campaign
    then goes on without it. If the user chose it, the campaign is refused with the reason.
    """

    #: The neighbourhood of a seed that mutants must stay in.
    ball: Ball
    #: All seeds, with their labels and the model's scores for them.
    seeds: Seeds
    #: The number of columns in the model's scores.
    outputs: int
    #: Where every tensor of the campaign lies.
    device: torch.device
    #: The task, which says what the model's output means.
    task_plugin: Task
    _model: ModelInfo | None = None
    #: The models of --against.
    against: tuple[ModelInfo, ...] = ()
    #: The models of --surrogate.
    surrogates: tuple[ModelInfo, ...] = ()
    _peers: Peers = field(default_factory=Peers, repr=False)
    #: The model of --generator. Commands that only judge stored findings do not load it.
    generator: Generator | None = None

    @property
    def space(self) -> Space:
        """The valid inputs: their kind, shape, bounds and grid."""
        return self.ball.space

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one input. Images have their channels first."""
        return self.space.shape

    @property
    def bounds(self) -> tuple[float, float] | tuple[Tensor, Tensor]:
        """The least and the greatest value: floats, or tensors of `shape` where features differ."""
        return self.space.bounds

    @property
    def radius(self) -> float:
        """How far a mutant in the ball may be from its seed, in the `norm`."""
        return self.ball.radius

    @property
    def norm(self) -> Norm:
        """How distances are measured: "l2", "linf", "l1" or "l0"."""
        return self.ball.norm

    @property
    def task(self) -> str:
        """The name of the task, as --task takes it."""
        return self.task_plugin.name

    @property
    def classes(self) -> int:
        """The number of classes. It raises `Unavailable` if the task has none."""
        self.require_classes()
        return self.outputs

    @property
    def regions(self) -> frozenset[Region]:
        """The regions that the mutators search. They are known only after all mutators are made."""
        return self._peers.regions

    @property
    def owners(self) -> tuple[str, ...]:
        """The names of the mutators that leave the ball and build on their own mutants.

        No other mutator may take such a mutant as a parent, so each of them needs its own cells.
        They are known only after all mutators are made.
        """
        return self._peers.owners

    @property
    def layers(self) -> tuple[Layer, ...]:
        """The layers that count for coverage, in the order in which they run.

        It raises `Unavailable` if the model shows none.
        """
        return self._require_model().layers

    @property
    def gives_only_classes(self) -> bool:
        """Whether a classifier gives bare labels, or scores and gradients that say no more."""
        return self._model is not None and self._model.gives_only_classes

    def change_space(self, seeds: Tensor) -> ChangeSpace:
        """Return the valid changes of some seeds, for a search that follows gradients.

        It knows the levels that the model cannot tell apart, and wastes no distance on those.

        Args:
            seeds: `[rows, *shape]`.
        """
        return ChangeSpace(self.ball, seeds, self._require_model().plateaus)

    def class_name(self, number: int) -> str:
        """Return "class 9" or, where the name of that class is known, "class 9 (truck)"."""
        names = self.task_plugin.class_names or ()
        name = names[number].partition(",")[0] if number < len(names) else str(number)
        return f"class {number}" if name == str(number) else f"class {number} ({name})"

    def strengths(self, before: Layer, after: Layer) -> Tensor | None:
        """Return the absolute weights that join two adjacent layers.

        Returns:
            `[before.neurons, after.neurons]`, or None if no weights join them directly.
        """
        return self._require_model().strengths(before, after)

    def uncovered(self) -> Tensor | None:
        """Return the neurons that are not covered yet. Call it while the campaign runs.

        Returns:
            `[neurons]` bool over `layers`, from the first tracker that names any, or None.
        """
        return self._peers.uncovered()

    def mutator(self, spec: str) -> "Mutator":
        """Make a new mutator, for use as a part of another.

        Args:
            spec: `NAME:key=value,...`, as --mutator takes it.
        """
        if self._peers.make_mutator is None:
            raise Unavailable("it is made of other mutators, and no plugins are loaded.")
        return self._peers.make_mutator(spec)

    def require_gradients(self) -> None:
        """Raise `Unavailable` unless `step.gradient` works."""
        self._require_model().require_gradients()

    def require_classes(self) -> None:
        """Raise `Unavailable` unless each label is a class number."""
        if not self.task_plugin.has_classes:
            raise NotApplicable(f"it is for classifiers, and the task is {self.task}.")

    def require_built_in_task(self, subject: str = "it") -> None:
        """Raise `Unavailable` unless the task is classification or regression.

        Args:
            subject: Starts the message, and names the part of the component that needs them.
        """
        if not self.task_plugin.suits_every_component:
            raise Unavailable(
                f"{subject} knows only classification and regression, and the task is {self.task}."
            )

    def require_goals(self) -> None:
        """Raise `Unavailable` unless the task has goals and margins."""
        if not self.task_plugin.goal_count:
            raise NotApplicable(f"it follows margins, and the task {self.task} has none.")

    def require_against(self) -> None:
        """Raise `Unavailable` unless there is a model of --against."""
        if not self.against:
            raise NotApplicable(
                "it compares models, and there is only one. Name another with --against."
            )

    def require_surrogates(self) -> None:
        """Raise `Unavailable` unless there is a model of --surrogate."""
        if not self.surrogates:
            raise NotApplicable(
                "it takes its gradients from a surrogate, and there is none. Name a model with the "
                "same classes with --surrogate: the target itself, for a white-box attack."
            )

    def require_ball(self) -> None:
        """Raise `Unavailable` unless some mutator searches the ball."""
        if "ball" not in self.regions:
            raise NotApplicable(
                "it works within the ball, and every mutator here is a transformation."
            )

    def require_images(self) -> None:
        """Raise `Unavailable` unless the inputs are images."""
        if self.space.kind != "image":
            raise Unavailable(
                f"it is for images, and each seed is {self.space}. "
                "If they are flattened images, save them as NxHxW or NxHxWxC."
            )

    def _require_model(self) -> ModelInfo:
        if self._model is None:
            raise Unavailable("it looks into the model, and there is none.")
        return self._model
