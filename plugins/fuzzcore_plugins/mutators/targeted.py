"""The option `target`, which makes an attack aim at a class."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Annotated, Literal

import torch
from pydantic import Field
from torch import Tensor

import fuzzcore

#: A class, each seed's own target class, its least likely class, a random class, or no target.
TargetOption = Annotated[int, Field(ge=0)] | Literal["own", "least", "random"] | None


def mean_logits(models: Sequence[Callable[[Tensor], Tensor]], inputs: Tensor) -> Tensor:
    """Return the `[rows, outputs]` logits of an ensemble, which are the mean over its models."""
    return torch.stack([model(inputs) for model in models]).mean(0)


class TargetedMutator(fuzzcore.Mutator, ABC):
    """The base of attacks that visit every seed once in each round, and may aim at a class.

    With the option `target`, each mutant has one note: the class that it is meant to reach.
    """

    in_rounds = True

    def __init__(self, setup: fuzzcore.Setup, target: TargetOption) -> None:
        setup.require_built_in_task()
        self.setup, self.target = setup, target
        if target is None:
            return
        setup.require_classes()
        self.note_size = 1
        if isinstance(target, int):
            # The limit keeps an absurd number within int64, so that it is refused below.
            classes = torch.full_like(setup.seeds.labels, min(target, 2**62))
        elif target != "own":
            return
        elif setup.seeds.targets is not None:
            classes = setup.seeds.targets
        else:
            raise ValueError(
                "target=own needs a class for each seed, and the seeds name none. "
                "Add a column 'target' to the labels file, or an array 'target' to the .npz."
            )
        if classes.max() >= setup.classes:
            raise ValueError(
                f"it aims at class {classes.max()}, and the last is {setup.classes - 1}."
            )
        if (classes == setup.seeds.labels).all():
            raise ValueError(
                "every seed already has the class that it is aimed at. Aim at another."
            )
        #: `[seeds]`: each seed's target class, unless that is chosen anew for each mutant.
        self._fixed_classes = classes

    def attacked_models(self, step: fuzzcore.Step) -> Sequence[Callable[[Tensor], Tensor]]:
        """Return the models that the attack runs: the surrogates, or the model under test."""
        return step.surrogates if self.uses_surrogates else [step.model]

    @abstractmethod
    def perturb(
        self, parents: fuzzcore.Parents, rows: Tensor, classes: Tensor, step: fuzzcore.Step
    ) -> Tensor:
        """Attack the seeds of some `rows` of `parents`, and return a mutant for each.

        There is at least one row. `classes` are the `[rows]` classes to reach or, without the
        option `target`, the labels to move away from.
        """

    def mutate(self, parents: fuzzcore.Parents, step: fuzzcore.Step) -> fuzzcore.Mutants:
        rows, classes = self._choose(parents, step)
        inputs = self.perturb(parents, rows, classes, step) if len(rows) else parents.seeds[:0]
        notes = None if self.target is None else classes[:, None].float()
        return fuzzcore.Mutants(inputs, rows, notes)

    def _choose(self, parents: fuzzcore.Parents, step: fuzzcore.Step) -> tuple[Tensor, Tensor]:
        """Return the rows of `parents` to attack, and a class for each of those rows.

        With the option `target`, that is the class to reach, and seeds with that label are left
        out. Without the option, it is the seed's label, which the attack moves away from.
        """
        setup, labels = self.setup, parents.labels
        if self.target is None:
            return torch.arange(len(parents), device=setup.device), labels
        if self.target == "least":
            with torch.no_grad():
                classes = mean_logits(self.attacked_models(step), parents.seeds).argmin(1)
        elif self.target == "random":
            shifts = torch.randint(
                1, setup.classes, labels.shape, generator=step.rng, device=setup.device
            )
            classes = (labels + shifts) % setup.classes
        else:
            classes = self._fixed_classes[parents.seed_ids]
        (rows,) = (classes != labels).nonzero(as_tuple=True)
        return rows, classes[rows]

    def aims(self, notes: Tensor) -> Tensor | None:
        return None if self.target is None else notes[:, 0].long()

    def describe(self, notes: Sequence[float]) -> str:
        return f"aimed at class {notes[0]:.0f}" if notes else ""
